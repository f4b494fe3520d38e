"""Load a run's corpus and digests from the configured data or, for scoring without it, from the run directory."""

import logging
from pathlib import Path

from dbs_hf.errors import DataError, UsageError
from dbs_hf.evaluation.analyses.complexity import load_scored_images
from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.corpus import Corpus, load_corpus
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.data.example import is_missing_file_error
from dbs_hf.evaluation.methods.custom_diversity import get_import_path, read_source_files
from dbs_hf.evaluation.runs.manifest import SCORING_CHANGES, Manifest, read_manifest
from dbs_hf.evaluation.runs.store import COMPLEXITY_KEY, LANGUAGE_MODEL_KEY, Digests, compute_digest
from dbs_hf.evaluation.tuning import TUNING_FILE, list_grid_specs
from dbs_hf.files import read_json_rows

logger = logging.getLogger(__name__)


def load_decoding_inputs(config: Config) -> tuple[Corpus, Digests]:
    corpus, digests = _load_data(config)
    paths = {get_import_path(spec.options.get("diversity")) for spec in list_grid_specs(config, config.methods)}
    return corpus, digests | {path: compute_digest(read_source_files(path)) for path in paths if path}


def load_scoring_inputs(config: Config, directory: Path) -> tuple[Corpus, Digests]:
    """Import no module that `config` names, since the run directory may be untrusted."""
    if not (stored := read_manifest(directory)):
        raise UsageError(f"there is no run in {directory} to score: decode first")
    changes = stored.model_copy(update={"config": config}).find_changes(stored) - SCORING_CHANGES
    try:
        corpus, digests = _load_data(config)
        loaded_data = corpus.fingerprints, digests.get(LANGUAGE_MODEL_KEY)
        decoded_data = stored.examples, stored.sources.get(LANGUAGE_MODEL_KEY)
        if stored.has_outdated_search and loaded_data != decoded_data and not changes:
            raise DataError("the loaded examples differ from those that were decoded")
    except DataError as error:
        has_copy = all((directory / name).exists() for name in (TUNING_FILE, "references", "candidates"))
        needs_data = changes or config.analyses.complexity not in (None, stored.config.analyses.complexity)
        if needs_data or not has_copy or not (is_missing_file_error(error) or stored.has_outdated_search):
            raise
        logger.warning("Scoring the run directory's copy of the examples: %s", error)
        return _restore_corpus(directory, stored), stored.sources
    code_paths = [key for key in stored.sources if key not in (LANGUAGE_MODEL_KEY, COMPLEXITY_KEY)]
    return corpus, {path: stored.sources[path] for path in code_paths} | digests


def _load_data(config: Config) -> tuple[Corpus, Digests]:
    corpus = load_corpus(config)
    digests = {LANGUAGE_MODEL_KEY: compute_digest(corpus.language_model_texts)} if corpus.language_model_texts else {}
    if complexity := config.analyses.complexity:
        scores = [(example.fingerprint, score) for example, score in load_scored_images(config, complexity).items()]
        digests[COMPLEXITY_KEY] = compute_digest([complexity.model, scores])
    return corpus, digests


def _restore_corpus(directory: Path, stored: Manifest) -> Corpus:
    """Restore the test examples with their references. Validation examples are stored only as fingerprints."""
    test = {}
    for name in stored.config.data.test:
        rows = read_json_rows(directory / f"references/{name}.jsonl")
        records = read_json_rows(directory / f"candidates/{name}/{stored.config.baseline}.jsonl")
        test[name] = [
            Example(row["id"], tuple(row["references"]), text=record["input"], stored_fingerprint=fingerprint)
            for row, record, fingerprint in zip(rows, records, stored.examples[f"data.test.{name}"], strict=True)
        ]
    validation = [Example("", (), stored_fingerprint=key) for key in stored.examples["data.validation"]]
    return Corpus(test, validation, [], is_copy=True)
