"""Tests of noise estimation on clipped data and on low photon counts."""

import dataclasses
import functools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy
import skimage.data

from dae_jax import Config, DaeError, Model, train
from dae_jax.jobs.job import Job
from dae_jax.signals import clipping
from dae_jax.signals.noise_estimation import estimate_noise_std
from dae_jax.signals.preprocessor import SignalPreprocessor
from dae_jax.tasks.restoration import evaluation, tiling

DARK_IMAGE = skimage.data.hubble_deep_field()[300:500, 300:500].mean(-1)
NOISE = np.random.default_rng(0).normal(0, 25, DARK_IMAGE.shape)
NORMAL_QUANTILES = scipy.special.ndtri(np.linspace(0.0005, 0.9995, 1000))


def compute_rms(values):
    return np.sqrt(np.square(values, dtype=float).mean())


def make_job(image):
    return Job(image, Config(noisy=True, layout="image"))


@pytest.fixture(scope="module")
def clipped_job():
    return make_job((DARK_IMAGE + NOISE).clip(0, 255))


@pytest.fixture(scope="module")
def poisson_job():
    return make_job(np.random.default_rng(0).poisson(DARK_IMAGE / 20).astype(np.uint8))


@functools.cache
def jit_make_example(job):
    return jax.jit(job.spec.layers[0].objective.make_example)


def recorrupt_values(job, values):
    """Returns `values` normalised, and the inputs and targets that `job` samples from them."""
    objective = job.spec.layers[0].objective
    normalized_values = job.task.data.normalizer.apply(values.reshape(-1, 100, 10, 1).astype(float))
    inputs, targets, *_ = jit_make_example(job)(
        jax.random.key(0), normalized_values, np.float32(objective.noise_std)
    )
    return normalized_values.ravel(), np.ravel(inputs), np.ravel(targets)


def test_noise_estimate_matches_sigma_and_is_zero_for_clean_image():
    image = skimage.data.camera()[..., None]
    for sigma in (10, 40):
        frame = image + np.random.default_rng(0).normal(0, sigma, image.shape)
        assert estimate_noise_std(frame) == pytest.approx([sigma], rel=0.05)
        assert estimate_noise_std(frame.clip(0, 255)) == pytest.approx([sigma], rel=0.05)
    assert estimate_noise_std(255.0 * (skimage.data.page() > 110)[..., None]) == [0]


def test_clipping_limits_detect_saturation_but_not_zero_photon_counts():
    rng, infinite_limits = np.random.default_rng(0), [-np.inf, np.inf]
    cases = [
        (DARK_IMAGE + NOISE, infinite_limits),
        ((DARK_IMAGE + NOISE).round(), infinite_limits),
        ((DARK_IMAGE + NOISE).clip(0), [0, np.inf]),
        ((4095 - DARK_IMAGE + NOISE).clip(0, 4095).astype(np.uint16), [-np.inf, 4095]),
        (rng.poisson(4, DARK_IMAGE.shape).clip(0, 9), [-np.inf, 9]),
        *((rng.poisson(DARK_IMAGE / divisor), infinite_limits) for divisor in (5, 20, 100)),
    ]
    for values, expected_limits in cases:
        assert clipping.find_clipping_limits(values[..., None]).ravel().tolist() == expected_limits


def test_clipping_does_not_bias_noise_std_or_variance_slope(clipped_job):
    for job in (clipped_job, make_job((DARK_IMAGE + NOISE).clip(0, 255).astype(np.uint8))):
        normalizer = job.task.data.normalizer
        assert normalizer.noise == pytest.approx([25], rel=0.05)
        assert not normalizer.variance_slope.any()


def test_objective_limit_equals_normalised_minimum_at_large_offset():
    job = make_job((60_000 + DARK_IMAGE + NOISE).clip(60_000).astype(np.uint16))
    assert (
        job.spec.layers[0].objective.clip_limits[0][0]
        == job.task.data.normalizer.apply(job.task.data.tiles.train).min()
    )


