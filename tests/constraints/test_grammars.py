"""`json_schema`, `regex` and `grammar`, against `jsonschema`, `re` and exhaustive enumeration."""

import functools
import json
import re
from itertools import product
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

import dbs_hf
from tests.architectures import EOS_TOKEN_ID, build_inputs, build_model, generate_diverse
from tests.constraints.tiny_tokenizer import build_tokenizer, decode_lists
from tests.teacher_forcing import (
    assert_true_scores,
    compute_teacher_forced_logprobs,
    get_generated_tokens,
    select_input,
)

TOKENIZER = build_tokenizer()
SEARCHES = [
    {"num_beam_groups": 5},
    {"num_beam_groups": 1},
    {"num_beam_groups": None, "num_beams": None, "num_return_sequences": 5, "diversity": "auto"},
    {"group_schedule": "staggered", "do_sample": True, "top_k": 5},
]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "age"],
}


class Review(pydantic.BaseModel):
    sentiment: Literal["positive", "negative", "neutral"]
    is_spam: bool


def generate_texts(fixture, prompts, **options):
    model, tokenizer = fixture
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    return decode_lists(tokenizer, generate_diverse(model, inputs, tokenizer=tokenizer, **options), len(prompts))


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize("name", ["T5", "Llama"])
def test_each_input_matches_its_regex(name, search):
    model, patterns = build_model(name), [r"[a-c]{2,3} d", r"[01]{3}\.", r"(ab|de),[a-e]{2}"]
    inputs = build_inputs(name, model)
    output = generate_diverse(model, inputs, tokenizer=TOKENIZER, regex=patterns, **search)
    for pattern, texts in zip(patterns, decode_lists(TOKENIZER, output, 3), strict=True):
        assert len(set(texts)) == 5
        assert all(re.fullmatch(pattern, text) for text in texts)
    assert_true_scores(model, inputs, output)


def test_wide_search_equals_exhaustive_enumeration():
    model = build_model("Llama")
    inputs, options = select_input(build_inputs("Llama", model), 0), {"num_beam_groups": 1, "length_penalty": 0.0}
    scores = {}
    for text in map("".join, product("1d,", "-.", "1c,")):  # no two of these form a token
        tokens = [*TOKENIZER.convert_tokens_to_ids(list(text)), EOS_TOKEN_ID]
        scores[text] = compute_teacher_forced_logprobs(model, inputs, [], tokens).sum().item()
    output = generate_diverse(model, inputs, tokenizer=TOKENIZER, regex="[1d,][-.][1c,]", num_beams=18, **options)
    assert decode_lists(TOKENIZER, output, 1) == [sorted(scores, key=scores.get, reverse=True)]
    assert output.sequences_scores.tolist() == pytest.approx(sorted(scores.values(), reverse=True), abs=1e-4)


@pytest.mark.parametrize("num_beam_groups", [1, 4])
def test_tokenizations_of_one_text_take_one_beam(distilgpt2, num_beam_groups):
    options = {"num_beams": 4, "num_beam_groups": num_beam_groups}
    (texts,) = generate_texts(distilgpt2, ["Answer:"], regex="yes|no|maybe|absolutely", **options)
    assert sorted(texts) == ["absolutely", "maybe", "no", "yes"]


@pytest.mark.parametrize("search", SEARCHES[:3], ids=str)
def test_json_outputs_are_valid_and_differ_in_value(distilgpt2, search):
    schemas = [PERSON, Review]
    lists = generate_texts(
        distilgpt2, ["A person as JSON:", "Review:"], json_schema=schemas, max_new_tokens=30, **search
    )
    for schema, texts in zip([PERSON, Review.model_json_schema()], lists, strict=True):
        values = [json.loads(text) for text in texts]
        assert len({json.dumps(value, sort_keys=True) for value in values}) == 5
        for text, value in zip(texts, values, strict=True):
            jsonschema.validate(value, schema)
            assert list(value) == list(schema["properties"])
            assert text == json.dumps(value, ensure_ascii=False)


