"""Defines `Result`, and collects it from the jobs of a sweep."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from dae_jax.errors import DivergedError
from dae_jax.jobs.grid import format_label, format_settings
from dae_jax.jobs.job import Job, create_model
from dae_jax.model.architectures import Params
from dae_jax.reporting.comparison import Comparison, RunTable, compare_runs
from dae_jax.trained_model import Model
from dae_jax.training.state import Curves, ResultRow, SweepState

_FAILURE_DESCRIPTIONS = {
    "diverged": "diverged (its loss grew or became non-finite)",
    "collapsed": "collapsed (nearly all its units are saturated)",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The results of a sweep.

    Attributes:
        rows: A dict for each run, with the columns of results.csv.
        best: The index in `rows` of the run with the best validation metric.
        model: The model of the best run.
        curves: Each run's learning curves, keyed by training stage.
        models: With `keep_models`, each run's model, or None if it diverged or collapsed.
        swept_settings: The names of the settings, other than the seed, that have several values.
        settings: The resolved settings of the first group of runs, as in config.json.
        data_id: A checksum of the unscaled data and its splits.
    """

    rows: list[ResultRow]
    best: int
    model: Model
    curves: list[Curves]
    models: list[Any]
    swept_settings: list[str]
    settings: dict[str, Any]
    data_id: str

    def to_frame(self) -> pd.DataFrame:
        """Converts `rows` to a data frame.

        Returns:
            The table of results.csv, with one row for each run.
        """
        return pd.DataFrame(self.rows)

    def compare(
        self,
        *others: "Result",
        metrics: Sequence[str] | None = None,
        baseline: Mapping[str, Any] | None = None,
    ) -> Comparison:
        """Compares the conditions of this sweep, and of `others`, paired by seed.

        Args:
            *others: The results of other sweeps on the same data.
            metrics: The columns to compare. The default is the task's main metrics.
            baseline: Values of swept settings, such as `{"lam": float("inf")}`. Each condition is
                compared with the one that has these values and otherwise the same settings. The
                default is the first condition.

        Returns:
            The means and the paired differences, which convert to Markdown, LaTeX and plots.

        Raises:
            DaeError: If the results are on different data, or a metric or setting is unknown.
        """
        tables = [
            RunTable(result.to_frame(), result.swept_settings, result.settings, result.data_id)
            for result in (self, *others)
        ]
        return compare_runs(tables, metrics, baseline)

    def __repr__(self) -> str:
        best_settings = format_settings(self.rows[self.best], [*self.swept_settings, "seed"])
        return (
            f"<Result of {len(self.rows)} run{'s' * (len(self.rows) > 1)}; best: {best_settings}>"
        )

    def _repr_html_(self) -> str:
        return self.compare()._repr_html_()


class _BestRun(NamedTuple):
    rank: Any
    row_index: int
    job: Job[Any]
    params: Params


class ResultCollector:
    """Merges the runs of the jobs of a sweep, and retains only the job of the best run."""

    def __init__(self) -> None:
        self._rows_by_group: list[list[ResultRow]] = []
        self._labels: list[dict[str, Any]] = []
        self._settings: list[dict[str, Any]] = []
        self._curves: list[Curves] = []
        self._models: list[Model | None] = []
        self._vectorized_names: dict[str, None] = {}
        self._specified_names: list[str] = []
        self._best: _BestRun | None = None

    def add_job(self, job: Job[Any], state: SweepState, labels: dict[str, Any]) -> None:
        """Adds the completed runs in `state`, whose swept settings have the values `labels`."""
        runs = sorted(state.runs, key=lambda run: run.run_index)
        rows, params = [run.row for run in runs], state.retained_params
        if params:
            index = state.find_best_run(job.get_rank)
            rank = job.task.get_group_rank(rows[index])
            if self._best is None or rank < self._best.rank:
                self._best = _BestRun(rank, len(self._curves) + index, job, params[index])
        if job.keep_models:
            self._models += [
                create_model(job.task, row, params[index]) if index in params else None
                for index, row in enumerate(rows)
            ]
        self._rows_by_group.append(rows)
        self._labels.append(labels)
        self._specified_names = job.task.request.config.list_specified_settings()
        self._settings.append(job.task.resolved.to_json())
        self._curves += [run.curves for run in runs]
        self._vectorized_names |= dict.fromkeys(job.spec.list_swept_settings())

    def build_result(self) -> tuple[Result, Job[Any]]:
        """Returns the result of the sweep, and the job of its best run.

        Raises:
            DaeError: If the best model is not usable; `DivergedError` if every run failed.
        """
        rows = self._merge_rows()
        if self._best is None:
            error = DivergedError(_format_failure(rows))
            error.rows = rows
            raise error
        _, index, job, params = self._best
        model = self._models[index] if self._models else create_model(job.task, rows[index], params)
        assert model is not None
        shared_metrics = job.task.validate_best_model(model, rows[index])
        swept_names = [
            name for name in self._labels[0] if len({labels[name] for labels in self._labels}) > 1
        ]
        settings = self._settings[0] | {"given": self._specified_names}
        return Result(
            [row | shared_metrics for row in rows], index, model, self._curves, self._models,
            [*swept_names, *self._vectorized_names], settings, job.task.compute_data_id(),
        ), job  # fmt: skip

    def _merge_rows(self) -> list[ResultRow]:
        """Returns all rows, each with the swept settings and the others that vary between jobs."""
        first_settings = self._settings[0]
        row_names = {name for rows in self._rows_by_group for row in rows for name in row}
        varying_names = [
            name
            for name, value in first_settings.items()
            if name not in {*row_names, *self._labels[0], "upper_layers"}
            and any(settings.get(name) != value for settings in self._settings)
        ]
        return [
            labels | {name: format_label(settings.get(name)) for name in varying_names} | row
            for labels, settings, rows in zip(
                self._labels, self._settings, self._rows_by_group, strict=True
            )
            for row in rows
        ]


def _format_failure(rows: list[ResultRow]) -> str:
    failure_text = " or ".join(sorted({_FAILURE_DESCRIPTIONS[row["status"]] for row in rows}))
    lam_advice = " or raise lam" if any(math.isfinite(row["lam"]) for row in rows) else ""
    return f"Every run {failure_text}. Lower the learning rate{lam_advice}, in dae train or Config."
