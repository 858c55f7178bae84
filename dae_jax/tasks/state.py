"""The state of a trained model, on which the task packages operate."""

import dataclasses
from typing import Any

import numpy as np

from dae_jax.backend.mapping import Layers, RowFunction, map_rows
from dae_jax.errors import DaeError
from dae_jax.io.dataset import validate_rows
from dae_jax.io.rows import Rows
from dae_jax.model.architectures import Params
from dae_jax.preprocessing.input_check import check_inputs
from dae_jax.preprocessing.input_statistics import InputStatistics
from dae_jax.preprocessing.labels import ClassLabelEncoder, LabelEncoder
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.signals.preprocessor import SignalPreprocessor
from dae_jax.tasks.imputation.marginals import Marginals
from dae_jax.tasks.outliers.conformal import CalibrationScores
from dae_jax.tasks.outliers.detector import Detector


@dataclasses.dataclass(frozen=True, eq=False)
class ModelState[P]:
    """The fields of `Model`, which adds the public methods and documents the fields."""

    preprocessor: P
    layers: Layers
    params: Params
    label_encoder: LabelEncoder | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    input_statistics: InputStatistics | None = None
    detector: Detector | None = None
    calibration_scores: CalibrationScores | None = None
    marginals: Marginals | None = None

    @property
    def classes(self) -> np.ndarray | None:
        """The class labels in the column order of `predict_proba`; None for a non-classifier."""
        return (
            self.label_encoder.classes
            if isinstance(self.label_encoder, ClassLabelEncoder)
            else None
        )

    @property
    def is_restoration(self) -> bool:
        """Whether the model denoises images or signals of any size, and does nothing else."""
        return isinstance(self.preprocessor, SignalPreprocessor)

    def apply(self, function: RowFunction, rows: Rows) -> np.ndarray:
        """Returns `function(layers, params, x)` for the preprocessed `rows`, computed in chunks."""
        return map_rows(function, self.layers, self.params, rows)


RowModel = ModelState[Preprocessor]
SignalModel = ModelState[SignalPreprocessor]


def require_row_model(model: ModelState[Any]) -> None:
    """Raises `DaeError` if `model` only denoises images or signals."""
    if model.is_restoration:
        raise DaeError("This model was trained on images or signals, and can only denoise.")


def require_network(model: ModelState[Any]) -> None:
    """Raises `DaeError` if `model` is an image or signal denoiser, or has no layers."""
    require_row_model(model)
    if not model.layers:
        raise DaeError("This model is a detector, and only scores: train one with dae train.")


def validate_inputs(model: RowModel, x: Any, override_advice: str) -> None:
    """Raises `DaeError` if the rows `x` are out of the training distribution of `model`.

    The error message ends with `override_advice`, which states how to disable the check.
    """
    if model.input_statistics is not None:
        advice = f". If they are meant to be, {override_advice}"
        check_inputs(model.preprocessor, model.input_statistics, x, "These rows", advice)


def preprocess_rows(model: RowModel, x: Any) -> Rows:
    """Returns the first layer's inputs for `x`, after validating `model` and `x`."""
    require_network(model)
    x = validate_rows(x)
    rows = model.preprocessor.rows(x)
    validate_inputs(model, x, "use model.unchecked()")
    return rows
