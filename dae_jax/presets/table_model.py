"""The preset for standardised columns: a deep network that predicts per-value distributions."""

import math
from typing import Any, NamedTuple

from dae_jax.model.kernel_head import MAX_LABEL_COUNT
from dae_jax.presets.data_summary import DataSummary


class _SizeClass(NamedTuple):
    """The settings for tables with fewer than `max_row_count` rows.

    `intact_weight` is the loss weight of the values that are not masked. Reconstructing unmasked
    values limits overfitting on a small table, but uses capacity that a large table needs.
    """

    max_row_count: float
    width: int
    depth: int
    ensemble: int
    block_dropout: float
    intact_weight: float
    batch_size: int
    epochs: int


_SIZE_CLASSES = (
    _SizeClass(1200, 64, 1, 4, 0.5, 0.2, 64, 40),
    _SizeClass(6000, 128, 2, 2, 0.3, 0.35, 256, 60),
    _SizeClass(14_000, 128, 2, 2, 0.1, 0.05, 512, 70),
    _SizeClass(math.inf, 128, 2, 1, 0.0, 0.005, 1024, 130),
)
_MIN_STEP_COUNT, _MAX_STEP_COUNT, _FINETUNING_STEP_COUNT = 150, 2400, 800


def is_applicable(data: DataSummary) -> bool:
    """Returns whether `data` has standardised columns, as this preset requires."""
    return data.is_standardised and not data.is_projected


def build_preset(data: DataSummary) -> dict[str, Any]:
    """Returns the table model's defaults for the size of `data`."""
    size_class = next(item for item in _SIZE_CLASSES if data.row_count < item.max_row_count)
    width = size_class.width * (1 if data.column_count <= 100 else 2)
    steps_per_epoch = math.ceil(data.row_count / size_class.batch_size)
    max_epochs = min(size_class.epochs, round(_MAX_STEP_COUNT / steps_per_epoch))
    # The kernel head is more accurate with few labels, and needs no validation labels.
    finetune_epochs = 0
    if data.labelled_row_count > MAX_LABEL_COUNT:
        labelled_step_count = math.ceil(data.labelled_row_count / size_class.batch_size)
        finetune_epochs = max(1, min(100, round(_FINETUNING_STEP_COUNT / labelled_step_count)))
    return {
        "activation": "linear",
        "width": width,
        "hidden": width,
        "depth": size_class.depth,
        "ensemble": size_class.ensemble,
        "block_dropout": size_class.block_dropout,
        "loss": "binned",
        "corruption": "hide",
        "noise": 0.5,
        "blank": 0.0,
        "emphasis": (1, size_class.intact_weight),
        "optimizer": "muon",
        "learning_rate": 0.01,
        "batch_size": size_class.batch_size,
        "epochs": max(math.ceil(_MIN_STEP_COUNT / steps_per_epoch), max_epochs),
        "keep_best": True,
        "finetune_epochs": finetune_epochs,
        "finetune_learning_rate": 0.01,
        "finetune_noise": 0.2,
        "dropout": 0.0,
        "self_training": False,
    }
