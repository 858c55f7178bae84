"""Scores a user's rows, attributes each score to their values, and gives the expected values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.io.dataset import validate_rows
from dae_jax.io.rows import Rows
from dae_jax.model.features import FeatureSpec
from dae_jax.preprocessing.preprocessor import UNSEEN_CATEGORY
from dae_jax.preprocessing.write_back import build_frame
from dae_jax.tables.columns import Column
from dae_jax.tasks import forward
from dae_jax.tasks.outliers import conformal
from dae_jax.tasks.representation.inference import reconstruct_scaled_rows
from dae_jax.tasks.state import RowModel, require_row_model

NO_CALIBRATION_MESSAGE = (
    "This model holds no scores of held-out rows, which p-values need: train it again, with "
    "valid_size above 0."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    """Scores rows by a model's detector, or by its network if it has none.

    Attributes:
        model: The trained model.
        rows: The scaled, unclipped values of the rows.
    """

    model: RowModel
    rows: Rows

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """The outlier score of each row."""
        if detector := self.model.detector:
            return self._map_chunks(detector.compute_scores)
        return self._map_chunks(lambda values: self._compute_errors(values).sum(1))

    @property
    def column_names(self) -> list[str]:
        """The names of the scored columns; `column_1`, `column_2` and so on for an array."""
        preprocessor = self.model.preprocessor
        names = [column.name for column in preprocessor.input_columns]
        return names or [f"column_{index + 1}" for index in range(preprocessor.width)]

    def compute_contributions(self) -> np.ndarray:
        """Returns [rows, columns] contributions that sum to each row's score."""
        attributions = self._map_chunks(self._compute_attributions)
        # If no change would lower the score, the observed values contribute equally.
        attributions += 1e-12 * ~self._map_chunks(np.isnan)
        return attributions * (self.scores / attributions.sum(1).clip(1e-30))[:, None]

    def find_reasons(self) -> np.ndarray:
        """Returns the name of the column that contributes most to each row's score.

        The name is None for a row whose values are all missing.
        """

        def find_top_column(values: np.ndarray) -> np.ndarray:
            attributions = np.where(np.isnan(values), -1, self._compute_attributions(values))
            return np.where(attributions.max(1) < 0, -1, attributions.argmax(1))

        return np.array([*self.column_names, None], object)[self._map_chunks(find_top_column)]

    def compute_expected_values(self) -> pd.DataFrame:
        """Returns the expected value of every column, in the original units."""
        detector, preprocessor = self.model.detector, self.model.preprocessor
        predict_fn = detector.compute_expected_values if detector else self._predict_values
        columns = preprocessor.columns or tuple(map(Column, self.column_names))
        preprocessor = dataclasses.replace(preprocessor, transforms=(), columns=columns)
        raw_values = preprocessor.unscale_and_clip(self._map_chunks(predict_fn))
        return build_frame(raw_values, preprocessor)

    def build_column_table(self) -> pd.DataFrame:
        """Returns a frame with two columns for each input column NAME, in the table's order.

        `NAME_share` is the column's contribution to the score, and `NAME_expected` is its expected
        value.
        """
        contributions = pd.DataFrame(self.compute_contributions(), columns=self.column_names)
        expected_values, columns = self.compute_expected_values(), {}
        for name in expected_values:
            columns[f"{name}_share"] = contributions[name].astype(np.float32)
            columns[f"{name}_expected"] = expected_values[name]
        return pd.DataFrame(columns)

    @property
    def _features(self) -> FeatureSpec:
        preprocessor = self.model.preprocessor
        return FeatureSpec(len(preprocessor.offset), preprocessor.category_counts, gaps=True)

    def _map_chunks(self, function: Callable[[np.ndarray], Any]) -> np.ndarray:
        return np.concatenate([function(values) for values in self.rows.iter_chunks()])

    def _compute_attributions(self, values: np.ndarray) -> np.ndarray:
        detector = self.model.detector
        return detector.compute_attributions(values) if detector else self._compute_errors(values)

    def _predict_values(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self._features.collapse_features(self._reconstruct_values(values)))

    def _reconstruct_values(self, values: np.ndarray) -> np.ndarray:
        """Returns the first layer's reconstruction of `values`, as expanded features."""
        model, inputs = self.model, self.model.preprocessor.clip_scaled_values(values)
        if model.preprocessor.transforms:
            return reconstruct_scaled_rows(model, inputs)
        return model.apply(forward.reconstruct_for_scoring, Rows.from_array(inputs))

    def _compute_errors(self, values: np.ndarray) -> np.ndarray:
        """Returns the squared reconstruction error plus the squared clipping error of `values`."""
        features, inputs = self._features, self.model.preprocessor.clip_scaled_values(values)
        numeric_count = features.numeric
        residuals = self._reconstruct_values(values) - features.expand_values(inputs, np)
        column_starts = np.unique(features.feature_columns, return_index=True)[1]
        errors = np.add.reduceat(np.square(residuals), column_starts, axis=1)
        clipping_errors = np.square(values - inputs, dtype=float)
        # Two one-hot vectors are at squared distance 2.
        clipping_errors[:, numeric_count:] = 2 * (values[:, numeric_count:] == UNSEEN_CATEGORY)
        errors = np.where(np.isnan(inputs), 0, errors)
        errors = errors + np.where(np.isnan(values), 0, clipping_errors)
        if (marginals := self.model.marginals) and not marginals.is_estimated:
            errors[:, :numeric_count] *= marginals.tails.compute_weights(values[:, :numeric_count])
        return errors


