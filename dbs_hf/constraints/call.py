"""Validates and compiles a call's text constraints, and applies them to each step of its search."""

import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from dbs_hf.constraints.base import PerInput
from dbs_hf.constraints.grammar import GrammarConstraint
from dbs_hf.constraints.grammar_compiler import GRAMMAR_OPTIONS, compile_grammar
from dbs_hf.constraints.hotwords import DEFAULT_HOTWORD_BIAS, HotwordAutomaton, HotwordConstraint
from dbs_hf.constraints.phrase_matcher import PhraseMatcher
from dbs_hf.constraints.phrases import PhraseConstraint
from dbs_hf.constraints.vocabulary import Vocabulary, get_vocabulary
from dbs_hf.diversity import Tokens
from dbs_hf.errors import InputError, UsageError, require_number
from dbs_hf.search import DecodeBatch

PHRASE_OPTIONS = ("required_phrases", "force_words_ids")
#: Each of these makes a call run the search.
CONSTRAINT_OPTIONS = (*GRAMMAR_OPTIONS, *PHRASE_OPTIONS, "hotwords")
#: The limits per input, and on the characters or token ids of one phrase.
_MAX_COUNTS = {"required_phrases": 100, "force_words_ids": 100, "hotwords": 10_000}
_MAX_PHRASE_LENGTH = 1000


class CallConstraints:
    """The compiled constraints of one call to `generate`, which may run several searches, as Whisper's does.

    Args:
        values: The options that the call sets, of `CONSTRAINT_OPTIONS`, `hotword_bias` and `allowed_sequences`.
        tokenizer: All options but `force_words_ids` need one.
        starts_text: Whether an output begins a new text, as an encoder-decoder's does, or continues its prompt.
    """

    def __init__(self, values: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase | None, starts_text: bool) -> None:
        names = [name for name in ("allowed_sequences", *GRAMMAR_OPTIONS, *PHRASE_OPTIONS) if name in values]
        if len(names) > 1:
            raise UsageError(f"Pass `{names[0]}` or `{names[1]}`, but not both")
        self.grammars = self.phrases = self.hotwords = None
        self.hotword_bias = require_number("hotword_bias", values.get("hotword_bias", DEFAULT_HOTWORD_BIAS), 0, 100)
        self.vocabulary: Vocabulary
        for name in CONSTRAINT_OPTIONS:
            if (value := values.get(name)) is None:
                continue
            if name == "force_words_ids":
                self.phrases = PerInput(name, [PhraseMatcher.from_token_ids(_parse_force_words_ids(value))], True)
                continue
            self.vocabulary = vocabulary = get_vocabulary(tokenizer, name)
            if name in GRAMMAR_OPTIONS:
                leading_space = starts_text and vocabulary.strips_leading_space
                self.grammars = _compile_option(name, value, partial(compile_grammar, name, vocabulary, leading_space))
            elif name == "required_phrases":
                self.phrases = _compile_option(
                    name, value, partial(_compile_phrases, name, vocabulary, PhraseMatcher.from_texts)
                )
            else:
                self.hotwords = _compile_option(
                    name, value, partial(_compile_phrases, name, vocabulary, HotwordAutomaton)
                )

    def start_search(
        self, prompt_ids: torch.Tensor, eos_token_ids: Collection[int], max_new_tokens: int, overrides_bans: bool
    ) -> SearchConstraints:
        """`prompt_ids` is [batch_size, prompt_length]. `overrides_bans` is that of `PhraseConstraint`."""
        for option in (self.grammars, self.phrases, self.hotwords):
            if option:
                option.require_batch_size(len(prompt_ids))
        phrases, follows_word = None, set[int]()
        if self.phrases:
            if self.phrases.name == "required_phrases":
                last_ids = prompt_ids[:, -1:].flatten().tolist()  # empty with `inputs_embeds`
                follows_word = {index for index, i in enumerate(last_ids) if self.vocabulary.ends_in_word(i)}
            phrases = PhraseConstraint(self.phrases, eos_token_ids, max_new_tokens, overrides_bans, follows_word)
        return SearchConstraints(
            GrammarConstraint(self.grammars, self.vocabulary, eos_token_ids) if self.grammars else None,
            phrases,
            HotwordConstraint(self.hotwords, self.vocabulary, self.hotword_bias) if self.hotwords else None,
        )


