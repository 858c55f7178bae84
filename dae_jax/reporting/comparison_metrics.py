"""Selects the metrics of a comparison, and checks that all runs measured them in the same way."""

from collections.abc import Sequence

import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.reporting.conditions import EVALUATION_SETTINGS, MergedRuns, format_condition

# Corruption acts on the model's inputs, which these settings determine.
INPUT_SETTINGS = ["scaling", "power", "components"]
_LABEL_METRICS = ("valid_error", "test_error", "corrupted_test_error", "tuned_corrupted_test_error")
_IMPUTATION_METRICS = ("impute_rmse", "impute_category_error")
_RESTORATION_METRICS = ("psnr", "ssim", "rmse", "estimated_rmse")
# In order of preference. An RMSE, unlike a loss, is comparable between training losses.
_RECONSTRUCTION_METRICS = ("valid_rmse", "train_rmse", "valid_loss", "train_loss")


def select_metrics(
    merged: MergedRuns, requested: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    """Selects the columns of `merged.metrics` to compare.

    Args:
        merged: The runs.
        requested: The names of the metrics, or None for the defaults of the task. A name also
            selects its columns `NAME@CORRUPTION:LEVEL`.

    Returns:
        The column names, and a note for each default metric of a single sweep that is omitted
        because it is not comparable.

    Raises:
        DaeError: If a metric is unknown, or the runs measured it under different protocols.
    """
    for name in requested or ():
        if not _find_columns(merged, name):
            choices = ", ".join(merged.metrics) or "none, because every run failed"
            raise DaeError(f"Unknown metric {name!r}: the available metrics are {choices}.")
    names = requested or _list_default_metrics(merged)
    columns = list(dict.fromkeys(x for name in names for x in _find_columns(merged, name)))
    causes = {name: cause for name in columns if (cause := _find_protocol_mismatch(merged, name))}
    comparable_columns = [name for name in columns if name not in causes]
    if causes and (requested or merged.runs.table.nunique() > 1):
        name, cause = next(iter(causes.items()))
        example = f", such as {','.join(comparable_columns)}" * bool(comparable_columns)
        raise DaeError(
            f"{name} is not comparable: {cause}. Train with equal values of these settings, or "
            f"set metrics (--metrics) to others{example}."
        )
    return comparable_columns, [f"{name} is omitted: {cause}." for name, cause in causes.items()]


def _find_columns(merged: MergedRuns, name: str) -> list[str]:
    """Returns the columns `name@…` if every sweep has them, and otherwise preferably `name`."""
    columns = [column for column in merged.metrics if column.startswith(f"{name}@")]
    shared_columns = [column for column in columns if _is_in_every_table(merged, column)]
    return shared_columns or ([name] if name in merged.metrics else columns)


def _is_in_every_table(merged: MergedRuns, column: str) -> bool:
    table_names = merged.runs.table
    expected_names = set(table_names[merged.runs.status == "ok"])
    return set(table_names[merged.metrics[column].notna()]) == expected_names


def _list_default_metrics(merged: MergedRuns) -> list[str]:
    task_metrics = (*_LABEL_METRICS, *_IMPUTATION_METRICS, *_RESTORATION_METRICS)
    names = [name for name in task_metrics if _find_columns(merged, name)]
    if set(names) - set(_IMPUTATION_METRICS):
        return names
    for name in _RECONSTRUCTION_METRICS:
        columns = _find_columns(merged, name)
        # An imputation sweep gets this metric only if the user requested several corruptions.
        if columns and _is_in_every_table(merged, columns[0]) and (not names or len(columns) > 1):
            return [*names, name]
    return names


def _find_protocol_mismatch(merged: MergedRuns, column: str) -> str:
    """Returns a description of two different protocols that measured `column`, or ""."""
    name, has_suffix, _ = column.partition("@")
    is_corrupted = "corrupted_" in name or name in (*_RECONSTRUCTION_METRICS, "code_shift")
    names = EVALUATION_SETTINGS * (is_corrupted and not has_suffix)
    names += INPUT_SETTINGS * is_corrupted
    names += ["loss", "emphasis"] * (name in ("valid_loss", "train_loss"))
    protocols = merged.settings.reindex(columns=names, fill_value="")
    if "eval_corruption" in protocols and "corruption" in merged.settings:
        # Earlier releases evaluated each run under its training corruption.
        corruptions = protocols.eval_corruption
        protocols["eval_corruption"] = corruptions.where(
            corruptions != "", merged.settings.corruption
        )
    if name in _RESTORATION_METRICS and "noisy_rmse" in merged.metrics:
        # The level of the evaluation noise is not stored, but it determines the input's error.
        errors = merged.metrics.noisy_rmse.map("{:.4g}".format)
        protocols = pd.DataFrame({"noisy_rmse (set by sigma)": errors})
    protocols = protocols[merged.metrics[column].notna()].drop_duplicates()
    if protocols.empty or len(protocols) == 1:
        return ""
    first, second = (
        f"{format_condition(protocol.to_dict())} in {merged.runs.table[index]}"
        for index, protocol in protocols.iloc[:2].iterrows()
    )
    return f"it was measured with {first}, and with {second}"
