"""Fused replacements for single modules in a decode step. Other modules are left unchanged."""

# PyTorch types every attribute of an `nn.Module` as `Tensor | Module`.
# mypy: disable-error-code="arg-type, index, operator"

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dbs_hf.runner.hf.model_copy import is_library_code, is_shallow_copy

Forward = Callable[..., torch.Tensor]

_RMS_NORMS = {"T5LayerNorm", "MT5LayerNorm", "UMT5LayerNorm"} | {
    f"{family}RMSNorm" for family in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen2VL", "Phi3")
}
#: These multiply by 1 + their weight.
_GEMMA_NORMS = {f"{family}RMSNorm" for family in ("Gemma", "Gemma2", "Gemma3", "T5Gemma", "T5Gemma2", "Qwen3_5")}
#: tanh-GELU is x · sigmoid(x · (linear + cubic · x²)).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def get_fused_forwards(modules: list[nn.Module], last_position: int) -> dict[Any, Forward]:
    """Return a fused `forward` for each of `modules` that has one."""
    forwards = {}
    for module in modules:
        if (forward := get_fused_forward(module) or _get_sinusoidal_lookup(module, last_position)) and is_shallow_copy(
            module
        ):
            forwards[module] = forward
    classes = {cls for cls in {module.__class__ for module in forwards} if is_library_code(cls.forward)}
    return {module: forward for module, forward in forwards.items() if type(module) in classes}


class _InPlaceBias:
    """Makes `logits + bias` an in-place addition. Allocating the sum can cost a fifth of a large step on a CPU."""

    def __init__(self, bias: torch.Tensor) -> None:
        self._bias = bias

    def to(self, *args: Any) -> _InPlaceBias:
        return _InPlaceBias(self._bias.to(*args))

    def __radd__(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.add_(self._bias) if logits.dtype == self._bias.dtype else logits + self._bias


def get_logits_biases(modules: list[nn.Module]) -> dict[Any, _InPlaceBias]:
    """Return an in-place `final_logits_bias` for each of `modules` that has one, as BART and Marian do."""
    return {
        module: _InPlaceBias(module.final_logits_bias)
        for module in modules
        if "final_logits_bias" in module._buffers and is_shallow_copy(module) and is_library_code(type(module).forward)
    }


def get_fused_forward(module: nn.Module) -> Forward | None:
    name = type(module).__name__
    if name in ("NewGELUActivation", "GELUTanh"):
        return _compute_tanh_gelu
    if name == "Dropout":
        return lambda x: x
    return _get_rms_norm(module) if name in _RMS_NORMS or name in _GEMMA_NORMS else None


def _compute_tanh_gelu(x: torch.Tensor) -> torch.Tensor:
    """On a CPU, PyTorch's `tanh` is so slow that four operators with `sigmoid` take half the time of `F.gelu`."""
    if not x.is_cpu or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    return torch.addcmul(x.new_full((), _GELU_LINEAR), x, x, value=_GELU_CUBIC).mul_(x).sigmoid_().mul_(x)


def _get_rms_norm(module: nn.Module) -> Forward | None:
    """Transformers' RMS norm is about eight kernels. PyTorch's is one on a GPU; on a CPU this takes four."""
    weight, is_gemma = module.weight, type(module).__name__ in _GEMMA_NORMS
    eps = module.eps if is_gemma else module.variance_epsilon
    if weight.is_cuda:
        return partial(_fused_rms_norm, module.forward, weight, eps, is_gemma)
    if not weight.is_cpu or weight.dtype != torch.float32:
        return None
    hidden_size = weight.shape[0]
    gain = (weight + 1 if is_gemma else weight) * hidden_size**0.5
    floor = weight.new_full((), (eps * hidden_size) ** 0.5)
    return lambda x: (x * gain).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))


def _fused_rms_norm(
    fallback: Forward, weight: torch.Tensor, eps: float, is_gemma: bool, x: torch.Tensor
) -> torch.Tensor:
    if x.dtype != weight.dtype:  # T5 in float16 has float32 states
        return fallback(x)
    if not is_gemma:
        return torch.rms_norm(x, weight.shape, weight, eps)
    x = torch.rms_norm(x, weight.shape, None, eps)
    return torch.addcmul(x, x, weight)  # in half precision, 1 + weight would round small weights away


def _get_sinusoidal_lookup(module: nn.Module, last_position: int) -> Forward | None:
    """Skip NLLB's per-step check of its position table's size, which a CUDA graph cannot replay."""
    if type(module).__name__ != "M2M100SinusoidalPositionalEmbedding":
        return None
    if module.padding_idx + 2 + last_position > len(module.weights):
        return None
    return lambda ids, _, past: module.weights[module.create_position_ids_from_input_ids(ids, module.padding_idx, past)]
