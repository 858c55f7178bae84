"""The preset of `task="denoise"`: a U-Net on patches of images or signals."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dae_jax.backend import hardware
from dae_jax.config import Config, as_tuple
from dae_jax.errors import DaeError, lookup_option
from dae_jax.model import restoration
from dae_jax.model.convolutional import Convolutional
from dae_jax.model.registry import DISTANCES
from dae_jax.presets.layer_settings import complete_distance, replace_auto_lam
from dae_jax.presets.resolved import ResolvedConfig, build_member_grid
from dae_jax.presets.settings import Settings
from dae_jax.signals import clipping
from dae_jax.signals.normalization import IntensityNormalizer
from dae_jax.signals.tiles import Tiles
from dae_jax.training.optimizers import OPTIMIZERS, convolutional_muon
from dae_jax.training.specs import LayerSpec, RunSpec

_SUPPORTED_SETTINGS = (
    "task", "architecture", "sigma", "noisy", "layout", "width", "depth", "lam", "distance",
    "stop_gradient", "optimizer", "learning_rate", "epochs", "keep_best", "batch_size", "seeds",
    "seed", "precision", "ignore", "decimal",
)  # fmt: skip
# These two dicts are keyed by the number of spatial axes.
_PIXELS_PER_STEP = {1: 6144, 2: 18_432}
_MAX_STEP_COUNTS = {1: 4000, 2: 11_000}
_MIN_STEP_COUNT = 500
# The target number of training passes over each pixel, keyed by the type of supervision. It is
# lower for noisy inputs, because the network overfits noise that is fixed in the data.
_MAX_PASS_COUNTS = {"clean": 300, "pairs": 150, "noisy": 150}


def is_requested(config: Config) -> bool:
    """Returns whether `config` has a setting that applies only to image or signal denoising."""
    has_option = any((config.sigma, config.noisy, config.layout))
    return config.task == "denoise" or config.architecture == "conv" or has_option


def validate_config(config: Config, has_targets: bool) -> None:
    """Validates `config` for image or signal denoising, before any data is read.

    `has_targets` is true if the user supplied a target for each noisy input.

    Raises:
        DaeError: If an option does not apply to denoising, or conflicts with another.
    """
    for name in config.list_changed_settings():
        if name not in _SUPPORTED_SETTINGS:
            advice = "give sigma, in the data's own units" if name == "noise" else "drop it"
            raise DaeError(
                f"{name} has no effect on denoising images or signals (--architecture=conv): "
                f"{advice}."
            )
    lookup_option("task for images or signals", config.task or "denoise", {"denoise": None})
    lookup_option("architecture for this task", config.architecture or "conv", {"conv": None})
    settings = Settings.from_config(config).add_defaults(lam=math.inf)
    if has_targets:
        settings.disable(("sigma", "noisy"), "with targets")
    if config.noisy and len(as_tuple(config.sigma)) > 1:
        raise DaeError("Noisy data has one sigma: give one value, or none to have it estimated.")
    if config.epochs == 0:
        raise DaeError("A denoiser needs training: set epochs above 0.")
    if complete_distance(settings, "normalized").get("distance") in ("kl", "cross_entropy"):
        raise DaeError("That distance needs sigmoid units: use normalized.")


def resolve_config(
    config: Config,
    supervision: str,
    tiles: Tiles,
    normalizer: IntensityNormalizer,
    stored_defaults: Mapping[str, Any],
) -> ResolvedConfig:
    """Returns the specification for training a denoiser.

    Args:
        config: The user's training configuration.
        supervision: The type of the training data: "clean", "pairs" or "noisy".
        tiles: The tiles that were extracted from the images or signals.
        normalizer: The intensity normalizer that was fitted to `tiles`.
        stored_defaults: The defaults of the run that is being resumed, if any.
    """
    supported_defaults = {
        name: value for name, value in stored_defaults.items() if name in _SUPPORTED_SETTINGS
    }
    settings = Settings.from_config(config).add_defaults(**supported_defaults)
    settings = replace_auto_lam(settings.add_defaults(**_build_preset(supervision, tiles)), 1.0)
    # The Muon optimizer moves the weights by the learning rate at each step, so a longer run needs
    # a lower learning rate.
    step_count = math.ceil(len(tiles.train) / settings["batch_size"]) * settings["epochs"]
    relative_length = step_count / 1500
    learning_rate = min(0.012, 0.0018 / min(relative_length, relative_length**0.4))
    settings = settings.add_defaults(learning_rate=float(f"{learning_rate:.2g}"))
    if set(settings.get_values("lam")) != {math.inf}:
        settings = settings.add_defaults(distance="normalized")

    architecture = Convolutional(0, settings["width"], settings["depth"])
    shape = (*(tiles.patch_size,) * (tiles.train.ndim - 2), len(normalizer.offset))
    matmul_precision = hardware.select_matmul_precision(
        config.precision, 36 * architecture.width**2
    )
    arguments: dict[str, Any] = {
        "layer": architecture.build_layer(shape, matmul_precision),
        "tile_shape": tiles.train.shape[1:],
        "distance": lookup_option("distance", settings.get("distance"), DISTANCES),
        "stop_gradient": settings.get("stop_gradient", False),
    }
    objective = _build_objective(bool(config.sigma), supervision, tiles, normalizer, arguments)
    optimizers = OPTIMIZERS | {"muon": convolutional_muon}
    optimizer = lookup_option("optimizer", settings["optimizer"], optimizers)
    layer = LayerSpec(objective, optimizer, settings["epochs"], {}, settings["keep_best"])
    noise_levels = as_tuple(config.sigma) if supervision == "clean" and config.sigma else (1.0,)
    swept_values = settings.get_values("lam"), noise_levels, settings.get_values("learning_rate")
    spec = RunSpec((layer,), build_member_grid(config, swept_values), settings["batch_size"], None)
    return ResolvedConfig(spec, (settings.to_config(),))


def _build_preset(supervision: str, tiles: Tiles) -> dict[str, Any]:
    axis_count = tiles.train.ndim - 2
    pixels_per_step = _PIXELS_PER_STEP[axis_count]
    batch_size = min(64, round(pixels_per_step / tiles.patch_size**axis_count))
    step_count = _MAX_PASS_COUNTS[supervision] * tiles.pixel_count / pixels_per_step
    step_count = np.clip(step_count, _MIN_STEP_COUNT, _MAX_STEP_COUNTS[axis_count])
    return {
        "task": "denoise",
        "architecture": "conv",
        "width": 48,
        "depth": 1,
        "lam": math.inf,
        "optimizer": "muon",
        "keep_best": supervision != "clean",
        "batch_size": batch_size,
        "epochs": max(1, round(step_count / math.ceil(len(tiles.train) / batch_size))),
    }


def _build_objective(
    has_sigma: bool,
    supervision: str,
    tiles: Tiles,
    normalizer: IntensityNormalizer,
    arguments: dict[str, Any],
) -> restoration.Restoration:
    if supervision != "clean":
        noise_std = tuple((normalizer.noise / normalizer.scale).tolist())
        if supervision == "pairs":
            return restoration.FromPairs(**arguments, noise_std=noise_std)
        slopes = normalizer.variance_slope * normalizer.scale
        variance_slope = tuple(slopes.tolist()) if normalizer.variance_slope.any() else ()
        noisy_objective = restoration.FromNoisy(
            **arguments, noise_std=noise_std, variance_slope=variance_slope
        )
        # The limits use the dtype of the tiles, so that they are rounded like the clipped values.
        limits = clipping.find_clipping_limits(tiles.train).astype(tiles.train.dtype)
        return _add_clipping_limits(noisy_objective, limits, normalizer)
    unit_std = 1 / normalizer.scale if has_sigma else np.ones_like(normalizer.scale)
    # The noise level of a frame that is no larger than a patch cannot be estimated.
    is_large = tiles.train[0, ..., 0].size > _PIXELS_PER_STEP[tiles.train.ndim - 2] // 8
    clean_objective = restoration.FromClean(
        **arguments,
        noise_std=tuple(unit_std.tolist()),
        min_noise_fraction=1.0 if has_sigma else restoration.MIN_NOISE_LEVEL,
        normalizes_noise_level=not has_sigma and is_large,
    )
    if tiles.data_range is None:
        return clean_objective
    limits = np.outer([0.0, tiles.data_range], np.ones_like(unit_std))
    return _add_clipping_limits(clean_objective, limits, normalizer)


def _add_clipping_limits(
    objective: restoration.Restoration, limits: np.ndarray, normalizer: IntensityNormalizer
) -> restoration.Restoration:
    """Returns a copy of `objective` whose `clip_limits` are `limits`, scaled by `normalizer`.

    `limits` is a [2, channels] array of lower and upper limits in the data's units. If no limit is
    finite, `objective` is returned unchanged.
    """
    if not (is_finite := np.isfinite(limits)).any():
        return objective
    limits = np.where(is_finite, normalizer.apply(np.where(is_finite, limits, 0)), limits)
    return dataclasses.replace(objective, clip_limits=tuple(map(tuple, limits.tolist())))
