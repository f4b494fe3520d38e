"""Beam search for required phrases, in which levels of progress share the beams of all groups.

Dynamic beam allocation (Post and Vilar, 2018) reserves beams for each level, which a group of one beam has no room
for. So here every slot selects from the candidates of all its input's beams, and pays for each beam that earlier slots
have at a candidate's level. That keeps both the beam that waits for a phrase's natural position and the best one that
has placed it, yet gives no beam to a level that is far behind.
"""

import numpy as np
import torch

from dbs_hf.errors import UsageError
from dbs_hf.search.allocation_hypotheses import AllocationHypotheses
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.hypotheses import HypothesisBuilder
from dbs_hf.search.logprobs import LanguageModel, LogProbProvider, StepLogProbs
from dbs_hf.search.penalties import create_shared_penalty_state
from dbs_hf.search.results import SearchOutput, build_search_output
from dbs_hf.search.state import NULL_NODE, BeamCandidates, BeamState, BeamStep, GroupLayout, PrefixTree, StepInput
from dbs_hf.search.stopping import StopChecker, StopConditions
from dbs_hf.search.token_logprobs import TokenLogProbRecorder
from dbs_hf.search.topk import validate_scores
from dbs_hf.search.transfers import copy_to_device, copy_to_host

#: Nats per unit of a candidate's deficit: about what it costs to place a phrase well.
_DEFICIT_COST = 7.0
#: Its value once an input's likeliest beam would end. By then the phrases' natural positions have passed.
_FINAL_DEFICIT_COST = 40.0
#: Nats per unit of log(1 + the beams selected at a candidate's level).
_CROWDING_PENALTY = 12.0
#: In units of λ: the penalty for branching from a beam that an earlier group continues, which keeps groups apart.
_BRANCH_PENALTY = 4.0
#: After the first step, a beam offers at most this many of its likeliest tokens, beside EOS and the advancing ones.
_MAX_BRANCH_COUNT = 8
#: Each slot scores the candidates of all beams, so a step is quadratic in their number.
_MAX_BEAMS = 512


