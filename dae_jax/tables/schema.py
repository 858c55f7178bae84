"""Infers the type and the text format of each table column from its values."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dae_jax.errors import DaeError
from dae_jax.tables import column_formats, identifiers, time_formats, value_formats
from dae_jax.tables.columns import MAX_COLUMNS, Column, is_binary_or_nested, match_columns
from dae_jax.tables.value_formats import NUMBER_PATTERNS, convert_to_text, match_pattern

MAX_CATEGORIES = 500
MAX_FEATURES = 50_000
# If a column exceeds MAX_CATEGORIES, categories with fewer rows than this are merged into one.
_MIN_CATEGORY_ROW_COUNT = 5
_DOTTED_CODE_PATTERN = r"\d+(\.\d+){2,}"
# Integer identifiers with more distinct values than this are excluded from the model.
_MAX_IDENTIFIER_CATEGORIES = 20


class Heuristics(NamedTuple):
    """The schema inference functions, which a resumed run selects by its stored format version."""

    classify_identifier: Callable[..., str] = identifiers.classify_identifier
    is_row_identifier: Callable[..., bool] = identifiers.is_row_identifier
    fold_category: Callable[[str, bool], str] = value_formats.fold_category
    is_na_category: Callable[[pa.Array, set[str]], bool] = value_formats.is_na_category


_DEFAULT_HEURISTICS = Heuristics()


def infer_columns(
    frame: pd.DataFrame,
    training_indices: np.ndarray,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    decimal: str | None = None,
    missing: tuple[str, ...] | None = None,
    dayfirst: bool | None = None,
    *,
    heuristics: Heuristics = _DEFAULT_HEURISTICS,
) -> tuple[Column, ...]:
    """Infers the schema of each column of `frame`. Categories come from the training rows only.

    Args:
        frame: The table, or the sample of a streamed table.
        training_indices: The indices of the training rows in `frame`.
        ignore: The names of the columns to exclude.
        categorical: The names of the columns to treat as categorical.
        decimal: The decimal mark, or None to infer it.
        missing: The tokens that denote a missing value, or None for the defaults.
        dayfirst: Whether the day precedes the month in dates, or None to infer it.
        heuristics: The functions that detect identifiers and normalise categories.

    Returns:
        One `Column` for each column of `frame`, in the same order.

    Raises:
        DaeError: If a format is ambiguous, a numeric column contains text, no column is usable,
            or the table exceeds `MAX_COLUMNS` or `MAX_FEATURES`.
    """
    if frame.shape[1] > MAX_COLUMNS:
        raise DaeError(f"The table has {frame.shape[1]} columns; the limit is {MAX_COLUMNS}.")
    if decimal not in (None, *NUMBER_PATTERNS):
        raise DaeError(f"Unknown decimal mark {decimal!r}: set decimal to . or ,")
    ignored_names = set(match_columns(frame, ignore))
    categorical_names = set(match_columns(frame, categorical))
    table, columns = dict(frame.items()), {}
    for name, series in table.items():
        is_coded = name in frame.attrs.get("categorical", []) and series.dtype.kind in "iuf"
        if is_coded or isinstance(series.dtype, pd.CategoricalDtype):
            categorical_names.add(name)
        exclusion = ""
        if name in ignored_names:
            exclusion = "as asked"
        elif "separator" in frame.attrs and name == frame.columns[0] == "" and series.is_unique:
            exclusion = "row names"
        elif is_binary_or_nested(series):
            exclusion = "binary or nested"
        elif re.search("period|interval", str(series.dtype)) and name not in categorical_names:
            exclusion = "periods or intervals"
        columns[name] = Column(str(name), exclusion_reason=exclusion, missing_tokens=missing)
    usable_names = [name for name, column in columns.items() if not column.exclusion_reason]
    candidates = {
        name: column_formats.list_candidates(columns[name], table[name], decimal)
        for name in usable_names
        if name not in categorical_names
    }
    time_candidates = {
        name: (columns[name], table[name]) for name in candidates if not candidates[name]
    }
    time_columns = column_formats.infer_time_columns(time_candidates, dayfirst)
    # A column with an unambiguous decimal mark resolves the ambiguous ones.
    table_marks = {options[0].decimal_mark for options in candidates.values() if len(options) == 1}
    numeric_missing_tokens = {
        token
        for name, series in table.items()
        if candidates.get(name) and not value_formats.has_numeric_dtype(series)
        for token in series[value_formats.find_missing_numbers(series, missing)].dropna().unique()
    }
    columns |= time_columns
    unique_integers = {}
    for name in (name for name in usable_names if name not in time_columns):
        column, series, is_categorical = columns[name], table[name], name in categorical_names
        training_series = series.iloc[training_indices]
        reason = not is_categorical and heuristics.classify_identifier(str(name), series, missing)
        if reason:
            column = _infer_identifier(column, training_series, reason, bool(candidates[name]))
        elif not candidates.get(name):
            settings = is_categorical, numeric_missing_tokens, decimal, heuristics
            column = _infer_text_column(column, series, training_indices, *settings)
        else:
            candidate = column_formats.select_candidate(candidates[name], series, table_marks)
            values = candidate.parse_values(series)
            if column_formats.has_digit_codes(candidate, series, values):
                is_observed = ~np.isnan(values[training_indices])
                column = infer_categories(column, training_series[is_observed])
            else:
                column = column_formats.infer_resolution(candidate, series, values)
                if column.is_integer and pd.Index(values).dropna().is_unique:
                    unique_integers[name] = values
        columns[name] = column
    row_count = frame.attrs.get("row_count", len(frame))
    for name, values in unique_integers.items():
        other_columns = (
            column.parse_values(table[other_name])
            for other_name, column in columns.items()
            if other_name != name and column.is_numeric
        )
        if heuristics.is_row_identifier(str(name), values, row_count, other_columns):
            reason = identifiers.IDENTIFIER
            columns[name] = Column(str(name), exclusion_reason=reason, missing_tokens=missing)
    input_columns = [column for column in columns.values() if not column.exclusion_reason]
    feature_count = sum(column.category_count or 1 for column in input_columns)
    if not feature_count:
        raise DaeError("No column is usable: all are empty, identifiers or free text.")
    if feature_count > MAX_FEATURES:
        raise DaeError(f"The table has {feature_count} features; the limit is {MAX_FEATURES}.")
    return tuple(columns.values())


def _infer_identifier(column: Column, series: pd.Series, reason: str, is_numeric: bool) -> Column:
    """Returns the schema of an identifier `column`, given its training values `series`.

    The column is categorical if its values repeat, and is otherwise excluded with `reason`. If
    `is_numeric`, a column other than a postcode is limited to `_MAX_IDENTIFIER_CATEGORIES`.
    """
    missing_mask = value_formats.find_missing_numbers(series, column.missing_tokens)
    missing_mask |= value_formats.find_missing_strings(series, column.missing_tokens)
    categorical_column = infer_categories(column, series[~missing_mask])
    is_key = is_numeric and reason != identifiers.POSTCODE
    if (categorical_column.exclusion_reason and not missing_mask.all()) or (
        is_key and len(categorical_column.categories) > _MAX_IDENTIFIER_CATEGORIES
    ):
        return dataclasses.replace(column, exclusion_reason=reason)
    return categorical_column


def _infer_text_column(
    column: Column,
    full_series: pd.Series,
    training_indices: np.ndarray,
    is_categorical: bool,
    numeric_missing_tokens: set[str],
    decimal: str | None,
    heuristics: Heuristics,
) -> Column:
    """Infers the schema of a column that parses as neither numbers nor times.

    Args:
        column: The initial schema, which has only `name` and `missing_tokens` set.
        full_series: The column's values in all rows, any of which may be the invalid one.
        training_indices: The indices of the rows that determine the schema.
        is_categorical: Whether the user or the dtype declares the column categorical.
        numeric_missing_tokens: The missing-value tokens in the table's numeric columns.
        decimal: The user-specified decimal mark, or None.
        heuristics: The functions that normalise categories and detect `NA` as a category.

    Returns:
        A categorical or an excluded column.

    Raises:
        DaeError: If the column is numeric except for a few invalid values.
    """
    text = convert_to_text(series := full_series.iloc[training_indices])
    tokens = pa.array([str(token).strip() for token in numeric_missing_tokens], pa.string())
    is_observed = ~value_formats.find_missing_strings(series, column.missing_tokens)
    if "separator" in series.attrs:
        is_observed &= ~np.asarray(pc.is_in(text, tokens))
        uses_default_tokens = column.missing_tokens is None
        if uses_default_tokens and heuristics.is_na_category(text, numeric_missing_tokens):
            is_observed |= np.asarray(pc.equal(text, "NA"))
    values, text = series[is_observed], text.filter(is_observed)
    if not is_categorical and len(values):
        if match_pattern(text, time_formats.DATE_PATTERN).mean() > 0.5:
            return dataclasses.replace(column, exclusion_reason="dates that no one format reads")
        is_number = value_formats.match_numbers(values) & ~match_pattern(text, _DOTTED_CODE_PATTERN)
        number_count, string_count = values[is_number].nunique(), values[~is_number].nunique()
        # Many distinct strings among numbers indicate codes, such as ticket numbers.
        has_invalid_values = string_count <= 10 and (is_number.mean() > 0.5 or number_count > 10)
        if has_invalid_values:
            text = value_formats.normalize_numbers(text)
            mark = max(".,", key=lambda mark: match_pattern(text, NUMBER_PATTERNS[mark]).sum())
            column = dataclasses.replace(column, decimal_mark=decimal or mark)
        if has_invalid_values or is_number.mean() > 0.95:
            raise column.make_invalid_value_error(full_series)
    return infer_categories(column, values, is_categorical, heuristics.fold_category)


def infer_categories(
    column: Column,
    observed: pd.Series,
    is_categorical: bool = False,
    fold: Callable[[str, bool], str] = value_formats.fold_category,
) -> Column:
    """Infers the categories of `column`; rare ones are merged if there are over `MAX_CATEGORIES`.

    Args:
        column: The initial schema, which has only `name` and `missing_tokens` set.
        observed: The column's non-missing training values.
        is_categorical: Whether the column is declared categorical, regardless of cardinality.
        fold: Maps a value and `is_categorical` to a key. Values with equal keys are one
            category, which is named after the most frequent of them.

    Returns:
        `column` with its `categories`, or with an `exclusion_reason`.
    """
    variant_counts: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for value, count in collections.Counter(value_formats.normalize_categories(observed)).items():
        variant_counts[fold(value, is_categorical)][value] = count
    row_counts = {
        max(counts, key=counts.__getitem__): sum(counts.values())
        for counts in variant_counts.values()
    }
    if not row_counts:
        return dataclasses.replace(column, exclusion_reason="empty")
    frequent_count = sum(count >= _MIN_CATEGORY_ROW_COUNT for count in row_counts.values())
    needs_pooling = len(row_counts) > MAX_CATEGORIES
    is_mostly_distinct = len(row_counts) > max(20, len(observed) / 2)
    if (is_mostly_distinct and not is_categorical) or (needs_pooling and not frequent_count):
        reason = f"identifier or free text: {len(row_counts)} distinct values"
        return dataclasses.replace(column, exclusion_reason=reason)
    if not needs_pooling:
        return dataclasses.replace(column, categories=tuple(row_counts))
    names = tuple(sorted(row_counts, key=lambda name: -row_counts[name]))
    rare_counts = tuple(row_counts[name] for name in names[min(MAX_CATEGORIES, frequent_count) :])
    return dataclasses.replace(column, categories=names, rare_counts=rare_counts)
