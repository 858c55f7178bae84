"""Corruptions, the random transformations that add noise to the training inputs.

A call such as `mask(key, x, level)` returns the corrupted rows x̃, with the shape of the clean rows
`x`. `key` is a PRNG key and `level` is the noise level.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dae_jax.errors import check_shape
from dae_jax.model.shuffle import draw_permutations

Function = Callable[[Array, Array, ArrayLike], Array]


class Corrupted(NamedTuple):
    """The result of a corruption.

    Attributes:
        rows: The corrupted rows x̃.
        changed_mask: True where a value was overwritten or perturbed.
        level: The noise level of each row, as […, 1].
    """

    rows: Array
    changed_mask: Array
    level: Array


class Corruption(abc.ABC):
    """The base class of random transformations that add noise to rows.

    The noise level may be a JAX tracer, so a sweep over noise levels compiles once. Calling a
    corruption with the arguments of `corrupt` returns only the corrupted rows.
    """

    replaces_values: bool = False
    """Whether the noise level is the fraction of values that are overwritten."""
    fills: tuple[float, ...] = ()
    """The finite set from which replacement values are drawn uniformly, or () if there is none."""
    creates_missing_values: bool = False
    """Whether the result may contain new missing values."""
    keeps_categories: bool = False
    """Whether a corrupted value is always valid for its column."""

    @abc.abstractmethod
    def corrupt(self, key: Array, x: Array, level: ArrayLike) -> Corrupted:
        """Corrupts the rows `x` at the noise level `level`.

        Args:
            key: The PRNG key.
            x: The […, columns] rows.
            level: The noise level, as a scalar or as […, 1].

        Returns:
            The corrupted rows, with the mask of changed values and each row's noise level.
        """

    def __call__(self, key: Array, x: Array, level: ArrayLike) -> Array:
        """Returns the corrupted rows x̃ of `corrupt(key, x, level)`."""
        return self.corrupt(key, x, level).rows


@dataclasses.dataclass(frozen=True)
class Replacement(Corruption):
    """A corruption that overwrites the values selected by `pick` with values from `fill`.

    Attributes:
        pick: A function `pick(key, x, level)` that returns the mask of the values to overwrite.
        fill: A function `fill(key, x)` that returns replacement values with the shape of `x`.

    Examples:
        >>> ones = Replacement(draw_bernoulli_mask, lambda key, x: jnp.ones_like(x))
        >>> ones(jax.random.key(0), jnp.zeros(3), 1.0).tolist()
        [1.0, 1.0, 1.0]
    """

    pick: Function
    fill: Callable[[Array, Array], Array]
    fills: tuple[float, ...] = ()
    keeps_categories: bool = False
    replaces_values = True

    def corrupt(self, key: Array, x: Array, level: ArrayLike) -> Corrupted:
        """Returns a `Corrupted` in which `fill` overwrites the values of `x` that `pick` selects.

        `key` is the PRNG key, and `level` is the noise level that `pick` receives.
        """
        changed_mask = self.pick(jax.random.fold_in(key, 0), x, level)
        rows = jnp.where(changed_mask, self.fill(jax.random.fold_in(key, 1), x), x)
        return Corrupted(rows, changed_mask, _broadcast_level(level, x))


@dataclasses.dataclass(frozen=True)
class Perturbation(Corruption):
    """A corruption that wraps a plain function.

    Attributes:
        function: A function `function(key, x, level)` that returns the corrupted rows, with the
            shape of `x`.
    """

    function: Function
    keeps_categories: bool = False

    def corrupt(self, key: Array, x: Array, level: ArrayLike) -> Corrupted:
        """Returns a `Corrupted` whose rows are `function(key, x, level)`.

        Raises:
            DaeError: If the result of `function` does not have the shape of `x`.
        """
        rows = check_shape("corruption", self.function(key, x, level), x.shape).astype(x.dtype)
        return Corrupted(rows, (rows != x) & ~jnp.isnan(x), _broadcast_level(level, x))


@dataclasses.dataclass(frozen=True)
class MissingValueCorruption(Corruption):
    """A corruption that replaces values with NaN."""

    replaces_values = creates_missing_values = keeps_categories = True

    def corrupt(self, key: Array, x: Array, level: ArrayLike) -> Corrupted:
        """Returns a `Corrupted` in which random values of `x`, drawn with `key`, are NaN.

        Each row has its own masking probability, which is drawn uniformly from [0, `level`] and is
        returned as that row's noise level.
        """
        shape = (*x.shape[:-1], 1)
        probability = level * jax.random.uniform(jax.random.fold_in(key, 1), shape, jnp.float32)
        missing_mask = draw_bernoulli_mask(jax.random.fold_in(key, 0), x, probability)
        rows = jnp.where(missing_mask, jnp.nan, x)
        return Corrupted(rows, missing_mask, _broadcast_level(probability, x))


def as_corruption(corruption: Corruption | Function) -> Corruption:
    """Converts `corruption` to a `Corruption` if it is a plain function.

    Args:
        corruption: A `Corruption`, or a function (key, x, level) that returns the corrupted rows.

    Returns:
        `corruption`, wrapped in a `Perturbation` if it is a plain function.
    """
    return corruption if isinstance(corruption, Corruption) else Perturbation(corruption, True)


def _broadcast_level(level: ArrayLike, x: Array) -> Array:
    return jnp.broadcast_to(level, (*x.shape[:-1], 1))


def draw_bernoulli_mask(key: Array, x: Array, level: ArrayLike) -> Array:
    """Selects each value of `x` independently with probability `level`.

    Args:
        key: The PRNG key.
        x: The rows, of which only the shape is used.
        level: The probability of selecting a value.

    Returns:
        A boolean mask with the shape of `x`.
    """
    return jax.random.uniform(key, x.shape, jnp.float32) < level


def draw_fixed_count_mask(key: Array, x: Array, level: ArrayLike) -> Array:
    """Selects round(level × columns) values in each row, as in Vincent et al. (2008).

    Args:
        key: The PRNG key.
        x: The rows, of which only the shape is used.
        level: The fraction of each row to select.

    Returns:
        A boolean mask with the shape of `x`.
    """
    return draw_permutations(key, x.shape) < jnp.round(level * x.shape[-1]).astype(jnp.int32)


def _make_zeros(key: Array, x: Array) -> Array:
    return jnp.zeros_like(x)


def _draw_extremes(key: Array, x: Array) -> Array:
    """Returns an array with the shape of `x`, whose values are 0 or 1 with equal probability.

    The minimum of `x` replaces 0 if it is negative, and the maximum of `x` replaces 1 if it exceeds
    1. `key` is the PRNG key.
    """
    low, high = jnp.nanmin(x, initial=0.0), jnp.nanmax(x, initial=1.0)
    return jnp.where(draw_bernoulli_mask(key, x, 0.5), high, low)


def _draw_donor_values(key: Array, x: Array) -> Array:
    """Returns, for each value of `x`, the value in the same column of a random row."""
    batch = x.reshape(-1, x.shape[-1])
    row_indices = (jax.random.uniform(key, batch.shape, jnp.float32) * len(batch)).astype(jnp.int32)
    return jnp.take_along_axis(batch, row_indices, axis=0, mode="clip").reshape(x.shape)


def _add_gaussian_noise(key: Array, x: Array, level: ArrayLike) -> Array:
    return x + level * jax.random.normal(key, x.shape, x.dtype)


def _apply_identity(key: Array, x: Array, level: ArrayLike) -> Array:
    return x


mask = Replacement(draw_bernoulli_mask, _make_zeros, fills=(0.0,))
"""Sets each value to zero with probability `level`."""
mask_exact = Replacement(draw_fixed_count_mask, _make_zeros, fills=(0.0,))
"""Sets the fraction `level` of every row to zero, as in Vincent et al. (2008)."""
salt_pepper = Replacement(draw_bernoulli_mask, _draw_extremes, fills=(0.0, 1.0))
"""Replaces each value, with probability `level`, by 0 or 1, which are equally likely."""
swap = Replacement(draw_bernoulli_mask, _draw_donor_values, keeps_categories=True)
"""Replaces each value, with probability `level`, by the same column's value in a random row."""
hide = MissingValueCorruption()
"""Sets each value to NaN with a per-row probability that is drawn uniformly from [0, `level`]."""
gaussian = Perturbation(_add_gaussian_noise)
"""Adds Gaussian noise with the standard deviation `level`."""
none = Perturbation(_apply_identity, keeps_categories=True)
"""Returns x unchanged, which gives an ordinary autoencoder."""
