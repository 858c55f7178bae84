"""Reconstruction losses. A call `loss(outputs, targets)` returns the loss of each element."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

Loss = Callable[[Array, Array], Array]


@jax.custom_jvp
def softplus(logits: Array) -> Array:
    """Returns log(1 + exp(logits)), with a derivative that does not evaluate the logarithm."""
    return jax.nn.softplus(logits)


softplus.defjvps(lambda tangent, _, logits: tangent * jax.nn.sigmoid(logits))


def cross_entropy(logits: Array, targets: Array) -> Array:
    """Computes −x log z − (1 − x) log(1 − z) for x = `targets` and z = sigmoid(logits).

    Args:
        logits: The decoder's outputs before the sigmoid.
        targets: The target values, in [0, 1].

    Returns:
        The elementwise loss, which is finite for every finite logit.

    Examples:
        >>> round(float(cross_entropy(jnp.array(0.0), jnp.array(1.0))), 4)
        0.6931
    """
    return softplus(logits) - targets * logits


def squared(outputs: Array, targets: Array) -> Array:
    """Computes (outputs − targets)², the loss of a linear decoder.

    Args:
        outputs: The decoder's outputs.
        targets: The target values.

    Returns:
        The elementwise loss.
    """
    return jnp.square(outputs - targets)
