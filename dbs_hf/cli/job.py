"""The implementation of `dbs-hf generate`: a batch job over files, or line-by-line processing of a stream.

Every rank reads the input and generates some of its batches. Rank 0 alone opens the output and the `.job` file.
"""

import argparse
import hashlib
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import astuple, replace
from itertools import batched
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dbs_hf.cli import destination, records, search_flags, stream
from dbs_hf.cli.batch_generator import BatchGenerator, print_message
from dbs_hf.cli.constraint_flags import get_constraint_columns
from dbs_hf.cli.inputs import InputSource, InputSummary
from dbs_hf.cli.job_store import DTYPE_KEY, FINGERPRINT_KEY, Result, dump_setting, open_job_store
from dbs_hf.cli.output import ResumeState, StdoutWriter, Writer
from dbs_hf.cli.parsing import RowParser
from dbs_hf.cli.ranks import RankGroup, is_distributed, join_ranks
from dbs_hf.cli.scheduling import Scheduler
from dbs_hf.errors import DataError, UsageError
from dbs_hf.files import MARKUP_SUFFIXES, TABLE_SUFFIXES, CsvFormat, get_suffix
from dbs_hf.files.tables import JSON_SUFFIXES
from dbs_hf.request import PromptTemplate
from dbs_hf.tree.figure import get_file_format
lazy from dbs_hf.checkpoint.fingerprint import compute_sampled_fingerprint

EXIT_RECORDED_ERRORS = 3
STREAM_WINDOW = 512  # the maximum number of available lines of a stream that are sorted into batches together


def run_job(args: argparse.Namespace) -> int:
    options = search_flags.build_search_options(args)
    parser = _build_row_parser(args)
    _validate_input_flags(args, parser)
    _validate_paths(args)
    is_stream = stream.is_stream(args.input)
    if is_stream and not _needs_whole_input(args, parser):
        return _process_stream(BatchGenerator(args, options, record_errors=True), parser)

    with join_ranks() as group, ExitStack() as stack:
        path = None if args.input is None else Path(args.input)
        if is_stream:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            is_table = bool(parser.required_columns) and not args.no_header
            path = stream.copy_to_file(args.input, is_table, args.encoding, directory)
        texts = [] if args.image_column else args.texts
        source = InputSource(parser, texts, path, args.encoding, not args.no_header, args.image, args.audio)
        return _process_source(args, options, source, group, stack)


def _process_source(
    args: argparse.Namespace, options: dict[str, Any], source: InputSource, group: RankGroup, stack: ExitStack
) -> int:
    summary = source.compute_summary()
    if args.tree and summary.count > 1:
        raise UsageError(f"--tree draws the search for one input, but there are {summary.count}")
    if source.has_header and not source.parser.required_columns and source.is_delimited and group.rank == 0:
        print_message(f"{next(iter(summary.columns))!r:.60} is read as the header; if it is an input, add --no-header")

    writer: Writer = StdoutWriter()
    store, csv_format = None, destination.DEFAULT_CSV_FORMAT
    if args.output and group.rank == 0:
        store = stack.enter_context(open_job_store(args.output))
        writer, csv_format = destination.open_writer(args, store, source, summary)
    generator = _load_generator(args, options, summary)
    model, model_settings = generator.checkpoint.model, {}
    if args.output or group.size > 1:
        model_settings[DTYPE_KEY] = str(model.dtype).removeprefix("torch.")
        model_settings[FINGERPRINT_KEY] = compute_sampled_fingerprint(model, generator.checkpoint.tokenizer)
    if store:
        store.require_settings(model_settings, defaults={})
    _require_equal_ranks(group, generator, summary, model_settings)
    state_values, format_values = group.all_gather([astuple(writer.resume_state), csv_format])[0]
    done = ResumeState(*state_values)
    if len(done) and group.rank == 0:
        print_message(f"{len(done)} of {summary.count} inputs were already done")

    scheduler = Scheduler(generator, source, summary.count, done, group)
    if args.on_error == "raise":
        scheduler.validate_inputs()
    formatter = destination.build_stdout_formatter(args)
    if args.output:
        formatter = destination.build_file_formatter(args, source, summary, CsvFormat(*format_values))
    _generate_all(generator, scheduler, formatter, writer, group, summary.count)
    error_count = writer.finalize_output()
    if args.tree:
        generator.save_tree(next(iter(source)))
    return _report_outcome(generator, group, error_count, summary.count)


def _load_generator(args: argparse.Namespace, options: dict[str, Any], summary: InputSummary) -> BatchGenerator:
    """An invalid row does not stop the loading, since only the tokenizer can find the other invalid rows."""
    try:
        return BatchGenerator(args, options, record_errors=args.on_error == "record")
    except UsageError as error:
        if summary.first_error and args.on_error == "raise":
            raise DataError(summary.first_error) from error
        raise


