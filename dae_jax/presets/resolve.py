"""Resolves a `Config` for row data into complete training and evaluation specifications."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dae_jax.config import AUTO, Config, as_tuple
from dae_jax.errors import DaeError, lookup_option
from dae_jax.model.features import FeatureSpec
from dae_jax.model.heads import RegressionHead
from dae_jax.model.objectives import Denoising, Objective
from dae_jax.presets import autoencoder, automatic, components, ladder, selection
from dae_jax.presets.data_summary import DataSummary
from dae_jax.presets.evaluation import EvaluationSpec, build_evaluation_spec
from dae_jax.presets.layer_builder import build_objective, get_corruption
from dae_jax.presets.layer_settings import LayerInput, complete_layer_settings, replace_auto_lam
from dae_jax.presets.resolved import ResolvedConfig, build_member_grid
from dae_jax.presets.settings import FINETUNING_SETTINGS, SWEPT_SETTINGS, Settings
from dae_jax.training.optimizers import OPTIMIZERS
from dae_jax.training.specs import (
    FinetuneSettings,
    FinetuneSpec,
    JointSpec,
    LayerSpec,
    Member,
    RunSpec,
)


def resolve_config(
    config: Config,
    data: DataSummary,
    architecture: str,
    members: Sequence[Member] = (),
    stored_defaults: Sequence[Mapping[str, Any]] = (),
) -> tuple[ResolvedConfig, EvaluationSpec]:
    """Returns the specifications of training and of evaluation.

    Args:
        config: The user's training configuration.
        data: The summary of the training data.
        architecture: The first layer's architecture name, from `select_architecture`.
        members: Explicit runs that replace the grid of seeds and swept values.
        stored_defaults: Each layer's defaults in the run that is being resumed, if any.

    Raises:
        DaeError: If an option is invalid, or has no effect.
    """
    config = _include_member_values(config, members)
    defaults_by_layer = dict(enumerate(stored_defaults))
    first_settings = _get_options(config, 0).add_defaults(**defaults_by_layer.get(0, {}))
    first_settings = selection.add_first_layer_defaults(first_settings, config, data, architecture)
    lookup_option("select_on", first_settings["select_on"], dict.fromkeys(("loss", "error")))
    if data.is_projected:
        first_settings = first_settings.disable(
            ["blank"], "with components, which are never missing"
        )
    first_settings = _resolve_supervision(_resolve_layer_count(first_settings), data)

    layer_settings: list[Settings] = []
    layer_specs: list[LayerSpec] = []
    layer_input, auto_lam = LayerInput(data.features, data.is_bounded, is_data=True), math.inf
    for index, width in enumerate(first_settings.get_values("hidden")):
        settings = first_settings
        if index:
            settings = _get_options(config, index).add_defaults(**defaults_by_layer.get(index, {}))
            settings = selection.add_upper_layer_defaults(settings, first_settings, data)
        settings = complete_layer_settings(settings, data, layer_input)
        if AUTO in settings.get_values("lam"):
            auto_lam = auto_lam if index else automatic.select_lam(settings, data)
            settings = replace_auto_lam(settings, auto_lam)
        # A run that was started without the `emphasis` setting is resumed without it.
        began_without_emphasis = defaults_by_layer.get(index, {}).get("emphasis", ()) is None
        if began_without_emphasis and "emphasis" not in settings.options:
            settings = settings.disable(["emphasis"], "in this run")
        if not get_corruption(settings).replaces_values:
            settings = settings.disable(["emphasis"], "unless corruption replaces values")
        initial_layer = dict(enumerate(data.initial_layers)).get(index)
        objective = build_objective(settings, width, data, layer_input, initial_layer)
        if objective.is_joint and len(first_settings.get_values("hidden")) > 1:
            raise DaeError(
                "--architecture=ladder is no layer of a stack: size it by hidden, width and depth."
            )
        layer_settings.append(settings)
        layer_specs.append(_build_layer_spec(settings, objective, config, index))
        layer = objective.layer
        layer_input = LayerInput(FeatureSpec(layer.hidden), layer.is_bounded, is_data=False)
    for name in SWEPT_SETTINGS:
        if getattr(config, name) is not None and all(
            name in spec.overrides for spec in layer_specs
        ):
            raise DaeError(f"{name} has no effect, since per_layer sets it everywhere: drop it.")

    objective = layer_specs[0].objective
    first_settings = _record_encoder_width(layer_settings[0], objective.layer.hidden)
    noise_levels = sorted(first_settings.get_values("noise"))
    first_settings = first_settings.add_defaults(eval_noise=noise_levels[len(noise_levels) // 2])
    finetuning_spec = joint_spec = None
    if first_settings["finetune_epochs"]:
        first_settings = first_settings.add_defaults(
            finetune_learning_rate=automatic.select_finetune_learning_rate(first_settings),
            finetune_noise=0.0,
        )
        finetuning_spec = _build_finetuning_spec(first_settings, data, objective)
    elif objective.is_joint and data.head:
        joint_spec = JointSpec(data.head, first_settings["self_training"], ladder.SUPERVISED_WEIGHT)
    # The grid uses the values in `config` before those of the first layer, because the values in
    # `config` apply to every layer that does not override them in `per_layer`.
    swept_values = [
        [auto_lam if value == AUTO else value for value in as_tuple(getattr(config, name))]
        or first_settings.get_values(name)
        for name in SWEPT_SETTINGS
    ]
    member_grid = build_member_grid(
        config, swept_values, len(finetuning_spec.settings) if finetuning_spec else 1
    )
    spec = RunSpec(
        tuple(layer_specs), tuple(members) or member_grid, first_settings["batch_size"],
        finetuning_spec, first_settings["ensemble"], joint_spec,
    )  # fmt: skip
    configs = tuple(settings.to_config() for settings in (first_settings, *layer_settings[1:]))
    return ResolvedConfig(spec, configs), build_evaluation_spec(first_settings, data, objective)


def _include_member_values(config: Config, members: Sequence[Member]) -> Config:
    """Returns a copy of `config` whose swept settings include the values that `members` use.

    If a member has a value that a setting in `SWEPT_SETTINGS` lacks, that setting is replaced by
    the sorted values of all `members`.
    """
    changes: dict[str, Any] = {}
    for name in SWEPT_SETTINGS:
        values = {getattr(member, name) for member in members}
        if not values <= set(as_tuple(getattr(config, name))):
            changes[name] = sorted(values)
    return dataclasses.replace(config, **changes)


def _get_options(config: Config, index: int) -> Settings:
    """Returns the options that `config` specifies for the layer at `index`.

    Raises:
        DaeError: If the layer's `per_layer` entry does not give a swept setting as one number, or
            overrides a setting that `lam=auto` requires all layers to share.
    """
    overrides = config.per_layer[index] if config.per_layer else {}
    for name, value in overrides.items():
        if name in SWEPT_SETTINGS and (len(as_tuple(value)) != 1 or AUTO in as_tuple(value)):
            raise DaeError(f"per_layer takes one number for {name}: give others outside per_layer.")
    if AUTO in as_tuple(config.lam) and overrides.keys() - {"noise", "learning_rate", "epochs"}:
        raise DaeError("lam=auto is one value for similar layers: with per_layer, give numbers.")
    if as_tuple(overrides.get("lam")) == (math.inf,):
        config = dataclasses.replace(config, distance=None, stop_gradient=None)
    return selection.get_layer_options(config, index)


def _resolve_layer_count(settings: Settings) -> Settings:
    """Returns `settings` with one width in `hidden` for each entry of `per_layer`."""
    widths, layer_count = settings.get_values("hidden"), len(settings["per_layer"])
    if layer_count in (0, len(widths)):
        return settings
    if "hidden" in settings.options:
        raise DaeError(f"per_layer needs one dict for each of the {len(widths)} layers.")
    is_uniform = "hidden" in components.get_component_defaults(settings)
    upper_width = widths[0] if is_uniform else widths[0] // 2
    return settings.replace_value("hidden", (widths[0], *[upper_width] * (layer_count - 1)))


def _resolve_supervision(settings: Settings, data: DataSummary) -> Settings:
    """Returns `settings` without the fine-tuning settings that do not apply to `data`."""
    if components.get_objective_type(settings).is_joint:
        if settings.get("task") == "impute":
            raise DaeError("--architecture=ladder does not learn to impute: choose another.")
        if settings["epochs"] == 0:
            raise DaeError("--architecture=ladder needs training: set epochs above 0.")
        unused_names = {"finetune_epochs", *FINETUNING_SETTINGS} - {"self_training"}
        reason = "with --architecture=ladder, which learns the labels during its epochs"
        settings = settings.disable(sorted(unused_names), reason)
        if not autoencoder.is_self_trained(data):
            settings = settings.disable(["self_training"], "unless some rows lack their class")
        return settings.add_defaults(finetune_epochs=0, self_training=False if data.head else None)
    if settings.options.get("finetune_epochs") != 0 and not data.labelled_row_count:
        raise DaeError("Fine-tuning needs labels: give them, or set finetune_epochs to 0.")
    if settings["finetune_epochs"] == 0:
        if settings["epochs"] == 0 and "finetune_epochs" not in settings.options:
            raise DaeError(
                "epochs is 0, and so is the default finetune_epochs for this data, so the network "
                "would not be trained: set finetune_epochs above 0."
            )
        return settings.disable(FINETUNING_SETTINGS, "while finetune_epochs is 0")
    if not data.has_validation_labels:
        settings.disable(["patience"], "while valid_size holds out no labelled rows")
    if data.labelled_row_count == data.row_count:
        settings.disable(["self_training"], "without unlabelled rows")
    if isinstance(data.head, RegressionHead):
        settings.disable(["self_training"], "when the labels are numbers")
    return settings


def _build_layer_spec(
    settings: Settings, objective: Objective, config: Config, index: int
) -> LayerSpec:
    overrides = config.per_layer[index] if config.per_layer else {}
    fixed_values = {
        name: settings.get_values(name)[0]
        for name in SWEPT_SETTINGS
        if name in overrides or getattr(config, name) is None
    }
    optimizer = lookup_option("optimizer", settings["optimizer"], OPTIMIZERS)
    keeps_best = settings.get("keep_best", False)
    return LayerSpec(objective, optimizer, settings["epochs"], fixed_values, keeps_best)


def _record_encoder_width(settings: Settings, actual_width: int) -> Settings:
    """Returns `settings` with the encoder's `actual_width` as the first value of `hidden`."""
    width, *upper_widths = settings.get_values("hidden")
    if "hidden" in settings.options and width != actual_width:
        raise DaeError(f"The encoder gives {actual_width} units a row, but hidden is {width}.")
    return settings.replace_value("hidden", (actual_width, *upper_widths))


def _build_finetuning_spec(
    settings: Settings, data: DataSummary, objective: Objective
) -> FinetuneSpec:
    assert data.head is not None
    corrupting_objective = Denoising(objective.layer)
    if "corruption" in components.list_settings(type(objective)):
        blank = settings.get("blank", 0.0)
        corrupting_objective = Denoising(objective.layer, objective.noise_model, blank=blank)
    grid = itertools.product(*map(settings.get_values, FinetuneSettings._fields))
    return FinetuneSpec(
        data.head,
        corrupting_objective,
        lookup_option("optimizer", settings["optimizer"], OPTIMIZERS),
        settings["finetune_epochs"],
        settings.get("patience", 0),
        settings["self_training"],
        tuple(itertools.starmap(FinetuneSettings, grid)),
        settings["select_on"],
    )
