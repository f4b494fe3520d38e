"""Reference-free diversity metrics of the hypotheses within an n-best list."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from statistics import fmean

from dbs_hf.evaluation.metrics.sacre import compute_sentence_bleu
from dbs_hf.evaluation.metrics.scorer import TextLists
from dbs_hf.evaluation.metrics.statistic import Statistic
from dbs_hf.evaluation.metrics.words import MAX_ORDER, NGram, count_ngrams, tokenize_words

DIVERSITY_COLUMNS = (*(f"distinct_{n}" for n in range(1, MAX_ORDER + 1)), "self_bleu", "unique_share", "length")


def compute_diversity_columns(candidates: TextLists) -> dict[str, Statistic]:
    """Compute each of `DIVERSITY_COLUMNS` per n-best list, and average over the lists."""
    columns = zip(*map(_measure_list, candidates), strict=True)
    return {name: Statistic.mean(values) for name, values in zip(DIVERSITY_COLUMNS, columns, strict=True)}


def _measure_list(texts: Sequence[str]) -> list[float]:
    tokens = [tokenize_words(text) for text in texts]
    lengths = [len(sentence) for sentence in tokens]
    counts = [count_ngrams(sentence) for sentence in tokens]
    # As in the paper, every order is normalized by the word count, so that long outputs have no advantage.
    distinct = [len(set().union(*order)) / max(1, sum(lengths)) for order in zip(*counts, strict=True)]
    unique_share = len({text.strip() for text in texts}) / len(texts)
    return [*distinct, _compute_self_bleu(counts, lengths), unique_share, fmean(lengths)]


def _compute_self_bleu(counts: list[list[Counter[NGram]]], lengths: list[int]) -> float:
    """Return the mean sentence BLEU of each hypothesis against all the others (Zhu et al., 2018)."""
    if len(counts) < 2:
        return math.nan
    # Clipping by the largest count in the other hypotheses equals clipping by the second largest count in all.
    occurrences: dict[NGram, list[int]] = defaultdict(lambda: [0])
    for order in chain(*counts):
        for ngram, count in order.items():
            occurrences[ngram].append(count)
    clip_counts = {ngram: sorted(values)[-2] for ngram, values in occurrences.items()}

    length_counts = Counter(lengths)
    scores = []
    for sentence, length in zip(counts, lengths, strict=True):
        matches = [sum(min(count, clip_counts[ngram]) for ngram, count in order.items()) for order in sentence]
        other_lengths = (other for other, frequency in length_counts.items() if other != length or frequency > 1)
        _, closest_length = min((abs(other - length), other) for other in other_lengths)
        scores.append(compute_sentence_bleu(matches, [order.total() for order in sentence], length, closest_length))
    return fmean(scores)
