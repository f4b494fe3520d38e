"""Compare `quantization="int8"` with float32, and print the table of docs/cpu.md."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import dbs_hf
from dbs_hf.evaluation.data.captions import parse_coco
from dbs_hf.evaluation.metrics import paired_bootstrap, score_lists
from dbs_hf.evaluation.reports.table import format_markdown_table
from dbs_hf.files import write_atomic

SENTENCE_COUNT, IMAGE_COUNT = 500, 60
METRIC_LABELS = {"bleu": "BLEU", "cider": "CIDEr"}
SEARCH_OPTIONS: dict[str, Any] = {
    "num_beams": 4,
    "num_beam_groups": 2,
    "diversity_penalty": 0.5,
    "num_return_sequences": 4,
}

#: The input arguments of `Checkpoint.__call__`, and each input's references.
type Dataset = tuple[dict[str, Any], list[list[str]]]


@dataclass(frozen=True)
class Task:
    model_name: str
    metric: str
    load_dataset: Callable[[Path], Dataset]
    processor_options: dict[str, Any] | None = None


def load_translations(data_directory: Path) -> Dataset:
    sources, references = (
        (data_directory / "newstest" / f"newstest2014.{language}").read_text("utf-8").split("\n")[:SENTENCE_COUNT]
        for language in ("en", "fr")
    )
    inputs = {"texts": sources, "prefix": "translate English to French:", "max_new_tokens": 128}
    return inputs, [[reference] for reference in references]


def load_captions(data_directory: Path) -> Dataset:
    path = data_directory / "coco" / "captions.json"
    examples = parse_coco(json.loads(path.read_text("utf-8")), path)[:IMAGE_COUNT]
    images = [path.parent / "images" / str(example.image) for example in examples]
    inputs = {"texts": "Write a short caption for this image.", "images": images, "max_new_tokens": 20, "batch_size": 4}
    return inputs, [list(example.references) for example in examples]


TASKS = {
    "translation": Task("google-t5/t5-small", "bleu", load_translations),
    "captioning": Task("HuggingFaceTB/SmolVLM-256M-Instruct", "cider", load_captions, {"do_image_splitting": False}),
}


def generate_lists(task: Task, inputs: dict[str, Any], quantization: str | None, cache_path: Path) -> list[Any]:
    if not cache_path.exists():
        checkpoint = dbs_hf.Checkpoint.load(task.model_name, "cpu", processor_options=task.processor_options)
        dbs_hf.enable(checkpoint.model, quantization=quantization)
        write_atomic(cache_path, json.dumps(checkpoint(**inputs, **SEARCH_OPTIONS)))
    return json.loads(cache_path.read_text("utf-8"))


def build_row(task: Task, references: list[list[str]], expected: list[Any], actual: list[Any]) -> dict[str, str]:
    """Compare the n-best lists of int8 (`actual`) with those of float32 (`expected`)."""
    baseline, statistic = (
        score_lists([[nbest[0]["text"]] for nbest in lists], references, [task.metric])[f"{task.metric}@1"]
        for lists in (expected, actual)
    )
    comparison, pairs = paired_bootstrap(statistic, baseline), list(zip(expected, actual, strict=True))
    errors = [
        abs(first["score"] - second["score"])
        for first_list, second_list in pairs
        for first in first_list
        for second in second_list
        if first["text"] == second["text"]
    ]
    return {
        "Model": task.model_name.partition("/")[2],
        "Metric": f"{METRIC_LABELS[task.metric]} of {len(references)}",
        "float32": f"{baseline.value():#.4g}",
        "int8": f"{statistic.value():#.4g}",
        "Difference (95% interval)": f"{comparison.difference:+.2g} ({comparison.low:+.2g} to {comparison.high:+.2g})",
        "Score error: mean, largest": f"{np.mean(errors):.3f}, {max(errors):.3f}",
        "Top outputs changed": f"{np.mean([first[0]['text'] != second[0]['text'] for first, second in pairs]):.0%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with newstest/ and coco/")
    parser.add_argument("--lists", type=Path, default=Path("runs/int8"), help="the cache directory of n-best lists")
    parser.add_argument("--only", nargs="+", choices=TASKS, help="measure these tasks only")
    args = parser.parse_args()
    args.lists.mkdir(parents=True, exist_ok=True)

    rows = []
    for name in args.only or TASKS:
        task = TASKS[name]
        inputs, references = task.load_dataset(args.data)
        expected, actual = (
            generate_lists(task, inputs, quantization, args.lists / f"{name}-{quantization or 'float32'}.json")
            for quantization in (None, "int8")
        )
        rows.append(build_row(task, references, expected, actual))
    print(format_markdown_table(rows, escape=False))


if __name__ == "__main__":
    main()
