"""The tables that `dbs-hf score` reads, and the selection of their columns.

A table with more than one possible column for a role raises a `DataError` that names the columns and the flag.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.cells import has_text_cells, is_list_cell
from dbs_hf.files import DEFAULT_ENCODING, get_suffix, normalize_column_name, read_rows
from dbs_hf.files.header import MissingHeaderError
from dbs_hf.files.tables import find_column
from dbs_hf.files.text import parse_json

type Rows = list[dict[str, Any]]

ID_COLUMNS = ("id", "image_id")
IMAGE_COLUMNS = ("file_name", "filename", "image")
_INPUT_COLUMNS = ("input", "source", "src", "prompt", "instruction", *ID_COLUMNS, *IMAGE_COLUMNS)
_HEADERLESS_ID = re.compile(r"(?=\S*\d)\S+|\S+\.\w{3,4}")  # a number or a file name
_NUMBER = re.compile(r"\s*-?[\d.,]+(e[+-]?\d+)?\s*")
_PROSE = re.compile(r"[^\W\d][,.]?\s[^\W\d]|[\u3040-\u9fff]")  # two words, or a script without spaces
_TEXT_NAME = re.compile("pred|hyp|out|gen|cand|result|answer|response|reply|capt|trans|text|ref|gold|target|truth")


@dataclass(frozen=True)
class TextRole:
    """The normalized names by which a column of hypotheses, or of references, is recognized."""

    noun: str
    specific_names: tuple[str, ...]
    generic_names: tuple[str, ...]  # may also name the input, or a column of the other role

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.specific_names, *self.generic_names)


HYPOTHESES = TextRole(
    "hypotheses",
    (
        *("candidates", "candidate", "hypotheses", "hypothesis", "predictions", "prediction"),
        *("generated_text", "translation_text"),
    ),
    ("captions", "caption", "outputs", "output", "translations", "translation", "text"),
)
REFERENCES = TextRole("references", ("references", "reference"), ("captions", "caption", "questions"))


@dataclass(frozen=True)
class ReadOptions:
    """The flags for one file."""

    columns: Sequence[str] = ()
    column_flag: str = "--column"
    are_columns_optional: bool = False  # true if `columns` were given for another file
    id_column: str | None = None  # applies if the table has it
    encoding: str = DEFAULT_ENCODING


def read_table_rows(path: Path, role: TextRole, options: ReadOptions) -> Rows:
    """Read Parquet, or a table that has a column for `role`, or two headerless columns: an id and a text."""
    if options.columns and not options.are_columns_optional:
        return [row.cells for row in read_rows(path, options.columns, encoding=options.encoding)]
    with suppress(MissingHeaderError):
        return [row.cells for row in read_rows(path, encoding=options.encoding, any_of=[*options.columns, *role.names])]
    rows = [row.cells for row in read_rows(path, header=False, titles=False, encoding=options.encoding)]
    # An unrecognized header would be read as data, so the first cell must be an id.
    if rows and not (len(rows[0]) == 2 and _HEADERLESS_ID.fullmatch(str(rows[0]["1"]).strip())):
        raise _build_missing_column_error(path, role, list(map(str, rows[0].values())), options)
    return [{"id": row["1"], role.names[0]: row["2"]} for row in rows]


def parse_json_content(text: str, path: Path) -> Any:
    """Parse one JSON value, or JSON Lines as a list of their values."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) != 1:
        try:
            for _, line in lines[:1]:
                parse_json(line, path)
        except DataError:
            return parse_json(text, path)
    values = [parse_json(line, path, number) for number, line in lines]
    return values[0] if len(values) == 1 else values


