"""A likelihood and an input encoding that represent numeric values by interpolation on knots.

Knots are increasing breakpoints that are fitted to the training values of each column.
"""

import dataclasses
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dae_jax.model.architectures import Context
from dae_jax.model.likelihoods import Likelihood
from dae_jax.model.residual import Residual

# The increasing knots of each column. Columns are padded to equal length with their last knot.
Knots = tuple[tuple[float, ...], ...]
_MAX_KNOT_COUNT, _MIN_KNOT_COUNT, _KNOTS_PER_ROW = 32, 4, 1024
_DONORS_PER_KNOT = 16
# The weight of the cross-entropy term. A numeric column has many more knots than a categorical
# column has categories, so it would dominate the loss with a weight of 1.
_ENTROPY_WEIGHT = 0.4
_TRACED_FIELD_METADATA = {"traced": True}


def fit_knots(sample: np.ndarray, max_knot_count: int = _MAX_KNOT_COUNT) -> Knots:
    """Returns up to `max_knot_count` knots for each column of `sample`.

    The knots are observed values: mostly quantiles, plus values from the tails.
    """
    knots_per_column = _KNOTS_PER_ROW // max(1, sample.shape[1])
    knot_count = int(np.clip(knots_per_column, _MIN_KNOT_COUNT, max_knot_count))
    column_knots = []
    for column in sample.T:
        values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        if len(values) > knot_count:
            # A point mass gets one knot, regardless of its frequency.
            cumulative_mass = np.minimum(counts, counts.sum() / knot_count).cumsum()
            mass_coordinates = 3 * (cumulative_mass - cumulative_mass[0]) / np.ptp(cumulative_mass)
            coordinates = mass_coordinates + (values - values[0]) / np.ptp(values)
            indices = np.searchsorted(coordinates, np.linspace(0, coordinates[-1], knot_count))
            values = values[np.unique(indices)]
        column_knots.append(values if len(values) else np.zeros(1))
    padded_length = max([2, *map(len, column_knots)])
    padded_knots = (np.pad(row, (0, padded_length - len(row)), "edge") for row in column_knots)
    return tuple(tuple(row.tolist()) for row in padded_knots)


def encode_piecewise_linear(knots: Knots, x: Array) -> Array:
    """Returns the relative position of `x` in each interval of `knots`, clipped to [0, 1].

    The result has the shape […, columns, knots − 1].
    """
    knot_array = _as_knot_array(knots)
    widths = jnp.diff(knot_array)
    slopes = jnp.where(widths > 0, 1 / jnp.where(widths > 0, widths, 1), 0)
    return ((x[..., None] - knot_array[:, :-1]) * slopes).clip(0, 1)


def _as_knot_array(knots: Knots) -> Array:
    return jnp.asarray(knots, jnp.float32) if len(knots) else jnp.zeros((0, 2), jnp.float32)


def _fit_donors(column: np.ndarray, knots: tuple[float, ...]) -> tuple[tuple[float, ...], ...]:
    """Returns `_DONORS_PER_KNOT` representative values of `column` for each knot in `knots`.

    The values for a knot are evenly spaced quantiles of `column`, in which each value is weighted
    by its linear interpolation weight on that knot.
    """
    values, unique_knots = np.sort(column[~np.isnan(column)]), np.unique(knots)
    if not len(values):
        return ((knots[0],) * _DONORS_PER_KNOT,) * len(knots)
    probabilities, donors = (np.arange(_DONORS_PER_KNOT) + 0.5) / _DONORS_PER_KNOT, []
    for knot in knots:
        cumulative_mass = np.interp(values, unique_knots, unique_knots == knot).cumsum()
        indices = np.searchsorted(cumulative_mass, probabilities * cumulative_mass[-1])
        donors.append(tuple(values[indices].tolist()))
    return tuple(donors)


