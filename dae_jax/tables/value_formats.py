"""Recognises and parses the text formats of missing values, numbers and category names."""

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# The user-specified tokens that denote a missing value, or None for the defaults.
MissingTokens = Sequence[str] | None

_MISSING_SYMBOLS = ["n/a", "n.a.", "#n/a", "#na", "nan", "<na>", "?", "\\n"]
_MISSING_TOKENS = [*_MISSING_SYMBOLS, "na", "null", "missing"]
# In a text column, these tokens may be valid categories.
_AMBIGUOUS_TOKENS = ["none", "nil", "-", "--", "–", "—", "."]
NUMBER_PATTERNS = {
    ".": r"[-+]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?",
    ",": r"[-+]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)(e[-+]?\d+)?|[-+]?inf(inity)?",
}
_FORMATTED_NUMBER_PATTERN = r"[-+−($€£¥₹ ]*\d[\d.,' \x{a0}\x{202f}]*[ %)$€£¥₹-]*"
_MINUS_SIGN = "[−–‒－]"
# Any Unicode space, or an apostrophe.
_GROUP_SEPARATOR = r"[\p{Zs}'’ʼ]"
_GROUPED_NUMBER_PATTERN = rf"[-+]?[1-9]\d{{0,2}}({_GROUP_SEPARATOR}\d{{3}})+([.,]\d*)?"
ANY_NUMBER_PATTERN = "|".join([*NUMBER_PATTERNS.values(), _FORMATTED_NUMBER_PATTERN])
_UNIT_PATTERN = re.compile(r"[-+−(]?([$€£¥₹]\s?)?[-+−(]?[\d.,'’\s]*\d(\s?[$€£¥₹%])?\)?")
_ZERO_WIDTH_PATTERN = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
# The ".0" of an integer, and the apostrophe that escapes a spreadsheet formula.
_EXPORT_ARTIFACT_PATTERN = re.compile(r"^(-?\d+)\.0$|^'(?=[=+\-@])")


@dataclasses.dataclass(frozen=True)
class NumberFormat:
    """The text format of numbers that have a unit, such as `$1,200.50`.

    Attributes:
        prefix: The currency sign before the digits, with its spacing.
        suffix: The currency or percent sign after the digits, with its spacing.
        decimal_count: The number of digits after the decimal mark.
        is_grouped: Whether the digits have thousands separators.
    """

    prefix: str = ""
    suffix: str = ""
    decimal_count: int = 0
    is_grouped: bool = False

    @property
    def unit(self) -> str:
        """The currency or percent sign without spacing, or "" if there is none."""
        return (self.prefix + self.suffix).strip()


def convert_to_text(series: pd.Series) -> pa.Array:
    """Returns `series` as strings without surrounding whitespace, with "" for nulls."""
    if get_arrow_type(series) not in (pa.string(), pa.large_string()):
        series = series.astype(object).where(series.notna(), "").astype(str)
        return pc.utf8_trim_whitespace(pa.array(series).cast(pa.string()))
    # Passing `series.array` to Arrow is several times faster than passing `series`.
    text = pc.utf8_trim_whitespace(pa.array(series.array)).cast(pa.string())
    return text.fill_null("") if text.null_count else text


def get_arrow_type(series: pd.Series) -> pa.DataType | None:
    """Returns the Arrow type of `series`, or None if its dtype is not an `ArrowDtype`."""
    return series.dtype.pyarrow_dtype if isinstance(series.dtype, pd.ArrowDtype) else None


def has_numeric_dtype(series: pd.Series) -> bool:
    """Returns whether `series` has a numeric or boolean dtype."""
    if (dtype := get_arrow_type(series)) is None:
        return pd.api.types.is_numeric_dtype(series)
    is_number_type = pa.types.is_integer(dtype) or pa.types.is_floating(dtype)
    return is_number_type or pa.types.is_decimal(dtype) or pa.types.is_boolean(dtype)


def match_pattern(values: pa.Array | pd.Series, pattern: str) -> np.ndarray:
    """Returns a mask of the `values` whose text fully matches `pattern`, ignoring case."""
    text = convert_to_text(values) if isinstance(values, pd.Series) else values
    mask = pc.match_substring_regex(text, f"^({pattern})$", ignore_case=True)
    return np.asarray(mask.fill_null(False))


