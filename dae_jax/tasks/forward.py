"""Defines the forward passes of a trained model, for use with `Model.apply`.

Each forward pass takes the stack of `layers`, the model's parameters `params`, and a [rows,
columns] array, which is named `x` if it contains only preprocessed inputs.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.backend.mapping import Layers, RowFunction
from dae_jax.backend.prng import derive_key
from dae_jax.model import conditionals, kernel_head, readout
from dae_jax.model.architectures import Params
from dae_jax.model.heads import Head, apply_head
from dae_jax.model.networks import encode_stack


def _replace_missing_values(layers: Layers, params: Params, x: Array) -> Array:
    """Returns `x` with NaN replaced, or unchanged if `layers[0]` accepts missing values.

    If `params["readout"]` has column means under "usual", the missing values are imputed
    iteratively, starting from those means. Otherwise they become zero, as in masking noise.
    """
    if layers[0].features.gaps:
        return x
    if "usual" not in params.get("readout", {}):
        return jnp.where(jnp.isnan(x), 0.0, x)
    return readout.impute_iteratively(
        _make_reconstruct_fn(layers, params), x, params["readout"]["usual"]
    )


def _make_reconstruct_fn(layers: Layers, params: Params) -> Callable[[Array], Array]:
    """Returns a function that maps inputs to their mean reconstruction by `layers[0]`.

    The function uses the pretrained parameters in `params`.
    """
    return lambda x: layers[0].mean(_compute_decoder_outputs(layers, params, x))


def _compute_codes(layers: Layers, params: Params, x: Array) -> list[Array]:
    encoders = params.get("tuned") or params["layers"]
    return encode_stack(layers, encoders, _replace_missing_values(layers, params, x))[1:]


def compute_top_code(layers: Layers, params: Params, x: Array) -> Array:
    """Returns the output of the last encoder of `layers` for the inputs `x`.

    The fine-tuned encoders in `params` are used if there are any, and otherwise the pretrained
    ones.
    """
    return _compute_codes(layers, params, x)[-1]


def compute_all_codes(layers: Layers, params: Params, x: Array) -> Array:
    """Returns the outputs of all encoders of `layers` for `x`, concatenated by column.

    The fine-tuned encoders in `params` are used if there are any.
    """
    return jnp.concatenate(_compute_codes(layers, params, x), axis=1)


def split_ensemble_params(params: Params) -> list[Params]:
    """Returns complete single-network parameters for each network of the ensemble `params`."""
    base_params = {name: subtree for name, subtree in params.items() if name != "others"}
    return [base_params, *(base_params | overrides for overrides in params.get("others", []))]


def _average_over_ensemble(
    function: RowFunction, layers: Layers, params: Params, x: Array
) -> Array:
    if "others" not in params:
        return function(layers, params, x)
    stacked_params = jax.tree.map(lambda *arrays: jnp.stack(arrays), *split_ensemble_params(params))
    return jax.lax.map(lambda network: function(layers, network, x), stacked_params).mean(0)


def _compute_network_outputs(layers: Layers, params: Params, x: Array) -> Array:
    head = params["head"]
    if "frequencies" not in head:
        return apply_head(head, compute_top_code(layers, params, x))
    inputs = compute_kernel_inputs(layers, params, x)
    return apply_head(head, kernel_head.compute_fourier_features(inputs, head["frequencies"]))


def compute_kernel_inputs(layers: Layers, params: Params, x: Array) -> Array:
    """Returns the inputs of the kernel head for the rows `x`, using `layers` and `params`.

    Each output row contains the last layer's code, the approximate quantile ranks of the numeric
    columns, and the one-hot encoded categorical columns.
    """
    return kernel_head.build_kernel_inputs(layers[0], compute_top_code(layers, params, x), x)


def compute_head_outputs(layers: Layers, params: Params, x: Array) -> Array:
    """Returns the class logits, or the standardised regression values, of the rows `x`.

    The output is averaged over the ensemble's networks, whose architecture is `layers` and whose
    parameters are in `params`.
    """
    return _average_over_ensemble(_compute_network_outputs, layers, params, x)


@functools.cache
def make_predict_fn(head: Head) -> RowFunction:
    """Returns a forward pass that computes the predictions of the output type `head`.

    The predictions are class probabilities, or standardised values for regression.
    """
    return lambda layers, params, x: head.predict(compute_head_outputs(layers, params, x))


def _reconstruct_features(layers: Layers, params: Params, x: Array) -> Array:
    reconstruct, x = (
        _make_reconstruct_fn(layers, params),
        _replace_missing_values(layers, params, x),
    )
    if "fills" in (corruption := params.get("readout", {})):
        x = readout.rescale_to_training_level(
            reconstruct, x, corruption["fills"], corruption["level"]
        )
    return reconstruct(x)


def _compute_decoder_outputs(layers: Layers, params: Params, x: Array) -> Array:
    return layers[0].compute_outputs(params["layers"][0], x)


def _compute_probabilities(layers: Layers, params: Params, x: Array) -> Array:
    return conditionals.compute_probabilities(
        layers[0], _compute_decoder_outputs(layers, params, x)
    )


def _compute_conditionals(layers: Layers, params: Params, x: Array) -> Array:
    """Returns the distribution of each value of `x` given the other values of its row.

    The probabilities are predicted by `layers[0]`, and averaged over the networks in `params`.
    """
    predict = functools.partial(_average_over_ensemble, _compute_probabilities, layers, params)
    return conditionals.predict_leave_one_out(layers[0], predict, x)


def _convert_to_values(layers: Layers, params: Params, features: Array) -> Array:
    """Returns one value per input column from the reconstructed `features` of `layers[0]`.

    Each categorical column gets the index of its most probable category. The index that pools rare
    categories is excluded by the mask `params["readout"]["unpooled"]`, if it is present.
    """
    return layers[0].features.collapse_features(
        features * params.get("readout", {}).get("unpooled", 1.0)
    )


def reconstruct_values(layers: Layers, params: Params, x: Array) -> Array:
    """Returns the reconstruction of `x` by `layers[0]`, averaged over the networks in `params`.

    The result has one value per input column. A network that was trained to predict masked values
    may reconstruct only the missing values of `x` accurately.
    """
    return _convert_to_values(
        layers, params, _average_over_ensemble(_reconstruct_features, layers, params, x)
    )


def sample_missing_values(layers: Layers, params: Params, seed_and_x: Array) -> Array:
    """Returns the input rows with their missing values sampled jointly from `layers[0]`.

    `params` contains the parameters of a single network. `seed_and_x[0, 0]` is the random seed, and
    `seed_and_x[:, 1:]` contains the input rows.
    """

    def sample_values(key: Array, x: Array) -> Array:
        return layers[0].sample(key, _compute_decoder_outputs(layers, params, x))

    return conditionals.sample_jointly(
        sample_values, derive_key(seed_and_x[0, 0].astype(jnp.int32)), seed_and_x[:, 1:]
    )


def compute_knot_probabilities(layers: Layers, params: Params, index_and_x: Array) -> Array:
    """Returns the [rows, knots] distribution of one numeric column given the other columns.

    The knots are the support points of the binned likelihood of `layers[0]`, which is evaluated
    with `params`. `index_and_x[0, 0]` is the index of the column to predict, and `index_and_x[:,
    1:]` contains the input rows.
    """
    column_index, x = index_and_x[0, 0].astype(jnp.int32), index_and_x[:, 1:]
    probabilities = _compute_probabilities(layers, params, x.at[:, column_index].set(jnp.nan))
    return next(layers[0].features.split_outputs(probabilities, layers[0].likelihood))[2][
        :, column_index
    ]


def compute_value_probabilities(layers: Layers, params: Params, x_and_conditions: Array) -> Array:
    """Returns the probability of each value given the other columns of a conditioning row.

    The first half of the columns of `x_and_conditions` contains the values to evaluate, and the
    second half contains the conditioning row. `layers[0]` predicts the probabilities with `params`.
    """
    x, conditions = jnp.split(x_and_conditions, 2, axis=1)
    return conditionals.compute_value_probabilities(
        layers[0], _compute_conditionals(layers, params, conditions), x
    )


def reconstruct_for_scoring(layers: Layers, params: Params, x: Array) -> Array:
    """Returns the reconstructed features of `x` whose squared error is the outlier score.

    If `layers[0]` predicts conditional distributions, each value is predicted from the rest of its
    row. If `params["readout"]` has principal axes, the numeric columns are instead projected onto
    those axes.
    """
    numeric_count = layers[0].features.numeric
    if conditionals.is_applicable(layers[0]):
        reconstruction = layers[0].mean(jnp.log(_compute_conditionals(layers, params, x) + 1e-30))
    else:
        reconstruction = _average_over_ensemble(_reconstruct_features, layers, params, x)
    if "axes" in (pca := params.get("readout", {})):
        projection = readout.project_onto_subspace(x[:, :numeric_count], pca["mean"], pca["axes"])
        reconstruction = reconstruction.at[:, :numeric_count].set(projection)
    return reconstruction


def decode_stack(layers: Layers, params: Params, code: Array) -> Array:
    """Returns the scaled input values that are decoded from the last layer's `code`.

    The decoders of `layers` are applied in reverse order, with the pretrained parameters in
    `params`.
    """
    for layer, layer_params in zip(layers[::-1], params["layers"][::-1], strict=True):
        code = layer.reconstruct(layer_params, code)
    return _convert_to_values(layers, params, code)
