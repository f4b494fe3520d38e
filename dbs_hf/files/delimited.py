"""CSV and TSV parsing, with detection of the delimiter and the quoting mode."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from dbs_hf.errors import DataError
from dbs_hf.files.header import (
    SAMPLE_LINE_COUNT,
    HeaderQuery,
    Record,
    count_nonblank,
    find_first_full_row,
    find_header,
    is_title,
)
from dbs_hf.files.text import DEFAULT_ENCODING, get_suffix, iter_lines, open_bytes

DELIMITERS = "\t;|,"  # a tie goes to the delimiter that is rarer in natural text
NO_DELIMITER = "\x1f"  # for a single-column table, where commas are literal

_INNER_CR = re.compile(r"\r(?=\r*+[^\r\n])")
_MASKED_CR = "\udc8d"  # `csv` ends a record at any CR. Decoded text never contains this surrogate.
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

type Layout = tuple[str, Record]  # the delimiter, and the first row of the table


class CsvFormat(NamedTuple):
    delimiter: str
    has_bom: bool


def read_csv_format(
    path: Path, encoding: str = DEFAULT_ENCODING, required: Sequence[str] = (), header: bool = True, titles: bool = True
) -> CsvFormat:
    """Return the format in which `read_rows` reads a CSV or TSV, given the same arguments.

    A single-column table has the default delimiter of its suffix.
    """
    layout = _find_layout(path, encoding, HeaderQuery.from_names(required if header else ()), titles or header)
    default_delimiter = "\t" if get_suffix(path) == ".tsv" else ","
    with open_bytes(path) as file:
        has_bom = file.read(4).startswith(_BYTE_ORDER_MARKS)
    return CsvFormat(layout[0] if layout and len(layout[1][1]) > 1 else default_delimiter, has_bom)


def iter_records(path: Path, encoding: str, query: HeaderQuery, titles: bool) -> Iterator[Record]:
    """Yield non-blank records, starting at the header that matches `query`.

    With an empty `query`, start at the first full row, or at the first row if `titles` is false.
    In a single-column table, a blank line is yielded as an empty cell.
    """
    if (layout := _find_layout(path, encoding, query, titles)) is None:
        return
    delimiter, (start_line, header) = layout
    if len(header) == 1:
        delimiter = "\t" if get_suffix(path) == ".tsv" else NO_DELIMITER
        start_line = start_line if titles else 1

    def iter_table_lines() -> Iterator[str]:
        return islice(_iter_masked_lines(path, encoding), start_line - 1, None)

    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    first_line = next(iter_table_lines(), "")
    if delimiter == "\t" and _has_literal_quotes(iter_table_lines()):
        dialect["quoting"] = csv.QUOTE_NONE
    elif first_line.count(f"{delimiter} ") == first_line.count(delimiter) > 0:
        dialect["skipinitialspace"] = True  # as in "id, text"
    reader = csv.reader(iter_table_lines(), **dialect)
    line = first_blank_line = start_line
    try:
        for cells in reader:
            cells = [cell.replace(_MASKED_CR, "\r") for cell in cells]
            if count_nonblank(cells):
                if len(header) == 1:
                    yield from ((blank, [""]) for blank in range(first_blank_line, line))
                yield line, cells
                first_blank_line = start_line + reader.line_num
            line = start_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: {error}. A cell that starts with a quotation mark must end with one, "
            "and quotation marks inside it must be doubled"
        ) from error


def _iter_masked_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield lines in which each CR that is text, not a line terminator, is `_MASKED_CR`."""
    lines = iter_lines(path, encoding)
    first_line = next(lines, "")
    # Excel for Mac ends rows with CR, so the first LF of its files is inside a quoted cell.
    ends_rows_with_cr = "\r" in first_line.rstrip() and first_line.count('"') % 2 == 1
    for line in chain([first_line], lines):
        yield from io.StringIO(line, newline="") if ends_rows_with_cr else [_INNER_CR.sub(_MASKED_CR, line)]


