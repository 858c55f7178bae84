"""Reads a Parquet file or directory as one table, with a unified schema and its pandas index."""

import collections
import dataclasses
import itertools
import json
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from dae_jax.errors import DaeError
from dae_jax.io.rows import get_rows_per_chunk
from dae_jax.tables import arrow

UNNAMED_INDEX_PREFIX = "__index_level_"
_CODECS = {"UNCOMPRESSED": "none"} | {name: name for name in ("GZIP", "BROTLI", "ZSTD", "LZ4")}
_BUFFER_OPTIONS = {"use_buffered_stream": True, "buffer_size": 2**16, "pre_buffer": False}
_SCAN_OPTIONS = {
    "batch_readahead": 0,
    "fragment_readahead": 0,
    "use_threads": False,
    "fragment_scan_options": ds.ParquetFragmentScanOptions(**_BUFFER_OPTIONS),
}


@dataclasses.dataclass(frozen=True)
class ParquetTable:
    """A Parquet file, or a directory of files that may have Hive partitions (`column=value`).

    Attributes:
        path: The file or the directory.
        dataset: The Arrow dataset of the files, in natural sort order and with a unified schema.
        row_count: The number of rows.
        index_fields: One field per level of the pandas index, or none for a default `RangeIndex`.
        int96_columns: The names of the timestamp columns that are stored as INT96.
    """

    path: pathlib.Path
    dataset: ds.FileSystemDataset
    row_count: int
    index_fields: list[pa.Field]
    int96_columns: list[str]

    def read_chunks(self) -> Iterator[pd.DataFrame]:
        """Yields the rows as frames, without the unnamed index levels (see `read_index`)."""
        schema = self.dataset.schema
        names = [name for name in schema.names if not name.startswith(UNNAMED_INDEX_PREFIX)]
        batch_size = 2 * get_rows_per_chunk(len(names))
        batches = self.dataset.to_batches(names, batch_size=batch_size, **_SCAN_OPTIONS)
        # Only the pandas metadata records that an integer column is categorical.
        entries = (schema.pandas_metadata or {}).get("columns", [])
        dtypes = {entry["field_name"]: entry["pandas_type"] for entry in entries}
        attributes = {
            "categorical": [name for name, dtype in dtypes.items() if dtype == "categorical"],
            "index_columns": [field.name for field in self.index_fields if field.name in names],
        }
        start = 0
        for frame in map(arrow.convert_to_frame, filter(len, batches)):
            frame.attrs |= {key: value for key, value in attributes.items() if value}
            yield frame.set_axis(pd.RangeIndex(start, start := start + len(frame)))

    def read_index(self) -> Iterator[pa.Table]:
        """Yields the `index_fields` columns as Arrow tables; a `RangeIndex` becomes integers."""
        schema, unified_schema = pa.schema(self.index_fields), self.dataset.schema
        stored_names = [name for name in schema.names if name in unified_schema.names]
        for fragment in self.dataset.get_fragments():
            levels, start = dict(zip(schema.names, _get_index_levels(fragment), strict=False)), 0
            for batch in fragment.to_batches(unified_schema, stored_names, **_SCAN_OPTIONS):
                row_slice = slice(start, start := start + len(batch))
                arrays = dict.fromkeys(schema.names, pa.nulls(len(batch)))
                arrays |= {name: batch[name] for name in stored_names}
                for name, level in levels.items():
                    if isinstance(level, pd.RangeIndex):
                        arrays[name] = pa.array(level[row_slice].to_numpy())
                yield pa.table(arrays).cast(schema)

    def get_stored_names(self) -> set[str]:
        """Returns the names of the columns stored in the files, which excludes partition keys."""
        fragments = self.dataset.get_fragments()
        return {name for fragment in fragments for name in fragment.physical_schema.names}

    def has_range_level(self) -> bool:
        """Returns whether the table is one file with an index level stored as a `RangeIndex`."""
        fragment, *other_fragments = self.dataset.get_fragments()
        has_range = any(isinstance(level, pd.RangeIndex) for level in _get_index_levels(fragment))
        return has_range and not other_fragments

    def get_compression(self) -> str:
        """Returns the compression codec of the first file, as a `ParquetWriter` option value."""
        metadata = next(self.dataset.get_fragments()).metadata
        codec = metadata.row_group(0).column(0).compression if metadata.num_row_groups else ""
        return _CODECS.get(codec, "snappy")


