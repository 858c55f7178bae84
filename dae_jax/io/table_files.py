"""Reads table files as iterators of pandas frames. Text values are not parsed or modified."""

import codecs
import csv
import dataclasses
import functools
import io
import itertools
import pathlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
from python_calamine import SheetTypeEnum, SheetVisibleEnum

from dae_jax.errors import DaeError
from dae_jax.io import text_layout
from dae_jax.io.arrays import get_format_extension, open_binary
from dae_jax.io.parquet import ParquetTable, open_parquet
from dae_jax.io.rows import get_rows_per_chunk
from dae_jax.io.text_layout import COMMENT_MARKER, WHITESPACE, TextLayout, parse_lines
from dae_jax.tables.value_formats import contains_pattern

TEXT_FORMATS = (".csv", ".tsv", ".txt", ".data", ".dat")
EXTENSIONS = (*TEXT_FORMATS, ".xlsx", ".parquet")
_SAMPLE_LINE_COUNT = 200
_MAX_LEADING_COMMENT_LINES = 10_000
_BLOCK_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class DelimitedTable:
    """A delimited text file, or a worksheet converted to CSV.

    Attributes:
        path: The path of the text file or workbook.
        open_file: Opens the decompressed or converted content in binary mode.
        layout: The separator, the header and the lines that precede the data.
        has_bom: Whether the content starts with a UTF-8 byte-order mark.
        line_ending: The line terminator of the header, or else of the first data row.
        sheet_summary: For a workbook, a message that names the read and the skipped worksheets.
        blank_row_indices: The indices of the rows with only blank fields, found by `read_chunks`.
        comment_lines: The comment lines between data rows, found by `read_chunks`.
    """

    path: pathlib.Path
    open_file: Callable[[], IO[bytes]]
    layout: TextLayout
    has_bom: bool
    line_ending: str
    sheet_summary: str = ""
    blank_row_indices: list[int] = dataclasses.field(default_factory=list)
    comment_lines: list[str] = dataclasses.field(default_factory=list)

    @property
    def index_fields(self) -> list[pa.Field]:
        """The index fields: the first column if it is unnamed, as pandas and R write it."""
        return [pa.field("", pa.string())] * (self.layout.names[0] == "")

    def read_index(self) -> Iterator[pa.Table]:
        """Yields the values of `index_fields` in row order."""
        table = dataclasses.replace(self, blank_row_indices=[], comment_lines=[])
        for frame in table.read_chunks():
            yield pa.table([pa.array(frame.iloc[:, 0].array)], [""])

    def read_chunks(self) -> Iterator[pd.DataFrame]:
        """Yields the data rows as frames of strings, without blank rows and comments."""
        start, are_quotes_checked = 0, False
        uses_whitespace = self.layout.separator == WHITESPACE
        for frame in self._parse_whitespace() if uses_whitespace else self._parse_csv():
            frame.index = pd.RangeIndex(start, start := start + len(frame))
            columns = (pa.array(series.array) for _, series in frame.items())
            if not are_quotes_checked and any(contains_pattern(text, "[\r\n]") for text in columns):
                self._check_quotes()
                are_quotes_checked = True
            self.blank_row_indices.extend(blank_indices := _find_blank_rows(frame))
            frame = frame.drop(index=[*blank_indices, *self._record_comment_rows(frame)])
            frame = frame.set_axis(self.layout.names, axis=1)
            frame.attrs["separator"] = self.layout.separator
            if len(frame):
                yield frame

    def _record_comment_rows(self, frame: pd.DataFrame) -> list[int]:
        """Appends the comment rows of `frame` to `comment_lines`, and returns their indices."""
        if not self.layout.is_first_column_numeric:
            return []
        rows = frame[frame.iloc[:, 0].str.startswith("#")].itertuples()
        comments = {i: fields for i, *fields in rows if self.layout.is_comment(fields)}
        self.comment_lines.extend(map(self.layout.separator.join, comments.values()))
        return list(comments)

    def _parse_csv(self) -> Iterator[pd.DataFrame]:
        separator = self.layout.separator
        column_keys = list(map(str, range(len(self.layout.names))))

        def handle_invalid_row(row: Any) -> str:
            fields = next(parse_lines([row.text], separator)) if row.text[:1] == "#" else []
            if self.layout.is_comment(fields) and not re.search("[\r\n]", row.text):
                self.comment_lines.append(row.text)
                return "skip"
            return "error" if row.text.strip(" \t\r" + separator) else "skip"

        with open_text(self.open_file()) as text:
            preamble = "".join(itertools.islice(text, self.layout.preamble_line_count))
        with self.open_file() as file:
            file.seek(len(preamble.encode()) + len(codecs.BOM_UTF8) * self.has_bom)
            for batch in pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(column_names=column_keys, block_size=_BLOCK_BYTES),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    invalid_row_handler=handle_invalid_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_keys, pa.string())),
            ):
                yield batch.to_pandas(types_mapper=pd.ArrowDtype)

    def _parse_whitespace(self) -> Iterator[pd.DataFrame]:
        """Yields frames parsed by pandas, since Arrow cannot split on runs of whitespace."""
        column_count = len(self.layout.names)
        options = {"header": None, "dtype": str, "keep_default_na": False, "na_values": [""]}
        with open_text(self.open_file()) as text:
            list(itertools.islice(text, self.layout.preamble_line_count))
            stream = _CommentFilter(text, self)
            row_count = get_rows_per_chunk(column_count)
            for frame in pd.read_csv(stream, sep=r"\s+", chunksize=row_count, **options):
                if frame.shape[1] != column_count or frame.iloc[:, -1].isna().any():
                    raise ValueError(f"not every row has {column_count} fields; write NA if empty")
                yield frame.astype(pd.ArrowDtype(pa.string())).fillna("")

    def _check_quotes(self) -> None:
        """Raises `DaeError` for an unclosed quote, which Arrow would parse as a multiline field."""
        with open_text(self.open_file()) as text:
            lines = itertools.islice(text, self.layout.preamble_line_count, None)
            reader = csv.reader(lines, delimiter=self.layout.separator, strict=True)
            for row_number in itertools.count(1):
                start_line = reader.line_num
                try:
                    if next(reader, None) is None:
                        return
                except csv.Error:
                    if reader.line_num > start_line + 1:
                        raise DaeError(
                            f"Data row {row_number} opens a quote that is not closed: close it."
                        ) from None


