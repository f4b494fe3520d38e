"""The fused decode step of a Transformer, and the layer builders that each model family uses for it."""

import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from dbs_hf.runner.attention.base import Array, AttentionMetadata, AttentionParams, LayerKVCache
from dbs_hf.runner.base import PrefillOutput
from dbs_hf.runner.decode_model import DecodeModel, StoreInput, UnsupportedModelError
from dbs_hf.runner.hf.decode_inputs import split_cache
from dbs_hf.runner.hf.model_copy import is_library_code
from dbs_hf.runner.ops.fused import get_fused_forward
from dbs_hf.runner.ops.linear import LINEAR_CLASSES, TensorFunction, fuse_linears
from dbs_hf.runner.ops.packed_weights import PackedWeightCache


@dataclass
class Attention:
    norm: TensorFunction
    #: Projects to concatenated queries, keys and values; to queries only for cross-attention.
    in_proj: TensorFunction
    out_proj: TensorFunction
    scale: float


@dataclass
class Block:
    attention: Attention
    cross_attention: Attention | None
    norm: TensorFunction
    feed_forward: TensorFunction


@dataclass
class DecoderStack:
    """A model's decoder, as plain functions on (num_rows, hidden_size) tensors."""

    #: tokens (num_rows,), positions (num_rows,) or None with a `position_bias` → hidden states (num_rows, hidden_size)
    embed: Callable[[torch.Tensor, Any], torch.Tensor]
    blocks: list[Block]
    #: Hidden states → logits, the final norm included.
    head: TensorFunction
    #: True for pre-norm; False for a norm after each residual sum.
    norm_first: bool = True
    #: hidden states, positions (1, num_rows) → cos and sin (1, num_rows, head_dim)
    rotary: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]] | None = None
    #: (1, num_heads, 1, n): the attention bias for the query-key distances n - 1, …, 0. The first covers larger ones.
    position_bias: torch.Tensor | None = None
    #: The name of the model kwarg that masks the encoder hidden states.
    encoder_mask_name: str | None = None
    #: The number of positions that `embed` supports, if the model's `forward` supports more.
    max_positions: float = math.inf


class FusedDecodeModel(DecodeModel):
    name = "the fused decode step"

    def __init__(self, stack: DecoderStack, prefill: PrefillOutput) -> None:
        self_cache, cross_cache = split_cache(prefill.cache)
        layers = self_cache.layers[: len(stack.blocks)]
        if any(layer.is_sliding for layer in layers):
            raise UnsupportedModelError("the cache has a sliding-window layer")
        if prefill.next_kwargs.get("token_type_ids") is not None:
            raise UnsupportedModelError("the call has `token_type_ids`")
        if prefill.prompt_length + max(prefill.max_steps, 2) > stack.max_positions:  # the parity check takes 2 steps
            raise UnsupportedModelError(f"a sequence may exceed {stack.max_positions} positions")
        self._stack, self._attention_mask, self._start_positions = stack, prefill.attention_mask, prefill.positions
        self.prompt_kv_caches = [LayerKVCache(layer.keys, layer.values) for layer in layers]
        self._num_kv_heads, self._head_dim = layers[0].keys.shape[1], layers[0].keys.shape[3]
        cross_layers = cross_cache.layers if cross_cache is not None and cross_cache.get_seq_length() else ()
        self._position_bias = stack.position_bias
        self.cross_kv_caches = [LayerKVCache(layer.keys, layer.values) for layer in cross_layers]
        mask = prefill.next_kwargs.get(stack.encoder_mask_name or "")
        self._encoder_mask = None if mask is None or mask.all() else mask.to(self._start_positions.device, torch.bool)

    def copy_for_parity_check(self, functions: list[Any]) -> DecodeModel:
        """Reject patched model code, which could match in the parity check and differ at a later step."""
        if not all(is_library_code(function) for function in functions if _is_model_code(function)):
            raise UnsupportedModelError("a function of the model is patched")
        return super().copy_for_parity_check(functions)

    def move_inputs(self, store: StoreInput) -> None:
        self._start_positions = store("start_positions", self._start_positions)
        if self._attention_mask is not None:
            self._attention_mask = store("attention_mask", self._attention_mask, dim=1, fill_value=True)
        if self._encoder_mask is not None:
            self._encoder_mask = store("encoder_mask", self._encoder_mask, dim=1)
        if self._position_bias is not None:
            self._position_bias = store("position_bias", self._position_bias)

    def __call__(self, tokens: torch.Tensor, metadata: AttentionMetadata) -> torch.Tensor:
        stack, num_kv_heads, shape = self._stack, self._num_kv_heads, (len(tokens), -1, self._head_dim)
        bias, norm_first = self._compute_position_bias(metadata), stack.norm_first
        positions: Any = (
            self._start_positions[metadata.batch_indices] + metadata.num_generated if bias is None else None
        )
        x = stack.embed(tokens, positions)
        rotate = _build_rope(*stack.rotary(x, positions[None]), metadata) if stack.rotary else None
        mask = None if self._attention_mask is None else metadata.build_causal_mask(self._attention_mask)[:, None, None]
        encoder_mask = None if self._encoder_mask is None else self._encoder_mask[metadata.batch_indices][:, None, None]

        def add_residual(x: torch.Tensor, update: torch.Tensor, norm: TensorFunction) -> torch.Tensor:
            return update.add_(x) if norm_first else norm(update.add_(x))

        for layer, block in enumerate(stack.blocks):
            attention = block.attention
            qkv = metadata.as_array(attention.in_proj(attention.norm(x) if norm_first else x)).reshape(shape)
            queries_and_keys, values = qkv[:, :-num_kv_heads], qkv[:, -num_kv_heads:]
            if rotate:
                queries_and_keys = rotate(queries_and_keys)
            queries, keys = queries_and_keys[:, :-num_kv_heads], queries_and_keys[:, -num_kv_heads:]
            params = AttentionParams(attention.scale, mask, bias)
            attn_output = metadata.compute_self_attention(layer, queries, keys, values, params)
            x = add_residual(x, attention.out_proj(attn_output.flatten(1)), attention.norm)
            if self.cross_kv_caches and block.cross_attention:
                attention = block.cross_attention
                queries = metadata.as_array(attention.in_proj(attention.norm(x) if norm_first else x)).reshape(shape)
                params = AttentionParams(attention.scale, encoder_mask)
                attn_output = metadata.compute_cross_attention(self.cross_kv_caches[layer], queries, params)
                x = add_residual(x, attention.out_proj(attn_output.flatten(1)), attention.norm)
            x = add_residual(x, block.feed_forward(block.norm(x) if norm_first else x), block.norm)
        return stack.head(x)

    def _compute_position_bias(self, metadata: AttentionMetadata) -> torch.Tensor | None:
        if (table := self._position_bias) is None:
            return None
        max_distance = table.shape[-1] - 1
        if isinstance(metadata.position, int) and metadata.position <= max_distance:
            return table[..., -metadata.kv_length :]
        num_generated = metadata.num_generated if metadata.position is None else metadata.num_generated[:1]
        key_positions = torch.arange(max_distance, max_distance + metadata.kv_length, device=num_generated.device)
        columns = (key_positions - (num_generated[:, None] + metadata.prompt_length)).clamp_(0, max_distance)
        return table[0, :, 0][:, columns].transpose(0, 1)[:, :, None]


