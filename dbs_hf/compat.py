"""The only module that uses private APIs of Transformers."""

import copy
import inspect
import json
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.cache_utils import EncoderDecoderCache
from transformers.generation.utils import ALL_CACHE_NAMES, is_deepspeed_zero3_enabled, is_fsdp_managed_module
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from dbs_hf.errors import UsageError

CACHE_NAMES: tuple[str, ...] = tuple(ALL_CACHE_NAMES)
#: The methods with which a model builds the kwargs of each decode step.
STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
#: GLM-Image's prefill stores each row's future position ids in this attribute of its base model.
_ROW_STATE_ATTRIBUTE = "_cached_decode_position_ids"


def run_prefill(
    model: PreTrainedModel, input_ids: torch.Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]
) -> Any:
    """Run the forward pass on the prompt, as `generate` does."""
    return model._prefill(input_ids, config, model_kwargs)


def update_model_kwargs(model: PreTrainedModel, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Extend attention masks and position ids by one token, and take the cache from `outputs`."""
    return model._update_model_kwargs_for_generation(
        outputs, model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def intercept_decoding_loop(model: PreTrainedModel, first_processor: Any, wrap_criteria: Any) -> None:
    """Make `generate` run `first_processor` before its own, and wrap its stopping criteria. `model` must be a copy."""
    get_processors, get_criteria = model._get_logits_processor, model._get_stopping_criteria

    def get_extended_processors(*args: Any, **kwargs: Any) -> Any:
        processors = get_processors(*args, **kwargs)
        return type(processors)([first_processor, *processors])

    model._get_logits_processor = get_extended_processors
    model._get_stopping_criteria = lambda *args, **kwargs: wrap_criteria(get_criteria(*args, **kwargs))


def get_cache_name(model_kwargs: dict[str, Any]) -> str | None:
    return next((name for name in CACHE_NAMES if model_kwargs.get(name) is not None), None)


def can_reorder_cache(model: PreTrainedModel, cache: Any) -> bool:
    """Whether `reorder_cache` covers all of the model's state. RecurrentGemma keeps some in its layers."""
    is_standard = model._supports_default_dynamic_cache() and model.config.model_type != "recurrent_gemma"
    return hasattr(model, "_reorder_cache") or (is_standard and hasattr(cache, "reorder_cache"))


def has_row_state(model: PreTrainedModel) -> bool:
    """Whether the model keeps a tensor per row beside its cache, which `reorder_cache` reorders too."""
    return _ROW_STATE_ATTRIBUTE in vars(model.base_model)


def reorder_cache(model: PreTrainedModel, cache: Any, rows: torch.Tensor, same_inputs: bool = False) -> Any:
    """Select `rows` of `cache`. With `same_inputs`, no row changes its input, so the cross-attention cache is kept."""
    if (row_state := vars(model.base_model).get(_ROW_STATE_ATTRIBUTE)) is not None:
        setattr(model.base_model, _ROW_STATE_ATTRIBUTE, row_state[rows.to(row_state.device)])
    if hasattr(model, "_reorder_cache"):
        return model._reorder_cache(cache, rows)
    (cache.self_attention_cache if same_inputs and type(cache) is EncoderDecoderCache else cache).reorder_cache(rows)
    return cache


def get_cache_batch_size(cache: Any) -> int:
    """The batch size of `cache`, or 0 while it is empty."""
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        states = getattr(layer, "conv_states", None)
        for tensor in (getattr(layer, "keys", None), *(states.values() if isinstance(states, dict) else [states])):
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                return len(tensor)
    return 0


def reset_to_dynamic_cache(
    model: PreTrainedModel, config: GenerationConfig, model_kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return `model_kwargs` with the default cache instead of the one that `cache_implementation` created."""
    model_kwargs = {name: value for name, value in model_kwargs.items() if name not in CACHE_NAMES}
    model._prepare_cache_for_generation(copy_config(config, {"cache_implementation": None}), model_kwargs, None, 1, 1)
    return model_kwargs


def get_hf_defaults() -> dict[str, Any]:
    return GenerationConfig._get_default_generation_params()


def get_explicit_fields(config: GenerationConfig | None) -> dict[str, Any]:
    """Return the fields of `config` that are set.

    Pipelines and Whisper pass configs with every default filled in. In those, the default `num_beams`,
    `num_beam_groups` and `diversity_penalty` count as unset.
    """
    fields = {name: value for name, value in vars(config).items() if value is not None} if config else {}
    defaults = get_hf_defaults()
    if all(name in fields for name, value in defaults.items() if value is not None):
        for name in ("num_beams", "num_beam_groups", "diversity_penalty"):
            if name in defaults and fields[name] == defaults[name]:
                del fields[name]
    return fields


def get_pad_token_id(config: GenerationConfig, plain_beams: bool = False) -> int:
    """Return the id that pads short sequences. `generate` has already replaced a missing one with the first EOS id.

    HF's beam search, which `plain_beams` reproduces, treats a pad id of 0 as missing too.
    """
    pad_token_id = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor.flatten()[0])
    if plain_beams and not pad_token_id and config._eos_token_tensor is not None:
        return int(config._eos_token_tensor.flatten()[0])
    return pad_token_id


def get_prefix_allowed_tokens_fn(processor: Any) -> Any:
    return processor._prefix_allowed_tokens_fn


def has_default_input_expansion(model: PreTrainedModel) -> bool:
    """Whether the model expands its inputs for beams with the default `repeat_interleave`."""
    name = "_expand_inputs_for_generation"
    return inspect.getattr_static(model, name) is inspect.getattr_static(GenerationMixin, name)


def is_hf_default(name: str, value: Any) -> bool:
    """Whether `value` may be the default that `generate` fills in for an unset field.

    Copies of a config share its numbers, so identity tells the default 0.0 from a caller's 0.0.
    """
    return value is get_hf_defaults().get(name)


def requires_synced_gpus(model: PreTrainedModel) -> bool:
    """Whether `generate` enables `synced_gpus` by default, which it does not pass to a `custom_generate` callable."""
    is_distributed = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    return is_distributed and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model))


def has_hf_beam_search(model: PreTrainedModel) -> bool:
    return type(model)._beam_search is GenerationMixin._beam_search


def get_whisper_num_return_sequences() -> int | None:
    """Return the `num_return_sequences` of the calling Whisper `generate`, or None if that is not a caller.

    Whisper repeats each input that often and then sets the option to 1, so only its local variable tells repeated
    inputs from identical ones.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname == "WhisperGenerationMixin.generate":
            if "num_return_sequences" not in frame.f_locals:
                raise UsageError("With this version of Transformers, Whisper needs `dbs_hf.enable(model)`")
            return frame.f_locals["num_return_sequences"] or 1
    return None


def apply_pending_weight_edits(module: Any) -> None:
    """Make the in-place edits of weights with which the next `forward` of `module` would begin.

    RWKV rescales its layers after a switch between training and evaluation. A disabled LoRA layer unmerges itself.
    """
    state = vars(module)
    if "layers_are_rescaled" in state and hasattr(module, "_rescale_layers"):
        module._rescale_layers()
    if state.get("merged_adapters") and getattr(module, "disable_adapters", False):
        module.unmerge()


def get_adapter_names(module: torch.nn.Module) -> list[str] | None:
    """Return the `adapter_names` that PEFT's hooks pass to `module` during a call. The last hook wins."""
    values = [getattr(hook, "keywords", {}).get("adapter_names") for hook in module._forward_pre_hooks.values()]
    return next((names for names in reversed(values) if names is not None), None)


def load_dropped_fields(model: PreTrainedModel, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the fields in `names` that the checkpoint's generation config file holds, and that loading dropped.

    Transformers drops unknown fields from a config that is marked as derived from the model's config, as most are.
    """
    config = model.generation_config
    if not (config._from_model_config and model.name_or_path):
        return {}
    try:
        path = cached_file(model.name_or_path, GENERATION_CONFIG_NAME, local_files_only=True)
    except OSError, ValueError:  # the checkpoint has no such file, or is gone
        return {}
    saved = json.loads(Path(path).read_text(encoding="utf-8")) if path else {}
    dropped = {name: saved[name] for name in names if name in saved and not hasattr(config, name)}
    # The model may have come from another subfolder or revision than this file.
    is_same_file = dropped and hash(GenerationConfig(**saved)) == getattr(config, "_original_object_hash", None)
    return dropped if is_same_file else {}


def keep_custom_fields(model: PreTrainedModel, names: tuple[str, ...]) -> None:
    """Restore `load_dropped_fields`, and clear `_from_model_config` so that the next save keeps them."""
    if getattr(model, "generation_config", None) is not None:
        vars(model.generation_config).update(load_dropped_fields(model, names), _from_model_config=None)


def copy_config(config: GenerationConfig, fields: dict[str, Any]) -> GenerationConfig:
    """A shallow copy of `config` with `fields` set, without the validation of `update`."""
    config = copy.copy(config)
    vars(config).update(fields)
    return config


def has_global_hooks() -> bool:
    registry = torch.nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)


def has_foreign_hooks(module: torch.nn.Module) -> bool:
    """Whether `module` has forward hooks beyond those that Transformers leaves for `output_attentions`."""
    if has_global_hooks():
        return True
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)