Table = ParquetTable | DelimitedTable


def check_no_total_row(frame: pd.DataFrame, path: pathlib.Path) -> None:
    """Checks that `frame`, if it was read from a text table, does not end with a total row.

    A total row has a first field such as "Total" or "Sum". `path` appears in the error message.

    Raises:
        DaeError: If the last row is the only total row.
    """
    if "separator" in frame.attrs:
        labels = frame.iloc[:, 0].str.strip(" :").str.lower()
        is_total = labels.isin(["total", "totals", "grand total", "sum"])
        if is_total.sum() == 1 and is_total.iloc[-1]:
            raise DaeError(f"The last row of {path} is a total, not data: delete it.")


def is_table(path: pathlib.Path) -> bool:
    """Returns whether `path` has a table extension or is a directory of Parquet files."""
    return get_format_extension(path) in EXTENSIONS or (
        path.is_dir() and any(path.rglob("*.parquet"))
    )


def open_table(path: pathlib.Path, header: bool | None = None) -> Table:
    """Opens the table at `path` and detects its layout; text and Parquet rows are read lazily.

    Args:
        path: A file with one of `EXTENSIONS`, or a directory of Parquet files.
        header: Whether the first row contains the column names, or None to detect it.

    Returns:
        The table, whose `read_chunks` yields its rows.

    Raises:
        DaeError: If the table is empty or has too many columns.
        ValueError: If a text file is not a well-formed UTF-8 table.
    """
    if path.is_dir() or get_format_extension(path) == ".parquet":
        return open_parquet(path)
    opener: Callable[[], IO[bytes]] = functools.partial(open_binary, path)
    separator, sheet_summary = None, ""
    if get_format_extension(path) == ".xlsx":
        # Conversion to CSV reuses the detection of titles, headers and missing values.
        sheet_summary, frame = _read_first_visible_sheet(path)
        content = frame.to_csv(header=False, index=False, lineterminator="\r\n").encode()
        opener, separator = functools.partial(io.BytesIO, content), ","
    with opener() as file:
        has_bom = file.read(3) == codecs.BOM_UTF8
    with open_text(opener()) as text:
        lines = []
        for line in itertools.islice(text, _MAX_LEADING_COMMENT_LINES):
            lines.append(line)
            if not COMMENT_MARKER.match(line):
                break
        lines += itertools.islice(text, _SAMPLE_LINE_COUNT - 1)
    layout = text_layout.detect_layout(lines, header, separator)
    first_line = lines[layout.header_line_index]
    line_ending = "" if sheet_summary else first_line[len(first_line.rstrip("\r\n")) :]
    return DelimitedTable(path, opener, layout, has_bom, line_ending or "\n", sheet_summary)


