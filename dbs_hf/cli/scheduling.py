"""Divides a job's batches among its ranks.

The inputs are sorted into batches within fixed windows, so that the batches are the same for any number of ranks.
A rank claims the next task when it is idle.
"""

import math
from collections.abc import Iterator
from itertools import batched

from dbs_hf.cli.batch_generator import BatchGenerator, print_message
from dbs_hf.cli.inputs import InputFactory, InputSource
from dbs_hf.cli.output import ResumeState
from dbs_hf.cli.parsing import Input
from dbs_hf.cli.ranks import RankGroup
from dbs_hf.errors import DataError

_ON_ERROR_HINT = "--on-error record skips invalid inputs, and --truncate shortens overlong ones"


class Scheduler:
    def __init__(
        self, generator: BatchGenerator, source: InputSource, input_count: int, done: ResumeState, group: RankGroup
    ) -> None:
        self._generator, self._source, self._done, self._group = generator, source, done, group
        self._input_count, self._window_size = input_count, generator.window_size

    def validate_inputs(self) -> None:
        """Report every unfinished input that is invalid, and raise `DataError` on all ranks if there is one."""
        claims, error_count, last_error = self._group.iter_claims("validation"), 0, None
        for offset, factories in self._iter_unfinished_windows():
            if next(claims):
                inputs = [create() for index, create in enumerate(factories, offset) if index not in self._done]
                for error in self._generator.find_errors(inputs):
                    if last_error:
                        print_message(f"error: {last_error}")
                    error_count, last_error = error_count + 1, error
        reports = self._group.all_gather([error_count, last_error])
        total_count, last_errors = sum(count for count, _ in reports), [error for _, error in reports if error]
        if total_count == 1:
            raise DataError(f"{last_errors[0]} ({_ON_ERROR_HINT})")
        if total_count:
            for error in last_errors if self._group.rank == 0 else []:
                print_message(f"error: {error}")
            self._group.all_gather(None)  # the launcher kills all ranks when the first one exits
            raise DataError(f"{total_count} of {self._input_count} inputs are invalid; {_ON_ERROR_HINT}")

    def iter_batches(self) -> Iterator[dict[int, Input]]:
        """Yield the batches that this rank claims, keyed by input index.

        A task is a whole window, so that only one rank tokenizes it. In the last windows a task is one batch, so
        that the ranks finish together.
        """
        claims, done = self._group.iter_claims("generation"), self._done
        first_shared_window = math.ceil(self._input_count / self._window_size) - self._group.size - 1
        for offset, factories in self._iter_unfinished_windows():
            is_shared = offset // self._window_size >= first_shared_window
            if is_shared or next(claims):
                for batch in self._generator.plan_batches([create() for create in factories], offset):
                    unfinished = {index: item for index, item in batch.items() if index not in done}
                    if unfinished and (not is_shared or next(claims)):
                        yield batch if done.has_partial_record else unfinished

    def _iter_unfinished_windows(self) -> Iterator[tuple[int, tuple[InputFactory, ...]]]:
        for window_index, factories in enumerate(
            batched(self._source.iter_factories(), self._window_size, strict=False)
        ):
            offset = window_index * self._window_size
            if not self._done.contains_range(offset, offset + len(factories)):
                yield offset, factories
