"""Temperature scaling (Guo et al., 2017): one factor on the logits, fitted on held-out rows."""

import numpy as np
import scipy

# The prior standard deviation of the logarithm of the inverse temperature.
_PRIOR_STD = 0.4


def fit_inverse_temperature(
    logits: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
) -> np.float32:
    """Fits the inverse temperature of `logits` to the labels `y`.

    Args:
        logits: A [rows, classes] array.
        y: Class indices. Rows of a class that `logits` lacks are ignored.
        weights: Sample weights, or None for equal ones.

    Returns:
        The posterior mode of the factor by which to multiply `logits`. A log-normal prior keeps the
        factor near 1 if there are few rows, or if all rows are classified correctly.
    """
    mask = y < logits.shape[1]
    logits, y, row_weights = logits[mask], y[mask], 1.0 if weights is None else weights[mask]
    margins = logits.astype(float) - logits[np.arange(len(y)), y, None]

    def compute_loss(log_factor: float) -> float:
        losses = scipy.special.logsumexp(np.exp(log_factor) * margins, axis=1)
        return np.sum(row_weights * losses) + 0.5 * (log_factor / _PRIOR_STD) ** 2

    return np.float32(np.exp(scipy.optimize.minimize_scalar(compute_loss, bounds=(-4, 4)).x))
