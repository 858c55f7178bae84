"""Fits the `InputStatistics` of the training rows, and compares later inputs with them."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.io.dataset import concatenate_rows
from dae_jax.io.rows import Rows, get_rows_per_chunk, get_sample_size, read_dense_rows
from dae_jax.preprocessing import scaling
from dae_jax.preprocessing.column_shift import check_columns, fit_column_statistics
from dae_jax.preprocessing.input_statistics import InputStatistics
from dae_jax.preprocessing.preprocessor import Preprocessor

# This sample size is sufficient to detect a sentinel code in 0.1% of a column.
_MAX_SAMPLE_ROW_COUNT = 4096


def fit_input_statistics(
    preprocessor: Preprocessor,
    rows: Rows,
    corrupted_values: np.ndarray | None = None,
    checks_noise: bool = True,
) -> InputStatistics:
    """Computes the statistics of the training rows.

    Args:
        preprocessor: The preprocessor that was fitted on `rows`.
        rows: All training rows. Only a sample is read, unless they are a table with shared scaling.
        corrupted_values: The unscaled numeric values of `rows.sample_rows()` after corruption.
        checks_noise: Whether images that are noisier than `corrupted_values` are rejected.

    Returns:
        Row statistics, with column statistics for tables and standardised arrays.
    """
    sample_index = rows.sample_rows().index
    raw_values = read_dense_rows(rows.source, sample_index)
    clean_values = preprocessor.get_numeric_values(raw_values)
    if preprocessor.scaling == "shared" or rows.is_sparse:
        checks_deviation = checks_noise and not rows.is_sparse
        statistics = InputStatistics.fit_shared(clean_values, corrupted_values, checks_deviation)
    else:
        low, high = preprocessor.low, preprocessor.high
        statistics = InputStatistics.fit_columns(clean_values, corrupted_values, low, high)
    if not _has_column_checks(preprocessor):
        return statistics
    values = preprocessor.mask_sentinels(raw_values)[np.argsort(sample_index)]
    limits = _find_column_limits(preprocessor, rows, corrupted_values)
    column_statistics = fit_column_statistics(values, limits, len(preprocessor.offset), len(rows))
    return dataclasses.replace(statistics, columns=column_statistics)


class InputSampler:
    """Keeps evenly spaced rows of a stream of chunks, in bounded memory."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self._capacity = _get_sample_row_count(preprocessor)
        self._stride, self._row_count = 1, 0
        self.rows: Any = None

    def add_chunk(self, chunk: Any) -> None:
        """Appends to `self.rows` the rows of `chunk` whose stream index is a multiple of `_stride`.

        Whenever the sample would exceed `_capacity` rows, `_stride` doubles and every second stored
        row is discarded.
        """
        offset, self._row_count = self._row_count, self._row_count + chunk.shape[0]
        while self._row_count > self._stride * self._capacity:
            self._stride *= 2
            self.rows = None if self.rows is None else _slice_rows(self.rows, 0, 2)
        selected_rows = _slice_rows(chunk, -offset % self._stride, self._stride)
        if self.rows is None:
            self.rows = selected_rows
        elif selected_rows.shape[0]:
            is_frame = isinstance(chunk, pd.DataFrame)
            self.rows = (pd.concat if is_frame else concatenate_rows)([self.rows, selected_rows])


def check_inputs(
    preprocessor: Preprocessor, statistics: InputStatistics, x: Any, subject: str, hint: str = ""
) -> None:
    """Compares evenly spaced rows of `x` with the training rows.

    Args:
        preprocessor: The model's preprocessor.
        statistics: The statistics of the training rows.
        x: The unscaled input rows, as an array, a sparse matrix or a data frame.
        subject: The start of each message, such as "The test rows".
        hint: The suffix of an error message, which states how to disable the check.

    Raises:
        DaeError: If `x` as a whole, or one of its columns, is encoded differently from the training
            rows.
    """
    stride = -(-x.shape[0] // _get_sample_row_count(preprocessor))
    sample = preprocessor.make_unclipped_rows(_slice_rows(x, 0, stride))
    raw_values, columns = read_dense_rows(sample.source, slice(None)), preprocessor.input_columns
    cause = statistics.describe_shift(preprocessor.get_numeric_values(raw_values), columns)
    # Under shared scaling, only the column check can name the shifted column.
    if statistics.columns is not None and (not cause or preprocessor.scaling == "shared"):
        values = preprocessor.mask_sentinels(raw_values).astype(np.float64)
        cause = check_columns(statistics.columns, values, columns, subject) or cause
    if cause:
        raise DaeError(f"{subject} are unlike the training rows: {cause}{hint}.")


def _find_column_limits(
    preprocessor: Preprocessor, rows: Rows, corrupted_values: np.ndarray | None
) -> np.ndarray:
    """Returns each column's minimum and maximum over `rows` and `corrupted_values`.

    The result has shape [2, columns]. It is NaN for columns without a range check: categories,
    dates and constants.
    """
    low, high, columns = preprocessor.low, preprocessor.high, preprocessor.input_columns
    if preprocessor.scaling == "shared":
        # `preprocessor.low` and `preprocessor.high` exclude outliers, so they are recomputed.
        ranges = scaling.find_ranges(Rows(rows.source, rows.index), len(low), columns)
        low, high = ranges.low, ranges.high
    if preprocessor.scaling != "columns":
        # Pixel columns and constant columns get the range of the entire table, because a pixel
        # may take any intensity even if it was rarely non-zero in training.
        has_table_range = (low == high) | scaling.has_pixel_ranges(low, high)
        low = np.where(has_table_range, np.fmin.reduce(low, initial=np.nan), low)
        high = np.where(has_table_range, np.fmax.reduce(high, initial=np.nan), high)
    has_range = low < high
    has_range[[index for index, column in enumerate(columns) if column.time_format]] = False
    if corrupted_values is not None:
        low = np.fmin(low, np.fmin.reduce(corrupted_values))
        high = np.fmax(high, np.fmax.reduce(corrupted_values))
    limits = np.full((2, preprocessor.width), np.nan)
    limits[:, : len(low)] = np.where(has_range, [low, high], np.nan)
    return limits


def _has_column_checks(preprocessor: Preprocessor) -> bool:
    return bool(preprocessor.columns) or preprocessor.scaling == "columns"


def _get_sample_row_count(preprocessor: Preprocessor) -> int:
    width = preprocessor.width
    max_count = _MAX_SAMPLE_ROW_COUNT if _has_column_checks(preprocessor) else 0
    return max(get_sample_size(width), min(get_rows_per_chunk(width), max_count))


def _slice_rows(x: Any, start: int, stride: int) -> Any:
    return x.iloc[start::stride] if isinstance(x, pd.DataFrame) else x[start::stride]
