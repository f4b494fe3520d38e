"""The attention of a step on the static backend."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from dbs_hf.runner.attention.base import (
    AttentionMetadata,
    AttentionParams,
    LayerKVCache,
    get_accumulation_dtype,
)


class StaticKVCache(NamedTuple):
    #: (batch_size, num_kv_heads, prompt_capacity, head_dim)
    prompt_keys: torch.Tensor
    prompt_values: torch.Tensor
    #: (prompt_capacity,): each prompt slot's column in a mask that has an extra, masked column 0.
    prompt_columns: torch.Tensor
    #: (step_capacity * num_rows, num_kv_heads, head_dim). Row r writes step t to slot t * num_rows + r.
    keys: torch.Tensor
    values: torch.Tensor


@dataclass
class StaticMetadata(AttentionMetadata):
    """Cascade attention, whose cost is linear in `num_beams`.

    An input's rows attend to its prompt in one product, and each row to its own ancestors in another. One softmax over
    both sets of scores merges the two by their log-sum-exp.
    """

    kv_caches: list[StaticKVCache]
    encoder_masks: dict[LayerKVCache, torch.Tensor]
    #: (num_rows, step_capacity)
    slot_tables: torch.Tensor
    #: (step_capacity,): the counterpart of `prompt_columns` for the generated tokens.
    slot_columns: torch.Tensor
    #: (num_rows,)
    new_slots: torch.Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        self._gather_indices: dict[int, torch.Tensor] = {}

    def compute_self_attention(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        kv_cache = self.kv_caches[layer]
        batch_size, num_kv_heads, prompt_capacity, head_dim = kv_cache.prompt_keys.shape
        heads_per_kv_head = queries.shape[1] // num_kv_heads
        # Scores are (batch_size, num_kv_heads, num_beams, heads_per_kv_head, n), so both products are views of them.
        shape = batch_size, num_kv_heads, len(queries) // batch_size, heads_per_kv_head
        per_input, per_row = (batch_size * num_kv_heads, -1), (-1, heads_per_kv_head)

        grouped = self.layout.scatter_rows(queries.to(kv_cache.keys.dtype), num_kv_heads).contiguous()
        ancestor_keys = self._append_and_gather(kv_cache.keys, keys, batch_size)
        prompt_scores = _compute_scores(grouped.view(*per_input, head_dim), kv_cache.prompt_keys.flatten(0, 1))
        slot_scores = _compute_scores(grouped.view(*per_row, head_dim), ancestor_keys)
        scores = torch.cat((prompt_scores.view(*shape, -1), slot_scores.view(*shape, -1)), dim=-1)

        columns = kv_cache.prompt_columns
        bias = self._memoize(lambda: self._build_bias(params, columns, shape, scores), params, id(columns), shape)
        if params.sinks is not None:
            params = params._replace(sinks=params.sinks.view(num_kv_heads, 1, -1))
        if params.softcap:
            weights = params.compute_weights(scores.mul_(params.scale), bias)
        else:
            weights = params.compute_weights(torch.add(bias, scores, alpha=params.scale), None)
        weights = weights.to(kv_cache.values.dtype)

        prompt_weights = weights[..., :prompt_capacity].reshape(*per_input, prompt_capacity)
        slot_weights = weights[..., prompt_capacity:].reshape(*per_row, len(self.slot_columns))
        output = torch.bmm(prompt_weights, kv_cache.prompt_values.flatten(0, 1))
        ancestor_values = self._append_and_gather(kv_cache.values, values, batch_size)
        output.view(*per_row, output.shape[-1]).baddbmm_(slot_weights, ancestor_values)
        return self.layout.gather_rows(output.unflatten(0, (batch_size, num_kv_heads))).to(queries.dtype)

    def compute_cross_attention(
        self, kv_cache: LayerKVCache, queries: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        is_padding = self.encoder_masks[kv_cache]

        def build_bias(dtype: torch.dtype) -> torch.Tensor:
            if (bias := params.build_bias(dtype)) is None:
                bias = queries.new_zeros(1, 1, 1, dtype=dtype)
            return F.pad(bias, (0, len(is_padding) - bias.shape[-1])).masked_fill(is_padding, -torch.inf)

        return self._attend_per_input(kv_cache, queries, params, build_bias, id(is_padding))

    def _append_and_gather(self, slots: torch.Tensor, new: torch.Tensor, batch_size: int) -> torch.Tensor:
        """Write `new` to `slots`. Return (batch_size * num_kv_heads * num_beams, step_capacity, head_dim)."""
        _, num_kv_heads, head_dim = slots.shape
        step_capacity = len(self.slot_columns)
        slots.index_copy_(0, self.new_slots, new.to(slots.dtype))
        if num_kv_heads not in self._gather_indices:
            head_indices = torch.arange(num_kv_heads, device=slots.device)[:, None]
            indices = self.slot_tables.view(batch_size, 1, -1) * num_kv_heads + head_indices
            self._gather_indices[num_kv_heads] = indices.flatten()
        gathered = slots.view(-1, head_dim).index_select(0, self._gather_indices[num_kv_heads])
        return gathered.view(-1, step_capacity, head_dim)

    def _build_bias(
        self, params: AttentionParams, prompt_columns: torch.Tensor, shape: tuple[int, ...], scores: torch.Tensor
    ) -> torch.Tensor:
        """Map the bias from positions to prompt slots and ancestors, in a shape that broadcasts to `scores`."""
        if (bias := params.build_bias(scores.dtype)) is None:
            bias = scores.new_zeros(1, 1, self.kv_length)
        bias = F.pad(bias, (1, 0), value=-torch.inf)[..., torch.cat((prompt_columns, self.slot_columns))]
        num_rows, num_heads, num_columns = bias.shape
        row_shape, head_shape = shape[::2] if num_rows > 1 else (1, 1), shape[1::2] if num_heads > 1 else (1, 1)
        return bias.reshape(*row_shape, *head_shape, num_columns).transpose(1, 2).contiguous()


def _compute_scores(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Return `queries @ keys.mT` in at least float32, since rounded scores distort attention over a long prompt."""
    dtype = get_accumulation_dtype(queries.dtype)
    return torch.bmm(queries, keys.mT) if dtype == queries.dtype else torch.bmm(queries, keys.mT, out_dtype=dtype)
