"""Readers of saved output from this package or other decoders, as one n-best list per input."""

import re
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.cells import has_text_cells, is_blank, parse_list_cell
from dbs_hf.evaluation.data.example import normalize_ids
from dbs_hf.evaluation.data.generated import BASELINE_KEY, DIVERSE_KEY, parse_generated
from dbs_hf.evaluation.data.nbest import (
    RANKING_FIELDS,
    Hypothesis,
    NBestList,
    ResultSet,
    list_ranking_fields,
    rank_texts,
)
from dbs_hf.evaluation.data.saved_tables import (
    HYPOTHESES,
    IMAGE_COLUMNS,
    ReadOptions,
    Rows,
    convert_json_to_rows,
    find_first_column,
    list_columns,
    parse_json_content,
    read_table_rows,
    select_id_column,
    select_text_columns,
)
from dbs_hf.evaluation.data.text_results import parse_result_lines
from dbs_hf.files import MARKUP_SUFFIXES, TABLE_SUFFIXES, get_cell, get_suffix, read_text
from dbs_hf.files.segments import read_system_output
from dbs_hf.files.tables import JSON_SUFFIXES

_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*([\[{]|"[^\n]*"\s*(,|\]\s*$)))', re.MULTILINE)


def read_results(path: Path, list_size: int = 1, options: ReadOptions | None = None) -> ResultSet:
    """Read a format listed in docs/metrics.md. In plain text, every `list_size` lines are one list."""
    options, suffix = options or ReadOptions(), get_suffix(path)
    if suffix in MARKUP_SUFFIXES:
        texts = read_system_output(path, options.encoding)
        return ResultSet([NBestList([text], segment_key=key) for key, text in texts.items()], {"format": "segments"})
    if suffix in TABLE_SUFFIXES and suffix not in JSON_SUFFIXES:
        results = _parse_rows(_read_table(path, options), path, options, has_text_cells(path))
    elif _JSON_START.match(text := read_text(path, options.encoding)) or suffix in JSON_SUFFIXES:
        rows = convert_json_to_rows(parse_json_content(text, path), path, HYPOTHESES, options)
        results = _parse_rows(rows, path, options, has_list_cells=False)
    elif options.columns and not options.are_columns_optional:
        results = _parse_rows(_read_table(path, options), path, options, has_list_cells=True)
    else:
        results = parse_result_lines(text, list_size, path)
    if not results.lists:
        raise DataError(f"{path} contains no results")
    return results


def _read_table(path: Path, options: ReadOptions) -> Rows:
    """The JSON keys of `generate` also select the lists of its CSV, where they are not column names."""
    if {DIVERSE_KEY, BASELINE_KEY}.intersection(options.columns):
        options = replace(options, are_columns_optional=True)
    return read_table_rows(path, HYPOTHESES, options)


def _parse_rows(rows: Rows, path: Path, options: ReadOptions, has_list_cells: bool) -> ResultSet:
    """A row is either an n-best list, or one hypothesis of the list identified by its id, image or input."""
    if not rows:
        return ResultSet([], {})
    if generated := parse_generated(rows, path, options):
        return generated
    [text_column] = select_text_columns(rows, path, HYPOTHESES, options)
    columns = [column for column in list_columns(rows) if column != text_column]
    id_column = select_id_column(rows, path, text_column, options)
    image_column = find_first_column(columns, IMAGE_COLUMNS, path)
    input_column = find_first_column(columns, ["input"], path) or image_column
    score_columns = {name: find_first_column(columns, [name], path) for name in (*RANKING_FIELDS, "scores")}

    def get_value(row: dict[str, Any], column: str | None) -> Any:
        return None if column is None or is_blank(row.get(column)) else row[column]

    ids = normalize_ids([get_value(row, id_column) for row in rows], path)
    groups: dict[str | int, tuple[NBestList, list[Hypothesis]]] = {}
    previous_input, first_row_number = None, 0
    for number, (row, row_id) in enumerate(zip(rows, ids, strict=True), 1):
        location = f"{path}, record {number}"
        value = get_cell(row, text_column, location)
        value = parse_list_cell(value, location) if has_list_cells else value
        source = str(get_value(row, input_column) or "")
        if not source or source != previous_input:  # inputs may have duplicates, so only adjacent rows are grouped
            previous_input, first_row_number = source, number
        scores = {name: get_value(row, column) for name, column in score_columns.items()}
        group = number if isinstance(value, list) else row_id or str(get_value(row, image_column) or "")
        _, hypotheses = groups.setdefault(group or first_row_number, (NBestList([], row_id or None, source), []))
        hypotheses += _parse_hypotheses(value, scores, f"{location}, column {text_column!r}")
    lists = [replace(result, texts=rank_texts(hypotheses, path)) for result, hypotheses in groups.values()]
    ranking = list_ranking_fields([item for _, items in groups.values() if len(items) > 1 for item in items])
    used = {"text": text_column, "id": id_column, "input": None if id_column else input_column, "ranking": ranking}
    return ResultSet(lists, {"format": "table"} | {role: name for role, name in used.items() if name})


def _parse_hypotheses(value: Any, scores: dict[str, Any], location: str) -> list[Hypothesis]:
    """`scores` has the row's `RANKING_FIELDS`, which apply to a text, and its "scores", which apply to a list."""
    if is_blank(value) or type(value) in (str, int, float):
        return [scores | {"text": "" if is_blank(value) else str(value)}]
    item_scores = scores["scores"]
    if isinstance(item_scores, str) and item_scores.strip().startswith("["):
        item_scores = re.findall(r"[^\s,\[\]]+", item_scores)
    if isinstance(value, list):
        pairs = zip_longest(value, item_scores if isinstance(item_scores, list) else [])
        items = [_parse_list_item(item, score) for item, score in pairs]
        if all(isinstance(item["text"], str) for item in items):
            return items
    raise DataError(
        f'{location} must be a text, [TEXT, ...] with as many "scores" if any, or [{{"text": TEXT}}, ...], '
        f"got {value!r:.80}"
    )


def _parse_list_item(item: Any, score: Any) -> Hypothesis:
    """An object may name its text as the pipelines of Transformers do."""
    if not isinstance(item, dict):
        return {"text": item, "score": score}
    names = [name for name in HYPOTHESES.names if name in item]
    return {"score": score} | item | {"text": item[names[0]] if len(names) == 1 else item.get("text")}
