"""Pairwise similarity of hypotheses, by their token n-grams or by sentence embeddings."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Protocol

import numpy as np

#: At most this many hypotheses are compared, which bounds the time and memory of a selection.
MAX_COMPARED_COUNT = 512

#: Hypotheses → their embeddings [hypotheses, dimensions].
type Embedder = Callable[[Sequence[Any]], np.ndarray]


class ScoredSequence(Protocol):
    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def log_probability(self) -> float: ...


def compute_expected_similarities(
    rows: Sequence[ScoredSequence], similarity: np.ndarray, probability_power: float
) -> np.ndarray:
    """Each row's mean `similarity` to all `rows`, which weigh their probability to the `probability_power`."""
    log_probs = np.array([row.log_probability for row in rows])
    return np.average(similarity, axis=1, weights=np.exp(probability_power * (log_probs - log_probs.max())))


def compute_cosine_similarities(vectors: np.ndarray) -> np.ndarray:
    """The cosine similarity of each pair [rows, rows], clipped to [0, 1]. A zero vector is similar to nothing."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors = vectors / np.where(norms > 0, norms, 1)
    return np.clip(vectors @ vectors.T, 0, 1)


def compute_ngram_similarities(sequences: list[Sequence[int]], max_order: int) -> tuple[np.ndarray, np.ndarray]:
    """The similarity of each pair [rows, rows], and each row's fraction of duplicate highest-order n-grams [rows].

    Similarity is Dice's coefficient of two sets of n-grams, averaged over the orders that either row has.
    """
    size = len(sequences)
    lengths = np.array([len(sequence) for sequence in sequences])
    tokens = np.fromiter(chain.from_iterable(sequences), np.int64)  # all rows, end to end
    sequence_indices = np.arange(size).repeat(lengths)
    ends = lengths.cumsum()[sequence_indices]
    # Where each n-gram starts, and a number that is the same for equal n-grams [n-grams].
    starts, ngrams = np.arange(len(tokens)), np.zeros_like(tokens)
    total, orders = np.zeros((size, size)), np.zeros((size, size))
    for last in range(max_order):
        fits = starts + last < ends[starts]
        starts = starts[fits]
        _, ngrams = np.unique(ngrams[fits] * (tokens.max() + 1) + tokens[starts + last], return_inverse=True)
        shared, distinct_counts = _count_shared_ngrams(ngrams, sequence_indices[starts], size)
        pair_totals = distinct_counts[:, None] + distinct_counts
        total += 2 * shared / np.maximum(pair_totals, 1)
        orders += pair_totals > 0
    longest = np.maximum(lengths - max_order + 1, 0)
    return total / orders, (longest - distinct_counts) / np.maximum(longest, 1)


def _count_shared_ngrams(ngrams: np.ndarray, sequence_indices: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """How many distinct n-grams each pair of rows has in common [rows, rows], and each row has [rows]."""
    pairs = np.sort(ngrams * size + sequence_indices)  # with the next line, several times as fast as `np.unique`
    ngrams, sequence_indices = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], size)
    distinct_counts = np.bincount(sequence_indices, minlength=size)
    # Most n-grams are in one row only, and need no column.
    common = np.bincount(ngrams) > 1
    kept = common[ngrams]
    incidence = np.zeros((size, common.sum()), np.float32)
    incidence[sequence_indices[kept], (common.cumsum() - 1)[ngrams[kept]]] = 1
    shared = incidence @ incidence.T
    np.fill_diagonal(shared, distinct_counts)
    return shared, distinct_counts
