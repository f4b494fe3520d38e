"""`do_sample=True` against exact distributions."""

from collections import Counter
from itertools import permutations, product
from math import exp, sqrt

import torch

from tests.markov import build_markov_model, generate_hypotheses

TABLE = [
    [1, 0, 0, 0, 0],
    [0, 0, 0.6, 0.3, 0.1],
    [0.5, 0, 0.2, 0.2, 0.1],
    [0.2, 0, 0.1, 0.3, 0.4],
    [0.3, 0, 0.4, 0.2, 0.1],
]
FIRST = {2: 0.6, 3: 0.3, 4: 0.1}
SAMPLE_COUNT = 3000


def draw_samples(beams, **options):
    """For each of many inputs, its sequences in the order of their groups."""
    torch.manual_seed(0)
    rows = generate_hypotheses(
        build_markov_model(TABLE),
        [1] * SAMPLE_COUNT,
        num_beams=beams,
        do_sample=True,
        unique_sequences=False,
        **options,
    )
    return [
        tuple(row[0] for row in sorted(rows[i : i + beams], key=lambda row: row[2])) for i in range(0, len(rows), beams)
    ]


def assert_matches_distribution(samples, exact):
    counts = Counter(samples)
    assert abs(sum(exact.values()) - 1) < 1e-9
    assert set(counts) <= set(exact)
    for outcome, p in exact.items():
        assert abs(counts[outcome] - SAMPLE_COUNT * p) <= 4 * sqrt(SAMPLE_COUNT * p * (1 - p))


def test_a_group_of_one_samples_the_model():
    exact = {((a, b),): p * q for a, p in FIRST.items() for b, q in enumerate(TABLE[a]) if q}
    assert_matches_distribution(draw_samples(1, diversity="hamming", max_new_tokens=2), exact)


def test_a_group_samples_without_replacement():
    exact = Counter()
    for a, b in permutations(FIRST, 2):
        exact[frozenset({(a,), (b,)})] += FIRST[a] * FIRST[b] / (1 - FIRST[a])
    assert_matches_distribution(
        map(frozenset, draw_samples(2, num_beam_groups=1, diversity="hamming", max_new_tokens=1)), exact
    )


def test_a_later_group_samples_the_penalised_scores_after_temperature():
    weight = {token: p**0.5 for token, p in FIRST.items()}
    exact = {}
    for a, b in product(FIRST, repeat=2):
        penalised = {token: w * exp(-1.5 * (token == a)) for token, w in weight.items()}
        exact[(a,), (b,)] = weight[a] / sum(weight.values()) * penalised[b] / sum(penalised.values())
    assert_matches_distribution(draw_samples(2, diversity=1.5, max_new_tokens=1, temperature=2.0), exact)


def test_top_p_truncates_distribution():
    exact = {((2,),): 2 / 3, ((3,),): 1 / 3}
    assert_matches_distribution(draw_samples(1, diversity="hamming", max_new_tokens=1, top_p=0.8), exact)


def test_seed_determines_samples():
    def sample(seed):
        torch.manual_seed(seed)
        return generate_hypotheses(build_markov_model(TABLE), [1] * 5, num_beams=4, num_beam_groups=2, do_sample=True)

    assert sample(1) == sample(1) != sample(2)
