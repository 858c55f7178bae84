"""Infers the text format and the resolution of numeric and temporal columns."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from dae_jax.errors import DaeError
from dae_jax.tables import time_formats, value_formats
from dae_jax.tables.columns import Column, NumberFormat
from dae_jax.tables.value_formats import convert_to_text, match_pattern

# Above this magnitude, float64 cannot represent every integer.
_MAX_EXACT_INTEGER = 2**53


def list_candidates(column: Column, series: pd.Series, decimal: str | None) -> list[Column]:
    """Returns a copy of `column` for each decimal mark with which `series` parses as numbers.

    Each copy has its `decimal_mark` and `number_format` set. Only the mark `decimal` is tried, or
    both "." and "," if `decimal` is None. The list is empty if `series` is not numeric.
    """
    is_boolean = value_formats.has_numeric_dtype(series) and series.dtype.kind == "b"
    if is_boolean or time_formats.get_temporal_type(series):
        return []
    number_format = NumberFormat(*value_formats.detect_unit(series, column.missing_tokens))
    candidates = (
        dataclasses.replace(column, decimal_mark=decimal_mark, number_format=number_format)
        for decimal_mark in ([decimal] if decimal else value_formats.NUMBER_PATTERNS)
    )
    return [candidate for candidate in candidates if candidate.parse_numbers(series) is not None]


def select_candidate(candidates: list[Column], series: pd.Series, table_marks: set[str]) -> Column:
    """Selects the element of `candidates` whose decimal mark applies to `series`.

    Args:
        candidates: The non-empty result of `list_candidates`.
        series: The column's values.
        table_marks: The decimal marks of the table's unambiguous columns.

    Returns:
        One of `candidates`.

    Raises:
        DaeError: If a value depends on the mark, and `table_marks` does not determine it.
    """
    if len(candidates) == 2 and len(table_marks) == 1:
        return next(column for column in candidates if column.decimal_mark in table_marks)
    if len(candidates) == 2 and not value_formats.has_numeric_dtype(series):
        # In a semicolon-separated file, a point may be the thousands separator.
        mark_pattern = "[.,]" if series.attrs.get("separator") == ";" else ","
        if len(ambiguous_values := series[match_pattern(series, rf".*\d{mark_pattern}\d.*")]):
            raise DaeError(
                f"In column {candidates[0].name!r}, {ambiguous_values.iloc[0]!r} may have a "
                "decimal mark or a thousands separator: set decimal to , or ."
            )
    return candidates[0]


def has_digit_codes(column: Column, series: pd.Series, values: np.ndarray) -> bool:
    """Returns whether `series` contains digit codes, which must not be treated as numbers.

    The values are codes if all are integers and at least one has a leading zero or a magnitude of
    `_MAX_EXACT_INTEGER` or more. `values` is the result of `column.parse_values(series)`.
    """
    is_finite = np.isfinite(values)
    if series.dtype.kind == "f" or column.number_format.unit or (values[is_finite] % 1).any():
        return False
    is_inexact = np.abs(values[is_finite]) >= _MAX_EXACT_INTEGER
    if series.dtype.kind in "iu":
        return bool(is_inexact.any())
    text = convert_to_text(series[is_finite])
    is_code = match_pattern(text, r"0\d+") | is_inexact
    return bool(is_code.any() and match_pattern(text, r"-?\d+").all())


def infer_resolution(column: Column, series: pd.Series, values: np.ndarray) -> Column:
    """Returns a copy of `column` that records the precision of the numbers in `series`.

    `values` is the result of `column.parse_values(series)`. The inferred fields are
    `binary_values`, `number_format`, `is_integer` and `decimal_count`. If all `values` are NaN, the
    result is a column that is excluded as empty.
    """
    observed_values = values[~np.isnan(values)]
    if not len(observed_values):
        return Column(column.name, exclusion_reason="empty", missing_tokens=column.missing_tokens)
    distinct_values = pd.unique(observed_values)
    if len(distinct_values) == 2 and len(observed_values) >= 10:
        column = dataclasses.replace(column, binary_values=tuple(sorted(distinct_values.tolist())))
    if column.number_format.unit:
        text, group_separator = convert_to_text(series), "," if column.decimal_mark == "." else "."
        digits = pc.extract_regex(text, rf"[{column.decimal_mark}](?P<digits>\d+)").field("digits")
        number_format = dataclasses.replace(
            column.number_format,
            decimal_count=pc.max(pc.utf8_length(digits)).as_py() or 0,
            is_grouped=bool(match_pattern(text, rf".*\d[{group_separator}]\d.*").any()),
        )
        column = dataclasses.replace(column, number_format=number_format)
    if np.isfinite(observed_values).all() and (observed_values % 1 == 0).all():
        return dataclasses.replace(column, is_integer=True)
    for decimal_count in range(1, 5) if len(distinct_values) >= 10 else ():
        if (distinct_values.round(decimal_count) == distinct_values).all():
            return dataclasses.replace(column, decimal_count=decimal_count)
    return column


def infer_time_columns(
    columns: dict[Any, tuple[Column, pd.Series]], dayfirst: bool | None
) -> dict[Any, Column]:
    """Infers the schema of each of `columns` that contains dates, times or durations.

    Args:
        columns: The initial schema and the values of each candidate column, by column name.
        dayfirst: Whether the day precedes the month in dates, or None to infer the order from the
            columns in which it is unambiguous.

    Returns:
        The schemas of the temporal columns by name, with `time_format` and `time_step` set. A
        temporal column without observed values is excluded as empty.
    """
    formats = {
        name: time_formats.detect_formats(series, column.missing_tokens)
        for name, (column, series) in columns.items()
    }
    leading_directives = {options[0][:2] for options in formats.values() if len(options) == 1}
    if dayfirst is None and len(leading_directives & {"%d", "%m"}) == 1:
        dayfirst = "%d" in leading_directives
    time_columns = {}
    for name, (column, series) in columns.items():
        if not formats[name]:
            continue
        time_format = time_formats.select_format(formats[name], dayfirst, column.name, series)
        time_column = dataclasses.replace(column, time_format=time_format)
        seconds = time_column.parse_values(series)
        if len(seconds := seconds[~np.isnan(seconds)]):
            milliseconds = (1000 * (seconds - seconds.min())).round().astype(np.int64)
            time_step = float(np.gcd.reduce(milliseconds) / 1000)
            time_columns[name] = dataclasses.replace(time_column, time_step=time_step)
        else:
            time_columns[name] = dataclasses.replace(column, exclusion_reason="empty")
    return time_columns