def contains_pattern(text: pa.Array, pattern: str) -> bool:
    """Returns whether any string in `text` has a substring that matches `pattern`."""
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def select_observed_text(series: pd.Series, missing_tokens: MissingTokens = None) -> pa.Array:
    """Returns the values of `series` that are not empty or in `missing_tokens`, as strings."""
    return convert_to_text(series[~find_missing_numbers(series, missing_tokens)])


def match_numbers(series: pd.Series) -> np.ndarray:
    """Returns a mask of the values of `series` that are numbers in any supported text format."""
    return match_pattern(normalize_numbers(convert_to_text(series)), ANY_NUMBER_PATTERN)


def normalize_numbers(text: pa.Array) -> pa.Array:
    """Returns `text` with ASCII minus signs and without space or apostrophe digit grouping."""
    if not contains_pattern(text, f"{_MINUS_SIGN}|{_GROUP_SEPARATOR}"):
        return text
    text = pc.replace_substring_regex(text, _MINUS_SIGN, "-")
    ungrouped_text = pc.replace_substring_regex(text, _GROUP_SEPARATOR, "")
    return pc.if_else(match_pattern(text, _GROUPED_NUMBER_PATTERN), ungrouped_text, text)


def find_missing_numbers(series: pd.Series, missing_tokens: MissingTokens = None) -> np.ndarray:
    """Returns a mask of the values of a numeric `series` that are empty or in `missing_tokens`."""
    default_tokens = _MISSING_TOKENS + _AMBIGUOUS_TOKENS
    return _match_tokens(series, default_tokens if missing_tokens is None else missing_tokens)


def find_missing_strings(
    series: pd.Series, missing_tokens: MissingTokens = None, include_ambiguous: bool = False
) -> np.ndarray:
    """Finds the missing values in the text column `series`.

    In a format with native nulls, such as Parquet, "NA" is an ordinary string.

    Args:
        series: The column's values.
        missing_tokens: The tokens that denote a missing value, or None for the defaults.
        include_ambiguous: Whether tokens such as "none" and "-" are missing in a text file.

    Returns:
        A boolean mask with one element for each row.
    """
    if missing_tokens is not None:
        return _match_tokens(normalize_categories(series), missing_tokens)
    if "separator" in series.attrs:
        return _match_tokens(series, _MISSING_TOKENS + _AMBIGUOUS_TOKENS * include_ambiguous)
    if isinstance(series.dtype, pd.ArrowDtype | pd.CategoricalDtype):
        return _match_tokens(series, [])
    # Python strings in a frame may have been read from a text file.
    return _match_tokens(series, _MISSING_SYMBOLS)


def is_na_category(text: pa.Array, numeric_missing_tokens: set[str]) -> bool:
    """Returns whether `NA` in `text` is a two-letter code instead of a missing-value token.

    Args:
        text: A column's values.
        numeric_missing_tokens: The missing-value tokens in the table's numeric columns.

    Returns:
        True if `text` contains only uppercase two-letter codes, including `NA` and at least two
        others, and the table represents missing values only by empty fields.
    """
    distinct_values = pc.unique(text)
    if len(distinct_values) > 26**2 or not match_pattern(distinct_values, "([a-z]{2})?").all():
        return False
    codes = set(distinct_values.to_pylist())
    tokens = {token.strip() for token in numeric_missing_tokens} | (codes & {""})
    codes.discard("")
    return tokens == {""} and "NA" in codes and len(codes) > 2 and all(map(str.isupper, codes))


def _match_tokens(series: pd.Series, tokens: Sequence[str]) -> np.ndarray:
    lowercase_tokens = pa.array(["", *(token.strip().lower() for token in tokens)])
    return np.asarray(pc.is_in(pc.utf8_lower(convert_to_text(series)), lowercase_tokens))


def parse_missing_codes(missing_tokens: MissingTokens) -> tuple[float, ...]:
    """Returns the `missing_tokens` that are numbers, such as −999, as floats."""
    codes = pd.to_numeric(pd.Series(missing_tokens or [], dtype=object), errors="coerce")
    return tuple(map(float, codes.dropna()))


