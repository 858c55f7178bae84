"""The preset of the ladder network, which is the default for images with few labels."""

import math
from typing import Any

from dae_jax.model.heads import ClassificationHead
from dae_jax.presets.data_summary import DataSummary

# The weight of the supervised loss relative to the denoising loss.
SUPERVISED_WEIGHT = 0.3
_MAX_EPOCHS, _MIN_STEP_COUNT, _MAX_STEP_COUNT = 60, 1500, 12_000


def is_applicable(data: DataSummary) -> bool:
    """Returns whether the ladder network is the default for the training data in `data`.

    The data must be images or principal components. It must have class labels for at least one row
    and for fewer than half of the rows.
    """
    is_image = data.has_shared_scale and not (data.is_tabular or data.is_sparse)
    return (
        isinstance(data.head, ClassificationHead)
        and 0 < 2 * data.labelled_row_count < data.row_count
        and (data.is_projected or is_image)
    )


def build_preset(data: DataSummary) -> dict[str, Any]:
    """Returns the ladder network's default settings for the training data in `data`."""
    batch_size = 256 if data.row_count >= 4000 else 128
    steps_per_epoch = math.ceil((data.self_training_row_count or data.row_count) / batch_size)
    max_epochs = min(_MAX_EPOCHS, round(_MAX_STEP_COUNT / steps_per_epoch))
    return {
        "method": "ladder",
        "optimizer": "adamw",
        "learning_rate": 0.01,
        "batch_size": batch_size,
        "epochs": max(math.ceil(_MIN_STEP_COUNT / steps_per_epoch), max_epochs),
        "corruption": "swap" if data.features.categories else "gaussian",
        "noise": 0.5 if data.is_projected else 0.3,
        "finetune_epochs": 0,
    }
