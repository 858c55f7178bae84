"""Starts a job from a trained model: its settings, its preprocessing and its parameters."""

import dataclasses
from typing import Any

import jax
import numpy as np

from dae_jax.config import COLUMN_SETTINGS, as_tuple, decode_settings
from dae_jax.errors import DaeError
from dae_jax.io.dataset import Dataset, Split
from dae_jax.model.architectures import Params
from dae_jax.preprocessing.labels import ClassLabelEncoder, LabelEncoder, NumericLabelEncoder
from dae_jax.presets.settings import FIRST_LAYER_SETTINGS, LAYER_SETTINGS
from dae_jax.tables.streaming import get_table_sample
from dae_jax.tasks.base import Request, Task
from dae_jax.tasks.state import ModelState, validate_inputs
from dae_jax.training.specs import RunSpec

# The settings that the model's preprocessor has already applied.
_PREPROCESSING_SETTINGS = (*COLUMN_SETTINGS, "missing", "scaling", "power", "components")
_RUN_SETTINGS = (
    "batch_size", "ensemble", "hidden", "finetune_learning_rate", "dropout", "weight_decay",
    "finetune_noise", "select_on", "calibrate",
)  # fmt: skip


def apply_model_settings(request: Request, model: ModelState[Any]) -> Request:
    """Returns `request` with the settings of `model` as its defaults, and the same preprocessing.

    Raises:
        DaeError: If `model` has no network, an option contradicts its preprocessing, its custom
            code is not passed again, or the data does not match its columns or distribution.
    """
    if not isinstance(model, ModelState):
        raise DaeError(f"init takes a model, such as load_model(path), not {model!r:.60}.")
    if not model.layers:
        raise DaeError("init is a detector, which has no network to train: use another model.")
    config, settings = request.config, decode_settings(model.settings)
    custom_names = model.settings.keys() - settings.keys() - {"eval_corruption"}
    for name in custom_names - set(config.list_specified_settings()):
        raise DaeError(f"init was trained with a custom {name}: set {name} again.")
    for name in set(config.list_changed_settings()) & set(_PREPROCESSING_SETTINGS):
        if as_tuple(getattr(config, name)) != as_tuple(settings.get(name)):
            raise DaeError(f"init keeps its own {name}, {settings.get(name)}: leave {name} out.")
    first_layer = {
        name: value
        for name, value in settings.items()
        if name in (*LAYER_SETTINGS, *_RUN_SETTINGS) and value is not None
    }
    if first_layer.get("epochs") == 0:
        del first_layer["epochs"]
    if model.is_restoration:
        # These settings select the objective, before any defaults are applied.
        names = ["lam", *["noisy"] * (request.targets is None)]
        keeps_supervision = config.noisy is None or config.noisy == bool(settings.get("noisy"))
        names += ["sigma"] * (request.targets is None and keeps_supervision)
        unset_options = {name: settings.get(name) for name in names if vars(config)[name] is None}
        config = dataclasses.replace(config, task="denoise", **unset_options)
        context = request.resume_context.add_layer_defaults([first_layer])
        return request._replace(config=config, resume_context=context)

    if isinstance(request.data, list) and len(set(map(np.shape, request.data))) > 1:
        raise DaeError("init was trained on rows of one shape, but these have several shapes.")
    dataset = request.data if isinstance(request.data, Dataset) else Dataset(Split(request.data))
    sample = get_table_sample(dataset.train.x)
    model.preprocessor.rows(sample)  # Raises if the shape or the columns differ.
    validate_inputs(model, sample, "use init=model.unchecked() or --nocheck_inputs")
    inherited_names = first_layer.keys() & set(LAYER_SETTINGS) - set(FIRST_LAYER_SETTINGS)
    inherited_settings = {name: first_layer[name] for name in inherited_names}
    overrides = settings.get("per_layer") or [{}] * len(model.layers)
    layer_defaults = [first_layer, *(inherited_settings | layer for layer in overrides[1:])]
    changes = {name: settings[name] for name in _PREPROCESSING_SETTINGS if name in settings}
    if dataset.train.y is not None and dataset.train.y.dtype.kind in "iuf":
        changes["label_kind"] = config.label_kind or settings.get("label_kind")
    if dataset.train.y is None:
        changes["task"] = config.task or ("impute" if settings.get("task") == "impute" else None)
    elif "tuned" in model.params:
        if config.epochs and not config.finetune_epochs:
            raise DaeError(
                "init is fine-tuned, and more pretraining would discard that: set finetune_epochs "
                "instead of epochs, or set both to repeat the fine-tuning."
            )
        changes["finetune_epochs"] = config.finetune_epochs or settings["finetune_epochs"]
        # Further pretraining would replace the fine-tuned encoders.
        layer_defaults = [layer | {"epochs": 0} for layer in layer_defaults]
    elif first_layer.get("method") == "ladder":
        changes["architecture"] = config.architecture or first_layer["architecture"]
    context = dataclasses.replace(
        request.resume_context.add_layer_defaults(layer_defaults),
        infer_columns=lambda *_: model.preprocessor.columns,
        fit_preprocessor=lambda *_: model.preprocessor,
    )
    return request._replace(config=dataclasses.replace(config, **changes), resume_context=context)


