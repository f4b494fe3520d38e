"""Attention in float64, which makes an input's int8 result independent of its batch.

Padding and the number of rows change the order of attention's sums, and so their last bits. If that changes a single
int8 code, all later layers round differently. A float64 sum, rounded to float32, almost never depends on the order.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from dbs_hf.runner.base import PrefillOutput
from dbs_hf.runner.decode_model import DecodeModel

FLOAT64_IMPLEMENTATION = "dbs_hf_float64"


def attend_in_float64(module: nn.Module, query: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
    kwargs = {name: _convert_to_float64(value) for name, value in kwargs.items()}
    output, _ = sdpa_attention_forward(module, *map(_convert_to_float64, (query, *args)), **kwargs)
    return output.to(query.dtype), None


AttentionInterface.register(FLOAT64_IMPLEMENTATION, attend_in_float64)


def _convert_to_float64(value: Any) -> Any:
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def select_float64_attention(attention_modules: Iterable[nn.Module]) -> None:
    """Replace Transformers' SDPA with `attend_in_float64` in `attention_modules`, which must be shallow copies."""
    if AttentionInterface().get("sdpa") is not sdpa_attention_forward:
        return
    configs: dict[int, Any] = {}
    for state in map(vars, attention_modules):
        if getattr(config := state.get("config"), "_attn_implementation", None) == "sdpa":
            if id(config) not in configs:
                configs[id(config)] = copy.copy(config)
                vars(configs[id(config)])["_attn_implementation_internal"] = FLOAT64_IMPLEMENTATION
            state["config"] = configs[id(config)]


def convert_kv_caches(decode_model: DecodeModel, prefill: PrefillOutput) -> None:
    """Convert the KV caches to float64. The paged attention backend computes in their dtype.

    After a lone decoder start token, self-attention has no padding and sums each row separately, so it needs none.
    """
    is_self_invariant = decode_model.cross_kv_caches and prefill.prompt_length == 1
    for kv_cache in decode_model.cross_kv_caches + ([] if is_self_invariant else decode_model.prompt_kv_caches):
        kv_cache.keys, kv_cache.values = kv_cache.keys.double(), kv_cache.values.double()
