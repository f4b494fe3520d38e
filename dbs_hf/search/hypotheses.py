"""Finished hypotheses: their deduplication keys, each group's best ones, and when a group is done."""

import heapq
from collections import defaultdict
from collections.abc import Hashable
from itertools import count
from typing import NamedTuple

import numpy as np

from dbs_hf.diversity import Tokens
from dbs_hf.errors import UsageError
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.state import BeamCandidates, BeamState, BeamStep, PrefixTree, StepInput, encode_edges

#: The key of every hypothesis that has only special tokens or whitespace.
BLANK_KEY = sentinel("BLANK_KEY")


class Hypothesis(NamedTuple):
    batch_index: int
    token_ids: Tokens
    #: The cumulative log-probability, with no diversity or length penalty.
    log_prob: float
    #: The node of all its tokens but the last.
    parent_id: int
    #: Hypotheses with equal keys are duplicates.
    key: Hashable
    #: Whether the length limit ended it where a grammar allows more. It then ranks after all complete ones.
    is_truncated: bool = False


class HypothesisInsertion(NamedTuple):
    hypothesis: Hypothesis
    #: What the group's full heap evicted, which may be `hypothesis` itself.
    evicted: Hypothesis | None


class HypothesisBuilder:
    def __init__(self, tree: PrefixTree, config: SearchConfig) -> None:
        self._tree = tree
        self._config = config

    def select_valid(self, parents: BeamState, candidates: BeamCandidates) -> BeamCandidates:
        """Drop the candidates that a limit or a stopping criterion ends before they satisfy the grammar."""
        if not (validator := self._config.validator):
            return candidates
        nodes, token_ids = parents.nodes.take(candidates.beam_indices).tolist(), candidates.token_ids.tolist()
        return candidates.select(np.fromiter(map(validator.is_valid, nodes, token_ids, strict=True), bool))

    def build_hypotheses(self, parents: BeamState, candidates: BeamCandidates, lengths: list[int]) -> list[Hypothesis]:
        """One hypothesis per candidate. Equal candidates share an object, so that its key is computed once."""
        nodes = parents.nodes.take(candidates.beam_indices)
        columns = (
            encode_edges(nodes, candidates.token_ids),
            candidates.beam_indices // parents.nodes.shape[1],
            parents.build_sequences(candidates.beam_indices, candidates.token_ids),
            self._tree.log_probs.take(nodes) + candidates.log_probs,
            nodes,
        )
        hypotheses, cache, validator = [], {}, self._config.validator
        for edge, index, row, log_prob, node, length in zip(*[part.tolist() for part in columns], lengths, strict=True):
            if edge not in cache:
                token_ids = tuple(row[-length:])
                at_limit = length == self._config.max_new_tokens
                is_truncated = bool(validator and at_limit and validator.could_continue(node, token_ids[-1]))
                cache[edge] = Hypothesis(index, token_ids, log_prob, node, self._compute_key(token_ids), is_truncated)
            hypotheses.append(cache[edge])
        return hypotheses

    def _compute_key(self, token_ids: Tokens) -> Hashable:
        config = self._config
        if not config.replaces_duplicates:
            return None
        if config.decode_tokens is None:
            special = config.special_token_ids
            content = token_ids if special.isdisjoint(token_ids) else tuple([t for t in token_ids if t not in special])
            return content or BLANK_KEY
        text = config.decode_tokens(token_ids)
        if not text.replace(config.unknown_token, "").strip():
            return BLANK_KEY
        text = config.validator.normalize_text(text) if config.validator else text
        key = config.unique_by(text) if config.unique_by else text
        try:
            hash(key)
        except TypeError as error:
            raise UsageError(f"`unique_by` must return a hashable key, but returned {key!r}") from error
        return key


