"""The scikit-learn estimators for feature learning, denoising and imputation."""

import functools
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassNamePrefixFeaturesOutMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from dae_jax.config import Config
from dae_jax.datasets.loading import is_image_source
from dae_jax.errors import DaeError
from dae_jax.estimators.base import DENOISER_PARAMS, SUPERVISED_PARAMS, Estimator, make_params_class
from dae_jax.estimators.feature_order import get_output_container, order_columns
from dae_jax.io.dataset import Dataset, Split, validate_rows
from dae_jax.jobs.job import select_task
from dae_jax.tables import arrow
from dae_jax.tasks.imputation.masked_evaluation import compute_masked_errors
from dae_jax.tasks.representation.inference import reconstruct_scaled_rows
from dae_jax.tasks.restoration.task import RestorationTask

_TASK_SETTINGS = ("task", "architecture", *DENOISER_PARAMS)
_AutoencoderParams: Any = make_params_class(SUPERVISED_PARAMS, warm_start=False)
_ImputerParams: Any = make_params_class(
    SUPERVISED_PARAMS + DENOISER_PARAMS, task="impute", warm_start=False
)


def _is_paired_target(x: Any, y: Any, is_restoration: bool) -> bool:
    """Returns whether `y` contains denoising targets for `x`, rather than labels or `x` itself."""
    if y is None or y is x:
        return False
    if is_image_source(x) or is_image_source(y):
        return True
    x_shape, y_shape = (
        (len(a), *np.shape(a[0])) if isinstance(a, list | tuple) and a else getattr(a, "shape", ())
        for a in (x, y)
    )
    if len(y_shape) > 1:
        return is_restoration or x_shape == y_shape
    return is_restoration and len(y_shape) == 1 and x_shape == y_shape


