"""Recognises identifiers, postcodes, phone numbers and free text, which must not be imputed.

A column name alone is never sufficient: the values must match a pattern too, so that a column of
fractions named `Id` or a boolean named `has_phone` is modelled as an ordinary column.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dae_jax.tables import value_formats
from dae_jax.tables.value_formats import MissingTokens, convert_to_text, match_pattern

IDENTIFIER = "identifier"
POSTCODE = "postcode"
PHONE_NUMBER = "phone number"
FREE_TEXT = "free text"

_SAMPLE_SIZE = 1000
_MIN_MATCH_FRACTION = 0.9
_MIN_ROW_NUMBER_COUNT = 20

# Name patterns match the output of `_tokenize_name`: space-separated lowercase tokens.
_PERSON_TOKEN = "customer|cust|client|patient|subject|participant|respondent|employee|user|member"
_ENTITY_TOKEN = (
    rf"{_PERSON_TOKEN}|account|acct|invoice|student|person|order|serial|card|ticket|policy|"
    r"passport|licen[cs]e|tracking|record|case|claim|reference|ref|transaction|booking|contract|"
    r"product|item|part|store|device|session|sample|tax|vat|social ?security|kunden|registration|"
    r"movie|business|vendor|supplier|household|emp|row"
)
_NUMBER_TOKEN = r"(no|nr|num|number|nummer|numero|#)"
_IDENTIFIER_NAME = re.compile(
    rf"(.* )?(id|uid|uuid|guid|identifier|ssn|mrn|isbn|ean|upc|gtin|sku|iban|imei|npi|barcode)"
    rf"( {_NUMBER_TOKEN}| code| \d+)?|id .*|"
    rf"(.* )?({_ENTITY_TOKEN}) ?(id|key|code|ref|{_NUMBER_TOKEN})"
)
# These names denote an identifier only if the values contain digits: `subject` may be "Physics".
_ENTITY_NAME = re.compile(rf"{_PERSON_TOKEN}|account|invoice|serial")
_PERSONAL_NAME = re.compile(
    rf"((first|last|full|given|family|middle|sur|nick|file|{_PERSON_TOKEN}) ?)?name|"
    r"(.* )?((street|e ?mail|home|postal|billing|shipping) ?)?address( line)?( \d)?"
)
_POSTCODE_NAME = re.compile(
    r"(.* )?(zip|zcta|(zip|post|postal|pin) ?(code|cd|nr|nummer)|postal|plz|postleitzahl|cep|"
    r"eircode|fips)( code)?( plus)?( \d)?"
)
_PHONE_NAME = re.compile(
    r"(.* )?((tele|cell|mobile|home|work)?phone|tel|telefono?|telefone|mobile|cell|fax|msisdn|"
    rf"whatsapp|contact)( ?{_NUMBER_TOKEN})?( \d)?"
)
_FREE_TEXT_NAME = re.compile(
    r"(.* )?(comment|note|remark|description|feedback|message|review|text|narrative|freetext)s?"
    r"( \d+)?"
)
# A statistic of an entity, as in `visits_per_user_id` or `median_income_zip`.
_STATISTIC_NAME = re.compile(
    r"\b(per|by|count|total|sum|mean|avg|average|median|rate|size|length|score|mm|cm|ma)\b"
)
# These names denote an identifier only if all values are distinct: `key` may be a musical key.
_UNIQUE_KEY_NAME = re.compile(r"(.* )?key|(row |null dask )?(index|idx)|unnamed.*|")
_ROW_NUMBER_NAME = re.compile(
    rf"(.* )?({_NUMBER_TOKEN}|index|idx)|n|i|row|rownum|rownames?|line|obs|observation|record|"
    r"case|entry|seq|sno|level 0"
)
_COORDINATE_NAME = re.compile(
    r"([xyzt]|time|second|minute|hour|day|week|month|year|age|dose|depth|distance|position|"
    r"length|height|weight|temp|temperature|angle|frequency|step|epoch)s?( .*)?"
)

_INTEGER_VALUE_PATTERN = r"(\d+|-1)(\.0)?"
_BOOLEAN_VALUE_PATTERN = r"[01](\.0)?|true|false|yes|no|[yntf]"
_POSTCODE_VALUE_PATTERN = r"\d{3,9}(\.0)?|[a-z\d]{0,5}[- ]?[a-z]*\d[a-z\d]{0,5}([- ][a-z\d]{2,4})?"
_PHONE_VALUE_PATTERN = r"\+?([ ()./-]*\d){7,15}( ?(x|ext\.?) ?\d+)?"
# Value patterns that classify a column regardless of its name.
_DISTINCTIVE_VALUES = {
    PHONE_NUMBER: (
        r"\+[1-9]([ ()/-]*\d){9,14}|(\+?1[-. ])?(\(\d{3}\) ?|\d{3}[-. ])\d{3}[-. ]\d{4}|"
        r"\(?0\d{1,4}\)?[ /-]\d{3,4}[ -]?\d{3,4}|0\d([ .]\d\d){4}"
    ),
    POSTCODE: r"\d{5}(-\d{3,4})|[a-z]{1,2}\d[a-z\d]? \d[a-z]{2}|[a-z]\d[a-z] \d[a-z]\d",
    IDENTIFIER: (
        r"[^@\s]*@[\w.-]*[a-z][\w.-]*|https?://\S+|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|"
        r"\d{3}-\d\d-\d{4}|\d{4}([ -]\d{4}){3}"
    ),
}


def classify_identifier(name: str, series: pd.Series, missing_tokens: MissingTokens) -> str:
    """Detects whether a column contains identifiers, from its `name` and a sample of `series`.

    Args:
        name: The column name.
        series: The column's values.
        missing_tokens: The tokens that denote a missing value, or None for the defaults.

    Returns:
        `IDENTIFIER`, `POSTCODE` or `PHONE_NUMBER`, or "" for any other column.
    """
    tokens = _tokenize_name(name)
    patterns = (_IDENTIFIER_NAME, _ENTITY_NAME, _PERSONAL_NAME, _POSTCODE_NAME, _PHONE_NAME)
    has_identifier_name = any(pattern.fullmatch(tokens) for pattern in patterns)
    has_identifier_name &= not _STATISTIC_NAME.search(tokens)
    if not has_identifier_name and _has_unformatted_numbers(series):
        return ""
    text = _sample_observed_values(series, missing_tokens)
    # Compiling the longer patterns takes milliseconds per column, which is slow for wide tables.
    is_candidate = has_identifier_name or value_formats.contains_pattern(text, r"\d.*\d|@|://")
    if not is_candidate or match_pattern(text, _BOOLEAN_VALUE_PATTERN).all():
        return ""
    for category, pattern in _DISTINCTIVE_VALUES.items():
        if _has_dominant_pattern(text, pattern):
            return category
    if not has_identifier_name:
        return ""
    is_integer = match_pattern(text, _INTEGER_VALUE_PATTERN)
    is_number = match_pattern(text, "|".join(value_formats.NUMBER_PATTERNS.values()))
    non_integer_fraction = (is_number & ~is_integer).mean()
    if non_integer_fraction > (0 if is_number.all() else 1 - _MIN_MATCH_FRACTION):
        return ""
    if _POSTCODE_NAME.fullmatch(tokens) and _has_dominant_pattern(text, _POSTCODE_VALUE_PATTERN):
        return POSTCODE
    if _PHONE_NAME.fullmatch(tokens) and _has_dominant_pattern(text, _PHONE_VALUE_PATTERN):
        return PHONE_NUMBER
    is_identifier = (
        _IDENTIFIER_NAME.fullmatch(tokens)
        or (_ENTITY_NAME.fullmatch(tokens) and _has_dominant_pattern(text, r".*\d.*"))
        or (_PERSONAL_NAME.fullmatch(tokens) and not is_number.any())
    )
    return IDENTIFIER if is_identifier else ""


def classify_text(name: str, series: pd.Series, missing_tokens: MissingTokens) -> str:
    """Classifies the text column `series` as free text, an identifier or categorical.

    Args:
        name: The column name.
        series: The column's values.
        missing_tokens: The tokens that denote a missing value, or None for the defaults.

    Returns:
        `FREE_TEXT` or `IDENTIFIER`, or "" for a categorical column.
    """
    histogram = pc.value_counts(_sample_observed_values(series, missing_tokens))
    counts = histogram.field("counts").to_numpy()
    word_counts = np.array([len(value.split()) for value in histogram.field("values").to_pylist()])
    if _FREE_TEXT_NAME.fullmatch(_tokenize_name(name)) and (word_counts > 1).any():
        return FREE_TEXT
    if counts.sum() < 10:
        return ""
    # The Good-Turing estimate of the probability that a missing value is an unseen category.
    unseen_probability = (counts == 1).sum() / counts.sum()
    if unseen_probability > 0.2 and word_counts.mean() >= 3:
        return FREE_TEXT
    return IDENTIFIER if unseen_probability > 0.8 else ""


def is_row_identifier(
    name: str, values: np.ndarray, row_count: int, other_columns: Iterable[np.ndarray]
) -> bool:
    """Returns whether the distinct integers `values` are row identifiers, not measurements.

    Args:
        name: The column's name.
        values: The column's values, which are distinct integers or NaN. If they are a sample, it
            must include the table's first and last rows.
        row_count: The number of rows in the full table.
        other_columns: The values of the other numeric columns, evaluated lazily.

    Returns:
        True if `name` denotes a unique key, or if `values` count the rows and are not a
        coordinate, such as time, on which the other columns may depend.
    """
    if np.count_nonzero(~np.isnan(values)) < _MIN_ROW_NUMBER_COUNT:
        return False
    tokens = _tokenize_name(name)
    if _UNIQUE_KEY_NAME.fullmatch(tokens):
        return True
    if not is_row_counter(values, row_count):
        return False
    if _ROW_NUMBER_NAME.fullmatch(tokens):
        return True
    # R's read.csv gives the name X to the row numbers that write.csv wrote.
    if name != "X" and _COORDINATE_NAME.fullmatch(tokens):
        return False
    return not any(map(_depends_on_row_order, other_columns))


def is_row_counter(values: np.ndarray, row_count: int) -> bool:
    """Returns whether `values` strictly increase from 0 or 1 and span `row_count` integers."""
    spans_rows = values[-1] - values[0] + 1 == row_count
    return bool(spans_rows and values[0] in (0, 1) and (np.diff(values) > 0).all())


def _depends_on_row_order(values: np.ndarray) -> bool:
    """Returns whether the ranks of `values` have a significant trend or autocorrelation."""
    observed_values = values[~np.isnan(values)]
    ranks = pd.Series(observed_values[:: 1 + len(observed_values) // 10_000]).rank().to_numpy()
    if len(ranks) < 10 or np.ptp(ranks[1:-1]) == 0:
        return False
    trend = np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]
    autocorrelation = np.corrcoef(ranks[1:], ranks[:-1])[0, 1]
    return bool(max(abs(trend), autocorrelation) > max(0.3, 3 / np.sqrt(len(ranks))))


def _tokenize_name(name: str) -> str:
    """Returns `name` as space-separated lowercase tokens: `CustomerID2` is `customer id 2`."""
    characters = unicodedata.normalize("NFKD", name)
    unaccented_name = "".join(itertools.filterfalse(unicodedata.combining, characters))
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", unaccented_name)
    return " ".join(re.findall(r"[^\W\d_]+|\d+|#", spaced_name.casefold()))


def _has_unformatted_numbers(series: pd.Series) -> bool:
    """Returns whether `series` has a numeric dtype or its first 32 values are plain numbers.

    A plain number has no digit grouping, unit or leading plus sign; empty values are ignored. This
    check lets `classify_identifier` skip its slower patterns for most columns of a wide table.
    """
    if value_formats.has_numeric_dtype(series):
        return True
    text = convert_to_text(series.iloc[:32])
    pattern = r"^(-?\d+([.,]\d+)?([eE][-+]?\d+)?)?$"
    is_numeric = pc.all(pc.match_substring_regex(text, pattern)).as_py()
    return bool(is_numeric and pc.any(pc.not_equal(text, "")).as_py())


def _sample_observed_values(series: pd.Series, missing_tokens: MissingTokens) -> pa.Array:
    """Returns up to `_SAMPLE_SIZE` evenly spaced observed values of `series` as strings."""
    series = series.iloc[:: 1 + len(series) // (20 * _SAMPLE_SIZE)]
    observed_values = value_formats.select_observed_text(series, missing_tokens)
    return observed_values[:: 1 + len(observed_values) // _SAMPLE_SIZE]


def _has_dominant_pattern(text: pa.Array, pattern: str) -> bool:
    return bool(match_pattern(text, pattern).mean() >= _MIN_MATCH_FRACTION)
