"""Every option of `generate` is either supported, or rejected here with a reason."""

import warnings
from typing import Any

from transformers import GenerationConfig, PreTrainedModel, StaticCache, SynthIDTextWatermarkingConfig

from dbs_hf import compat
from dbs_hf.diversity import DiversityLogitsProcessor
from dbs_hf.errors import UsageError
from dbs_hf.generation.config import DBS_OPTIONS, Options, ResolvedGenerationConfig
from dbs_hf.generation.constraints import compile_constraints

#: Fields with the same meaning as in standard beam search.
_SUPPORTED_OPTIONS = """
    max_length max_new_tokens min_length min_new_tokens early_stopping max_time stop_strings do_sample num_beams
    use_cache temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty
    encoder_repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
    renormalize_logits forced_bos_token_id forced_eos_token_id remove_invalid_values exponential_decay_length_penalty
    suppress_tokens begin_suppress_tokens sequence_bias watermarking_config num_return_sequences output_attentions
    output_hidden_states output_scores output_logits return_dict_in_generate pad_token_id bos_token_id eos_token_id
    decoder_start_token_id prefill_chunk_size cache_implementation disable_compile transformers_version
""".split()  # noqa: SIM905
#: Performance hints that change no result. The search manages its own KV cache, so they cause a warning.
_IGNORED_OPTIONS = ("max_cache_len", "compile_config")

_ASSISTED_DECODING = "assisted decoding follows a single sequence"
_OTHER_METHOD = "it selects another decoding method"
_REJECTION_REASONS = {
    "streamer": "no token is final until the search ends",
    "assistant_model": _ASSISTED_DECODING,
    "assistant_tokenizer": _ASSISTED_DECODING,
    "prompt_lookup_num_tokens": _ASSISTED_DECODING,
    "assistant_early_exit": _ASSISTED_DECODING,
    "use_mtp": _ASSISTED_DECODING,
    "guidance_scale": "its second KV cache is not reordered with the beams",
    "negative_prompt_ids": "it belongs to `guidance_scale`",
    "negative_prompt_attention_mask": "it belongs to `guidance_scale`",
    "token_healing": "call `model.heal_tokens` on the prompt first",
    "penalty_alpha": _OTHER_METHOD,
    "dola_layers": _OTHER_METHOD,
    "constraints": "use `required_phrases` or `force_words_ids`",
}
#: All other fields are rejected too, so that one from a later Transformers is never ignored.
_REJECTED_OPTIONS = [
    name
    for name in {**_REJECTION_REASONS, **vars(GenerationConfig())}
    if name not in (*_SUPPORTED_OPTIONS, *_IGNORED_OPTIONS, *DBS_OPTIONS) and not name.startswith("_")
]
_NO_OP_VALUES = {"guidance_scale": 1, "penalty_alpha": 0} | compat.get_hf_defaults()


def reject_unsupported_options(resolved: ResolvedGenerationConfig) -> None:
    for name in _REJECTED_OPTIONS:
        value = resolved.get(name)
        is_no_op = isinstance(value, int | float | str) and value == _NO_OP_VALUES.get(name)
        if value is not None and value is not False and not is_no_op:
            _reject_option(name, value, _REJECTION_REASONS.get(name, "it does not apply to beam search"))
    if isinstance(watermark := resolved.get("watermarking_config"), SynthIDTextWatermarkingConfig):
        _reject_option("watermarking_config", watermark, "SynthID's state is not reordered with the beams")
    for processor in resolved.get("logits_processor", ()):
        if isinstance(processor, DiversityLogitsProcessor) and not processor.has_sequences_to_avoid:
            _reject_option("logits_processor", processor, "pass a diversity function as `diversity=`")
    for name in compat.CACHE_NAMES:
        if isinstance(getattr(resolved.get(name), "self_attention_cache", resolved.get(name)), StaticCache):
            _reject_option(name, resolved.get(name), "the batch size changes between steps, so pass a DynamicCache")

    cache = resolved.get("cache_implementation", "dynamic")
    if cache not in ("dynamic", "hybrid", "static"):
        _reject_option("cache_implementation", cache, "the search keeps its own cache")


def get_ignored_options(resolved: ResolvedGenerationConfig) -> list[str]:
    static = ["cache_implementation"] if resolved.get("cache_implementation") == "static" else []
    return [name for name in _IGNORED_OPTIONS if resolved.get(name) is not None] + static


def validate_options(resolved: ResolvedGenerationConfig, model: PreTrainedModel, plain_beams: bool = False) -> Options:
    """Return the search options of a call. Raise for unsupported options, and warn about ignored ones."""
    options = resolved.resolve_search_options(plain_beams)
    reject_unsupported_options(resolved)
    for name in get_ignored_options(resolved):
        warnings.warn(f"`{name}` has no effect on diverse beam search, which keeps its own cache", stacklevel=3)
    return {**options, "constraints": compile_constraints(resolved, model)}


def _reject_option(name: str, value: Any, reason: str) -> None:
    description = repr(value) if isinstance(value, int | float | str | list) else f"a {type(value).__name__}"
    raise UsageError(f"`{name}` ({description}) cannot be used with diverse beam search: {reason}")
