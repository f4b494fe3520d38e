"""CIDEr-D, ROUGE-L and BLEU-4 against pycocoevalcap, the scorer behind published figures, on synthetic captions.

The captions are plain lower-case words, on which its Java tokenizer and ours agree.
"""

import random

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from dbs_hf.evaluation.metrics import score_lists

WORDS = ["a", "the", "dog", "cat", "red", "runs", "on", "sofa", "grass", "two", "kite", "bus"]


@pytest.fixture(params=range(3))
def captions(request):
    """40 images. Their captions are variants of one sentence, so that long n-grams match and words repeat."""
    rng = random.Random(request.param)

    def sample_variants(words, count):
        slices = (words[rng.randrange(3) :][: rng.randint(1, 20)] for _ in range(count))
        return [" ".join(rng.choice(WORDS) if rng.random() < 0.2 else word for word in part) for part in slices]

    sentences = [rng.choices(WORDS, k=rng.randint(4, 20)) for _ in range(40)]
    return [sample_variants(words, 3) for words in sentences], [
        sample_variants(words, rng.randint(1, 6)) for words in sentences
    ]


@pytest.mark.parametrize(("metric", "scorer"), [("cider", Cider), ("rouge_l", Rouge)])
def test_image_and_oracle_scores_match_pycocoevalcap(captions, metric, scorer):
    lists, references = captions
    by_rank = [
        scorer().compute_score(dict(enumerate(references)), {n: [texts[rank]] for n, texts in enumerate(lists)})[1]
        for rank in range(3)
    ]
    actual = score_lists(lists, references, [metric], [3])
    assert actual[f"{metric}@1"].rows[:, 0] == pytest.approx(by_rank[0])
    assert actual[f"{metric}@3"].value() == pytest.approx(sum(map(max, *by_rank, strict=True)) / len(lists))


def test_corpus_bleu4_matches_pycocoevalcap(captions):
    lists, references = captions
    expected, _ = Bleu(4).compute_score(dict(enumerate(references)), {n: texts[:1] for n, texts in enumerate(lists)})
    assert score_lists(lists, references, ["bleu4"])["bleu4@1"].value() == pytest.approx(expected[3], abs=1e-6)
