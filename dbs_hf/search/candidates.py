"""Each group's top-k candidates, with k widened until the selection is exact.

Penalties are never negative. So if a group's last selected candidate beats the best unpenalised candidate outside
the top-k, selecting from the full vocabulary would give the same result.
"""

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from dbs_hf.diversity.vectorized import get_vectorized_diversity
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.state import BeamCandidates, BeamStep, StepInput
from dbs_hf.search.stopping import StopChecker
from dbs_hf.search.topk import TopKRequest, TopKResult, compute_offsets, is_host, validate_scores

#: The limit on the margin by which k exceeds a group's size, until a step proves it too small.
_MAX_INITIAL_MARGIN = 256


def get_topk_indices(scores: np.ndarray, top_k: int) -> np.ndarray:
    """The indices of the `top_k` highest scores along the last axis, highest first. Ties go to the lower index."""
    if top_k == 1:
        return scores.argmax(-1, keepdims=True)
    if scores.size > 1024 and scores.shape[-1] > 4 * top_k:  # mask the rest, since equal values sort in linear time
        scores = np.where(scores < np.partition(scores, -top_k)[..., -top_k, None], -np.inf, scores)
    return (-scores).argsort(-1, kind="stable")[..., :top_k]


class TopKCandidates:
    """The candidates [groups, batch_size, top_k] of the bucket whose flat slots are `slots`."""

    def __init__(self, slots: np.ndarray, step: StepInput, topk: TopKResult, stop_checker: StopChecker) -> None:
        group_count, batch_size, self.group_size = slots.shape
        shape, top_k = (group_count, batch_size, -1), topk.scores.shape[1]
        first_group = int(step.layout.group_indices[slots[0, 0, 0]])
        self.group_indices = range(first_group, first_group + group_count)
        self.slots = slots
        self.parents = step.beams
        self.beam_indices = slots[:, :, :1] + topk.member_indices.reshape(shape)
        self.token_ids = topk.token_ids.reshape(shape)
        self.log_probs = topk.log_probs
        #: The scores before this step's penalty, relative to the group's best beam.
        self.scores = topk.scores.reshape(shape)
        self.upper_bound = topk.upper_bound.reshape(shape)
        self.stop_mask = stop_checker.get_stop_mask(step.beams, self.beam_indices, self.token_ids)
        #: [groups, batch_size, 1]: the flat index of each pool's first candidate.
        self.pool_starts = np.arange(0, self.scores.size, top_k).reshape(shape)

    def get_active_groups(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The index, scores and stop mask of each group that has an open beam for some input."""
        is_active = self.parents.nodes.take(self.slots[:, :, 0]).max(1).tolist()  # NULL_NODE is 0
        return compress(zip(self.group_indices, self.scores, self.stop_mask, strict=True), is_active)

    def flatten_feasible(self, indices: np.ndarray, objective: np.ndarray) -> np.ndarray:
        """One group's `indices` as flat indices into its `objective` [batch_size, top_k], without those at −inf."""
        flat_indices = indices + self.pool_starts[0]
        return flat_indices[objective.take(flat_indices) > -np.inf]

    def stack_selections(self, selected: dict[int, tuple[np.ndarray, np.ndarray]]) -> BucketSelection:
        """Stack the (objective, indices) that `selected` has for each active group."""
        inactive = np.full(self.scores.shape[1:], -np.inf), np.zeros(self.slots.shape[1:], np.int64)
        objectives, indices = zip(*[selected.get(group, inactive) for group in self.group_indices], strict=True)
        return BucketSelection(self, np.array(objectives), np.array(indices) + self.pool_starts)


class BucketSelection(NamedTuple):
    """What the groups of one bucket selected."""

    candidates: TopKCandidates
    #: [groups, batch_size, top_k]: the penalised scores.
    objective: np.ndarray
    #: [groups, batch_size, group_size]: the flat indices of the best candidates that do not end, best first.
    indices: np.ndarray

    def is_exact(self, max_candidate_count: int) -> bool:
        """Whether no candidate outside the top-k could have been selected, or `max_candidate_count` of them end."""
        last, bound, stop_mask = self.indices[:, :, -1:], self.candidates.upper_bound, self.candidates.stop_mask
        exact = (self.objective.take(last) + stop_mask.take(last) > bound) | (bound == -np.inf)
        return bool(exact.all() or (exact | ((stop_mask < 0).sum(2, keepdims=True) >= max_candidate_count)).all())

    def get_selected(self) -> tuple[BeamCandidates, np.ndarray]:
        """The selected candidates, and their destination slots."""
        feasible = self.objective.take(self.indices) + self.candidates.stop_mask.take(self.indices) > -np.inf
        return self._gather_candidates(self.indices[feasible]), self.candidates.slots[feasible]

    def get_finished(self) -> tuple[BeamCandidates, np.ndarray] | None:
        """The candidates that end and rank within their group's size, and whether each ranks first."""
        indices = get_topk_indices(self.objective, self.candidates.group_size) + self.candidates.pool_starts
        objective = self.objective.take(indices)
        validate_scores(objective)
        finished = ((self.candidates.stop_mask.take(indices) < 0) & (objective > -np.inf)).nonzero()
        return (self._gather_candidates(indices[finished]), finished[2] == 0) if len(finished[2]) else None

    def get_open_candidates(self, beam_indices: np.ndarray) -> BeamCandidates:
        """All feasible candidates that are not known to end, in the groups that contain `beam_indices`."""
        in_group = np.isin(self.candidates.slots, beam_indices).any(2, keepdims=True)
        is_open = self.objective + self.candidates.stop_mask > -np.inf
        return self._gather_candidates(np.flatnonzero(in_group & is_open))

    def _gather_candidates(self, indices: np.ndarray) -> BeamCandidates:
        candidates = self.candidates
        beam_indices, log_probs = candidates.beam_indices.take(indices), candidates.log_probs.take(indices)
        penalties = candidates.scores.take(indices) - self.objective.take(indices)
        scores = candidates.parents.scores.take(beam_indices) + log_probs - penalties
        return BeamCandidates(beam_indices, candidates.token_ids.take(indices), log_probs, scores)


class CandidateSelector:
    """Chooses k for each bucket and adapts it from step to step. k affects speed only, never the result."""

    def __init__(self, stop_checker: StopChecker, vocab_size: int, device: torch.device, config: SearchConfig) -> None:
        self._stop_checker = stop_checker
        self._vocab_size = vocab_size
        self._config = config
        self._is_host = is_host(device)
        # Hamming penalises at most one token per beam of the earlier groups, so this margin always suffices for it.
        earlier_beam_count = config.num_beams - config.group_sizes[-1] if config.diversity_penalty else 0
        margin = min(earlier_beam_count + stop_checker.eos_token_count + 2, _MAX_INITIAL_MARGIN)
        # On a CPU a large k is the main cost, and on an accelerator a second transfer or another graph is.
        function = get_vectorized_diversity(config.diversity)
        self._min_margin = min(margin, function.typical_top_k if function else 32) if self._is_host else margin
        #: By group size: k is 2 × (group size − 1) plus this margin.
        self._margins = dict.fromkeys(config.group_sizes, margin)
        #: The group sizes whose margin grew at this step.
        self._widened: set[int] = set()

    def build_requests(self, step: StepInput) -> list[TopKRequest]:
        """One request per bucket, with one pool per group and input."""
        return [self._build_request(slots.reshape(-1, slots.shape[2]), step) for slots in step.layout.buckets]

    def build_candidates(self, step: StepInput, results: list[TopKResult]) -> list[TopKCandidates]:
        pairs = zip(step.layout.buckets, results, strict=True)
        buckets = [TopKCandidates(slots, step, result, self._stop_checker) for slots, result in pairs]
        if validator := self._config.validator:
            for bucket in buckets:
                is_redundant = validator.find_redundant(step.beams.nodes.take(bucket.beam_indices), bucket.token_ids)
                bucket.scores = np.where(is_redundant, -np.inf, bucket.scores)
        return buckets

    def widen_if_inexact(self, selections: list[BucketSelection]) -> bool:
        """Increase k for each bucket whose selection may be inexact. Return whether there was one."""
        if self._config.plain_beams:
            return False
        max_count = self._stop_checker.max_candidate_count
        sizes = [selection.candidates.group_size for selection in selections if not selection.is_exact(max_count)]
        for size in sizes:
            self._margins[size] = 4 * self._margins[size] + size - 1
        self._widened.update(sizes)
        return bool(sizes)

    def confirm_selections(self, step: StepInput, selections: list[BucketSelection]) -> BeamStep | None:
        """Return the step's result, or None if a selected candidate is redundant or a stopping criterion ends it."""
        selected, slots = _concatenate_parts([selection.get_selected() for selection in selections])
        # Samples that may repeat are not pruned: one whose every token is redundant would become a padding row.
        if (validator := self._config.validator) and (self._config.seed is None or self._config.replaces_duplicates):
            nodes = step.beams.nodes.take(selected.beam_indices)
            if validator.evaluate_candidates(nodes, selected.token_ids, selected.log_probs):
                return None
        if len(stopped := self._stop_checker.evaluate_criteria(step.beams, selected.beam_indices, selected.token_ids)):
            others = BeamCandidates.concatenate([selection.get_open_candidates(stopped) for selection in selections])
            self._stop_checker.evaluate_criteria(step.beams, others.beam_indices, others.token_ids)
            return None

        # At the first step all groups extend the same prefix, so its margin does not predict the later ones.
        for size, margin in self._margins.items():
            decayed = margin if size in self._widened or not self._is_host else 3 * margin // 4
            self._margins[size] = max(self._min_margin, decayed if step.beams.length else 0)
        self._widened.clear()
        finished = [part for selection in selections if (part := selection.get_finished())]
        return BeamStep(selected, slots, *_concatenate_parts(finished)) if finished else BeamStep(selected, slots)

    def _build_request(self, pools: np.ndarray, step: StepInput) -> TopKRequest:
        config, layout, beams, group_size = self._config, step.layout, step.beams, pools.shape[1]
        if config.plain_beams:  # Transformers considers exactly this many candidates
            top_k = max(2, 1 + self._stop_checker.eos_token_count) * group_size
        else:
            top_k = 2 * (group_size - 1) + self._margins[group_size]
        rng_counters = None
        if config.seed is not None:  # each (time step, input, beam) has its own range of counters
            batch_indices, slots = np.divmod(pools, layout.num_slots)
            scopes = step.lengths.take(layout.group_indices.take(pools)) * len(beams.nodes) + batch_indices
            rng_counters = config.seed + (scopes * config.num_beams + layout.slot_offset + slots) * self._vocab_size
        return TopKRequest(beams.nodes.take(pools), compute_offsets(beams.scores.take(pools)), top_k, rng_counters)


def _concatenate_parts(parts: list[tuple[BeamCandidates, np.ndarray]]) -> tuple[BeamCandidates, np.ndarray]:
    if len(parts) == 1:
        return parts[0]
    return BeamCandidates.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])
