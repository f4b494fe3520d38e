"""`required_phrases` and `force_words_ids`, against `re` and teacher forcing."""

import re
from itertools import pairwise

import numpy as np
import pytest
import torch

import dbs_hf
from dbs_hf.constraints.phrase_matcher import PhraseMatcher
from dbs_hf.constraints.vocabulary import get_vocabulary
from tests.architectures import EOS_TOKEN_ID, assert_same_output, build_inputs, build_model, generate_diverse
from tests.constraints.tiny_tokenizer import build_tokenizer, decode_lists
from tests.markov import build_markov_model, generate_hypotheses
from tests.teacher_forcing import assert_true_scores, get_generated_tokens, select_input

TOKENIZER = build_tokenizer()
PHRASES = [["ab de", "de 1"], ["a a b"], ["cab", "e.", "ba"]]


class LastTokenDiversity(dbs_hf.DiversityLogitsProcessor):
    def penalty(self, prefix, tokens, picks):
        return [sum(pick[-1] == token for pick in picks) for token in tokens]


SEARCHES = [
    {"num_beam_groups": 5},
    {"num_beam_groups": 2, "diversity": "ngram"},
    {"num_beam_groups": 5, "diversity": "cumulative"},
    {"num_beam_groups": 5, "diversity": "embedding"},
    {"num_beam_groups": 1},
    {"num_beam_groups": None, "num_beams": None, "num_return_sequences": 5, "diversity": "auto"},
]


def contains_phrase(text, phrase):
    return bool(re.search(rf"(?<!\S){re.escape(phrase)}(?!\w)", text))


@pytest.mark.parametrize("phrases", [*PHRASES, ["a", "ab", "a ab a"], ["a b a", "b a b"]], ids=str)
def test_matcher_agrees_with_re_and_its_count_is_achievable(phrases):
    matcher, rng = PhraseMatcher.from_texts(phrases, get_vocabulary(TOKENIZER, "test")), np.random.default_rng(0)
    outcomes = set()
    for _ in range(200):
        state, tokens = matcher.initial_state, []
        for _ in range(rng.integers(1, 16)):
            is_advancing = state.advancing_tokens and rng.random() < 0.7
            tokens.append(int(rng.choice(state.advancing_tokens if is_advancing else range(3, 40))))
            state = state[tokens[-1]]
            assert not state.progress.tokens_needed or any(
                state[token].progress.tokens_needed < state.progress.tokens_needed for token in state.advancing_tokens
            )
        expected = all(contains_phrase(TOKENIZER.decode(tokens), phrase) for phrase in phrases)
        assert (state.progress.tokens_needed == 0) == expected, TOKENIZER.decode(tokens)
        outcomes.add(expected)
    assert outcomes == {True, False}


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize("name", ["T5", "Llama"])
def test_every_output_contains_its_inputs_phrases(name, search):
    model = build_model(name)
    inputs = build_inputs(name, model)
    output = generate_diverse(model, inputs, tokenizer=TOKENIZER, required_phrases=PHRASES, **search)
    for phrases, texts in zip(PHRASES, decode_lists(TOKENIZER, output, 3), strict=True):
        assert len(set(texts)) == 5
        assert all(contains_phrase(text, phrase) for text in texts for phrase in phrases)
    assert_true_scores(model, inputs, output)


def test_result_is_independent_of_batch_and_of_callback_diversity():
    model = build_model("T5")
    inputs, options = build_inputs("T5", model), {"tokenizer": TOKENIZER, "num_beam_groups": 5}
    expected = decode_lists(TOKENIZER, generate_diverse(model, inputs, required_phrases=PHRASES, **options), 3)
    for index, phrases in enumerate(PHRASES):
        single = select_input(inputs, index)
        output = generate_diverse(model, single, required_phrases=phrases, diversity=LastTokenDiversity(), **options)
        assert decode_lists(TOKENIZER, output, 1) == [expected[index]]


@pytest.mark.parametrize(
    "entry_point", [{}, {"custom_generate": dbs_hf.diverse_beam_search}], ids=["mixin", "callable"]
)
@pytest.mark.parametrize("num_beams", [1, 4])
def test_force_words_ids_takes_alternatives_at_the_tightest_limit(entry_point, num_beams):
    model = build_model("T5", enabled=not entry_point)
    options = {"num_beams": num_beams, "num_beam_groups": 1, "max_new_tokens": 5, "num_return_sequences": 1}
    force_words_ids = [[5, 5, 6], [[7, 8], [9, 10, 11]]]
    output = generate_diverse(
        model, build_inputs("T5", model), force_words_ids=force_words_ids, **options, **entry_point
    )
    assert all(tokens in ([5, 5, 6, 7, 8], [7, 8, 5, 5, 6]) for _, tokens in get_generated_tokens(output))


def test_phrase_replaces_likelier_token_at_its_natural_position():
    table = np.full((6, 6), 1e-6)  # 1 → 2 → (3 or rarely 4) → 5 → EOS
    table[[1, 2, 2, 3, 4, 5], [2, 3, 4, 5, 5, 0]] = 1, 0.99, 0.01, 1, 1, 1
    options = {"num_beams": 5, "diversity": 0.5, "force_words_ids": [[4]], "max_new_tokens": 10}
    assert generate_hypotheses(build_markov_model(table), 1, **options)[0][0] == (2, 4, 5, 0)


