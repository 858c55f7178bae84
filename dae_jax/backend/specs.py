"""Support for passing specs, the frozen dataclasses that describe a model, to jitted functions."""

# Specs are traversed by reflection, not registered with `jax.tree_util.register_dataclass` or
# `flax.struct`. Registration fixes each field as static or as a subtree, but a field such as
# `Layer.likelihood` holds either a built-in component with traced arrays or a user's unregistered
# dataclass, which as a subtree would be an invalid `jax.jit` argument. Specs must also stay
# hashable outside `jax.jit`, so their traced fields are tuples, which JAX would split into scalars.

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from dae_jax.backend.compilation import CachedJit


def map_spec(function: Callable[[Any], Any], spec: Any) -> Any:
    """Returns `spec` with `function` applied to each dataclass in it, innermost first."""
    if type(spec) is tuple and spec and dataclasses.is_dataclass(spec[0]):
        items = tuple(map_spec(function, item) for item in spec)
        return spec if all(map(operator.is_, items, spec)) else items
    if not dataclasses.is_dataclass(spec) or isinstance(spec, type):
        return spec
    changes = {}
    for field in dataclasses.fields(spec):
        value = getattr(spec, field.name) if field.compare else None
        if (new_value := map_spec(function, value)) is not value:
            changes[field.name] = new_value
    return function(dataclasses.replace(spec, **changes) if changes else spec)


class SpecJit:
    """A jitted function whose first argument is a spec (a frozen dataclass) or a tuple of specs.

    The spec is a static argument, except for the fields with `traced` in their metadata. Those
    fields hold values that were fitted to the data, and are passed as arrays, so that datasets of
    equal shape share one compilation. `options` are passed to `jax.jit`.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        def call_with_spec(partition: _PartitionedSpec, *arguments: Any) -> Any:
            spec = _map_traced_fields(
                lambda placeholder: partition.arrays[placeholder.array_index], partition.static
            )
            return function(spec, *arguments)

        call_with_spec.__name__ = function.__name__
        self._jitted = CachedJit(call_with_spec, **options)
        functools.update_wrapper(self, function)

    def __call__(self, spec: Any, *arguments: Any) -> Any:
        """Returns the function's result for `spec` and `arguments`, compiling it if necessary."""
        return self._jitted(_partition_spec(spec), *arguments)

    def compile(self, spec: Any, *arguments: Any) -> None:
        """Compiles the function for `spec` and the types of `arguments`, without calling it."""
        self._jitted.compile(_partition_spec(spec), *arguments)


spec_jit = SpecJit


class _Placeholder(NamedTuple):
    array_index: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _PartitionedSpec:
    """A spec with a `_Placeholder` in each traced field, and the arrays of those fields."""

    static: Any = dataclasses.field(metadata={"static": True})
    arrays: list[Any]


@functools.lru_cache(maxsize=32)
def _partition_spec(spec: Any) -> _PartitionedSpec:
    arrays = []

    def extract_array(values: Any) -> _Placeholder:
        arrays.append(np.array(values, np.float32))
        return _Placeholder(len(arrays) - 1)

    return _PartitionedSpec(_map_traced_fields(extract_array, spec), arrays)


def _map_traced_fields(function: Callable[[Any], Any], spec: Any) -> Any:
    """Returns `spec` with `function` applied to the value of each non-empty traced field."""

    def replace_fields(node: Any) -> Any:
        names = [field.name for field in dataclasses.fields(node) if field.metadata.get("traced")]
        changes = {name: function(value) for name in names if len(value := getattr(node, name))}
        return dataclasses.replace(node, **changes) if changes else node

    return map_spec(replace_fields, spec)
