"""Defines the methods of `Model` that return pure JAX functions, and that convert their data."""

from typing import Any

import numpy as np
import pandas as pd

from dae_jax.tasks import numeric_rows, pure_functions
from dae_jax.tasks.pure_functions import PureFunction
from dae_jax.tasks.state import ModelState


class FunctionalModel(ModelState[Any]):
    """The base class of `Model` that provides its pure functions.

    Each function takes one array in the data's own units, with any leading axes, and works under
    `jax.jit`, `jax.grad` and `jax.vmap`. It skips the distribution-shift check, and does not round
    its results to the resolution of a table's columns.
    """

    def get_encode_fn(self, all_layers: bool = False) -> PureFunction:
        """Returns `encode` as a pure function.

        Args:
            all_layers: Whether to concatenate every layer's code, in place of the top layer's.

        Returns:
            A function from rows to […, units] codes.

        Raises:
            DaeError: If the model has no network for rows.
        """
        return pure_functions.make_encode_fn(self, all_layers)

    def get_decode_fn(self) -> PureFunction:
        """Returns `decode` as a pure function.

        Returns:
            A function from […, units] codes to flat rows.

        Raises:
            DaeError: If the model has no network for rows, or is fine-tuned or a ladder network.
        """
        return pure_functions.make_decode_fn(self)

    def get_reconstruct_fn(self) -> PureFunction:
        """Returns `denoise` as a pure function.

        Returns:
            A function from rows to their reconstructions, in the same shape.

        Raises:
            DaeError: If the model has no network for rows, or is the table model.
        """
        return pure_functions.make_reconstruct_fn(self)

    def get_impute_fn(self) -> PureFunction:
        """Returns `impute` as a pure function.

        Returns:
            A function from rows to copies in which the missing values are imputed.

        Raises:
            DaeError: If the model has no network for rows.
        """
        return pure_functions.make_impute_fn(self)

    def get_predict_fn(self) -> PureFunction:
        """Returns `predict_proba`, or `predict` if the labels are numbers, as a pure function.

        Returns:
            A function from rows to […, classes] probabilities, or to one number for each row.

        Raises:
            DaeError: If the model has no labels.
        """
        return pure_functions.make_predict_fn(self)

    def convert_to_array(self, x: Any) -> np.ndarray:
        """Converts rows to the array that the pure functions take.

        Args:
            x: Rows in their original units. The columns of a table are matched by name.

        Returns:
            An array of float64. For a table, its columns are those of `describe_columns`. Missing
            values and unseen categories are NaN.

        Raises:
            DaeError: If the model only denoises images or signals, or `x` lacks a column.
        """
        return numeric_rows.convert_to_array(self, x)

    def convert_to_frame(self, array: Any) -> pd.DataFrame:
        """Converts the rows that a pure function returns to a table.

        Args:
            array: A [rows, columns] array with the columns of `describe_columns`.

        Returns:
            A frame with category names, dates, and numbers that are clipped to the training range
            and rounded to their column's resolution, as in `decode`.

        Raises:
            DaeError: If the model was not trained on a table, or `array` has another shape.
        """
        return numeric_rows.convert_to_frame(self, array)

    def describe_columns(self) -> list[dict[str, Any]]:
        """Describes the columns of the array that represents a table.

        Returns:
            A dict for each input column, in the training table's order, with its `name`. A
            categorical column has `categories`, which maps each category to its value in the array.
            A date or time has `origin`: its value is in seconds since 1970, minus `origin`. The
            list is empty if the model was trained on an array.

        Raises:
            DaeError: If the model only denoises images or signals.
        """
        return numeric_rows.describe_columns(self)
