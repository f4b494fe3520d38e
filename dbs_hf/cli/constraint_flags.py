"""The flags for grammars, required phrases and hotwords, and the table columns that give each row its own."""

import argparse
import ast
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dbs_hf.errors import DataError
from dbs_hf.request import is_missing

_GRAMMAR_OPTIONS = ("json_schema", "regex", "grammar")
_LIST_OPTIONS = ("required_phrases", "hotwords")
CONSTRAINT_FLAG_OPTIONS = (*_GRAMMAR_OPTIONS, *_LIST_OPTIONS, "force_words_ids", "hotword_bias")


def add_constraint_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("constraints").add_argument
    add(
        "--json-schema",
        type=_read_schema,
        metavar="FILE",
        help="a JSON schema that every candidate matches, or its text",
    )
    add("--regex", metavar="PATTERN", help="a regular expression that every whole candidate matches")
    add(
        "--grammar", type=_read_grammar, metavar="FILE", help="a Lark grammar that every candidate matches, or its text"
    )
    add("--required-phrases", nargs="+", action="extend", metavar="TEXT", help="every candidate contains all of these")
    add(
        "--force-words-ids", type=json.loads, metavar="JSON", help="the same as token ids, such as [[5, 6], [[7], [8]]]"
    )
    add("--hotwords", nargs="+", action="extend", metavar="TEXT", help="names to favour, without forcing them")
    add("--hotword-bias", type=float, metavar="X", help="the bonus per token of a hotword")
    for name in (*_GRAMMAR_OPTIONS, *_LIST_OPTIONS):
        flag = "--" + name.replace("_", "-")
        cell_format = ", as a list or separated by semicolons" if name in _LIST_OPTIONS else ""
        add(f"{flag}-column", metavar="NAME", help=f"the column with each row's {flag}{cell_format}")


def get_constraint_columns(args: argparse.Namespace) -> dict[str, str]:
    """The column of each option that has one."""
    return {name: column for name in CONSTRAINT_FLAG_OPTIONS if (column := getattr(args, f"{name}_column", None))}


def parse_constraint_cell(name: str, value: Any, label: str) -> Any:
    """Return one row's value of the option `name`. An empty cell gives None, or an empty list of phrases."""
    text = "" if is_missing(value) else str(value).strip()
    if name in _GRAMMAR_OPTIONS:
        return (value if isinstance(value, dict | str) else text) if text else None  # a pattern's outer spaces count
    phrases = value if isinstance(value, list) else re.split("[;\n]", text)
    if not isinstance(value, list) and re.fullmatch(r"""\[\s*(["'].*)?\]""", text, re.DOTALL):
        try:  # JSON, or the Python notation that pandas writes
            phrases = ast.literal_eval(text) if text.lstrip("[ \n").startswith("'") else json.loads(text)
        except (ValueError, SyntaxError, RecursionError) as error:
            raise DataError(f"{label}: its `{name}` start like a list, but cannot be parsed: {error}") from error
    if isinstance(value, dict | bytes) or not all(isinstance(phrase, str) for phrase in phrases):
        raise DataError(f"{label}: its `{name}` must be a text or a list of texts, got {value!r:.60}")
    return [phrase.strip() for phrase in phrases if phrase.strip()]


def merge_row_options(options: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return a batch's options. A row's phrases add to those of the flag, and its grammar replaces the flag's."""
    merged = dict(options)
    for name in rows[0]:
        shared = options.get(name)
        merged[name] = [[*(shared or ()), *row[name]] if name in _LIST_OPTIONS else row[name] or shared for row in rows]
    return merged


def _read_schema(text: str) -> Any:
    try:
        return json.loads(text if text.lstrip().startswith("{") else _read_file(text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from None


def _read_grammar(text: str) -> str:
    """A file's content is the argument's value, so that a resumed job notices an edit."""
    return text if re.search(r"\bstart\s*:", text) else _read_file(text)


def _read_file(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path!r:.100}: {error}") from None
