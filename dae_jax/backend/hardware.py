"""Precision, device memory, and the distribution of work over devices and threads."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import platform
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import flax.serialization
import jax
import joblib
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dae_jax.errors import lookup_option
from dae_jax.model.products import Products

# Below this weight count, casting costs as much time as the faster matmul saves.
_MIN_BFLOAT16_WEIGHT_COUNT = 2**13
# The memory budget of one thread of `map_on_owning_device`, mostly for a probe's features.
_BYTES_PER_THREAD = 2**32
_MAX_THREADS_PER_ACCELERATOR = 4


def is_cpu_backend() -> bool:
    """Returns whether JAX's default backend is the CPU."""
    return jax.default_backend() == "cpu"


@functools.cache
def read_cpu_features() -> str:
    """Returns the CPU feature flags from /proc/cpuinfo, or else the host name and machine type."""
    path = pathlib.Path("/proc/cpuinfo")
    match = path.exists() and re.search(r"^(flags|Features)\b.*", path.read_text(), re.MULTILINE)
    return match[0] if match else f"{platform.node()} {platform.machine()}"


@functools.cache
def has_fast_bfloat16() -> bool:
    """Returns whether the default device has native bfloat16 matmuls."""
    if is_cpu_backend():
        return any(feature in read_cpu_features() for feature in ("avx512_bf16", "amx_bf16"))
    # NVIDIA GPUs have them from compute capability 8; Colab's T4 is 7.5.
    compute_capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return not compute_capability.startswith(("5.", "6.", "7."))


def select_matmul_precision(precision: str, weight_count: int) -> Products:
    """Selects the matmul precision of a layer.

    Args:
        precision: "float32", "bfloat16", or "auto" for bfloat16 where it is faster.
        weight_count: The element count of the layer's largest weight matrix.

    Returns:
        The matmul implementation for that precision.

    Raises:
        DaeError: If `precision` is not "float32", "bfloat16" or "auto".
    """
    is_faster = weight_count >= _MIN_BFLOAT16_WEIGHT_COUNT and has_fast_bfloat16()
    uses_bfloat16 = {"auto": is_faster, "float32": False, "bfloat16": True}
    return Products(half=lookup_option("precision", precision, uses_bfloat16))


def get_device_memory() -> int:
    """Returns the total memory of one device, in bytes.

    The total is returned instead of the free memory, because the free memory varies and would
    change the chunk size of a resumed run.
    """
    stats = jax.local_devices()[0].memory_stats() or {}
    host_memory = psutil.virtual_memory().total
    return stats.get("bytes_limit") or min([host_memory, *read_cgroup_memory_limits()])


