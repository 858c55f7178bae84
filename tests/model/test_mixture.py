"""Tests `dae_jax.model.mixture` against explicit Gaussian densities computed in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

from dae_jax.backend.batched_solve import solve_batched
from dae_jax.model import FeatureSpec, mixture
from dae_jax.tasks.outliers.clustering import MixtureSpec, fit_mixture

compute_energy = jax.jit(mixture.compute_energy)
impute_features = jax.jit(mixture.impute_features, static_argnums=3)


def compute_conditionals(*arguments):
    return jax.device_get(jax.jit(mixture.compute_conditionals, static_argnums=1)(*arguments))


def iterate_components(fitted_mixture):
    for cluster_index in np.flatnonzero(fitted_mixture.negative_log_prior < 100):
        weights = fitted_mixture.weights[..., cluster_index].astype(float)
        precision = fitted_mixture.precision[cluster_index] * (
            np.eye(len(weights)) - weights @ weights.T
        )
        covariance = np.linalg.inv(precision) * np.outer(fitted_mixture.scale, fitted_mixture.scale)
        mean = fitted_mixture.means[:, cluster_index] * fitted_mixture.scale
        yield (
            -fitted_mixture.negative_log_prior[cluster_index],
            multivariate_normal(mean, covariance),
        )


def compute_log_density(fitted_mixture, x):
    return logsumexp(
        [
            distribution.logpdf(x) + log_prior
            for log_prior, distribution in iterate_components(fitted_mixture)
        ],
        0,
    )


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    return (rng.normal(size=(400, 4)) @ rng.normal(size=(4, 4)) / 2).astype(np.float32)


def test_single_cluster_energy_matches_wiener_filter(rows):
    fitted_mixture = fit_mixture(rows, 4, MixtureSpec(1), np.random.default_rng(0))
    centred_rows = rows - rows.mean(0)
    noisy_covariance = np.cov(rows.T, bias=True) + 0.01 * np.eye(4)
    expected = 0.5 * (centred_rows * np.linalg.solve(noisy_covariance, centred_rows.T).T).sum(1)
    np.testing.assert_allclose(compute_energy(fitted_mixture, rows), expected, rtol=1e-3, atol=1e-3)


def test_imputations_and_expected_values_are_conditional_means(rows):
    fitted_mixture = fit_mixture(
        rows, 4, MixtureSpec(1, scales_by_range=True), np.random.default_rng(0)
    )
    ((_, distribution),) = iterate_components(fitted_mixture)

    def impute_rows(observed_columns):
        slopes = np.linalg.solve(
            distribution.cov[np.ix_(observed_columns, observed_columns)],
            distribution.cov[observed_columns],
        )
        return (
            distribution.mean
            + (rows[:, observed_columns] - distribution.mean[observed_columns]) @ slopes
        )

    missing_mask = np.broadcast_to([True, False, True, False], rows.shape)
    for solve_fn in (jnp.linalg.solve, solve_batched):
        imputed_rows = impute_features(fitted_mixture, rows, missing_mask, solve_fn)
        np.testing.assert_allclose(imputed_rows, impute_rows([1, 3]), atol=2e-3)
    attributions, expected = compute_conditionals(fitted_mixture, FeatureSpec(4), rows)
    np.testing.assert_allclose(expected[:, 0], impute_rows([1, 2, 3])[:, 0], atol=2e-3)
    log_ratios = distribution.logpdf(impute_rows([1, 2, 3])) - distribution.logpdf(rows)
    np.testing.assert_allclose(attributions[:, 0], log_ratios, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("sizes", [(2, 3), pytest.param((130, 3), marks=pytest.mark.slow)])
def test_category_conditionals_match_enumeration(rows, sizes):
    spec, rng = FeatureSpec(4, sizes), np.random.default_rng(1)
    codes = [rng.integers(sizes[0], size=400), (rows[:, 0] > 0) + 1 * (rows[:, 1] > 1)]
    inputs = np.column_stack([rows, *codes]).astype(np.float32)
    fitted_mixture = fit_mixture(spec.expand_values(inputs, np), 4, MixtureSpec(3), rng)
    attributions, expected = compute_conditionals(
        fitted_mixture, spec, spec.expand_values(inputs[:9], np)
    )
    candidate_rows = [np.column_stack([inputs[:9, :5], np.full(9, code)]) for code in range(3)]
    log_densities = np.transpose(
        [compute_log_density(fitted_mixture, spec.expand_values(x, np)) for x in candidate_rows]
    )
    np.testing.assert_allclose(expected[:, -3:], softmax(log_densities, 1), atol=2e-3)
    actual_log_density = compute_log_density(fitted_mixture, spec.expand_values(inputs[:9], np))
    np.testing.assert_allclose(
        attributions[:, -1], log_densities.max(1) - actual_log_density, atol=5e-3
    )


def test_clusters_have_at_least_three_rows(rows):
    x = np.vstack([rows, np.eye(4, dtype=np.float32) * 30])
    fitted_mixture = fit_mixture(x, 4, MixtureSpec(300), np.random.default_rng(0))
    row_counts = len(x) * np.exp(-fitted_mixture.negative_log_prior)
    assert row_counts[row_counts > 0].min() > 2.99 and row_counts.sum() == pytest.approx(
        len(x), 1e-4
    )
