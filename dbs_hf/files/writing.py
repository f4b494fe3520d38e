"""Atomic file replacement, and escaping of CSV formulas."""

import os
import re
import shutil
from pathlib import Path

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content`, encoding a `str` as UTF-8. On failure, the existing file is unchanged."""
    target = path.resolve()
    temporary_path = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula.

    A formula that already has apostrophes gets one more, so that `unescape_csv_formula` is the exact inverse.
    """
    return "'" + text if _is_formula(text.lstrip("'")) else text


def unescape_csv_formula(text: str) -> str:
    return text.removeprefix("'") if _is_formula(text.lstrip("'")) else text


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text.strip())
