"""Solves batches of small positive definite systems, without LAPACK on a CPU."""

import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.backend.hardware import is_cpu_backend


def solve_batched(matrices: Array, vectors: Array) -> Array:
    """Returns the [batch, n, 1] solutions of the linear systems `matrices @ solutions = vectors`.

    `matrices` holds [batch, n, n] positive definite matrices, and `vectors` is [batch, n, 1].
    """
    if not is_cpu_backend():
        return jnp.linalg.solve(matrices, vectors)

    # Gauss-Jordan elimination. Concurrent batched LAPACK solves in jaxlib can deadlock a CPU, and
    # scoring 6,435 incomplete rows of 36 columns takes 1.03 CPU-seconds with LAPACK, 0.90 without.
    def eliminate_column(i: Array, augmented: Array) -> Array:
        pivot_row = augmented[:, i, None] / augmented[:, i, i, None, None].clip(1e-6)
        other_rows = augmented - augmented[:, :, i, None] * pivot_row
        return jnp.where(jnp.arange(size)[:, None] == i, pivot_row, other_rows)

    size = matrices.shape[1]
    return jax.lax.fori_loop(0, size, eliminate_column, jnp.dstack([matrices, vectors]))[..., -1:]
