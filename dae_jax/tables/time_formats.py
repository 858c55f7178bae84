"""Converts dates, times of day and durations to seconds and back."""

import datetime
import itertools
import re

import numpy as np
import pandas as pd
import pyarrow as pa

from dae_jax.errors import DaeError
from dae_jax.tables import value_formats
from dae_jax.tables.value_formats import MissingTokens, match_pattern

DURATION = "duration"
DATE_PATTERN = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?[- ][a-z]{3,9}[- ]\d{2,4}|[a-z]{3,9} \d\d?,? \d{4})(,?[ t].*)?"  # noqa: E501
_DATE_OR_TIME_PATTERN = DATE_PATTERN + r"|\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?"
_UTC_OFFSET_PATTERN = re.compile(r"(Z|[+-]\d\d(:?\d\d)?)$")
# A format contains these suffixes as literal text. Other time zone names have ambiguous offsets.
UTC_SUFFIXES = (" UTC", " GMT")
_SECONDS_PER_DAY = 86_400
_MAX_MICROSECONDS = 253_402_300_799_999_999  # The end of the year 9999.
_TIME_FORMATS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%I:%M%p"]
_DATE_FORMATS = [
    *(f"%Y{separator}%m{separator}%d" for separator in "-/."),
    *(f"%d{separator}%m{separator}{year}" for separator in "-/." for year in ("%Y", "%y")),
    *(f"%m{separator}%d{separator}{year}" for separator in "-/" for year in ("%Y", "%y")),
    *(f"%y{separator}%m{separator}%d" for separator in "-/"),
    *map("-".join, itertools.product(["%d"], ["%b", "%B"], ["%Y", "%y"])),
    *map(" ".join, itertools.product(["%d"], ["%b", "%B"], ["%Y", "%y"])),
    *(f"{month} %d{comma} %Y" for month in ("%b", "%B") for comma in (",", "")),
]
_ZONE_FORMATS = ["", "%z", " %z", *UTC_SUFFIXES]
_SUFFIXES = ["", *map("".join, itertools.product([" ", "T", ", "], _TIME_FORMATS, _ZONE_FORMATS))]


def get_temporal_type(series: pd.Series) -> pa.DataType | None:
    """Returns the temporal Arrow type of `series`, or None if it has another type, such as text."""
    dtype = value_formats.get_arrow_type(series)
    if dtype is None and pd.api.types.infer_dtype(series).startswith(("date", "time")):
        dtype = pa.array(series.dropna()[:1], from_pandas=True).type
    return dtype if dtype is not None and pa.types.is_temporal(dtype) else None


def detect_formats(series: pd.Series, missing_tokens: MissingTokens) -> list[str]:
    """Detects the `strptime` formats that parse every observed value of `series`.

    Args:
        series: The values, as text or in a temporal dtype, which has a default format.
        missing_tokens: The tokens that denote a missing value, or None for the defaults.

    Returns:
        A list that is empty if no format matches, has a day-first and a month-first format if
        the order is ambiguous, and otherwise has one format.
    """
    if dtype := get_temporal_type(series):
        if pa.types.is_duration(dtype) or pa.types.is_time(dtype):
            return [DURATION if pa.types.is_duration(dtype) else "%H:%M:%S"]
        return ["%Y-%m-%d" if pa.types.is_date(dtype) else "%Y-%m-%d %H:%M:%S"]
    text = _select_observed_values(series, missing_tokens)
    if not match_pattern(text[:1], _DATE_OR_TIME_PATTERN).any():
        return []
    dates = [date for date in _DATE_FORMATS if _matches_format(text[0], date, exact=False)]
    time_spans = {
        candidate: np.ptp(seconds)
        for candidate in [*_TIME_FORMATS, *map("".join, itertools.product(dates, _SUFFIXES))]
        if _matches_format(text[0], candidate)
        and not np.isnan(seconds := _parse_seconds(text, candidate)).any()
    }
    # Parsing the day as a two-digit year spans decades, so the shortest span is selected.
    is_year_first = min(time_spans, key=time_spans.__getitem__, default="").startswith("%y")
    formats = [candidate for candidate in time_spans if candidate.startswith("%y") == is_year_first]
    return formats if {candidate[:2] for candidate in formats} == {"%d", "%m"} else formats[:1]