def test_phrase_outranks_stored_bans_and_sampling():
    model = build_model("T5")
    suppressed = TOKENIZER.encode("de", add_special_tokens=False)
    stored = {"no_repeat_ngram_size": 1, "suppress_tokens": suppressed, "forced_eos_token_id": EOS_TOKEN_ID}
    model.generation_config.update(do_sample=True, **stored)
    output = generate_diverse(model, build_inputs("T5", model), tokenizer=TOKENIZER, required_phrases=["a a a", "de"])
    for texts in decode_lists(TOKENIZER, output, 3):
        assert len(texts) == 5
        assert all(contains_phrase(text, "a a a") and contains_phrase(text, "de") for text in texts)


def test_stopping_criterion_never_ends_incomplete_sequence():
    model = build_model("T5")
    criteria = [lambda ids, scores, **_: ids[:, -1] % 3 == 0]
    options = {"force_words_ids": [[5, 7]], "stopping_criteria": criteria, "output_token_logprobs": True}
    output = generate_diverse(model, build_inputs("T5", model), **options, suppress_tokens=[4])
    for _, tokens in get_generated_tokens(output):
        assert (5, 7) in pairwise(tokens)
        assert all(token % 3 for token in tokens[:-1])
    torch.testing.assert_close(
        output.token_logprobs.sum(1) / (output.beam_indices >= 0).sum(1), output.sequences_scores
    )


@pytest.mark.parametrize("search", [SEARCHES[0], *SEARCHES[-2:]], ids=str)
def test_t5_translation_uses_glossary_and_ends(t5_small, search):
    model, tokenizer = t5_small
    sources, phrases = ["The house is near the lake.", "He bought a car."], [["demeure"], ["automobile", "acquis"]]
    inputs = tokenizer([f"translate English to French: {text}" for text in sources], padding=True, return_tensors="pt")
    output = generate_diverse(model, inputs, tokenizer=tokenizer, required_phrases=phrases, max_new_tokens=40, **search)
    lists = decode_lists(tokenizer, output, 2)
    assert all(contains_phrase(text, phrase) for i in (0, 1) for text in lists[i] for phrase in phrases[i])
    assert all(tokens[-1] == tokenizer.eos_token_id for _, tokens in get_generated_tokens(output))
    assert lists[1][0] == "Il a acquis une automobile."


def test_phrase_does_not_lengthen_last_word_of_prompt(distilgpt2):
    model, tokenizer = distilgpt2
    inputs = tokenizer(["The", "("], return_tensors="pt")
    output = generate_diverse(model, inputs, tokenizer=tokenizer, required_phrases=["ory"], max_new_tokens=4)
    after_word, after_bracket = decode_lists(tokenizer, output, 2)
    assert len(after_word) == 5
    assert all(contains_phrase("The" + text, "ory") for text in after_word)
    assert any(text.startswith("ory") for text in after_bracket)


def test_empty_phrase_list_is_unset():
    model = build_model("T5")
    inputs = build_inputs("T5", model) | {"tokenizer": TOKENIZER, "regex": "[a-e]{3}"}
    assert_same_output(generate_diverse(model, inputs, required_phrases=[]), generate_diverse(model, inputs))


def test_byte_level_phrases_with_partial_characters(distilgpt2):
    model, tokenizer = distilgpt2
    options = {"tokenizer": tokenizer, "required_phrases": ["Núñez", "東京"], "max_new_tokens": 14}
    (texts,) = decode_lists(tokenizer, generate_diverse(model, tokenizer("I met", return_tensors="pt"), **options), 1)
    assert len(texts) == 5
    assert all(contains_phrase(text, "Núñez") and "東京" in text for text in texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required_phrases": ["ab", "añb"]}, "`required_phrases` holds 'añb', which the tokenizer"),
        ({"required_phrases": "ab"}, "`required_phrases` must be a list of strings"),
        ({"required_phrases": ["ab", ["de"]]}, "`required_phrases` must be a list of strings"),
        ({"required_phrases": [" "]}, "blank string"),
        ({"required_phrases": [["ab"], []]}, "one entry for each input, but has 2"),
        ({"required_phrases": ["a"] * 101}, "at most 100 entries"),
        ({"required_phrases": ["a b c d e"], "max_new_tokens": 4}, "takes 5 tokens.*`max_new_tokens` is 4"),
        ({"required_phrases": ["ab"], "do_sample": True}, "do_sample=False"),
        ({"required_phrases": ["ab"], "regex": "a"}, "but not both"),
        ({"required_phrases": np.array(["ab", "de"])}, "`required_phrases` must be a list of strings"),
        ({"force_words_ids": []}, "`force_words_ids` must be a list whose entries"),
        ({"force_words_ids": torch.tensor([[5, 6]])}, "`force_words_ids` must be a list whose entries"),
        ({"force_words_ids": [5, 6]}, "`force_words_ids` must be a list whose entries"),
        ({"force_words_ids": [[5, -1]]}, "`force_words_ids` must be a list whose entries"),
        ({"force_words_ids": [[5, 40]]}, "the token 40, but the model has 40 tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_phrases_raise(options, message):
    model = build_model("T5")
    with pytest.raises(ValueError, match=message):
        generate_diverse(model, build_inputs("T5", model), tokenizer=TOKENIZER, **options)
