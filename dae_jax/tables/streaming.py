"""Streaming of tables that do not fit in memory.

The schema is inferred from a sample of the rows, and the parsed values are stored on disk.
"""

import dataclasses
import itertools
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

from dae_jax.config import get_cache_directory
from dae_jax.errors import DaeError
from dae_jax.tables.columns import is_binary_or_nested
from dae_jax.tables.schema import MAX_CATEGORIES

MAX_VALUES_IN_MEMORY = 2**24
_CHUNK_VALUE_COUNT = _SAMPLE_VALUE_COUNT = 2**22
_BLOCK_VALUE_COUNT = 2**13

FrameReader = Callable[[], Iterator[pd.DataFrame]]


@dataclasses.dataclass(frozen=True, eq=False)
class StreamedTable:
    """A table that is read from its file on demand.

    Attributes:
        read_frames: Returns a new iterator over the file's rows, in chunks.
        row_count: The number of rows in the file.
        sample: Random rows, the first and last rows, and one row for each value of the
            low-cardinality columns, in file order.
        sample_indices: The index in the file of each row of `sample`.
    """

    read_frames: FrameReader
    row_count: int
    sample: pd.DataFrame
    sample_indices: np.ndarray
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the column count."""
        return self.row_count, self.sample.shape[1]

    def drop(self, columns: Any) -> "StreamedTable":
        """Returns the table without `columns`, like `DataFrame.drop`."""
        return dataclasses.replace(self, sample=self.sample.drop(columns=columns))

    def __getitem__(self, name: Any) -> pd.Series:
        return pd.concat([frame[name] for frame in self.read_frames()])

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise DaeError("A streamed table supports only training: load it without stream.")


def load_or_sample_table(
    read_frames: FrameReader, stream: bool | None
) -> pd.DataFrame | StreamedTable:
    """Loads a table into memory, or samples it for streaming.

    Args:
        read_frames: Returns a new iterator over the table's rows, in chunks.
        stream: Whether to stream. None streams tables that exceed `MAX_VALUES_IN_MEMORY`.

    Returns:
        A frame with all rows, or a `StreamedTable`.
    """
    chunks, buffer, value_count = _merge_frames(read_frames()), [], 0
    for chunk in chunks:
        buffer.append(chunk)
        value_count += chunk.size
        if stream or (stream is None and value_count > MAX_VALUES_IN_MEMORY):
            # Popping frees each buffered chunk as soon as it is sampled.
            buffered_chunks = (buffer.pop(0) for _ in range(len(buffer)))
            return _sample_table(read_frames, itertools.chain(buffered_chunks, chunks))
    return pd.concat(buffer)


def get_table_sample(x: Any) -> Any:
    """Returns `x.sample` if `x` is a `StreamedTable`, and otherwise `x`."""
    return x.sample if isinstance(x, StreamedTable) else x


def iterate_table_chunks(table: pd.DataFrame | StreamedTable) -> Iterator[pd.DataFrame]:
    """Returns an iterator over the rows of `table` in chunks; an in-memory frame is one chunk."""
    return _merge_frames(table.read_frames()) if isinstance(table, StreamedTable) else iter([table])


def _merge_frames(frames: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Yields `frames` concatenated into chunks large enough to amortise per-column overhead."""
    buffer, value_count = [], 0
    for frame in frames:
        buffer.append(frame)
        if (value_count := value_count + frame.size) >= _CHUNK_VALUE_COUNT:
            yield pd.concat(buffer)
            buffer, value_count = [], 0
    if buffer:
        yield pd.concat(buffer)


