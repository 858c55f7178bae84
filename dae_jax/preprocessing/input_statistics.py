"""Row statistics of the training data, used to reject inputs with other units or more noise.

Each row metric has wide limits that are fitted on the training rows. An input is rejected if 90% of
its rows exceed the same limit, so individual outliers are accepted.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from dae_jax.preprocessing.column_shift import ColumnStatistics
from dae_jax.preprocessing.raw_values import compute_moments, format_column_name
from dae_jax.tables.columns import Column

# A metric's limits are its 2nd and 98th training percentiles, widened by this factor.
_LIMIT_FACTOR = 2.0
_REJECTION_FRACTION, _MIN_ROW_COUNT, _MIN_ROW_FRACTION = 0.9, 5, 0.02
# On a shared scale, an input with fewer than `_MIN_ROW_COUNT` rows is still rejected if every row's
# norm is below the lower limit divided by this factor.
_SINGLE_ROW_FACTOR = 10.0
_MIN_TRAINING_ROW_COUNT = 10
_NORM_INDEX, _DEVIATION_INDEX, _COLUMN_INDICES = 0, 1, slice(2, None)


@dataclasses.dataclass(frozen=True, eq=False)
class InputStatistics:
    """Limits on the metrics of a row: its norm, its deviation, and each value's magnitude.

    The norm is a root mean square in units of `rms`. The deviation is the mean absolute difference
    from `mean`, in units of `std`. A magnitude is negative if the value's sign opposes `signs`.

    Attributes:
        rms: Each column's root mean square; 1 on a shared scale, and NaN for an ignored column.
        mean: Each column's mean.
        std: Each column's standard deviation.
        signs: Each column's sign in training, or 0 if it had both. None for rows on a shared
            scale, such as images, which have no magnitude metrics.
        low: The lower limit of each metric; infinite if the metric does not apply.
        high: The upper limit of each metric; infinite if the metric does not apply.
        columns: The column statistics of a table or a standardised array.
    """

    rms: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    signs: np.ndarray | None
    low: np.ndarray
    high: np.ndarray
    columns: ColumnStatistics | None = None

    def compute_metrics(self, values: np.ndarray) -> np.ndarray:
        """Returns the [rows, metrics] matrix of the unscaled [rows, columns] `values`.

        The metrics are the norm, the deviation and, if `signs` is set, the magnitude of each value.
        A metric that is undefined or zero is NaN.
        """
        is_observed = np.isfinite(values) & np.isfinite(self.rms)
        observed_count = np.maximum(is_observed.sum(1), 1)
        # A row's norm is undefined if the columns that contribute most of it are missing.
        contributions = np.nan_to_num((self.mean**2 + self.std**2) / self.rms**2)
        is_defined = is_observed @ contributions > 0.5 * contributions.sum()
        with np.errstate(over="ignore"):
            square_sum = np.square(np.where(is_observed, values / self.rms, 0)).sum(1)
        deviation_sum = np.where(is_observed, np.abs(values - self.mean) / self.std, 0).sum(1)
        row_metrics = np.sqrt(square_sum / observed_count), deviation_sum / observed_count
        metrics = [np.where(is_defined, metric, np.nan) for metric in row_metrics]
        if self.signs is not None:
            metrics.append(np.where(self.signs, values * self.signs, np.abs(values)))
        return np.where((metric_matrix := np.column_stack(metrics)) != 0, metric_matrix, np.nan)

    def describe_shift(self, values: np.ndarray, columns: Sequence[Column]) -> str:
        """Checks whether at least `_REJECTION_FRACTION` of the rows exceed the same limit.

        Args:
            values: [rows, columns] unscaled numeric values.
            columns: The table's columns; empty for an array.

        Returns:
            The cause and the fix if `values` has other units, another baseline or more noise than
            the training rows, and otherwise "".
        """
        metrics = self.compute_metrics(values)
        row_counts = (~np.isnan(metrics)).sum(0)
        is_testable = row_counts >= max(_MIN_ROW_COUNT, _MIN_ROW_FRACTION * row_counts.max())
        if self.signs is None:
            is_low_norm = metrics[:, _NORM_INDEX] < self.low[_NORM_INDEX] / _SINGLE_ROW_FACTOR
            is_testable[_NORM_INDEX] |= is_low_norm.sum() == row_counts[_NORM_INDEX] > 0
        exceeding_counts = np.sum([metrics < self.low, metrics > self.high], axis=1)
        is_exceeded = (exceeding_counts >= _REJECTION_FRACTION * row_counts) & is_testable
        directions = ("smaller", "larger")
        if is_exceeded[:, _COLUMN_INDICES].any():
            direction, i = np.argwhere(is_exceeded[:, _COLUMN_INDICES])[0].tolist()
            return (
                f"column {format_column_name(columns, i)} is far {directions[direction]} than "
                f"in training, where it was {self.mean[i]:.3g} ± {self.std[i]:.2g}. Use the same "
                "units, or add such rows to the training data"
            )
        if is_exceeded[:, _NORM_INDEX].any():
            return (
                f"their values are far {directions[is_exceeded[:, _NORM_INDEX].argmax()]} than in "
                "training. Use the same units, such as 0 to 255"
            )
        if is_exceeded.any():
            return (
                "they deviate far more from the training mean, because of another baseline or "
                "noise. To remove noise, run dae train with --corruption=gaussian, no --components "
                "or --power, and --noise set to its standard deviation divided by the data range"
            )
        return ""

    @classmethod
    def fit_shared(
        cls, values: np.ndarray, corrupted_values: np.ndarray | None, checks_deviation: bool
    ) -> Self:
        """Fits the statistics of columns that share one scale.

        Args:
            values: A sample of unscaled training rows.
            corrupted_values: The same rows under the training corruption, if any.
            checks_deviation: Whether the deviation metric has an upper limit.

        Returns:
            Statistics with limits on the row norm and the row deviation, but not on single values.
        """
        # In-sample deviations are biased low, so the mean and std are fitted on the even rows, and
        # the limits on the odd rows.
        mean, std = compute_moments(values[::2])
        std += 0.03 * (np.sqrt(np.nanmean(std**2)) or 1)
        statistics = cls(np.where(np.isnan(mean), np.nan, 1.0), mean, std, None, mean, mean)
        samples = [rows[1::2] for rows in (values, corrupted_values) if rows is not None]
        low, high = statistics._compute_limits(samples)
        low[_DEVIATION_INDEX] = -np.inf
        high[_DEVIATION_INDEX] = high[_DEVIATION_INDEX] if checks_deviation else np.inf
        return dataclasses.replace(statistics, low=low, high=high)

    @classmethod
    def fit_columns(
        cls, values: np.ndarray, corrupted_values: np.ndarray | None, *extremes: np.ndarray
    ) -> Self:
        """Fits the statistics of columns that have separate scales.

        Args:
            values: A sample of unscaled training rows.
            corrupted_values: The same rows under the training corruption, if any.
            *extremes: Each column's minimum, and its maximum, over all training rows.

        Returns:
            Statistics with a magnitude metric for each column, and no limit on the deviation.
        """
        (mean, std), (minimum, maximum) = compute_moments(values), extremes
        is_varying = (maximum > minimum) & (std > 0)
        rms = np.where(is_varying, np.hypot(mean, std), np.nan)
        samples = [values]
        if corrupted_values is not None:
            # Scaling and unscaling replaces a zero with rounding error.
            samples.append(np.where(np.abs(corrupted_values) < 1e-4 * rms, 0, corrupted_values))
        signs = np.select([minimum >= 0, maximum <= 0], [1.0, -1.0])
        statistics = cls(rms, mean, np.where(is_varying, std, 1), signs, mean, mean)
        low, high = statistics._compute_limits(samples)
        # The limits are widened to the training extremes, so that a subset of the training rows is
        # accepted. The upper limit grows by a factor of at most 10, to exclude gross outliers.
        min_magnitude, max_magnitude = np.sort(np.abs(extremes), axis=0)
        column_low, column_high = low[_COLUMN_INDICES], high[_COLUMN_INDICES]
        np.minimum(column_low, min_magnitude, out=column_low, where=signs * min_magnitude != 0)
        column_high[:] = max_magnitude.clip(column_high, 10 * column_high)
        is_unused = np.array([False, True, *~is_varying])
        low[is_unused], high[is_unused] = -np.inf, np.inf
        return dataclasses.replace(statistics, low=low, high=high)

    def _compute_limits(self, samples: list[np.ndarray]) -> np.ndarray:
        """Returns the [2, metrics] lower and upper limits of the row metrics.

        The limits span the 2nd to 98th percentiles of both arrays in `samples` (the clean rows and
        any corrupted rows), widened by `_LIMIT_FACTOR`. They are infinite for a metric that is
        defined in fewer than `_MIN_TRAINING_ROW_COUNT` clean rows.
        """
        ranges = []
        for metrics in map(self.compute_metrics, samples):
            counts = (~np.isnan(metrics)).sum(0)
            ranks = np.array([counts // 50, np.maximum(counts - 1 - counts // 50, 0)])
            sorted_metrics = np.vstack([np.sort(metrics, axis=0), np.zeros(metrics.shape[1])])
            percentiles = np.take_along_axis(sorted_metrics, ranks, axis=0)
            ranges.append(np.where(counts >= _MIN_TRAINING_ROW_COUNT, percentiles, np.nan))
        low, high = np.fmin(ranges[0][0], ranges[-1][0]), np.fmax(ranges[0][1], ranges[-1][1])
        limits = [np.minimum(low / _LIMIT_FACTOR, low * _LIMIT_FACTOR), high * _LIMIT_FACTOR]
        return np.where(np.isnan(ranges[0]), [[-np.inf], [np.inf]], limits)
