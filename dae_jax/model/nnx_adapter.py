"""Presents a Flax NNX module as a Linen module."""

# `nnx.bridge.ToLinen` is not used: its variables have integer keys for the layers of a sequence,
# which JSON converts to strings, and it then ignores the stored weights with only a warning.

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax import nnx
from jax import Array

from dae_jax.errors import DaeError


class NnxAdapter(nn.Module):
    """A Linen module that stores the variables of an NNX module, and rebuilds it in each call.

    Attributes:
        build: The function from `rngs` to the NNX module.
        nnx_name: The class name of the NNX module.
        nnx_convolution_rank: The largest axis count of its convolutions, or None if it has none.
        input_shape: Its attribute of that name, or ().
        has_fixed_weights: Whether the initial weights are the same for every seed.
    """

    build: Callable[..., nnx.Module]
    nnx_name: str
    nnx_convolution_rank: int | None
    input_shape: tuple[int, ...]
    has_fixed_weights: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        """Returns the NNX module's output for `x`, in training mode if `train` is true."""
        init_key = self.make_rng("params") if self.is_initializing() else jax.random.key(0)
        rngs = nnx.Rngs(self.make_rng("dropout") if self.has_rng("dropout") else jax.random.key(0))
        partition: Any = nnx.split(
            self.build(rngs=nnx.Rngs(init_key)), nnx.Param, nnx.RngKey, nnx.RngCount, ...
        )
        graph, params, rng_keys, rng_counts, state = partition
        params = _map_with_name(lambda name, value: self.param(name, lambda _: value), params)
        state = _map_with_name(
            lambda name, value: self.variable("batch_stats", name, lambda: value).value, state
        )
        # The keys that the module holds would repeat one dropout mask in every step.
        rng_keys = jax.tree.map(lambda key: jax.random.split(rngs(), key.shape), rng_keys)
        module = nnx.merge(graph, params, rng_keys, rng_counts, state, copy=True)
        (module.train if train else module.eval)()
        parameters = {*inspect.signature(module.__call__).parameters}
        if isinstance(module, nnx.Sequential):
            parameters.add("rngs")  # It forwards `rngs` to the layers that accept it.
        options = {"train": train, "rngs": rngs}
        outputs = module(x, **{name: options[name] for name in options if name in parameters})
        if self.is_mutable_collection("batch_stats") and train:
            _map_with_name(self._update_state, nnx.state(module))
        return outputs

    def _update_state(self, name: str, value: Array) -> None:
        if self.has_variable("batch_stats", name):
            self.put_variable("batch_stats", name, value)


def wrap_nnx_module(source: Any) -> NnxAdapter:
    """Wraps an NNX module, or a function that builds one from the keyword argument `rngs`.

    Returns:
        The Linen module.

    Raises:
        DaeError: If `source` is neither.
    """
    is_instance = isinstance(source, nnx.Module)
    # Compiled code is cached, so later changes to an instance must not reach it.
    snapshot = nnx.clone(source) if is_instance else None
    build: Any = (lambda rngs: snapshot) if is_instance else source
    adapters = []

    def inspect_module() -> None:
        if isinstance(module := build(rngs=nnx.Rngs(0)), nnx.Module):
            kernel_ranks = [
                len(node.kernel_size)
                for _, node in nnx.iter_graph(module)
                if isinstance(node, nnx.Conv | nnx.ConvTranspose)
            ]
            name, input_shape = type(module).__qualname__, getattr(module, "input_shape", ())
            rank = max(kernel_ranks, default=None)
            adapters.append(NnxAdapter(build, name, rank, tuple(input_shape), is_instance))

    if callable(build) and _accepts_only_rngs(build):
        jax.eval_shape(inspect_module)  # Allocates no weights.
    if not adapters:
        raise DaeError(
            "encoder and decoder must be a Linen module, an NNX module, or a function such as "
            f"lambda rngs: nnx.Linear(64, 8, rngs=rngs), not {source!r}."
        )
    return adapters[0]


def _accepts_only_rngs(function: Callable[..., Any]) -> bool:
    # The signature of an NNX class is that of its metaclass, which accepts any arguments.
    is_class = isinstance(function, type)
    try:
        inspect.signature(function.__init__ if is_class else function).bind(  # type: ignore[misc]
            *[None] * is_class, rngs=None
        )
    except TypeError:
        return False
    return True


def _map_with_name(function: Callable[[str, Array], Any], state: Any) -> Any:
    """Returns `state` with each array replaced by `function(name, array)`, for a unique name."""

    def apply_function(path: Any, value: Array) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return function(name.removesuffix(".value"), value)

    return jax.tree.map_with_path(apply_function, state)
