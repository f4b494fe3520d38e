"""A run's n-best lists, in SQLite. Each batch is one transaction, and the primary key rejects duplicates."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.methods.custom_diversity import get_import_path
from dbs_hf.evaluation.methods.spec import DecodedResult, DecodingSpec, Record

#: Digests of the content that a config only refers to, by these two keys or by the import path of a diversity class.
Digests = dict[str, str]
LANGUAGE_MODEL_KEY, COMPLEXITY_KEY = "data.language_model", "analyses.complexity"
_SCHEMA = "CREATE TABLE IF NOT EXISTS lists (recipe TEXT, example TEXT, record TEXT, PRIMARY KEY (recipe, example))"


class ResultStore:
    def __init__(self, path: Path, config: Config, digests: Digests) -> None:
        self.connection, self._config, self._digests = sqlite3.connect(path), config, digests
        try:
            self.connection.execute(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise UsageError(f"cannot open {path}: {error}") from error

    def compute_key(self, spec: DecodingSpec) -> str:
        """Cover all that a list depends on, except the weights, packages and device, which are fixed per run."""
        config, model, options = self._config, self._config.model, spec.options
        dependencies = [
            config.task == "translation",  # whether the input is the example's text or its image
            [model.name, model.prompt, model.dtype, sorted(model.processor.items())],
            config.seed if spec.kind == "nucleus" or options.get("do_sample") else None,
            self._digests.get(LANGUAGE_MODEL_KEY) if spec.kind == "mmi" else None,
            self._digests.get(get_import_path(options.get("diversity"))),
            config.generate.get("forced_bos_token_id") if spec.kind == "reference" else None,
        ]
        return f"{spec} {compute_digest(dependencies)[:20]}"

    def add_results(self, results: Iterable[DecodedResult]) -> None:
        rows = [(self.compute_key(spec), fingerprint, json.dumps(record)) for spec, fingerprint, record in results]
        with self.connection:
            self.connection.executemany("INSERT INTO lists VALUES (?, ?, ?)", rows)

    def is_empty(self) -> bool:
        return self.connection.execute("SELECT 1 FROM lists LIMIT 1").fetchone() is None

    def find_missing(self, spec: DecodingSpec, examples: Sequence[Example]) -> list[Example]:
        stored = set(self.connection.execute("SELECT example FROM lists WHERE recipe = ?", [self.compute_key(spec)]))
        return [example for example in examples if (example.fingerprint,) not in stored]

    def get_records(self, spec: DecodingSpec, examples: Sequence[Example]) -> list[Record]:
        key = self.compute_key(spec)
        records = dict(self.connection.execute("SELECT example, record FROM lists WHERE recipe = ?", [key]))
        return [json.loads(records[example.fingerprint]) for example in examples]

    def get_texts(self, spec: DecodingSpec, examples: Sequence[Example]) -> list[list[str]]:
        return [[item["text"] for item in record["candidates"]] for record in self.get_records(spec, examples)]

    def close(self) -> None:
        self.connection.close()


def compute_digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
