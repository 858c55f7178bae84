"""Tests that models trained on toy distributions converge to the known analytical solutions."""

import functools
import math

import numpy as np
import pytest

from dae_jax import Config, train
from dae_jax.data.toys import GAUSSIAN, MIXTURE

DISTRIBUTIONS = {"gaussian": GAUSSIAN, "mixture": MIXTURE}


@functools.cache
def train_model(name, **settings):
    defaults = {"hidden": 10, "activation": "linear", "noise": 0.5, "epochs": 60, "lam": math.inf}
    fixed_settings = {
        "corruption": "gaussian",
        "scaling": "none",
        "valid_size": 0,
        "learning_rate": 0.02,
    }
    x = DISTRIBUTIONS[name].sample(8000)
    return train(x, Config(**fixed_settings, **defaults | settings)).model


def test_plain_linear_autoencoder_converges_to_the_wiener_filter():
    model, covariance = train_model("gaussian", tied=False), GAUSSIAN.covariances[0]
    learned_filter = model.denoise(np.eye(2)) - model.denoise(np.zeros((1, 2)))
    expected = covariance @ np.linalg.inv(covariance + 0.25 * np.eye(2))
    np.testing.assert_allclose(learned_filter, expected, atol=0.015)


def test_consistency_term_projects_onto_first_principal_component():
    noisy_rows = np.random.default_rng(0).normal(size=(500, 2))

    def compute_off_axis_ratio(**settings):
        outputs = train_model("gaussian", tied=True, **settings).denoise(noisy_rows)
        return (outputs @ [1, -1]).std() / (outputs @ [1, 1]).std()

    assert compute_off_axis_ratio(distance="squared", lam=1) < 0.02
    assert compute_off_axis_ratio() > 0.15


def test_reconstruction_residual_estimates_mixture_score():
    x = MIXTURE.sample(1000, seed=1) + 0.5 * np.random.default_rng(2).normal(size=(1000, 2))
    estimate = (
        train_model("mixture", hidden=64, activation="relu", tied=False).denoise(x) - x
    ) / 0.25
    expected = MIXTURE.score(x, 0.5)
    assert np.square(estimate - expected).sum() < 0.05 * np.square(expected).sum()


@pytest.mark.parametrize(
    ("settings", "expects_shrinkage"),
    [
        ({"tied": False, "distance": "squared"}, True),
        ({"tied": True, "distance": "squared"}, False),
        ({"tied": False, "distance": "normalized"}, False),
        ({"tied": False, "distance": "squared", "batch_norm": True}, False),
        ({"tied": False}, False),
    ],
)
def test_code_shrinks_only_for_untied_encoder_with_unnormalized_distance(
    settings, expects_shrinkage
):
    code = train_model("gaussian", **settings, lam=1).encode(GAUSSIAN.sample(500))
    assert code.var(0).sum() < 0.15 if expects_shrinkage else code.var(0).sum() > 1
