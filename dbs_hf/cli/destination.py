"""Selects the record format and the writer for the command's arguments, and checks a resumed job's settings."""

import argparse
import math
import shutil
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from dbs_hf.cli import display, records
from dbs_hf.cli.inputs import InputSource, InputSummary
from dbs_hf.cli.job_store import CSV_FORMAT_KEY, INPUT_DIGEST_KEY, JobStore
from dbs_hf.cli.output import AppendWriter, Writer
from dbs_hf.cli.parquet_output import ParquetWriter
from dbs_hf.cli.search_flags import get_flag
from dbs_hf.errors import DataError
from dbs_hf.files import CsvFormat, get_suffix, normalize_column_name, read_csv_format

OUTPUT_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".parquet")
DEFAULT_CSV_FORMAT = CsvFormat(",", has_bom=False)
#: Arguments that may change on resume, or that the input digest or the model fingerprint covers. A `.job` file stores
#: every other argparse destination under `get_flag(destination)`, so those destinations must not be renamed.
#: A job that lacks one of them ran with the flag's default.
_UNSTORED_ARGUMENTS = {"run", "get_default", "traceback", "verbose", "json", "tree", "output", "device", "dtype"}
_UNSTORED_ARGUMENTS |= {"texts", "input", "encoding", "image", "audio", "model", "no_cuda_graphs"}


def get_stored_arguments(args: argparse.Namespace, summary: InputSummary) -> dict[str, Any]:
    """Return the arguments that determine the records, by argparse destination."""
    unstored = set(_UNSTORED_ARGUMENTS)
    if not args.do_sample:
        unstored.add("batch_size")
    if _get_output_suffix(args) not in (".csv", ".parquet") and "error" not in summary.columns:
        unstored.add("on_error")  # it adds no column, and renames none
    return {name: value for name, value in vars(args).items() if name not in unstored}


def open_writer(
    args: argparse.Namespace, store: JobStore, source: InputSource, summary: InputSummary
) -> tuple[Writer, CsvFormat]:
    """Return the writer of `--output` and its CSV format. Raise `DataError` if the job is not the one that it has."""
    writer: Writer
    if _get_output_suffix(args) == ".parquet":
        lists, status = records.get_list_keys(args.compare), _get_status_keys(args)
        added_columns = [*_get_field_names(args, summary), "line", *lists, *status]
        writer = ParquetWriter(store, source, list(summary.columns), added_columns)
    else:
        writer = AppendWriter(store)

    arguments = get_stored_arguments(args, summary)
    store.require_settings(
        {get_flag(name): value for name, value in arguments.items()}
        | {INPUT_DIGEST_KEY: _find_comparable_digest(args, store, source, summary)},
        defaults={get_flag(name): args.get_default(name) for name in arguments},
    )
    store.set_setting(INPUT_DIGEST_KEY, summary.digest)

    csv_format = CsvFormat(*store.get_setting(CSV_FORMAT_KEY, DEFAULT_CSV_FORMAT))
    if isinstance(writer, AppendWriter) and _get_output_suffix(args) == ".csv":
        if not store.is_started and source.path and source.is_delimited:
            columns = source.parser.required_columns
            csv_format = read_csv_format(source.path, source.encoding, columns, source.has_header, titles=False)
            store.set_setting(CSV_FORMAT_KEY, csv_format)
        writer.header = _build_csv_layout(args, source, summary, csv_format).header
    return writer, csv_format


def build_file_formatter(
    args: argparse.Namespace, source: InputSource, summary: InputSummary, csv_format: CsvFormat
) -> records.Formatter:
    if _get_output_suffix(args) == ".csv":
        return _build_csv_layout(args, source, summary, csv_format).format_rows
    if _get_output_suffix(args) == ".parquet":  # `ParquetWriter` reads the table's columns from the input
        return lambda item, lists: records.format_json_line(
            replace(item, fields=item.fields | {"truncated": item.is_truncated}, columns={}), lists
        )
    return partial(records.format_json_line, status_keys=_get_status_keys(args))


def build_stdout_formatter(args: argparse.Namespace) -> records.Formatter:
    if not args.json:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
        return partial(display.format_table, terminal_width=width)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the terminal's code page
    return partial(records.format_json_line, status_keys=_get_status_keys(args))


def _find_comparable_digest(
    args: argparse.Namespace, store: JobStore, source: InputSource, summary: InputSummary
) -> str:
    """Return the stored digest if the input only has rows appended to it, and otherwise the digest of the input."""
    stored_digest = store.get_setting(INPUT_DIGEST_KEY, summary.digest)
    if stored_digest == summary.digest:
        return summary.digest
    prefix = source.compute_summary(stop_digest=stored_digest)
    new_columns = [name for name in summary.columns if name not in prefix.columns]
    if new_columns and _get_output_suffix(args) == ".csv":
        raise DataError(f"the appended rows have the column {new_columns[0]!r}, which {args.output} lacks")
    return prefix.digest


def _build_csv_layout(
    args: argparse.Namespace, source: InputSource, summary: InputSummary, csv_format: CsvFormat
) -> records.CsvLayout:
    """The other columns of a CSV or TSV are not escaped: copying them adds no formula that the input lacked."""
    columns, verbatim = list(summary.columns), []
    if source.is_delimited and source.parser.required_columns:
        verbatim = [name for name in columns if normalize_column_name(name) != normalize_column_name(args.column or "")]
    extra_metrics = ["rerank_score"] if args.rerank else []
    extra_metrics += ["token_logprobs", "words"] if args.output_token_logprobs else []
    fields, status_keys = _get_field_names(args, summary), _get_status_keys(args)
    return records.CsvLayout(columns, verbatim, fields, args.compare, extra_metrics, status_keys, csv_format)


def _get_field_names(args: argparse.Namespace, summary: InputSummary) -> list[str]:
    """Return the keys of `Input.fields` that the table's columns do not already hold."""
    names = ["input"] if args.image or (args.texts and not args.image_column) or not summary.columns else []
    if args.audio or args.audio_column:
        return [*names, "start", "end"]
    return [*names, "prompt"] if args.image and (args.texts or args.input) else names


def _get_status_keys(args: argparse.Namespace) -> list[str]:
    return ["truncated"] * args.truncate + ["error"] * (args.on_error == "record")


def _get_output_suffix(args: argparse.Namespace) -> str:
    return get_suffix(args.output) if args.output else ""
