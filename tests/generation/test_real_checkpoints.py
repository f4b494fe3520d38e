"""Real checkpoints, against recorded outputs of Transformers 4.56.2 and against teacher forcing."""

import json
from pathlib import Path

import pytest

from tests.architectures import generate_diverse
from tests.teacher_forcing import assert_true_scores, get_generated_tokens

RECORDED = json.loads(Path(__file__).with_name("old_transformers.json").read_text())


def split_nbest(sequences):
    return [[tuple(row[row != 0].tolist()) for row in rows] for rows in sequences.chunk(len(RECORDED["texts"]))]


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: f"B{case['options']['num_beams']}")
def test_t5_small_matches_transformers_4_56(t5_small, case):
    model, tokenizer = t5_small
    inputs = tokenizer(RECORDED["texts"], return_tensors="pt", padding=True)
    expected = [set(map(tuple, sequences)) for sequences in case["sets"]]
    assert list(map(set, split_nbest(model.generate(**inputs, **case["options"], unique_sequences=False)))) == expected
    for rows, old in zip(split_nbest(model.generate(**inputs, **case["options"])), expected, strict=True):
        assert old <= set(rows)
        assert len(set(rows)) == case["options"]["num_beams"]


def test_duplicates_have_teacher_forced_scores(t5_small):
    model, tokenizer = t5_small
    inputs = dict(tokenizer(["translate English to French: I love you."], return_tensors="pt"))
    output = generate_diverse(model, inputs, num_beams=4, num_beam_groups=4, diversity=0.1, unique_sequences=False)
    assert len({tuple(tokens) for _, tokens in get_generated_tokens(output)}) < 4
    assert_true_scores(model, inputs, output)


def test_backfill_skips_duplicate_texts_with_tokenizer(t5_small):
    model, tokenizer = t5_small
    inputs = dict(tokenizer(["translate English to French: Good morning, my friend."], return_tensors="pt"))
    options = {"num_beams": 4, "num_beam_groups": None, "diversity": "auto", "max_new_tokens": 20}
    for extra, unique_count in ({}, 3), ({"tokenizer": tokenizer}, 4):
        output = generate_diverse(model, inputs, **options, **extra)
        assert len(set(tokenizer.batch_decode(output.sequences, skip_special_tokens=True))) == unique_count
        assert_true_scores(model, inputs, output)


def test_nbest_has_one_sequence_per_group(t5_small):
    model, tokenizer = t5_small
    inputs = dict(tokenizer(RECORDED["texts"][:3], return_tensors="pt", padding=True))
    output = generate_diverse(model, inputs, num_beams=9, num_return_sequences=3, diversity=1, max_new_tokens=30)
    assert output.group_ids.view(3, 3).sort().values.tolist() == [[0, 1, 2]] * 3
    assert_true_scores(model, inputs, output)


def test_distilgpt2_left_padded_scores_match_teacher_forcing(distilgpt2):
    model, tokenizer = distilgpt2
    inputs = dict(tokenizer(["The sea", "It was late in the evening when " * 5], return_tensors="pt", padding=True))
    output = generate_diverse(model, inputs, length_penalty=0.5)
    assert output.decoder == "shared"
    assert_true_scores(model, inputs, output, tolerance=3e-4, length_penalty=0.5)


def test_stop_strings_stop_sequences_independently(distilgpt2):
    model, tokenizer = distilgpt2
    inputs = dict(tokenizer(["My favourite food is", "Hello, I"], return_tensors="pt", padding=True))
    output = generate_diverse(model, inputs, stop_strings=[".", ","], tokenizer=tokenizer, max_new_tokens=14)
    rows = [tokens for _, tokens in get_generated_tokens(output)]
    assert len(set(map(len, rows))) > 1
    for tokens in rows:
        assert not set(".,") & set(tokenizer.decode(tokens[:-1]))
        assert len(tokens) == 14 or set(".,") & set(tokenizer.decode(tokens[-1]))
    assert_true_scores(model, inputs, output, tolerance=3e-4)
    with pytest.raises(ValueError, match=r"`stop_strings`.*`tokenizer="):
        generate_diverse(model, inputs, stop_strings=["."])
