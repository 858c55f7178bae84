"""Reads and validates unscaled [rows, columns] values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.tables.columns import Column, match_columns


def order_input_columns(columns: tuple[Column, ...]) -> list[Column]:
    """Returns the `columns` that are model inputs, sorted by category count (numeric first)."""
    input_columns = (column for column in columns if not column.exclusion_reason)
    return sorted(input_columns, key=lambda column: column.category_count)


def match_column_names(frame: pd.DataFrame, columns: Sequence[Column]) -> list[Any]:
    """Returns the label in `frame` of each of `columns`; raises `DaeError` if one is absent."""
    return match_columns(frame, [column.name for column in columns])


def format_column_name(columns: Sequence[Column], index: int) -> str:
    """Returns the quoted name of `columns[index]`, or `index` if the data has no `columns`."""
    return repr(columns[index].name if columns else int(index))


def parse_frame(frame: pd.DataFrame, columns: Sequence[Column]) -> np.ndarray:
    """Returns the unscaled values of `columns`, which are matched in `frame` by name."""
    pairs = zip(columns, match_column_names(frame, columns), strict=True)
    return np.column_stack([column.parse_values(frame[name]) for column, name in pairs])


def get_namespace(array: Any) -> Any:
    """Returns `jax.numpy` for a JAX `array`, and `numpy` for a NumPy one."""
    return array.__array_namespace__()


def set_columns(array: Any, index: Any, values: Any) -> Any:
    """Returns `array` with `values` in the columns `index`. A NumPy array is modified in place."""
    if not isinstance(array, np.ndarray):
        return array.at[:, index].set(get_namespace(array).asarray(values, array.dtype))
    array[:, index] = values
    return array


def mask_sentinels(values: np.ndarray, sentinels: tuple[float, ...]) -> np.ndarray:
    """Returns `values` with NaN in place of every value in `sentinels`."""
    codes = np.array(sentinels, values.dtype if values.dtype.kind == "f" else np.float64)
    xp = get_namespace(values)
    return xp.where(xp.isin(values, codes), np.nan, values) if sentinels else values


def compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's mean and standard deviation; NaN if it has no finite `values`."""
    masked_values = np.ma.masked_invalid(values)
    return masked_values.mean(0).filled(np.nan), masked_values.std(0).filled(np.nan)


def round_to_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns `values` rounded and clipped to an integer `dtype`, or unchanged for any other."""
    if dtype.kind not in "iu":
        return values
    return values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)


def validate_finite(raw_values: np.ndarray, columns: list[Column]) -> None:
    """Raises `DaeError` if `raw_values` has an infinite value; `columns` supplies column names."""
    is_checkable = isinstance(raw_values, np.ndarray) and raw_values.dtype.kind == "f"
    if is_checkable and np.isinf(raw_values).any():
        column_index = int(np.isinf(raw_values).any(0).argmax())
        raise DaeError(
            f"Column {format_column_name(columns, column_index)} has an infinite value: remove the "
            "row, or set the value to NaN to mark it as missing."
        )
