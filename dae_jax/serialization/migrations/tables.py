"""Schema inference and scaling as in format versions 1 to 3, for resuming their runs."""

import dataclasses
import re
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.io.rows import Rows
from dae_jax.preprocessing import scaling
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.tables import identifiers, schema, time_formats, value_formats
from dae_jax.tables.columns import Column

_V3_IDENTIFIER_NAME = re.compile(r"(^|[\W_])(?i:id|key|index)$|[a-z]I[dD]$|^Unnamed|^$")
_V3_NON_NUMBER = r".*(\d[\x{2000}-\x{200a}’ʼ]|[–‒－])\d.*"


def infer_v3_columns(
    frame: pd.DataFrame, indices: np.ndarray, *settings: Any
) -> tuple[Column, ...]:
    """Infers a schema as format 3 did.

    In format 3, only columns of distinct integers were identifiers, and category names were merged
    only if they differed in letter case alone.

    Timestamps that end in a space and a time zone were excluded, numbers grouped by thin spaces
    were text, and NA was a missing value even among two-letter codes.

    Args:
        frame: The table.
        indices: The indices of the training rows.
        *settings: The remaining positional arguments of `schema.infer_columns`.

    Returns:
        One `Column` for each column of `frame`.
    """
    heuristics = schema.Heuristics(
        classify_identifier=lambda *_: "",
        is_na_category=lambda *_: False,
        is_row_identifier=_is_v3_row_identifier,
        fold_category=lambda text, case_sensitive: text if case_sensitive else text.casefold(),
    )
    columns = list(schema.infer_columns(frame, indices, *settings, heuristics=heuristics))
    for i, (column, (_, series)) in enumerate(zip(columns, frame.items(), strict=True)):
        base = Column(column.name, missing_tokens=column.missing_tokens)
        if column.time_format.endswith((" %z", *time_formats.UTC_SUFFIXES)):
            reason = "dates that no one format reads"
            columns[i] = dataclasses.replace(base, exclusion_reason=reason)
        elif column.is_numeric and not value_formats.has_numeric_dtype(series):
            values = series.iloc[indices]
            values = values[~value_formats.find_missing_numbers(values, column.missing_tokens)]
            strings = value_formats.convert_to_text(values)
            if value_formats.match_pattern(strings, _V3_NON_NUMBER).any():
                columns[i] = schema.infer_categories(base, values, fold=heuristics.fold_category)
    return tuple(columns)


def _is_v3_row_identifier(name: str, values: np.ndarray, row_count: int, _: Any) -> bool:
    has_identifier_name = bool(_V3_IDENTIFIER_NAME.search(name.strip()))
    is_counter = identifiers.is_row_counter(values, row_count)
    return bool(np.count_nonzero(~np.isnan(values)) >= 20 and (has_identifier_name or is_counter))


def infer_v1_columns(
    frame: pd.DataFrame, indices: np.ndarray, *settings: Any
) -> tuple[Column, ...]:
    """Infers a schema as formats 1 and 2 did.

    Digit strings were always numbers, categories were case-sensitive, and NA was always a missing
    value. Dates were excluded, and so were columns with rare categories.

    Args:
        frame: The table.
        indices: The indices of the training rows.
        *settings: The remaining positional arguments of `schema.infer_columns`.

    Returns:
        One `Column` for each column of `frame`.
    """
    settings = (*settings[:-1], True)
    frame = frame.copy(deep=False)
    frame.attrs = {"separator": ","} | frame.attrs
    columns = list(infer_v3_columns(frame, indices, *settings))
    for i, (column, (_, series)) in enumerate(zip(columns, frame.items(), strict=True)):
        is_categorical = column.name in settings[1] or isinstance(series.dtype, pd.CategoricalDtype)
        is_temporal = time_formats.get_temporal_type(series) and not is_categorical
        training_values = series.iloc[indices]
        if is_temporal or column.exclusion_reason.startswith("periods"):
            column = Column(column.name, exclusion_reason="dates or times")
        elif column.exclusion_reason.startswith("dates") or "%d" in column.time_format:
            column = Column(column.name, exclusion_reason="dates")
        elif column.time_format:
            observed_values = training_values[~value_formats.find_missing_strings(training_values)]
            column = schema.infer_categories(Column(column.name), observed_values)
        if column.rare_counts:
            reason = f"identifier or free text: {len(column.categories)} distinct values"
            column = Column(column.name, exclusion_reason=reason)
        columns[i] = column if columns[i].exclusion_reason != "as asked" else columns[i]
        if column.exclusion_reason == "row names":
            # Formats 1 and 2 inferred the type of a row-name column like any unnamed column.
            renamed_frame = frame.rename(columns={"": "Unnamed"})
            column = infer_v3_columns(renamed_frame, indices, *settings)[i]
            column = columns[i] = dataclasses.replace(column, name="")
        if not column.categories or is_categorical or series.dtype.kind == "b":
            continue
        if value_formats.parse_numbers(series, ".") is not None:
            columns[i] = Column(column.name)
        else:
            observed_values = training_values[~np.isnan(column.parse_values(training_values))]
            categories = value_formats.normalize_categories(observed_values).unique()
            columns[i] = Column(column.name, tuple(categories))
    return tuple(columns)


def fit_v1_preprocessor(
    raw_rows: Rows, columns: Any, scaling_type: str, needs_unit_range: bool, _: Any
) -> Preprocessor:
    """Returns a preprocessor that is fitted on `raw_rows` as in formats 1 and 2.

    In those formats, the range of shared scaling always included zero, and there were no sentinel
    values. The parameters are those of `scaling.fit_preprocessor`; the last one is ignored.
    """
    preprocessor = scaling.fit_preprocessor(raw_rows, columns, scaling_type, needs_unit_range, ())
    preprocessor = dataclasses.replace(preprocessor, unobserved_indices=())
    if preprocessor.scaling != "shared":
        return preprocessor
    ranges = scaling.find_ranges(raw_rows, len(preprocessor.offset), preprocessor.input_columns)
    low, high = np.nan_to_num([ranges.low, ranges.high])
    minimum, maximum = low.min(initial=0), high.max(initial=0)
    scale = maximum - minimum
    if minimum == 0:
        scale = 1 if maximum <= 1 else 255 if 127 < maximum <= 255 else scale
    offset, scale = np.outer([minimum, scale], np.ones(len(low)))
    return dataclasses.replace(preprocessor, offset=offset, scale=scale, low=low, high=high)
