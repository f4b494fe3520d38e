"""SPICE (Anderson et al., 2016), by running its authors' Java scorer."""

import json
import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dbs_hf.evaluation.metrics.scorer import MeanScorer, MetricUnavailableError, TextLists
from dbs_hf.evaluation.metrics.words import tokenize_words

_SCORER_JAR = "spice-1.0.jar"
_FIRST_JAVA_WITHOUT_ENGINE = 15
_CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")


def _find_directory() -> Path | None:
    """Return the scorer's directory: `DBS_HF_SPICE`, or else inside pycocoevalcap."""
    if directory := os.environ.get("DBS_HF_SPICE"):
        return Path(directory).expanduser().resolve()
    package = find_spec("pycocoevalcap")
    if package and package.submodule_search_locations:
        return Path(next(iter(package.submodule_search_locations))) / "spice"
    return None


def _get_java_version() -> int:
    """Return Java's major version: 1 up to Java 8, or 0 if it cannot be parsed."""
    process = subprocess.run(["java", "-version"], capture_output=True, text=True, errors="replace")
    match = re.search(r'version "(\d+)', process.stderr + process.stdout)
    return int(match[1]) if match else 0


class SpiceScorer(MeanScorer):
    """The F-score over all of SPICE's tuples, from 0 to 1. Nothing is downloaded."""

    signature = "SPICE|tok:ptb|version:1.0"

    @classmethod
    def missing(cls) -> list[str]:
        missing = []
        if not shutil.which("java"):
            missing.append("java on the PATH (Java 8 or 11)")
        elif (version := _get_java_version()) >= _FIRST_JAVA_WITHOUT_ENGINE:
            missing.append(f"Java 8 or 11: the Java {version} on the PATH lacks the JavaScript engine that it calls")
        directory = _find_directory()
        if directory is None or not (directory / _SCORER_JAR).is_file():
            location = f" in {directory}" if directory else ""
            missing.append(f"{_SCORER_JAR}{location} (pip install pycocoevalcap, or set DBS_HF_SPICE)")
        if jars := [jar for jar in _CORENLP_JARS if directory is None or not (directory / "lib" / jar).is_file()]:
            location = str(directory / "lib") if directory else "the scorer's lib directory"
            missing.append(f"{' and '.join(jars)} in {location} (python -m pycocoevalcap.spice.get_stanford_models)")
        return missing

    def prepare_references(self, references: TextLists) -> None:
        self.references = [[" ".join(tokenize_words(text)) for text in texts] for texts in references]
        self.temp_directory = TemporaryDirectory(prefix="dbs-hf-spice-")  # later calls reuse its parse cache

    def compute_rows(self, candidates: TextLists) -> list[np.ndarray]:
        captions = [[" ".join(tokenize_words(text)) for text in texts] for texts in candidates]
        pairs = list(dict.fromkeys((i, text) for i, texts in enumerate(captions) for text in texts if text))
        items = [{"image_id": n, "test": text, "refs": self.references[i]} for n, (i, text) in enumerate(pairs)]
        responses = self._run_scorer(items)
        self.scores = {pairs[int(item["image_id"])]: item["scores"]["All"]["f"] or 0.0 for item in responses}
        return super().compute_rows(captions)

    def score_text(self, text: str, index: int) -> float:
        return self.scores[index, text] if text else 0.0

    def _run_scorer(self, items: list[dict]) -> list[dict]:
        if not items:
            return []
        request, response, cache = (Path(self.temp_directory.name) / name for name in ("in.json", "out.json", "cache"))
        cache.mkdir(exist_ok=True)
        response.unlink(missing_ok=True)
        request.write_text(json.dumps(items), encoding="utf-8")
        options = ["-cache", str(cache), "-out", str(response), "-silent"]
        command = ["java", "-Xmx8G", "-jar", _SCORER_JAR, str(request), *options]
        process = subprocess.run(command, cwd=_find_directory(), capture_output=True, text=True, errors="replace")
        if process.returncode or not response.is_file():
            causes = re.findall(r"(?m)^.*(?:Exception|Error).*", process.stdout + process.stderr)
            cause = causes[-1].strip() if causes else f"exit status {process.returncode}"
            raise MetricUnavailableError(f"The SPICE scorer, which needs Java 8 or 11 and 8 GB, failed: {cause}")
        return json.loads(response.read_text(encoding="utf-8"))
