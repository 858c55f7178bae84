"""Validates the settings of one layer, and completes those that no preset determines."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from dae_jax.config import AUTO
from dae_jax.errors import DaeError
from dae_jax.model.features import FeatureSpec
from dae_jax.model.likelihoods import Bernoulli, Likelihood
from dae_jax.model.registry import ARCHITECTURES, CORRUPTIONS, OBJECTIVES
from dae_jax.presets import automatic, components
from dae_jax.presets.data_summary import DataSummary
from dae_jax.presets.settings import PRETRAINING_SETTINGS, Settings


class LayerInput(NamedTuple):
    """A description of a layer's input, which is the data or the preceding layer's code."""

    features: FeatureSpec
    is_bounded: bool
    is_data: bool

    def get_sample(self, data: DataSummary) -> np.ndarray:
        """Returns a [rows, numeric columns] sample of the layer's inputs.

        For the first layer, the rows come from `data`. For a later layer, they are evenly spaced
        values in [0, 1] if the input is bounded, and otherwise in [-3, 3].
        """
        if self.is_data:
            return data.get_large_sample()[:, : self.features.numeric]
        limits = (0, 1) if self.is_bounded else (-3, 3)
        return np.linspace(*limits, 64)[:, None].repeat(self.features.width, 1)


def complete_layer_settings(
    settings: Settings, data: DataSummary, layer_input: LayerInput
) -> Settings:
    """Returns `settings` with a value for each setting that applies to the layer.

    Args:
        settings: The layer's options, with the defaults of its presets and components.
        data: The summary of the training data.
        layer_input: The input of the layer.

    Raises:
        DaeError: If an option does not apply, or the likelihood does not support the inputs.
    """
    settings = _complete_likelihood(_disable_unused_settings(settings), data, layer_input)
    used_names = components.list_settings(components.get_objective_type(settings))
    if "corruption" in used_names:
        settings = _complete_corruption(settings, layer_input, used_names)
    settings = settings.add_defaults(
        architecture="dense", tied=False, batch_norm=False, noise=0.0, lam=math.inf
    )
    if "distance" in used_names:
        is_corrupted = any(settings.get_values("noise")) or settings.get("blank")
        if not is_corrupted:
            settings = settings.disable(["lam"], "while noise is 0").add_defaults(lam=math.inf)
        settings = complete_distance(settings, automatic.select_distance(settings))
    if settings.get("learning_rate") is None:
        rate = automatic.compute_learning_rate(settings, data, layer_input.is_data)
        settings = settings.add_defaults(learning_rate=rate)
    return settings


def complete_distance(settings: Settings, distance: str) -> Settings:
    """Returns `settings` with defaults for the settings `distance` and `stop_gradient`.

    The defaults are the argument `distance` and False. If every value of `lam` is infinite, the
    consistency loss is off, and both settings are disabled instead.
    """
    if set(settings.get_values("lam")) == {math.inf}:
        return settings.disable(("distance", "stop_gradient"), "while lam is inf")
    return settings.add_defaults(distance=distance, stop_gradient=False)


def replace_auto_lam(settings: Settings, lam: float) -> Settings:
    """Returns `settings` with each `AUTO` in its "lam" setting replaced by the number `lam`."""
    values = (lam if value == AUTO else value for value in settings.get_values("lam"))
    return settings.replace_value("lam", tuple(dict.fromkeys(values)))


def _disable_unused_settings(settings: Settings) -> Settings:
    """Returns `settings` without the defaults that its method or architecture ignores."""
    objective_type = components.get_objective_type(settings)
    architecture_type = components.get_architecture_type(settings)
    architecture = settings.get("architecture", "dense")
    if architecture_type.has_skip_connections != objective_type.is_joint:
        raise DaeError(
            f"method {settings['method']} does not train architecture {architecture}: the ladder "
            "is a method with its own architecture, and other methods need --architecture=dense."
        )
    reason = f"with --architecture={architecture}"
    if components.has_custom_modules(settings):
        if architecture != "dense":
            raise DaeError(f"encoder and decoder replace --architecture={architecture}: set one.")
        reason = "with your own encoder or decoder"
    unused_names = components.list_unused_settings(architecture_type, ARCHITECTURES)
    settings = settings.disable(unused_names, reason)
    reason = reason if objective_type.is_joint else f"with method {settings['method']}"
    settings = settings.disable(components.list_unused_settings(objective_type, OBJECTIVES), reason)
    # The `disable` calls below only validate the user's options. Their results are discarded,
    # because the layer is still built from the defaults.
    if settings["epochs"] == 0:
        has_finetune_noise = any(settings.get_values("finetune_noise"))
        unused_names = [*PRETRAINING_SETTINGS, *([] if has_finetune_noise else ["corruption"])]
        settings.disable(unused_names, "while epochs is 0")
    if not isinstance(settings["optimizer"], str) and not callable(settings["optimizer"]):
        settings.disable(["learning_rate"], "with an optimizer that has its own")
    return settings


def _complete_likelihood(
    settings: Settings, data: DataSummary, layer_input: LayerInput
) -> Settings:
    """Returns `settings` with defaults for `loss`, `output` and `tied` that match `layer_input`.

    Raises:
        DaeError: If `output` conflicts with the likelihood, or the layer's inputs, as sampled from
            `data`, lie outside the support of the likelihood.
    """
    if not settings.get("visible"):
        settings = settings.add_defaults(
            loss="cross_entropy" if layer_input.is_bounded else "squared"
        )
    if (likelihood_type := components.get_likelihood_type(settings)) is None:
        return settings.add_defaults(output="linear")
    output_names = {value: name for name, value in components.OUTPUT_LIKELIHOODS.items()}
    output = output_names.get(likelihood_type)
    if settings.options.get("output", output) != output:
        raise DaeError("output is for your own loss function: leave output out.")
    (low, high), sample = likelihood_type.support, layer_input.get_sample(data)
    if likelihood_type.support == Bernoulli.support:
        is_supported = layer_input.is_bounded
    else:
        is_supported = not ((sample < low) | (sample > high)).any()
    if not is_supported:
        raise DaeError(
            f"{settings.get('loss', settings['method'])} needs values in [{low:g}, {high:g}] after "
            "scaling: set scaling, or use the squared loss."
        )
    if settings.defaults.get("tied"):
        loss = settings.get("loss")
        likelihood = loss if isinstance(loss, Likelihood) else likelihood_type.fit(sample)
        defaults = {**settings.defaults, "tied": likelihood.outputs == 1}
        settings = dataclasses.replace(settings, defaults=defaults)
    return settings.add_defaults(output=output)


def _complete_corruption(
    settings: Settings, layer_input: LayerInput, used_names: set[str]
) -> Settings:
    """Returns `settings` without corruption defaults that do not apply to `layer_input`.

    Unset `blank` and `clipped` default to 0 if they are in `used_names`. The first layer omits
    `clipped` if its corruption needs no clipping.
    """
    corruption = settings["corruption"]
    if components.is_component(corruption, "none", CORRUPTIONS):
        names = ["noise", "finetune_noise"] if layer_input.is_data else ["noise"]
        settings = settings.disable(names, "while corruption is none")
    if not layer_input.is_bounded and settings.get("clipped"):
        settings = settings.disable(["clipped"], "unless scaling puts the inputs in [0, 1]")
    # The identity of a stored run has `clipped` = 0 for each upper layer, so that value stays.
    omits_clipped = layer_input.is_data and components.keeps_unit_range(corruption)
    names = ["blank"] if omits_clipped else ["blank", "clipped"]
    return settings.add_defaults(**dict.fromkeys(used_names.intersection(names), 0.0))
