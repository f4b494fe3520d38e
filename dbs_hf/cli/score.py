"""`dbs-hf score`: metrics of saved output."""

import argparse
import json
import math
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from dbs_hf.errors import DataError, UsageError
from dbs_hf.files import DEFAULT_ENCODING, TABLE_SUFFIXES, get_suffix, normalize_column_name, read_text
from dbs_hf.printable import escape_unprintable
lazy from dbs_hf.evaluation.data.matching import match_references
lazy from dbs_hf.evaluation.data.references import ReferenceSet, read_references
lazy from dbs_hf.evaluation.data.results import read_results
lazy from dbs_hf.evaluation.data.saved_tables import ReadOptions
lazy from dbs_hf.evaluation.metrics import References, Statistic, check_metrics, paired_bootstrap, score_lists
lazy from dbs_hf.evaluation.metrics.language import is_unsegmented
lazy from dbs_hf.evaluation.reports.table import format_cell, format_markdown_table

type Differences = dict[str, dict[str, float]]  # per column: "baseline" and the fields of `Comparison`

DEFAULT_METRICS = "bleu,chrf,cider,bleu4,rouge_l,diversity"
DEFAULT_KS = (5, 10, 20)
DIFFERENCE_HEADERS = {"difference": "difference", "low": "95% from", "high": "to"}


class MatchedLists(NamedTuple):
    lists: dict[str, list[str]]  # by example id
    references: list[list[str]]
    columns: dict[str, Any]  # how the file was read and matched


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "score",
        help="score saved output against references",
        description="Report top-1, oracle@k and diversity scores of saved n-best lists.",
    )
    add = parser.add_argument
    add("results", type=Path, metavar="RESULTS", help="the output of `generate` or a run, COCO results, text, n-best")
    add("baseline", type=Path, nargs="?", metavar="BASELINE", help="baseline results to compare RESULTS with")
    add(
        "--references",
        type=Path,
        action="append",
        required=True,
        metavar="FILE",
        help="text, SGML, XML, COCO or Karpathy JSON, or a table; repeat it for more references",
    )
    add("--column", metavar="NAME", help="the column or JSON field of RESULTS that contains the hypotheses")
    add("--baseline-column", metavar="NAME", help="that of BASELINE (default: --column, if BASELINE has it)")
    add("--reference-column", action="append", metavar="NAME", help="the column of references; may be repeated")
    add("--id-column", metavar="NAME", help="the column of example ids (default: id or image_id)")
    add("--encoding", default=DEFAULT_ENCODING, metavar="NAME", help="of all text files (default: %(default)s)")
    add("--reference-encoding", metavar="NAME", help="of the references (default: --encoding)")
    add(
        "--metrics",
        default=DEFAULT_METRICS,
        metavar="NAMES",
        help="comma-separated (default: %(default)s; also scene_graph and spice, if installed)",
    )
    add("-k", type=int, action="append", help="report oracle@K; may be repeated (default: 5, 10, 20, the list size)")
    add("--language", default="", metavar="CODE", help="Chinese, Japanese or Korean selects its tokenizer for bleu")
    add("--list-size", type=int, default=1, metavar="N", help="in plain text, every N lines are one list")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run_score)


def run_score(args: argparse.Namespace) -> None:
    metrics = [name.strip().lower() for name in args.metrics.split(",")]
    check_metrics(metrics)
    if args.list_size < 1:
        raise UsageError(f"--list-size must be at least 1, got {args.list_size}")
    _check_encodings(args)
    reference_sets = _load_references(args)
    options = ReadOptions([args.column] if args.column else (), id_column=args.id_column, encoding=args.encoding)
    lists, texts, result_columns = _load_lists(args.results, args.list_size, options, reference_sets)
    used_columns: dict[str, Any] = {"results": result_columns, "references": [item.columns for item in reference_sets]}
    id_columns = [item.get("id", "") for item in (result_columns, *used_columns["references"])]
    if args.id_column and normalize_column_name(args.id_column) not in map(normalize_column_name, id_columns):
        raise DataError(f"--id-column: the results and the references have no column {args.id_column!r}")
    if "bleu" in metrics and not args.language and is_unsegmented(texts):
        raise UsageError(
            "the references are Chinese or Japanese, which the default tokenizer of bleu does not split into words: "
            "give --language zh or --language ja, or --language und for the default tokenizer"
        )
    references = References(texts, args.language)
    max_list_size = max(1, *map(len, lists.values()))
    if args.k and max(args.k) > max_list_size:
        raise UsageError(f"-k {max(args.k)} exceeds the {max_list_size} hypotheses of the longest list")
    ks = args.k or [min(k, max_list_size) for k in (*DEFAULT_KS, max_list_size)]
    columns, differences = score_lists(list(lists.values()), references, metrics, ks), {}
    if args.baseline:
        options = replace(
            options,
            columns=[args.baseline_column] if args.baseline_column else options.columns,
            column_flag="--baseline-column",
            are_columns_optional=not args.baseline_column,
        )
        baseline_lists, _, used_columns["baseline"] = _load_lists(
            args.baseline, args.list_size, options, reference_sets
        )
        if unpaired := sorted(lists.keys() ^ baseline_lists.keys()):
            raise UsageError(
                f"{args.results} and {args.baseline} must contain the same examples; "
                f"{len(unpaired)} are in only one, such as {unpaired[0]!r:.80}"
            )
        baseline = score_lists([baseline_lists[key] for key in lists], references, metrics, ks)
        differences = {
            name: {"baseline": baseline[name].value(), **asdict(paired_bootstrap(statistic, baseline[name]))}
            for name, statistic in columns.items()
        }
    if args.json:
        print(_format_json(columns, differences, len(lists), used_columns))
    else:
        print(_format_tables(columns, differences, len(lists)), *_format_used_columns(used_columns, args), sep="\n")


