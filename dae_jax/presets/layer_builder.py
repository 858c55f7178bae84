"""Builds a layer and its objective from complete settings."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dae_jax.backend import hardware
from dae_jax.config import Config
from dae_jax.errors import DaeError, lookup_option
from dae_jax.model import corruptions, distances
from dae_jax.model.architectures import Architecture
from dae_jax.model.features import FeatureSpec
from dae_jax.model.likelihoods import CustomLoss, Likelihood
from dae_jax.model.networks import ACTIVATIONS, Layer
from dae_jax.model.objectives import Objective
from dae_jax.model.own_modules import OwnModules, reject_nnx_instance
from dae_jax.model.registry import CORRUPTIONS, DISTANCES
from dae_jax.presets import components
from dae_jax.presets.data_summary import DataSummary
from dae_jax.presets.layer_settings import LayerInput
from dae_jax.presets.settings import Settings


def get_corruption(settings: Settings) -> corruptions.Corruption:
    """Returns the corruption that `settings` selects, which is the identity if it is unset."""
    corruption: Any = lookup_option("corruption", settings.get("corruption", "none"), CORRUPTIONS)
    return corruptions.as_corruption(corruption)


def build_objective(
    settings: Settings,
    hidden: int,
    data: DataSummary,
    layer_input: LayerInput,
    initial_layer: Layer | None = None,
) -> Objective:
    """Returns the training objective of one layer, which contains the layer itself.

    `settings` contains the layer's complete settings, and `hidden` is its unit count. `layer_input`
    describes the layer's inputs, and `data` provides a sample of the training rows. The fields
    that are fitted to such a sample are copied from `initial_layer`, whose weights depend on them.

    Raises:
        DaeError: If a component is unknown, or two components are incompatible.
    """
    corruption = get_corruption(settings)
    masks_values = bool(settings.get("blank")) or corruption.creates_missing_values
    features = layer_input.features
    features = dataclasses.replace(features, gaps=features.gaps or masks_values)
    lookup_option("activation", settings["activation"], ACTIVATIONS)
    sample = layer_input.get_sample(data)
    architecture = _build_architecture(settings, hidden, features).fit(sample)
    likelihood = _build_likelihood(settings, sample)
    if initial_layer:
        features = dataclasses.replace(features, gaps=features.gaps or initial_layer.features.gaps)
        architecture = _copy_fitted_fields(architecture, initial_layer.architecture)
        likelihood = _copy_fitted_fields(likelihood, initial_layer.likelihood)
    layer = Layer(
        features,
        architecture,
        likelihood,
        settings["activation"],
        settings["batch_norm"],
        hardware.select_matmul_precision(
            settings["precision"], architecture.estimate_max_kernel_size(features)
        ),
    )
    distance = lookup_option("distance", settings.get("distance"), DISTANCES)
    validate_corruption(settings, ["noise", "finetune_noise"], corruption, layer, data)
    if distance in (distances.kl, distances.cross_entropy) and (
        layer.activation != "sigmoid" or layer.batch_norm
    ):
        raise DaeError("That distance needs sigmoid units without batch_norm: use normalized.")
    arguments: dict[str, Any] = {"corruption": corruption, "distance": distance}
    if components.keeps_unit_range(corruption):
        # Clipping would only cost time.
        arguments["clipped"] = 0.0
    objective_type = components.get_objective_type(settings)
    return objective_type(layer, **_get_arguments(objective_type, settings, arguments))


def _copy_fitted_fields[T](component: T, source: Any) -> T:
    """Returns `component` with the non-setting fields of `source`, if their types are equal."""
    if type(component) is not type(source) or isinstance(source, OwnModules | CustomLoss):
        return component
    fields = dataclasses.fields(source)  # type: ignore[arg-type]
    names = {field.name for field in fields} - vars(Config()).keys()
    fitted_fields = {name: getattr(source, name) for name in names}
    return dataclasses.replace(component, **fitted_fields)  # type: ignore[type-var]


def _get_arguments(
    component_type: type, settings: Settings, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Returns the constructor arguments of `component_type` from `settings` and `overrides`."""
    setting_names = components.list_settings(component_type)
    values = vars(settings.to_config()) | overrides
    field_names = (field.name for field in dataclasses.fields(component_type))
    return {
        name: values[name]
        for name in field_names
        if name in setting_names and values[name] is not None
    }


def _build_architecture(settings: Settings, hidden: int, features: FeatureSpec) -> Architecture:
    encoder, decoder = settings.get("encoder"), settings.get("decoder")
    if max(settings.get("seeds", 1), settings.get("ensemble", 1)) > 1:
        reject_nnx_instance(encoder, "encoder")
        reject_nnx_instance(decoder, "decoder")
    if encoder is not None:
        return OwnModules.infer_shapes(encoder, decoder, features)
    if decoder is not None:
        return OwnModules(hidden, own_decoder=decoder)
    architecture_type = components.get_architecture_type(settings)
    return architecture_type(**_get_arguments(architecture_type, settings, {"hidden": hidden}))


def _build_likelihood(settings: Settings, sample: Any) -> Likelihood:
    if isinstance(loss := settings.get("loss"), Likelihood):
        return loss
    if likelihood_type := components.get_likelihood_type(settings):
        return likelihood_type.fit(sample)
    return CustomLoss(
        loss, lookup_option("output", settings["output"], components.OUTPUT_LIKELIHOODS)()
    )


def validate_corruption(
    settings: Settings,
    level_names: list[str],
    corruption: corruptions.Corruption,
    layer: Layer,
    data: DataSummary,
) -> None:
    """Validates `corruption` for the inputs of `layer`, at the levels `level_names` of `settings`.

    Raises:
        DaeError: If `corruption` replaces values and a noise level is 1 or more, or if it does not
            replace values and invalidates the category indices in a sample of `data`.
    """
    if corruption.replaces_values:
        for name in level_names:
            if (level := max(settings.get_values(name), default=0)) >= 1:
                raise DaeError(
                    f"{name} is the fraction of values corrupted: {level:g} is not below 1."
                )
    elif layer.features.categories and (
        not corruption.keeps_categories
        or (corrupt_sample(corruption, 0.5, data)[:, data.features.numeric :] % 1 > 0).any()
    ):
        name = "eval_corruption" if "eval_noise" in level_names else "corruption"
        raise DaeError(f"That {name} cannot be added to categories: use swap or mask.")


def corrupt_sample(corruption: corruptions.Corruption, level: float, data: DataSummary) -> Any:
    """Returns a sample of `data` after `corruption` is applied at the noise level `level`."""
    x = jnp.asarray(data.get_sample())
    return np.asarray(corruption(jax.random.key(0), x, jnp.float32(level)))
