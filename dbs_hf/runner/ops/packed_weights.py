"""Packed copies of weights: made once they pay, bounded in size, validated on every call, freed with their model."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import psutil
import torch
import xxhash
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dbs_hf.errors import read_memory_limit
from dbs_hf.runner.ops import kernel_selection, kernels
from dbs_hf.runner.ops.kernels import PackedWeight, PackingKernel

LIMIT_ENV_VAR = "DBS_HF_PACKED_MB"
_DEFAULT_LIMIT_MB = 2048
#: Packing takes as long as it saves in about 25 decode steps. A first call packs if it must run this many.
_MIN_STEPS_TO_PACK = 32
_MIN_PARALLEL_HASH_BYTES = 16 << 20


class _CacheEntry(NamedTuple):
    #: (packed weight, out_features) for consecutive ranges of output features.
    parts: list[tuple[PackedWeight, int]]
    #: The quantization, the compute dtype, and whether the weights are transposed.
    variant: tuple[str | None, torch.dtype, bool]
    #: The id and the digest of each weight.
    digests: list[tuple[int, Any]]
    num_bytes: int


#: The first of the weights that an entry packs → their count → the entry. A layer may run both alone and fused.
_entries = WeakIdKeyDictionary()
_searched_models: WeakSet[nn.Module] = WeakSet()
_lock = threading.RLock()


def _reset_lock() -> None:
    """The thread that held the lock during a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_reset_lock)


def _list_entries() -> list[_CacheEntry]:
    return [entry for entries in _entries.values() for entry in entries.values()]


def get_packed_bytes() -> int:
    """Return the total size of the packed weights of all models."""
    with _lock:
        return sum(entry.num_bytes for entry in _list_entries())


