"""Builds pure JAX functions of a trained model, on the arrays that `numeric_rows` defines."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike

from dae_jax.backend.mapping import RowFunction
from dae_jax.errors import DaeError
from dae_jax.model import registry
from dae_jax.model.architectures import Params
from dae_jax.preprocessing.labels import NumericLabelEncoder
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.preprocessing.transforms import Components
from dae_jax.tables.columns import MOSTLY_MISSING, Column
from dae_jax.tasks import forward, numeric_rows
from dae_jax.tasks.imputation import correction
from dae_jax.tasks.prediction.inference import get_label_encoder
from dae_jax.tasks.representation.inference import require_decoder
from dae_jax.tasks.state import RowModel, require_network

PureFunction = Callable[[ArrayLike], Array]

# Above this ratio of offset to scale, float32 rounds a value by more than about 0.001 scales.
_MAX_FLOAT32_OFFSET_RATIO = 1e4
_MIN_RIDGE, _SOLVER_TOLERANCE, _MAX_ITERATIONS = 1e-6, 1e-6, 500


def make_encode_fn(model: RowModel, all_layers: bool) -> PureFunction:
    """Returns a function from rows to the top code of `model`, or all codes if `all_layers`."""
    function = forward.compute_all_codes if all_layers else forward.compute_top_code
    return _make_pure_function(model, functools.partial(_apply_to_rows, model, function))


def make_decode_fn(model: RowModel) -> PureFunction:
    """Returns a function from the top codes of `model` to flat rows."""
    require_decoder(model)

    def decode_codes(params: Params, code: Array) -> Array:
        inputs = _apply_network(model, forward.decode_stack, params, code.astype(jnp.float32))
        return _unscale_inputs(model.preprocessor, inputs)

    return _make_pure_function(model, decode_codes, (model.layers[-1].hidden,))


def make_reconstruct_fn(model: RowModel) -> PureFunction:
    """Returns a function from rows to their reconstructions by `model`.

    Raises:
        DaeError: If `model` is the table model, which predicts only missing values.
    """
    require_network(model)
    if correction.is_applicable(model):
        raise DaeError(
            "The table model predicts only missing values, so it has no reconstruct function: "
            "use the impute function, or denoise."
        )
    replace_values = functools.partial(_replace_values, model, False)
    return _make_pure_function(model, replace_values, preserves_shape=True)


def make_impute_fn(model: RowModel) -> PureFunction:
    """Returns a function from rows to copies whose missing values are imputed by `model`."""
    replace_values = functools.partial(_replace_values, model, True)
    return _make_pure_function(model, replace_values, preserves_shape=True)


def make_predict_fn(model: RowModel) -> PureFunction:
    """Returns a function from rows to the class probabilities or numeric labels of `model`."""
    label_encoder = get_label_encoder(model)

    def predict_labels(params: Params, x: Array) -> Array:
        function = forward.make_predict_fn(label_encoder.head)
        predictions: Any = _apply_to_rows(model, function, params, x)
        if isinstance(label_encoder, NumericLabelEncoder):
            predictions = label_encoder.decode_predictions(predictions)
        return predictions

    return _make_pure_function(model, predict_labels, is_prediction=True)


def list_float64_columns(model: RowModel, is_prediction: bool) -> list[str]:
    """Lists the columns that float32 cannot resolve, including the label if `is_prediction`."""
    preprocessor = numeric_rows.subtract_time_origins(model.preprocessor)
    has_large_offset = abs(preprocessor.offset) > _MAX_FLOAT32_OFFSET_RATIO * preprocessor.scale
    names = [
        preprocessor.input_columns[i].name if preprocessor.columns else str(i)
        for i in np.flatnonzero(has_large_offset & (preprocessor.low < preprocessor.high))
    ]
    labels = model.label_encoder
    if is_prediction and isinstance(labels, NumericLabelEncoder):
        names += ["label"] * (abs(labels.offset) > _MAX_FLOAT32_OFFSET_RATIO * labels.scale)
    return names


def _make_pure_function(
    model: RowModel,
    function: Callable[[Params, Array], Array],
    row_shape: tuple[int, ...] = (),
    preserves_shape: bool = False,
    is_prediction: bool = False,
) -> PureFunction:
    """Binds the parameters of `model` to `function`, and adds support for any leading axes.

    Args:
        model: A model with a network for rows.
        function: A function of the parameters and of a [rows, values] array.
        row_shape: The shape of one input row. The default is that of the training rows.
        preserves_shape: Whether the result takes the shape of the input.
        is_prediction: Whether the result is in the units of the labels.

    Returns:
        A function of a […, *row_shape] or […, values] array.
    """
    require_network(model)
    row_shape = row_shape or numeric_rows.get_row_shape(model.preprocessor)
    width, float64_names = math.prod(row_shape), list_float64_columns(model, is_prediction)
    model_params = jax.device_put(model.params)

    @jax.jit
    def apply_to_batch(params: Params, x: Array) -> Array:
        trailing_shape = row_shape if x.shape[-len(row_shape) :] == row_shape else (width,)
        if x.shape[-len(trailing_shape) :] != trailing_shape:
            raise DaeError(
                f"The input has shape {x.shape}, but its last axes must be {row_shape}: for data, "
                "pass model.convert_to_array(x)."
            )
        if float64_names and jnp.result_type(float) != jnp.float64:
            raise DaeError(
                f"Column {float64_names[0]!r} has an offset of over {_MAX_FLOAT32_OFFSET_RATIO:,g} "
                "times its scale, which float32 cannot resolve: call the function inside "
                "`with jax.enable_x64():`, or subtract the offset before training."
            )
        with jax.default_matmul_precision("highest"):
            outputs = function(params, x.reshape(-1, width))
        shape = (*x.shape[: -len(trailing_shape)], *outputs.shape[1:])
        return outputs.reshape(x.shape if preserves_shape else shape)

    def apply_function(x: ArrayLike) -> Array:
        if isinstance(x, pd.DataFrame):
            raise DaeError("A pure function takes an array: pass model.convert_to_array(frame).")
        return apply_to_batch(model_params, jnp.asarray(x))

    return apply_function


def _apply_network(model: RowModel, function: RowFunction, params: Params, inputs: Array) -> Array:
    """Returns `function(model.layers, params, inputs)`, also if the row count is symbolic."""
    apply_function = functools.partial(function, model.layers, params)
    is_builtin = all(registry.is_builtin_type(type(layer.architecture)) for layer in model.layers)
    if is_builtin or not jax.export.is_symbolic_dim(inputs.shape[0]):
        return apply_function(inputs)
    # A custom module may call `len` on its input, which requires a concrete row count.
    return jax.vmap(apply_function)(inputs[:, None])[:, 0]


def _apply_to_rows(model: RowModel, function: RowFunction, params: Params, x: Array) -> Array:
    return _apply_network(model, function, params, _compute_inputs(model.preprocessor, x))


def _replace_values(model: RowModel, only_missing: bool, params: Params, x: Array) -> Array:
    """Returns `x` with all values, or `only_missing` ones, replaced by their reconstruction."""
    preprocessor = model.preprocessor
    inputs = _apply_to_rows(model, forward.reconstruct_values, params, x)
    values = _unscale_inputs(preprocessor, inputs)
    # The rules for each column are those of `write_back_frame`.
    columns = numeric_rows.list_columns(preprocessor) or [Column("")]
    reasons = np.array([column.not_imputed_reason for column in columns])
    is_time = np.array([bool(column.time_format) for column in columns])
    is_denoised = np.isin(reasons, ["", MOSTLY_MISSING]) & ~is_time & (not only_missing)
    is_replaced = jnp.where(jnp.isnan(preprocessor.mask_sentinels(x)), reasons == "", is_denoised)
    return jnp.where(is_replaced & ~jnp.isnan(values), values, x)


def _compute_inputs(preprocessor: Preprocessor, x: Array) -> Array:
    """Returns the model inputs for the rows `x`, with finite and unbiased gradients."""
    if preprocessor.columns:
        x = x[:, numeric_rows.get_input_indices(preprocessor).argsort()]
    # A missing value has a zero gradient.
    x = jnp.where(jnp.isnan(x), jnp.nan, x)
    scaled_values = numeric_rows.subtract_time_origins(preprocessor).scale_values(x)
    values: Any = preprocessor.clip_values(scaled_values)
    # `clip` halves the gradient of a value that equals a limit, such as a black pixel.
    scaled_values = scaled_values.astype(jnp.float32)
    values = jnp.where(values == scaled_values, scaled_values, values)
    for transform in preprocessor.transforms:
        if isinstance(transform, Components):
            values = _impute_centred_values(transform, values - transform.mean) @ transform.axes
        else:
            values = transform.apply(values)
    return values


def _unscale_inputs(preprocessor: Preprocessor, inputs: Array) -> Array:
    values = numeric_rows.subtract_time_origins(preprocessor).unscale_and_clip(inputs)
    return values[:, numeric_rows.get_input_indices(preprocessor)]


def _impute_centred_values(components: Components, centred_values: Array) -> Array:
    """Returns `centred_values` with each NaN replaced by its expectation under probabilistic PCA.

    `Components.apply` solves the same system with a data-dependent selection of rows, which JAX
    cannot trace.
    """
    loadings = components.loadings.astype(np.float32)
    ridge = max(components.residual_variance, _MIN_RIDGE)

    def impute_row(row: Array) -> Array:
        is_missing = jnp.isnan(row)
        # A complete row has a zero right-hand side, so it takes no iteration.
        targets = jnp.where(is_missing | ~is_missing.any(), 0, row) @ loadings
        latent, _ = jax.scipy.sparse.linalg.cg(
            lambda z: jnp.where(is_missing, 0, loadings @ z) @ loadings + ridge * z,
            targets,
            tol=_SOLVER_TOLERANCE,
            maxiter=_MAX_ITERATIONS,
        )
        return jnp.where(is_missing, loadings @ latent, row)

    return jax.vmap(impute_row)(centred_values)
