"""Selects and fits the scaling of numeric values, on training rows only."""

import dataclasses
import functools

import numpy as np

from dae_jax.errors import DaeError, lookup_option
from dae_jax.io.rows import Rows, make_fixed_permutation
from dae_jax.preprocessing import raw_values
from dae_jax.preprocessing.column_shift import SENTINEL_CODES
from dae_jax.preprocessing.preprocessor import MAX_SCALED_MAGNITUDE, Preprocessor
from dae_jax.preprocessing.transforms import Power, fit_components
from dae_jax.tables.columns import Column
from dae_jax.tables.value_formats import MissingTokens, parse_missing_codes

_MAX_SAMPLE_VALUE_COUNT = 2**23


@dataclasses.dataclass(frozen=True)
class Ranges:
    """The minimum and maximum of each numeric column and of each row.

    Attributes:
        low: The minimum of each numeric column, or NaN if all of its values are missing.
        high: The maximum of each numeric column, or NaN if all of its values are missing.
        row_low: The minimum numeric value of each row. It is empty for sparse data.
        row_high: The maximum numeric value of each row. It is empty for sparse data.
        has_missing: Whether any value is missing.
    """

    low: np.ndarray
    high: np.ndarray
    row_low: np.ndarray
    row_high: np.ndarray
    has_missing: bool


