"""The metrics as `evaluate.Metric` classes. They need no download: `Cider().compute(predictions=…, references=…)`."""

from collections.abc import Iterable
from typing import Any, ClassVar

import datasets
import evaluate

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.metrics.lists import References, normalize_texts, score_lists


def _convert_to_lists(column: Any, name: str) -> list[list[str]]:
    if column is None or isinstance(column, str):
        raise UsageError(f"The {name} must be a list with one entry for each example, got {column!r:.80}")
    return normalize_texts([[entry] if isinstance(entry, str) else entry for entry in column], name)


class _ListMetric(evaluate.Metric):
    metric: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]] = ("predictions", "references")

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=type(self).__doc__,
            citation="",
            inputs_description="Each prediction is a text or a ranked list of texts; each reference, a text or a list. "
            "`ks` adds oracle@k to the top-1 score.",
            features=datasets.Features(dict.fromkeys(self.inputs, datasets.List(datasets.Value("string")))),
        )

    # `evaluate` appends to the docstrings of these two, which must therefore exist.
    def add(self, *, prediction: Any = None, reference: Any = None, **kwargs: Any) -> None:
        """Add one example."""
        self.add_batch(predictions=[prediction], references=[reference], **kwargs)

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Add examples. Each text becomes a list of one: `evaluate` would cast all entries to the first one's type."""
        columns = {"predictions": predictions, "references": references}
        super().add_batch(**{name: _convert_to_lists(columns[name], name) for name in self.inputs}, **kwargs)

    def _compute(
        self, predictions: list[Any], references: list[Any] | None = None, ks: Iterable[int] = (), language: str = ""
    ) -> dict[str, float]:
        prepared = None if references is None else References(references, language)
        columns = score_lists(predictions, prepared, [self.metric], ks)
        return {name: statistic.value() for name, statistic in columns.items()}


class Bleu(_ListMetric):
    """sacreBLEU's corpus BLEU, from 0 to 100."""

    metric = "bleu"


class Chrf(_ListMetric):
    """sacreBLEU's chrF2, from 0 to 100."""

    metric = "chrf"


class Cider(_ListMetric):
    """coco-caption's CIDEr-D, from 0 to 10."""

    metric = "cider"


class Bleu4(_ListMetric):
    """coco-caption's BLEU-4, from 0 to 1."""

    metric = "bleu4"


class RougeL(_ListMetric):
    """coco-caption's ROUGE-L, from 0 to 1."""

    metric = "rouge_l"


class Spice(_ListMetric):
    """SPICE from its authors' Java scorer, from 0 to 1."""

    metric = "spice"


class SceneGraph(_ListMetric):
    """A scene-graph F-score on spaCy and WordNet, from 0 to 1."""

    metric = "scene_graph"


class Diversity(_ListMetric):
    """Distinct n-grams, self-BLEU, the fraction of unique hypotheses and their length. It takes no references."""

    metric = "diversity"
    inputs = ("predictions",)