def _check_encodings(args: argparse.Namespace) -> None:
    """A legacy encoding decodes any bytes, so `--encoding` for one file would silently garble another in UTF-8."""
    if args.encoding == DEFAULT_ENCODING or args.reference_encoding:
        return
    for path in filter(None, (args.results, args.baseline, *args.references)):
        texts = set()
        with suppress(DataError):
            texts = {read_text(path), read_text(path, args.encoding)}
        if len(texts) > 1:
            raise DataError(
                f"{path} is valid both as UTF-8 and as {args.encoding}, with different text: "
                "give the encoding of the results with --encoding, and that of the references with --reference-encoding"
            )


def _load_references(args: argparse.Namespace) -> list[ReferenceSet]:
    """`--reference-column` applies to the tables, or to every file if no suffix marks a table."""
    table_paths = [path for path in args.references if get_suffix(path) in TABLE_SUFFIXES] or args.references
    encoding = args.reference_encoding or args.encoding
    options = ReadOptions((), "--reference-column", id_column=args.id_column, encoding=encoding)
    return [
        read_references(path, replace(options, columns=args.reference_column or ()) if path in table_paths else options)
        for path in args.references
    ]


def _load_lists(path: Path, list_size: int, options: ReadOptions, reference_sets: list[ReferenceSet]) -> MatchedLists:
    """Read n-best lists and match them with their references. Lines that are blank in all files are skipped."""
    results, columns = read_results(path, list_size, options)
    matches, rules = [], []
    for reference_set in reference_sets:
        examples, rule = match_references(results, reference_set)
        matches.append(examples)
        rules.append(rule)
        if any(reference_set.segment_keys):  # further SGML or XML references may have another document order
            keys = dict(zip((item.id for item in reference_set.examples), reference_set.segment_keys, strict=True))
            pairs = zip(results, examples, strict=True)
            results = [replace(result, segment_key=keys.get(example.id)) for result, example in pairs]
    lists, references = {}, []
    for result, *examples in zip(results, *matches, strict=True):
        if texts := [text for example in examples for text in example.references]:
            lists[examples[0].id] = result.texts
            references.append(texts)
        elif any(result.texts):
            raise DataError(
                f"{path} has a result for the line or id {examples[0].id}, which is blank in {reference_sets[0].path}"
            )
    empty_count = sum(not any(map(str.strip, texts)) for texts in lists.values())
    return MatchedLists(lists, references, columns | {"matched_by": rules, "empty_lists": empty_count})


def _format_used_columns(used_columns: dict[str, Any], args: argparse.Namespace) -> list[str]:
    """Return one line per file, such as `results: out.csv (format: table; text: prediction; matched by: order)`."""
    files: list[tuple[str, Path, dict[str, Any]]] = [
        (role, getattr(args, role), used_columns[role]) for role in ("results", "baseline") if role in used_columns
    ]
    files += [("references", *pair) for pair in zip(args.references, used_columns["references"], strict=True)]
    lines = []
    for role, path, columns in files:
        details = [
            f"{name.replace('_', ' ')}: {', '.join(value) if isinstance(value, list) else value}"
            for name, value in columns.items()
            if value
        ]
        lines.append(escape_unprintable(f"{role}: {path} ({'; '.join(details)})"))
    return lines


def _format_json(
    columns: dict[str, Statistic], differences: Differences, example_count: int, used_columns: dict[str, Any]
) -> str:
    content = {"examples": example_count, **_to_json({name: statistic.value() for name, statistic in columns.items()})}
    compared = {name.removesuffix("@1"): _to_json(values) for name, values in differences.items()}
    provenance = {"signatures": _get_signatures(columns), "columns": used_columns}
    return json.dumps(content | ({"differences": compared} if compared else {}) | provenance)


def _to_json(values: dict[str, float]) -> dict[str, float | None]:
    """Key a top-1 score by its metric's name, and convert NaN and infinity to null."""
    return {name.removesuffix("@1"): value if math.isfinite(value) else None for name, value in values.items()}


def _format_tables(columns: dict[str, Statistic], differences: Differences, example_count: int) -> str:
    tables: dict[str, dict[str, dict[str, object]]] = {}  # table title -> row label -> cells
    for name, statistic in columns.items():
        title, (label, _, k) = f"{example_count} examples", name.partition("@")
        if values := differences.get(name):
            label, cells = name, {"results": statistic.value(), "baseline": format_cell(values["baseline"])}
            cells |= {header: format_cell(values[key], "+") for key, header in DIFFERENCE_HEADERS.items()}
        elif k:
            cells = {"top-1" if k == "1" else f"oracle@{k}": statistic.value()}
        else:
            title, cells = "whole lists", {"mean": statistic.value()}
        tables.setdefault(title, {}).setdefault(label, {title: label}).update(cells)
    signatures = [f"{metric}: {signature}" for metric, signature in _get_signatures(columns).items()]
    texts = [format_markdown_table(list(rows.values()), align=True) for rows in tables.values()]
    return "\n".join([*texts, *signatures])


def _get_signatures(columns: dict[str, Statistic]) -> dict[str, str]:
    return {name.removesuffix("@1"): column.signature for name, column in columns.items() if name.endswith("@1")}
