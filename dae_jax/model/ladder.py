"""The ladder network (Rasmus et al., 2015), which corrupts and denoises every layer."""

import dataclasses
import math
from types import MappingProxyType
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.errors import DaeError
from dae_jax.model import corruptions
from dae_jax.model.architectures import (
    ZEROS,
    Architecture,
    Context,
    Params,
    SkipOutput,
    make_training_context,
    with_gaps,
)
from dae_jax.model.corruptions import Corruption
from dae_jax.model.features import FeatureSpec
from dae_jax.model.objectives import Hyper, Loss, Objective

_KERNEL_INIT = nn.initializers.lecun_normal()
_MOMENTUM = 0.98


@dataclasses.dataclass(frozen=True)
class Ladder(Architecture):
    """An architecture of batch-normalised ReLU layers, each with a skip connection to the decoder.

    Attributes:
        width: The number of units in the first layer. Each subsequent layer has half the units of
            the previous layer, but at least `hidden`. The last layer has exactly `hidden` units.
        depth: The number of encoder layers, including the layer that outputs the code.
        layer_noise: The standard deviation of the noise that training adds to every layer.
    """

    width: int = 512
    depth: int = 3
    layer_noise: float = 0.3
    defaults = MappingProxyType({"hidden": 256, "activation": "relu"})
    has_skip_connections = True

    @property
    def widths(self) -> list[int]:
        """The number of units in each encoder layer."""
        return [*(max(self.hidden, self.width >> i) for i in range(self.depth - 1)), self.hidden]

    def estimate_max_kernel_size(self, features: FeatureSpec) -> int:
        """Returns the approximate element count of the largest kernel for the input `features`."""
        return self.widths[0] * max(features.size, self.hidden)

    def encoder(self) -> nn.Module:
        """Returns the encoder, whose skip activations are the input and the pre-activations.

        The pre-activations are batch-normalised.
        """
        return _Encoder(self)

    def decoder(self, outputs: int) -> nn.Module:
        """Returns the decoder, with `outputs` units, which also estimates each skip activation."""
        return _Decoder(self, outputs)


class _LadderModule(nn.Module):
    spec: Ladder

    def _apply_kernel(self, x: Array, unit_count: int, name: str, context: Context) -> Array:
        kernel = self.param(name, _KERNEL_INIT, (x.shape[-1], unit_count), jnp.float32)
        return context.products.matmul(x, kernel)

    def _apply_batch_norm(self, x: Array, name: str, context: Context) -> Array:
        return nn.BatchNorm(
            not context.train, momentum=_MOMENTUM, use_bias=False, use_scale=False, name=name
        )(x)


class _Encoder(_LadderModule):
    """The ladder's encoder, which adds noise to each layer unless `context.key` is None."""

    @nn.compact
    def __call__(self, features: Array, missing_mask: Array | None, context: Context) -> SkipOutput:
        skips = [features]
        for i, unit_count in enumerate(self.spec.widths):
            preactivations = self._apply_kernel(features, unit_count, f"kernel{i or ''}", context)
            if i == 0:
                preactivations = with_gaps(self, preactivations, missing_mask, context)
            preactivations = self._apply_batch_norm(preactivations, f"norm{i}", context)
            if context.key is not None:
                noise_key = jax.random.fold_in(context.key, i)
                noise = context.products.draw_noise(noise_key, preactivations)
                preactivations += self.spec.layer_noise * noise
            skips.append(preactivations)
            preactivations += self.param(f"bias{i}", ZEROS, (unit_count,), jnp.float32)
            features = jax.nn.relu(preactivations)
        return SkipOutput(preactivations, tuple(skips))


