"""What "auto" adds to the search: its beam width, its late groups and its output selection."""

import tracemalloc
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dbs_hf
from dbs_hf.search import SearchConfig
from dbs_hf.search.coverage import get_auto_num_beams, select_for_coverage
from dbs_hf.search.similarity import MAX_COMPARED_COUNT
from tests import reference
from tests.markov import build_markov_model, generate_hypotheses
from tests.search.random_models import RandomLanguageModel, seeded


class ScoredTokens(NamedTuple):
    tokens: tuple
    log_probability: float


def compute_reference_gains(rows, selected):
    """What each row would add to `selected`, by the rule as docs/auto.md states it."""

    def get_ngrams(row, n):
        return [row.tokens[start : start + n] for start in range(len(row.tokens) - n + 1)]

    def compute_similarity(first, second):
        pairs = [(set(get_ngrams(first, n)), set(get_ngrams(second, n))) for n in (1, 2, 3, 4)]
        return fmean(2 * len(a & b) / (len(a) + len(b)) for a, b in pairs if a or b)

    def get_max_similarity(row, others):
        return max((compute_similarity(row, other) for other in others), default=0)

    def compute_coverage(others):
        return sum(get_max_similarity(row, others) * (1 - row.log_probability) ** -2.5 for row in rows)

    def get_distinct_fraction(row):
        return len(set(get_ngrams(row, 4))) / len(get_ngrams(row, 4)) if get_ngrams(row, 4) else 1

    power = min(4, fmean(-row.log_probability for row in rows) / 25)
    return [
        (compute_coverage([*selected, row]) - compute_coverage(selected))
        * get_distinct_fraction(row) ** 12
        * (1 - get_max_similarity(row, selected)) ** power
        for row in rows
    ]


scored_tokens = st.builds(
    ScoredTokens, st.lists(st.sampled_from([0, 1, 2, 250_000]), min_size=1).map(tuple), st.floats(-150, 0)
)


@seeded
@given(st.lists(scored_tokens, min_size=6, max_size=9), st.integers(2, 5))
def test_each_iteration_selects_maximum_gain(rows, count):
    indices = select_for_coverage(rows, count)
    assert len(set(indices)) == count
    for iteration, index in enumerate(indices):
        gains = compute_reference_gains(rows, [rows[earlier] for earlier in indices[:iteration]])
        assert gains[index] == pytest.approx(max(gains))


@pytest.mark.parametrize(("length", "surprisal"), [(8, 5), (100, 50), (2000, 1500)])
def test_distinct_text_outranks_likelier_near_duplicates(length, surprisal):
    copies = [ScoredTokens((*range(length), length + n), -surprisal - n / 10) for n in range(4)]
    other = ScoredTokens(tuple(range(9000, 9000 + length)), -1.3 * surprisal)
    assert select_for_coverage([*copies, other], 2) == [0, 4]


def test_repetition_loop_ranks_last():
    rows = [
        ScoredTokens((1, 2, 3) * 10, -10),
        *(ScoredTokens(tuple(range(30 * n, 30 * n + 30)), -40) for n in (1, 2, 3)),
    ]
    assert select_for_coverage(rows, 3) == [1, 2, 3]


def test_count_of_1_selects_best_and_large_count_selects_all():
    rows = [ScoredTokens((9,), -3), ScoredTokens((1, 2), -1), ScoredTokens((1, 2, 3), -1)]
    assert select_for_coverage(rows, 1) == [0]
    assert select_for_coverage(rows, 5) == [0, 1, 2]


def test_positive_scores_are_accepted():
    assert select_for_coverage(
        [ScoredTokens((1, 2, 3), 7.0), ScoredTokens((1, 2, 4), 3.0), ScoredTokens((5,), 2.0)], 2
    ) == [0, 2]


@pytest.mark.parametrize("count", [10, 5000])
def test_selection_memory_is_bounded_at_maximum_num_beams(count):
    rows = [
        ScoredTokens(tuple(tokens), -9) for tokens in np.random.default_rng(0).integers(50, size=(16384, 12)).tolist()
    ]
    tracemalloc.start()
    try:
        assert len(set(select_for_coverage(rows, count))) == count
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_auto_num_beams_match_documented_values():
    assert [get_auto_num_beams(count) for count in (1, 5, 10, 20, 400, 600)] == [4, 20, 40, 60, MAX_COMPARED_COUNT, 600]


@pytest.mark.parametrize("schedule", ["lockstep", "staggered"])
@pytest.mark.parametrize(("beams", "groups", "extra"), [(21, 21, 0), (32, 26, 6), (30, 5, 0)])
@pytest.mark.parametrize("with_criterion", [False, True], ids=["eos", "criterion"])
def test_late_groups_match_reference(schedule, beams, groups, extra, with_criterion):
    model = RandomLanguageModel(beams, 60, 1, 0, with_criterion)
    shape = {"first_group_extra": extra, "max_new_tokens": 4, "unique_sequences": False}
    options = SearchConfig(beams, groups, beams, dbs_hf.AutoDiversity(), 1.1, schedule, **shape)
    for index, results in enumerate(model.get_nbest(options)):
        lists = model.run_reference(index, options, reference.compute_auto_penalty)
        expected = {(group, tokens) for group, found in enumerate(lists) for tokens in found}
        assert {(result.group, result.tokens) for result in results} == expected


@pytest.fixture
def model():
    table = np.random.default_rng(0).dirichlet(np.full(12, 0.5), size=12)
    return build_markov_model(table)


@pytest.mark.parametrize("num_beams", [None, 9])
def test_generate_selects_from_full_nbest_of_each_input(model, num_beams):
    width = num_beams or 12
    nbest = generate_hypotheses(model, [1, 2], diversity="auto", num_beams=width)
    expected, best = [], []
    for rows in nbest[:width], nbest[width:]:
        rows = [row for row in rows if row[0] != (0,)]  # EOS alone is blank, and so no alternative
        indices = select_for_coverage([ScoredTokens(tokens, score * len(tokens)) for tokens, score, _ in rows], 3)
        expected += [rows[index] for index in sorted(indices)]
        best += rows[:3]
    assert (
        generate_hypotheses(model, [1, 2], diversity="auto", num_beams=num_beams, num_return_sequences=3)
        == expected
        != best
    )


def test_other_functions_keep_num_beams_and_skip_selection(model):
    nbest = generate_hypotheses(model, 1, diversity=10.0, num_beams=9, unique_sequences=False)
    assert (
        generate_hypotheses(model, 1, diversity=10.0, num_beams=9, unique_sequences=False, num_return_sequences=3)
        == nbest[:3]
    )
    model.batch_sizes.clear()
    generate_hypotheses(model, 1, diversity="hamming", num_return_sequences=3)
    assert max(model.batch_sizes) == 3


def test_blank_hypothesis_is_not_selected():
    model = build_markov_model([[1, 0, 0, 0], *[[0.2, 0.4, 0.2, 0.2]] * 3])
    assert (0,) in [tokens for tokens, _, _ in generate_hypotheses(model, 1, diversity="auto", num_beams=12)]
    assert (0,) not in [
        tokens for tokens, _, _ in generate_hypotheses(model, 1, diversity="auto", num_return_sequences=3)
    ]
