"""Backfill beams, which find the hypotheses that replace duplicates in the n-best list."""

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from dbs_hf.search.config import SearchConfig
from dbs_hf.search.hypotheses import BLANK_KEY, Hypothesis, HypothesisBuilder, HypothesisInsertion
from dbs_hf.search.logprobs import StepLogProbs
from dbs_hf.search.state import NULL_NODE, BeamCandidates, BeamState, PrefixTree, StepInput, encode_edges
from dbs_hf.search.stopping import StopChecker
from dbs_hf.search.topk import TopKRequest, TopKResult, compute_offsets, is_host

#: An EOS candidate that ranks within this many, or within 2 × `nbest_size` if that is less, is stored even if no slot
#: is free for it now. Slots often become free only when just long sequences remain.
_MAX_EOS_RANK = 40
#: It exceeds any difference of scores, so that a truncated hypothesis never evicts a complete one.
_TRUNCATION_PENALTY = 1e9


class BackfillHypotheses:
    """One input's finished hypotheses that are in no group's heap, the best one per key.

    They rank by length-normalised score, except that length beyond `length_cap` earns nothing. Otherwise a repetition
    loop, whose tokens have probabilities near 1, would outrank every real alternative.
    """

    def __init__(self, config: SearchConfig) -> None:
        #: The length of the first hypothesis that a group finished.
        self.length_cap = config.max_new_tokens
        #: How often each key occurs in the groups' heaps.
        self.group_key_counts: dict[Hashable, int] = {}
        self._entries: dict[Hashable, tuple[float, Hypothesis]] = {}
        self._config = config

    def record_insertion(self, insertion: HypothesisInsertion) -> None:
        (hypothesis, evicted), counts = insertion, self.group_key_counts
        self.length_cap = min(self.length_cap, len(hypothesis.token_ids))
        counts[hypothesis.key] = counts.get(hypothesis.key, 0) + 1
        if evicted:
            counts[evicted.key] -= 1
            if not counts[evicted.key]:
                del counts[evicted.key]
            self.add_hypothesis(evicted)

    def add_hypothesis(self, hypothesis: Hypothesis) -> None:
        log_prob, length, normalize = hypothesis.log_prob, len(hypothesis.token_ids), self._config.apply_length_penalty
        ranking_score = min(normalize(log_prob, length), normalize(log_prob, min(length, self.length_cap)))
        ranking_score -= _TRUNCATION_PENALTY * hypothesis.is_truncated
        existing = self._entries.get(hypothesis.key)
        if existing is None or ranking_score > existing[0]:
            self._entries[hypothesis.key] = ranking_score, hypothesis
        capacity = self._config.nbest_size + 1  # enough even if one is blank
        if len(self._entries) > 2 * capacity:
            self._entries = dict(heapq.nlargest(capacity, self._entries.items(), key=lambda item: item[1][0]))

    def get_ranking_scores(self) -> list[float]:
        """The scores of the hypotheses that are neither blank nor duplicates of a group's."""
        counts = self.group_key_counts
        return [score for key, (score, _) in self._entries.items() if key is not BLANK_KEY and key not in counts]

    def get_ranked_hypotheses(self) -> list[Hypothesis]:
        """Those that duplicate no group's, best first. A blank one ranks last."""
        entries = [entry for key, entry in self._entries.items() if key not in self.group_key_counts]
        return [entry[1] for entry in sorted(entries, key=lambda entry: (entry[1].key is BLANK_KEY, -entry[0]))]


@dataclass(frozen=True)
class BackfillRequest(TopKRequest):
    """A request with one pool for each of `batch_indices`: the distinct prefixes of that input."""

    batch_indices: np.ndarray
    parents: BeamState
    #: [pools, pool_size]: flat indices into `parents`.
    beam_indices: np.ndarray


