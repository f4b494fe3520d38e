"""The data sets of one experiment, loaded and validated before any decoding."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from dbs_hf.errors import DataError
from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.data.example import is_missing_file_error
from dbs_hf.evaluation.data.sources import BaseSource


@dataclass(frozen=True)
class Corpus:
    test: dict[str, list[Example]]
    validation: list[Example]
    language_model_texts: list[str]
    is_copy: bool = False  # restored from a run directory, which stores no images

    @property
    def first_test_set(self) -> list[Example]:
        return next(iter(self.test.values()))

    @property
    def decoded_sets(self) -> dict[str, list[Example]]:
        """The validation and test sets, by their config key."""
        return {"data.validation": self.validation} | {f"data.test.{name}": rows for name, rows in self.test.items()}

    @property
    def fingerprints(self) -> dict[str, list[str]]:
        return {key: [example.fingerprint for example in examples] for key, examples in self.decoded_sets.items()}


def load_corpus(config: Config) -> Corpus:
    data, methods = config.data, config.methods.values()
    sources: dict[str, BaseSource | None] = {f"test.{name}": source for name, source in data.test.items()}
    sources["validation"] = data.validation if any(method.tune for method in methods) else None
    sources["language_model"] = data.language_model if any(method.kind == "mmi" for method in methods) else None
    sets = {name: _load_examples(config, name, source) if source else [] for name, source in sources.items()}

    def remove_overlap(name: str, held_out_name: str, get_key: Callable[[Example], Hashable]) -> None:
        """Compare examples by `get_key` and not by id, since an id may be only a line number."""
        held_out_ids = {get_key(example): example.id for example in sets[held_out_name]} if sets[name] else {}
        kept = [example for example in sets[name] if get_key(example) not in held_out_ids]
        if (shared_count := len(sets[name]) - len(kept)) and not (data.drop_shared and kept):
            shared = next(example for example in sets[name] if get_key(example) in held_out_ids)
            raise DataError(
                f"data.{held_out_name} and data.{name} share {shared_count} examples, such as id "
                f"{held_out_ids[get_key(shared)]} and id {shared.id} ({shared.label!r:.60}): separate them with skip "
                "and limit, or set data.drop_shared: true"
            )
        sets[name] = kept

    get_text_key = _get_references_key if config.task == "translation" else _get_row_key
    for name in data.test:
        remove_overlap("validation", f"test.{name}", _get_input_key)
        remove_overlap("language_model", f"test.{name}", get_text_key)
    remove_overlap("language_model", "validation", _get_row_key)
    texts = [text for example in sets["language_model"] for text in example.references]
    return Corpus({name: sets[f"test.{name}"] for name in data.test}, sets["validation"], texts)


def _load_examples(config: Config, name: str, source: BaseSource) -> list[Example]:
    root, needs_inputs = config.data.root or Path(), name != "language_model"
    try:
        examples = source.load(root) if needs_inputs else source.select(root)
    except DataError as error:
        hint = ". Set the data directory with --data or DBS_HF_DATA" if is_missing_file_error(error) else ""
        raise DataError(f"data.{name}: {error}{hint}") from error
    field = "text" if config.task == "translation" else "image"
    if needs_inputs and (invalid_ids := [example.id for example in examples if getattr(example, field) is None]):
        raise DataError(f"data.{name}: the task {config.task} needs an input {field}, and id {invalid_ids[0]} has none")
    return examples


def _normalize_text(text: str) -> str:
    return " ".join(normalize("NFKC", text).casefold().split())


def _get_input_key(example: Example) -> Hashable:
    return _normalize_text(example.text or ""), hashlib.sha256(example.image_bytes()).digest()


def _get_references_key(example: Example) -> Hashable:
    return frozenset(map(_normalize_text, example.references))


def _get_row_key(example: Example) -> Hashable:
    """Use the label, since `data.language_model` may have no image files and captions alone can coincide."""
    return _normalize_text(example.label), _get_references_key(example)
