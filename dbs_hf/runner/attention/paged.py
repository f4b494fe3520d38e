"""The paged attention backend, the default on a CPU: each active row attends to the slots in its slot table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from dbs_hf.runner.attention.base import (
    Array,
    AttentionMetadata,
    AttentionParams,
    LayerKVCache,
    SharedPrefixLayout,
    get_accumulation_dtype,
)
from dbs_hf.runner.attention.sparse import AttentionPlan, KVOperands, build_dense_operands
from dbs_hf.runner.decode_model import DecodeModel, MixedPositionsError

#: Device types with sparse products that read the slots in place. Others gather the keys, one layer at a time.
SPARSE_DEVICES = {"cpu"}
#: Prompts up to this length are stored in slots. Longer ones are faster as one dense product per input.
MAX_PAGED_PROMPT_LENGTH = 24
_NUMPY_DTYPES = {torch.float32, torch.float64}


class SlotAllocator:
    """Keeps each sequence's slot table: one KV cache slot per token, shared with its ancestors and never copied.

    Slots that are in no allocated sequence's table are reused.
    """

    def __init__(self, batch_size: int, prompt_slots: int) -> None:
        """Sequence i is the prompt of input i. Prompts occupy the first slots, `prompt_slots` each."""
        #: The number of slots that each layer must provide.
        self.capacity = batch_size * prompt_slots
        #: Indexed by sequence id. Entries of a slot table past the sequence's length are undefined.
        self.batch_indices = np.arange(batch_size)
        self.num_generated = np.zeros(batch_size, dtype=np.int64)
        self._slot_tables = np.arange(self.capacity).reshape(batch_size, prompt_slots)
        self._is_allocated = np.ones(batch_size, dtype=bool)
        self._prompt_slots = prompt_slots
        self._free_slots = np.empty(0, dtype=np.int64)

    def append_slots(self, parent_ids: np.ndarray) -> np.ndarray:
        """Return a new sequence id for each of `parent_ids`, with one more slot in its table."""
        if not self._is_allocated[parent_ids].all():
            raise ValueError("`parent_ids` contains a freed sequence")
        lengths = self._prompt_slots + self.num_generated[parent_ids]
        slots, max_length = self._allocate_slots(len(parent_ids)), lengths.max()
        sequence_ids = self._allocate_sequence_ids(len(parent_ids), max_length + 1)
        self.batch_indices[sequence_ids] = self.batch_indices[parent_ids]
        self.num_generated[sequence_ids] = self.num_generated[parent_ids] + 1
        self._slot_tables[sequence_ids, :max_length] = self._slot_tables[parent_ids, :max_length]
        self._slot_tables[sequence_ids, lengths] = slots
        return sequence_ids

    def free_sequences(self, sequence_ids: np.ndarray) -> None:
        self._is_allocated[sequence_ids] = False

    def get_slot_tables(self, sequence_ids: np.ndarray) -> np.ndarray:
        """Return (num_rows, max_length). A shorter table is padded with its last slot."""
        lengths = self._prompt_slots + self.num_generated[sequence_ids]
        if lengths.min() == lengths.max():
            return self._slot_tables[sequence_ids, : lengths[0]]
        return self._slot_tables[sequence_ids[:, None], np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)]

    def _allocate_slots(self, count: int) -> np.ndarray:
        if len(self._free_slots) < count:
            lengths = self._prompt_slots + self.num_generated[self._is_allocated]
            is_valid = np.arange(self._slot_tables.shape[1]) < lengths[:, None]
            used = np.zeros(self.capacity, dtype=bool)
            used[self._slot_tables[self._is_allocated][is_valid]] = True
            self._free_slots = np.flatnonzero(~used)
            if len(self._free_slots) < count + self.capacity // 4:  # the margin keeps sweeps rare
                new_capacity = self.capacity + max(self.capacity // 2, 2 * count, 256)
                self._free_slots = np.append(self._free_slots, np.arange(self.capacity, new_capacity))
                self.capacity = new_capacity
        slots, self._free_slots = self._free_slots[:count], self._free_slots[count:]
        return slots

    def _allocate_sequence_ids(self, count: int, length: int) -> np.ndarray:
        extra_rows = 2 * count if np.count_nonzero(~self._is_allocated) < count else 0
        extra_columns = length + 32 if self._slot_tables.shape[1] < length else 0
        if extra_rows or extra_columns:
            self._slot_tables = np.pad(self._slot_tables, ((0, extra_rows), (0, extra_columns)))
            self.batch_indices = np.pad(self.batch_indices, (0, extra_rows))
            self.num_generated = np.pad(self.num_generated, (0, extra_rows))
            self._is_allocated = np.pad(self._is_allocated, (0, extra_rows))
        sequence_ids = np.flatnonzero(~self._is_allocated)[:count]
        self._is_allocated[sequence_ids] = True
        return sequence_ids


class _PagedKVCache:
    """One layer's slots (num_slots, num_kv_heads, head_dim), and the prompt's KV cache unless it is `in_slots`."""

    def __init__(self, prompt: LayerKVCache, in_slots: bool) -> None:
        # Scores need float32, and the sparse products have no kernels for half precision.
        self.dtype, self.num_kv_heads = get_accumulation_dtype(prompt.keys.dtype), prompt.keys.shape[1]
        self.prompt = None if in_slots else LayerKVCache(prompt.keys.to(self.dtype), prompt.values, prompt.start)
        self.keys, self.values = (
            part[:, :, : None if in_slots else 0].transpose(1, 2).flatten(0, 1) for part in (prompt.keys, prompt.values)
        )

    def grow(self, num_slots: int) -> None:
        old = self.keys, self.values
        self.keys, self.values = (part.new_empty(num_slots, *part.shape[1:], dtype=self.dtype) for part in old)
        self.keys[: len(old[0])], self.values[: len(old[1])] = old


class _SparseKVCache(_PagedKVCache):
    """Also holds the views that `AttentionPlan` reads, and NumPy views to write through."""

    def __init__(self, prompt: LayerKVCache, in_slots: bool) -> None:
        super().__init__(prompt, in_slots)
        self.dense = self.prompt and build_dense_operands(self.prompt)

    def grow(self, num_slots: int) -> None:
        super().grow(num_slots)
        self.slots = KVOperands(self.keys.flatten(0, 1).T, self.values.flatten(0, 1), self.num_kv_heads)
        self.key_array, self.value_array = self.keys.numpy(), self.values.numpy()


class PagedAttentionBackend:
    """A step's cost is the total length of its rows, independent of `num_beams`. Rows may differ in length."""

    def __init__(self, decode_model: DecodeModel, batch_size: int, prompt_length: int, device: torch.device) -> None:
        self._decode_model, self._prompt_length, self._device = decode_model, prompt_length, device
        prompts = decode_model.prompt_kv_caches
        in_slots = all(prompt.keys.shape[2] == prompt_length <= MAX_PAGED_PROMPT_LENGTH for prompt in prompts)
        self._is_sparse = device.type in SPARSE_DEVICES
        cache_class = _SparseKVCache if self._is_sparse else _PagedKVCache
        self._kv_caches = [cache_class(prompt, in_slots) for prompt in prompts]
        cross_kv_caches = decode_model.cross_kv_caches if self._is_sparse else ()
        self._cross_operands = {kv_cache: build_dense_operands(kv_cache) for kv_cache in cross_kv_caches}
        self._allocator = SlotAllocator(batch_size, prompt_length if in_slots else 0)
        self._capacity = 0
        self._split_by_length = False
        self._is_recurrent = bool(decode_model.get_recurrent_state())
        self._previous_ids = np.arange(batch_size)
        self.root_ids = torch.arange(batch_size, device=device)

    def decode_step(self, parent_ids: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        parents = parent_ids.cpu().numpy()
        sequence_ids = self._allocator.append_slots(parents)
        if self._capacity < self._allocator.capacity:
            self._capacity = self._allocator.capacity
            for layer in self._kv_caches:
                layer.grow(self._capacity)
        # Inference mode lowers the overhead of each operator. The search reports scores that are not finite.
        with torch.inference_mode(), np.errstate(all="ignore"):
            if self._is_recurrent:  # a step's sequence ids ascend, so a binary search finds the parents' rows
                rows = self._to_tensor(np.searchsorted(self._previous_ids, parents))
                self._decode_model.set_recurrent_state([x[rows] for x in self._decode_model.get_recurrent_state()])
                self._previous_ids = sequence_ids
            logits = self._compute_logits(sequence_ids, tokens)
        return _as_normal_tensor(logits), self._to_tensor(sequence_ids)

    def free_sequences(self, sequence_ids: torch.Tensor) -> None:
        self._allocator.free_sequences(sequence_ids.cpu().numpy())

    def get_max_generated(self, sequence_ids: torch.Tensor) -> int:
        """Return the largest number of generated tokens among `sequence_ids`."""
        return int(self._allocator.num_generated[sequence_ids.cpu().numpy()].max())

    def _compute_logits(self, sequence_ids: np.ndarray, tokens: torch.Tensor) -> torch.Tensor:
        if not self._split_by_length:
            try:
                return self._decode_model(tokens, self._build_metadata(sequence_ids))
            except MixedPositionsError:
                self._split_by_length = True
        num_generated = self._allocator.num_generated[sequence_ids]
        parts = [np.flatnonzero(num_generated == count) for count in np.unique(num_generated)]
        logits = []
        for rows in parts:
            logits.append(self._decode_model(tokens[self._to_tensor(rows)], self._build_metadata(sequence_ids[rows])))
        return torch.cat(logits)[self._to_tensor(np.concatenate(parts).argsort())]

    def _build_metadata(self, sequence_ids: np.ndarray) -> PagedMetadata:
        batch_indices = self._allocator.batch_indices[sequence_ids]
        num_generated = self._allocator.num_generated[sequence_ids] - 1
        position = self._prompt_length + int(num_generated.max())
        fields = (
            self._to_tensor(batch_indices),
            self._to_tensor(num_generated),
            SharedPrefixLayout(batch_indices, self._device),
            self._prompt_length,
            position + 1,
            position if self._prompt_length + num_generated.min() == position else None,
            self._kv_caches,
        )
        slot_tables = self._allocator.get_slot_tables(sequence_ids)
        if self._is_sparse:
            return SparseMetadata(*fields, slot_tables, self._cross_operands)
        return PagedMetadata(*fields, self._to_tensor(slot_tables))

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array) if self._device.type == "cpu" else torch.from_numpy(array).to(self._device)


