"""The inputs of a model's `forward` in a decode step on the shared KV cache: its kwargs and a placeholder cache."""

import copy
import functools
import inspect
import re
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from dbs_hf import compat
from dbs_hf.runner.attention.base import AttentionMetadata
from dbs_hf.runner.base import PrefillOutput
from dbs_hf.runner.decode_model import MixedPositionsError, StoreInput, UnsupportedModelError

#: Arguments that do not depend on the rows.
FLAG_ARGUMENTS = {"use_cache", "logits_to_keep", "return_dict", "interpolate_pos_encoding", "is_decoder"}
#: Image and audio inputs, which only the prefill reads.
_MEDIA_PATTERN = re.compile("image|pixel|patch|video|grid|audio|feature|input_values|mm_encoder_outputs|^inputs_embeds")
#: Inputs with one value per input, which is the same at each step.
_PER_INPUT = {
    "token_type_ids",
    "mm_token_type_ids",
    "moe_mm_token_type_ids",
    "attention_mask",
    "encoder_attention_mask",
}
#: Layers of a `DynamicCache` that hold nothing but keys, values and recurrent state.
_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_RECURRENT_STATES = ("conv_states", "recurrent_states")


class DecodeInputBuilder:
    """Builds the kwargs for the rows of any step from those that the model prepares for the first step."""

    def __init__(self, model: PreTrainedModel, prefill: PrefillOutput) -> None:
        ids = F.pad(prefill.model_inputs.input_ids, (0, 1))
        kwargs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **prefill.next_kwargs)
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        self._tokens_name = f"{prefill.decoder_prefix}input_ids"
        self._mask_name = f"{prefill.decoder_prefix}attention_mask"
        self._cache_name = compat.get_cache_name(kwargs) or ""
        if kwargs.pop(self._cache_name, None) is None or kwargs.pop(self._tokens_name, ids).shape[1] != 1:
            raise UnsupportedModelError("the model recomputes the whole sequence at each step")
        mask, self._attention_mask = kwargs.pop(self._mask_name, None), prefill.attention_mask
        if mask is not None and mask.shape[-1] != prefill.prompt_length + 1:
            raise UnsupportedModelError("the cache and `attention_mask` differ in length")
        # Without a mask, some models build one from the cache length, which a CUDA graph cannot read.
        self._takes_mask = mask is not None or self._mask_name in _get_parameter_names(type(model).forward)

        batch_size, device = prefill.model_inputs.batch_size, prefill.outputs.logits.device
        self._flags, self._positions, self._per_input, self._encoder_outputs = {"return_dict": True}, {}, {}, {}
        for name, value in kwargs.items():
            if name in FLAG_ARGUMENTS or value is False:
                self._flags[name] = value
            elif name in ("position_ids", "decoder_position_ids"):  # (..., batch_size, 1); multimodal RoPE adds axes
                self._positions[name] = value.to(device).expand(*value.shape[:-2], batch_size, 1)
            elif name in _PER_INPUT and value.ndim == 2:
                if not (name.endswith("mask") and value.all()):
                    self._per_input[name] = value.to(device)
            elif name in ("encoder_outputs", "encoder_hidden_states"):
                self._encoder_outputs[name] = value
            elif not _MEDIA_PATTERN.search(name):
                raise UnsupportedModelError(f"the model kwarg `{name}` is not supported")
        outputs = self._encoder_outputs.get("encoder_outputs")
        #: Some encoders return the mask of their hidden states.
        self._output_masks = {
            name: value
            for name, value in (outputs.items() if isinstance(outputs, dict) else ())
            if name.endswith("mask") and isinstance(value, torch.Tensor)
        }
        # Speech models downsample the audio mask to the length of the encoder hidden states.
        lengths = {_get_hidden_states(encoder_output).shape[1] for encoder_output in self._encoder_outputs.values()}
        masks = [mask for name, mask in self._per_input.items() if name.endswith("mask")]
        self._reads_encoder_length = any(mask.shape[1] not in lengths for mask in masks)

    def move_inputs(self, store: StoreInput, full_length: bool) -> None:
        """See `DecodeModel.move_inputs`. If the model reads the encoder length, the encoder's masks are not padded."""
        mask_dim = None if full_length or self._reads_encoder_length else 1

        def store_kwarg(name: str, value: torch.Tensor, prefix: str = "") -> torch.Tensor:
            return store(prefix + name, value, mask_dim if name.endswith("mask") else None)

        if self._attention_mask is not None:
            self._attention_mask = store("prompt_mask", self._attention_mask, dim=1, fill_value=True)
        self._positions = {name: store(name, value) for name, value in self._positions.items()}
        self._per_input = {name: store_kwarg(name, value) for name, value in self._per_input.items()}
        self._output_masks = {name: store_kwarg(name, mask, "output_") for name, mask in self._output_masks.items()}

    def __call__(
        self, tokens: torch.Tensor, metadata: AttentionMetadata, cache: Any, full_length: bool
    ) -> dict[str, Any]:
        """With `full_length`, the placeholder for the encoder hidden states has their true length."""
        kwargs: dict[str, Any] = self._flags | {self._tokens_name: tokens[:, None], self._cache_name: cache}
        if self._takes_mask:
            kwargs[self._mask_name] = metadata.build_causal_mask(self._attention_mask).long()
        for name, starts in self._positions.items():
            kwargs[name] = starts.index_select(-2, metadata.batch_indices) + metadata.num_generated[:, None]
        for name, value in self._per_input.items():
            kwargs[name] = value.index_select(0, metadata.batch_indices)
        full_length = full_length or self._reads_encoder_length
        for name, encoder_output in self._encoder_outputs.items():
            kwargs[name] = _build_encoder_placeholder(encoder_output, len(tokens), full_length)
        for name, mask in self._output_masks.items():
            kwargs["encoder_outputs"][name] = mask.index_select(0, metadata.batch_indices)
        return kwargs


