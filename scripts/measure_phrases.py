"""Measures `required_phrases` on English-French translation, against no constraint and against Transformers 4.56.2.

    python scripts/measure_phrases.py newstest2013.en newstest2013.fr results.jsonl

Each sentence requires one to three random words of its reference. Contenders alternate sentence by sentence, on one
thread, and times are process CPU times. The figures are in docs/constraints.md.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from benchmarking.peers import build_peer_environment
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
lazy import sacrebleu

import dbs_hf

MODEL = "google-t5/t5-small"
MAX_SOURCE_WORDS = 25
COMMON_OPTIONS = {"num_return_sequences": 5, "max_new_tokens": 128}
SEARCHES: dict[str, dict[str, Any]] = {
    "plain": {"num_beams": 5},
    "groups": {"num_beam_groups": 5},
    "auto": {"diversity": "auto"},
}
#: "old" is the constrained beam search of Transformers 4.56.2, with 5 beams.
CONTENDERS = [*(name + suffix for name in SEARCHES for suffix in ("", "-unconstrained")), "old"]


class Example(NamedTuple):
    prompt: str
    reference: str
    terms: list[str]


class Translation(NamedTuple):
    texts: list[str]
    ended_count: int
    seconds: float


def sample_examples(source: Path, reference: Path, count: int, tokenizer: Any) -> list[Example]:
    """A term is a word of five or more letters that follows a space, and that the tokenizer can write."""
    rng, examples = random.Random(0), []
    pairs = list(zip(*(path.read_text("utf-8").splitlines() for path in (source, reference)), strict=True))
    for english, french in rng.sample(pairs, len(pairs)):
        words = dict.fromkeys(re.findall(r"(?<!\S)[^\W\d_]{5,}(?!\w)", french))
        terms = [word for word in words if tokenizer.decode(tokenizer.encode(word)[:-1]) == word]
        if terms and len(english.split()) <= MAX_SOURCE_WORDS:
            terms = rng.sample(terms, min(rng.randint(1, 3), len(terms)))
            examples.append(Example(f"translate English to French: {english}", french, terms))
        if len(examples) == count:
            break
    return examples


def translate_prompt(model: Any, tokenizer: Any, prompt: str, **options: Any) -> Translation:
    start = time.process_time()
    sequences = model.generate(**tokenizer(prompt, return_tensors="pt"), **COMMON_OPTIONS, **options)
    seconds = time.process_time() - start
    ended_count = int((sequences[:, : COMMON_OPTIONS["max_new_tokens"]] == tokenizer.eos_token_id).any(1).sum())
    return Translation(tokenizer.batch_decode(sequences, skip_special_tokens=True), ended_count, seconds)


def serve_old_transformers(model: Any, tokenizer: Any) -> None:
    """Answer each `Example` on standard input with a `Translation`."""
    for line in sys.stdin:
        prompt, _, terms = json.loads(line)
        force_words_ids = tokenizer(terms, add_special_tokens=False).input_ids
        translation = translate_prompt(model, tokenizer, prompt, num_beams=5, force_words_ids=force_words_ids)
        print(json.dumps(translation), flush=True)


@cache
def start_old_transformers() -> subprocess.Popen[str]:
    """It exits with this process, when its standard input closes."""
    command, pipe = [sys.executable, __file__, *sys.argv[1:], "--serve"], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=build_peer_environment())


def run_contender(name: str, example: Example, model: Any, tokenizer: Any) -> Translation:
    if name == "old":
        peer = start_old_transformers()
        assert peer.stdin and peer.stdout
        print(json.dumps(example), file=peer.stdin, flush=True)
        return Translation(*json.loads(peer.stdout.readline()))
    search, _, is_unconstrained = name.partition("-")
    terms = None if is_unconstrained else example.terms
    return translate_prompt(model, tokenizer, example.prompt, required_phrases=terms, **SEARCHES[search])


def format_row(name: str, results: list[Translation], examples: list[Example]) -> str:
    texts = [(text, example) for each, example in zip(results, examples, strict=True) for text in set(each.texts)]
    valid_count = sum(all(re.search(rf"(?<!\S){term}(?!\w)", text) for term in e.terms) for text, e in texts)
    references = [[example.reference for example in examples]]
    first, last = (sacrebleu.corpus_bleu([each.texts[rank] for each in results], references).score for rank in (0, -1))
    ended_count, seconds = sum(each.ended_count for each in results), sum(each.seconds for each in results)
    return f"| {name} | {valid_count} | {ended_count} | {first:.1f} | {last:.1f} | {seconds:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("results", type=Path, help="a JSON Lines file of translations, from which a rerun resumes")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    if args.serve:
        return serve_old_transformers(model, tokenizer)

    dbs_hf.enable(model, tokenizer, plain_beams=True)
    translate_prompt(model, tokenizer, "Warm up.", diversity="auto", required_phrases=["a"])
    examples = sample_examples(args.source, args.reference, args.count, tokenizer)
    with args.results.open("a+") as file:
        file.seek(0)
        results = {(index, name): Translation(*fields) for index, name, fields in map(json.loads, file)}
        for index, name in product(range(len(examples)), args.contenders):
            if (index, name) not in results:
                results[index, name] = run_contender(name, examples[index], model, tokenizer)
                print(json.dumps([index, name, results[index, name]]), file=file, flush=True)
    print("| Search | Distinct, with all terms | Ended | BLEU of first | BLEU of fifth | CPU seconds |")
    for name in args.contenders:
        print(format_row(name, [results[index, name] for index in range(len(examples))], examples))


if __name__ == "__main__":
    main()
