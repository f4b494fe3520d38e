"""Static buffers, and the CUDA graphs that read and write them. One call uses a workspace at a time."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from dbs_hf.graphs.capture import capture_graph, get_storage_address

logger = logging.getLogger("dbs_hf")

#: A graph holds driver memory, which `size_bytes` cannot count. Further variants of a function run eagerly.
MAX_GRAPHS_PER_FUNCTION = 32
#: A function's name, followed by the values that select its variant.
GraphKey = tuple[str, *tuple[Hashable, ...]]


def round_up_to_bucket(length: int) -> int:
    """Return the capacity for `length` positions: 8, a multiple of 32, or one of four sizes per power of two."""
    granularity = 8 if length <= 8 else max(32, 1 << (length.bit_length() - 3))
    return max(-(-length // granularity), 1) * granularity


class GraphWorkspace:
    """Runs functions on static buffers: eagerly the first time, and from then on by replaying a graph.

    `weight_addresses` are the storages outside the workspace that a graph may read. If it is None, nothing is captured.
    """

    def __init__(self, device: torch.device, weight_addresses: Iterable[int] | None = None) -> None:
        self.device = device
        self.size_bytes = 0
        self._captures = weight_addresses is not None
        self._stable_addresses = set(weight_addresses or ())
        self._buffers: dict[Hashable, torch.Tensor] = {}
        #: Key → the graph and its result, or None if the capture failed.
        self._graphs: dict[GraphKey, tuple[Any, Any] | None] = {}

    def get_buffer(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Return the same memory for the same arguments, with whatever an earlier call left in it."""
        key = name, tuple(shape), dtype
        if key not in self._buffers:
            buffer = self._buffers[key] = torch.empty(shape, dtype=dtype, device=self.device)
            self._stable_addresses.add(get_storage_address(buffer))
            self.size_bytes += buffer.nbytes
        return self._buffers[key]

    def store(
        self, name: Hashable, tensor: torch.Tensor, dim: int = 0, capacity: int | None = None, fill_value: float = 0
    ) -> torch.Tensor:
        """Copy `tensor` to the buffer `name`, padded along `dim` to `capacity`, and return the buffer."""
        if capacity is None or capacity == tensor.shape[dim]:
            return self.get_buffer(name, tensor.shape, tensor.dtype).copy_(tensor)
        shape = list(tensor.shape)
        shape[dim] = capacity
        buffer = self.get_buffer(name, shape, tensor.dtype).fill_(fill_value)
        buffer.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
        return buffer

    def has_graph(self, key: GraphKey) -> bool:
        return self._graphs.get(key) is not None

    def run[Result](self, key: GraphKey, function: Callable[[], Result]) -> Result:
        """Return `function()`, which must read only buffers and weights, and return only buffers.

        `key` must determine the kernels that it launches and the buffers that they use. A capture calls `function` once
        more, so its effects in Python must be idempotent.
        """
        if entry := self._graphs.get(key):
            entry[0].replay()
            return entry[1]
        result = function()  # also allocates the buffers, and initializes libraries such as cuBLAS
        if self._captures and key not in self._graphs and self._count_variants(key[0]) < MAX_GRAPHS_PER_FUNCTION:
            self._graphs[key] = None
            # No graph keeps a result in the pool, so all can share one, in any order of replay.
            pool = next((entry[0].pool() for entry in self._graphs.values() if entry), None)
            try:
                graph, pool_bytes = capture_graph(function, self.device, pool, self._stable_addresses)
            except Exception as error:
                logger.info("The step runs eagerly, since its capture failed: %s", f"{type(error).__name__}: {error}")
            else:
                self._graphs[key] = graph, result
                self.size_bytes += pool_bytes
                logger.debug("Captured a CUDA graph. Its workspace now holds %d bytes", self.size_bytes)
        return result

    def discard_graph(self, key: GraphKey) -> None:
        """Run `key` eagerly from now on."""
        self._graphs[key] = None

    def _count_variants(self, function_name: str) -> int:
        return sum(key[0] == function_name for key in self._graphs)
