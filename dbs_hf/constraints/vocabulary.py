"""The bytes that each token writes, and the tokens that write a given text. Text constraints work on these."""

import re
import unicodedata
import weakref
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
lazy from transformers.convert_slow_tokenizer import bytes_to_unicode

from dbs_hf.diversity import Tokens
from dbs_hf.errors import UsageError

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_vocabularies: weakref.WeakKeyDictionary[Any, Vocabulary] = weakref.WeakKeyDictionary()


class Vocabulary:
    """A tokenizer as a table of byte strings, for byte-level, SentencePiece and WordPiece tokenizers alike."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # it is the key of this object in a weak dictionary
        #: What each token appends to a text. It is empty for a special token.
        self.token_bytes = _build_token_bytes(tokenizer)
        self.token_lengths = np.array([len(piece) for piece in self.token_bytes])
        self._token_ids = {piece: token_id for token_id, piece in enumerate(self.token_bytes) if piece}
        self._max_token_length = int(self.token_lengths.max())
        spaced_id = next((i for piece, i in self._token_ids.items() if piece[:1] == b" " and piece.strip()), None)
        #: Whether decoding drops the space that begins a text, as SentencePiece does.
        self.strips_leading_space = spaced_id is not None and not tokenizer.decode([spaced_id]).startswith(" ")
        self.encode_prefix = lru_cache(maxsize=2**16)(self._encode_prefix)
        #: Objects that other modules derive from this vocabulary, and that should live as long as it does.
        self.cache: dict[str, Any] = {}

    def get_bytes(self, token_id: int) -> bytes:
        """A model may have more tokens than its tokenizer. They write nothing."""
        return self.token_bytes[token_id] if token_id < len(self.token_bytes) else b""

    def encode(self, text: bytes) -> Tokens | None:
        """The tokens that write exactly `text` in the middle of an output, or None if there are none."""
        token_ids = self.encode_prefix(text)
        return token_ids if sum(len(self.token_bytes[i]) for i in token_ids) == len(text) else None

    def encode_phrase(self, phrase: str, option: str) -> Tokens:
        """The tokens that write a space and then `phrase`, which is a value of `option`."""
        if token_ids := self.encode(b" " + phrase.encode(errors="surrogatepass")):
            return token_ids
        raise UsageError(f"`{option}` holds {phrase!r:.100}, which the tokenizer's vocabulary cannot write")

    def ends_in_word(self, token_id: int) -> bool:
        """Whether the token's last character can be part of a word."""
        text = self.get_bytes(token_id).decode(errors="replace")
        return bool(text) and not starts_with_boundary(text[-1].encode())

    @cached_property
    def continues_word(self) -> np.ndarray:
        """[tokens]: whether a token would lengthen a word that precedes it."""
        return np.array([bool(piece) and not starts_with_boundary(piece) for piece in self.token_bytes])

    @cached_property
    def alphabet(self) -> str | None:
        """The characters that occur in tokens, or None if there is a token for each printable ASCII and UTF-8 byte."""
        if all(bytes([byte]) in self._token_ids for byte in (*range(0x20, 0x7F), *range(0x80, 0xC0))):
            return None
        return "".join(sorted(set(b"".join(self.token_bytes).decode(errors="ignore"))))

    def _encode_prefix(self, text: bytes) -> Tokens:
        """The tokenizer's own tokens for `text`, or else longest matches for as much of it as they can write."""
        for context in ("", "="):  # without a context, SentencePiece may add a space
            string = context + text.decode(errors="ignore")
            side = "text_target" if hasattr(self._tokenizer, "spm_target") else "text"  # Marian has two segmenters
            token_ids = self._tokenizer(**{side: string}, add_special_tokens=False, verbose=False)["input_ids"]
            remainder = text
            start = len(token_ids)
            while start and remainder and (piece := self.get_bytes(token_ids[start - 1])) and remainder.endswith(piece):
                start, remainder = start - 1, remainder[: -len(piece)]
            if not remainder:
                return tuple(token_ids[start:])
        token_ids = []
        while text:
            prefixes = (text[:end] for end in range(min(len(text), self._max_token_length), 0, -1))
            if (match := next(filter(self._token_ids.__contains__, prefixes), None)) is None:
                break
            token_ids.append(self._token_ids[match])
            text = text[len(match) :]
        return tuple(token_ids)


def get_vocabulary(tokenizer: PreTrainedTokenizerBase | None, option: str) -> Vocabulary:
    """Return the cached vocabulary of the tokenizer that `option` needs."""
    if tokenizer is None:
        raise UsageError(f"`{option}` needs a tokenizer: call `dbs_hf.enable(model, tokenizer)`")
    if tokenizer not in _vocabularies or len(_vocabularies[tokenizer].token_bytes) != len(tokenizer):
        _vocabularies[tokenizer] = Vocabulary(tokenizer)
    return _vocabularies[tokenizer]


def starts_with_boundary(text: bytes) -> bool:
    """Whether `text` starts with a complete character that cannot be part of a word."""
    character = text[:4].decode(errors="replace")[:1]
    return character not in "_\ufffd" and unicodedata.category(character)[0] not in "LMN"


def is_unspaced(character: str) -> bool:
    """Whether `character` belongs to a script that puts no spaces between words."""
    return unicodedata.name(character, "").startswith(
        ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
    )


def _build_token_bytes(tokenizer: PreTrainedTokenizerBase) -> list[bytes]:
    """Decode each token after a fixed context, which keeps its leading space."""
    context = tokenizer.encode("a", add_special_tokens=False)
    sequences = [context, *([*context, token_id] for token_id in range(len(tokenizer)))]
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        context_text, *texts = backend.decode_batch(sequences, skip_special_tokens=False)
    else:
        context_text, *texts = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in sequences)
    special_ids = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    special_ids.update(tokenizer.all_special_ids)
    byte_by_character = {character: byte for byte, character in bytes_to_unicode().items()}

    def convert_token(token_id: int, text: str) -> bytes:
        if token_id in special_ids:
            return b""
        if text and "\ufffd" not in text:
            return text.encode()
        piece = tokenizer.convert_ids_to_tokens(token_id) or ""  # part of a character, or stripped spaces
        if not piece.strip("▁"):
            return b" " * len(piece)
        if match := _BYTE_FALLBACK_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        if len(piece) == 1 and ord(piece) < 256:  # ByT5
            return piece.encode("latin-1")
        return bytes(map(byte_by_character.__getitem__, piece)) if byte_by_character.keys() >= set(piece) else b""

    return [convert_token(token_id, text.removeprefix(context_text)) for token_id, text in enumerate(texts)]
