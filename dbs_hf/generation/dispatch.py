"""Dispatches a `generate` call on an enabled model to the search, or to HF's implementation."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel

from dbs_hf import compat
from dbs_hf.constraints import PHRASE_OPTIONS, TrieConstraint
from dbs_hf.errors import UsageError
from dbs_hf.generation import seamless, whisper
from dbs_hf.generation.config import DBS_OPTIONS, NEW_OPTIONS, ResolvedGenerationConfig, omit_keys, override_options
from dbs_hf.generation.constraints import find_stored_options, get_conflicting_options
from dbs_hf.generation.custom_generate import diverse_beam_search
from dbs_hf.generation.sampling_logprobs import generate_with_token_logprobs
from dbs_hf.generation.search_call import SearchCall
from dbs_hf.generation.validation import get_ignored_options, reject_unsupported_options
from dbs_hf.runner import generate_on_copy
from dbs_hf.runner.base import has_media

logger = logging.getLogger("dbs_hf")

_HUB_NAME = "transformers-community/group-beam-search"
#: Options with which the search would not reproduce HF's beam search exactly.
_NON_PLAIN_OPTIONS = ("do_sample", "stopping_criteria", "output_attentions", "output_hidden_states")


def is_hub_name(custom_generate: Any) -> bool:
    return isinstance(custom_generate, str) and custom_generate.lower() == _HUB_NAME


def dispatch_generate(
    model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any], wrapper: Callable[..., Any] | None = None
) -> Any:
    """Run `model.generate(*args, **kwargs)`. A third-party `wrapper` stands in for HF's `generate`."""
    hf_generate, custom_generate = wrapper or model.dbs_base_generate, kwargs.get("custom_generate")
    if tracker := kwargs.pop("dbs_tracker", None):
        tracker.is_dispatched = True
    if is_hub_name(custom_generate):
        kwargs, custom_generate = omit_keys(kwargs, "custom_generate", "trust_remote_code"), None
    elif custom_generate is not None and custom_generate is not diverse_beam_search:
        return hf_generate(*args, **kwargs)

    call = _GenerateCall(model, args, kwargs)
    if seamless.has_speech_stage(model) and (call.requires_dispatch() or custom_generate):
        hf_generate = wrapper = seamless.bind_speech_stage(
            model, wrapper or partial(generate_on_copy, model), call.kwargs
        )
        args, kwargs = args[:1], seamless.get_text_stage_kwargs(call.kwargs)
        call = _GenerateCall(model, args, kwargs)
    if call.has_trie or call.resolved.has_text_constraint():
        args, kwargs = args[:1], call.build_constrained_kwargs()
        call = _GenerateCall(model, args, kwargs)
    plain_beams = not (call.resolved.requires_search() or custom_generate)
    if plain_beams and not call.uses_plain_beams():
        if model.dbs_quantization and not wrapper:
            hf_generate = partial(generate_on_copy, model)
        if not call.outputs_token_logprobs:
            return hf_generate(*args, **omit_keys(kwargs, *NEW_OPTIONS))
        if call.inner_models:  # the inner model dispatches its own call
            return hf_generate(*args[:1], **call.build_inner_kwargs())
        if call.resolved.get("num_beams", 1) == 1 and wrapper is None:
            return generate_with_token_logprobs(model, args, omit_keys(kwargs, *NEW_OPTIONS))
        plain_beams = False  # HF's beam search cannot record them
    search = (whisper.WhisperSearchCall if whisper.is_whisper(model) else SearchCall)(model, call.resolved, plain_beams)
    whisper.record_nbest_size(search.options["num_return_sequences"])
    return search.run(wrapper or partial(generate_on_copy, model), args[:1], call.build_inner_kwargs())