def create_scorer(model: RowModel, x: Any) -> Scorer:
    """Returns `model`'s scorer for the rows `x`, without the distribution-shift check."""
    require_row_model(model)
    return Scorer(model, model.preprocessor.make_unclipped_rows(validate_rows(x)))


def get_calibration_scores(model: RowModel) -> conformal.CalibrationScores:
    """Returns the calibration scores of `model`; raises `DaeError` if it has none."""
    require_row_model(model)
    if model.calibration_scores is None:
        raise DaeError(NO_CALIBRATION_MESSAGE)
    return model.calibration_scores


def build_outlier_table(model: RowModel, scores: np.ndarray, fdr: float) -> pd.DataFrame:
    """Returns a frame with the columns `score`, `p_value` and `outlier` for `scores`.

    `outlier` marks the rows that are significant at the false discovery rate `fdr`. `p_value` and
    `outlier` are null if `model` has no calibration scores.
    """
    conformal.check_rate("fdr", fdr)
    if model.calibration_scores is None:
        nulls = pd.array(np.full(len(scores), None), "boolean")
        return pd.DataFrame({"score": scores, "p_value": np.nan, "outlier": nulls})
    p_values = model.calibration_scores.compute_p_values(scores)
    is_outlier = conformal.find_discoveries(p_values, fdr)
    return pd.DataFrame({"score": scores, "p_value": p_values, "outlier": is_outlier})


def explain_rows(model: RowModel, x: Any, fdr: float, include_columns: bool) -> pd.DataFrame:
    """Returns a frame with the `score`, `p_value`, `outlier` and `reason` of each row of `x`.

    `model` computes the scores, and `fdr` is the false discovery rate of `outlier`. `reason` names
    the column that contributes most to the score. If `include_columns` is true, the frame also has
    each column's contribution and expected value.
    """
    scorer = create_scorer(model, x)
    table = build_outlier_table(model, scorer.scores, fdr).assign(reason=scorer.find_reasons())
    table = table.join(scorer.build_column_table()) if include_columns else table
    return table.set_axis(x.index) if isinstance(x, pd.DataFrame) else table


def compute_score_map(model: RowModel, x: Any) -> np.ndarray:
    """Returns each pixel's contribution to its image's score under `model`, in the shape of `x`."""
    scorer = create_scorer(model, x := validate_rows(x))
    if model.preprocessor.columns:
        raise DaeError("A table's contributions go by column name: ask for its cells, not a map.")
    return scorer.compute_contributions().astype(np.float32).reshape(x.shape)
