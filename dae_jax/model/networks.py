"""`Layer`, which exposes an architecture's encoder and decoder as pure functions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.errors import DaeError
from dae_jax.model.architectures import Architecture, Context, Params, SkipOutput
from dae_jax.model.distances import Code
from dae_jax.model.features import FeatureSpec, flatten_columns
from dae_jax.model.likelihoods import Bernoulli, Likelihood
from dae_jax.model.products import Products

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "linear": lambda logits: logits,
    "satlin": lambda logits: jnp.clip(logits, 0.0, 1.0),
}
INFERENCE = Context()
Skips = tuple[Array, ...]


class Sizes(NamedTuple):
    """A layer's weight count, and the number of activations that it computes for one row."""

    weights: int
    activations: int


class ModuleOutput(NamedTuple):
    """A module's outputs, its skip activations or their estimates, and its updated state."""

    outputs: Array
    skips: Skips
    state: Params


@dataclasses.dataclass(frozen=True)
class Layer:
    """An autoencoder. Its methods are pure functions of `params` and of […, columns] rows.

    Attributes:
        features: The column layout of an input row.
        architecture: The encoder and the decoder.
        likelihood: The likelihood of numeric columns. Categorical ones always use `Categorical`.
        activation: The code's activation function: sigmoid, relu, linear or satlin.
        batch_norm: Whether batch normalisation is applied to the code (the encoder's output).
        products: The primitive operations, such as the matmul.
    """

    features: FeatureSpec
    architecture: Architecture
    likelihood: Likelihood = Bernoulli()
    activation: str = "sigmoid"
    batch_norm: bool = False
    products: Products = Products()

    @property
    def hidden(self) -> int:
        """The number of units in the code."""
        return self.architecture.hidden

    @property
    def is_bounded(self) -> bool:
        """Whether the code lies in [0, 1]."""
        return self.activation in ("sigmoid", "satlin") and not self.batch_norm

    @property
    def sizes(self) -> Sizes:
        """The weight and activation counts, obtained by tracing the modules."""
        return _compute_sizes(dataclasses.replace(self, products=Products()))

    def init(self, key: Array) -> Params:
        """Initialises the parameters with the PRNG key `key`.

        Args:
            key: The PRNG key.

        Returns:
            The float32 parameters under `encoder` and `decoder`, and any initial state.

        Raises:
            DaeError: If the decoder cannot produce the number of outputs that `likelihood` needs.
        """
        return self._init_modules(key)[0]

    def encode_unnormalized(self, params: Params, x: Array, context: Context = INFERENCE) -> Code:
        """Returns the result of `encode(params, x, context)` without batch normalisation."""
        logits, skips, state = self._apply_module("encoder", params, context, self._expand_rows(x))
        logits = logits.reshape(*x.shape[:-1], -1)
        return Code(logits, ACTIVATIONS[self.activation](logits), skips, state)

    def encode(self, params: Params, x: Array, context: Context = INFERENCE) -> Code:
        """Applies the encoder to the rows `x`.

        Args:
            params: The parameters returned by `init`.
            x: The […, columns] input rows.
            context: The forward-pass settings. The default is inference mode.

        Returns:
            The […, hidden] code, with any skip activations and the encoder's new state.
        """
        code = self.encode_unnormalized(params, x, context)
        if not self.batch_norm:
            return code
        stored_statistics = jax.lax.stop_gradient(params["statistics"])
        statistics = compute_moments(code.values) if context.batch_statistics else stored_statistics
        centred_values = code.values - statistics["mean"]
        return code._replace(values=centred_values * jax.lax.rsqrt(statistics["variance"] + 1e-8))

    def run_decoder(
        self, params: Params, code: Array, context: Context, skips: Skips
    ) -> ModuleOutput:
        """Returns the decoder's `ModuleOutput` for `code` and the skip activations `skips`."""
        if self.architecture.has_skip_connections and not skips:
            raise DaeError(
                f"The decoder of {type(self.architecture).__name__} requires the encoder's skip "
                "activations: use denoise(params, x), or pass skips=code.skips to decode."
            )
        rows = code.reshape(-1, code.shape[-1])
        result = self._apply_module("decoder", params, context, (rows, params["encoder"]), skips)
        return result._replace(outputs=result.outputs.reshape(*code.shape[:-1], -1))

    def decode(
        self, params: Params, code: Array, context: Context = INFERENCE, skips: Skips = ()
    ) -> Array:
        """Applies the decoder to `code`.

        Args:
            params: The parameters returned by `init`.
            code: The […, hidden] `values` of a `Code`.
            context: The forward-pass settings. The default is inference mode.
            skips: The encoder's skip activations, from the `skips` field of the same `Code`.

        Returns:
            The decoder's raw outputs, which `log_prob`, `mean` and `sample` take.

        Raises:
            DaeError: If the architecture has skip connections and `skips` is empty.
        """
        return self.run_decoder(params, code, context, skips).outputs

    def compute_outputs(self, params: Params, x: Array) -> Array:
        """Returns the decoder's raw outputs for the rows `x` under `params`, in inference mode."""
        code = self.encode(params, x)
        return self.decode(params, code.values, skips=code.skips)

    def reconstruct(self, params: Params, code: Array) -> Array:
        """Returns `mean(decode(params, code))`. With skip connections, it raises `DaeError`."""
        return self.mean(self.decode(params, code))

    def denoise(self, params: Params, x: Array) -> Array:
        """Returns the expected clean features of the rows `x`, by encoding and decoding them."""
        return self.mean(self.compute_outputs(params, x))

    def log_prob(self, outputs: Array, x: Array) -> Array:
        """Computes the log-likelihood of each value of `x` under the decoder `outputs`.

        Args:
            outputs: The result of `decode`.
            x: The […, columns] target rows.

        Returns:
            The […, columns] log-likelihoods, which are 0 at missing values.
        """
        target_values = jnp.where(jnp.isnan(x), 0.0, x) if self.features.gaps else x
        column_groups = self.features.split_outputs(outputs, self.likelihood)
        blocks = [
            likelihood.log_prob(group_outputs, target_values[..., columns])
            for likelihood, columns, group_outputs in column_groups
        ]
        log_probs = jnp.concatenate(blocks, -1)
        return jnp.where(jnp.isnan(x), 0.0, log_probs) if self.features.gaps else log_probs

    def mean(self, outputs: Array) -> Array:
        """Returns the numeric means and the category probabilities for the decoder `outputs`."""
        groups = self.features.split_outputs(outputs, self.likelihood)
        means = [flatten_columns(group.likelihood.mean(group.outputs), outputs) for group in groups]
        return jnp.concatenate(means, -1)

    def sample(self, key: Array, outputs: Array) -> Array:
        """Returns […, columns] independent samples from the distributions given by `outputs`."""
        samples = [
            group.likelihood.sample(jax.random.fold_in(key, i) if i else key, group.outputs)
            for i, group in enumerate(self.features.split_outputs(outputs, self.likelihood))
        ]
        return jnp.concatenate(samples, -1)

    def _expand_rows(self, x: Array) -> tuple[Array, Array | None]:
        """Returns the [rows, features] encoding of `x`, and its missing-value mask or None."""
        rows = x.reshape(-1, x.shape[-1])
        missing_mask = jnp.isnan(rows).astype(x.dtype) if self.features.gaps else None
        return self.features.expand_values(rows), missing_mask

    def _build_module(self, name: str) -> nn.Module:
        if name == "encoder":
            return self.architecture.encoder()
        return self.architecture.decoder(self.features.count_outputs(self.likelihood))

    def _build_arguments(self, context: Context, skips: Skips) -> tuple[Any, ...]:
        """Returns `context` with `features` and `products` set, then `skips` if it is not empty."""
        context = dataclasses.replace(context, features=self.features, products=self.products)
        return (context, skips) if skips else (context,)

    def _apply_module(
        self, name: str, params: Params, context: Context, inputs: Any, skips: Skips = ()
    ) -> ModuleOutput:
        state = params.get(f"{name}_state", {})
        key = None if context.key is None else jax.random.fold_in(context.key, name == "decoder")
        result, new_state = self._build_module(name).apply(
            {"params": params[name], **state},
            *inputs,
            *self._build_arguments(context, skips),
            rngs=None if key is None else {"dropout": key, "params": key},
            mutable=list(state) if context.train else [],
        )
        state_update = {f"{name}_state": new_state} if new_state else {}
        return ModuleOutput(*_as_skip_output(result), state_update)

    def _init_modules(self, key: Array, **options: Any) -> tuple[Params, list[Any]]:
        """Returns the initial parameters and intermediates; `options` go to `init_with_output`."""
        params: Params = {}
        x, code = (jnp.zeros((1, size), jnp.float32) for size in (self.features.width, self.hidden))
        intermediates = []
        skips: Skips = ()
        for name, module_key in zip(("encoder", "decoder"), jax.random.split(key), strict=True):
            inputs = self._expand_rows(x) if name == "encoder" else (code, params["encoder"])
            result, variables = self._build_module(name).init_with_output(
                module_key, *inputs, *self._build_arguments(INFERENCE, skips), **options
            )
            skips, state = _as_skip_output(result).skips, dict(variables)
            intermediates.append(state.pop("intermediates", None))
            params[name] = state.pop("params", {})
            params |= {f"{name}_state": state} if state else {}
        if self.batch_norm:
            params["statistics"] = {"mean": code[0], "variance": code[0] + 1}
        return params, intermediates


