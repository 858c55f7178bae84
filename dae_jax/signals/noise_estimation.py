"""Estimates the noise of noisy data, and checks that self-supervised training can remove it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy

from dae_jax.errors import DaeError
from dae_jax.signals import clipping
from dae_jax.signals.normalization import IntensityNormalizer
from dae_jax.signals.tiles import Tiles

_PATCH_COUNT = 60_000
_INTENSITY_BIN_COUNT, _MIN_PIXEL_COUNT, _MAX_CLIPPED_FRACTION = 6, 2000, 0.6
# These messages are shown by both the CLI and the Python API, so they name no flag.
SUPERVISED_ADVICE = (
    "Train a model on clean examples, or on pairs of noisy and clean ones (dae train), and denoise "
    "with that model."
)
_TABLE_ADVICE = (
    "To correct a table of independent rows, train a table model on it (dae train with its "
    "defaults), and denoise with that model."
)


def fit_noise_model(
    normalizer: IntensityNormalizer,
    tiles: Tiles,
    sigma: float | None,
    channel_names: Sequence[str] = (),
) -> IntensityNormalizer:
    """Estimates each channel's noise variance as a linear function of the intensity.

    Args:
        normalizer: The normalizer that was fitted on `tiles`.
        tiles: The noisy training data.
        sigma: The noise's standard deviation, or None to estimate it.
        channel_names: The column names, if the data is a table.

    Returns:
        A copy of `normalizer` with the noise model.

    Raises:
        DaeError: If `tiles` has fewer than `_MIN_PIXEL_COUNT` pixels, has a patch size below 16 or
            is constant, or if its noise is correlated or non-uniform.
    """
    if tiles.pixel_count < _MIN_PIXEL_COUNT or tiles.patch_size < 16:
        if channel_names:
            message = f"is read as a signal, which needs {_MIN_PIXEL_COUNT:,} rows or more"
            raise DaeError(f"This table {message}. {_TABLE_ADVICE}")
        message = f"Training on noisy data alone needs {_MIN_PIXEL_COUNT:,} pixels or samples"
        raise DaeError(f"{message}, and 16 along each axis. {SUPERVISED_ADVICE}")
    if sigma is not None:
        return dataclasses.replace(normalizer, noise=np.full(tiles.train.shape[-1], sigma))
    variance_lines, rng = [], np.random.default_rng(0)
    for i, channel in enumerate(np.moveaxis(tiles.train, -1, 0)):
        try:
            spectra, dilated_spectra = (_require_spectra(channel, step, rng) for step in (1, 3))
            clipped_std = clipping.compute_clipped_std(_is_clipped(channel, channel).mean())
            _check_independence(spectra, dilated_spectra, channel.var(dtype=float) / clipped_std**2)
        except DaeError as error:
            prefix = f"Column {channel_names[i]!r}: " if channel_names else ""
            raise DaeError(f"{prefix}{error}") from None
        variance_lines.append(_fit_variance_line(spectra, normalizer.offset[i]))
    normalizer = normalizer.replace_variance(*np.transpose(variance_lines))
    _check_uniformity(normalizer, tiles, rng)
    return normalizer


def estimate_noise_std(frame: np.ndarray) -> np.ndarray:
    """Returns the standard deviation of the white noise in each channel of `frame`.

    The estimate refers to the noise before any clipping. It is 0 for a channel without detectable
    noise, and for a frame with fewer than 7 values along a spatial axis.
    """
    noise_std, rng = np.zeros(frame.shape[-1]), np.random.default_rng(0)
    if min(frame.shape[:-1]) < 7:
        return noise_std
    patch_count = int(np.clip(frame[..., 0].size // 8, 400, _PATCH_COUNT // 6))
    for i in range(len(noise_std)):
        spectra = _sample_spectra(frame[None, ..., i], 1, patch_count, rng)
        # The non-constant patches of a clean drawing are edges, whose spectra are not white.
        if len(spectra) > 0.7 * patch_count or _is_white_noise(spectra):
            variances = list(map(_estimate_variance, _group_by_intensity(spectra)))
            noise_std[i] = np.sqrt(np.median(variances))
    return noise_std


def format_noise_model(normalizer: IntensityNormalizer) -> list[str]:
    """Returns one line of text for the noise model of each channel of `normalizer`."""
    lines, intercepts = [], normalizer.compute_variance(np.zeros(1))
    slopes = normalizer.absolute_variance_slope
    for mean, slope, intercept in zip(normalizer.offset, slopes, intercepts, strict=True):
        formula = f" at the mean intensity of {mean:.4g}: σ² = {slope:.3g} x {intercept:+.3g}"
        noise_std = np.sqrt(slope * mean + intercept)
        lines.append(f"σ = {noise_std:.3g}" + (formula if slope else " at all intensities"))
    return lines


def _select_flat_patches(spectra: np.ndarray) -> np.ndarray:
    """Returns the 15% of `spectra` with the least low-frequency energy."""
    # White noise is independent between frequencies, so this selection does not bias the highest
    # frequencies (Ponomarenko et al., 2007).
    energy = np.square(spectra[:, 1 : 2 * spectra.shape[1] // 3]).sum(1)
    return spectra[energy <= np.quantile(energy, 0.15)]


def _estimate_variance(spectra: np.ndarray) -> float:
    """Returns the mean power of the highest third of the frequencies in `spectra`."""
    return float(np.square(spectra[:, 2 * spectra.shape[1] // 3 :]).mean())


def _is_white_noise(spectra: np.ndarray) -> bool:
    if len(spectra) < _INTENSITY_BIN_COUNT:
        return False
    flat_spectra = _select_flat_patches(spectra)
    return np.square(flat_spectra[:, 1:]).mean() < 1.5 * _estimate_variance(flat_spectra)


def _require_spectra(tiles: np.ndarray, step: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the result of `_sample_spectra` for `_PATCH_COUNT` patches of `tiles`.

    Raises:
        DaeError: If more than 99% of the patches are constant or saturated.
    """
    spectra = _sample_spectra(tiles, step, _PATCH_COUNT, rng)
    if len(spectra) < _PATCH_COUNT // 100:
        raise DaeError("A channel has no noise: over 99% of its patches are constant or saturated.")
    return spectra


