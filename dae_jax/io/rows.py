"""A lazy view of selected rows of an array, a memory map or a sparse matrix."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

_VALUES_PER_CHUNK = 2**20


def get_rows_per_chunk(width: int) -> int:
    """Returns the number of rows of `width` columns to process in one chunk."""
    return max(1, _VALUES_PER_CHUNK // max(1, width))


def get_sample_size(width: int) -> int:
    """Returns the number of rows to sample for statistics of data with `width` columns.

    The result is `get_rows_per_chunk(width)`, clipped to the range from 40 to 512.
    """
    return int(np.clip(get_rows_per_chunk(width), 40, 512))


def make_fixed_permutation(row_count: int) -> np.ndarray:
    """Returns a pseudorandom permutation of `range(row_count)`, generated with a fixed seed."""
    return np.random.default_rng(0).permutation(row_count)


def round_up_to_bucket(row_count: int) -> int:
    """Returns `row_count` rounded up to the next of a small set of sizes, the smallest being 64.

    Arrays with similar row counts are padded to the same size, so JAX compiles only once for them.
    """
    step = 2 ** max(row_count.bit_length() - 3, min((row_count - 1).bit_length(), 12), 6)
    return row_count + -row_count % step


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Returns `array` extended to `row_count` rows by repeating its rows cyclically.

    Unlike padding with zeros, repetition approximately preserves the statistics of a batch.
    """
    return array if len(array) == row_count else array[np.arange(row_count) % len(array)]


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an uninitialised array of `shape` and `dtype` that is aligned to 64 bytes.

    With this alignment, JAX can use the array on the CPU without copying it.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:byte_count].view(dtype).reshape(shape)


def read_dense_rows(source: Any, index: np.ndarray | slice) -> np.ndarray:
    """Returns `source[index]` as a dense array of shape [row_count, width]."""
    rows = source[index]
    rows = rows.toarray() if scipy.sparse.issparse(rows) else np.asarray(rows)
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:])))


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A lazy view of `transform(source[index])`, evaluated when rows are read.

    Attributes:
        source: An array, a memory map, a sparse matrix or a disk-backed array.
        index: The indices of the selected rows of `source`.
        transform: The function that is applied to each dense chunk.
        output_width: The number of columns that `transform` returns, if it changes the width.
    """

    source: Any
    index: np.ndarray
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    output_width: int | None = None

    @classmethod
    def from_array(cls, array: Any) -> "Rows":
        """Returns a view of all rows of `array`, with no transform."""
        return cls(array, np.arange(len(array)))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def width(self) -> int:
        """The number of columns after `transform`."""
        return self.output_width or self.source_width

    @property
    def source_width(self) -> int:
        """The number of values in a flattened row of `source`."""
        return int(np.prod(self.source.shape[1:]))

    @property
    def is_sparse(self) -> bool:
        """Whether `source` is a SciPy sparse matrix."""
        return scipy.sparse.issparse(self.source)

    @property
    def block_row_count(self) -> int:
        """The number of consecutive rows that `source` reads from storage as one block."""
        return getattr(self.source, "block_row_count", 1)

    def select_rows(self, index: np.ndarray | slice) -> "Rows":
        """Returns a view of the rows at `index`, which is relative to this view."""
        return dataclasses.replace(self, index=self.index[index])

    def sample_rows(self, size: int | None = None) -> "Rows":
        """Returns a view of at most `size` rows, drawn with a fixed seed, in shuffled order.

        If `size` is None, it defaults to `get_sample_size(source_width)`.
        """
        size = size or get_sample_size(self.source_width)
        return self.select_rows(make_fixed_permutation(len(self))[:size])

    def iter_chunks(self) -> Iterator[np.ndarray]:
        """Yields the transformed rows in order, as dense chunks of bounded size."""
        chunk_size = get_rows_per_chunk(self.source_width)
        for start in range(0, len(self), chunk_size):
            index = self.index[start : start + chunk_size]
            yield self.transform(read_dense_rows(self.source, index))

    def take(self, index: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Returns the transformed rows at `index` as a float32 array [row_count, width]."""
        rows = self.select_rows(index)
        values, start = allocate_aligned((len(rows), self.width), np.float32), 0
        for chunk in rows.iter_chunks():
            values[start : start + len(chunk)] = chunk
            start += len(chunk)
        return values
