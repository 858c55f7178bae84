"""Substitution of faster primitive operations into a model that is written in stock JAX."""

from dae_jax.backend.convolution import CpuProducts
from dae_jax.backend.hardware import is_cpu_backend
from dae_jax.backend.matmul import TunedProducts
from dae_jax.backend.specs import map_spec
from dae_jax.model.products import Products


def substitute_products[T](spec: T) -> T:
    """Returns `spec` with each `Products` replaced by the fastest subclass for this backend.

    Args:
        spec: A dataclass, such as a layer or an objective, or a tuple of dataclasses.

    Returns:
        A spec that supports only float32 inputs and reverse-mode differentiation.
    """
    subclass = CpuProducts if is_cpu_backend() else TunedProducts
    return map_spec(lambda node: subclass(node.half) if type(node) is Products else node, spec)
