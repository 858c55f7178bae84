"""Reconstruction of rows that have missing values, or less corruption than the training inputs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_IMPUTATION_ITERATION_COUNT = 8
_MAX_REPLACED_FRACTION = 0.9


def rescale_to_training_level(
    reconstruct: Callable[[Array], Array], x: Array, fill_values: Array, level: Array
) -> Array:
    """Returns the expectation of `x` under the training corruption.

    A layer trained with masking noise overestimates intensities on uncorrupted inputs, like a
    network trained with dropout whose inputs are not rescaled. The fraction of a row that is
    already corrupted is estimated from the values that equal one of `fill_values` but differ from
    their reconstruction, and the rescaling compensates for that fraction.

    Args:
        reconstruct: The layer's denoising function, from rows to their reconstructions.
        x: The [rows, columns] inputs.
        fill_values: The equally probable values that the corruption writes.
        level: The fraction of values that the corruption replaces.

    Returns:
        `x`, rescaled around the mean of `fill_values`.
    """
    mean_fill = fill_values.mean()
    expected_values = reconstruct(mean_fill + (1 - level) * (x - mean_fill))
    weights = jnp.square(expected_values[..., None] - fill_values) * ~jnp.isnan(x)[..., None]
    fill_fractions = ((x[..., None] == fill_values) * weights).sum(-2) / (weights.sum(-2) + 1e-12)
    intact_fraction = 1 - jnp.minimum(fill_fractions.sum(-1, keepdims=True), _MAX_REPLACED_FRACTION)
    return mean_fill + (1 - level) / intact_fraction * (x - mean_fill)


def impute_iteratively(
    reconstruct: Callable[[Array], Array], x: Array, initial_values: Array
) -> Array:
    """Returns `x` with its NaN values imputed by fixed-point iteration of `reconstruct`.

    The missing values start at `initial_values`, and are replaced by their reconstruction
    `_IMPUTATION_ITERATION_COUNT` times.
    """
    missing_mask = jnp.isnan(x)

    def update_rows(_: int, rows: Array) -> Array:
        return jnp.where(missing_mask, reconstruct(rows), x)

    # Reverse-mode differentiation requires a constant iteration count.
    return jax.lax.cond(
        missing_mask.any(),
        lambda rows: jax.lax.fori_loop(0, _IMPUTATION_ITERATION_COUNT, update_rows, rows),
        lambda rows: rows,
        jnp.where(missing_mask, initial_values, x),
    )


def project_onto_subspace(x: Array, mean: Array, axes: Array) -> Array:
    """Returns the projection of `x` onto the subspace through `mean` with orthonormal `axes`."""

    def project_rows(rows: Array) -> Array:
        return mean + jnp.linalg.multi_dot([rows - mean, axes, axes.T], precision="highest")

    return project_rows(impute_iteratively(project_rows, x, mean))
