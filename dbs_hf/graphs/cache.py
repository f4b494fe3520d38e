"""Keeps idle workspaces between calls: per model, bounded in bytes, and leased to one call at a time."""

import itertools
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from dbs_hf.errors import read_memory_limit
from dbs_hf.graphs.capture import capture_lock, get_storage_address
from dbs_hf.graphs.workspace import GraphWorkspace

LIMIT_VARIABLE = "DBS_HF_GRAPH_MB"
_DEFAULT_MEMORY_SHARE = 0.1
_MAX_WORKSPACES = 64
_SCALAR_TYPES = {bool, int, float, str, type(None), torch.dtype}
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}


class _Entry(NamedTuple):
    release_index: int
    key: Any
    workspace: GraphWorkspace


_idle_entries: WeakKeyDictionary[nn.Module, list[_Entry]] = WeakKeyDictionary()
_release_counter = itertools.count()
_lock = threading.Lock()


@contextmanager
def lease_workspace(
    model: nn.Module, modules: Sequence[nn.Module], call_key: Hashable, device: torch.device
) -> Iterator[GraphWorkspace]:
    """Yield the workspace of an earlier call with the same `call_key` and state of `modules`, or a new one.

    It is freed with `model`. Graphs read the weights in place, so they follow edits; any other change is in the key.
    """
    limit_bytes = _get_limit_bytes(device)
    addresses: set[int] = set()
    state = [
        _snapshot_value(value, addresses)
        for module in modules
        for name, value in vars(module).items()
        # A tensor that is neither parameter nor buffer, such as `rope_deltas`, belongs to the call.
        if name not in _MODULE_INTERNALS and not isinstance(value, torch.Tensor)
    ]
    modes = torch.is_inference_mode_enabled(), torch.backends.cuda.matmul.fp32_precision
    key = call_key, device, torch.get_device_module(device).current_stream(device), modes, state
    with _lock:
        entries = _idle_entries.setdefault(model, [])
        index = next((index for index, entry in enumerate(entries) if entry.key == key), None)
        workspace = GraphWorkspace(device, addresses) if index is None else entries.pop(index).workspace
    try:
        yield workspace
    finally:
        with _lock:
            entries.append(_Entry(next(_release_counter), key, workspace))
            evicted = _evict_entries(device, limit_bytes)
        if evicted:
            with capture_lock:  # the allocator cannot reuse a graph's private pool until it has released it
                evicted.clear()
                torch.get_device_module(device).empty_cache()


def clear_workspaces(model: nn.Module) -> None:
    with _lock:
        _idle_entries.pop(model, None)


def _evict_entries(device: torch.device, limit_bytes: int) -> list[_Entry]:
    """Keep the most recently used workspaces of all models that fit `limit_bytes`, and return the others."""
    owned = [(entry, entries) for entries in _idle_entries.values() for entry in entries]
    evicted, kept_count = [], 0
    for entry, entries in sorted(owned, key=lambda pair: -pair[0].release_index):
        if entry.workspace.device != device:
            continue
        if entry.workspace.size_bytes <= limit_bytes and kept_count < _MAX_WORKSPACES:
            limit_bytes -= entry.workspace.size_bytes
            kept_count += 1
        else:
            entries.remove(entry)
            evicted.append(entry)
    return evicted


def _get_limit_bytes(device: torch.device) -> int:
    total_bytes = torch.get_device_module(device).get_device_properties(device).total_memory
    return read_memory_limit(LIMIT_VARIABLE, int(_DEFAULT_MEMORY_SHARE * total_bytes))


def _snapshot_value(value: Any, addresses: set[int]) -> Any:
    """Return what a capture would freeze of a module's attribute, and add its storages to `addresses`.

    That covers the weights' locations and scalars such as the active LoRA adapter, and refers to no module.
    """
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, torch.Tensor):
        is_wrapper = hasattr(value, "__tensor_flatten__")  # a quantized weight, whose attributes hold the data
        if not is_wrapper:
            addresses.add(get_storage_address(value))
        attributes = None if type(value) in (torch.Tensor, nn.Parameter) else _snapshot_value(vars(value), addresses)
        return 0 if is_wrapper else value.data_ptr(), value.dtype, value.shape, value.stride(), attributes
    if isinstance(value, dict):
        return [(name, _snapshot_value(item, addresses)) for name, item in value.items() if type(name) in _SCALAR_TYPES]
    if isinstance(value, list | tuple):
        return [_snapshot_value(item, addresses) for item in value]
    # bitsandbytes keeps the scales of a 4-bit weight in this class.
    return _snapshot_value(vars(value), addresses) if type(value).__name__ == "QuantState" else id(type(value))
