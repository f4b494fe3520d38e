"""The interface through which `SharedKVRunner` runs one decode step of a model."""

import copy
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from dbs_hf.runner.attention.base import AttentionMetadata, LayerKVCache

#: Some models mask tokens with logits below this value, which would dominate a comparison of the others.
_MASKED_LOGIT = -1e4


class UnsupportedModelError(Exception):
    """The model or call cannot use a faster path. The message gives the reason."""


@dataclass(eq=False)
class ParityResult:
    """A passed parity check, reused by later calls with the same model, code, config and input signature."""

    #: The tolerance of `logits_are_close` for the precision of the weights.
    tolerance: float
    #: Whether a CUDA graph replay of the step has matched an eager step.
    graph_verified: bool = False


class StoreInput(Protocol):
    def __call__(
        self, name: object, tensor: torch.Tensor, dim: int | None = None, fill_value: float = 0
    ) -> torch.Tensor:
        """Return a static copy of `tensor`. With `dim`, that dimension is padded with `fill_value` to its bucket."""
        ...


class DecodeModel:
    """One decode step: the model's `forward`, or a fused implementation."""

    #: Appears in log messages and in the key of the parity cache.
    name: str
    #: Indexed by the `layer` argument of `compute_self_attention`. `SharedKVRunner` clears the list.
    prompt_kv_caches: list[LayerKVCache]
    #: Passed to `compute_cross_attention`. The backend may replace their tensors.
    cross_kv_caches: list[LayerKVCache]
    #: Whether all rows of a step must extend sequences of the previous step.
    requires_lockstep = False
    #: None until the parity check has passed.
    parity_result: ParityResult | None = None

    def copy_for_parity_check(self, functions: list[Any]) -> DecodeModel:
        """Return a disposable copy, or raise `UnsupportedModelError` if it cannot replace the model's `functions`."""
        clone = copy.copy(self)
        clone.prompt_kv_caches = list(self.prompt_kv_caches)
        clone.cross_kv_caches = [copy.copy(kv_cache) for kv_cache in self.cross_kv_caches]
        return clone

    def get_recurrent_state(self) -> list[torch.Tensor]:
        """Return the (num_rows, ...) tensors that a step updates, such as the state of Mamba layers."""
        return []

    def set_recurrent_state(self, tensors: list[torch.Tensor]) -> None:
        """Replace the tensors of `get_recurrent_state`."""

    def move_inputs(self, store: StoreInput) -> None:
        """Replace each tensor that a step reads, other than weights and KV caches, by its copy from `store`.

        A graph that is captured on the copies is valid for later calls. Any other tensor prevents the capture.
        """
        raise NotImplementedError

    def __call__(self, tokens: torch.Tensor, metadata: AttentionMetadata) -> torch.Tensor:
        """Map `tokens` (num_rows,) to logits (num_rows, vocab_size)."""
        raise NotImplementedError


class MixedPositionsError(Exception):
    """The decode model requires the same position for all rows of a step."""


def logits_are_close(logits: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Whether each row's mean absolute error is within `tolerance` times the standard deviation of `expected`.

    A constant offset of a row changes no probability, so it is ignored. So is the rounding error of the logits' dtype,
    which is significant when all logits are large, as in GPT-2.
    """
    if logits.shape != expected.shape:
        return False
    rounding = torch.finfo(expected.dtype).eps / 2
    logits, expected = (part.float().masked_fill(part < _MASKED_LOGIT, 0) for part in (logits, expected))
    errors = logits - expected
    errors = (errors - errors.mean(1, keepdim=True)).abs().mean(1)
    return bool((errors <= tolerance * expected.std(1) + rounding * expected.abs().mean(1)).all())
