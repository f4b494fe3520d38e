"""A decode step that runs the model's `forward`, with its attention redirected to the shared KV cache."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from dbs_hf.runner.attention.base import AttentionMetadata, AttentionParams, LayerKVCache
from dbs_hf.runner.base import PrefillOutput
from dbs_hf.runner.decode_model import DecodeModel, StoreInput, UnsupportedModelError
from dbs_hf.runner.hf.attention_patch import AttentionCall, AttentionPatch
from dbs_hf.runner.hf.decode_inputs import FLAG_ARGUMENTS, DecodeInputBuilder, PlaceholderCache, split_cache
from dbs_hf.runner.hf.model_copy import is_shallow_copy, patch_attribute
from dbs_hf.runner.ops.fused import get_fused_forwards, get_logits_biases

#: Attention kwargs that are implemented here, implied by the mask, or irrelevant to a single-token step.
_SUPPORTED_KWARGS = {"scaling", "softcap", "s_aux", "position_bias", "sliding_window", "is_causal", "dropout"}
_SUPPORTED_KWARGS |= {"position_ids", "output_attentions", "output_hidden_states", "output_router_logits"}
_LONGROPE_THRESHOLD = "original_max_position_embeddings"


class _CallSite(NamedTuple):
    """One attention call in a forward pass: `layer` is an index into `prompt_kv_caches`, or into `cross_kv_caches`."""

    layer: int
    is_cross: bool
    #: Whether the model's attention function applies `softcap` and sinks. SDPA ignores both.
    has_extras: bool


class HFDecodeModel(DecodeModel):
    name = "the model's forward"

    def __init__(
        self,
        model: PreTrainedModel,
        patch: AttentionPatch,
        prefill: PrefillOutput,
        input_builder: DecodeInputBuilder,
        max_steps: int,
    ) -> None:
        self._model, self._patch, self._input_builder = model, patch, input_builder
        self.prompt_kv_caches, self.cross_kv_caches = [], []
        self._call_sites: dict[Any, list[_CallSite]] = defaultdict(list)
        calls = patch.pop_calls()
        self._find_call_sites(calls, prefill)
        #: The encoder length if self- and cross-attention are one call, as in T5Gemma 2, and 0 otherwise.
        self._merged_length = max(0, *(cache.keys.shape[2] - prefill.prompt_length for cache in self.prompt_kv_caches))
        has_position_bias = any(call.kwargs.get("position_bias") is not None for call in calls)
        self._cache = PlaceholderCache(prefill.cache, full_length_keys=has_position_bias)
        self.requires_lockstep = has_length_dependent_rope(prefill, max_steps) or bool(self.get_recurrent_state())
        self._fused_forwards = get_fused_forwards(prefill.modules, prefill.prompt_length + max_steps)
        self._logits_biases = get_logits_biases(prefill.modules)
        self._padded = prefill.attention_mask is not None
        #: Whether to build masks even when they mask nothing.
        self._force_masks = self._merged_length > 0

    def copy_for_parity_check(self, functions: list[Any]) -> DecodeModel:
        clone: Any = super().copy_for_parity_check(functions)
        clone._cache = copy.deepcopy(self._cache)
        clone._input_builder = copy.copy(self._input_builder)
        clone._force_masks = True  # later calls may have masks, so check how the model handles them
        return clone

    def move_inputs(self, store: StoreInput) -> None:
        self._input_builder.move_inputs(store, self._merged_length > 0)
        self._cache.move_inputs(store)

    def set_recurrent_state(self, tensors: list[torch.Tensor]) -> None:
        self._cache.set_state_tensors(tensors)

    def get_recurrent_state(self) -> list[torch.Tensor]:
        return self._cache.list_state_tensors()

    def __call__(self, tokens: torch.Tensor, metadata: AttentionMetadata) -> torch.Tensor:
        sites = {module: iter(sites) for module, sites in self._call_sites.items()}
        self._cache.attention_pending = False
        model_kwargs = self._input_builder(
            tokens, metadata, self._cache.prepare_step(metadata), self._merged_length > 0
        )

        def attend(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
            return self._attend(metadata, sites[module], *args, **kwargs)[:, None], None

        with (
            self._patch.redirect_calls(attend, lambda **kwargs: self._build_mask(metadata, **kwargs)),
            patch_attribute(self._fused_forwards, "forward"),
            patch_attribute(self._logits_biases, "final_logits_bias"),
        ):
            logits = self._model(**model_kwargs).logits[:, -1]
        self._cache.require_attention_was_called()
        return logits

    def _attend(
        self,
        metadata: AttentionMetadata,
        sites: Iterator[_CallSite],
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        *,
        scaling: float | None = None,
        position_bias: torch.Tensor | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        """(num_rows, num_heads, 1, head_dim) → (num_rows, num_heads, head_dim)"""
        site = next(sites)
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        extras = (softcap, s_aux) if site.has_extras else (None, None)
        params = AttentionParams(scale, attention_mask, None if site.is_cross else position_bias, *extras)
        if site.is_cross:
            return metadata.compute_cross_attention(self.cross_kv_caches[site.layer], query.squeeze(2), params)
        if attention_mask is not None and attention_mask.shape[-1] != metadata.kv_length + self._merged_length:
            raise UnsupportedModelError("the model reshapes the attention mask")
        self._cache.attention_pending = False
        new_key, new_value = key.select(2, -1), value.select(2, -1)
        return metadata.compute_self_attention(site.layer, query.squeeze(2), new_key, new_value, params)

    def _build_mask(
        self,
        metadata: AttentionMetadata,
        kv_length: int,
        mask_function: Callable[..., torch.Tensor],
        attention_mask: torch.Tensor | None,
        **kwargs: Any,
    ) -> torch.Tensor | None:
        """Return (num_rows, 1, 1, kv_length) from the model's `mask_function`: causal, sliding-window or chunked."""
        if mask_function is causal_mask_function and not (self._padded or self._force_masks):
            return None
        if mask_function is bidirectional_mask_function and not self._merged_length:
            return None if attention_mask is None else attention_mask[:, None, None]
        num_rows, device = len(metadata.batch_indices), metadata.batch_indices.device
        keys = torch.arange(kv_length if attention_mask is None else attention_mask.shape[-1], device=device)
        batch, positions = torch.arange(num_rows, device=device), metadata.prompt_length + metadata.num_generated
        mask = mask_function(batch[:, None], batch[:1, None], positions[:, None], keys[None])
        mask = mask.expand(num_rows, len(keys))
        return (mask if attention_mask is None else mask & attention_mask)[:, None, None]

    def _find_call_sites(self, calls: list[AttentionCall], prefill: PrefillOutput) -> None:
        """Classify the prefill's attention calls. Some models transform their keys between the cache and the call."""
        self_layers, cross_layers = (_index_layers_by_storage(part) for part in split_cache(prefill.cache))
        encoder_lengths = {layer.keys.shape[2] for layer in cross_layers.values()}
        layers: dict[tuple[int, int], int] = {}
        batch_size, prompt_length = prefill.model_inputs.batch_size, prefill.prompt_length
        for call in calls:
            module, keys, values, length = call.module, call.keys, call.values, call.keys.shape[2]
            cached = _get_storage_pointer(keys) in self_layers
            has_extras = self._patch.get_implementation(module) != "sdpa"
            is_cross = not cached and length in encoder_lengths and not getattr(module, "is_causal", True)
            if _get_storage_pointer(keys) in cross_layers or is_cross:
                if (bias := call.kwargs.get("position_bias")) is not None and bias.any():
                    raise UnsupportedModelError("cross-attention has a position bias")
                site = _CallSite(len(self.cross_kv_caches), True, has_extras)
                self.cross_kv_caches.append(LayerKVCache(keys, values))
            elif cached or (len(keys) == batch_size and length - prompt_length in {0, *encoder_lengths}):
                # Some layers of Gemma 3n and Gemma 4 reuse the keys of an earlier one.
                layer = layers.setdefault((id(keys), id(values)), len(layers))
                site = _CallSite(layer, False, has_extras)
                if layer == len(self.prompt_kv_caches):
                    window = call.window if cached else length
                    start = max(prompt_length - window, 0)
                    self.prompt_kv_caches.append(LayerKVCache(keys[:, :, -window:], values[:, :, -window:], start))
            else:
                continue  # an encoder's call; if a decode step makes it too, the parity check fails
            names = {name for name, value in call.kwargs.items() if value is not None}
            if unknown := names - _SUPPORTED_KWARGS - FLAG_ARGUMENTS - prefill.next_kwargs.keys():
                raise UnsupportedModelError(f"the attention kwarg `{min(unknown)}` is not supported")
            self._call_sites[module].append(site)
        if not self.prompt_kv_caches:
            raise UnsupportedModelError("the model has no self-attention layer")


