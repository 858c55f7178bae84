"""Converts a user's rows to model inputs and back, using statistics of the training rows only."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.io.rows import Rows, read_dense_rows
from dae_jax.preprocessing import raw_values
from dae_jax.preprocessing.column_shift import UNSEEN_CATEGORY
from dae_jax.preprocessing.raw_values import get_namespace, set_columns
from dae_jax.preprocessing.transforms import AffineScaling, Transform
from dae_jax.tables import time_formats
from dae_jax.tables.columns import Column, detect_decimal_mark
from dae_jax.tables.value_formats import parse_missing_codes

# Standardised values are clipped to this magnitude, so that one outlier cannot dominate the loss.
MAX_SCALED_MAGNITUDE = 10.0


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """Scales each numeric value to (value − offset) / scale, then applies `transforms`.

    `scale_values`, `clip_values`, `unscale_and_clip` and `mask_sentinels` also take JAX arrays.

    Attributes:
        scaling: "shared" (one scale, into [0, 1]), "maximum" (sparse columns, each divided by its
            largest magnitude), "columns" (standardised) or "none".
        offset: The offset of each numeric column.
        scale: The scale of each numeric column.
        low: The training minimum of each numeric column.
        high: The training maximum of each numeric column.
        row_shape: The shape of an unflattened row.
        has_missing: Whether the data had missing values.
        columns: The table's columns; empty for an array.
        transforms: The transforms that are applied in order to the scaled values.
        sentinel_values: The numbers that mark a missing value.
        unobserved_indices: The numeric columns that had no observed value in training.
        margin: The amount by which `clip_limits` is widened to include corrupted training values.
    """

    scaling: str
    offset: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    row_shape: tuple[int, ...]
    has_missing: bool
    columns: tuple[Column, ...] = ()
    transforms: tuple[Transform, ...] = ()
    sentinel_values: tuple[float, ...] = ()
    unobserved_indices: tuple[int, ...] = ()
    margin: float = 0.0

    @functools.cached_property
    def input_columns(self) -> list[Column]:
        """The columns that are model inputs, in the model's order."""
        return raw_values.order_input_columns(self.columns)

    @property
    def observed_columns(self) -> list[Column]:
        """The input columns that had an observed value in training."""
        indexed_columns = enumerate(self.input_columns)
        return [column for i, column in indexed_columns if i not in self.unobserved_indices]

    @property
    def category_counts(self) -> tuple[int, ...]:
        """The number of categories of each categorical input column."""
        return tuple(column.category_count for column in self.input_columns if column.categories)

    @functools.cached_property
    def time_periods(self) -> dict[int, list[float]]:
        """The day, week and year lengths, in seconds, that each time column spans, by index."""
        spans = self.high - self.low
        return {
            i: time_formats.select_periods(column.time_format, column.time_step, spans[i])
            for i, column in enumerate(self.input_columns)
            if column.time_format not in ("", time_formats.DURATION)
        }

    @property
    def width(self) -> int:
        """The number of values in a row before `transforms`."""
        return len(self.offset) + len(self.category_counts)

    @property
    def transformed_width(self) -> int:
        """The number of values in a row after `transforms`."""
        return next(filter(None, (step.width for step in reversed(self.transforms))), self.width)

    @property
    def has_projection(self) -> bool:
        """Whether the model inputs are linear combinations of the columns."""
        return any(transform.width for transform in self.transforms)

    @property
    def is_in_unit_range(self) -> bool:
        """Whether all model inputs lie in [0, 1], as cross-entropy requires."""
        return self.scales_to_unit_range and not self.has_projection

    @functools.cached_property
    def scales_to_unit_range(self) -> bool:
        """Whether the scaled training range lies in [0, 1]."""
        low, high = self._affine_scaling.apply(np.array([self.low, self.high], float))
        return self.scaling != "columns" and bool((low >= 0).all() and (high <= 1).all())

    @property
    def clip_limits(self) -> tuple[float, float]:
        """The interval that the scaled values of uncorrupted rows are clipped to."""
        if self.scales_to_unit_range:
            return 0.0, 1.0
        max_magnitude = np.inf if self.scaling == "none" else MAX_SCALED_MAGNITUDE
        return -max_magnitude, max_magnitude

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """The shape in which to plot a row, or None if it is not an image."""
        shape, side = tuple(size for size in self.row_shape if size > 1), math.isqrt(self.width)
        if len(shape) == 2 or (len(shape) == 3 and shape[2] in (3, 4)):
            return shape
        return (side, side) if self.scaling == "shared" and side**2 == self.width >= 64 else None

    def rows(self, x: Any) -> Rows:
        """Returns a lazy view of the table, array or sparse matrix `x` as model inputs."""
        return self.make_input_rows(self.parse_values(x))

    def make_input_rows(self, source: Any) -> Rows:
        """Returns a lazy view of the unscaled values `source` as model inputs."""
        return Rows(source, np.arange(source.shape[0]), self.compute_inputs, self.transformed_width)

    def make_untransformed_rows(self, rows: Rows) -> Rows:
        """Returns a lazy view of `rows` that is scaled and clipped, without `transforms`."""
        return Rows(rows.source, rows.index, self._scale_and_clip_values)

    def make_unclipped_rows(self, x: Any) -> Rows:
        """Returns a lazy, scaled view of `x`, with `UNSEEN_CATEGORY` for unseen categories."""
        raw_rows = self.parse_values(x)
        for i, series in self.select_categorical_series(x).items():
            is_observed = ~self.input_columns[i].find_missing(series, raw_rows[:, i])
            raw_rows[is_observed & np.isnan(raw_rows[:, i]), i] = UNSEEN_CATEGORY
        return Rows(raw_rows, np.arange(raw_rows.shape[0]), self.scale_without_clipping)

    def select_categorical_series(self, x: Any) -> dict[int, pd.Series]:
        """Returns the categorical input columns of the table or array `x`, by input index."""
        if not self.category_counts:
            return {}
        frame = x if isinstance(x, pd.DataFrame) else self.convert_to_frame(x)
        names = raw_values.match_column_names(frame, self.input_columns)
        return {i: frame[names[i]] for i in range(len(self.offset), self.width)}

    def parse_values(self, x: Any) -> Any:
        """Returns the unscaled values of `x`; a table model matches a frame's columns by name."""
        if isinstance(x, pd.DataFrame):
            return raw_values.parse_frame(x, self.adapt_to_frame(x).input_columns)
        self._check_width(x, len(self.columns) or self.width)
        if not self.columns:
            return x
        return raw_values.parse_frame(self.convert_to_frame(x), self.input_columns)

    def adapt_to_frame(self, frame: pd.DataFrame) -> "Preprocessor":
        """Returns a preprocessor with the decimal mark that is detected in `frame`.

        If the training data was an array, the result uses the column names of `frame` instead.
        """
        if not self.columns:
            self._check_width(frame, self.width)
            tokens = tuple(map(str, self.sentinel_values)) or None
            columns = tuple(Column(str(name), missing_tokens=tokens) for name in frame.columns)
            return replace(self, columns=columns)
        numeric_columns = self.input_columns[: len(self.offset)]
        mark = detect_decimal_mark(frame, numeric_columns, self.low, self.high)
        return self._update_columns(decimal_mark=mark) if mark else self

    def replace_missing_tokens(self, missing_tokens: tuple[str, ...]) -> "Preprocessor":
        """Returns a copy that reads `missing_tokens` as missing values."""
        preprocessor = self._update_columns(missing_tokens=missing_tokens)
        return replace(preprocessor, sentinel_values=parse_missing_codes(missing_tokens))

    def convert_to_frame(self, x: Any) -> pd.DataFrame:
        """Returns the array `x` as a frame with the column names of the training table."""
        column_names = [column.name for column in self.columns]
        return pd.DataFrame(read_dense_rows(x, slice(None)), columns=column_names)

    def mask_sentinels(self, raw_rows: Any) -> Any:
        """Returns `raw_rows` with NaN for sentinel values. Parsed tables are already masked."""
        return raw_values.mask_sentinels(raw_rows, () if self.columns else self.sentinel_values)

    def get_numeric_values(self, raw_rows: np.ndarray) -> np.ndarray:
        """Returns the numeric columns of unscaled `raw_rows` as float64, with NaN where missing."""
        return self.mask_sentinels(raw_rows)[:, : len(self.offset)].astype(np.float64)

    def compute_inputs(self, raw_rows: np.ndarray) -> np.ndarray:
        """Returns the model inputs for the unscaled values `raw_rows`."""
        return self.apply_transforms(self._scale_and_clip_values(raw_rows))

    def apply_transforms(self, scaled_values: np.ndarray) -> np.ndarray:
        """Returns `scaled_values` after each of `transforms` is applied."""
        return functools.reduce(lambda x, step: step.apply(x), self.transforms, scaled_values)

    def invert_transforms(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the scaled values that `transforms` map to the model `inputs`."""
        return functools.reduce(lambda x, step: step.invert(x), self.transforms[::-1], inputs)

    def scale_without_clipping(self, raw_rows: np.ndarray) -> np.ndarray:
        """Returns `raw_rows` scaled, not clipped; a change in a constant column is amplified."""
        scaled_values = self.scale_values(raw_rows)
        if self.scaling in ("columns", "maximum"):
            # A constant column has no scale, so any change counts as the maximum deviation.
            deviation = MAX_SCALED_MAGNITUDE if self.scaling == "columns" else 1
            changed_indices = self._find_changed_constants(self.get_numeric_values(raw_rows))
            scaled_values[changed_indices] += deviation
        return scaled_values

    def clip_scaled_values(self, unclipped_values: np.ndarray) -> np.ndarray:
        """Returns `unclipped_values` clipped, with constants reset and unseen categories NaN."""
        scaled_values, indices = unclipped_values.copy(), self._constant_indices
        constants = ((self.low - self.offset) / self.scale)[indices]
        scaled_values[:, indices] = np.where(np.isnan(scaled_values[:, indices]), np.nan, constants)
        category_indices = scaled_values[:, len(self.offset) :]
        category_indices[category_indices == UNSEEN_CATEGORY] = np.nan
        return self.clip_values(scaled_values)

    def unscale_and_clip(self, inputs: Any) -> Any:
        """Returns `inputs` in original units; standardised columns are clipped to [low, high]."""
        raw_rows = self.unscale_inputs(inputs)
        limits = (self.low, self.high) if self.scaling == "columns" else (-np.inf, np.inf)
        return self._map_numeric_values(lambda values: values.clip(*limits), raw_rows)

    def unscale_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the model `inputs` in original units, without clipping."""
        values = self._copy_for_scaling(self.invert_transforms(inputs))
        return self._map_numeric_values(self._affine_scaling.invert, values)

    def _update_columns(self, **fields: Any) -> "Preprocessor":
        return replace(self, columns=tuple(replace(column, **fields) for column in self.columns))

    def _check_width(self, x: Any, expected_width: int) -> None:
        if (width := math.prod(x.shape[1:])) != expected_width:
            message = f"These rows have {width} columns, but training had {expected_width}"
            raise DaeError(f"{message}: pass the same columns as in training.")

    @property
    def _affine_scaling(self) -> AffineScaling:
        return AffineScaling(self.offset, self.scale)

    @property
    def _dtype(self) -> Any:
        """The dtype for scaling: float64 for standardisation or large offsets, else float32."""
        has_large_offset = (np.abs(self.offset) > 1e3 * self.scale).any()
        return float if self.scaling == "columns" or has_large_offset else np.float32

    @functools.cached_property
    def _constant_indices(self) -> np.ndarray:
        """The indices of the separately scaled columns that were constant in training."""
        has_column_scales = self.scaling in ("columns", "maximum")
        indices = np.flatnonzero((self.low == self.high) & has_column_scales)
        return np.setdiff1d(indices, np.array(list(self.time_periods), int))

    def _find_changed_constants(self, values: np.ndarray) -> tuple[Any, Any]:
        """Returns the row and column indices where `values` differs from a column's constant."""
        indices, constants = self._constant_indices, self.low[self._constant_indices]
        is_changed = abs(values[:, indices] - constants) > 1e-7 * abs(constants)
        row_indices, column_indices = np.nonzero(is_changed)
        return row_indices, indices[column_indices]

    def scale_values(self, raw_rows: Any) -> Any:
        """Returns `raw_rows` scaled, with times wrapped into the training range."""
        raw_values.validate_finite(raw_rows, self.input_columns)
        values, xp = self._copy_for_scaling(self.mask_sentinels(raw_rows)), get_namespace(raw_rows)
        for i, periods in self.time_periods.items():
            times = time_formats.wrap_into_range(values[:, i], self.low[i], self.high[i], periods)
            values = set_columns(values, i, times)
        # A constant column has untrained weights, so it is reset to its training value.
        indices = self._constant_indices
        constants = xp.where(xp.isnan(values[:, indices]), np.nan, self.low[indices])
        values = set_columns(values, indices, constants)
        return self._map_numeric_values(self._affine_scaling.apply, values)

    def clip_values(self, scaled_values: Any) -> Any:
        """Returns `scaled_values` clipped, as float32. A NumPy array is overwritten."""
        low, high = self.clip_limits[0] - self.margin, self.clip_limits[1] + self.margin
        values = self._map_numeric_values(lambda values: values.clip(low, high), scaled_values)
        return values.astype(np.float32, copy=False)

    def _copy_for_scaling(self, values: Any) -> Any:
        values = values.astype(get_namespace(values).result_type(self._dtype))
        return set_columns(values, np.array(self.unobserved_indices, int), np.nan)

    def _map_numeric_values(self, function: Callable[[Any], Any], rows: Any) -> Any:
        return set_columns(rows, slice(len(self.offset)), function(rows[:, : len(self.offset)]))

    def _scale_and_clip_values(self, raw_rows: np.ndarray) -> np.ndarray:
        return self.clip_values(self.scale_values(raw_rows))
