"""Marks the requests that the model cannot take, and truncates overlong ones."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dbs_hf.checkpoint.preprocessing import InputPreprocessor
from dbs_hf.errors import DataError, UsageError
from dbs_hf.images import read_image
from dbs_hf.request import Prompt, Request, get_reply_prefix

_MAX_CHARS_PER_TOKEN = 64  # bounds the text that is tokenized for truncation
_WORD_OR_CHARACTER = re.compile(r"[!-\u2e7f]{1,32}|\S")  # scripts from U+2E80 on have no spaces between words


def prepare_requests[RequestT: Request](
    preprocessor: InputPreprocessor, requests: Sequence[RequestT], options: Mapping[str, Any], truncate: bool = False
) -> tuple[list[RequestT], list[int]]:
    """Return the requests and their token counts. One that does not fit is truncated, or else gets an `error`."""
    try:
        lengths = count_request_tokens(preprocessor, requests)
        prepared = list(requests)
        for index, request in enumerate(requests):
            try:
                image_length = _count_image_tokens(preprocessor, request) if truncate else 0
                require_length_fits(preprocessor, request.label, lengths[index] + image_length, options)
            except DataError as error:
                prompt = _truncate_prompt(preprocessor, request, options) if truncate else None
                prepared[index] = (
                    replace(request, prompt=prompt, is_truncated=True) if prompt else request.reject(error)
                )
                [lengths[index]] = count_request_tokens(preprocessor, [prepared[index]])
    except UsageError as error:  # the chat template rejects a request, or its image cannot be read
        if len(requests) == 1:
            return [requests[0].reject(error)], [0]
        results = [prepare_requests(preprocessor, [request], options, truncate) for request in requests]
        return [request for [request], _ in results], [length for _, [length] in results]
    return prepared, lengths


def find_error(request: Request) -> str | None:
    """Return the error of a prepared request, after decoding its image."""
    try:
        if request.image is not None:
            read_image(request.image)
    except DataError as error:
        return request.reject(error).error
    return request.error


def count_request_tokens(preprocessor: InputPreprocessor, requests: Sequence[Request]) -> list[int]:
    """Return the length of each prompt, without image tokens."""
    prompted = [request for request in requests if request.prompt]
    counts = iter(preprocessor.count_tokens([each.prompt for each in prompted], [each.label for each in prompted]))
    return [next(counts) if request.prompt else 0 for request in requests]


def require_length_fits(preprocessor: InputPreprocessor, label: str, length: int, options: Mapping[str, Any]) -> None:
    """Raise `DataError` if a prompt of `length` tokens is too long, or leaves too few positions for new tokens."""
    preprocessor.check_length(length, label)
    required = options.get("max_new_tokens") or options.get("min_new_tokens") or 1
    remaining = preprocessor.max_positions - length + preprocessor.is_blip
    if length and required > remaining and not preprocessor.model.config.is_encoder_decoder:
        raise DataError(
            f"{label} has {length} tokens, which leaves {remaining} of the model's "
            f"{preprocessor.max_positions} positions for {required} new tokens. "
            f"Shorten it{', or lower max_new_tokens' if remaining else ''}"
        )


def _count_image_tokens(preprocessor: InputPreprocessor, request: Request) -> int:
    if request.image is None or not request.prompt or not preprocessor.chat:
        return 0
    return preprocessor.encode(["a"], [request.image])["input_ids"].shape[1] - preprocessor.count_tokens(["a"])[0]


def _truncate_prompt(preprocessor: InputPreprocessor, request: Request, options: Mapping[str, Any]) -> Prompt | None:
    """Return the prompt with each message limited to the largest token count that fits, or None if none does.

    The chat template, the special tokens and a reply prefix stay whole.
    """
    limit = preprocessor.max_input_tokens
    if not preprocessor.model.config.is_encoder_decoder:
        default_length = min(preprocessor.default_max_new_tokens, preprocessor.max_positions / 2)
        reserved = options.get("max_new_tokens") or max(default_length, options.get("min_new_tokens") or 1)
        limit = min(limit, preprocessor.max_positions - reserved + preprocessor.is_blip)
    limit = int(limit) - _count_image_tokens(preprocessor, request)
    prompt = request.prompt
    messages = [{"content": prompt}] if isinstance(prompt, str) else prompt
    reply_prefix = messages[-1:] if get_reply_prefix(prompt) else []
    messages = messages[: len(messages) - len(reply_prefix)]
    offsets = [_find_token_ends(preprocessor, each["content"][: limit * _MAX_CHARS_PER_TOKEN]) for each in messages]

    def shorten_messages(token_count: int) -> Prompt:
        shortened = [
            message | {"content": message["content"][: ends[min(token_count, len(ends) - 1)]]}
            for message, ends in zip(messages, offsets, strict=True)
        ]
        return shortened[0]["content"] if isinstance(prompt, str) else shortened + reply_prefix

    token_count = bisect_right(
        range(1, limit + 1), limit, key=lambda count: preprocessor.count_tokens([shorten_messages(count)])[0]
    )
    return shorten_messages(token_count) if token_count else None


def _find_token_ends(preprocessor: InputPreprocessor, text: str) -> list[int]:
    """Return 0, then the offset after each token of `text`. A tokenizer without offsets gets those of words."""
    if not preprocessor.tokenizer.is_fast:
        return [0, *(match.end() for match in _WORD_OR_CHARACTER.finditer(text))]
    encoding = preprocessor.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [0, *(end for _, end in encoding["offset_mapping"])]
