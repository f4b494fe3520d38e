"""Logits processors and stopping criteria, against HF's beam search and against the plain reference."""

from math import inf, log

import pytest
import torch
import transformers as hf

from tests import reference
from tests.architectures import EOS_TOKEN_ID, assert_same_output, build_inputs, build_model, generate_diverse
from tests.markov import build_markov_model, generate_hypotheses
from tests.teacher_forcing import assert_true_scores, get_generated_tokens, select_input

HF_OPTIONS = [
    {"repetition_penalty": 3.0},
    {"no_repeat_ngram_size": 2},
    {"encoder_no_repeat_ngram_size": 1},
    {"bad_words_ids": [[37], [13]]},
    {"bad_words_ids": [[37], [9, 9], [13, 13]]},
    {"suppress_tokens": list(range(20, 45))},
    {"begin_suppress_tokens": list(range(3, 30))},
    {"forced_bos_token_id": 5, "forced_eos_token_id": EOS_TOKEN_ID},
    {"sequence_bias": [[[EOS_TOKEN_ID], 2.0], [[7, 8], 3.0]], "min_new_tokens": 4},
    {"sequence_bias": [[[EOS_TOKEN_ID], 2.0]], "min_length": 9},
    {"exponential_decay_length_penalty": (2, 1.1)},
    {"suppress_tokens": list(range(20, 40)), "renormalize_logits": True},
    {"watermarking_config": hf.WatermarkingConfig(bias=1.0)},
]


@pytest.mark.parametrize("options", HF_OPTIONS, ids=lambda options: "+".join(options))
@pytest.mark.parametrize("name", ["BART", "Llama"])
def test_processor_with_one_group_matches_hf_beam_search(name, options):
    model = build_model(name)
    inputs = build_inputs(name, model)
    options = options | {"num_beams": 4, "early_stopping": "never", "output_scores": True}
    expected = generate_diverse(model, inputs, **options, num_beam_groups=1)
    assert not hasattr(expected, "group_ids")
    output = generate_diverse(model, inputs, **options, num_beam_groups=1, diversity="hamming")
    assert get_generated_tokens(output) == get_generated_tokens(expected)
    torch.testing.assert_close(output.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [*HF_OPTIONS, {"encoder_repetition_penalty": 2.0}], ids=lambda options: "+".join(options)
)
def test_staggered_processor_output_matches_unbatched_output(options):
    model = build_model("BART")
    inputs = build_inputs("BART", model)
    inputs["input_ids"][inputs["attention_mask"] == 0] = 4
    del inputs["attention_mask"]
    output = generate_diverse(model, inputs, **options, group_schedule="staggered")
    assert output.schedule == "staggered"
    assert get_generated_tokens(output) == [
        row
        for i in range(3)
        for row in get_generated_tokens(generate_diverse(model, select_input(inputs, i), **options))
    ]


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 10.0}, {"renormalize_logits": True, "suppress_tokens": [3]}]
)
def test_the_diversity_penalty_applies_last_and_unchanged(options):
    table = torch.rand(7, 7, generator=torch.Generator().manual_seed(3)).mul(3).softmax(1)

    def next_scores(tokens):
        scores = table[(1, *tokens)[-1]].log()
        scores[list({1, *tokens})] *= options.get("repetition_penalty", 1)
        scores[options.get("suppress_tokens", [])] = -inf
        return (scores.log_softmax(0) if "renormalize_logits" in options else scores).tolist()

    lists = reference.search_groups(next_scores, [2, 2, 2], lambda tokens: tokens[-1] == 0, 4, strength=0.4)
    rows = generate_hypotheses(
        build_markov_model(table), 1, num_beams=6, num_beam_groups=3, diversity=0.4, unique_sequences=False, **options
    )
    expected = {(group, tokens): score for group, found in enumerate(lists) for tokens, score in found.items()}
    assert {(group, tokens): score for tokens, score, group in rows} == pytest.approx(expected, abs=1e-5)


def test_custom_processor_receives_hf_layout():
    class PerInputTokens(hf.LogitsProcessor):
        """Input i may use tokens 10i + 3 to 10i + 9, and input 0 must end at its second."""

        def __call__(self, input_ids, scores):
            assert len(input_ids) == len(scores) == 15
            mask = torch.full_like(scores, -inf).view(3, 5, -1)
            for index in range(3):
                mask[index, :, 10 * index + 3 : 10 * index + 10] = 0
            if input_ids.shape[1] == 2:
                mask[0] = torch.where(torch.arange(40) == EOS_TOKEN_ID, 0, -inf)
            return scores + mask.flatten(0, 1)

    model = build_model("T5")
    inputs = build_inputs("T5", model)
    output = generate_diverse(model, inputs, logits_processor=[PerInputTokens()], group_schedule="staggered")
    for row, (_, tokens) in enumerate(get_generated_tokens(output)):
        assert {token // 10 for token in tokens} == {row // 5}
        assert len(tokens) == (2 if row < 5 else 8)
    assert_true_scores(model, inputs, output)


@pytest.mark.parametrize(
    "predicate", [lambda ids: ids[:, -1] == 3, lambda ids: ids[0, -1].item() == 3], ids=["rows", "one bool"]
)
def test_criterion_stops_each_sequence_without_appending_eos(predicate):
    class AfterThree(hf.StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return predicate(input_ids)

    model = build_markov_model([[1, 0, 0, 0], [0, 0, 0.7, 0.3], [0.1, 0, 0.1, 0.8], [0, 0, 1, 0]])
    rows = generate_hypotheses(model, 1, num_beams=2, diversity=2, stopping_criteria=[AfterThree()])
    assert rows == [((2, 3), pytest.approx(log(0.7 * 0.8) / 2), 0), ((3,), pytest.approx(log(0.3)), 1)]


def test_per_input_criterion_may_stop_all_candidates():
    class Lengths(hf.StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return (input_ids.shape[1] > torch.tensor([4, 2, 6])).repeat_interleave(len(input_ids) // 3)

    model = build_model("T5")
    inputs = build_inputs("T5", model)
    output = generate_diverse(model, inputs, stopping_criteria=[Lengths()], suppress_tokens=[EOS_TOKEN_ID])
    assert [len(tokens) for _, tokens in get_generated_tokens(output)] == [4] * 5 + [2] * 5 + [6] * 5
    assert_true_scores(model, inputs, output)


def test_max_time_ends_the_search_like_a_length_limit():
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)
    assert_same_output(
        generate_diverse(model, inputs, max_time=1e-9, group_schedule="staggered"),
        generate_diverse(model, inputs, max_new_tokens=1),
    )
