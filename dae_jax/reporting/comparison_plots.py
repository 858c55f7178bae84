"""Plots the means of a comparison with their 95% confidence intervals."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dae_jax import plots
from dae_jax.errors import escape_control_characters
from dae_jax.reporting.conditions import format_condition

_COLOR_COUNT = 10
_LINE_STYLES: tuple[tuple[str, Any], ...] = (("o", "-"), ("s", "--"), ("^", ":"), ("x", "-."))
_MAX_TICK_COUNT = 12
_MAX_LABEL_LENGTH = 60


def plot_comparison(statistics: pd.DataFrame, label_names: Sequence[str]) -> dict[str, Figure]:
    """Plots each metric against each setting that varies, and against the corruption level.

    Args:
        statistics: One row per metric and condition.
        label_names: The columns of `statistics` that identify a condition.

    Returns:
        The figures, by file name.
    """
    statistics = statistics[statistics.groupby("metric")["mean"].transform("count") > 0]
    names = [name for name in label_names if statistics[name].nunique() > 1]
    parts = statistics.metric.str.extract(r"^(.+@.+):([0-9.]+(?:e[-+]?[0-9]+)?)$")
    curve_names, levels = parts[0], parts[1].astype(float)
    # To bound the number of subplots, a metric with several levels is shown at the highest one.
    is_shown = levels.isna() | (levels == levels.groupby(curve_names).transform("max"))
    figures = {}
    for name in names:
        values = statistics[name].unique().tolist()
        numbers = pd.to_numeric(pd.Series(values), errors="coerce")
        if is_numeric := bool(numbers.count() == np.count_nonzero(values)):
            values = [values[index] for index in numbers.sort_values().index]
        # Values are equally spaced, because a sweep can include 0, inf and text.
        positions = {value: index for index, value in enumerate(values)}
        points = statistics.assign(x=statistics[name].map(positions), subplot=statistics.metric)
        ticks = {
            index: f"{float(value):.5g}" if value and is_numeric else value or "n/a"
            for value, index in positions.items()
        }
        series_names = [other_name for other_name in names if other_name != name]
        file_name = f"comparison_by_{re.sub(r'[^0-9A-Za-z]', '_', name)}.png"
        figures[file_name] = _plot_points(points[is_shown], series_names, name, ticks, is_numeric)
    if levels.notna().any():
        points = statistics.assign(x=levels, subplot=curve_names)[levels.notna()]
        ticks = {level: f"{level:g}" for level in sorted(set(points.x))}
        figures["comparison_by_corruption_level.png"] = _plot_points(
            points, names, "corruption level", ticks, is_numeric=True
        )
    return figures


def _plot_points(
    points: pd.DataFrame,
    series_names: list[str],
    x_label: str,
    ticks: Mapping[Any, str],
    is_numeric: bool,
) -> Figure:
    """Plots `points` with one subplot for each value of their column `subplot`.

    Args:
        points: Rows of statistics, with the additional columns `x` and `subplot`.
        series_names: The settings that identify a series.
        x_label: The label of the x-axis.
        ticks: The label of each value of `x`, in ascending order of `x`.
        is_numeric: Whether to connect the points of a series.

    Returns:
        The figure. If there are more series than colours, the settings that fit determine the
        colour, and then the marker and line style.
    """
    color_names = _select_settings(points, series_names, _COLOR_COUNT)
    other_names = [name for name in series_names if name not in color_names]
    style_names = _select_settings(points, other_names, len(_LINE_STYLES))
    names_by_column = {"color": color_names, "line_style": style_names, "series": series_names}
    points = points.copy()
    for column, names in names_by_column.items():
        points[column] = points.groupby(names, sort=False).ngroup() if names else 0
    # Series are offset horizontally, so that their intervals do not overlap.
    series_count, spacing = points.series.max() + 1, min(np.diff(list(ticks)), default=1)
    points["x"] += (
        spacing * min(0.06, 0.4 / series_count) * (points.series - series_count / 2 + 0.5)
    )

    subplots = points.groupby("subplot", sort=False)
    column_count = 2 if subplots.ngroups == 4 else min(3, subplots.ngroups)
    figure, axes = plots.panels(
        math.ceil(subplots.ngroups / column_count), column_count, (4.2, 3.3)
    )
    tick_positions = list(ticks)[:: -math.ceil(len(ticks) / _MAX_TICK_COUNT)]
    tick_labels = [_escape_label(ticks[position]) for position in tick_positions]
    is_rotated = len(tick_labels) * max(map(len, tick_labels)) > 36
    for ax, (title, subplot_points) in zip(axes.flat, subplots, strict=False):
        for _, style_points in subplot_points.groupby(["color", "line_style"]):
            _draw_series(ax, style_points, is_numeric, series_count > _COLOR_COUNT)
        ax.set_xticks(
            tick_positions, tick_labels, **{"rotation": 30, "ha": "right"} if is_rotated else {}
        )
        ax.set(
            xlabel=_escape_label(x_label), xlim=(min(ticks) - spacing / 2, max(ticks) + spacing / 2)
        )
        ax.set_title(_escape_label(str(title)), fontsize="medium")
    for ax in axes.flat[subplots.ngroups :]:
        ax.remove()
    figure.supylabel("Mean and 95% interval over seeds", fontsize="medium")
    if series_names:
        _add_legend(figure, points, names_by_column)
    return figure


def _select_settings(points: pd.DataFrame, names: list[str], max_count: int) -> list[str]:
    """Greedily selects those of `names` that have at most `max_count` combinations of values."""
    selected_names: list[str] = []
    for name in names:
        if len(points[[*selected_names, name]].drop_duplicates()) <= max_count:
            selected_names.append(name)
    return selected_names


def _draw_series(ax: Any, points: pd.DataFrame, is_connected: bool, is_dense: bool) -> None:
    """Draws all series of one style with two artists, which is fast for any number of series."""
    points = points.sort_values(["series", "x"])
    x, mean, half_width = (points[name].to_numpy() for name in ("x", "mean", "half_width"))
    # NaN separates the series within one line.
    boundaries = np.flatnonzero(np.diff(points.series)) + 1
    line = (np.insert(values, boundaries, np.nan) for values in (x, mean))
    marker, line_style = _LINE_STYLES[points.line_style.iloc[0]]
    style = {"color": f"C{points.color.iloc[0]}", "linewidth": 0.8 if is_dense else 1.3}
    ax.plot(*line, marker + line_style * is_connected, markersize=4, **style)
    ax.vlines(x, mean - half_width, mean + half_width, **style)


def _add_legend(figure: Figure, points: pd.DataFrame, names: Mapping[str, list[str]]) -> None:
    """Adds a legend below the subplots, and enlarges `figure` to fit it.

    `names` has the settings that determine the columns `color`, `line_style` and `series`.
    """
    handles, labels = [], []
    for column in ("color", "line_style"):
        for row in points.drop_duplicates(column).to_dict("records") if names[column] else ():
            marker, line_style = _LINE_STYLES[row[column] if column == "line_style" else 0]
            color = f"C{row[column]}" if column == "color" else "0.3"
            handles.append(Line2D([], [], color=color, marker=marker, linestyle=line_style))
            label = format_condition({name: row[name] for name in names[column]})
            labels.append(_escape_label(label or "n/a"))
    other_names = [x for x in names["series"] if x not in names["color"] + names["line_style"]]
    title = _escape_label(f"One series for each {', '.join(other_names)}") if other_names else None
    if not handles:
        handles, labels = [Line2D([], [], color="C0", marker="o")], ["all conditions"]
    column_count = max(1, int(figure.get_figwidth() / (0.7 + 0.075 * max(map(len, labels)))))
    row_count = math.ceil(len(labels) / column_count) + bool(title)
    figure.set_figheight(figure.get_figheight() + 0.22 * row_count)
    options = {"ncols": column_count, "title": title, "fontsize": "small", "frameon": False}
    figure.legend(handles, labels, loc="outside lower center", **options)


def _escape_label(text: str) -> str:
    """Shortens `text`, and escapes the dollar signs that Matplotlib would parse as mathtext."""
    text = escape_control_characters(text)
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[: _MAX_LABEL_LENGTH // 2]}…{text[-_MAX_LABEL_LENGTH // 2 :]}"
    return text.replace("$", r"\$")
