import math
import random

import pytest

from dbs_hf.evaluation.metrics import score_lists
from dbs_hf.evaluation.metrics.rouge import compute_lcs_lengths
from dbs_hf.evaluation.metrics.words import tokenize_words


def score_top1(metric, candidates, references):
    return score_lists([[text] for text in candidates], references, [metric])[f"{metric}@1"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A Dog, running.\n", "a dog running"),
        ("The man's dogs' toys aren’t here!", "the man 's dogs toys are n't here"),
        ('a "black-and-white" photo -- 3.5 m, 1,000 ft...', "a black-and-white photo 3.5 m 1,000 ft"),
        ("St. Louis (U.S.) at 5 o'clock & later", "st. louis -lrb- u.s. -rrb- at 5 o'clock & later"),
        ("Un élève cannot", "un élève can not"),
        ("हिंदी भाषा", "हिंदी भाषा"),
        (" . ", ""),
    ],
)
def test_tokenizer_follows_ptb_rules(text, expected):
    assert tokenize_words(text) == expected.split()


def test_cider_matches_worked_example():
    # "a" is in both documents and weighs nothing. Every other n-gram weighs log 2.
    statistic = score_top1("cider", ["a red bus", "cat cat"], [["a red car"], ["a cat", "a big dog"]])
    assert statistic.subset([0]).value() == pytest.approx(10 * (1 / 2 + 1 / 2) / 4)
    # The repeated word is clipped to one: a unigram cosine of 1/2, with one of two references.
    assert statistic.subset([1]).value() == pytest.approx(10 * (1 / 2) / 4 / 2)


def test_cider_penalises_length():
    statistic = score_top1("cider", ["dog", "w x y z"], [["dog dog dog dog"], ["w x y z"]])
    assert statistic.subset([0]).value() == pytest.approx(10 / 4 * math.exp(-9 / 72))
    assert statistic.subset([1]).value() == pytest.approx(10)


def test_cider_warns_that_one_example_scores_zero():
    with pytest.warns(UserWarning, match="one example"):
        assert score_top1("cider", ["a dog"], [["a dog"]]).value() == 0


def test_bleu4_matches_worked_example():
    # References of 4 and 6 words are equally close to 5; the shorter counts. Then 4 + 8 against 5 + 4 words.
    statistic = score_top1("bleu4", ["A b c d x.", "p q r s"], [["a b c d e f", "a b c y"], ["p q r s t u v w"]])
    assert statistic.value() == pytest.approx((8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25 * math.exp(1 - 12 / 9))


def test_rouge_l_takes_precision_and_recall_from_different_references():
    precision, recall = 3 / 4, 1
    expected = 2.44 * precision * recall / (recall + 1.44 * precision)
    assert score_top1("rouge_l", ["a b c d"], [["a x b x c x", "d", "..."]]).value() == pytest.approx(expected)


def test_lcs_matches_dynamic_programming():
    rng = random.Random(0)
    for _ in range(100):
        first, second = (rng.choices("abcd", k=rng.randrange(80)) for _ in range(2))
        table = [[0] * (len(second) + 1) for _ in range(len(first) + 1)]
        for i, a in enumerate(first):
            for j, b in enumerate(second):
                table[i + 1][j + 1] = table[i][j] + 1 if a == b else max(table[i][j + 1], table[i + 1][j])
        assert compute_lcs_lengths(first, [second]) == [table[-1][-1]]
