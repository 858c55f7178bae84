"""Saves and loads a `Model`. docs/model-format.md describes the directory."""

import functools
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dae_jax.config import Config
from dae_jax.errors import DaeError
from dae_jax.io import storage
from dae_jax.io.files import PathLike, parse_local_path
from dae_jax.model.likelihoods import Likelihood
from dae_jax.model.own_modules import CustomModule
from dae_jax.preprocessing.labels import ClassLabelEncoder, LabelEncoder, NumericLabelEncoder
from dae_jax.serialization import input_schema, migrations, outlier_schema
from dae_jax.serialization.codecs import make_optional_codec
from dae_jax.serialization.components import deserialize_layer, serialize_layer
from dae_jax.tasks import forward
from dae_jax.trained_model import Model

# For each optional field of `Model`, its stored key and its codec.
_OPTIONAL_FIELDS = {
    "input_statistics": ("profile", make_optional_codec(input_schema.INPUT_STATISTICS)),
    "detector": ("detector", make_optional_codec(outlier_schema.DETECTOR)),
    "calibration_scores": ("reference", make_optional_codec(outlier_schema.CALIBRATION_SCORES)),
    "marginals": ("marginals", make_optional_codec(outlier_schema.MARGINALS)),
}


def save_model(model: Model, folder: PathLike) -> None:
    """Writes a model to a directory atomically.

    Args:
        model: The model, from `train`, `fit_detector` or an estimator's `model_`.
        folder: The output directory. It must be new or empty, or contain a model, which is
            replaced.

    Raises:
        DaeError: If `folder` is a file, or contains files that are not part of a model.
    """
    path = parse_local_path(folder)
    entry_names = {child.name for child in path.iterdir()} if path.is_dir() else set()
    if path.is_file() or entry_names - {storage.DESCRIPTION_FILE, "arrays"}:
        raise DaeError(f"{path} exists and is not a model directory: specify another path.")
    storage.write_tree(path, "model", _encode_model(model))


def _encode_model(model: Model) -> dict[str, Any]:
    layers = [serialize_layer(layer) for layer in model.layers]
    tree: dict[str, Any] = {"layers": layers, "settings": model.settings, "params": model.params}
    if model.is_restoration:
        return tree | {"denoiser": input_schema.SIGNAL_PREPROCESSOR.encode(model.preprocessor)}
    tree |= {
        "preprocessing": input_schema.PREPROCESSOR.encode(model.preprocessor),
        "classes": None if model.classes is None else model.classes.tolist(),
        "numbers": None,
    }
    if isinstance(model.label_encoder, NumericLabelEncoder):
        tree["numbers"] = input_schema.NUMERIC_LABEL_ENCODER.encode(model.label_encoder)
    fields = _OPTIONAL_FIELDS.items()
    return tree | {key: codec.encode(getattr(model, name)) for name, (key, codec) in fields}


def find_model_directory(directory: PathLike) -> pathlib.Path:
    """Returns `directory`, or its subdirectory `model`; raises `DaeError` if it has no model."""
    path = parse_local_path(directory)
    path = path / "model" if (path / "model").is_dir() else path
    if not (path / storage.DESCRIPTION_FILE).exists():
        raise DaeError(f"There is no model in {path}: pass the directory that training wrote.")
    return path


def load_model(
    folder: PathLike,
    encoders: Mapping[int, CustomModule] | None = None,
    decoders: Mapping[int, CustomModule] | None = None,
    likelihoods: Mapping[int, Likelihood] | None = None,
) -> Model:
    """Loads a model that this or any earlier release saved.

    Args:
        folder: A model directory, or the work directory that contains one.
        encoders: The custom encoders, by layer index from 0. Code is never stored, so
            custom components must be passed again when a model is loaded.
        decoders: The custom decoders, by layer index.
        likelihoods: The custom likelihoods, by layer index.

    Returns:
        The model. It runs on the available devices, regardless of the training device.

    Raises:
        DaeError: If `folder` contains no model or a corrupt one, or a custom component is
            missing or unregistered.
    """
    path = find_model_directory(folder)
    with storage.translate_load_errors(
        path, "model", "copy it again, or rerun the command that trained it."
    ):
        tree = migrations.upgrade_model(storage.read_tree(path, "model"))
        precision = Config.from_dict(tree["settings"]).precision
        custom_components: list[Any] = [encoders or {}, decoders or {}, likelihoods or {}]
        layers = tuple(
            deserialize_layer(
                layer,
                precision,
                *(components_by_layer.get(i) for components_by_layer in custom_components),
            )
            for i, layer in enumerate(tree["layers"])
        )
        if "denoiser" in tree:
            preprocessor = input_schema.SIGNAL_PREPROCESSOR.decode(tree["denoiser"])
            return Model(preprocessor, layers, tree["params"], settings=tree["settings"])
        model = Model(
            input_schema.PREPROCESSOR.decode(tree["preprocessing"]),
            layers,
            tree["params"],
            _decode_label_encoder(tree),
            tree["settings"],
            **{
                name: codec.decode(tree.get(key)) for name, (key, codec) in _OPTIONAL_FIELDS.items()
            },
        )
        _validate_shapes(model)
        return migrations.add_missing_marginals(model)


def _decode_label_encoder(tree: dict[str, Any]) -> LabelEncoder | None:
    if stored_encoder := tree["numbers"]:
        return input_schema.NUMERIC_LABEL_ENCODER.decode(stored_encoder)
    return None if tree["classes"] is None else ClassLabelEncoder(np.array(tree["classes"]))


def _validate_shapes(model: Model) -> None:
    """Traces the forward passes of `model`, which raises if its layers and weights mismatch."""
    preprocessor = model.preprocessor
    inputs = preprocessor.compute_inputs(np.zeros((1, preprocessor.width)))
    preprocessor.unscale_and_clip(inputs)
    output_fn = (
        forward.compute_top_code if model.label_encoder is None else forward.compute_head_outputs
    )
    for function in (output_fn, forward.reconstruct_values) if model.layers else ():
        jax.eval_shape(functools.partial(function, model.layers), model.params, inputs)
