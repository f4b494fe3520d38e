"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015)."""

import math
import warnings
from collections import Counter
from typing import NamedTuple

from dbs_hf.evaluation.metrics.scorer import MeanScorer, TextLists
from dbs_hf.evaluation.metrics.words import MAX_ORDER, NGram, count_ngrams, tokenize_words

_SIGMA = 6.0  # standard deviation of the Gaussian length penalty, in words


class _TfIdfVector(NamedTuple):
    weights: dict[NGram, float]  # tf-idf
    norms: list[float]  # one per n-gram order
    length: int


class CiderScorer(MeanScorer):
    """Mean clipped tf-idf cosine with the references, from 0 to 10. An example's references form one document."""

    def prepare_references(self, references: TextLists) -> None:
        if len(references) == 1:
            warnings.warn("CIDEr computes its idf weights across examples, so one example scores 0", stacklevel=2)
        tokens = [[tokenize_words(text) for text in texts] for texts in references]
        document_counts: Counter[NGram] = Counter()
        for example in tokens:
            document_counts.update(
                {ngram for sentence in example for counts in count_ngrams(sentence) for ngram in counts}
            )
        self.unseen_idf = math.log(len(references))
        self.idf = {ngram: self.unseen_idf - math.log(count) for ngram, count in document_counts.items()}
        self.references = [[self._vectorize(sentence) for sentence in example] for example in tokens]
        self.signature = f"CIDEr-D|tok:ptb|documents:{len(references)}"

    def _vectorize(self, tokens: list[str]) -> _TfIdfVector:
        weights, norms = {}, []
        for counts in count_ngrams(tokens):
            order = {ngram: count * self.idf.get(ngram, self.unseen_idf) for ngram, count in counts.items()}
            weights.update(order)
            norms.append(math.hypot(*order.values()))
        return _TfIdfVector(weights, norms, len(tokens))

    def score_text(self, text: str, index: int) -> float:
        candidate, total = self._vectorize(tokenize_words(text)), 0.0
        for reference in self.references[index]:
            cosines = 0.0
            for ngram, weight in candidate.weights.items():
                if reference_weight := reference.weights.get(ngram):
                    norm_product = candidate.norms[len(ngram) - 1] * reference.norms[len(ngram) - 1]
                    cosines += min(weight, reference_weight) * reference_weight / norm_product
            total += cosines * math.exp(-((candidate.length - reference.length) ** 2) / (2 * _SIGMA**2))
        return 10 * total / (MAX_ORDER * len(self.references[index]))