def test_target_at_zero_intensity_is_unbiased_and_uncorrelated_with_input(clipped_job):
    job = clipped_job
    _, inputs, targets = recorrupt_values(
        job, np.random.default_rng(1).normal(0, 25, 10**6).clip(0)
    )
    assert job.task.data.normalizer.invert(targets[:, None]).mean() == pytest.approx(0, abs=0.5)
    assert job.task.data.normalizer.invert(inputs[:, None]).min() == pytest.approx(0, abs=1e-3)
    assert abs(np.corrcoef(inputs, targets)[0, 1]) < 0.02


@pytest.mark.parametrize("rate", [0.3, 1, 2])
def test_poisson_input_count_does_not_predict_target(rate, poisson_job):
    job, rng = poisson_job, np.random.default_rng(1)
    assert job.task.data.normalizer.absolute_variance_slope == pytest.approx([1], rel=0.1)
    normalized_values, inputs, targets = recorrupt_values(job, rng.poisson(rate, 10**6))
    is_nonzero = inputs > job.task.data.normalizer.apply(np.full(1, 0.5))
    assert (
        abs(np.cov(is_nonzero, targets)[0, 1])
        < 0.25 * np.cov(normalized_values > normalized_values.min(), normalized_values)[0, 1]
    )
    assert job.task.data.normalizer.invert(normalized_values.mean(keepdims=True)) == pytest.approx(
        [rate], abs=0.07
    )


@pytest.mark.slow
@pytest.mark.optimized
def test_clipped_signal_is_denoised_as_accurately_as_unclipped():
    clean_signal = 20 * (1 + np.sin(np.arange(20_000) / 30))
    unclipped_signal = clean_signal + np.random.default_rng(0).normal(0, 25, clean_signal.shape)
    errors = []
    for noisy_signal in (unclipped_signal, unclipped_signal.clip(0)):
        result = train(noisy_signal, Config(noisy=True, width=16))
        errors.append(compute_rms(result.model.denoise(noisy_signal) - clean_signal))
        assert result.rows[0]["estimated_rmse"] == pytest.approx(errors[-1], abs=4)
    assert errors[1] < 1.2 * errors[0] < 10


@pytest.mark.parametrize("std_ratio", [1, 1.02], ids=["fitted_noise", "overestimated_noise"])
@pytest.mark.parametrize("minimum", [-np.inf, 0], ids=["unclipped", "clipped"])
def test_estimated_rmse_of_signal_matches_true_rmse(minimum, std_ratio, monkeypatch):
    clean_signal = 20 * (1 + np.sin(np.arange(100_000) / 30))
    noisy_signal = np.random.default_rng(0).normal(clean_signal, 25).clip(minimum)
    _, tiles, normalizer, _ = Job(noisy_signal, Config(noisy=True)).task.data
    # This table inverts the mean of clipped noise, as a denoiser that is trained on it does.
    intensities = np.linspace(-100, 140, 241)
    means = (intensities[:, None] + 25 * NORMAL_QUANTILES).clip(minimum).mean(1)

    def denoise_frames(_, stack):
        smoothed_stack = scipy.ndimage.gaussian_filter1d(stack, 11, axis=1)
        return np.interp(smoothed_stack, means, intensities).clip(minimum)

    monkeypatch.setattr(tiling, "denoise_frames", denoise_frames)
    # The output's MSE is so small that overestimated noise makes Stein's estimate negative.
    normalizer = dataclasses.replace(normalizer, noise=std_ratio * normalizer.noise)
    errors = evaluation.estimate_errors(Model(SignalPreprocessor(normalizer), (), {}), tiles.valid)
    true_rmse = compute_rms(denoise_frames(None, noisy_signal[None]) - clean_signal)
    assert errors.output_rmse == pytest.approx(true_rmse, abs=4)


def test_short_table_error_recommends_table_model():
    with pytest.raises(DaeError, match=r"read as a signal.*2,000 rows.*independent rows"):
        train(pd.DataFrame(NOISE[:, :9]).add_prefix("c"), Config(noisy=True))
