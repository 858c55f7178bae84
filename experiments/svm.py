"""The SVM baselines. They use precomputed kernels, which are faster than SVC's built-in ones."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.svm import SVC

from dae_jax.io.dataset import Dataset

_TEST_CHUNK_SIZE = 2000


def search_hyperparameters(
    dataset: Dataset,
    kernel_name: str,
    kernel_parameters: Sequence[float],
    c_values: Sequence[float],
) -> dict[str, Any]:
    """Returns the SVM settings with the lowest validation error on `dataset`, and their errors.

    The grid is `kernel_parameters` × `c_values`. The selected SVM is refitted on the training and
    validation rows, as in Larochelle et al. (2007), before it is tested.

    Each of `kernel_parameters` is the degree if `kernel_name` is "poly", or the kernel coefficient
    `gamma` times the mean squared distance between two rows if it is "rbf".
    """
    assert dataset.test is not None and dataset.published_valid
    max_value = np.float32(dataset.train.x.max())
    x, x_test = (
        split.x.reshape(len(split), -1).astype(np.float32) / max_value
        for split in (dataset.train, dataset.test)
    )
    y, train_count = dataset.train.y, len(x) - dataset.published_valid
    mean, mean_squared_distance = x[:train_count].mean(0), 2 * x[:train_count].var(0).sum()

    def compute_kernel(
        left_rows: np.ndarray, right_rows: np.ndarray, parameter: float
    ) -> np.ndarray:
        left_rows, right_rows = left_rows - mean, right_rows - mean
        kernel_matrix = left_rows @ right_rows.T
        kernel_matrix *= 2 / mean_squared_distance
        if kernel_name == "poly":
            return ((1 + kernel_matrix) / 2) ** int(parameter)
        kernel_matrix -= np.square(left_rows).sum(1)[:, None] / mean_squared_distance
        kernel_matrix -= np.square(right_rows).sum(1) / mean_squared_distance
        return np.exp(kernel_matrix * np.float32(parameter), out=kernel_matrix)

    errors = {}
    for parameter in kernel_parameters:
        gram_matrix = compute_kernel(x, x[:train_count], parameter).astype(np.float64)
        for c_value in c_values:
            classifier = SVC(C=c_value, kernel="precomputed").fit(
                gram_matrix[:train_count], y[:train_count]
            )
            errors[parameter, c_value] = 100 * np.mean(
                classifier.predict(gram_matrix[train_count:]) != y[train_count:]
            )
    parameter, c_value = min(itertools.product(kernel_parameters, c_values), key=errors.__getitem__)
    del gram_matrix
    classifier = SVC(C=c_value, kernel="precomputed").fit(compute_kernel(x, x, parameter), y)
    chunks = np.array_split(x_test, -(-len(x_test) // _TEST_CHUNK_SIZE))
    predictions = np.concatenate(
        [classifier.predict(compute_kernel(chunk, x, parameter)) for chunk in chunks]
    )
    return {
        "valid_error": errors[parameter, c_value],
        "test_error": 100 * np.mean(predictions != dataset.test.y),
        "settings": f"{'degree' if kernel_name == 'poly' else 'gamma'}={parameter:g} C={c_value:g}",
        "tried": len(errors),
    }
