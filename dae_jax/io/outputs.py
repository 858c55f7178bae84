"""Writes results atomically, in chunks, as .npy, delimited text or .parquet."""

import itertools
import pathlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dae_jax.errors import DaeError
from dae_jax.io import text_output
from dae_jax.io.files import write_atomically
from dae_jax.io.formula_guard import FormulaGuard
from dae_jax.io.parquet import UNNAMED_INDEX_PREFIX, ParquetTable
from dae_jax.io.parquet_output import write_parquet
from dae_jax.io.table_files import TEXT_FORMATS, DelimitedTable, Table
from dae_jax.tables import arrow, value_formats

FORMATS = (".npy", *TEXT_FORMATS, ".parquet")


def write_chunks(
    path: pathlib.Path,
    chunks: Iterator[Any],
    source: Table | None = None,
    added: Sequence[str] = (),
    derived: bool = False,
    with_index: bool = True,
    copied: Sequence[str] = (),
) -> list[str]:
    """Writes `chunks` to `path` in the format of its extension.

    Args:
        path: The output file.
        chunks: The output rows, as a sequence of data frames. For .npy, arrays are also accepted.
        source: The input table, if any. `chunks` have one row for each row of `source`, or
            several consecutive repetitions of those rows.
        added: The names of new columns, which are written before the columns of `source`.
        derived: Whether `chunks` have new columns, such as scores, instead of those of `source`.
        with_index: Whether to write the source's index or row names.
        copied: If `derived` is true, the names of the columns that are copied from `source`.

    Returns:
        Messages for the user: the worksheet that was read, the source content that was not
        written, and the number of values that `FormulaGuard` escaped.

    Raises:
        DaeError: If the format cannot store a column's type.
    """
    suffix = path.suffix.lower()
    text_source = source if isinstance(source, DelimitedTable) else None
    parquet_source = source if isinstance(source, ParquetTable) else None
    sheet_summary = text_source.sheet_summary if text_source else ""
    guard = FormulaGuard(is_text_source=bool(text_source) and not sheet_summary)
    index_names = [field.name for field in source.index_fields] if source and with_index else []
    # A text table's row names are one of its columns, which only derived outputs lack.
    if suffix == ".npy" or (text_source and not derived):
        index_names = []
    dropped_items = []
    if index_names and derived:
        # An index level that is also an output column, as with --keep, remains a column.
        chunks = itertools.chain([first_chunk := next(chunks)], chunks)
        dropped_items = [
            f"the index {name!r}, which an output column shadows"
            for name in index_names
            if name in first_chunk and name not in copied
        ]
        index_names = [name for name in index_names if name not in first_chunk]
    keeps_range_index, expanded_names = False, index_names
    is_copy = suffix == ".parquet" and not (added or derived)
    if is_copy and parquet_source and (keeps_range_index := parquet_source.has_range_level()):
        stored_names = parquet_source.dataset.schema.names
        expanded_names = [name for name in index_names if name in stored_names]
    if source and expanded_names:
        chunks = _prepend_index(chunks, source, expanded_names)
    separator = text_source.layout.separator if text_source and not derived else ","
    # A .csv file keeps the source's separator unless that is a space or a tab.
    separator = {".tsv": "\t", ".csv": separator.strip() or ","}.get(suffix, separator)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if suffix == ".npy":
            _write_npy(file, chunks)
        elif suffix == ".parquet":
            chunks = map(_replace_empty_by_null, chunks) if text_source else chunks
            new_index_names = None if keeps_range_index else index_names
            write_parquet(file, chunks, parquet_source, new_index_names, derived)
        elif text_source and not derived:
            text_output.rewrite_text(file, chunks, text_source, separator, added, guard)
        else:
            renamed_frames = (_name_index_levels(frame, index_names, added) for frame in chunks)
            frames = renamed_frames if index_names else chunks
            line_ending = text_source.line_ending if text_source else "\n"
            text_output.write_new_text(file, frames, separator, line_ending, guard)
    dropped_items += _list_dropped_items(source, suffix) if source and not derived else []
    messages = [sheet_summary] if sheet_summary else []
    if dropped_items:
        messages.append(f"Not in {path}: {'; '.join(dropped_items)}")
    if guard.escaped_count:
        messages.append(
            f"Guarded {format_count(guard.escaped_count, 'value')} with a leading ', so that "
            "a spreadsheet runs no formula. Parquet output has no guard."
        )
    return messages


def format_count(count: int, noun: str) -> str:
    """Returns `count` followed by `noun`, which is pluralised if `count` exceeds 1."""
    return f"{count:,} {noun}{'s' * (count > 1)}"