def select_format(formats: list[str], dayfirst: bool | None, name: str, series: pd.Series) -> str:
    """Selects the day-first or the month-first element of `formats`, according to `dayfirst`.

    Args:
        formats: The non-empty result of `detect_formats`.
        dayfirst: Whether the day precedes the month, or None if that is unknown.
        name: The column name, for the error message.
        series: The column's values, for the error message.

    Returns:
        One of `formats`.

    Raises:
        DaeError: If the order is ambiguous and `dayfirst` is None.
    """
    if len(formats) > 1 and dayfirst is None:
        raise DaeError(
            f"In column {name!r}, {_select_observed_values(series, None).iloc[0]!r} may have the "
            "day or the month first: use the format 2024-12-31, or pass --dayfirst or "
            "--nodayfirst to dae train."
        )
    return formats[1 if len(formats) > 1 and not dayfirst else 0]


def convert_to_seconds(
    series: pd.Series, time_format: str, missing_tokens: MissingTokens, name: str
) -> np.ndarray:
    """Converts the dates, times or durations in `series` to seconds.

    Args:
        series: The values, as text or in a temporal dtype.
        time_format: The expected format of text. A mismatch triggers format detection.
        missing_tokens: The tokens that denote a missing value, or None for the defaults.
        name: The column name, for error messages.

    Returns:
        Seconds since the Unix epoch, or since midnight for times of day; NaN where missing.

    Raises:
        DaeError: If no format, or no unambiguous format, parses all values.
    """
    if dtype := get_temporal_type(series):
        array = pa.array(series, from_pandas=True).cast(_get_microsecond_type(dtype), safe=False)
        return array.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
    seconds = np.full(len(series), np.nan)
    is_observed = ~value_formats.find_missing_numbers(series, missing_tokens)
    _, seconds[is_observed] = _parse_observed_times(series, time_format, missing_tokens, name)
    return seconds


def convert_from_seconds(
    seconds: np.ndarray, series: pd.Series, time_format: str, missing: MissingTokens, name: str
) -> list[object]:
    """Converts `seconds` to the dtype or text format of `series`.

    Args:
        seconds: The values to convert.
        series: The column whose dtype or text format the result has.
        time_format: The expected format of text. A mismatch triggers format detection.
        missing: The tokens that denote a missing value, or None for the defaults.
        name: The column name, for error messages.

    Returns:
        Temporal objects if `series` has a temporal dtype, and otherwise strings.
    """
    microseconds = pa.array(np.minimum(np.round(1e6 * seconds).astype(np.int64), _MAX_MICROSECONDS))
    if dtype := get_temporal_type(series):
        return microseconds.cast(_get_microsecond_type(dtype)).cast(dtype, safe=False).to_pylist()
    time_format, _ = _parse_observed_times(series, time_format, missing, name)
    if time_format == DURATION:
        return list(map(str, pd.to_timedelta(seconds, "s")))
    sample = _select_observed_values(series, missing)[:1000]
    timestamps = pd.DatetimeIndex(microseconds.cast(pa.timestamp("us", "UTC")).to_pandas())
    if "%z" in time_format and len(sample) and (offset := _UTC_OFFSET_PATTERN.search(sample[0])):
        timestamps = timestamps.tz_convert(datetime.time.fromisoformat(f"00:00{offset[0]}").tzinfo)
        time_format = time_format.replace("%z", offset[0])
    # Each numeric field gets its minimum width in the sample: 1/2/2024, or three decimals.
    widths = [min(map(len, fields)) for fields in zip(*sample.str.findall(r"\d+"), strict=False)]

    def trim_fields(text: str) -> str:
        tokens = re.split(r"(\d+)", text)
        for i, width in zip(range(1, len(tokens), 2), widths, strict=False):
            is_microseconds = len(tokens[i]) == 6
            tokens[i] = tokens[i][:width] if is_microseconds else str(int(tokens[i])).zfill(width)
        return "".join(tokens)

    return list(map(trim_fields, timestamps.strftime(time_format)))


