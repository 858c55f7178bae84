"""Detects the layout of a text table: its separator, title lines and header."""

import csv
import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.tables.columns import MAX_COLUMNS
from dae_jax.tables.time_formats import DATE_PATTERN
from dae_jax.tables.value_formats import find_missing_numbers, match_numbers, match_pattern

WHITESPACE = " "
# Without the space, `#` may start a value, such as a colour or `#N/A`.
COMMENT_MARKER = re.compile(r"#+(\s|$)")
_SEPARATORS = ["\t", ";", "|", ","]
_SNIFF_CHARACTER_COUNT = 2**15

# The index of a record's first line, the index after its last line, and its fields.
_Record = tuple[int, int, list[str]]


@dataclasses.dataclass(frozen=True)
class TextLayout:
    """The structure of a text table.

    Attributes:
        separator: The field separator; `WHITESPACE` denotes any run of spaces and tabs.
        preamble_line_count: The number of lines before the first data row.
        names: The column names.
        header: The fields of the header record, or None if there is no header.
        header_line_index: The line index of the header, or else of the first data row.
        title_line_count: The number of non-blank lines above the data, excluding the header.
        is_first_column_numeric: Whether the first column contains numbers or dates.
    """

    separator: str
    preamble_line_count: int
    names: list[str]
    header: list[str] | None
    header_line_index: int
    title_line_count: int
    is_first_column_numeric: bool

    def is_comment(self, fields: list[str]) -> bool:
        """Returns whether the record `fields` is a comment, and not data such as `#12,red`."""
        if not fields or not fields[0].startswith("#"):
            return False
        has_marker = self.is_first_column_numeric and COMMENT_MARKER.match(fields[0])
        return len(fields) != len(self.names) or bool(has_marker)

    def is_data(self, fields: list[str]) -> bool:
        """Returns whether the record `fields` is a data row: neither blank nor a comment."""
        return any(map(str.strip, fields)) and not self.is_comment(fields)


def detect_layout(lines: list[str], header: bool | None, separator: str | None) -> TextLayout:
    """Returns the layout of a text table, detected from its first `lines`.

    Args:
        lines: The first lines of the file.
        header: Whether the first row contains the column names, or None to detect it.
        separator: The field separator, or None to detect it.

    Raises:
        DaeError: If the table has no data row, or more than `MAX_COLUMNS` columns.
        ValueError: If the lines contain NUL bytes, an unclosed quote or a mismatched header.
    """
    has_content = [bool(line.strip()) and not COMMENT_MARKER.match(line) for line in lines]
    first_index = has_content.index(True) if any(has_content) else 0
    # Comments are free text, which would bias the detection of separator and column count.
    data_lines = ["\n" if COMMENT_MARKER.match(line) else line for line in lines]
    if sum(has_content) < 2 and any(map(COMMENT_MARKER.match, lines[first_index:])):
        # Almost every line matches `COMMENT_MARKER`, so the lines are data and not comments.
        first_index, data_lines = 0, lines
    sample_lines = [line for line in data_lines if line != "\n"] or lines
    separator = separator or _detect_separator(sample_lines)
    column_count = _get_modal_field_count(_parse_records(data_lines, separator))
    if not column_count:
        raise DaeError("The table is empty: add at least one row.")
    if column_count > MAX_COLUMNS:
        raise DaeError(f"Found {column_count} columns; the limit is {MAX_COLUMNS}. Use .npy.")
    records = [
        record
        for record in _parse_records(["\n"] * first_index + lines[first_index:], separator)
        if len(record[2]) == column_count or not record[2][0].startswith("#")
    ]
    comments = [] if header is False else lines[:first_index]
    comment_header = _find_comment_header(comments, separator, records, column_count)
    if comment_header:
        records, header = [comment_header, *records], True
    else:
        records = _skip_title_records(records, column_count)
    (start, end, first_row), *next_records = records
    rows = _select_rows(next_records, column_count)
    data_rows = [fields for fields in rows if not COMMENT_MARKER.match(fields[0])] or rows
    names = [f"column_{index + 1}" for index in range(column_count)]
    header_fields: list[str] | None = first_row
    if len(first_row) < column_count:
        # R's write.table omits the header field of the row names.
        names = ["", *first_row]
    elif not (_is_header_row(first_row, data_rows) if header is None else header):
        end, header_fields, data_rows = start, None, [first_row, *data_rows]
    elif not data_rows:
        raise DaeError("The table has a header but is otherwise empty: add at least one row.")
    else:
        # A single empty name denotes the index column that pandas or R wrote, so it stays empty.
        padded_names = [name or names[index] for index, name in enumerate(first_row)]
        names = padded_names if first_row.count("") > 1 else first_row
    title_line_count = sum(bool(line.strip(f"{separator} \r\n")) for line in lines[:start])
    may_be_underlined = header_fields and len(next_records) > 1 and column_count > 1
    if may_be_underlined and not "".join(next_records[0][2]).strip("-– "):
        # A row of dashes after the header underlines it or lists no units, so it is not data.
        end, title_line_count = next_records[0][1], title_line_count + 1
    values = pd.Series([row[0] for row in data_rows], dtype=str)
    values = values[~find_missing_numbers(values)]
    numeric_count = int((match_numbers(values) | match_pattern(values, DATE_PATTERN)).sum())
    is_numeric = 2 * numeric_count > len(values)
    return TextLayout(separator, end, names, header_fields, start, title_line_count, is_numeric)