class BeamAllocationSearch:
    """Every beam can satisfy the constraint in the steps that remain. Each distinct hypothesis retires one slot."""

    def __init__(
        self, model: LanguageModel, batch_size: int, stop_conditions: StopConditions, config: SearchConfig
    ) -> None:
        assert config.progress_tracker
        self._config, self._tracker = config, config.progress_tracker
        if config.num_beams > _MAX_BEAMS:
            raise UsageError(
                f"With `{self._tracker.option}`, `num_beams` must be at most {_MAX_BEAMS}, but is {config.num_beams}"
            )
        self._tree = PrefixTree(batch_size)
        self._token_recorder = recorder = (
            TokenLogProbRecorder(model, self._tree, config) if config.output_token_logprobs else None
        )
        self._provider = LogProbProvider(recorder.model if recorder else model, self._tree, config)
        self._stop_checker = StopChecker(stop_conditions, self._provider.vocab_size, config)
        self._layout = GroupLayout(config.group_sizes, range(config.num_beam_groups), batch_size)
        self._hypotheses = AllocationHypotheses(batch_size, recorder or HypothesisBuilder(self._tree, config), config)
        #: [batch_size, B]: whether a slot is not retired.
        self._is_open = np.ones((batch_size, config.num_beams), bool)
        #: [batch_size]: whether `_FINAL_DEFICIT_COST` applies.
        self._is_ending = np.zeros(batch_size, bool)

    def run(self) -> SearchOutput:
        layout = self._layout
        beams = BeamState.create_empty(len(self._tree.roots), layout.num_slots, 0)
        beams.nodes[:, 0], beams.scores[:, 0] = self._tree.roots, 0
        while beams.nodes.any():
            self._tree.clear_child_index()
            self._stop_checker.clear_cache()
            log_probs = self._provider.compute_log_probs()
            beams = self._run_step(
                StepInput(layout, beams, np.array([beams.length + 1]), layout.batch_indices), log_probs
            )
            if self._token_recorder:
                self._token_recorder.record_step(log_probs)
            del log_probs  # so that two steps' tables are never allocated at once
        hypotheses, recorder = self._hypotheses, self._token_recorder
        output = build_search_output(hypotheses.get_group_hypotheses, hypotheses.backfill, self._tree, self._config)
        return output._replace(token_logprobs=recorder.build_token_logprobs(output)) if recorder else output

    def _run_step(self, step: StepInput, log_probs: StepLogProbs) -> BeamState:
        beams, checker, hypotheses = step.beams, self._stop_checker, self._hypotheses
        candidates, deficits, levels = self._build_candidates(beams, log_probs)
        flat, groups = BeamCandidates(*(field.ravel() for field in candidates)), step.layout.group_indices
        while True:  # repeats if a stopping criterion ends a selected candidate
            ends = checker.get_stop_mask(beams, candidates.beam_indices, candidates.token_ids) < 0
            self._is_ending |= np.take_along_axis(ends, candidates.scores.argmax(1, keepdims=True), 1)[:, 0]
            candidates.scores[ends & (levels > 0)] = -np.inf
            costs = np.where(self._is_ending, _FINAL_DEFICIT_COST, _DEFICIT_COST)[:, None] * deficits
            selected, finished = self._select_candidates(step, candidates, costs, levels, ends)
            if not len(checker.evaluate_criteria(beams, *flat.select(selected[selected >= 0])[:2])):
                break

        if len(slots := np.flatnonzero(finished >= 0)):
            is_distinct = hypotheses.add_finished(beams, flat.select(finished.take(slots)), groups.take(slots).tolist())
            self._is_open.put(slots[is_distinct], False)
            self._is_ending |= hypotheses.counts > 0
        hypotheses.add_backfill(beams, candidates, ends, self._config.nbest_size)
        is_active = self._is_open & (selected >= 0)
        best_scores = np.where(is_active, (candidates.scores - _DEFICIT_COST * deficits).take(selected), -np.inf).max(1)
        is_active[hypotheses.find_done_inputs(best_scores, beams.length + 1)] = False

        slots = np.flatnonzero(is_active)
        beam_step = BeamStep(flat.select(selected.take(slots)), slots)
        if beams.length + 1 >= checker.update_final_length(step, beam_step):
            # Only a timeout or a criterion leaves a beam incomplete.
            complete = beam_step.filter_selected(levels.take(selected.take(slots)) == 0)
            hypotheses.add_truncated(beams, complete.selected, groups.take(complete.slots).tolist())
            hypotheses.add_backfill(beams, candidates, levels == 0, 4 * self._config.nbest_size)
            beam_step = beam_step.filter_selected(np.zeros(len(slots), bool))
        return beams.append_tokens(beam_step.selected, beam_step.slots, step.layout.num_slots, self._tree)

    def _build_candidates(
        self, beams: BeamState, step_log_probs: StepLogProbs
    ) -> tuple[BeamCandidates, np.ndarray, np.ndarray]:
        """Return each input's candidates [batch_size, count], their deficits and their levels. Padding scores −inf."""
        beam_indices = np.flatnonzero(beams.nodes != NULL_NODE)
        nodes = beams.nodes.take(beam_indices)
        token_ids, log_probs = self._read_log_probs(step_log_probs, nodes, beams.length)
        tokens_needed, deficits, levels = self._tracker.measure_progress(nodes, token_ids).transpose(2, 0, 1)
        scores = self._tree.log_probs.take(nodes)[:, None] + log_probs
        rows, columns = ((scores > -np.inf) & (beams.length + tokens_needed < self._config.max_new_tokens)).nonzero()

        batch_indices = self._layout.batch_indices.take(beam_indices[rows])
        ranks = np.arange(len(rows)) - batch_indices.searchsorted(batch_indices)

        def arrange_by_input(values: np.ndarray, fill_value: float | np.ndarray) -> np.ndarray:
            array = np.full((len(beams.nodes), ranks.max(initial=0) + 1), fill_value, values.dtype)
            array[batch_indices, ranks] = values
            return array

        first_beams = self._layout.num_slots * np.arange(len(beams.nodes))[:, None]
        candidates = BeamCandidates(
            arrange_by_input(beam_indices[rows], first_beams),
            arrange_by_input(token_ids[rows, columns], 0),
            arrange_by_input(log_probs[rows, columns], -np.inf),
            arrange_by_input(scores[rows, columns], -np.inf),
        )
        levels = levels[rows, columns].astype(np.int64)
        return candidates, arrange_by_input(deficits[rows, columns], 0), arrange_by_input(levels, 0)

    def _read_log_probs(
        self, step_log_probs: StepLogProbs, nodes: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The token ids and log-probabilities [nodes, count] of the likeliest and the advancing tokens, in one read."""
        num_beams = self._config.num_beams
        table, rows = step_log_probs.table, step_log_probs.get_rows(nodes)
        top_k = (min(num_beams, _MAX_BRANCH_COUNT) if length else num_beams) + self._stop_checker.eos_token_count + 1
        advancing = self._tracker.get_advancing_tokens(nodes)
        cells = rows[:, None] * self._provider.vocab_size + advancing.clip(0)
        ((device_cells,),) = copy_to_device([[cells.ravel()]], self._provider.device)
        gathered = torch.index_select(table.log_probs.view(-1), 0, device_cells)
        ((top_log_probs, top_ids, log_probs),) = copy_to_host([[*table.compute_row_topk(top_k), gathered]])
        validate_scores(top_log_probs)
        top_log_probs, top_ids = top_log_probs[rows], top_ids[rows]
        is_new = (advancing >= 0) & (advancing[:, :, None] != top_ids[:, None]).all(2)
        log_probs = np.where(is_new, log_probs.reshape(advancing.shape), -np.inf)
        return np.hstack((top_ids, advancing.clip(0))), np.hstack((top_log_probs, log_probs))

    def _select_candidates(
        self, step: StepInput, candidates: BeamCandidates, costs: np.ndarray, levels: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each slot [batch_size, B]: the flat index of its next beam, and of a better one that ends, or −1."""
        config, batch_indices, level_count = self._config, np.arange(len(ends)), levels.max() + 1
        penalty_state = create_shared_penalty_state(candidates, step, config, self._provider.vocab_size)
        # A branch is the candidates that have the same beam and level.
        branch_ids, level_ids = (
            level_count * ids + levels for ids in (candidates.beam_indices, batch_indices[:, None])
        )
        is_branch_taken, level_sizes = np.zeros(level_count * step.beams.nodes.size), np.zeros(level_count * len(ends))
        scores, stop_mask, row_starts = (
            candidates.scores - costs,
            np.where(ends, -np.inf, 0),
            ends.shape[1] * batch_indices,
        )
        selected, finished = np.full((2, *self._is_open.shape), -1)
        current_group, has_endings = -1, ends.any()
        for slot in self._is_open.any(0).nonzero()[0].tolist():
            if (group := int(step.layout.group_indices[slot])) != current_group:
                penalties = penalty_state.compute_penalties(group) + _BRANCH_PENALTY * is_branch_taken.take(branch_ids)
                current_group, penalties = group, np.where(ends, 0, config.diversity_penalty * penalties)
            sizes = level_sizes.take(level_ids)
            objective = scores - _CROWDING_PENALTY * np.log1p(sizes) - penalties * (sizes > 0)
            objective[~self._is_open[:, slot]] = -np.inf
            if has_endings:
                best = objective.argmax(1) + row_starts
                has_ended = ends.take(best) & (objective.take(best) > -np.inf)
                finished[has_ended, slot] = best[has_ended]
                scores.put(best[has_ended], -np.inf)
                objective += stop_mask
            best = objective.argmax(1) + row_starts
            is_feasible = objective.take(best) > -np.inf
            selected[is_feasible, slot] = best = best[is_feasible]
            scores.put(best, -np.inf)
            level_sizes[level_ids.take(best)] += 1
            is_branch_taken.put(branch_ids.take(best), 1)
            penalty_state.add_selected(group, best)
        return selected, finished
