"""Conditional distributions and joint samples from a layer trained to impute missing values."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.model.binned import Binned
from dae_jax.model.features import flatten_columns
from dae_jax.model.networks import Layer

# The maximum number of forward passes. If a row has more columns, each pass masks several of them,
# so that the run time is linear in the column count.
_MAX_PASS_COUNT = 16


def is_applicable(layer: Layer) -> bool:
    """Returns whether `layer` accepts missing values and uses the `Binned` likelihood.

    The functions of this module that take a `layer` require both properties.
    """
    return layer.features.gaps and isinstance(layer.likelihood, Binned)


def predict_leave_one_out(layer: Layer, predict: Callable[[Array], Array], x: Array) -> Array:
    """Returns the decoder outputs for each column of `x`, predicted with that column masked.

    If `x` has more than `_MAX_PASS_COUNT` columns, several columns are masked in the same pass.

    Args:
        layer: The layer whose features and likelihood map each output to its column.
        predict: A function from rows with missing values to the [rows, outputs] decoder outputs.
        x: The [rows, columns] input rows.
    """
    pass_count = min(_MAX_PASS_COUNT, layer.features.width)
    column_passes = jnp.arange(layer.features.width) % pass_count
    output_passes = column_passes[layer.features.get_output_columns(layer.likelihood)]

    def run_pass(index: Array, outputs: Array) -> Array:
        masked_rows = jnp.where(column_passes == index, jnp.nan, x)
        return jnp.where(output_passes == index, predict(masked_rows), outputs)

    outputs = jnp.zeros((len(x), len(output_passes)), x.dtype)
    return jax.lax.fori_loop(0, pass_count, run_pass, outputs)


def compute_probabilities(layer: Layer, outputs: Array) -> Array:
    """Returns the probability of each knot and category under the decoder `outputs` of `layer`."""
    blocks = [
        likelihood.compute_probabilities(logits)  # type: ignore[attr-defined]
        for likelihood, _, logits in layer.features.split_outputs(outputs, layer.likelihood)
    ]
    return jnp.hstack([flatten_columns(block, outputs) for block in blocks])


def compute_value_probabilities(layer: Layer, distributions: Array, x: Array) -> Array:
    """Returns the [rows, columns] probability of each value of `x`, or NaN where it is missing.

    `distributions` holds the knot and category probabilities that `compute_probabilities` returns
    for `layer`.
    """
    column_groups = layer.features.split_outputs(distributions, layer.likelihood)
    blocks = [
        (likelihood.encode_targets(x[:, columns]) * weights).sum(-1)  # type: ignore[attr-defined]
        for likelihood, columns, weights in column_groups
    ]
    return jnp.where(jnp.isnan(x), jnp.nan, jnp.hstack(blocks))


def sample_jointly(sample_values: Callable[[Array, Array], Array], key: Array, x: Array) -> Array:
    """Returns `x` with its missing values sampled autoregressively, in a random order.

    Args:
        sample_values: A function `sample_values(key, rows)` that returns an independent sample of
            every value, conditional on the observed values of `rows`.
        key: The PRNG key for the order and the samples.
        x: The [rows, columns] input rows, with NaN at missing values.
    """
    missing_mask = jnp.isnan(x)
    priorities = jax.random.uniform(jax.random.fold_in(key, _MAX_PASS_COUNT), x.shape)
    value_passes = jnp.where(missing_mask, priorities, 2).argsort(-1).argsort(-1) % _MAX_PASS_COUNT

    def run_pass(index: Array, rows: Array) -> Array:
        samples = sample_values(jax.random.fold_in(key, index), rows)
        return jnp.where(missing_mask & (value_passes == index), samples, rows)

    pass_count = jnp.minimum(missing_mask.sum(-1).max(), _MAX_PASS_COUNT)
    return jax.lax.fori_loop(0, pass_count, run_pass, x)
