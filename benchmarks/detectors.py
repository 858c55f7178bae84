"""Outlier detectors with default settings. Each function fits on `x` and returns a `Scorer`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import StandardScaler

from dae_jax.estimators import DenoisingDetector

# Maps new rows, or None for the training rows, to scores that are high for outliers.
Scorer = Callable[[np.ndarray | None], np.ndarray]


def fit_denoising_detector(x: np.ndarray, seed: int) -> Scorer:
    detector = DenoisingDetector(random_state=seed).fit(x)
    return lambda test_rows: -detector.score_samples(x if test_rows is None else test_rows)


def fit_neighbours(x: np.ndarray, seed: int, neighbour_count: int = 5) -> Scorer:
    scaler = StandardScaler().fit(x)
    neighbour_index = NearestNeighbors(n_neighbors=neighbour_count, n_jobs=-1).fit(
        scaler.transform(x)
    )
    return lambda test_rows: neighbour_index.kneighbors(
        test_rows if test_rows is None else scaler.transform(test_rows)
    )[0].mean(1)


def fit_isolation_forest(x: np.ndarray, seed: int) -> Scorer:
    forest = IsolationForest(random_state=seed).fit(x)
    return lambda test_rows: -forest.score_samples(x if test_rows is None else test_rows)


def fit_local_outlier_factor(x: np.ndarray, seed: int) -> Scorer:
    scaler = StandardScaler().fit(x)
    lof = LocalOutlierFactor(novelty=True, n_jobs=-1).fit(scaler.transform(x))
    return lambda test_rows: (
        -(
            lof.negative_outlier_factor_
            if test_rows is None
            else lof.score_samples(scaler.transform(test_rows))
        )
    )


def fit_ecod(x: np.ndarray, seed: int) -> Scorer:
    from pyod.models.ecod import ECOD

    return _make_pyod_scorer(ECOD().fit(x))


def fit_pyod_autoencoder(x: np.ndarray, seed: int) -> Scorer:
    from pyod.models.auto_encoder import AutoEncoder

    detector = AutoEncoder(random_state=seed, verbose=0)
    detector.fit(x)
    return _make_pyod_scorer(detector)


def _make_pyod_scorer(detector: Any) -> Scorer:
    return lambda test_rows: (
        detector.decision_scores_ if test_rows is None else detector.decision_function(test_rows)
    )


DETECTORS: dict[str, Callable[[np.ndarray, int], Scorer]] = {
    "ours": fit_denoising_detector,
    "neighbours": fit_neighbours,
    "neighbours_50": lambda x, seed: fit_neighbours(x, seed, 50),
    "isolation_forest": fit_isolation_forest,
    "lof": fit_local_outlier_factor,
    "ecod": fit_ecod,
    "pyod_autoencoder": fit_pyod_autoencoder,
}
