"""The default n-best list: only allowed sequences, no duplicates, and useful backfill hypotheses."""

from itertools import product
from math import inf

import pytest
import torch
import transformers as hf

from tests.architectures import EOS_TOKEN_ID, assert_same_output, build_inputs, build_model, generate_diverse
from tests.markov import build_markov_model, generate_hypotheses
from tests.teacher_forcing import get_generated_tokens

IDS = [(*tokens, EOS_TOKEN_ID) for tokens in product(range(3, 7), range(10, 16), range(20, 25))]


def get_allowed_tokens(index, input_ids):
    prefix = tuple(input_ids[6:].tolist())
    return sorted({ids[len(prefix)] for ids in IDS if ids[: len(prefix)] == prefix and len(prefix) < 4})


class Mask(hf.LogitsProcessor):
    def __init__(self, value):
        self.value = value

    def __call__(self, input_ids, scores):
        mask = torch.full_like(scores, self.value)
        for row, ids in zip(mask, input_ids, strict=True):
            row[get_allowed_tokens(0, ids)] = 0
        return scores + mask


@pytest.mark.parametrize(
    "constraint",
    [
        *({"logits_processor": [Mask(value)]} for value in (-1e3, -1e4, -1e6, -1e9, torch.finfo().min)),
        {"prefix_allowed_tokens_fn": get_allowed_tokens, "remove_invalid_values": True},
    ],
)
@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 20.0, "top_k": 0}], ids=str)
def test_a_finite_mask_forbids_as_minus_infinity_does(constraint, sampling):
    model = build_model("Llama")

    def generate_seeded(**options):
        torch.manual_seed(0)
        return generate_diverse(
            model, build_inputs("Llama", model), num_beams=50, num_beam_groups=10, **options, **sampling
        )

    output = generate_seeded(**constraint)
    rows = [tuple(tokens) for _, tokens in get_generated_tokens(output)]
    assert [len(set(rows[start : start + 50]) & set(IDS)) for start in (0, 50, 100)] == [50] * 3
    assert_same_output(output, generate_seeded(logits_processor=[Mask(-inf)]))


def test_a_low_temperature_forbids_nothing():
    model = build_markov_model([[1, 0, 0], [0.4, 0, 0.6], [1, 0, 0]])
    rows = generate_hypotheses(model, 1, num_beams=2, diversity=0.5, do_sample=True, temperature=1e-4)
    assert {tokens for tokens, _, _ in rows} == {(2, 0), (0,)}


@pytest.mark.parametrize("blocked_length", [6, 8])
@pytest.mark.parametrize("with_dict", [False, True])
def test_error_names_input_without_allowed_sequence(blocked_length, with_dict):
    model = build_model("Llama")

    def block_second_input(index, input_ids):
        return [] if index == 1 and len(input_ids) >= blocked_length else get_allowed_tokens(index, input_ids)

    with pytest.raises(ValueError, match="No sequence is allowed for input 1 "):
        generate_diverse(
            model,
            build_inputs("Llama", model),
            prefix_allowed_tokens_fn=block_second_input,
            return_dict_in_generate=with_dict,
        )


def build_table(after, size):
    return [[after.get(token, {0: 1}).get(following, 0) for following in range(size)] for token in range(size)]


@pytest.mark.parametrize("role", ["bos_token_id", "pad_token_id"])
def test_deduplication_ignores_special_tokens(role):
    # Group 1 avoids the penalty with token 2, and then copies group 0's 3 4.
    model = build_markov_model(build_table({1: {3: 0.6, 2: 0.4}, 2: {3: 1}, 3: {4: 1}, 4: {0: 0.7, 5: 0.3}}, 6))
    options = {"num_beams": 2, "diversity": 1.0, "max_new_tokens": 8}
    assert [row[0] for row in generate_hypotheses(model, 1, **options)] == [(3, 4, 0), (2, 3, 4, 0)]
    rows = generate_hypotheses(model, 1, **options, **{role: 2})
    assert [(tokens, group) for tokens, _, group in rows] == [((3, 4, 0), 0), ((2, 3, 4, 5, 0), -1)]


def test_blank_backfill_hypothesis_ranks_last():
    model = build_markov_model(build_table({1: {2: 0.7, 0: 0.25, 3: 0.05}}, 4))
    assert [row[0] for row in generate_hypotheses(model, 1, num_beams=2, diversity=0.1)] == [(2, 0), (3, 0)]
    assert [row[0] for row in generate_hypotheses(model, 1, num_beams=3, diversity=0.1)] == [(2, 0), (0,), (3, 0)]


@pytest.mark.parametrize("length_penalty", [1.0, 2.0])
def test_backfill_ranking_does_not_reward_repetition_loops(length_penalty):
    # Token 3 starts a loop, whose mean score in the end beats that of any answer.
    model = build_markov_model(
        build_table({1: {2: 0.6, 4: 0.3, 5: 0.1}, 4: {0: 0.3, 3: 0.7}, 3: {3: 0.95, 0: 0.05}}, 6)
    )
    rows = generate_hypotheses(model, 1, num_beams=3, diversity=0.1, max_new_tokens=60, length_penalty=length_penalty)
    assert [row[0] for row in rows] == [(2, 0), (5, 0), (4, 0)]
    assert len(model.batch_sizes) < 25


@pytest.mark.parametrize("diversity", ["hamming", "auto"])
def test_backfill_for_one_word_input_returns_short_texts(t5_small, diversity):
    model, tokenizer = t5_small
    inputs = dict(tokenizer(["translate English to French: OK"], return_tensors="pt"))
    options = {"num_beams": 20, "num_beam_groups": None, "max_new_tokens": 30}
    output = generate_diverse(model, inputs, **options, diversity=diversity, tokenizer=tokenizer)
    texts = tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
    backfill_texts = [text for text, group in zip(texts, output.group_ids, strict=True) if group < 0]
    assert len(set(texts)) == 20
    assert len(backfill_texts) >= 5
    assert all(text[0].isalpha() and len(text) < 20 for text in backfill_texts)