def parse_lines(lines: Iterable[str], separator: str) -> Any:
    """Returns a `csv.reader` of `lines`; the `WHITESPACE` separator matches spaces and tabs."""
    if separator != WHITESPACE:
        return csv.reader(lines, delimiter=separator)
    normalized_lines = (line.strip(" \t\r\n").replace("\t", " ") + "\n" for line in lines)
    return csv.reader(normalized_lines, delimiter=WHITESPACE, skipinitialspace=True)


def _find_comment_header(
    comments: list[str], separator: str, records: list[_Record], column_count: int
) -> _Record | None:
    """Returns the last non-blank line of `comments` as a record if it is a header, else None.

    The line is a header if it splits into `column_count` distinct names, at `separator` or at
    whitespace, and the first of the table's `records` is not a header with text above numbers.
    """
    index = max((i for i, line in enumerate(comments) if line.strip()), default=None)
    rows = _select_rows(records, column_count)
    if index is None or column_count < 2 or not rows or _has_text_over_numbers(rows[0], rows[1:]):
        return None
    # The unmodified line is tried first, since `#` may be part of a name, as in `# of beds`.
    candidates = [(comments[index], separator)]
    if not _is_header_row(rows[0], rows[1:]):
        uncommented_line = comments[index].lstrip("# \t")
        candidates += [(uncommented_line, separator), (uncommented_line, WHITESPACE)]
    for line, delimiter in candidates:
        for _, _, names in _parse_records([line], delimiter):
            are_distinct = len(names) == len(set(names)) == column_count
            if are_distinct and _is_header_row([names[0].lstrip("# "), *names[1:]], rows):
                return index, index + 1, names
    return None


def _select_rows(records: list[_Record], column_count: int) -> list[list[str]]:
    return [fields for _, _, fields in records if len(fields) == column_count]


def _detect_separator(lines: list[str]) -> str:
    import clevercsv  # It is slow to import, and only text tables need it.

    # The last lines are the least likely to be a title.
    cumulative_lengths = np.cumsum([len(line) for line in reversed(lines)])
    line_count = max(2, int(np.searchsorted(cumulative_lengths, _SNIFF_CHARACTER_COUNT)))
    sample = "".join(lines[-line_count:])
    if "\0" in sample:
        raise ValueError("it contains NUL bytes, so it is not UTF-8 text")
    dialect = clevercsv.Detector().detect(sample, delimiters=_SEPARATORS)
    delimiter = dialect.delimiter if dialect else None
    if delimiter and _get_modal_field_count(_parse_records(lines, delimiter)) > 1:
        return delimiter
    # Whitespace is a separator only if it delimits numbers; in "New York" it does not.
    records = _parse_records(lines, WHITESPACE)
    column_count = _get_modal_field_count(records)
    rows = _select_rows(records, column_count)
    is_rectangular = column_count > 1 and len(rows) > 0.9 * len(records) - 2
    return WHITESPACE if is_rectangular and _has_number(rows[-1]) else ","


def _parse_records(lines: list[str], separator: str) -> list[_Record]:
    reader, records, start = parse_lines(lines, separator), [], 0
    try:
        for fields in reader:
            if "".join(fields).strip():
                records.append((start, reader.line_num, fields))
            start = reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {start + 1} has an open quote or is malformed: {error}") from None
    return records


