"""CPU implementations of convolution and Gaussian noise. They never run on an accelerator."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.backend.matmul import TunedProducts

_PIXELS_PER_BAND = 2048


@dataclasses.dataclass(frozen=True)
class CpuProducts(TunedProducts):
    """`TunedProducts` with replacements for the operations that XLA runs slowly on a CPU."""

    def convolve(self, x: Array, kernel: Array) -> Array:
        """Returns the same result as `Products.convolve(x, kernel)`, computed with matmuls.

        The nine kernel taps form three groups of three. Three shifted copies of `x` are
        concatenated before one matmul, and the three groups' outputs are shifted and summed after
        it. Inside a loop on a CPU, XLA's convolution is fifty times slower than this method.
        """
        band_height = max(1, _PIXELS_PER_BAND // x.shape[2])
        if x.ndim == 4 and x.shape[1] > 2 * band_height:
            return self._convolve_in_bands(x, kernel, band_height)
        taps = [_shift_axis(x, offset, x.ndim - 2) for offset in (-1, 0, 1)]
        return self._combine_taps(taps, kernel, axis=1)

    def draw_noise(self, key: Array, x: Array) -> Array:
        """Returns approximately standard normal noise with the shape and dtype of `x`.

        Each value is a standardised sum of four random bytes, which costs a fraction of
        `jax.random.normal` on a CPU.
        """
        bits = jax.random.bits(key, x.shape, jnp.uint32)
        pair_sums = (bits & 0x00FF00FF) + (bits >> 8 & 0x00FF00FF)
        byte_sum = ((pair_sums & 0xFFFF) + (pair_sums >> 16)).astype(jnp.int32)
        return (byte_sum - 510).astype(x.dtype) * math.sqrt(3 / (256**2 - 1))

    def _combine_taps(self, taps: list[Array], kernel: Array, axis: int) -> Array:
        """Returns the convolution with `kernel`, given three shifted copies `taps` of the input.

        One matmul produces a partial output for each of the kernel's three groups of taps. The
        partial outputs are shifted along `axis` and summed.
        """
        # The matmul's gradient is float32, so its operand must also be float32. XLA eliminates the
        # cast from bfloat16 to float32 and back.
        inputs = jnp.concatenate(taps, -1).astype(jnp.float32)
        matrix = kernel.reshape(len(kernel), 3, -1).swapaxes(0, 1).reshape(3 * len(kernel), -1)
        outputs = self.matmul(inputs.reshape(-1, inputs.shape[-1]), matrix, transposed=True)
        previous, center, following = jnp.split(outputs.reshape(*inputs.shape[:-1], -1), 3, -1)
        offset = 3 if inputs.ndim == 3 else 1
        return _shift_axis(previous, -offset, axis) + center + _shift_axis(following, offset, axis)

    def _convolve_in_bands(self, x: Array, kernel: Array, band_height: int) -> Array:
        """Returns the convolution of the images `x` with `kernel`, computed in horizontal bands.

        Each band has `band_height` pixel rows, so that its intermediates fit in the CPU cache.
        """
        transposed_kernel = kernel.reshape(len(kernel), 3, 3, -1).swapaxes(1, 2)
        operand = x.astype(jnp.bfloat16) if self.half else x
        padded_inputs = jnp.pad(operand, ((0, 0), (1, 1), (0, 0), (0, 0)))

        def convolve_band(index: Array, outputs: Array) -> Array:
            start = jnp.minimum(index * band_height, x.shape[1] - band_height)
            taps = [
                jax.lax.dynamic_slice_in_dim(padded_inputs, start + offset, band_height, 1)
                for offset in range(3)
            ]
            band = self._combine_taps(taps, transposed_kernel, axis=2)
            return jax.lax.dynamic_update_slice_in_dim(outputs, band, start, 1)

        outputs = jnp.empty((*x.shape[:-1], len(kernel)), x.dtype)
        return jax.lax.fori_loop(0, math.ceil(x.shape[1] / band_height), convolve_band, outputs)


def _shift_axis(x: Array, offset: int, axis: int) -> Array:
    """Returns y with y[i] = x[i + offset] along `axis`, and 0 where that index is out of range."""
    offset = max(-x.shape[axis], min(offset, x.shape[axis]))
    padding = [(-offset, offset, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding) if offset else x
