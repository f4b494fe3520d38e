"""The base class of reference-based metrics."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.metrics.statistic import compute_ratio

TextLists = Sequence[Sequence[str]]  # one list of texts per example


class MetricUnavailableError(UsageError):
    """A dependency of a metric is not installed."""


class MetricScorer(ABC):
    """A metric bound to one corpus of references, which it prepares once."""

    signature: str

    def __init__(self, references: TextLists, language: str = "") -> None:
        self.language = language
        self.prepare_references(references)

    @classmethod
    def missing(cls) -> list[str]:
        """Return a description of each dependency that is not installed."""
        return []

    @abstractmethod
    def prepare_references(self, references: TextLists) -> None:
        """Precompute everything that depends only on `references`."""

    @abstractmethod
    def compute_rows(self, candidates: TextLists) -> list[np.ndarray]:
        """Return each example's sufficient statistics: (hypothesis_count, statistic_size)."""

    def score_corpus(self, totals: np.ndarray) -> float:
        """Compute the corpus score from the sum of its rows."""
        return compute_ratio(totals)

    def score_sentence(self, row: np.ndarray) -> float:
        """Compute the score by which the oracle selects a hypothesis."""
        return self.score_corpus(row)


class MeanScorer(MetricScorer):
    """A metric whose corpus score is the mean of its sentence scores."""

    @abstractmethod
    def score_text(self, text: str, index: int) -> float:
        """Score `text` against the references of example `index`."""

    def compute_rows(self, candidates: TextLists) -> list[np.ndarray]:
        return [np.array([(self.score_text(text, i), 1.0) for text in texts]) for i, texts in enumerate(candidates)]
