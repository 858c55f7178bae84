"""`jax.jit` with backend-specific XLA options and an on-disk cache of executables."""

# JAX's persistent compilation cache is not used, because a corrupted entry must not affect results.
# Measured with JAX 0.12.2 on Python 3.14, where its entries have no checksum:
# - Of 40 single-bit flips in an entry, 5 silently changed the result and 2 killed the process.
# - Writes are not atomic, and a truncated entry is never replaced: it warns on every later run.
# - With a size limit and 5,000 entries, a write takes 0.47 s; `_evict_entries` takes 0.06 s.
# JAX's cache directory is also process-wide and fixed at first use, so it would hold the calling
# application's programs too.

import contextlib
import copyreg
import ctypes
import dataclasses
import functools
import hashlib
import os
import pathlib
import pickle
import platform
import threading
import zlib
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout
from jax.stages import Compiled, Lowered

from dae_jax.backend import hardware
from dae_jax.config import get_cache_directory
from dae_jax.io.files import write_atomically

MAX_CACHE_BYTES = 2**29
# The XLA options for each backend. JAX 0.10.0, 0.11.1 and 0.12.2 accept every option.
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,
        # By default YNNPACK also runs reductions, several times slower over short axes.
        "xla_cpu_experimental_ynn_fusion_type": (
            "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
        ),
    },
    # Autotuning takes longer than most jobs, and makes rounding differ between runs.
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0},
}
_SERIALIZATION_LOCK = threading.Lock()


class CachedJit:
    """A `jax.jit` wrapper for `function` that caches its executables in memory and on disk.

    `options` are passed to `jax.jit`. The JAX backend is not initialised before the first call.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        # Without keep_unused, the program text would not identify the arguments that it takes.
        self._jitted = jax.jit(function, keep_unused=True, **options)

    def __call__(self, *arguments: Any) -> Any:
        """Returns the function's result for `arguments`, compiling it first if necessary."""
        return self.compile(*arguments)(*arguments)

    def compile(self, *arguments: Any) -> Callable[..., Any]:
        """Returns the executable for the types and shardings of `arguments`.

        This method is thread-safe. If jit is disabled or an argument is a tracer, it returns the
        `jax.jit` function instead.
        """
        leaves, treedef = jax.tree.flatten(arguments)
        config = jax.config.values
        if config["jax_disable_jit"] or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._jitted
        signature = tuple(map(_get_leaf_signature, leaves))
        entry = _get_cache_entry(self, treedef, signature, repr(list(config.values())))
        with entry.lock:
            if entry.compiled is None:
                lowered_program = self._jitted.lower(*arguments)
                entry.compiled = _load_or_compile(lowered_program, _get_execution_devices(leaves))
        return entry.compiled


@dataclasses.dataclass
class _CacheEntry:
    """An in-memory executable, and the lock that makes concurrent callers compile it once."""

    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    compiled: Compiled | None = None


@functools.lru_cache(maxsize=512)
def _get_cache_entry(*cache_key: Any) -> _CacheEntry:
    return _CacheEntry()


def clear_compilation_cache() -> None:
    """Clears the in-memory executables of this module and of JAX."""
    _get_cache_entry.cache_clear()
    jax.clear_caches()
    if platform.libc_ver()[0] == "glibc":
        # Otherwise the memory that the compiler's threads freed stays in their malloc arenas.
        ctypes.CDLL(None).malloc_trim(0)


def _get_leaf_signature(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jax.typeof(leaf), leaf.sharding
    return (leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else type(leaf)


def _get_execution_devices(leaves: list[Any]) -> list[Any]:
    """Returns the devices that run a program with the arguments `leaves`, sorted by id."""
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    device_sets = [array.sharding.device_set for array in arrays if array.committed]
    default_device = jax.config.values["jax_default_device"]
    if isinstance(default_device, str | None):
        default_device = jax.local_devices(backend=default_device)[0]
    return sorted(max(device_sets, key=len, default={default_device}), key=lambda device: device.id)


def _load_or_compile(lowered_program: Lowered, devices: list[Any]) -> Compiled:
    """Returns the executable of `lowered_program` for `devices`, using the on-disk cache.

    If the cache entry is missing or corrupted, the program is compiled and the entry is written.
    """
    config, program_text = jax.config.values, lowered_program.as_text()
    options = _COMPILER_OPTIONS.get(jax.default_backend(), {})
    is_enabled = config["jax_enable_compilation_cache"] and not config["jax_compilation_cache_dir"]
    # A callback is an address in this process, and a hoisted constant's value is not in the text.
    is_self_contained = "callback" not in program_text and "jax.const" not in program_text
    if not (is_enabled and is_self_contained) or jax.process_count() > 1:
        return lowered_program.compile(options)
    array_types = jax.tree.leaves((lowered_program.in_avals, lowered_program.out_info))
    device_info = [
        (device.id, device.device_kind, device.client.platform_version) for device in devices
    ]
    software_info = jax.__version__, jax.lib.__version__, os.environ.get("XLA_FLAGS"), options
    cpu_features = hardware.read_cpu_features()
    cache_key = repr((program_text, array_types, device_info, cpu_features, software_info, config))
    path = get_cache_directory() / "compiled" / hashlib.sha256(cache_key.encode()).hexdigest()
    with contextlib.suppress(OSError, zlib.error, jax.errors.JaxRuntimeError):
        executable_bytes = zlib.decompress(path.read_bytes())  # Verifies the checksum.
        path.touch()
        trees = lowered_program.in_tree, lowered_program.out_tree
        return serialize_executable.deserialize_and_load(
            executable_bytes, *trees, devices[0].client, devices
        )
    executable = lowered_program.compile(options)
    with contextlib.suppress(OSError, ValueError, NotImplementedError, pickle.PicklingError):
        executable_bytes = _serialize_executable(executable)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(zlib.compress(executable_bytes, 1))
        _evict_entries(path.parent)
    return executable


def _serialize_executable(executable: Compiled) -> bytes:
    """Serialises `executable`, pickling `Layout.AUTO` by reference during the call."""
    # JAX 0.12 compares this singleton by identity but pickles a copy, so the outputs of a loaded
    # executable would have types that equal no others.
    with _SERIALIZATION_LOCK:
        copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))
        try:
            return serialize_executable.serialize(executable)[0]
        finally:
            del copyreg.dispatch_table[type(Layout.AUTO)]


def _evict_entries(directory: pathlib.Path) -> None:
    """Deletes the least recently used files until `directory` fits in `MAX_CACHE_BYTES`."""
    entries, total_bytes = [(path.stat(), path) for path in directory.iterdir()], 0
    for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (total_bytes := total_bytes + stat.st_size) > MAX_CACHE_BYTES:
            path.unlink()
