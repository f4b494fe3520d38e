"""`output_token_logprobs` equals teacher forcing on every route through `generate`, and changes no sequence."""

import pytest
import torch

import dbs_hf
from dbs_hf.errors import UsageError
from tests.architectures import EOS_TOKEN_ID, build_inputs, build_model
from tests.teacher_forcing import compute_teacher_forced_logprobs, select_input

COMMON = {"max_new_tokens": 7, "return_dict_in_generate": True}
GROUPS = {"num_beams": 6, "num_beam_groups": 3, "num_return_sequences": 6}
PROCESSORS = {"sequence_bias": [[[5], 4.0], [[EOS_TOKEN_ID], 1.5]], "repetition_penalty": 1.7}
CALLS = {
    "groups": GROUPS,
    "staggered": GROUPS | {"group_schedule": "staggered"},
    "backfill": GROUPS | {"diversity_penalty": 0.0},
    "auto": {"diversity": "auto", "num_return_sequences": 3},
    "reranked": {"rerank": "consensus", "num_return_sequences": 2},
    "sampled groups": GROUPS | {"do_sample": True, "temperature": 0.6, "top_k": 8},
    "plain beams": {"num_beams": 4, "num_return_sequences": 3},
    "greedy": {},
    "plain sampling": {"do_sample": True, "temperature": 1.5, "num_return_sequences": 4},
}


def assert_teacher_forced(model, inputs, output):
    prompt_length = output.sequences.shape[1] - output.token_logprobs.shape[1]
    for index, row in enumerate(output.sequences.tolist()):
        prompt, tokens = row[:prompt_length], row[prompt_length:]
        tokens = tokens[: tokens.index(EOS_TOKEN_ID) + 1] if EOS_TOKEN_ID in tokens else tokens
        one_input = select_input(inputs, index * 3 // len(output.sequences))
        expected = compute_teacher_forced_logprobs(model, one_input, prompt, tokens)
        torch.testing.assert_close(output.token_logprobs[index, : len(tokens)], expected, atol=1e-4, rtol=0)
        assert not output.token_logprobs[index, len(tokens) :].any()


@pytest.mark.parametrize("processors", [{}, PROCESSORS], ids=["no processors", "processors"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", ["T5", "Llama"])
def test_values_equal_teacher_forcing_and_sequences_are_unchanged(name, call, processors):
    model = build_model(name)
    inputs, options = build_inputs(name, model), COMMON | CALLS[call] | processors
    torch.manual_seed(0)
    expected = model.generate(**inputs, **options)
    torch.manual_seed(0)
    output = model.generate(**inputs, **options, output_token_logprobs=True)
    assert output.sequences.tolist() == expected.sequences.tolist()
    assert "token_logprobs" not in expected
    assert output.scores is None
    assert_teacher_forced(model, inputs, output)


@pytest.mark.parametrize("call", ["groups", "plain beams", "greedy"])
@pytest.mark.parametrize("name", ["BLOOM", "LLaVA", "Whisper"])
def test_other_runners_and_modalities(name, call):
    model = build_model(name)
    inputs = build_inputs(name, model)
    output = model.generate(**inputs, **COMMON, **CALLS[call], **PROCESSORS, output_token_logprobs=True)
    assert_teacher_forced(model, inputs, output)


def test_custom_generate_with_a_processor_that_overwrites_its_input():
    model = build_model("Llama", enabled=False)
    inputs = build_inputs("Llama", model)
    options = {"custom_generate": dbs_hf.diverse_beam_search, "logits_processor": [lambda _, scores: scores.mul_(3)]}
    output = model.generate(**inputs, **COMMON, **GROUPS, **options, output_token_logprobs=True)
    assert_teacher_forced(model, inputs, output)


def test_whisper_through_custom_generate_is_rejected():
    model = build_model("Whisper", enabled=False)
    options = {"custom_generate": dbs_hf.diverse_beam_search, "output_token_logprobs": True}
    with pytest.raises(UsageError, match=r"Use `dbs_hf\.enable\(model\)`"):
        model.generate(**build_inputs("Whisper", model), **COMMON, **GROUPS, **options)


def test_padding_rows_are_zero():
    model = build_model("T5")
    trie = dbs_hf.Trie([[5, 6, EOS_TOKEN_ID], [7, EOS_TOKEN_ID]])
    options = COMMON | GROUPS | {"allowed_sequences": trie, "output_token_logprobs": True}
    output = model.generate(**build_inputs("T5", model), **options)
    assert output.sequences_scores.isinf().sum() == 12
    assert torch.equal(output.token_logprobs != 0, output.beam_indices >= 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"return_dict_in_generate": False}, "needs `return_dict_in_generate=True`"),
        ({"output_token_logprobs": "yes"}, "`output_token_logprobs` must be one of"),
        ({"prompt_lookup_num_tokens": 2}, "assisted decoding"),
    ],
)
def test_invalid_calls_are_rejected(options, message):
    model = build_model("Llama")
    with pytest.raises(UsageError, match=message):
        model.generate(torch.tensor([[4, 5, 4, 5, 4]]), **COMMON | {"output_token_logprobs": True} | options)
