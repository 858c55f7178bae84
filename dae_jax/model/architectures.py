"""The architecture interface, and the single dense layer of the original papers."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dae_jax.errors import DaeError
from dae_jax.model.features import FeatureSpec
from dae_jax.model.products import Products

Params = dict[str, Any]
GLOROT, ZEROS = nn.initializers.glorot_uniform(), nn.initializers.zeros


@dataclasses.dataclass(frozen=True)
class Context:
    """The read-only settings of one forward pass. The default values select inference mode.

    Attributes:
        train: Whether to apply dropout and update running statistics.
        key: The PRNG key for a module's randomness, such as dropout.
        level: The noise level of the inputs, as a scalar or as [rows, 1].
        batch_statistics: Whether a layer with `batch_norm` uses the statistics of this batch.
        features: The layer's input columns. `Layer` sets this field before it calls a module.
        products: The primitive operations, such as the matmul. `Layer` also sets this field.
    """

    train: bool = False
    key: Array | None = None
    level: ArrayLike = 0.0
    batch_statistics: bool = False
    features: FeatureSpec = FeatureSpec(0)
    products: Products = Products()


def make_training_context(key: Array, level: ArrayLike = 0.0) -> Context:
    """Returns the context of a pretraining pass with the PRNG `key` and the noise level `level`."""
    return Context(train=True, key=jax.random.fold_in(key, 4), level=level, batch_statistics=True)


class SkipOutput(NamedTuple):
    """The return value of a module in an architecture with skip connections.

    Attributes:
        outputs: The encoder's pre-activations, or the decoder's outputs.
        skips: The encoder's skip activations, or the decoder's estimates of them. The first axis
            of each array is the batch axis.
    """

    outputs: Array
    skips: tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class Architecture(abc.ABC):
    """The base class of encoder-decoder architectures, which build two Flax Linen modules.

    The modules may have state and use the `dropout` PRNG stream. The dataclass fields are saved
    with a trained model. A field that has the same name as a `Config` field receives the value of
    that `Config` field.

    Attributes:
        hidden: The number of units in the code, which is the encoder's output.
    """

    hidden: int
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings that override the preset's defaults."""
    has_skip_connections: ClassVar[bool] = False
    """Whether the encoder returns a `SkipOutput`, whose skip activations the decoder requires."""
    is_spatial: ClassVar[bool] = False
    """Whether the architecture applies only to patches of images or signals."""

    def estimate_max_kernel_size(self, features: FeatureSpec) -> int:
        """Returns the approximate element count of the largest kernel for the input `features`.

        The count determines whether automatic precision selection uses bfloat16 matmuls.
        """
        return features.size * self.hidden

    def fit(self, sample: np.ndarray) -> Self:
        """Fits the data-dependent fields to `sample`.

        Args:
            sample: The [rows, numeric columns] training values, in scaled units.

        Returns:
            A copy with the fitted fields. The default returns `self`.
        """
        return self

    @abc.abstractmethod
    def encoder(self) -> nn.Module:
        """Builds the encoder module.

        Returns:
            A module that is called as `module(features, missing_mask, context)` and returns [rows,
            hidden] logits. `features` has the shape [rows, context.features.size]. `missing_mask`
            is 1 at missing values, or is None if the layer does not accept missing values.
        """

    @abc.abstractmethod
    def decoder(self, outputs: int) -> nn.Module:
        """Builds the decoder module.

        Args:
            outputs: The number of outputs per row.

        Returns:
            A module that is called as `module(code, encoder_params, context)` and returns a [rows,
            outputs] array. If `has_skip_connections` is true, the module receives the skip
            activations as a fourth argument.
        """


@dataclasses.dataclass(frozen=True)
class Dense(Architecture):
    """An architecture with one dense layer as the encoder and one as the decoder.

    The encoder maps an input x to the code y = s(W x + b), where W is its kernel, b is its bias and
    s is the layer's activation function. The decoder computes W′ y + b′ with the kernel W′ and the
    bias b′.

    Attributes:
        tied: Whether the decoder's kernel is the transpose of the encoder's kernel. The decoder
            then has no kernel parameter.
    """

    tied: bool = True

    def encoder(self) -> nn.Module:
        """Returns a dense module that maps the input features to `hidden` pre-activations."""
        return _DenseEncoder(self.hidden)

    def decoder(self, outputs: int) -> nn.Module:
        """Returns a dense module that maps the code to `outputs` units."""
        return _DenseDecoder(outputs, self.tied)


class _DenseEncoder(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, features: Array, missing_mask: Array | None, context: Context) -> Array:
        return with_gaps(self, affine(self, features, self.hidden, context), missing_mask, context)


class _DenseDecoder(nn.Module):
    output_count: int
    tied: bool

    @nn.compact
    def __call__(self, code: Array, encoder_params: Params, context: Context) -> Array:
        if not self.tied:
            kernel = self.param("kernel", GLOROT, (self.output_count, code.shape[-1]), jnp.float32)
        elif len(kernel := encoder_params["kernel"]) != self.output_count:
            raise DaeError(
                f"A tied decoder has {len(kernel)} outputs, but the likelihood needs "
                f"{self.output_count}: set tied to false."
            )
        bias = self.param("bias", ZEROS, (self.output_count,), jnp.float32)
        outputs = context.products.matmul(code, kernel, transposed=True)
        return context.products.add_bias(outputs, bias)


def affine(
    module: nn.Module, x: Array, units: int, context: Context, name: str = "", init: Any = GLOROT
) -> Array:
    """Applies a dense layer, whose parameters belong to `module`, to `x`.

    Args:
        module: The Linen module that declares the parameters `{name}kernel` and `{name}bias`.
        x: The [rows, features] inputs.
        units: The number of output units.
        context: The context whose `products` computes the matmul.
        name: The prefix of the parameter names.
        init: The kernel's initialiser.

    Returns:
        The [rows, units] array `x @ kernel + bias`.
    """
    kernel = module.param(f"{name}kernel", init, (x.shape[-1], units), jnp.float32)
    bias = module.param(f"{name}bias", ZEROS, (units,), jnp.float32)
    return context.products.add_bias(context.products.matmul(x, kernel), bias)


def with_gaps(module: nn.Module, units: Array, gaps: Array | None, context: Context) -> Array:
    """Adds a learned embedding to `units` for each missing value in the mask `gaps`.

    Args:
        module: The Linen module that declares the parameter `blank_kernel`.
        units: The [rows, units] pre-activations.
        gaps: The [rows, columns] mask that is 1 at missing values, or None.
        context: The context whose `products` computes the matmul.

    Returns:
        `units` plus the embeddings, or `units` unchanged if `gaps` is None.
    """
    if gaps is None:
        return units
    kernel = module.param("blank_kernel", ZEROS, (gaps.shape[-1], units.shape[-1]), jnp.float32)
    return units + context.products.matmul(gaps, kernel)
