"""Calls HF's `generate` so that it prepares one row per input, with the search as its `custom_generate`."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, StoppingCriteriaList, StopStringCriteria, TopKLogitsWarper

from dbs_hf.errors import UsageError
from dbs_hf.generation.config import DBS_OPTIONS, ResolvedGenerationConfig, omit_keys, override_options
from dbs_hf.generation.run import run_search
from dbs_hf.generation.texts import get_tokenizer
from dbs_hf.generation.validation import validate_options
from dbs_hf.runner import ModelInputs

#: With these, `generate` does not expand the inputs for beams. The search options hold the requested values.
_SINGLE_ROW_OPTIONS = {"num_beams": 1, "num_return_sequences": 1, "length_penalty": 1.0, "early_stopping": False}


class SearchCall:
    """One call to an enabled model that runs the search."""

    def __init__(self, model: PreTrainedModel, resolved: ResolvedGenerationConfig, plain_beams: bool) -> None:
        self.model, self.resolved = model, resolved
        self.options = validate_options(resolved, model, plain_beams)
        self._search_count = 0

    def run(self, hf_generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs, overrides = omit_keys(kwargs, *DBS_OPTIONS), dict[str, Any](_SINGLE_ROW_OPTIONS)
        if self.resolved.get("cache_implementation") == "static":
            overrides["cache_implementation"] = "dynamic"
        if stop_strings := self.resolved.get("stop_strings"):  # with a callable, `generate` drops the tokenizer
            if self.resolved.get("tokenizer") is None:
                raise UsageError(f"`stop_strings` ({stop_strings!r}) needs `tokenizer=` in `generate` or in `enable`")
            criterion = StopStringCriteria(get_tokenizer(self.resolved.get("tokenizer")), stop_strings)
            criteria = StoppingCriteriaList([*self.resolved.get("stopping_criteria", ()), criterion])
            kwargs |= {"stopping_criteria": criteria, "stop_strings": None}
        own_loop_message = f"{type(self.model).__name__} has its own decoding loop, so it cannot use beam groups"
        try:
            result = hf_generate(*args, **override_options(kwargs, overrides) | {"custom_generate": self._run_search})
        except (TypeError, ValueError) as error:
            if "'custom_generate'" in str(error):  # the model's `generate` rejects that keyword, as RAG's does
                raise UsageError(own_loop_message) from error
            raise
        if not self._search_count:
            raise UsageError(own_loop_message)
        return result

    def _run_search(
        self,
        model: PreTrainedModel,
        input_ids: torch.Tensor,
        logits_processor: list[Any],
        stopping_criteria: list[Any],
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Any:
        if generation_config.do_sample and self.options["num_beams"] > 1 and not self.resolved.is_plain_sampling():
            self._set_min_tokens_to_keep(logits_processor, generation_config)
        inputs, synced = ModelInputs(input_ids, model_kwargs), self.resolved.get("synced_gpus")
        output = run_search(model, inputs, logits_processor, stopping_criteria, generation_config, self.options, synced)
        self._search_count += 1
        self._on_search_end(output, input_ids.shape[1])
        return output

    def _on_search_end(self, output: Any, prompt_length: int) -> None:
        """A hook for subclasses, which runs before `output` returns to the model's `generate`."""

    def _set_min_tokens_to_keep(self, processors: list[Any], config: GenerationConfig) -> None:
        """In beam search, the warpers that `generate` creates keep one more token than there are EOS tokens."""
        min_tokens = 1 + (1 if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).numel())
        for warper in processors:
            if hasattr(warper, "min_tokens_to_keep") and warper not in self.resolved.get("logits_processor", ()):
                warper.min_tokens_to_keep = min_tokens
                if isinstance(warper, TopKLogitsWarper):
                    warper.top_k = max(warper.top_k, min_tokens)