def _get_hidden_states(encoder_output: Any) -> torch.Tensor:
    return encoder_output if isinstance(encoder_output, torch.Tensor) else encoder_output[0]


def _build_encoder_placeholder(encoder_output: Any, num_rows: int, full_length: bool) -> Any:
    """Return NaN hidden states. The real ones are cached, and a model that reads them fails the parity check."""
    states = _get_hidden_states(encoder_output)
    shape = num_rows, states.shape[1] if full_length else 1, states.shape[2]
    states = states.new_full((1, 1, 1), torch.nan).expand(shape)
    if not isinstance(encoder_output, dict):
        return (states,) if isinstance(encoder_output, tuple) else states
    outputs = copy.copy(encoder_output)
    outputs[next(iter(encoder_output))] = states
    return outputs


@functools.lru_cache(maxsize=64)
def _get_parameter_names(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def split_cache(cache: Any) -> tuple[Any, Any]:
    """Return the self-attention cache and the cross-attention cache, which may be None."""
    if isinstance(cache, EncoderDecoderCache):
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def require_dynamic_cache(cache: Any) -> None:
    self_cache = split_cache(cache)[0]
    is_dynamic = type(self_cache) is DynamicCache and type(cache) in (DynamicCache, EncoderDecoderCache)
    if not is_dynamic or self_cache.offloading:
        raise UnsupportedModelError("the cache is not a `DynamicCache` without offloading")
    if unknown := {type(layer).__name__ for layer in self_cache.layers} - _KNOWN_LAYERS:
        raise UnsupportedModelError(f"the cache contains a {unknown.pop()}")


def disable_cache_windows(cache: Any) -> None:
    """Leave sliding windows to the masks. The cache would also truncate layers whose attention ignores the window."""
    layers = split_cache(cache)[0].layers
    for index, layer in enumerate(layers):
        if type(layer) is DynamicSlidingWindowLayer and not layer.get_seq_length():
            layers[index] = DynamicLayer()


def fork_cache(cache: Any) -> Any:
    """Return a copy of `cache` that shares its keys and values, which a step replaces but never modifies."""
    layers = [layer for part in split_cache(cache) if part is not None for layer in part.layers]
    shared = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in shared})


