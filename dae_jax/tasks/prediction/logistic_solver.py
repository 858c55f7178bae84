"""Solves L2-penalised logistic regression for one penalty.

The objective is scikit-learn's, Σ cross-entropy + ‖kernel‖² / 2C, where C is the inverse penalty.
The solver uses preconditioned conjugate gradients, whose line search updates only the logits.
Optax's line searches would reread the features, which is nearly all of the cost.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dae_jax.backend.compilation import CachedJit
from dae_jax.backend.matmul import materialize_transpose
from dae_jax.backend.prng import derive_key
from dae_jax.backend.specs import spec_jit
from dae_jax.model.architectures import Params
from dae_jax.model.products import Products, multiply_matrices

_SKETCH_ROW_COUNT, _SKETCH_RANK = 4096, 384
_MAX_ITERATIONS, _MAX_LINE_SEARCH_STEPS = 200, 30
_matmul = Products().matmul


class _Features(NamedTuple):
    """The centred features, and the statistics of the preconditioner.

    Attributes:
        rows: The [rows, features] array of centred features.
        columns: The transpose of `rows`. A CPU reads only a matmul's left operand at full speed.
        mean: The subtracted mean of each feature.
        axes: The leading principal axes.
        mean_variance: The variance, averaged over features.
        squared_projections: For each sampled row, its squared projection on each of `axes`,
            followed by its mean squared projection on the remaining directions.
    """

    rows: Array
    columns: Array
    mean: Array
    axes: Array
    mean_variance: Array
    squared_projections: Array


class _SolverState(NamedTuple):
    """The conjugate-gradient state. Parameter arrays are [1 + features, classes], bias first."""

    weights: Array
    logits: Array
    gradient: Array
    preconditioned: Array
    direction: Array
    step_count: Array


def _multiply_transposed(wide_matrix: Array, narrow_matrix: Array) -> Array:
    """Returns `wide_matrix.T @ narrow_matrix` without transposing `wide_matrix`."""
    return jax.lax.optimization_barrier(
        _matmul(materialize_transpose(narrow_matrix), wide_matrix)
    ).T


def _subsample_rows(rows: Array) -> Array:
    return rows[:: -(-len(rows) // _SKETCH_ROW_COUNT)]


def _multiply_features(features: Array, matrix: Array) -> Array:
    """Returns `features @ matrix`; for bfloat16, `matrix` is split into high and low bits."""
    if features.dtype == matrix.dtype:
        return _matmul(features, matrix)
    high_bits = jax.lax.reduce_precision(matrix, exponent_bits=8, mantissa_bits=7)
    components = jnp.hstack([high_bits, matrix - high_bits]).astype(features.dtype)
    return jnp.add(*jnp.hsplit(multiply_matrices(features, components, False), 2))


@spec_jit
def prepare_features(products: Products, x: Array) -> _Features:
    """Returns `x` centred, in the precision `products`, with principal axes of a row sample."""
    mean = _subsample_rows(x).mean(0)
    sample = _subsample_rows(x) - mean
    rank = min(_SKETCH_RANK, *sample.shape)
    sketch = jax.random.uniform(derive_key(0), (rank, len(sample)), jnp.float32, minval=-1)
    basis, _ = jnp.linalg.qr(_matmul(sketch, sample).T)
    projected_sample = _matmul(sample, basis)
    _, rotation = jnp.linalg.eigh(_multiply_transposed(projected_sample, projected_sample))
    squares, squared_norms = (
        jnp.square(_matmul(projected_sample, rotation)),
        jnp.square(sample).sum(1),
    )
    residual_variance = (squared_norms - squares.sum(1)).clip(0) / max(1, x.shape[1] - rank)
    mean_variance = squared_norms.mean() / x.shape[1] + 1e-12
    rows = (x - mean).astype(jnp.bfloat16 if products.half else jnp.float32)
    axes, squares = _matmul(basis, rotation), jnp.column_stack([squares, residual_variance])
    return _Features(rows, rows.T, mean, axes, mean_variance, squares)


def _precondition_gradient(
    gradient: Array, features: _Features, curvature: Array, decay: Array
) -> Array:
    """Returns `gradient` divided by a Hessian estimate that is diagonal in the principal axes.

    `gradient` has the shape [1 + features, classes], and `features` contains the axes. `curvature`
    is p(1 − p) for each class probability p of each sampled row, times the row's normalised weight.
    `decay` is the coefficient of the L2 penalty.
    """
    scales = jax.lax.rsqrt(_multiply_transposed(features.squared_projections, curvature) + decay)
    axis_scales, residual_scale = scales[:-1], jnp.minimum(scales[-1], scales[:-1].max(0))
    kernel = gradient[1:]
    # Applying the square root twice keeps the estimate positive definite under rounding.
    for _ in range(2):
        coordinates = _multiply_transposed(features.axes, kernel)
        correction = _matmul(features.axes, (axis_scales - residual_scale) * coordinates)
        kernel = residual_scale * kernel + correction
    step = jnp.vstack([gradient[0] / (curvature.sum(0) + 1e-6), kernel])
    # The softmax is invariant to adding a constant to every class.
    return step - step.mean(1, keepdims=True)


def _search_step_size(
    derivative_fn: Callable[[Array], tuple[Array, Array]], initial_slope: Array
) -> Array:
    """Returns the step size that minimises the loss along a line, by bracketed Newton steps.

    `derivative_fn` maps a step size to (slope, curvature). `initial_slope` is the slope at size 0.
    """

    def take_newton_step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        _, step_size, low, high, _, iteration_count = carry
        slope, curvature = derivative_fn(step_size)
        low, high = jnp.where(slope < 0, step_size, low), jnp.where(slope < 0, high, step_size)
        estimate = jnp.minimum(step_size - slope / curvature, 4 * step_size)
        next_size = jnp.where((low < estimate) & (estimate < high), estimate, (low + high) / 2)
        return step_size, next_size, low, high, slope, iteration_count + 1

    def should_continue(carry: tuple[Array, ...]) -> Array:
        return (jnp.abs(carry[4]) > -0.05 * initial_slope) & (carry[5] < _MAX_LINE_SEARCH_STEPS)

    initial_values = jnp.array([0, 1, 0, 1e6], jnp.float32)
    carry = (*initial_values, initial_slope, jnp.zeros((), jnp.int32))
    return jax.lax.while_loop(should_continue, take_newton_step, carry)[0]


@CachedJit
def minimize_loss(
    head: Params, features: _Features, y: Array, row_weights: Array, c: Array, tolerance: Array
) -> Params:
    """Returns the head that minimises the loss of `features` and labels `y`, starting at `head`.

    `row_weights` weights the rows, `c` is the inverse penalty, and `tolerance` defines convergence.
    """
    row_fractions = (row_weights / row_weights.sum()).astype(jnp.float32)[:, None]
    decay = (1 / (c * row_weights.sum())).astype(jnp.float32)
    decays = decay * (jnp.arange(len(features.mean) + 1) > 0)[:, None]
    targets = jax.nn.one_hot(y, len(head["bias"]), dtype=jnp.float32)

    def take_step(state: _SolverState) -> _SolverState:
        """Updates the weights along `state.direction`, and computes the next direction."""
        weights, logits, direction = state.weights, state.logits, state.direction
        # In step 0, this matmul computes the initial logits instead of their change.
        operand = jnp.where(state.step_count == 0, weights, direction)
        logit_change = operand[0] + _multiply_features(features.rows, operand[1:])

        def compute_derivatives(step_size: Array) -> tuple[Array, Array]:
            probabilities = jax.nn.softmax(logits + step_size * logit_change)
            centred_change = logit_change - (probabilities * logit_change).sum(1, keepdims=True)
            slope = (row_fractions * (probabilities - targets) * logit_change).sum()
            slope += (decays * (weights + step_size * direction) * direction).sum()
            curvature = (row_fractions * probabilities * centred_change**2).sum()
            return slope, curvature + (decays * direction**2).sum()

        initial_slope = jnp.minimum(0, (state.gradient * direction).sum())
        step_size = _search_step_size(compute_derivatives, initial_slope)
        weights += step_size * direction
        logits += jnp.where(state.step_count == 0, 1, step_size) * logit_change
        probabilities = jax.nn.softmax(logits)
        errors = row_fractions * (probabilities - targets)
        gradient = jnp.vstack([errors.sum(0), _multiply_features(features.columns, errors)])
        gradient += decays * weights
        curvature = _subsample_rows(row_fractions * probabilities * (1 - probabilities))
        curvature /= _subsample_rows(row_fractions).sum() + 1e-12
        scaled_gradient = _precondition_gradient(gradient, features, curvature, decay)
        # The Polak–Ribière formula, which tolerates a varying preconditioner.
        beta = ((gradient - state.gradient) * scaled_gradient).sum()
        beta /= (state.gradient * state.preconditioned).sum()
        direction = jnp.where(beta > 0, beta.clip(max=1e3), 0) * direction - scaled_gradient
        step_count = state.step_count + 1
        return _SolverState(weights, logits, gradient, scaled_gradient, direction, step_count)

    def should_continue(state: _SolverState) -> Array:
        loss = (row_fractions[:, 0] * optax.softmax_cross_entropy(state.logits, targets)).sum()
        loss += (decays * state.weights**2).sum() / 2
        is_unconverged = (state.gradient * state.preconditioned).sum() > tolerance**2 * loss
        return (state.step_count < 2) | (is_unconverged & (state.step_count < _MAX_ITERATIONS))

    weights = jnp.vstack(
        [head["bias"] + _matmul(features.mean[None], head["kernel"]), head["kernel"]]
    )
    zeros, logits = jnp.zeros_like(weights), jnp.zeros_like(targets)
    initial_state = _SolverState(weights, logits, zeros, zeros, zeros, jnp.zeros((), jnp.int32))
    weights = jax.lax.while_loop(should_continue, take_step, initial_state).weights
    return {
        "kernel": weights[1:],
        "bias": weights[0] - _matmul(features.mean[None], weights[1:])[0],
    }
