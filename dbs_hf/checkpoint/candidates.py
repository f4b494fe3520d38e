"""Converts the output of `generate` to detokenized, scored candidates."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from dbs_hf.checkpoint.preprocessing import InputPreprocessor
from dbs_hf.checkpoint.words import Word, group_words
from dbs_hf.constraints import GRAMMAR_OPTIONS, is_per_input
from dbs_hf.generation.config import ResolvedGenerationConfig
from dbs_hf.generation.texts import build_decode_function, get_special_token_ids

RECORD_FIELDS = ("text", "score", "group", "cut", "tokens", "log_probability")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SKIPPED_ROLES = ("bos", "eos", "pad", "decoder_start", "forced_bos", "forced_eos")  # a forced BOS is a language code


@dataclass(frozen=True)
class Candidate:
    """One output for one input, as `Checkpoint.generate` returns it.

    Args:
        text: The output, without the prompt.
        score: `log_probability` / length ** `length_penalty`. NaN if Transformers decodes and reports none.
        group: The index of its beam group: -1 for a backfill (spare) beam, and 0 in a search without groups.
        tokens: The generated token ids, including EOS.
        ended: Whether the model generated EOS. An EOS that was forced at the length limit does not count.
        cut: Whether a limit truncated it before EOS or a stop string.
        log_probability: The sum over `tokens`, after logits processors.
        rerank_score: With `rerank`, the score by which the candidates are sorted.
        token_logprobs: With `output_token_logprobs=True`, the model's own log-probability of each of `tokens`.
        words: With that option, the `text` and `probability` of each generated word.

    Example:
        batch = checkpoint.encode(["translate English to French: Thank you."])
        best = checkpoint.generate(batch, num_beams=4, diversity="hamming")[0][0]
        print(best.text, best.score)
    """

    text: str
    score: float
    group: int
    tokens: tuple[int, ...]
    ended: bool = True
    cut: bool = False
    log_probability: float = math.nan
    rerank_score: float | None = None
    token_logprobs: tuple[float, ...] | None = None
    words: tuple[Word, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the candidate as a JSON-serialisable dict, in which `tokens` is the token count."""
        fields = {name: getattr(self, name) for name in RECORD_FIELDS}
        if self.rerank_score is not None:
            fields["rerank_score"] = self.rerank_score
        if self.token_logprobs is not None:
            fields |= {"token_logprobs": list(self.token_logprobs), "words": [word._asdict() for word in self.words]}
        return fields | {"tokens": len(self.tokens)}


def get_eos_token_ids(preprocessor: InputPreprocessor, config: ResolvedGenerationConfig) -> set[int]:
    if preprocessor.is_blip:
        return {preprocessor.model.config.text_config.sep_token_id}
    return set(get_special_token_ids(SimpleNamespace(eos_token_id=config.get("eos_token_id")), ["eos"]))


