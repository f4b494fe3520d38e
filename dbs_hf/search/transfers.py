"""Moves nested lists of arrays between the host and a device, in one transfer each way."""

import math
from itertools import chain

import numpy as np
import torch

from dbs_hf.search.topk import is_host

#: The shape of each tensor, and whether it holds floats.
TensorSpecs = list[list[tuple[torch.Size, bool]]]


def copy_to_device(lists: list[list[np.ndarray]], device: torch.device) -> list[list[torch.Tensor]]:
    if is_host(device) or not any(lists):
        return [[torch.from_numpy(array) for array in arrays] for arrays in lists]
    # CUDA stages pageable memory before the call returns, so there is no need to wait for the forward pass.
    return unpack_tensors(pack_arrays(lists).to(device, non_blocking=device.type == "cuda"), lists)


def copy_to_host(lists: list[list[torch.Tensor]]) -> list[list[np.ndarray]]:
    if is_host(lists[0][0].device):
        return [[tensor.numpy() for tensor in tensors] for tensors in lists]
    return read_arrays(*pack_tensors(lists))


def pack_arrays(lists: list[list[np.ndarray]]) -> torch.Tensor:
    """Concatenate int64 arrays and the bits of float32 arrays to one int64 tensor on the host."""
    words = [(array.view(np.int32) if array.dtype == np.float32 else array).ravel() for array in chain(*lists)]
    return torch.from_numpy(np.concatenate(words, dtype=np.int64))


def unpack_tensors(packed: torch.Tensor, lists: list[list[np.ndarray]]) -> list[list[torch.Tensor]]:
    """Invert `pack_arrays(lists)` on the device."""
    parts = iter(packed.split([array.size for array in chain(*lists)]))

    def unpack_next(array: np.ndarray) -> torch.Tensor:
        return (next(parts).int().view(torch.float32) if array.dtype == np.float32 else next(parts)).view(array.shape)

    return [[unpack_next(array) for array in arrays] for arrays in lists]


def pack_tensors(lists: list[list[torch.Tensor]]) -> tuple[torch.Tensor, TensorSpecs]:
    """Concatenate float32 tensors, and int64 tensors whose values fit 32 bits, to one int32 tensor."""
    words = [(t.view(torch.int32) if t.is_floating_point() else t.int()).flatten() for t in chain(*lists)]
    return torch.cat(words), [[(tensor.shape, tensor.is_floating_point()) for tensor in tensors] for tensors in lists]


def read_arrays(packed: torch.Tensor, specs: TensorSpecs) -> list[list[np.ndarray]]:
    """Invert `pack_tensors` on the host, after a blocking read."""
    words, offset = packed.cpu().numpy(), 0

    def unpack_next(shape: torch.Size, is_float: bool) -> np.ndarray:
        nonlocal offset
        part = words[offset : (offset := offset + math.prod(shape))].reshape(shape)
        return part.view(np.float32) if is_float else part.astype(np.int64)

    return [[unpack_next(*spec) for spec in tensor_specs] for tensor_specs in specs]
