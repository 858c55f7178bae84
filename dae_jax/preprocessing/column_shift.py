"""Detects input columns that are encoded differently from the training data.

The checks compare input values with each column's training minimum and maximum, so any subset of
the training rows passes them.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from dae_jax.preprocessing.raw_values import compute_moments, format_column_name
from dae_jax.tables.columns import MOSTLY_MISSING, Column

# This index distinguishes a category that is absent from the training data from a missing value.
UNSEEN_CATEGORY = -1
# Values that instruments and surveys conventionally use to mark a missing value.
SENTINEL_CODES = (-200, -888, -999, -999.9, -999.25, -9999, -99999, 999, 999.9, 9999, 99999)

_MIN_ROW_COUNT, _MIN_REPEAT_COUNT = 5, 3
_SIGNIFICANCE_LEVEL = 1e-5
# Thresholds on the fraction of a column's values that are affected.
_WARNING_FRACTION, _MAJORITY_FRACTION, _TOTAL_FRACTION = 0.2, 0.5, 0.9
_MAX_MEDIAN_SHIFT_IN_STDS = 2.5
_MIN_YEAR, _MAX_YEAR = 1900, 2100


class ColumnShift(NamedTuple):
    """A distribution shift in one column; `cause` describes it in a warning or error message."""

    column_index: int
    cause: str
    is_error: bool


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnStatistics:
    """Statistics of the training data. Every array has one entry for each input column.

    Attributes:
        observed_count: The number of observed training values.
        minimum: The lowest value, widened by any training noise. It is NaN for columns that have
            no range check: categories, dates and constants.
        maximum: The highest value, widened by any training noise. It is NaN where `minimum` is NaN.
        mean: The mean of the observed training values.
        std: The standard deviation of the observed training values.
        is_trending: Whether the column contains years or is monotonic, so that later rows are
            expected to be outside its training range.
        missing_fraction: The fraction of missing values.
        novelty_fraction: The Good-Turing estimate of the probability of an unseen category.
    """

    observed_count: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    is_trending: np.ndarray
    missing_fraction: np.ndarray
    novelty_fraction: np.ndarray


def fit_column_statistics(
    sample: np.ndarray, limits: np.ndarray, category_start: int, row_count: int
) -> ColumnStatistics:
    """Returns the training statistics that `check_columns` needs.

    Args:
        sample: [rows, columns] unscaled training values, in the order of the training rows.
        limits: The [2, columns] minimum and maximum over all training rows, with NaN for columns
            that have no range check.
        category_start: The index of the first categorical column.
        row_count: The number of training rows.

    Returns:
        One entry of each statistic for each column of `sample`.
    """
    values: np.ndarray = sample.astype(np.float64)
    missing_fraction = np.isnan(sample).mean(0)
    is_trending, novelty_fraction = np.zeros(sample.shape[1], bool), np.zeros(sample.shape[1])
    for index, series in enumerate(values.T):
        observed_values = series[np.isfinite(series)]
        if index >= category_start:
            singleton_count = (np.unique(observed_values, return_counts=True)[1] == 1).sum()
            novelty_fraction[index] = singleton_count / max(1, len(observed_values))
        else:
            diffs = np.diff(observed_values)
            is_sorted = ((diffs >= 0).all() or (diffs <= 0).all()) and np.count_nonzero(diffs) > 3
            is_trending[index] = is_sorted or is_year(observed_values)
    observed_count, (minimum, maximum) = row_count * (1 - missing_fraction), limits
    mean, std = compute_moments(values)
    return ColumnStatistics(
        observed_count, minimum, maximum, mean, std, is_trending, missing_fraction, novelty_fraction
    )


def check_columns(
    statistics: ColumnStatistics, values: np.ndarray, columns: Sequence[Column], subject: str
) -> str:
    """Finds columns in a different encoding, and warns about empty or partly shifted columns.

    Args:
        statistics: The statistics of the training rows.
        values: [rows, columns] unscaled input values, with `UNSEEN_CATEGORY` for new categories.
        columns: The table's columns; empty for an array.
        subject: The start of each warning, such as "The test rows".

    Returns:
        A description of the columns that have a sentinel code, other units or only unseen
        categories, or "" if there are none.
    """
    error_messages = []
    for index, description, is_error in _find_shifts(statistics, values, columns):
        message = f"column {format_column_name(columns, index)} {description}"
        if is_error:
            error_messages.append(message)
        else:
            warnings.warn(f"{subject} may be unlike the training rows: {message}.", stacklevel=2)
    return ". Also, ".join(error_messages[:5])


def _find_shifts(
    statistics: ColumnStatistics, values: np.ndarray, columns: Sequence[Column]
) -> Iterator[ColumnShift]:
    missing_fraction = np.isnan(values).mean(0)
    is_empty = (missing_fraction >= _TOTAL_FRACTION) & (len(values) >= _MIN_ROW_COUNT)
    is_empty &= statistics.missing_fraction < _MAJORITY_FRACTION
    for index in np.flatnonzero(is_empty).tolist():
        description = (
            f"is empty in {missing_fraction[index]:.0%} of the rows, against "
            f"{statistics.missing_fraction[index]:.0%} in training, so results rely on the other "
            "columns"
        )
        yield ColumnShift(index, description, is_error=False)
    # The margin tolerates the rounding error of values that were stored as float32.
    margin = 1e-6 * np.maximum(np.abs(statistics.minimum), np.abs(statistics.maximum))
    is_outside = (values < statistics.minimum - margin) | (values > statistics.maximum + margin)
    for index in np.flatnonzero(is_outside.any(0)).tolist():
        observed_values = values[~np.isnan(values[:, index]), index]
        outliers = values[is_outside[:, index], index]
        shift = _find_sentinel(statistics, index, len(observed_values), outliers)
        if shift is None or not shift.is_error:
            shift = _find_range_shift(statistics, index, observed_values, len(outliers)) or shift
        if shift:
            yield shift
    for index, column in enumerate(columns):
        # Unseen values are expected in identifier, postcode and free-text columns.
        is_closed = column.categories and column.not_imputed_reason in ("", MOSTLY_MISSING)
        if is_closed and (shift := _find_recoding(statistics, index, values, column)):
            yield shift


def _find_sentinel(
    statistics: ColumnStatistics, index: int, observed_count: int, outliers: np.ndarray
) -> ColumnShift | None:
    """Returns a shift if column `index` seems to use a sentinel for missing values, or else None.

    `outliers` contains those of its `observed_count` values that are outside the range in
    `statistics`. The candidate is the most frequent of the outliers that are negative in a
    non-negative column, or more than one standard deviation outside the range.
    """
    minimum, maximum = statistics.minimum[index], statistics.maximum[index]
    distances = np.maximum(minimum - outliers, outliers - maximum)
    is_separated = (distances > statistics.std[index]) | ((outliers < 0) & (minimum >= 0))
    if not is_separated.any():
        return None
    unique_values, counts = np.unique(outliers[is_separated], return_counts=True)
    value, count = unique_values[counts.argmax()], int(counts.max())
    is_conventional = value.round(2) in SENTINEL_CODES
    is_error = count >= _MIN_REPEAT_COUNT and 2 * count > is_separated.sum()
    if is_error and not is_conventional:
        is_expected = statistics.is_trending[index] and value > 0
        training_count = statistics.observed_count[index]
        is_error = not is_expected and _is_significant(count, observed_count, training_count)
    if not (is_error or is_conventional):
        return None
    description = (
        f"is {value:g} in {count / observed_count:.1%} of the rows, but ranged from "
        f"{minimum:g} to {maximum:g} in training. If that code marks a missing value, leave those "
        f"values empty, or pass --missing={value:g}"
    )
    return ColumnShift(index, description, bool(is_error))


def _find_range_shift(
    statistics: ColumnStatistics, index: int, values: np.ndarray, outlier_count: int
) -> ColumnShift | None:
    """Returns a shift if many observed `values` of column `index` are out of range, or else None.

    Their number, `outlier_count`, must be at least `_WARNING_FRACTION` of `values`, and pass
    `_is_significant`. Columns that `statistics` marks as trending are exempt.
    """
    fraction, median = outlier_count / len(values), np.median(values)
    is_significant = _is_significant(outlier_count, len(values), statistics.observed_count[index])
    if statistics.is_trending[index] or fraction < _WARNING_FRACTION or not is_significant:
        return None
    mean, std = statistics.mean[index], statistics.std[index]
    description = (
        f"has {fraction:.0%} of its values outside the training range of "
        f"{statistics.minimum[index]:g} to {statistics.maximum[index]:g}: its median is "
        f"{median:.4g}, against {mean:.4g} ± {std:.2g} in training. Use the same units, or add "
        "such rows to the training data"
    )
    is_shifted = abs(median - mean) > _MAX_MEDIAN_SHIFT_IN_STDS * std
    return ColumnShift(index, description, bool(is_shifted and fraction >= _MAJORITY_FRACTION))


def _find_recoding(
    statistics: ColumnStatistics, index: int, values: np.ndarray, column: Column
) -> ColumnShift | None:
    """Returns a shift if column `index` of `values` has significantly many unseen categories."""
    observed_count = int((~np.isnan(values[:, index])).sum())
    unseen_count = int((values[:, index] == UNSEEN_CATEGORY).sum())
    training_count = statistics.observed_count[index]
    novelty_fraction = statistics.novelty_fraction[index]
    fraction = unseen_count / max(1, observed_count)
    is_significant = _is_significant(unseen_count, observed_count, training_count, novelty_fraction)
    if fraction < _WARNING_FRACTION + novelty_fraction or not is_significant:
        return None
    examples = ", ".join(column.categories[:4]) + ", …" * (len(column.categories) > 4)
    description = (
        f"has unseen categories in {fraction:.0%} of the rows, which the model reads as missing. "
        f"Use the training categories ({examples}), or add such rows to the training data"
    )
    return ColumnShift(index, description, fraction >= _TOTAL_FRACTION)


def _is_significant(
    event_count: int, row_count: int, training_count: float, training_fraction: float = 0
) -> bool:
    """Returns whether the p-value of `event_count` is below `_SIGNIFICANCE_LEVEL`.

    If input and training values are exchangeable, the event count is beta-binomial with
    `alpha` = 2 + `training_fraction` × `training_count` and `beta` = `training_count` + 1 −
    `alpha`. The result is False if `row_count` is below `_MIN_ROW_COUNT`.

    Args:
        event_count: The number of input values that are out of range or unseen.
        row_count: The number of observed input values.
        training_count: The number of observed training values.
        training_fraction: The event rate that is estimated from the training values.
    """
    alpha = 2 + training_fraction * training_count
    beta = max(1.0, training_count + 1 - alpha)
    p_value = scipy.stats.betabinom.sf(event_count - 1, row_count, alpha, beta)
    return row_count >= _MIN_ROW_COUNT and p_value < _SIGNIFICANCE_LEVEL


def is_year(values: np.ndarray) -> np.ndarray:
    """Returns for each column of `values` whether all its entries could be calendar years."""
    return ((values % 1 == 0) & (values >= _MIN_YEAR) & (values <= _MAX_YEAR)).all(0)
