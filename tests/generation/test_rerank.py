"""`rerank` and `embedding_fn` through `generate`."""

import functools
import math

import numpy as np
import pytest
import torch
import transformers as hf

import dbs_hf
from dbs_hf.errors import UsageError
from tests import tiny_checkpoints

COMMON = {"max_new_tokens": 6, "return_dict_in_generate": True}
ALL_BEAMS = {"diversity": "auto", "num_beams": 20, "num_return_sequences": 20}


@pytest.fixture(scope="module")
def marian_path(tmp_path_factory):
    return tiny_checkpoints.save_marian(tmp_path_factory.mktemp("marian"))


@pytest.fixture(scope="module")
def tokenizer(marian_path):
    return hf.AutoTokenizer.from_pretrained(marian_path)


@pytest.fixture(scope="module")
def inputs(tokenizer):
    return tokenizer(tiny_checkpoints.SENTENCES[1:4], padding=True, return_tensors="pt")


@pytest.fixture(scope="module")
def generate(marian_path, tokenizer, inputs):
    """Return the output of a call, and each input's texts."""
    model = dbs_hf.enable(hf.AutoModelForSeq2SeqLM.from_pretrained(marian_path), tokenizer)

    def run(**options):
        output = model.generate(**inputs, **COMMON | options)
        return output, np.reshape(tokenizer.batch_decode(output.sequences, skip_special_tokens=True), (3, -1)).tolist()

    return run


def count_letter(input_index, texts):
    return [text.count("aes"[input_index]) for text in texts]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("options", "wide_options"),
    [
        ({}, ALL_BEAMS),
        ({"diversity": "auto"}, ALL_BEAMS),
        ({"num_beams": 6, "num_beam_groups": 3}, {"num_return_sequences": 6}),
        ({"num_beams": 6}, {"num_return_sequences": 6, "diversity": 0, "num_beam_groups": 1}),
    ],
)
def test_function_selects_from_all_searched_hypotheses(generate, options, wide_options, count):
    wide_output, wide_lists = generate(**options | wide_options)
    output, lists = generate(**options, num_return_sequences=count, rerank=count_letter)
    for index, wide in enumerate(wide_lists):
        scores = dict(zip(wide, count_letter(index, wide), strict=True))
        expected = sorted(filter(None, wide), key=lambda text: -scores[text])[:count]  # ties keep the model's order
        assert lists[index] == expected
        assert output.rerank_scores.view(3, -1)[index].tolist() == [scores[text] for text in expected]
        model_scores = wide_output.sequences_scores.view(3, -1)[index, [wide.index(text) for text in expected]]
        torch.testing.assert_close(output.sequences_scores.view(3, -1)[index], model_scores)


def test_reranking_plain_samples_only_sorts_them(generate):
    options = {"do_sample": True, "num_return_sequences": 8, "top_k": 2}
    torch.manual_seed(0)
    _, samples = generate(**options, num_beams=1, diversity=0)
    torch.manual_seed(0)
    output, lists = generate(**options, rerank=count_letter)
    assert list(map(sorted, lists)) == list(map(sorted, samples))
    assert (output.rerank_scores.view(3, -1).diff() <= 0).all()


def test_plain_samples_of_the_search_follow_the_distribution_of_transformers(generate):
    options = {"do_sample": True, "top_p": 0.3, "num_return_sequences": 1500, "max_new_tokens": 3}
    torch.manual_seed(0)
    (_, expected), (_, actual) = generate(**options), generate(**options, num_beams=1, diversity=0)
    for first, second in zip(expected, actual, strict=True):
        assert max(abs(first.count(text) - second.count(text)) for text in {*first, *second}) < 0.06 * 1500


def test_custom_generate_matches_an_enabled_model(generate, marian_path, tokenizer, inputs):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(marian_path)
    search = functools.partial(dbs_hf.diverse_beam_search, tokenizer=tokenizer)
    for options in {"rerank": count_letter}, {"rerank": "consensus", "embedding_fn": embed_length}:
        output = model.generate(**inputs, **COMMON, **options, custom_generate=search)
        expected, _ = generate(**options)
        assert output.sequences.tolist() == expected.sequences.tolist()
        torch.testing.assert_close(output.rerank_scores, expected.rerank_scores)


def test_consensus_equals_the_documented_rule(generate):
    def compute_dice(first, second, order):
        a, b = ({tokens[i : i + order] for i in range(len(tokens) - order + 1)} for tokens in (first, second))
        return 2 * len(a & b) / (len(a) + len(b))

    output, _ = generate(**ALL_BEAMS, rerank="consensus", min_new_tokens=2, sequence_bias=[[[0], 1.0]])
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    assert min(lengths) < max(lengths) == 6
    rows = [tuple(row[1 : 1 + length]) for row, length in zip(output.sequences.tolist(), lengths, strict=True)]
    weights = [math.exp(score * n) ** 0.2 for score, n in zip(output.sequences_scores.tolist(), lengths, strict=True)]
    for index, row in enumerate(rows):
        pool = slice(index // 20 * 20, index // 20 * 20 + 20)
        similarities = [(compute_dice(row, other, 1) + compute_dice(row, other, 2)) / 2 for other in rows[pool]]
        expected = np.average(similarities, weights=weights[pool]) / (2 if len(row) == 6 else 1)
        assert output.rerank_scores[index].item() == pytest.approx(expected, abs=1e-5)
    assert (output.rerank_scores.view(3, -1).diff() <= 0).all()


def embed_length(texts):
    """Three orthogonal meanings, which n-grams cannot tell: the length of the text modulo 3."""
    return np.eye(3)[[len(text) % 3 for text in texts]]


def test_auto_selects_one_text_per_meaning(generate):
    def count_meanings(lists):
        return [len({len(text) % 3 for text in texts}) for texts in lists]

    options = ALL_BEAMS | {"num_return_sequences": 3}
    expected = count_meanings(generate(**ALL_BEAMS)[1])
    assert count_meanings(generate(**options, embedding_fn=embed_length)[1]) == expected
    assert count_meanings(generate(**options)[1]) != expected


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        lambda scores: torch.tensor(scores, dtype=torch.bfloat16, requires_grad=True)[:, None],
        lambda scores: list(torch.tensor(scores)),
    ],
)
def test_scores_may_be_arrays_or_tensors(generate, convert):
    assert generate(rerank=lambda *args: convert(count_letter(*args)))[1] == generate(rerank=count_letter)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rerank": "best"}, "`rerank` must be 'consensus' or a function"),
        ({"rerank": lambda _, texts: [1.0]}, r"one score for each of its \d+ texts, but returned the shape \[1\]"),
        ({"rerank": lambda _, texts: None}, "one score for each"),
        ({"rerank": lambda _, texts: [math.nan] * len(texts)}, "`rerank` returned NaN"),
        ({"rerank": lambda _, texts: [{"score": 1}] * len(texts)}, "`rerank` must return numbers"),
        ({"rerank": count_letter, "tokenizer": None}, "needs a tokenizer"),
        ({"embedding_fn": "a name"}, "`embedding_fn` must be a function"),
        ({"embedding_fn": lambda texts: [1.0] * len(texts)}, "one vector for each"),
        ({"embedding_fn": lambda texts: [[math.inf]] * len(texts)}, "NaN or an infinite value"),
        ({"embedding_fn": embed_length, "num_beams": 4}, "no effect without"),
        ({"embedding_fn": embed_length, "rerank": count_letter}, "no effect beside"),
    ],
)
def test_invalid_options_and_results_are_rejected(generate, options, message):
    with pytest.raises(UsageError, match=message):
        generate(**options, num_return_sequences=2)
