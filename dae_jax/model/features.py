"""The mapping from a row's values to a layer's input features and decoder outputs.

A value is a number, a category index, or NaN if it is missing. Corruption acts on values, before
one-hot encoding, so it always replaces a category as a whole.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dae_jax.model.likelihoods import Categorical, Likelihood


class ColumnGroup(NamedTuple):
    """Adjacent columns with one likelihood, and their […, columns, outputs] decoder outputs."""

    likelihood: Likelihood
    columns: slice
    outputs: Array


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """The column layout of a flattened input row: numeric columns, then categorical columns.

    Attributes:
        numeric: The number of numeric columns, which come first.
        categories: The number of categories in each remaining column.
        gaps: Whether values may be missing. The encoder then receives a missing-value mask.
        shape: The row's shape before flattening, for architectures that use it.
        cycles: Pairs of a time column's index and a period, such as a week, in the column's units.

    Examples:
        >>> FeatureSpec(1, (3,), gaps=True).expand_values(jnp.array([jnp.nan, 2.0])).tolist()
        [0.0, 0.0, 0.0, 1.0]
    """

    numeric: int
    categories: tuple[int, ...] = ()
    gaps: bool = False
    shape: tuple[int, ...] = ()
    cycles: tuple[tuple[int, float], ...] = ()

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.numeric + len(self.categories)

    @property
    def size(self) -> int:
        """The number of features after one-hot encoding."""
        return self.numeric + sum(self.categories)

    @property
    def feature_columns(self) -> np.ndarray:
        """The column index of each feature."""
        return np.repeat(np.arange(self.width), [1] * self.numeric + list(self.categories))

    def expand_values(self, x: Any, xp: Any = jnp) -> Any:
        """Returns the […, size] features of the […, width] rows `x`, using the array module `xp`.

        Categories are one-hot encoded, and missing values become zero.
        """
        if not (self.gaps or self.categories):
            return x
        blocks = [xp.where(xp.isnan(x), 0.0, x)[..., : self.numeric]]
        for columns, category_count in self._group_categorical_columns():
            blocks.append(flatten_columns(x[..., columns, None] == xp.arange(category_count), x))
        return xp.concatenate(blocks, axis=-1, dtype=x.dtype)

    def collapse_features(self, features: Any) -> Array:
        """Returns the […, width] rows for the one-hot encoded […, size] array `features`.

        Numeric features are copied, and each categorical column becomes the index of its
        highest-scoring category.
        """
        groups = self._split_categories(features, self.numeric)
        blocks = [features[..., : self.numeric], *(group.outputs.argmax(-1) for group in groups)]
        return jnp.concatenate(blocks, axis=-1, dtype=features.dtype)

    def count_outputs(self, likelihood: Likelihood) -> int:
        """Returns the number of decoder outputs if the numeric columns use `likelihood`."""
        return self.numeric * likelihood.outputs + sum(self.categories)

    def get_output_columns(self, likelihood: Likelihood) -> np.ndarray:
        """Returns the column index of each decoder output if numeric columns use `likelihood`."""
        output_counts = [likelihood.outputs] * self.numeric + list(self.categories)
        return np.repeat(np.arange(self.width), output_counts)

    def split_outputs(self, outputs: Array, likelihood: Likelihood) -> Iterator[ColumnGroup]:
        """Yields a `ColumnGroup` of the decoder `outputs` for each group of columns.

        The numeric columns, which use `likelihood`, precede the categorical ones.
        """
        stop = self.numeric * likelihood.outputs
        shape = (*outputs.shape[:-1], self.numeric, likelihood.outputs)
        yield ColumnGroup(likelihood, slice(self.numeric), outputs[..., :stop].reshape(shape))
        yield from self._split_categories(outputs, stop)

    def _split_categories(self, array: Array, start: int) -> Iterator[ColumnGroup]:
        """Yields a `ColumnGroup` of `array` for each group of adjacent categorical columns.

        `start` is the index of the first categorical feature on the last axis of `array`.
        """
        for columns, category_count in self._group_categorical_columns():
            stop = start + category_count * (columns.stop - columns.start)
            scores = array[..., start:stop].reshape(*array.shape[:-1], -1, category_count)
            yield ColumnGroup(Categorical(category_count), columns, scores)
            start = stop

    def _group_categorical_columns(self) -> Iterator[tuple[slice, int]]:
        """Yields the slice and category count of each run of columns with equal cardinality.

        Grouping the columns reduces the compilation time.
        """
        start = self.numeric
        for category_count, columns in itertools.groupby(self.categories):
            stop = start + len(list(columns))
            yield slice(start, stop), category_count
            start = stop


def flatten_columns(array: Array, rows: Array) -> Array:
    """Returns `array` with the leading axes of `rows`, and its other axes flattened into one."""
    return array if array.ndim == rows.ndim else array.reshape(*rows.shape[:-1], -1)
