"""The output of `dbs-hf generate`: one record per input, or one row per hypothesis.

Its own fields are identified exactly, so that no column of the input table is mistaken for one of them.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.cells import has_text_cells, is_blank
from dbs_hf.evaluation.data.example import normalize_id
from dbs_hf.evaluation.data.nbest import NBestList, ResultSet, rank_texts
from dbs_hf.evaluation.data.saved_tables import ReadOptions, Rows, list_columns
from dbs_hf.files import get_suffix, normalize_column_name, unescape_csv_formula

DIVERSE_KEY, BASELINE_KEY = "candidates", "beam_search"
_RECORD_KEYS = {key: key for key in ("line", DIVERSE_KEY, BASELINE_KEY)}
_FLAT_COLUMNS = ("line", "rank", "candidate", "group", "tokens", "log_probability")


@dataclass
class _Record:
    line: int
    cells: Mapping[str, Any]
    lists: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by DIVERSE_KEY and BASELINE_KEY


def parse_generated(rows: Rows, path: Path, options: ReadOptions) -> ResultSet | None:
    """Return None unless `rows` are the output of `generate` and `options` select one of its lists."""
    if get_suffix(path) == ".parquet" and (names := _find_parquet_columns(rows)):
        column, records = names[DIVERSE_KEY], [_parse_record(row, names) for row in rows]
        if column != DIVERSE_KEY and DIVERSE_KEY in options.columns:  # it selects the input table's column
            return None
    elif all(_is_record(row, _RECORD_KEYS) and "input" in row for row in rows):
        column, records = DIVERSE_KEY, [_parse_record(row, _RECORD_KEYS) for row in rows]
    elif names := _find_flat_columns(list_columns(rows)):
        column, records = names["candidate"], _group_flat_rows(rows, names, path)
    else:
        return None
    selected = next(iter(options.columns), DIVERSE_KEY)
    if selected == BASELINE_KEY and any(BASELINE_KEY in record.lists for record in records):
        column = key = BASELINE_KEY
    elif selected in (DIVERSE_KEY, column) or options.are_columns_optional:
        key = DIVERSE_KEY
    else:
        return None
    if len({record.line for record in records}) == len(records):  # the rows may have been sorted by another column
        records.sort(key=lambda record: record.line)
    id_column = normalize_column_name(options.id_column or "")
    lists = []
    for record in records:
        cells = {
            normalize_column_name(name): normalize_id(value)
            for name, value in record.cells.items()
            if not (is_blank(value) or isinstance(value, list | dict | bytes))
        }
        texts = rank_texts(record.lists.get(key, []), path)
        lists.append(NBestList(texts, cells.get(id_column) if id_column else None, input_cells=cells))
    id_entry = {"id": options.id_column} if any(result.id for result in lists) else {}
    return ResultSet(lists, {"format": "dbs-hf generate", "text": column} | id_entry)


def _is_record(row: Mapping[str, Any], names: Mapping[str, str]) -> bool:
    """`names` has the column of each record key."""
    return isinstance(row.get(names["line"]), int) and _is_nbest_list(row.get(names[DIVERSE_KEY]))


def _is_nbest_list(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_hypothesis, value))


def _is_hypothesis(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("text"), str) and "group" in item


def _parse_record(row: Mapping[str, Any], names: Mapping[str, str]) -> _Record:
    """The lists are already ranked, possibly by `rerank_score`, so the scores are not read."""
    keys = [key for key in (DIVERSE_KEY, BASELINE_KEY) if key in names and _is_nbest_list(row.get(names[key]))]
    lists = {key: [{"text": item["text"]} for item in row[names[key]]] for key in keys}
    return _Record(row[names["line"]], {name: value for name, value in row.items() if name != names["line"]}, lists)


def _index_added_columns(columns: Sequence[str]) -> dict[str, str]:
    """The added columns follow the input table's, and have the prefix `dbs_` if their name was taken."""
    return {re.sub("^(dbs_)+", "", column): column for column in columns}


def _find_parquet_columns(rows: Rows) -> dict[str, str] | None:
    """Return the column of each record key, if `rows` are a Parquet output. It has these columns consecutively."""
    columns = list_columns(rows)
    added = _index_added_columns(columns)
    if "line" not in added:
        return None
    trailing_columns = columns[columns.index(added["line"]) :]
    names = {
        key: column for key, column in zip(_RECORD_KEYS, trailing_columns, strict=False) if added.get(key) == column
    }
    return names if DIVERSE_KEY in names and all(_is_record(row, names) for row in rows) else None


def _find_flat_columns(columns: Sequence[str]) -> dict[str, str] | None:
    names = _index_added_columns(columns)
    if not names.keys() >= set(_FLAT_COLUMNS):
        return None
    if "search" in names and columns.index(names["search"]) < columns.index(names["line"]):
        del names["search"]
    return {name: names[name] for name in (*_FLAT_COLUMNS, "search") if name in names}


def _group_flat_rows(rows: Rows, names: Mapping[str, str], path: Path) -> list[_Record]:
    """A line number recurs for audio segments and in concatenated outputs. Then its ranks recur too."""
    columns = list_columns(rows)
    input_columns = columns[: columns.index(names["line"])]
    records: dict[tuple[Any, ...], _Record] = {}
    occurrences: Counter[tuple[Any, ...]] = Counter()
    for number, row in enumerate(rows, 1):
        if has_text_cells(path):
            row = {name: unescape_csv_formula(cell) if isinstance(cell, str) else cell for name, cell in row.items()}
        line, rank, text = (row.get(names[name]) for name in ("line", "rank", "candidate"))
        if not re.fullmatch(r"\d{1,18}", line := normalize_id(line)):
            raise DataError(f"{path}, row {number}: {names['line']} must be a line number, got {line!r:.60}")
        cells = {name: row.get(name) for name in input_columns}
        identity = (line, repr(cells))
        key = BASELINE_KEY if "search" in names and row.get(names["search"]) == "plain" else DIVERSE_KEY
        slot = (identity, key, str(rank))
        occurrences[slot] += 1
        record = records.setdefault((identity, occurrences[slot]), _Record(int(line), cells))
        if not is_blank(rank):
            record.lists.setdefault(key, []).append({"text": "" if text is None else str(text), "rank": rank})
    return list(records.values())
