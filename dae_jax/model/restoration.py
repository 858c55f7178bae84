"""Denoising objectives for images and signals that train on clean, paired or noisy data."""

import abc
import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.random import fold_in

from dae_jax.errors import DaeError
from dae_jax.model import distances
from dae_jax.model.architectures import Params
from dae_jax.model.convolutional import Convolutional
from dae_jax.model.corruptions import draw_bernoulli_mask
from dae_jax.model.distances import Code
from dae_jax.model.equation import Example, Hyper, Loss, compute_denoising_loss
from dae_jax.model.objectives import Objective

_TRACED_FIELD_METADATA = {"traced": True}
_ALPHA, _LIMIT_TOLERANCE = 0.2, 1e-5
# A value with fewer than LOW_COUNT_THRESHOLD photons is perturbed by removing one photon with the
# probability THINNING_PROBABILITY.
LOW_COUNT_THRESHOLD, THINNING_PROBABILITY = 3.5, 0.1
# A blind denoiser's inputs are scaled to REFERENCE_NOISE_LEVEL, and its lowest training noise level
# is MIN_NOISE_LEVEL. Both are fractions of the data's standard deviation.
REFERENCE_NOISE_LEVEL, MIN_NOISE_LEVEL = 0.4, 0.05
ANSCOMBE_SHIFT = 3 / 8


@dataclasses.dataclass(frozen=True)
class Restoration(Objective):
    """The base class of objectives that train on random patches of image or signal tiles.

    Each input row is a flattened tile, from which one patch of the layer's input shape is cropped.

    Attributes:
        tile_shape: The shape of a tile before flattening, with the channels on the last axis.
        noise_std: Each channel's noise standard deviation when `hyper["noise"]` is 1.
        distance: The consistency loss between the bottleneck activations of `Example.inputs` and
            `Example.clean`, or None to omit that loss.
        stop_gradient: Whether the bottleneck of `Example.clean` is treated as a constant.
        clip_limits: If not empty, the per-channel minima and maxima at which data is clipped.

    Raises:
        DaeError: If the architecture of `layer` is not `Convolutional`.
    """

    tile_shape: tuple[int, ...] = ()
    noise_std: tuple[float, ...] = dataclasses.field(default=(), metadata=_TRACED_FIELD_METADATA)
    distance: distances.Distance | None = None
    stop_gradient: bool = False
    clip_limits: tuple[tuple[float, ...], ...] = dataclasses.field(
        default=(), metadata=_TRACED_FIELD_METADATA
    )
    is_spatial = True

    def __post_init__(self) -> None:
        if not isinstance(self.layer.architecture, Convolutional):
            raise DaeError(
                f"{type(self).__name__} needs the conv architecture, not "
                f"{type(self.layer.architecture).__name__}: use Convolutional."
            )

    @abc.abstractmethod
    def make_example(self, key: Array, patches: Array, noise: Array) -> Example:
        """Builds a training example from `patches` with the noise standard deviation `noise`.

        Args:
            key: The PRNG key.
            patches: A batch of patches, with the channels on the last axis.
            noise: The noise standard deviation of each channel.

        Returns:
            An `Example` whose `weights` and `level` have the shape [patches, 1], and whose other
            fields have the shape of the layer's input patches.
        """

    def loss(self, params: Params, hyper: Hyper, key: Array, x: Array) -> Loss:
        """Returns the denoising `Loss` of `params` for one random patch of each tile in `x`.

        The rows of `x` are flattened tiles. `key` draws the patches and the noise, whose standard
        deviation is `hyper["noise"]` times `noise_std`.
        """
        patches = self._crop_patches(fold_in(key, 0), x.reshape(-1, *self.tile_shape))
        noise = hyper["noise"] * jnp.asarray(self.noise_std, x.dtype)
        example = self.make_example(fold_in(key, 1), patches, noise)
        example = jax.tree.map(lambda array: array.reshape(*x.shape[:-1], -1), example)
        distance = None if self.distance is None else self._compare_bottlenecks
        return compute_denoising_loss(
            self.layer, params, hyper, key, example, distance, self.stop_gradient
        )

    def specialize_for_lam(self, lam: float) -> Self:
        """Returns a copy without the consistency loss if `lam` is infinite, otherwise `self`."""
        return dataclasses.replace(self, distance=None) if math.isinf(lam) else self

    def _compare_bottlenecks(self, noisy_code: Code, clean_code: Code) -> Array:
        """Returns `distance` between the bottleneck units of `noisy_code` and `clean_code`."""
        assert self.distance is not None and isinstance(self.layer.architecture, Convolutional)
        unit_count = self.layer.architecture.count_bottleneck_units(self.layer.features.shape)
        codes = jax.tree.map(lambda array: array[..., :unit_count], (noisy_code, clean_code))
        return self.distance(*codes)

    def _crop_patches(self, key: Array, tiles: Array) -> Array:
        """Returns one random patch of the layer's input shape from each of `tiles`, using `key`.

        Image patches are also randomly flipped and transposed. If the tiles already have the patch
        size, they are returned unchanged.
        """
        patch_shape = self.layer.features.shape[:-1]
        if patch_shape == self.tile_shape[:-1]:
            # Small uncropped images, such as digits, have an orientation, so they are not flipped.
            return tiles

        def crop_tile(tile: Array, corner: Array) -> Array:
            start_indices = [*corner, 0 * corner[0]]
            return jax.lax.dynamic_slice(tile, start_indices, [*patch_shape, tile.shape[-1]])

        max_corner = jnp.array(self.tile_shape[:-1]) - jnp.array(patch_shape)
        corners = jax.random.randint(key, (len(tiles), len(patch_shape)), 0, max_corner + 1)
        patches = jax.vmap(crop_tile)(tiles, corners)
        reflections = [lambda x: x[:, ::-1], lambda x: x[:, :, ::-1], lambda x: x.swapaxes(1, 2)]
        for i, reflect_patches in enumerate(reflections if len(patch_shape) == 2 else []):
            is_reflected = draw_bernoulli_mask(fold_in(key, i), patches[:, :1, :1, :1], 0.5)
            patches = jnp.where(is_reflected, reflect_patches(patches), patches)
        return patches


