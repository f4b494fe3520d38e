"""Special-token ids, and the decoded text by which hypotheses are deduplicated."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

_CONFIG_ROLES = ("bos", "eos", "pad", "decoder_start")
_TOKENIZER_ROLES = ("bos", "eos", "pad", "sep", "cls", "mask")
_ORIGINAL_ATTRIBUTE = "_dbs_original_tokenizer"
_DECODE_ATTRIBUTE = "dbs_decode_tokens"


def get_special_token_ids(
    source: GenerationConfig | PreTrainedTokenizerBase, roles: Iterable[str] = _CONFIG_ROLES
) -> frozenset[int]:
    """Return the non-negative ids in each `<role>_token_id` of `source`, which may be None, an id or several."""
    values = (getattr(source, f"{role}_token_id", None) for role in roles)
    tensors = (torch.as_tensor(value).flatten() for value in values if value is not None)
    return frozenset(token_id for tensor in tensors for token_id in tensor.tolist() if token_id >= 0)


def get_tokenizer(tokenizer_or_processor: Any) -> PreTrainedTokenizerBase:
    tokenizer = getattr(tokenizer_or_processor, "tokenizer", tokenizer_or_processor)
    if not hasattr(tokenizer, "decode"):
        raise TypeError(f"`tokenizer` must be a tokenizer or a processor, but is {tokenizer_or_processor!r:.100}")
    return tokenizer


def attach_decode_function(tokenizer: Any, decode_tokens: Callable[[Sequence[int]], str]) -> PreTrainedTokenizerBase:
    """Return a shallow copy of `tokenizer`, for which `build_decode_function` returns `decode_tokens`."""
    tokenizer = get_tokenizer(tokenizer)
    tokenizer_copy = object.__new__(type(tokenizer))  # `copy.copy` would make some classes reload their vocabulary
    vars(tokenizer_copy).update(vars(tokenizer), **{_DECODE_ATTRIBUTE: decode_tokens, _ORIGINAL_ATTRIBUTE: tokenizer})
    return tokenizer_copy


def get_original_tokenizer(tokenizer: Any) -> PreTrainedTokenizerBase:
    """Undo `attach_decode_function`, for a cache that is keyed by the tokenizer."""
    tokenizer = get_tokenizer(tokenizer)
    return vars(tokenizer).get(_ORIGINAL_ATTRIBUTE, tokenizer)


def build_decode_function(
    tokenizer: Any, extra_token_ids: Iterable[int] = (), is_verbatim: bool = False
) -> Callable[[Sequence[int]], str]:
    """Return a function from token ids to text, which skips the tokens that have a role, such as BOS, EOS and padding.

    Unlike `skip_special_tokens`, it keeps the unknown token, whose removal would change words unnoticed, and other
    added tokens: a recommender's item ids are often marked special.
    Those of `extra_token_ids` that are special are skipped too, such as a chat model's end-of-turn token.
    `is_verbatim` disables the tokenizer's `clean_up_tokenization_spaces`, which removes spaces before punctuation.
    """
    tokenizer = get_tokenizer(tokenizer)
    if decode_tokens := vars(tokenizer).get(_DECODE_ATTRIBUTE):
        return decode_tokens
    skipped_ids = set(get_special_token_ids(tokenizer, _TOKENIZER_ROLES))
    for token_id in set(extra_token_ids) - skipped_ids:
        if tokenizer.decode([token_id], skip_special_tokens=True) != tokenizer.decode([token_id]):
            skipped_ids.add(token_id)
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False) if is_verbatim else tokenizer.decode
    return lambda token_ids: decode([token_id for token_id in token_ids if token_id not in skipped_ids])