class DenoisingAutoencoder(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, _AutoencoderParams, Estimator
):
    """Learns features, imputation and outlier scores from unlabelled arrays or tables.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(50, 4))
        >>> DenoisingAutoencoder(architecture="dense", hidden=3, epochs=2).fit_transform(x).shape
        (50, 3)
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Trains the autoencoder.

        Args:
            X: An array, a sparse matrix or a table. It may have missing values and categories.
            y: Cleaner copies of the images or signals `X`, in the same shape, as targets for a
                denoiser. Any other value is ignored.

        Returns:
            The fitted estimator.

        Raises:
            DaeError: If the data or a parameter is invalid, or every run diverges.
        """
        config = Config(**{name: getattr(self, name) for name in _TASK_SETTINGS})
        is_restoration = select_task(X, config) is RestorationTask
        targets = y if _is_paired_target(X, y, is_restoration) else None
        if not is_restoration and targets is None:
            return self._fit_model(Dataset(Split(self._validate_input(X, reset=True))))
        rows = validate_rows(X) if arrow.is_arrow_table(X) else X
        validate_data(self, rows, skip_check_array=True)
        # In scikit-learn, each row of a matrix is an example.
        is_wide_matrix = isinstance(X, np.ndarray) and X.ndim == 2 and X.shape[1] > 8
        default_layout = "signals" if is_wide_matrix and targets is not None else None
        return self._fit_model(X, targets, layout=self.layout or default_layout)

    def denoise(self, X: Any) -> Any:
        """Removes noise from `X`.

        Args:
            X: The rows to denoise, or images or signals of any size for a model trained on those.

        Returns:
            The denoised data, in the container type and the units of `X`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column, or is outside the training distribution.
        """
        check_is_fitted(self)
        return self.model_.denoise(X)

    def transform(self, X: Any) -> Any:
        """Encodes the rows `X`, or denoises `X` if the model is an image or signal denoiser.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.

        Returns:
            A [rows, units] array of the top layer's codes; or for a denoiser, `denoise(X)`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` does not match the training data, or `set_output` requests a table for
                images.
        """
        if not self._is_denoiser():
            X = self._validate_input(X)
            return self.model_.encode(X)
        container = get_output_container(self)
        is_table = isinstance(X, pd.DataFrame) or arrow.is_arrow_table(X)
        if container != "default" and not is_table and np.ndim(X[0]) > 1:
            raise DaeError(
                "X has more than two axes, which a table cannot store: use "
                "set_output(transform='default'), or denoise."
            )
        return self.denoise(order_columns(X, getattr(self, "feature_names_in_", ()), container))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Returns the column names of the output of `transform`.

        Args:
            input_features: The input column names, or None for those passed to `fit`.

        Returns:
            The names of the code's units; or for a denoiser, the input column names.

        Raises:
            AttributeError: If a denoiser has no column names, and `input_features` is None.
        """
        if not self._is_denoiser():
            return super().get_feature_names_out(input_features)
        if input_features is None and not hasattr(self, "feature_names_in_"):
            # `set_output` matches this message, and then keeps the output's column names.
            raise AttributeError(
                "A denoiser that was loaded, or fitted without column names, does not provide "
                "get_feature_names_out without input_features."
            )
        names = self.feature_names_in_ if input_features is None else input_features
        return np.array(names, object)

    def _is_denoiser(self) -> bool:
        return hasattr(self, "model_") and self.model_.is_restoration

    def inverse_transform(self, X: Any) -> Any:
        """Decodes the codes `X` into rows.

        Args:
            X: A [rows, units] array of codes from `transform`.

        Returns:
            The rows in their original units; a frame if the estimator was fitted on a table.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If the estimator is a denoiser, or `X` has the wrong width.
        """
        check_is_fitted(self)
        if self._is_denoiser():
            raise DaeError(
                "A denoiser has no inverse_transform: transform already returns the input's units."
            )
        return self.model_.decode(X)

    def impute(self, X: Any) -> Any:
        """Imputes the missing values of `X`.

        Args:
            X: Rows whose missing values are NaN, null or masked.

        Returns:
            A copy of `X` in which observed values are unchanged.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column, or is outside the training distribution.

        Warns:
            GapsWarning: If missing values remain in columns that are not imputed.
        """
        return self._impute_copies(X)[0]

    def score_samples(self, X: Any) -> np.ndarray:
        """Computes the negated outlier score of each row.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.

        Returns:
            One score for each row. Outliers have low scores, as in scikit-learn.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column.
        """
        X = self._validate_input(X)
        return -self.model_.score(X)

    def score(self, X: Any, y: Any = None) -> float:
        """Computes the negated reconstruction error on a masked 20% of the values.

        A model that copies its input scores poorly, so this score suits a hyperparameter search.

        Args:
            X: Rows with the columns passed to `fit`. The columns of a table are matched by name.
            y: Ignored.

        Returns:
            The negated mean squared error, in scaled units. Higher is better.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column.
        """
        X = self._validate_input(X)
        preprocessor, error_sum, value_count = self.model_.preprocessor, 0.0, 0
        reconstruct = functools.partial(reconstruct_scaled_rows, self.model_)
        numeric_count = len(preprocessor.offset)
        for chunk in preprocessor.make_untransformed_rows(preprocessor.rows(X)).iter_chunks():
            errors = compute_masked_errors(reconstruct, chunk, numeric_count, round_count=1)
            error_sum += errors.filled(0).sum()
            value_count += errors.count()
        return -float(error_sum / max(value_count, 1))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return self.model_.layers[-1].hidden


class DenoisingImputer(OneToOneFeatureMixin, TransformerMixin, _ImputerParams, Estimator):
    """Imputes missing numbers and categories. The output for a table keeps the table's type.

    Examples:
        >>> x = np.array([[0, 0], [1, 10], [1, np.nan], [np.nan, 0]] * 20)
        >>> DenoisingImputer(epochs=60).fit_transform(x)[:4].round().tolist()
        [[0.0, 0.0], [1.0, 10.0], [1.0, 10.0], [0.0, 0.0]]
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Trains the imputer on the observed values.

        Args:
            X: An array, a sparse matrix or a table. It may have missing values and categories.
            y: Ignored.

        Returns:
            The fitted estimator.

        Raises:
            DaeError: If the data or a parameter is invalid, or every run diverges.
        """
        return self._fit_model(Dataset(Split(self._validate_input(X, reset=True))))

    def transform(self, X: Any) -> Any:
        """Imputes the missing values of `X`.

        Args:
            X: Rows whose missing values are NaN, null or masked.

        Returns:
            A copy of `X` with observed values unchanged, and its columns in their fitted order.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `X` lacks a column, or is outside the training distribution.

        Warns:
            GapsWarning: If missing values remain in columns that are not imputed.
        """
        check_is_fitted(self)
        fitted_names = [column.name for column in self.model_.preprocessor.columns]
        return self._impute_copies(order_columns(X, fitted_names, get_output_container(self)))[0]

    def sample(self, X: Any, draws: int = 20) -> list[Any]:
        """Draws completed copies of `X` for multiple imputation.

        Args:
            X: Rows whose missing values are NaN, null or masked.
            draws: The number of copies.

        Returns:
            The copies. Analyse each one, and combine the results with `dae_jax.pool`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            DaeError: If `draws` is below 1, or the model is not a table model.
        """
        check_is_fitted(self)
        return self._impute_copies(X, draws, self.model_.settings["seed"])
