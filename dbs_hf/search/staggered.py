"""The paper's staggered schedule: group g trails by g steps, so that in iteration i it takes time step i − g.

The token ids of trailing groups are left-padded with NO_TOKEN.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch

from dbs_hf.diversity.vectorized import NO_TOKEN
from dbs_hf.search.beam_search import DiverseBeamSearch
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.hypotheses import HypothesisInsertion
from dbs_hf.search.logprobs import (
    DecodeBatch,
    LanguageModel,
    LogProbProvider,
    StepLogProbs,
    copy_to_device,
    copy_to_host,
)
from dbs_hf.search.results import SearchOutput
from dbs_hf.search.state import NULL_NODE, BeamState, GroupLayout, PrefixTree, StepInput
from dbs_hf.search.topk import LogProbTable, TopKRequest


class StaggeredLogProbProvider(LogProbProvider):
    """Caches each node's top-k and sequence id until the last group has passed its time step.

    Full rows would take G times the memory of a step, so a request that exceeds the cache runs its nodes again.
    """

    def __init__(self, model: LanguageModel, tree: PrefixTree, config: SearchConfig) -> None:
        super().__init__(model, tree, config)
        self._top_k = min(2 * config.group_sizes[0] + min(4 * config.num_beams + 16, 264), self.vocab_size)
        self._root_log_probs = self._log_probs.table.log_probs.clone()  # the runner may reuse its output buffer
        self._topk_cache = {NULL_NODE: (np.zeros(self._top_k, np.float32), np.zeros(self._top_k, np.int64))}
        self._sequence_id_by_node: dict[int, int] = {}
        self._cache_nodes(tree.roots, self._root_log_probs, self._sequence_ids)
        #: The new nodes of each recent iteration. A node is a parent for the last time G iterations later.
        self._recent_nodes = deque([range(1, tree.size)])

    def run_iteration(self, open_nodes: np.ndarray) -> StepLogProbs:
        """Run the new nodes. Sampling needs full rows, so then all `open_nodes` run in the same forward pass."""
        self._recent_nodes.append(range(self._recent_nodes[-1].stop, self._tree.size))
        if len(self._recent_nodes) > self._config.num_beam_groups + 2:
            expired = self._recent_nodes.popleft()
            self._free_sequences([self._sequence_id_by_node.pop(node) for node in expired])
            for node in expired:
                del self._topk_cache[node]
        nodes = np.array(self._recent_nodes[-1], np.int64)
        if self._config.seed is not None:
            nodes = np.union1d(nodes, open_nodes[open_nodes != NULL_NODE])
        return _StaggeredStepLogProbs(*self._compute_full_rows(nodes), self)

    def build_table(self, request: TopKRequest) -> tuple[LogProbTable, np.ndarray]:
        """Return a table for `request`, from the cache if that suffices, and the rows of its nodes."""
        if request.nodes.any() and self._top_k < min(request.top_k, self.vocab_size):
            table, nodes, rows = self._compute_full_rows(np.unique(request.nodes[request.nodes != NULL_NODE]))
            # Copied, since the next request may run the model again.
            return LogProbTable(table.log_probs.clone()), rows.take(nodes.searchsorted(request.nodes))
        nodes, rows = np.unique(request.nodes, return_inverse=True)
        fields = [np.stack(field) for field in zip(*[self._topk_cache[node] for node in nodes.tolist()], strict=True)]
        return LogProbTable(*copy_to_device([fields], self.device)[0]), rows.reshape(request.nodes.shape)

    def _compute_full_rows(self, nodes: np.ndarray) -> tuple[LogProbTable, np.ndarray, np.ndarray]:
        """Run the sorted `nodes`. Return the fields of a `StepLogProbs`."""
        root_count = int(nodes.searchsorted(len(self._root_log_probs), side="right"))
        order = self._tree.records[nodes[root_count:], 2].argsort(kind="stable")
        parts = [self._root_log_probs[(nodes[:root_count] - 1).tolist()]]
        if len(order):
            parts.append(self._decode_nodes(nodes[root_count:][order]))
        rows = np.concatenate((np.arange(root_count), root_count + order.argsort()))
        return LogProbTable(torch.cat(parts) if root_count else parts[-1]), nodes, rows

    def _decode_nodes(self, nodes: np.ndarray) -> torch.Tensor:
        parent_ids, token_ids, batch_indices, lengths = self._tree.records.take(nodes, 0).T.copy()
        parent_ids = np.array([self._sequence_id_by_node[node] for node in parent_ids.tolist()])
        ((parents, tokens, device_indices),) = copy_to_device([[parent_ids, token_ids, batch_indices]], self.device)
        logits, sequence_ids = self._model.runner.decode_step(parents, tokens)
        if not self._model.reads_tokens:
            batch = DecodeBatch(batch_indices, device_indices, sequence_ids, None, nodes, self._tree)
            log_probs = self._process_logits(batch, logits)
        else:  # logits processors take rows of equal length
            log_probs, sequences = logits.float(), self._tree.records[:, 1][self._tree.get_paths(nodes)]
            for length in np.unique(lengths).tolist():
                rows = (lengths == length).nonzero()[0]
                ((index, prefixes),) = copy_to_device([[rows, sequences[rows, 1 : length + 1]]], self.device)
                batch = DecodeBatch(
                    batch_indices[rows], device_indices[index], sequence_ids[index], prefixes, nodes[rows], self._tree
                )
                log_probs[index] = self._process_logits(batch, log_probs[index])
        self._cache_nodes(nodes, log_probs, sequence_ids)
        return log_probs

    def _cache_nodes(self, nodes: np.ndarray, log_probs: torch.Tensor, sequence_ids: torch.Tensor) -> None:
        ((values, token_ids),) = copy_to_host([LogProbTable(log_probs).compute_row_topk(self._top_k)])
        duplicate_ids = []
        for node, sequence_id, *topk in zip(nodes.tolist(), sequence_ids.tolist(), values, token_ids, strict=True):
            if node in self._topk_cache:
                duplicate_ids.append(sequence_id)
            else:
                self._topk_cache[node], self._sequence_id_by_node[node] = tuple(topk), sequence_id
        self._free_sequences(duplicate_ids)

    def _free_sequences(self, sequence_ids: list[int]) -> None:
        if sequence_ids:
            self._model.runner.free_sequences(torch.tensor(sequence_ids, device=self.device))


@dataclass
class _StaggeredStepLogProbs(StepLogProbs):
    provider: StaggeredLogProbProvider

    def _get_table_rows(self, request: TopKRequest) -> tuple[LogProbTable, np.ndarray]:
        is_sampled = request.rng_counters is not None and request.nodes.any()
        return super()._get_table_rows(request) if is_sampled else self.provider.build_table(request)


@dataclass
class _TimeStep:
    """What the groups that have taken a time step pass on to the later groups and to backfill."""

    #: The selected sequences [selected, length], and their batch indices.
    sequences: np.ndarray
    batch_indices: np.ndarray
    beams: list[BeamState] = field(default_factory=list)
    next_beams: list[BeamState] = field(default_factory=list)
    insertions: list[HypothesisInsertion] = field(default_factory=list)

    @staticmethod
    def create_empty(length: int) -> _TimeStep:
        return _TimeStep(np.empty((0, length), np.int32), np.empty(0, np.int64))


class StaggeredBeamSearch(DiverseBeamSearch):
    """The same search in T + G − 1 iterations. The model runner must accept rows of different lengths."""

    provider_class = StaggeredLogProbProvider
    _provider: StaggeredLogProbProvider

    def run(self) -> SearchOutput:
        sizes, max_length, batch_size = self._config.group_sizes, self._config.max_new_tokens, self._batch_size
        beams = BeamState.create_empty(batch_size, 0, 0)
        pending: dict[int, _TimeStep] = {}  # by length
        for iteration in range(max_length + len(sizes) - 1):
            group_ids = range(max(iteration - max_length + 1, 0), min(iteration + 1, len(sizes)))
            layout = GroupLayout(sizes, group_ids, batch_size)
            if iteration < len(sizes):
                initial = GroupLayout(sizes, group_ids[-1:], batch_size).create_initial_beams(self._tree)
                padding = np.full((*initial.nodes.shape, beams.length), NO_TOKEN, np.int32)
                beams = BeamState.concatenate([beams, initial._replace(token_ids=padding)])
            beams = _slice_beams(beams, slice(-layout.num_slots, None), min(iteration, max_length - 1))
            beams = self._run_iteration(layout, beams, iteration, pending)
            if iteration + 1 >= len(sizes) and not (pending or beams.nodes.any() or self._backfill.beams.nodes.size):
                break
        return self._build_output()

    def _run_iteration(
        self, layout: GroupLayout, beams: BeamState, iteration: int, pending: dict[int, _TimeStep]
    ) -> BeamState:
        """Advance each group by its own time step, and backfill by that of the last group. Return the next beams."""
        self._stop_checker.clear_cache()
        log_probs = self._provider.run_iteration(beams.nodes)
        next_beams = self._advance_groups(layout, beams, iteration + 1 - np.array(layout.group_ids), log_probs, pending)
        if (length := iteration + 2 - self._config.num_beam_groups) > 0:
            time_step = pending.pop(length, None) or _TimeStep.create_empty(length)
            before = BeamState.concatenate([BeamState.create_empty(self._batch_size, 1, length - 1), *time_step.beams])
            after = BeamState.concatenate([BeamState.create_empty(self._batch_size, 1, length), *time_step.next_beams])
            self._backfill.advance(before, after, time_step.insertions, log_probs)
        return next_beams

    def _advance_groups(
        self,
        layout: GroupLayout,
        beams: BeamState,
        lengths: np.ndarray,
        log_probs: StepLogProbs,
        pending: dict[int, _TimeStep],
    ) -> BeamState:
        batch_size = self._batch_size
        if not beams.nodes.any():
            return BeamState.create_empty(batch_size, layout.num_slots, beams.length + 1)
        active = np.flatnonzero(beams.nodes[:, layout.first_slots].any(0)).tolist()
        time_steps = {g: pending.setdefault(lengths[g], _TimeStep.create_empty(lengths[g])) for g in active}
        scope_ids = np.concatenate([group * batch_size + taken.batch_indices for group, taken in time_steps.items()])
        padded, start = np.full((len(scope_ids), beams.length + 1), NO_TOKEN, np.int32), 0
        for group, time_step in time_steps.items():
            padded[start : start + len(time_step.sequences), -lengths[group] :] = time_step.sequences
            start += len(time_step.sequences)
        previous = (padded, scope_ids) if len(scope_ids) else None
        step = StepInput(layout, beams, lengths, layout.group_indices * batch_size + layout.batch_indices, previous)

        beam_step = self._select_beams(step, log_probs.compute_topk(self._selector.build_requests(step)), log_probs)
        next_beams, insertions = self._finalize_hypotheses(step, beam_step)

        sequences = beams.build_sequences(beam_step.selected.beam_indices, beam_step.selected.token_ids)
        group_indices = layout.group_indices.take(beam_step.slots)
        for group, time_step in time_steps.items():
            length, in_group = lengths[group], group_indices == group
            slots = slice(layout.first_slots[group], layout.first_slots[group] + layout.sizes[group])
            time_step.sequences = np.concatenate((time_step.sequences, sequences[in_group, -length:]))
            time_step.batch_indices = np.append(time_step.batch_indices, beam_step.slots[in_group] // layout.num_slots)
            time_step.beams.append(_slice_beams(beams, slots, length - 1))
            time_step.next_beams.append(_slice_beams(next_beams, slots, length))
        for insertion in insertions:
            pending[len(insertion.hypothesis.token_ids)].insertions.append(insertion)
        return next_beams


def _slice_beams(beams: BeamState, slots: slice, length: int) -> BeamState:
    """A copy of `slots`, with the last `length` tokens."""
    token_ids = beams.token_ids[:, slots, beams.length - length :]
    return BeamState(beams.nodes[:, slots].copy(), beams.scores[:, slots].copy(), token_ids.copy())
