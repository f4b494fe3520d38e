"""The `ModelRunner` protocol, and the inputs and prefill output from which both runners start."""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from dbs_hf import compat
from dbs_hf.errors import UsageError
from dbs_hf.graphs import GraphWorkspace

#: Name prefixes of the inputs that only the prefill reads. Their first dimension need not be the batch dimension.
MEDIA_INPUTS = (
    "pixel_values",
    "pixel_attention_mask",
    "mm_encoder_outputs",
    "input_features",
    "input_values",
    "inputs_embeds",
)
#: The names of position tables, and of the config fields that give their size.
_POSITION_TABLE_PATTERN = re.compile("pos|^wpe$")
_POSITION_LIMIT_FIELDS = ("max_position_embeddings", "max_target_positions")


def has_media(model_kwargs: dict[str, Any]) -> bool:
    return any(name.startswith(MEDIA_INPUTS) and value is not None for name, value in model_kwargs.items())


def map_batch_tensors(model_kwargs: dict[str, Any], select: Callable[[str, torch.Tensor, int], Any]) -> dict[str, Any]:
    """Apply `select(name, tensor, batch_dim)` to each tensor that `generate` would expand by `num_beams`."""

    def map_value(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim:
            return select(name, value, int(name == "position_ids" and value.ndim == 3))
        if name == "encoder_outputs" and isinstance(value, tuple):
            return tuple(map_value("", part) for part in value)
        if name == "encoder_outputs" and isinstance(value, dict):
            value = copy.copy(value)
            for key in list(value):
                value[key] = map_value(key, value[key])
        return value

    return {name: map_value(name, value) for name, value in model_kwargs.items()}


class ModelRunner(Protocol):
    """Computes next-token logits for sequences, each identified by an integer sequence id.

    All tensors are on the device of `input_ids`. Logits are valid until the next step, and callers may overwrite them.
    """

    #: "shared" or "general".
    name: str
    #: Whether any sequence that has not been freed can be a parent. If False, only those of the previous call can.
    mixed_lengths: bool
    #: The model's output at the last step, with one row per sequence id. Only `HFCacheRunner` sets it.
    outputs: Any
    #: Set if a step always computes `num_beams` rows per input. For that many rows, the sequence ids are the row
    #: indices and the logits are a buffer of this workspace, so the caller can capture its own work on them.
    workspace: GraphWorkspace | None

    def get_prefill_logits(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the prompts' logits (batch_size, vocab_size) and sequence ids (batch_size,)."""
        ...

    def decode_step(self, parent_ids: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Append one token to each parent; return logits (num_rows, vocab_size) and new sequence ids (num_rows,).

        `parent_ids` and `tokens` are (num_rows,), sorted by batch index.
        """
        ...

    def free_sequences(self, sequence_ids: torch.Tensor) -> None:
        """Free the KV cache that only `sequence_ids` use. They cannot be parents again, but their children can."""
        ...

    def close(self) -> None:
        """Return the workspace to the cache. Logits become invalid."""
        ...


class PositionLimit(NamedTuple):
    max_positions: int | None
    #: The number of decode steps that `max_positions` allows after the longest prompt.
    remaining_positions: float

    def require_position(self, num_generated: int) -> None:
        """Raise `UsageError` if a sequence with `num_generated` tokens in the cache has no position for one more."""
        if num_generated >= self.remaining_positions:
            raise UsageError(
                f"A sequence exceeds the model's {self.max_positions} positions. "
                "Lower `max_new_tokens` or `max_length`, or shorten the prompt."
            )


@dataclass
class ModelInputs:
    """The inputs of one call, as prepared by `generate`."""

    input_ids: torch.Tensor
    model_kwargs: dict[str, Any]
    #: 1, unless `generate` expanded the inputs in a way that cannot be undone.
    rows_per_input: int = 1

    @property
    def batch_size(self) -> int:
        return len(self.input_ids) // self.rows_per_input

    @property
    def cache(self) -> Any:
        return self.model_kwargs.get(compat.get_cache_name(self.model_kwargs) or "")

    def expand_cache(self, model: PreTrainedModel) -> ModelInputs:
        """Return these inputs with a copy of the caller's cache, resized to the rows of `input_ids`."""
        kwargs = dict(self.model_kwargs)
        if name := compat.get_cache_name(kwargs):
            kwargs[name] = copy.deepcopy(kwargs[name])
        if name and (cache_batch_size := compat.get_cache_batch_size(kwargs[name])):
            row_count = len(self.input_ids)
            if cache_batch_size % row_count and row_count % cache_batch_size:
                raise UsageError(f"`{name}` holds {cache_batch_size} rows, which does not fit {self.batch_size} inputs")
            rows = torch.arange(row_count, device=self.input_ids.device) * cache_batch_size // row_count
            kwargs[name] = compat.reorder_cache(model, kwargs[name], rows)
        if has_media(kwargs):
            kwargs["use_cache"] = True  # images and audio cannot be expanded per beam, so only the prefill reads them
        return replace(self, model_kwargs=kwargs)

    def prefill(self, model: PreTrainedModel, config: GenerationConfig, modules: list[nn.Module]) -> PrefillOutput:
        """Run Transformers' prefill on the prompt."""
        model_kwargs = dict(self.model_kwargs)
        outputs = compat.run_prefill(model, self.input_ids, config, model_kwargs)
        next_kwargs = compat.update_model_kwargs(model, outputs, model_kwargs)
        decoder_prefix = "decoder_" if model.config.is_encoder_decoder else ""
        max_steps = config.max_length - self.input_ids.shape[1] - 1
        return PrefillOutput(self, outputs, next_kwargs, modules, decoder_prefix, max_steps)


@dataclass
class PrefillOutput:
    """The result of the prefill, from which the decode steps start."""

    model_inputs: ModelInputs
    outputs: Any
    #: The model kwargs for the first decode step.
    next_kwargs: dict[str, Any]
    #: The modules that a decode step may run.
    modules: list[nn.Module]
    #: The prefix of the decoder's argument names: "decoder_" or "".
    decoder_prefix: str
    #: The number of decode steps that `max_length` allows.
    max_steps: int

    @property
    def cache(self) -> Any:
        return self.next_kwargs[compat.get_cache_name(self.next_kwargs) or ""]

    @cached_property
    def prompt_length(self) -> int:
        """The number of tokens in the cache, or else in `input_ids`, padding included."""
        cache = self.next_kwargs.get(compat.get_cache_name(self.next_kwargs) or "")
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
        lengths = [layer.get_seq_length() for layer in layers if getattr(layer, "keys", None) is not None]
        return max(lengths, default=self.model_inputs.input_ids.shape[1])

    @cached_property
    def attention_mask(self) -> torch.Tensor | None:
        """(batch_size, prompt_length): False at padding. None if there is no padding."""
        mask = self.next_kwargs.get(f"{self.decoder_prefix}attention_mask")
        return None if mask is None or mask.all() else mask[:, :-1].to(self.outputs.logits.device, torch.bool)

    @cached_property
    def positions(self) -> torch.Tensor:
        """(batch_size,): the position id of each input's first generated token."""
        position_ids, device = self.next_kwargs.get(f"{self.decoder_prefix}position_ids"), self.outputs.logits.device
        starts = (
            torch.tensor([self.prompt_length], device=device)
            if position_ids is None
            else position_ids[..., -1].to(device)
        )
        return starts.view(-1, starts.shape[-1])[0].expand(self.model_inputs.batch_size)

    @cached_property
    def max_positions(self) -> int | None:
        """The number of positions, if the model indexes a table by them. On a GPU, an index past it aborts the process.

        That is an embedding or a buffer of the size that a config gives. A table that grows on demand is larger.
        """
        configs = [module.config for module in self.modules if isinstance(module, PreTrainedModel)]
        limits = [getattr(config, name, None) for config in configs for name in _POSITION_LIMIT_FIELDS]
        for module in self.modules:
            for name, table in (*module._modules.items(), *module._buffers.items()):
                if isinstance(table, nn.Embedding):
                    size = table.num_embeddings - getattr(table, "offset", 0)
                elif isinstance(table, torch.Tensor) and table.ndim == 2 and table.is_floating_point():
                    size = len(table)
                else:
                    continue
                if size in limits and _POSITION_TABLE_PATTERN.search(name):
                    return size
        return None

    @cached_property
    def position_limit(self) -> PositionLimit:
        if self.max_positions is None:
            return PositionLimit(None, math.inf)
        return PositionLimit(self.max_positions, self.max_positions - int(self.positions.max()))
