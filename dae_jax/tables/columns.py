"""The schema of one table column, which converts between the column's values and floats."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.tables import time_formats, value_formats
from dae_jax.tables.value_formats import (
    NUMBER_PATTERNS,
    NumberFormat,
    contains_pattern,
    convert_to_text,
)

MAX_COLUMNS = 20_000
MOSTLY_MISSING = "over 80% missing"


@dataclasses.dataclass(frozen=True)
class Column:
    """The inferred type and text format of a table column.

    A column is numeric unless it has `categories`, a `time_format` or an `exclusion_reason`.

    Attributes:
        name: The column name.
        categories: The category names, in index order.
        exclusion_reason: The reason that the column is not a model input, or "" if it is one.
        decimal_mark: The decimal separator, "." or ",".
        is_integer: Whether all values are integers.
        binary_values: The two distinct values of a binary numeric column, in ascending order.
        number_format: The text format of numbers that have a unit.
        missing_tokens: The strings that denote a missing value, or None for the defaults.
        decimal_count: The maximum number of digits after the decimal mark, if there is one.
        time_format: The `strptime` format of a temporal column, whose values parse to seconds.
        time_step: The greatest common divisor of the time differences, in seconds.
        rare_counts: The row count of each rare category. These are the last elements of
            `categories`, and the model encodes them as a single category.
        not_imputed_reason: The reason that this input column is not imputed, or "".
    """

    name: str
    categories: tuple[str, ...] = ()
    exclusion_reason: str = ""
    decimal_mark: str = "."
    is_integer: bool = False
    binary_values: tuple[float, ...] = ()
    number_format: NumberFormat = NumberFormat()  # noqa: RUF009 (NumberFormat is frozen)
    missing_tokens: tuple[str, ...] | None = None
    decimal_count: int | None = None
    time_format: str = ""
    time_step: float = 0.0
    rare_counts: tuple[int, ...] = ()
    # This field does not affect training, so it is omitted from the repr and a run's identity.
    not_imputed_reason: str = dataclasses.field(default="", repr=False)

    @property
    def category_count(self) -> int:
        """The number of categories that the model encodes, with the rare ones counted as one."""
        return len(self.categories) - max(0, len(self.rare_counts) - 1)

    @property
    def is_numeric(self) -> bool:
        """Whether the column is a numeric input: not categorical, temporal or excluded."""
        return not (self.categories or self.time_format or self.exclusion_reason)

    def format_summary(self) -> str:
        """Returns a one-line summary of the column's type and of any `not_imputed_reason`."""
        suffix = f", not imputed ({self.not_imputed_reason})" if self.not_imputed_reason else ""
        if self.exclusion_reason:
            return f"left out ({self.exclusion_reason}){suffix}"
        if self.categories:
            preview = ", ".join(self.categories[:4]) + (", …" if len(self.categories) > 4 else "")
            note = f", the {len(self.rare_counts)} rarest pooled" if self.rare_counts else ""
            return f"{len(self.categories)} categories ({preview}){note}{suffix}"
        if self.time_format:
            return f"dates or times ({self.time_format}){suffix}"
        format_notes = ["decimal comma"] * (self.decimal_mark == ",")
        format_notes += [f"in {self.number_format.unit}"] * bool(self.number_format.unit)
        return "numeric" + (f" ({', '.join(format_notes)})" if format_notes else "") + suffix

    def parse_values(self, series: pd.Series) -> np.ndarray:
        """Parses `series` to floats according to the column's type and format.

        Args:
            series: The values, as text or in a typed dtype.

        Returns:
            Numbers, seconds or category indices; NaN for missing values and unseen categories.

        Raises:
            DaeError: If a value of a numeric or temporal column cannot be parsed.
        """
        tokens = self.missing_tokens
        if self.categories:
            return self._encode_categories(series)
        if self.time_format:
            return time_formats.convert_to_seconds(series, self.time_format, tokens, self.name)
        if (values := self.parse_numbers(series)) is None:
            raise self.make_invalid_value_error(series)
        return values

    def parse_numbers(self, series: pd.Series, mark: str | None = None) -> np.ndarray | None:
        """Returns `series` as floats, or None if it is not numeric with the decimal `mark`."""
        mark, unit = mark or self.decimal_mark, self.number_format.unit
        return value_formats.parse_numbers(series, mark, self.missing_tokens, unit)

    def _encode_categories(self, series: pd.Series) -> np.ndarray:
        """Returns the index of each value's category, or NaN; rare categories share one index."""
        # Stricter normalisers overwrite the keys of looser ones, and lookups try them first.
        normalizers = value_formats.fold_category, str.casefold, value_formats.normalize_spaces, str
        index_by_key = {
            key: i
            for normalize in normalizers
            for i, name in enumerate(self.categories)
            if (key := normalize(name)) not in (self.missing_tokens or ())
        }
        codes, distinct_names = pd.factorize(value_formats.normalize_categories(series))

        def get_index(name: str) -> float:
            keys = (normalize(name) for normalize in reversed(normalizers))
            return next((index_by_key[key] for key in keys if key in index_by_key), np.nan)

        return np.minimum(list(map(get_index, distinct_names)), self.category_count - 1.0)[codes]

    def find_missing(
        self, series: pd.Series, parsed_values: np.ndarray | None = None
    ) -> np.ndarray:
        """Finds the missing values in `series`. An unseen category is not missing.

        Args:
            series: The column's values.
            parsed_values: The result of `parse_values(series)`, if it is already computed.

        Returns:
            A boolean mask with one element for each row.
        """
        if self.exclusion_reason:
            if is_binary_or_nested(series):
                return series.isna().to_numpy()
            return value_formats.find_missing_strings(series, self.missing_tokens)
        nan_mask = np.isnan(self.parse_values(series) if parsed_values is None else parsed_values)
        if self.categories and nan_mask.any():
            return nan_mask & value_formats.find_missing_strings(
                series, self.missing_tokens, include_ambiguous=True
            )
        return nan_mask

    def round_values(self, values: np.ndarray, low: float, high: float) -> np.ndarray:
        """Returns `values` clipped to [`low`, `high`] and rounded to the column's resolution."""
        values = values.clip(low, high)
        if self.time_step:
            return low + self.time_step * ((values - low) / self.time_step).round()
        if self.binary_values:
            return np.take(self.binary_values, values > np.mean(self.binary_values))
        decimal_count = 0 if self.is_integer else self.decimal_count
        # Adding zero converts −0 to 0.
        return (values if decimal_count is None else values.round(decimal_count)) + 0.0

    def format_numbers(self, values: np.ndarray) -> list[str]:
        """Returns `values` as strings with the column's `number_format` and `decimal_mark`."""
        style = self.number_format
        format_spec = f"{',' * style.is_grouped}.{style.decimal_count}f"
        translation = str.maketrans(".,", ",." if self.decimal_mark == "," else ".,")

        def format_number(value: float) -> str:
            if style.unit:
                return f"{'-' * (value < 0)}{style.prefix}{abs(value):{format_spec}}{style.suffix}"
            return str(int(value) if value.is_integer() and self.is_integer else value)

        return [format_number(value).translate(translation) for value in values.tolist()]

    def make_invalid_value_error(self, series: pd.Series) -> DaeError:
        """Returns an error that names the first non-numeric value of `series` and its row."""
        text = value_formats.strip_unit(convert_to_text(series), self.number_format.unit)
        text = value_formats.normalize_numbers(text)
        is_valid = value_formats.match_pattern(text, NUMBER_PATTERNS[self.decimal_mark])
        is_valid = is_valid | value_formats.find_missing_numbers(series, self.missing_tokens)
        index, value = series.index[is_valid.argmin()], series.iloc[is_valid.argmin()]
        row_label = index + 1 if isinstance(index, int | np.integer) else index
        return DaeError(
            f"Column {self.name!r} is numeric, but data row {row_label} has "
            f"{value!r}: correct or delete that value, or train with the value "
            "listed under missing, or with the column under categorical or ignore."
        )


