"""Runs the command's batches through the checkpoint, and formats their records."""

import argparse
import sys
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

lazy import torch
lazy import transformers
lazy from huggingface_hub.utils import enable_progress_bars

import dbs_hf
from dbs_hf.cli import display, records, search_flags
from dbs_hf.cli.constraint_flags import merge_row_options
from dbs_hf.cli.job_store import Result
from dbs_hf.cli.parsing import Input
from dbs_hf.cli.ranks import select_device
from dbs_hf.errors import DataError, InputError, UsageError, require_integer
from dbs_hf.request import PromptTemplate, Request
from dbs_hf.tree.figure import draw_tree
lazy from dbs_hf.checkpoint import Candidate, Checkpoint, batching
lazy from dbs_hf.checkpoint.embeddings import load_embedding_fn
lazy from dbs_hf.checkpoint.recovery import run_with_bisection
lazy from dbs_hf.checkpoint.validation import find_error, prepare_requests
lazy from dbs_hf.generation.constraints import compile_constraints

_DECODER_TOKEN_OPTIONS = ("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id")


class BatchGenerator:
    def __init__(self, args: argparse.Namespace, options: dict[str, Any], record_errors: bool) -> None:
        self.args, self.options, self._record_errors = args, options, record_errors
        self.checkpoint = _load_checkpoint(args)
        if args.embedding_model is not None:
            device = self.checkpoint.model.device
            self.options = options | {"embedding_fn": load_embedding_fn(args.embedding_model, device)}
        has_media = bool(args.image or args.audio or args.image_column or args.audio_column)
        self.batch_size = args.batch_size or batching.get_default_batch_size(options, has_media)
        self.window_size = self.batch_size * batching.SORT_WINDOW_BATCHES
        self.counts: Counter[str] = Counter()  # of "inputs", "truncated_inputs" and "cut_candidates"
        self._start_time = time.perf_counter()
        self._baseline_trace: Any = None
        self._reject_unusable_flags()

    def find_errors(self, inputs: Sequence[Input]) -> Iterator[str]:
        """Yield the error of each invalid input. This decodes the images and the audio."""
        for item in prepare_requests(self.checkpoint, inputs, self.options, self.args.truncate)[0]:
            yield from filter(None, map(find_error, item.iter_segments()))
            if item.constraints and not item.is_blank:
                try:
                    self._compile_constraints(merge_row_options(self.options, [item.constraints]))
                except InputError as error:
                    yield f"{item.label}: {error.reason}"

    def plan_batches(self, window: Sequence[Input], offset: int) -> list[dict[int, Input]]:
        """Return batches of similar length, keyed by input index. `offset` is the index of the first of `window`."""
        inputs, lengths = prepare_requests(self.checkpoint, window, self.options, self.args.truncate)
        batches = batching.plan_batches(inputs, lengths, self.batch_size)
        return [{offset + index: inputs[index] for index in indices} for indices in batches]

    def generate_results(self, batch: Mapping[int, Input], formatter: records.Formatter) -> list[Result]:
        if self.args.do_sample:  # seeded per batch, so that the draws depend on neither the rank nor a resume
            torch.manual_seed(zlib.crc32(f"{self.args.seed} {min(batch)}".encode()))
        texts: defaultdict[int, str] = defaultdict(str)  # by input index
        failed_indices = set()
        segments = ((index, segment) for index, item in batch.items() for segment in item.iter_segments())
        for chunk in batched(segments, self.batch_size, strict=False):
            outputs = self._run_inputs([item for _, item in chunk])
            for (index, _), (item, lists) in zip(chunk, outputs, strict=True):
                if item.error and not self._record_errors:
                    raise DataError(item.error)
                if item.error:
                    print_message(f"error: {item.error}")
                    failed_indices.add(index)
                self.counts["truncated_inputs"] += item.is_truncated
                self.counts["cut_candidates"] += sum(candidate.cut for candidate in lists[records.DIVERSE_KEY])
                texts[index] += formatter(item, lists)
        self.counts["inputs"] += len(batch)
        return [Result(index, text, index in failed_indices) for index, text in texts.items()]

    def save_tree(self, item: Input) -> None:
        if self.checkpoint.traced is None:  # a resumed job already had this input's record
            self.generate_results(self.plan_batches([item], 0)[0], lambda *_: "")
        if self.checkpoint.traced is None:
            raise DataError(f"--tree has no search to draw, since {item.label} is invalid")
        output, title = self.checkpoint.traced, display.format_heading(item)
        draw_tree(output, self.checkpoint.tokenizer, beside=self._baseline_trace, title=title).save(self.args.tree)

    def print_summary(self, counts: Mapping[str, int]) -> None:
        """`counts` is the sum of `self.counts` over the ranks."""
        count = counts["cut_candidates"]
        if count and self.args.max_new_tokens is None and not self.checkpoint.is_completion_model:
            print_message(f"the default length limit truncated {count} of the candidates; --max-new-tokens changes it")
        if counts["truncated_inputs"]:
            print_message(f"--truncate shortened {counts['truncated_inputs']} of the inputs")

    def describe_run(self) -> str:
        model, seconds = self.checkpoint.model, time.perf_counter() - self._start_time
        return (
            f"{type(model).__name__} on {model.device} in {str(model.dtype).removeprefix('torch.')}, "
            f"{self.checkpoint.decoder or 'no'} decoder, {self.counts['inputs']} inputs, {seconds:.1f} s"
        )

    def _reject_unusable_flags(self) -> None:
        """Raise for flags that would make every input invalid."""
        args, label = self.args, "an input of one letter"
        prompt = PromptTemplate(args.prefix, args.system, args.reply_start).build_prompt("a", label)
        [request], _ = prepare_requests(self.checkpoint, [Request(label, prompt)], self.options)
        if request.error:
            raise UsageError(request.error)
        if args.initial_prompt and not self.checkpoint.is_whisper:
            raise UsageError(f"--initial-prompt needs a Whisper checkpoint, which {args.model!r} is not")
        for name in _DECODER_TOKEN_OPTIONS:
            if (value := self.options.get(name)) is not None:
                vocab_size = self.checkpoint.model.config.get_text_config(decoder=True).vocab_size
                for token_id in value if isinstance(value, list) else [value]:
                    require_integer(name, token_id, 0, vocab_size - 1)
        self._compile_constraints(self.options)

    def _compile_constraints(self, options: Mapping[str, Any]) -> None:
        """Raise for a grammar or a phrase that is invalid, or that the tokenizer cannot write."""
        options = {"do_sample": False, "tokenizer": self.checkpoint.tokenizer, **options}
        compile_constraints(self.checkpoint.resolve_config(options), self.checkpoint.model)

    def _run_search(self, batch: list[Input], options: Mapping[str, Any]) -> list[list[Candidate]]:
        options = merge_row_options(options, [item.constraints for item in batch])
        if self.args.initial_prompt:
            try:
                options["prompt_ids"] = self.checkpoint.tokenizer.get_prompt_ids(self.args.initial_prompt)
            except ValueError as error:  # it holds a special token
                raise UsageError(f"--initial-prompt is invalid: {error}") from error
        return self.checkpoint.run_requests(batch, **options, **{"output_trace": True} if self.args.tree else {})

    def _run_inputs(self, inputs: list[Input]) -> Iterator[tuple[Input, records.NBestLists]]:
        """Yield each input with its lists. An input that fails gets an `error` and empty lists."""
        indices = [index for index, item in enumerate(inputs) if not item.is_blank]
        outputs = run_with_bisection(
            lambda part: self._search_batch([inputs[i] for i in part]), indices, self._record_errors
        )
        outputs_by_index = dict(zip(indices, outputs, strict=True))
        empty: records.NBestLists = {key: [] for key in records.get_list_keys(self.args.compare)}
        for index, item in enumerate(inputs):
            output = outputs_by_index.get(index, empty)
            yield (item.reject(output), empty) if isinstance(output, DataError) else (item, output)

    def _search_batch(self, batch: list[Input]) -> list[records.NBestLists]:
        args, baseline = self.args, {}
        if args.compare:
            options = search_flags.build_baseline_options(args) | {"custom_generate": dbs_hf.diverse_beam_search}
            baseline[records.BASELINE_KEY] = self._run_search(batch, options)
            self._baseline_trace = self.checkpoint.traced
        lists = {records.DIVERSE_KEY: self._run_search(batch, self.options), **baseline}
        return [{key: lists[key][row] for key in lists} for row in range(len(batch))]


def _load_checkpoint(args: argparse.Namespace) -> Checkpoint:
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()  # for downloads only, not for loading weights
    checkpoint = Checkpoint.load(
        args.model,
        args.device if args.quantization else select_device(args.device),
        args.dtype,
        revision=args.revision,
        chat=not args.no_chat,
        processor_options={"do_image_splitting": False} if args.no_image_splitting else None,
        quantization=args.quantization,
        cuda_graphs=not args.no_cuda_graphs,
    )
    checkpoint.max_input_tokens = min(args.max_input_tokens or checkpoint.max_input_tokens, checkpoint.max_positions)
    return checkpoint


def print_message(message: str) -> None:
    """Write in one call, so that the lines of ranks do not interleave. On a terminal, erase the progress bar first."""
    sys.stderr.write("\r\x1b[K" * sys.stderr.isatty() + f"dbs-hf: {message}\n")
