"""Likelihoods, which map decoder outputs to distributions over the input values.

The reconstruction loss of a denoising autoencoder is the negative of `Likelihood.log_prob`.
"""

import abc
import dataclasses
import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dae_jax.errors import DaeError, check_shape
from dae_jax.model import losses


@dataclasses.dataclass(frozen=True)
class Likelihood(abc.ABC):
    """The base class of distributions that model each value in a group of columns.

    Its methods take the decoder's raw `outputs`, of shape […, columns, self.outputs]. Values are in
    the units that result from input scaling. The dataclass fields are saved with a model, so they
    must be numbers, strings or tuples.
    """

    support: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    """The minimum and the maximum valid value."""

    @property
    def outputs(self) -> int:
        """The number of decoder outputs per column."""
        return 1

    @classmethod
    def fit(cls, sample: np.ndarray) -> Self:
        """Creates a likelihood that is fitted to the training values `sample`.

        Args:
            sample: The [rows, columns] training values, which may contain NaN.

        Returns:
            An instance with any data-dependent fields fitted to `sample`.
        """
        return cls()

    @abc.abstractmethod
    def log_prob(self, outputs: Array, x: Array) -> Array:
        """Computes the log-likelihood of each value of `x` under the decoder `outputs`.

        Args:
            outputs: The decoder's […, columns, self.outputs] raw outputs.
            x: The […, columns] target values.

        Returns:
            The […, columns] log-likelihoods, up to a constant independent of `outputs` and `x`.
        """

    @abc.abstractmethod
    def mean(self, outputs: Array) -> Array:
        """Computes the expected values under the decoder `outputs`.

        Args:
            outputs: The decoder's […, columns, self.outputs] raw outputs.

        Returns:
            The […, columns] means. A categorical likelihood returns the […, columns, categories]
            probabilities instead.
        """

    @abc.abstractmethod
    def sample(self, key: Array, outputs: Array) -> Array:
        """Samples each value independently from the distribution that `outputs` defines.

        Args:
            key: The PRNG key.
            outputs: The decoder's […, columns, self.outputs] raw outputs.

        Returns:
            The […, columns] samples, with the dtype of `outputs`.
        """


@dataclasses.dataclass(frozen=True)
class Bernoulli(Likelihood):
    """A Bernoulli likelihood with one logit per value, whose loss is the binary cross-entropy.

    A target value between 0 and 1 is interpreted as a probability.

    Examples:
        >>> Bernoulli().mean(jnp.zeros((2, 1))).tolist()
        [0.5, 0.5]
    """

    support = (0.0, 1.0)

    def log_prob(self, outputs: Array, x: Array) -> Array:
        """Returns minus the cross-entropy between the logits `outputs` and `x`."""
        return -losses.cross_entropy(outputs[..., 0], x)

    def mean(self, outputs: Array) -> Array:
        """Returns the sigmoid of `outputs`."""
        return jax.nn.sigmoid(outputs[..., 0])

    def sample(self, key: Array, outputs: Array) -> Array:
        """Returns 1 with probability sigmoid(outputs), and otherwise 0."""
        return jax.random.bernoulli(key, self.mean(outputs)).astype(outputs.dtype)


@dataclasses.dataclass(frozen=True)
class Gaussian(Likelihood):
    """A Gaussian likelihood with a fixed variance of ½, whose loss is the squared error."""

    def log_prob(self, outputs: Array, x: Array) -> Array:
        """Returns minus the squared error between `outputs` and `x`."""
        return -losses.squared(outputs[..., 0], x)

    def mean(self, outputs: Array) -> Array:
        """Returns the predicted means, which are `outputs` without its last axis of size 1."""
        return outputs[..., 0]

    def sample(self, key: Array, outputs: Array) -> Array:
        """Returns `outputs` plus Gaussian noise with variance ½."""
        noise = jax.random.normal(key, outputs.shape[:-1], outputs.dtype)
        return outputs[..., 0] + math.sqrt(0.5) * noise


