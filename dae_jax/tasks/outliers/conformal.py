"""Converts scores to p-values, and p-values to outliers at a false discovery rate."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from dae_jax.errors import DaeError

FDR = 0.1
_EPSILON = 1e-30
# Each pair (fraction, min_row_count) defines a power law for the upper tail of the scores. The law
# is fitted from the quantiles at 1 − fraction and 1 − 5 × fraction, if there are at least
# min_row_count scores.
_POWER_LAW_ANCHORS = ((0.1, 20), (0.02, 1000), (0.004, 5000), (0.001, 20_000))
# The exponent of a power law is capped, because its two quantiles may nearly coincide if many rows
# are duplicates.
_MAX_EXPONENT = 5.0
# Each fitted exponent is multiplied by this factor, because real tails are often heavier than lower
# quantiles suggest.
_EXPONENT_FACTOR = 0.7


class CalibrationScores(NamedTuple):
    """The scores of rows that the scorer was not fitted on.

    A conformal p-value is a rank among these scores, so it is at least 1 / (len(scores) + 1). That
    is too large for a single outlier in a table of the same size to be significant. Above the
    inliers' scores, p-values are therefore extrapolated by power laws through upper quantiles,
    which are robust to a few outliers.

    Attributes:
        scores: The scores in ascending order.
        outlier_count: The number of highest scores that are outliers under the power laws, at the
            false discovery rate `FDR`. These scores are excluded when ranks are computed.
    """

    scores: np.ndarray
    outlier_count: int = 0

    @classmethod
    def fit(cls, scores: np.ndarray) -> Self:
        """Returns the calibration for the held-out `scores`, with their outliers counted."""
        scores = np.sort(scores).astype(np.float32)
        return cls(scores, int(find_discoveries(cls(scores)._extrapolate_tail(scores), FDR).sum()))

    def compute_p_values(self, scores: np.ndarray) -> np.ndarray:
        """Returns the probability that an inlier's score is at least each of `scores`."""
        inlier_scores = self.scores[: len(self.scores) - self.outlier_count]
        scores = np.asarray(scores, np.float32)
        higher_count = len(inlier_scores) - np.searchsorted(inlier_scores, scores)
        # The offset accounts for the scored row itself, or for the calibration rows that may have
        # been wrongly excluded as outliers.
        offset = 1 / (len(inlier_scores) + 1)
        if self.outlier_count:
            offset = max(offset, self._extrapolate_tail(self.scores[-self.outlier_count :])[0])
        empirical_p_values = (higher_count / (len(inlier_scores) + 1) + offset).clip(max=1)
        tail_p_values = np.minimum(offset, self._extrapolate_tail(scores))
        return np.where(higher_count, empirical_p_values, tail_p_values)

    def compute_threshold(self, level: float) -> float:
        """Returns the score above which p-values are at most `level`."""
        low, high = 0.0, float(np.finfo(np.float32).max)
        for _ in range(64):
            midpoint = np.sqrt(max(low, _EPSILON) * high)
            is_significant = self.compute_p_values(np.array(midpoint)) <= level
            low, high = (low, midpoint) if is_significant else (midpoint, high)
        return float(np.float32(low))

    def invert_tail(self, p_values: np.ndarray) -> np.ndarray:
        """Returns the score at which the fitted power laws reach each of `p_values`.

        The score is infinite for a p-value above the range of every power law. If there are too few
        calibration scores to fit a power law, every result is the maximum calibration score.
        """
        scores = [
            np.exp(anchor + (np.log(fraction / p_values) / exponent).clip(0, 30))
            + np.where(p_values > fraction, np.inf, 0)
            for fraction, anchor, exponent in self._fit_power_laws()
        ]
        return np.min(scores, 0) if scores else np.full(np.shape(p_values), self.scores[-1])

    def _extrapolate_tail(self, scores: np.ndarray) -> np.ndarray:
        """Returns the lowest p-value that a fitted power law gives each of `scores`.

        A power law applies only above its anchor score. The p-value is 1 if no power law applies.
        """
        log_scores, log_p = np.log(scores.astype(float) + _EPSILON), np.zeros(np.shape(scores))
        for fraction, anchor, exponent in self._fit_power_laws():
            extrapolated_log_p = np.log(fraction) - exponent * (log_scores - anchor)
            log_p = np.where(log_scores > anchor, np.minimum(log_p, extrapolated_log_p), log_p)
        return np.exp(log_p).clip(_EPSILON)

    def _fit_power_laws(self) -> Iterator[tuple[float, float, float]]:
        """Yields `(fraction, anchor, exponent)` for each power law that has enough scores.

        `anchor` is the logarithm of the score that `fraction` of the calibration scores exceed.
        Above that score, the log p-value is log(fraction) − exponent × (log(score) − anchor).
        """
        for fraction, min_row_count in _POWER_LAW_ANCHORS:
            if len(self.scores) >= min_row_count:
                quantiles = np.quantile(self.scores, [1 - 5 * fraction, 1 - fraction])
                lower_log_score, anchor = np.log(quantiles + _EPSILON)
                exponent = _EXPONENT_FACTOR * np.log(5) / max(anchor - lower_log_score, _EPSILON)
                yield fraction, anchor, min(exponent, _MAX_EXPONENT)


def find_discoveries(p_values: np.ndarray, fdr: float) -> np.ndarray:
    """Applies the Benjamini–Hochberg procedure to `p_values` at the rate `fdr`.

    Args:
        p_values: The p-value of each row.
        fdr: The false discovery rate.

    Returns:
        A mask that is true for the rows whose null hypothesis is rejected, which are the outliers.

    Examples:
        >>> find_discoveries(np.array([0.04, 0.5, 0.03, 0.2]), 0.1).tolist()
        [True, False, True, False]
    """
    check_rate("fdr", fdr)
    # Equivalent to `scipy.stats.false_discovery_control`, whose import takes 0.65 CPU-seconds:
    # 11% of `dae score` on 5,000 rows with a warm compilation cache.
    sorted_p_values, count = np.sort(p_values), len(p_values)
    is_rejected = sorted_p_values <= fdr * np.arange(1, count + 1) / count
    return p_values <= sorted_p_values[is_rejected].max(initial=-1)


def check_rate(name: str, rate: float) -> None:
    """Raises `DaeError` unless `rate`, the value of the parameter `name`, is in (0, 1)."""
    if not 0 < rate < 1:
        raise DaeError(f"{name} must be above 0 and below 1, such as 0.05, not {rate}.")