class _Decoder(_LadderModule):
    output_count: int

    @nn.compact
    def __call__(
        self, code: Array, encoder_params: Params, context: Context, skips: tuple[Array, ...]
    ) -> SkipOutput:
        if self.output_count != context.features.size:
            raise DaeError(
                f"The ladder has one output for each of its {context.features.size} features, but "
                f"the likelihood needs {self.output_count}: use another loss."
            )
        x, estimates = code, []
        for i, skip in reversed(list(enumerate(skips))):
            if i < self.spec.depth:
                x = self._apply_kernel(x, skip.shape[-1], f"kernel{i}", context)
            x = self._denoise_skip(skip, self._apply_batch_norm(x, f"norm{i}", context), i)
            estimates.append(x)
        return SkipOutput(x, tuple(reversed(estimates)))

    def _denoise_skip(self, skip: Array, decoder_signal: Array, index: int) -> Array:
        """Returns the denoised estimate of the activations `skip` of the layer `index`.

        The estimate is the optimal denoiser for Gaussian activations whose mean and variance are
        learned functions of `decoder_signal`, the decoder's top-down input to that layer.
        """

        def create_param(name: str, suffix: str) -> Array:
            init = nn.initializers.constant(suffix == "b")
            return self.param(f"{name}{index}{suffix}", init, decoder_signal.shape[1:], jnp.float32)

        def apply_modulation(name: str) -> Array:
            amplitude, slope, shift, weight, bias = (create_param(name, part) for part in "abcde")
            sigmoid_term = amplitude * jax.nn.sigmoid(slope * decoder_signal + shift)
            return sigmoid_term + weight * decoder_signal + bias

        mean = apply_modulation("mean")
        return mean + apply_modulation("trust") * (skip - mean)


class LadderPasses(NamedTuple):
    """The loss of a batch, and its code values from the noisy and the clean pass."""

    loss: Loss
    noisy: Array
    clean: Array


@dataclasses.dataclass(frozen=True)
class LadderDenoising(Objective):
    """The ladder objective: the reconstruction loss plus a denoising loss at every layer.

    A layer's denoising loss is the squared error between its normalised pre-activations in the
    clean pass, which are treated as constants, and the decoder's estimate of them in the noisy
    pass. The sum over the layers is divided by `hyper["lam"]`. If the data has labels, a head on
    the code is trained jointly.

    Attributes:
        corruption: The corruption of the input.
        every_depth: Whether the loss includes the per-layer denoising losses. `specialize_for_lam`
            disables them if `lam` is infinite.

    Raises:
        DaeError: If the architecture of `layer` is not `Ladder`.
    """

    corruption: Corruption | corruptions.Function = corruptions.gaussian
    every_depth: bool = True
    defaults = MappingProxyType({"architecture": "ladder", "loss": "squared"})
    reads = (*Objective.reads, "noise", "lam")
    is_joint = True

    def __post_init__(self) -> None:
        if not isinstance(self.layer.architecture, Ladder):
            raise DaeError(
                "Method ladder needs the ladder architecture, not "
                f"{type(self.layer.architecture).__name__}: omit architecture."
            )

    @property
    def noise_model(self) -> Corruption:
        """The `corruption` field, converted to a `Corruption`."""
        return corruptions.as_corruption(self.corruption)

    def loss(self, params: Params, hyper: Hyper, key: Array, x: Array) -> Loss:
        """Returns the ladder `Loss` of `params` for each clean row of `x`.

        The rows are corrupted with the PRNG key `key` at the noise level `hyper["noise"]`.
        """
        return self.run_passes(params, hyper, key, x).loss

    def run_passes(self, params: Params, hyper: Hyper, key: Array, x: Array) -> LadderPasses:
        """Returns the loss of `params` on the rows `x`, and the codes of the noisy and clean pass.

        The noisy pass corrupts `x` with the PRNG key `key` at the noise level `hyper["noise"]`. The
        clean pass encodes `x` without noise, and contributes no gradient.
        """
        layer, corrupted_batch = self.layer, self.corrupt(key, x, hyper["noise"])
        context = make_training_context(key, corrupted_batch.level)
        noisy_code = layer.encode(params, corrupted_batch.rows, context)
        decoder_output = layer.run_decoder(params, noisy_code.values, context, noisy_code.skips)
        clean_code = layer.encode(jax.lax.stop_gradient(params), x, Context(train=True))
        row_losses = -layer.log_prob(decoder_output.outputs, x).sum(-1)
        metrics = {"reconstruction": row_losses}
        if self.every_depth:
            skip_pairs = zip(decoder_output.skips[1:], clean_code.skips[1:], strict=True)
            skip_errors = sum(jnp.square(estimate - z).sum(-1) for estimate, z in skip_pairs)
            metrics["consistency"] = jnp.reshape(skip_errors, row_losses.shape)
            row_losses += metrics["consistency"] / hyper["lam"]
        # The encoder keeps the statistics of the clean pass, because inference inputs are clean.
        loss = Loss(row_losses, metrics, decoder_output.state | clean_code.state)
        return LadderPasses(loss, noisy_code.values, clean_code.values)

    def specialize_for_lam(self, lam: float) -> Self:
        """Returns a copy that computes the per-layer denoising losses only if `lam` is finite."""
        return dataclasses.replace(self, every_depth=math.isfinite(lam))
