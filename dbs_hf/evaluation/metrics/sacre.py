"""BLEU and chrF from sacreBLEU's per-sentence counts. Only this module uses its private API."""

import math
from abc import abstractmethod
from itertools import zip_longest
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from dbs_hf.evaluation.metrics.scorer import MetricScorer, MetricUnavailableError, TextLists
from dbs_hf.evaluation.metrics.words import MAX_ORDER, tokenize_words


class _SacreScorer(MetricScorer):
    @abstractmethod
    def build_metric(self, streams: Any) -> Any:
        """Build the sacreBLEU metric for the reference `streams`."""

    def prepare_references(self, references: TextLists) -> None:
        self.metric = self.build_metric(list(zip_longest(*references)))
        self.signature = str(self.metric.get_signature())

    def compute_rows(self, candidates: TextLists) -> list[np.ndarray]:
        compute_statistics, tokenize = self.metric._compute_segment_statistics, self.metric._preprocess_segment
        return [
            np.array([compute_statistics(tokenize(text), prepared) for text in texts], dtype=float)
            for texts, prepared in zip(candidates, self.metric._ref_cache, strict=True)
        ]

    def score_corpus(self, totals: np.ndarray) -> float:
        return self.metric._compute_score_from_stats(totals.tolist()).score


class ChrfScorer(_SacreScorer):
    """chrF2 (Popović, 2015), from 0 to 100."""

    def build_metric(self, streams: Any) -> CHRF:
        return CHRF(references=streams)


class BleuScorer(_SacreScorer):
    """Corpus BLEU (Post, 2018), from 0 to 100. The oracle chooses by sacreBLEU's smoothed sentence BLEU."""

    def build_metric(self, streams: Any) -> BLEU:
        try:
            return BLEU(trg_lang=self.language, references=streams)
        except RuntimeError as error:  # the Japanese and Korean tokenizers are extras
            raise MetricUnavailableError(" ".join(str(error).split())) from error

    def score_sentence(self, row: np.ndarray) -> float:
        length, reference_length, *counts = row.astype(int).tolist()
        return compute_sentence_bleu(counts[:MAX_ORDER], counts[MAX_ORDER:], length, reference_length)


class _CocoBleu(BLEU):
    def _preprocess_segment(self, sent: str) -> str:
        return " ".join(tokenize_words(sent))


class Bleu4Scorer(_SacreScorer):
    """coco-caption's BLEU-4, from 0 to 1: the same counts as BLEU, on its tokens and with its smoothing."""

    def build_metric(self, streams: Any) -> BLEU:
        return _CocoBleu(tokenize="none", references=streams)

    def prepare_references(self, references: TextLists) -> None:
        super().prepare_references(references)
        self.signature = "BLEU-4|tok:ptb|reflen:closest"

    def score_corpus(self, totals: np.ndarray) -> float:
        length, reference_length, *counts = totals.tolist()
        if not length:
            return 0.0
        # The constants are coco-caption's. They let shorter matches rank sentences that have no 4-gram in common.
        precisions = [(counts[n] + 1e-15) / (counts[MAX_ORDER + n] + 1e-9) for n in range(MAX_ORDER)]
        return math.prod(precisions) ** (1 / MAX_ORDER) * math.exp(min(0.0, 1 - reference_length / length))


def compute_sentence_bleu(matches: list[int], totals: list[int], length: int, reference_length: int) -> float:
    """Compute `sacrebleu.sentence_bleu` from n-gram counts."""
    return BLEU.compute_bleu(matches, totals, length, reference_length, "exp", effective_order=True).score
