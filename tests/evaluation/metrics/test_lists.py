import math
import random
from statistics import fmean

import pytest
import sacrebleu

from dbs_hf.evaluation.metrics import References, modules, score_lists

PURE_PYTHON = ["bleu", "chrf", "cider", "bleu4", "rouge_l"]


def sample_lists(seed, min_size, max_size, vocabulary=("the", "cat", "sat", "on", "mat")):
    rng = random.Random(seed)
    return [
        [" ".join(rng.choices(vocabulary, k=rng.randint(1, 12))) for _ in range(rng.randint(min_size, max_size))]
        for _ in range(20)
    ]


@pytest.mark.parametrize("k", [1, 3, 50])
@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_oracle_equals_sacrebleu_on_the_best_sentences(metric, k):
    vocabulary = ("Le", "le", "chat,", "dort.", "été")
    candidates, references = sample_lists(0, 1, 6, vocabulary), sample_lists(1, 1, 2, vocabulary)
    sentence_score = getattr(sacrebleu, f"sentence_{metric}")
    oracle_texts = [
        max(texts[:k], key=lambda text: sentence_score(text, reference_texts).score)
        for texts, reference_texts in zip(candidates, references, strict=True)
    ]
    streams = [
        [reference_texts[i] if i < len(reference_texts) else None for reference_texts in references] for i in range(2)
    ]
    corpus = getattr(sacrebleu, metric.upper())()
    statistic = score_lists(candidates, references, [metric], [k])[f"{metric}@{k}"]
    assert statistic.value() == pytest.approx(corpus.corpus_score(oracle_texts, streams).score)
    assert statistic.signature == str(corpus.get_signature())
    subset_score = corpus.corpus_score(oracle_texts[:5], [stream[:5] for stream in streams])
    assert statistic.subset(range(5)).value() == pytest.approx(subset_score.score)


def test_language_selects_the_tokenizer():
    statistic = score_lists([["我们喜欢猫"]], References([["我们喜欢狗"]], "zh"), ["bleu"])["bleu@1"]
    assert statistic.value() == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)


@pytest.mark.parametrize(("metric", "perfect"), list(zip(PURE_PYTHON, [100, 100, 10, 1, 1], strict=True)))
def test_empty_output_scores_zero_and_the_oracle_finds_the_reference(metric, perfect):
    references = References([["a b c d"], ["e f g h"]])
    columns = score_lists([["", "a b c d"], ["", "x", "e f g h"]], references, [metric], [3])
    assert {name: c.value() for name, c in columns.items()} == pytest.approx({f"{metric}@1": 0, f"{metric}@3": perfect})
    scorer = references.scorer(metric)
    assert score_lists([[], []], references, [metric])[f"{metric}@1"].value() == 0
    assert references.scorer(metric) is scorer


def test_texts_are_normalized_to_nfc():
    assert score_lists([["cafe\u0301"]], [["caf\u00e9"]], ["chrf"])["chrf@1"].value() == 100


def test_diversity_matches_worked_example():
    columns = score_lists([["a b c", "a b c", "a b d e"], ["x x"]], None, ["diversity"])
    expected = {
        "distinct_1": (5 / 10 + 1 / 2) / 2,
        "distinct_2": (4 / 10 + 1 / 2) / 2,
        "distinct_3": 3 / 10 / 2,
        "distinct_4": 1 / 10 / 2,
        "unique_share": (2 / 3 + 1) / 2,
        "length": (10 / 3 + 2) / 2,
    }
    assert {name: columns[name].value() for name in expected} == pytest.approx(expected)
    assert math.isnan(columns["self_bleu"].subset([1]).value())


def test_self_bleu_equals_sacrebleu_against_the_others():
    candidates = sample_lists(2, 2, 7)
    expected = fmean(
        fmean(sacrebleu.sentence_bleu(text, texts[:i] + texts[i + 1 :]).score for i, text in enumerate(texts))
        for texts in candidates
    )
    assert score_lists(candidates, None, ["diversity"])["self_bleu"].value() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([["a"]], [["a"]], ["blue"]), "Unknown metric 'blue'"),
        (([["a"]], [["a"], ["b"]], ["bleu"]), "candidates for 1 examples but references for 2"),
        ((["a"], [["a"]], ["bleu"]), "candidates of example 1 must be a list"),
        (([["a"]], [[None]], ["bleu"]), "references of example 1 must be a list"),
        (([["a"], ["b"]], [["a"], [" "]], ["bleu"]), "Example 2 of 2 has no reference"),
        (([], [], ["bleu"]), "no candidates"),
        (([["a"]], None, ["bleu"]), "'bleu' needs references"),
        (([["a"]], [["a"]], ["bleu"], [0]), "at least 1, got 0"),
    ],
)
def test_invalid_input_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        score_lists(*arguments)


@pytest.mark.parametrize("module", [modules.Bleu, modules.Chrf, modules.Cider, modules.Bleu4, modules.RougeL])
def test_evaluate_modules_accumulate_batches(module, tmp_path):
    candidates, references = sample_lists(3, 1, 4), sample_lists(4, 1, 3)
    metric = module(cache_dir=str(tmp_path))
    metric.add_batch(predictions=candidates[:7], references=references[:7])
    metric.add_batch(predictions=candidates[7:], references=references[7:])
    expected = score_lists(candidates, references, [module.metric], [4])
    assert metric.compute(ks=[4]) == {name: column.value() for name, column in expected.items()}


def test_evaluate_modules_take_plain_texts_and_no_references(tmp_path):
    scores = modules.RougeL(cache_dir=str(tmp_path)).compute(predictions=["a b", "c"], references=["a b", "d"])
    assert scores == {"rouge_l@1": 0.5}
    assert modules.Diversity(cache_dir=str(tmp_path)).compute(predictions=[["a", "a"]])["unique_share"] == 0.5


def test_evaluate_modules_take_texts_and_lists_mixed(tmp_path):
    metric = modules.RougeL(cache_dir=str(tmp_path))
    metric.add(prediction="a b", reference=["a b"])
    scores = metric.compute(predictions=["c", ["x", "d e"]], references=[["y", "c"], "d e"], ks=[2])
    assert scores == pytest.approx({"rouge_l@1": 2 / 3, "rouge_l@2": 1})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"predictions": ["a"]}, "references must be a list"),
        ({"predictions": "ab", "references": ["a", "b"]}, "predictions must be a list"),
        ({"predictions": ["a", [1]], "references": ["a", "b"]}, "predictions of example 2"),
        ({"predictions": [], "references": []}, "no predictions"),
    ],
)
def test_evaluate_modules_reject_invalid_input(tmp_path, inputs, message):
    with pytest.raises(ValueError, match=message):
        modules.RougeL(cache_dir=str(tmp_path)).compute(**inputs)
