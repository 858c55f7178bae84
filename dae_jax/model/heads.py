"""Heads, which define the loss, the error and the predictions of an output layer."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dae_jax.model.architectures import Params
from dae_jax.model.products import Products

_CONFIDENCE_THRESHOLD = 0.95


def apply_head(head_params: Params, code: Array, products: Products = Products()) -> Array:
    """Returns the […, outputs] result of a dense output layer for the […, units] array `code`.

    `head_params` holds the layer's `kernel` and `bias`, and `products` computes the matmul.
    """
    outputs = products.matmul(code.reshape(-1, code.shape[-1]), head_params["kernel"])
    return (outputs + head_params["bias"]).reshape(*code.shape[:-1], -1)


@dataclasses.dataclass(frozen=True)
class Head(abc.ABC):
    """The base class that defines an output layer's loss, error and predictions for a label type.

    In its methods, `outputs` is the […, output_count] result of the output layer, and `y` holds one
    encoded label per row.
    """

    @property
    @abc.abstractmethod
    def output_count(self) -> int:
        """The number of units in the output layer."""

    @abc.abstractmethod
    def compute_loss(self, outputs: Array, y: Array) -> Array:
        """Computes the fine-tuning loss of `outputs` for the labels `y`.

        Args:
            outputs: The […, output_count] outputs of the output layer.
            y: The encoded label of each row.

        Returns:
            The loss of each row.
        """

    @abc.abstractmethod
    def compute_error(self, outputs: Array, y: Array) -> Array:
        """Computes the error of `outputs` for the labels `y`, for reports and model selection.

        Args:
            outputs: The […, output_count] outputs of the output layer.
            y: The encoded label of each row.

        Returns:
            The error of each row. Lower is better.
        """

    @abc.abstractmethod
    def compute_error_margin(self, mean_error: np.ndarray, row_count: int) -> np.ndarray:
        """Estimates the sampling error of `mean_error`, a mean over `row_count` rows.

        Args:
            mean_error: The mean of `compute_error` over the rows.
            row_count: The number of rows in that mean.

        Returns:
            The increase in `mean_error` that sampling can explain.
        """

    @abc.abstractmethod
    def predict(self, outputs: Array) -> Array:
        """Converts the output layer's `outputs` to predictions.

        Args:
            outputs: The […, output_count] outputs of the output layer.

        Returns:
            The […, output_count] predictions, such as class probabilities.
        """

    @abc.abstractmethod
    def assign_pseudo_labels(self, outputs: Array) -> tuple[Array, Array]:
        """Assigns pseudo-labels from `outputs`, for self-training.

        Args:
            outputs: The […, output_count] outputs of the output layer.

        Returns:
            A pseudo-label for each row, and a mask of the rows that are confident enough to train
            on.
        """


@dataclasses.dataclass(frozen=True)
class ClassificationHead(Head):
    """A softmax classifier head for `count` classes, whose labels are 0 to `count` − 1."""

    count: int

    @property
    def output_count(self) -> int:
        """The number of classes."""
        return self.count

    def compute_loss(self, outputs: Array, y: Array) -> Array:
        """Returns the cross-entropy between the logits `outputs` and the classes `y`."""
        targets = jax.nn.one_hot(y, self.count, dtype=outputs.dtype)
        return optax.softmax_cross_entropy(outputs, targets)

    def compute_error(self, outputs: Array, y: Array) -> Array:
        """Returns 100 for a row whose `outputs` are non-finite or misclassify `y`, otherwise 0."""
        is_correct = (outputs.argmax(-1) == y) & jnp.isfinite(outputs).all(-1)
        return jnp.where(is_correct, 0.0, 100.0)

    def compute_error_margin(self, mean_error: np.ndarray, row_count: int) -> np.ndarray:
        """Returns the binomial standard error of the percentage `mean_error` on `row_count` rows.

        The result is at least 100 / `row_count`, the contribution of one misclassified row.
        """
        return np.maximum(np.sqrt(mean_error * (100 - mean_error) / row_count), 100.001 / row_count)

    def predict(self, outputs: Array) -> Array:
        """Returns the class probabilities for the logits `outputs`."""
        return jax.nn.softmax(outputs)

    def assign_pseudo_labels(self, outputs: Array) -> tuple[Array, Array]:
        """Returns each row's most probable class under the logits `outputs`, and a boolean mask.

        The mask is true where the probability of that class exceeds `_CONFIDENCE_THRESHOLD`.
        """
        return outputs.argmax(-1), self.predict(outputs).max(-1) > _CONFIDENCE_THRESHOLD


@dataclasses.dataclass(frozen=True)
class RegressionHead(Head):
    """A head that predicts one standardised numeric target, with a squared-error loss."""

    @property
    def output_count(self) -> int:
        """The number of units in the output layer, which is 1."""
        return 1

    def compute_loss(self, outputs: Array, y: Array) -> Array:
        """Returns the squared error between `outputs` and `y`."""
        return jnp.square(outputs[..., 0] - y)

    def compute_error(self, outputs: Array, y: Array) -> Array:
        """Returns the squared error between `outputs` and `y`."""
        return self.compute_loss(outputs, y)

    def compute_error_margin(self, mean_error: np.ndarray, row_count: int) -> np.ndarray:
        """Returns the standard error of the mean squared error `mean_error` on `row_count` rows.

        The formula assumes Gaussian residuals.
        """
        return mean_error * np.sqrt(2 / row_count)

    def predict(self, outputs: Array) -> Array:
        """Returns `outputs`, the standardised predictions."""
        return outputs

    def assign_pseudo_labels(self, outputs: Array) -> tuple[Array, Array]:
        """Returns the predictions in `outputs`, and a confidence mask that is all false."""
        return outputs[..., 0], jnp.zeros(outputs.shape[:-1], bool)
