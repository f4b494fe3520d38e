"""The `dbs-hf` command.

A subcommand is a module with `register(subparsers)`, which adds its parser and sets `run` to a function of the parsed
arguments. Heavy imports are `lazy`, so that `--help` does not import torch.
"""

import argparse
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from dbs_hf.cli import evaluate, generate, score
from dbs_hf.errors import UsageError

SUBCOMMANDS = (generate, score, evaluate)
EXIT_INTERNAL_ERROR = 70  # EX_SOFTWARE
_OPTIONAL_READERS = ("av", "pyarrow", "python_calamine")  # of the audio, parquet and xlsx extras


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dbs-hf", description="Diverse Beam Search for Hugging Face Transformers.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('dbs-hf')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in SUBCOMMANDS:
        module.register(subparsers)
    for subparser in subparsers.choices.values():
        subparser.add_argument("--traceback", action="store_true", help="show where an error was raised")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status. A user error is reported as one line on stderr."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy code page lacks most characters
    args = build_parser().parse_args(argv)
    # The libraries read these on import. Setting them in the shell restores their logging.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for logger_name in ("torchao", "torch.utils._pytree"):  # Transformers imports torchao wherever it is installed
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(transformers|torch|huggingface_hub|PIL)(\.|$)")
            status = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's own flush at exit fails too
        return 141
    except Exception as error:
        message = _get_user_message(error)
        if args.traceback or message is None:
            traceback.print_exc()
        if message is None:
            return EXIT_INTERNAL_ERROR
        print("dbs-hf: error:", " ".join(filter(None, map(str.strip, message.splitlines()))), file=sys.stderr)
        return 1
    return status or 0


def _get_user_message(error: Exception) -> str | None:
    """Return the message for a user error, or None for an internal error."""
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        if package == "dbs_hf":
            return None  # a broken installation, which no extra fixes
        if package in _OPTIONAL_READERS:  # another pip may be first on the path, and the source checkout may be deleted
            return f"{error}. To read this file, install it: {sys.executable} -m pip install {package}"
        return f'{error}. The evaluation commands need the eval extra: pip install ".[eval]"'
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return str(error) if isinstance(error, UsageError) else None
