"""Captures a function as a CUDA graph, and rejects the operators that a replay could not repeat."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

#: PyTorch allows one capture at a time in a process, and a device-wide synchronization fails during it.
capture_lock = threading.Lock()
#: The bitsandbytes operators without a host sync. The 8-bit ones search for outliers on the host.
_BNB_4BIT_OPS = ("4bit", "dequantize_blockwise")
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_aten = torch.ops.aten


class CaptureError(Exception):
    """The function cannot be replayed. The message gives the reason."""


def supports_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


def get_storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class CaptureGuard(TorchDispatchMode):
    """Raises `CaptureError` before an operator that needs the host, or that reads memory of unknown lifetime.

    A graph holds raw pointers. It may read only the storages in `stable_addresses` and its own temporaries.
    """

    def __init__(self, stable_addresses: set[int]) -> None:
        super().__init__()
        self._known_addresses = set(stable_addresses)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented  # a subclass, such as a quantized weight, lowers the operator to plain tensors
        # Under `inference_mode`, composite operators such as `bool(x)` arrive undecomposed, which hides the sync.
        # One with a fused CUDA kernel, such as RMSNorm, must stay whole, or the graph would hold its slow fallback.
        if torch.is_inference_mode_enabled() and not operator.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA):
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        if _requires_host_sync(operator, tensors, kwargs.get("device")):
            raise CaptureError(f"{operator} requires a host sync")
        is_factory = operator.overloadpacket.__name__.startswith("new_")  # which reads only dtype and device
        for tensor in () if is_factory else tensors:
            if tensor.numel() and not tensor.is_cpu and get_storage_address(tensor) not in self._known_addresses:
                raise CaptureError(f"{operator} reads a tensor of shape {tuple(tensor.shape)} that later calls lack")
        result = operator(*args, **kwargs)
        outputs = (value for value in tree_leaves(result) if isinstance(value, torch.Tensor))
        self._known_addresses.update(map(get_storage_address, outputs))
        return result


def _requires_host_sync(operator: Any, tensors: list[torch.Tensor], target_device: torch.device | None) -> bool:
    """Whether an operator reads a value on the host, has a data-dependent shape, or copies between devices."""
    if operator.namespace not in ("aten", "prim"):  # third-party operators are opaque
        return not (operator.namespace == "bitsandbytes" and any(name in operator.name() for name in _BNB_4BIT_OPS))
    packet = operator.overloadpacket
    if packet is _aten._grouped_mm:  # the fallback kernel loops over experts on the host
        x = tensors[0]
        return not (
            x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
        )
    if packet in (_aten.index, _aten.index_put, _aten.index_put_):
        indices = tensors[1:] if packet is _aten.index else tensors[1:-1]
        return any(index.dtype == torch.bool or index.is_cpu for index in indices)
    if packet in (_aten._to_copy, _aten.copy_):
        return len({tensor.device.type for tensor in tensors} | {(target_device or tensors[0].device).type}) > 1
    if packet is _aten.lift_fresh:  # a CPU scalar is passed as a kernel argument
        return not (tensors[0].is_cpu and tensors[0].ndim == 0)
    return not _VALUE_DEPENDENT.isdisjoint(operator.tags)


@functools.cache
def _get_capture_stream(device: torch.device, replay_stream: Any) -> Any:
    """Graphs captured on one stream can share its cuBLAS workspace, so they must also be replayed on one stream.

    PyTorch cycles through 32 streams per priority. At the default priority, another thread's `Stream()` could be this
    one, and its kernels would be captured and not run.
    """
    return torch.get_device_module(device).Stream(device, priority=-1)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collecting a model destroys its graphs, which can invalidate a capture in the same thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture_graph(
    function: Callable[[], Any], device: torch.device, pool: Any, stable_addresses: set[int]
) -> tuple[Any, int]:
    """Return the graph of `function`, whose kernels do not run, and the bytes that it added to the memory `pool`.

    `torch.cuda.graph` would also synchronize the device and empty the allocator's cache.
    """
    module = torch.get_device_module(device)
    stream = _get_capture_stream(device, module.current_stream(device))

    def record(function: Callable[[], Any], pool: Any) -> Any:
        graph = module.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            with CaptureGuard(stable_addresses):
                function()
        finally:
            graph.capture_end()
        return graph

    with capture_lock, _disable_garbage_collection(), module.device(device), module.stream(stream):
        reserved_bytes = module.memory_reserved(device)
        try:
            graph = record(function, pool)
        except BaseException:
            # An invalidated capture leaves the CUDA RNG unusable until another capture succeeds.
            record(lambda: torch.zeros(1, device=device), None)
            raise
        return graph, max(module.memory_reserved(device) - reserved_bytes, 0)
