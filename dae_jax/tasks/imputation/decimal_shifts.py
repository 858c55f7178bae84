"""Identifies the numbers that may be ten times their true value, from their final digit.

A misplaced decimal point or an extra zero makes the final digit zero. The module `correction`
compares the probability of each such number with the probability of that number divided by ten.
"""

from typing import NamedTuple, Self

import numpy as np

_RESOLUTIONS = 10.0 ** np.arange(-12, 10)
_MAX_RECURRING_COUNT = 32


class RoundNumbers(NamedTuple):
    """Statistics of the round training values: the nonzero values whose final digit is zero.

    Attributes:
        resolution: For each column, the largest power of ten that divides every training value in
            original units.
        fraction: For each column, the fraction of nonzero values that are round, clipped to at
            least 0.1.
        recurring: A [columns, values] array of the most frequent round values that occur more than
            once, padded with zeros.
    """

    resolution: np.ndarray
    fraction: np.ndarray
    recurring: np.ndarray

    @classmethod
    def fit(cls, raw_values: np.ndarray) -> Self:
        """Returns the statistics of [rows, columns] `raw_values`, which are NaN where missing."""
        resolution, fraction = np.ones((2, raw_values.shape[1]))
        recurring_values = np.zeros((raw_values.shape[1], _MAX_RECURRING_COUNT))
        for index, column in enumerate(raw_values.T):
            values, counts = np.unique(column[np.abs(column) > 0], return_counts=True)
            is_divisor = _is_multiple(values[:, None], _RESOLUTIONS).all(0)
            resolution[index] = _RESOLUTIONS[is_divisor].max(initial=_RESOLUTIONS[0])
            round_counts = counts * _is_multiple(values, 10 * resolution[index])
            fraction[index] = max(0.1, round_counts.sum() / max(1, counts.sum()))
            top_indices = np.argsort(-round_counts, kind="stable")[:_MAX_RECURRING_COUNT]
            is_recurring = round_counts[top_indices] > 1
            recurring_values[index, : len(top_indices)] = values[top_indices] * is_recurring
        return cls(resolution, fraction, recurring_values)

    def find_candidates(self, raw_values: np.ndarray) -> np.ndarray:
        """Returns the mask of `raw_values` that are round, nonzero and not in `recurring`."""
        is_candidate = _is_multiple(raw_values, 10 * self.resolution) & (raw_values != 0)
        for values in self.recurring.T:
            is_candidate &= np.abs(raw_values - values) > self.resolution
        return is_candidate


def _is_multiple(values: np.ndarray, divisors: np.ndarray | float) -> np.ndarray:
    """Returns whether `values` are multiples of `divisors`, to the precision of float32."""
    return np.abs(np.round(values / divisors) * divisors - values) <= 2e-7 * np.abs(values)