def _as_normal_tensor(x: torch.Tensor) -> torch.Tensor:
    """Return a normal tensor on the storage of `x`. An inference tensor is read-only outside inference mode."""
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


@dataclass
class PagedMetadata(AttentionMetadata):
    """Gathers each row's keys and values from their slots."""

    kv_caches: list[Any]
    #: (num_rows, max_length). The last column holds each row's new slot.
    slot_tables: Array

    def __post_init__(self) -> None:
        super().__post_init__()
        self._new_slots = self.slot_tables[:, -1]

    def compute_self_attention(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        kv_cache, input_dtype = self.kv_caches[layer], queries.dtype
        prompt, head_shape = kv_cache.prompt, (kv_cache.num_kv_heads, -1)
        queries = (queries.to(kv_cache.dtype) * params.scale).contiguous()
        kv_cache.keys.index_copy_(0, self._new_slots, keys.to(kv_cache.dtype))
        kv_cache.values.index_copy_(0, self._new_slots, values.to(kv_cache.dtype))
        bias = self._memoize(lambda: self._build_bias(kv_cache, params), params, prompt and prompt.start)
        scores = (queries.unflatten(1, head_shape) @ kv_cache.keys[self.slot_tables].permute(0, 2, 3, 1)).flatten(1, 2)
        if prompt:
            scores = torch.cat((self.layout.compute_scores(queries, prompt.keys), scores), dim=-1)
        weights, prompt_length = params.compute_weights(scores, bias), prompt.keys.shape[2] if prompt else 0
        slot_weights = weights[..., prompt_length:].unflatten(1, head_shape)
        attn_output = (slot_weights @ kv_cache.values[self.slot_tables].transpose(1, 2)).flatten(1, 2)
        if prompt:
            attn_output.add_(self.layout.apply_weights(weights[..., :prompt_length], prompt.values))
        return attn_output.to(input_dtype)

    def _build_bias(self, kv_cache: _PagedKVCache, params: AttentionParams) -> torch.Tensor | None:
        """Return the additive bias for the prompt, if it is stored separately, followed by that for the slots."""
        bias = params.build_bias(kv_cache.dtype)
        if self.position is None:
            bias = kv_cache.keys.new_zeros(1, 1, self.kv_length) if bias is None else bias
            mask = F.pad(self.build_causal_mask(None), (0, bias.shape[-1] - self.kv_length), value=True)
            bias = torch.where(mask[:, None], bias, -torch.inf)
        if bias is None or kv_cache.prompt is None:
            return bias
        # Columns past `kv_length` mask the encoder states, which T5Gemma 2 appends to the prompt's keys.
        prompt_bias, encoder_bias = bias[..., kv_cache.prompt.start : self.prompt_length], bias[..., self.kv_length :]
        return torch.cat((prompt_bias, encoder_bias, bias[..., self.prompt_length : self.kv_length]), dim=-1)


@dataclass
class SparseMetadata(PagedMetadata):
    """Runs an `AttentionPlan`. `slot_tables` is a NumPy array, and queries, keys and values may be."""

    cross_operands: dict[LayerKVCache, KVOperands]

    def as_array(self, x: torch.Tensor) -> Array:
        return x.numpy() if x.dtype in _NUMPY_DTYPES else x

    def compute_self_attention(
        self, layer: int, queries: Array, keys: Array, values: Array, params: AttentionParams
    ) -> torch.Tensor:
        kv_cache = self.kv_caches[layer]
        kv_cache.key_array[self._new_slots] = _to_numpy(keys)
        kv_cache.value_array[self._new_slots] = _to_numpy(values)
        return self._attend(queries, kv_cache.dense, kv_cache, params)

    def compute_cross_attention(self, kv_cache: LayerKVCache, queries: Array, params: AttentionParams) -> torch.Tensor:
        return self._attend(queries, self.cross_operands[kv_cache], None, params)

    def _attend(
        self, queries: Array, dense: KVOperands | None, kv_cache: _SparseKVCache | None, params: AttentionParams
    ) -> torch.Tensor:
        array: np.ndarray = _to_numpy(queries)
        slots = kv_cache.slots if kv_cache else None

        def build_plan() -> AttentionPlan:
            dtype = next(filter(None, (dense, slots))).keys.dtype
            bias = self._build_bias(kv_cache, params) if kv_cache else params.build_bias(dtype)
            return AttentionPlan(array.shape, dense, slots, bias, self.layout, self.slot_tables)

        plan = self._memoize(build_plan, params, array.shape, slots and slots.num_kv_heads, dense and dense.keys.shape)
        output = torch.from_numpy(plan.attend(array, dense, slots, params).astype(array.dtype, copy=False))
        return output if array is queries else output.to(queries.dtype)


def _to_numpy(x: Array) -> np.ndarray:
    return x if type(x) is np.ndarray else (x if x.dtype in _NUMPY_DTYPES else x.float()).numpy()
