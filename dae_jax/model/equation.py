"""The loss that the denoising objectives share: eq. (2) of "Revisiting Denoising Auto-Encoders".

Eq. (2) is D(f(x̃), x) + (1/λ) · D_enc(G(x̃), G(x)), where x is a clean row, x̃ is its corruption, G
is the encoder, f is the whole autoencoder, D is the reconstruction loss, D_enc is a distance
between codes and λ is the hyperparameter `lam`. Eq. (1) is the first term alone.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dae_jax.errors import check_shape
from dae_jax.model.architectures import Params, make_training_context
from dae_jax.model.distances import Code, Distance
from dae_jax.model.networks import Layer

# The hyperparameters that differ between the runs of a sweep, such as `noise` and `lam`. In a
# training step, `progress` is the completed fraction of the stage.
Hyper = Mapping[str, Any]


class Loss(NamedTuple):
    """The result of an objective.

    Attributes:
        rows: The loss of each row.
        metrics: Per-row metrics by name. A metric named `loss` replaces `rows` in learning curves.
        state: The modules' updated state, such as running statistics, to be merged into the
            parameters.
    """

    rows: Array
    metrics: Mapping[str, Array] = MappingProxyType({})
    state: Any = MappingProxyType({})


class Example(NamedTuple):
    """The inputs, targets and weights of the denoising loss for one batch.

    Attributes:
        inputs: The corrupted rows that the encoder receives.
        targets: The rows that the decoder is trained to reconstruct.
        weights: The weight of each target value, broadcastable to `targets`.
        level: The noise level of each input row, with the shape […, 1].
        clean: The rows whose code is compared with the code of `inputs`. They equal `targets`
            unless noise was added to `targets`.
    """

    inputs: Array
    targets: Array
    weights: ArrayLike
    level: Array
    clean: Array


def compute_denoising_loss(
    layer: Layer,
    params: Params,
    hyper: Hyper,
    key: Array,
    example: Example,
    distance: Distance | None,
    stop_gradient: bool,
) -> Loss:
    """Computes the reconstruction loss plus the consistency loss divided by `hyper["lam"]`.

    The modules run in training mode.

    Args:
        layer: The autoencoder, whose negative log-likelihood is the reconstruction loss.
        params: The layer's parameters.
        hyper: The hyperparameters, which must include `lam` unless `distance` is None.
        key: The PRNG key for the modules' randomness.
        example: The corrupted inputs, the targets with their weights, and the clean rows.
        distance: The consistency loss, a function of the codes of the corrupted and the clean rows.
            If it is None, that term is omitted and the clean rows are not encoded.
        stop_gradient: Whether the code of the clean rows is treated as a constant.

    Returns:
        The loss of each row and the modules' new state. If `distance` is not None, the metrics are
        the two terms, `reconstruction` and `consistency`.
    """
    context = make_training_context(key, example.level)
    if distance is None:
        noisy_code = layer.encode(params, example.inputs, context)
    else:
        noisy_code, clean_code = _encode_pair(layer, params, key, example)
    outputs, _, decoder_state = layer.run_decoder(
        params, noisy_code.values, context, noisy_code.skips
    )
    reconstruction_loss = (example.weights * -layer.log_prob(outputs, example.targets)).sum(-1)
    state = noisy_code.state | decoder_state
    if distance is None:
        return Loss(reconstruction_loss, {}, state)
    clean_code = jax.lax.stop_gradient(clean_code) if stop_gradient else clean_code
    consistency_loss = check_shape(
        "distance", distance(noisy_code, clean_code), reconstruction_loss.shape
    )
    metrics = {"reconstruction": reconstruction_loss, "consistency": consistency_loss}
    return Loss(reconstruction_loss + consistency_loss / hyper["lam"], metrics, state)


def _encode_pair(layer: Layer, params: Params, key: Array, example: Example) -> tuple[Code, Code]:
    """Returns the codes of `example.inputs` and `example.clean` under `layer` with `params`.

    Both arrays are encoded as one batch, so that they share a matmul and batch statistics. `key` is
    the PRNG key of that training pass.
    """
    level = example.level.reshape(-1, 1)
    context = make_training_context(key, jnp.concatenate([level, jnp.zeros_like(level)]))
    code = layer.encode(params, jnp.vstack([example.inputs, example.clean]), context)
    shape = (*example.clean.shape[:-1], -1)
    logits, values, *skips = (
        jnp.split(array, 2) for array in (code.logits, code.values, *code.skips)
    )
    noisy_code, clean_code = (
        Code(logits[i].reshape(shape), values[i].reshape(shape), tuple(skip[i] for skip in skips))
        for i in range(2)
    )
    return noisy_code._replace(state=code.state), clean_code
