"""The training distribution of each column, with which `denoise` compares a value."""

from typing import NamedTuple, Self

import numpy as np

from dae_jax.model.networks import Layer
from dae_jax.tasks.imputation.decimal_shifts import RoundNumbers
from dae_jax.tasks.outliers.tails import Tails


class Marginals(NamedTuple):
    """Each column's distribution in training.

    Attributes:
        counts: The number of rows at each knot of a numeric column and in each category of a
            categorical column, in the layout of the decoder's outputs. The count of a numeric value
            is divided between its two adjacent knots.
        tails: The tail model of the numeric columns.
        round_numbers: Statistics of the numeric values whose final digit is zero, or None if the
            model was saved without these statistics.
        is_estimated: Whether the marginals were estimated without the training rows, while a model
            in an older file format was loaded.
    """

    counts: np.ndarray
    tails: Tails
    round_numbers: RoundNumbers | None = None
    is_estimated: bool = False

    @classmethod
    def fit(cls, layer: Layer, inputs: np.ndarray, values: np.ndarray) -> Self:
        """Returns the marginal distributions of a sample of training rows.

        `inputs` contains the rows as preprocessed for `layer`, and `values` contains the same rows
        scaled without clipping.
        """
        numeric_count, counts = layer.features.numeric, []
        for index, column in enumerate(inputs.T):
            observed_values = column[~np.isnan(column)]
            if index < numeric_count:
                knots = np.unique(get_knots(layer)[index])
                weights = [np.interp(observed_values, knots, knots == knot).sum() for knot in knots]
                counts.append(np.pad(weights, (0, layer.likelihood.outputs - len(knots))))
            else:
                category_count = layer.features.categories[index - numeric_count]
                counts.append(np.bincount(observed_values.astype(int), minlength=category_count))
        return cls(np.concatenate(counts, dtype=float), Tails.fit(values[:, :numeric_count]))

    def split_counts(self, layer: Layer) -> list[np.ndarray]:
        """Returns `counts` split into one array for each input column of `layer`."""
        columns = layer.features.get_output_columns(layer.likelihood)
        return np.split(self.counts, np.flatnonzero(np.diff(columns)) + 1)

    def count_inputs(self, layer: Layer, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the training count of each value of `inputs`, and the total count of each column.

        The count of a numeric value is interpolated between the knots of `layer`. The count of a
        missing value is NaN.
        """
        counts, totals, all_knots = np.empty(inputs.shape), [], get_knots(layer)
        for index, column_counts in enumerate(self.split_counts(layer)):
            is_numeric = index < layer.features.numeric
            knots = np.unique(all_knots[index]) if is_numeric else np.arange(len(column_counts))
            counts[:, index] = np.interp(inputs[:, index], knots, column_counts[: len(knots)])
            totals.append(max(1, column_counts.sum()))
        return np.where(np.isnan(inputs), np.nan, counts), np.array(totals)


def compute_knot_spacing(layer: Layer, scaled_values: np.ndarray) -> np.ndarray:
    """Returns the distance between the knots of `layer` at each of `scaled_values`."""
    spacing = np.ones(scaled_values.shape)
    for index, knots in enumerate(map(np.unique, get_knots(layer))):
        if len(knots) > 1:
            spacing[:, index] = np.interp(scaled_values[:, index], knots, np.gradient(knots))
    return spacing


def get_knots(layer: Layer) -> np.ndarray:
    """Returns the [numeric columns, knots] positions of the binned likelihood of `layer`."""
    knots = np.asarray(layer.likelihood.knots, np.float32)  # type: ignore[attr-defined]
    return knots.reshape(layer.features.numeric, layer.likelihood.outputs)
