"""Top-1, oracle and diversity scores of n-best lists."""

from collections.abc import Iterable
from unicodedata import normalize

import numpy as np

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.metrics.cider import CiderScorer
from dbs_hf.evaluation.metrics.diversity import compute_diversity_columns
from dbs_hf.evaluation.metrics.language import normalize_language
from dbs_hf.evaluation.metrics.rouge import RougeLScorer
from dbs_hf.evaluation.metrics.sacre import Bleu4Scorer, BleuScorer, ChrfScorer
from dbs_hf.evaluation.metrics.scene_graph import SceneGraphScorer
from dbs_hf.evaluation.metrics.scorer import MetricScorer, MetricUnavailableError, TextLists
from dbs_hf.evaluation.metrics.spice import SpiceScorer
from dbs_hf.evaluation.metrics.statistic import Statistic

QUALITY_METRICS: dict[str, type[MetricScorer]] = {
    "bleu": BleuScorer,
    "chrf": ChrfScorer,
    "cider": CiderScorer,
    "bleu4": Bleu4Scorer,
    "rouge_l": RougeLScorer,
    "spice": SpiceScorer,
    "scene_graph": SceneGraphScorer,
}
METRICS = (*QUALITY_METRICS, "diversity")


class References:
    """One list of reference texts per example. Each metric preprocesses them once, on first use.

    `language` is the texts' ISO 639 code. It selects BLEU's tokenizer for Chinese, Japanese and Korean.
    """

    def __init__(self, texts: TextLists, language: str = "") -> None:
        self.texts = [[text for text in example if text.strip()] for example in normalize_texts(texts, "references")]
        if [] in self.texts:
            raise UsageError(f"Example {self.texts.index([]) + 1} of {len(self.texts)} has no reference text")
        self.language = normalize_language(language)
        self._scorers: dict[str, MetricScorer] = {}

    def __len__(self) -> int:
        return len(self.texts)

    def scorer(self, metric: str) -> MetricScorer:
        if metric not in self._scorers:
            self._scorers[metric] = QUALITY_METRICS[metric](self.texts, self.language)
        return self._scorers[metric]


def check_metrics(metrics: Iterable[str]) -> None:
    """Raise a `ValueError` for the first metric that is unknown or has missing dependencies."""
    for metric in metrics:
        if metric not in METRICS:
            raise UsageError(f"Unknown metric {metric!r}; choose from {', '.join(METRICS)}")
        if metric in QUALITY_METRICS and (missing := QUALITY_METRICS[metric].missing()):
            raise MetricUnavailableError(f"The metric {metric!r} needs {'; '.join(missing)}")


def score_lists(
    candidates: TextLists, references: References | TextLists | None, metrics: Iterable[str], ks: Iterable[int] = ()
) -> dict[str, Statistic]:
    """Score one n-best list per example, each sorted best first.

    A quality metric gives `NAME@1`, and `NAME@k` for each of `ks`: the corpus score of the best sentence among each
    example's first k. A shorter list is used in full, and an empty one counts as one empty text.
    `references` may be `None` for `"diversity"` alone.
    """
    metrics, ks = list(dict.fromkeys(metrics)), sorted({1, *ks})
    check_metrics(metrics)
    if ks[0] < 1:
        raise UsageError(f"Every k of oracle@k must be at least 1, got {ks[0]}")
    lists = [texts or [""] for texts in normalize_texts(candidates, "candidates")]
    if references is not None and len(references) != len(lists):
        raise UsageError(f"There are candidates for {len(lists)} examples but references for {len(references)}")
    prepared = references if references is None or isinstance(references, References) else References(references)

    columns = {}
    for metric in metrics:
        if metric == "diversity":
            columns.update(compute_diversity_columns(lists))
        elif prepared is None:
            raise UsageError(f"The metric {metric!r} needs references")
        else:
            columns.update(_compute_oracle_columns(metric, prepared.scorer(metric), lists, ks))
    return columns


def _compute_oracle_columns(
    metric: str, scorer: MetricScorer, candidates: TextLists, ks: list[int]
) -> dict[str, Statistic]:
    oracle_rows = []  # (example_count, len(ks), statistic_size)
    for rows in scorer.compute_rows([texts[: ks[-1]] for texts in candidates]):
        scores = np.array([scorer.score_sentence(row) for row in rows])
        oracle_rows.append(rows[[scores[:k].argmax() for k in ks]])
    return {
        f"{metric}@{k}": Statistic(rows, scorer.score_corpus, scorer.signature)
        for k, rows in zip(ks, np.stack(oracle_rows, axis=1), strict=True)
    }


def normalize_texts(examples: TextLists, name: str) -> list[list[str]]:
    """Validate that each example is a list of texts, and normalize the texts to Unicode NFC."""
    if len(examples) == 0:
        raise UsageError(f"There are no {name} to score")
    for number, texts in enumerate(examples, 1):
        if isinstance(texts, str) or not isinstance(texts, Iterable) or not all(isinstance(t, str) for t in texts):
            raise UsageError(f"The {name} of example {number} must be a list of texts, got {texts!r:.80}")
    return [[normalize("NFC", text) for text in texts] for texts in examples]
