"""Saved output as lines of text: plain, the n-best list of Moses and Marian, or a fairseq log."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.nbest import NBestList, ResultSet, rank_texts

_MOSES = re.compile(r"\d{1,18} ?\|\|\|")
_NUMBER = re.compile(r"-?[\d.]+(e.\d+)?")
_FAIRSEQ = re.compile(r"(?P<kind>[DH])-(?P<index>\d{1,18})\t(?P<score>\S+)\t?(?P<text>.*)")


def parse_result_lines(text: str, list_size: int, path: Path) -> ResultSet:
    """In plain text, every `list_size` lines are one list."""
    lines = text.removesuffix("\n").split("\n") if text.strip() else []
    if log_entries := [match.groupdict() for line in lines if (match := _FAIRSEQ.fullmatch(line))]:
        detokenized = [entry for entry in log_entries if entry["kind"] == "D"]  # D is H without subword markers
        return ResultSet(_group_entries(detokenized or log_entries, path), {"format": "fairseq log"})
    if _MOSES.match(text.lstrip()):
        entries = [_parse_moses_line(line, number, path) for number, line in enumerate(lines, 1) if line.strip()]
        return ResultSet(_group_entries(entries, path), {"format": "Moses n-best list"})
    if len(lines) % list_size:
        raise DataError(f"{path} has {len(lines)} lines, which is not a multiple of --list-size {list_size}")
    texts = [line.strip() for line in lines]
    lists = [NBestList(texts[start : start + list_size]) for start in range(0, len(texts), list_size)]
    return ResultSet(lists, {"format": "text"})


def _group_entries(entries: list[dict[str, Any]], path: Path) -> list[NBestList]:
    lists = defaultdict(list)
    for entry in entries:
        lists[int(entry["index"])].append(entry | {"text": entry["text"].strip()})
    if max(lists) - min(lists) >= len(lists):
        missing_index = next(index + 1 for index in sorted(lists) if index + 1 not in lists)
        raise DataError(f"{path} has no list for the sentence {missing_index}")
    return [NBestList(rank_texts(lists[index], path)) for index in sorted(lists)]


def _parse_moses_line(line: str, number: int, path: Path) -> dict[str, Any]:
    """The text may be followed by features, the total score, and alignments."""
    if not _MOSES.match(line.strip()):
        raise DataError(f"{path}, line {number} does not match NUMBER ||| TEXT: {line[:60]!r}")
    index, text, *rest = map(str.strip, line.split("|||"))
    return {"index": index, "text": text, "score": next(filter(_NUMBER.fullmatch, reversed(rest)), None)}
