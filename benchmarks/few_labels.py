"""Compares the predictions of dae-jax, LightGBM and a linear model on six tables.

    python -m benchmarks.few_labels --tables=DIR --output=docs/results/table_labels.csv

It needs the `benchmark` extra, and takes about fifteen minutes on two cores. A random quarter of
each table is the test set. Training uses either 200 labels or all labels. The metric is the log
loss for classification, and the mean squared error divided by the target's variance for regression.
The baselines are tuned by five-fold cross-validation, or on a 10% validation split when all labels
are used.
"""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold, ShuffleSplit

from benchmarks.harness import Row, read_table, run_cases
from dae_jax.estimators import DenoisingClassifier, DenoisingRegressor

TARGET_COLUMNS = {
    "adult": "income",
    "bike": "Rented Bike Count",
    "california": "median_house_value",
    "letter": "letter",
    "obesity": "NObeyesdad",
    "spam": "spam",
}
FEW_LABEL_COUNT = 200


def load_shuffled_table(name: str, seed: int = 0) -> tuple[pd.DataFrame, np.ndarray, int]:
    """Returns the features, targets and training row count of the table `name`.

    The rows are shuffled with `seed`. The targets are class indices or standardised values.
    """
    x = read_table(name).sample(frac=1, random_state=seed).reset_index(drop=True)
    y = x.pop(TARGET_COLUMNS[name])
    targets = ((y - y.mean()) / y.std()).to_numpy() if y.dtype.kind in "if" else pd.factorize(y)[0]
    return x, targets, len(x) * 3 // 4


def compute_loss(y: np.ndarray, predictions: np.ndarray) -> float:
    """Returns the MSE of `predictions` if the targets `y` are floats, or else the log loss."""
    if y.dtype.kind == "f":
        return float(np.mean(np.square(predictions - y)))
    return float(-np.log(predictions[np.arange(len(y)), y].clip(1e-6)).mean())


def _predict_probabilities(model: Any, x: Any, class_count: int) -> np.ndarray:
    """Returns the probabilities that `model` predicts for `x`, for `class_count` classes.

    A class that is absent from the training data has probability zero.
    """
    probabilities = np.zeros((len(x), class_count))
    probabilities[:, model.classes_.astype(int)] = model.predict_proba(x)
    return probabilities


def _make_folds(label_count: int) -> list[Any]:
    """Returns (train, validation) index pairs for `label_count` labelled rows."""
    splitter = (
        KFold(5)
        if label_count <= FEW_LABEL_COUNT
        else ShuffleSplit(1, test_size=0.1, random_state=0)
    )
    return list(splitter.split(np.arange(label_count)))


def predict_with_lightgbm(
    x: pd.DataFrame, y: np.ndarray, label_count: int, train_count: int
) -> np.ndarray:
    """Returns LightGBM's predictions for `x[train_count:]`.

    The model is tuned and trained on the first `label_count` rows of `x` and `y`.
    """
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    base_settings: Any = {"learning_rate": 0.05, "verbose": -1, "feature_fraction": 0.7}
    if y.dtype.kind != "f":
        base_settings |= {"objective": "multiclass", "num_class": y.max() + 1, "lambda_l2": 1}
    tree_sizes = (
        itertools.product((4, 16), (5, 15))
        if label_count <= FEW_LABEL_COUNT
        else [(15, 20), (63, 20)]
    )
    trials = []
    for leaf_count, min_leaf_size in tree_sizes:
        settings = base_settings | {"num_leaves": leaf_count, "min_data_in_leaf": min_leaf_size}
        data = lightgbm.Dataset(x[:label_count], y[:label_count])
        early_stopping = lightgbm.early_stopping(30, verbose=False)
        loss_curve: Any = next(
            iter(
                lightgbm.cv(
                    settings, data, 2000, _make_folds(label_count), callbacks=[early_stopping]
                ).values()
            )
        )
        trials.append((loss_curve[-1], len(loss_curve), settings))
    _, round_count, settings = min(trials, key=lambda trial: trial[0])
    booster = lightgbm.train(
        settings, lightgbm.Dataset(x[:label_count], y[:label_count]), round_count
    )
    return np.asarray(booster.predict(x[train_count:]))


def predict_with_linear_model(
    x: pd.DataFrame, y: np.ndarray, label_count: int, train_count: int
) -> np.ndarray:
    """Returns a linear model's predictions for `x[train_count:]`.

    The model is tuned and trained on the first `label_count` rows of `x` and `y`.
    """
    numeric_columns = x.select_dtypes("number")
    mean, std = numeric_columns[:train_count].mean(), numeric_columns[:train_count].std()
    x = x.assign(**((numeric_columns - mean) / std).fillna(0).clip(-10, 10))
    features = pd.get_dummies(x, dtype=float).to_numpy()
    if y.dtype.kind == "f":
        return (
            RidgeCV(np.logspace(-2, 4, 19))
            .fit(features[:label_count], y[:label_count])
            .predict(features[train_count:])
        )

    def predict_class_probabilities(
        c_value: float, train_indices: Any, test_indices: Any
    ) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            model = LogisticRegression(C=c_value, max_iter=300).fit(
                features[train_indices], y[train_indices]
            )
        return _predict_probabilities(model, features[test_indices], y.max() + 1)

    c_value = min(
        np.logspace(-2, 2, 9),
        key=lambda c_value: sum(
            compute_loss(
                y[valid_indices], predict_class_probabilities(c_value, train_indices, valid_indices)
            )
            for train_indices, valid_indices in _make_folds(label_count)
        ),
    )
    return predict_class_probabilities(c_value, slice(label_count), slice(train_count, None))


def predict_with_dae_jax(
    x: pd.DataFrame, y: np.ndarray, label_count: int, train_count: int
) -> np.ndarray:
    """Returns the predictions of dae-jax for `x[train_count:]`.

    The model is trained on `x[:train_count]`, with only the first `label_count` labels of `y`.
    """
    partial_labels = np.where(np.arange(train_count) < label_count, y[:train_count], np.nan)
    if y.dtype.kind == "f":
        return DenoisingRegressor().fit(x[:train_count], partial_labels).predict(x[train_count:])
    return _predict_probabilities(
        DenoisingClassifier().fit(x[:train_count], partial_labels), x[train_count:], y.max() + 1
    )


def compare_methods(name: str) -> Iterator[Row]:
    """Yields the test loss on the table `name` for each method and label count."""
    x, y, train_count = load_shuffled_table(name)
    methods = {
        "dae-jax": predict_with_dae_jax,
        "LightGBM": predict_with_lightgbm,
        "linear": predict_with_linear_model,
    }
    for label_count, (method, predict) in itertools.product(
        (FEW_LABEL_COUNT, train_count), methods.items()
    ):
        if label_count == FEW_LABEL_COUNT or method != "linear":
            test_loss = compute_loss(y[train_count:], predict(x, y, label_count, train_count))
            yield {"labels": str(label_count), "method": method, "loss": test_loss}


if __name__ == "__main__":
    run_cases(
        {name: functools.partial(compare_methods, name) for name in TARGET_COLUMNS},
        "runs/table_labels.csv",
    )
