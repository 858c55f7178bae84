"""Per-column figures for tables. Column names are user input, so they are never parsed as TeX."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dae_jax.errors import escape_control_characters
from dae_jax.plots import panels

_MAX_BARS, _MAX_PANELS, _MAX_CATEGORIES = 60, 20, 10


def plot_column_errors(column_errors: pd.DataFrame) -> Figure:
    """Plots the imputation error of the model and of the baseline for each column.

    Args:
        column_errors: A frame indexed by column name. `error` is the model's error, `baseline` is
            the error of the mean or mode, and `numeric` is whether the column is numeric.

    Returns:
        A figure with separate subplots for numeric and categorical columns.
    """
    titles = {
        True: ("RMSE, as a share of the mean's", "mean"),
        False: ("Wrong categories, %", "commonest"),
    }
    error_groups = column_errors.groupby("numeric", sort=False)
    height = 1.4 + 0.26 * min(_MAX_BARS, error_groups.size().max())
    figure, axes = panels(1, len(error_groups), (5.5, height))
    for ax, (is_numeric, group) in zip(axes[0], error_groups, strict=True):
        rows = group[:_MAX_BARS]
        scale = rows.baseline.where(rows.baseline > 0) if is_numeric else 1
        bar_positions, (title, baseline_label) = np.arange(len(rows)), titles[is_numeric]
        ax.barh(bar_positions, rows.baseline / scale, 0.8, color="0.85", label=baseline_label)
        ax.barh(bar_positions, rows.error / scale, 0.45, color="C0", label="model")
        ax.set_yticks(bar_positions, map(_format_label, rows.index), parse_math=False)
        ax.set(xlabel=title, ylim=(len(rows) - 0.5, -0.5))
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    figure.suptitle("Error on hidden cells (shorter is better)")
    return figure


def plot_distributions(columns: Mapping[str, pd.DataFrame], title: str) -> Figure:
    """Plots the distributions of observed and imputed values, for at most `_MAX_PANELS` columns.

    Args:
        columns: A frame for each column name. Its `value` column contains the values, and its
            `source` column names their origin, such as "observed" or "imputed". There are at most
            three sources, and the first source is the observed data.
        title: The title of the figure.

    Returns:
        A figure with one subplot per column. A subplot shows an empirical CDF for each source, or a
        bar chart if the column is categorical.
    """
    plotted_columns = list(columns.items())[:_MAX_PANELS]
    grid_width = min(4, len(plotted_columns))
    figure, axes = panels(math.ceil(len(plotted_columns) / grid_width), grid_width, (3.4, 2.4))
    for ax, (name, frame) in zip(axes.flat, plotted_columns, strict=False):
        values_by_source = list(frame.groupby("source", sort=False).value)
        observed = values_by_source[0][1]
        is_numeric = frame.value.dtype.kind in "fM"
        categories = frame.value.value_counts().index[:_MAX_CATEGORIES]
        for i, (source, values) in enumerate(values_by_source):
            style = {"color": ("0.6", "C0", "C1")[i], "label": source}
            if is_numeric:
                ax.ecdf(values, linewidth=(4, 1.5, 1.5)[i], **style)
            else:
                fractions = values.value_counts(normalize=True).reindex(categories, fill_value=0)
                ax.barh(np.arange(len(categories)) + 0.27 * (i - 1), fractions, 0.27, **style)
        if not is_numeric:
            labels = map(_format_label, categories)
            ax.set_yticks(range(len(categories)), labels, parse_math=False, fontsize="small")
            ax.invert_yaxis()
        elif frame.value.dtype.kind == "M":
            ax.tick_params("x", labelrotation=30, labelsize="small")
        elif 0 < 30 * observed.median() < observed.max() and observed.min() >= 0:
            ax.set_xscale("symlog", linthresh=observed[observed > 0].min())
            ax.set_xlim(left=observed.min())
        ax.set_title(_format_label(name), parse_math=False)
    for ax in axes.flat[len(plotted_columns) :]:
        ax.set_axis_off()
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(title)
    return figure


def _format_label(name: object) -> str:
    """Returns `name` with control characters escaped, truncated to 24 characters."""
    text = escape_control_characters(str(name))
    return text if len(text) <= 24 else text[:23] + "…"
