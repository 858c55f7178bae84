"""Selects the architecture and its preset of default settings, from the task and the data.

The only options that select another preset are `architecture` and the options that imply an
architecture (`method=ladder`, `encoder` and `decoder`). Any other option overrides only its own
setting, or raises an error if it does not apply.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dae_jax.config import Config
from dae_jax.errors import DaeError, lookup_option
from dae_jax.model.registry import CORRUPTIONS
from dae_jax.presets import autoencoder, components, ladder, table_model
from dae_jax.presets.data_summary import DataSummary
from dae_jax.presets.settings import FIRST_LAYER_SETTINGS, LAYER_SETTINGS, Settings


def has_finetuning(config: Config) -> bool:
    """Returns whether `config` requests supervised training of the network, not only a probe."""
    return config.task == "predict" or config.finetune_epochs != 0


def get_layer_options(config: Config, index: int) -> Settings:
    """Returns the options that `config` specifies for the layer at `index`.

    The result includes the layer's overrides in `config.per_layer`.
    """
    changes: dict[str, Any] = dict.fromkeys(FIRST_LAYER_SETTINGS) if index else {}
    for name, value in (config.per_layer[index] if config.per_layer else {}).items():
        lookup_option("per_layer setting", name, dict.fromkeys(LAYER_SETTINGS))
        changes[name] = value
    if config.task == "predict" and config.finetune_epochs == 0:
        changes["finetune_epochs"] = None
    return Settings.from_config(dataclasses.replace(config, **changes))


def select_architecture(
    config: Config, data: DataSummary, stored_defaults: Mapping[str, Any]
) -> str:
    """Returns the name of the first layer's architecture.

    Args:
        config: The user's training configuration.
        data: The summary of the training data.
        stored_defaults: The first layer's defaults in the run that is being resumed, if any.

    Raises:
        DaeError: If the default architecture does not support `method` or a stack of layers.
    """
    options = get_layer_options(config, 0)
    if name := components.get_requested_architecture(options):
        return name
    if name := stored_defaults.get("architecture"):
        return name
    if has_finetuning(config) and ladder.is_applicable(data):
        name, method = "ladder", "ladder"
    elif table_model.is_applicable(data):
        name, method = "tabular", "denoising"
    else:
        return "dense"
    advice = f"{name}, the default for this data: add --architecture=dense."
    if options.get("method", method) != method:
        raise DaeError(f"method {options['method']} does not train architecture {advice}")
    if max(len(options.get_values("hidden")), len(config.per_layer)) > 1:
        raise DaeError(f"hidden and per_layer cannot stack layers of architecture {advice}")
    return name


def add_first_layer_defaults(
    settings: Settings, config: Config, data: DataSummary, architecture: str
) -> Settings:
    """Returns the first layer's `settings` with defaults added for the unset settings.

    In order of precedence, the defaults come from the preset of `architecture`, from the
    architecture and objective classes, and from the general autoencoder preset. The presets depend
    on `data` and on the task that `config` requests.
    """
    settings = settings.add_defaults(architecture=architecture)
    if components.is_ladder(architecture):
        settings = settings.add_defaults(**ladder.build_preset(data))
    elif architecture == "tabular" and table_model.is_applicable(data):
        settings = settings.add_defaults(**table_model.build_preset(data))
    elif (
        architecture == "dense"
        and settings.get("method", "denoising") == "denoising"
        and not components.has_custom_modules(settings)
    ):
        settings = settings.add_defaults(**autoencoder.build_dense_preset(data, config.task))
    is_supervised = has_finetuning(config)
    preset = autoencoder.build_preset(data, is_supervised)
    preset |= autoencoder.build_first_layer_preset(data, config.task, is_supervised)
    used_names = components.list_settings(components.get_objective_type(settings))
    if not ("corruption" in used_names or preset["self_training"]):
        preset["finetune_noise"] = 0.0
    settings = _add_component_defaults(settings)
    if not components.is_component(
        settings.get("corruption", preset["corruption"]), "gaussian", CORRUPTIONS
    ):
        # Other built-in corruptions need no clipping, and a custom one is clipped only on request.
        preset.pop("clipped", None)
    return settings.add_defaults(**preset)


def add_upper_layer_defaults(
    settings: Settings, first_settings: Settings, data: DataSummary
) -> Settings:
    """Returns the `settings` of a layer after the first, with defaults for the unset settings.

    Run-wide defaults are copied from the first layer's `first_settings`. Layer defaults come from
    the architecture and objective classes, and then from the autoencoder preset for `data`.
    """
    run_defaults = {
        name: value for name, value in first_settings.defaults.items() if name not in LAYER_SETTINGS
    }
    settings = _add_component_defaults(settings.add_defaults(**run_defaults))
    preset = autoencoder.build_preset(data, has_finetuning=False)
    return settings.add_defaults(
        **{name: value for name, value in preset.items() if name in LAYER_SETTINGS}
    )


def _add_component_defaults(settings: Settings) -> Settings:
    fields = dataclasses.fields(components.get_architecture_type(settings))
    names = set(LAYER_SETTINGS) - {"tied"}
    defaults = {field.name: field.default for field in fields if field.name in names}
    defaults |= components.get_component_defaults(settings)
    return settings.add_defaults(**{"method": "denoising"} | defaults)