def _sample_table(read_frames: FrameReader, chunks: Iterator[pd.DataFrame]) -> StreamedTable:
    """Returns the table of `read_frames`, with a sample that is drawn from its rows `chunks`.

    The sample is a reservoir sample in file order. It includes the first and last rows, and gives
    priority to the first occurrence of each value of a low-cardinality column.
    """
    rng, row_count, first_chunk = np.random.default_rng(0), 0, next(chunks)
    sample_size = max(1000, _SAMPLE_VALUE_COUNT // first_chunk.shape[1])
    is_nested = [is_binary_or_nested(series) for _, series in first_chunk.items()]
    seen_values = {i: set[str]() for i in range(len(is_nested)) if not is_nested[i]}
    sample, keys, indices = first_chunk[:0], np.empty(0), np.empty(0, int)
    for chunk in itertools.chain([first_chunk], chunks):
        # The rows with the smallest random keys are kept. Required rows get negative keys.
        chunk_keys = rng.random(len(chunk))
        chunk_keys[0] -= 0 if row_count else np.inf
        chunk_keys[_find_new_values(chunk, seen_values)] -= 1
        chunk_keys[-1] = -2 - row_count
        keys = np.hstack([keys, chunk_keys])
        indices = np.hstack([indices, row_count + np.arange(len(chunk))])
        row_count += len(chunk)
        selected_indices = np.sort(np.argsort(keys, kind="stable")[:sample_size])
        sample = pd.concat([sample, chunk]).iloc[selected_indices]
        keys, indices = keys[selected_indices], indices[selected_indices]
    sample.attrs["row_count"] = row_count
    return StreamedTable(read_frames, row_count, sample, indices)


def _find_new_values(chunk: pd.DataFrame, seen_values: dict[int, set[str]]) -> list[int]:
    """Finds the first occurrence in `chunk` of each value that is not in `seen_values`.

    Args:
        chunk: The rows to search.
        seen_values: The distinct values in earlier chunks, by column index. New values are added
            in place, and a column with more than `2 * MAX_CATEGORIES` distinct values is removed.

    Returns:
        The row index in `chunk` of the first occurrence of each new value.
    """
    row_indices: list[int] = []
    for column_index, known_values in list(seen_values.items()):
        distinct_values = chunk.iloc[:, column_index].reset_index(drop=True).drop_duplicates()
        if max(len(distinct_values), len(known_values)) > 2 * MAX_CATEGORIES:
            del seen_values[column_index]
            continue
        index_by_value = {str(value): i for i, value in distinct_values.items()}
        row_indices += [i for value, i in index_by_value.items() if value not in known_values]
        known_values.update(index_by_value)
    return row_indices


class DiskBackedArray:
    """A read-only 2-D float64 array in an anonymous Arrow file, deleted when the process exits.

    Rows are read in blocks. A memory map is not used because its pages would count towards the
    resident memory of the process.

    Args:
        chunks: The rows, as arrays of shape [row_count, column_count].
        column_count: The number of columns.
    """

    ndim = 2

    def __init__(self, chunks: Iterable[np.ndarray], column_count: int) -> None:
        # The system's temporary directory may be a RAM-backed file system.
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=get_cache_directory())  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.block_row_count, row_count = max(2, _BLOCK_VALUE_COUNT // column_count), 0
        schema, remainder = pa.schema({"values": pa.float64()}), np.empty((0, column_count))
        with pa.ipc.new_file(pa.PythonFile(file, "w"), schema) as writer:
            for chunk in chunks:
                row_count, rows = row_count + len(chunk), np.vstack([remainder, chunk])
                stop = len(rows) - len(rows) % self.block_row_count
                table, remainder = pa.table([rows[:stop].ravel()], schema=schema), rows[stop:]
                writer.write_table(table, self.block_row_count * column_count)
            writer.write_table(pa.table([remainder.ravel()], schema=schema))
        self.shape, self._lock = (row_count, column_count), threading.Lock()
        self._reader = pa.ipc.open_file(pa.PythonFile(file, "r"))

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        rows, sort_order = np.empty((len(index), self.shape[1])), np.argsort(index, kind="stable")
        block_indices, offsets = np.divmod(index[sort_order], self.block_row_count)
        starts = np.flatnonzero(np.diff(block_indices, prepend=-1)).tolist()
        with self._lock:
            for start, stop in itertools.pairwise([*starts, len(index)]):
                block = self._reader.get_batch(block_indices[start])[0].to_numpy()
                rows[sort_order[start:stop]] = block.reshape(-1, self.shape[1])[offsets[start:stop]]
        return rows
