"""Readers of optionally gzipped text and JSON. Errors give the file name and line number."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from dbs_hf.errors import DataError, UsageError

DEFAULT_ENCODING = "utf-8"

_UNDECODED = re.compile("[\udc80-\udcff]")  # "surrogateescape" maps invalid bytes to this range
_UTF16_NUL = re.compile("^\0|\0.\0|\0$")  # the high byte of a line terminator or of an ASCII character
_ENCODING_HINT = "give its encoding with --encoding (in a config, `encoding`), such as cp1252 or utf-16"


def get_suffix(path: Path) -> str:
    """Return the lower-case format suffix: `.csv` for `Data.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def decode_lines_or_errors(
    stream: IO[bytes], name: object, encoding: str = DEFAULT_ENCODING
) -> Iterator[str | DataError]:
    """Yield each line incrementally, with its terminator, or a `DataError` in place of a line that does not decode.

    As in sacreBLEU, only LF ends a line, since text may contain CR or U+2028. In a stream without any LF, CR does.
    """
    try:
        wrapper = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape", newline="\n")
    except LookupError as error:
        raise UsageError(f"unknown text encoding {encoding!r}; examples are utf-8, utf-16 and cp1252") from error
    try:
        with wrapper:
            for number, line in enumerate(_split_lines(wrapper), 1):
                if _UNDECODED.search(line):
                    yield DataError(f"{name}, line {number} is not {encoding.upper()}: {_ENCODING_HINT}")
                elif "\0" in line and _UTF16_NUL.search(line):
                    yield DataError(
                        f"{name}, line {number} contains NUL characters: if it is UTF-16, "
                        "give --encoding utf-16-le or utf-16-be"
                    )
                else:
                    yield line
    except UnicodeError as error:  # a UTF-16 or UTF-32 decoder cannot resume after an error
        raise DataError(f"{name} is not {encoding.upper()} ({error}): check --encoding") from error


def _split_lines(lines: Iterator[str]) -> Iterator[str]:
    first_line = next(lines, "").removeprefix("\ufeff")
    yield from [first_line] if first_line.endswith("\n") else io.StringIO(first_line, newline="")
    yield from lines


def iter_lines_or_errors(path: Path, encoding: str = DEFAULT_ENCODING) -> Iterator[str | DataError]:
    with open_bytes(path) as file:
        yield from decode_lines_or_errors(file, path, encoding)


def require_decoded(line: str | DataError) -> str:
    if isinstance(line, DataError):
        raise line
    return line


def iter_lines(path: Path, encoding: str = DEFAULT_ENCODING) -> Iterator[str]:
    return map(require_decoded, iter_lines_or_errors(path, encoding))


def strip_lines(lines: Iterable[str | DataError]) -> Iterator[str | DataError]:
    """Yield stripped lines, omitting trailing blank ones."""
    blank_count = 0
    for line in lines:
        if text := line.strip() if isinstance(line, str) else line:
            yield from [""] * blank_count
            yield text
        blank_count = 0 if text else blank_count + 1


def iter_stripped_lines(path: Path, encoding: str = DEFAULT_ENCODING) -> Iterator[str]:
    return map(require_decoded, strip_lines(iter_lines_or_errors(path, encoding)))


def read_text(path: Path, encoding: str = DEFAULT_ENCODING) -> str:
    """Read a whole file, with every line terminator converted to LF."""
    lines = iter_lines(path, encoding)
    return "".join(line.rstrip("\r\n") + "\n" if line.endswith(("\r", "\n")) else line for line in lines)


def read_json(path: Path, encoding: str = DEFAULT_ENCODING) -> Any:
    return parse_json(read_text(path, encoding), path)


def read_json_rows(path: Path, encoding: str = DEFAULT_ENCODING) -> list[Any]:
    """Read JSON Lines or one JSON list."""
    return [row for _, row in iter_json_rows(iter_lines(path, encoding), path)]


def iter_json_rows(lines: Iterable[str], name: object, first_line: int = 1) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for JSON Lines, or (1-based index, value) for one JSON list."""
    numbered_lines = enumerate(lines, first_line)
    started = False
    for number, line in numbered_lines:
        if not line.strip():
            continue
        if not started and line.lstrip().startswith("["):
            text = line + "".join(rest for _, rest in numbered_lines)
            yield from enumerate(parse_json(text, name, number), 1)
        else:
            yield number, parse_json(line.strip(), name, number)
        started = True


def parse_json(text: str, name: object, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_build_object)
    except json.JSONDecodeError as error:
        raise DataError(f"{name}, line {first_line + error.lineno - 1} is not JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:  # a duplicate key, too many digits, or too deep a nesting
        raise DataError(f"cannot read the JSON value that starts at {name}, line {first_line}: {error}") from error


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.60} occurs more than once in one object")
    return content
