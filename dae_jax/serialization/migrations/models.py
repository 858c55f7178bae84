"""Upgrades stored models of format versions 1 to 3."""

import dataclasses
from typing import Any

import numpy as np

from dae_jax.preprocessing.column_shift import is_year
from dae_jax.tasks.imputation import correction
from dae_jax.tasks.imputation.marginals import Marginals, get_knots
from dae_jax.tasks.imputation.misspellings import MIN_COMMON_COUNT
from dae_jax.tasks.state import RowModel

_LIKELIHOODS = {"sigmoid": "cross_entropy", "linear": "squared"}


def is_v3_or_later(tree: dict[str, Any]) -> bool:
    """Returns whether the stored `tree` has format version 3 or later.

    Raises:
        ValueError: If `tree` has version 3 or later, but lacks the "crc32" checksum.
    """
    if tree["format_version"] >= 3 and "crc32" not in tree:
        raise ValueError("its checksum is missing")
    return tree["format_version"] >= 3


def upgrade_model(tree: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored model `tree` in the current format."""
    tree = tree if is_v3_or_later(tree) else _upgrade_model_to_format_3(tree)
    return tree if tree["format_version"] >= 4 else _upgrade_model_to_format_4(tree)


def _upgrade_model_to_format_4(tree: dict[str, Any]) -> dict[str, Any]:
    if "denoiser" in tree:
        # Before format 4, the `hidden` size of a U-Net did not count its input values.
        (layer,) = tree["layers"]
        layer["architecture"]["hidden"] += layer["features"]["numeric"]
    elif tree["profile"]:
        tree["profile"]["columns"] = _estimate_column_statistics(tree)
    return tree


def _estimate_column_statistics(tree: dict[str, Any]) -> dict[str, np.ndarray] | None:
    """Returns the fields of `ColumnStatistics`, estimated from the stored model `tree`.

    The estimate uses each column's stored minimum, maximum, offset and scale, and assumes 100
    training rows without missing values. The result is None for an array that is not standardised.
    """
    preprocessing, settings = tree["preprocessing"], tree["settings"]
    if preprocessing["scaling"] != "columns" and not preprocessing["columns"]:
        return None
    low, high, mean, scale = (
        np.array(preprocessing[key]) for key in ("low", "high", "offset", "scale")
    )
    # Under other scalings, the offset and the scale are not a column's moments.
    is_standardised = preprocessing["scaling"] == "columns"
    mean, std = (mean, scale) if is_standardised else ((low + high) / 2, (high - low) / 4)
    columns = [column for column in preprocessing["columns"] if not column["left_out"]]
    is_date = [bool(column.get("time")) for column in columns if not column["categories"]]
    has_range = (low < high) & ~np.array(is_date or False)
    margin = 5 * settings["noise"][0] * scale if settings["corruption"] == "gaussian" else 0
    width = len(columns) or len(low)
    limits = np.where(has_range, [low - margin, high + margin], np.nan)
    padding = (0, width - len(low))
    statistics = np.pad([*limits, mean, std], ((0, 0), padding), constant_values=np.nan)
    return dict(zip(("minimum", "maximum", "mean", "std"), statistics, strict=True)) | {
        "observed_count": np.full(width, 100.0),
        "is_trending": np.pad(is_year(np.array([low, high])), padding),
        "missing_fraction": np.zeros(width),
        "novelty_fraction": np.zeros(width),
    }


def _upgrade_model_to_format_3(tree: dict[str, Any]) -> dict[str, Any]:
    preprocessing, settings = tree["preprocessing"], tree["settings"]
    transform = preprocessing.pop("warp", None) or {"power": 1, "axes": None}
    preprocessing["transforms"] = []
    if (power := transform.pop("power")) != 1:
        preprocessing["transforms"].append({"name": "power", "exponent": power})
    if transform["axes"] is not None:
        preprocessing["transforms"].append({"name": "components", **transform})
    for column in preprocessing["columns"]:
        column["style"] = {}
    if settings["corruption"] == "gaussian" and not preprocessing["transforms"]:
        preprocessing["margin"] = 5 * settings["noise"][0]
    return tree | {
        "profile": _estimate_input_statistics(preprocessing),
        "layers": list(map(_upgrade_layer, tree["layers"])),
        "settings": {"architecture": "dense"} | settings,
        "numbers": None,
    }


def _upgrade_layer(stored_layer: dict[str, Any]) -> dict[str, Any]:
    features, architecture = (
        stored_layer["cells"],
        {"name": "own", "own_encoder": stored_layer["encoder"]},
    )
    if not stored_layer["encoder"]:
        architecture = {"name": "dense", "tied": stored_layer["tied"]}
    layout = {key: features[key] for key in ("numeric", "categories")}
    return {
        "features": layout | {"gaps": features["blanks"]},
        "architecture": architecture | {"hidden": stored_layer["hidden"]},
        "likelihood": {"name": _LIKELIHOODS.get(stored_layer["output"], stored_layer["output"])},
        "activation": stored_layer["activation"],
        "batch_norm": stored_layer["batch_norm"],
    }


def _estimate_input_statistics(preprocessing: dict[str, Any]) -> dict[str, Any] | None:
    """Returns input statistics estimated from the training extremes in `preprocessing`."""
    low, high, scale = (np.array(preprocessing[name], float) for name in ("low", "high", "scale"))
    margin, ones = preprocessing.get("margin", 0) * scale, np.ones(len(low))
    max_magnitude = np.maximum(np.abs(low), np.abs(high)) + margin
    if preprocessing["scaling"] == "shared" and len(low):
        signs, lower_limits = None, [max_magnitude.max() / 100, -np.inf]
        upper_limits = [2 * max_magnitude.max(), np.inf]
    elif preprocessing["scaling"] == "columns":
        min_magnitude = np.where(low < high, np.maximum(low - margin, 0) / 2, 0)
        signs, lower_limits = 0 * ones, [0, 0, *min_magnitude]
        upper_limits = [np.inf, np.inf, *np.where(low < high, 2 * max_magnitude, np.inf)]
    else:
        return None
    moments = {"mean": np.array(preprocessing["offset"], float), "spread": scale, "typical": ones}
    return moments | {
        "signs": signs,
        "low": np.array(lower_limits, float),
        "high": np.array(upper_limits),
    }


def add_missing_marginals[M: RowModel](model: M) -> M:
    """Returns `model` with column marginals added, if it is a table model that lacks them.

    Formats 1 to 3 did not store marginals, so they are estimated from the training values or knots
    in the first layer's likelihood. The true frequencies are unknown, so every value gets the count
    `MIN_COMMON_COUNT`. As a result, `denoise` never replaces a known category or binary value.
    """
    if model.marginals or not correction.is_applicable(model):
        return model
    layer = model.layers[0]
    knots, donors = get_knots(layer), layer.likelihood.donors  # type: ignore[attr-defined]
    numeric_values = np.reshape(donors, (len(knots), -1)) if len(donors) else knots
    row_count = max([numeric_values.shape[1], *(2 * size for size in layer.features.categories)])
    columns = [*numeric_values, *map(np.arange, layer.features.categories)]
    sample = np.column_stack([np.resize(column, row_count) for column in columns])
    marginals = Marginals.fit(layer, sample, sample)
    counts = MIN_COMMON_COUNT * np.sign(marginals.counts)
    marginals = marginals._replace(counts=counts, is_estimated=True)
    return dataclasses.replace(model, marginals=marginals)
