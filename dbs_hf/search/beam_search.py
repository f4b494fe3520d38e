"""Diverse Beam Search: Algorithm 1 of Vijayakumar et al. (2018), for a whole batch at once."""

import numpy as np

from dbs_hf.search.backfill import BackfillSearch
from dbs_hf.search.candidates import BucketSelection, CandidateSelector, TopKCandidates, get_topk_indices
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.hypotheses import BeamHypotheses, HypothesisBuilder, HypothesisInsertion
from dbs_hf.search.logprobs import LanguageModel, LogProbProvider, StepLogProbs
from dbs_hf.search.penalties import create_penalty_state
from dbs_hf.search.results import SearchOutput, build_search_output
from dbs_hf.search.state import BeamState, BeamStep, GroupLayout, PrefixTree, StepInput
from dbs_hf.search.static_logprobs import StaticLogProbProvider
from dbs_hf.search.stopping import StopChecker, StopConditions
from dbs_hf.search.token_logprobs import TokenLogProbRecorder
from dbs_hf.search.topk import TopKResult
from dbs_hf.search.trace import TraceRecorder


class DiverseBeamSearch:
    """One search over a batch of `batch_size` prompts, in which all groups advance in lockstep."""

    provider_class = LogProbProvider

    def __init__(
        self, model: LanguageModel, batch_size: int, stop_conditions: StopConditions, config: SearchConfig
    ) -> None:
        self._batch_size, self._config = batch_size, config
        self._tree = PrefixTree(batch_size)
        self._token_recorder = TokenLogProbRecorder(model, self._tree, config) if config.output_token_logprobs else None
        model = self._token_recorder.model if self._token_recorder else model
        provider_class = StaticLogProbProvider if model.static_step else self.provider_class
        self._provider = provider = provider_class(model, self._tree, config)
        self._stop_checker = StopChecker(stop_conditions, provider.vocab_size, config)
        self._selector = CandidateSelector(self._stop_checker, provider.vocab_size, provider.device, config)
        builder = self._token_recorder or HypothesisBuilder(self._tree, config)
        self._hypotheses = BeamHypotheses(batch_size, builder, config)
        self._backfill = BackfillSearch(self._tree, self._stop_checker, builder, provider.device, config)
        self._recorder = TraceRecorder(batch_size, config) if config.output_trace else None

    def run(self) -> SearchOutput:
        """For t = 1 … T: every group extends its beams by one token."""
        layout = GroupLayout(self._config.group_sizes, range(self._config.num_beam_groups), self._batch_size)
        beams = layout.create_initial_beams(self._tree)
        for length in range(1, self._config.max_new_tokens + 1):
            self._tree.clear_child_index()
            self._stop_checker.clear_cache()
            beams = self._run_step(StepInput(layout, beams, np.full(len(layout.sizes), length), layout.batch_indices))
            if not (beams.nodes.any() or self._backfill.beams.nodes.size):
                break
        return self._build_output()

    def _run_step(self, step: StepInput) -> BeamState:
        """Compute log-probabilities, take the top-k, select per group, finalize, backfill. Return the next beams."""
        group_requests, backfill_requests = self._selector.build_requests(step), self._backfill.build_requests(step)
        requests = group_requests + backfill_requests
        log_probs = self._provider.compute_log_probs(requests)
        topk = log_probs.compute_topk(requests)  # the step's one read from the device
        beam_step = self._select_beams(step, topk[: len(group_requests)], log_probs)
        next_beams, insertions = self._finalize_hypotheses(step, beam_step)
        prefetched = list(zip(backfill_requests, topk[len(group_requests) :], strict=True))
        self._backfill.advance(step.beams, next_beams, insertions, log_probs, prefetched)
        if self._token_recorder:
            self._token_recorder.record_step(log_probs)
        return next_beams

    def _select_per_group(self, step: StepInput, buckets: list[TopKCandidates]) -> list[BucketSelection]:
        """For g = 1 … G: group g takes the arg max of score − λ Δ, where Δ compares with the groups before it."""
        penalty_weight = self._config.diversity_penalty  # λ
        penalty_state = create_penalty_state(buckets, step, self._config, self._provider.vocab_size)  # Δ
        selected = {}
        for bucket in buckets:
            for group, scores, stop_mask in bucket.get_active_groups():  # [batch_size, top_k]
                objective = scores - penalty_weight * penalty_state.compute_penalties(group)
                open_objective = objective + stop_mask  # −inf where a candidate ends its sequence
                indices = get_topk_indices(open_objective, bucket.group_size)
                penalty_state.add_selected(group, bucket.flatten_feasible(indices, open_objective))
                selected[group] = objective, indices
        return [bucket.stack_selections(selected) for bucket in buckets]

    def _select_beams(self, step: StepInput, topk: list[TopKResult], log_probs: StepLogProbs) -> BeamStep:
        """Select, and repeat if k was too small to be exact or a stopping criterion ends a selected candidate."""
        while True:
            selections = self._select_per_group(step, self._selector.build_candidates(step, topk))
            if self._selector.widen_if_inexact(selections):
                topk = log_probs.compute_topk(self._selector.build_requests(step))
            elif beam_step := self._selector.confirm_selections(step, selections):
                if self._recorder:
                    self._recorder.record_step(step, selections)
                return beam_step

    def _finalize_hypotheses(self, step: StepInput, beam_step: BeamStep) -> tuple[BeamState, list[HypothesisInsertion]]:
        """Return the beams that continue, and the hypotheses that finished."""
        final_length = self._stop_checker.update_final_length(step, beam_step)
        beam_step, insertions = self._hypotheses.finalize(step, beam_step, final_length)
        next_beams = step.beams.append_tokens(beam_step.selected, beam_step.slots, step.layout.num_slots, self._tree)
        return next_beams, insertions

    def _build_output(self) -> SearchOutput:
        get_hypotheses = self._hypotheses.get_group_hypotheses
        output = build_search_output(get_hypotheses, self._backfill.hypotheses, self._tree, self._config)
        if self._token_recorder:
            output = output._replace(token_logprobs=self._token_recorder.build_token_logprobs(output))
        return output._replace(traces=self._recorder.build_traces(output.results)) if self._recorder else output
