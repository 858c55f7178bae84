"""Evaluates a denoiser on held-out images or signals, through the inference code path."""

from typing import NamedTuple

import numpy as np
import scipy

from dae_jax.model.restoration import LOW_COUNT_THRESHOLD, THINNING_PROBABILITY
from dae_jax.signals import clipping
from dae_jax.signals.tiles import Tiles
from dae_jax.tasks.restoration import tiling
from dae_jax.tasks.state import SignalModel

_SSIM_WINDOW = 7
# If the estimated MSE is negative by less than this fraction of the noise variance, the negative
# value is attributed to an error in that variance.
_VARIANCE_TOLERANCE = 0.1


class DenoisingExample(NamedTuple):
    """Frames of one shape, before and after denoising. `target` is None without references."""

    noisy: np.ndarray
    denoised: np.ndarray
    target: np.ndarray | None


class RmsePair(NamedTuple):
    """The RMSE of the same data before and after denoising."""

    input_rmse: float
    output_rmse: float


def denoise_examples(
    model: SignalModel, tiles: Tiles, supervision: str, sigma: np.ndarray
) -> list[DenoisingExample]:
    """Returns the held-out frames of `tiles` before and after denoising by `model`.

    If `supervision` is "clean", fixed Gaussian noise of standard deviation `sigma` is added first.
    """
    rng, examples = np.random.default_rng(0), []
    frames = tiles.held_out or list(tiles.train[:16])
    for shape in dict.fromkeys(frame.shape for frame in frames):
        stack = np.stack([frame for frame in frames if frame.shape == shape])
        inputs, targets = np.split(stack, 2, -1) if supervision == "pairs" else (stack, None)
        if supervision == "clean":
            inputs, targets = stack + sigma * rng.standard_normal(stack.shape), stack
        examples.append(DenoisingExample(inputs, tiling.denoise_frames(model, inputs), targets))
    return examples


def compute_metrics(examples: list[DenoisingExample], data_range: float | None) -> dict[str, float]:
    """Returns the PSNR, RMSE and SSIM of `examples`, before and after denoising.

    The keys of the metrics before denoising have the prefix "noisy_". The peak value for PSNR and
    SSIM is `data_range` if the targets span more than a quarter of it, and otherwise the range of
    the targets. Without targets, the only metric is "removed_rms", the RMS of the difference
    between the noisy and the denoised frames.
    """
    targets = [frame for _, _, frames in examples if frames is not None for frame in frames]
    if not targets:
        residuals = [example.noisy - example.denoised for example in examples]
        return {"removed_rms": float(np.sqrt(np.square(np.concatenate(residuals, None)).mean()))}
    target_range = np.ptp(np.concatenate(targets, axis=None)) or 1.0
    # Camera data seldom spans its 16-bit range.
    peak, metrics = data_range if data_range and target_range > data_range / 4 else target_range, {}
    for prefix, field_name in (("noisy_", "noisy"), ("", "denoised")):
        frames = [frame for example in examples for frame in getattr(example, field_name)]
        pairs = list(zip(frames, targets, strict=True))
        errors = np.array([np.square(x - y, dtype=float).mean() for x, y in pairs])
        metrics[f"{prefix}psnr"] = float(np.mean(10 * np.log10(peak**2 / errors.clip(1e-20))))
        metrics[f"{prefix}rmse"] = float(np.sqrt(errors.mean()))
        pairs = [(x, y) for x, y in pairs if min(x.shape[:-1]) >= _SSIM_WINDOW]
        ssim_values = [compute_ssim(x, y, peak) for x, y in pairs]
        if ssim_values:
            metrics[f"{prefix}ssim"] = float(np.mean(ssim_values))
    return metrics