def read_cgroup_memory_limits(root: pathlib.Path = pathlib.Path("/")) -> list[int]:
    """Returns the memory limits, in bytes, of this process's cgroup and its ancestors.

    `root` is the directory that contains the Linux `proc` and `sys` file systems.
    """
    cgroup_file, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    paths = []
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else []:
        _, controllers, cgroup_name = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        cgroup = pathlib.Path(cgroup_name.lstrip("/"))
        paths += [mount / controllers / group / file_name for group in (cgroup, *cgroup.parents)]
    limits = [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
    return [int(limit) for limit in limits if limit.isdigit()]


@dataclasses.dataclass(frozen=True)
class DeviceLayout:
    """The assignment of a sweep's members and batch rows to devices and worker threads.

    A member is one of the networks that a hyperparameter sweep trains together.

    Attributes:
        mesh: The devices, with axes "members" and "rows".
        thread_count: On a single CPU device, the number of worker threads, one per core, that
            members are split over. XLA's thread pool runs small matmuls slower than one core.
    """

    mesh: Mesh
    thread_count: int = 1

    @classmethod
    def create(cls, member_count: int, shard_batch: bool) -> Self:
        """Returns a layout that shards `member_count` members over all devices.

        If `member_count` is 1, the rows of each batch are sharded instead, provided that
        `shard_batch` is true or there are multiple processes. Otherwise the single member uses one
        device.
        """
        devices = np.array(jax.devices())
        row_device_count = len(devices) if shard_batch or jax.process_count() > 1 else 1
        device_grid = devices[:, None] if member_count > 1 else devices[None, :row_device_count]
        core_count = joblib.cpu_count() if is_cpu_backend() and len(devices) == 1 else 1
        return cls(Mesh(device_grid, ("members", "rows")), min(core_count, member_count))

    def pad_member_count(self, member_count: int) -> int:
        """Returns `member_count` rounded up to divide evenly among the devices or threads."""
        return member_count + -member_count % (self.mesh.shape["members"] * self.thread_count)

    def call_in_threads(self, function: Callable[..., Any], *trees: Any) -> Any:
        """Returns `function(*trees)`, computed in `thread_count` worker threads.

        Each array of `trees` is split along its first (member) axis into one shard per thread, and
        the threads' results are concatenated along that axis.
        """
        if self.thread_count == 1:
            return function(*trees)

        def run_shard(index: int) -> Any:
            shard = jax.tree.map(
                lambda array: np.split(np.asarray(array), self.thread_count)[index], trees
            )
            return jax.device_get(function(*self.put_on_devices(shard, "members")))

        with ThreadPoolExecutor(self.thread_count) as executor:
            results = list(executor.map(run_shard, range(self.thread_count)))
        merged_results = jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)
        return self.put_on_devices(merged_results, "members")

    def map_on_owning_device[T](
        self, function: Callable[[int], T], indices: Sequence[int], member_count: int
    ) -> list[T]:
        """Calls `function` for each index, concurrently, on the device that trained that member.

        Args:
            function: A function from a member's index to a result, which may consist of lists,
                dicts, arrays, numbers and strings.
            indices: The indices of the members to process.
            member_count: The number of members that were trained together.

        Returns:
            The results in the order of `indices`, in every process.
        """
        devices = self.mesh.devices[:, 0]
        shard_size = self.pad_member_count(member_count) // len(devices)
        local_indices = [
            i for i in indices if devices[i // shard_size].process_index == jax.process_index()
        ]
        # With one thread, an accelerator would idle while the host prepares each member's rows.
        max_threads = min(_MAX_THREADS_PER_ACCELERATOR, joblib.cpu_count(), len(local_indices))
        thread_count = self.thread_count if is_cpu_backend() else max_threads
        thread_count = max(1, min(thread_count, get_device_memory() // _BYTES_PER_THREAD))
        worker_count = thread_count * len({i // shard_size for i in local_indices})

        def run_member(index: int) -> list[Any]:
            device_scope = jax.default_device(devices[index // shard_size])
            with device_scope if len(devices) > 1 else contextlib.nullcontext():
                return [index, function(index)]

        with ThreadPoolExecutor(max(1, worker_count)) as executor:
            # Only the main thread receives KeyboardInterrupt, so sequential work stays on it.
            map_function: Any = executor.map if worker_count > 1 else map
            local_indices.sort(key=lambda i: i % shard_size)
            results = dict(_allgather_items(list(map_function(run_member, local_indices))))
        return [results[index] for index in indices]

    def constrain_sharding(self, tree: Any, *axes: str) -> Any:
        """Returns `tree` with its arrays sharded along the mesh `axes`; for use in jitted code."""
        if self.mesh.size == 1:
            return tree
        return jax.lax.with_sharding_constraint(tree, self._get_sharding(*axes))

    def put_on_devices(self, tree: Any, *axes: str) -> Any:
        """Returns device copies of the host arrays of `tree`, sharded along the mesh `axes`.

        The arrays are replicated along the other mesh axes.
        """
        sharding = self._get_sharding(*axes)
        if jax.process_count() == 1:
            return jax.device_put(tree, sharding)
        return jax.tree.map(
            lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__),
            tree,
        )

    def _get_sharding(self, *axes: str) -> Any:
        if self.mesh.size == 1:
            return self.mesh.devices.item()
        return NamedSharding(self.mesh, PartitionSpec(*axes))


def copy_to_host(tree: Any) -> Any:
    """Returns NumPy copies of the arrays of `tree`, gathered from all processes.

    The copies remain valid after the device buffers are donated.
    """
    if jax.process_count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(np.array, jax.device_get(tree))


def _allgather_items(items: list[Any]) -> list[Any]:
    """Returns the concatenation of every process's `items`, in every process."""
    if jax.process_count() == 1:
        return items
    payload = np.frombuffer(flax.serialization.msgpack_serialize(items), np.uint8)
    sizes = multihost_utils.process_allgather(np.array(len(payload)))
    # Padding to a power of two avoids recompiling the all-gather for each chunk of members.
    padded_size = 2 ** int(sizes.max()).bit_length()
    payloads = multihost_utils.process_allgather(np.pad(payload, (0, padded_size - len(payload))))
    return [
        item
        for data, size in zip(payloads, sizes, strict=True)
        for item in flax.serialization.msgpack_restore(data[:size].tobytes())
    ]


def broadcast_decision(decision: bool) -> bool:
    """Returns process 0's `decision`, in every process."""
    if jax.process_count() == 1:
        return decision
    return bool(multihost_utils.broadcast_one_to_all(np.array(decision)))
