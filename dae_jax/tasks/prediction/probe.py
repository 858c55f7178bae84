"""Fits linear probes: ridge regression for numbers, and logistic regression for classes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from dae_jax.backend.compilation import CachedJit
from dae_jax.model.architectures import Params
from dae_jax.model.heads import apply_head
from dae_jax.model.products import Products
from dae_jax.tasks.prediction.logistic_solver import minimize_loss, prepare_features

# At index i of the penalty path, C times the features' mean variance is 10^(i / 2 − 3). Only a
# search on corrupted rows visits the negative indices.
_MIN_INDEX, _MAX_INDEX = -12, 12
# At convergence, the relative excess over the minimum loss is about tolerance² / 2.
_SEARCH_TOLERANCE, _TOLERANCE = 0.1, 0.03
# The ridge penalties, divided by the features' mean variance.
_RIDGE_PENALTIES, _TUNED_RIDGE_PENALTIES = np.logspace(-2, 5, 22), np.logspace(-2, 9, 34)

LabelledFeatures = tuple[Any, np.ndarray]


class Probe(NamedTuple):
    """The parameters `head` of a fitted output layer, and the inverse L2 penalty `c` of the fit."""

    head: Params
    c: float


class PenaltyPath:
    """Logistic regressions along a grid of L2 penalties, each fitted once, when it is first needed.

    Args:
        x: A [rows, features] array of training features.
        y: Class indices, from 0 to `class_count` − 1.
        class_count: The number of classes.
        valid: Validation features and labels. If None, every sixth row selects the penalty, and
            the final fit uses all rows.
        weights: Sample weights, or None for equal ones.
        select_on: The validation metric: "error", or otherwise the cross-entropy.
        products: The matmul precision.

    Attributes:
        best_probe: The probe whose penalty is best on `valid`.
    """

    def __init__(
        self,
        x: Any,
        y: np.ndarray,
        class_count: int,
        valid: LabelledFeatures | None = None,
        weights: np.ndarray | None = None,
        select_on: str = "error",
        products: Products = Products(),
    ) -> None:
        self._y, self._select_on = y, select_on
        self._weights = np.ones(len(y), np.float32) if weights is None else weights
        x, self._search_weights = x.astype(np.float32, copy=False), self._weights.copy()
        if valid is None:
            held_out_indices = np.argsort(y, kind="stable")[1::6]
            self._search_weights[held_out_indices] = 0
            valid = x[held_out_indices], y[held_out_indices]
        self._features, valid = prepare_features(products, x), jax.device_put(valid)
        head = {"kernel": np.zeros((x.shape[1], class_count), np.float32)}
        head["bias"] = np.zeros(class_count, np.float32)
        self._heads = {0: self._fit_probe(head, 0, self._search_weights, _SEARCH_TOLERANCE).head}
        self._final_probes: dict[int, Probe] = {}
        scores = [self._compute_score(0, valid)]
        for index in range(1, _MAX_INDEX + 1):
            scores.append(self._compute_score(index, valid))
            # Weaker penalties are the slowest to fit: stop once they overfit without improving.
            if scores[-1][1] > scores[-2][1] and scores[-1][0] >= min(scores[:-1])[0]:
                break
        self._searched_indices = range(len(scores))
        self.best_probe = self._fit_final_probe(scores.index(min(scores)))

    def tune_probe(self, valid: LabelledFeatures) -> Probe:
        """Returns the probe whose penalty is best on other validation features and labels, `valid`.

        The path is extended at either end until it brackets that penalty.
        """
        valid = jax.device_put(valid)
        scores = {index: self._compute_score(index, valid) for index in self._searched_indices}
        while True:
            best, first, last = min(scores, key=scores.__getitem__), min(scores), max(scores)
            # Strong penalties are fast to fit, so two are required beyond the best one.
            if best - first < 2 and first > _MIN_INDEX:
                scores[first - 1] = self._compute_score(first - 1, valid)
            elif best == last < _MAX_INDEX:
                scores[last + 1] = self._compute_score(last + 1, valid)
            else:
                return self._fit_final_probe(best)

    def _compute_score(self, index: int, valid: Any) -> tuple[float, float]:
        """Returns the selection metric and the loss on `valid` of the fit at the path's `index`."""
        if index not in self._heads:
            head = self._heads[index - 1 if index > 0 else index + 1]
            if index >= 2:
                # The solution is smooth in log C, so linear extrapolation is a good warm start.
                head = {name: 2 * head[name] - self._heads[index - 2][name] for name in head}
            probe = self._fit_probe(head, index, self._search_weights, _SEARCH_TOLERANCE)
            self._heads[index] = probe.head
        error, loss = map(float, _compute_error_and_loss(self._heads[index], *valid))
        return error if self._select_on == "error" else loss, loss

    def _fit_final_probe(self, index: int) -> Probe:
        if index not in self._final_probes:
            probe = self._fit_probe(self._heads[index], index, self._weights, _TOLERANCE)
            self._final_probes[index] = probe
        return self._final_probes[index]

    def _fit_probe(self, head: Params, index: int, weights: np.ndarray, tolerance: float) -> Probe:
        c = 10.0 ** (index / 2 - 3) / float(self._features.mean_variance)
        head = minimize_loss(head, self._features, self._y, weights, c, tolerance)
        return Probe(jax.device_get(head), c)


def fit_probe(*arguments: Any, **options: Any) -> Probe:
    """Returns the `best_probe` of `PenaltyPath(*arguments, **options)`."""
    return PenaltyPath(*arguments, **options).best_probe


def fit_ridge_heads(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
    tuning_sets: Iterable[LabelledFeatures],
) -> list[Params]:
    """Fits ridge regressions of `y` on `x`.

    Args:
        x: A [rows, features] array of training features.
        y: The standardised labels.
        weights: Sample weights, or None for equal ones.
        tuning_sets: Pairs of validation features and labels.

    Returns:
        The head whose penalty is best in leave-one-out validation, and then the head whose penalty
        is best on each of `tuning_sets`.
    """
    from sklearn.linear_model import Ridge, RidgeCV

    variance, x = x.var(0).mean() + 1e-12, x.astype(float)
    ridge = (RidgeCV(variance * _RIDGE_PENALTIES) if len(y) > 1 else Ridge()).fit(x, y, weights)
    solutions, path = [(ridge.coef_, ridge.intercept_)], None
    for valid_x, valid_y in tuning_sets:
        # `Ridge` takes one penalty for each target, so repeating `y` fits the whole path at once.
        path = path or Ridge(variance * _TUNED_RIDGE_PENALTIES).fit(
            x, np.tile(y[:, None], len(_TUNED_RIDGE_PENALTIES)), weights
        )
        index = np.square(path.predict(np.asarray(valid_x)) - valid_y[:, None]).sum(0).argmin()
        solutions.append((path.coef_[index], path.intercept_[index]))
    return [
        {"kernel": kernel[:, None].astype("f4"), "bias": np.full(1, bias, "f4")}
        for kernel, bias in solutions
    ]


@CachedJit
def _compute_error_and_loss(head: Params, x: Array, y: Array) -> tuple[Array, Array]:
    logits = apply_head(head, x)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return (logits.argmax(-1) != y).mean(), loss.mean()
