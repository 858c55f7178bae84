"""Resolves the evaluation protocol: the corruptions and noise levels at which runs are tested."""

from typing import Any, NamedTuple

import numpy as np

from dae_jax.config import as_tuple
from dae_jax.errors import DaeError, lookup_option
from dae_jax.model import corruptions
from dae_jax.model.objectives import Denoising, Objective
from dae_jax.model.registry import CORRUPTIONS
from dae_jax.presets import autoencoder
from dae_jax.presets.data_summary import DataSummary
from dae_jax.presets.layer_builder import corrupt_sample, validate_corruption
from dae_jax.presets.settings import Settings


class Condition(NamedTuple):
    """A pair of a corruption and a noise level.

    Attributes:
        name: The name of the corruption.
        level: The noise level.
        objective: An objective that applies the corruption, without `blank` or `clipped`.
    """

    name: str
    level: float
    objective: Objective

    @property
    def label(self) -> str:
        """The text that follows "@" in the names of this condition's columns."""
        return f"{self.name}:{self.level:g}"


class EvaluationSpec(NamedTuple):
    """The settings with which every run of a sweep is evaluated and selected.

    Attributes:
        protocol: The resolved values of `eval_corruption` and `eval_noise`, keyed by name.
        conditions: The product of those values. The first condition is the primary one.
        tunes_penalty: Whether the probe's penalty is also selected under each condition.
        select_on: The validation metric that selects runs: "loss" or "error".
        calibrate: Whether class probabilities are calibrated on the validation rows.
    """

    protocol: dict[str, Any]
    conditions: tuple[Condition, ...]
    tunes_penalty: bool
    select_on: str
    calibrate: bool


def build_evaluation_spec(
    settings: Settings, data: DataSummary, objective: Objective
) -> EvaluationSpec:
    """Returns the evaluation specification.

    `eval_corruption` defaults to the training corruption. If there is none and a noise level is
    nonzero, it defaults to the preset's corruption for `data`.

    Args:
        settings: The first layer's complete settings.
        data: The summary of the training data.
        objective: The first layer's training objective.

    Raises:
        DaeError: If a condition is repeated, or is invalid for `data` or for the first layer.
    """
    levels, layer = settings.get_values("eval_noise"), objective.layer
    default = settings.get("corruption", objective.noise_model)
    if objective.noise_model is corruptions.none:
        default = autoencoder.get_base_preset(data)["corruption"] if any(levels) else "none"
    requested = settings.get("eval_corruption", default)
    conditions: list[Condition] = []
    for value in as_tuple(requested):
        name = _get_corruption_name(value)
        corruption = corruptions.as_corruption(lookup_option("eval_corruption", value, CORRUPTIONS))
        validate_corruption(settings, ["eval_noise"], corruption, layer, data)
        if not layer.features.gaps and _creates_missing_values(corruption, max(levels), data):
            raise DaeError(
                f"eval_corruption {name} creates missing values, and this model accepts none: use "
                "mask, or train with missing values (--blank=0.2)."
            )
        conditions += [Condition(name, level, Denoising(layer, corruption)) for level in levels]
    labels = [condition.label for condition in conditions]
    if len(set(labels)) < len(labels):
        raise DaeError(
            f"eval_corruption and eval_noise repeat a pair in {', '.join(labels)}: remove the "
            "duplicate, or give each function its own name."
        )
    specified_names = settings.options.keys() & {"eval_corruption", "eval_noise"}
    if specified_names == {"eval_corruption"} and not any(levels):
        raise DaeError(
            "eval_corruption has no effect, since eval_noise defaults to the training noise level, "
            "which is 0: set eval_noise."
        )
    protocol = {"eval_corruption": requested, "eval_noise": settings["eval_noise"]}
    selection = settings["select_on"], settings["calibrate"]
    return EvaluationSpec(protocol, tuple(conditions), bool(specified_names), *selection)


def _get_corruption_name(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not callable(value):
        raise DaeError(f"eval_corruption takes names or functions, not {value!r}.")
    registered_names = (name for name, corruption in CORRUPTIONS.items() if corruption is value)
    return next(registered_names, getattr(value, "__name__", type(value).__name__))


def _creates_missing_values(
    corruption: corruptions.Corruption, level: float, data: DataSummary
) -> bool:
    if any(corruption is builtin for builtin in vars(corruptions).values()):
        return corruption.creates_missing_values
    # A plain function declares nothing, so its output is inspected.
    sample = corrupt_sample(corruption, level, data)
    return corruption.creates_missing_values or bool(np.isnan(sample).any())
