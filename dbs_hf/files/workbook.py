"""Excel workbooks, read through calamine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import python_calamine

from dbs_hf.errors import DataError
from dbs_hf.files.header import SAMPLE_LINE_COUNT, HeaderQuery, count_nonblank, find_first_full_row, find_header
from dbs_hf.files.text import open_bytes

type SheetRow = tuple[int, list[Any]]  # (1-based row number, values)


def read_sheet_rows(path: Path, sheet_name: str | None, query: HeaderQuery, titles: bool) -> list[SheetRow]:
    """Return the rows that `delimited.iter_records` would yield, from the only sheet that matches `query`."""
    tables = {
        name: table for name, rows in _read_sheets(path, sheet_name) if (table := _extract_table(rows, query, titles))
    }
    if len(tables) > 1:
        column = min(query.required, default="COLUMN")
        raise DataError(
            f"{path} has a table in each of the sheets {', '.join(map(repr, tables))}: "
            f"select one by prefixing the column name, as in --column '{next(iter(tables))}!{column}'"
        )
    return next(iter(tables.values()), [])


def iter_first_rows(path: Path) -> Iterator[list[Any]]:
    """Yield the first full row of each visible sheet."""
    for _, rows in _read_sheets(path, None):
        yield from (values for _, values in _extract_table(rows, HeaderQuery(), titles=True)[:1])


def _read_sheets(path: Path, sheet_name: str | None) -> Iterator[tuple[str, list[list[Any]]]]:
    """Yield the sheet `sheet_name`, or else every visible worksheet."""
    with open_bytes(path) as file:
        try:
            workbook = python_calamine.CalamineWorkbook.from_filelike(file)
            if sheet_name is not None and sheet_name not in workbook.sheet_names:
                raise DataError(f"{path} has no sheet {sheet_name!r}; it has {', '.join(workbook.sheet_names)}")
            for sheet in workbook.sheets_metadata:
                is_default = sheet_name is None and sheet.visible == python_calamine.SheetVisibleEnum.Visible
                if sheet.typ == python_calamine.SheetTypeEnum.WorkSheet and (is_default or sheet.name == sheet_name):
                    content = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
                    rows = content.to_python(skip_empty_area=False, preserve_errors=True)
                    yield sheet.name, [list(map(_convert_value, row)) for row in rows]
        except python_calamine.CalamineError as error:
            raise DataError(f"cannot read {path} as an Excel workbook: {error}") from error


def _convert_value(value: Any) -> Any:
    """Excel stores every number as a float. An error value is read as it is displayed, such as #N/A."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value.value if isinstance(value, python_calamine.CellError) else value


def _extract_table(rows: list[list[Any]], query: HeaderQuery, titles: bool) -> list[SheetRow]:
    nonblank_rows = [(number, row) for number, row in enumerate(rows, 1) if count_nonblank(list(map(str, row)))]
    if not nonblank_rows:
        return []
    start_column = min(next(index for index, value in enumerate(row) if value != "") for _, row in nonblank_rows)
    sample = [(number, list(map(str, row[start_column:]))) for number, row in nonblank_rows[:SAMPLE_LINE_COUNT]]
    header = find_header(sample, query) if query else find_first_full_row(sample, len(sample[0][1]), titles)
    if header is None:
        return []
    start_row, cells = header
    table_rows = list(enumerate(rows[: nonblank_rows[-1][0]], 1)) if len(cells) == 1 else nonblank_rows
    return [(number, row[start_column:]) for number, row in table_rows if number >= start_row]
