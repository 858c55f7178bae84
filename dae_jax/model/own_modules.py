"""An architecture built from a custom encoder and decoder, in Flax Linen or NNX."""

import dataclasses
import inspect
import math
from typing import Any, Self

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.errors import DaeError, summarize_error
from dae_jax.model.architectures import Architecture, Context, Dense, Params, with_gaps
from dae_jax.model.features import FeatureSpec

# The argument that selects inference mode in each of Linen's built-in modules.
_INFERENCE_FLAGS = {nn.Dropout: "deterministic", nn.BatchNorm: "use_running_average"}
# A Linen module, an NNX module, or a function from `rngs` to an NNX module.
CustomModule = Any


class _ConvolutionRankError(DaeError):
    """Raised if a convolution over `axis_count` axes receives an input of another rank."""

    axis_count: int


@dataclasses.dataclass(frozen=True)
class OwnModules(Architecture):
    """An architecture with a user-defined encoder and decoder. None selects a dense layer.

    Attributes:
        own_encoder: A module from rows to pre-activations of any shape.
        own_decoder: A module from a code of the shape `code_shape` to one output per feature.
        input_shape: The shape of one row at the encoder's input.
        code_shape: The shape of one row's code at the encoder's output.
    """

    own_encoder: CustomModule | None = None
    own_decoder: CustomModule | None = None
    input_shape: tuple[int, ...] = (-1,)
    code_shape: tuple[int, ...] = (-1,)

    def __post_init__(self) -> None:
        for name in ("own_encoder", "own_decoder"):
            if (module := getattr(self, name)) is not None:
                object.__setattr__(self, name, _convert_to_linen(module))

    @classmethod
    def infer_shapes(
        cls, encoder: CustomModule, decoder: CustomModule | None, features: FeatureSpec
    ) -> Self:
        """Infers `hidden`, `input_shape` and `code_shape` by tracing `encoder`.

        Args:
            encoder: The custom encoder. Its rows have the shape of its attribute `input_shape`, if
                it has one. Otherwise they are flat, unless they reach a convolution, which
                receives the shape `features.shape` with a channel axis if it lacks one.
            decoder: The custom decoder, or None for a dense one.
            features: The column layout of an input row.

        Returns:
            The architecture.

        Raises:
            DaeError: If `encoder` rejects its input shape, or does not keep the batch axis.
        """
        module = _convert_to_linen(encoder)
        input_shape = _select_input_shape(module, features)
        if math.prod(input_shape) != features.size:
            raise DaeError(
                f"The encoder's input_shape is {input_shape}, but a row has {features.size} "
                "features: make the sizes equal."
            )
        code_shape = _trace_code_shape(module, input_shape)
        return cls(math.prod(code_shape), module, decoder, input_shape, code_shape)

    def encoder(self) -> nn.Module:
        """Returns a wrapper of `own_encoder`, or a dense encoder if that is None."""
        return _Encoder(self) if self.own_encoder else Dense(self.hidden).encoder()

    def decoder(self, outputs: int) -> nn.Module:
        """Returns a wrapper of `own_decoder`, or an untied dense decoder if that is None."""
        dense_architecture = Dense(self.hidden, tied=False)
        return _Decoder(self, outputs) if self.own_decoder else dense_architecture.decoder(outputs)


def get_module_name(module: nn.Module) -> str:
    """Returns the name of the user's class or function from which `module` was built."""
    return getattr(module, "nnx_name", type(module).__qualname__)


def reject_nnx_instance(module: CustomModule | None, setting: str) -> None:
    """Raises `DaeError` if `module`, the value of `setting`, has fixed initial weights."""
    if module is not None and getattr(_convert_to_linen(module), "has_fixed_weights", False):
        raise DaeError(
            f"{setting} is an NNX module whose weights are already drawn, so every seed would "
            f"start from the same weights: pass {setting}=lambda rngs: {type(module).__name__}(…, "
            "rngs=rngs), or lambda rngs: nnx.clone(module) to share them."
        )


def _convert_to_linen(module: CustomModule) -> nn.Module:
    if isinstance(module, nn.Module):
        return module
    # Imported lazily, so that other models do not pay for the import of NNX.
    from dae_jax.model.nnx_adapter import wrap_nnx_module

    return wrap_nnx_module(module)


