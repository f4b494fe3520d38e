"""Options of `model.generate` as flags of the same names. `generate` validates their values."""

import argparse
import json
from typing import Any

from dbs_hf.cli.constraint_flags import CONSTRAINT_FLAG_OPTIONS, add_constraint_flags
from dbs_hf.errors import UsageError
from dbs_hf.request import DEFAULT_NUM_RETURN_SEQUENCES, apply_default_options

EARLY_STOPPING = {"true": True, "false": False, "never": "never"}
DIVERSITY_OPTIONS = (
    "num_beam_groups",
    "diversity",
    "diversity_penalty",
    "group_schedule",
    "unique_sequences",
    "rerank",
)
SAMPLING_OPTIONS = ("do_sample", "temperature", "top_k", "top_p")
BEAM_OPTIONS = (
    "num_beams",
    "num_return_sequences",
    "max_new_tokens",
    "min_new_tokens",
    "length_penalty",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "stop_strings",
    "language",
    "output_token_logprobs",
)


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("search").add_argument
    add(
        "-n",
        "--num-return-sequences",
        type=parse_positive_int,
        metavar="N",
        help=f"candidates per input (default: B if that is given, else {DEFAULT_NUM_RETURN_SEQUENCES})",
    )
    add("--num-beams", type=parse_positive_int, metavar="B", help="beam width (default: set by auto)")
    add("--num-beam-groups", type=parse_positive_int, metavar="G", help="default: B, or slightly fewer for auto")
    add(
        "--diversity",
        type=parse_diversity,
        metavar="NAME",
        help="auto, hamming, ngram, cumulative or embedding (default: auto, or hamming with --diversity-penalty); "
        "none for plain beam search, sampling for plain sampling",
    )
    add("--diversity-penalty", type=float, metavar="X", help="penalty weight: higher gives more diverse candidates")
    add("--group-schedule", metavar="NAME", help="staggered or lockstep; both give the same output")
    add("--unique-sequences", action=argparse.BooleanOptionalAction, help="replace duplicates (default: yes)")
    add("--rerank", choices=["consensus"], help="select and sort by agreement with all the searched candidates")
    add("--embedding-model", metavar="NAME", help="a sentence encoder, with which auto and consensus compare meanings")
    add("--output-token-logprobs", action="store_true", default=None, help="add token and word probabilities")
    add("--max-new-tokens", type=parse_positive_int, metavar="N", help="default: 256, or 40 when continuing a text")
    add("--min-new-tokens", type=int, metavar="N", help="no EOS before this many tokens")
    add("--length-penalty", type=float, metavar="X", help="a score is log-probability / length ** X")
    add("--early-stopping", type=str.lower, choices=EARLY_STOPPING, nargs="?", const="true", help="as in beam search")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages repeating a token")
    add("--no-repeat-ngram-size", type=int, metavar="N", help="no n-gram of this size occurs twice in a candidate")
    add("--stop-strings", nargs="+", action="extend", metavar="TEXT", help="end a candidate at any of these")
    add("--language", metavar="CODE", help="the language spoken, for Whisper (default: detected per segment)")
    add("--initial-prompt", metavar="TEXT", help="for Whisper: text that precedes the speech, to set its style")
    add(
        "--option",
        type=_parse_option,
        action="append",
        default=[],
        metavar="KEY=JSON",
        help="any other option of generate(), such as forced_bos_token_id=250008",
    )

    add_constraint_flags(parser)

    add = parser.add_argument_group("sampling (off by default, overriding the checkpoint)").add_argument
    add("--do-sample", action="store_true", default=None, help="sample within each group")
    add("--temperature", type=float, metavar="X")
    add("--top-k", type=int, metavar="N")
    add("--top-p", type=float, metavar="X")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")


def build_search_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.diversity == "sampling":  # the job seeds its batches by this flag
        args.do_sample = True
    sampling = _get_set_arguments(args, SAMPLING_OPTIONS)
    if sampling and not args.do_sample:
        raise UsageError(f"{get_flag(next(iter(sampling)))} has no effect without --do-sample")
    for name in ("language", "initial_prompt"):
        if getattr(args, name) and not (args.audio or args.audio_column):
            raise UsageError(f"{get_flag(name)} has no effect without --audio or --audio-column")
    if args.hotword_bias is not None and not (args.hotwords or args.hotwords_column):
        raise UsageError("--hotword-bias has no effect without --hotwords or --hotwords-column")
    return apply_default_options(_build_beam_options(args) | _get_set_arguments(args, DIVERSITY_OPTIONS) | sampling)


def build_baseline_options(args: argparse.Namespace) -> dict[str, Any]:
    """Standard beam search for --compare, with the same `num_beams`, or `num_return_sequences` if "auto" sets it."""
    search_options = build_search_options(args)
    count = search_options["num_return_sequences"]
    options = {"num_beams": max(search_options.get("num_beams", 1), count), "num_return_sequences": count}
    if options["num_beams"] == 1:  # greedy search returns no score; one group of one beam is equivalent
        options["diversity"] = "hamming"
    return _build_beam_options(args) | options | {"num_beam_groups": 1, "unique_sequences": False}


def _build_beam_options(args: argparse.Namespace) -> dict[str, Any]:
    options = _get_set_arguments(args, BEAM_OPTIONS + CONSTRAINT_FLAG_OPTIONS) | dict(args.option)
    if args.early_stopping:
        options["early_stopping"] = EARLY_STOPPING[args.early_stopping]
    return options


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, got {text!r}")
    return int(text)


def _get_set_arguments(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def get_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_diversity(text: str) -> Any:
    """Parse a name, a number, or a JSON object with a name and arguments."""
    try:
        return json.loads(text) if text.startswith("{") else float(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from None
    except ValueError:
        return text.lower()


def _parse_option(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    if key in ("early_stopping", *BEAM_OPTIONS, *DIVERSITY_OPTIONS, *SAMPLING_OPTIONS):
        raise argparse.ArgumentTypeError(f"{key} has its own flag, {get_flag(key)}")
    try:
        return key, json.loads(value)
    except json.JSONDecodeError:
        raise argparse.ArgumentTypeError(f"must be KEY=JSON, got {text!r}") from None
