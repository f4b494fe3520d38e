"""The options of `generate` that `Checkpoint` must merge or reject, or that tie a call to one batch."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation import logits_process as hf

from dbs_hf import compat
from dbs_hf.constraints import CONSTRAINT_OPTIONS, PerInput, is_per_input
from dbs_hf.errors import UsageError, require_integer
from dbs_hf.generation.config import DBS_OPTIONS, ResolvedGenerationConfig, omit_keys

_STEP_OUTPUT_OPTIONS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
#: The logits processors of Transformers that hold data for each input.
_PER_INPUT_PROCESSORS = (
    hf.ClassifierFreeGuidanceLogitsProcessor,
    hf.EncoderNoRepeatNGramLogitsProcessor,
    hf.EncoderRepetitionPenaltyLogitsProcessor,
    hf.PrefixConstrainedLogitsProcessor,
    hf.UnbatchedClassifierFreeGuidanceLogitsProcessor,
)
_USE_MODEL_GENERATE = "Call `checkpoint.model.generate(**checkpoint.encode(texts), ...)`"


def merge_generation_config(options: Mapping[str, Any], saved: GenerationConfig) -> dict[str, Any]:
    """Replace `generation_config` in `options` with its fields, so that no default of `Checkpoint` overrides them."""
    given, keywords = options.get("generation_config"), omit_keys(options, "generation_config")
    if given is None:
        return keywords
    if not isinstance(given, GenerationConfig):
        raise UsageError(f"`generation_config` must be a GenerationConfig, but is {given!r:.100}")
    standard_names = {*vars(GenerationConfig()), *DBS_OPTIONS}
    resolved = ResolvedGenerationConfig(keywords, given, [])
    fields = {
        name: resolved.get(name)
        for name, value in compat.get_explicit_fields(given).items()
        if not name.startswith(("_", "transformers_")) and resolved.get(name) is not None
        if name in standard_names or value != getattr(saved, name, None)  # Whisper's tables stay in its saved config
    }
    if resolved.get("max_new_tokens") is not None or keywords.get("max_length") is not None:
        fields.pop("max_new_tokens" if keywords.get("max_length") is not None else "max_length", None)
    counts = [keywords.get(name) or 0 for name in ("num_beam_groups", "num_return_sequences")]
    if "num_beams" in fields:  # as in `generate`, it grows to fit the keywords
        fields["num_beams"] = max(fields["num_beams"], *counts)
    return fields | keywords


def reject_dropped_options(options: Mapping[str, Any], config: ResolvedGenerationConfig) -> None:
    """Raise for an option whose effect a `Candidate` cannot hold."""
    if options.get("decoder_input_ids") is not None:
        raise UsageError(
            f"`Checkpoint` builds the model's inputs, and takes no `decoder_input_ids`. {_USE_MODEL_GENERATE}"
        )
    if options.get("output_trace"):  # `Checkpoint.traced` keeps the whole output
        return
    # Transformers' beam search reports `sequences_scores` only with `output_scores`.
    needs_scores = config.get("num_beams", 1) > 1 and not config.requires_search()
    for name in _STEP_OUTPUT_OPTIONS:
        if options.get(name) and not (name == "output_scores" and needs_scores):
            raise UsageError(
                f"`Checkpoint` returns no per-step tensors, so `{name}` would have no effect. {_USE_MODEL_GENERATE}, "
                "or pass `output_token_logprobs=True` for the log-probability of each token"
            )


def find_per_input_constraints(options: Mapping[str, Any]) -> list[str]:
    return [name for name in CONSTRAINT_OPTIONS if is_per_input(name, options.get(name))]


def require_input_count(options: Mapping[str, Any], input_count: int) -> None:
    """Raise for a per-input constraint of another length, before batching hides the mismatch."""
    for name in find_per_input_constraints(options):
        PerInput(name, options[name], is_shared=False).require_batch_size(input_count)


def convert_prompt_ids(prompt_ids: Any, model: Any) -> torch.Tensor:
    """Whisper takes its text prompt only as a tensor on its device."""
    if model.config.model_type != "whisper":
        raise UsageError(f"`prompt_ids` needs a Whisper checkpoint, which {model.name_or_path!r} is not")
    token_ids = prompt_ids.tolist() if hasattr(prompt_ids, "tolist") else prompt_ids
    if not (isinstance(token_ids, list | tuple) and token_ids):
        raise UsageError(f"`prompt_ids` must be a list of token ids, but is {prompt_ids!r:.100}")
    token_ids = [require_integer("prompt_ids", each, 0, model.config.vocab_size - 1) for each in token_ids]
    return torch.tensor(token_ids, device=model.device)


def find_row_dependent_option(options: Mapping[str, Any]) -> str | None:
    """Return the name of an option that may identify an input by its row in the batch, or None."""
    for name in ("logits_processor", "stopping_criteria"):
        if not all(map(_is_rowwise, options.get(name) or ())):
            return name
    return "output_trace" if options.get("output_trace") else None


def build_single_batch_error(option_name: str, cause: str) -> UsageError:
    message = (
        f"`{option_name}` identifies inputs by their rows, so they must form one batch in the given order, but {cause}."
    )
    if option_name != "output_trace":
        message += f" If each item of `{option_name}` treats all rows alike, give it the attribute `rowwise = True`."
    return UsageError(message)


def _is_rowwise(function: Any) -> bool:
    is_builtin = type(function).__module__.startswith("transformers.generation.")
    return getattr(function, "rowwise", is_builtin and not isinstance(function, _PER_INPUT_PROCESSORS))