def test_equal_json_values_are_duplicates():
    schema = {"type": "number", "minimum": 1, "maximum": 1.1}
    model = build_model("T5")
    output = generate_diverse(model, build_inputs("T5", model), tokenizer=TOKENIZER, json_schema=schema, num_beams=30)
    for texts in decode_lists(TOKENIZER, output, 3):
        assert len(texts) == len(set(map(float, texts))) > 5


def test_t5_tokenizer_writes_lark_grammar_and_json_array(t5_small):
    grammar = 'start: CITY (" et " CITY)?\nCITY: "Paris" | "Genève"'
    (texts,) = generate_texts(t5_small, ["translate English to French: Paris and Geneva"], grammar=grammar)
    assert texts[0] == "Paris et Genève"
    assert len(texts) == 5
    assert all(re.fullmatch("(Paris|Genève)( et (Paris|Genève))?", text) for text in texts)
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
    (texts,) = generate_texts(t5_small, ["1, 2"], json_schema=schema, max_new_tokens=12)
    assert sorted(map(json.loads, texts)) == [[1, 1], [1, 2], [2, 1], [2, 2]]


def test_byte_level_tokenizer_writes_characters_of_several_tokens(distilgpt2):
    assert sorted(generate_texts(distilgpt2, ["Say"], regex="[猫犬]|🦉")[0]) == ["犬", "猫", "🦉"]


def test_plain_sampling_returns_every_sample(distilgpt2):
    model, tokenizer = distilgpt2
    torch.manual_seed(0)
    options = {"regex": "1[01]", "do_sample": True, "num_return_sequences": 20, "max_new_tokens": 4}
    output = model.generate(**tokenizer("A", return_tensors="pt"), tokenizer=tokenizer, **options)
    assert set(tokenizer.batch_decode(output[:, 1:], skip_special_tokens=True)) == {"10", "11"}


def test_checkpoint_text_keeps_constrained_white_space(t5_small):
    checkpoint, prompt = dbs_hf.Checkpoint(*t5_small), "translate English to French: The house!"
    options = {"num_return_sequences": 1, "max_new_tokens": 8}
    assert checkpoint(prompt, regex="La maison ! ", **options)[0]["text"] == "La maison ! "
    assert "maison !" in checkpoint(prompt, required_phrases=["maison !"], **options)[0]["text"]


def test_one_of_must_have_disjoint_alternatives(distilgpt2):
    disjoint = {"oneOf": [{"type": "object", "properties": {"a": {"const": i}}, "required": ["a"]} for i in "xy"]}
    (texts,) = generate_texts(distilgpt2, ["JSON:"], json_schema=disjoint, max_new_tokens=10)
    assert sorted(texts) == ['{"a": "x"}', '{"a": "y"}']
    overlapping = {"oneOf": [disjoint["oneOf"][0], {"type": "object", "properties": {"b": {"const": 2}}}]}
    assert not jsonschema.Draft202012Validator(overlapping).is_valid({"a": "x"})
    with pytest.raises(ValueError, match=r"`json_schema` is invalid or not supported.*oneOf"):
        generate_texts(distilgpt2, ["JSON:"], json_schema=overlapping)


def test_forced_tokens_get_no_penalty():
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)
    options = {"tokenizer": TOKENIZER, "num_beams": 3, "num_beam_groups": 1, "max_new_tokens": 12}

    class PenalizeForced(dbs_hf.DiversityLogitsProcessor):
        def penalty(self, prefix, tokens, picks):
            return [100.0 * (TOKENIZER.convert_ids_to_tokens(token) == "-") for token in tokens]

    # Were "-" penalised, the second group's beams after "0" would lose to those after "1".
    options |= {"regex": "(0-|1[,.])[de][01]", "num_beams": 4, "num_beam_groups": 2, "diversity": PenalizeForced()}
    expected = generate_diverse(model, inputs, **options, diversity_penalty=0.0, unique_sequences=False)
    output = generate_diverse(model, inputs, **options, diversity_penalty=1.0, unique_sequences=False)
    assert any("-" in text for texts in decode_lists(TOKENIZER, output, 3) for text in texts)
    assert output.sequences.equal(expected.sequences)


