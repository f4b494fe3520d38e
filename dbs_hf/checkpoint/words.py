"""Groups a candidate's tokens into words, each with the model's probability."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

#: Thai, Lao, Myanmar, Khmer, kana and Han, which have no spaces between words. There each token is a word.
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORD_BOUNDARY = re.compile(rf"[\s{_UNSPACED_SCRIPTS}]")
#: A run of tokens that is still not valid UTF-8 at this length is taken as it is, which keeps decoding linear.
_MAX_RUN_LENGTH = 16

type DecodeFunction = Callable[[Sequence[int]], str]


class Word(NamedTuple):
    text: str
    #: The product of the probabilities of its tokens, including those of the whitespace before it.
    probability: float


def group_words(tokens: Sequence[int], log_probs: Sequence[float], decode: DecodeFunction) -> tuple[Word, ...]:
    """Split at whitespace between tokens. Tokens that `decode` skips, such as EOS, belong to no word."""
    texts, sums = [""], [0.0]
    for piece, start, stop in _iter_text_pieces(tokens, decode):
        if texts[-1].strip() and _WORD_BOUNDARY.search(texts[-1][-1] + piece[0]):
            texts.append("")
            sums.append(0.0)
        texts[-1] += piece
        sums[-1] += sum(log_probs[start:stop])
    return tuple(Word(text.strip(), math.exp(total)) for text, total in zip(texts, sums, strict=True) if text.strip())


def _iter_text_pieces(tokens: Sequence[int], decode: DecodeFunction) -> Iterator[tuple[str, int, int]]:
    """Yield the text, start and stop of each shortest run of tokens that decodes to whole characters."""
    context: Sequence[int] = ()  # the previous run, on which the spacing of the next one may depend
    start = 0
    for stop in range(1, len(tokens) + 1):
        run = tokens[start:stop]
        text = decode([*context, *run])
        if text.endswith("\ufffd") and stop < len(tokens) and len(run) < _MAX_RUN_LENGTH:
            continue
        context_text = decode(context)
        if piece := text.removeprefix(context_text) if text.startswith(context_text) else decode(run):
            yield piece, start, stop
            context = run
        start = stop
