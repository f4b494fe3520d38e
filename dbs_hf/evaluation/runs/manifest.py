"""`run.json`: the config, data and environment of a run."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.methods.spec import SEARCH_REVISION
from dbs_hf.files import read_json

MANIFEST_FILE, RUN_FORMAT_VERSION = "run.json", 2
#: Changes that affect neither the examples nor the tuned values, and so none of the methods' n-best lists.
SCORING_CHANGES = {"scoring", "analyses", "analyses.complexity", "batch_size"}


class Manifest(BaseModel):
    config: Config
    examples: dict[str, list[str]]  # fingerprints, by the config key of the set
    sources: dict[str, str]  # see `store.Digests`
    versions: dict[str, str]
    decoder: dict[str, str] = {}  # see `BatchDecoder.environment`
    format_version: int = RUN_FORMAT_VERSION

    @property
    def has_outdated_search(self) -> bool:
        return bool(self.decoder) and self.decoder.get("search") != SEARCH_REVISION

    def find_changes(self, other: Manifest) -> set[str]:
        """Return the names of the fields that differ. `data.root` is ignored, since fingerprints identify the data."""
        fields, other_fields = self._get_compared_fields(), other._get_compared_fields()
        return {name for name in fields.keys() & other_fields.keys() if fields[name] != other_fields[name]}

    def _get_compared_fields(self) -> dict[str, Any]:
        return {
            **self.config.model_dump(mode="json", exclude={"data": {"root"}}),
            **self.sources,
            "examples": self.examples,
            "scoring.language": self.config.scoring.language,  # tuning depends on it
            "baseline": self.config.baseline,  # these two depend on key order, which dict equality ignores
            "first test set": next(iter(self.config.data.test)),
        }


def read_manifest(directory: Path) -> Manifest | None:
    if not (directory / MANIFEST_FILE).exists():
        return None
    content = read_json(directory / MANIFEST_FILE)
    if (version := content.get("format_version")) != RUN_FORMAT_VERSION:
        raise UsageError(f"{directory} has format version {version}, and this release reads 1 to {RUN_FORMAT_VERSION}")
    return Manifest.model_validate(content)
