"""Refines a network's sampled imputations by chained equations, to remove regression bias.

A network trained for every missingness pattern shrinks partial regression slopes, by a tenth or
more on 1,000 rows. This module multiplies the predicted density of each numeric value x by the
exponential tilt exp(x θᵀz + τ x²). The vector z contains the rest of the row and a constant 1, and
θ and τ are coefficients that are fitted for each column. At the maximum-likelihood θ and τ, samples
have the first and second moments of the observed values. θ and τ are drawn from their posterior, so
that the samples reflect the uncertainty of the fit.
"""

from collections.abc import Callable

import numpy as np
import scipy

from dae_jax.model.binned import Binned
from dae_jax.model.networks import Layer

_MAX_NUMERIC_COUNT, _MAX_CATEGORY_COUNT = 64, 10
_ROUND_COUNT, _NEWTON_STEP_COUNT = 3, 4
_MIN_ROW_COUNT, _MIN_ROWS_PER_COEFFICIENT = 50, 5


def refine_draws(
    layer: Layer,
    probability_fn: Callable[[np.ndarray, int], np.ndarray],
    inputs: np.ndarray,
    missing_mask: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Resamples the numeric values of `inputs` where `missing_mask` is true.

    Args:
        layer: A layer with a binned likelihood.
        probability_fn: A function that maps rows and a column index to the probabilities of that
            column's knots, with the column masked.
        inputs: A [rows, columns] array in which every missing value is already sampled.
        missing_mask: True where a value of `inputs` was missing.
        rng: The random number generator.

    Returns:
        A copy of `inputs` with new draws in the columns that have enough observed values.
    """
    assert isinstance(layer.likelihood, Binned)
    numeric_count, inputs = layer.features.numeric, inputs.copy()
    donors = np.array(layer.likelihood.donors)
    indicators = [
        inputs[:, [numeric_count + i]] == np.arange(1, category_count)
        for i, category_count in enumerate(layer.features.categories)
        if category_count <= _MAX_CATEGORY_COUNT
    ]
    coefficient_count = numeric_count + sum(block.shape[1] for block in indicators)
    min_row_count = max(_MIN_ROW_COUNT, _MIN_ROWS_PER_COEFFICIENT * coefficient_count)
    is_refined = missing_mask.any(0) & ((~missing_mask).sum(0) >= min_row_count)
    column_indices = np.flatnonzero(is_refined[:numeric_count]).tolist()
    for i in column_indices * _ROUND_COUNT if numeric_count <= _MAX_NUMERIC_COUNT else []:
        design_matrix = np.hstack([inputs[:, :numeric_count], *indicators], dtype=float)
        design_matrix[:, i], is_missing, is_observed = 1, missing_mask[:, i], ~missing_mask[:, i]
        log_probs = np.log(probability_fn(inputs, i).astype(float) + 1e-30)
        moments = np.array([donors[i].mean(1), np.square(donors[i]).mean(1)])
        observed_data = log_probs[is_observed], design_matrix[is_observed], inputs[is_observed, i]
        tilt = _draw_tilt(*observed_data, moments, rng)
        logits = _apply_tilt(log_probs[is_missing], moments, design_matrix[is_missing], tilt)
        knot_indices = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        donor_indices = rng.integers(donors.shape[2], size=len(knot_indices))
        inputs[is_missing, i] = donors[i, knot_indices, donor_indices]
    return inputs


def _apply_tilt(
    log_probs: np.ndarray, moments: np.ndarray, design: np.ndarray, tilt: np.ndarray
) -> np.ndarray:
    """Returns the [rows, knots] logits that result from exponentially tilting `log_probs`.

    `design` contains each row's predictors, and `moments` the first and second moments of each
    knot. `tilt[:-1]` contains the coefficients of the predictors, which multiply the first moment,
    and `tilt[-1]` is the coefficient of the second moment.
    """
    return log_probs + np.outer(design @ tilt[:-1], moments[0]) + tilt[-1] * moments[1]


def _draw_tilt(
    log_probs: np.ndarray,
    design: np.ndarray,
    x: np.ndarray,
    moments: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns the `tilt` coefficients for `_apply_tilt`, sampled from their posterior by `rng`.

    The prior is standard normal, and the posterior is a Laplace approximation. `x` contains the
    observed values of one column, and `design` their predictors. `log_probs` contains the network's
    knot log-probabilities, and `moments` the first and second moments of each knot.
    """
    statistics = np.append(x @ design, x.astype(float) @ x)

    def compute_loss(tilt: np.ndarray) -> float:
        logits = _apply_tilt(log_probs, moments, design, tilt)
        return scipy.special.logsumexp(logits, axis=1).sum() - tilt @ statistics + tilt @ tilt / 2

    # With `scipy.optimize.minimize(method="trust-exact")` in place of this damped Newton's method,
    # three draws of 5,000 rows by 9 columns take 10 to 12 CPU-seconds instead of 8.5 to 9.3.
    tilt = np.zeros(len(statistics))
    min_loss = compute_loss(tilt)
    for _ in range(_NEWTON_STEP_COUNT):
        probabilities = scipy.special.softmax(_apply_tilt(log_probs, moments, design, tilt), axis=1)
        first_moment, second_moment = moments @ probabilities.T
        first_variance = probabilities @ moments[0] ** 2 - first_moment**2
        second_variance = (probabilities @ moments[1] ** 2 - second_moment**2).sum()
        covariance = (probabilities @ moments.prod(0) - first_moment * second_moment) @ design
        top_rows = [design.T * first_variance @ design, covariance[:, None]]
        hessian = np.block([top_rows, [covariance, second_variance]]) + np.eye(len(tilt))
        expected_statistics = np.append(first_moment @ design, second_moment.sum())
        step = np.linalg.solve(hessian, statistics - expected_statistics - tilt)
        for candidate in [tilt + step / 4**exponent for exponent in range(4)]:
            if (loss := compute_loss(candidate)) < min_loss:
                tilt, min_loss = candidate, loss
                break
    return tilt + np.linalg.solve(np.linalg.cholesky(hessian).T, rng.normal(size=len(tilt)))
