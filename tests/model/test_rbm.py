import itertools

import jax
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import expit, logsumexp

from dae_jax import Config, train
from dae_jax.backend.prng import derive_key
from dae_jax.model import Bernoulli, TruncatedExponential

LOGITS = np.array([-200, -8, -1, -0.05, 0, 1e-4, 0.5, 3, 200], np.float32)


def integrate_truncated_mean(rate):
    def compute_density(x):
        return np.exp(rate * x - max(rate, 0))

    return quad(lambda x: x * compute_density(x), 0, 1)[0] / quad(compute_density, 0, 1)[0]


def test_sample_means_match_closed_forms():
    logits, expected_means = (
        np.tile(LOGITS, (200_000, 1)),
        [integrate_truncated_mean(float(rate)) for rate in LOGITS],
    )
    bernoulli_samples, samples = (
        np.asarray(jax.jit(likelihood.sample)(derive_key(0), logits[..., None]), float)
        for likelihood in (Bernoulli(), TruncatedExponential())
    )
    np.testing.assert_allclose(bernoulli_samples.mean(0), expit(LOGITS), atol=4e-3)
    assert 0 <= samples.min() <= samples.max() <= 1
    np.testing.assert_allclose(samples.mean(0), expected_means, atol=3e-3)
    np.testing.assert_allclose(
        jax.jit(TruncatedExponential().mean)(LOGITS[:, None]), expected_means, atol=1e-5
    )


@pytest.mark.parametrize("visible", ["bernoulli", "truncated_exponential"])
def test_contrastive_divergence_increases_exact_likelihood(visible):
    rng = np.random.default_rng(0)
    patterns = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]])[rng.integers(2, size=400)]
    flips = rng.random((400, 6)) < 0.05 if visible == "bernoulli" else 0.2 * rng.random((400, 6))
    x, states = np.abs(patterns - flips), np.array(list(itertools.product([0, 1], repeat=3)))

    def compute_log_likelihood(**settings):
        config = Config(
            method="rbm", visible=visible, hidden=3, scaling="none", valid_size=0, **settings
        )
        params = train(x, config).model.params["layers"][0]
        logits = states @ params["encoder"]["kernel"].T + params["decoder"]["bias"]
        prior = states @ params["encoder"]["bias"]
        with np.errstate(invalid="ignore"):
            continuous_normalisers = np.log(np.where(logits == 0, 1, np.expm1(logits) / logits))
        normalisers = np.logaddexp(0, logits) if visible == "bernoulli" else continuous_normalisers
        return logsumexp(x @ logits.T + prior, axis=1).mean() - logsumexp(
            normalisers.sum(1) + prior
        )

    initial_log_likelihood, final_log_likelihood = (
        compute_log_likelihood(epochs=0),
        compute_log_likelihood(epochs=150, learning_rate=0.05),
    )
    assert final_log_likelihood > initial_log_likelihood + 1.5
