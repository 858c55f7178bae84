"""Compares the conditions of sweeps: means, differences paired by seed, and Holm's correction.

This module imports neither JAX nor the pipeline, so that `dae compare` starts quickly.
"""

import dataclasses
import html
import pathlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy
import tabulate

from dae_jax.config import as_tuple
from dae_jax.errors import escape_control_characters
from dae_jax.io.files import PathLike, parse_local_path, write_text
from dae_jax.io.formula_guard import FormulaGuard
from dae_jax.reporting import comparison_table, markup
from dae_jax.reporting.comparison_metrics import select_metrics
from dae_jax.reporting.conditions import (
    RunTable,
    find_baselines,
    format_condition,
    format_setting,
    list_varying_settings,
    merge_tables,
)
from dae_jax.reporting.tables import apply_holm_correction, format_markdown, write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Comparison", "RunTable", "compare_runs"]

FILE_PATTERNS = ("comparison.md", "comparison.csv", "comparison.tex", "comparison_by_*.png")
# The first line of a saved comparison.tex lists the files that a later save may replace.
_MANIFEST_PREFIX = "% Files written by dae-jax: "
_STATISTIC_NAMES = [
    "metric", "run_count", "failed_count", "value_count", "mean", "half_width", "baseline",
    "pair_count", "difference", "difference_half_width", "p_value", "holm_p_value",
]  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The means of the conditions of a sweep, and their paired differences from a baseline.

    A condition is a set of runs that differ only in their seed. The `repr` is the Markdown table.
    """

    _statistics: pd.DataFrame
    _label_names: list[str]
    _notes: list[str]

    def to_frame(self) -> pd.DataFrame:
        """Returns the numbers behind the table.

        Returns:
            One row per metric and condition, with the columns of comparison.csv.
        """
        labels = {name: _parse_labels(self._statistics[name]) for name in self._label_names}
        return self._statistics[[*self._label_names, *_STATISTIC_NAMES]].assign(**labels)

    def to_markdown(self) -> str:
        """Formats the comparison as Markdown.

        Returns:
            A table, followed by notes that define its columns.
        """
        cells = self._format_cells().map(markup.escape_markdown)
        rows = cells.rename(columns=markup.escape_markdown).to_dict("records")
        return "\n".join([format_markdown(rows), *map(markup.escape_markdown, self._notes)]) + "\n"

    def to_latex(self) -> str:
        """Formats the comparison as LaTeX.

        Returns:
            An ASCII `tabular` environment for the booktabs package, with the notes as comments.
        """
        comments = "".join(f"% {markup.escape_latex(note)}\n" for note in self._notes)
        return comments + markup.format_latex(self._format_cells())

    def plot(self) -> dict[str, "Figure"]:
        """Plots the metrics against each setting and against the corruption level.

        Returns:
            The figures by file name. There are none for one condition at one corruption level.
        """
        # Imported lazily, because printing a table does not need Matplotlib.
        from dae_jax.reporting.comparison_plots import plot_comparison

        return plot_comparison(self._statistics, self._label_names)

    def save(self, directory: PathLike) -> list[str]:
        """Writes comparison.md, comparison.csv, comparison.tex and the figures, each atomically.

        Args:
            directory: The output directory, which is created if necessary. Files of the same names
                are replaced, and obsolete figures of an earlier comparison are deleted.

        Returns:
            The names of the files.
        """
        from dae_jax.plots import save_figure

        path, figures, frame = parse_local_path(directory), self.plot(), self.to_frame()
        names = [*FILE_PATTERNS[:3], *figures]
        for name in list_saved_files(path) - set(names):
            (path / name).unlink()
        manifest = _MANIFEST_PREFIX + " ".join(names)
        write_text(path / "comparison.tex", f"{manifest}\n{self.to_latex()}")
        write_text(path / "comparison.md", self.to_markdown())
        guard = FormulaGuard(is_text_source=False)
        for name in ["metric", "baseline", *self._label_names]:
            frame[name] = guard.escape_fields(self._statistics[name].tolist())
        write_csv(path / "comparison.csv", frame.set_axis(guard.escape_fields([*frame]), axis=1))
        for name, figure in figures.items():
            save_figure(figure, path / name)
        return names

    def __repr__(self) -> str:
        return self.to_markdown().rstrip()

    def _repr_html_(self) -> str:
        cells = self._format_cells().map(escape_control_characters)
        table = tabulate.tabulate(cells.to_dict("records"), "keys", "html", disable_numparse=True)
        # MathJax would typeset text between dollar signs, unless it is in one of these classes.
        notes = "<br>".join(html.escape(escape_control_characters(note)) for note in self._notes)
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{notes}</p></div>'

    def _format_cells(self) -> pd.DataFrame:
        return comparison_table.format_cells(self._statistics, self._label_names)


def list_saved_files(directory: pathlib.Path) -> set[str]:
    """Returns the names of the files in `directory` that `Comparison.save` wrote."""
    if not (path := directory / "comparison.tex").is_file():
        return set()
    line = path.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
    names = line.split() if line.startswith(_MANIFEST_PREFIX) else []
    return {path.name for x in FILE_PATTERNS for path in directory.glob(x) if path.name in names}


def compare_runs(
    tables: Sequence[RunTable],
    metrics: str | Sequence[str] | None = None,
    baseline: Mapping[str, Any] | None = None,
) -> Comparison:
    """Compares the conditions of one or more sweeps on the same data.

    Args:
        tables: The results of the sweeps. Runs with equal settings are pooled.
        metrics: The columns of results.csv to compare, or None for the defaults of the task.
        baseline: Settings such as `{"lam": math.inf}`, to compare each condition with the one that
            differs from it only in these. By default, the baseline is the first condition.

    Returns:
        The comparison.

    Raises:
        DaeError: If the sweeps differ in their data or in the evaluation protocol of a metric, or
            if `metrics` or `baseline` matches no run.
    """
    merged = merge_tables(tables)
    metric_names, omission_notes = select_metrics(merged, as_tuple(metrics))
    runs = merged.runs.drop_duplicates(["condition", "seed"])
    first_indices = runs.drop_duplicates("condition").index
    conditions = merged.settings.loc[first_indices, merged.label_names].reset_index(drop=True)
    baseline_indices = find_baselines(conditions, baseline)
    is_baseline = baseline_indices == conditions.index
    baseline_indices[is_baseline] = -1
    names = [format_condition(row.to_dict()) for _, row in conditions.iterrows()]
    conditions = conditions.assign(
        run_count=runs.groupby("condition").size(),
        failed_count=(runs.status != "ok").groupby(runs.condition).sum(),
        baseline=[names[index] if index >= 0 else "" for index in baseline_indices],
        is_baseline=is_baseline,
    )
    # Without any metric, a placeholder keeps the run counts in the table.
    values = merged.metrics.reindex(columns=metric_names or [""])
    values = values.groupby([merged.runs.condition, merged.runs.seed]).first()
    blocks = [
        conditions.assign(metric=name, **_compute_statistics(series.unstack(), baseline_indices))
        for name, series in values.items()
    ]
    statistics = pd.concat(blocks, ignore_index=True)
    is_tested = statistics.pair_count > 1
    # A test whose p-value is undefined stays in the family, which is conservative.
    p_values = statistics.p_value[is_tested].fillna(1)
    adjusted_p_values = pd.Series(apply_holm_correction(p_values), p_values.index)
    statistics["holm_p_value"] = adjusted_p_values.where(statistics.p_value.notna())

    description = names[0]
    if baseline:
        settings = format_condition({name: format_setting(x) for name, x in baseline.items()})
        description = f"the condition with {settings} and otherwise equal settings"
    other_names = [
        name
        for name in list_varying_settings(merged.settings)
        if name not in merged.label_names and len(set(merged.settings[name]) - {""}) > 1
    ]
    notes = comparison_table.list_notes(statistics, description, runs.status, other_names)
    return Comparison(statistics, merged.label_names, notes + omission_notes)


def _compute_statistics(values: pd.DataFrame, baseline_indices: np.ndarray) -> dict[str, Any]:
    """Returns the statistics of one metric, by column name.

    Args:
        values: The metric, with shape [condition_count, seed_count] and NaN for a missing run.
        baseline_indices: The index of each condition's baseline, or -1 if it has none.
    """
    differences = values - values.reindex(baseline_indices).to_numpy()
    difference, pair_count = differences.mean(axis=1), differences.count(axis=1)
    standard_error = differences.sem(axis=1)
    p_value = 2 * scipy.special.stdtr(pair_count - 1, -(difference / standard_error).abs())
    # Error rates are discrete, so a few differences can be equal by chance. The t-test would then
    # give p = 0. The tolerance covers the rounding of results.csv to 10 digits.
    tolerance = 1e-8 * values.abs().max(axis=1)
    p_value = p_value.mask(
        standard_error <= tolerance, np.where(difference.abs() <= tolerance, 1, np.nan)
    )
    value_count = values.count(axis=1)
    return {
        "value_count": value_count,
        "mean": values.mean(axis=1),
        "half_width": scipy.special.stdtrit(value_count - 1, 0.975) * values.sem(axis=1),
        "pair_count": pair_count,
        "difference": difference,
        "difference_half_width": scipy.special.stdtrit(pair_count - 1, 0.975) * standard_error,
        "p_value": p_value,
    }


def _parse_labels(labels: pd.Series) -> pd.Series:
    """Returns `labels` as numbers or booleans if all are, with NaN for an empty label."""
    labels = labels.mask(labels == "")
    if labels.dropna().isin(["True", "False"]).all():
        return labels.map({"True": True, "False": False})
    numbers = pd.to_numeric(labels, errors="coerce")
    return numbers if numbers.count() == labels.count() else labels
