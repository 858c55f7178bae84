"""The scikit-learn estimators for classification and regression on partly labelled rows."""

import zlib
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_consistent_length
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from dae_jax.errors import DaeError
from dae_jax.estimators.base import DENOISER_PARAMS, Estimator, make_params_class
from dae_jax.io.dataset import Dataset, Split
from dae_jax.io.rows import Rows

_MAX_REPEATED_ROWS = 10_000
_ClassifierParams: Any = make_params_class(
    exclude=("label_kind", *DENOISER_PARAMS), finetune_epochs=None, warm_start=False
)
_RegressorParams: Any = make_params_class(
    exclude=("label_kind", "self_training", "select_on", "calibrate", *DENOISER_PARAMS),
    finetune_epochs=None,
    warm_start=False,
)


def _validate_labels(y: Any) -> np.ndarray:
    return column_or_1d(pd.Series(y) if isinstance(y, list) and np.ndim(y) == 1 else y, warn=True)


def _expand_weights(split: Split) -> Split:
    """Replaces the integer weights of `split` with repeated rows, as scikit-learn defines them.

    The rows are sorted into a canonical order, because the fit depends on their order. A table with
    named or non-numeric columns is not changed, because repeating or sorting its rows would prevent
    the detection of index and identifier columns.

    Returns:
        An unweighted split; or `split` itself if it is such a table, has fractional weights, or has
        more than `_MAX_REPEATED_ROWS` rows before or after repetition.
    """
    x, repeat_counts = split.x, np.ones(len(split)) if split.weights is None else split.weights
    if (repeat_counts % 1).any() or max(repeat_counts.sum(), len(split)) > _MAX_REPEATED_ROWS:
        return split
    if isinstance(x, pd.DataFrame):
        if not isinstance(x.columns, pd.RangeIndex) or x.to_numpy().dtype.kind not in "iuf":
            return split
        x = x.to_numpy()
    # scikit-learn's check_sample_weight_equivalence_on_dense_data and _on_sparse_data shuffle the
    # weighted rows but not the repeated ones, and a row's noise depends on its index. Both checks
    # therefore fail without this sort.
    chunks = Rows(x, np.arange(len(split))).iter_chunks()
    checksums = [zlib.crc32(row.astype(float)) for chunk in chunks for row in chunk]
    row_order = np.lexsort([pd.factorize(split.y, sort=True)[0], checksums])
    indices = np.repeat(row_order, repeat_counts[row_order].astype(int))
    return Split(split.x.iloc[indices] if split.x is not x else x[indices], split.y[indices])


class _SupervisedEstimator(Estimator):
    def predict(self, X: Any) -> np.ndarray:
        """Predicts the most probable class, or the expected target, of each row.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.

        Returns:
            For each row, an element of `classes_`, or a number in the units of `y`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column, or is outside the training distribution.
        """
        X = self._validate_input(X)
        return self.model_.predict(X)

    def _fit_supervised(self, X: Any, y: Any, sample_weight: Any, label_type: str) -> Self:
        if y is None:
            raise DaeError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        split = Split(self._validate_input(X, reset=True), _validate_labels(y), sample_weight)
        if label_type == "classes":
            check_classification_targets(np.array(split.y[~pd.isna(split.y)].tolist()))
        return self._fit_model(Dataset(_expand_weights(split)), label_kind=label_type)

    def _compute_metric(self, metric: Any, X: Any, y: Any, sample_weight: Any) -> float:
        y, predictions = _validate_labels(y), self.predict(X)
        check_consistent_length(y, predictions)
        labelled_mask = ~pd.isna(y)
        weights = None if sample_weight is None else np.asarray(sample_weight)[labelled_mask]
        return metric(y[labelled_mask].tolist(), predictions[labelled_mask], sample_weight=weights)


class DenoisingClassifier(ClassifierMixin, _ClassifierParams, _SupervisedEstimator):
    """A classifier that pretrains on all rows, then fine-tunes on rows whose label is not missing.

    Examples:
        >>> x, y = [[0.0], [1.0], [2.0], [3.0]] * 20, ["low", None, None, "high"] * 20
        >>> classifier = DenoisingClassifier(architecture="dense", hidden=16)
        >>> classifier.fit(x, y).predict([[2.9]]).tolist()
        ['high']
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains the classifier.

        Args:
            X: An array, a sparse matrix or a table. It may have missing values and categories.
            y: The class of each row, or None or NaN for an unlabelled row.
            sample_weight: The weight of each row, or None for equal weights.

        Returns:
            The fitted estimator.

        Raises:
            DaeError: If the data or a parameter is invalid, or every run diverges.
        """
        return self._fit_supervised(X, y, sample_weight, "classes")

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, in the column order of `predict_proba`."""
        check_is_fitted(self)
        return np.asarray(self.model_.classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Computes class probabilities.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.

        Returns:
            A [rows, classes] array, in the order of `classes_`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column, or is outside the training distribution.
        """
        X = self._validate_input(X)
        return self.model_.predict_proba(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Computes the accuracy on the labelled rows.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.
            y: The class of each row. Rows with None or NaN are ignored.
            sample_weight: The weight of each row, or None for equal weights.

        Returns:
            The weighted fraction of correct predictions.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column, or is outside the training distribution.
        """
        return self._compute_metric(accuracy_score, X, y, sample_weight)


class DenoisingRegressor(RegressorMixin, _RegressorParams, _SupervisedEstimator):
    """A regressor that pretrains on all rows, then fine-tunes on the rows whose target is not NaN.

    Examples:
        >>> x, y = [[0.0], [1.0], [2.0], [3.0]] * 20, [10, 20, 30, np.nan] * 20
        >>> regressor = DenoisingRegressor(architecture="dense", hidden=16)
        >>> regressor.fit(x, y).predict([[1.0]]).round(-1).tolist()
        [20.0]
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains the regressor.

        Args:
            X: An array, a sparse matrix or a table. It may have missing values and categories.
            y: The target of each row, or NaN for an unlabelled row.
            sample_weight: The weight of each row, or None for equal weights.

        Returns:
            The fitted estimator.

        Raises:
            DaeError: If the data or a parameter is invalid, or every run diverges.
        """
        return self._fit_supervised(X, y, sample_weight, "numbers")

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Computes the coefficient of determination on the labelled rows.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.
            y: The target of each row. Rows with NaN are ignored.
            sample_weight: The weight of each row, or None for equal weights.

        Returns:
            The weighted R².

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column, or is outside the training distribution.
        """
        return self._compute_metric(r2_score, X, y, sample_weight)
