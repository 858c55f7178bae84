"""Decides which of a model's input columns are imputed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.io.rows import Rows
from dae_jax.preprocessing.raw_values import order_input_columns
from dae_jax.tables import identifiers, value_formats
from dae_jax.tables.columns import MOSTLY_MISSING, Column, match_columns

ALL_COLUMNS = "*"
_MAX_MISSING_FRACTION = 0.8
_MAX_SAMPLE_VALUES = 2**23


def exclude_from_imputation(
    columns: tuple[Column, ...], frame: pd.DataFrame, rows: Rows, categorical: Sequence[str]
) -> tuple[Column, ...]:
    """Sets `not_imputed_reason` on the `columns` whose missing values cannot be estimated.

    Args:
        columns: The columns inferred from `frame`.
        frame: The training table, or a sample of it.
        rows: The unscaled values of all rows. A large table is sampled.
        categorical: The names of the columns that the user declared as categorical. These columns
            are never classified as identifiers or free text.

    Returns:
        `columns`, with the reason for each exclusion in `not_imputed_reason`.
    """
    sample = rows.select_rows(slice(None, None, 1 + len(rows) * rows.width // _MAX_SAMPLE_VALUES))
    missing_counts = np.sum([np.isnan(chunk).sum(0) for chunk in sample.iter_chunks()], 0)
    input_names = [column.name for column in order_input_columns(columns)]
    nan_fractions = dict(zip(input_names, missing_counts / len(sample), strict=True))
    categorical_names = set(map(str, match_columns(frame, categorical)))
    series_by_name = {str(name): series for name, series in frame.items()}

    def find_reason(column: Column) -> str:
        name, series = column.name, series_by_name[column.name]
        if column.exclusion_reason:
            return column.not_imputed_reason
        if name in frame.attrs.get("index_columns", ()):
            return "index"
        reason = ""
        if column.categories and name not in categorical_names:
            reason = identifiers.classify_identifier(name, series, column.missing_tokens)
            if not value_formats.has_numeric_dtype(series):
                reason = reason or identifiers.classify_text(name, series, column.missing_tokens)
        return reason or MOSTLY_MISSING * bool(nan_fractions[name] > _MAX_MISSING_FRACTION)

    return tuple(replace(column, not_imputed_reason=find_reason(column)) for column in columns)


def force_imputation(columns: tuple[Column, ...], names: Sequence[str]) -> tuple[Column, ...]:
    """Returns `columns` with `not_imputed_reason` cleared for each column that `names` lists.

    The name "*" selects every column.

    Raises:
        DaeError: If `names` is set for an array, or lists a column that is unknown or is not a
            model input.
    """
    if not names:
        return columns
    if not columns:
        raise DaeError("force_impute has no effect on arrays, which are imputed in full: unset it.")
    header = pd.DataFrame(columns=[column.name for column in columns])
    requested_names = match_columns(header, [name for name in names if name != ALL_COLUMNS])
    updated_columns = []
    for column in columns:
        if column.name in requested_names and column.exclusion_reason:
            raise DaeError(
                f"force_impute names column {column.name!r}, which is {column.format_summary()}. "
                "To impute codes or text, train with the column listed under categorical."
            )
        is_forced = ALL_COLUMNS in names or column.name in requested_names
        updated_columns.append(replace(column, not_imputed_reason="") if is_forced else column)
    return tuple(updated_columns)