def _write_npy(file: IO[bytes], chunks: Iterator[Any]) -> None:
    first_chunk, row_count = convert_to_array(next(chunks)), 0
    dtype, row_shape = first_chunk.dtype, first_chunk.shape[1:]
    header = {"descr": dtype.str, "fortran_order": False}
    # NumPy pads the header, so that the row count can be overwritten without moving the data.
    np.lib.format.write_array_header_1_0(file, header | {"shape": (0, *row_shape)})
    for chunk in itertools.chain([first_chunk], map(convert_to_array, chunks)):
        if not np.can_cast(chunk.dtype, dtype):
            raise DaeError(f"Rows after {row_count:,} do not cast to {dtype}: write .csv.")
        file.write(np.ascontiguousarray(chunk, dtype).view(np.uint8).data)
        row_count += len(chunk)
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header | {"shape": (row_count, *row_shape)})


def convert_to_array(chunk: Any) -> np.ndarray:
    """Converts `chunk` to an array whose dtype represents all of its values exactly.

    Args:
        chunk: A frame, or an array, which is returned unchanged.

    Returns:
        An array of shape [row_count, column_count] if `chunk` is a frame, and otherwise `chunk`.

    Raises:
        DaeError: If a column is not numeric, or has integers that the float dtype would round.
    """
    if not isinstance(chunk, pd.DataFrame):
        return chunk
    arrays = {}
    for name, series in chunk.items():
        if not value_formats.has_numeric_dtype(series):
            raise DaeError(
                f"Column {name!r} is text, which .npy cannot store: use .csv or .parquet."
            )
        dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
        if series.dtype.kind != "f" and (series.dtype.kind not in "biu" or series.hasnans):
            dtype = np.dtype(float)
        arrays[name] = series.to_numpy(dtype, **{"na_value": np.nan} if dtype.kind == "f" else {})
    array = np.column_stack(list(arrays.values()))
    for name, series in chunk.items() if array.dtype.kind == "f" else ():
        if series.dtype.kind in "iu" and (np.abs(arrays[name].astype(float)) >= 2**53).any():
            raise DaeError(
                f"Column {name!r} has integers of magnitude 2**53 or more, which a float .npy "
                "file cannot store exactly: use .csv or .parquet."
            )
    return array


def _prepend_index(
    frames: Iterator[pd.DataFrame], source: Table, index_names: list[str]
) -> Iterator[pd.DataFrame]:
    """Yields `frames` with the index levels `index_names` of `source` as leading columns."""
    tables = itertools.chain.from_iterable(source.read_index() for _ in itertools.count())
    buffer = next(tables)
    for frame in frames:
        while len(buffer) < len(frame):
            buffer = pa.concat_tables([buffer, next(tables)])
        index_table = buffer.slice(0, len(frame)).select(index_names)
        index = arrow.convert_to_frame(index_table).set_axis(frame.index)
        buffer = buffer.slice(len(frame))
        yield pd.concat([index, frame.drop(columns=index_names, errors="ignore")], axis=1)


def _name_index_levels(
    frame: pd.DataFrame, index_names: list[str], added_names: Sequence[str]
) -> pd.DataFrame:
    """Returns `frame` with its columns reordered and renamed for a delimited text file.

    The columns `added_names` are moved to the front. Each of `index_names` that starts with
    `UNNAMED_INDEX_PREFIX` is renamed to `level_<position in index_names>`, or to "" if the index
    has only one level.
    """
    new_names = {
        name: f"level_{i}" * (len(index_names) > 1)
        for i, name in enumerate(index_names)
        if name.startswith(UNNAMED_INDEX_PREFIX)
    }
    return frame[[*added_names, *frame.columns.drop(list(added_names))]].rename(columns=new_names)


def _replace_empty_by_null(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns `frame` with nulls for empty strings, which represent nulls in a text table."""
    columns = [
        series.mask(series == "") if value_formats.get_arrow_type(series) == pa.string() else series
        for _, series in frame.items()
    ]
    return pd.concat(columns, axis=1)


def _list_dropped_items(source: Table, suffix: str) -> list[str]:
    """Returns a description of each metadata item of `source` that the output cannot store.

    `suffix` is the extension of the output file, which determines its format.
    """
    dropped_items = ["the column names"] * (suffix == ".npy")
    if isinstance(source, ParquetTable):
        if suffix == ".parquet":
            return [f"the INT96 encoding of {name!r} (now INT64)" for name in source.int96_columns]
        schema, standard_keys = source.dataset.schema, ("pandas", "ARROW:schema")
        keys = [key.decode(errors="replace") for key in schema.metadata or ()]
        dropped_items += [f"the metadata {key!r}" for key in keys if key not in standard_keys]
        column_names = {name for name in schema.names if not name.startswith(UNNAMED_INDEX_PREFIX)}
        has_unnamed_level = any(field.name not in column_names for field in source.index_fields)
        return dropped_items + ["the index"] * (suffix == ".npy" and has_unnamed_level)
    if source.sheet_summary:
        dropped_items.append("the workbook's formulas and formatting")
    if suffix not in TEXT_FORMATS:
        if count := source.layout.title_line_count:
            dropped_items.append(f"{format_count(count, 'title or comment line')} above the table")
        if count := len(source.comment_lines):
            dropped_items.append(f"{format_count(count, 'comment line')} within the table")
    return dropped_items
