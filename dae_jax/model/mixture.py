"""A mixture of linear denoising autoencoders, one for each cluster of rows.

Under Gaussian noise, the optimal linear denoiser of a row x in a cluster has the closed form f(x) =
μ + WWᵀ(x − μ), where μ is the cluster's mean and the columns of W are its scaled principal axes.
The energy of x is (x − μ)ᵀ(x − f(x)) / 2s, where s is the noise variance plus the residual variance
outside the principal axes.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dae_jax.model.features import FeatureSpec

# One-hot features are evaluated in blocks of about this size, so the cost is linear in their count.
_BLOCK_SIZE = 128
# Energies are small differences of matmuls, so an accelerator must not reduce their precision.
_matmul = functools.partial(jnp.matmul, precision="highest")


class DenoiserMixture(NamedTuple):
    """The parameters of a mixture. The cluster is the last axis of every array except `scale`.

    Attributes:
        scale: The [features] divisors that normalise a row.
        means: The [features, clusters] cluster means μ.
        weights: The [features, rank, clusters] weights W, which are the scaled principal axes.
        precision: The inverse of each cluster's noise variance plus residual variance.
        negative_log_prior: The negative logarithm of the fraction of rows in each cluster.
        log_volume: Half the log-determinant of each cluster's covariance, shifted so that the
            minimum over the clusters is 0.
    """

    scale: Array
    means: Array
    weights: Array
    precision: Array
    negative_log_prior: Array
    log_volume: Array


def compute_energy(mixture: DenoiserMixture, features: Array) -> Array:
    """Computes the energy of each row of `features` under `mixture`.

    The energy is −logsumexp(log prior − denoising energy) over the clusters, so it is high for a
    row that no cluster reconstructs well.

    Args:
        mixture: The fitted mixture.
        features: The [rows, features] inputs, with no missing values.

    Returns:
        The energy of each row.
    """
    x, means, weights = features / mixture.scale, mixture.means, mixture.weights
    code = _matmul(x, weights.reshape(len(weights), -1)).reshape(len(x), *weights.shape[1:])
    code -= (means[:, None] * weights).sum(0)
    distances = jnp.square(x).sum(1)[:, None] - 2 * _matmul(x, means) + jnp.square(means).sum(0)
    energies = 0.5 * mixture.precision * (distances - jnp.square(code).sum(1)).clip(0)
    return -jax.nn.logsumexp(-energies - mixture.negative_log_prior, 1)


def impute_features(
    mixture: DenoiserMixture,
    features: Array,
    missing_mask: Array,
    solve_fn: Callable[[Array, Array], Array] = jnp.linalg.solve,
) -> Array:
    """Imputes each row of `features` with the conditional mean of its nearest cluster.

    The distance to a cluster is computed over the observed features.

    Args:
        mixture: The fitted mixture.
        features: The [rows, features] inputs.
        missing_mask: True where a feature is missing.
        solve_fn: A function that solves a batch of positive definite linear systems.

    Returns:
        `features` with the missing values imputed.
    """
    x, observed_mask = jnp.where(missing_mask, 0, features / mixture.scale), 1.0 - missing_mask
    distances = _matmul(observed_mask, jnp.square(mixture.means)) - 2 * _matmul(x, mixture.means)
    cluster_indices = distances.argmin(1)
    mean = mixture.means.T[cluster_indices]
    weights = mixture.weights.transpose(2, 0, 1)[cluster_indices]
    missing_weights = missing_mask[..., None] * weights
    # The fixed point of replacing the missing values with the denoiser's output.
    matrices = jnp.eye(weights.shape[-1]) - _matmul(missing_weights.mT, missing_weights)
    code = solve_fn(matrices, _matmul(weights.mT, (observed_mask * (x - mean))[..., None]))
    expected_features = mean + _matmul(weights, code)[..., 0]
    return jnp.where(missing_mask, expected_features * mixture.scale, features)


def compute_conditionals(
    mixture: DenoiserMixture, spec: FeatureSpec, features: Array
) -> tuple[Array, Array]:
    """Computes the attribution and the conditional expectation of each value of `features`.

    Each value is conditioned on the other values of its row.

    Args:
        mixture: The fitted mixture.
        spec: The column layout of `features`.
        features: The [rows, features] inputs, with no missing values.

    Returns:
        A pair of arrays. The first holds the [rows, columns] attributions, each of which is the
        increase in the row's log-likelihood if that value is replaced by its most likely value. The
        second holds the [rows, features] conditional means of the numeric columns and conditional
        probabilities of the categories.
    """
    # With the cluster as the first axis, every matmul here is a standard batched matmul.
    weights, precision = mixture.weights.transpose(2, 0, 1), mixture.precision[:, None, None]
    centred = features / mixture.scale - mixture.means.T[:, None]
    gradient = precision * (centred - _matmul(_matmul(centred, weights), weights.mT))
    log_normalizers = mixture.negative_log_prior + mixture.log_volume
    energies = 0.5 * (gradient * centred).sum(-1) + log_normalizers[:, None]
    log_posterior = jax.nn.log_softmax(-energies, 0)[..., None]

    numeric_slice = slice(spec.numeric)
    curvature = precision * (1 - jnp.square(weights[:, None, numeric_slice]).sum(-1))
    newton_step = gradient[..., numeric_slice] / curvature
    log_maxima = log_posterior + 0.5 * newton_step * gradient[..., numeric_slice]
    posterior = jax.nn.softmax(log_maxima - 0.5 * jnp.log(curvature), 0)
    mean_step = (posterior * newton_step).sum(0) * mixture.scale[numeric_slice]
    means = features[:, numeric_slice] - mean_step
    results = [(jax.nn.logsumexp(log_maxima, 0), means)]

    offsets = np.cumsum([spec.numeric, *spec.categories])
    groups = itertools.groupby(range(len(spec.categories)), lambda i: offsets[i] // _BLOCK_SIZE)
    for column_indices in (list(group) for _, group in groups):
        block = slice(offsets[column_indices[0]], offsets[column_indices[-1] + 1])
        scale, gram_matrix = mixture.scale[block], _matmul(weights[:, block], weights[:, block].mT)
        hessian = precision * (jnp.eye(len(scale)) - gram_matrix) / (scale * scale[:, None])
        columns = spec.feature_columns[block] - spec.feature_columns[block][0]
        one_hot, slopes = features[:, block], gradient[..., block] / scale
        results.append(_score_categories(columns, one_hot, log_posterior, slopes, hessian))
    attributions, expected_features = map(jnp.hstack, zip(*results, strict=True))
    return attributions.clip(0), expected_features


def _score_categories(
    columns: np.ndarray, one_hot: Array, log_posterior: Array, gradient: Array, hessian: Array
) -> tuple[Array, Array]:
    """Returns the attribution of each categorical column, and the probability of each category.

    Args:
        columns: The zero-based column index of each one-hot feature.
        one_hot: The [rows, features] one-hot encoded categories.
        log_posterior: The [clusters, rows, 1] log-probability of each cluster for each row.
        gradient: The [clusters, rows, features] gradient of the energy with respect to `one_hot`.
        hessian: The [clusters, features, features] Hessian of the energy. The energy is quadratic,
            so `gradient` and `hessian` give its exact change when a category is replaced.
    """
    # A matmul with this [features, columns] matrix sums over each column's categories.
    membership_matrix = jnp.asarray(columns[:, None] == np.arange(columns[-1] + 1), one_hot.dtype)
    cross_terms = _matmul(one_hot, hessian * (columns[:, None] == columns))
    removal_energy = _matmul(one_hot * (0.5 * cross_terms - gradient), membership_matrix)
    diagonal = jnp.diagonal(hessian, 0, 1, 2)[:, None]
    energy_change = removal_energy[..., columns] + gradient - cross_terms + 0.5 * diagonal
    log_ratios = jax.nn.logsumexp(log_posterior - energy_change, 0)
    max_log_ratios = jnp.where(membership_matrix, log_ratios[..., None], -jnp.inf).max(1)
    ratios = jnp.exp(log_ratios - max_log_ratios[:, columns])
    return max_log_ratios, ratios / _matmul(ratios, membership_matrix)[:, columns]
