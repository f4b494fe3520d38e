"""`allowed_sequences` and prefix functions."""

import copy

import numpy as np
import pytest
import torch

import dbs_hf
from dbs_hf import Trie
from tests.architectures import EOS_TOKEN_ID, assert_same_output, build_inputs, build_model, generate_diverse
from tests.markov import build_markov_model, generate_hypotheses
from tests.teacher_forcing import assert_true_scores, get_generated_tokens

CALLABLE = {"custom_generate": dbs_hf.diverse_beam_search}


def sample_sequences(seed, size=30):
    rng = np.random.default_rng(seed)
    return [(*rng.integers(3, 9, rng.integers(1, 5)).tolist(), EOS_TOKEN_ID) for _ in range(size)]


def build_prefix_function(allowed_per_input, start, fallback=()):
    def allowed(index, input_ids):
        prefix = tuple(input_ids[start:].tolist())
        found = {
            s[len(prefix)] for s in allowed_per_input[index] if s[: len(prefix)] == prefix and len(s) > len(prefix)
        }
        assert found or fallback, "called on a dead prefix"
        return sorted(found) or fallback

    return allowed


@pytest.mark.parametrize("mode", [{}, {"group_schedule": "staggered"}, {"do_sample": True}, CALLABLE], ids="-".join)
@pytest.mark.parametrize("as_trie", [False, True])
def test_each_input_follows_its_constraint(mode, as_trie):
    model = build_model("T5", enabled=mode is not CALLABLE)
    valid = [
        {(5, 6, EOS_TOKEN_ID), (5, 7, 8, EOS_TOKEN_ID), (9, EOS_TOKEN_ID)},
        {(a, b, EOS_TOKEN_ID) for a in (10, 11, 12) for b in (13, 14, 15)},
    ]
    valid.append({(EOS_TOKEN_ID,)})
    constraint = {"prefix_allowed_tokens_fn": build_prefix_function(valid, 1)}
    constraint = {"allowed_sequences": [Trie(sequences) for sequences in valid]} if as_trie else constraint
    output = generate_diverse(model, build_inputs("T5", model), **constraint, **mode)
    rows = [tuple(tokens) for _, tokens in get_generated_tokens(output)]
    assert set(rows[:3]) == valid[0]
    assert len(set(rows[5:10]) & valid[1]) == 5
    assert rows[10] == (EOS_TOKEN_ID,)
    assert output.sequences_scores.isinf().tolist() == [False] * 3 + [True] * 2 + [False] * 6 + [True] * 4
    assert not output.sequences[output.sequences_scores.isinf()].any()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_new_tokens": 3},
        {"forced_eos_token_id": EOS_TOKEN_ID, "max_new_tokens": 3},
        {"repetition_penalty": 2.0},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "start", "mode"),
    [("T5", 1, {}), ("Llama", 6, {}), ("BLIP", 1, {}), ("Whisper", 1, {}), ("T5", 1, CALLABLE), ("Llama", 6, CALLABLE)],
)
def test_trie_matches_equivalent_prefix_function(name, start, mode, options):
    model = build_model(name, enabled=not mode)
    inputs = build_inputs(name, model)
    expected = generate_diverse(
        model,
        inputs,
        prefix_allowed_tokens_fn=build_prefix_function([sample_sequences(0)] * 3, start),
        **options,
        **mode,
    )
    assert_same_output(
        generate_diverse(model, inputs, allowed_sequences=Trie(sample_sequences(0)), **options, **mode), expected
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 2, "do_sample": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(("name", "start"), [("T5", 1), ("Llama", 6), ("BLIP", 1)])
def test_trie_without_diversity_matches_hf_prefix_function(name, start, options):
    model = build_model(name)
    inputs, allowed_per_input = (
        build_inputs(name, model) | {"max_new_tokens": 8},
        [sample_sequences(seed) for seed in range(3)],
    )
    torch.manual_seed(0)
    expected = model.generate(
        **inputs, **options, prefix_allowed_tokens_fn=build_prefix_function(allowed_per_input, start, [EOS_TOKEN_ID])
    )
    torch.manual_seed(0)
    assert model.generate(**inputs, **options, allowed_sequences=list(map(Trie, allowed_per_input))).equal(expected)


def test_default_max_length_does_not_truncate_allowed_sequences():
    model = build_model("T5")
    inputs, sequences = build_inputs("T5", model), [[token] * 30 + [EOS_TOKEN_ID] for token in (4, 5)]
    output = generate_diverse(
        model, inputs, num_beams=2, num_beam_groups=2, max_new_tokens=None, allowed_sequences=Trie(sequences)
    )
    assert sorted(tokens for _, tokens in get_generated_tokens(output)[:2]) == sequences
    assert_true_scores(model, inputs, output)

    model, options = build_model("T5", enabled=False), CALLABLE | {"allowed_sequences": Trie(sequences), "num_beams": 2}
    with pytest.raises(ValueError, match=r"`allowed_sequences`.* 31 tokens.*`max_new_tokens`"):
        generate_diverse(model, inputs, **options, num_beam_groups=2, max_new_tokens=None)
    assert_same_output(generate_diverse(model, inputs, **options, num_beam_groups=2, max_new_tokens=31), output)


def test_fixed_length_sequences_need_no_eos_token():
    model = build_model("T5")
    inputs, ids = build_inputs("T5", model), [[a, b] for a in (4, 5, 6) for b in (7, 8)]
    output = generate_diverse(model, inputs, allowed_sequences=Trie(ids), max_new_tokens=2)
    assert all(tokens in ids for _, tokens in get_generated_tokens(output))
    with pytest.raises(ValueError, match="a sequence of 2 tokens whose last, 7, is not an EOS token"):
        generate_diverse(model, inputs, allowed_sequences=Trie(ids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_sequences": [[4, EOS_TOKEN_ID]]}, "must be a dbs_hf.Trie"),
        ({"allowed_sequences": []}, "must be a dbs_hf.Trie"),
        ({"allowed_sequences": [Trie([[4, EOS_TOKEN_ID]])] * 2}, "one Trie for each input, but has 2"),
        ({"allowed_sequences": [Trie([[4, EOS_TOKEN_ID]])] * 4}, "one Trie for each input, but has 4"),
        ({"allowed_sequences": [Trie([[EOS_TOKEN_ID]]), Trie([]), Trie([[EOS_TOKEN_ID]])]}, "nothing for input 1"),
        ({"allowed_sequences": Trie([[EOS_TOKEN_ID]]), "prefix_allowed_tokens_fn": print}, "not both"),
    ],
)
@pytest.mark.parametrize("search", [{}, {"num_beams": 2}, {"num_beam_groups": 2}], ids=str)
def test_invalid_allowed_sequences_raise(search, options, message):
    model = build_model("T5")
    with pytest.raises(ValueError, match=message):
        model.generate(**build_inputs("T5", model), max_new_tokens=5, **search, **options)


@pytest.mark.parametrize(
    "options",
    [{"allowed_sequences": Trie([[4, 40, EOS_TOKEN_ID]])}, {"prefix_allowed_tokens_fn": lambda *row: [4, 40]}],
)
def test_out_of_vocabulary_token_raises(options):
    model = build_model("T5")
    with pytest.raises(ValueError, match="the token 40, but the model has 40 tokens"):
        generate_diverse(model, build_inputs("T5", model), **options)


@pytest.mark.parametrize("search", [{"num_beam_groups": 3}, {"diversity": "auto", "group_schedule": "staggered"}, {}])
def test_constraint_overrides_min_length(t5_small, search):
    model, tokenizer = t5_small
    cities = ["Berlin", "London", "Paris"]
    inputs = tokenizer("translate English to French: the capital", return_tensors="pt")
    trie = Trie(tokenizer(cities).input_ids)
    rows = model.generate(
        **inputs, **search, num_beams=3, num_return_sequences=3, min_length=10, max_length=20, allowed_sequences=trie
    )
    assert sorted(tokenizer.batch_decode(rows, skip_special_tokens=True)) == cities


def test_constraint_unmasks_token_only_if_all_allowed_tokens_are_masked():
    model = build_markov_model([[1, 0, 0, 0], [0, 0, 0.5, 0.5], [1, 0, 0, 0], [0, 0, 1, 0]])  # no sequence ends after 3
    options = {"num_beams": 2, "diversity": 1.0, "num_return_sequences": 1, "length_penalty": 0.0}
    half = pytest.approx(np.log(0.5))
    assert generate_hypotheses(model, 1, allowed_sequences=Trie([[3, 0]]), **options) == [((3, 0), half, 0)]
    rows = generate_hypotheses(
        model, 1, allowed_sequences=Trie([[3, 0], [2, 0]]), **options | {"num_return_sequences": 2}
    )
    assert [row[:2] for row in rows] == [((2, 0), half), ((), -np.inf)]


STORED_OPTIONS = [
    {"min_length": 56, "max_length": 142},
    {"min_new_tokens": 5, "max_new_tokens": 6},
    {"no_repeat_ngram_size": 1, "encoder_no_repeat_ngram_size": 1},
    {"forced_bos_token_id": 9, "forced_eos_token_id": EOS_TOKEN_ID, "max_length": 3},
    {"bad_words_ids": [[6]], "suppress_tokens": [7], "begin_suppress_tokens": [5]},
]


@pytest.mark.parametrize("stored", STORED_OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("search", [{}, {"num_beams": 4}, {"num_beams": 4, "diversity": 0.5}], ids=str)
@pytest.mark.parametrize("passes_config", [False, True])
def test_trie_overrides_stored_options(stored, search, passes_config):
    model = build_model("T5")
    sequences = [[5, EOS_TOKEN_ID], [5, 5, 6, EOS_TOKEN_ID], [7, 7, 7, 7, 7, 7, EOS_TOKEN_ID], [8, EOS_TOKEN_ID]]
    options = search | {"num_return_sequences": search.get("num_beams", 1), "allowed_sequences": Trie(sequences)}
    expected = model.generate(**build_inputs("T5", model), **options)
    model.generation_config.update(**stored)
    options |= {"generation_config": copy.deepcopy(model.generation_config)} if passes_config else {}
    assert model.generate(**build_inputs("T5", model), **options).equal(expected)


def test_trie_overrides_stored_options_through_callable():
    model = build_model("T5", enabled=False)
    inputs, options = build_inputs("T5", model), CALLABLE | {"allowed_sequences": Trie(sample_sequences(0))}
    expected = generate_diverse(model, inputs, **options)
    model.generation_config.update(min_length=56, no_repeat_ngram_size=1, forced_bos_token_id=20)
    assert_same_output(generate_diverse(model, inputs, **options), expected)


def test_callers_option_removes_trie_entries():
    model = build_model("T5")
    trie = Trie([[5, 5, EOS_TOKEN_ID], [5, 6, EOS_TOKEN_ID]])
    output = generate_diverse(model, build_inputs("T5", model), allowed_sequences=trie, no_repeat_ngram_size=1)
    assert [tokens for _, tokens in get_generated_tokens(output) if tokens] == [[5, 6, EOS_TOKEN_ID]] * 3


def test_renormalization_drops_beam_without_allowed_token():
    allowed = {(): [5, 6], (5,): [], (6,): [EOS_TOKEN_ID]}
    model = build_model("T5")
    output = generate_diverse(
        model,
        build_inputs("T5", model),
        prefix_allowed_tokens_fn=lambda index, input_ids: allowed[tuple(input_ids[1:].tolist())],
        renormalize_logits=True,
    )
    assert [tokens for _, tokens in get_generated_tokens(output) if tokens] == [[6, EOS_TOKEN_ID]] * 3
