"""`Checkpoint`: batched generation from raw inputs to n-best lists."""

import os
import traceback
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

from dbs_hf.checkpoint.arguments import build_requests
from dbs_hf.checkpoint.batching import partition_for_padding, select_options
from dbs_hf.checkpoint.call import run_call
from dbs_hf.checkpoint.candidates import Candidate, Detokenizer, extract_candidates, get_eos_token_ids
from dbs_hf.checkpoint.loading import load_components
from dbs_hf.checkpoint.options import (
    build_single_batch_error,
    convert_prompt_ids,
    find_row_dependent_option,
    merge_generation_config,
    reject_dropped_options,
    require_input_count,
)
from dbs_hf.checkpoint.preprocessing import InputPreprocessor
from dbs_hf.checkpoint.validation import count_request_tokens, require_length_fits
from dbs_hf.errors import DataError, InputError, UsageError
from dbs_hf.generation import enable
from dbs_hf.generation.config import ResolvedGenerationConfig
from dbs_hf.generation.mixin import DiverseBeamSearchMixin
from dbs_hf.generation.texts import attach_decode_function
from dbs_hf.request import PromptTemplate, Request, apply_default_options, expand_baseline, get_reply_prefix
from dbs_hf.runner.ops.int8 import validate_quantization

#: Options that refer to the rows and padding of the batch as given, so that it cannot be partitioned.
_BATCH_DEPENDENT_OPTIONS = ("prefix_allowed_tokens_fn", "logits_processor", "stopping_criteria", "output_trace")
#: The modules in which Transformers validates generation options. It has no exception class for that.
_HF_VALIDATION_MODULES = ("transformers.generation.", "transformers.models.whisper.generation_whisper")


