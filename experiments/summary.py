"""Selects and compares runs whose labels or metrics an experiment defines itself."""

from collections.abc import Mapping

import pandas as pd

from dae_jax.reporting.comparison import Comparison, RunTable, compare_runs


def select_best_settings(
    runs: pd.DataFrame, metric: str, condition_names: list[str], setting_names: list[str]
) -> pd.DataFrame:
    """Returns for each condition the settings with the lowest mean of `metric` in `runs`.

    The result has the columns `condition_names` and `setting_names`. A tie is resolved in favour
    of the lowest values of the settings.
    """
    means = runs.groupby(condition_names + setting_names, as_index=False)[[metric]].mean()
    best_means = means.sort_values(metric, kind="stable").drop_duplicates(condition_names)
    return best_means.drop(columns=metric)


def compare_conditions(
    runs: pd.DataFrame,
    label_names: list[str],
    metrics: list[str],
    baseline: Mapping[str, str] | None = None,
) -> Comparison:
    """Returns what `Result.compare` does, for a frame of `runs` on one dataset.

    `runs` has the columns `seed`, `label_names` and `metrics`. If it has no column `status`, every
    run succeeded. A metric cannot have the name of a `Config` field.
    """
    runs = runs.assign(status=runs.get("status", "ok"))
    return compare_runs([RunTable(runs, label_names, {}, data_id="")], metrics, baseline)
