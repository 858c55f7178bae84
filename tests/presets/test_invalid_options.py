import math

import numpy as np
import optax
import pytest

from dae_jax import Config, DaeError, Dataset, Split, train
from dae_jax.jobs.job import Job

X = np.random.default_rng(0).random((40, 6, 6))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lam": 0}, "lam must be above 0"),
        ({"lam": [1, -1]}, "lam must be above 0"),
        ({"lam": math.nan}, "lam must be above 0"),
        ({"lam": [3, 3]}, "twice"),
        ({"noise": 1}, "not below 1"),
        ({"method": "rbm", "eval_noise": 1}, "eval_noise .* not below 1"),
        ({"eval_corruption": ["gaussian", "swap"], "eval_noise": [0.5, 1]}, "eval_noise .* 1 is"),
        ({"eval_corruption": "hide"}, "eval_corruption hide creates missing values"),
        ({"eval_corruption": lambda key, x, level: x * np.nan}, "creates missing values"),
        ({"eval_corruption": "blur"}, "Unknown eval_corruption 'blur'"),
        ({"eval_corruption": 3}, "names or functions"),
        ({"eval_corruption": []}, "eval_corruption is empty"),
        ({"eval_noise": [0.1, 0.1]}, "repeat a pair"),
        ({"eval_corruption": "mask", "method": "rbm"}, "set eval_noise"),
        ({"eval_corruption": "mask", "task": "denoise"}, "eval_corruption has no effect on denois"),
        ({"eval_noise": [0.1, 0.2], "task": "denoise"}, "eval_noise has no effect on denoising"),
        ({"noise": -0.1}, "noise must be at least 0"),
        ({"hidden": 2.5}, "must be an integer"),
        ({"hidden": []}, "hidden is empty"),
        ({"emphasis": 1}, "two weights"),
        ({"corruption": "blur"}, "Unknown corruption 'blur': use one of mask"),
        ({"activation": "tanh"}, "Unknown activation"),
        ({"loss": "l1"}, "Unknown loss"),
        ({"method": "vae"}, "Unknown method"),
        ({"optimizer": "adamx"}, "Unknown optimizer"),
        ({"precision": "half"}, "Unknown precision"),
        ({"corruption": "none", "noise": 0.2}, "noise has no effect"),
        ({"corruption": "none", "lam": 5}, "lam has no effect"),
        ({"lam": math.inf, "distance": "kl"}, "distance has no effect"),
        ({"corruption": "gaussian", "emphasis": (1, 0)}, "emphasis has no effect"),
        ({"dropout": 0.5}, "dropout has no effect"),
        ({"visible": "bernoulli"}, "visible has no effect"),
        ({"method": "rbm", "noise": 0.1}, "noise has no effect"),
        ({"epochs": 0, "learning_rate": 0.1}, "learning_rate has no effect"),
        ({"optimizer": optax.sgd(0.1), "learning_rate": 0.1}, "learning_rate has no effect"),
        ({"ignore": ["a"]}, "no effect on arrays"),
        ({"lam": 1, "activation": "relu", "distance": "kl"}, "needs sigmoid units"),
        ({"loss": "cross_entropy", "output": "linear"}, "output is for your own loss"),
        ({"finetune_epochs": 3}, "needs labels"),
        ({"hidden": [4, 4], "per_layer": [{}]}, "one dict for each"),
        ({"valid_size": 40}, "leave some for training"),
        ({"hidden": 2_000_000_000}, "GB of memory"),
        ({"seeds": 10**9}, "the limit is 100,000"),
    ],
)
def test_invalid_settings_raise_dae_error(settings, message):
    with pytest.raises(DaeError, match=message):
        Job(X, Config(**settings))


@pytest.mark.parametrize(
    ("make_data", "message"),
    [
        (lambda: X[:0], "empty"),
        (lambda: X.ravel(), "reshape"),
        (lambda: np.full((5, 3), np.nan), "Every value is missing"),
        (lambda: np.where(X > 0.99, np.inf, X), "infinite"),
        (lambda: X.astype(str), "not real numbers"),
        (lambda: Dataset(Split(X, np.zeros(40))), "one class"),
        (lambda: Dataset(Split(X, np.arange(39))), "40 rows but labels"),
        (lambda: Dataset(Split(X, np.r_[X[1:, 0, 0], np.inf])), "label is infinite"),
        (lambda: Dataset(Split(X), Split(X[:, :5])), "30 columns, but training had 36"),
        (lambda: Dataset(Split(X), Split(255 * X)), "test rows .* same units"),
        (lambda: Dataset(Split(255 * X), unlabelled=X), "unlabelled rows .* same units"),
        (lambda: Dataset(Split(X, [0, 1] * 20), Split(X, ["a", "b"] * 20)), "same class names"),
    ],
)
def test_invalid_data_raises_dae_error(make_data, message):
    with pytest.raises(DaeError, match=message):
        Job(make_data(), Config())


def test_explicit_cross_entropy_requires_unit_range():
    with pytest.raises(DaeError, match=r"needs values in \[0, 1\]"):
        Job(X - 0.5, Config(loss="cross_entropy"))


def test_custom_loss_with_wrong_shape_is_rejected():
    with pytest.raises(DaeError, match="loss must return shape"):
        train(X, Config(hidden=4, epochs=1, loss=lambda z, x: ((z - x) ** 2).mean()))
