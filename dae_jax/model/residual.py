"""A deep encoder and decoder of pre-norm residual blocks."""

import dataclasses
from types import MappingProxyType

import flax.linen as nn
import jax
from jax import Array

from dae_jax.model.architectures import ZEROS, Architecture, Context, Params, affine, with_gaps
from dae_jax.model.features import FeatureSpec


@dataclasses.dataclass(frozen=True)
class Residual(Architecture):
    """An architecture whose encoder and decoder are residual multilayer perceptrons (MLPs).

    Each module projects its input to `width` units, applies `depth` residual blocks, and projects
    the result to its output size. A block applies layer normalisation and an MLP with 2 × `width`
    SiLU units, and adds the result to the residual stream.

    Attributes:
        width: The number of units in the residual stream.
        depth: The number of blocks in the encoder, and in the decoder.
        block_dropout: The dropout probability of a block's units.
    """

    width: int = 256
    depth: int = 2
    block_dropout: float = 0.0
    defaults = MappingProxyType(
        {
            "hidden": 256,
            "activation": "relu",
            "learning_rate": 0.002,
            "finetune_learning_rate": 0.001,
        }
    )

    def estimate_max_kernel_size(self, features: FeatureSpec) -> int:
        """Returns the approximate element count of the largest kernel for the input `features`."""
        return self.width * max(2 * self.width, features.size)

    def encoder(self) -> nn.Module:
        """Returns the residual network from features to `hidden` logits."""
        return _Encoder(self)

    def decoder(self, outputs: int) -> nn.Module:
        """Returns the residual network from the code to `outputs` units."""
        return _Decoder(self, outputs)


class _Encoder(nn.Module):
    spec: Residual

    @nn.compact
    def __call__(self, features: Array, missing_mask: Array | None, context: Context) -> Array:
        stream = affine(self, features, self.spec.width, context)
        stream = with_gaps(self, stream, missing_mask, context)
        return _Blocks(self.spec, self.spec.hidden, name="blocks")(stream, context)


class _Decoder(nn.Module):
    spec: Residual
    output_count: int

    @nn.compact
    def __call__(self, code: Array, encoder_params: Params, context: Context) -> Array:
        stream = affine(self, code, self.spec.width, context)
        return _Blocks(self.spec, self.output_count, name="blocks")(stream, context)


class _Blocks(nn.Module):
    """A module with `spec.depth` residual blocks and a projection to `output_count` units.

    Each block is initialised to the identity.
    """

    spec: Residual
    output_count: int

    @nn.compact
    def __call__(self, stream: Array, context: Context) -> Array:
        width = stream.shape[-1]
        for i in range(self.spec.depth):
            logits = affine(self, jax.nn.standardize(stream), 2 * width, context, f"up{i}_")
            units = nn.Dropout(self.spec.block_dropout)(jax.nn.silu(logits), not context.train)
            stream += affine(self, units, width, context, f"down{i}_", ZEROS)
        return affine(self, jax.nn.standardize(stream), self.output_count, context)
