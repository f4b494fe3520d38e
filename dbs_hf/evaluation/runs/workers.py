"""The ranks of `accelerate launch`. Rank 0 distributes the batches, and is the only one to access the run directory."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env

# The other ranks wait in a collective while rank 0 scores a tuning grid, which can exceed NCCL's default of 10 minutes.
# torch.distributed has no infinite timeout. This one, 24.8 days, is the longest that fits in 32-bit milliseconds.
_COLLECTIVE_TIMEOUT = timedelta(milliseconds=2**31 - 1)


class WorkerGroup:
    def __init__(self) -> None:
        use_cpu = not torch.accelerator.is_available() or parse_flag_from_env("ACCELERATE_USE_CPU")
        self._state = PartialState(cpu=use_cpu, timeout=_COLLECTIVE_TIMEOUT)
        self.world_size: int = self._state.num_processes
        self.is_main: bool = self._state.is_main_process
        self.device: torch.device = self._state.device

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """On rank 0: yield `function(item)` for each item in order, while the other ranks `serve`."""
        for start in range(0, len(items), self.world_size):
            yield from self._run_round(function, list(items[start : start + self.world_size]))

    def serve(self, function: Callable[[Any], Any]) -> None:
        """On the other ranks: process items until rank 0 calls `shutdown`."""
        while self._run_round(function, []):
            pass
        self._state.destroy_process_group()

    def shutdown(self) -> None:
        if self.world_size > 1:
            broadcast_object_list([[]])
            self._state.destroy_process_group()

    def _run_round(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        """Broadcast rank 0's `items`, process one per rank, and gather the results."""
        [items] = broadcast_object_list([items])
        rank = self._state.process_index
        return gather_object([function(item) for item in items[rank : rank + 1]]) if items else []