def dispatch_wrapped_generate(model: PreTrainedModel, wrapper: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a call on a model whose `generate` third-party code had replaced with `wrapper` before `enable`.

    The wrapper holds HF's `generate`, and must see the caller's arguments. Given the Hub name, HF's `generate` passes
    the whole call to the mixin's `load_custom_generate`, and so to `dispatch_generate`. Pickles name this function.
    """
    if kwargs.get("custom_generate") is not None and not is_hub_name(kwargs["custom_generate"]):
        return wrapper(*args, **kwargs)
    call = _GenerateCall(model, args, kwargs)
    requires_dispatch = call.requires_dispatch()
    if not (requires_dispatch or model.dbs_plain_beams or model.dbs_quantization):
        return wrapper(*args, **omit_keys(kwargs, "custom_generate", *NEW_OPTIONS))
    if call.overrides_generate:  # the override would change the arguments before they reach `dispatch_generate`
        return dispatch_generate(model, args[:1], call.kwargs, wrapper)
    if requires_dispatch:
        kwargs["dbs_tracker"] = _DispatchTracker()
    result = wrapper(*args, **kwargs | {"custom_generate": _HUB_NAME})
    if requires_dispatch and not kwargs["dbs_tracker"].is_dispatched:
        raise UsageError(
            f"Other code has replaced `generate` on this {type(model).__name__}, and does not forward its keyword "
            "arguments to the original, so it cannot use beam groups"
        )
    return result


class _DispatchTracker:
    """A keyword argument that records whether a wrapper forwarded the call, even as a copy or in another thread."""

    is_dispatched = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class _GenerateCall:
    def __init__(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, hf_generate = model, model.dbs_base_generate
        names = list(inspect.signature(hf_generate).parameters)[1:] if len(args) > 1 else []
        #: All arguments except the first positional one.
        self.kwargs = dict(zip(names, args[1:], strict=False)) | kwargs
        self.overrides_generate = getattr(hf_generate, "__func__", None) is not GenerationMixin.generate
        # A model such as BLIP overrides `generate` to call that of a submodule.
        self.inner_models = [c for c in model.children() if self.overrides_generate and isinstance(c, GenerationMixin)]
        options = self.kwargs
        if seamless.has_speech_stage(model):  # its inner model generates speech units, not the text
            self.inner_models, options = [], seamless.get_text_stage_kwargs(options)
        self._saved = [getattr(module, "generation_config", None) for module in (model, *self.inner_models)]
        keywords = {"tokenizer": model.dbs_tokenizer} | options
        self.resolved = ResolvedGenerationConfig(keywords, options.get("generation_config"), self._saved)
        self.has_trie = self.resolved.get("allowed_sequences") is not None
        self.outputs_token_logprobs = bool(self.resolved.get("output_token_logprobs"))

    def requires_dispatch(self) -> bool:
        """Whether the call has an option that HF's `generate` cannot take as it is."""
        return self.resolved.requires_search() or self.has_trie or self.outputs_token_logprobs

    def build_constrained_kwargs(self) -> dict[str, Any]:
        """Return the kwargs that unset the stored options which conflict with the call's constraint.

        `allowed_sequences` becomes a prefix function, which both HF and the search apply.
        """
        resolved, kwargs, trie = self.resolved, dict(self.kwargs), None
        if self.has_trie:
            has_prefix_function = not isinstance(resolved.get("prefix_allowed_tokens_fn"), TrieConstraint | None)
            trie = TrieConstraint(resolved.get("allowed_sequences"), has_prefix_function)
            kwargs["prefix_allowed_tokens_fn"] = trie
        # Only a keyword can unset an option: HF fills a config's None from the saved config.
        kwargs |= dict.fromkeys(self._find_stored_options(get_conflicting_options(resolved, trie)))
        if resolved.has_text_constraint(PHRASE_OPTIONS) and self._find_stored_options(["do_sample"]):
            kwargs["do_sample"] = False
        limits = [name for name in ("max_length", "max_new_tokens") if resolved.get(name) is not None]
        if trie and limits and limits == self._find_stored_options(limits):
            return kwargs | {"max_length": None, "max_new_tokens": trie.max_length}
        if trie and not limits and trie.max_length > compat.get_hf_defaults()["max_length"]:  # it would truncate
            return override_options(kwargs, {"max_new_tokens": trie.max_length})
        return kwargs

    def _find_stored_options(self, names: list[str]) -> list[str]:
        return find_stored_options([name for name in names if name not in self.kwargs], self.resolved, self._saved)

    def build_inner_kwargs(self) -> dict[str, Any]:
        """Return the kwargs with the outer model's saved options, which an inner model does not read."""
        if not self.inner_models or self.kwargs.get("generation_config") is not None:
            return self.kwargs
        # The outer model passes its special tokens itself, and the other skipped fields are config metadata.
        saved = compat.get_explicit_fields(self._saved[0])
        skipped = [name for name in saved if name.endswith("_token_id") or name.startswith(("_", "transformers_"))]
        model_specific = saved.keys() - {*vars(GenerationConfig()), *DBS_OPTIONS}  # these would become model inputs
        return omit_keys(saved, *skipped, *model_specific) | self.kwargs

    def uses_plain_beams(self) -> bool:
        """Whether this is standard beam search that the search should run, and can run with identical results."""
        has_trie = isinstance(self.resolved.get("prefix_allowed_tokens_fn"), TrieConstraint)
        is_requested = self._model.dbs_plain_beams or has_trie or self.outputs_token_logprobs
        # An inner model dispatches its own call.
        if not is_requested or self.resolved.get("num_beams", 1) == 1 or self.inner_models:
            return False
        if reason := self._find_fallback_reason():
            logger.info("Transformers runs this beam search: %s", reason)
        return not reason

    def _find_fallback_reason(self) -> str | None:
        resolved, is_whisper = self.resolved, whisper.is_whisper(self._model)
        try:
            reject_unsupported_options(resolved)
            options = resolved.resolve_search_options(plain_beams=True)
        except ValueError as error:
            return str(error)
        names = [name for name in _NON_PLAIN_OPTIONS if resolved.get(name)] + get_ignored_options(resolved)
        names += [name for name in (*compat.CACHE_NAMES, "past_key_values") if resolved.get(name) is not None]
        names += whisper.get_non_plain_options(resolved, self.kwargs) if is_whisper else []
        if options["num_return_sequences"] > resolved.get("num_beams"):
            names.append("num_return_sequences")
        if names:
            return f"the call has `{names[0]}`"
        if (self.overrides_generate and not is_whisper) or not compat.has_hf_beam_search(self._model):
            return f"{type(self._model).__name__} overrides `generate` or its beam search"
        can_reorder_cache = compat.can_reorder_cache(self._model, DynamicCache())
        if has_media(self.kwargs) and not (can_reorder_cache or self._model.config.is_encoder_decoder):
            return f"{type(self._model).__name__} has no reorderable cache, and the call has inputs besides `input_ids`"
        return None