def _sample_spectra(
    tiles: np.ndarray, step: int, patch_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Computes the discrete cosine transform (DCT) of random patches of `tiles`.

    Args:
        tiles: [tiles, *spatial] values of one channel.
        step: The distance between the adjacent pixels of a patch.
        patch_count: The number of patches, before constant and saturated ones are discarded.
        rng: The random number generator for the patch positions.

    Returns:
        [patches, coefficients]: each patch's mean, then its coefficients by increasing frequency.
    """
    rank, tile_shape = tiles.ndim - 1, np.reshape(tiles.shape[1:], (-1, 1, 1))
    size = min({1: 24, 2: 7}[rank], (tile_shape.min() + 2) // 3)
    origins = rng.integers(tile_shape - step * (size - 1), size=(rank, patch_count, 1))
    offsets = np.indices((size,) * rank).reshape(rank, 1, -1)
    patches = tiles[rng.integers(len(tiles), size=(patch_count, 1)), *(origins + step * offsets)]
    # Constant regions, such as an image's border, carry no information about the noise.
    patches = patches[(np.diff(patches) == 0).mean(1) < 0.8].astype(float)
    clipped_fraction = _is_clipped(patches, tiles).mean(1)
    patches = patches[is_usable := clipped_fraction < _MAX_CLIPPED_FRACTION]
    dct = scipy.fft.dctn(patches.reshape(-1, *(size,) * rank), axes=range(-rank, 0), norm="ortho")
    spectra = dct.reshape(patches.shape)[:, offsets.sum((0, 1)).argsort(kind="stable")]
    spectra /= clipping.compute_clipped_std(clipped_fraction[is_usable])[:, None]
    spectra[:, 0] = patches.mean(1)
    return spectra


def _is_clipped(values: np.ndarray, channel: np.ndarray) -> np.ndarray:
    low, high = clipping.find_clipping_limits(channel[..., None])
    return (values == low) | (values == high)


def _group_by_intensity(spectra: np.ndarray) -> list[np.ndarray]:
    """Returns the patch `spectra` grouped into equally sized bins by mean intensity.

    Each bin keeps only the patches that `_select_flat_patches` selects.
    """
    bin_count = min(_INTENSITY_BIN_COUNT, len(spectra))
    intensity_bins = np.array_split(spectra[spectra[:, 0].argsort()], bin_count)
    return list(map(_select_flat_patches, intensity_bins))


def _fit_variance_line(spectra: np.ndarray, mean: float) -> tuple[float, float]:
    """Returns the intercept and the slope of the noise variance as a function of the intensity.

    The line is fitted to the patch `spectra`, and the intercept is the variance at the intensity
    `mean`. The slope is 0 unless the variance rises by over 40% from the darkest to the brightest
    intensity bin.
    """
    intensity_bins = _group_by_intensity(spectra)
    x = np.array([bin_spectra[:, 0].mean() - mean for bin_spectra in intensity_bins])
    variances = np.array(list(map(_estimate_variance, intensity_bins)))
    if variances.min() > 0:
        slope, intercept = np.polyfit(x, variances, 1, w=1 / variances)
        if intercept > 0 and intercept + slope * x[-1] > 1.4 * (intercept + slope * x[0]):
            return intercept, slope
    return np.median(variances), 0.0


def _check_independence(
    adjacent_spectra: np.ndarray, dilated_spectra: np.ndarray, total_variance: float
) -> None:
    """Checks that the noise is independent between adjacent pixels, and that there is a signal.

    Args:
        adjacent_spectra: The spectra of patches of adjacent pixels.
        dilated_spectra: The spectra of patches whose pixels are 3 apart.
        total_variance: The variance of the channel's values, corrected for clipping.

    Raises:
        DaeError: If the noise standard deviation of `dilated_spectra` exceeds 1.3 times that of
            `adjacent_spectra`, or the noise variance exceeds 95% of `total_variance`.
    """
    # In flat regions, independent noise has the same power at every pixel distance.
    adjacent_std = np.sqrt(_estimate_variance(_select_flat_patches(adjacent_spectra)))
    dilated_std = np.sqrt(_estimate_variance(_select_flat_patches(dilated_spectra)))
    if dilated_std > 1.3 * adjacent_std:
        raise DaeError(
            f"The noise is not independent between adjacent values (σ is {adjacent_std:.3g} at "
            f"distance 1, and {dilated_std:.3g} at distance 3). Either neighbours share it, as "
            "after JPEG compression, resizing or filtering, or it is negligible, or no region is "
            f"flat. {SUPERVISED_ADVICE}"
        )
    if _estimate_variance(adjacent_spectra) > 0.95 * total_variance:
        raise DaeError(
            "Adjacent values are unrelated: the data is pure noise, or not an image or a signal. "
            + _TABLE_ADVICE
        )


def _check_uniformity(
    normalizer: IntensityNormalizer, tiles: Tiles, rng: np.random.Generator
) -> None:
    """Raises `DaeError` if the noise of `tiles` is shared by channels or differs between frames."""
    indices = rng.permutation(len(tiles.train))[: 2**23 // tiles.train[0].size]
    inputs = normalizer.apply(tiles.train[indices]) * (normalizer.scale / normalizer.noise)
    mean_spectra = _select_flat_patches(_require_spectra(inputs.mean(-1), 1, rng))
    channel_count = inputs.shape[-1]
    if channel_count > 1 and np.sqrt(channel_count * _estimate_variance(mean_spectra)) > 1.3:
        message = "The channels share their noise, as after JPEG compression or demosaicing"
        raise DaeError(f"{message}. {SUPERVISED_ADVICE}")
    differences = np.abs(np.diff(np.diff(inputs, axis=1), axis=-2)).reshape(len(inputs), -1)
    tile_levels = pd.Series(np.median(differences, 1))
    noise_levels = tile_levels.groupby(tiles.frame_indices[indices]).median()
    low, high = noise_levels[noise_levels > 0].quantile([0.1, 0.9])
    if high > 1.8 * low and differences.shape[1] >= 500:
        raise DaeError(
            f"Some frames have {high / low:.1f} times the noise of others: denoise frames with "
            "similar noise levels together, or train on clean examples."
        )
