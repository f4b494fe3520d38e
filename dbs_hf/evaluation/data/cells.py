"""Blank cells, and lists in text cells: JSON, or the notation of Python or NumPy that pandas writes."""

import ast
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from dbs_hf.errors import DataError
from dbs_hf.files import get_suffix, is_delimited

_LIST_CELL = re.compile(r"""\[\s*(["'{].*(["'}]|null|None|NaN|nan)\s*)?\]""", re.DOTALL)
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
#: Strict, since ordinary text also has quotations in parentheses.
_TUPLE_CELL = re.compile(rf"\({_STRING}(,|(, {_STRING})+)\)")
_LIST_ITEM = re.compile(rf"""({_STRING}|\}})(\s+(?=['"{{]))?""", re.DOTALL)


def has_text_cells(path: Path) -> bool:
    """Return whether the format of `path` can store a list only as text."""
    return is_delimited(path) or get_suffix(path) == ".xlsx"


def is_blank(value: Any) -> bool:
    """Data frames store a missing value as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_list_cell(value: Any) -> bool:
    return isinstance(value, str) and any(pattern.fullmatch(value.strip()) for pattern in (_LIST_CELL, _TUPLE_CELL))


def parse_list_cell(value: Any, location: str) -> Any:
    """Return the list of texts or objects that `value` denotes. Any other `value` is returned unchanged."""
    if not is_list_cell(value):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    # NumPy omits the commas, without which Python would concatenate the texts.
    source = _LIST_ITEM.sub(lambda match: match[1] + ("," if match[2] else ""), value.strip())
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(items := ast.literal_eval(source), list | tuple):
            return list(items)
    raise DataError(f"{location}: {value!r:.60} starts and ends like a list, but is not valid JSON or Python")
