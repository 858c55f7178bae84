"""Writes delimited text: a new table, or a copy of the source with changed fields replaced."""

import codecs
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from dae_jax.errors import DaeError
from dae_jax.io.formula_guard import FormulaGuard
from dae_jax.io.table_files import DelimitedTable, open_text
from dae_jax.io.text_layout import WHITESPACE, parse_lines
from dae_jax.tables import arrow, value_formats
from dae_jax.tables.columns import is_binary_or_nested

# The `csv` module quotes a field only for the line breaks that occur in its line terminator.
_ROW_SENTINEL = "\r\x1e\n"
_QUOTED_FIELD = r'"(?:[^"]|"")*+"'


def write_new_text(
    file: IO[bytes],
    frames: Iterator[pd.DataFrame],
    separator: str,
    line_ending: str,
    guard: FormulaGuard,
) -> None:
    """Writes a header and the rows of `frames` as delimited text.

    Args:
        file: The output file, open in binary mode.
        frames: The rows, in chunks.
        separator: The field separator.
        line_ending: The line terminator.
        guard: The `FormulaGuard` that escapes the formulas in text fields and column names.
    """

    def write_frame(frame: pd.DataFrame) -> None:
        text = frame.to_csv(sep=separator, index=False, header=False, lineterminator=_ROW_SENTINEL)
        file.write(text.replace(_ROW_SENTINEL, line_ending).encode())

    first_frame = next(frames)
    write_frame(pd.DataFrame([guard.escape_fields(list(map(str, first_frame.columns)))]))
    for frame in itertools.chain([first_frame], frames):
        if all(dtype.kind == "f" for dtype in frame.dtypes):
            # Arrow writes numbers ten times faster than pandas, but would quote all text.
            options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
            pyarrow.csv.write_csv(arrow.convert_to_table(frame), buffer := io.BytesIO(), options)
            file.write(buffer.getvalue().replace(b"\n", line_ending.encode()))
        else:
            columns = [_escape_series(series, guard) for _, series in frame.items()]
            write_frame(pd.concat(columns, axis=1))


def rewrite_text(
    file: IO[bytes],
    frames: Iterator[pd.DataFrame],
    source: DelimitedTable,
    separator: str,
    added_names: Sequence[str],
    guard: FormulaGuard,
) -> None:
    """Copies `source` to `file`, replacing each field whose value differs in `frames`.

    Titles, comments, blank rows, quoting and line endings are copied unchanged.

    Args:
        file: The output file, open in binary mode.
        frames: The new values, in chunks, with one row for each data row of `source`. If there are
            `added_names`, the rows of `source` may be repeated several times.
        source: The table to copy.
        separator: The output's separator, which may differ from the source's.
        added_names: The names of the leading columns that `source` lacks.
        guard: The `FormulaGuard` that escapes the formulas in every field.

    Raises:
        DaeError: If the row count of `source` changed after `frames` were read from it.
    """
    layout, editor = source.layout, _RecordEditor(source, separator, guard)
    rows = (row for frame in frames for row in _format_rows(frame, guard))
    changed_message = f"{source.path} changed while it was read: run the command again."
    file.write(codecs.BOM_UTF8 * source.has_bom)
    with contextlib.ExitStack() as stack, open_text(source.open_file()) as text:
        # The Arrow reader accepts longer fields than `csv` does by default.
        stack.callback(csv.field_size_limit, csv.field_size_limit(2**31 - 1))
        preamble = list(itertools.islice(text, layout.preamble_line_count))
        titles = _read_records(preamble[: layout.header_line_index], layout.separator)
        file.writelines(editor.copy_non_data(*record).encode() for record in titles)
        header_records = _read_records(preamble[layout.header_line_index :], layout.separator)
        if layout.header is not None:
            file.write(editor.copy_header(*next(header_records), added_names).encode())
        for record in header_records:
            file.write(editor.copy_non_data(*record).encode())
        row, copy_index = next(rows, None), 0
        while row is not None:
            output_record = ""
            for raw_text, fields in _read_records(text, layout.separator):
                if layout.is_data(fields):
                    if row is None:
                        raise DaeError(changed_message)
                    output_record = editor.edit_record(raw_text, fields, row, len(added_names))
                    row = next(rows, None)
                elif copy_index:
                    continue
                else:
                    output_record = editor.copy_non_data(raw_text, fields)
                file.write(output_record.encode())
            if row is not None:
                if not (added_names and output_record):
                    raise DaeError(changed_message)
                # The remaining rows belong to another repetition of the source.
                file.write(b"" if output_record[-1] in "\r\n" else source.line_ending.encode())
                text.seek(0)
                list(itertools.islice(text, layout.preamble_line_count))
                copy_index += 1


