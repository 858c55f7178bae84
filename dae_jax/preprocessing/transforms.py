"""Invertible transforms of values: affine scaling, an elementwise power and a PCA projection."""

import abc
import dataclasses
import functools

import numpy as np
import scipy

from dae_jax.errors import DaeError
from dae_jax.io.rows import Rows

MAX_PROJECTED_COLUMNS = 5000
# A component with less than this fraction of the largest variance is only rounding error.
_MIN_VARIANCE_RATIO = 1e-10
_MAX_ITERATIONS, _SOLVER_BATCH_SIZE = 500, 1024


class Transform(abc.ABC):
    """An invertible function of an array's last axis, whose fields are stored with the model."""

    @property
    def width(self) -> int | None:
        """The output width, or None if it equals the input width."""
        return None

    @abc.abstractmethod
    def apply(self, values: np.ndarray) -> np.ndarray:
        """Returns the model inputs for `values`."""

    @abc.abstractmethod
    def invert(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the values that the model `inputs` represent."""

    def backproject_kernel(self, kernel: np.ndarray) -> np.ndarray:
        """Returns an [inputs, units] `kernel` as weights on the untransformed values."""
        return kernel


@dataclasses.dataclass(frozen=True, eq=False)
class AffineScaling(Transform):
    """Maps values to (value − `offset`) / `scale`. A subclass may warp the centred values."""

    offset: np.ndarray
    scale: np.ndarray

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Returns the floating-point `values` scaled."""
        if self.offset.any():
            values = values - self.offset.astype(values.dtype)
        return self._warp_values(values) / self.scale.astype(values.dtype)

    def invert(self, inputs: np.ndarray) -> np.ndarray:
        """Returns `inputs` unscaled."""
        return self._unwarp_values(inputs * self.scale) + self.offset

    def _warp_values(self, values: np.ndarray) -> np.ndarray:
        return values

    def _unwarp_values(self, values: np.ndarray) -> np.ndarray:
        return values


@dataclasses.dataclass(frozen=True)
class Power(Transform):
    """Raises values in [0, 1] to the power `exponent`."""

    exponent: float

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Returns `values` raised to `exponent`."""
        return _compute_power(values, self.exponent)

    def invert(self, inputs: np.ndarray) -> np.ndarray:
        """Returns `inputs`, clipped to [0, 1], raised to 1 / `exponent`."""
        return _compute_power(inputs.clip(0, 1), 1 / self.exponent)


def _compute_power(values: np.ndarray, exponent: float) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values**exponent
    # For an exponent below 1, JAX's derivative at 0 would be infinite.
    xp = values.__array_namespace__()
    return xp.where(values == 0, 0, xp.where(values == 0, 1, values) ** exponent)


@dataclasses.dataclass(frozen=True, eq=False)
class Components(Transform):
    """Projects values onto their leading principal components.

    Attributes:
        mean: The mean of each column.
        axes: [columns, components] orthogonal vectors, whose norms are the whitening factors.
        residual_variance: The mean variance of the discarded components, as a fraction of the
            first component's.
    """

    mean: np.ndarray
    axes: np.ndarray
    residual_variance: float

    @property
    def width(self) -> int:
        """The number of components."""
        return self.axes.shape[1]

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Returns (`values` − mean) @ axes, after imputing any missing values."""
        centred_values = values - self.mean
        incomplete_indices = np.flatnonzero(np.isnan(centred_values).any(1))
        # The condition number of each row's system is at most 1 / residual_variance.
        tolerance = max(self.residual_variance, _MIN_VARIANCE_RATIO) / 100
        for start in range(0, len(incomplete_indices), _SOLVER_BATCH_SIZE):
            indices = incomplete_indices[start : start + _SOLVER_BATCH_SIZE]
            rows = centred_values[indices]
            centred_values[indices] = _impute_values(rows, self._precision_factor, tolerance)
        # In float64, a row's result does not depend on the other rows of the batch.
        return (centred_values.astype(np.float64) @ self.axes).astype(np.float32)

    def invert(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the points of the principal subspace whose coordinates are `inputs`."""
        return inputs / np.square(self.axes).sum(0) @ self.axes.T + self.mean

    def backproject_kernel(self, kernel: np.ndarray) -> np.ndarray:
        """Returns a [components, units] `kernel` as [columns, units] weights."""
        return self.axes @ kernel

    @property
    def loadings(self) -> np.ndarray:
        """The [columns, components] loadings of probabilistic PCA, for a top variance of 1."""
        norms = np.linalg.norm(axes := self.axes.astype(np.float64), axis=0)
        variances = (norms[0] / norms) ** 4
        return axes / norms * np.sqrt(np.maximum(variances - self.residual_variance, 0))

    @functools.cached_property
    def _precision_factor(self) -> np.ndarray:
        """The [columns, components] matrix B that factorises the inverse covariance matrix.

        Under probabilistic PCA, the inverse covariance is a multiple of I − B Bᵀ, where I is the
        identity matrix.
        """
        loadings, noise_variance = self.loadings, self.residual_variance
        ridge = max(noise_variance, _MIN_VARIANCE_RATIO) * np.eye(self.width)
        factor = np.linalg.solve(np.linalg.cholesky(loadings.T @ loadings + ridge), loadings.T).T
        return factor.astype(np.float32 if noise_variance > 1e-4 else np.float64)


def _impute_values(centred_values: np.ndarray, factor: np.ndarray, tolerance: float) -> np.ndarray:
    """Replaces each NaN in `centred_values` with its conditional expectation.

    Let B be `factor`, I the identity matrix, m a row's missing-value mask, and x the row with 0 for
    NaN. The imputed values are the missing entries of B z, where (I − Bᵀ diag(m) B) z = Bᵀ x.
    Batched conjugate gradients solve this system for all rows. The preconditioner is the system
    matrix of the mean mask, so a batch whose rows share one mask converges in one iteration.

    Args:
        centred_values: [rows, columns] values minus their mean.
        factor: The [columns, components] matrix `Components._precision_factor`.
        tolerance: The relative residual at which a row has converged.

    Returns:
        `centred_values` without NaN.
    """
    # This replaces NaN with zero several times as fast as `np.where`.
    observed_values = np.fmax(centred_values, 0) + np.fmin(centred_values, 0)
    missing_mask = np.isnan(centred_values).astype(factor.dtype)
    mean_system = np.eye(factor.shape[1]) - factor.T * missing_mask.mean(0) @ factor
    preconditioner = np.linalg.inv(mean_system).astype(factor.dtype)
    residual, buffer = observed_values @ factor, np.empty_like(missing_mask)
    z, direction = np.zeros_like(residual), residual @ preconditioner
    error = (residual * direction).sum(1)
    max_error = tolerance**2 * np.square(residual).sum(1)

    def predict_missing_values(coordinates: np.ndarray) -> np.ndarray:
        return np.multiply(np.matmul(coordinates, factor.T, out=buffer), missing_mask, out=buffer)

    for _ in range(_MAX_ITERATIONS):
        if not (is_active := error > max_error).any():
            break
        matvec = direction - predict_missing_values(direction) @ factor
        alpha = (is_active * error / np.where(is_active, (direction * matvec).sum(1), 1))[:, None]
        z, residual = z + alpha * direction, residual - alpha * matvec
        preconditioned_residual, previous_error = residual @ preconditioner, error
        error = (residual * preconditioned_residual).sum(1)
        beta = (is_active * error / np.where(is_active, previous_error, 1))[:, None]
        direction = preconditioned_residual + beta * direction
    return observed_values + predict_missing_values(z)


def fit_components(scaled_rows: Rows, component_count: int) -> Components:
    """Fits partly whitened principal components.

    Each component's output variance is proportional to the square root of its eigenvalue, and the
    variances have a mean of 1. Without whitening, the leading components dominate the loss; with
    full whitening, the model overfits the trailing components.

    Args:
        scaled_rows: The scaled training rows.
        component_count: The number of components.

    Returns:
        The transform that projects scaled rows onto the components.

    Raises:
        DaeError: If `scaled_rows` has more than `MAX_PROJECTED_COLUMNS` columns, or a rank below
            `component_count`.
    """
    if scaled_rows.width > MAX_PROJECTED_COLUMNS:
        raise DaeError(
            f"components supports at most {MAX_PROJECTED_COLUMNS:,} columns, but the rows have "
            f"{scaled_rows.width:,}: unset components, or remove columns."
        )
    mean, covariance = _compute_covariance(scaled_rows)
    discard_count = max(0, scaled_rows.width - component_count)
    variances, axes = scipy.linalg.eigh(covariance, subset_by_index=(discard_count, len(mean) - 1))
    variances, axes = variances[::-1], axes[:, ::-1]
    if (rank := int((variances > _MIN_VARIANCE_RATIO * variances[0]).sum())) < component_count:
        raise DaeError(
            f"components is {component_count}, but the centred training rows have rank {rank}: "
            "lower components."
        )
    # The sign of an eigenvector depends on the solver, and a resumed run must reproduce it.
    signs = np.sign(axes[np.abs(axes).argmax(0), np.arange(component_count)])
    scale_factors = variances**-0.25 / np.sqrt(np.sqrt(variances).mean())
    residual = (covariance.trace() - variances.sum()) / max(1, discard_count) / variances[0]
    axes = (axes * signs * scale_factors).astype(np.float32)
    return Components(mean.astype(np.float32), axes, max(0.0, float(residual)))


def _compute_covariance(scaled_rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Returns the observed mean of `scaled_rows`, and their covariance after mean imputation."""
    column_sums, observed_count = np.zeros((2, scaled_rows.width))
    for values in scaled_rows.iter_chunks():
        column_sums += np.nansum(values, 0, np.float64)
        observed_count += (~np.isnan(values)).sum(0)
    mean, gram = column_sums / np.maximum(observed_count, 1), np.zeros((scaled_rows.width,) * 2)
    for values in scaled_rows.iter_chunks():
        centred_values = np.where(np.isnan(values), 0, values - mean)
        gram += centred_values.T @ centred_values
    return mean, gram / len(scaled_rows)