class SearchConstraints:
    """The constraints of one search, with their states."""

    def __init__(
        self, grammar: GrammarConstraint | None, phrases: PhraseConstraint | None, hotwords: HotwordConstraint | None
    ) -> None:
        self._grammar, self._phrases, self._hotwords = grammar, phrases, hotwords
        #: The fields of `SearchConfig` through which the search consults them.
        self.config_fields: dict[str, Any] = {
            "validator": grammar,
            "progress_tracker": phrases,
            "compute_bonus": hotwords.compute_bonus if hotwords else None,
        }

    def process_scores(
        self, batch: DecodeBatch, scores: torch.Tensor, process: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        """Apply the constraints and the logits processors `process`. A mask comes first, so that top-k sees it."""
        if self._phrases:
            return self._phrases.process_scores(batch, scores, process)
        return process(batch, self._grammar.mask_scores(batch, scores) if self._grammar else scores)

    def add_bias(self, batch: DecodeBatch, scores: torch.Tensor) -> torch.Tensor:
        """Apply the hotwords. It is the last change to `scores`, so that it can be subtracted exactly."""
        return self._hotwords.add_bias(batch, scores) if self._hotwords else scores


def is_per_input(name: str, value: Any) -> bool:
    """Whether `value`, of the option `name` in `CONSTRAINT_OPTIONS`, has one entry for each input."""
    if name == "force_words_ids" or not isinstance(value, list | tuple):
        return False
    return name in GRAMMAR_OPTIONS or (bool(value) and all(isinstance(item, list | tuple | None) for item in value))


def _compile_option[Compiled](name: str, value: Any, compile_entry: Callable[[Any], Compiled]) -> PerInput[Compiled]:
    if not is_per_input(name, value):
        return PerInput(name, [compile_entry(value)], is_shared=True)
    entries = []
    for index, entry in enumerate(value):
        try:
            entries.append(compile_entry(entry))
        except UsageError as error:
            raise InputError(index, str(error)) from None
    return PerInput(name, entries, is_shared=False)


def _compile_phrases[Compiled](
    name: str, vocabulary: Vocabulary, compile_list: Callable[[list[str], Vocabulary], Compiled], phrases: Any
) -> Compiled:
    phrases = () if phrases is None else phrases
    if not (isinstance(phrases, list | tuple) and all(isinstance(phrase, str) for phrase in phrases)):
        raise UsageError(
            f"`{name}` must be a list of strings, or a list with one such list for each input, but is {phrases!r:.100}"
        )
    if not all(map(str.strip, phrases)):
        raise UsageError(f"`{name}` holds a blank string, in {phrases!r:.100}")
    _require_within_limits(name, phrases, phrases)
    return compile_list([phrase.strip() for phrase in phrases], vocabulary)


def _parse_force_words_ids(value: Any) -> list[list[Tokens]]:
    """Return the alternatives of each entry, which is a list of token ids or a list of such lists."""

    def is_list(item: Any) -> bool:
        return isinstance(item, list | tuple) and len(item) > 0

    def is_phrase(item: Any) -> bool:
        return is_list(item) and all(isinstance(i, Integral) and 0 <= int(i) <= sys.maxunicode for i in item)

    entries: list[Any] = [[entry] if is_phrase(entry) else entry for entry in value] if is_list(value) else [None]
    if not all(is_list(entry) and all(map(is_phrase, entry)) for entry in entries):
        raise UsageError(
            "`force_words_ids` must be a list whose entries are lists of token ids, or lists of such alternatives, "
            f"but is {value!r:.100}"
        )
    _require_within_limits("force_words_ids", entries, [phrase for entry in entries for phrase in entry])
    return [[tuple(map(int, phrase)) for phrase in entry] for entry in entries]


def _require_within_limits(name: str, entries: Collection[Any], phrases: Collection[Any]) -> None:
    if len(entries) > _MAX_COUNTS[name]:
        raise UsageError(f"`{name}` must have at most {_MAX_COUNTS[name]} entries per input, but has {len(entries)}")
    if (length := max(map(len, phrases), default=0)) > _MAX_PHRASE_LENGTH:
        raise UsageError(f"`{name}` holds a phrase of length {length}, but the limit is {_MAX_PHRASE_LENGTH}")
