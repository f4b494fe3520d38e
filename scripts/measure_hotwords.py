"""Measures `hotwords` on synthetic speech: recall of rare place names, and the word error rate without them.

    python scripts/measure_hotwords.py scripts/hotword_sentences.tsv tuning --biases 0 2 3 4
    python scripts/measure_hotwords.py scripts/hotword_sentences.tsv test

It needs the program espeak-ng. Every clip gets all the names of its split. The figures are in docs/constraints.md.
"""

import argparse
import csv
import re
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers

from dbs_hf import Checkpoint
from dbs_hf.audio import read_audio_segments
from dbs_hf.constraints.hotwords import DEFAULT_HOTWORD_BIAS

OPTIONS = {"num_beams": 5, "num_beam_groups": 1, "num_return_sequences": 1, "max_new_tokens": 40, "language": "en"}


def synthesize_speech(sentence: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "speech.wav")
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, sentence], check=True)
        (segment,) = read_audio_segments(path)
    return segment.samples


def split_words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def count_word_errors(hypothesis: list[str], reference: list[str]) -> int:
    """The Levenshtein distance."""
    row = list(range(len(reference) + 1))
    for word in hypothesis:
        previous, row = row, [row[0] + 1]
        for index, expected in enumerate(reference):
            row.append(min(previous[index] + (word != expected), previous[index + 1] + 1, row[-1] + 1))
    return row[-1]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", type=Path, help="a table of split, name and sentence")
    parser.add_argument("split")
    parser.add_argument("--biases", type=float, nargs="+", default=[0, DEFAULT_HOTWORD_BIAS], help="0: no hotwords")
    parser.add_argument("--model", default="openai/whisper-tiny")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    table = csv.DictReader(args.sentences.read_text("utf-8").splitlines(), delimiter="\t")
    rows = [row for row in table if row["split"] == args.split]
    names = [row["name"] for row in rows if row["name"]]
    checkpoint = Checkpoint.load(args.model, "cpu")
    checkpoint.model.dbs_plain_beams = True
    totals: defaultdict[float, Counter[str]] = defaultdict(Counter)
    for row in rows:
        batch = checkpoint.encode([], [], [synthesize_speech(row["sentence"])])
        encoder_outputs, reference = (
            checkpoint.model.get_encoder()(batch["input_features"]),
            split_words(row["sentence"]),
        )
        for bias in args.biases:
            options = OPTIONS | ({"hotwords": names, "hotword_bias": bias} if bias else {})
            start = time.process_time_ns()
            sequences = checkpoint.model.generate(encoder_outputs=encoder_outputs, **options)
            totals[bias]["nanoseconds"] += time.process_time_ns() - start
            words = split_words(checkpoint.tokenizer.decode(sequences[0], skip_special_tokens=True))
            kind = "named" if row["name"] else "other"
            totals[bias].update(
                {f"{kind} errors": count_word_errors(words, reference), f"{kind} words": len(reference)}
            )
            totals[bias]["recalled"] += row["name"].lower() in words
    print("| `hotword_bias` | Names recalled | WER with names | WER without | Decoding, CPU seconds |")
    for bias, total in totals.items():
        rates = " | ".join(f"{total[f'{kind} errors'] / total[f'{kind} words']:.1%}" for kind in ("named", "other"))
        print(f"| {bias:g} | {total['recalled']} of {len(names)} | {rates} | {total['nanoseconds'] / 1e9:.1f} |")


if __name__ == "__main__":
    main()