@dataclasses.dataclass(frozen=True)
class FromClean(Restoration):
    """An objective that trains on clean tiles by adding Gaussian noise to them.

    If `clip_limits` is not empty, each noisy patch is clipped to those limits with probability 1/3,
    as the values in an image file are.

    Attributes:
        min_noise_fraction: Each patch's noise is scaled by a uniform draw between this value and 1.
        normalizes_noise_level: Whether each patch is then scaled so that a simulated estimate of
            its noise level equals `REFERENCE_NOISE_LEVEL`.
    """

    min_noise_fraction: float = 1.0
    normalizes_noise_level: bool = False

    def make_example(self, key: Array, patches: Array, noise: Array) -> Example:
        """Returns an `Example` with `patches` plus noise as inputs and `patches` as targets.

        The noise is drawn with `key`, and its standard deviation per channel is at most `noise`. If
        `normalizes_noise_level` is true, the inputs and the targets are both rescaled.
        """
        shape, dtype = (len(patches),) + (1,) * (patches.ndim - 1), patches.dtype
        noise_fraction = jax.random.uniform(fold_in(key, 0), shape, dtype, self.min_noise_fraction)
        inputs = patches + noise_fraction * noise * jax.random.normal(key, patches.shape, dtype)
        if len(self.clip_limits):
            is_clipped = draw_bernoulli_mask(fold_in(key, 1), noise_fraction, 1 / 3)
            inputs = jnp.where(is_clipped, inputs.clip(*jnp.asarray(self.clip_limits)), inputs)
        level, scale_factor = noise_fraction * jnp.mean(noise), jnp.ones_like(noise_fraction)
        if self.normalizes_noise_level:
            # Clipping removes some of the noise, so an estimate may be too low by the same ratio.
            noise_std = (inputs - patches).std(tuple(range(1, patches.ndim)), keepdims=True)
            min_ratio = (noise_std / level).clip(0.5, 1)
            estimate_ratio = jax.random.uniform(fold_in(key, 2), shape, dtype, min_ratio, 1.02)
            scale_factor = REFERENCE_NOISE_LEVEL / (estimate_ratio * noise_fraction)
        # The residual squared error is approximately proportional to the noise level.
        weights = 1 / (noise_fraction * scale_factor**2).reshape(-1, 1)
        targets, level = scale_factor * patches, (scale_factor * level).reshape(-1, 1)
        return Example(scale_factor * inputs, targets, weights, level, clean=targets)


@dataclasses.dataclass(frozen=True)
class FromPairs(Restoration):
    """An objective that trains on pairs of a noisy input and its target.

    Each tile holds the channels of the input, followed by the channels of the target.
    """

    def make_example(self, key: Array, patches: Array, noise: Array) -> Example:
        """Returns an `Example` that splits the channels of `patches` into inputs and targets.

        The first half of the channels are the inputs. The mean of `noise` is the noise level, and
        `key` is unused.
        """
        inputs, targets = jnp.split(patches, 2, -1)
        weights = jnp.ones((len(patches), 1), patches.dtype)
        return Example(inputs, targets, weights, level=jnp.mean(noise) * weights, clean=targets)