class _RecordEditor:
    """Converts the raw text of records of the table `source` to the text of output records.

    The output has the field separator `separator`, and `guard` escapes its formulas.
    """

    def __init__(self, source: DelimitedTable, separator: str, guard: FormulaGuard) -> None:
        self._source, self._separator, self._guard = source, separator, guard
        self._keeps_separator = separator == source.layout.separator
        delimiter = re.escape(separator)
        if separator == WHITESPACE:
            self._field_regex = re.compile(rf"{_QUOTED_FIELD}[^ \t]*|[^ \t]+")
            self._special_regex = re.compile(r'[ \t"\r\n]|^$')
        else:
            field_start = f"(?:^|(?<={delimiter}))"
            self._field_regex = re.compile(f"{field_start}(?:{_QUOTED_FIELD})?[^{delimiter}]*")
            self._special_regex = re.compile(rf'[{delimiter}"\r\n]')

    def edit_record(
        self, raw_text: str, fields: list[str], values: list[str], added_count: int = 0
    ) -> str:
        """Returns the text of one output record, including its line ending.

        Args:
            raw_text: The text of the source record.
            fields: The parsed fields of `raw_text`.
            values: The values of the fields to prepend, then the new value of each of `fields`.
            added_count: The number of fields to prepend.
        """
        body = raw_text.rstrip("\r\n")
        ending = self._source.line_ending if self._source.sheet_summary else raw_text[len(body) :]
        if not self._keeps_separator:
            return self._separator.join(map(self._quote_field, values)) + ending
        prefix = [self._quote_field(value) + self._separator for value in values[:added_count]]
        return "".join(prefix) + self._replace_fields(body, fields, values[added_count:]) + ending

    def copy_header(self, raw_text: str, fields: list[str], added_names: Sequence[str]) -> str:
        """Returns the header `raw_text`, parsed as `fields`, with `added_names` prepended."""
        layout = self._source.layout
        has_all_names = fields == layout.header and len(fields) == len(layout.names)
        if has_all_names or (self._keeps_separator and not added_names):
            values = [*added_names, *self._guard.escape_fields(fields)]
            return self.edit_record(raw_text, fields, values, len(added_names))
        # The header is in a comment, or has no name for the column of row names.
        names = self._guard.escape_fields([*added_names, *layout.names])
        ending = raw_text[len(raw_text.rstrip("\r\n")) :]
        return self._separator.join(map(self._quote_field, names)) + ending

    def copy_non_data(self, raw_text: str, fields: list[str]) -> str:
        """Returns the title, comment or blank row `raw_text` with its formulas escaped."""
        is_free_text = self._source.layout.separator == WHITESPACE or raw_text.startswith("#")
        if self._keeps_separator or not is_free_text:
            return self.edit_record(raw_text, fields, self._guard.escape_fields(fields))
        # Free text is copied, and escaped field by field as the output's separator splits it.
        records = _read_records(io.StringIO(raw_text, newline=""), self._separator)
        return "".join(
            self._replace_fields(line, line_fields, self._guard.escape_fields(line_fields))
            for line, line_fields in records
        )

    def _replace_fields(self, body: str, fields: list[str], values: list[str]) -> str:
        if values == fields:
            return body
        text = body.rstrip("\r\n")
        ending, value_pairs = body[len(text) :], zip(fields, values, strict=True)
        if self._separator != WHITESPACE and '"' not in text:
            new_fields = [old if old == new else self._quote_field(new) for old, new in value_pairs]
            return self._separator.join(new_fields) + ending

        def replace_field(match: re.Match[str]) -> str:
            old_value, new_value = next(value_pairs)
            is_quoted = match[0].startswith('"')
            return match[0] if old_value == new_value else self._quote_field(new_value, is_quoted)

        return self._field_regex.sub(replace_field, text, count=len(fields)) + ending

    def _quote_field(self, value: str, force: bool = False) -> str:
        if force or self._special_regex.search(value):
            return '"' + value.replace('"', '""') + '"'
        return value


def _read_records(lines: Iterable[str], separator: str) -> Iterator[tuple[str, list[str]]]:
    """Yields the raw text and the fields of each record in `lines`, split at `separator`."""
    consumed_lines: list[str] = []

    def capture_lines() -> Iterator[str]:
        for line in lines:
            consumed_lines.append(line)
            yield line

    for fields in parse_lines(capture_lines(), separator):
        yield "".join(consumed_lines), fields
        consumed_lines.clear()


def _format_rows(frame: pd.DataFrame, guard: FormulaGuard) -> Iterator[list[str]]:
    columns = []
    for _, series in frame.items():
        if value_formats.get_arrow_type(series) != pa.string():
            series = series.astype("string[pyarrow]")
        text = guard.apply(pa.array(series.array).fill_null(""))
        columns.append(text.to_numpy(zero_copy_only=False))
    return map(list, zip(*columns, strict=True))


def _escape_series(series: pd.Series, guard: FormulaGuard) -> pd.Series:
    if value_formats.has_numeric_dtype(series):
        return series
    if value_formats.get_arrow_type(series) not in (None, pa.string()):
        series = _convert_arrow_series(series)
    text = series if value_formats.get_arrow_type(series) else series.astype("string[pyarrow]")
    escaped_text = guard.apply(original_text := pa.array(text.array))
    if escaped_text is original_text:
        return series
    return pd.Series(pd.arrays.ArrowExtensionArray(escaped_text), series.index)


def _convert_arrow_series(series: pd.Series) -> pd.Series:
    """Returns the Arrow-backed `series` converted to a native pandas dtype for text output.

    With an Arrow dtype, periods and durations would be written as integers. Binary and nested
    values are converted to strings.
    """
    if is_binary_or_nested(series):
        values = [None if value is None else str(value) for value in pa.array(series).to_pylist()]
        return pd.Series(values, series.index, object)
    return pa.table([pa.array(series)], ["values"]).to_pandas()["values"].set_axis(series.index)
