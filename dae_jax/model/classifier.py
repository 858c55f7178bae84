"""A stack of encoders followed by an output layer."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dae_jax.model.architectures import Context, Params
from dae_jax.model.corruptions import draw_bernoulli_mask
from dae_jax.model.heads import Head, apply_head
from dae_jax.model.networks import Layer, encode_stack


@dataclasses.dataclass(frozen=True)
class Classifier:
    """The network that fine-tuning trains: the encoders of `layers`, and then `head`.

    Attributes:
        layers: The pretrained layers, starting with the layer that receives the input.
        head: The classification or regression head, which determines the output layer's size.
    """

    layers: tuple[Layer, ...]
    head: Head

    def init(self, pretrained: Sequence[Params]) -> Params:
        """Initialises the parameters from the layer parameters `pretrained`.

        Args:
            pretrained: The parameters of each layer.

        Returns:
            The encoder parameters under `layers`, and a zero-initialised output layer under `head`.
        """
        encoder_params = [
            {name: value for name, value in layer_params.items() if not name.startswith("decoder")}
            for layer_params in pretrained
        ]
        kernel = jnp.zeros((self.layers[-1].hidden, self.head.output_count), jnp.float32)
        return {"layers": encoder_params, "head": {"kernel": kernel, "bias": kernel[0]}}

    def compute_logits(self, params: Params, x: Array) -> Array:
        """Computes the logits of the rows `x` in inference mode.

        Args:
            params: The parameters returned by `init`.
            x: The […, columns] input rows.

        Returns:
            The […, head.output_count] outputs of the output layer.
        """
        return self._apply_head(params, encode_stack(self.layers, params["layers"], x)[-1])

    def compute_training_logits(
        self, params: Params, x: Array, key: Array, dropout: ArrayLike, level: ArrayLike = 0.0
    ) -> tuple[Array, Params]:
        """Computes the logits of the rows `x` in training mode.

        Args:
            params: The parameters returned by `init`.
            x: The […, columns] input rows.
            key: The PRNG key for dropout.
            dropout: The probability of dropping each unit of each code.
            level: The noise level of `x`, which the first layer receives.

        Returns:
            The head's outputs, and the encoders' new state.
        """
        states = []
        for index, layer in enumerate(self.layers):
            layer_key = jax.random.fold_in(key, index)
            context = Context(True, jax.random.fold_in(layer_key, 1), 0.0 if index else level)
            code = layer.encode(params["layers"][index], x, context)
            # Linen's dropout does not accept a traced rate, which a sweep requires.
            is_dropped = draw_bernoulli_mask(layer_key, code.values, dropout)
            x = jnp.where(is_dropped, 0.0, code.values * (1 / (1 - dropout)))
            states.append(code.state)
        return self._apply_head(params, x), {"layers": states}

    def _apply_head(self, params: Params, code: Array) -> Array:
        products = dataclasses.replace(self.layers[-1].products, half=False)
        return apply_head(params["head"], code, products)