def fit_preprocessor(
    raw_rows: Rows,
    columns: tuple[Column, ...],
    scaling: str,
    needs_unit_range: bool,
    missing: MissingTokens = None,
) -> Preprocessor:
    """Fits the offset and the scale of each numeric column.

    Args:
        raw_rows: The unscaled training rows.
        columns: The table's columns; empty for an array.
        scaling: "auto", "shared", "columns" or "none".
        needs_unit_range: Whether the likelihood requires values in [0, 1].
        missing: The tokens that mark a missing value, or None for the defaults.

    Returns:
        A preprocessor without transforms.

    Raises:
        DaeError: If the values are infinite, all missing, outside a required [0, 1], or contain an
            undeclared sentinel code.
    """
    lookup_option("scaling", scaling, dict.fromkeys(("auto", "shared", "columns", "none")))
    input_columns, sentinels = raw_values.order_input_columns(columns), parse_missing_codes(missing)
    if not columns:
        mask_values = functools.partial(raw_values.mask_sentinels, sentinels=sentinels)
        raw_rows = dataclasses.replace(raw_rows, transform=mask_values)
    numeric_count = raw_rows.width - sum(bool(column.categories) for column in input_columns)
    ranges = find_ranges(raw_rows, numeric_count, input_columns)
    low, high = np.nan_to_num([ranges.low, ranges.high])
    is_image = raw_rows.source.ndim > 2
    minimum, maximum = _find_robust_range(ranges, is_image)
    if not (is_image or columns or raw_rows.is_sparse):
        is_image = has_pixel_ranges(low, np.minimum(high, maximum))
    if scaling == "auto" and needs_unit_range:
        is_in_unit_range = low.min(initial=0) >= 0 and high.max(initial=0) <= 1
        if not (is_in_unit_range or (is_image and minimum >= 0)):
            raise DaeError(
                f"This loss or method needs values in [0, 1], but they range from {low.min():g} to "
                f"{high.max():g}: set loss to squared, or scaling to shared."
            )
        scaling = "shared"
    elif scaling == "auto":
        scaling = "shared" if is_image else "maximum" if raw_rows.is_sparse else "columns"

    offset, scale = np.zeros(numeric_count), np.ones(numeric_count)
    if scaling == "shared":
        # Values in [0, 1] that are not pixels may be probabilities, so they are not rescaled.
        is_probability = not is_image and minimum >= 0 and maximum <= 1
        bounds = (0.0, 1.0) if is_probability else _infer_intensity_range(minimum, maximum)
        offset, scale = offset + bounds[0], scale * (bounds[1] - bounds[0])
        low, high = low.clip(*bounds), high.clip(*bounds)
    elif scaling == "maximum":
        scale = np.where((low == 0) & (high == 0), 1, np.maximum(-low, high))
    elif scaling == "columns":
        sample_size = max(500, _MAX_SAMPLE_VALUE_COUNT // raw_rows.width)
        sample = raw_rows.select_rows(np.sort(make_fixed_permutation(len(raw_rows))[:sample_size]))
        values = np.concatenate(list(sample.iter_chunks()))[:, :numeric_count]
        sorted_values = np.sort(values.astype(np.float64), axis=0)
        if missing is None:
            _reject_undeclared_sentinels(sorted_values, low, high, input_columns)
        offset, scale = _compute_robust_moments(sorted_values, low, high)
    row_shape, has_missing = tuple(raw_rows.source.shape[1:]), ranges.has_missing
    unobserved_indices = tuple(np.flatnonzero(np.isnan(ranges.low)).tolist())
    fields = scaling, offset, scale, low, high, row_shape, has_missing, columns
    return Preprocessor(*fields, sentinel_values=sentinels, unobserved_indices=unobserved_indices)


def with_transforms(
    preprocessor: Preprocessor, raw_rows: Rows, power: float | None, components: int | None
) -> Preprocessor:
    """Adds the requested power transform and PCA projection to `preprocessor`.

    Args:
        preprocessor: The preprocessor, which is returned unchanged if it already has transforms.
        raw_rows: The unscaled training rows.
        power: The exponent of the power transform, or None for no power transform.
        components: The number of principal components, or None for no projection.

    Returns:
        A copy of `preprocessor` with the fitted transforms.

    Raises:
        DaeError: If a column is categorical, or `power` is set for values outside [0, 1].
    """
    if preprocessor.transforms or (power in (None, 1) and components is None):
        return preprocessor
    if names := [column.name for column in preprocessor.input_columns if column.categories]:
        raise DaeError(
            f"power and components need numeric columns, but column {names[0]!r} is categorical: "
            "list it under ignore, or unset power and components."
        )
    if power is not None and power != 1:
        if not preprocessor.scales_to_unit_range:
            raise DaeError(f"power={power:g} needs values in [0, 1]: set scaling to shared.")
        preprocessor = dataclasses.replace(preprocessor, transforms=(Power(power),))
    if components is None:
        return preprocessor
    scaled_rows = Rows(raw_rows.source, raw_rows.index, preprocessor.compute_inputs)
    projection = fit_components(scaled_rows, components)
    return dataclasses.replace(preprocessor, transforms=(*preprocessor.transforms, projection))


def find_ranges(raw_rows: Rows, numeric_count: int, input_columns: list[Column]) -> Ranges:
    """Returns the extremes of the first `numeric_count` columns of `raw_rows`, in one pass."""
    low, high, has_missing = np.full(raw_rows.width, np.nan), np.full(raw_rows.width, np.nan), False
    row_limits = [np.empty((2, 0))]
    if raw_rows.is_sparse:
        matrix = raw_rows.source[raw_rows.index]
        low, high = matrix.nanmin(axis=0).toarray().ravel(), matrix.nanmax(axis=0).toarray().ravel()
        has_missing = bool(np.isnan(matrix.data).any())
    for chunk in () if raw_rows.is_sparse else raw_rows.iter_chunks():
        low, high = np.fmin(low, np.fmin.reduce(chunk)), np.fmax(high, np.fmax.reduce(chunk))
        has_missing = has_missing or bool(np.isnan(chunk).any())
        if numeric_count:
            values = chunk[:, :numeric_count]
            row_limits.append(np.array([np.fmin.reduce(values, 1), np.fmax.reduce(values, 1)]))
    limits = np.array([low, high], np.float64)
    raw_values.validate_finite(limits, input_columns)
    if np.isnan(limits).all():
        raise DaeError("Every value is missing: the data is empty.")
    (low, high), (row_low, row_high) = limits[:, :numeric_count], np.hstack(row_limits)
    return Ranges(low, high, row_low, row_high, has_missing)


def has_pixel_ranges(low: np.ndarray, high: np.ndarray) -> bool:
    """Returns whether the column minima `low` and maxima `high` look like those of image pixels.

    There must be at least 32 columns and no negative minimum. The median maximum must be at least
    half of the largest maximum, and the median minimum less than a tenth of it.
    """
    if low.min(initial=0) < 0 or len(high) < 32:
        return False
    return bool(np.median(high) >= 0.5 * high.max() > 5 * np.median(low))


def _find_robust_range(ranges: Ranges, is_image: bool) -> tuple[float, float]:
    """Returns the overall minimum and maximum of `ranges`, excluding outliers.

    Outliers are excluded if they occur in at most 1% of the rows or, if `is_image` is true, in at
    most 0.1% of the pixel positions.
    """
    minimum = np.fmin.reduce(ranges.low, initial=np.nan)
    maximum = np.fmax.reduce(ranges.high, initial=np.nan)
    extreme_sets = [(ranges.row_low, ranges.row_high, 100), (ranges.low, ranges.high, 1000)]
    for minima, maxima, trim_divisor in extreme_sets if is_image else extreme_sets[:1]:
        minima, maxima = np.sort(minima[~np.isnan(minima)]), np.sort(maxima[~np.isnan(maxima)])
        if len(minima) >= 32:
            trim_count = -(-len(minima) // trim_divisor)
            lower_bound, upper_bound = minima[trim_count], maxima[-1 - trim_count]
            margin = upper_bound - lower_bound if upper_bound > lower_bound else np.inf
            minimum = max(minimum, minima[minima >= lower_bound - margin][0])
            maximum = min(maximum, maxima[maxima <= upper_bound + margin][-1])
    return float(np.nan_to_num(minimum)), float(np.nan_to_num(maximum))


def _infer_intensity_range(minimum: float, maximum: float) -> tuple[float, float]:
    """Returns the intensities to map to 0 and 1, for data in the range [`minimum`, `maximum`]."""
    lower_bound = 0.0 if 0 <= minimum <= 0.1 * maximum else minimum
    for data_range in (1.0, 255.0):
        if lower_bound == 0 and data_range / 2 <= maximum <= data_range:
            return 0.0, data_range
    return lower_bound, maximum if maximum > lower_bound else lower_bound + 1


def _reject_undeclared_sentinels(
    sorted_values: np.ndarray, low: np.ndarray, high: np.ndarray, input_columns: list[Column]
) -> None:
    """Rejects a column whose minimum or maximum seems to be an undeclared missing-value code.

    Args:
        sorted_values: A [rows, columns] sample of the training values, with each column sorted.
        low: The minimum of each column.
        high: The maximum of each column.
        input_columns: The table's columns, for the error message; empty for an array.

    Raises:
        DaeError: If a minimum or maximum is in `SENTINEL_CODES`, makes up at least 2% and at least
            3 of the column's values, and is over two standard deviations from every other value.
    """
    for extreme_values in (low, high):
        for i in np.flatnonzero(np.isin(extreme_values.round(2), SENTINEL_CODES)).tolist():
            code, values = extreme_values[i], sorted_values[~np.isnan(sorted_values[:, i]), i]
            other_values = values[values != code]
            code_count = len(values) - len(other_values)
            if code_count < max(3, 0.02 * len(values)) or not len(other_values):
                continue
            if abs(other_values - code).min() > 2 * other_values.std() > 0:
                raise DaeError(
                    f"Column {raw_values.format_column_name(input_columns, i)} is {code:g} in "
                    f"{1 - len(other_values) / len(values):.0%} of its values, and otherwise from "
                    f"{other_values[0]:g} to {other_values[-1]:g}. If that marks a missing value, "
                    f"pass --missing={code:g}, with any other missing-value tokens; "
                    "if it is a real value, pass --missing=NA."
                )


def _compute_robust_moments(
    sorted_values: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's mean and standard deviation in `sorted_values`, with outliers clipped.

    `low` and `high` are the column minima and maxima over all training rows. A standard deviation
    of zero is replaced by `high` − `low`, or by 1 for a constant column.
    """
    sorted_values[0] = np.where(np.isnan(sorted_values[0]), low, sorted_values[0])
    observed_count = (~np.isnan(sorted_values)).sum(0)
    trim_count = np.where(observed_count >= 5, np.ceil(observed_count / 100), 0).astype(int)
    ranks = np.array([trim_count, observed_count - 1 - trim_count])
    lower_bound, upper_bound = np.take_along_axis(sorted_values, ranks, axis=0)
    # A nearly constant column has no scale by which to identify outliers.
    margin = np.where(upper_bound > lower_bound, upper_bound - lower_bound, np.inf)
    values = sorted_values.clip(lower_bound - margin, upper_bound + margin)
    mean, std = np.nanmean(values, axis=0), np.where(high > low, np.nanstd(values, axis=0), 0)
    # The minimum scale prevents a rarely non-zero flag or pixel from being clipped.
    min_scale = np.nanmax(np.abs(values - mean), axis=0) / MAX_SCALED_MAGNITUDE
    fallback_scale = np.where(high > low, high - low, 1)
    return mean, np.where(std > 0, np.maximum(std, min_scale), fallback_scale)
