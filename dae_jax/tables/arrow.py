"""Converts Arrow tables, including Parquet and Polars data, to and from pandas frames."""

from typing import Any

import pandas as pd
import pyarrow as pa

# Arrow has no `take` or `filter` kernel for view types.
_VIEW_REPLACEMENTS = {pa.string_view(): pa.string(), pa.binary_view(): pa.large_binary()}
# pandas registers its period and interval types on first use. Until then they read as integers.
pa.array(pd.array([], "period[D]"))


def is_arrow_table(x: Any) -> bool:
    """Returns whether `x` is a table with the Arrow stream interface, other than a pandas frame."""
    is_table = hasattr(x, "__arrow_c_stream__") and hasattr(x, "columns")
    return is_table and not isinstance(x, pd.DataFrame)


def convert_to_frame(x: Any) -> pd.DataFrame:
    """Returns the table `x` as a frame of Arrow dtypes, which keep nullable integers exact."""
    table = pa.table(x)
    schema = pa.schema(field.with_type(_replace_view_type(field.type)) for field in table.schema)
    return table.cast(schema).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


def convert_to_table(frame: pd.DataFrame, source_schema: pa.Schema | None = None) -> pa.Table:
    """Returns `frame` as an Arrow table, without its index.

    A column that has a string view or binary view type in `source_schema` is cast back to that
    type, which `convert_to_frame` replaced.
    """
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    schema = table.schema
    for source_field in source_schema or ():
        for i in schema.get_all_field_indices(source_field.name):
            if schema.field(i).type == _replace_view_type(source_field.type) != source_field.type:
                schema = schema.set(i, schema.field(i).with_type(source_field.type))
    return table.cast(schema)


def restore_table_type(x: Any, frame: pd.DataFrame) -> Any:
    """Returns `frame` converted to the table type of the original input `x`.

    The result is an Arrow table if `x` is an Arrow table or record batch, a Polars frame if `x` is
    a Polars frame, and otherwise `frame` itself.
    """
    if isinstance(x, pa.Table | pa.RecordBatch):
        return convert_to_table(frame, x.schema)
    return type(x)(convert_to_table(frame), x.schema) if hasattr(x, "lazy") else frame


def _replace_view_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, _replace_view_type(dtype.value_type), dtype.ordered)
    is_extension = isinstance(dtype, pa.BaseExtensionType)
    return dtype if is_extension else _VIEW_REPLACEMENTS.get(dtype, dtype)
