"""The scikit-learn estimator for outlier detection."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import OutlierMixin

from dae_jax.config import DETECTOR_SETTINGS, Config
from dae_jax.estimators.base import Estimator, make_params_class
from dae_jax.pipeline import fit_detector
from dae_jax.tasks.outliers import conformal, inference

_DetectorParams: Any = make_params_class(
    exclude=tuple(set(vars(Config())) - set(DETECTOR_SETTINGS)), false_alarms=0.01
)


class DenoisingDetector(OutlierMixin, _DetectorParams, Estimator):
    """Detects outliers in training or new rows, which may have categories and missing values.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(300, 1)) * [1, 2, 3]
        >>> DenoisingDetector().fit(x).predict([[1, 2, 3], [1, -2, 3]]).tolist()
        [1, -1]
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fits the detector on the rows `X`.

        Args:
            X: The training rows, which may contain outliers.
            y: Ignored.

        Returns:
            The fitted estimator.

        Raises:
            DaeError: If `X` is invalid, or `false_alarms` is not between 0 and 1.
        """
        conformal.check_rate("false_alarms", self.false_alarms)
        self.model_ = fit_detector(self._validate_input(X, reset=True), self._build_config())
        return self

    @property
    def offset_(self) -> float:
        """The `score_samples` threshold below which a p-value is at most `false_alarms`."""
        return -inference.get_calibration_scores(self.model_).compute_threshold(self.false_alarms)

    def score_samples(self, X: Any) -> np.ndarray:
        """Computes the negated outlier score of each row of `X`.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.

        Returns:
            One score for each row. Outliers have low scores.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column.
        """
        X = self._validate_input(X)
        return -self.model_.score(X)

    def decision_function(self, X: Any) -> np.ndarray:
        """Computes `score_samples(X) - offset_`.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.

        Returns:
            One value for each row, which is negative for outliers.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Classifies each row of `X` independently, at the false positive rate `false_alarms`.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.

        Returns:
            −1 for each outlier, and 1 for each inlier.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def p_values(self, X: Any) -> np.ndarray:
        """Computes the p-value of the outlier score of each row of `X`.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.

        Returns:
            For each row, the probability that an inlier has at least as high an outlier score.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column.
        """
        X = self._validate_input(X)
        return self.model_.p_values(X)

    def explain(self, X: Any, fdr: float = conformal.FDR, cells: bool = False) -> pd.DataFrame:
        """Marks and explains the outliers in `X`, controlling the false discovery rate.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.
            fdr: The false discovery rate among the rows that are marked as outliers.
            cells: Whether to add, for every input column NAME, its contribution to the score
                (`NAME_share`) and its expected value (`NAME_expected`).

        Returns:
            The table that `dae score` writes, with the columns `score`, `p_value`, `outlier` and
            `reason`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `fdr` is not between 0 and 1, or `X` lacks a column.
        """
        X = self._validate_input(X)
        return self.model_.explain(X, fdr, cells)
