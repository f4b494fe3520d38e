"""Log-softmax and the built-in logits processors as one CUDA graph, on all batch_size × num_beams rows."""

from collections.abc import Hashable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from transformers import LogitsProcessor

from dbs_hf.generation.inplace_processors import PADDING_ID, build_inplace_processor
from dbs_hf.generation.layout import HFBeamLayout, StepRows
from dbs_hf.graphs import GraphWorkspace, round_up_to_bucket

_INITIAL_STEP_CAPACITY = 32


class StaticLogProbStep:
    """Every one of `processors` must have an in-place version. Token ids are right-aligned, after `PADDING_ID`."""

    def __init__(
        self, workspace: GraphWorkspace, processors: list[LogitsProcessor], layout: HFBeamLayout, forbidden_score: float
    ) -> None:
        self.workspace, self._layout, self._forbidden_score = workspace, layout, forbidden_score
        self._processors = [
            build_inplace_processor(processor, layout, partial(self._store_input, index))
            for index, processor in enumerate(processors)
        ]
        self._step_count = self._step_capacity = 0
        self._batch_indices = np.arange(layout.batch_size).repeat(layout.num_beams)
        self._device_batch_indices = self._input_ids = torch.empty(0)
        if processors:
            self._device_batch_indices = workspace.store("batch_indices", torch.from_numpy(self._batch_indices))
            self._input_ids = layout.prompt_ids.long().index_select(0, self._device_batch_indices)

    def compute_log_probs(self, parent_ids: torch.Tensor, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Overwrite `logits` [num_rows, vocab_size] and return them. All arguments are buffers of the workspace."""
        if self._processors and self._step_count == self._step_capacity:
            self._grow()
        self._step_count += 1
        layout, input_ids = self._layout, self._input_ids
        length = layout.prompt_length + self._step_count

        def process_logits() -> torch.Tensor:
            scores = torch.log_softmax(logits, dim=-1, out=logits)
            if self._processors:
                input_ids.copy_(torch.cat((input_ids[:, 1:].index_select(0, parent_ids), tokens[:, None]), dim=1))
            rows = StepRows(
                self._batch_indices,
                self._device_batch_indices,
                input_ids,
                layout.prompt_length,
                layout.batch_size,
                length,
            )
            for processor in self._processors:
                scores = processor.apply(rows, scores)
            return torch.threshold(scores, self._forbidden_score, -torch.inf, out=logits)

        processor_keys = tuple(processor.get_graph_key(length) for processor in self._processors)
        key = "log_probs", parent_ids.data_ptr(), logits.data_ptr(), input_ids.shape, processor_keys
        return self.workspace.run((*key, self._forbidden_score), process_logits)

    def _store_input(self, index: int, name: Hashable, tensor: torch.Tensor, dim: int | None = None) -> torch.Tensor:
        capacity = None if dim is None else round_up_to_bucket(tensor.shape[dim])
        return self.workspace.store((index, name), tensor, dim or 0, capacity, PADDING_ID)

    def _grow(self) -> None:
        self._step_capacity = 2 * self._step_capacity or _INITIAL_STEP_CAPACITY
        padding = round_up_to_bucket(self._layout.prompt_length) + self._step_capacity - self._input_ids.shape[1]
        self._input_ids = self.workspace.store("input_ids", F.pad(self._input_ids, (padding, 0), value=PADDING_ID))
