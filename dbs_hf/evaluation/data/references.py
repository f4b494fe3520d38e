"""Readers of the reference files of `dbs-hf score`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.captions import parse_coco, parse_karpathy, read_pascal50s, read_vqg
from dbs_hf.evaluation.data.cells import has_text_cells
from dbs_hf.evaluation.data.example import Example, normalize_id, strip_texts
from dbs_hf.evaluation.data.saved_tables import (
    IMAGE_COLUMNS,
    REFERENCES,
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
from dbs_hf.evaluation.data.tables import Columns, parse_rows
from dbs_hf.files import MARKUP_SUFFIXES, TABLE_SUFFIXES, get_suffix, normalize_column_name, read_segments, read_text
from dbs_hf.files.segments import SegmentKey
from dbs_hf.files.tables import JSON_SUFFIXES


class ReferenceSet(NamedTuple):
    examples: list[Example]
    path: Path
    columns: dict[str, Any]  # the format and the columns that were read, for the report
    has_ids: bool = True  # if false, the ids are 1-based indices
    segment_keys: Sequence[SegmentKey | None] = ()  # of each example, in SGML and XML


def read_references(path: Path, options: ReadOptions | None = None) -> ReferenceSet:
    """The suffix of `path` selects the format (see docs/metrics.md)."""
    options, suffix = options or ReadOptions(column_flag="--reference-column"), get_suffix(path)
    if suffix == ".mat":
        references = ReferenceSet(read_pascal50s(path), path, {"format": "PASCAL-50S"})
    elif suffix in JSON_SUFFIXES:
        references = _parse_json(parse_json_content(read_text(path, options.encoding), path), path, options)
    elif suffix in TABLE_SUFFIXES or (options.columns and suffix not in MARKUP_SUFFIXES):
        references = _parse_table(read_table_rows(path, REFERENCES, options), path, options)
    else:
        segments = list(read_segments(path, options.encoding))
        examples = [Example(str(number), strip_texts(item.references)) for number, item in enumerate(segments, 1)]
        columns = {"format": "segments" if suffix in MARKUP_SUFFIXES else "text"}
        references = ReferenceSet(examples, path, columns, False, [segment.key for segment in segments])
    if not any(example.references for example in references.examples):
        raise DataError(f"{path} contains no references")
    return references._replace(examples=[replace(item, id=normalize_id(item.id)) for item in references.examples])


def _parse_json(content: Any, path: Path, options: ReadOptions) -> ReferenceSet:
    if isinstance(content, dict) and get_suffix(path) == ".json":
        if "annotations" in content:
            return ReferenceSet(parse_coco(content, path), path, {"format": "COCO"})
        if "images" in content:
            return ReferenceSet(parse_karpathy(content, path), path, {"format": "Karpathy"})
    return _parse_table(convert_json_to_rows(content, path, REFERENCES, options), path, options)


def _parse_table(rows: Rows, path: Path, options: ReadOptions) -> ReferenceSet:
    if not rows:
        return ReferenceSet([], path, {})
    names = list_columns(rows)
    selected = set(map(normalize_column_name, options.columns))
    is_vqg = has_text_cells(path) and {"image_url", "questions"} <= set(map(normalize_column_name, names))
    if is_vqg and selected <= {"questions"}:
        columns = {"format": "VQG", "text": ["questions"], "id": "image_id"}
        return ReferenceSet(read_vqg(path, options.encoding), path, columns)
    text_columns = select_text_columns(rows, path, REFERENCES, options)
    image_column = find_first_column(names, IMAGE_COLUMNS, path)
    id_column = select_id_column(rows, path, text_columns[0], options) or image_column
    selection = Columns(id=id_column, image=image_column, references=tuple(text_columns))
    examples = parse_rows(rows, selection, str(path), has_list_cells=has_text_cells(path))
    columns = {"format": "table", "text": list(text_columns)} | ({"id": id_column} if id_column else {})
    return ReferenceSet(examples, path, columns, has_ids=id_column is not None)