@dataclasses.dataclass(frozen=True)
class TruncatedExponential(Likelihood):
    """A likelihood on [0, 1] whose density at x is proportional to exp(rate × x).

    The rate is the decoder's output. This likelihood models the continuous visible units of a
    restricted Boltzmann machine.
    """

    support = (0.0, 1.0)

    def log_prob(self, outputs: Array, x: Array) -> Array:
        """Returns the log-density at `x` for the rates `outputs`."""
        rate, is_small, safe_rate = self._split_rates(outputs)
        magnitude = jnp.abs(safe_rate)
        log_normalizer = jnp.maximum(safe_rate, 0) + jnp.log(-jnp.expm1(-magnitude) / magnitude)
        return rate * x - jnp.where(is_small, rate / 2 + rate**2 / 24, log_normalizer)

    def mean(self, outputs: Array) -> Array:
        """Returns the expected value for the rates `outputs`."""
        rate, is_small, safe_rate = self._split_rates(outputs)
        return jnp.where(is_small, 0.5 + rate / 12, -1 / jnp.expm1(-safe_rate) - 1 / safe_rate)

    def sample(self, key: Array, outputs: Array) -> Array:
        """Returns samples for the rates `outputs`, by inverse transform sampling."""
        # Sampling at a negative rate and reflecting the result avoids overflow.
        rate = jnp.maximum(jnp.abs(outputs[..., 0]), 1e-6)
        uniform_samples = jax.random.uniform(key, rate.shape, rate.dtype)
        samples = -jnp.log1p(uniform_samples * jnp.expm1(-rate)) / rate
        return jnp.where(outputs[..., 0] > 0, 1 - samples, samples)

    def _split_rates(self, outputs: Array) -> tuple[Array, Array, Array]:
        """Returns the rates in `outputs`, a mask of the small rates, and rates safe to divide by.

        A rate is small if its magnitude is below 0.1, and the third array has 1 in place of each
        small rate. The closed-form expressions lose precision for small rates, so callers use
        Taylor series there.
        """
        is_small = jnp.abs(outputs[..., 0]) < 0.1
        return outputs[..., 0], is_small, jnp.where(is_small, 1.0, outputs[..., 0])


@dataclasses.dataclass(frozen=True)
class Categorical(Likelihood):
    """A softmax likelihood over `size` categories, in which each value is a category index."""

    size: int

    @property
    def outputs(self) -> int:
        """The number of categories."""
        return self.size

    def log_prob(self, outputs: Array, x: Array) -> Array:
        """Returns the log-probability of the category `x` under the logits `outputs`."""
        return (self.encode_targets(x) * jax.nn.log_softmax(outputs)).sum(-1)

    def encode_targets(self, x: Array) -> Array:
        """Returns the […, columns, size] one-hot encoding of `x`."""
        return x[..., None] == jnp.arange(self.size)

    def mean(self, outputs: Array) -> Array:
        """Returns the probability of each category under the logits `outputs`."""
        return jax.nn.softmax(outputs)

    compute_probabilities = mean

    def sample(self, key: Array, outputs: Array) -> Array:
        """Returns a category index sampled from the logits `outputs`."""
        return jax.random.categorical(key, outputs).astype(outputs.dtype)


@dataclasses.dataclass(frozen=True)
class CustomLoss(Likelihood):
    """A likelihood that wraps a user-defined loss function.

    Attributes:
        loss: A function `loss(outputs, targets)` that returns the elementwise loss.
        base_likelihood: The likelihood that converts the decoder's outputs to means.
    """

    loss: losses.Loss
    base_likelihood: Likelihood

    def log_prob(self, outputs: Array, x: Array) -> Array:
        """Returns minus `loss(outputs, x)`, after checking its shape."""
        return -check_shape("loss", self.loss(outputs[..., 0], x), x.shape)

    def mean(self, outputs: Array) -> Array:
        """Returns the mean that `base_likelihood` computes from `outputs`."""
        return self.base_likelihood.mean(outputs)

    def sample(self, key: Array, outputs: Array) -> Array:
        """Raises `DaeError`, because a loss function defines no distribution."""
        raise DaeError(
            "A loss function defines no distribution to sample: set loss to a Likelihood."
        )