def parse_numbers(
    series: pd.Series, decimal_mark: str, missing_tokens: MissingTokens = None, unit: str = ""
) -> np.ndarray | None:
    """Parses `series` to floats, with `decimal_mark` as the decimal separator.

    Args:
        series: The values, as text or in a numeric dtype.
        decimal_mark: The decimal separator, "." or ",".
        missing_tokens: The tokens that denote a missing value, or None for the defaults.
        unit: The currency or percent sign to strip.

    Returns:
        The values, with NaN where missing, or None if any value is not a number.
    """
    values = _parse_floats(series, decimal_mark, missing_tokens, unit)
    if values is None or not missing_tokens:
        return values
    return np.where(np.isin(values, parse_missing_codes(missing_tokens)), np.nan, values)


def _parse_floats(
    series: pd.Series, decimal_mark: str, missing_tokens: MissingTokens, unit: str
) -> np.ndarray | None:
    if has_numeric_dtype(series):
        return series.to_numpy(np.float64, na_value=np.nan)
    text = strip_unit(convert_to_text(series), unit)
    text = pc.if_else(pc.equal(text, ""), None, text)
    if decimal_mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):  # Plain numbers need no pattern matching.
            return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)
    missing_mask = find_missing_numbers(series, missing_tokens)
    pattern = NUMBER_PATTERNS[decimal_mark]
    if not (missing_mask[:64] | match_pattern(normalize_numbers(text[:64]), pattern)).all():
        return None
    if not (missing_mask | match_pattern(text, pattern)).all():
        text = normalize_numbers(text)
        if not (missing_mask | match_pattern(text, pattern)).all():
            return None
    group_separator = "," if decimal_mark == "." else "."
    text = pc.replace_substring(pc.if_else(missing_mask, None, text), group_separator, "")
    text = pc.replace_substring_regex(pc.replace_substring(text, ",", "."), r"^\+", "")
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)


def detect_unit(series: pd.Series, missing_tokens: MissingTokens) -> tuple[str, str]:
    """Returns the currency or percent sign of the numbers in `series` as (prefix, suffix).

    Both strings are empty unless every value contains the same sign. Values that are empty or in
    `missing_tokens` are ignored.
    """
    if has_numeric_dtype(series) or not match_pattern(series[:1000], ".*[$€£¥₹%].*").any():
        return "", ""
    observed_values = select_observed_text(series, missing_tokens)
    match = _UNIT_PATTERN.fullmatch(observed_values[0].as_py()) if len(observed_values) else None
    prefix, suffix = match.groups("") if match else ("", "")
    is_shared = pc.all(pc.match_substring(observed_values, (prefix + suffix).strip())).as_py()
    return (prefix, suffix) if is_shared else ("", "")


def strip_unit(text: pa.Array, unit: str) -> pa.Array:
    """Returns `text` without the sign `unit` and spaces, or unchanged if `unit` is empty.

    Accounting parentheses are converted to a minus sign, so `($1 200)` becomes `-1200`.
    """
    if not unit:
        return text
    stripped_text = pc.replace_substring_regex(text, rf"[{unit}\s\p{{Zs}}]", "")
    return pc.replace_substring_regex(stripped_text, r"^\((.*)\)$", r"-\1")


def normalize_spaces(text: str) -> str:
    """Returns `text` with whitespace collapsed to single spaces and no zero-width characters."""
    return " ".join(_ZERO_WIDTH_PATTERN.sub("", text).split())


def fold_category(text: str, case_sensitive: bool = False) -> str:
    """Returns a comparison key for the category name `text`, with whitespace normalised.

    Unless `case_sensitive` is true, the key is also NFKC-normalised and case-folded.
    """
    if case_sensitive:
        return normalize_spaces(text)
    return normalize_spaces(unicodedata.normalize("NFKC", text)).casefold()


def normalize_categories(series: pd.Series) -> pd.Series:
    """Returns the values of `series` as category names in Unicode normal form C (NFC).

    Two export artifacts are removed: the ".0" after an integer, and the leading apostrophe that
    escapes a spreadsheet formula.
    """
    codes, distinct_values = pd.factorize(pd.arrays.ArrowExtensionArray(convert_to_text(series)))
    names = [
        _EXPORT_ARTIFACT_PATTERN.sub(r"\1", unicodedata.normalize("NFC", value))
        for value in distinct_values
    ]
    return pd.Series(np.array(names, object)[codes], dtype=object)
