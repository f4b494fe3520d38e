"""Reads standard input and other pipes, which are not seekable and may stay open indefinitely."""

import queue
import shutil
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from dbs_hf.cli.parsing import Input, RowParser
from dbs_hf.errors import DataError
from dbs_hf.files.tables import parse_json_line
from dbs_hf.files.text import decode_lines_or_errors, iter_lines_or_errors

STANDARD_INPUT = "standard input"


def is_stream(path: str | None) -> bool:
    return path is not None and (path == "-" or Path(path).is_fifo() or Path(path).is_char_device())


def copy_to_file(path: str, is_table: bool, encoding: str, directory: Path) -> Path:
    """Copy the stream into `directory`, for a job that reads its input more than once.

    A table without a suffix is JSON Lines if it starts with a JSON object or array, and otherwise CSV or TSV.
    """
    copy = directory / (STANDARD_INPUT if path == "-" else Path(path).name)
    with _open_stream(path) as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    texts = (line.strip() for line in iter_lines_or_errors(copy, encoding) if isinstance(line, str))
    if is_table and not copy.suffix and next(filter(None, texts), "").startswith(("{", "[")):
        return copy.rename(copy.with_suffix(".jsonl"))
    return copy


def read_available_lines(path: str, encoding: str, parser: RowParser, limit: int) -> Iterator[list[Input]]:
    """Yield the available lines, up to `limit` at a time. Blocks only when none is available."""
    lines: queue.Queue[Any] = queue.Queue(limit)

    def read_lines() -> None:
        try:
            for numbered_line in enumerate(decode_lines_or_errors(_open_stream(path), parser.source_name, encoding), 1):
                lines.put(numbered_line)
            lines.put(None)
        except Exception as error:  # re-raised below, after the earlier lines are processed
            lines.put(error)

    threading.Thread(target=read_lines, daemon=True).start()
    while True:
        entries = [lines.get()]
        entries += [lines.get() for _ in range(min(lines.qsize(), limit - 1))]
        if inputs := [_parse_line(parser, *entry) for entry in entries if isinstance(entry, tuple)]:
            yield inputs
        if isinstance(entries[-1], Exception):
            raise entries[-1]
        if entries[-1] is None:
            return


def _open_stream(path: str) -> IO[bytes]:
    """Unbuffered, since Python cannot exit while a thread blocks on a buffered file."""
    return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if path == "-" else open(path, "rb", buffering=0)


def _parse_line(parser: RowParser, number: int, line: str | DataError) -> Input:
    if isinstance(line, DataError):
        return parser.parse_line(number, line)
    text = line.strip()
    if not (parser.required_columns and text):
        return parser.parse_line(number, text)
    if text.startswith("{"):
        item = parser.parse_row(parse_json_line(text, parser.source_name, number))
    else:
        item = parser.parse_line(number, "")
        item = item.reject(f"{item.label} is not a JSON object: for CSV or TSV, name the file or add --output")
    return replace(item, fields={"input": text}) if item.error and not item.columns else item
