"""The boundary with the model's device: the forward pass on new prefixes, and top-k requests on the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from dbs_hf.graphs import GraphWorkspace
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.state import PrefixTree
from dbs_hf.search.topk import LogProbTable, TopKRequest, TopKResult
from dbs_hf.search.transfers import copy_to_device, copy_to_host


class SteppableModel(Protocol):
    """The part of a model runner that the search calls. The first two methods return logits and sequence ids."""

    def get_prefill_logits(self) -> tuple[torch.Tensor, torch.Tensor]: ...

    def decode_step(self, parent_ids: torch.Tensor, tokens: torch.Tensor, /) -> tuple[torch.Tensor, torch.Tensor]: ...

    def free_sequences(self, sequence_ids: torch.Tensor, /) -> None: ...


class DecodeBatch(NamedTuple):
    """The rows of one forward pass, of equal length and sorted by batch index."""

    batch_indices: np.ndarray
    device_batch_indices: torch.Tensor
    sequence_ids: torch.Tensor
    #: [rows, length]: the generated tokens, if `LanguageModel.reads_tokens` is set.
    tokens: torch.Tensor | None
    #: Each row's node in `tree`.
    nodes: np.ndarray
    tree: PrefixTree


class StaticStep(Protocol):
    """The counterpart of `LanguageModel.compute_log_probs` that replays a graph on `num_beams` rows per input."""

    workspace: GraphWorkspace

    def compute_log_probs(self, parent_ids: torch.Tensor, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Return a buffer of the workspace, with −inf at or below `SearchConfig.forbidden_score`."""
        ...


class LanguageModel(NamedTuple):
    runner: SteppableModel
    #: (batch, logits) → float32 log-probabilities after the logits processors. It may overwrite the logits.
    #: With `output_token_logprobs` it also gets `on_raw_log_probs`, to call with those before the processors.
    compute_log_probs: Callable[..., torch.Tensor]
    reads_tokens: bool = False
    #: If set, it replaces `compute_log_probs` after the prefill. Only for the lockstep schedule.
    static_step: StaticStep | None = None


@dataclass
class StepLogProbs:
    """The next-token log-probabilities of one step, on the device."""

    table: LogProbTable
    #: The sorted nodes that the step ran, and the table row of each.
    nodes: np.ndarray
    rows: np.ndarray

    def get_rows(self, nodes: np.ndarray) -> np.ndarray:
        return self.rows.take(self.nodes.searchsorted(nodes))  # NULL_NODE maps to an arbitrary row

    def compute_topk(self, requests: Sequence[TopKRequest]) -> list[TopKResult]:
        """Return the result of each request, with one upload and one blocking read in all."""
        tables, rows = zip(*map(self._get_table_rows, requests), strict=True)
        arrays = list(map(TopKRequest.build_arguments, requests, rows, strict=True))
        outputs = self._run_requests(requests, tables, arrays)
        return [
            request.build_result(output, request_rows, self.table.log_probs.shape[1])
            for request, output, request_rows in zip(requests, outputs, rows, strict=True)
        ]

    def _run_requests(
        self, requests: Sequence[TopKRequest], tables: Sequence[LogProbTable], arrays: list[list[np.ndarray]]
    ) -> list[list[np.ndarray]]:
        arguments = copy_to_device(arrays, self.table.log_probs.device)
        return copy_to_host(list(map(LogProbTable.run_request, tables, requests, arguments, strict=True)))

    def _get_table_rows(self, request: TopKRequest) -> tuple[LogProbTable, np.ndarray]:
        return self.table, self.get_rows(request.nodes)


class LogProbProvider:
    """Runs the model once per step, on the nodes that the tree has gained."""

    def __init__(self, model: LanguageModel, tree: PrefixTree, config: SearchConfig) -> None:
        self._model = model
        self._tree = tree
        self._config = config
        logits, self._sequence_ids = model.runner.get_prefill_logits()
        self.device = logits.device
        batch_indices = torch.arange(len(logits), device=self.device)
        self._token_ids = batch_indices.new_empty(len(logits), 0) if model.reads_tokens else None
        batch = DecodeBatch(tree.roots - 1, batch_indices, self._sequence_ids, self._token_ids, tree.roots, tree)
        self._log_probs = StepLogProbs(LogProbTable(self._process_logits(batch, logits)), tree.roots, tree.roots - 1)
        self.vocab_size = self._log_probs.table.log_probs.shape[1]

    def compute_log_probs(self, requests: Sequence[TopKRequest] = ()) -> StepLogProbs:
        """Run the nodes created since the last call. The first step has none, and gets the prefill's table.

        `requests` are those that the caller will make first, so that one upload can carry their arguments too.
        """
        nodes = np.arange(self._log_probs.nodes[-1] + 1, self._tree.size)
        if len(nodes):
            records = self._tree.records.take(nodes, 0)
            parent_rows = self._log_probs.get_rows(records[:, 0])
            del self._log_probs  # so that two steps' tables are never allocated at once
            self._log_probs = self._run_new_nodes(nodes, records, parent_rows, requests)
        return self._log_probs

    def _run_new_nodes(
        self, nodes: np.ndarray, records: np.ndarray, parent_rows: np.ndarray, requests: Sequence[TopKRequest]
    ) -> StepLogProbs:
        order = records[:, 2].argsort(kind="stable")
        _, token_ids, batch_indices, _ = records.T.take(order, 1)
        arrays = [batch_indices, parent_rows.take(order), token_ids]
        ((device_indices, parents, tokens),) = copy_to_device([arrays], self.device)
        logits, sequence_ids = self._model.runner.decode_step(self._sequence_ids.index_select(0, parents), tokens)
        self._model.runner.free_sequences(self._sequence_ids)
        self._sequence_ids = sequence_ids
        if self._token_ids is not None:
            self._token_ids = torch.cat((self._token_ids.index_select(0, parents), tokens[:, None]), dim=1)
        batch = DecodeBatch(batch_indices, device_indices, sequence_ids, self._token_ids, nodes.take(order), self._tree)
        return StepLogProbs(LogProbTable(self._process_logits(batch, logits)), nodes, order.argsort())

    def _process_logits(self, batch: DecodeBatch, logits: torch.Tensor) -> torch.Tensor:
        log_probs = self._model.compute_log_probs(batch, logits).contiguous()
        return torch.threshold_(log_probs, self._config.forbidden_score, -torch.inf)
