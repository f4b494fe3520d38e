"""Runs a shallow copy of a half-precision model in float32, without a float32 copy of its matrices.

A CPU without half-precision instructions converts in every operator, and its attention and convolutions are several
times slower in half precision than in float32.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import Cache, EncoderDecoderCache

from dbs_hf.runner.ops.linear import HALF_DTYPES

#: Tensors outside linear layers and embeddings are converted in every call. With a larger share of the elements, as
#: in a mixture of experts, the model is not promoted.
_MAX_CONVERTED_SHARE = 0.1
_NEGLIGIBLE_ELEMENTS = 1 << 20
#: These read metadata or select elements, so they can run before the conversion. `__get__` is any property.
_SELECTING_FUNCTIONS = {"__get__", "__getitem__", "__len__", "dim", "size", "numel", "is_floating_point", "data_ptr"}
_SELECTING_FUNCTIONS |= {"embedding", "index_select"}


class PromotedWeight(torch.Tensor):
    """A half-precision matrix that behaves as float32, for model code that reads it or its dtype directly."""

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return torch.float32

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__ in _SELECTING_FUNCTIONS:
                return convert_to_float32(function(*args, **kwargs or {}))
            args, kwargs = tree_map_only(cls, torch.Tensor.float, (args, kwargs or {}))
            return function(*args, **kwargs)


def convert_to_float32(value: Any) -> Any:
    """Convert the half-precision tensors in `value`, which may be a tensor, a tuple, a dict or a model output."""
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    return tree_map_only(torch.Tensor, convert_to_float32, value) if isinstance(value, tuple | dict) else value


def convert_cache(cache: Cache, dtype: torch.dtype) -> None:
    """Convert a cache that a promoted model has filled to `dtype`, in place. Recurrent states may stay in float32."""
    parts = [cache]
    if isinstance(cache, EncoderDecoderCache):
        parts = [cache.self_attention_cache, cache.cross_attention_cache]
    for state in (vars(layer) for part in parts for layer in getattr(part, "layers", ())):
        for name in state.keys() & {"keys", "values", "conv_states"}:
            state[name] = tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), state[name])


def promote_modules(modules: Collection[nn.Module], fast_linears: Collection[nn.Module]) -> bool:
    """Make `modules`, which are all of a shallow copy's, compute in float32. Return False if that is not worthwhile."""
    matrices: list[tuple[nn.Module, str, torch.Tensor]] = []
    others: list[tuple[nn.Module, str, torch.Tensor]] = []
    for module in modules:
        has_matrix = module in fast_linears or isinstance(module, nn.Embedding)
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None:
                continue
            if type(tensor) not in (torch.Tensor, nn.Parameter) or not tensor.is_cpu:
                return False
            if tensor.dtype in HALF_DTYPES:
                (matrices if has_matrix and name == "weight" else others).append((module, name, tensor))
    matrix_elements, other_elements = (sum(tensor.numel() for *_, tensor in part) for part in (matrices, others))
    if other_elements > max(_NEGLIGIBLE_ELEMENTS, _MAX_CONVERTED_SHARE * matrix_elements):
        return False
    for part, convert in (matrices, lambda tensor: tensor.as_subclass(PromotedWeight)), (others, torch.Tensor.float):
        for module, name, tensor in part:
            table = "_parameters" if name in module._parameters else "_buffers"
            vars(module)[table] = vars(module)[table] | {name: convert(tensor.detach())}
    return True
