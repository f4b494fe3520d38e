"""Location of the header row in a CSV, a TSV or a worksheet, below any title rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dbs_hf.errors import DataError

SAMPLE_LINE_COUNT = 100

Record = tuple[int, list[str]]  # (first line number, cells)


class MissingHeaderError(DataError):
    """The header of a table lacks a required column."""


def normalize_column_name(name: str) -> str:
    """Case-fold `name`, and replace its spaces and hyphens with underscores."""
    return "_".join(name.replace("-", " ").casefold().split())


def count_nonblank(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


@dataclass(frozen=True)
class HeaderQuery:
    """The normalized column names that identify a header: all of `required`, and one of `any_of` if it has any."""

    required: frozenset[str] = frozenset()
    any_of: frozenset[str] = frozenset()

    @classmethod
    def from_names(cls, required: Iterable[str], any_of: Iterable[str] = ()) -> HeaderQuery:
        return cls(frozenset(map(normalize_column_name, required)), frozenset(map(normalize_column_name, any_of)))

    def __bool__(self) -> bool:
        return bool(self.required or self.any_of)

    def matches(self, cells: Sequence[str]) -> bool:
        names = set(map(normalize_column_name, cells))
        return self.required <= names and not (self.any_of and self.any_of.isdisjoint(names))


def find_header(records: Sequence[Record], query: HeaderQuery) -> Record | None:
    """Return the first record that matches `query` and has only titles above it.

    A data row that contains a column name is never the header, since a row of the same size precedes it.
    """
    headers = [
        record for index, record in enumerate(records) if query.matches(record[1]) and _is_header(records, index)
    ]
    # A title that is padded with empty cells may equal a column name.
    return next((record for record in headers if not is_title(record[1], headers[-1][1], padded=True)), None)


def _is_header(records: Sequence[Record], index: int) -> bool:
    if index == 0:
        return True
    cells, rows = records[index][1], records[index + 1 :]
    is_single_column = 2 * sum(len(row) == 1 for _, row in rows) > len(rows)  # the delimiter is part of the text
    is_numeric = cells[0].strip().isdecimal()  # a row id
    return not (is_single_column or is_numeric) and all(is_title(row, cells) for _, row in records[:index])


def is_title(cells: Sequence[str], header: Sequence[str], padded: bool = False) -> bool:
    """A title has fewer cells than `header`, or fills at most half of them and is padded with empty cells."""
    if len(cells) < len(header):
        return not padded
    return not cells[-1].strip() and 2 * count_nonblank(cells) <= count_nonblank(header)


def find_first_full_row(records: Sequence[Record], column_count: int, titles: bool) -> Record:
    """In a title row, only the first cell is non-blank. In a pandas header, only the first cell is blank."""
    for line, cells in records:
        if len(cells) == column_count and not (titles and column_count > 1 and not count_nonblank(cells[1:])):
            return line, cells
    return records[0]
