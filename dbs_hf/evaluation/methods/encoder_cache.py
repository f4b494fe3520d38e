"""Run the encoder once per batch, for any number of decoding methods."""

import copy
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel


def read_clock(device: torch.device) -> float:
    """Return process time on a CPU, which other processes barely affect, and wall time on an accelerator."""
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()


@contextmanager
def cache_encoder_outputs(model: PreTrainedModel) -> Iterator[dict[int, float]]:
    """Memoize the text or image encoder. Yield the seconds saved, by cache entry, since the dict was last cleared."""
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model.get_encoder(modality="image")
    saved_seconds: dict[int, float] = {}
    if encoder is model:
        yield saved_seconds
        return
    forward = encoder.forward
    entries: list[tuple[Any, Any, float]] = []

    @functools.wraps(forward)
    def cached_forward(*args: Any, **kwargs: Any) -> Any:
        for index, (arguments, output, seconds) in enumerate(entries):
            if _are_equal(arguments, (args, kwargs)):
                saved_seconds.setdefault(index, seconds)
                return copy.copy(output)  # `generate` reassigns the fields of the output
        start_time = read_clock(model.device)
        output = forward(*args, **kwargs)
        saved_seconds[len(entries)] = 0.0  # the caller's own clock covers this pass
        entries.append(((args, kwargs), output, read_clock(model.device) - start_time))
        return copy.copy(output)

    encoder.forward = cached_forward
    try:
        yield saved_seconds
    finally:
        del encoder.forward


def _are_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_are_equal, first, second, strict=True))
    return bool(first == second)