@pytest.mark.parametrize("search", SEARCHES[:3], ids=str)
def test_truncated_outputs_rank_last_and_invalid_ones_are_dropped(search):
    model = build_model("Llama")
    options = {"tokenizer": TOKENIZER, "max_new_tokens": 3} | search
    output = generate_diverse(model, build_inputs("Llama", model), regex="[01]|d[a-e]*|-{9}", **options)
    assert all(re.fullmatch("[01]|d[a-e]*", text) for texts in decode_lists(TOKENIZER, output, 3) for text in texts)
    has_ended = [tokens[-1:] == [EOS_TOKEN_ID] for _, tokens in get_generated_tokens(output)]
    assert any(has_ended)
    assert not all(has_ended) or "diversity" in search  # "auto" searches enough beams to fill its list
    assert all(has_ended[i : i + 5] == sorted(has_ended[i : i + 5], reverse=True) for i in (0, 5, 10))
    with pytest.raises(ValueError, match=r"input 1 .*`regex` within `max_new_tokens` \(3\)"):
        generate_diverse(model, build_inputs("Llama", model), regex=["a", "-{9}", None], **options)


@pytest.mark.parametrize("enabled", [True, False])
def test_grammar_overrides_stored_bans_and_starts_after_forced_bos(enabled):
    model = build_model("T5", enabled=enabled)
    model.generation_config.update(min_length=9, no_repeat_ngram_size=1, forced_bos_token_id=TOKENIZER.unk_token_id)
    search = functools.partial(dbs_hf.diverse_beam_search, tokenizer=TOKENIZER)
    entry_point = {"tokenizer": TOKENIZER} if enabled else {"custom_generate": search}
    output = generate_diverse(model, build_inputs("T5", model), regex="-{1,3}", **entry_point)
    assert [sorted(texts) for texts in decode_lists(TOKENIZER, output, 3)] == [["-", "--", "---"]] * 3
    assert output.sequences[0, 1] == TOKENIZER.unk_token_id


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": PERSON}, "`json_schema` matches no text.* must begin with '{"),
        ({"regex": r"[a-z]+\{"}, "`regex` matches no text"),
        ({"grammar": 'start: "a" ("{" | "}")'}, "`grammar` matches no text"),
        ({"json_schema": {"type": "strnig"}}, "`json_schema` is invalid.*strnig"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "`json_schema` is invalid"),
        ({"json_schema": "{"}, "`json_schema` is not valid JSON"),
        ({"json_schema": 3}, "`json_schema` must be a dict"),
        ({"regex": "a\udc80"}, "`regex` must be valid Unicode"),
        ({"regex": "(a"}, "`regex` is invalid"),
        ({"regex": "a" * 250_001}, "`regex` must have at most 250000 characters"),
        ({"regex": re.compile("a")}, "`regex` must be a string"),
        ({"grammar": "start: missing"}, "`grammar` is invalid.*missing"),
        ({"regex": "a", "json_schema": {}}, "`json_schema` or `regex`, but not both"),
        ({"regex": "a", "tokenizer": None}, "`regex` needs a tokenizer"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_grammar_raises_before_model_runs(t5_small, options, message):
    model, tokenizer = t5_small
    with model.encoder.register_forward_pre_hook(lambda *_: pytest.fail("the encoder ran")):  # noqa: SIM117
        with pytest.raises(ValueError, match=message):
            model.generate(**tokenizer("a", return_tensors="pt"), **{"tokenizer": tokenizer} | options)


def test_per_input_list_must_match_batch_size():
    model = build_model("T5")
    with pytest.raises(ValueError, match="`regex` must have one entry for each input, but has 2"):
        generate_diverse(model, build_inputs("T5", model), tokenizer=TOKENIZER, regex=["a", "b"])
