"""The default settings of the stacked denoising autoencoder, which other presets extend."""

import math
from collections.abc import Mapping
from typing import Any

from dae_jax.config import AUTO
from dae_jax.model.heads import ClassificationHead
from dae_jax.presets.data_summary import DataSummary

# The settings from the denoising autoencoder papers, for images and for arrays whose columns share
# one scale.
_IMAGE_DEFAULTS = {
    "corruption": "mask", "noise": 0.3, "activation": "sigmoid", "tied": True,
    "finetune_noise": 0.1, "dropout": 0.2,
}  # fmt: skip
# The settings for tables, and for arrays with missing values or mixed scales, in which zero is an
# ordinary value.
_TABLE_DEFAULTS = {
    "corruption": "swap", "noise": 0.05, "activation": "relu", "tied": False,
    "finetune_noise": 0.0, "dropout": 0.2,
}  # fmt: skip
# The settings for inputs that are projected onto principal components. Noise on a few components
# regularises enough without dropout.
_COMPONENT_DEFAULTS = {
    "corruption": "gaussian", "noise": 0.5, "activation": "relu", "tied": True,
    "finetune_noise": 0.6, "dropout": 0.0,
}  # fmt: skip


def compute_epoch_count(row_count: int, batch_size: int) -> int:
    """Returns the default epoch count for `row_count` rows in batches of `batch_size`.

    The result gives about 3,000 steps, or up to 40,000 steps if 20 epochs need more.
    """
    step_count = math.ceil(row_count / batch_size)
    return min(500, max(math.ceil(3000 / step_count), min(20, math.ceil(40_000 / step_count))))


def get_base_preset(data: DataSummary) -> Mapping[str, Any]:
    """Returns the default corruption, activation and regularisation for the type of `data`."""
    if data.is_projected:
        return _COMPONENT_DEFAULTS
    return _TABLE_DEFAULTS if data.is_tabular else _IMAGE_DEFAULTS


def build_preset(data: DataSummary, has_finetuning: bool) -> dict[str, Any]:
    """Returns the default layer and run settings for the training data summarised in `data`.

    The default stack has two layers if `has_finetuning` is true, and otherwise one layer.
    """
    batch_size = 256 if data.row_count >= 20_000 else 128 if data.row_count >= 4000 else 64
    width = 1024 if data.column_count > 128 else 256
    preset = {
        **get_base_preset(data),
        "hidden": (width, width // 2) if has_finetuning else (width,),
        "batch_size": batch_size,
        "epochs": compute_epoch_count(data.row_count, batch_size),
        "optimizer": "adam",
        "ensemble": 1,
        # The denoising autoencoder papers select runs by their classification error rate.
        "select_on": "loss" if data.is_tabular else "error",
        "calibrate": True,
        "weight_decay": 0.0,
        "self_training": is_self_trained(data),
    }
    if data.labelled_row_count:
        row_count = data.self_training_row_count if is_self_trained(data) else None
        preset["finetune_epochs"] = compute_epoch_count(
            row_count or data.labelled_row_count, batch_size
        )
    if is_self_trained(data):
        # Without strong corruption, the network already predicts each row's pseudo-label, so
        # training on the pseudo-label has no effect.
        preset["finetune_noise"] = preset["noise"]
    return preset


def build_first_layer_preset(
    data: DataSummary, task: str | None, has_finetuning: bool
) -> dict[str, Any]:
    """Returns the defaults of `blank` and `clipped`, which apply only to the first layer.

    `blank` is set if `data` is tabular or `task` is "impute". `clipped` is set for other bounded
    inputs with a shared scale, unless `has_finetuning` is true. Projected data gets neither.
    """
    if data.is_projected:
        return {}
    if data.is_tabular:
        return {"blank": 0.2}
    preset: dict[str, Any] = {"blank": 0.2} if task == "impute" else {}
    # Clipping the corrupted inputs improves denoising. Before fine-tuning, however, it raised the
    # classification error on the `rect` dataset from 0.8% to 1.2%.
    if data.has_shared_scale and data.is_bounded and not has_finetuning:
        preset["clipped"] = 0.5
    return preset


def build_dense_preset(data: DataSummary, task: str | None) -> dict[str, Any]:
    """Returns the additional defaults for a dense first layer.

    The result sets `lam` to `AUTO` if `task` is "impute" and `data` describes images of more than
    128 values. Otherwise the result is empty.
    """
    is_image = data.has_shared_scale and not (data.is_sparse or data.has_column_names)
    return {"lam": AUTO} if task == "impute" and is_image and data.column_count > 128 else {}


def is_self_trained(data: DataSummary) -> bool:
    """Returns whether `data` has class labels and also has unlabelled rows."""
    return isinstance(data.head, ClassificationHead) and data.labelled_row_count < data.row_count
