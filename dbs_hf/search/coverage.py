"""The beam width of "auto", and its selection of the hypotheses that best cover the n-best list."""

from collections.abc import Sequence

import numpy as np

from dbs_hf.search.similarity import (
    MAX_COMPARED_COUNT,
    Embedder,
    ScoredSequence,
    compute_cosine_similarities,
    compute_expected_similarities,
    compute_ngram_similarities,
)

#: With `rerank`, "auto" searches at least as many beams as it does for this many sequences.
_MIN_RERANKED_COUNT = 5
#: Hypotheses are compared by their n-grams of 1 to this many tokens.
_MAX_NGRAM_ORDER = 4
#: A hypothesis weighs (1 + its surprisal) to the minus this power.
_WEIGHT_POWER = 2.5
#: A hypothesis's gain shrinks by (1 − the fraction of its 4-grams that repeat an earlier one) to this power.
_REPETITION_POWER = 12
#: It also shrinks by (1 − its similarity to the selected), to a power of 1 per this many nats of mean surprisal.
_NATS_PER_POWER = 25
_MAX_NOVELTY_EXPONENT = 4
#: In the selection by meaning: the weight of a hypothesis's mean cosine similarity to the selected ones.
_REDUNDANCY_WEIGHT = 1.05
#: The weight and power of its highest such similarity. The power leaves this term to paraphrases alone.
_PARAPHRASE_WEIGHT, _PARAPHRASE_POWER = 0.3, 8


def get_auto_num_beams(num_return_sequences: int, reranks: bool = False) -> int:
    """The number of beams that "auto" searches. A reranker needs alternatives even for one sequence."""
    count = max(num_return_sequences, _MIN_RERANKED_COUNT if reranks else 1)
    return max(count, min(4 * count, 2 * count + 20, MAX_COMPARED_COUNT))


def select_for_coverage(rows: Sequence[ScoredSequence], count: int, embed: Embedder | None = None) -> list[int]:
    """The indices of `count` of the `rows`, which come best first, so that each likely row is similar to one of them.

    This is greedy facility location: each iteration takes the row that most raises the weighted sum, over all rows, of
    their similarity to the nearest selected one. A single row covers nothing, so a `count` of 1 gives the best.
    With `embed`, the rows are selected by meaning instead.
    """
    if count == 1 or count >= min(len(rows), MAX_COMPARED_COUNT):
        return list(range(min(count, len(rows))))
    rows = rows[:MAX_COMPARED_COUNT]
    similarity, repetition_rates = compute_ngram_similarities([row.tokens for row in rows], _MAX_NGRAM_ORDER)
    repetition_discounts = (1 - repetition_rates) ** _REPETITION_POWER
    if embed:
        return _select_by_meaning(rows, compute_cosine_similarities(embed(rows)), repetition_discounts, count)
    # A logits processor can lift a score above 0.
    surprisals = np.maximum([-row.log_probability for row in rows], 0)
    # Unlike a power of the probability, this leaves no row with all the weight when the texts are long.
    weights = (1 + surprisals) ** -_WEIGHT_POWER
    # Good translations differ in a word or two, and good stories in most. The model's surprisal tells them apart.
    novelty_exponent = min(surprisals.mean() / _NATS_PER_POWER, _MAX_NOVELTY_EXPONENT)

    selected: list[int] = []
    covered = np.zeros(len(rows))  # each row's similarity to the nearest selected one
    for _ in range(count):
        gains = np.maximum(similarity - covered, 0) @ weights * repetition_discounts * (1 - covered) ** novelty_exponent
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        covered = np.maximum(covered, similarity[selected[-1]])
    return selected


def _select_by_meaning(
    rows: Sequence[ScoredSequence], similarity: np.ndarray, repetition_discounts: np.ndarray, count: int
) -> list[int]:
    """Maximal marginal relevance. With no query at hand, relevance is the expected similarity to the model's output."""
    relevance = compute_expected_similarities(rows, similarity, probability_power=1) * repetition_discounts
    selected = [int(relevance.argmax())]
    while len(selected) < count:
        to_selected = similarity[selected]
        gains = relevance - _REDUNDANCY_WEIGHT * to_selected.mean(0)
        gains -= _PARAPHRASE_WEIGHT * to_selected.max(0) ** _PARAPHRASE_POWER
        gains[selected] = -np.inf
        selected.append(int(gains.argmax()))
    return selected
