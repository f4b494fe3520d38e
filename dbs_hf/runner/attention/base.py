"""Attention of one decode step over the shared KV cache. `paged` and `static` implement the self-attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

#: A tensor, or the result of `AttentionMetadata.as_array`.
Array = Any


@dataclass(eq=False)
class LayerKVCache:
    """One attention layer's keys and values for the prompts, or for the encoder hidden states."""

    #: (batch_size, num_kv_heads, seq_len, head_dim)
    keys: torch.Tensor
    values: torch.Tensor
    #: The position of the first key. A sliding-window layer drops the start of a long prompt.
    start: int = 0


class AttentionParams(NamedTuple):
    """The parameters that map a layer's query-key products to attention weights."""

    scale: float
    #: (num_rows or 1, 1, 1, kv_length): True where a row may attend.
    mask: torch.Tensor | None = None
    #: (num_rows or 1, num_heads, 1, kv_length), added to the scores.
    position_bias: torch.Tensor | None = None
    softcap: float | None = None
    #: (num_heads,): attention sinks, the score of an extra key that has no value.
    sinks: torch.Tensor | None = None

    def build_bias(self, dtype: torch.dtype) -> torch.Tensor | None:
        """Return the mask and position bias as one additive term, (num_rows or 1, num_heads or 1, kv_length)."""
        bias = None if self.position_bias is None else self.position_bias[:, :, 0].to(dtype)
        if self.mask is None:
            return bias
        mask = self.mask[:, :, 0]
        return torch.where(mask, mask.new_zeros((), dtype=dtype) if bias is None else bias, torch.finfo(dtype).min)

    def compute_weights(self, scores: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Return the softmax of the scaled `scores` (num_rows, num_heads, kv_length)."""
        if self.softcap:
            scores = (scores / self.softcap).tanh_().mul_(self.softcap)
        if bias is not None:
            scores = scores.add_(bias)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks[..., None].expand(*scores.shape[:-1], 1)
        return torch.cat((scores, sinks), dim=-1).softmax(-1)[..., :-1]


class SharedPrefixLayout:
    """Groups rows by input, so that all rows of an input attend to its shared prefix in one matrix product."""

    def __init__(self, batch_indices: np.ndarray, device: torch.device) -> None:
        """`batch_indices` holds each row's batch index, in ascending order."""
        self._offsets = batch_indices - batch_indices[0]
        counts = np.bincount(self._offsets)
        self.batch_slice = slice(int(batch_indices[0]), int(batch_indices[-1]) + 1)
        self._num_rows, self._shape = len(batch_indices), (len(counts), int(counts.max()))
        #: Each row's index among the rows of its input.
        self._ranks = np.arange(self._num_rows) - batch_indices.searchsorted(batch_indices)
        self._scatter_index = self._gather_index = None
        if self._num_rows < self._shape[0] * self._shape[1]:
            padded_indices = self._offsets * self._shape[1] + self._ranks
            row_indices = np.zeros(self._shape[0] * self._shape[1], dtype=np.int64)
            row_indices[padded_indices] = np.arange(self._num_rows)
            self._scatter_index = torch.from_numpy(row_indices).to(device)
            self._gather_index = torch.from_numpy(padded_indices).to(device)

    def compute_vector_indices(self, num_heads: int, num_kv_heads: int) -> tuple[np.ndarray, int]:
        """Return each vector's flat index (num_rows, num_heads) after `scatter_rows`, and the number of vectors."""
        (batch_size, rows_per_input), group_size = self._shape, num_heads // num_kv_heads
        indices = np.arange(batch_size * rows_per_input * num_heads).reshape(batch_size, -1, rows_per_input, group_size)
        return indices[self._offsets, :, self._ranks].reshape(-1, num_heads), indices.size

    def slice_batch(self, x: torch.Tensor) -> torch.Tensor:
        """Slice `x` (batch_size, ...) from the first row's batch index to the last row's."""
        return x if x.shape[0] == self._shape[0] else x[self.batch_slice]

    def scatter_rows(self, x: torch.Tensor, num_kv_heads: int) -> torch.Tensor:
        """(num_rows, num_heads, n) → (batch_size, num_kv_heads, rows_per_input * heads_per_kv_head, n)"""
        if self._scatter_index is not None:
            x = x.index_select(0, self._scatter_index)
        if x.shape[1] == num_kv_heads:
            return x.view(*self._shape, num_kv_heads, -1).transpose(1, 2)
        return x.view(*self._shape, num_kv_heads, -1, x.shape[-1]).transpose(1, 2).flatten(2, 3)

    def scatter_bias(self, bias: torch.Tensor, num_heads: int, num_kv_heads: int) -> torch.Tensor:
        """`scatter_rows` for (num_rows or 1, num_heads or 1, n). A bias shared by all heads stays broadcast."""
        if bias.shape[1] == 1:
            num_heads, num_kv_heads = num_heads // num_kv_heads, 1
        return self.scatter_rows(bias.expand(self._num_rows, num_heads, -1), num_kv_heads)

    def gather_rows(self, x: torch.Tensor) -> torch.Tensor:
        """Invert `scatter_rows`, giving (num_rows, num_heads, n)."""
        batch_size, rows_per_input = self._shape
        if x.shape[2] != rows_per_input:
            x = x.view(batch_size, x.shape[1], rows_per_input, -1, x.shape[-1])
        x = x.transpose(1, 2).reshape(batch_size * rows_per_input, -1, x.shape[-1])
        return x if self._gather_index is None else x.index_select(0, self._gather_index)

    def compute_scores(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """(num_rows, num_heads, head_dim) @ the `keys` of each row's input → (num_rows, num_heads, seq_len)"""
        return self.gather_rows(self.scatter_rows(queries, keys.shape[1]) @ self.slice_batch(keys).to(queries.dtype).mT)

    def apply_weights(self, weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """(num_rows, num_heads, seq_len) @ the `values` of each row's input → (num_rows, num_heads, head_dim)"""
        return self.gather_rows(self.scatter_rows(weights.to(values.dtype), values.shape[1]) @ self.slice_batch(values))


@dataclass
class AttentionMetadata:
    """The rows of one decode step, and their attention. Positions count from the start of the padded prompt."""

    #: (num_rows,): each row's batch index, and its number of generated tokens before this step's token.
    batch_indices: torch.Tensor
    num_generated: torch.Tensor
    layout: SharedPrefixLayout
    prompt_length: int | torch.Tensor
    #: The number of positions that a mask covers. Positions after a row's token are always masked.
    kv_length: int
    #: The position of this step's token, or None if it differs between rows.
    position: int | torch.Tensor | None

    def __post_init__(self) -> None:
        self._memo: dict[tuple[Any, ...], tuple[AttentionParams, Any]] = {}

    def as_array(self, x: torch.Tensor) -> Array:
        """Return `x`, or a NumPy view of it, which is cheaper to slice, if the attention methods accept one."""
        return x

    def build_causal_mask(self, attention_mask: torch.Tensor | None) -> torch.Tensor:
        """Return (num_rows, kv_length): True up to each row's position, except at padding in `attention_mask`."""
        device = self.batch_indices.device
        if isinstance(self.position, int):
            mask = torch.ones(len(self.batch_indices), self.kv_length, dtype=torch.bool, device=device)
        else:
            mask = torch.arange(self.kv_length, device=device) <= self.prompt_length + self.num_generated[:, None]
        if attention_mask is not None:
            mask[:, : attention_mask.shape[1]] &= attention_mask[self.batch_indices]
        return mask

    def compute_self_attention(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        """Cache each row's new key and value, and attend to its prefix. Tensors are (num_rows, heads, head_dim)."""
        raise NotImplementedError

    def compute_cross_attention(
        self, kv_cache: LayerKVCache, queries: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        """Attend to the encoder's `kv_cache`. `queries` and the result are (num_rows, num_heads, head_dim)."""
        return self._attend_per_input(kv_cache, queries, params, params.build_bias, "cross")

    def _attend_per_input(
        self,
        kv_cache: LayerKVCache,
        queries: torch.Tensor,
        params: AttentionParams,
        build_bias: Callable[[torch.dtype], torch.Tensor | None],
        *key: Any,
    ) -> torch.Tensor:
        """Attend to keys that are stored per input. Both branches compute the softmax on float32 scores."""
        layout, num_heads, num_kv_heads = self.layout, queries.shape[1], kv_cache.keys.shape[1]
        if params.softcap or params.sinks is not None:
            dtype = get_accumulation_dtype(queries.dtype)
            bias = self._memoize(lambda: build_bias(dtype), params, *key)
            scores = layout.compute_scores(queries.to(dtype) * params.scale, kv_cache.keys)
            return layout.apply_weights(params.compute_weights(scores, bias), kv_cache.values)

        def build_scattered_bias() -> torch.Tensor | None:
            bias = build_bias(queries.dtype)
            return None if bias is None else layout.scatter_bias(bias, num_heads, num_kv_heads)

        bias = self._memoize(build_scattered_bias, params, num_heads, num_kv_heads, *key)
        keys, values = layout.slice_batch(kv_cache.keys), layout.slice_batch(kv_cache.values)
        queries = layout.scatter_rows(queries, num_kv_heads)
        return layout.gather_rows(F.scaled_dot_product_attention(queries, keys, values, bias, scale=params.scale))

    def _memoize(self, compute: Callable[[], Any], params: AttentionParams, *key: Any) -> Any:
        """Return `compute()`, cached for the layers of this step with the same mask, position bias and `key`."""
        key = (id(params.mask), id(params.position_bias), *key)
        if (entry := self._memo.get(key)) is None:
            entry = self._memo[key] = params, compute()  # the reference to `params` prevents reuse of the ids
        return entry[1]


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