def _find_layout(path: Path, encoding: str, query: HeaderQuery, titles: bool) -> Layout | None:
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    sample = list(islice(_iter_masked_lines(path, encoding), SAMPLE_LINE_COUNT))
    delimiters = "\t" if get_suffix(path) == ".tsv" and not query else DELIMITERS
    tables = {delimiter: _parse_sample(sample, delimiter) for delimiter in delimiters}
    if not query:
        return _find_table(tables, titles)
    layouts = [
        (delimiter, header)
        for delimiter, records in tables.items()
        if (header := find_header(records, query))
        and not any(_is_data_row(header[0], others) for others in tables.values() if others is not records)
    ]
    return min(layouts, key=lambda layout: (layout[1][0], -len(layout[1][1])), default=None)


def _is_data_row(line: int, records: list[Record]) -> bool:
    """Return whether `line` is part of a multi-column row that is below another full row."""
    rows = [cells for start_line, cells in records if start_line <= line]
    return len(rows) > 1 and len(rows[-1]) > 1 and not all(is_title(cells, rows[-1]) for cells in rows[:-1])


def _find_table(tables: dict[str, list[Record]], titles: bool) -> Layout | None:
    """Return the delimiter that gives the most rows of equal column count (above 1), and the first such row."""
    best_layout, max_row_count = None, -1
    for delimiter, records in tables.items():
        if not records:
            continue
        column_counts = Counter(len(cells) for _, cells in records)
        column_count = len(records[0][1])
        modal_count, frequency = column_counts.most_common(1)[0]
        if titles and modal_count > 1 and frequency > 1 and count_nonblank(records[0][1]) == 1:
            column_count = modal_count
        row_count = column_counts[column_count] if column_count > 1 else 0
        if row_count > max_row_count:
            best_layout, max_row_count = (delimiter, find_first_full_row(records, column_count, titles)), row_count
    return best_layout


def _parse_sample(sample: list[str], delimiter: str) -> list[Record]:
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    records, line = [], 1
    with suppress(csv.Error):  # the strict parse in `iter_records` reports the error
        for cells in reader:
            if count_nonblank(cells):
                records.append((line, [cell.strip('"') for cell in cells]))
            line = 1 + reader.line_num
    return records


def _has_literal_quotes(lines: Iterable[str]) -> bool:
    """Return whether a TSV has a quotation mark that a CSV writer would not have produced."""
    reader_lines, raw_lines = tee(lines)
    reader = csv.reader(reader_lines, delimiter="\t", strict=True)
    all_quoted, consumed_count = None, 0
    try:
        for cells in reader:
            record_lines = list(islice(raw_lines, reader.line_num - consumed_count))
            consumed_count = reader.line_num
            quoted = list(_iter_quoted_flags(cells, "".join(record_lines)))
            if all_quoted is None:
                all_quoted = all(is_quoted or not cell for cell, is_quoted in zip(cells, quoted, strict=True))
            if not all_quoted and any(map(_has_irregular_quoting, cells, quoted, strict=True)):
                return True
            spans_rows = len(record_lines) > 1 and any("\t" in cell for cell in cells)
            if spans_rows and len({line.count("\t") for line in record_lines if line.strip()}) == 1:
                return True
    except csv.Error:
        return not all_quoted
    return False


def _iter_quoted_flags(cells: list[str], source: str) -> Iterator[bool]:
    start = 0
    for cell in cells:
        quoted = source.startswith('"', start)
        yield quoted
        start += len(cell) + 1 + (2 + cell.count('"') if quoted else 0)


def _has_irregular_quoting(cell: str, quoted: bool) -> bool:
    """CSV writers quote a cell that contains a quotation mark, and do not quote one without special characters."""
    return bool(cell) and not any(char in cell for char in '",;\t\r\n') if quoted else '"' in cell
