"""The inputs of `dbs-hf generate`. Files are streamed on every pass and never held in memory."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path

from dbs_hf.audio import read_audio_segments
from dbs_hf.cli.parsing import Input, RowParser
from dbs_hf.errors import DataError
from dbs_hf.files import MARKUP_SUFFIXES, TABLE_SUFFIXES, Row, get_suffix, is_delimited, read_segments
from dbs_hf.files.tables import read_rows_or_errors
from dbs_hf.files.text import iter_lines_or_errors, strip_lines
from dbs_hf.images import read_image
from dbs_hf.request import pair_with_images

type InputFactory = Callable[[], Input]  # deferred, so that a rank does not parse the rows of other ranks

_ROWS_PER_STAT = 64


@dataclass
class InputSummary:
    count: int = 0
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    digest: str = ""  # stored in `.job` files, so the hashed bytes must not change
    blank_count: int = 0  # including inputs with an error
    first_error: str | None = None


@dataclass
class InputSource:
    """Iterates over the TEXT arguments, then the file's lines or rows. With images, those texts are prompts."""

    parser: RowParser
    texts: Sequence[str]
    path: Path | None
    encoding: str
    has_header: bool
    image_paths: Sequence[str]
    audio_paths: Sequence[str]
    _initial_stat: os.stat_result | None = None  # of `path`, when it was first read

    def __iter__(self) -> Iterator[Input]:
        return (create_input() for create_input in self.iter_factories())

    def iter_factories(self) -> Iterator[InputFactory]:
        if self.audio_paths:
            for number, path in enumerate(self.audio_paths, 1):
                for segment in read_audio_segments(path):
                    yield partial(
                        Input, path, segment=segment, line=number, fields={"input": path} | segment.timestamps
                    )
        elif self.image_paths:
            yield from self._read_images()
        else:
            yield from self._read_texts()

    @property
    def is_table(self) -> bool:
        has_columns = bool(self.parser.required_columns) or not self.has_header
        return self.path is not None and (has_columns or get_suffix(self.path) in TABLE_SUFFIXES)

    @property
    def is_delimited(self) -> bool:
        return self.path is not None and self.is_table and is_delimited(self.path)

    @property
    def has_one_input_per_row(self) -> bool:
        return not (self.texts or self.image_paths)

    def compute_summary(self, stop_digest: str | None = None) -> InputSummary:
        """Read every input once. With `stop_digest`, stop after the prefix of the inputs that has this digest."""
        summary, digest = InputSummary(), hashlib.sha256()
        for image_path in dict.fromkeys(self.image_paths):
            digest.update(read_image(image_path).tobytes())
        for item in self:
            summary.count += 1
            summary.blank_count += item.is_blank
            summary.first_error = summary.first_error or item.error
            summary.columns.update(dict.fromkeys(item.columns))
            digest.update(ascii((item.line, item.fields, item.columns)).encode())
            for data in (item.image, item.audio, item.segment and item.segment.samples.tobytes()):
                if isinstance(data, bytes):
                    digest.update(data)
            if stop_digest and digest.hexdigest() == stop_digest:
                break
        if summary.blank_count == summary.count and not stop_digest:
            columns = self.parser.required_columns
            message = f"{self.path} has no text" + (f" in the column {columns[-1]!r}" if columns else "")
            raise DataError(summary.first_error or message)
        summary.digest = digest.hexdigest()
        return summary

    def require_unmodified(self, is_open: bool) -> None:
        """Keep two versions of the file out of one output. Moving or replacing an open file is harmless."""
        if self.path is None or not self.path.exists():
            return  # the reader raises the error
        stat = self.path.stat()
        initial = self._initial_stat = self._initial_stat or stat
        is_replaced = is_open and not os.path.samestat(stat, initial)
        if not is_replaced and (stat.st_size, stat.st_mtime_ns) != (initial.st_size, initial.st_mtime_ns):
            raise DataError(f"{self.path} was modified while the command was reading it")

    def _read_texts(self) -> Iterator[InputFactory]:
        for number, text in enumerate(self.texts, 1):
            if not text.strip():
                raise DataError(f"TEXT {number} is empty")
            yield partial(self.parser.parse_text, f"TEXT {number}", number, text)
        if self.path is not None:
            self.require_unmodified(is_open=False)
            for factories in batched(self._read_file(self.path), _ROWS_PER_STAT, strict=False):
                self.require_unmodified(is_open=True)
                yield from factories
            self.require_unmodified(is_open=True)

    def _read_file(self, path: Path) -> Iterator[InputFactory]:
        parser = self.parser
        if not self.is_table:
            lines = strip_lines(iter_lines_or_errors(path, self.encoding))
            if get_suffix(path) in MARKUP_SUFFIXES:
                lines = (segment.source for segment in read_segments(path, self.encoding))
            yield from (partial(parser.parse_line, number, line) for number, line in enumerate(lines, 1))
            return
        columns = parser.required_columns
        for row in read_rows_or_errors(path, columns, self.has_header, titles=False, encoding=self.encoding):
            if not columns and isinstance(row, Row):
                if len(row.cells) != 1:
                    hint = " If that is not a header, add --no-header." if self.has_header and self.is_delimited else ""
                    names = ", ".join(map(repr, row.cells))
                    raise DataError(f"{path} is a table: select the text column with --column. It has {names}.{hint}")
                columns = list(row.cells)
                parser = replace(parser, text_column=columns[0])
            yield partial(parser.parse_row, row)

    def _read_images(self) -> Iterator[InputFactory]:
        text_count = sum(1 for _ in self._read_texts())
        if self.path and not text_count:
            return
        factories = self._read_texts() if text_count else [partial(self.parser.parse_text, self.image_paths[0], 0, "")]
        for number, (create_input, path) in enumerate(
            pair_with_images(factories, text_count or 1, self.image_paths), 1
        ):
            item = create_input()
            label, line = (item.label, item.line) if text_count > 1 else (path, number)
            fields = {"input": path} | ({"prompt": text} if (text := item.fields["input"]) else {})
            yield partial(replace, item, label=label, image=None if item.error else path, line=line, fields=fields)
