"""Defines the numeric array that represents a model's rows in its pure functions.

For a table, the array has one column for each input column, in the order of the training table. A
category is its index, a date or time is the number of seconds since the column's training minimum,
and a missing value is NaN. Seconds since 1970 would be rounded to multiples of 128 in float32.
"""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.io.dataset import validate_rows
from dae_jax.io.rows import read_dense_rows
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.preprocessing.write_back import build_frame
from dae_jax.tables.columns import Column
from dae_jax.tasks.state import RowModel, require_row_model


def get_row_shape(preprocessor: Preprocessor) -> tuple[int, ...]:
    """Returns the shape of one row of the array for `preprocessor`."""
    return (preprocessor.width,) if preprocessor.columns else preprocessor.row_shape


def list_columns(preprocessor: Preprocessor) -> list[Column]:
    """Returns the table columns of the array for `preprocessor`, or none if it has no table."""
    return [column for column in preprocessor.columns if not column.exclusion_reason]


def get_input_indices(preprocessor: Preprocessor) -> np.ndarray:
    """Returns the index in `preprocessor.input_columns` of each column of the array."""
    indices = {column.name: i for i, column in enumerate(preprocessor.input_columns)}
    table_indices = [indices[column.name] for column in list_columns(preprocessor)]
    return np.array(table_indices or range(preprocessor.width))


def subtract_time_origins(preprocessor: Preprocessor) -> Preprocessor:
    """Returns a copy of `preprocessor` whose times are relative to their training minimum."""
    origins = _get_time_origins(preprocessor)[: len(preprocessor.offset)]
    return dataclasses.replace(
        preprocessor,
        offset=preprocessor.offset - origins,
        low=preprocessor.low - origins,
        high=preprocessor.high - origins,
    )


def convert_to_array(model: RowModel, x: Any) -> np.ndarray:
    """Returns the table, array or sparse matrix `x` as the float64 array for `model`."""
    require_row_model(model)
    preprocessor = model.preprocessor
    values = read_dense_rows(preprocessor.parse_values(validate_rows(x)), slice(None))
    values = preprocessor.mask_sentinels(values) - _get_time_origins(preprocessor)
    return values[:, get_input_indices(preprocessor)].reshape(-1, *get_row_shape(preprocessor))


def convert_to_frame(model: RowModel, array: Any) -> pd.DataFrame:
    """Returns `array` as a frame with the input columns of `model`.

    Raises:
        DaeError: If `model` was not trained on a table, or `array` has another shape than
            [rows, input columns].
    """
    require_row_model(model)
    preprocessor, values = model.preprocessor, np.asarray(array, np.float64)
    if not preprocessor.columns:
        raise DaeError("This model was trained on an array, which has no column names.")
    if values.shape[1:] != (preprocessor.width,):
        raise DaeError(f"array must have shape [rows, {preprocessor.width}], not {values.shape}.")
    values = values[:, get_input_indices(preprocessor).argsort()] + _get_time_origins(preprocessor)
    missing_mask = np.isnan(values)
    placeholders = np.pad(preprocessor.low, (0, len(preprocessor.category_counts)))
    frame = build_frame(np.where(missing_mask, placeholders, values), preprocessor)
    return frame.mask(missing_mask[:, get_input_indices(preprocessor)])


def describe_columns(model: RowModel) -> list[dict[str, Any]]:
    """Returns a JSON object for each column of the array for `model`, or none if it is no table."""
    require_row_model(model)
    preprocessor, descriptions = model.preprocessor, []
    for column, i in zip(list_columns(preprocessor), get_input_indices(preprocessor), strict=False):
        description: dict[str, Any] = {"name": column.name}
        if column.categories:
            description["categories"] = {
                name: min(index, column.category_count - 1)
                for index, name in enumerate(column.categories)
            }
        if i in preprocessor.time_periods:
            description["origin"] = float(preprocessor.low[i])
        descriptions.append(description)
    return descriptions


def _get_time_origins(preprocessor: Preprocessor) -> np.ndarray:
    """Returns the training minimum of each time column, and 0 for each other input column."""
    origins, indices = np.zeros(preprocessor.width), list(preprocessor.time_periods)
    origins[indices] = preprocessor.low[indices]
    return origins