def open_parquet(path: pathlib.Path) -> ParquetTable:
    """Returns the table in the Parquet file or directory `path`, whose rows are read lazily.

    Raises:
        DaeError: If the table has no rows, or the files have incompatible column types.
    """
    dataset = _open_dataset(path, "us")
    fragments = list(dataset.get_fragments())
    if not (row_count := sum(fragment.metadata.num_rows for fragment in fragments)):
        raise DaeError(f"{path} is empty: add at least one row.")
    int96_paths = {
        column.path
        for fragment in fragments
        if any(map(pa.types.is_timestamp, fragment.physical_schema.types))
        for column in fragment.metadata.schema
        if column.physical_type == "INT96"
    }
    int96_columns = [name for name in dataset.schema.names if name in int96_paths]
    if int96_columns:
        datasets = dataset, _open_dataset(path, "ns")
        dataset = datasets[1] if _needs_nanoseconds(datasets, int96_columns) else dataset
    index_fields = _find_index_fields(dataset.schema, fragments)
    return ParquetTable(path, dataset, row_count, index_fields, int96_columns)


def _open_dataset(path: pathlib.Path, int96_unit: str) -> ds.FileSystemDataset:
    file_format = ds.ParquetFileFormat(coerce_int96_timestamp_unit=int96_unit)
    files = sorted(ds.dataset(path, pa.schema([]), file_format).files, key=_get_natural_sort_key)
    names = (name for file in files for name in pathlib.Path(file).relative_to(path).parts[:-1])
    # Partition keys stay strings, as in a CSV file: Arrow's type inference reads `01` as 1.
    key_schema = pa.schema({name.partition("=")[0]: pa.string() for name in names if "=" in name})
    options = {}
    if key_schema.names:
        options["partitioning"] = ds.partitioning(key_schema, flavor="hive")
        options["partition_base_dir"] = str(path)
    dataset = ds.dataset(files, key_schema, file_format, **options)
    fragments = list(dataset.get_fragments())
    schema = _unify_schemas([fragment.physical_schema for fragment in fragments], key_schema, path)
    return ds.FileSystemDataset(fragments, schema, file_format, dataset.filesystem)


def _get_natural_sort_key(file: str) -> list[list[Any]]:
    """Returns a sort key for the path `file` that orders `part.2` before `part.10`."""
    return [
        [int(token) if i % 2 else token for i, token in enumerate(re.split("([0-9]+)", component))]
        for component in pathlib.PurePath(file).parts
    ]


def _unify_schemas(schemas: list[Any], key_schema: pa.Schema, path: pathlib.Path) -> pa.Schema:
    """Returns the fields of `schemas`, in common types, then the partition keys `key_schema`."""
    if not schemas:
        return key_schema
    distinct_schemas = [schema for schema, _ in itertools.groupby(schemas)]
    unified_schema = schemas[0]
    if len(distinct_schemas) > 1:
        all_fields = itertools.chain(*distinct_schemas)
        plain_names = {field.name for field in all_fields if not pa.types.is_dictionary(field.type)}
        decoded_schemas = [
            pa.schema(
                field.with_type(field.type.value_type)
                if pa.types.is_dictionary(field.type) and field.name in plain_names
                else field
                for field in schema
            )
            for schema in distinct_schemas
        ]
        try:
            unified_schema = pa.unify_schemas(decoded_schemas, promote_options="permissive")
        except pa.ArrowTypeError as error:
            raise DaeError(
                f"The files of {path} have incompatible column types ({error}): cast to one type."
            ) from None
        # A column is null in the files that lack it.
        unified_schema = pa.schema(field.with_nullable(True) for field in unified_schema)
    key_fields = [field for field in key_schema if field.name not in unified_schema.names]
    schema = pa.schema([*unified_schema, *key_fields])
    return schema.with_metadata(_merge_metadata(schemas, schema, key_schema.names))


