"""The tokenizer that `enable` stores, the decoded text of a sequence, and `unique_by`."""

import copy
import functools
import pickle

import pytest
import transformers as hf
from tokenizers import Tokenizer, decoders, models

import dbs_hf
from dbs_hf.generation.texts import build_decode_function
from tests.architectures import (
    EOS_TOKEN_ID,
    VOCAB_SIZE,
    assert_same_output,
    build_inputs,
    build_model,
    generate_diverse,
)
from tests.teacher_forcing import get_generated_tokens


def build_tokenizer(pieces):
    """A tokenizer that joins `pieces`, which come after the pad, BOS and EOS tokens."""
    backend = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(["<pad>", "<s>", "</s>", *pieces])}))
    backend.decoder = decoders.Fuse()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def build_ambiguous_tokenizer():
    """Token 3 + n is n + 1 a's, so that many sequences decode to one text."""
    return build_tokenizer(["a" * (n + 1) for n in range(VOCAB_SIZE - 3)])


def count_unique(output, key):
    keys = [key(tokens) for _, tokens in get_generated_tokens(output)]
    return [len(set(keys[start : start + 8])) for start in range(0, len(keys), 8)]


SEARCH = {"num_beams": 8, "num_beam_groups": 4, "max_new_tokens": 4, "suppress_tokens": list(range(8, VOCAB_SIZE))}