def compute_ssim(x: np.ndarray, y: np.ndarray, peak: float) -> float:
    """Returns the mean SSIM (Wang et al., 2004) of `x` and `y`, whose value range is `peak`.

    Both arrays have the shape [..., channels]. Only windows that lie inside them are used.
    """
    x, y, spatial_rank = x.astype(float), y.astype(float), x.ndim - 1
    interior = (slice(_SSIM_WINDOW // 2, -(_SSIM_WINDOW // 2)),) * spatial_rank
    mean_x, mean_y, mean_squares, mean_product = (
        scipy.ndimage.uniform_filter(values, (_SSIM_WINDOW,) * spatial_rank + (1,))[interior]
        for values in (x, y, x * x + y * y, x * y)
    )
    cross_term, power = 2 * mean_x * mean_y, mean_x**2 + mean_y**2
    bessel_correction = _SSIM_WINDOW**spatial_rank / (_SSIM_WINDOW**spatial_rank - 1)
    covariance = bessel_correction * (2 * mean_product - cross_term)
    variance = bessel_correction * (mean_squares - power)
    c1, c2 = (0.01 * peak) ** 2, (0.03 * peak) ** 2
    return float(np.mean((cross_term + c1) / (power + c1) * (covariance + c2) / (variance + c2)))


def estimate_errors(model: SignalModel, noisy_tiles: np.ndarray) -> RmsePair:
    """Estimates RMSEs against the unknown clean values, by Stein's unbiased risk estimate.

    The divergence is a Monte Carlo finite difference. A small error in the noise variance can make
    the output's MSE slightly negative; it is then estimated by parametric bootstrap, with the
    output as the clean values.

    Args:
        model: The denoiser, with its noise model.
        noisy_tiles: A stack of noisy tiles.

    Returns:
        The RMSEs of the input and of the output. An RMSE is NaN if its MSE estimate is not positive
        and was not replaced by the bootstrap estimate.
    """
    normalizer, observed_tiles = model.preprocessor.normalizer, noisy_tiles.astype(float)
    rng = np.random.default_rng(0)
    variance = normalizer.compute_variance(observed_tiles).clip(0)
    denoised_tiles = tiling.denoise_frames(model, observed_tiles)
    noise_std, slope = np.sqrt(variance).clip(1e-30), normalizer.absolute_variance_slope
    limits = clipping.find_clipping_limits(observed_tiles)
    noisy_tiles = clipping.sample_unclipped_values(observed_tiles, denoised_tiles, noise_std, rng)
    perturbation = 0.2 * noise_std * rng.choice([-1, 1], noisy_tiles.shape)
    weight = perturbation / 0.2**2
    if (is_low_count := variance < LOW_COUNT_THRESHOLD * np.square(slope)).any():
        probability, photon_scale = THINNING_PROBABILITY, slope.clip(1e-30)
        is_thinned = rng.random(noisy_tiles.shape) < probability
        removed_intensity = np.minimum(photon_scale, variance / photon_scale) * is_thinned
        perturbation = np.where(is_low_count, -removed_intensity, perturbation)
        score = (probability - is_thinned) / (probability * (1 - probability))
        weight = np.where(is_low_count, variance / photon_scale * score, weight)
    perturbed_tiles = (noisy_tiles + perturbation).clip(*limits)

    def estimate_mse(output: np.ndarray, perturbed_output: np.ndarray) -> float:
        divergence = weight * (perturbed_output - output)
        return float((np.square(output - noisy_tiles) - variance + 2 * divergence).mean())

    # The input is scored as the identity function, with the same random draws.
    input_mse = estimate_mse(observed_tiles, perturbed_tiles)
    output_mse = estimate_mse(denoised_tiles, tiling.denoise_frames(model, perturbed_tiles))
    if -_VARIANCE_TOLERANCE * variance.mean() < output_mse <= 0:
        simulated_tiles = rng.normal(denoised_tiles, noise_std).clip(*limits)
        errors = tiling.denoise_frames(model, simulated_tiles) - denoised_tiles
        output_mse = float(np.square(errors).mean())
    return RmsePair(*(mse**0.5 if mse > 0 else np.nan for mse in (input_mse, output_mse)))
