"""The base class of the estimators: parameters, input validation, fitting and serialisation."""

import dataclasses
import numbers
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from dae_jax.config import Config
from dae_jax.io.dataset import validate_rows
from dae_jax.io.files import PathLike
from dae_jax.pipeline import train
from dae_jax.serialization.model_directory import load_model, save_model
from dae_jax.tables import arrow
from dae_jax.tasks.state import require_row_model
from dae_jax.training.specs import FinetuneSettings

DENOISER_PARAMS = ("sigma", "noisy", "layout")
SUPERVISED_PARAMS = (
    "finetune_epochs", "self_training", "patience", "label_kind", "select_on", "calibrate",
    *FinetuneSettings._fields,
)  # fmt: skip


def make_params_class(exclude: tuple[str, ...], **defaults: Any) -> Any:
    """Creates a base class with one constructor parameter per `Config` field, for scikit-learn.

    Args:
        exclude: The fields of `Config` to omit. `random_state` always replaces `seed`.
        **defaults: Additional parameters, and defaults that override those of `Config`.

    Returns:
        A dataclass with keyword-only fields.
    """
    settings = {field.name: field.default for field in dataclasses.fields(Config)}
    settings |= {"random_state": 0} | defaults
    fields = [(name, Any, settings[name]) for name in settings if name not in (*exclude, "seed")]
    return dataclasses.make_dataclass("Parameters", fields, eq=False, repr=False, kw_only=True)


class Estimator(BaseEstimator):
    """The base class of the estimators.

    Attributes:
        model_: The fitted `Model`.
        results_: One row of settings and metrics for each run of the sweep.
    """

    def save(self, folder: PathLike) -> None:
        """Saves the fitted model, for `load` or for the --model flag of the `dae` commands.

        Args:
            folder: The model directory to write.

        Raises:
            NotFittedError: If the estimator is not fitted.
        """
        check_is_fitted(self)
        save_model(self.model_, folder)

    @classmethod
    def load(cls, folder: PathLike, **custom_components: Any) -> Self:
        """Loads a model that `save` or `dae train` wrote.

        Args:
            folder: A model directory, or the run directory that contains one.
            **custom_components: The `encoders`, `decoders` and `likelihoods` of `load_model`.

        Returns:
            A fitted estimator whose parameters are the model's settings.

        Raises:
            DaeError: If `folder` contains no model, or a corrupt one.
        """
        model, estimator = load_model(folder, **custom_components), cls()
        config = Config.from_dict(model.settings)
        settings = vars(config) | {"random_state": config.seed}
        params = {name: settings[name] for name in estimator.get_params() if name in settings}
        estimator.set_params(**params).model_ = model
        if model.is_restoration:
            return estimator
        columns = model.preprocessor.columns
        estimator.n_features_in_ = len(columns) or model.preprocessor.width
        if columns:
            estimator.feature_names_in_ = np.array([column.name for column in columns], object)
        return estimator

    def _build_config(self, **overrides: Any) -> Config:
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**30)
        params = self.get_params(deep=False)
        settings = {name: value for name, value in params.items() if hasattr(Config, name)}
        return Config(seed=seed, **settings | overrides)

    def _is_warm_start(self) -> bool:
        return getattr(self, "warm_start", False) and hasattr(self, "model_")

    def _fit_model(self, data: Any, targets: Any = None, **overrides: Any) -> Self:
        options: dict[str, Any] = {"init": vars(self)["model_"]} if self._is_warm_start() else {}
        result = train(data, self._build_config(**overrides), targets=targets, **options)
        self.model_, self.results_ = result.model, result.rows
        return self

    def _validate_input(self, X: Any, reset: bool = False) -> Any:
        """Returns `X` validated, as a data frame or a matrix.

        If `reset` is true, the number and the names of its columns are recorded, as `fit` requires;
        a warm start keeps the fitted ones. Otherwise, the estimator must already be fitted.
        """
        reset = reset and not self._is_warm_start()
        if not reset:
            check_is_fitted(self)
            require_row_model(self.model_)
        X = validate_rows(X) if arrow.is_arrow_table(X) or np.ma.isMaskedArray(X) else X
        if isinstance(X, pd.DataFrame):
            # Once fitted, the model matches columns by name, in any order.
            return validate_data(self, X, skip_check_array=True) if reset else X
        X = X.reshape(len(X), -1) if isinstance(X, np.ndarray) and X.ndim > 2 else X
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)

    def _impute_copies(self, X: Any, draws: int | None = None, seed: int = 0) -> list[Any]:
        """Returns a list of copies of `X` in which the missing values are imputed.

        If `draws` is None, the list contains one copy with point estimates. Otherwise, it contains
        `draws` copies that are sampled with the random seed `seed`.
        """
        rows = self._validate_input(X)
        # Validation would convert these inputs to floats, or to another library's table.
        keep_type = (isinstance(X, np.ndarray) and X.dtype != object) or arrow.is_arrow_table(X)
        rows, model = X if keep_type else rows, self.model_
        copies = [model.impute(rows)] if draws is None else model.sample(rows, draws, seed)
        return [
            x.reshape(np.shape(X)) if keep_type and isinstance(x, np.ndarray) else x for x in copies
        ]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags
