"""The search as a `custom_generate` callable, for models that are not enabled."""

import copy
from itertools import takewhile
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import logits_process as hf

from dbs_hf import compat
from dbs_hf.constraints import TrieConstraint
from dbs_hf.errors import UsageError
from dbs_hf.generation import whisper
from dbs_hf.generation.config import DBS_OPTIONS, Options, ResolvedGenerationConfig
from dbs_hf.generation.constraints import BANNING_OPTIONS, find_stored_options, get_conflicting_options
from dbs_hf.generation.run import run_search
from dbs_hf.generation.validation import validate_options
from dbs_hf.runner import ModelInputs
from dbs_hf.runner.base import map_batch_tensors

#: Options whose effect depends on their source: the call, the saved config or HF's defaults.
_SOURCE_DEPENDENT_OPTIONS = ("num_beams", "num_return_sequences", *DBS_OPTIONS)
#: The processors that `generate` orders before a prefix function.
_BEFORE_CONSTRAINT = (
    hf.SequenceBiasLogitsProcessor,
    hf.EncoderRepetitionPenaltyLogitsProcessor,
    hf.RepetitionPenaltyLogitsProcessor,
    hf.NoRepeatNGramLogitsProcessor,
    hf.EncoderNoRepeatNGramLogitsProcessor,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
)


