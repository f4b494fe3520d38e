"""The finished hypotheses of `BeamAllocationSearch`, and when an input is done."""

import numpy as np

from dbs_hf.search.backfill import BackfillHypotheses
from dbs_hf.search.candidates import get_topk_indices
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.hypotheses import Hypothesis, HypothesisBuilder, HypothesisInsertion
from dbs_hf.search.state import BeamCandidates, BeamState

#: Against backfill hypotheses, a beam gains nothing from a length above this multiple of the first hypothesis's.
_LENGTH_CAP_RATIO = 1.5


class AllocationHypotheses:
    """Each input's distinct hypotheses: those that a slot selected, and as backfill other candidates that end."""

    def __init__(self, batch_size: int, builder: HypothesisBuilder, config: SearchConfig) -> None:
        self.backfill = [BackfillHypotheses(config) for _ in range(batch_size)]
        #: [batch_size]: the number of selected hypotheses.
        self.counts = np.zeros(batch_size, np.int64)
        self._selected: list[list[tuple[int, Hypothesis]]] = [[] for _ in range(batch_size)]
        self._builder = builder
        self._config = config

    def get_group_hypotheses(self, batch_index: int) -> list[list[Hypothesis]]:
        groups: list[list[Hypothesis]] = [[] for _ in range(self._config.num_beam_groups)]
        for group, hypothesis in self._selected[batch_index]:
            groups[group].append(hypothesis)
        return groups

    def add_finished(self, parents: BeamState, candidates: BeamCandidates, groups: list[int]) -> list[bool]:
        """Return whether each candidate is distinct from the earlier ones, and so was stored."""
        return list(map(self._add_selected, self._build(parents, candidates), groups, strict=True))

    def add_backfill(self, parents: BeamState, candidates: BeamCandidates, ends: np.ndarray, max_count: int) -> None:
        """Store each input's best `max_count` of the `candidates` [batch_size, count] that `ends` marks."""
        if self._config.replaces_duplicates and self._config.nbest_size > 1 and ends.any():
            scores = np.where(ends, candidates.scores, -np.inf)
            columns = get_topk_indices(scores, min(max_count, scores.shape[1]))
            rows, ranks = (np.take_along_axis(scores, columns, 1) > -np.inf).nonzero()
            best = BeamCandidates(*(field[rows, columns[rows, ranks]] for field in candidates))
            for hypothesis in self._build(parents, best):
                self.backfill[hypothesis.batch_index].add_hypothesis(hypothesis)

    def add_truncated(self, parents: BeamState, candidates: BeamCandidates, groups: list[int]) -> None:
        """Store the beams at the length limit. If others ended by themselves, these compete with the backfill."""
        is_backfill = (self.counts > 0) & self._config.replaces_duplicates
        for hypothesis, group in zip(self._build(parents, candidates), groups, strict=True):
            if is_backfill[hypothesis.batch_index]:
                self.backfill[hypothesis.batch_index].add_hypothesis(hypothesis)
            else:
                self._add_selected(hypothesis, group)

    def find_done_inputs(self, best_scores: np.ndarray, length: int) -> np.ndarray:
        """[batch_size]: whether enough hypotheses beat the best open beam, which has `best_scores` at `length`."""
        config, is_done = self._config, np.zeros(len(best_scores), bool)
        normalize = config.apply_length_penalty
        for index in np.flatnonzero((self.counts > 0) & (best_scores > -np.inf)).tolist():
            store, best_score = self.backfill[index], best_scores[index]
            scores = [normalize(each.log_prob, len(each.token_ids)) for _, each in self._selected[index]]
            count = sum(score >= normalize(best_score, length) for score in scores)
            capped_score = normalize(best_score, min(length, _LENGTH_CAP_RATIO * store.length_cap))
            count += sum(score >= capped_score for score in store.get_ranking_scores())
            is_done[index] = count >= config.nbest_size
        return is_done

    def _add_selected(self, hypothesis: Hypothesis, group: int) -> bool:
        store = self.backfill[hypothesis.batch_index]
        if self._config.replaces_duplicates and hypothesis.key in store.group_key_counts:
            return False
        store.record_insertion(HypothesisInsertion(hypothesis, None))
        self._selected[hypothesis.batch_index].append((group, hypothesis))
        self.counts[hypothesis.batch_index] += 1
        return True

    def _build(self, parents: BeamState, candidates: BeamCandidates) -> list[Hypothesis]:
        return self._builder.build_hypotheses(parents, candidates, [parents.length + 1] * len(candidates.scores))