def detect_decimal_mark(
    frame: pd.DataFrame, columns: Sequence[Column], low: np.ndarray, high: np.ndarray
) -> str | None:
    """Detects whether `frame` uses a different decimal mark from the training data.

    `5,126` parses with either mark, so the marks are compared by their counts of out-of-range
    values, which are below `low` or above `high` by more than `high - low`.

    Args:
        frame: The table. Only its first 200 rows are parsed.
        columns: The schemas of its non-categorical columns.
        low: The training minimum of each column.
        high: The training maximum of each column.

    Returns:
        "." or "," if that mark gives fewer out-of-range values than the `decimal_mark` of each
        column does, and otherwise None.
    """
    head = frame.iloc[:200]
    text_series = {
        i: head[label]
        for i, label in enumerate(match_columns(head, [column.name for column in columns]))
        if not (value_formats.has_numeric_dtype(head[label]) or columns[i].time_format)
    }
    if not any(
        columns[i].decimal_mark == "," or contains_pattern(convert_to_text(series), ",")
        for i, series in text_series.items()
    ):
        return None

    def count_out_of_range_values(decimal_mark: str | None) -> int:
        count = 0
        for i, series in text_series.items():
            if (values := columns[i].parse_numbers(series, decimal_mark)) is None:
                count += len(head) + 1
            else:
                margin = high[i] - low[i]
                count += int(np.sum((values < low[i] - margin) | (values > high[i] + margin)))
        return count

    return min([None, ".", ","], key=count_out_of_range_values)


def is_binary_or_nested(series: pd.Series) -> bool:
    """Returns whether `series` contains bytes, lists or structs, which have no text format."""
    if (dtype := value_formats.get_arrow_type(series)) is not None:
        return bool(dtype.num_fields) or bool(re.search("binary|json|uuid|tensor", str(dtype)))
    head = series.dropna()[:1] if series.dtype == object else ()
    return any(isinstance(value, bytes | list | tuple | dict | np.ndarray) for value in head)


def match_columns(frame: pd.DataFrame, names: Sequence[str]) -> list[Any]:
    """Looks up `names` in `frame`, ignoring case and spacing if there is no exact match.

    Args:
        frame: The table.
        names: The requested column names.

    Returns:
        The label in `frame.columns` for each of `names`.

    Raises:
        DaeError: If `frame` has duplicate column names or lacks a requested column.
    """
    labels = {str(label): label for label in frame.columns}
    if len(labels) < frame.shape[1]:
        duplicate_name = frame.columns[frame.columns.astype(str).duplicated()][0]
        raise DaeError(f"Two columns are named {duplicate_name!r}: rename one.")
    if all(name in labels for name in names):
        return [labels[name] for name in names]
    requested_names = set(names)
    normalized_labels = {
        normalize_name(name): label for name, label in labels.items() if name not in requested_names
    }
    matches = [labels.get(name, normalized_labels.get(normalize_name(name))) for name in names]
    if unmatched_names := [names[i] for i, label in enumerate(matches) if label is None]:
        raise DaeError(
            f"The table has no column {', '.join(map(repr, unmatched_names[:5]))}: "
            f"its columns are {', '.join(list(labels)[:20])}{', …' * (len(labels) > 20)}."
        )
    return matches


def normalize_name(name: str) -> str:
    """Returns `name` case-folded, without spaces, underscores or a NumPy header's leading `#`."""
    return re.sub(r"^#(?=.)|[\s_]+", "", value_formats.fold_category(name))