def convert_json_to_rows(content: Any, path: Path, role: TextRole, options: ReadOptions) -> Rows:
    """Accept records, bare texts, bare lists, or an object that maps ids to texts."""
    if isinstance(content, dict):
        names = {*role.names, *ID_COLUMNS, *(normalize_column_name(name.split(".")[0]) for name in options.columns)}
        if names.isdisjoint(map(normalize_column_name, content)):
            return [{"id": key, role.names[0]: texts} for key, texts in content.items()]
        is_columnar = all(isinstance(value, list | dict) for value in content.values())
        if is_columnar and get_suffix(path) == ".json" and "candidates" not in content:
            raise DataError(
                f"{path} can be read as one record, or as the columns {', '.join(content)}: "
                'write a list of records, as with orient="records" in pandas'
            )
        return [content]
    if not isinstance(content, list):
        raise DataError(f"{path} contains neither a JSON list nor a JSON object")
    return [row if isinstance(row, dict) else {role.names[0]: row} for row in content]


def list_columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def find_first_column(columns: Collection[str], names: Sequence[str], path: Path) -> str | None:
    return next((column for name in names if (column := find_column(columns, name, path))), None)


def select_text_columns(rows: Rows, path: Path, role: TextRole, options: ReadOptions) -> Sequence[str]:
    """Return `options.columns`, or else the only column that can contain the texts of `role`."""
    columns = list_columns(rows)
    outer_names = [*options.columns, *(name.split(".")[0].rpartition("!")[2] for name in options.columns)]
    if options.columns and (not options.are_columns_optional or find_first_column(columns, outer_names, path)):
        return options.columns
    keys = {column: normalize_column_name(column) for column in columns}
    values = {column: [row.get(column) for row in rows] for column in columns}
    known = [column for column in columns if keys[column] in role.names]
    if not known:
        raise _build_missing_column_error(path, role, columns, options)

    def has_lists(column: str) -> bool:
        return any(_is_text_list(value) or (has_text_cells(path) and is_list_cell(value)) for value in values[column])

    specific = [column for column in known if keys[column] in role.specific_names and not _is_numeric(values[column])]
    if specific:  # then `text` is the input, and a numeric column is a count
        known = [column for column in known if keys[column] != "text" and not _is_numeric(values[column])]
    other_role = REFERENCES if role is HYPOTHESES else HYPOTHESES

    def is_alternative(column: str) -> bool:
        if keys[column] in (*other_role.specific_names, *role.names) or _is_numeric(values[column]):
            return False
        if keys[column] in _INPUT_COLUMNS:
            return not specific and has_lists(column)
        if keys[column].rstrip("0123456789._") in role.names:  # as in reference_2
            return True
        if has_lists(column):
            return not any(map(has_lists, specific))
        texts = [value for value in values[column] if isinstance(value, str)]
        return bool(not specific and texts and (_TEXT_NAME.search(keys[column]) or any(map(_PROSE.search, texts))))

    readings = [column for column in columns if column in known or is_alternative(column)]
    if len(readings) > 1:
        raise DataError(
            f"{path} has more than one column that can contain the {role.noun}: "
            f"{', '.join(map(repr, readings))}. Select one with {options.column_flag}"
        )
    return readings


def select_id_column(rows: Rows, path: Path, text_column: str, options: ReadOptions) -> str | None:
    columns = list_columns(rows)
    if options.id_column and (column := find_column(columns, options.id_column, path)):
        return column
    row_id, image_id = (find_column(columns, name, path) for name in ID_COLUMNS)
    is_coco = normalize_column_name(text_column) == "caption"  # in COCO's records, `id` identifies the caption
    if row_id and image_id and not is_coco and any(row.get(row_id) != row.get(image_id) for row in rows):
        raise DataError(f"{path} has the id columns {row_id!r} and {image_id!r}. Select one with --id-column")
    return image_id or row_id


def _is_numeric(values: Sequence[Any]) -> bool:
    texts = [str(value) for value in values if value not in (None, "")]
    return bool(texts) and all(map(_NUMBER.fullmatch, texts))


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, str) or (isinstance(item, dict) and "text" in item) for item in value
    )


def _build_missing_column_error(path: Path, role: TextRole, columns: list[str], options: ReadOptions) -> DataError:
    return DataError(
        f"{path} has no column called {' or '.join(role.names)}; it has {', '.join(map(repr, columns)):.200}. "
        f"Select the column of {role.noun} with {options.column_flag}"
    )