def _is_model_code(value: Any) -> bool:
    """Exclude classes, standard-library functions, and the methods that `enable` adds."""
    package = value.__globals__.get("__name__", "").partition(".")[0] if inspect.isfunction(value) else None
    return package is not None and package != "dbs_hf" and package not in sys.stdlib_module_names


def _build_rope(cos: torch.Tensor, sin: torch.Tensor, metadata: AttentionMetadata) -> Callable[[Array], Array]:
    """Return a function that applies RoPE to (num_rows, num_heads, head_dim). It may overwrite its argument."""
    half = cos.shape[-1] // 2
    cos_array = metadata.as_array(cos[0, :, None])
    sin_array = metadata.as_array(torch.cat((-sin[0, :, None, :half], sin[0, :, None, half:]), dim=-1))

    def rotate(x: Array) -> Array:
        if isinstance(x, torch.Tensor):
            swapped = x.roll(half, -1)
            return x.mul_(cos_array).addcmul_(swapped, sin_array)
        x = x.copy()  # NumPy's loops are twice as fast on contiguous arrays
        return x * cos_array + x.reshape(-1, 2, half).take((1, 0), axis=1).reshape(x.shape) * sin_array

    return rotate


def build_linear(weight_cache: PackedWeightCache, *modules: nn.Module) -> TensorFunction:
    """Return one matmul for `modules`, with concatenated outputs. Other layer types (LoRA) are called unchanged."""
    if matmul := fuse_linears(modules, weight_cache):
        return matmul
    parts = [module.forward if type(module) in LINEAR_CLASSES else _wrap_module(module) for module in modules]
    return parts[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in parts], dim=1)


def _wrap_module(module: nn.Module) -> TensorFunction:
    """Call `module` with the (num_rows, 1, in_features) shape that it receives in the model."""
    return lambda x: module(x[:, None])[:, 0]


def build_norm(module: nn.Module) -> TensorFunction:
    if type(module) is nn.LayerNorm:
        shape, weight, bias, eps = module.normalized_shape, module.weight, module.bias, module.eps
        return lambda x: torch.layer_norm(x, shape, weight, bias, eps)
    return get_fused_forward(module) or module.forward


def build_embedding(module: nn.Module) -> TensorFunction:
    if type(module) is nn.Embedding and module.max_norm is None and type(module.weight) is nn.Parameter:
        return partial(torch.index_select, module.weight, 0)
    return module.forward


def build_activation(module: nn.Module) -> TensorFunction:
    return torch.relu_ if type(module) is nn.ReLU else get_fused_forward(module) or getattr(module, "forward", module)


def build_mlp(weight_cache: PackedWeightCache, up: list[nn.Module], act: nn.Module, down: nn.Module) -> TensorFunction:
    """`up` holds the up projection, preceded by the gate projection in a gated MLP."""
    up_proj, down_proj = build_linear(weight_cache, *up), build_linear(weight_cache, down)
    act_fn = build_activation(act)

    def run_gated_mlp(x: torch.Tensor) -> torch.Tensor:
        gate, hidden_states = up_proj(x).chunk(2, dim=1)
        return down_proj(act_fn(gate).mul_(hidden_states))

    return run_gated_mlp if len(up) == 2 else lambda x: down_proj(act_fn(up_proj(x)))