class PackedWeightCache:
    """Provides packed weights for one call of `model`.

    Attributes:
        weights: The matrices of the model's fast linear layers, each of which adds its own.
        should_pack: Whether to make missing copies. Existing ones are used in any case.
    """

    def __init__(self, model: nn.Module | None = None, quantization: str | None = None) -> None:
        self.quantization, self.kernel_setting = quantization, kernel_selection.get_kernel_setting()
        #: Maps whether a product has few rows to the kernel for unpacked weights.
        self.get_unpacked_kernel = cache(partial(kernel_selection.select_unpacked_kernel, self.kernel_setting))
        self.weights: list[torch.Tensor] = []
        # With pinned kernels or quantization, a result must not depend on earlier calls.
        self._always_pack = quantization is not None or self.kernel_setting != "auto"
        self.is_first_call = not self._always_pack and model not in _searched_models
        self.should_pack = not self.is_first_call
        self._model, self._added_bytes = model, 0

    def start_search(self, min_steps: int) -> None:
        """Record that the model runs a search of at least `min_steps` decode steps."""
        self.should_pack |= min_steps >= _MIN_STEPS_TO_PACK
        if self._model is not None:
            _searched_models.add(self._model)

    @cached_property
    def scratch(self) -> torch.Tensor:
        """A buffer for converted blocks of unpacked weights."""
        with torch.inference_mode(False):  # the prefill and the steps both write to it
            return kernels.allocate_scratch()

    @cached_property
    def fits_whole_model(self) -> bool:
        return sum(weight.nbytes for weight in self.weights) <= _get_limit_bytes()

    def get_packed(
        self, weights: Sequence[torch.Tensor], transposed: bool = False, dtype: torch.dtype = torch.float32
    ) -> list[tuple[PackedWeight, int]] | None:
        """Return the packed parts of `weights`, concatenated by output feature, or None if they stay unpacked."""
        variant = self.quantization, dtype, transposed
        with _lock:
            entries = _entries.setdefault(weights[0], {})
            if entry := entries.get(len(weights)):
                is_current = entry.variant == variant and entry.digests == self._get_digests(weights)
                if is_current and (self.quantization or self._initial_bytes + self._added_bytes <= self._limit_bytes):
                    return entry.parts
                # Weights that change between calls, as in training, would be packed for a single use.
                self.should_pack &= self._always_pack or entry.variant != variant
                self._added_bytes -= entries.pop(len(weights)).num_bytes
                del entry  # free the stale copy first
            matrices = [weight.detach().T if transposed else weight.detach() for weight in weights]
            if not self.should_pack or (kernel := self._select_kernel(matrices, dtype)) is None:
                return None
            num_bytes = kernel.compute_packed_bytes(matrices)
            entry = _CacheEntry(_pack_matrices(kernel, matrices), variant, self._get_digests(weights), num_bytes)
            entries[len(weights)] = entry
            self._added_bytes += num_bytes
            return entry.parts

    def _select_kernel(self, matrices: list[torch.Tensor], dtype: torch.dtype) -> PackingKernel | None:
        if self.quantization:
            return kernel_selection.select_int8_kernel(self.kernel_setting)
        free_bytes = self._budget_bytes - self._added_bytes
        if free_bytes < kernels.FBGEMM_FLOAT16.compute_packed_bytes(matrices):  # the selection would read the weights
            return None
        kernel = kernel_selection.select_packing_kernel(self.kernel_setting, matrices, dtype)
        return kernel if kernel and kernel.compute_packed_bytes(matrices) <= free_bytes else None

    @cached_property
    def _limit_bytes(self) -> int:
        return _get_limit_bytes()

    @cached_property
    def _initial_bytes(self) -> int:
        return get_packed_bytes() - self._added_bytes

    @cached_property
    def _budget_bytes(self) -> int:
        """The bytes that this call may add."""
        return min(self._limit_bytes, (_get_available_memory() + get_packed_bytes()) // 4) - self._initial_bytes

    def _get_digests(self, weights: Sequence[torch.Tensor]) -> list[tuple[int, Any]]:
        return [(id(weight), self._cached_digests.get(id(weight)) or _hash_weight(weight)) for weight in weights]

    @cached_property
    def _cached_digests(self) -> dict[int, Any]:
        """The current digests of the model's weights that have packed copies, computed on PyTorch's thread count."""
        packed_ids = {weight_id for entry in _list_entries() for weight_id, _ in entry.digests}
        weights = {id(weight): weight for weight in self.weights if id(weight) in packed_ids}
        weights = dict(sorted(weights.items(), key=lambda item: -item[1].nbytes))
        if torch.get_num_threads() == 1 or sum(weight.nbytes for weight in weights.values()) < _MIN_PARALLEL_HASH_BYTES:
            return dict(zip(weights, map(_hash_weight, weights.values()), strict=True))
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            return dict(zip(weights, executor.map(_hash_weight, weights.values()), strict=True))


def _pack_matrices(kernel: PackingKernel, matrices: list[torch.Tensor]) -> list[tuple[PackedWeight, int]]:
    """Pack the concatenated `matrices`, in several parts if they need a temporary that exceeds one scratch buffer."""
    first = matrices[0]
    if len(matrices) == 1 and first.is_contiguous() and (first.dtype == kernel.dtype or kernel.bytes_per_weight == 1):
        return [(kernel.pack(first), len(first))]
    groups = [matrices]
    if sum(map(torch.numel, matrices)) > kernels.SCRATCH_ELEMENTS:
        groups = [[part] for matrix in matrices for part in kernels.split_rows(matrix, kernels.SCRATCH_ELEMENTS)]
    scratch = kernels.allocate_scratch(max(sum(map(torch.numel, group)) for group in groups)).view(kernel.dtype)
    return [(kernel.pack(kernels.copy_to_scratch(scratch, *group)), sum(map(len, group))) for group in groups]


def _hash_weight(weight: torch.Tensor) -> tuple[Any, ...]:
    """Hash every byte, because version counters miss edits through `.data` and NumPy."""
    data = np.from_dlpack(weight.detach().contiguous().view(torch.uint8))  # `.numpy()` would forbid later resizing
    return xxhash.xxh3_64_intdigest(data), weight.shape, weight.dtype


def _get_limit_bytes() -> int:
    return read_memory_limit(LIMIT_ENV_VAR, _DEFAULT_LIMIT_MB << 20)


def _get_available_memory() -> int:
    """Return the available memory in bytes, capped by the container's limit."""
    available = psutil.virtual_memory().available
    for limit_file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if os.access(limit_file, os.R_OK) and (limit := Path(limit_file).read_text().strip()).isdecimal():
            available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return available
