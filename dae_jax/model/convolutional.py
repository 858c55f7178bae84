"""A small U-Net for images and signals."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.model.architectures import ZEROS, Architecture, Context, Params
from dae_jax.model.features import FeatureSpec
from dae_jax.model.likelihoods import Gaussian
from dae_jax.model.networks import Layer
from dae_jax.model.products import Products

# Maps the number of spatial axes to the downsampling factor of one step along each axis.
_DOWNSAMPLING_FACTORS = {1: 4, 2: 2}
_KERNEL_RADII = {1: 4, 2: 1}
_KERNEL_INIT = nn.initializers.lecun_normal(in_axis=1, out_axis=0)


@dataclasses.dataclass(frozen=True)
class Convolutional(Architecture):
    """A U-Net for signals or images that are flattened into rows.

    `FeatureSpec.shape` must be [length, channels] or [height, width, channels]. The decoder adds a
    residual to the input. Every convolution runs at a resolution with at most a quarter of the
    input's positions, and has no bias, so that the network generalises across noise levels. The
    code is the concatenation of the bottleneck activations, the fine-resolution activations and the
    input, so the decoder needs no separate skip activations.

    Attributes:
        width: The number of channels at the fine resolution. The bottleneck has 2 × `width`.
        depth: The number of residual blocks at the fine resolution, in the encoder and in the
            decoder. The bottleneck has 2 × `depth` + 1 blocks.
    """

    width: int = 48
    depth: int = 1
    is_spatial = True

    def build_layer(self, shape: tuple[int, ...], products: Products) -> Layer:
        """Builds a layer for rows of the shape `shape`.

        Args:
            shape: [length, channels] with a length divisible by 16, or [height, width, channels]
                with a height and a width divisible by 4.
            products: The primitive operations, such as `Products()`.

        Returns:
            A layer with a linear code and a Gaussian likelihood. Its parameters depend only on the
            number of axes and channels in `shape`.
        """
        value_count = math.prod(shape)
        code_size = 3 * self.count_bottleneck_units(shape) + value_count
        sized_architecture = dataclasses.replace(self, hidden=code_size)
        features = FeatureSpec(value_count, shape=shape)
        return Layer(features, sized_architecture, Gaussian(), "linear", products=products)

    def count_bottleneck_units(self, shape: tuple[int, ...]) -> int:
        """Returns the number of bottleneck units for inputs of `shape`."""
        return math.prod(shape[:-1]) // 16 * 2 * self.width

    def compute_receptive_field(self, axis_count: int) -> int:
        """Returns an upper bound on the receptive field's radius for `axis_count` spatial axes.

        The bound is in input positions, and is a multiple of `get_stride(axis_count)`.
        """
        downsampling_factor, stride = _DOWNSAMPLING_FACTORS[axis_count], get_stride(axis_count)
        fine_conv_count, coarse_conv_count = 2 + 4 * self.depth, 4 * self.depth + 2
        fine_radius = _KERNEL_RADII[axis_count] * downsampling_factor
        radius = fine_radius * (fine_conv_count + downsampling_factor * coarse_conv_count)
        return (radius // stride + 2) * stride

    def estimate_max_kernel_size(self, features: FeatureSpec) -> int:
        """Returns the element count of a bottleneck kernel; `features` is ignored."""
        return 36 * self.width**2

    def encoder(self) -> nn.Module:
        """Returns the encoder module, which comprises the downsampling path and the bottleneck."""
        return _Encoder(self)

    def decoder(self, outputs: int) -> nn.Module:
        """Returns the upsampling module, with one output per input value; `outputs` is ignored."""
        return _Decoder(self)


def get_stride(axis_count: int) -> int:
    """Returns the total downsampling factor along each of `axis_count` spatial axes."""
    return _DOWNSAMPLING_FACTORS[axis_count] ** 2


class _UNetModule(nn.Module):
    spec: Convolutional

    def _mix_channels(self, x: Array, channel_count: int, name: str, context: Context) -> Array:
        """Returns the pointwise convolution of `x`, with `channel_count` output channels.

        `name` is the name of the kernel parameter, and `context.products` computes the matmul.
        """
        kernel = self.param(name, _KERNEL_INIT, (channel_count, x.shape[-1]), jnp.float32)
        outputs = context.products.matmul(x.reshape(-1, x.shape[-1]), kernel, transposed=True)
        return outputs.reshape(*x.shape[:-1], -1)

    def _apply_convolution(
        self, x: Array, channel_count: int, name: str, context: Context, init: Any = _KERNEL_INIT
    ) -> Array:
        kernel = self.param(name, init, (channel_count, 9 * x.shape[-1]), jnp.float32)
        return context.products.convolve(x, kernel)

    def _apply_blocks(self, x: Array, block_count: int, name: str, context: Context) -> Array:
        """Returns `x` after `block_count` residual blocks, each initialised to the identity.

        `name` is the prefix of the parameter names, and `context.products` computes the
        convolutions.
        """
        width = x.shape[-1]
        for i in range(block_count):
            activations = jax.nn.relu(self._apply_convolution(x, width, f"{name}{i}_in", context))
            x += self._apply_convolution(activations, width, f"{name}{i}_out", context, ZEROS)
        return x


class _Encoder(_UNetModule):
    @nn.compact
    def __call__(self, features: Array, missing_mask: Array | None, context: Context) -> Array:
        width, depth = self.spec.width, self.spec.depth
        x = _space_to_depth(features.reshape(-1, *context.features.shape))
        # With zero padding, a constant channel marks the borders and provides an intensity offset.
        x = jnp.concatenate([x, jnp.full_like(x[..., :1], 0.25)], -1)
        fine = self._apply_convolution(x, width, "first", context)
        fine = self._apply_blocks(fine, depth, "fine", context)
        coarse = self._mix_channels(_space_to_depth(fine), 2 * width, "down", context)
        coarse = self._apply_blocks(coarse, 2 * depth + 1, "coarse", context)
        return jnp.hstack([coarse.reshape(len(x), -1), fine.reshape(len(x), -1), features])


class _Decoder(_UNetModule):
    @nn.compact
    def __call__(self, code: Array, encoder_params: Params, context: Context) -> Array:
        *spatial_shape, channel_count = context.features.shape
        bottleneck_size = self.spec.count_bottleneck_units(context.features.shape)
        coarse, fine, inputs = jnp.split(code, [bottleneck_size, 3 * bottleneck_size], 1)
        stride = get_stride(len(spatial_shape))
        coarse = coarse.reshape(len(code), *(size // stride for size in spatial_shape), -1)
        x = _depth_to_space(self._mix_channels(coarse, 4 * self.spec.width, "up", context))
        x = self._apply_blocks(x + fine.reshape(x.shape), self.spec.depth, "fine", context)
        x = self._apply_convolution(x, 4 * channel_count, "last", context, ZEROS)
        return inputs + _depth_to_space(x).reshape(len(code), -1)


def _space_to_depth(x: Array) -> Array:
    """Returns `x` with each block of adjacent positions stacked along the channel axis.

    A block is 4 samples of a signal or 2 × 2 pixels of an image, so the result has a quarter of the
    positions and four times the channels.
    """
    if x.ndim == 3:
        return x.reshape(len(x), -1, 4 * x.shape[-1])
    batch_size, height, width, _ = x.shape
    x = x.reshape(batch_size, height // 2, 2, width // 2, -1).swapaxes(2, 3)
    return x.reshape(batch_size, height // 2, width // 2, -1)


def _depth_to_space(x: Array) -> Array:
    """Returns `x` with four times the positions and a quarter of the channels.

    This function is the inverse of `_space_to_depth`.
    """
    if x.ndim == 3:
        return x.reshape(len(x), -1, x.shape[-1] // 4)
    batch_size, height, width, _ = x.shape
    x = x.reshape(batch_size, height, width, 2, -1).swapaxes(2, 3)
    return x.reshape(batch_size, 2 * height, 2 * width, -1)
