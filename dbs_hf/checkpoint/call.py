"""The implementation of `Checkpoint.__call__`: validation, batching, and the n-best list of each input."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import batched, chain
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from dbs_hf.checkpoint import batching
from dbs_hf.checkpoint.candidates import Candidate
from dbs_hf.checkpoint.options import build_single_batch_error, find_row_dependent_option
from dbs_hf.checkpoint.recovery import run_with_bisection
from dbs_hf.checkpoint.validation import find_error, prepare_requests
from dbs_hf.errors import DataError, require_integer
from dbs_hf.request import Request

if TYPE_CHECKING:
    from dbs_hf.checkpoint.core import Checkpoint

logger = logging.getLogger(__name__)


class NBestList(list[dict[str, Any]]):
    """The candidates of one input, best first."""

    error: str | None = None  # with `on_error="record"`, why the input has no candidates
    truncated: bool = False  # whether `truncate=True` shortened the input


def run_call(
    checkpoint: Checkpoint,
    inputs: list[list[Request]],
    options: Mapping[str, Any],
    *,
    batch_size: int | None,
    progress: bool,
    record_errors: bool,
    truncate: bool,
) -> list[NBestList]:
    """`inputs` has the requests of each input: one, or one per audio segment."""
    input_indices = [index for index, input_requests in enumerate(inputs) for _ in input_requests]
    requests, lengths = prepare_requests(checkpoint, list(chain.from_iterable(inputs)), options, truncate)
    if not record_errors and (errors := list(filter(None, map(find_error, requests)))):
        heading = [f"{len(errors)} inputs are invalid:"] if len(errors) > 1 else []
        raise DataError("\n".join(heading + errors))

    def run_batch(indices: list[int]) -> list[list[Candidate]]:
        batch_options = batching.select_options(options, [input_indices[index] for index in indices])
        return checkpoint.run_requests([requests[index] for index in indices], **batch_options)

    option_name = find_row_dependent_option(options)
    is_single_batch = option_name is not None and len(inputs) > 1
    if option_name and is_single_batch:
        batches = iter([_plan_single_batch(requests, input_indices, option_name, batch_size)])
    else:  # with such an option, each audio segment must be the first input of its batch
        batches = _iter_batches(requests, lengths, options, 1 if option_name else batch_size)
    run = run_batch if is_single_batch else partial(run_with_bisection, run_batch, record_errors=record_errors)
    results: dict[int, list[Candidate] | DataError] = {}  # by request index
    with tqdm(total=len(requests), unit="input", delay=2, leave=False, disable=not progress) as progress_bar:
        for indices in batches:
            results.update(zip(indices, run(indices), strict=True))
            progress_bar.update(len(indices))

    nbest_lists = [NBestList() for _ in inputs]
    for index, request in enumerate(requests):
        nbest, result = nbest_lists[input_indices[index]], results[index]
        if isinstance(result, DataError):
            request, result = request.reject(result), []
        nbest.error, nbest.truncated = nbest.error or request.error, request.is_truncated
        fields = {"truncated": request.is_truncated} if truncate else {}
        timestamps = request.segment.timestamps if request.segment else {}
        nbest += [candidate.to_dict() | timestamps | fields for candidate in result]
    if errors := [nbest.error for nbest in nbest_lists if nbest.error]:
        logger.warning("%d of %d inputs have an `error`. The first: %s", len(errors), len(inputs), errors[0])
    return nbest_lists


def _iter_batches(
    requests: Sequence[Request], lengths: Sequence[int], options: Mapping[str, Any], batch_size: int | None
) -> Iterator[list[int]]:
    """Yield the request indices of the batches that the command forms from the same inputs."""
    if batch_size is None:
        has_media = any(request.image is not None or request.segment is not None for request in requests)
        batch_size = batching.get_default_batch_size(options, has_media)
    window_size = require_integer("batch_size", batch_size, 1) * batching.SORT_WINDOW_BATCHES
    for window in batched(range(len(requests)), window_size, strict=False):
        span = slice(window[0], window[-1] + 1)
        for indices in batching.plan_batches(requests[span], lengths[span], batch_size):
            yield [window[index] for index in indices]


def _plan_single_batch(
    requests: Sequence[Request], input_indices: list[int], option_name: str, batch_size: int | None
) -> list[int]:
    batch_size = require_integer("batch_size", batching.MAX_BATCH_TEXTS if batch_size is None else batch_size, 1)
    for index, (request, input_index) in enumerate(zip(requests, input_indices, strict=True)):
        if request.is_blank or input_index != index:
            cause = request.error or f"input {input_index} is blank or has several audio segments"
            raise build_single_batch_error(option_name, cause)
    if len(requests) > batch_size:
        raise build_single_batch_error(option_name, f"{len(requests)} inputs exceed `batch_size` ({batch_size})")
    return list(range(len(requests)))