def _as_skip_output(result: Any) -> SkipOutput:
    return result if isinstance(result, SkipOutput) else SkipOutput(result, ())


@functools.lru_cache(maxsize=64)
def _compute_sizes(layer: Layer) -> Sizes:
    def count_values(tree: Any) -> int:
        # Skip activations are excluded, because submodules already report them as intermediates.
        leaves = jax.tree.leaves(tree, lambda node: isinstance(node, SkipOutput))
        return sum(_as_skip_output(leaf).outputs.size for leaf in leaves)

    init_modules = functools.partial(layer._init_modules, capture_intermediates=True, mutable=True)
    return Sizes(*map(count_values, jax.eval_shape(lambda: init_modules(jax.random.key(0)))))


def compute_moments(values: Array) -> Params:
    """Returns the per-unit mean and variance of `values`, which batch normalisation stores."""
    rows = values.reshape(-1, values.shape[-1])
    return {"mean": rows.mean(0), "variance": rows.var(0)}


def encode_stack(layers: Sequence[Layer], params: Sequence[Params], x: Array) -> list[Array]:
    """Applies the encoders of `layers` to `x` in sequence, in inference mode.

    Args:
        layers: The layers, starting with the one that receives `x`.
        params: The parameters of each layer.
        x: The […, columns] input rows.

    Returns:
        `x`, followed by the code values of each layer.
    """
    codes = [x]
    for layer, layer_params in zip(layers, params, strict=True):
        codes.append(layer.encode(layer_params, codes[-1]).values)
    return codes
