"""Examples from rows with named columns."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from dbs_hf.errors import DataError
from dbs_hf.evaluation.config_part import ConfigPart, OneOrMore
from dbs_hf.evaluation.data.cells import has_text_cells, is_blank, parse_list_cell
from dbs_hf.evaluation.data.example import Example, normalize_ids, strip_texts
from dbs_hf.files import DEFAULT_ENCODING, get_cell, read_rows
from dbs_hf.files.header import MissingHeaderError


class Columns(ConfigPart):
    """The column name for each field of an `Example`. A dot selects a nested field, as in `translation.en`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str | None = None
    text: str | None = None
    image: str | None = None
    references: OneOrMore[str] = ("references",)
    separator: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.id, self.text, self.image, *self.references) if name]


def read_table(path: Path, columns: Columns, header: bool = True, encoding: str = DEFAULT_ENCODING) -> list[Example]:
    rows = (row.cells for row in read_rows(path, columns.names, header, encoding=encoding))
    try:
        return parse_rows(rows, columns, str(path), has_list_cells=has_text_cells(path) and not columns.separator)
    except MissingHeaderError as error:
        raise DataError(f"{error}. If it has no header, set header: false and number the columns from 1") from error


def parse_rows(
    rows: Iterable[Mapping[str, Any]], columns: Columns, source_name: str, has_list_cells: bool = False
) -> list[Example]:
    """Merge rows with the same id into one example. Without an id column, ids are 1-based row indices.

    With `has_list_cells`, a text cell that denotes a list contains several references.
    """
    table = []
    for number, row in enumerate(rows, 1):
        location = f"{source_name}, row {number}"
        cells = {name: get_cell(row, name, location) for name in columns.names}
        if has_list_cells:
            cells |= {name: parse_list_cell(cells[name], location) for name in columns.references}
        _check_cells(cells, columns, location)
        table.append(cells)
    ids = normalize_ids([cells[columns.id] for cells in table] if columns.id else range(1, len(table) + 1), source_name)
    examples: dict[str, Example] = {}
    for number, (example_id, cells) in enumerate(zip(ids, table, strict=True), 1):
        example = Example(
            example_id,
            strip_texts(text for name in columns.references for text in _split_texts(cells[name], columns.separator)),
            text="".join(strip_texts([cells[columns.text]])) if columns.text else None,
            image=_parse_image(cells[columns.image]) if columns.image else None,
        )
        if previous := examples.get(example.id):
            if (previous.text, previous.image) != (example.text, example.image):
                raise DataError(f"{source_name}, row {number}: the id {example.id} already belongs to another input")
            example = replace(example, references=previous.references + example.references)
        examples[example.id] = example
    return list(examples.values())


def _check_cells(cells: Mapping[str, Any], columns: Columns, location: str) -> None:
    if columns.id and is_blank(cells[columns.id]):
        raise DataError(f"{location} has no id in the column {columns.id!r}")
    texts = [(name, item) for name in columns.references for item in _split_texts(cells[name], None)]
    for name, item in [*texts, *([(columns.text, cells[columns.text])] if columns.text else [])]:
        if isinstance(item, Mapping | list | bytes):
            raise DataError(f"{location}: the column {name!r} must contain text, got {item!r:.80}")


def _split_texts(value: Any, separator: str | None) -> list[Any]:
    if isinstance(value, list):
        return value
    return value.split(separator) if separator and isinstance(value, str) else [value]


def _parse_image(value: Any) -> Path | bytes | None:
    if isinstance(value, Mapping):
        return value.get("bytes") or _parse_image(value.get("path"))
    return Path(str(value).strip()) if value and not is_blank(value) else None