@pytest.mark.parametrize("clone", [dbs_hf.enable, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("name", ["T5", "Llama", "BLIP"])
def test_stored_tokenizer_deduplicates_texts(name, clone):
    tokenizer = build_ambiguous_tokenizer()
    model = clone(dbs_hf.enable(build_model(name, enabled=False), tokenizer))
    inputs = build_inputs(name, model)

    def decode_text(tokens):
        return tokenizer.decode(tokens, skip_special_tokens=True)

    output, without = (
        generate_diverse(model, inputs, **SEARCH),
        generate_diverse(model, inputs, **SEARCH, tokenizer=None),
    )
    assert count_unique(output, decode_text) == [8] * 3 and output.sequences_scores.isfinite().all()
    assert min(count_unique(without, decode_text)) < 8
    assert_same_output(output, generate_diverse(build_model(name), inputs, **SEARCH, tokenizer=tokenizer))
    assert_same_output(without, generate_diverse(build_model(name), inputs, **SEARCH))


def test_custom_generate_uses_bound_tokenizer():
    model, tokenizer = build_model("T5", enabled=False), build_ambiguous_tokenizer()
    inputs = build_inputs("T5", model)
    search = functools.partial(dbs_hf.diverse_beam_search, tokenizer=tokenizer)
    for options in SEARCH, SEARCH | {"unique_by": lambda text: len(text) // 2}:
        expected = generate_diverse(build_model("T5"), inputs, **options, tokenizer=tokenizer)
        assert_same_output(generate_diverse(model, inputs, **options, custom_generate=search), expected)
        assert get_generated_tokens(expected) != get_generated_tokens(
            generate_diverse(build_model("T5"), inputs, **SEARCH)
        )


def test_stored_tokenizer_does_not_change_saved_files(tmp_path):
    for directory, tokenizer in ("with", build_ambiguous_tokenizer()), ("without", None):
        dbs_hf.enable(build_model("T5"), tokenizer, plain_beams=bool(tokenizer)).save_pretrained(tmp_path / directory)
    files = [{path.name: path.read_bytes() for path in (tmp_path / f).iterdir()} for f in ("with", "without")]
    assert files[0] == files[1]


def test_enable_uses_pipeline_tokenizer(distilgpt2):
    model, tokenizer = distilgpt2
    pipeline = dbs_hf.enable(hf.pipeline("text-generation", model=copy.copy(model), tokenizer=tokenizer))
    options = {"num_beam_groups": 4, "num_return_sequences": 4, "max_new_tokens": 2, "do_sample": False}
    rows = pipeline("The sea", return_full_text=False, unique_by=len, **options)
    assert len({len(row["generated_text"]) for row in rows}) == 4


def test_decode_keeps_added_special_tokens():
    tokenizer = build_tokenizer([])
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<item_{n}>" for n in range(3, VOCAB_SIZE)]})
    assert build_decode_function(tokenizer)([1, 7, 0, 9, EOS_TOKEN_ID]) == "<item_7><item_9>"
    model = build_model("T5")
    inputs, options = build_inputs("T5", model), {"suppress_tokens": [0, 1]}
    assert_same_output(
        generate_diverse(model, inputs, **options, tokenizer=tokenizer), generate_diverse(model, inputs, **options)
    )


def test_decode_skips_eos_token_only_if_special():
    tokenizer = build_tokenizer(["a", "."])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end_of_turn>"]})
    assert build_decode_function(tokenizer, [4, 5])([3, 4, 5]) == "a."


def test_decode_keeps_whitespace_eos_token(t5_small):
    tokenizer = t5_small[1]
    tokens = tokenizer.convert_tokens_to_ids(["▁the", "▁", "a"])
    assert build_decode_function(tokenizer, [tokens[1]])(tokens) == "the a"


@pytest.mark.parametrize("groups", [4, None])
def test_unique_by_keys_are_distinct(groups):
    model = dbs_hf.enable(build_model("Llama"), build_ambiguous_tokenizer())
    options = SEARCH | {"num_beam_groups": groups, "suppress_tokens": None}
    output = generate_diverse(model, build_inputs("Llama", model), **options, unique_by=lambda text: len(text) // 5)
    assert count_unique(output, lambda tokens: sum(max(token - 2, 0) for token in tokens) // 5) == [8] * 3
    assert output.sequences_scores.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unique_by": "lower"}, "`unique_by` must be a function"),
        ({"tokenizer": None}, "`unique_by` needs a tokenizer"),
        ({"unique_sequences": False}, "`unique_by` cannot be used with `unique_sequences=False`"),
    ],
)
def test_invalid_unique_by_raises(options, message):
    model = dbs_hf.enable(build_model("T5"), build_ambiguous_tokenizer())
    with pytest.raises(ValueError, match=message):
        generate_diverse(model, build_inputs("T5", model), **{"unique_by": str.lower} | options)


def test_stop_strings_use_stored_tokenizer(distilgpt2):
    model, tokenizer = distilgpt2
    inputs, options = dict(tokenizer(["Hello, I"], return_tensors="pt")), {"stop_strings": [" to"], "max_new_tokens": 4}
    expected = generate_diverse(model, inputs, **options, tokenizer=tokenizer)
    assert_same_output(generate_diverse(dbs_hf.enable(copy.copy(model), tokenizer), inputs, **options), expected)


def test_decode_keeps_unknown_tokens(t5_small):
    tokenizer = t5_small[1]
    assert build_decode_function(tokenizer)(tokenizer.encode("São Paulo")) == "S<unk>o Paulo"


@pytest.mark.parametrize("blank_tokens", [[], [3, 3], [4, 3, 4]], ids=["empty", "spaces", "unknown"])
@pytest.mark.parametrize("rerank", [None, lambda index, texts: [-text.count("a") for text in texts]])
def test_blank_text_ranks_last_whatever_its_score(blank_tokens, rerank):
    tokenizer = build_tokenizer([" ", "<unk>", *("a" * length for length in range(1, VOCAB_SIZE - 4))])
    tokenizer.unk_token = "<unk>"
    model, blank = dbs_hf.enable(build_model("T5"), tokenizer), [*blank_tokens, EOS_TOKEN_ID]
    trie = dbs_hf.Trie([blank, [5, EOS_TOKEN_ID], [6, EOS_TOKEN_ID]])
    options = {"num_beams": 3, "allowed_sequences": trie, "sequence_bias": [[[5], -50.0], [[6], -50.0]]}
    output = generate_diverse(model, build_inputs("T5", model), **options, rerank=rerank)
    assert output.sequences_scores.view(3, 3).argmax(1).tolist() == [2] * 3
    assert output.sequences[2::3, 1 : len(blank) + 1].tolist() == [blank] * 3