def diverse_beam_search(
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: GenerationConfig,
    inputs_tensor: torch.Tensor | None = None,
    diversity: Any = ...,
    diversity_penalty: Any = ...,
    num_beam_groups: Any = ...,
    group_schedule: Any = ...,
    unique_sequences: Any = ...,
    output_trace: Any = ...,
    output_token_logprobs: Any = ...,
    unique_by: Any = ...,
    rerank: Any = ...,
    embedding_fn: Any = ...,
    allowed_sequences: Any = ...,
    json_schema: Any = ...,
    regex: Any = ...,
    grammar: Any = ...,
    required_phrases: Any = ...,
    force_words_ids: Any = ...,
    hotwords: Any = ...,
    hotword_bias: Any = ...,
    tokenizer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Diverse Beam Search for a model that keeps its class: pass it to `generate` as `custom_generate`.

    With one group it is beam search on the shared KV cache. Pass `num_beams` beside `num_return_sequences`, since
    Transformers validates that pair first. `generate` passes no `tokenizer`, `streamer`, `assistant_model` or
    `synced_gpus` on to a callable, so those have no effect on the search. `enable` has neither limit.

    Args:
        model, input_ids, logits_processor, stopping_criteria, generation_config, inputs_tensor, model_kwargs:
            `generate` prepares these.
        diversity, diversity_penalty, num_beam_groups, group_schedule, unique_sequences, output_trace, unique_by,
        output_token_logprobs, rerank, embedding_fn, allowed_sequences, json_schema, regex, grammar, required_phrases,
        force_words_ids, hotwords, hotword_bias:
            Pass these to `generate`. `help(DiverseBeamSearchMixin.generate)` describes them.
        tokenizer: With one, hypotheses are deduplicated by text. Bind it with `functools.partial`.

    Example:
        >>> search = functools.partial(diverse_beam_search, tokenizer=tokenizer)
        >>> model.generate(**inputs, custom_generate=search, diversity="auto", num_beams=20, num_return_sequences=5)
    """
    arguments = locals()
    kwargs = {name: arguments[name] for name in DBS_OPTIONS if arguments[name] is not ...}  # None unsets a saved option
    kwargs["tokenizer"] = getattr(model, "dbs_tokenizer", None) if tokenizer is None else tokenizer
    kwargs["logits_processor"] = logits_processor
    if not generation_config.cache_implementation:  # so a cache that is not the default one is the caller's
        kwargs |= {name: model_kwargs.get(name) for name in compat.CACHE_NAMES}
    rows_per_input = max(generation_config.num_beams, generation_config.num_return_sequences)
    if count := whisper.recover_num_return_sequences(model, inputs_tensor, model_kwargs, generation_config):
        kwargs["num_return_sequences"] = count
        rows_per_input *= count

    resolved = _resolve_config(model, generation_config, kwargs)
    options = validate_options(resolved, model)
    if options["output_token_logprobs"] and whisper.is_whisper(model):
        raise UsageError("Whisper drops `output_token_logprobs` from `custom_generate`. Use `dbs_hf.enable(model)`.")
    constraint = None
    if resolved.get("allowed_sequences") is not None:
        has_prefix_function = any(isinstance(p, hf.PrefixConstrainedLogitsProcessor) for p in logits_processor)
        constraint = TrieConstraint(resolved.get("allowed_sequences"), has_prefix_function)
        _reject_truncation(constraint, model, generation_config, input_ids.shape[1])
        index = len(list(takewhile(lambda processor: isinstance(processor, _BEFORE_CONSTRAINT), logits_processor)))
        logits_processor = list(logits_processor)
        logits_processor.insert(index, hf.PrefixConstrainedLogitsProcessor(constraint, 1))
    ignored = find_stored_options(get_conflicting_options(resolved, constraint), resolved, [model.generation_config])
    logits_processor = [p for p in logits_processor if not any(type(p) in BANNING_OPTIONS[name] for name in ignored)]
    if generation_config.cache_implementation == "static":
        model_kwargs = compat.reset_to_dynamic_cache(model, generation_config, model_kwargs)
    inputs = _undo_expansion(model, ModelInputs(input_ids, model_kwargs, rows_per_input))
    whisper.record_nbest_size(options["num_return_sequences"])
    return run_search(model, inputs, logits_processor, stopping_criteria, generation_config, options)


def _resolve_config(model: PreTrainedModel, merged: GenerationConfig, kwargs: Options) -> ResolvedGenerationConfig:
    """`generate` has `merged` the call, the saved config and the defaults. A value that differs is the call's."""
    saved = compat.copy_config(model.generation_config, compat.load_dropped_fields(model, DBS_OPTIONS))
    call_options = dict(vars(merged))
    for name in call_options.keys() & _SOURCE_DEPENDENT_OPTIONS:
        value, saved_value = call_options[name], getattr(saved, name, None)
        if compat.is_hf_default(name, value) if saved_value is None else value == saved_value:
            del call_options[name]
    # A `num_beams` that equals the saved one may still be the call's, so "auto" must not override it.
    given = GenerationConfig(num_beams=merged.num_beams) if merged.num_beams > 1 else None
    return ResolvedGenerationConfig({**call_options, **kwargs}, given, [saved])


def _reject_truncation(trie: TrieConstraint, model: PreTrainedModel, config: GenerationConfig, start: int) -> None:
    """The default limit on tokens after `start` must truncate no allowed sequence. It is too late to raise it."""
    default_limit = compat.get_hf_defaults()["max_length"]
    is_unset = config.max_new_tokens is None and model.generation_config.max_length is None
    if is_unset and config.max_length - start == default_limit < trie.max_length:
        raise UsageError(
            f"`allowed_sequences` holds a sequence of {trie.max_length} tokens, which the default limit of "
            f"{default_limit} would truncate. Set `max_new_tokens`."
        )


def _undo_expansion(model: PreTrainedModel, inputs: ModelInputs) -> ModelInputs:
    """Return one row per input, if `generate` has expanded the inputs for beams with its default method."""
    stride = inputs.rows_per_input
    if stride == 1 or not compat.has_default_input_expansion(model):
        return inputs

    def select_first_rows(name: str, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return tensor.movedim(axis, 0)[::stride].movedim(0, axis).contiguous()

    kwargs = map_batch_tensors(inputs.model_kwargs, select_first_rows)
    for modality, output in (kwargs.get("mm_encoder_outputs") or {}).items():
        # Features are listed per image, so they map to rows only if each row has exactly one block of them.
        in_all_rows = (inputs.input_ids == getattr(model.config, f"{modality}_token_id", -1)).any(dim=1).all()
        if not in_all_rows or len(output.pooler_output) != len(inputs.input_ids) or output.get("deepstack_features"):
            return inputs
        output = copy.copy(output)
        output.pooler_output = output.pooler_output[::stride]
        kwargs["mm_encoder_outputs"] = kwargs["mm_encoder_outputs"] | {modality: output}
    return ModelInputs(inputs.input_ids[::stride].contiguous(), kwargs)
