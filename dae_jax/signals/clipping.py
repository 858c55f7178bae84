"""Detects and models noise that was clipped to a file format's or a sensor's range."""

import math

import numpy as np
import scipy

_MAX_SAMPLE_COUNT = 2**18


def find_clipping_limits(values: np.ndarray) -> np.ndarray:
    """Finds the values at which each channel saturates.

    Args:
        values: […, channels] intensities.

    Returns:
        The [2, channels] lower and upper limits. A limit is −∞ or +∞ if the channel does not
        saturate at that end.

    Examples:
        >>> find_clipping_limits(np.linspace(-50, 200, 999).clip(0, 255)[:, None]).tolist()
        [[0.0], [inf]]
    """
    pixel_count = math.prod(values.shape[:-1])
    indices = np.linspace(0, pixel_count - 1, min(pixel_count, _MAX_SAMPLE_COUNT), dtype=int)
    sample = values[np.unravel_index(indices, values.shape[:-1])]
    bounds = np.outer([-np.inf, np.inf], np.ones(values.shape[-1]))
    for i, channel in enumerate(sample.T):
        unique_values, counts = np.unique(channel, return_counts=True)
        if len(counts) < 4:
            continue
        min_count = max(len(channel) / 1000, 8)
        # Low photon counts also peak at zero, but their histogram continues to fall steeply.
        if counts[0] > max(2 * float(counts[1]), min_count) and counts[1] < 2 * counts[2] + 8:
            bounds[0, i] = unique_values[0]
        if counts[-1] > min_count:
            bounds[1, i] = unique_values[-1]
    return bounds


def compute_clipped_std(clipped_fraction: np.ndarray) -> np.ndarray:
    """Computes the standard deviation of standard normal noise that is clipped on one side.

    Args:
        clipped_fraction: The probabilities that a value is clipped.

    Returns:
        The standard deviation for each probability.

    Examples:
        >>> compute_clipped_std(np.array([0, 0.5])).round(3).tolist()
        [1.0, 0.584]
    """
    threshold = scipy.special.ndtri(clipped_fraction.clip(1e-9, 1 - 1e-3))
    density = np.exp(-np.square(threshold) / 2) / np.sqrt(2 * np.pi)
    mean = clipped_fraction * threshold + density
    mean_square = clipped_fraction * threshold**2 + 1 - clipped_fraction + threshold * density
    return np.sqrt(mean_square - np.square(mean))


def sample_unclipped_values(
    noisy_values: np.ndarray,
    clean_values: np.ndarray,
    noise_std: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns a copy of `noisy_values` in which each saturated value is resampled with `rng`.

    A new value is drawn from the normal distribution with mean `clean_values` and standard
    deviation `noise_std`, conditioned on lying beyond the clipping limit.
    """
    output = noisy_values.copy()
    for sign, limit in zip((-1, 1), find_clipping_limits(noisy_values), strict=True):
        mask = noisy_values == limit
        distances = sign * (clean_values - noisy_values)[mask] / noise_std[mask]
        tail_mass = scipy.special.ndtr(distances).clip(1e-9)
        z_scores = -scipy.special.ndtri(tail_mass * (1 - rng.random(len(tail_mass))))
        output[mask] = clean_values[mask] + sign * noise_std[mask] * z_scores
    return output
