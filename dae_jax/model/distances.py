"""Distances between the encoder's outputs (codes) for corrupted and clean rows.

`distance(noisy, clean)` takes two `Code` objects and returns one value per row. It is the
consistency term D_enc in eq. (2) of "Revisiting Denoising Auto-Encoders".
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from dae_jax.model import losses


class Code(NamedTuple):
    """The result of an encoder pass.

    Attributes:
        logits: The […, units] encoder outputs before the activation function.
        values: The […, units] encoder outputs after the activation function.
        skips: The skip activations that the decoder requires, if the architecture has any.
        state: The encoder's new state after a training pass, to be merged into the parameters.
    """

    logits: Array
    values: Array
    skips: tuple[Array, ...] = ()
    # A dict, because JAX does not flatten a read-only mapping. It is never mutated.
    state: dict[str, Any] = {}  # noqa: RUF012


Distance = Callable[[Code, Code], Array]


def cross_entropy(noisy: Code, clean: Code) -> Array:
    """Computes the binary cross-entropy of `noisy` against the targets `clean.values`.

    The result is summed over the units, which must be sigmoid units. It equals `kl` plus the
    entropy of `clean.values`.

    Args:
        noisy: The code of the corrupted rows.
        clean: The code of the clean rows.

    Returns:
        The distance for each row.
    """
    return losses.cross_entropy(noisy.logits, clean.values).sum(-1)


def kl(noisy: Code, clean: Code) -> Array:
    """Computes the Bernoulli divergence KL(`clean` ‖ `noisy`), summed over the units.

    Unlike `cross_entropy`, it excludes the entropy of `clean.values`, whose minimisation saturates
    the units.

    Args:
        noisy: The code of the corrupted rows.
        clean: The code of the clean rows.

    Returns:
        The distance for each row.
    """
    entropy = losses.cross_entropy(clean.logits, clean.values)
    return (losses.cross_entropy(noisy.logits, clean.values) - entropy).sum(-1)


def squared(noisy: Code, clean: Code) -> Array:
    """Computes the squared Euclidean distance between `noisy.values` and `clean.values`.

    An encoder with untied weights can reduce this distance by scaling down its outputs (§2.3 of
    "Revisiting Denoising Auto-Encoders").

    Args:
        noisy: The code of the corrupted rows.
        clean: The code of the clean rows.

    Returns:
        The distance for each row.
    """
    return losses.squared(noisy.values, clean.values).sum(-1)


def normalized(noisy: Code, clean: Code) -> Array:
    """Computes the squared distance divided by the total variance of `clean` over the batch.

    The result is invariant to the scale of the code. For a single row, which has no variance, the
    divisor is the squared norm of `clean.values`.

    Args:
        noisy: The code of the corrupted rows.
        clean: The code of the clean rows.

    Returns:
        The distance for each row.
    """
    rows = clean.values.reshape(-1, clean.values.shape[-1])
    variances = jnp.var(rows, axis=0) if len(rows) > 1 else jnp.square(rows)
    return squared(noisy, clean) / (variances.sum() + 1e-12)
