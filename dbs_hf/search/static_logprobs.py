"""Log-probabilities on a runner with static shapes: a step is one upload, three graph replays and one read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dbs_hf.graphs import GraphWorkspace
from dbs_hf.search.logprobs import LogProbProvider, StepLogProbs
from dbs_hf.search.topk import LogProbTable, TopKRequest
from dbs_hf.search.transfers import TensorSpecs, pack_arrays, pack_tensors, read_arrays, unpack_tensors


@dataclass
class _StaticStepLogProbs(StepLogProbs):
    workspace: GraphWorkspace
    #: The requests whose arguments were uploaded with the step's tokens, and the part of the buffer that holds them.
    staged_requests: Sequence[TopKRequest]
    staged_arguments: torch.Tensor

    def _run_requests(
        self, requests: Sequence[TopKRequest], tables: Sequence[LogProbTable], arrays: list[list[np.ndarray]]
    ) -> list[list[np.ndarray]]:
        if requests is not self.staged_requests:  # a retry with a larger k, which is rare
            return super()._run_requests(requests, tables, arrays)
        log_probs, packed_arguments = self.table.log_probs, self.staged_arguments

        def run_requests() -> tuple[torch.Tensor, TensorSpecs]:
            table = LogProbTable(log_probs)  # a new one, since a table caches its block maxima
            arguments = unpack_tensors(packed_arguments, arrays) if any(arrays) else [[] for _ in arrays]
            packed, specs = pack_tensors(list(map(table.run_request, requests, arguments, strict=True)))
            return self.workspace.store("topk", packed), specs

        shapes = tuple((request.top_k, *request.nodes.shape, request.rng_counters is None) for request in requests)
        key = "topk", log_probs.data_ptr(), shapes
        return read_arrays(*self.workspace.run(key, run_requests))


class StaticLogProbProvider(LogProbProvider):
    """Pads each step to `num_beams` rows per input, so that all of its kernels can be replayed."""

    def _run_new_nodes(
        self, nodes: np.ndarray, records: np.ndarray, parent_rows: np.ndarray, requests: Sequence[TopKRequest]
    ) -> StepLogProbs:
        static, num_beams = self._model.static_step, self._config.num_beams
        assert static is not None
        _, token_ids, batch_indices, lengths = records.T
        order = batch_indices.argsort(kind="stable")
        ranks = order.argsort() - batch_indices[order].searchsorted(batch_indices)
        rows, num_rows = batch_indices * num_beams + ranks, len(self._tree.roots) * num_beams

        # A padding row extends itself by token 0. The prefill's table has one row per input.
        step_inputs = np.stack((np.arange(num_rows), np.zeros(num_rows, np.int64)))
        step_inputs[:, rows] = parent_rows * (num_beams if lengths[0] == 1 else 1), token_ids
        arrays = [request.build_arguments(rows.take(nodes.searchsorted(request.nodes))) for request in requests]
        upload = static.workspace.store("upload", pack_arrays([[step_inputs], *arrays]))
        parent_ids, tokens = upload[:num_rows], upload[num_rows : 2 * num_rows]

        logits, _ = self._model.runner.decode_step(parent_ids, tokens)
        table = LogProbTable(static.compute_log_probs(parent_ids, tokens, logits))
        return _StaticStepLogProbs(table, nodes, rows, static.workspace, requests, upload[2 * num_rows :])
