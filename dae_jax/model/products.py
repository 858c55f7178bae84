"""The primitive operations of the built-in architectures, in stock JAX."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class Products:
    """Primitive operations that `backend.substitution` replaces with faster implementations.

    Attributes:
        half: Whether operands are rounded to bfloat16. Sums and results keep the inputs' dtype.
    """

    half: bool = False

    def matmul(self, rows: Array, kernel: Array, transposed: bool = False) -> Array:
        """Multiplies the matrix `rows` by the matrix `kernel`.

        Args:
            rows: The [rows, inputs] left operand.
            kernel: The [inputs, outputs] weights, or [outputs, inputs] if `transposed`.
            transposed: Whether to transpose `kernel`.

        Returns:
            `rows @ kernel`, or `rows @ kernel.T` if `transposed`.
        """
        dtype = jnp.result_type(rows, kernel)
        rows, kernel = (x.astype(jnp.bfloat16 if self.half else dtype) for x in (rows, kernel))
        return multiply_matrices(rows, kernel, transposed).astype(dtype)

    def add_bias(self, outputs: Array, bias: Array) -> Array:
        """Adds `bias` to each row of `outputs`.

        Args:
            outputs: The [rows, units] result of `matmul`.
            bias: The [units] bias vector.

        Returns:
            `outputs + bias`.
        """
        return outputs + bias

    def convolve(self, x: Array, kernel: Array) -> Array:
        """Cross-correlates `x` with a `kernel` of 3 × 3 pixels or 9 samples, with zero padding.

        For a signal, the output at index 2 excludes the input sample at index 0, and the output at
        index −3 excludes the sample at index −1. Saved models were trained with this boundary rule.

        Args:
            x: The [batch, height, width, channels] images or [batch, length, channels] signals.
            kernel: The [output channels, 9 × input channels] weights, with the input channel
                varying fastest.

        Returns:
            An array with the batch and spatial axes of `x`, and the output channels last.
        """
        window, axes = ((3, 3), "HW") if x.ndim == 4 else ((9,), "W")
        dtype = jnp.result_type(x, kernel)
        operand_dtype = jnp.bfloat16 if self.half else dtype
        x = x.astype(operand_dtype)
        kernel = kernel.astype(operand_dtype).reshape(len(kernel), *window, -1)
        outputs = jax.lax.conv_general_dilated(
            x,
            kernel,
            window_strides=(1,) * len(window),
            padding="SAME",
            dimension_numbers=(f"N{axes}C", f"O{axes}I", f"N{axes}C"),
            precision=None if self.half else "highest",
            preferred_element_type=jnp.promote_types(operand_dtype, jnp.float32),
        )
        if x.ndim == 3 and x.shape[1] >= 3:
            for output_index, input_index, tap in ((2, 0, 2), (-3, -1, 6)):
                term = multiply_matrices(x[:, input_index], kernel[:, tap], transposed=True)
                outputs = outputs.at[:, output_index].subtract(term)
        return outputs.astype(dtype)

    def draw_noise(self, key: Array, x: Array) -> Array:
        """Returns standard normal noise with the shape and dtype of `x`."""
        return jax.random.normal(key, x.shape, x.dtype)


def multiply_matrices(left: Array, right: Array, transposed: bool) -> Array:
    """Returns `left @ right`, or `left @ right.T` if `transposed`, in at least float32."""
    dimension_numbers = (((1,), (int(transposed),)), ((), ()))
    # By default, accelerators round float32 operands.
    precision = None if left.dtype == jnp.bfloat16 else "highest"
    return jax.lax.dot_general(
        left, right, dimension_numbers, precision, jnp.promote_types(left.dtype, jnp.float32)
    )
