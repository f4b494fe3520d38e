"""Record the group beam search of Transformers 4.56.2 on t5-small, as the oracle for the tests.

Run it from the project's environment. It installs that release separately, and reruns itself under it.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import transformers as hf
from benchmarking.peers import OLD_TRANSFORMERS_VERSION, build_peer_environment

SCRIPTS_DIRECTORY = Path(__file__).parent
OUTPUT_PATH = SCRIPTS_DIRECTORY.parent / "tests" / "generation" / "old_transformers.json"
SETTINGS: list[dict[str, Any]] = [
    {"num_beams": 4, "num_beam_groups": 4, "diversity_penalty": 0.5},
    {"num_beams": 9, "num_beam_groups": 3, "diversity_penalty": 1.0, "length_penalty": 0.6, "early_stopping": True},
    {"num_beams": 6, "num_beam_groups": 3, "diversity_penalty": 0.3, "early_stopping": "never", "max_new_tokens": 24},
    {"num_beams": 20, "num_beam_groups": 20, "diversity_penalty": 0.5},
]


def record_outputs() -> None:
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    sentences = (SCRIPTS_DIRECTORY / "benchmarking" / "sentences.txt").read_text(encoding="utf-8").splitlines()
    texts = [f"translate English to French: {sentence}" for sentence in sorted(sentences, key=len)[:8]]
    cases = []
    for settings in SETTINGS:
        options = {"max_new_tokens": 48, "num_return_sequences": settings["num_beams"]} | settings
        sequences = model.generate(**tokenizer(texts, return_tensors="pt", padding=True), **options)
        sets = [
            sorted({tuple(row[row != 0].tolist()) for row in hypotheses}) for hypotheses in sequences.chunk(len(texts))
        ]
        cases.append({"options": options, "sets": sets})
    OUTPUT_PATH.write_text(json.dumps({"transformers": hf.__version__, "texts": texts, "cases": cases}) + "\n")


if __name__ == "__main__":
    if hf.__version__ == OLD_TRANSFORMERS_VERSION:
        record_outputs()
    else:
        subprocess.run([sys.executable, __file__], env=build_peer_environment(), check=True)
