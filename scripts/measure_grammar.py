"""Measures what `json_schema` adds to a search of SmolLM2-135M with 20 beams: python scripts/measure_grammar.py

A schema changes the lengths of the outputs and how many prefixes the beams share, and so the model's work. The time per
step outside the model's forward pass removes that. Calls alternate on one thread, and times are process CPU times.
The figures are in docs/constraints.md.
"""

import json
import time
from collections import Counter, defaultdict
from typing import Any
from unittest import mock

import jsonschema
import torch

from dbs_hf import Checkpoint
from dbs_hf.runner.shared_kv import SharedKVRunner

STRING = {"type": "string", "maxLength": 24}
PROPERTIES = {"dish": STRING, "cuisine": STRING, "minutes": {"type": "integer", "minimum": 1, "maximum": 240}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
PROMPTS = [f"Suggest a {meal} as JSON, with the keys dish, cuisine and minutes." for meal in ("dinner", "breakfast")]
OPTIONS: dict[str, Any] = {"diversity": "auto", "num_beams": 20, "num_return_sequences": 5, "max_new_tokens": 40}


def run_search(checkpoint: Checkpoint, prompt: str, totals: Counter[str], **options: Any) -> list[str]:
    """Return the texts, and add to `totals`. "between" is the time between consecutive forward passes."""
    decode_step, last_end = SharedKVRunner.decode_step, 0

    def time_decode_step(runner: SharedKVRunner, parent_ids: torch.Tensor, tokens: torch.Tensor) -> Any:
        nonlocal last_end
        if last_end:
            totals.update(between=time.process_time_ns() - last_end, intervals=1)
        result = decode_step(runner, parent_ids, tokens)
        totals.update(steps=1, rows=len(tokens))
        last_end = time.process_time_ns()
        return result

    start = time.process_time_ns()
    with mock.patch.object(SharedKVRunner, "decode_step", time_decode_step):
        candidates = checkpoint(prompt, progress=False, **OPTIONS, **options)
    totals["nanoseconds"] += time.process_time_ns() - start
    return [candidate["text"] for candidate in candidates]


def main() -> None:
    torch.set_num_threads(1)
    checkpoint = Checkpoint.load("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu")
    checkpoint("Warm up.", progress=False, **dict[str, Any](OPTIONS, max_new_tokens=4))
    start = time.process_time()
    checkpoint("Warm up.", json_schema={"enum": [1]}, num_beams=1, max_new_tokens=2, progress=False)
    print(f"The first constrained call, of two steps: {time.process_time() - start:.2f} s")
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for prompt in PROMPTS:
        run_search(checkpoint, prompt, totals["No constraint"])
        for text in run_search(checkpoint, prompt, totals["`json_schema`"], json_schema=SCHEMA):
            jsonschema.validate(json.loads(text), SCHEMA)
            print(text)
    print("| Search | CPU seconds | Steps | Rows per step | ms per step | Of which outside the model |")
    for name, total in totals.items():
        seconds, steps, between = (
            total["nanoseconds"] / 1e9,
            total["steps"],
            total["between"] / total["intervals"] / 1e6,
        )
        print(
            f"| {name} | {seconds:.1f} | {steps} | {total['rows'] / steps:.1f} "
            f"| {1e3 * seconds / steps:.0f} | {between:.1f} |"
        )


if __name__ == "__main__":
    main()
