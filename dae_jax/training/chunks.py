"""Partitioning of a hyperparameter sweep into chunks that share compiled code and fit in memory.

A member is one pretraining run of the sweep, and a chunk is a set of members that train together.
"""

import collections
import math

import jax

from dae_jax.backend import hardware
from dae_jax.errors import DaeError
from dae_jax.training.specs import RunSpec

# On a CPU, a chunk that exceeds the cache is slower than training its members sequentially.
_CPU_CHUNK_BYTES = 2**25
# The number of copies of the weights and of the activations that training holds in memory. The
# weight copies are the weights, two Adam moments, gradients, casts and the best parameters.
_WEIGHT_COPIES, _ACTIVATION_COPIES = 8, 12
# Below this weight count × batch size, communication between devices outweighs computation.
_MIN_SHARDED_WORK = 2**26


def estimate_member_bytes(spec: RunSpec, row_count: int) -> int:
    """Estimates the device memory, in bytes, to train one member of `spec` on `row_count` rows."""
    weight_count = sum(layer.sizes.weights for layer in spec.stack)
    unit_count = sum(layer.sizes.activations for layer in spec.stack)
    activation_count = min(row_count, spec.batch_size) * unit_count
    value_count = _WEIGHT_COPIES * weight_count + _ACTIVATION_COPIES * activation_count
    return 4 * spec.ensemble_size * value_count


def estimate_state_bytes(spec: RunSpec) -> int:
    """Returns the size in bytes of the weights and two Adam moments of one member of `spec`."""
    return 3 * 4 * spec.ensemble_size * sum(layer.sizes.weights for layer in spec.stack)


def check_memory(spec: RunSpec, row_count: int, keep_models: bool) -> None:
    """Checks that training `spec` requires at most three quarters of the device's memory.

    Args:
        spec: The sweep to train.
        row_count: The number of training rows.
        keep_models: Whether every run's weights are retained, not only the best run's.

    Raises:
        DaeError: If the estimated memory exceeds three quarters of the device's memory.
    """
    required_bytes, device_bytes = (
        estimate_member_bytes(spec, row_count),
        hardware.get_device_memory(),
    )
    if keep_models:
        required_bytes += required_bytes // _WEIGHT_COPIES * spec.run_count
    if required_bytes > 0.75 * device_bytes:
        raise DaeError(
            f"Training needs about {required_bytes / 1e9:,.1f} GB of memory and the device has "
            f"{device_bytes / 1e9:.1f} GB: lower hidden, width or batch_size in dae train or Config"
            + (", or keep only the best model." if keep_models else ".")
        )


def select_next_chunk(
    spec: RunSpec, completed_indices: set[int], row_count: int
) -> tuple[list[int], int]:
    """Returns the member indices of the next chunk of `spec`, and the padded chunk size.

    Members in `completed_indices` are skipped. `row_count` is the number of training rows.
    """
    group = next(group for group in _group_members(spec) if not completed_indices.issuperset(group))
    # All chunks of a group have one size, so that a partial last chunk reuses the compiled step.
    chunk_size = compute_chunk_size(spec, len(group), row_count)
    indices = [index for index in group if index not in completed_indices][:chunk_size]
    # The runs that extend a sweep can be far fewer, and padding would multiply their cost.
    return indices, chunk_size if 2 * len(indices) >= chunk_size else len(indices)


def _group_members(spec: RunSpec) -> list[list[int]]:
    """Returns the member indices of `spec`, grouped by the compiled step that they share.

    Members with an infinite `lam` form a separate group, because their step does not encode the
    clean rows.
    """
    member_groups = collections.defaultdict(list)
    for index, member in enumerate(spec.members):
        member_groups[math.isinf(member.lam)].append(index)
    return list(member_groups.values())


def compute_chunk_size(spec: RunSpec, member_count: int, row_count: int) -> int:
    """Returns the chunk size that splits `member_count` members evenly within the memory budget.

    The memory of one member is estimated from `spec` and the training `row_count`.
    """
    budget_bytes = (
        _CPU_CHUNK_BYTES if hardware.is_cpu_backend() else hardware.get_device_memory() // 3
    )
    members_per_device = max(1, budget_bytes // estimate_member_bytes(spec, row_count))
    max_chunk_size = members_per_device * math.ceil(jax.device_count() / spec.ensemble_size)
    return math.ceil(member_count / math.ceil(member_count / max_chunk_size))


def select_layout(spec: RunSpec, member_count: int, batch_size: int) -> hardware.DeviceLayout:
    """Returns the device layout for training `member_count` members of `spec` together.

    A single network's batch is sharded if `batch_size` times the largest layer's weight count is at
    least `_MIN_SHARDED_WORK`.
    """
    shard_batch = batch_size * max(layer.sizes.weights for layer in spec.stack) >= _MIN_SHARDED_WORK
    return hardware.DeviceLayout.create(member_count * spec.ensemble_size, shard_batch)
