"""Attention on a CPU: dense products with each input's shared keys, and sparse products that read slots in place.

A narrow step is bound by the overhead of its operators. So buffers and views are built once per step, for all layers,
and copies go through NumPy, whose calls cost a third of PyTorch's.
"""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import torch

from dbs_hf.runner.attention.base import AttentionParams, LayerKVCache, SharedPrefixLayout, get_accumulation_dtype


class KVOperands(NamedTuple):
    """Keys (..., head_dim, n) and values (..., n, head_dim), as the right operands of the two products."""

    keys: torch.Tensor
    values: torch.Tensor
    num_kv_heads: int


def build_dense_operands(kv_cache: LayerKVCache) -> KVOperands:
    """Return one matrix per (input, KV head). `kv_cache` is converted in place, so only one copy stays allocated."""
    dtype = get_accumulation_dtype(kv_cache.keys.dtype)
    kv_cache.keys, kv_cache.values = (part.to(dtype).contiguous() for part in (kv_cache.keys, kv_cache.values))
    return KVOperands(kv_cache.keys.flatten(0, 1).mT, kv_cache.values.flatten(0, 1), kv_cache.keys.shape[1])


class AttentionPlan:
    """The buffers of one step, for the layers with the same shapes, mask and position bias.

    A buffer has one row per query vector. With `dense` operands, the rows are in the order (input, KV head, sequence,
    query head), and every input is padded to the same number of sequences.
    """

    def __init__(
        self,
        query_shape: tuple[int, ...],
        dense: KVOperands | None,
        slots: KVOperands | None,
        bias: torch.Tensor | None,
        layout: SharedPrefixLayout,
        slot_tables: np.ndarray,
    ) -> None:
        """`bias` is (num_rows or 1, num_heads or 1, n): the columns of the dense keys, then those of the slots."""
        num_rows, num_heads, head_dim = query_shape
        dtype = next(filter(None, (dense, slots))).keys.numpy().dtype
        if dense:
            #: (num_rows, num_heads): the buffer row of each query vector.
            self._indices, self._size = layout.compute_vector_indices(num_heads, dense.num_kv_heads)
        else:
            self._indices, self._size = np.arange(num_rows * num_heads).reshape(num_rows, -1), num_rows * num_heads
        dense_length, slot_length = dense.keys.shape[2] if dense else 0, slot_tables.shape[1] if slots else 0
        self._queries = np.zeros((self._size, head_dim), dtype)
        self._bias = None if bias is None else self._scatter(bias.numpy(), bias.shape[-1])
        #: The softmax replaces the scores by the weights.
        self._scores = np.empty((self._size, dense_length + slot_length), dtype)
        self._score_tensor = torch.from_numpy(self._scores)

        if dense:
            start, stop = layout.batch_slice.start * dense.num_kv_heads, layout.batch_slice.stop * dense.num_kv_heads
            self._dense_slice = None if stop - start == len(dense.keys) else slice(start, stop)
            self._dense_scores = np.empty((self._size, dense_length), dtype) if slots else self._scores
            self._dense_queries, self._dense_product, self._dense_weights = (
                torch.from_numpy(array.reshape(stop - start, -1, array.shape[1]))
                for array in (self._queries, self._dense_scores, self._scores[:, :dense_length])
            )
        if slots:
            self._slot_scores = np.empty((self._size, slot_length), dtype) if dense else self._scores
            self._slot_weights, self._slot_queries = self._scores[:, dense_length:], torch.from_numpy(self._queries)
            self._build_sparse_matrix(slots, slot_tables, num_heads)

    def attend(
        self, queries: np.ndarray, dense: KVOperands | None, slots: KVOperands | None, params: AttentionParams
    ) -> np.ndarray:
        """(num_rows, num_heads, head_dim) → (num_rows, num_heads, the values' head_dim)"""
        self._queries[self._indices] = queries
        if dense:
            if self._dense_slice:
                dense = dense._replace(keys=dense.keys[self._dense_slice], values=dense.values[self._dense_slice])
            self._dense_product.baddbmm_(self._dense_queries, dense.keys, beta=0, alpha=params.scale)
        if slots:
            self._slot_scores.fill(0)  # `beta=0` would propagate NaN from uninitialised memory
            matrix = self._sparse_matrix
            torch.sparse.sampled_addmm(matrix, self._slot_queries, slots.keys, alpha=params.scale, out=matrix)
        if dense and slots:
            np.concatenate((self._dense_scores, self._slot_scores), axis=1, out=self._scores)
        self._apply_softmax(params)
        if dense:
            output = torch.bmm(self._dense_weights, dense.values).numpy().reshape(self._size, -1)
        if dense and slots:
            self._slot_scores[:] = self._slot_weights
            output += torch.embedding_bag(slots.values, *self._bag_arguments)[0].numpy()
        elif slots:
            output = torch.embedding_bag(slots.values, *self._bag_arguments)[0].numpy()
            return output.reshape(*self._indices.shape, -1)
        return output.take(self._indices, 0)

    def _apply_softmax(self, params: AttentionParams) -> None:
        scores = self._score_tensor
        if params.softcap or params.sinks is not None:
            if params.sinks is not None:
                sinks = self._scatter(params.sinks.detach().to(scores.dtype).numpy()[:, None], 1)
                params = params._replace(sinks=torch.from_numpy(sinks[:, 0]))
            scores.copy_(params.compute_weights(scores, None if self._bias is None else torch.from_numpy(self._bias)))
            return
        if self._bias is not None:
            self._scores += self._bias
        torch.softmax(scores, -1, out=scores)

    def _scatter(self, array: np.ndarray, length: int) -> np.ndarray:
        """(num_rows or 1, num_heads or 1, length) → (buffer rows, length), with zeros in the padding."""
        buffer = np.zeros((self._size, length), array.dtype)
        buffer[self._indices] = array
        return buffer

    def _build_sparse_matrix(self, slots: KVOperands, slot_tables: np.ndarray, num_heads: int) -> None:
        """View `_slot_scores` as a CSR matrix with one column per (slot, KV head)."""
        length, kv_head_indices = slot_tables.shape[1], np.arange(num_heads) // (num_heads // slots.num_kv_heads)
        columns = self._scatter(slot_tables[:, None] * slots.num_kv_heads + kv_head_indices[:, None], length)
        starts = np.arange(0, columns.size + 1, length)
        arrays = starts, starts[:-1], columns.ravel(), self._slot_scores.ravel()
        row_starts, bag_starts, flat_columns, values = map(torch.from_numpy, arrays)
        _suppress_sparse_beta_warning()
        self._sparse_matrix = torch.sparse_csr_tensor(
            row_starts, flat_columns, values, (self._size, len(slots.values)), device="cpu", check_invariants=False
        )
        self._bag_arguments = flat_columns, bag_starts, False, 0, False, values


@functools.cache
def _suppress_sparse_beta_warning() -> None:
    """Trigger PyTorch's once-per-process warning that sparse tensors are in beta, with warnings ignored."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
