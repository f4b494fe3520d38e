"""A run directory. Results of another config or environment are never overwritten."""

import itertools
import json
import logging
import platform
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import to_json

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.config.loader import dump_config
from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.corpus import Corpus
from dbs_hf.evaluation.runs.manifest import MANIFEST_FILE, SCORING_CHANGES, Manifest, read_manifest
from dbs_hf.evaluation.runs.store import Digests, ResultStore
from dbs_hf.evaluation.tuning import TUNING_FILE
from dbs_hf.files import read_json, write_atomic

logger = logging.getLogger(__name__)

COMPLEXITY_FILE, STORE_FILE, _LOCK_FILE = "complexity.json", "decoded.sqlite", ".lock"
# The outputs that can be recomputed from the config and the store.
_DERIVED_FILES = ("config.yaml", TUNING_FILE, COMPLEXITY_FILE, "results.json", "report.md")
_DERIVED_DIRECTORIES = ("candidates", "references", "tables", "plots", "errors", "preference")
_PACKAGES = ("dbs-hf", "transformers", "torch", "accelerate", "datasets", "evaluate", "sacrebleu")
_OUTPUT_HINT = "Set another run directory with --output"


class RunDirectory:
    """Compares `manifest` with the stored one. A change of config or data reaches the disk only on `commit`."""

    def __init__(self, path: Path, manifest: Manifest, store: ResultStore) -> None:
        self.path, self.manifest, self.store = path, manifest, store
        stored = read_manifest(path)
        self._changes = manifest.find_changes(stored) if stored else set()
        self.is_committed = stored is not None and not self._changes
        reusable = (TUNING_FILE, COMPLEXITY_FILE) if self._changes <= SCORING_CHANGES else ()
        self.cached_files = {name: read_json(path / name) for name in reusable if (path / name).exists()}
        if stored and not store.is_empty():
            manifest.decoder, manifest.versions = stored.decoder, stored.versions

    def record_environment(self, environment: dict[str, str]) -> None:
        """Raise if the stored lists were decoded with other weights, packages or hardware."""
        stored = self.manifest.decoder.items()
        if changes := [f"{key} {old} -> {environment.get(key)}" for key, old in stored if old != environment.get(key)]:
            raise UsageError(f"{self.path} was decoded in another environment ({'; '.join(changes)}). {_OUTPUT_HINT}")
        self.manifest.decoder = environment

    def commit(self) -> None:
        """Archive the outputs of a different config, then write the manifest and the config."""
        if self._changes:
            archive = next(path for n in itertools.count(1) if not (path := self.path / "earlier" / str(n)).exists())
            archive.mkdir(parents=True)
            for name in (*_DERIVED_FILES, *_DERIVED_DIRECTORIES):
                if (self.path / name).exists():
                    (self.path / name).rename(archive / name)
            logger.info("Changed: %s. Earlier results moved to %s.", ", ".join(sorted(self._changes)), archive)
        self._changes, self.is_committed = set(), True
        self.write_json(MANIFEST_FILE, self.manifest.model_dump(mode="json", exclude_none=True))
        self.write_file("config.yaml", dump_config(self.manifest.config))

    def write_file(self, name: str, content: str | bytes) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(self.path / name, content)

    def write_json(self, name: str, content: Any) -> None:
        """JSON has no NaN, so an undefined score is written as null."""
        self.write_file(name, to_json(content, indent=1, inf_nan_mode="null") + b"\n")

    def write_json_lines(self, name: str, rows: Iterable[Any]) -> None:
        self.write_file(name, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


@contextmanager
def open_run_directory(path: Path, config: Config, corpus: Corpus, digests: Digests) -> Iterator[RunDirectory]:
    path.mkdir(parents=True, exist_ok=True)
    # A process that was killed before its first commit leaves only these, and a temporary file of the manifest.
    names = {file.name for file in path.iterdir()} - {STORE_FILE, f"{STORE_FILE}-journal", _LOCK_FILE}
    if MANIFEST_FILE not in names and any(f"{MANIFEST_FILE}." not in name for name in names):
        raise UsageError(f"{path} is not empty and is not a run directory. {_OUTPUT_HINT}")
    with lock_run_directory(path), closing(ResultStore(path / STORE_FILE, config, digests)) as store:
        if MANIFEST_FILE not in names and not store.is_empty():
            raise UsageError(f"{path} has decoded lists but no {MANIFEST_FILE}. {_OUTPUT_HINT}")
        manifest = Manifest(config=config, examples=corpus.fingerprints, sources=digests, versions=get_versions())
        yield RunDirectory(path, manifest, store)


def lock_run_directory(path: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(path / _LOCK_FILE).acquire(timeout=0)
    except Timeout as error:
        raise UsageError(f"{path} is locked by another process") from error


def get_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
