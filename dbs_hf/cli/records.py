"""Serialises one input's candidates as a JSON line or as CSV rows."""

import base64
import csv
import io
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from dbs_hf.cli.parsing import Input
from dbs_hf.files import CsvFormat, escape_csv_formula
lazy from dbs_hf.checkpoint import Candidate

type NBestLists = Mapping[str, Sequence[Candidate]]  # by DIVERSE_KEY and, with --compare, BASELINE_KEY
type Formatter = Callable[[Input, NBestLists], str]

DIVERSE_KEY, BASELINE_KEY = "candidates", "beam_search"
# C1 controls, line separators that some readers split on, and lone surrogates, which UTF-8 cannot encode.
_JSON_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_METRIC_COLUMNS = ("score", "group", "cut", "tokens", "log_probability")


def get_list_keys(compare: bool) -> list[str]:
    return [DIVERSE_KEY, BASELINE_KEY] if compare else [DIVERSE_KEY]


def format_json_line(item: Input, lists: NBestLists, status_keys: Sequence[str] = ()) -> str:
    """An input column whose name collides with a record key or one of `status_keys` gets the prefix `source_`."""
    results: dict[str, Any] = {key: [candidate.to_dict() for candidate in lists[key]] for key in lists}
    results |= {key: value for key, value in _get_status(item).items() if value}
    record = {"line": item.line, **item.fields}
    reserved = {*record, *results, *status_keys}
    for name, value in item.columns.items():
        if name not in item.fields or value != item.fields[name]:
            record[make_unique(name, "source_", {*reserved, *item.columns}) if name in reserved else name] = value
    return _dump_json(record | results) + "\n"


class CsvLayout:
    """The input table's columns, then the added columns, which get the prefix `dbs_` on a name collision.

    The cells of `verbatim` columns are copied unchanged. All other text is escaped against formula injection.
    """

    def __init__(
        self,
        columns: list[str],
        verbatim: list[str],
        fields: list[str],
        compare: bool,
        extra_metrics: Sequence[str] = (),
        status_keys: Sequence[str] = (),
        csv_format: CsvFormat = CsvFormat(",", has_bom=False),  # noqa: B008 (immutable)
    ) -> None:
        self._columns, self._verbatim, self._fields, self._compare = columns, verbatim, fields, compare
        self._metrics, self._status_keys = (*_METRIC_COLUMNS, *extra_metrics), status_keys
        self._delimiter = csv_format.delimiter
        added = [*fields, "line", *(["search"] if compare else []), "rank", "candidate", *self._metrics, *status_keys]
        names = [name if name in verbatim else escape_csv_formula(name) for name in columns]
        names += [make_unique(name, "dbs_", columns) for name in added]
        self.header = "\ufeff" * csv_format.has_bom + _dump_csv([names], self._delimiter)

    def format_rows(self, item: Input, lists: NBestLists) -> str:
        """Write one row per candidate. An input without candidates gets one row, with the added cells empty."""
        values = {key: item.columns.get(key) for key in self._columns}
        cells = [value if key in self._verbatim else _format_cell(value) for key, value in values.items()]
        cells += [*(_format_cell(item.fields.get(name)) for name in self._fields), item.line]
        rows = []
        for name, candidates in lists.items():
            search = ["diverse" if name == DIVERSE_KEY else "plain"] if self._compare else []
            for rank, record in enumerate((candidate.to_dict() for candidate in candidates), 1):
                rows.append(
                    [*cells, *search, rank, *(_format_cell(record.get(key)) for key in ("text", *self._metrics))]
                )
        rows = rows or [cells + [""] * (self._compare + 2 + len(self._metrics))]
        status = [_format_cell(_get_status(item)[key]) for key in self._status_keys]
        return _dump_csv((row + status for row in rows), self._delimiter)


def make_unique(name: str, prefix: str, used_names: Collection[str]) -> str:
    return make_unique(prefix + name, prefix, used_names) if name in used_names else name


def convert_to_text(value: Any) -> str:
    """Bytes become Base64, dates and times ISO 8601, and containers JSON."""
    if isinstance(value, bool | int | float | list | dict):
        return _dump_json(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _get_status(item: Input) -> dict[str, Any]:
    return {"truncated": item.is_truncated, "error": item.error}


def _format_cell(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # NaN, Infinity or -Infinity, which `float` parses
    text = "" if value is None else convert_to_text(value)
    return escape_csv_formula(text).replace("\0", "\ufffd")  # many CSV readers stop at a NUL


def _dump_csv(rows: Iterable[Sequence[Any]], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace").decode()


def _dump_json(value: Any) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=convert_to_text)
    except ValueError:  # NaN and infinity are not JSON, and become null
        return _dump_json(json.loads(json.dumps(value, default=convert_to_text), parse_constant=lambda _: None))
    return _JSON_ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
