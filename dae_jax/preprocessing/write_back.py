"""Writes reconstructed values into a user's data, in its units, dtypes and number formats."""

import decimal
import math
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dae_jax.errors import GapsWarning
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.preprocessing.raw_values import match_column_names, round_to_dtype
from dae_jax.tables import time_formats, value_formats
from dae_jax.tables.columns import MOSTLY_MISSING, Column

_PARSERS: dict[str, Any] = {
    "boolean": lambda name: name.lower() in ("true", "1"),
    "integer": int,
    "floating": float,
    "decimal": decimal.Decimal,
}


def build_frame(raw_values: np.ndarray, preprocessor: Preprocessor) -> pd.DataFrame:
    """Returns `raw_values` as a frame with the input columns of `preprocessor`."""
    values_by_name, empty_series = {}, pd.Series([], dtype=object)
    for i, column in enumerate(preprocessor.input_columns):
        values = _decode_column(raw_values[:, i], i, preprocessor)
        if column.time_format:
            time_arguments = column.time_format, None, column.name
            times = time_formats.convert_from_seconds(values, empty_series, *time_arguments)
            values = np.array(times)
        values_by_name[column.name] = values
    names = [column.name for column in preprocessor.columns if not column.exclusion_reason]
    return pd.DataFrame(values_by_name, columns=names)


def write_back_frame(
    frame: pd.DataFrame,
    raw_values: np.ndarray,
    preprocessor: Preprocessor,
    parsed_values: np.ndarray | None,
) -> pd.DataFrame:
    """Writes `raw_values` into a copy of `frame`.

    Args:
        frame: The user's table.
        raw_values: [rows, input columns] unscaled values. A NaN leaves the frame's value unchanged.
        preprocessor: The model's preprocessor, adapted to `frame`.
        parsed_values: The unscaled values parsed from `frame`. If they are given, only missing
            values are replaced. If None, observed values are also replaced.

    Returns:
        A frame with the index, column names and dtypes of `frame`.
    """
    columns, series_by_name = preprocessor.input_columns, dict(frame.items())
    for i, name in enumerate(match_column_names(frame, columns)):
        column, series, write_mask = columns[i], series_by_name[name], ~np.isnan(raw_values[:, i])
        if column.not_imputed_reason == MOSTLY_MISSING:
            write_mask &= ~column.find_missing(series)
        elif column.not_imputed_reason:
            continue
        if parsed_values is not None:
            write_mask &= column.find_missing(series, parsed_values[:, i])
        elif column.time_format:
            # The model sees dates wrapped into the training range, so observed dates are kept.
            write_mask &= column.find_missing(series)
        if write_mask.any():
            values = _decode_column(raw_values[write_mask, i], i, preprocessor)
            series_by_name[name] = replace_values(series, write_mask, values, column)
    if parsed_values is not None:
        _warn_of_missing_values(_count_unimputed_values(frame, preprocessor))
    output_series = [series.reset_index(drop=True) for series in series_by_name.values()]
    return pd.concat(output_series, axis=1).set_axis(frame.index).set_axis(frame.columns, axis=1)


def write_back_array(
    array: np.ndarray, missing_mask: np.ndarray, raw_values: np.ndarray
) -> np.ndarray:
    """Returns a copy of `array`, in its dtype, with `raw_values` written at `missing_mask`."""
    unimputed_counts = (missing_mask & np.isnan(raw_values)).sum(0).tolist()
    _warn_of_missing_values({f"column {i}": count for i, count in enumerate(unimputed_counts)})
    output, write_mask = np.array(array), missing_mask & ~np.isnan(raw_values)
    values = round_to_dtype(raw_values[write_mask], array.dtype)
    output[write_mask] = values >= 0.5 if array.dtype.kind == "b" else values
    return output


def sample_rare_categories(
    raw_values: np.ndarray, preprocessor: Preprocessor, rng: np.random.Generator
) -> np.ndarray:
    """Returns `raw_values` with each pooled category index replaced, in place, by a rare category.

    The last category of a column of `preprocessor` may pool several rare categories. `rng` samples
    one of them in proportion to its training count.
    """
    for i, column in enumerate(preprocessor.input_columns):
        if counts := column.rare_counts:
            is_pooled = raw_values[:, i] == column.category_count - 1
            weights = np.divide(counts, sum(counts))
            raw_values[is_pooled, i] += rng.choice(len(counts), is_pooled.sum(), p=weights)
    return raw_values


def get_imputed_columns(preprocessor: Preprocessor) -> list[Column]:
    """Returns the columns of `preprocessor` whose missing values are imputed."""
    return [column for column in preprocessor.observed_columns if not column.not_imputed_reason]


