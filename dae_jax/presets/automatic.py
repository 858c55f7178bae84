"""Computes the defaults that depend on other settings: learning rates, `distance` and `lam`."""

import math

import numpy as np

from dae_jax.errors import DaeError
from dae_jax.model.registry import DISTANCES
from dae_jax.presets.components import is_component
from dae_jax.presets.data_summary import DataSummary
from dae_jax.presets.settings import Settings

# Adam saturates sigmoid units over a long run at a high learning rate. On MNIST, a rate of 0.1 is
# harmless for 2,000 steps, and saturates five sixths of the units in 20,000 steps.
_MAX_RATE_TIMES_STEPS = 200
# One Adam step can change a unit's pre-activation by the learning rate times the sum of an input
# row, which is 5 on MNIST at a rate of 0.05. Bright images have several times that sum and saturate
# nearly all units. Images whose pixel std is below `_FULL_CONTRAST` also saturate units.
_MAX_RATE_TIMES_ROW_SUM, _FULL_CONTRAST = 6, 0.17


def compute_learning_rate(settings: Settings, data: DataSummary, is_first_layer: bool) -> float:
    """Returns a pretraining learning rate that does not saturate the units of a layer.

    The rate depends on the layer's `settings` and on the row count of `data`. If `is_first_layer`
    is true, the rate of a tied sigmoid layer also depends on a sample of `data`.
    """
    step_count = math.ceil(data.row_count / settings["batch_size"]) * max(1, settings["epochs"])
    rate = 0.003
    if settings["activation"] == settings.get("output") == "sigmoid" and settings["tied"]:
        # Sigmoid units under cross-entropy need large steps to reach large weights.
        max_rate = min(0.05, _compute_max_rate(data.get_sample())) if is_first_layer else 0.01
        # Large steps saturate a wide layer if the run is too short to warm up.
        rate = min(max_rate, max(rate, 0.4 * step_count / max(settings.get_values("hidden"))))
    return float(f"{min(rate, _MAX_RATE_TIMES_STEPS / step_count):.2g}")


def select_finetune_learning_rate(settings: Settings) -> float:
    """Returns the fine-tuning learning rate for the activation in `settings`."""
    return 0.01 if settings["activation"] == "sigmoid" else 0.003


def select_distance(settings: Settings) -> str:
    """Returns the name of the default distance between the codes of clean and corrupted inputs.

    The name is "kl" if `settings` has sigmoid units, tied weights and no batch normalisation, and
    otherwise "normalized". Only under those settings is the KL distance defined and not minimised
    by shrinking the encoder's weights.
    """
    is_tied_sigmoid = settings["activation"] == "sigmoid" and settings["tied"]
    return "kl" if is_tied_sigmoid and not settings["batch_norm"] else "normalized"


def select_lam(settings: Settings, data: DataSummary) -> float:
    """Returns the number that replaces `lam=auto`, for the distance or method in `settings`.

    The value reduces the `code_shift` metric by about one third. For the "normalized" distance, the
    value is inversely proportional to the input width of `data`.

    Raises:
        DaeError: If the distance is a custom function.
    """
    if (distance := settings.get("distance")) is None:
        return 60.0 if settings["method"] == "ladder" else 10.0
    # The "normalized" distance is not a sum over units, unlike the other distances. The
    # reconstruction loss is a sum over inputs, so this value depends on the input width.
    lam_by_distance = {"normalized": float(f"{24 / data.features.width:.2g}")}
    # The "cross_entropy" distance saturates the units if `lam` is below the value here.
    lam_by_distance |= {"kl": 1.0, "cross_entropy": 30.0, "squared": 0.3}
    for name, lam in lam_by_distance.items():
        if is_component(distance, name, DISTANCES):
            return lam
    raise DaeError("lam=auto supports only the library's distances: set lam to a number.")


def _compute_max_rate(inputs: np.ndarray) -> float:
    """Returns the highest learning rate at which `inputs` do not saturate sigmoid units."""
    observed_values = np.ma.masked_invalid(inputs)
    row_sum = max(1, observed_values.sum(1).mean())
    contrast = np.sqrt(observed_values.var(0).mean())
    return _MAX_RATE_TIMES_ROW_SUM / row_sum * np.clip(contrast / _FULL_CONTRAST, 0.2, 1)
