"""All support for run directories of format version 1, which release 0.1.0 wrote."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.methods.spec import DecodingSpec
from dbs_hf.evaluation.runs.directory import COMPLEXITY_FILE, STORE_FILE, lock_run_directory
from dbs_hf.evaluation.runs.manifest import MANIFEST_FILE
from dbs_hf.evaluation.runs.store import COMPLEXITY_KEY, LANGUAGE_MODEL_KEY, ResultStore
from dbs_hf.files import read_csv, read_json, write_atomic


def migrate_run_directory(path: Path) -> None:
    """Convert version 1 to version 2 in place. The manifest is written last, so an interrupted migration reruns."""
    if not (path / MANIFEST_FILE).exists() or (manifest := read_json(path / MANIFEST_FILE)).get("format_version") != 1:
        return
    text_digests = manifest["examples"].pop(LANGUAGE_MODEL_KEY)  # empty, or one digest
    digests = {LANGUAGE_MODEL_KEY: text_digests[0]} if text_digests else {}
    if (path / COMPLEXITY_FILE).exists() and (digest := read_json(path / COMPLEXITY_FILE).get("source")):
        digests[COMPLEXITY_KEY] = digest  # a later release scored this run and kept its manifest
    manifest |= {"format_version": 2, "sources": digests, "decoder": manifest["decoder"] or {}}
    config = Config.model_validate(manifest["config"])
    with lock_run_directory(path), closing(ResultStore(path / STORE_FILE, config, digests)) as store:
        with store.connection as connection:
            # A version 1 key is `str(spec)`, without the digest that follows it in version 2.
            for (old_key,) in connection.execute("SELECT DISTINCT recipe FROM lists WHERE recipe LIKE '%}'").fetchall():
                new_key = store.compute_key(DecodingSpec(*old_key.split(" ", 1)))
                connection.execute("UPDATE lists SET recipe = ? WHERE recipe = ?", [new_key, old_key])
        write_atomic(path / MANIFEST_FILE, json.dumps(manifest, indent=1) + "\n")


def upgrade_preference_key(key: dict[str, Any], sheet_path: Path) -> dict[str, Any]:
    """Exclude the items whose two lists are identical, which release 0.1.0 put on the sheet. No file changes."""
    if "identical" in key:
        return key
    rows = read_csv(sheet_path, ["item"]) if sheet_path.exists() else []
    excluded = {row["item"] for row in rows if row.get("list_a", "a") == row.get("list_b", "b")}
    return key | {"identical": len(excluded), "excluded": excluded}