@dataclasses.dataclass(frozen=True)
class Binned(Likelihood):
    """A likelihood that models each numeric column as a softmax over that column's knots.

    It can fit skewed and multimodal distributions, and point masses. A target value's weight is
    split linearly between its two adjacent knots, so binning preserves the mean. A Huber loss on
    the predicted mean makes the loss depend on the distances between knots.

    Attributes:
        knots: The [columns, knots] support points of the distribution.
        donors: The [columns, knots, values] training values near each knot. A sampled knot is
            replaced by one of its donors, which preserves integers and point masses.
    """

    knots: Knots = dataclasses.field(metadata=_TRACED_FIELD_METADATA)
    donors: tuple[Knots, ...] = dataclasses.field(default=(), metadata=_TRACED_FIELD_METADATA)

    @property
    def outputs(self) -> int:
        """The number of knots per column."""
        return len(self.knots[0]) if len(self.knots) else 2

    @classmethod
    def fit(cls, sample: np.ndarray) -> Self:
        """Returns the likelihood with knots and donors fitted to the [rows, columns] `sample`."""
        max_knot_count = 8 if len(sample) < 300 else 16 if len(sample) < 1200 else _MAX_KNOT_COUNT
        knots = fit_knots(sample, max_knot_count)
        return cls(knots, tuple(map(_fit_donors, sample.T, knots)))

    def log_prob(self, outputs: Array, x: Array) -> Array:
        """Returns the negative loss of the logits `outputs` for the targets `x`.

        The loss is `_ENTROPY_WEIGHT` times the cross-entropy with `encode_targets(x)`, plus the
        Huber loss between the predicted mean and `x`.
        """
        log_probs = jax.nn.log_softmax(self._mask_logits(outputs))
        mean = (jnp.exp(log_probs) * _as_knot_array(self.knots)).sum(-1)
        log_likelihood = (self.encode_targets(x) * log_probs).sum(-1)
        return _ENTROPY_WEIGHT * log_likelihood - optax.huber_loss(mean, x)

    def encode_targets(self, x: Array) -> Array:
        """Returns the […, columns, knots] linear interpolation weights of `x` on the knots."""
        knots = _as_knot_array(self.knots)
        x = x.clip(knots[:, 0], knots[:, -1])[..., None]
        widths = jnp.diff(knots)
        slopes = 1 / jnp.where(widths > 0, widths, jnp.inf)
        left_slopes, right_slopes = (jnp.pad(slopes, ((0, 0), pad)) for pad in ((1, 0), (0, 1)))
        distances = jnp.abs(x - knots) * jnp.where(x < knots, left_slopes, right_slopes)
        return self._unique_knot_mask * jnp.maximum(0, 1 - distances)

    def compute_probabilities(self, outputs: Array) -> Array:
        """Returns the […, columns, knots] probability of each knot under the logits `outputs`."""
        return jax.nn.softmax(self._mask_logits(outputs))

    def mean(self, outputs: Array) -> Array:
        """Returns the mean of the knots, weighted by the softmax of the logits `outputs`."""
        return (self.compute_probabilities(outputs) * _as_knot_array(self.knots)).sum(-1)

    def sample(self, key: Array, outputs: Array) -> Array:
        """Returns one random value per column, drawn with the PRNG key `key`.

        A knot is sampled from the logits `outputs`, and then replaced by a uniformly chosen value
        from its `donors`, if `donors` is not empty.
        """
        knots = _as_knot_array(self.knots)
        donors = jnp.asarray(self.donors) if len(self.donors) else knots[..., None]
        knot_indices = jax.random.categorical(key, self._mask_logits(outputs))
        donor_key = jax.random.fold_in(key, 0)
        donor_indices = jax.random.randint(donor_key, knot_indices.shape, 0, donors.shape[-1])
        return donors.astype(outputs.dtype)[np.arange(len(knots)), knot_indices, donor_indices]

    @property
    def _unique_knot_mask(self) -> Array:
        return jnp.diff(_as_knot_array(self.knots), prepend=-jnp.inf) > 0

    def _mask_logits(self, outputs: Array) -> Array:
        return jnp.where(self._unique_knot_mask, outputs, -30.0)


@dataclasses.dataclass(frozen=True)
class Tabular(Residual):
    """The residual network, with a piecewise-linear encoding of each numeric column as extra input.

    Time columns also get Fourier features for each period in `FeatureSpec.cycles`.

    Attributes:
        knots: The [columns, knots] breakpoints of the encoding.
    """

    knots: Knots = dataclasses.field(default=(), metadata=_TRACED_FIELD_METADATA)

    def fit(self, sample: np.ndarray) -> Self:
        """Returns a copy with knots fitted to the [rows, numeric columns] `sample`."""
        # A small sample determines only a smooth function.
        knots = fit_knots(sample, _MIN_KNOT_COUNT if len(sample) < 1200 else _MAX_KNOT_COUNT)
        return dataclasses.replace(self, knots=knots)

    def encoder(self) -> nn.Module:
        """Returns a residual encoder that appends the knot and Fourier encodings to its input."""
        return _TabularEncoder(self, super().encoder())


class _TabularEncoder(nn.Module):
    spec: Tabular
    # The residual encoder. This field's name is a key of the stored parameters.
    rest: nn.Module

    def __call__(self, features: Array, missing_mask: Array | None, context: Context) -> Array:
        knots = self.spec.knots
        numeric_values = features[:, : len(knots)]
        # The encoding is zero at the mean, which also represents a missing value.
        encoding = encode_piecewise_linear(knots, numeric_values)
        encoding -= encode_piecewise_linear(knots, jnp.zeros_like(numeric_values[0]))
        blocks = [features, encoding.reshape(features.shape[0], -1)]
        for column, period in context.features.cycles:
            angles = 2 * np.pi * (numeric_values[:, column, None] / period % 1) * np.arange(1, 4)
            is_observed = 1 if missing_mask is None else 1 - missing_mask[:, column, None]
            blocks += [is_observed * jnp.sin(angles), is_observed * jnp.cos(angles)]
        return self.rest(jnp.hstack(blocks), missing_mask, context)
