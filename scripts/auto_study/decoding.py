"""Decode a task's n-best lists, caching them in a file so that a run can resume, and select from them."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from tqdm.auto import tqdm

from auto_study.tasks import Task
from dbs_hf import Checkpoint
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.methods.encoder_cache import cache_encoder_outputs
from dbs_hf.files import write_atomic
from dbs_hf.generation.selection import OutputSelector

#: One list per example.
Texts = list[list[str]]
_BATCH_SIZE = 4
_VERIFIED_EXAMPLE_COUNT = 2


class DecodedTask:
    """The n-best lists of all the calls of `task`. Only those that `cache_path` lacks are decoded."""

    def __init__(self, name: str, task: Task, examples: list[Example], cache_path: Path) -> None:
        self.name, self.task, self.examples = name, task, examples
        processor_options = None if examples[0].image is None else {"do_image_splitting": False}
        self._checkpoint = Checkpoint.load(task.model, processor_options=processor_options)
        #: Method → example id → its hypotheses, each with `text`, `tokens`, `log_probability`, `group` and `cut`.
        self._lists = json.loads(cache_path.read_text(encoding="utf-8")) if cache_path.exists() else {}
        self._decode_missing_lists(cache_path)

    def get_hypotheses(self, method: str) -> list[list[Any]]:
        lists = [[SimpleNamespace(**row) for row in self._lists[method][example.id]] for example in self.examples]
        # Samples come sorted by score, and their groups give the order of the draws.
        return [sorted(rows, key=lambda row: row.group) for rows in lists] if method == "sampling" else lists

    def get_texts(self, method: str) -> Texts:
        return [[row.text for row in rows[: self.task.list_size]] for rows in self.get_hypotheses(method)]

    def select_texts(self, count: int, rerank: str | None = None, embedding_fn: Any = None) -> Texts:
        """What "auto" returns with these options, selected from its stored beams. A few real calls verify that."""
        selected = []
        for rows in self.get_hypotheses("auto"):
            rows = [row for row in rows if row.text]
            decode = partial(_get_stored_text, {tuple(row.tokens): row.text for row in rows})
            selector = OutputSelector(rerank, embedding_fn, decode, self.task.max_new_tokens)
            if rerank:
                indices = (-selector.compute_rerank_scores(0, rows)).argsort(stable=True)[:count].tolist()
            else:
                indices = sorted(selector.select_outputs(rows, count))
            selected.append([rows[index].text for index in indices])

        options = {"num_return_sequences": count, "rerank": rerank, "embedding_fn": embedding_fn}
        batch = self._encode_examples(self.examples[:_VERIFIED_EXAMPLE_COUNT])
        results = self._generate_lists(batch, options | {"diversity": "auto"} | self.task.search_options)
        if (actual := [[one.text for one in n_best] for n_best in results]) != selected[:_VERIFIED_EXAMPLE_COUNT]:
            raise RuntimeError(f"{self.name}: a call with {options} gives {actual}, unlike the cached lists")
        return selected

    def _decode_missing_lists(self, cache_path: Path) -> None:
        calls = self.task.calls
        queue = [one for one in self.examples if any(one.id not in self._lists.setdefault(m, {}) for m in calls)]
        queue.sort(key=lambda example: len(example.text or ""))
        for start in tqdm(range(0, len(queue), _BATCH_SIZE), desc=self.name):
            examples = queue[start : start + _BATCH_SIZE]
            batch = self._encode_examples(examples)
            with cache_encoder_outputs(self._checkpoint.model):
                for method, options in calls.items():
                    torch.manual_seed(len(queue) - start)  # the same for this batch after a resume
                    for example, n_best in zip(examples, self._generate_lists(batch, options), strict=True):
                        rows = [one.to_dict() | {"tokens": one.tokens} for one in n_best]
                        self._lists.setdefault(method, {})[example.id] = rows
            write_atomic(cache_path, json.dumps(self._lists))

    def _encode_examples(self, examples: Sequence[Example]) -> Any:
        prompts: list[Any] = [self.task.prefix + (example.text or "") for example in examples]
        if self.task.conversation:
            prompts = [[*self.task.conversation, {"role": "user", "content": prompt}] for prompt in prompts]
        images = [example.open_image() for example in examples if example.image is not None]
        return self._checkpoint.encode(prompts, images)

    def _generate_lists(self, batch: Any, options: dict[str, Any]) -> list[list[Any]]:
        return self._checkpoint.generate(batch, **options, max_new_tokens=self.task.max_new_tokens)


def _get_stored_text(texts: dict[tuple[int, ...], str], token_ids: Sequence[int]) -> str:
    return texts[tuple(token_ids)]
