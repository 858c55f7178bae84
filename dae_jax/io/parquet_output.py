"""Writes Parquet with the schema, the metadata and the pandas index of the source table."""

import itertools
import json
from collections.abc import Iterator
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dae_jax.errors import DaeError, summarize_error
from dae_jax.io.parquet import UNNAMED_INDEX_PREFIX, ParquetTable
from dae_jax.tables import arrow

# Spark reads only the columns that this metadata entry lists.
_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"


def write_parquet(
    file: IO[bytes],
    frames: Iterator[pd.DataFrame],
    source: ParquetTable | None,
    index_names: list[str] | None,
    is_derived: bool,
) -> None:
    """Writes `frames` as one Parquet file.

    Args:
        file: The output file, open in binary mode.
        frames: The rows, in chunks.
        source: The table that the rows correspond to, if it is Parquet.
        index_names: The names of the columns of `frames` that form the pandas index, or None to
            keep the index metadata of `source`.
        is_derived: Whether `frames` have new columns instead of those of `source`.

    Raises:
        DaeError: If a chunk cannot be cast to the column types of the first chunk.
    """
    source_schema = source.dataset.schema if source else None
    tables = (arrow.convert_to_table(frame, source_schema) for frame in frames)
    schema = (first_table := next(tables)).schema
    schema = _build_schema(schema, source, index_names, is_derived) if source else schema
    compression = source.get_compression() if source else "snappy"
    with pq.ParquetWriter(file, schema, compression=compression) as writer:
        for table in itertools.chain([first_table], tables):
            try:
                writer.write_table(table.select(schema.names).cast(schema))
            except pa.ArrowInvalid as error:
                raise DaeError(
                    f"A column's type varies between chunks ({summarize_error(error)}): write .csv."
                ) from None


def _build_schema(
    frame_schema: pa.Schema, source: ParquetTable, index_names: list[str] | None, is_derived: bool
) -> pa.Schema:
    source_schema, fields, metadata = source.dataset.schema, list(frame_schema), {}
    if not is_derived:
        column_order = {name: i for i, name in enumerate(source_schema.names)}
        for i, field in enumerate(fields):
            if field.name in column_order:
                fields[i] = source_schema.field(field.name).with_type(field.type)
        # Added columns come first. A `RangeIndex` that was converted to a column comes last.
        column_order = dict.fromkeys(index_names or (), len(source_schema)) | column_order
        fields.sort(key=lambda field: column_order.get(field.name, -1))
        metadata = dict(source_schema.metadata or {})
        if source.path.is_dir() or len(fields) != len(source_schema):
            metadata.pop(_SPARK_SCHEMA_KEY, None)
    if pandas_metadata := source_schema.pandas_metadata:
        columns = {column["field_name"]: column for column in pandas_metadata["columns"]}
        if is_derived:
            columns = {name: columns[name] for name in index_names or () if name in columns}
            pandas_metadata |= {"column_indexes": [], "attributes": {}}
        for level in index_names or ():
            name = None if level.startswith(UNNAMED_INDEX_PREFIX) else level
            type_metadata = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            columns.setdefault(level, {"name": name, "field_name": level, **type_metadata})
        pandas_metadata["columns"] = list(columns.values())
        pandas_metadata |= {} if index_names is None else {"index_columns": index_names}
        metadata[b"pandas"] = json.dumps(pandas_metadata).encode()
    return pa.schema(fields, metadata)
