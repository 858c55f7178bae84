"""Fits a `DenoiserMixture` by k-means and a closed-form linear denoiser for each cluster."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from dae_jax.model.mixture import DenoiserMixture

# The variance of the Gaussian noise that the denoisers remove.
_NOISE_VARIANCE = 0.01
# The divisor of one-hot features, keyed by `MixtureSpec.scales_by_range`. A small divisor favours
# the detection of wrong categories, and a large divisor favours the detection of wrong numbers.
_CATEGORY_SCALES = {False: 2.0, True: 0.6}
_RANK = 16
# The axes of all clusters lie in a principal subspace of this dimension.
_SUBSPACE_DIMENSION = 64
# A cluster with fewer rows than this could consist of one outlier, and would overfit it.
_MIN_CLUSTER_SIZE = 3
# Each cluster's covariance is shrunk towards the pooled one, with the weight of this many rows.
_PRIOR_ROW_COUNT = 2


class MixtureSpec(NamedTuple):
    """The hyperparameters of one mixture.

    Attributes:
        cluster_count: The maximum number of clusters.
        scales_by_range: Whether columns are scaled by their range, not their standard deviation.
        trim_fraction: The fraction of rows that are excluded from the fit as possible outliers. The
            rows farthest from the mean are excluded.
    """

    cluster_count: int
    scales_by_range: bool = False
    trim_fraction: float = 0.0


def fit_mixture(
    features: np.ndarray, numeric_count: int, spec: MixtureSpec, rng: np.random.Generator
) -> DenoiserMixture:
    """Fits one mixture to `features`.

    Args:
        features: A [rows, features] array with no missing values.
        numeric_count: The number of leading features that are standardised numbers.
        spec: The hyperparameters of the mixture.
        rng: The random number generator for the initial cluster means and the subspace sketch.

    Returns:
        A mixture of `spec.cluster_count` clusters, some of which may be empty.
    """
    scale = np.ones_like(features[0])
    scale[numeric_count:] = _CATEGORY_SCALES[spec.scales_by_range]
    if spec.scales_by_range and numeric_count:
        ranges = np.ptp(features[:, :numeric_count], axis=0) + 0.1
        scale[:numeric_count] = ranges / np.median(ranges)
    x = features[_find_inliers(features, spec.trim_fraction)] / scale
    labels, means = _run_k_means(x, spec.cluster_count, rng)
    counts = np.bincount(labels, minlength=spec.cluster_count)
    residuals = x - means[labels]
    basis = _find_principal_subspace(residuals, rng)
    clusters = np.split((residuals @ basis)[labels.argsort(kind="stable")], counts.cumsum()[:-1])

    def shrink_means(sums: np.ndarray) -> np.ndarray:
        return ((sums + _PRIOR_ROW_COUNT * sums.sum(0) / len(x)).T / (counts + _PRIOR_ROW_COUNT)).T

    variances, axes = np.linalg.eigh(shrink_means(np.array([rows.T @ rows for rows in clusters])))
    variances, axes = variances[:, -_RANK:].clip(0), basis @ axes[..., -_RANK:]
    traces = shrink_means(np.bincount(labels, np.square(residuals).sum(1), spec.cluster_count))
    nullity = x.shape[1] - variances.shape[1]
    min_variance = (traces - variances.sum(1)).clip(0) / nullity if nullity else variances[:, 0]
    variances = np.maximum(variances, min_variance[:, None]) + _NOISE_VARIANCE
    min_variance = min_variance + _NOISE_VARIANCE
    weights = axes * np.sqrt(1 - min_variance[:, None] / variances)[:, None]
    log_volume = 0.5 * (np.log(variances).sum(1) + nullity * np.log(min_variance))
    log_volume -= log_volume[counts > 0].min()
    log_prior = np.where(counts > 0, np.log(counts.clip(1) / len(x)), -1e30)
    arrays = scale, means.T, weights.transpose(1, 2, 0), 1 / min_variance, -log_prior, log_volume
    return DenoiserMixture(*(np.ascontiguousarray(array, np.float32) for array in arrays))  # type: ignore[arg-type]


def _find_inliers(x: np.ndarray, trim_fraction: float) -> np.ndarray:
    """Returns a mask of the rows of `x` that is false for the most distant `trim_fraction`.

    Distances are measured from the mean of the retained rows, in their standard deviations.
    """
    mask = np.ones(len(x), bool)
    for _ in range(3 if trim_fraction else 0):
        distances = np.square((x - x[mask].mean(0)) / (x[mask].std(0) + 0.1)).sum(1)
        mask = distances <= np.quantile(distances, 1 - trim_fraction)
    return mask


def _run_k_means(
    x: np.ndarray, cluster_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cluster index of each row of `x`, and the means of `cluster_count` clusters.

    `rng` selects the rows that are the initial means. A cluster with fewer than `_MIN_CLUSTER_SIZE`
    rows is emptied, unless no cluster is larger.
    """
    # scikit-learn's `KMeans` has no minimum cluster size, and importing it takes 0.9 CPU-seconds:
    # 15% of `dae score` on 5,000 rows with a warm compilation cache.
    means = x[rng.choice(len(x), cluster_count, len(x) < cluster_count)]
    is_empty = np.zeros(cluster_count, bool)
    # Few iterations from random rows leave the clusters where the rows are dense.
    for _ in range(3):
        distances = x @ (-2 * means.T)
        distances += np.where(is_empty, np.inf, np.square(means).sum(1))
        labels = distances.argmin(1)
        counts = np.bincount(labels, minlength=cluster_count)
        is_empty = counts < min(_MIN_CLUSTER_SIZE, int(counts.max()))
        reassigned_rows = np.flatnonzero(is_empty[labels])
        labels[reassigned_rows] = np.where(is_empty, np.inf, distances[reassigned_rows]).argmin(1)
        membership_matrix = scipy.sparse.csr_array(
            (np.ones(len(x), x.dtype), (labels, np.arange(len(x)))), (cluster_count, len(x))
        )
        means = membership_matrix @ x / membership_matrix.sum(1).clip(1)[:, None]
    # An empty cluster is never the nearest if it duplicates one with a lower index.
    order = is_empty.argsort(kind="stable")
    means = np.where(is_empty[:, None], means[order[0]], means)[order]
    return order.argsort()[labels], means


def _find_principal_subspace(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns a [features, dimensions] orthonormal basis of the principal subspace of `x`.

    If `x` has at most `_SUBSPACE_DIMENSION` features, the basis is the identity. Otherwise it has
    up to that many dimensions, and is approximated by a randomised method that `rng` seeds.
    """
    if x.shape[1] <= _SUBSPACE_DIMENSION:
        return np.eye(x.shape[1], dtype=x.dtype)
    from sklearn.utils.extmath import randomized_range_finder

    seed = int(rng.integers(2**31))
    return randomized_range_finder(x.T, size=_SUBSPACE_DIMENSION, n_iter=2, random_state=seed)