class BeamHypotheses:
    """Each group's best finished hypotheses, as many as it has beams, by length-normalised penalised score."""

    def __init__(self, batch_size: int, builder: HypothesisBuilder, config: SearchConfig) -> None:
        self._builder = builder
        self._config = config
        self._group_sizes = config.group_sizes
        #: By (batch index, group id): a min-heap of (score, −insertion order, hypothesis).
        self._heaps: defaultdict[tuple[int, int], list[tuple[float, int, Hypothesis]]] = defaultdict(list)
        self._tiebreakers = count(0, -1)
        #: [batch_size, G]: the worst score of each full heap, and −inf for the others.
        self._worst_scores = np.full((batch_size, config.num_beam_groups), -np.inf)
        self._done = np.zeros(self._worst_scores.shape, bool)
        self._has_full_heap = False

    def get_group_hypotheses(self, batch_index: int) -> list[list[Hypothesis]]:
        """Each group's hypotheses, best first."""
        heaps = [self._heaps.get((batch_index, group), ()) for group in range(len(self._group_sizes))]
        return [[entry[2] for entry in sorted(heap, reverse=True)] for heap in heaps]

    def finalize(
        self, step: StepInput, beam_step: BeamStep, final_length: int
    ) -> tuple[BeamStep, list[HypothesisInsertion]]:
        """Store the candidates that finish. Return the selected candidates that continue, and the insertions."""
        insertions = self._insert_candidates(step, beam_step.finished) if beam_step.finished else []
        layout, is_final = step.layout, step.lengths[0] >= final_length
        # At the length limit, Transformers 5 finalizes all of its best candidates at once.
        if self._has_full_heap and not (self._config.plain_beams and is_final):
            done = self._done[:, layout.group_ids.start : layout.group_ids.stop]
            done |= self._find_done_groups(step, beam_step)
            batch_indices = layout.batch_indices.take(beam_step.slots)
            if not self._config.keep_done_inputs or done[batch_indices].all():
                beam_step = beam_step.filter_selected(~done[batch_indices, layout.group_indices.take(beam_step.slots)])
        if is_final:  # the open beams of unfinished groups become hypotheses
            at_limit = step.lengths.take(layout.group_indices.take(beam_step.slots)) >= final_length
            insertions += self._insert_candidates(step, beam_step.selected.select(at_limit))
            beam_step = beam_step.filter_selected(~at_limit)
        return beam_step, insertions

    def _insert_candidates(self, step: StepInput, candidates: BeamCandidates) -> list[HypothesisInsertion]:
        if self._config.keep_done_inputs:
            candidates = candidates.select(~self._done[step.layout.batch_indices.take(candidates.beam_indices), 0])
        candidates = self._builder.select_valid(step.beams, candidates)
        group_indices = step.layout.group_indices.take(candidates.beam_indices)
        lengths, group_ids = step.lengths.take(group_indices), group_indices + step.layout.group_ids.start
        hypotheses = self._builder.build_hypotheses(step.beams, candidates, lengths.tolist())
        scores = self._config.apply_length_penalty(candidates.scores, lengths).tolist()
        insertions = []
        for hypothesis, group, score in zip(hypotheses, group_ids.tolist(), scores, strict=True):
            heap, capacity = self._heaps[hypothesis.batch_index, group], self._group_sizes[group]
            push = heapq.heappush if len(heap) < capacity else heapq.heappushpop
            evicted = push(heap, (score, next(self._tiebreakers), hypothesis))
            insertions.append(HypothesisInsertion(hypothesis, evicted and evicted[2]))
            if len(heap) == capacity:
                self._worst_scores[hypothesis.batch_index, group], self._has_full_heap = heap[0][0], True
        return insertions

    def _find_done_groups(self, step: StepInput, beam_step: BeamStep) -> np.ndarray:
        """[batch_size, groups]: whether a group has a full heap that its beams are not expected to improve."""
        config, layout = self._config, step.layout
        worst = self._worst_scores[:, layout.group_ids.start : layout.group_ids.stop]
        if config.early_stopping is True:
            return worst > -np.inf
        best = np.full(step.beams.nodes.shape, -np.inf)
        best.put(beam_step.slots, beam_step.selected.scores)
        best = best[:, layout.first_slots]
        # Transformers 5 compares with the best open beam. Its group search used the best candidate, finished or not.
        if beam_step.finished and not config.plain_beams:
            beams = beam_step.finished.beam_indices[beam_step.finished_is_best]
            scores = beam_step.finished.scores[beam_step.finished_is_best]
            best[layout.batch_indices.take(beams), layout.group_indices.take(beams)] = scores
        uses_max_length = config.early_stopping == "never" and config.length_penalty > 0
        best = config.apply_length_penalty(best, config.max_new_tokens if uses_max_length else step.lengths)
        return (worst > -np.inf) & (worst >= best)
