"""One input's saved hypotheses, and their ranking."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.cells import is_blank
from dbs_hf.files.segments import SegmentKey

type Hypothesis = Mapping[str, Any]  # "text", and any of `RANKING_FIELDS`

RANKING_FIELDS = ("rank", "rerank_score", "score", "log_probability")  # each breaks the ties of the preceding ones


@dataclass(frozen=True)
class NBestList:
    texts: list[str]
    id: str | None = None
    input: str = ""
    segment_key: SegmentKey | None = None
    # In the output of `generate`: the input and the input table's cells, by normalized column name.
    input_cells: Mapping[str, str] = field(default_factory=dict)


class ResultSet(NamedTuple):
    lists: list[NBestList]
    columns: dict[str, Any]  # the format and the columns that were read, for the report


def rank_texts(hypotheses: Sequence[Hypothesis], path: Path) -> list[str]:
    """Sort by the `RANKING_FIELDS` that are present. Ties and unscored lists keep the file order."""
    for name in reversed(RANKING_FIELDS) if len(hypotheses) > 1 else ():
        raw = [hypothesis.get(name) for hypothesis in hypotheses]
        try:
            values = [math.nan if is_blank(value) else float(str(value).replace(",", ".")) for value in raw]
        except ValueError as error:
            raise DataError(f"{path}: a {name} must be a number, got {raw!r:.80}") from error
        if all(map(math.isnan, values)):
            continue
        if any(map(math.isnan, values)):
            raise DataError(f"{path}: only some candidates have a {name} in the list of {hypotheses[0]['text']!r:.60}")
        order = sorted(range(len(values)), key=values.__getitem__, reverse=name != "rank")
        hypotheses = [hypotheses[index] for index in order]
    return [hypothesis["text"] for hypothesis in hypotheses]


def list_ranking_fields(hypotheses: Sequence[Hypothesis]) -> list[str]:
    return [name for name in RANKING_FIELDS if not all(is_blank(hypothesis.get(name)) for hypothesis in hypotheses)]