def attach_initial_params(task: Task[Any], model: ModelState[Any]) -> RunSpec:
    """Returns the specification of `task`, in which every run starts from `model`.

    The head is kept only if it was trained with the encoders, and on the same labels.

    Raises:
        DaeError: If the shapes of the parameters of `model` differ from those of `task`.
    """
    spec = task.resolved.spec
    if len(spec.layers) != len(model.layers):
        raise DaeError(
            f"init has {len(model.layers)} layers, but hidden gives {len(spec.layers)}: leave "
            "hidden out."
        )
    key = jax.ShapeDtypeStruct((2,), np.uint32)
    for index, (layer, params) in enumerate(zip(spec.layers, model.params["layers"], strict=True)):
        expected_shapes = _get_shapes(jax.eval_shape(layer.objective.init, key))
        actual_shapes = _get_shapes(params)
        for name in sorted(expected_shapes.keys() | actual_shapes.keys()):
            if actual_shapes.get(name) != expected_shapes.get(name):
                raise DaeError(
                    f"init does not fit this data and these settings: {name} of layer {index + 1} "
                    f"has shape {actual_shapes.get(name)}, but needs {expected_shapes.get(name)}. "
                    "Leave out the settings that size the network, and use the same columns."
                )
    rejects_missing_values = not (model.is_restoration or spec.stack[0].features.gaps)
    if rejects_missing_values and any(
        np.isnan(x).any() for x in task.data.train.rows.iter_chunks()
    ):
        raise DaeError("init was trained without missing values: impute them first.")
    keeps_encoders = "tuned" in model.params and not any(layer.epochs for layer in spec.layers)
    initial_params = []
    for params in (model.params, *model.params.get("others", [])):
        network = {"layers": params["layers"]}
        network |= {"tuned": params["tuned"]} if keeps_encoders else {}
        if (keeps_encoders or spec.joint) and "head" in params:
            head = _convert_head(params["head"], model.label_encoder, task.data.label_encoder)
            network |= {"head": head} if head else {}
        initial_params.append(network)
    return dataclasses.replace(spec, initial_params=tuple(initial_params))


def _get_shapes(params: Params) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x.shape for path, x in leaves}


def _convert_head(head: Params, old: LabelEncoder | None, new: LabelEncoder | None) -> Params:
    """Returns `head` for the label encoder `new` instead of `old`, or {} for different labels."""
    if isinstance(old, ClassLabelEncoder) and isinstance(new, ClassLabelEncoder):
        return head if np.array_equal(old.classes, new.classes) else {}
    if not (isinstance(old, NumericLabelEncoder) and isinstance(new, NumericLabelEncoder)):
        return {}
    ratio, shift = old.scale / new.scale, (old.offset - new.offset) / new.scale
    converted_head = {"kernel": head["kernel"] * ratio, "bias": head["bias"] * ratio + shift}
    is_same_quantity = old.low <= new.offset <= old.high
    return jax.tree.map(np.float32, converted_head) if is_same_quantity else {}