class Checkpoint(InputPreprocessor):
    """One interface to encoder-decoder, causal, chat, captioning and Whisper checkpoints.

    Create one with `Checkpoint.load`. Calling it returns an n-best list for each input.

    Args:
        model: A model that can generate, such as a PEFT or quantised one. It is passed to `enable` if it was not yet.
        tokenizer: Its tokenizer.
        processor: Its processor, for images or audio.
        chat: Whether to apply the chat template, if there is one.

    Example:
        checkpoint = Checkpoint.load("google-t5/t5-small")
        lists = checkpoint(["Good morning.", "Thank you."], prefix="translate English to French:")
        lists[0][0]["text"]
    """

    decoder: str | None = None  # the model runner of the last `generate`: "shared" or "general"
    traced: Any = None  # the output of the last `generate` if it had `output_trace=True`, for `draw_tree`

    def __init__(self, model: Any, tokenizer: Any, processor: Any = None, chat: bool = True) -> None:
        if not any(isinstance(module, DiverseBeamSearchMixin) for module in model.modules()):
            enable(model, tokenizer)
        super().__init__(model, tokenizer, processor, chat)

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        *,
        revision: str | None = None,
        chat: bool = True,
        processor_options: Mapping[str, Any] | None = None,
        quantization: str | None = None,
        cuda_graphs: bool = True,
    ) -> Checkpoint:
        """Load a Hub name or a directory, on the GPU if there is one. Remote code is never run.

        `dtype` defaults to float32 on a CPU and to the checkpoint's dtype elsewhere. `chat=False` disables the chat
        template. `processor_options` are attributes of the image processor, such as `{"do_image_splitting": False}`.
        `revision` is a Hub commit, tag or branch. `quantization` and `cuda_graphs` are those of `enable`.
        `quantization="int8"` needs the CPU, which is then the default device.
        """
        validate_quantization(quantization, [])
        device = device or ("cpu" if quantization else None)
        model, tokenizer, processor = load_components(name, device, dtype, processor_options, revision)
        model = enable(model, tokenizer, quantization=quantization, cuda_graphs=cuda_graphs)
        return cls(model, tokenizer, processor, chat)

    def __call__(
        self,
        texts: Any = None,
        *,
        images: Any = None,
        sounds: Any = None,
        prefix: str = "",
        system: str | None = None,
        reply_start: str | None = None,
        batch_size: int | None = None,
        progress: bool = True,
        on_error: str = "raise",
        truncate: bool = False,
        **options: Any,
    ) -> list[Any]:
        """Return a list of candidates per input, best first. For one input that is not in a list, return its list.

        A candidate is a dict of `text`, `score`, `group`, `cut`, `tokens` and `log_probability`. `rerank` adds
        `rerank_score`, and `output_token_logprobs` adds `token_logprobs` and `words`.

        Args:
            texts: Strings, or lists of chat messages. A blank string or None gets an empty list.
            images: Files or Pillow images. `texts` are then their prompts: one for all, or one each.
            sounds: Files, mono arrays at 16 kHz, or cells of a `datasets` audio column. Their candidates also have
                `start` and `end`, in seconds. Above 30 seconds, the lists of the segments are concatenated.
            prefix: Prepended to every text.
            system: The system message of every conversation that has none.
            reply_start: The prefix of every reply.
            batch_size: The maximum number of inputs per batch. The default depends on the number of beams.
            progress: Whether to show a progress bar after two seconds.
            on_error: "raise" lists all invalid inputs in a `DataError`, before any search. With "record", such an
                input gets an empty list, whose attribute `error` has the reason.
            truncate: Whether to shorten an input that is too long. Each candidate then has the key `truncated`.
            options: Those of `model.generate`. The default is eight candidates with `diversity="auto"`.
                `diversity="none"` is plain beam search, and `diversity="sampling"` is plain sampling. A `rerank`
                function gets the input's index in this call.
        """
        if on_error not in ("raise", "record"):
            raise UsageError(f'`on_error` must be "raise" or "record", but is {on_error!r}')
        options = apply_default_options(merge_generation_config(options, self.model.generation_config))
        inputs, is_single = build_requests(texts, images, sounds, PromptTemplate(prefix, system, reply_start))
        require_input_count(options, len(inputs))
        nbest_lists = run_call(
            self,
            inputs,
            options,
            batch_size=batch_size,
            progress=progress,
            record_errors=on_error == "record",
            truncate=truncate,
        )
        return nbest_lists[0] if is_single else nbest_lists

    def run_requests(self, requests: Sequence[Request], **options: Any) -> list[list[Candidate]]:
        """Return the n-best lists for a batch from `plan_batches`. A reply includes the request's reply prefix."""
        if all(request.is_blank for request in requests):
            return [[] for _ in requests]
        # BLIP cannot encode prompts of different lengths, so they are partitioned first.
        partitions = partition_for_padding(self, count_request_tokens(self, requests), options) if self.is_blip else []
        prefixes = [self._get_reply_prefix(request) for request in requests]
        if len(set(prefixes)) > 1 and _has_text_function(options):  # a search has one decode function
            partitions = _partition_by_value(prefixes)
        if len(partitions) <= 1:
            images = [request.image for request in requests if request.image is not None]
            waveforms = [request.segment.samples for request in requests if request.segment is not None]
            batch = self.encode([request.prompt for request in requests], images, waveforms)
            if "input_ids" in batch and "attention_mask" in batch:
                lengths = batch["attention_mask"].sum(-1).tolist()  # now including image tokens
                for request, length in zip(requests, lengths, strict=True):
                    require_length_fits(self, request.label, length, options)
                partitions = partition_for_padding(self, lengths, options)
        if len(partitions) <= 1:
            try:
                return self._generate_batch(batch, options, prefixes)
            except InputError as error:
                raise DataError(f"{requests[error.batch_index].label}: {error.reason}") from None
        if option_name := find_row_dependent_option(options):
            raise build_single_batch_error(option_name, "their lengths or reply prefixes need separate batches here")
        outputs = (self.run_requests([requests[i] for i in p], **select_options(options, p)) for p in partitions)
        return _restore_order(partitions, outputs)

    def generate(self, batch: Mapping[str, Any], **options: Any) -> list[list[Candidate]]:
        """Return each input's candidates, for a batch from `encode`. `options` are those of `model.generate`.

        By default every beam is returned, sampling is off, and the length limit is `default_max_new_tokens`.
        """
        options = expand_baseline(merge_generation_config(options, self.model.generation_config))
        if batch.keys() != {"input_ids", "attention_mask"} or any(map(options.get, _BATCH_DEPENDENT_OPTIONS)):
            return self._generate_batch(batch, options)
        require_input_count(options, len(batch["input_ids"]))
        partitions = partition_for_padding(self, batch["attention_mask"].sum(-1).tolist(), options)
        if len(partitions) == 1:
            return self._generate_batch(batch, options)
        outputs = (self._generate_batch(_select_rows(batch, p), select_options(options, p)) for p in partitions)
        return _restore_order(partitions, outputs)

    def get_eos_token_ids(self, options: Mapping[str, Any]) -> set[int]:
        return get_eos_token_ids(self, self.resolve_config(options))

    def target_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize each text as the model would generate it, including EOS."""
        needs_space = (self.chat or self.is_completion_model) and not self.render_prompt(".")[-1].isspace()
        targets = [f" {text}" if needs_space else text for text in texts]
        input_ids = self.tokenizer(text_target=targets, add_special_tokens=False, verbose=False)["input_ids"]
        eos_ids = self.get_eos_token_ids({})
        suffix = [self.tokenizer.eos_token_id] if self.tokenizer.eos_token_id in eos_ids else sorted(eos_ids)[:1]
        return [token_ids + suffix for token_ids in input_ids]

    def _generate_batch(
        self, batch: Mapping[str, Any], options: Mapping[str, Any], reply_prefixes: Sequence[str] = ()
    ) -> list[list[Candidate]]:
        prompt_length = self.get_prompt_length(batch)
        if options.get("prompt_ids") is not None:
            options = {**options, "prompt_ids": convert_prompt_ids(options["prompt_ids"], self.model)}
            prompt_length += len(options["prompt_ids"])
        remaining_positions = self.max_positions - prompt_length
        options = {"do_sample": False, "tokenizer": self.tokenizer, **options, "return_dict_in_generate": True}
        options.setdefault("num_return_sequences", options.get("num_beams") or options.get("num_beam_groups") or 1)
        if options.get("max_new_tokens") is None and options.get("max_length") is None:
            options["max_new_tokens"] = max(1, min(self.default_max_new_tokens, remaining_positions))
        if self.model.generation_config.use_cache is False:  # saved from training, as in TrOCR
            options.setdefault("use_cache", True)
        options.setdefault("max_length", None)  # or Transformers warns, in each batch, that the checkpoint has one
        if (options.get("max_new_tokens") or 0) > remaining_positions:
            raise UsageError(
                f"max_new_tokens={options['max_new_tokens']} does not fit: the model has "
                f"{self.max_positions} positions, and the prompt takes {prompt_length}"
            )
        config = self.resolve_config(options)
        reject_dropped_options(options, config)
        options |= self._adapt_text_options(config, reply_prefixes[0] if reply_prefixes else "")
        try:
            with torch.inference_mode():
                output = self.model.generate(**batch, **options)
        except ValueError as error:
            *_, (raising_frame, _) = traceback.walk_tb(error.__traceback__)
            if raising_frame.f_globals.get("__name__", "").startswith(_HF_VALIDATION_MODULES):
                raise UsageError(str(error)) from error
            raise
        self.decoder = getattr(output, "decoder", None)
        self.traced = output if options.get("output_trace") else None
        return extract_candidates(self, output, prompt_length, config, reply_prefixes)

    def _get_reply_prefix(self, request: Request) -> str:
        prefix = get_reply_prefix(request.prompt)
        is_stripped = prefix and not self.render_prompt(request.prompt).endswith(prefix)  # by the chat template
        return prefix.strip() if is_stripped else prefix

    def _adapt_text_options(self, config: ResolvedGenerationConfig, reply_prefix: str) -> dict[str, Any]:
        """Return the options with which the search, and the caller's functions, see texts as `Candidate.text`."""
        if _has_text_function(config) and config.get("tokenizer") is not None and config.requires_search():
            build_text = partial(Detokenizer(self, config).build_text, reply_prefix=reply_prefix)
            return {"tokenizer": attach_decode_function(config.get("tokenizer"), build_text)}
        deduplicates = (config.requests_diversity() or config.has_text_constraint()) and config.get(
            "unique_sequences", not config.is_plain_sampling()
        )
        return (
            {"unique_by": config.get("unique_by", str.strip)} if deduplicates and not self.is_completion_model else {}
        )


def _has_text_function(options: Mapping[str, Any] | ResolvedGenerationConfig) -> bool:
    return any(callable(options.get(name)) for name in ("unique_by", "rerank", "embedding_fn"))


def _partition_by_value(values: Sequence[str]) -> list[list[int]]:
    return [[index for index, other in enumerate(values) if other == value] for value in dict.fromkeys(values)]


def _select_rows(batch: Mapping[str, torch.Tensor], indices: list[int]) -> dict[str, torch.Tensor]:
    """Select rows of a text batch, and drop the columns that are padding in all of them."""
    column_mask = batch["attention_mask"][indices].any(0).bool()
    return {name: values[indices][:, column_mask] for name, values in batch.items()}


def _restore_order(partitions: list[list[int]], outputs: Iterable[list[list[Candidate]]]) -> list[list[Candidate]]:
    by_index = dict(zip(chain(*partitions), chain(*outputs), strict=True))
    return [by_index[index] for index in sorted(by_index)]
