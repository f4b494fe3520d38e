"""Errors for invalid user input, and validation of numeric options."""

import math
import os
from numbers import Integral, Real
from typing import Any


class UsageError(ValueError):
    """An argument or an input is invalid. The command prints the message without a traceback."""


class DataError(UsageError):
    """An input file is missing or does not match its format."""


class InputError(DataError):
    """A constraint fails for one input of a batch. `Checkpoint` replaces its index with its label."""

    def __init__(self, batch_index: int, reason: str) -> None:
        super().__init__(batch_index, reason)
        self.batch_index, self.reason = batch_index, reason

    def __str__(self) -> str:
        return f"For input {self.batch_index} (counting from 0), {self.reason}"


def require_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    return int(_require_in_range(name, value, Integral, "an integer", minimum, maximum))


def require_number(name: str, value: object, minimum: float, maximum: float = math.inf) -> float:
    return float(_require_in_range(name, value, Real, "a finite number", minimum, maximum))


def _require_in_range(name: str, value: Any, cls: type, noun: str, minimum: float, maximum: float) -> Any:
    has_type = isinstance(value, cls) and not isinstance(value, bool)
    if not (has_type and minimum <= value <= maximum and value < math.inf):
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise UsageError(f"`{name}` must be {noun} {bounds}, but is {value!r}")
    return value


def read_memory_limit(variable: str, default_bytes: int) -> int:
    """Return in bytes the megabytes that the environment `variable` gives, or `default_bytes` if it is unset."""
    if not (limit := os.environ.get(variable)):
        return default_bytes
    if not limit.isdecimal():
        raise UsageError(f"{variable} must be a whole number of megabytes, but is {limit!r}")
    return int(limit) << 20
