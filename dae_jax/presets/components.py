"""Looks up the components that settings select, and the settings that each component takes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dae_jax.config import Config
from dae_jax.errors import lookup_option
from dae_jax.model import losses
from dae_jax.model.architectures import Architecture
from dae_jax.model.ladder import Ladder
from dae_jax.model.likelihoods import Bernoulli, Gaussian, Likelihood, TruncatedExponential
from dae_jax.model.objectives import Objective
from dae_jax.model.own_modules import OwnModules
from dae_jax.model.registry import ARCHITECTURES, CORRUPTIONS, LIKELIHOODS, OBJECTIVES
from dae_jax.presets.settings import Settings

# Maps each value of the setting `output` to its likelihood class.
OUTPUT_LIKELIHOODS: dict[str, Any] = {
    "sigmoid": Bernoulli,
    "linear": Gaussian,
    "truncated_exponential": TruncatedExponential,
}
_VISIBLE_LIKELIHOODS = {"bernoulli": Bernoulli, "truncated_exponential": TruncatedExponential}


def is_component(value: Any, name: str, registry: Mapping[str, Any]) -> bool:
    """Returns whether `value` is either the string `name` or the object `registry[name]`."""
    return value == name or value is registry[name]


def keeps_unit_range(corruption: Any) -> bool:
    """Returns whether `corruption` is known to keep inputs in [0, 1], so clipping has no effect."""
    names = "mask", "mask_exact", "salt_pepper", "swap", "hide", "none"
    return any(is_component(corruption, name, CORRUPTIONS) for name in names)


def has_custom_modules(settings: Settings) -> bool:
    """Returns whether `settings` specifies a custom encoder or decoder."""
    return bool(settings.options.keys() & {"encoder", "decoder"})


def get_objective_type(settings: Settings) -> type[Objective]:
    """Returns the objective class that `method` selects in `settings`."""
    return lookup_option(
        "method", settings.get("method", "denoising"), _filter_row_types(OBJECTIVES)
    )


def get_requested_architecture(settings: Settings) -> str | None:
    """Returns the architecture name that `settings` specifies or implies, or else None."""
    implied_name = get_objective_type(settings).defaults.get("architecture")
    return settings.get("architecture", "dense" if has_custom_modules(settings) else implied_name)


def get_architecture_type(settings: Settings) -> type[Architecture]:
    """Returns the architecture that `settings` selects, which is the dense layer by default."""
    if has_custom_modules(settings):
        return OwnModules
    name = get_requested_architecture(settings) or "dense"
    return lookup_option("architecture", name, _filter_row_types(ARCHITECTURES))


def is_ladder(architecture: str | None) -> bool:
    """Returns whether `architecture` names the ladder, or a registered variant of it."""
    return issubclass(ARCHITECTURES.get(architecture or "", Architecture), Ladder)


def get_likelihood_type(settings: Settings) -> type[Likelihood] | None:
    """Returns the likelihood class of `settings`, or None if `loss` is unset or custom."""
    loss = settings.get("loss")
    if visible_unit_type := settings.get("visible"):
        return lookup_option("visible", visible_unit_type, _VISIBLE_LIKELIHOODS)
    if isinstance(loss, Likelihood):
        return type(loss)
    if isinstance(loss, str):
        return lookup_option("loss", loss, LIKELIHOODS)
    return {losses.cross_entropy: Bernoulli, losses.squared: Gaussian}.get(loss)


def list_settings(component_type: type) -> set[str]:
    """Returns the names of the settings that `component_type` accepts."""
    field_names = {field.name for field in dataclasses.fields(component_type)}
    return (field_names | set(getattr(component_type, "reads", ()))) & vars(Config()).keys()


def list_unused_settings(component_type: type, registry: Mapping[str, type]) -> list[str]:
    """Returns the names of the settings that `component_type` does not accept.

    Only settings that another class in `registry` accepts are listed.
    """
    names = set().union(*map(list_settings, _filter_row_types(registry).values()))
    return sorted(names - list_settings(component_type))


def get_component_defaults(settings: Settings) -> dict[str, Any]:
    """Returns the default settings of the architecture and objective that `settings` selects.

    The objective's defaults take precedence. Settings that only other architectures accept are
    omitted.
    """
    architecture_type = get_architecture_type(settings)
    defaults = {**architecture_type.defaults, **get_objective_type(settings).defaults}
    unused_names = list_unused_settings(architecture_type, ARCHITECTURES)
    return {name: value for name, value in defaults.items() if name not in unused_names}


def requires_unit_range(config: Config) -> bool:
    """Returns whether `config` selects a first-layer likelihood whose support is [0, 1]."""
    settings = Settings.from_config(config)
    likelihood_type = get_likelihood_type(settings.add_defaults(**get_component_defaults(settings)))
    return likelihood_type is not None and likelihood_type.support == Bernoulli.support


def _filter_row_types[T](registry: Mapping[str, T]) -> dict[str, T]:
    """Returns `registry` without the components that only denoise images and signals."""
    return {
        name: component_type
        for name, component_type in registry.items()
        if not getattr(component_type, "is_spatial", False)
    }
