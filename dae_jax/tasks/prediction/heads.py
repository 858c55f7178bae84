"""Fits the head of a model that was not fine-tuned, and calibrates its probabilities."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dae_jax.backend import hardware
from dae_jax.backend.mapping import map_rows, map_rows_on_device
from dae_jax.io.rows import Rows
from dae_jax.model import conditionals, kernel_head
from dae_jax.model.architectures import Params
from dae_jax.model.products import Products
from dae_jax.preprocessing.labels import ClassLabelEncoder
from dae_jax.preprocessing.splits import EncodedSplit, PreparedData
from dae_jax.tasks import forward
from dae_jax.tasks.prediction.kernel_probe import fit_kernel_head
from dae_jax.tasks.prediction.probe import LabelledFeatures, PenaltyPath, fit_ridge_heads
from dae_jax.tasks.prediction.temperature import fit_inverse_temperature
from dae_jax.tasks.state import RowModel

_MAX_PROBE_BYTES, _MAX_PROBE_ROWS = 2**30, 2**18
RowsFunction = Callable[[Rows], Any]


def bind_model(
    model: RowModel, function: Any, map_fn: Callable[..., Any] = map_rows
) -> RowsFunction:
    """Returns a function that applies the forward pass `function` of `model` to a `Rows`.

    The returned function preprocesses the rows with `model.preprocessor`, and processes them in
    chunks with `map_fn`.
    """
    return lambda rows: map_fn(
        function,
        model.layers,
        model.params,
        dataclasses.replace(rows, transform=model.preprocessor.compute_inputs),
    )


def fit_head(
    model: RowModel, inputs: PreparedData, select_on: str, tuning_splits: Sequence[EncodedSplit]
) -> list[RowModel]:
    """Fits a head for `model` on the training labels, unless fine-tuning has trained one.

    Args:
        model: The trained model.
        inputs: The prepared data. Its validation labels select the L2 penalty.
        select_on: The validation metric that selects the penalty: "loss" or "error".
        tuning_splits: Other validation splits, each of which selects its own penalty.

    Returns:
        `model` with a head for each network of its ensemble. If the heads are linear probes, one
        more model follows for each of `tuning_splits`.
    """
    if "head" in model.params:
        return [model]
    train_split, top_layer = inputs.get_labelled_split("train"), model.layers[-1]
    assert train_split is not None
    has_few_labels = len(train_split.rows) <= kernel_head.MAX_LABEL_COUNT
    if conditionals.is_applicable(model.layers[0]) and has_few_labels:
        return [fit_kernel_heads(model, train_split)]
    options = top_layer.hidden, top_layer.products, select_on, tuning_splits
    heads_by_network = [
        fit_linear_probes(
            inputs, bind_model(network, forward.compute_top_code, map_rows_on_device), *options
        )
        for network in _split_ensemble(model)
    ]
    return [_replace_heads(model, heads) for heads in zip(*heads_by_network, strict=True)]


def calibrate_head(model: RowModel, valid_split: EncodedSplit | None) -> RowModel:
    """Returns `model` with the softmax temperature that is fitted on `valid_split`, if any.

    A regressor is unchanged, and so is a kernel head, which has fitted its own temperature.
    """
    if not valid_split or model.classes is None or has_kernel_head(model):
        return model
    logits = bind_model(model, forward.compute_head_outputs)(valid_split.rows)
    factor = fit_inverse_temperature(logits, valid_split.labels, valid_split.weights)
    heads = [network.params["head"] for network in _split_ensemble(model)]
    return _replace_heads(model, [{name: factor * head[name] for name in head} for head in heads])


def fit_kernel_heads(model: RowModel, labelled_split: EncodedSplit) -> RowModel:
    """Returns `model` with a kernel head for each network, fitted on `labelled_split`."""
    assert model.label_encoder is not None
    head, code_size = model.label_encoder.head, model.layers[-1].hidden
    split_indices = code_size, code_size + model.layers[0].features.numeric

    def fit_network_head(network: RowModel) -> Params:
        inputs = bind_model(network, forward.compute_kernel_inputs)(labelled_split.rows)
        return fit_kernel_head(
            inputs, split_indices, labelled_split.labels, head, labelled_split.weights
        )

    return _replace_heads(model, map(fit_network_head, _split_ensemble(model)))


def has_kernel_head(model: RowModel) -> bool:
    """Returns whether the head of `model` acts on random Fourier features."""
    return "frequencies" in model.params.get("head", {})


def fit_linear_probes(
    inputs: PreparedData,
    feature_fn: RowsFunction,
    width: int,
    precision: Products,
    select_on: str = "error",
    tuning_splits: Sequence[EncodedSplit] = (),
) -> list[Params]:
    """Returns linear heads that are fitted to the training labels of `inputs`.

    `feature_fn` maps rows to a [rows, `width`] array of features. The labelled rows are subsampled
    to fit in memory. `precision` is the matmul precision, and `select_on` is the validation metric
    that selects the L2 penalty of a classifier. The first head's penalty is selected on `inputs`,
    and each later head's on one of `tuning_splits`.
    """
    max_bytes = min(_MAX_PROBE_BYTES, hardware.get_device_memory() // 4)
    max_row_count = int(np.clip(max_bytes // (4 * width), 1000, _MAX_PROBE_ROWS))

    def compute_features(split: EncodedSplit) -> LabelledFeatures:
        split = split.sample_rows(max_row_count)
        return feature_fn(split.rows), split.labels

    train_split, valid_split = map(inputs.get_labelled_split, ("train", "valid"))
    assert train_split is not None
    (x, y), weights = compute_features(train_split), train_split.sample_rows(max_row_count).weights
    # The features of one tuning split are in memory at a time.
    tuning_sets = map(compute_features, tuning_splits)
    if not isinstance(inputs.label_encoder, ClassLabelEncoder):
        return fit_ridge_heads(np.asarray(x), y, weights, tuning_sets)
    valid = compute_features(valid_split) if valid_split else None
    class_count = len(inputs.label_encoder.classes)
    path = PenaltyPath(x, y, class_count, valid, weights, select_on, precision)
    return [probe.head for probe in (path.best_probe, *map(path.tune_probe, tuning_sets))]


def _split_ensemble(model: RowModel) -> list[RowModel]:
    """Returns a single-network model for each network of the ensemble `model`."""
    network_params = forward.split_ensemble_params(model.params)
    return [dataclasses.replace(model, params=params) for params in network_params]


def _replace_heads(model: RowModel, heads: Iterable[Params]) -> RowModel:
    """Returns a copy of `model` with one of `heads` for each network of its ensemble."""
    first_head, *other_heads = heads
    params: Params = model.params | {"head": first_head}
    if other_heads:
        pairs = zip(params["others"], other_heads, strict=True)
        params["others"] = [overrides | {"head": head} for overrides, head in pairs]
    return dataclasses.replace(model, params=params)