def _get_modal_field_count(records: list[_Record]) -> int:
    return max(statistics.multimode(len(fields) for _, _, fields in records), default=0)


def _skip_title_records(records: list[_Record], column_count: int) -> list[_Record]:
    """Returns `records` from the header or first data row onwards, without the leading titles.

    A title has fewer than `column_count` fields, has text in only its first field, or is a group
    header (see `_is_group_header`).

    Raises:
        ValueError: If the header's field count is incompatible with `column_count`.
    """
    for index, (_, _, fields) in enumerate(records[:-1]):
        has_one_field = column_count > 1 and list(filter(str.strip, fields)) == fields[:1]
        if (has_one_field and not _has_number(fields[:1])) or len(fields) < column_count:
            continue
        if len(fields) > column_count:
            raise ValueError(f"its first line has {len(fields)} fields, most others {column_count}")
        previous_fields = records[index - 1][2] if index else []
        data_rows = _select_rows(records[index + 1 :], column_count)
        if _is_group_header(fields, data_rows):
            continue
        follows_title = sum(bool(field.strip()) for field in previous_fields) < 2
        if follows_title or _is_header_row(fields, data_rows):
            return records[index:]
        has_row_names = len({row[0] for row in [fields, *data_rows]}) == len(data_rows) + 1
        if has_row_names and len(previous_fields) == column_count - 1:
            return records[index - 1 :]
        raise ValueError(f"its header has fewer fields than the {column_count} of its rows")
    return records[-1:]


def _is_group_header(fields: list[str], data_rows: list[list[str]]) -> bool:
    """Returns whether `fields` and `data_rows[0]` are the two rows of a multi-level header."""
    if all(map(str.strip, fields[1:])) or _has_number(fields) or not data_rows:
        return False
    names = data_rows[0]
    are_names = all(map(str.strip, names)) and len(set(names)) == len(fields)
    return are_names and not _has_number(names) and _has_text_over_numbers(names, data_rows[1:])


def _has_number(fields: list[str]) -> bool:
    return bool(match_numbers(pd.Series(fields)).any())


def _classify_columns(rows: list[list[str]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Classifies each column by its field in the first of `rows`, and by its other fields.

    Returns:
        Three masks: the first field is a number; it is text; most other fields are numbers.
    """
    fields = pd.Series(list(itertools.chain(*rows)), dtype=str)
    is_number = match_numbers(fields).reshape(len(rows), -1)
    is_observed = ~find_missing_numbers(fields).reshape(len(rows), -1)
    is_numeric_column = 2 * is_number[1:].sum(0) > is_observed[1:].sum(0)
    return is_number[0], is_observed[0] & ~is_number[0], is_numeric_column


def _has_text_over_numbers(first_row: list[str], data_rows: list[list[str]]) -> bool:
    _, is_string, numeric_columns = _classify_columns([first_row, *data_rows])
    return bool((is_string & numeric_columns).any())


def _is_header_row(first_row: list[str], data_rows: list[list[str]]) -> bool:
    is_number, is_string, numeric_columns = _classify_columns([first_row, *data_rows])
    if not data_rows:
        return not is_number.any()
    if (is_string & numeric_columns).any():
        return True
    if any(row[i] == first_row[i] for row in data_rows for i in is_string.nonzero()[0]):
        return False
    # An arithmetic sequence is a header if it is 0, 1, 2, … or is mostly outside the data's range.
    sequence = pd.to_numeric(pd.Series(first_row, dtype=str)[is_number], errors="coerce")
    steps = sequence.diff().iloc[1:].round(9)
    if len(steps) < 2 or steps.nunique(dropna=False) > 1 or not steps.iloc[0] > 0:
        return not numeric_columns.any()
    fields = pd.Series(list(itertools.chain(*data_rows)), dtype=str)
    values = pd.to_numeric(fields, errors="coerce").to_numpy(float).reshape(len(data_rows), -1)
    frame = pd.DataFrame(values).loc[:, is_number]
    margin = (frame.max() - frame.min()) / 2
    is_out_of_range = (sequence < frame.min() - margin) | (sequence > frame.max() + margin)
    return bool(is_out_of_range.mean() > 0.5 or (sequence.iloc[0], steps.iloc[0]) == (0, 1))
