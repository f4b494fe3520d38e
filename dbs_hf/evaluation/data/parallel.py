"""Parallel text: one sentence per line, SGML or XML."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.example import Example, strip_texts
from dbs_hf.files import DEFAULT_ENCODING, read_segments
from dbs_hf.files.segments import align_segments


def read_parallel(source: Path, references: Sequence[Path], encoding: str = DEFAULT_ENCODING) -> list[Example]:
    """Pair segments by document and segment id if both files have them, and otherwise by index.

    Example ids are 1-based indices in `source`. Lines that are blank in every file are skipped, as are XML documents
    without a reference, such as WMT's test suites.
    """
    sources = list(read_segments(source, encoding))
    targets = []
    for path in references:
        segments = list(read_segments(path, encoding))
        if len(segments) != len(sources):
            raise DataError(f"unequal line counts: {source} has {len(sources)} and {path} has {len(segments)}")
        indices = align_segments([item.key for item in sources], [item.key for item in segments], path)
        targets.append([segments[index].references for index in indices or range(len(segments))])
    return [
        Example(str(number), strip_texts(chain(*translations)), text=text)
        for number, ((text, _, _), *translations) in enumerate(zip(sources, *targets, strict=True), 1)
        if any(translations) and (text or any(chain(*translations)))
    ]
