"""Matmuls whose gradients use XLA's fastest kernels. Only reverse-mode autodiff is supported."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.backend.hardware import is_cpu_backend
from dae_jax.model.products import Products, multiply_matrices

_ArrayPair = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class TunedProducts(Products):
    """`Products` with custom gradients for the matmul and the bias."""

    def matmul(self, rows: Array, kernel: Array, transposed: bool = False) -> Array:
        """Returns `rows @ kernel`, or `rows @ kernel.T` if `transposed`, in float32."""
        return compute_matmul(rows, kernel, "bfloat16" if self.half else "float32", transposed)

    def add_bias(self, outputs: Array, bias: Array) -> Array:
        """Returns `outputs + bias`."""
        return _add_bias(outputs, bias, "bfloat16") if self.half else outputs + bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def compute_matmul(rows: Array, kernel: Array, precision: str, transposed: bool = False) -> Array:
    """Returns `rows @ kernel`, or `rows @ kernel.T` if `transposed`, in float32.

    Both operands are first cast to the dtype named by `precision`.
    """
    return _run_forward_pass(rows, kernel, precision, transposed)[0]


def _run_forward_pass(
    rows: Array, kernel: Array, precision: str, transposed: bool
) -> tuple[Array, _ArrayPair]:
    rows, kernel = rows.astype(precision), kernel.astype(precision)
    return multiply_matrices(rows, kernel, transposed), (rows, kernel)


def _compute_matmul_gradients(
    precision: str, transposed: bool, residuals: _ArrayPair, gradient: Array
) -> _ArrayPair:
    """Returns the gradients of the rows and the kernel in `residuals`, for the output `gradient`.

    The operands have the dtype `precision`, and `transposed` is whether the forward pass transposed
    the kernel. Automatic differentiation would use float32 and a slower memory layout.
    """
    rows, kernel = residuals
    gradient = gradient.astype(precision)
    left, right = (gradient, rows) if transposed else (rows, gradient)
    if not is_cpu_backend():
        # An accelerator is bound by memory bandwidth, so the gradients are rounded to `precision`.
        matmul_precision = None if precision == "bfloat16" else "highest"
        matmul = functools.partial(jnp.matmul, precision=matmul_precision)
        rows_gradient = matmul(gradient, kernel if transposed else kernel.T)
        return rows_gradient.astype(jnp.float32), matmul(left.T, right).astype(jnp.float32)
    if left.shape[1] > 8 * right.shape[1]:
        # For a narrow output layer, it is cheaper to transpose the other operand and the result.
        transposed_gradient = multiply_matrices(materialize_transpose(right), left, False)
        kernel_gradient = jax.lax.optimization_barrier(transposed_gradient).T
    else:
        kernel_gradient = multiply_matrices(materialize_transpose(left), right, False)
    return multiply_matrices(gradient, kernel, not transposed), kernel_gradient


compute_matmul.defvjp(_run_forward_pass, _compute_matmul_gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _add_bias(outputs: Array, bias: Array, precision: str) -> Array:
    return outputs + bias


def _compute_bias_gradients(precision: str, _: None, gradient: Array) -> _ArrayPair:
    """Returns the gradients of the outputs and the bias, from `gradient` rounded to `precision`.

    The matmul gradient uses the same rounded array, so no float32 copy is stored.
    """
    gradient = jax.lax.optimization_barrier(gradient.astype(precision))
    if not is_cpu_backend():
        return gradient.astype(jnp.float32), gradient.sum(0, jnp.float32)
    # Multiplying by a two-row all-ones matrix computes the column sums as a matmul, which accepts
    # bfloat16 without conversion.
    column_sums = multiply_matrices(jnp.ones((2, len(gradient)), precision), gradient, False)
    return gradient.astype(jnp.float32), column_sums[0]


_add_bias.defvjp(lambda outputs, bias, _: (outputs + bias, None), _compute_bias_gradients)


def materialize_transpose(matrix: Array) -> Array:
    """Returns `matrix.T` in a form that XLA cannot fuse into the next matmul on a CPU.

    Unless its left operand is row-major, XLA's CPU matmul runs in float32 at half the speed or
    less, and a batched bfloat16 matmul may fail. A barrier alone preserves the transposed layout;
    flattening resets it.
    """
    if not is_cpu_backend():
        return matrix.T
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])
