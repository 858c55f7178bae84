"""Converts the intensities of images and signals to network inputs, and back."""

import dataclasses
from typing import Self

import numpy as np

from dae_jax.model.restoration import ANSCOMBE_SHIFT
from dae_jax.preprocessing.transforms import AffineScaling

_DATA_RANGE_BY_DTYPE = {np.dtype(np.uint8): 255.0, np.dtype(np.uint16): 65535.0}


def infer_data_range(values: np.ndarray, is_noisy: bool) -> float | None:
    """Returns the full-scale intensity of `values`, or None if it cannot be inferred.

    The result is 255 for uint8, 65535 for uint16, and 1 for floats in [0, 1]. If `is_noisy` is
    true, floats in [−2, 3] also give 1.
    """
    if values.dtype.kind != "f":
        return _DATA_RANGE_BY_DTYPE.get(values.dtype.newbyteorder("="))
    margin = 2 * is_noisy
    return 1.0 if -margin <= values.min() and values.max() <= 1 + margin else None


def compute_scale_factor(
    values: np.ndarray, target_range: float | None, data_range: float | None = None
) -> float:
    """Computes the factor that converts `values` to another bit depth.

    Args:
        values: The intensities.
        target_range: The full-scale value to convert to, if any.
        data_range: The full-scale value of `values`, if their dtype does not imply it.

    Returns:
        `target_range` divided by the full-scale value of `values`, or 1 if either is unknown.
    """
    source_range = data_range or (infer_data_range(values, is_noisy=True) if values.size else None)
    return target_range / source_range if target_range and source_range else 1.0


def rescale_intensities(
    values: np.ndarray, target_range: float | None, data_range: float | None
) -> np.ndarray:
    """Returns `values` as floats, converted from `data_range` to `target_range`."""
    # A signal may have a large mean and a small variance, so float64 is preserved.
    fits_float32 = values.dtype.itemsize < 4 or target_range
    dtype = np.float32 if fits_float32 else np.result_type(values, np.float32)
    return values.astype(dtype) * compute_scale_factor(values, target_range, data_range)


@dataclasses.dataclass(frozen=True, eq=False)
class IntensityNormalizer(AffineScaling):
    """Standardises each channel, and stabilises its noise variance with the Anscombe transform.

    Attributes:
        offset: The mean of each channel.
        scale: The standard deviation of each channel; the channels of an image share one.
        noise: The noise's standard deviation at `offset`, if training estimated it; otherwise 0.
        variance_slope: The relative increase of the noise variance per unit of intensity. The
            variance at intensity x is `noise`² × (1 + `variance_slope` × (x − `offset`)). This
            variance includes an `ANSCOMBE_SHIFT` term, which `compute_variance` subtracts.
    """

    noise: np.ndarray
    variance_slope: np.ndarray

    @classmethod
    def fit(cls, tiles: np.ndarray) -> Self:
        """Returns the normalizer of [tiles, *spatial, channels] `tiles`, without a noise model."""
        values = tiles.reshape(-1, tiles.shape[-1])
        offset, variance = values.mean(0, float), values.var(0, float)
        scale = np.sqrt(np.full_like(variance, variance.mean()) if tiles.ndim == 4 else variance)
        return cls(offset, np.where(scale > 0, scale, 1), 0 * offset, 0 * offset)

    def replace_variance(self, variance_at_mean: np.ndarray, slope: np.ndarray) -> Self:
        """Returns a copy of this normalizer with a new linear noise model.

        The noise variance at intensity x becomes `variance_at_mean` + `slope` × (x − `offset`).
        """
        variance = variance_at_mean + ANSCOMBE_SHIFT * np.square(slope)
        return type(self)(self.offset, self.scale, np.sqrt(variance), slope / variance.clip(1e-300))

    @property
    def absolute_variance_slope(self) -> np.ndarray:
        """The increase of the noise variance per unit of intensity."""
        return self.variance_slope * np.square(self.noise)

    def compute_variance(self, values: np.ndarray) -> np.ndarray:
        """Returns the noise variance that the linear noise model gives the intensities `values`."""
        slope = self.absolute_variance_slope
        variance_at_mean = np.square(self.noise) - ANSCOMBE_SHIFT * np.square(slope)
        return variance_at_mean + slope * (values - self.offset)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Returns the float32 network inputs for the floating-point intensities `values`."""
        return super().apply(values).astype(np.float32)

    def _warp_values(self, values: np.ndarray) -> np.ndarray:
        """Returns the Anscombe transform of the centred `values`."""
        if not self.variance_slope.any():
            return values
        return 2 * values / (1 + np.sqrt(np.maximum(1 + self.variance_slope * values, 0.01)))

    def _unwarp_values(self, values: np.ndarray) -> np.ndarray:
        """Returns the inverse Anscombe transform of the denoised `values`, with bias correction."""
        if not self.variance_slope.any():
            return values
        values = np.maximum(values, -2 / self.variance_slope.clip(1e-30))
        # At low photon counts, the transformed noise has less than its nominal variance.
        root = (1 + self.variance_slope * values / 2).clip(1e-3)
        shift = ANSCOMBE_SHIFT * np.square(self.absolute_variance_slope / root)
        removed_variance = (np.square(self.noise) - shift).clip(0)
        return values + self.variance_slope * (np.square(values) + removed_variance) / 4