class BackfillSearch:
    """A standard beam search, without penalties, over the candidates that no group selected.

    Its beam width at each step is the number of n-best slots that the groups cannot fill with distinct sequences.
    So it is idle while they are all distinct, and a step never exceeds B rows per input.
    """

    def __init__(
        self,
        tree: PrefixTree,
        stop_checker: StopChecker,
        builder: HypothesisBuilder,
        device: torch.device,
        config: SearchConfig,
    ) -> None:
        batch_size = len(tree.roots)
        self.beams = self._empty_beams = BeamState.create_empty(batch_size, 0, 0)
        self.hypotheses = [BackfillHypotheses(config) for _ in range(batch_size)]
        self._tree = tree
        self._stop_checker = stop_checker
        self._builder = builder
        self._config = config
        self._prefetches = config.replaces_duplicates and config.nbest_size > 1 and not is_host(device)
        #: [batch_size]: the n-best slots that the groups' finished hypotheses leave.
        self._unfilled_counts = np.full(batch_size, config.nbest_size)

    def build_requests(self, step: StepInput) -> list[BackfillRequest]:
        """The requests to send with the groups'. On a CPU there is no transfer to save, so `advance` makes its own."""
        if not self._prefetches:
            return []
        return [self._build_request(step.beams, np.arange(len(self.hypotheses)), self._config.nbest_size)]

    def advance(
        self,
        beams: BeamState,
        next_beams: BeamState,
        insertions: list[HypothesisInsertion],
        log_probs: StepLogProbs,
        prefetched: Sequence[tuple[BackfillRequest, TopKResult]] = (),
    ) -> None:
        """Take the time step in which the groups went from `beams` to `next_beams`."""
        if not self._config.replaces_duplicates:
            return
        for insertion in insertions:
            store = self.hypotheses[batch_index := insertion.hypothesis.batch_index]
            store.record_insertion(insertion)
            self._unfilled_counts[batch_index] = self._config.nbest_size - len(store.group_key_counts)
        if self._are_all_distinct(next_beams):
            self.beams = self._empty_beams
            return
        free_counts = self._unfilled_counts - _mark_first_occurrences(np.sort(next_beams.nodes)).sum(1)
        batch_indices = ((free_counts > 0) & (beams.nodes.any(1) | self.beams.nodes.any(1))).nonzero()[0]
        if not len(batch_indices):
            self.beams = self._empty_beams
            return
        if prefetched:
            ((request, topk),) = prefetched
        else:
            request = self._build_request(beams, batch_indices, int(free_counts.max()))
            (topk,) = log_probs.compute_topk([request])

        # At the groups' final step their selected candidates have finished, and so are not in the tree.
        is_final = next_beams.length >= self._stop_checker.final_length
        excluded = [(one.parent_id, one.token_ids[-1]) for one, _ in insertions] if is_final else []
        arguments = request, topk, log_probs, free_counts[request.batch_indices], excluded
        selected, parents = self._select_beams(*arguments, finish_all=False), request.parents
        batch_indices = selected.beam_indices // parents.nodes.shape[1]
        if not len(batch_indices):
            self.beams = self._empty_beams
        elif is_final and self._stop_checker.stops_backfill(batch_indices, parents.build_sequences(*selected[:2])):
            self._select_beams(*arguments, finish_all=True)
            self.beams = self._empty_beams
        else:
            ranks = np.arange(len(batch_indices)) - batch_indices.searchsorted(batch_indices)
            num_slots = int(ranks.max()) + 1
            self.beams = parents.append_tokens(selected, batch_indices * num_slots + ranks, num_slots, self._tree)

    def _are_all_distinct(self, beams: BeamState) -> bool:
        """A fast check that the groups' open beams alone fill every n-best list."""
        nodes = set(beams.nodes.ravel().tolist())
        return len(nodes) == len(self.hypotheses) * self._config.num_beams and NULL_NODE not in nodes

    def _build_request(self, beams: BeamState, batch_indices: np.ndarray, free_count: int) -> BackfillRequest:
        parents = BeamState.concatenate([beams, self.beams]) if self.beams.nodes.size else beams
        beam_indices = parents.nodes[batch_indices].argsort(1) + parents.nodes.shape[1] * batch_indices[:, None]
        is_first = _mark_first_occurrences(parents.nodes.take(beam_indices))
        # A prefetched request keeps its shape from step to step, so that a graph can replay it.
        pool_size = max(is_first.sum(1).max(), self._config.num_beams if self._prefetches else 1)
        columns = (~is_first).argsort(1, kind="stable")[:, :pool_size]
        distinct = np.arange(len(batch_indices))[:, None], columns
        nodes = np.where(is_first[distinct], parents.nodes.take(beam_indices[distinct]), NULL_NODE)
        offsets = compute_offsets(self._tree.log_probs.take(nodes))
        top_k = min(2 * self._config.nbest_size + 8, 2 * free_count + _MAX_EOS_RANK)  # includes the groups' selections
        return BackfillRequest(nodes, offsets, top_k, None, batch_indices, parents, beam_indices[distinct])

    def _select_beams(
        self,
        request: BackfillRequest,
        topk: TopKResult,
        log_probs: StepLogProbs,
        free_counts: np.ndarray,
        excluded: list[tuple[int, int]],
        finish_all: bool,
    ) -> BeamCandidates:
        """Fill `free_counts` [pools] slots with the best candidates and stored hypotheses. Return the open beams."""
        rows, max_count = np.arange(len(free_counts))[:, None], self._stop_checker.max_candidate_count
        while True:
            order = rows, (-topk.scores).argsort(1, kind="stable")
            members, token_ids = (rows, topk.member_indices[order]), topk.token_ids[order]
            nodes, token_log_probs = request.nodes[members], topk.log_probs[order]
            scores = self._tree.log_probs.take(nodes) + token_log_probs
            candidates = BeamCandidates(request.beam_indices[members], token_ids, token_log_probs, scores)
            eligible = (scores > -np.inf) & ~self._tree.has_children(nodes, token_ids) & (free_counts > 0)[:, None]
            if excluded:
                eligible &= ~np.isin(encode_edges(nodes, token_ids), encode_edges(*np.array(excluded).T))
            selected, is_filled = self._assign_slots(request, candidates, eligible, free_counts, finish_all)
            if request.top_k >= max_count or (is_filled | (topk.upper_bound == -np.inf)).all():
                return candidates.select(selected)
            request = replace(request, top_k=min(4 * request.top_k, max_count))
            (topk,) = log_probs.compute_topk([request])

    def _assign_slots(
        self,
        request: BackfillRequest,
        candidates: BeamCandidates,
        eligible: np.ndarray,
        free_counts: np.ndarray,
        finish_all: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which `eligible` ones of the sorted `candidates` [pools, top_k] continue, and which pools are filled.

        A candidate that ends becomes a stored hypothesis, which takes a slot only if it is not a duplicate.
        """
        parents, checker, normalize = request.parents, self._stop_checker, self._config.apply_length_penalty
        beam_indices, token_ids, log_probs, scores = candidates
        stores = [self.hypotheses[index] for index in request.batch_indices.tolist()]
        length = parents.length + 1
        capped_lengths = np.array([[min(store.length_cap, length)] for store in stores])
        ranking_scores = np.minimum(normalize(scores, length), normalize(scores, capped_lengths))
        nodes, validator = parents.nodes.take(beam_indices), self._config.validator
        finished = eligible & (checker.eos_mask.take(token_ids) < 0)
        finished[:, min(2 * self._config.nbest_size, _MAX_EOS_RANK) :] = False
        while True:
            if validator:
                eligible &= ~validator.find_redundant(nodes, token_ids)
            if finished.any():
                eligible &= ~finished
                valid = self._builder.select_valid(parents, candidates.select(finished))
                for hypothesis in self._builder.build_hypotheses(parents, valid, [length] * len(valid.scores)):
                    self.hypotheses[hypothesis.batch_index].add_hypothesis(hypothesis)
            # A candidate ranks after the eligible ones before it, and after the stored hypotheses that are no worse.
            ranks = eligible.cumsum(1)
            for row, store in enumerate(stores):
                if stored_scores := store.get_ranking_scores():
                    ranks[row] += len(stored_scores) - np.sort(stored_scores).searchsorted(ranking_scores[row])
            selected = eligible & (ranks <= free_counts[:, None])
            if validator and validator.evaluate_candidates(nodes[selected], token_ids[selected], log_probs[selected]):
                finished = np.zeros_like(selected)
                continue
            checker.evaluate_criteria(parents, beam_indices[selected], token_ids[selected])
            finished = selected & (finish_all or checker.get_stop_mask(parents, beam_indices, token_ids) < 0)
            if not finished.any():
                return selected, ranks[:, -1] >= free_counts


def _mark_first_occurrences(sorted_nodes: np.ndarray) -> np.ndarray:
    """True at the first occurrence of each node in its row, except for NULL_NODE."""
    is_first = sorted_nodes != NULL_NODE
    is_first[:, 1:] &= sorted_nodes[:, 1:] != sorted_nodes[:, :-1]
    return is_first