def _read_first_visible_sheet(path: pathlib.Path) -> tuple[str, pd.DataFrame]:
    """Returns the `sheet_summary` and the values of the first non-empty visible worksheet."""
    with pd.ExcelFile(path, engine="calamine") as workbook:
        visible_names, hidden_names = list[str](), list[str]()
        for sheet in workbook.book.sheets_metadata:
            if sheet.typ == SheetTypeEnum.WorkSheet:
                is_visible = sheet.visible == SheetVisibleEnum.Visible
                (visible_names if is_visible else hidden_names).append(sheet.name)
        for sheet_index, name in enumerate(visible_names):
            frame = pd.read_excel(workbook, name, header=None, dtype=object, na_filter=False)
            if frame.empty:
                continue
            if unread_names := list(map(repr, visible_names[sheet_index + 1 :])):
                warnings.warn(
                    f"Only sheet {name!r} of {path} is read, and not {', '.join(unread_names)}: "
                    "to read another, move it to the front.",
                    stacklevel=1,
                )
            unread_names += [f"{hidden_name!r} (hidden)" for hidden_name in hidden_names]
            note = f", and not {', '.join(unread_names)}" if unread_names else ""
            return f"Read sheet {name!r} of {path}{note}", frame
    remedy = f"unhide one of {', '.join(map(repr, hidden_names))}" if hidden_names else "add a row"
    raise DaeError(f"Every visible sheet of {path} is empty: {remedy}.")


def open_text(file: Any) -> io.TextIOWrapper:
    """Returns a UTF-8 reader of `file` that skips the byte-order mark and keeps line endings."""
    return io.TextIOWrapper(file, encoding="utf-8-sig", newline="")


class _CommentFilter(io.TextIOBase):
    """A text stream that omits the comment lines of a whitespace-separated table."""

    def __init__(self, text: IO[str], table: DelimitedTable) -> None:
        self._text, self._table = text, table

    def read(self, size: int | None = -1) -> str:
        """Returns about `size` characters of complete non-comment lines, or "" at end of file."""
        while lines := self._text.readlines(size or -1):
            block = "".join(lines)
            if "#" in block:
                block = "".join(itertools.filterfalse(self._record_comment, lines))
            if " \r" in block or "\t\r" in block:
                # pandas parses a line of spaces as a row if it ends in a bare carriage return.
                block = re.sub(r"(?<![^\r\n])[ \t]+\r(?!\n)", "", block)
            if block:
                return block
        return ""

    def _record_comment(self, line: str) -> bool:
        layout = self._table.layout
        is_comment = "#" in line and layout.is_comment(next(parse_lines([line], WHITESPACE)))
        self._table.comment_lines.extend([line] * is_comment)
        return is_comment


def _find_blank_rows(frame: pd.DataFrame) -> pd.Index:
    for name in frame:
        frame = frame[frame[name].str.strip() == ""]
        if frame.empty:
            break
    return frame.index
