"""Minimum Bayes risk scores: each hypothesis's expected similarity to the others, which stand in for references."""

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

#: Hypotheses are compared by their n-grams of 1 to this many tokens.
_MAX_NGRAM_ORDER = 2
#: As a reference, a hypothesis weighs its probability to this power. At 1 the likeliest one would decide alone.
_PROBABILITY_POWER = 0.2
#: The factor on the score of a hypothesis that reached the length limit. It still counts fully as a reference.
_TRUNCATION_FACTOR = 0.5


def compute_consensus_scores(
    hypotheses: Sequence[ScoredSequence], max_new_tokens: int, embed: Embedder | None = None
) -> np.ndarray:
    """A score from 0 to 1 for each of `hypotheses`, which come best first. Those past `MAX_COMPARED_COUNT` get 0."""
    compared = hypotheses[:MAX_COMPARED_COUNT]
    if embed:
        similarity = compute_cosine_similarities(embed(compared))
    else:
        similarity, _ = compute_ngram_similarities([one.tokens for one in compared], _MAX_NGRAM_ORDER)
    scores = compute_expected_similarities(compared, similarity, _PROBABILITY_POWER)
    factors = [_TRUNCATION_FACTOR if len(one.tokens) >= max_new_tokens else 1 for one in compared]
    return np.pad(scores * factors, (0, len(hypotheses) - len(compared)))