def replace_values(
    series: pd.Series, mask: np.ndarray, values: np.ndarray, column: Column
) -> pd.Series:
    """Returns a copy of `series` in which the entries at `mask` are replaced by `values`.

    The values are converted to the format of `column` and the type of `series`. The dtype is
    preserved where possible, so that all chunks of a table have the same dtype.
    """
    dtype, arrow_dtype = series.dtype, value_formats.get_arrow_type(series)
    if arrow_dtype is not None and pa.types.is_dictionary(arrow_dtype):
        decoded_series = series.astype(pd.ArrowDtype(arrow_dtype.value_type))
        array = pa.array(replace_values(decoded_series, mask, values, column)).dictionary_encode()
        return pd.Series(pd.arrays.ArrowExtensionArray(array.cast(arrow_dtype)), series.index)
    categories = pd.Series(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else None
    observed_values = series.dropna() if categories is None else categories
    if column.time_format:
        time_arguments = column.time_format, column.missing_tokens, column.name
        new_values = time_formats.convert_from_seconds(values, series, *time_arguments)
    else:
        new_values = _convert_values(values, observed_values, column, categories is not None)
    if categories is not None:
        additions = pd.Index(new_values, object).unique().difference(dtype.categories, sort=False)
        if len(additions):
            dtype = pd.CategoricalDtype([*categories, *additions], dtype.ordered)
    elif arrow_dtype == pa.null() or (
        isinstance(new_values[0], str) and _infer_value_type(observed_values) != "string"
    ):
        dtype = np.dtype(object)
    merged_values = series.astype(object).to_numpy(copy=True)
    merged_values[mask] = new_values
    return pd.Series(merged_values, series.index, dtype)


def _count_unimputed_values(frame: pd.DataFrame, preprocessor: Preprocessor) -> dict[str, int]:
    """Returns the number of missing values in each column of `frame` that is not imputed."""
    imputed_names = set(match_column_names(frame, get_imputed_columns(preprocessor)))
    columns = preprocessor.input_columns
    column_by_name = dict(zip(match_column_names(frame, columns), columns, strict=True))
    default = Column("", exclusion_reason="unknown", missing_tokens=columns[0].missing_tokens)
    return {
        str(name): int(column_by_name.get(name, default).find_missing(frame[name]).sum())
        for name in frame
        if name not in imputed_names
    }


def _warn_of_missing_values(counts: dict[str, int]) -> None:
    if nonzero_counts := {name: count for name, count in counts.items() if count}:
        warnings.warn(GapsWarning(nonzero_counts), stacklevel=2)


def _decode_column(raw_values: np.ndarray, index: int, preprocessor: Preprocessor) -> np.ndarray:
    """Returns `raw_values` of input column `index` as category names or rounded numbers."""
    column = preprocessor.input_columns[index]
    if column.categories:
        return np.array(column.categories, object)[raw_values.astype(int)]
    # Values are rounded to about 1e-4 times the column's scale.
    decimal_count = 4 - math.floor(math.log10(preprocessor.scale[index]))
    values = raw_values.astype(np.float64)
    values = values if column.time_format or column.is_integer else values.round(decimal_count)
    return column.round_values(values, preprocessor.low[index], preprocessor.high[index])


def _infer_value_type(observed_values: pd.Series) -> str:
    """Returns the `pandas.api.types.infer_dtype` name of the type of `observed_values`."""
    arrow_dtype = value_formats.get_arrow_type(observed_values)
    if arrow_dtype is not None and (arrow_dtype == pa.string() or pa.types.is_decimal(arrow_dtype)):
        return "string" if arrow_dtype == pa.string() else "decimal"
    if (dtype := observed_values.dtype).kind in "biuf":
        return {"b": "boolean", "f": "floating"}.get(dtype.kind, "integer")
    if not len(observed_values):
        return "string" if dtype != "object" and pd.api.types.is_string_dtype(dtype) else "empty"
    return pd.api.types.infer_dtype(observed_values[:1000].astype(object))


def _convert_values(
    values: np.ndarray, observed_values: pd.Series, column: Column, is_categorical: bool
) -> Any:
    """Returns `values` of `column` as Python objects of the type of `observed_values`."""
    value_type = _infer_value_type(observed_values)
    if column.categories:
        # An entirely missing column defaults to floats, whatever its intended type.
        is_untyped = value_type == "floating" and not len(observed_values)
        parser = str if is_untyped else _PARSERS.get(value_type, str)
        value_by_name = {name: _parse_category(parser, name) for name in set(values)}
        # Existing values are reused, so a `Categorical` of strings also keeps its formatting.
        if value_type != "string" or is_categorical:
            observed_names = value_formats.normalize_categories(observed_values)
            value_by_name.update(zip(observed_names, observed_values, strict=True))
        return [value_by_name[name] for name in values]
    if value_type == "string":
        return column.format_numbers(values)
    if value_type == "decimal":
        arrow_dtype = value_formats.get_arrow_type(observed_values)
        scales = (-value.as_tuple().exponent for value in observed_values)
        scale = arrow_dtype.scale if arrow_dtype else max(scales)
        return [round(decimal.Decimal(value), scale) for value in values.tolist()]
    if value_type == "integer":
        return [round(value) for value in values.tolist()]
    return (values >= 0.5 if value_type == "boolean" else values).tolist()


def _parse_category(parser: Any, name: str) -> Any:
    try:
        return parser(name)
    except (ValueError, decimal.InvalidOperation):
        return name
