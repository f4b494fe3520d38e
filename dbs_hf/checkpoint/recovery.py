"""Splits a batch that runs out of memory or has an invalid input, and runs the halves."""

import gc
from collections.abc import Callable

import torch

from dbs_hf.errors import DataError

_ALLOCATOR_MESSAGES = ("out of memory", "DefaultCPUAllocator")  # the CPU and MPS allocators raise a RuntimeError


def run_with_bisection[Result](
    run_batch: Callable[[list[int]], list[Result]], indices: list[int], record_errors: bool
) -> list[Result | DataError]:
    """Return `run_batch(indices)`. With `record_errors`, an input that fails alone gets its error as its result."""
    if not indices:
        return []
    try:
        return list(run_batch(indices))
    except DataError as error:
        if not record_errors:
            raise
        failure = DataError(str(error))
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error) or (len(indices) == 1 and not record_errors):
            raise
        failure = DataError("the search ran out of memory in a batch of one input")
    gc.collect()  # outside the `except` block, whose traceback refers to the tensors of the failed batch
    if len(indices) == 1:
        return [failure]
    halves = indices[: len(indices) // 2], indices[len(indices) // 2 :]
    return [result for half in halves for result in run_with_bisection(run_batch, half, record_errors)]


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        message in str(error) for message in _ALLOCATOR_MESSAGES
    )
