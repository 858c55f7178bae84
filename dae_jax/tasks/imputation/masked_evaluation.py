"""Measures imputation error by masking observed values."""

from collections.abc import Callable

import numpy as np

_ROUND_COUNT = 5
ImputeFunction = Callable[[np.ndarray], np.ndarray]


def compute_masked_errors(
    impute_fn: ImputeFunction,
    values: np.ndarray,
    numeric_count: int,
    round_count: int = _ROUND_COUNT,
) -> np.ma.MaskedArray:
    """Masks a different fifth of `values` in each round, and compares the imputations with them.

    Args:
        impute_fn: A function that maps rows with NaN to imputed rows.
        values: A [rows, columns] array, with NaN for missing values.
        numeric_count: The number of leading columns that are numeric.
        round_count: The number of rounds, at most 5.

    Returns:
        A [rows, columns] masked array of errors: the squared error of a numeric value, and 1 for
        a wrong category or 0 for a correct one. Missing and unevaluated values are masked.
    """
    round_indices = np.random.default_rng(0).integers(_ROUND_COUNT, size=values.shape)
    imputed_values = np.full_like(values, np.nan)
    for mask in (round_indices == index for index in range(round_count)):
        imputed_values = np.where(mask, impute_fn(np.where(mask, np.nan, values)), imputed_values)
    errors = np.ma.masked_invalid(np.square(imputed_values - values))
    errors[:, numeric_count:] = errors[:, numeric_count:] > 0
    return errors
