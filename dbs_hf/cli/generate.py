"""`dbs-hf generate`: several different, ranked outputs for each text, image or audio file."""

import argparse
from pathlib import Path

from dbs_hf.cli import search_flags
from dbs_hf.cli.search_flags import parse_positive_int
from dbs_hf.files import DEFAULT_ENCODING
lazy from dbs_hf.cli.job import run_job

EXAMPLE = """examples:
  dbs-hf generate "translate English to French: The talks went well." --model google-t5/t5-small -n 5
  dbs-hf generate --input in.csv --column text --output out.csv --model facebook/bart-large-cnn -n 3
  torchrun --nproc-per-node gpu -m dbs_hf generate --input in.txt --output out.jsonl --model google-t5/t5-small"""


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "generate",
        help="generate several different outputs for each text, image or audio file",
        usage="%(prog)s [TEXT ...] [--input FILE] [--image FILE ...] [--audio FILE ...] --model NAME [options]",
        description="Generate several different outputs for each text, image or audio file, best first.",
        epilog=EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run, get_default=parser.get_default)

    add = parser.add_argument_group("input").add_argument
    add("texts", nargs="*", metavar="TEXT", help="a source text, a prompt or a chat message")
    add("--input", metavar="FILE", help="one text per line, a table or WMT XML; - streams standard input")
    add("--column", metavar="NAME", help="the text column of a CSV, TSV, Excel, JSON Lines or Parquet table")
    add("--image-column", metavar="NAME", help="the table's column of images: paths relative to it, or embedded files")
    add("--audio-column", metavar="NAME", help="the table's column of audio files, in the same forms")
    add("--encoding", default=DEFAULT_ENCODING, metavar="NAME", help="of --input, such as cp1252 (default: utf-8)")
    add(
        "--on-error",
        choices=["raise", "record"],
        default="raise",
        help="raise: list the invalid inputs and generate nothing (default); record: write each with its error",
    )
    add("--truncate", action="store_true", help="shorten an input that is too long, and mark its record")
    add("--no-header", action="store_true", help="the table's first row is data; its columns are 1, 2, ...")
    add("--image", nargs="+", action="extend", default=[], metavar="FILE", help="images; texts become their prompts")
    add("--audio", nargs="+", action="extend", default=[], metavar="FILE", help="speech, for a Whisper checkpoint")
    add("--prefix", default="", metavar="TEXT", help='prepended to every text, such as "translate English to French:"')
    add("--system", metavar="TEXT", help="the system message of a chat")
    add("--reply-start", metavar="TEXT", help="the prefix of every chat reply")

    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, metavar="NAME", help="a Hugging Face Hub name, or a directory")
    add("--revision", metavar="REF", help="the Hub commit, tag or branch of --model")
    add("--device", help="such as cpu or cuda:1 (default: a CUDA GPU if there is one)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32 on a CPU, else the checkpoint's")
    add("--batch-size", type=parse_positive_int, metavar="N", help="maximum inputs per batch (default: by B)")
    add("--max-input-tokens", type=parse_positive_int, metavar="N", help="override the tokenizer's limit, as for T5")
    add("--quantization", choices=["int8"], help="int8 matrix products on the CPU: faster, with slightly other results")
    add("--no-cuda-graphs", action="store_true", help="never capture a CUDA graph")
    add("--no-chat", action="store_true", help="continue the text as it is, without the chat template")
    add("--no-image-splitting", action="store_true", help="one tile per image, as for SmolVLM: much faster")

    search_flags.add_search_flags(parser)

    add = parser.add_argument_group("output").add_argument
    add("--output", type=Path, metavar="FILE", help="write .jsonl, .csv or .parquet; rerun the same command to resume")
    add("--compare", action="store_true", help="also run standard beam search")
    add("--json", action="store_true", help="print one line of JSON per input")
    add("--tree", type=Path, metavar="FILE", help="draw the search for one input, as .svg or .html")
    add("--verbose", action="store_true", help="report the device, the decoder and the time on standard error")


def run(args: argparse.Namespace) -> int:
    return run_job(args)
