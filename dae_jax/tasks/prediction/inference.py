"""Predicts the labels of a user's rows."""

from typing import Any

import numpy as np

from dae_jax.errors import DaeError
from dae_jax.preprocessing.labels import LabelEncoder
from dae_jax.tasks import forward
from dae_jax.tasks.state import RowModel, preprocess_rows, require_row_model


def predict_labels(model: RowModel, x: Any) -> np.ndarray:
    """Returns the label that `model` predicts for each row of `x`, in its original encoding."""
    return get_label_encoder(model).decode_predictions(_compute_predictions(model, x))


def predict_probabilities(model: RowModel, x: Any) -> np.ndarray:
    """Returns `model`'s class probabilities for `x`; raises `DaeError` for numeric labels."""
    if model.label_encoder is not None and model.classes is None:
        raise DaeError("This model's labels are numbers, which have no classes: use predict.")
    return _compute_predictions(model, x)


def _compute_predictions(model: RowModel, x: Any) -> np.ndarray:
    function = forward.make_predict_fn(get_label_encoder(model).head)
    return model.apply(function, preprocess_rows(model, x))


def get_label_encoder(model: RowModel) -> LabelEncoder:
    """Returns the label encoder of `model`; raises `DaeError` if it has none."""
    require_row_model(model)
    if model.label_encoder is None:
        raise DaeError("This model was trained without labels: train with them to predict.")
    return model.label_encoder
