"""Compiles `json_schema`, `regex` and `grammar` to llguidance matchers, and rejects those that cannot be generated."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
lazy import llguidance

from dbs_hf.constraints.vocabulary import Vocabulary
from dbs_hf.errors import UsageError

GRAMMAR_OPTIONS = ("json_schema", "regex", "grammar")
MAX_GRAMMAR_CHARACTERS = 250_000
#: One layout for all outputs, so that no beam is spent on white space. llguidance also fixes the order of keys.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
#: The keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINING_KEYWORDS = {"anyOf", "oneOf", "$ref"}
#: The check that the vocabulary can write a grammar gives up, and accepts it, after this many prefixes.
_MAX_CHECKED_PREFIXES = 2000


def compile_grammar(
    option: str, vocabulary: Vocabulary, leading_space: bool, value: Any
) -> llguidance.LLMatcher | None:
    """Return a matcher in its initial state, which callers must copy. With `leading_space` a space comes first."""
    if value is None:
        return None
    if find_spec("llguidance") is None:
        raise UsageError(f'`{option}` needs llguidance: pip install "dbs-hf[grammar]"')
    unclosed_schema = None
    if option == "json_schema":
        value, unclosed_schema = _serialize_schema(value)
    elif not isinstance(value, str):
        raise UsageError(f"`{option}` must be a string, or a list with one for each input, but is {value!r:.100}")
    if len(value) > MAX_GRAMMAR_CHARACTERS:
        raise UsageError(f"`{option}` must have at most {MAX_GRAMMAR_CHARACTERS} characters, but has {len(value)}")
    if re.search("[\ud800-\udfff]", value):
        raise UsageError(f"`{option}` must be valid Unicode, but has a surrogate code point: {value!r:.100}")
    if "grammars" not in vocabulary.cache:
        tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_TokenizerAdapter(vocabulary)))
        vocabulary.cache["grammars"] = lru_cache(maxsize=16)(partial(_build_matcher, vocabulary, tokenizer))
    if unclosed_schema:  # llguidance rejects a `oneOf` whose alternatives may overlap
        vocabulary.cache["grammars"](option, unclosed_schema, leading_space)
    return vocabulary.cache["grammars"](option, value, leading_space)


class _TokenizerAdapter:
    """The vocabulary as llguidance reads it. Its EOS is an extra token, so that it suits any `eos_token_id`."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        pieces = [*vocabulary.token_bytes, b""]
        self.eos_token_id = len(pieces) - 1
        self.special_token_ids = [token_id for token_id, piece in enumerate(pieces) if not piece]
        self.tokens = [piece or b"\xff<%d>" % token_id for token_id, piece in enumerate(pieces)]

    def __call__(self, text: bytes) -> list[int]:
        return list(self._vocabulary.encode_prefix(text))


def _build_matcher(
    vocabulary: Vocabulary, tokenizer: llguidance.LLTokenizer, option: str, source: str, leading_space: bool
) -> llguidance.LLMatcher:
    def create_matcher(lark: str) -> llguidance.LLMatcher:
        grammars = [{"lark_grammar": lark}]
        if option == "grammar":
            grammars.append({"name": "body", "lark_grammar": source})
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=limits)
        if matcher.is_error():
            raise UsageError(f"`{option}` is invalid or not supported: {matcher.get_error():.500}")
        return matcher

    start = 'start: " " ' if leading_space else "start: "
    if option == "regex":
        lark = f"{start}BODY\nBODY: /{llguidance.regex_to_lark(source, '') or '(?:)'}/"
    else:
        lark = start + (f"%json {source}" if option == "json_schema" else "@body")
    matcher = checked = create_matcher(lark)
    if option == "regex" and vocabulary.alphabet:  # the intersection also excludes what only an infinite loop delays
        characters = "".join(f"\\x{{{ord(character):x}}}" for character in vocabulary.alphabet)
        checked = create_matcher(f"{lark} & /[{characters}]*/")
    if not _may_be_writable(checked, len(vocabulary.token_bytes)):
        forced_text = matcher.deep_copy().compute_ff_bytes().decode(errors="ignore").strip()
        example = f". A match must begin with {forced_text!r:.60}" if forced_text else ""
        raise UsageError(f"`{option}` matches no text that the tokenizer's vocabulary can write{example}")
    matcher.compute_bitmask()  # copies inherit the lexer states that this builds
    return matcher


def _may_be_writable(initial: llguidance.LLMatcher, vocab_size: int) -> bool:
    """False if a bounded depth-first search exhausts the grammar's token sequences, and none is complete."""
    stack, prefix_count = [initial.deep_copy()], 0
    while stack:
        matcher = stack.pop()
        if matcher.is_accepting():
            return True
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=vocab_size, bitorder="little")
        token_ids = [] if matcher.is_error() else mask.nonzero()[0].tolist()
        if (prefix_count := prefix_count + len(token_ids)) > _MAX_CHECKED_PREFIXES:
            return True
        for token_id in token_ids:
            stack.append(matcher.deep_copy())
            stack[-1].consume_token(token_id)
    return False


def _serialize_schema(value: Any) -> tuple[str, str | None]:
    """Return the text of `value`, which is a dict, its JSON text or a Pydantic class, after `_close_objects`.

    If it has a `oneOf`, also return the text before that: closing can hide that an output matches two alternatives.
    """
    schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
    try:
        schema = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))  # a deep copy
        subschemas = list(_iter_subschemas(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"`json_schema` is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise UsageError(f"`json_schema` must be a dict or a Pydantic class, but is {value!r:.100}")
    schema["x-guidance"] = _JSON_LAYOUT
    unclosed_schema = json.dumps(schema) if any("oneOf" in subschema for subschema in subschemas) else None
    _close_objects(subschemas)
    return json.dumps(schema), unclosed_schema


def _iter_subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        maps = [schema[key] for key in _SUBSCHEMA_MAP_KEYWORDS if isinstance(schema.get(key), Mapping)]
        yield from _iter_subschemas([*map(schema.get, _SUBSCHEMA_KEYWORDS), *(list(each.values()) for each in maps)])
    elif isinstance(schema, list):
        for item in schema:
            yield from _iter_subschemas(item)


def _close_objects(subschemas: list[dict[str, Any]]) -> None:
    """Forbid undeclared keys where a schema is silent on them, or groups would differ by inventing keys.

    Closing one part of an intersection would forbid the keys of the other parts, so such a schema stays as it is.
    """
    for schema in subschemas:
        if "allOf" in schema or (schema.keys() & _COMBINING_KEYWORDS and schema.keys() & {"properties", "required"}):
            return
    for schema in subschemas:
        properties, required = schema.get("properties"), schema.get("required", [])
        is_declared = isinstance(properties, dict) and isinstance(required, list)
        if (
            is_declared
            and properties
            and "minProperties" not in schema
            and all(str(k) in schema["properties"] for k in required)
        ):
            schema.setdefault("additionalProperties", False)
