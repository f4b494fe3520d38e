"""The models, inputs and `generate` calls of the study."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.data.sources import ImageSet, Parallel
from dbs_hf.evaluation.metrics.words import tokenize_words
from dbs_hf.search.coverage import get_auto_num_beams

QUERIES = yaml.safe_load(Path(__file__).with_name("queries.yaml").read_text(encoding="utf-8"))
_VLM, _CHAT = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Task:
    model: str
    #: Takes the data directory.
    load_examples: Callable[[Path], list[Example]]
    #: N, the number of sequences that each method returns.
    list_size: int
    max_new_tokens: int
    #: The tables that get rows from this task, by the names in the comments that mark them on the pages.
    tables: tuple[str, ...]
    prefix: str = ""
    #: The chat messages before each input.
    conversation: list[dict[str, str]] = field(default_factory=list)
    #: Options of the two searches, but not of sampling.
    search_options: dict[str, Any] = field(default_factory=dict)
    #: The quality metric, for a task with references.
    metric: str | None = None

    @property
    def calls(self) -> dict[str, dict[str, Any]]:
        """The options of each method. "auto" returns all its beams, so that one search serves every selection."""
        count, num_beams = self.list_size, get_auto_num_beams(self.list_size)
        calls = {
            "auto": {"diversity": "auto", "num_beams": num_beams} | self.search_options,
            "beam": {"diversity": "none", "num_beams": count} | (self.search_options or {"unique_sequences": False}),
        }
        if not self.metric:
            calls["sampling"] = {"diversity": "sampling", "temperature": 0.8, "top_p": 0.9, "top_k": 0}
            calls["sampling"]["num_return_sequences"] = 2 * count  # enough to replace duplicates
        return calls


def get_word_key(text: str) -> tuple[str, ...]:
    return tuple(tokenize_words(text))


_NEWS = Parallel(
    format="parallel",
    source=Path("newstest/newstest2013.en"),
    references=(Path("newstest/newstest2013.fr"),),
    order="random",
    limit=100,
)
_PASCAL = ImageSet(
    format="pascal50s", path=Path("pascal50s/pascal50S.mat"), images=Path("pascal50s/images"), skip_missing_images=True
)
_SCORED = ("consensus", "quality")
TASKS = {
    "PASCAL-50S": Task(_VLM, _PASCAL.select, 5, 20, _SCORED, "Write a short caption for this image.", metric="cider"),
    "newstest2013": Task(
        "google-t5/t5-small", _NEWS.select, 5, 120, _SCORED, "translate English to French: ", metric="bleu"
    ),
    "Queries": Task(
        _CHAT,
        lambda data: [Example(question, (), question) for question in QUERIES["test"]],
        5,
        16,
        ("meaning",),
        conversation=QUERIES["conversation"],
        search_options={"unique_by": get_word_key},
    ),
}