def _get_storage_pointer(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _index_layers_by_storage(cache: Any) -> dict[int, Any]:
    layers = cache.layers if cache is not None else ()
    return {_get_storage_pointer(layer.keys): layer for layer in layers if getattr(layer, "keys", None) is not None}


def freeze_longrope_frequencies(prefill: PrefillOutput) -> None:
    """Keep LongRoPE's long frequencies, which one long prompt selects for its batch, after that input finishes."""
    for module in filter(is_shallow_copy, prefill.modules):
        state = vars(module)
        is_longrope = state.get("rope_type") == "longrope"
        if is_longrope and int(prefill.positions.max()) > state["config"].rope_parameters[_LONGROPE_THRESHOLD]:
            state["rope_type"] = "default"  # stops further frequency updates


def has_length_dependent_rope(prefill: PrefillOutput, max_steps: int) -> bool:
    """Whether a row's RoPE frequencies may depend on the longest row of its step."""
    is_dynamic, max_length = False, prefill.prompt_length + max_steps
    for module in prefill.modules:
        rope_types = str(vars(module).get("rope_type", ""))
        is_dynamic = is_dynamic or "dynamic" in rope_types
        if (
            "longrope" in rope_types
            and vars(module)["config"].rope_parameters.get(_LONGROPE_THRESHOLD, 0) <= max_length
        ):
            raise UnsupportedModelError("LongRoPE may switch frequencies, which recomputes the prompt")
    return is_dynamic