def _require_equal_ranks(
    group: RankGroup, generator: BatchGenerator, summary: InputSummary, model_settings: dict[str, str]
) -> None:
    args = generator.args
    values = {search_flags.get_flag(name): v for name, v in destination.get_stored_arguments(args, summary).items()}
    values |= {"--output": args.output and args.output.name, "--batch-size": generator.batch_size}
    values |= {"input data": summary.digest, "--model or --dtype": model_settings}
    digests = {name: hashlib.sha256(dump_setting(value).encode()).hexdigest()[:16] for name, value in values.items()}
    first, *others = group.all_gather(digests)
    for rank, other in enumerate(others, 1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UsageError(f"the ranks of a job must run the same command, but 0 and {rank} differ in {names[0]}")


def _generate_all(
    generator: BatchGenerator,
    scheduler: Scheduler,
    formatter: records.Formatter,
    writer: Writer,
    group: RankGroup,
    input_count: int,
) -> None:
    done_count, interval = len(writer.resume_state), 0.1 if sys.stderr.isatty() else 10
    progress_bar = tqdm(
        total=input_count,
        initial=done_count,
        unit="input",
        delay=2,
        mininterval=interval,
        leave=False,
        disable=group.rank > 0,
    )

    def write_results(results: list[Any]) -> None:
        nonlocal done_count
        new_results = [result for result in map(Result._make, results) if result.input_index not in writer.resume_state]
        writer.add_results(new_results)
        done_count += len(new_results)
        progress_bar.update(len(new_results))

    try:
        with progress_bar, group.collect_results(write_results) as submit:
            for batch in scheduler.iter_batches():
                submit(generator.generate_results(batch, formatter))
    except BaseException:
        if generator.args.output and done_count:
            print_message(f"stopped after {done_count} of {input_count} inputs; run the same command to resume")
        raise


def _report_outcome(generator: BatchGenerator, group: RankGroup, error_count: int, input_count: int) -> int:
    """Print the summary on rank 0, whose `error_count` is the job's. Return the exit status of every rank."""
    reports = group.all_gather([error_count, generator.counts, generator.describe_run()])
    error_count = reports[0][0]
    if group.rank == 0:
        generator.print_summary(sum((Counter(counts) for _, counts, _ in reports), Counter()))
        for rank, (*_, description) in enumerate(reports if generator.args.verbose else []):
            print_message(f"rank {rank}: {description}" if group.size > 1 else description)
        if error_count:
            print_message(f"{error_count} of {input_count} inputs have an error in their record")
    if not error_count:
        return 0
    return EXIT_RECORDED_ERRORS if generator.args.on_error == "record" else 1


def _process_stream(generator: BatchGenerator, parser: RowParser) -> int:
    """Process lines as they arrive. A rejected line gets an error record, and processing continues."""
    args, writer, line_count = generator.args, StdoutWriter(), 0
    formatter = destination.build_stdout_formatter(args)
    for inputs in stream.read_available_lines(
        args.input, args.encoding, parser, 1 if args.do_sample else STREAM_WINDOW
    ):
        for window in batched(inputs, generator.window_size, strict=False):
            for batch in generator.plan_batches(window, offset=line_count):
                writer.add_results(generator.generate_results(batch, formatter))
            line_count += len(window)
    if not line_count:
        raise DataError(f"{parser.source_name} has no text")
    return _report_outcome(generator, RankGroup(), writer.finalize_output(), line_count)


def _build_row_parser(args: argparse.Namespace) -> RowParser:
    parser = RowParser(
        stream.STANDARD_INPUT if args.input == "-" else str(Path(args.input or "")),
        PromptTemplate(args.prefix, args.system, args.reply_start),
        args.column,
        args.image_column,
        args.audio_column,
        default_prompt="".join(args.texts[:1]),
        with_image=bool(args.image),
        constraint_columns=get_constraint_columns(args),
    )
    has_directory = args.input is not None and not stream.is_stream(args.input)
    return replace(parser, directory=Path(args.input).parent) if has_directory else parser


def _needs_whole_input(args: argparse.Namespace, parser: RowParser) -> bool:
    """Only plain text and JSON Lines can be processed line by line. A named pipe's suffix gives its format."""
    suffix = get_suffix(Path(args.input))
    by_line = suffix not in (*TABLE_SUFFIXES, *MARKUP_SUFFIXES) or (parser.required_columns and suffix in JSON_SUFFIXES)
    has_texts = args.texts and not args.image_column
    return bool(not by_line or args.output or args.tree or has_texts or args.image or args.audio or args.no_header)


def _validate_input_flags(args: argparse.Namespace, parser: RowParser) -> None:
    if (args.column or args.no_header) and args.input is None:
        raise UsageError("--column and --no-header require --input FILE")
    if (args.image_column or args.audio_column) and (args.input is None or args.image or args.audio):
        raise UsageError("--image-column and --audio-column require --input FILE, and exclude --image and --audio")
    for name in parser.constraint_columns:
        if not (args.column or args.image_column or args.audio_column) or (args.texts and not args.image_column):
            flag = search_flags.get_flag(f"{name}_column")
            raise UsageError(f"{flag} requires --column, --image-column or --audio-column, and excludes TEXT inputs")
    if args.image_column and len(args.texts) + bool(args.column) > 1:
        raise UsageError("--image-column takes its prompt from either one TEXT or --column")
    has_prompt = bool(args.texts or args.column) or parser.template != PromptTemplate()
    if args.audio and (has_prompt or args.input or args.image):
        raise UsageError("--audio cannot be combined with a text, an image or a prompt")
    if args.audio_column and (has_prompt or args.image_column):
        raise UsageError("--audio-column cannot be combined with a text, an image or a prompt")
    if not (args.texts or args.input or args.image or args.audio):
        raise UsageError("there is no input: give TEXT, --input FILE (- for standard input), --image or --audio")
    if is_distributed() and (args.tree or stream.is_stream(args.input)):
        raise UsageError("several ranks cannot share --tree or a pipe as --input: run one process")


def _validate_paths(args: argparse.Namespace) -> None:
    if args.tree:
        get_file_format(args.tree)
    if args.output and args.output.suffix.lower() not in destination.OUTPUT_SUFFIXES:
        raise UsageError(f"--output must end in .jsonl, .csv or .parquet, but is {args.output}")
    for path in filter(None, (args.tree, args.output)):
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no directory {path.parent}")
        if args.input and path.exists() and Path(args.input).exists() and path.samefile(args.input):
            raise UsageError(f"{path} is the --input file: choose another output path")
