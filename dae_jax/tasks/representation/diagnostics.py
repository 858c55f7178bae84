"""Measures a model without labels: its reconstructions, its code's stability and its live units."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dae_jax.backend.mapping import Layers
from dae_jax.backend.specs import spec_jit
from dae_jax.model import distances
from dae_jax.model.architectures import Params
from dae_jax.model.objectives import compute_activation_derivatives
from dae_jax.tasks import forward
from dae_jax.tasks.representation.corrupted_rows import corrupt_inputs
from dae_jax.tasks.state import RowModel

_MIN_LIVE_STD = 0.01
_MIN_TRAINABLE_FRACTION = 0.05


def is_collapsed(model: RowModel, x: np.ndarray, live_count: int) -> bool:
    """Returns whether any layer of `model` has too few trainable units.

    A unit is trainable if it varies over the training rows `x` or has a gradient. A pretrained
    layer needs `_MIN_TRAINABLE_FRACTION` of its units, or as many as it has varying inputs, and a
    fine-tuned layer needs one. `live_count` is the number of top-layer units that vary.
    """
    is_single_layer = len(model.layers) == 1 and "tuned" not in model.params
    if is_single_layer and live_count >= _MIN_TRAINABLE_FRACTION * model.layers[0].hidden:
        return False
    stacks = (model.params.get(name, []) for name in ("layers", "tuned"))
    pretrained_counts, tuned_counts = jax.device_get(
        [_count_trainable_units(model.layers, stack, x) for stack in stacks]
    )
    varying_input_count = int((np.fmax.reduce(x) > np.fmin.reduce(x)).sum())
    for layer, unit_count in zip(model.layers, pretrained_counts, strict=True):
        if unit_count < min(_MIN_TRAINABLE_FRACTION * layer.hidden, varying_input_count):
            return True
        varying_input_count = unit_count
    # A fine-tuned classifier may need only one unit in a layer.
    return bool(varying_input_count) and not all(tuned_counts)


@spec_jit
def compute_diagnostics(
    specs: tuple[Any, ...], params: Params, x: Array, train_x: Array, noise: float
) -> tuple[Any, ...]:
    """Returns the loss, reconstruction and code shift of each row of `x`, and the live unit count.

    The first layer reconstructs the numeric columns from a corrupted copy of `x`.

    The code shift is the squared distance between the codes of a row and of its corrupted copy,
    divided by the total variance of the codes of `train_x`. A live unit is a top-layer unit that
    varies over `train_x`. `specs` contains the training objective, the corrupting objective and the
    layers, whose parameters are `params`. `noise` is the corruption level.
    """
    objective, corrupting_objective, layers = specs
    noisy_inputs, layer_params = corrupt_inputs(corrupting_objective, x, noise), params["layers"][0]
    masks_values = corrupting_objective.noise_model.creates_missing_values
    weights = jnp.isnan(noisy_inputs) if masks_values else 1.0
    # All rows are encoded in one call, so that the encoder is compiled once.
    rows, split_indices = jnp.vstack([noisy_inputs, x, train_x]), [len(x), 2 * len(x)]
    noisy_encoding = jax.tree.map(
        lambda array: array[: len(x)], layers[0].encode(layer_params, rows)
    )
    loss = objective.compute_reconstruction_loss(layer_params, noisy_encoding, x, weights)
    outputs = layers[0].decode(layer_params, noisy_encoding.values, skips=noisy_encoding.skips)
    reconstruction = layers[0].mean(outputs)[:, : layers[0].features.numeric]
    noisy_code, code, train_code = jnp.split(
        forward.compute_top_code(layers, params, rows), split_indices
    )
    variances = train_code.var(0)
    code_shift = distances.squared(
        distances.Code(noisy_code, noisy_code), distances.Code(code, code)
    )
    reference_variance = 1.0 if layers[-1].is_bounded else variances.max()
    live_count = (variances > _MIN_LIVE_STD**2 * reference_variance).sum()
    return loss, reconstruction, code_shift / (variances.sum() + 1e-12), live_count


@spec_jit
def _count_trainable_units(layers: Layers, stack: list[Params], x: Array) -> list[Array]:
    """Returns the number of units in each layer that vary over `x` or have a gradient.

    `stack` contains the parameters of `layers`, and `x` contains the first layer's inputs.
    """
    counts = []
    for layer, params in zip(layers, stack, strict=False):
        code = layer.encode_unnormalized(params, x)
        has_gradient = compute_activation_derivatives(layer, code).max(0) > 0.05
        counts.append((has_gradient | (code.values.std(0) > _MIN_LIVE_STD)).sum())
        x = layer.encode(params, x).values
    return counts