@dataclasses.dataclass(frozen=True)
class FromNoisy(Restoration):
    """The recorrupted-to-recorrupted objective for noisy data alone (Pang et al., 2021).

    Let y be a noisy patch, n new noise with the same distribution as the noise in y, and α the
    constant `_ALPHA`. The noise in the input y + αn is independent of the noise in y − n/α, so y −
    n/α is an unbiased target. A small α keeps the input close to y, but increases the target's
    variance. Using each patch twice, with n and with −n, cancels most of that variance.

    The method requires unclipped noise. A value at one of the `clip_limits` is therefore moved
    beyond that limit by a half-normal sample, and the input is then clipped again, as it is at
    inference.

    Attributes:
        variance_slope: If not empty, each channel's relative slope of noise variance against
            intensity, with which the rows were Anscombe-transformed.
    """

    variance_slope: tuple[float, ...] = dataclasses.field(
        default=(), metadata=_TRACED_FIELD_METADATA
    )

    def make_example(self, key: Array, patches: Array, noise: Array) -> Example:
        """Returns an `Example` whose inputs and targets are `patches` with opposite added noise.

        Gaussian noise with the standard deviation `noise` is drawn with `key`. The inputs add the
        noise times `_ALPHA`, and the targets subtract the noise divided by `_ALPHA`. Only the
        even-indexed patches are used, each twice, with opposite signs of the noise. If
        `variance_slope` is set, values with low photon counts use `_thin_counts` instead.
        """
        y = clean_patches = _make_antithetic_pairs(patches, sign=1)
        low, high = jnp.asarray(self.clip_limits if len(self.clip_limits) else (-jnp.inf, jnp.inf))
        if len(self.clip_limits):
            tail_samples = jnp.abs(jax.random.normal(fold_in(key, 0), y.shape, y.dtype))
            direction = 1.0 * (y > high - _LIMIT_TOLERANCE) - (y < low + _LIMIT_TOLERANCE)
            y = y + direction * noise * _make_antithetic_pairs(tail_samples, sign=1)
        added_noise = noise * _make_antithetic_pairs(jax.random.normal(key, y.shape, y.dtype))
        input_offset, target_offset = _ALPHA * added_noise, -added_noise / _ALPHA
        if len(self.variance_slope):
            is_low_count, *offsets = self._thin_counts(fold_in(key, 1), y, noise)
            input_offset = jnp.where(is_low_count, offsets[0], input_offset)
            target_offset = jnp.where(is_low_count, offsets[1], target_offset)
        weights = jnp.ones((len(y), 1), y.dtype)
        level = math.hypot(1, _ALPHA) * jnp.mean(noise) * weights
        inputs = (y + input_offset).clip(low, high)
        return Example(inputs, y + target_offset, weights, level, clean_patches)

    def _thin_counts(self, key: Array, x: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Returns a mask of the low photon counts in `x`, and the input and target offsets there.

        `x` holds Anscombe-transformed patches whose noise has the standard deviation `noise`. A
        count is low if it is below `LOW_COUNT_THRESHOLD`. The input offset removes one photon with
        the probability `THINNING_PROBABILITY`, drawn with `key`.

        A network can be insensitive to small Gaussian perturbations around integer counts, so whole
        photons are removed instead. The target offset follows from the identity Cov(k, f(k)) = E[k
        (f(k) − f(k − 1))] for a Poisson count k and a denoiser f.
        """
        slope = jnp.asarray(self.variance_slope).clip(1e-6)
        counts = (jnp.square((1 + slope * x / 2) / (slope * noise)) - ANSCOMBE_SHIFT).clip(0)
        previous_root = jnp.sqrt((counts - 1).clip(0) + ANSCOMBE_SHIFT)
        count_step = 2 * noise * (jnp.sqrt(counts + ANSCOMBE_SHIFT) - previous_root)
        removal_mask = draw_bernoulli_mask(key, x, THINNING_PROBABILITY).astype(x.dtype)
        mask_difference = _make_antithetic_pairs(removal_mask - jnp.roll(removal_mask, -1, 0))
        contrast = mask_difference / (THINNING_PROBABILITY * (1 - THINNING_PROBABILITY))
        is_low_count = counts < LOW_COUNT_THRESHOLD
        return is_low_count, -count_step * removal_mask, counts * count_step * contrast


def _make_antithetic_pairs(rows: Array, sign: int = -1) -> Array:
    """Returns `rows` with each odd-indexed row replaced by `sign` times the preceding row."""
    return jnp.stack([rows[::2], sign * rows[::2]], 1).reshape(-1, *rows.shape[1:])[: len(rows)]
