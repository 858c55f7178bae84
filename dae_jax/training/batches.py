"""The order of training batches for each network of a sweep, and their transfer to the devices."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from dae_jax.backend import hardware
from dae_jax.backend.hardware import DeviceLayout
from dae_jax.io.rows import Rows, make_fixed_permutation, pad_rows, round_up_to_bucket

_MAX_RESIDENT_CPU_BYTES = 2**30
_STREAMED_BLOCK_BYTES = 2**25
# The size of the shuffle buffer, in contiguous reads.
_SHUFFLE_BUFFER_READS = 1024


def get_max_resident_bytes() -> int:
    """Returns the maximum size in bytes of device-resident data; larger datasets are streamed."""
    max_bytes = hardware.get_device_memory() // 4
    return min(max_bytes, _MAX_RESIDENT_CPU_BYTES) if hardware.is_cpu_backend() else max_bytes


class BatchSource:
    """Rows and optional labels, resident on the devices if they fit and streamed otherwise.

    Args:
        rows: The inputs.
        labels: One label per row, if the loss is supervised.
        labelled: A mask of the rows that have a label.
        weights: The weight of each row in the supervised loss.
    """

    def __init__(
        self,
        rows: Rows,
        labels: np.ndarray | None = None,
        labelled: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self.rows, self.labelled = rows, labelled
        targets = {"y": labels, "labelled": labelled, "weight": weights}
        self._targets = {
            name: np.nan_to_num(array) for name, array in targets.items() if array is not None
        }
        exceeds_limit = 4 * len(rows) * rows.width > get_max_resident_bytes()
        self.is_streamed = exceeds_limit or rows.is_sparse or rows.block_row_count > 1
        self._resident_data: dict[DeviceLayout, Any] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def gather_batch(self, index: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the rows at the indices `index` as a dict of arrays.

        The key `x` holds the inputs. The keys `y`, `labelled` and `weight` hold the labels, the
        label mask and the row weights, if the source has them.
        """
        return {"x": self.rows.take(index)} | {
            name: array[index] for name, array in self._targets.items()
        }

    def sample_indices(self, size: int) -> np.ndarray:
        """Returns up to `size` row indices in a fixed random order, excluding unlabelled rows.

        If the `labelled` mask is None, every row is eligible.
        """
        index = make_fixed_permutation(len(self))
        return (index if self.labelled is None else index[self.labelled[index]])[:size].copy()

    def get_max_block_steps(self, rows_per_step: int) -> int:
        """Returns the maximum number of steps whose batches can be loaded as one block.

        Each step reads `rows_per_step` rows. A streamed block is limited to
        `_STREAMED_BLOCK_BYTES`, but has at least one step. For device-resident data the result is
        2³¹, which imposes no limit.
        """
        step_bytes = 4 * rows_per_step * self.rows.width
        return max(1, _STREAMED_BLOCK_BYTES // step_bytes) if self.is_streamed else 2**31

    def load_block(
        self, index: np.ndarray, step_count: int, layout: DeviceLayout
    ) -> tuple[Any, Any]:
        """Returns the device arrays for a block of steps, and the batch indices into those arrays.

        A streamed source transfers only the rows that the block uses. Any other source transfers
        all its rows once and reuses them.

        Args:
            index: The [members, steps, batch] row indices into this source.
            step_count: The number of leading steps of `index` that are used; the rest are padding.
            layout: The devices that receive the arrays.
        """
        if self.is_streamed:
            unique_rows, inverse_indices = np.unique(index[:, :step_count], return_inverse=True)
            index = index.copy()
            index[:, :step_count] = inverse_indices.reshape(len(index), step_count, -1)
            padded_rows = pad_rows(unique_rows, min(index.size, round_up_to_bucket(len(self))))
            data = layout.put_on_devices(self.gather_batch(padded_rows))
        else:
            if layout not in self._resident_data:
                all_rows = pad_rows(np.arange(len(self)), round_up_to_bucket(len(self)))
                self._resident_data = {layout: layout.put_on_devices(self.gather_batch(all_rows))}
            data = self._resident_data[layout]
        return data, layout.put_on_devices(index, "members")


class Sources(NamedTuple):
    """The training and optional validation data of a stage."""

    train: BatchSource
    valid: BatchSource | None


@dataclasses.dataclass(frozen=True)
class BatchOrder:
    """An independent permutation of the rows for every (seed, stage, epoch).

    The last batch of an epoch is padded with the first rows of that epoch. The padding rows have
    zero weight in the loss.

    Attributes:
        row_count: The number of training rows.
        batch_size: The number of rows per step.
        stage: The stage index, which is part of the seed.
        rows_per_read: The number of contiguous rows in one disk read. The reads are shuffled,
            and then the rows within each shuffle buffer.
    """

    row_count: int
    batch_size: int
    stage: int
    rows_per_read: int = 1

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch, including a partial one."""
        return -(-self.row_count // self.batch_size)

    def get_batch_indices(
        self, seeds: np.ndarray, start: int, stop: int, length: int
    ) -> np.ndarray:
        """Returns the row indices of the steps in `range(start, stop)` for each of `seeds`.

        The result has the shape [len(seeds), length, batch_size], and is zero-padded to `length`
        steps.
        """
        indices = np.zeros((len(seeds), length, self.batch_size), np.int32)
        step = start
        while step < stop:
            epoch, offset = divmod(step, self.steps_per_epoch)
            step_count = min(stop - step, self.steps_per_epoch - offset)
            batches = _get_epoch_batches(self, tuple(seeds.tolist()), epoch)
            indices[:, step - start :][:, :step_count] = batches[:, offset : offset + step_count]
            step += step_count
        return indices


@functools.lru_cache(maxsize=1)
def _get_epoch_batches(order: BatchOrder, seeds: tuple[int, ...], epoch: int) -> np.ndarray:
    shape = order.steps_per_epoch, order.batch_size
    batches = {seed: np.resize(_permute_rows(order, seed, epoch), shape) for seed in set(seeds)}
    return np.array([batches[seed] for seed in seeds])


def _permute_rows(order: BatchOrder, seed: int, epoch: int) -> np.ndarray:
    rng, read_size = np.random.default_rng([seed, order.stage, epoch]), order.rows_per_read
    read_order = rng.permutation(-(-order.row_count // read_size)).astype(np.int32)
    if read_size == 1:
        return read_order
    indices = (read_size * read_order[:, None] + np.arange(read_size, dtype=np.int32)).ravel()
    for start in range(0, len(indices), read_size * _SHUFFLE_BUFFER_READS):
        rng.shuffle(indices[start : start + read_size * _SHUFFLE_BUFFER_READS])
    return indices[indices < order.row_count]