class _MixedPositions:
    """A placeholder position that can be passed along, but raises `MixedPositionsError` in arithmetic."""

    def _raise_error(self, *other: Any) -> NoReturn:
        raise MixedPositionsError

    __add__ = __radd__ = __sub__ = __rsub__ = __index__ = _raise_error


class PlaceholderCache(DynamicCache):
    """Holds only recurrent state. Each new key and value passes through to the attention function, which stores it."""

    def __init__(self, cache: Any, full_length_keys: bool) -> None:
        """With `full_length_keys`, the new key is repeated for each position: T5 sizes its position bias by them."""
        self_cache, cross_cache = split_cache(fork_cache(cache))
        self.__dict__.update(vars(self_cache))
        for layer in self.layers:
            layer.keys = layer.values = None
        self._recurrent_layers = [
            layer for layer in self.layers if any(hasattr(layer, name) for name in _RECURRENT_STATES)
        ]
        self._full_length_keys = full_length_keys
        self._cross_cache = cross_cache
        self._cross_layers = [layer for layer in (cross_cache.layers if cross_cache else ()) if layer.keys is not None]
        self._resize_cross_layers(0)
        #: Whether a layer has called `update` and not yet the attention function.
        self.attention_pending = False

    def prepare_step(self, metadata: AttentionMetadata) -> Any:
        """Return the cache for the model. Its cross-attention keys are empty, as the real ones are stored per input."""
        self.metadata = metadata
        if self._num_rows != len(metadata.batch_indices):
            self._resize_cross_layers(len(metadata.batch_indices))
        if self._cross_cache is None:
            return self
        cache = EncoderDecoderCache(self, DynamicCache())
        cache.cross_attention_cache = self._cross_cache
        cache.is_updated = dict.fromkeys(range(len(self._cross_cache.layers)), bool(self._cross_layers))
        return cache

    def _resize_cross_layers(self, num_rows: int) -> None:
        self._num_rows = num_rows
        for layer in self._cross_layers:
            layer.keys, layer.values = (
                x.new_empty(num_rows, x.shape[1], 0, x.shape[3]) for x in (layer.keys, layer.values)
            )

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        self.require_attention_was_called()
        self.attention_pending = True
        if self._full_length_keys:
            return tuple(part.expand(-1, -1, self.metadata.kv_length, -1) for part in (keys, values))
        return keys, values

    def require_attention_was_called(self) -> None:
        if self.attention_pending:
            raise UnsupportedModelError("a layer does not use the attention interface")

    def get_seq_length(self, layer_idx: int = 0) -> int | torch.Tensor:
        if self.metadata.position is None:
            raise MixedPositionsError
        return self.metadata.position

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """Transformers calls this for every mask, but the patched masks read each row's position from `metadata`."""
        return _MixedPositions() if self.metadata.position is None else self.metadata.position

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.metadata.kv_length, 0

    def list_state_tensors(self) -> list[torch.Tensor]:
        states = [getattr(layer, name) for layer in self._recurrent_layers for name in _RECURRENT_STATES]
        return [state for state in tree_leaves(states) if isinstance(state, torch.Tensor)]

    def move_inputs(self, store: StoreInput) -> None:
        """Move the token counter that each recurrent layer increments on the device."""
        for index, layer in enumerate(self._recurrent_layers):
            for name, value in vars(layer).items():
                if isinstance(value, torch.Tensor) and value.ndim == 0:
                    setattr(layer, name, store((name, index), value))

    def set_state_tensors(self, tensors: list[torch.Tensor]) -> None:
        remaining = iter(tensors)
        for layer in self._recurrent_layers:
            for name in _RECURRENT_STATES:
                setattr(layer, name, tree_map_only(torch.Tensor, lambda _: next(remaining), getattr(layer, name)))
