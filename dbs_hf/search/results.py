"""Builds each input's n-best list from its finished hypotheses."""

from collections.abc import Callable, Hashable
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from dbs_hf.diversity import Tokens
from dbs_hf.errors import InputError, UsageError
from dbs_hf.search.backfill import BackfillHypotheses
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.hypotheses import BLANK_KEY, Hypothesis
from dbs_hf.search.state import NULL_NODE, PrefixTree

#: The group id of a hypothesis that a backfill beam found.
BACKFILL_GROUP_ID = -1


class RankedHypothesis(NamedTuple):
    """One returned sequence, as a `Trace` lists it.

    Attributes:
        tokens: The generated tokens, without the prompt.
        score: `log_probability` / length ** length_penalty.
        group: The group that found it, or −1 for a backfill beam.
        log_probability: The cumulative log-probability, with no diversity or length penalty.

    Example:
        >>> best = output.traces[0].results[0]
        >>> print(best.group, best.score, tokenizer.decode(best.tokens))
    """

    tokens: Tokens
    score: float
    group: int
    log_probability: float


class SearchOutput(NamedTuple):
    """Each input's n-best list, and the same as arrays [all sequences, max_length], right-padded with −1."""

    results: list[list[RankedHypothesis]]
    tokens: np.ndarray
    #: Which of its input's B rows scored each token.
    beam_indices: np.ndarray
    #: The node of the prefix before each token, and NULL_NODE in padding.
    prefix_nodes: np.ndarray
    #: With `rerank`, the score of each sequence.
    rerank_scores: list[float] | None = None
    #: With `output_token_logprobs`, the model's log-probability of each token, and 0 in padding.
    token_logprobs: np.ndarray | None = None
    #: With `output_trace`, a `Trace` for each input.
    traces: list[Any] | None = None


class _Entry(NamedTuple):
    ranked: RankedHypothesis
    hypothesis: Hypothesis
    rerank_score: float = 0.0


def build_search_output(
    get_group_hypotheses: Callable[[int], list[list[Hypothesis]]],
    backfill: list[BackfillHypotheses],
    tree: PrefixTree,
    config: SearchConfig,
) -> SearchOutput:
    lists = [_build_nbest(get_group_hypotheses(index), store, config) for index, store in enumerate(backfill)]
    if empty := [index for index, entries in enumerate(lists) if not entries]:
        raise _build_empty_list_error(empty, config)
    lists = [_select_entries(index, entries, config) for index, entries in enumerate(lists)]

    hypotheses = [entry.hypothesis for entries in lists for entry in entries]
    lengths = np.array([len(hypothesis.token_ids) for hypothesis in hypotheses])
    paths = tree.get_paths(np.array([hypothesis.parent_id for hypothesis in hypotheses]))
    token_ids, beam_indices = np.full(paths.shape, -1), tree.compute_beam_indices().take(paths)
    token_ids[:, :-1] = tree.records[:, 1][paths[:, 1:]]
    token_ids[np.arange(len(paths)), lengths - 1] = [hypothesis.token_ids[-1] for hypothesis in hypotheses]
    token_ids[paths == NULL_NODE] = beam_indices[paths == NULL_NODE] = -1
    results = [[_remove_bonus(entry, config) for entry in entries] for entries in lists]
    scores = [entry.rerank_score for entries in lists for entry in entries] if config.compute_rerank_scores else None
    return SearchOutput(results, token_ids, beam_indices, paths, scores)


def _build_empty_list_error(batch_indices: list[int], config: SearchConfig) -> UsageError:
    if constraint := config.validator or config.progress_tracker:
        return InputError(
            batch_indices[0],
            f"no sequence satisfies `{constraint.option}` within `max_new_tokens` ({config.max_new_tokens}). "
            "Raise that limit, and check any logits processors and stopping criteria.",
        )
    return UsageError(
        f"No sequence is allowed for input {', '.join(map(str, batch_indices))} (counting from 0): every beam reached "
        "a prefix with no allowed next token. Check the constraints and logits processors."
    )


