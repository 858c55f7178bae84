"""Extraction of labels from a column of a table."""

from typing import Any

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.io.dataset import Split
from dae_jax.tables import value_formats
from dae_jax.tables.columns import is_binary_or_nested, match_columns
from dae_jax.tables.streaming import get_table_sample


def extract_label_column(table: Any, label: str, missing: value_formats.MissingTokens) -> Split:
    """Separates a table into inputs and labels.

    Args:
        table: A data frame or a streamed table.
        label: The name of the label column.
        missing: The tokens that mark a missing label, or None for the default tokens.

    Returns:
        A split whose inputs are the other columns. Missing labels are None or NaN.

    Raises:
        DaeError: If the column does not exist, or has a binary or nested type.
    """
    (name,) = match_columns(get_table_sample(table), [label])
    if is_binary_or_nested(series := table[name]):
        raise DaeError(f"Column {name!r} has a binary or nested type: choose another label.")
    return Split(table.drop(columns=name), _parse_labels(series, missing))


def _parse_labels(series: pd.Series, missing: value_formats.MissingTokens) -> np.ndarray:
    """Returns the labels in `series`, with `missing` tokens replaced by NaN or None."""
    if series.dtype.kind == "f":
        values = series.to_numpy(na_value=np.nan)
        sentinels = np.array(value_formats.parse_missing_codes(missing), values.dtype)
        return np.where(np.isin(values, sentinels), np.nan, values.astype(float))
    # Equal labels share one object. The object dtype stores exact integers and missing values.
    codes = pd.Index(pd.factorize(series.factorize()[0])[0])
    y = unique_labels = series[~codes.duplicated()]
    if series.dtype.kind not in "biu":
        y = value_formats.normalize_categories(unique_labels)
        # Labels that differ only in whitespace are merged into the most frequent variant.
        if not (keys := y.map(value_formats.normalize_spaces)).equals(y):
            y = y.iloc[pd.Series(np.bincount(codes)).groupby(keys).transform("idxmax")]
    missing_mask = value_formats.find_missing_strings(unique_labels, missing)
    return np.where(missing_mask, None, y.to_numpy(object))[codes]
