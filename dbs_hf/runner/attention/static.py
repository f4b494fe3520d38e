"""The static attention backend: fixed shapes and buffers and no host sync, so a CUDA graph can replay a step.

Lengths are tensors and capacities are rounded up to buckets, so that later calls can replay the same graph.
"""

import logging

import numpy as np
import torch

from dbs_hf.graphs import GraphWorkspace, round_up_to_bucket
from dbs_hf.runner.attention.base import (
    LayerKVCache,
    SharedPrefixLayout,
)
from dbs_hf.runner.attention.cascade import StaticKVCache, StaticMetadata
from dbs_hf.runner.decode_model import DecodeModel, logits_are_close

logger = logging.getLogger("dbs_hf")

#: The KV cache starts with capacity for this many steps, then doubles. Outputs rarely reach `max_steps`.
INITIAL_STEP_CAPACITY = 32
#: Tensor cores need matrix dimensions that are a multiple of this.
_MIN_STEP_CAPACITY = 8


class StaticAttentionBackend:
    """Each step has `num_beams` rows per input, including padding rows. A sequence id is a row index."""

    def __init__(
        self,
        decode_model: DecodeModel,
        batch_size: int,
        prompt_length: int,
        num_beams: int,
        max_steps: int,
        workspace: GraphWorkspace,
    ) -> None:
        self._decode_model, self._workspace = decode_model, workspace
        self._num_beams, self._max_steps = num_beams, max_steps
        self._prompt_capacity = round_up_to_bucket(prompt_length)
        self._layout = SharedPrefixLayout(np.arange(batch_size).repeat(num_beams), workspace.device)
        self._rows = workspace.store("rows", torch.arange(batch_size * num_beams))
        self.root_ids = self._rows[::num_beams].clone()
        self._step_count = 0

        # A step's inputs and state. `_slot_tables` (num_rows, step_capacity) holds the slots of each row's ancestors.
        self._parent_ids, self._tokens = (
            workspace.store("parent_ids", self._rows),
            workspace.store("tokens", self._rows),
        )
        self._prompt_length, self._num_generated = workspace.store("lengths", torch.tensor([prompt_length, 0]))
        self._slot_tables = self._rows.new_empty(len(self._rows), 0)
        self._recurrent_state = [
            workspace.store(("recurrent_state", index), state.repeat_interleave(num_beams, dim=0))
            for index, state in enumerate(decode_model.get_recurrent_state())
        ]

        #: The names and shapes of the call's inputs, which select the graph together with the step capacity.
        self._signature: tuple[object, ...] = ()
        self._kv_caches = self._store_prompts(prompt_length)
        self._encoder_masks = self._store_encoder_states()
        decode_model.move_inputs(self._store_input)

    def decode_step(self, parent_ids: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if len(parent_ids) == len(self._rows):
            rows = self._rows
            self._parent_ids.copy_(parent_ids)
            self._tokens.copy_(tokens)
        else:
            batch_indices = parent_ids // self._num_beams
            ranks = self._rows[: len(batch_indices)] - torch.searchsorted(batch_indices, batch_indices)
            rows = batch_indices * self._num_beams + ranks
            self._parent_ids.copy_(self._rows).index_copy_(0, rows, parent_ids)
            self._tokens.zero_().index_copy_(0, rows, tokens)
        if self._step_count == self._slot_tables.shape[1]:
            self._grow()
        self._step_count += 1
        logits = self._launch_step()
        return (logits if len(rows) == len(logits) else logits[rows]), rows

    def free_sequences(self, sequence_ids: torch.Tensor) -> None:
        """No-op: each step overwrites all rows."""

    def get_max_generated(self, sequence_ids: torch.Tensor) -> int:
        return self._step_count

    def _store_input(
        self, name: object, tensor: torch.Tensor, dim: int | None = None, fill_value: float = 0
    ) -> torch.Tensor:
        capacity = None if dim is None else round_up_to_bucket(tensor.shape[dim])
        buffer = self._workspace.store(name, tensor, dim or 0, capacity, fill_value)
        self._signature += (name, buffer.shape, buffer.dtype)
        return buffer

    def _store_prompts(self, prompt_length: int) -> list[StaticKVCache]:
        kv_caches = []
        columns: dict[tuple[int, int], torch.Tensor] = {}
        for layer, prompt in enumerate(self._decode_model.prompt_kv_caches):
            length = prompt.keys.shape[2]
            if (prompt.start, length) not in columns:
                # T5Gemma 2 appends the encoder states to the keys, and their columns to the mask.
                encoder_columns = torch.arange(prompt_length - prompt.start - length, 0)
                host_columns = torch.cat((torch.arange(prompt.start, prompt_length) + 1, encoder_columns))
                columns[prompt.start, length] = self._store_input(("prompt_columns", layer), host_columns, dim=0)
            self._signature += (list(columns).index((prompt.start, length)),)
            parts = {"prompt_keys": prompt.keys, "prompt_values": prompt.values}
            keys, values = (self._store_input((name, layer), part, dim=2) for name, part in parts.items())
            no_slots = (part.new_empty(0, part.shape[1], part.shape[3]) for part in (keys, values))
            kv_caches.append(StaticKVCache(keys, values, columns[prompt.start, length], *no_slots))
        return kv_caches

    def _store_encoder_states(self) -> dict[LayerKVCache, torch.Tensor]:
        """Move the cross-attention KV caches to buffers, and return for each a mask that is True past its length."""
        masks: dict[int, torch.Tensor] = {}
        encoder_masks = {}
        for layer, kv_cache in enumerate(self._decode_model.cross_kv_caches):
            if (length := kv_cache.keys.shape[2]) not in masks:
                masks[length] = self._store_input(
                    ("encoder_padding", layer), torch.zeros(length, dtype=torch.bool), 0, True
                )
            encoder_masks[kv_cache] = masks[length]
            kv_cache.keys = self._store_input(("encoder_keys", layer), kv_cache.keys, dim=2)
            kv_cache.values = self._store_input(("encoder_values", layer), kv_cache.values, dim=2)
        return encoder_masks

    def _grow(self) -> None:
        initial = INITIAL_STEP_CAPACITY if self._max_steps > _MIN_STEP_CAPACITY else _MIN_STEP_CAPACITY
        capacity = 2 * self._step_count or initial
        self._slot_tables = self._workspace.store("slot_tables", self._slot_tables, 1, capacity)
        num_slots = capacity * len(self._rows)
        for layer, kv_cache in enumerate(self._kv_caches):
            buffers = {}
            for name, old in ("keys", kv_cache.keys), ("values", kv_cache.values):
                buffers[name] = self._workspace.get_buffer((name, layer), (num_slots, *old.shape[1:]), old.dtype)
                if len(old):
                    buffers[name][: len(old)] = old
            self._kv_caches[layer] = kv_cache._replace(**buffers)

    def _launch_step(self) -> torch.Tensor:
        key, workspace = ("model", self._signature, self._slot_tables.shape), self._workspace
        parity_result = self._decode_model.parity_result
        if parity_result is None or parity_result.graph_verified or not workspace.has_graph(key):
            return workspace.run(key, self._run_step)
        # Once per model, compare a replay with an eager step. That exposes any Python value that the capture froze.
        state = [self._num_generated, self._slot_tables, *self._recurrent_state]
        saved = [tensor.clone() for tensor in state]
        replayed = workspace.run(key, self._run_step).clone()
        for tensor, before in zip(state, saved, strict=True):
            tensor.copy_(before)
        logits = self._run_step()
        parity_result.graph_verified = logits_are_close(replayed, logits, parity_result.tolerance / 3)
        if not parity_result.graph_verified:
            logger.info("The step runs eagerly, since the replayed logits differ from the eager logits")
            workspace.discard_graph(key)
        return logits

    def _run_step(self) -> torch.Tensor:
        num_rows, step_capacity = self._slot_tables.shape
        steps = torch.arange(step_capacity, device=self._rows.device)
        new_slots = self._num_generated * num_rows + self._rows
        # Future steps point at the new slot, so that no row reads a slot that an earlier call may have left NaN.
        ancestor_slots = self._slot_tables.index_select(0, self._parent_ids)
        self._slot_tables.copy_(torch.where(steps < self._num_generated, ancestor_slots, new_slots[:, None]))
        for state in self._recurrent_state:
            state.copy_(state.index_select(0, self._parent_ids))
        self._decode_model.set_recurrent_state(self._recurrent_state)

        metadata = StaticMetadata(
            batch_indices=self._rows // self._num_beams,
            num_generated=self._num_generated.expand(num_rows),
            layout=self._layout,
            prompt_length=self._prompt_length,
            kv_length=self._prompt_capacity + step_capacity,
            position=self._prompt_length + self._num_generated,
            kv_caches=self._kv_caches,
            encoder_masks=self._encoder_masks,
            slot_tables=self._slot_tables,
            slot_columns=(self._prompt_length + steps + 1) * (steps <= self._num_generated),
            new_slots=new_slots,
        )
        logits = self._decode_model(self._tokens, metadata)

        for state, updated in zip(self._recurrent_state, self._decode_model.get_recurrent_state(), strict=True):
            if updated is not state:
                state.copy_(updated)
        self._num_generated.add_(1)
        return self._workspace.get_buffer("logits", logits.shape, torch.float32).copy_(logits)
