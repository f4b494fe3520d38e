"""Adapts a diversity function, vectorized or user-defined, to one step's candidates."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from dbs_hf.diversity import Picks, Tokens
from dbs_hf.diversity.vectorized import NO_TOKEN, CandidateBatch, PenaltyState, get_vectorized_diversity
from dbs_hf.errors import UsageError
from dbs_hf.search.candidates import TopKCandidates
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.state import BeamCandidates, StepInput


def create_penalty_state(
    buckets: list[TopKCandidates], step: StepInput, config: SearchConfig, vocab_size: int
) -> PenaltyState:
    if config.num_beam_groups == 1 or not config.diversity_penalty:
        return _ZeroPenaltyState()
    state: PenaltyState
    if function := get_vectorized_diversity(config.diversity):
        beam_indices, token_ids = [bucket.beam_indices for bucket in buckets], [bucket.token_ids for bucket in buckets]
        prefixes, group_indices = step.beams.flat_token_ids, step.layout.group_indices
        batch = CandidateBatch(beam_indices, token_ids, prefixes, step.scope_ids, group_indices, vocab_size)
        previous = step.previously_selected
        state = function.create_fixed_state(batch, *previous) if previous else function.create_penalty_state(batch)
    else:
        state = _CallbackPenaltyState(buckets, step, config)
    if not (validator := config.validator):
        return state
    is_forced = (validator.find_forced(step.beams.nodes.take(b.beam_indices), b.token_ids) for b in buckets)
    return _ExemptingPenaltyState(state, list(chain(*is_forced)))


def create_shared_penalty_state(
    candidates: BeamCandidates, step: StepInput, config: SearchConfig, vocab_size: int
) -> PenaltyState:
    """For groups that all select from the same `candidates` [batch_size, count]."""
    if config.num_beam_groups == 1 or not config.diversity_penalty:
        return _ZeroPenaltyState()
    shape = config.num_beam_groups, *candidates.scores.shape
    beam_indices, token_ids, _, scores = (np.broadcast_to(field, shape) for field in candidates)
    if not (function := get_vectorized_diversity(config.diversity)):
        bucket = _SharedBucket(beam_indices, beam_indices, token_ids, scores, np.zeros(shape), shape[2])
        return _CallbackPenaltyState([bucket], step, config)
    # A beam's prefix counts against the contexts of later groups only, so each beam also appears in a later group.
    prefixes, scope_ids = np.tile(step.beams.flat_token_ids, (2, 1)), np.tile(step.scope_ids, 2)
    group_indices = np.arange(2).repeat(len(step.scope_ids))
    batch = CandidateBatch([beam_indices], [token_ids], prefixes, scope_ids, group_indices, vocab_size)
    return function.create_penalty_state(batch)


class _SharedBucket(NamedTuple):
    """The fields of `TopKCandidates` that a callback needs. With a `group_size` of all candidates, it skips none."""

    slots: np.ndarray
    beam_indices: np.ndarray
    token_ids: np.ndarray
    scores: np.ndarray
    stop_mask: np.ndarray
    group_size: int


class _ExemptingPenaltyState(NamedTuple):
    state: PenaltyState
    #: Per group [batch_size, top_k].
    is_exempt: list[np.ndarray]

    def compute_penalties(self, group: int) -> np.ndarray:
        return np.where(self.is_exempt[group], 0, self.state.compute_penalties(group))

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        self.state.add_selected(group, indices)


class _ZeroPenaltyState:
    def compute_penalties(self, group: int) -> np.ndarray:
        return np.zeros(1, np.float32)

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        pass


class _CallbackPenaltyState:
    """Calls a user's `penalty` on the candidates in descending order of score, while they can still be selected.

    The remaining candidates get 0, since they lose even without a penalty.
    """

    def __init__(
        self, buckets: Sequence[TopKCandidates | _SharedBucket], step: StepInput, config: SearchConfig
    ) -> None:
        self._function, self._penalty_weight = config.diversity, config.diversity_penalty
        self._groups = [(bucket, index) for bucket in buckets for index in range(len(bucket.slots))]
        self._scope_ids = step.scope_ids.tolist()
        self._prefixes = _strip_padding(step.beams.flat_token_ids)
        self._picks: defaultdict[int, Picks] = defaultdict(Picks)
        if step.previously_selected is not None:
            sequences, scope_ids = step.previously_selected
            for sequence, scope_id in zip(_strip_padding(sequences), scope_ids.tolist(), strict=True):
                self._picks[scope_id].add(sequence)

    def compute_penalties(self, group: int) -> np.ndarray:
        bucket, index = self._groups[group]
        scores = bucket.scores[index]
        penalties = np.zeros(scores.shape)
        for row, order in enumerate((-scores).argsort(kind="stable")):
            picks = self._picks.get(self._scope_ids[bucket.slots[index, row, 0]])
            # A min-heap of the best `group_size` penalised scores so far, among the candidates that do not end.
            heap, start = [-math.inf] * bucket.group_size, 0
            while picks and start < len(order) and -math.inf < scores[row, order[start]] >= heap[0]:
                columns = order[start : 2 * start + bucket.group_size + 2]
                columns, start = columns[scores[row, columns] > -math.inf], start + len(columns)
                cells = index, row, columns
                values = self._call_penalty(bucket.beam_indices[cells], bucket.token_ids[cells].tolist(), picks)
                penalties[row, columns] = values
                for score in (bucket.scores[cells] + bucket.stop_mask[cells] - self._penalty_weight * values).tolist():
                    heapq.heappushpop(heap, score)
        return penalties

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        bucket, index = self._groups[group]
        beam_indices, token_ids = bucket.beam_indices[index].take(indices), bucket.token_ids[index].take(indices)
        for beam, token_id in zip(beam_indices.tolist(), token_ids.tolist(), strict=True):
            self._picks[self._scope_ids[beam]].add((*self._prefixes[beam], token_id))

    def _call_penalty(self, beam_indices: np.ndarray, token_ids: list[int], picks: Picks) -> np.ndarray:
        name = type(self._function).__name__
        indices_by_beam = defaultdict(list)
        for index, beam in enumerate(beam_indices.tolist()):
            indices_by_beam[beam].append(index)
        penalties = np.empty(len(token_ids))
        for beam, indices in indices_by_beam.items():
            values = self._function.penalty(self._prefixes[beam], [token_ids[index] for index in indices], picks)
            if len(values) != len(indices):
                raise UsageError(f"{name}.penalty returned {len(values)} values for {len(indices)} tokens")
            for index, value in zip(indices, map(float, values), strict=True):
                if not 0 <= value < math.inf:
                    raise UsageError(f"{name}.penalty must return finite values of at least 0, but returned {value}")
                penalties[index] = value
        return penalties


def _strip_padding(token_ids: np.ndarray) -> list[Tokens]:
    pad_counts = (token_ids == NO_TOKEN).sum(1).tolist()
    return [tuple(row[pad_count:]) for row, pad_count in zip(token_ids.tolist(), pad_counts, strict=True)]
