"""Converts lines and table rows to inputs. An invalid row becomes an input with an `error`."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dbs_hf.audio import read_audio_segments
from dbs_hf.cli.constraint_flags import parse_constraint_cell
from dbs_hf.errors import DataError
from dbs_hf.files import Row, get_cell
from dbs_hf.files.tables import InvalidRow
from dbs_hf.request import PromptTemplate, Request, is_missing

_MESSAGE_LIST_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Input(Request):
    """A request with the values that its output record repeats."""

    line: int = 0
    fields: dict[str, Any] = field(default_factory=dict)  # "input", and either "prompt" or "start" and "end"
    columns: dict[str, Any] = field(default_factory=dict)  # the whole row, if the input comes from a table
    audio: Path | bytes | None = None  # a cell of --audio-column, not yet decoded
    constraints: dict[str, Any] = field(default_factory=dict)  # the row's own options, from constraint columns

    @property
    def is_blank(self) -> bool:
        return bool(self.error) or (super().is_blank and self.audio is None)

    def iter_segments(self) -> Iterator[Input]:
        """Yield an input for each segment of `audio`, or else this input."""
        if self.audio is None or self.error:
            yield self
            return
        try:
            for segment in read_audio_segments({"bytes": self.audio} if isinstance(self.audio, bytes) else self.audio):
                yield replace(self, audio=None, segment=segment, fields=self.fields | segment.timestamps)
        except DataError as error:
            yield self.reject(error)
        except OSError as error:
            yield self.reject(f"{error.filename}: {error.strerror}")


@dataclass(frozen=True)
class RowParser:
    source_name: str
    template: PromptTemplate
    text_column: str | None = None
    image_column: str | None = None
    audio_column: str | None = None
    directory: Path = Path()  # the base of relative paths in a media column
    default_prompt: str = ""  # for `image_column` without `text_column`
    with_image: bool = False  # whether a text is an image's prompt
    constraint_columns: Mapping[str, str] = field(default_factory=dict)  # by option name

    @property
    def required_columns(self) -> list[str]:
        return list(
            filter(None, (*self.constraint_columns.values(), self.text_column, self.image_column, self.audio_column))
        )

    def parse_line(self, number: int, text: str | DataError) -> Input:
        label = f"{self.source_name}, line {number}"
        if isinstance(text, DataError):
            return Input(label, line=number, fields={"input": ""}, error=str(text))
        return self.parse_text(label, number, text)

    def parse_text(self, label: str, line: int, value: Any, columns: dict[str, Any] | None = None) -> Input:
        try:
            prompt, error = self.template.build_prompt(value, label, self.with_image), None
        except DataError as exception:
            prompt, error = "", str(exception)
        return Input(label, prompt, line=line, fields={"input": value}, columns=columns or {}, error=error)

    def parse_row(self, row: Row | InvalidRow) -> Input:
        """Without any selected column, the row must have exactly one."""
        label = f"{self.source_name}, line {row.line}"
        try:
            if isinstance(row, InvalidRow):
                raise row.error
            constraints = {
                name: parse_constraint_cell(name, get_cell(row.cells, column, label), label)
                for name, column in self.constraint_columns.items()
            }
            if media_column := self.image_column or self.audio_column:
                return replace(self._parse_media_row(row, media_column, label), constraints=constraints)
            value = get_cell(row.cells, self.text_column or next(iter(row.cells)), label)
            item = self.parse_text(label, row.line, _parse_text_cell(value, label), row.cells)
            return replace(item, constraints=constraints)
        except DataError as error:
            return Input(label, line=row.line, fields={"input": ""}, columns=row.cells, error=str(error))

    def _parse_media_row(self, row: Row, column: str, label: str) -> Input:
        """A cell is a path, the bytes of a file, or the `datasets` struct of `bytes` and `path`."""
        cell = get_cell(row.cells, column, label)
        name, data = ("", cell) if isinstance(cell, bytes) else (cell, None)
        if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:
            name, data = cell.get("path"), cell.get("bytes")
        name = "" if is_missing(name) else name
        if not (isinstance(name, str) and "\0" not in name and isinstance(data, bytes | None)):
            raise DataError(f"{label}: the column {column!r} must hold a path or a file's bytes, got {cell!r:.60}")
        media = data or (self.directory / name.strip() if name.strip() else None)
        columns = _remove_bytes(row.cells, data) if data else row.cells
        item = Input(label, line=row.line, fields={"input": name}, columns=columns)
        if media is None or self.audio_column:
            return replace(item, audio=media)
        text = self.default_prompt
        if self.text_column:
            text = _parse_text_cell(get_cell(row.cells, self.text_column, label), label)
        prompt = self.template.build_prompt(text, label, with_image=True)
        return replace(item, prompt=prompt, image=media, fields=item.fields | ({"prompt": text} if text else {}))


def _remove_bytes(value: Any, data: bytes) -> Any:
    """Keep an embedded file out of the JSON and CSV records."""
    if isinstance(value, dict):
        return {key: _remove_bytes(each, data) for key, each in value.items()}
    return None if value is data else value


def _parse_text_cell(value: Any, label: str) -> Any:
    """Read a text, or a list of messages in JSON or in the Python notation that pandas writes."""
    if is_missing(value):
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    text = str(value).strip()
    if not _MESSAGE_LIST_START.match(text):
        return text
    try:
        return ast.literal_eval(text) if text.lstrip("[{ \n").startswith("'") else json.loads(text)
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise DataError(f"{label} starts like a list of messages, but cannot be parsed: {error}") from error
