"""Graphs of the emulated device, with the interface and the hazards of `torch.cuda.CUDAGraph`."""

import threading
import time
import weakref
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

#: "kernels", "uploads" and "reads" outside graphs, and "captures" and "replays".
counters = Counter()
_capture_lock = threading.Lock()
_thread_state = threading.local()


def get_capturing_graph():
    return getattr(_thread_state, "graph", None)


class Graph:
    """A capture leaves memory unchanged. A replay repeats the kernels on the same addresses, and none of the Python."""

    def __init__(self):
        self._kernels = []
        #: Address → weak reference, for storages from outside the capture. A graph does not keep them alive.
        self._external_storages = {}
        self._internal_addresses = set()
        self._undo_log = {}
        self._replay_lock = threading.Lock()

    def pool(self):
        return 0, id(self)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not _capture_lock.acquire(blocking=False):
            raise AssertionError("Two captures are in progress in one process")
        _thread_state.graph = self
        time.sleep(0.001)  # yields the interpreter, so that an unguarded capture in another thread overlaps

    def capture_end(self):
        for storage, contents in self._undo_log.values():
            storage.copy_(contents)
        self._undo_log.clear()
        _thread_state.graph = None
        _capture_lock.release()
        counters["captures"] += 1

    def register_operands(self, operands, mutated):
        for tensor in operands:
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.data_ptr() not in self._internal_addresses:
                self._external_storages[storage.data_ptr()] = weakref.ref(storage)
        for storage in (tensor.untyped_storage() for tensor in mutated):
            if storage.data_ptr() in self._external_storages and storage.data_ptr() not in self._undo_log:
                self._undo_log[storage.data_ptr()] = storage.host_storage, storage.host_storage.clone()

    def record_kernel(self, operator, host_args, host_kwargs, host_result):
        outputs = [value for value in tree_leaves(host_result) if isinstance(value, torch.Tensor)]
        self._internal_addresses |= {output.untyped_storage().data_ptr() for output in outputs}
        self._internal_addresses -= self._external_storages.keys()
        self._kernels.append((operator, host_args, host_kwargs, outputs))

    def replay(self):
        if any(reference() is None for reference in self._external_storages.values()):
            raise AssertionError("A graph was replayed on freed memory")
        if not self._replay_lock.acquire(blocking=False):
            raise AssertionError("Two threads replay one graph")
        counters["replays"] += 1
        with torch.inference_mode():
            for operator, args, kwargs, outputs in self._kernels:
                results = [value for value in tree_leaves(operator(*args, **kwargs)) if isinstance(value, torch.Tensor)]
                for output, result in zip(outputs, results, strict=True):
                    if output is not result:
                        output.copy_(result)
        self._replay_lock.release()
