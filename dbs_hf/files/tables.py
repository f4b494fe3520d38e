"""Readers of rows with named columns: CSV, TSV, JSON Lines, a JSON list, Parquet or an Excel workbook."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from dbs_hf.errors import DataError
from dbs_hf.files.delimited import iter_records
from dbs_hf.files.header import HeaderQuery, MissingHeaderError, count_nonblank, normalize_column_name
from dbs_hf.files.parquet import iter_parquet_rows
from dbs_hf.files.text import (
    DEFAULT_ENCODING,
    get_suffix,
    iter_json_rows,
    iter_lines,
    iter_lines_or_errors,
    iter_stripped_lines,
    parse_json,
)
from dbs_hf.files.workbook import iter_first_rows, read_sheet_rows

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", *JSON_SUFFIXES)


class Row(NamedTuple):
    line: int  # first line number; in Parquet or a JSON list, the 1-based row index; in a workbook, the row number
    cells: dict[str, Any]  # column names are not normalized


class InvalidRow(NamedTuple):
    """A row that cannot be read, in a table whose later rows can."""

    line: int
    cells: dict[str, Any]  # those that could be read
    error: DataError


def is_delimited(path: Path) -> bool:
    """Return whether `read_rows` reads `path` as CSV or TSV."""
    return get_suffix(path) not in (".xlsx", ".parquet", *JSON_SUFFIXES)


def read_rows(
    path: Path,
    required: Sequence[str] = (),
    header: bool = True,
    titles: bool = True,
    *,
    encoding: str = DEFAULT_ENCODING,
    any_of: Sequence[str] = (),
) -> Iterator[Row]:
    """Read a table. The suffix of `path` selects the format; the default is CSV.

    In CSV, TSV and workbooks, the header is the first row that is not a title. It must have every `required` column,
    and one of `any_of`. Blank rows are skipped unless the table has one column. With `header=False` the columns are
    named "1", "2", ..., and leading rows with only one non-blank cell are skipped as titles unless `titles=False`.
    A `required` name of the form `Sheet1!text` also selects a sheet.
    """
    return map(_require_valid, read_rows_or_errors(path, required, header, titles, encoding=encoding, any_of=any_of))


def read_rows_or_errors(
    path: Path,
    required: Sequence[str] = (),
    header: bool = True,
    titles: bool = True,
    *,
    encoding: str = DEFAULT_ENCODING,
    any_of: Sequence[str] = (),
) -> Iterator[Row | InvalidRow]:
    """Like `read_rows`, but continue after an invalid line of JSON Lines, or a row with too many cells."""
    if get_suffix(path) == ".parquet":
        return _read_parquet(path)
    if get_suffix(path) in JSON_SUFFIXES:
        return _read_json_objects(path, encoding)
    sheet_name = None
    if not is_delimited(path):
        sheet_name = next(filter(None, (_split_sheet_name(name)[0] for name in required)), None)
        required = [_split_sheet_name(name)[1] for name in required]
    query = HeaderQuery.from_names(required, any_of) if header else HeaderQuery()
    titles = titles or header
    records = (
        iter_records(path, encoding, query, titles)
        if is_delimited(path)
        else iter(read_sheet_rows(path, sheet_name, query, titles))
    )
    if header:
        return _read_with_header(records, path, encoding, query, ", ".join(required) or " or ".join(any_of))
    return _read_without_header(records, path)


def read_csv(path: Path, required: Sequence[str], encoding: str = DEFAULT_ENCODING) -> list[dict[str, str]]:
    """Read a table with normalized column names, and cells as stripped text."""
    rows = read_rows(path, required, encoding=encoding)
    return [{normalize_column_name(name): str(cell).strip() for name, cell in row.cells.items()} for row in rows]


def find_column(names: Iterable[str], name: str, location: object) -> str | None:
    """Return `name` if it is in `names`, or else the only one of `names` that equals it after normalization."""
    key = normalize_column_name(name)
    matches = [other for other in names if normalize_column_name(other) == key]
    if name in matches:
        return name
    if len(matches) > 1:
        raise DataError(f"{location} has the columns {' and '.join(map(repr, matches))}: give one name exactly")
    return matches[0] if matches else None


def get_cell(cells: Any, name: str, location: str) -> Any:
    """Look up the column `name`, normalized if needed. A dot selects a nested field, as in `translation.en`."""
    cells = cells if isinstance(cells, Mapping) else {}
    if name in cells:
        return cells[name]
    for variant in (name, _split_sheet_name(name)[1]):
        if (column := find_column(cells, variant, location)) is not None:
            return cells[column]
    outer, _, inner = name.partition(".")
    if inner and (column := find_column(cells, outer, location)) is not None:
        return get_cell(cells[column], inner, location)
    raise DataError(f"{location} has no column {name!r}; it has {', '.join(cells) or 'none'}")


def parse_json_line(line: str | DataError, name: object, number: int) -> Row | InvalidRow:
    if isinstance(line, DataError):
        return InvalidRow(number, {}, line)
    try:
        return _build_json_row(number, parse_json(line.strip(), name, number), name)
    except DataError as error:
        return InvalidRow(number, {}, error)


def _read_json_objects(path: Path, encoding: str) -> Iterator[Row | InvalidRow]:
    numbered_lines = enumerate(iter_lines_or_errors(path, encoding), 1)
    lines = ((number, line) for number, line in numbered_lines if isinstance(line, DataError) or line.strip())
    if (first := next(lines, None)) is None:
        return
    if isinstance(first[1], str) and first[1].lstrip().startswith("["):
        yield from (_build_json_row(*row, path) for row in iter_json_rows(iter_lines(path, encoding), path))
    else:
        yield from (parse_json_line(line, path, number) for number, line in chain([first], lines))


def _build_json_row(line: int, value: Any, name: object) -> Row | InvalidRow:
    if isinstance(value, dict):
        return Row(line, value)
    message = f"{name}, line {line} must be a JSON object with named columns, got {value!r:.60}"
    return InvalidRow(line, {}, DataError(message))


def _require_valid(row: Row | InvalidRow) -> Row:
    if isinstance(row, InvalidRow):
        raise row.error
    return row


def _split_sheet_name(name: str) -> tuple[str, str]:
    sheet_name, _, column = name.rpartition("!")
    return (sheet_name, column) if column else ("", name)


def _read_parquet(path: Path) -> Iterator[Row]:
    rows = iter_parquet_rows(path)
    names = _deduplicate_names(next(rows))
    for number, values in enumerate(rows, 1):
        yield Row(number, dict(zip(names, values, strict=True)))


def _read_without_header(records: Iterator[tuple[int, list[Any]]], path: Path) -> Iterator[Row | InvalidRow]:
    names: list[str] = []
    for line, cells in records:
        names = names or [str(number) for number in range(1, len(cells) + 1)]
        yield _build_row(line, cells, names, path)


def _read_with_header(
    records: Iterator[tuple[int, list[Any]]], path: Path, encoding: str, query: HeaderQuery, expected: str
) -> Iterator[Row | InvalidRow]:
    names = list(map(str, next(records, (0, []))[1]))
    if not names and query:
        raise MissingHeaderError(
            f"{path} has no header row with the columns {expected}; it starts with {_read_start(path, encoding)!r:.120}"
            ". A row above the header must have fewer cells than the header"
        )
    keys = list(map(normalize_column_name, names))
    if duplicates := sorted(key for key in query.required if keys.count(key) > 1):
        raise DataError(f"{path} has more than one column {duplicates[0]}: column names must be unique")
    while names and not names[-1].strip():
        names.pop()
    names = _deduplicate_names(names)
    for line, cells in records:
        yield _build_row(line, cells, names, path)


def _read_start(path: Path, encoding: str) -> str:
    if is_delimited(path):
        return next(filter(None, iter_stripped_lines(path, encoding)), "")
    return " / ".join(", ".join(map(str, cells)) for cells in iter_first_rows(path))


def _deduplicate_names(names: list[str]) -> list[str]:
    """Append a numeric suffix to each duplicate column name, so that no column is lost."""
    unique_names: dict[str, None] = {}
    suffixes = {name: count(1) for name in names}
    for name in names:
        variant = name
        while variant in unique_names:
            variant = f"{name}.{next(suffixes[name])}"
        unique_names[variant] = None
    return list(unique_names)


def _build_row(line: int, cells: list[Any], names: list[str], path: Path) -> Row | InvalidRow:
    named_cells = {name: cells[index] if index < len(cells) else "" for index, name in enumerate(names)}
    if len(cells) > len(names) and count_nonblank(list(map(str, cells[len(names) :]))):
        hint = "quote cells that contain the delimiter" if is_delimited(path) else "name every column in the header"
        message = f"{path}, line {line} has {len(cells)} cells but the table has {len(names)} columns: {hint}"
        return InvalidRow(line, named_cells, DataError(message))
    return Row(line, named_cells)
