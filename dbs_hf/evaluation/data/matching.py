"""Matching of saved n-best lists with their references."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.example import Example
from dbs_hf.evaluation.data.nbest import NBestList
from dbs_hf.evaluation.data.references import ReferenceSet
from dbs_hf.files import get_suffix, normalize_column_name
from dbs_hf.files.segments import align_segments

_IMAGE_NUMBER = re.compile(r"(?:COCO_\w+_)?0*(\d+)\.\w+")

type _Attempt = tuple[str, list[str], list[Example | None]]  # (rule, each result's key, each result's example)


def match_references(results: Sequence[NBestList], references: ReferenceSet) -> tuple[list[Example], str]:
    """Return each result's example, and the rule that matched them. One rule applies to the whole file."""
    examples, path = references.examples, references.path
    keys = [result.segment_key for result in results]
    if indices := align_segments(keys, references.segment_keys or [None], path):
        result_keys = set(keys)
        for example, key in zip(examples, references.segment_keys, strict=True):
            if example.references and key not in result_keys:
                raise DataError(f"the results lack {key}, which {path} has")
        return [examples[index] for index in indices], "document and segment id"
    if not references.has_ids and all(result.id is None for result in results):
        return _match_by_index(results, examples, path), "order"

    attempts = list(_iter_attempts(results, references))
    rule, names, matches = min(attempts, key=lambda attempt: attempt[2].count(None), default=("", [], [None]))
    if not any(matches) and _can_match_by_index(results, references):
        return _match_by_index(results, examples, path), "order"
    if not attempts:
        raise DataError(f"{path} has references keyed by id, and the results have neither ids nor inputs")
    if unknown := [name for name, example in zip(names, matches, strict=True) if not example]:
        raise DataError(
            f"{path} has no references for {len(unknown)} of the {len(results)} results, such as {unknown[0]!r:.80}; "
            f"its first id is {examples[0].id!r}"
        )
    paired = [example for example in matches if example]
    if duplicates := [key for key, count in Counter(example.id for example in paired).items() if count > 1]:
        raise DataError(f"there is more than one result for {duplicates[0]!r:.80}")
    return paired, rule


def _iter_attempts(results: Sequence[NBestList], references: ReferenceSet) -> Iterator[_Attempt]:
    """Yield the matches of each rule that applies, in order of precedence."""
    by_id, by_name = {example.id: example for example in references.examples}, _index_by_name(references.examples)
    ids = [result.id or "" for result in results]
    if all(ids):
        yield "id", ids, list(map(by_id.get, ids))
        yield "image name", ids, [_find_by_name(key, by_name) for key in ids]
    elif any(result.id or result.input for result in results):
        matches = [by_id.get(result.id) if result.id else _find_by_name(result.input, by_name) for result in results]
        yield "input", [result.id or result.input for result in results], matches
    else:
        names = dict.fromkeys(name for result in results for name in result.input_cells)
        columns = {name: [result.input_cells.get(name, "") for result in results] for name in names}
        if (name := normalize_column_name(references.columns.get("id", ""))) and name in columns:
            yield f"column {name}", columns[name], list(map(by_id.get, columns[name]))
        for name, texts in columns.items():
            if not all(map(str.isdecimal, texts)):  # a column of numbers could equal the ids by chance
                yield f"column {name}", texts, [_find_by_name(text, by_name) for text in texts]
        for name in filter(columns.__contains__, ("image_id", "id")):
            yield f"column {name}", columns[name], list(map(by_id.get, columns[name]))


def _can_match_by_index(results: Sequence[NBestList], references: ReferenceSet) -> bool:
    """The rows of a table are ordered. An id or an image name that matches nothing is an error, though."""
    if get_suffix(references.path) in (".json", ".mat") or any(result.id or result.input for result in results):
        return False
    names = {name for result in results for name in result.input_cells}
    id_name = normalize_column_name(references.columns.get("id", ""))
    is_keyed_by_image = id_name == "image_id" or any(example.image for example in references.examples)
    return not names or not (is_keyed_by_image or names & {"id", id_name})


def _match_by_index(results: Sequence[NBestList], examples: list[Example], path: Path) -> list[Example]:
    """Match by index. Trailing blank lines are ignored, and `results` may omit all blank reference lines."""
    if len(results) >= len(examples) and not any(any(result.texts) for result in results[len(examples) :]):
        return examples + [Example(str(number + 1), ()) for number in range(len(examples), len(results))]
    nonblank = [example for example in examples if example.references]
    if len(nonblank) != len(results):
        list_size, remainder = divmod(len(results), len(nonblank))
        hint = "" if remainder else f". If every {list_size} lines are one list, give --list-size {list_size}"
        raise DataError(f"there are {len(results)} results but {path} has {len(nonblank)} lines with text{hint}")
    return nonblank


def _index_by_name(examples: Sequence[Example]) -> dict[str, list[Example]]:
    """Index examples by image name, or by id if they have no image: the file 1.jpg may have the id 0."""
    by_name = defaultdict(list)
    for example in examples:
        names = [example.id]
        if isinstance(example.image, Path):
            number = _IMAGE_NUMBER.fullmatch(example.image.name)
            names = [*_iter_name_variants(str(example.image)), *(names if number and number[1] == example.id else [])]
        for name in set(names) if example.references else ():
            by_name[name].append(example)
    return by_name


def _find_by_name(text: str, by_name: dict[str, list[Example]]) -> Example | None:
    number = _IMAGE_NUMBER.fullmatch(PureWindowsPath(text).name)
    for name in (text, *_iter_name_variants(text), *(number.groups() if number else ())):
        if matches := by_name.get(name):
            if len(matches) > 1:
                raise DataError(f"{text!r:.80} matches ids {matches[0].id} and {matches[1].id}: add its directory")
            return matches[0]
    return None


def _iter_name_variants(text: str) -> Iterator[str]:
    """Yield each trailing subpath, longest first, then the file stem."""
    path = PureWindowsPath(text)  # splits at both slashes and backslashes
    yield from ("/".join(path.parts[start:]) for start in range(len(path.parts)))
    yield path.stem