def _select_input_shape(encoder: nn.Module, features: FeatureSpec) -> tuple[int, ...]:
    """Returns the shape in which `encoder` receives a row of `features`."""
    if declared_shape := getattr(encoder, "input_shape", None):
        return tuple(declared_shape)
    flat_shape, row_shape = (features.size,), features.shape or (features.size,)
    if (axis_count := getattr(encoder, "nnx_convolution_rank", None)) is None:
        try:
            _trace_code_shape(encoder, flat_shape)
            return flat_shape
        except _ConvolutionRankError as error:
            axis_count = error.axis_count
    shapes_by_axis_count = {len(row_shape) - 1: row_shape, len(row_shape): (*row_shape, 1)}
    return shapes_by_axis_count.get(axis_count, flat_shape)


def _trace_code_shape(encoder: nn.Module, input_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the code that `encoder` computes for a row of `input_shape`.

    Raises:
        DaeError: If `encoder` rejects `input_shape`, or does not keep the batch axis.
    """
    x = jax.ShapeDtypeStruct((2, *input_shape), jnp.float32)
    try:
        code, _ = jax.eval_shape(_InferenceWrapper(encoder).init_with_output, jax.random.key(0), x)
    except DaeError:
        raise
    except (TypeError, ValueError, IndexError, AssertionError, flax.errors.FlaxError) as error:
        raise DaeError(
            f"The encoder failed on rows of shape {input_shape} ({summarize_error(error)}): if it "
            "needs another shape, give it an attribute input_shape."
        ) from error
    if code.ndim < 2 or len(code) != 2:
        raise DaeError(
            f"The encoder must return one code for each row, but 2 rows of shape {input_shape} "
            f"gave shape {code.shape}."
        )
    return code.shape[1:]


class _InferenceWrapper(nn.Module):
    module: nn.Module

    def __call__(self, x: Array) -> Array:
        return _call_module(self.module, x, train=False)


class _Encoder(nn.Module):
    spec: OwnModules

    @nn.compact
    def __call__(self, features: Array, missing_mask: Array | None, context: Context) -> Array:
        assert self.spec.own_encoder is not None
        rows = features.reshape(len(features), *self.spec.input_shape)
        logits = _call_module(self.spec.own_encoder.copy(name="custom"), rows, context.train)
        return with_gaps(self, logits.reshape(len(rows), -1), missing_mask, context)


class _Decoder(nn.Module):
    spec: OwnModules
    output_count: int

    @nn.compact
    def __call__(self, code: Array, encoder_params: Params, context: Context) -> Array:
        assert self.spec.own_decoder is not None
        code = code.reshape(len(code), *self.spec.code_shape)
        outputs = _call_module(self.spec.own_decoder.copy(name="custom"), code, context.train)
        if outputs.size != len(code) * self.output_count:
            raise DaeError(
                f"The decoder must return {self.output_count} outputs per row, not shape "
                f"{outputs.shape[1:]}."
            )
        return outputs.reshape(len(code), -1)


def _call_module(module: nn.Module, x: Array, train: bool) -> Array:
    """Returns `module(x)`, in training mode if `train` is true and in inference mode otherwise.

    The mode is passed to `module` if it accepts `train`, and to each `nn.Dropout` and
    `nn.BatchNorm` submodule whose mode is unset.

    Raises:
        DaeError: If a convolution receives an input of the wrong rank, or if a submodule is fixed
            to training mode and `train` is false.
    """

    def intercept_call(method: Any, args: Any, kwargs: Any, call_context: Any) -> Any:
        submodule = call_context.module
        if call_context.method_name != "__call__":
            return method(*args, **kwargs)
        if isinstance(submodule, nn.Conv | nn.ConvTranspose):
            # Linen would treat the input as unbatched, and convolve across rows.
            axis_count = 1 if isinstance(submodule.kernel_size, int) else len(submodule.kernel_size)
            if args[0].ndim != axis_count + 2:
                error = _ConvolutionRankError(
                    f"A {axis_count}-D convolution got an input of shape {args[0].shape}, but "
                    f"needs {axis_count + 2} axes: reshape the data or the input in the module, or "
                    "give the encoder an attribute input_shape."
                )
                error.axis_count = axis_count
                raise error
        if (flag := _INFERENCE_FLAGS.get(type(submodule))) and len(args) == 1:
            is_inference = kwargs.get(flag, getattr(submodule, flag))
            if is_inference is None:
                kwargs = kwargs | {flag: not train}
            elif not (is_inference or train):
                raise DaeError(
                    f"{type(submodule).__name__} has {flag}=False at inference: leave it unset"
                )
        return method(*args, **kwargs)

    accepts_train = "train" in inspect.signature(module.__call__).parameters
    with nn.intercept_methods(intercept_call):
        return module(x, **{"train": train} if accepts_train else {})
