"""`dbs-hf evaluate` runs an experiment, and `dbs-hf tally` counts the answers to its preference sheet."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

lazy from dbs_hf.cli import main  # which imports this module
lazy from dbs_hf.evaluation.analyses.preference import tally_preferences
lazy from dbs_hf.evaluation.config.loader import is_run_config, load_config
lazy from dbs_hf.evaluation.pipeline import run_experiment  # imports torch, so only after the config is validated


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "evaluate",
        help="compare decoding methods, as in the paper",
        description="Tune, decode and score the experiment that a config describes. Run it again to resume.",
    )
    parser.add_argument("config", type=Path, help="a YAML file, such as configs/quick.yaml")
    parser.add_argument("--output", type=Path, metavar="DIR", help="the run directory (default: runs/CONFIG-NAME)")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the data directory (default: $DBS_HF_DATA)")
    parser.add_argument("--step", choices=["decode", "score"], help="run only this step (default: both)")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a config key, as in model.name=my/model; the value null removes it; may be repeated",
    )
    parser.add_argument("--limit", type=int, metavar="N", help="use at most N examples per validation and test set")
    parser.set_defaults(run=run_evaluate)

    parser = subparsers.add_parser("tally", help="count the answers to a run's preference sheet")
    parser.add_argument("directory", type=Path, help="the run directory")
    parser.add_argument("sheets", type=Path, nargs="+", metavar="sheet", help="each rater's completed sheet.csv")
    parser.set_defaults(run=run_tally)


def run_evaluate(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.set, args.data, args.limit)
    directory = args.output or (args.config.parent if is_run_config(args.config) else Path("runs", args.config.stem))
    if args.step != "score":
        sys.path += [str(args.config.parent.resolve()), str(Path.cwd())]  # to import a custom diversity class

    logger, handler = logging.getLogger("dbs_hf.evaluation"), logging.StreamHandler(sys.stderr)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        tables = run_experiment(config, directory, decode=args.step != "score", score=args.step != "decode")
    finally:
        logger.removeHandler(handler)
    if tables:
        print(*(table.to_markdown() for table in tables), sep="\n")
        print(f"Intervals, analyses and plots: {directory / 'report.md'}")


def run_tally(args: argparse.Namespace) -> None:
    print(tally_preferences(args.directory, args.sheets).to_markdown(), end="")


def run_script(default_config: Path, arguments: list[str]) -> int:
    """Run `dbs-hf evaluate`, with `default_config` unless `arguments` start with a config."""
    has_config = arguments and not arguments[0].startswith("-")
    return main(["evaluate", *([] if has_config else [str(default_config)]), *arguments])
