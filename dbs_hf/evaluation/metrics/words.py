"""coco-caption's tokenization: lower-cased Penn Treebank tokens without punctuation."""

from collections import Counter
from collections.abc import Sequence

import regex  # unlike `re`, it counts vowel signs and other marks as part of a word

MAX_ORDER = 4
NGram = tuple[str, ...]

_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_CLITIC = regex.compile(r"(?<=\w)(n't|'(?:s|re|ve|ll|d|m))\b|(?<=\bcan)(not)\b")
_TOKEN = regex.compile(
    r"""
      (?:[a-z]\.){2,} | \b(?:mr|mrs|ms|dr|st|mt|jr|rd|ave|blvd|inc|etc|vs)\.  # abbreviations keep their periods
    | n't\b | (?<!\S)'(?:s|re|ve|ll|d|m)\b
    | \d+(?:[.,:]\d+)+(?:-\w+)*
    | (?:[odl]')?\w+(?:[-/.]\w+)*
    | [^\w\s.,;:?!'"`“”‘…–—-]
    """,
    regex.VERBOSE,
)


def tokenize_words(text: str) -> list[str]:
    """Tokenize `text`. Like coco-caption, this keeps brackets, under their Treebank names."""
    spaced = _CLITIC.sub(r" \g<0>", text.lower().replace("’", "'"))
    return [_BRACKETS.get(token, token) for token in _TOKEN.findall(spaced)]


def count_ngrams(tokens: Sequence[str]) -> list[Counter[NGram]]:
    """Count 1-grams to 4-grams, with one counter per order."""
    shifted = [tokens[start:] for start in range(MAX_ORDER)]
    return [Counter(zip(*shifted[:order], strict=False)) for order in range(1, MAX_ORDER + 1)]
