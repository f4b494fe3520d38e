"""`hotwords`: the bonus ranks the hypotheses, and is absent from what the call reports."""

import pytest
import torch

from dbs_hf.constraints import CallConstraints
from tests.architectures import EOS_TOKEN_ID, assert_same_output, build_inputs, build_model, generate_diverse
from tests.constraints.tiny_tokenizer import build_tokenizer, decode_lists
from tests.teacher_forcing import assert_true_scores

TOKENIZER = build_tokenizer()


@pytest.mark.parametrize(
    ("pieces", "token_count"),
    [
        ("▁a ▁b ▁c", 3),
        ("▁a ▁b ▁d", 0),  # a failed match returns its bonus
        ("▁a ▁b ▁c e", 0),  # so does a hotword inside a longer word
        ("▁a ▁a ▁b ▁c .", 3),
        ("▁a ▁b ▁c ▁a ▁b ▁c", 3),  # a repetition earns nothing
        ("▁a ▁b ▁e", 2),  # the match continues in another hotword
        ("▁a ▁b ▁c ▁d", 4),  # an overlap counts once
        ("▁1 ▁1 ▁de ▁b", 1),
    ],
)
def test_bonus_counts_tokens_of_complete_hotwords(pieces, token_count):
    values = {"hotwords": ["a b c", "b e", "c d", "1", "1 1 de a"], "hotword_bias": 1.5}
    constraints = CallConstraints(values, TOKENIZER, starts_text=True).start_search(
        torch.zeros(1, 1), [EOS_TOKEN_ID], 20, True
    )
    token_ids = (*TOKENIZER.convert_tokens_to_ids(pieces.split()), EOS_TOKEN_ID)
    assert constraints.config_fields["compute_bonus"](0, token_ids) == 1.5 * token_count


@pytest.mark.parametrize("search", [{}, {"num_beam_groups": 1}, {"required_phrases": ["ba"]}], ids=str)
@pytest.mark.parametrize("name", ["T5", "Llama", "Whisper"])
def test_hotwords_are_favoured_per_input_and_scores_hold_no_bonus(name, search):
    model, hotwords = build_model(name), [["de ca", "a a b"], ["abc 1", "1 e"], ["c-d"]]
    inputs, options = build_inputs(name, model), {"tokenizer": TOKENIZER, "output_token_logprobs": True} | search
    output = generate_diverse(model, inputs, hotwords=hotwords, hotword_bias=8, **options, max_new_tokens=10)
    assert all(
        any(word in texts[0] for word in words)
        for words, texts in zip(hotwords, decode_lists(TOKENIZER, output, 3), strict=True)
    )
    assert_true_scores(model, inputs, output)
    lengths = (output.beam_indices >= 0).sum(1)
    torch.testing.assert_close(output.token_logprobs.sum(1) / lengths, output.sequences_scores, atol=1e-4, rtol=0)


def test_repeated_hotword_gets_no_bias(t5_small):
    model, tokenizer = t5_small
    inputs = tokenizer("translate English to French: The house is big.", return_tensors="pt")
    options = {"tokenizer": tokenizer, "hotwords": ["demeure"], "hotword_bias": 8, "max_new_tokens": 10}
    output = generate_diverse(model, inputs, **options, num_beams=2, num_beam_groups=2)
    assert [text.count("demeure") for text in decode_lists(tokenizer, output, 1)[0]] == [1, 1]
    assert_true_scores(model, inputs, output)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"hotwords": [["a"], ["b"], []]}, "`hotwords` with an entry per input"), ({"regex": "a"}, "`regex`")],
)
def test_long_audio_rejects_constraints_that_segments_would_break(options, message):
    model = build_model("Whisper")
    features = build_inputs("Whisper", model)["input_features"].repeat(1, 1, 2)
    with pytest.raises(ValueError, match=f"{message} cannot be used for Whisper with audio longer"):
        model.generate(features, tokenizer=TOKENIZER, **options)


def test_step_scores_hold_no_bonus():
    model = build_model("T5")
    options = {"tokenizer": TOKENIZER, "hotwords": ["de ca"], "hotword_bias": 5, "output_scores": True}
    output = generate_diverse(model, build_inputs("T5", model), **options)
    torch.testing.assert_close(torch.stack(output.scores).logsumexp(-1).abs().max(), torch.tensor(0.0))


def test_zero_bias_changes_nothing():
    model = build_model("T5")
    inputs = build_inputs("T5", model) | {"tokenizer": TOKENIZER}
    assert_same_output(
        generate_diverse(model, inputs, hotwords=["ab"], hotword_bias=0), generate_diverse(model, inputs)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hotwords": "ab"}, "`hotwords` must be a list of strings"),
        ({"hotwords": ["xy"]}, "`hotwords` holds 'xy'"),
        ({"hotwords": ["ab"], "hotword_bias": float("nan")}, "`hotword_bias` must be a finite number"),
    ],
)
def test_invalid_hotwords_raise(options, message):
    model = build_model("T5")
    with pytest.raises(ValueError, match=message):
        generate_diverse(model, build_inputs("T5", model), tokenizer=TOKENIZER, **options)
