"""Selects the model runner for a call. Any unsupported model or call falls back to `HFCacheRunner`."""

import logging
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from dbs_hf import compat
from dbs_hf.runner.base import ModelInputs, ModelRunner, PrefillOutput
from dbs_hf.runner.decode_model import DecodeModel, UnsupportedModelError
from dbs_hf.runner.hf.attention_patch import AttentionPatch
from dbs_hf.runner.hf.decode_inputs import DecodeInputBuilder, disable_cache_windows, require_dynamic_cache
from dbs_hf.runner.hf.decode_model import HFDecodeModel, freeze_longrope_frequencies
from dbs_hf.runner.hf.float64_attention import convert_kv_caches
from dbs_hf.runner.hf.model_copy import (
    get_decoder_modules,
    get_original,
    get_weight_cache,
    has_replaced_forward,
    is_library_code,
    is_shallow_copy,
    shallow_copy_model,
)
from dbs_hf.runner.hf_cache import HFCacheRunner
from dbs_hf.runner.models import build_decoder_stack, requires_fused_model
from dbs_hf.runner.models.base import DecoderStack, FusedDecodeModel
from dbs_hf.runner.ops.linear import mark_step_layers
from dbs_hf.runner.ops.packed_weights import PackedWeightCache
from dbs_hf.runner.parity import ParityCheck
from dbs_hf.runner.shared_kv import RunnerConfig, SharedKVRunner

logger = logging.getLogger("dbs_hf")

#: The limits of a first call that is too small to repay the four decode steps of the parity check.
_MAX_SMALL_CALL_STEPS, _MAX_SMALL_CALL_TOKENS = 6, 256


def create_model_runner(
    model: PreTrainedModel,
    model_inputs: ModelInputs,
    config: GenerationConfig,
    num_beams: int,
    mixed_lengths: bool = False,
) -> ModelRunner:
    """Run the prefill, and return the fastest runner that is correct for this model and call.

    A step has at most `num_beams` rows per input, unless `mixed_lengths` is requested and the runner reports it.
    """
    model, model_kwargs = shallow_copy_model(model, model_inputs.model_kwargs)
    model_inputs = replace(model_inputs, model_kwargs=model_kwargs)
    modules, weight_cache = get_decoder_modules(model), get_weight_cache(model)
    prompt_length = model_inputs.input_ids.shape[1]
    runner_config = RunnerConfig(num_beams, max(config.max_length - prompt_length - 1, 1), mixed_lengths)
    weight_cache.start_search(min_steps=(config.min_length or 0) - prompt_length)
    mark_step_layers(modules, seq_lens=(1, prompt_length))

    def run_prefill() -> PrefillOutput:
        prefill = model_inputs.prefill(model, config, modules)
        mark_step_layers(modules)
        freeze_longrope_frequencies(prefill)
        return prefill

    prefill = None
    try:
        _require_supported_call(model, model_inputs)
        _require_supported_model(model, modules)
        _reject_small_first_call(weight_cache, model_inputs, runner_config)
        patch = None if requires_fused_model(model) else AttentionPatch(modules)
        stack = build_decoder_stack(model, weight_cache)
        disable_cache_windows(model_inputs.cache)
        with patch.record_calls(model) if patch else nullcontext():
            prefill = run_prefill()
        decode_model = _select_decode_model(model, prefill, stack, patch, runner_config)
    except UnsupportedModelError as error:
        logger.info("%s uses the general runner: %s", type(model).__name__, str(error))
    else:
        logger.info("%s uses the shared runner with %s", type(model).__name__, decode_model.name)
        if weight_cache.quantization:
            convert_kv_caches(decode_model, prefill)
        return SharedKVRunner(decode_model, prefill, runner_config)
    return HFCacheRunner(model, prefill or run_prefill())


def _require_supported_call(model: PreTrainedModel, model_inputs: ModelInputs) -> None:
    kwargs = model_inputs.model_kwargs
    if not kwargs.get("use_cache"):
        raise UnsupportedModelError("`use_cache` is False")
    require_dynamic_cache(model_inputs.cache)
    if compat.has_row_state(model) or not compat.can_reorder_cache(model, model_inputs.cache):
        raise UnsupportedModelError("the model keeps state outside its cache")
    if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
        raise UnsupportedModelError("`output_attentions` or `output_hidden_states` is set")
    if model_inputs.rows_per_input > 1:
        raise UnsupportedModelError("`generate` has applied a model-specific expansion to the inputs")
    masks = (kwargs.get(f"{prefix}attention_mask") for prefix in ("", "encoder_", "decoder_"))
    if any(getattr(mask, "ndim", None) != 2 for mask in masks if mask is not None):
        raise UnsupportedModelError("an attention mask is not two-dimensional")


def _require_supported_model(model: PreTrainedModel, modules: list[nn.Module]) -> None:
    if any(name in vars(model) or not is_library_code(getattr(type(model), name)) for name in compat.STEP_METHODS):
        raise UnsupportedModelError("a method that prepares the model's inputs is overridden")
    for module in map(get_original, modules):
        if has_replaced_forward(module) or compat.has_foreign_hooks(module):
            raise UnsupportedModelError(f"{type(module).__name__} has hooks or a replaced `forward`")
        if module.training:
            raise UnsupportedModelError("the model is in training mode")
    if not is_shallow_copy(model):
        raise UnsupportedModelError("the model does not use the attention interface")
    devices = {weight.device for module in modules for weight in module._parameters.values() if weight is not None}
    if len(devices) != 1 or torch.is_autocast_enabled(devices.pop().type):
        raise UnsupportedModelError("the weights are on several devices, or autocast is enabled")


def _reject_small_first_call(weight_cache: PackedWeightCache, model_inputs: ModelInputs, config: RunnerConfig) -> None:
    token_count = model_inputs.input_ids.numel() * config.num_beams
    is_small = config.max_steps <= _MAX_SMALL_CALL_STEPS and token_count <= _MAX_SMALL_CALL_TOKENS
    if is_small and weight_cache.is_first_call and weight_cache.weights and not config.mixed_lengths:
        raise UnsupportedModelError("the parity check would take longer than this first call")


def _select_decode_model(
    model: PreTrainedModel,
    prefill: PrefillOutput,
    stack: DecoderStack | None,
    patch: AttentionPatch | None,
    config: RunnerConfig,
) -> DecodeModel:
    parity_check = ParityCheck(model, prefill, config)
    input_builder = DecodeInputBuilder(model, prefill)  # rejects kwargs that neither decode model supports
    if stack:
        try:
            return parity_check.verify(FusedDecodeModel(stack, prefill))
        except UnsupportedModelError as error:
            logger.debug("%s has no fused decode step: %s", type(model).__name__, str(error))
    if patch is None:
        raise UnsupportedModelError("neither the attention interface nor the fused decode step applies")
    return parity_check.verify(HFDecodeModel(model, patch, prefill, input_builder, config.max_steps))