def _remove_bonus(entry: _Entry, config: SearchConfig) -> RankedHypothesis:
    ranked = entry.ranked
    if config.compute_bonus is None:
        return ranked
    log_prob = ranked.log_probability - config.compute_bonus(entry.hypothesis.batch_index, ranked.tokens)
    return ranked._replace(score=config.apply_length_penalty(log_prob, len(ranked.tokens)), log_probability=log_prob)


def _select_entries(batch_index: int, entries: list[_Entry], config: SearchConfig) -> list[_Entry]:
    """Reduce one input's `entries` to `num_return_sequences`, by rerank score or for coverage."""
    count = config.num_return_sequences
    non_blank = [entry for entry in entries if entry.hypothesis.key is not BLANK_KEY]
    if len(non_blank) >= count:  # a blank is dissimilar to the rest, but useless
        entries = non_blank
    complete = [entry for entry in entries if not entry.hypothesis.is_truncated]
    if 0 < len(complete) < len(entries):  # truncated ones only fill the ranks that remain
        truncated = [entry for entry in entries if entry.hypothesis.is_truncated]
        selected = _select_entries(batch_index, complete, config)
        return (selected + (_select_entries(batch_index, truncated, config) if len(selected) < count else []))[:count]
    hypotheses = [entry.ranked for entry in entries]
    if config.compute_rerank_scores:
        scores = config.compute_rerank_scores(batch_index, hypotheses)
        is_blank = [entry.hypothesis.key is BLANK_KEY and config.decode_tokens is not None for entry in entries]
        order = np.lexsort((-scores, is_blank))[:count]
        return [entries[index]._replace(rerank_score=scores[index]) for index in order]
    if config.select_outputs:
        return [entries[index] for index in sorted(config.select_outputs(hypotheses, count))]
    return entries


def _build_nbest(groups: list[list[Hypothesis]], backfill: BackfillHypotheses, config: SearchConfig) -> list[_Entry]:
    """Select up to `nbest_size` of one input's hypotheses, best first."""

    def build_entry(hypothesis: Hypothesis, group: int) -> _Entry:
        score = config.apply_length_penalty(hypothesis.log_prob, len(hypothesis.token_ids))
        return _Entry(RankedHypothesis(hypothesis.token_ids, score, group, hypothesis.log_prob), hypothesis)

    lists = [_sort_by_score([build_entry(h, group) for h in heap]) for group, heap in enumerate(groups) if heap]
    if config.replaces_duplicates:
        lists = _remove_duplicates(lists, round_robin=len(backfill.group_key_counts) > config.nbest_size)
    # Each group's best, then each group's second best, and so on, then the backfill hypotheses.
    entries = [entry for rank in zip_longest(*lists) for entry in _sort_by_score([entry for entry in rank if entry])]
    entries += [build_entry(hypothesis, BACKFILL_GROUP_ID) for hypothesis in backfill.get_ranked_hypotheses()]
    entries.sort(key=lambda entry: entry.hypothesis.is_truncated)
    # Length normalization can score a loop of unknown tokens or spaces highest. There is at most one blank entry.
    blank = [entry for entry in entries if entry.hypothesis.key is BLANK_KEY] if config.decode_tokens else []
    non_blank = [entry for entry in entries if entry not in blank] if blank else entries
    return (_sort_by_score(non_blank[: config.nbest_size]) + blank)[: config.nbest_size]


def _sort_by_score(entries: list[_Entry]) -> list[_Entry]:
    return entries if len(entries) < 2 else sorted(entries, key=lambda entry: -entry.ranked.score)


def _remove_duplicates(lists: list[list[_Entry]], round_robin: bool) -> list[list[_Entry]]:
    """Assign each key to the first group that has it. With `round_robin` groups alternate, so that each keeps one."""
    seen: set[Hashable] = set()
    unique_lists: list[list[_Entry]] = [[] for _ in lists]
    queues = [(unique, iter(entries)) for unique, entries in zip(unique_lists, lists, strict=True)]
    while queues:
        remaining = []
        for unique, queue in queues:
            for entry in queue:
                if entry.hypothesis.key not in seen:
                    seen.add(entry.hypothesis.key)
                    unique.append(entry)
                    if round_robin:
                        remaining.append((unique, queue))
                        break
        queues = remaining
    return unique_lists
