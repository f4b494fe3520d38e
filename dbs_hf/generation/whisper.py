"""Whisper and the ASR pipeline, which both assume one sequence per input.

Whisper's `generate` handles prompts and 30-second segments. The pipeline takes row i for the transcript of input i.
A model cannot identify the pipeline's calls, so enabling the first speech model patches two methods of the pipeline's
class. The patches act only on an n-best list from the search.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import ModelOutput

from dbs_hf import compat
from dbs_hf.constraints import CONSTRAINT_OPTIONS, GRAMMAR_OPTIONS, is_per_input
from dbs_hf.errors import UsageError
from dbs_hf.generation.config import ResolvedGenerationConfig
from dbs_hf.generation.search_call import SearchCall

#: Options with which Whisper decodes a segment again, or splits it. They follow a single sequence.
_SINGLE_SEQUENCE_OPTIONS = (
    "logprob_threshold",
    "compression_ratio_threshold",
    "no_speech_threshold",
    "return_token_timestamps",
    "return_segments",
)
#: The `main_input_name` of speech models.
AUDIO_INPUT_NAMES = ("input_features", "input_values", "inputs")
#: During the pipeline's `forward`: the `num_return_sequences` of each search in it.
_nbest_sizes: ContextVar[list[int]] = ContextVar("nbest_sizes")
#: The key under which `forward` passes token ids [batch_size, num_return_sequences, seq_len] to `postprocess`.
_NBEST_KEY = "dbs_hf_nbest"


class _NBestReady(Exception):
    """Exits Whisper's `generate` after the search, since its remaining code keeps one sequence per input."""


class WhisperSearchCall(SearchCall):
    def run(self, hf_generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.resolved.get("do_sample") and kwargs.get("temperature") is None:  # Whisper samples only with one
            kwargs = kwargs | {"temperature": self.resolved.get("temperature", 1.0)}
        features = args[0] if args else kwargs.get("input_features")
        causes = [f"`{name}`" for name in _get_single_sequence_options(self.resolved)]
        if is_long := features is not None and features.shape[-1] > 2 * self.model.config.max_source_positions:
            causes.append("audio longer than one 30-second segment")
        if (count := self.options["num_return_sequences"]) > 1 and causes:
            raise UsageError(f"`num_return_sequences` ({count}) must be 1 for Whisper with {causes[0]}")
        # Whisper searches again for a subset of the inputs, whose indices and tokens would not be the call's.
        subjects = [
            f"`{name}`"
            for name in ("rerank", "output_token_logprobs")
            if callable(self.options[name]) or self.options[name] is True
        ]
        for name in CONSTRAINT_OPTIONS:
            value: Any = self.resolved.get(name)
            if is_long and name in GRAMMAR_OPTIONS and value is not None:  # the joined segments would not match it
                subjects.append(f"`{name}`")
            elif is_per_input(name, value) and len(value) > 1:
                subjects.append(f"`{name}` with an entry per input")
        if causes and subjects:
            raise UsageError(
                f"{subjects[0]} cannot be used for Whisper with {causes[-1]}. `dbs_hf.Checkpoint` accepts it, and "
                "decodes long audio one segment at a time."
            )
        try:
            result = super().run(hf_generate, args, kwargs)
        except _NBestReady:
            return self._output
        # Whisper rebuilds the output of a single search without the fields that it does not know.
        return self._output if isinstance(result, ModelOutput) and self._search_count == 1 else result

    def _on_search_end(self, output: Any, prompt_length: int) -> None:
        # Whisper's `generate` keeps the prompt tokens in the same two cases.
        keeps_prompt = isinstance(output, ModelOutput) or self.resolved.get("force_unique_generate_call")
        self._output = output if keeps_prompt else output[:, prompt_length:]
        if self.options["num_return_sequences"] > 1 or self.options["output_token_logprobs"]:
            raise _NBestReady


def is_whisper(model: PreTrainedModel) -> bool:
    return model.config.model_type == "whisper"


def get_non_plain_options(resolved: ResolvedGenerationConfig, kwargs: dict[str, Any]) -> list[str]:
    """Return the options of a Whisper call with which `plain_beams` would not reproduce HF's output."""
    names = _get_single_sequence_options(resolved) + ["temperature"] * bool(kwargs.get("temperature"))
    return names + ["num_return_sequences"] * (resolved.get("num_return_sequences", 1) > 1)


def _get_single_sequence_options(resolved: ResolvedGenerationConfig) -> list[str]:
    return [name for name in _SINGLE_SEQUENCE_OPTIONS if resolved.get(name, False) is not False]


def recover_num_return_sequences(
    model: PreTrainedModel, features: torch.Tensor | None, model_kwargs: dict[str, Any], config: GenerationConfig
) -> int | None:
    """Return the `num_return_sequences` of a `custom_generate` call to Whisper, or None for any other call.

    Whisper repeats each input's `features` that often, and then sets the option to 1. It does not repeat the
    attention mask, so this function does, in `model_kwargs`.
    """
    if not is_whisper(model) or features is None or not (count := compat.get_whisper_num_return_sequences()):
        return None
    causes = [name for name in ("return_timestamps", *_SINGLE_SEQUENCE_OPTIONS) if getattr(config, name, None)]
    if (mask := model_kwargs.get("attention_mask")) is not None:
        model_kwargs["attention_mask"] = mask.repeat_interleave(count, dim=0)
        is_imported = "transformers.pipelines.automatic_speech_recognition" in sys.modules
        if is_imported and not patch_asr_pipeline.cache_info().currsize:
            causes.append("attention_mask")  # the pipeline always passes one, and unpatched it would drop sequences
    if count > 1 and causes:
        raise UsageError(
            f"`num_return_sequences` ({count}) must be 1 for Whisper with `{causes[0]}` through `custom_generate`. "
            "Use `dbs_hf.enable(model)`."
        )
    return count


def record_nbest_size(num_return_sequences: int) -> None:
    """Report a search's `num_return_sequences` to the ASR pipeline, if that is the caller."""
    _nbest_sizes.get([]).append(num_return_sequences)


@functools.cache
def patch_asr_pipeline() -> None:
    cls = transformers.AutomaticSpeechRecognitionPipeline
    hf_forward, hf_postprocess = cls.forward, cls.postprocess

    @functools.wraps(hf_forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        sizes: list[int] = []
        with _nbest_sizes.set(sizes):
            outputs = hf_forward(*args, **kwargs)
        if (size := max(sizes, default=1)) == 1:
            return outputs
        if not np.all(outputs["is_last"]):
            raise UsageError(
                f"`num_return_sequences` ({size}) must be 1 for audio that `chunk_length_s` splits into several "
                "chunks. `dbs_hf.Checkpoint` returns an n-best list for each segment of long audio."
            )
        return outputs | {_NBEST_KEY: outputs["tokens"].unflatten(0, (-1, size))}

    @functools.wraps(hf_postprocess)
    def postprocess(pipeline: Any, model_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(_NBEST_KEY in chunk for chunk in model_outputs):
            return hf_postprocess(pipeline, model_outputs, *args, **kwargs)
        (chunk,) = model_outputs
        sequences = chunk.pop(_NBEST_KEY).unbind(1)
        return [hf_postprocess(pipeline, [chunk | {"tokens": tokens}], *args, **kwargs) for tokens in sequences]

    cls.forward, cls.postprocess = forward, postprocess