def extract_candidates(
    preprocessor: InputPreprocessor,
    output: Any,
    prompt_length: int,
    config: ResolvedGenerationConfig,
    reply_prefixes: Sequence[str] = (),
) -> list[list[Candidate]]:
    """Return each input's n-best list from the `output` of `generate`. Texts start with the input's reply prefix."""
    sequences = output.sequences.tolist()
    scores, group_ids = getattr(output, "sequences_scores", None), getattr(output, "group_ids", None)
    # If the pad token is EOS, only this package's `beam_indices` tell a generated EOS from padding.
    lengths = None if group_ids is None else (output.beam_indices >= 0).sum(1).tolist()
    scores = [math.nan] * len(sequences) if scores is None else scores.tolist()
    group_ids = [0] * len(sequences) if group_ids is None else group_ids.tolist()
    rerank_scores = output["rerank_scores"].tolist() if "rerank_scores" in output else [None] * len(sequences)
    token_logprobs = output["token_logprobs"].tolist() if "token_logprobs" in output else None
    if preprocessor.is_whisper:  # its prompt ends with <|notimestamps|>, or else before the first timestamp token
        boundary = config.get("no_timestamps_token_id")
        prompt_length = next((i + (token == boundary) for i, token in enumerate(sequences[0]) if token >= boundary), 1)

    eos_token_ids, pad_token_id = get_eos_token_ids(preprocessor, config), config.get("pad_token_id")
    max_new_tokens = config.get("max_new_tokens") or config.get("max_length") - prompt_length
    forced_eos_length = math.inf if config.get("forced_eos_token_id") is None else max_new_tokens
    stop_strings = config.get("stop_strings", ())
    stop_strings = [stop_strings] if isinstance(stop_strings, str) else stop_strings
    detokenizer = Detokenizer(preprocessor, config)

    num_return_sequences = config.get("num_return_sequences")
    nbest_lists: list[list[Candidate]] = [[] for _ in range(len(sequences) // num_return_sequences)]
    for index, (sequence, score, group_id) in enumerate(zip(sequences, scores, group_ids, strict=True)):
        if score == -math.inf:
            continue
        tokens = sequence[prompt_length:]
        tokens = tokens[: lengths[index]] if lengths else _strip_padding(tokens, eos_token_ids, pad_token_id)
        has_eos = bool(tokens) and tokens[-1] in eos_token_ids and len(tokens) < forced_eos_length
        is_truncated = not has_eos and not any(stop in detokenizer.decode_continuation(tokens) for stop in stop_strings)
        input_index = index // num_return_sequences
        build_text = detokenizer.build_unstripped_text if _has_grammar(config, input_index) else detokenizer.build_text
        text = build_text(tokens, reply_prefixes[input_index] if reply_prefixes else "")
        log_probability = score * len(tokens) ** config.get("length_penalty", 1.0)
        candidate = Candidate(
            text, score, group_id, tuple(tokens), has_eos, is_truncated, log_probability, rerank_scores[index]
        )
        if token_logprobs:
            values = tuple(token_logprobs[index][: len(tokens)])
            words = group_words(tokens, values, detokenizer.decode_continuation)
            candidate = replace(candidate, token_logprobs=values, words=words)
        nbest_lists[input_index].append(candidate)
    return nbest_lists


class Detokenizer:
    """Decodes generated tokens without the artefacts of decoding a slice of a sequence."""

    def __init__(self, preprocessor: InputPreprocessor, config: ResolvedGenerationConfig) -> None:
        token_ids = SimpleNamespace(**{f"{role}_token_id": config.get(f"{role}_token_id") for role in _SKIPPED_ROLES})
        self._tokenizer = tokenizer = preprocessor.tokenizer
        self._is_completion_model = preprocessor.is_completion_model
        self._is_encoder_decoder = preprocessor.model.config.is_encoder_decoder
        skipped_ids = get_special_token_ids(token_ids, _SKIPPED_ROLES)
        self._decode = build_decode_function(tokenizer, skipped_ids, config.needs_verbatim_text())
        self._context_ids = tokenizer.encode("a", add_special_tokens=False)
        self._context_text = self.decode(self._context_ids)

    def build_text(self, tokens: Sequence[int], reply_prefix: str = "") -> str:
        """Return the `text` of the candidate that has `tokens`."""
        if reply_prefix:
            return (reply_prefix + self.decode_continuation(tokens)).rstrip()
        return self.decode_continuation(tokens) if self._is_completion_model else self.decode(tokens).strip()

    def build_unstripped_text(self, tokens: Sequence[int], reply_prefix: str = "") -> str:
        """Return `reply_prefix` and the text that a grammar matched, with its leading and trailing white space."""
        return reply_prefix + (self.decode(tokens) if self._is_encoder_decoder else self.decode_continuation(tokens))

    def decode(self, tokens: Sequence[int]) -> str:
        text = self._decode(tokens)
        if text.endswith("\ufffd" * 2):
            # With byte fallback, a truncated UTF-8 character invalidates the whole run of byte tokens before it.
            for byte_count in range(1, min(4, len(tokens))):
                if not _BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(tokens[-byte_count]) or ""):
                    break
                valid_prefix = self._decode(tokens[:-byte_count])
                if not valid_prefix.endswith("\ufffd"):
                    return valid_prefix + "\ufffd" * byte_count
        return text

    def decode_continuation(self, tokens: Sequence[int]) -> str:
        """Decode after a fixed ASCII word. Without context a leading space can be lost, and the prompt's last token
        is unsafe as context because it can be part of a multi-byte character."""
        return self.decode([*self._context_ids, *tokens]).removeprefix(self._context_text)


def _has_grammar(config: ResolvedGenerationConfig, input_index: int) -> bool:
    values = {name: config.get(name) for name in GRAMMAR_OPTIONS}
    return any((v[input_index] if is_per_input(name, v) else v) is not None for name, v in values.items())


def _strip_padding(tokens: list[int], eos_token_ids: set[int], pad_token_id: int | None) -> list[int]:
    for index, token in enumerate(tokens):
        if token in eos_token_ids:
            return tokens[: index + 1]
    while tokens and tokens[-1] == pad_token_id:
        tokens.pop()
    return tokens
