"""Settings, flags and utilities shared by the two-dimensional experiments."""

import pathlib
from typing import Any

import numpy as np
from absl import flags

import dae_jax
from dae_jax.data.toys import GaussianMixture2D
from dae_jax.io.files import parse_local_path
from dae_jax.jobs.grid import SweepValues

WORKDIR = flags.DEFINE_string("workdir", "runs/figures", "Directory for the figure and table.")
EPOCHS = flags.DEFINE_integer("epochs", 150, "Epochs over the 2,000 training points.")

NOISE_STD = 0.5
ACTIVATION_TITLES = {
    "linear": "Linear",
    "relu": "ReLU",
    "sigmoid": "Sigmoid",
    "satlin": "Saturating linear",
}


def get_output_path(file_name: str) -> pathlib.Path:
    """Returns the path of `file_name` in --workdir."""
    return parse_local_path(WORKDIR.value) / file_name


def train_models(
    distribution: GaussianMixture2D, sweep: SweepValues | None = None, **settings: Any
) -> dae_jax.Result:
    """Trains denoising autoencoders with Gaussian noise on 2,000 samples of `distribution`.

    `settings` are `Config` arguments that override or extend the defaults of the two-dimensional
    experiments, and `sweep` is the argument of `train`. The result has the model of every run.
    """
    default_settings: Any = {
        "noise": NOISE_STD,
        "lam": 1,
        "learning_rate": 0.02,
        "epochs": EPOCHS.value,
    }
    config = dae_jax.Config(
        corruption="gaussian", loss="squared", scaling="none", batch_size=100, valid_size=0,
        **default_settings | settings,
    )  # fmt: skip
    return dae_jax.train(distribution.sample(2000), config, sweep=sweep, keep_models=True)


def list_successful_runs(result: dae_jax.Result) -> list[tuple[dict[str, Any], dae_jax.Model]]:
    """Returns a (result row, model) pair for each run of `result` that has a model."""
    return [(row, model) for row, model in zip(result.rows, result.models, strict=True) if model]


def sample_test_points(
    distribution: GaussianMixture2D, noise_std: float, point_count: int = 600
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `point_count` held-out points of `distribution`, and noisy copies of them.

    The noise is Gaussian, with standard deviation `noise_std`.
    """
    clean_points = distribution.sample(point_count, seed=1)
    return clean_points, clean_points + noise_std * np.random.default_rng(2).normal(
        size=clean_points.shape
    )


def compute_off_axis_variance(points: np.ndarray) -> float:
    """Returns the percentage of the variance of `points` orthogonal to their principal axis."""
    variances = np.linalg.eigvalsh(np.cov(points.T))
    return 100 * variances[0] / variances.sum()