def select_periods(time_format: str, time_step: float, time_span: float) -> list[float]:
    """Returns the periods (one day, week or year, in seconds) that apply to a temporal column.

    A period is included if it is at least twice the column's resolution `time_step` and at most 1.1
    times its range `time_span`, both in seconds. If `time_format` is `DURATION`, none is included.
    """
    if time_format == DURATION:
        return []
    periods = (day_count * _SECONDS_PER_DAY for day_count in (1, 7, 365.2425))
    return [period for period in periods if 2 * time_step <= period <= 1.1 * time_span]


def wrap_into_range(
    seconds: np.ndarray, low: float, high: float, cycle_lengths: list[float]
) -> np.ndarray:
    """Shifts `seconds` into [`low`, `high`] by full periods, so later times are not outliers.

    Args:
        seconds: The times to shift, in seconds.
        low: The training minimum.
        high: The training maximum.
        cycle_lengths: The result of `select_periods`. If it is empty, `seconds` are clipped.

    Returns:
        Times in [`low`, `high`].
    """
    if not cycle_lengths:
        return seconds.clip(low, high)
    # A multiple of seven days preserves the weekday and the hour.
    period = min(max(cycle_lengths), 364 * _SECONDS_PER_DAY)
    xp = seconds.__array_namespace__()
    periods_above = xp.ceil(xp.maximum(seconds - high, 0) / period)
    periods_below = xp.ceil(xp.maximum(low - seconds, 0) / period)
    return (seconds + period * (periods_below - periods_above)).clip(low, high)


def _select_observed_values(series: pd.Series, missing_tokens: MissingTokens) -> pd.Series:
    text = value_formats.select_observed_text(series, missing_tokens)
    return pd.Series(text.to_numpy(zero_copy_only=False), dtype=object)


def _matches_format(text: str, time_format: str, exact: bool = True) -> bool:
    try:
        pd.to_datetime(text, format=time_format, exact=exact)
    except ValueError:
        return False
    return True


def _parse_seconds(text: pd.Series, time_format: str) -> np.ndarray:
    if time_format == DURATION:
        return pd.to_timedelta(text, errors="coerce").dt.total_seconds().to_numpy()
    is_iso = time_format.startswith("%Y-")
    if is_iso and time_format.endswith(UTC_SUFFIXES):
        text = text.str.removesuffix(time_format[-4:])
    # ISO 8601 lets a column omit the time at midnight, and a fraction of a second that is zero.
    parser_format = "ISO8601" if is_iso else time_format
    timestamps = pd.to_datetime(text, format=parser_format, errors="coerce", utc=True)
    origin = pd.Timestamp("1900" if time_format in _TIME_FORMATS else "1970", tz="UTC").as_unit("s")
    return (timestamps - origin).dt.total_seconds().to_numpy()


def _parse_observed_times(
    series: pd.Series, expected_format: str, missing_tokens: MissingTokens, name: str
) -> tuple[str, np.ndarray]:
    """Returns the time format of `series`, and its non-missing values parsed to seconds."""
    # The format is `expected_format` if that parses every value, and is otherwise detected.
    text = _select_observed_values(series, missing_tokens)
    seconds = _parse_seconds(text, expected_format)
    if not np.isnan(seconds).any() and (
        text.empty or expected_format == DURATION or _matches_format(text[0], expected_format)
    ):
        return expected_format, seconds
    formats = [
        candidate
        for candidate in detect_formats(series, missing_tokens)
        if (candidate in _TIME_FORMATS) == (expected_format in _TIME_FORMATS)
    ]
    if not formats:
        is_temporal = match_pattern(text, _DATE_OR_TIME_PATTERN)
        invalid_index = np.isnan(seconds).argmax() if is_temporal.all() else is_temporal.argmin()
        raise DaeError(
            f"Column {name!r} contains dates or times, but also {text[invalid_index]!r}: "
            "correct or delete that value, or train with the column listed under ignore."
        )
    dayfirst = {"%d": True, "%m": False}.get(expected_format[:2])
    time_format = select_format(formats, dayfirst, name, series)
    return time_format, _parse_seconds(text, time_format)


def _get_microsecond_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_duration(dtype):
        return pa.duration("us")
    time_zone = getattr(dtype, "tz", None)
    return pa.time64("us") if pa.types.is_time(dtype) else pa.timestamp("us", time_zone)
