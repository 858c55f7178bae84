"""Applies a compiled function of a model's layers to any number of rows, in fixed-size chunks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dae_jax.backend.compilation import CachedJit
from dae_jax.backend.hardware import is_cpu_backend
from dae_jax.backend.specs import spec_jit
from dae_jax.io.rows import Rows, allocate_aligned, pad_rows
from dae_jax.model.networks import Layer

Layers = tuple[Layer, ...]
RowFunction = Callable[[Layers, Any, Array], Array]


def map_rows(function: RowFunction, layers: Layers, params: Any, rows: Rows) -> np.ndarray:
    """Returns a NumPy array that concatenates `function(layers, params, chunk)` over `rows`.

    `rows` is processed in chunks of a fixed size, so `function` is compiled once.
    """
    chunks = _map_chunks(function, layers, params, rows)
    pending_chunk = next(chunks)
    chunk_size = len(pending_chunk)
    results = allocate_aligned((len(rows), *pending_chunk.shape[1:]), pending_chunk.dtype)
    for start in range(0, len(rows), chunk_size):
        # The next chunk is dispatched before blocking on the current one.
        current_chunk, pending_chunk = pending_chunk, next(chunks, pending_chunk)
        results[start : start + chunk_size] = np.asarray(current_chunk)[: len(rows) - start]
    return results


def map_rows_on_device(function: RowFunction, layers: Layers, params: Any, rows: Rows) -> Any:
    """Returns the same values as `map_rows`, without a transfer from the device to the host.

    The result concatenates `function(layers, params, chunk)` over the chunks of `rows`. It is a
    NumPy array on a CPU backend, and a device array otherwise.
    """
    if is_cpu_backend():
        return map_rows(function, layers, params, rows)
    return _jit_concatenation(len(rows))(list(_map_chunks(function, layers, params, rows)))


def _map_chunks(function: RowFunction, layers: Layers, params: Any, rows: Rows) -> Iterator[Array]:
    layer_widths = [max(layer.hidden, layer.sizes.activations // 4) for layer in layers]
    max_width = max([rows.width, *layer_widths])
    # The chunk size is independent of the row count, so that `function` compiles once and the
    # result for each row is reproducible.
    max_values, max_rows = (2**20, 512) if is_cpu_backend() else (2**24, 4096)
    chunk_size = int(np.clip(max_values // max_width, 16, max_rows))
    params = jax.device_put(params)
    for start in range(0, max(1, len(rows)), chunk_size):
        chunk = pad_rows(rows.take(slice(start, start + chunk_size)), chunk_size)
        yield _jit_row_function(function)(layers, params, chunk)


_jit_row_function = functools.cache(spec_jit)


@functools.lru_cache(maxsize=32)
def _jit_concatenation(row_count: int) -> CachedJit:
    return CachedJit(lambda chunks: jnp.concatenate(chunks)[:row_count])