def _merge_metadata(
    schemas: list[pa.Schema], unified_schema: pa.Schema, partition_keys: Sequence[str]
) -> dict[bytes, bytes]:
    """Returns the union of the metadata of `schemas`, with the first value of a duplicate key.

    A column's pandas entry is kept only if its stored type equals its type in `unified_schema`, or
    if the column is an index level or one of `partition_keys`.
    """
    metadata = dict(collections.ChainMap(*(schema.metadata or {} for schema in schemas)))
    if b"pandas" not in metadata or len(schemas) == 1:
        return metadata
    merged_metadata = json.loads(metadata[b"pandas"])
    unified_types = {field.name: field.type for field in unified_schema}
    columns: dict[str, Any] = {}
    for schema in schemas:
        stored_types = {field.name: field.type for field in schema}
        pandas_metadata = schema.pandas_metadata or {}
        for column in pandas_metadata.get("columns", []):
            name = column["field_name"]
            is_unified = name in stored_types and stored_types[name] == unified_types[name]
            if is_unified or name in partition_keys or name in pandas_metadata["index_columns"]:
                columns.setdefault(name, column)
    merged_metadata["columns"] = list(columns.values())
    return metadata | {b"pandas": json.dumps(merged_metadata).encode()}


def _needs_nanoseconds(datasets: tuple[ds.Dataset, ds.Dataset], names: list[str]) -> bool:
    """Returns whether to read the INT96 columns `names` in nanoseconds instead of microseconds.

    The result is true if a value has a fraction of a microsecond and all values fit in int64 as
    nanoseconds. `datasets` is the same table opened in microseconds and in nanoseconds.
    """
    has_nanoseconds = False
    scanners = (dataset.to_batches(names, **_SCAN_OPTIONS) for dataset in datasets)
    for batches in zip(*scanners, strict=True):
        for name in names:
            microseconds, nanoseconds = (
                pc.drop_null(batch[name]).cast(pa.int64()).to_numpy() for batch in batches
            )
            if (np.abs(microseconds) >= 2**63 // 1000).any():
                return False
            has_nanoseconds |= bool((nanoseconds % 1000).any())
    return has_nanoseconds


def _get_index_levels(fragment: ds.ParquetFileFragment) -> list[str | pd.RangeIndex]:
    """Returns each index level of `fragment` as a column name or as a `RangeIndex`."""
    schema = fragment.physical_schema
    unnamed_levels = [name for name in schema.names if name.startswith(UNNAMED_INDEX_PREFIX)]
    levels: list[str | pd.RangeIndex] = []
    for level in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(level, str):
            levels += [level] * (level in schema.names)
            continue
        index = pd.RangeIndex(level["start"], level["stop"], level["step"], name=level["name"])
        # The metadata may describe a larger table, of which this file is a slice.
        levels += [index] * (len(index) == fragment.metadata.num_rows)
    stored_names = [level for level in levels if isinstance(level, str)]
    return levels + [name for name in unnamed_levels if name not in stored_names]


def _find_index_fields(schema: pa.Schema, fragments: list[Any]) -> list[pa.Field]:
    levels_by_index = list(itertools.zip_longest(*map(_get_index_levels, fragments)))
    fields = []
    for level_index, levels in enumerate(levels_by_index):
        ranges = [level for level in levels if isinstance(level, pd.RangeIndex)]
        if stored_name := next((level for level in levels if isinstance(level, str)), None):
            fields.append(schema.field(stored_name).with_nullable(True))
        elif len(levels_by_index) > 1 or not _is_default_index(ranges):
            is_named = ranges[0].name is not None and str(ranges[0].name) not in schema.names
            name = str(ranges[0].name) if is_named else f"{UNNAMED_INDEX_PREFIX}{level_index}__"
            fields.append(pa.field(name, pa.int64()))
    return fields


def _is_default_index(ranges: list[pd.RangeIndex]) -> bool:
    """Returns whether the files' indexes `ranges` are unnamed and count from 0 in steps of 1."""
    # The count may restart in each file, or continue across the files.
    starts = itertools.accumulate(map(len, ranges), initial=0)
    is_per_file = all(index.equals(pd.RangeIndex(len(index))) for index in ranges)
    is_global = all(
        index.equals(pd.RangeIndex(start, start + len(index)))
        for index, start in zip(ranges, starts, strict=False)
    )
    return ranges[0].name is None and (is_per_file or is_global)
