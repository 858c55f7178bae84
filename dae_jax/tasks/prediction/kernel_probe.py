"""Fits `model.kernel_head` by ridge regression, on numeric labels or on one-hot classes.

The leave-one-out predictions of ridge regression have a closed form. Their loss selects the kernel
width, the L2 penalty and the inverse temperature, so no label is held out for validation.
"""

import jax.numpy as jnp
import numpy as np
import scipy

from dae_jax.io.rows import pad_rows, round_up_to_bucket
from dae_jax.model.architectures import Params
from dae_jax.model.heads import ClassificationHead, Head
from dae_jax.model.kernel_head import compute_fourier_features

_FREQUENCY_COUNT = 1536
_KERNEL_GAMMAS = (0.1, 0.5, 1.5)
_PENALTIES, _INVERSE_TEMPERATURES = np.logspace(-2.5, 1.5, 9), np.geomspace(1, 40, 17)


def fit_kernel_head(
    inputs: np.ndarray,
    boundaries: tuple[int, int],
    y: np.ndarray,
    head: Head,
    weights: np.ndarray | None,
) -> Params:
    """Fits a kernel head on random Fourier features.

    Args:
        inputs: A [rows, features] array whose columns are the code, the numeric columns and the
            one-hot columns, in that order.
        boundaries: The indices at which the code and the numeric columns end.
        y: Class indices or standardised numbers.
        head: The output type, which is classification or regression.
        weights: Sample weights, or None for equal ones.

    Returns:
        The head's `kernel`, `bias` and `frequencies`.
    """
    weights = np.ones(len(y)) if weights is None else weights.astype(float)
    targets = y[:, None].astype(float)
    if isinstance(head, ClassificationHead):
        targets = np.eye(head.output_count)[y]
    mean, sqrt_weights = np.average(targets, 0, weights), np.sqrt(weights)[:, None]
    spectrum = _sample_frequencies(inputs.astype(float), boundaries, targets - mean)
    # The rows are padded, so that most row counts share one array shape and one compilation.
    padded_inputs = jnp.asarray(pad_rows(inputs, round_up_to_bucket(len(y))))
    min_loss = np.inf
    best_params: Params = {}
    for gamma in _KERNEL_GAMMAS:
        frequencies = jnp.asarray(np.sqrt(2 * gamma) * spectrum, jnp.float32)
        features = np.array(compute_fourier_features(padded_inputs, frequencies))[: len(y)]
        features = sqrt_weights * features
        eigenvalues, eigenvectors = np.linalg.eigh(features @ features.T)
        projected_targets = eigenvectors.T @ (sqrt_weights * (targets - mean))
        for penalty in _PENALTIES:
            coefficients = eigenvectors @ (projected_targets / (eigenvalues + penalty)[:, None])
            inverse_diagonal = eigenvectors**2 @ (1 / (eigenvalues + penalty))
            leave_one_out_errors = coefficients / sqrt_weights / inverse_diagonal[:, None]
            loss, factor = _select_temperature(targets - leave_one_out_errors, y, head, weights)
            if loss < min_loss:
                params = {"kernel": factor * features.T @ coefficients, "bias": factor * mean}
                min_loss, best_params = loss, params | {"frequencies": frequencies}
    return {name: np.array(array, np.float32) for name, array in best_params.items()}


def _select_temperature(
    outputs: np.ndarray, y: np.ndarray, head: Head, weights: np.ndarray
) -> tuple[float, float]:
    """Returns the minimum loss over `_INVERSE_TEMPERATURES`, and the value that attains it.

    The loss is the cross-entropy of the scaled `outputs` against the labels `y`, with the sample
    weights `weights`. If `head` is a regression head, the loss is the squared error, and the
    inverse temperature is 1.
    """
    if not isinstance(head, ClassificationHead):
        return weights @ np.square(outputs[:, 0] - y), 1.0
    margins = outputs - outputs[np.arange(len(y)), y, None]
    # Label smoothing prevents probabilities of 1 when a few rows are all classified correctly.
    smoothed_margins = margins - margins.mean(1, keepdims=True) / (len(y) + 2)
    return min(
        (weights @ scipy.special.logsumexp(beta * smoothed_margins, 1), beta)
        for beta in _INVERSE_TEMPERATURES
    )


def _sample_frequencies(
    inputs: np.ndarray, boundaries: tuple[int, int], targets: np.ndarray
) -> np.ndarray:
    """Returns a [features, 2 × `_FREQUENCY_COUNT`] matrix of random Fourier frequencies.

    `boundaries` contains the indices at which the code and the numeric columns of `inputs` end.
    Half of the frequencies apply to the code. The other half apply to the numeric and one-hot
    columns, and are scaled by each column's relevance to `targets`.
    """
    code_size = boundaries[0]
    code, columns = inputs[:, :code_size], inputs[:, code_size:]
    _, numeric_columns, one_hot_columns = np.hsplit(inputs, boundaries)
    scales = np.concatenate(
        [_invert_std(numeric_columns.std(0)), np.ones(one_hot_columns.shape[1])]
    )
    standardized_columns = columns * scales
    scales *= _compute_relevance(
        standardized_columns * _compute_normalizer(standardized_columns), targets
    )
    scales *= _compute_normalizer(columns * scales)
    rng = np.random.default_rng(0)
    blocks = [np.full(code_size, _compute_normalizer(code)), scales]
    spectrum = scipy.linalg.block_diag(
        *(block[:, None] * rng.normal(size=(len(block), _FREQUENCY_COUNT)) for block in blocks)
    )
    # A mixture of kernel widths fits both low and high frequencies.
    return spectrum * np.exp(rng.uniform(-0.7, 0.5, 2 * _FREQUENCY_COUNT))


def _compute_relevance(x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the relevance of each column of `x` for predicting `targets`.

    The relevance is the norm, over all rows, of the derivative of a kernel ridge regression with
    respect to the column (Radhakrishnan et al., 2024).
    """
    kernel = np.exp(-0.5 * scipy.spatial.distance.cdist(x, x, "sqeuclidean"))
    dual_coefficients = np.linalg.solve(kernel + 0.3 * np.eye(len(x)), targets)
    gradients = (
        (kernel * coefficients) @ x - (kernel @ coefficients)[:, None] * x
        for coefficients in dual_coefficients.T
    )
    return np.sqrt(np.sum([np.square(gradient).sum(0) for gradient in gradients], axis=0))


def _compute_normalizer(x: np.ndarray) -> np.ndarray:
    """Returns the factor that gives `x` a total variance of 1, or 0 if `x` is constant."""
    return _invert_std(np.sqrt(x.var(0).sum()))


def _invert_std(std: np.ndarray) -> np.ndarray:
    """Returns 1 / `std`, or 0 where `std` is at most 1e-6."""
    return (std > 1e-6) / np.maximum(std, 1e-6)
