"""Markov chains small enough to solve by hand. Both the search and the reference must give the worked answer."""

from math import inf, log

import pytest
import torch

from tests import reference
from tests.markov import build_markov_model, generate_hypotheses

EOS_TOKEN_ID, START, A, B, C = range(5)
TABLE = [
    [1.0, 0, 0.0, 0.0, 0.0],
    [0.0, 0, 0.6, 0.3, 0.1],  # after START
    [0.7, 0, 0.0, 0.1, 0.2],  # after A
    [0.8, 0, 0.15, 0.0, 0.05],  # after B
    [0.9, 0, 0.06, 0.04, 0.0],  # after C
]
A_END, B_END, C_END = log(0.6 * 0.7) / 2, log(0.3 * 0.8) / 2, log(0.1 * 0.9) / 2


def approximate_scores(rows):
    return [(tokens, pytest.approx(score, abs=1e-6), group) for tokens, score, group in rows]


@pytest.mark.parametrize("schedule", ["lockstep", "staggered"])
@pytest.mark.parametrize(
    ("penalty_weight", "first_tokens"),
    [
        (0.3, [A, A, A]),  # log 0.6 − log 0.3 = 0.69, which two matches at 0.3 do not reach
        (0.5, [A, A, B]),
        (1, [A, B, A]),  # the third group sees A at −1.51, B at −2.20 and C at −2.30
        (2, [A, B, C]),
    ],
)
def test_group_switches_token_when_penalty_exceeds_score_gap(penalty_weight, first_tokens, schedule):
    scores = {A: A_END, B: B_END, C: C_END}
    expected = [((first, EOS_TOKEN_ID), scores[first], group) for group, first in enumerate(first_tokens)]
    rows = generate_hypotheses(
        build_markov_model(TABLE),
        START,
        num_beams=3,
        diversity=penalty_weight,
        unique_sequences=False,
        group_schedule=schedule,
    )
    assert sorted(rows, key=lambda row: row[2]) == approximate_scores(expected)

    def get_log_probs(tokens):
        return torch.tensor(TABLE[tokens[-1] if tokens else START]).log().tolist()

    lists = reference.search_groups(
        get_log_probs, [1, 1, 1], lambda tokens: tokens[-1] == EOS_TOKEN_ID, 4, strength=penalty_weight
    )
    assert [(*next(iter(found.items())), group) for group, found in enumerate(lists)] == approximate_scores(expected)


def test_duplicates_are_replaced_by_most_likely_alternatives():
    rows = generate_hypotheses(build_markov_model(TABLE), START, num_beams=3, diversity=0.1, length_penalty=0)
    expected = [
        ((A, EOS_TOKEN_ID), log(0.42), 0),
        ((B, EOS_TOKEN_ID), log(0.24), -1),
        ((A, C, EOS_TOKEN_ID), log(0.6 * 0.2 * 0.9), -1),
    ]
    assert rows == approximate_scores(expected)


def test_backfill_runs_only_for_duplicates():
    model = build_markov_model(TABLE)
    generate_hypotheses(model, START, num_beams=3, diversity=0.1, unique_sequences=False)
    assert model.batch_sizes == [1, 1]  # three groups on one prefix are one row
    model = build_markov_model(TABLE)
    generate_hypotheses(model, START, num_beams=3, diversity=0.1, num_return_sequences=1)
    assert model.batch_sizes == [1, 1]
    model = build_markov_model(TABLE)
    generate_hypotheses(model, START, num_beams=3, diversity=2)
    assert model.batch_sizes == [1, 3]


@pytest.mark.parametrize("pad", [EOS_TOKEN_ID, START, A])
def test_the_output_does_not_depend_on_the_pad_id(pad):
    """Group 0 ends at once. Its padding must not keep group 1 from ending a step later."""
    table = [[1, 0, 0, 0], [0.5, 0, 0.3, 0.2], [0.6, 0, 0.4, 0], [0.55, 0, 0, 0.45]]
    get_allowed_tokens = lambda index, tokens: [0, 2, 3] if len(tokens) > 1 else [2, 3]  # noqa: E731
    rows = generate_hypotheses(
        build_markov_model(table),
        START,
        num_beams=2,
        diversity=5,
        pad_token_id=pad,
        prefix_allowed_tokens_fn=get_allowed_tokens,
    )
    assert rows == approximate_scores(
        [((2, EOS_TOKEN_ID), log(0.3 * 0.6) / 2, 0), ((3, EOS_TOKEN_ID), log(0.2 * 0.55) / 2, 1)]
    )


def test_returned_eos_token_is_the_scored_one():
    rows = generate_hypotheses(
        build_markov_model(TABLE),
        START,
        num_beams=2,
        num_beam_groups=1,
        diversity="hamming",
        eos_token_id=[EOS_TOKEN_ID, B],
        length_penalty=0,
    )
    assert rows == approximate_scores([((A, EOS_TOKEN_ID), log(0.42), 0), ((B,), log(0.3), 0)])


def test_too_few_valid_sequences_leave_flagged_padding():
    rows = generate_hypotheses(
        build_markov_model([[1, 0, 0], [0.25, 0, 0.75], [1, 0, 0]]), START, num_beams=4, num_beam_groups=2
    )
    assert rows == approximate_scores(
        [((2, EOS_TOKEN_ID), log(0.75) / 2, 0), ((EOS_TOKEN_ID,), log(0.25), 0), ((), -inf, -1), ((), -inf, -1)]
    )


def test_ngram_diversity_stops_a_copy_behind_a_filler_token():
    # The phrase is 2 3 4 5. Token 6 is a filler that leads into it, and 7 8 is another way on from 2.
    after = {
        0: {0: 1},
        1: {2: 0.9, 6: 0.1},
        6: {2: 1},
        2: {3: 0.9, 7: 0.1},
        3: {4: 1},
        4: {5: 1},
        5: {0: 1},
        7: {8: 1},
        8: {0: 1},
    }
    model = build_markov_model([[after[token].get(following, 0) for following in range(9)] for token in range(9)])

    def get_second_group(diversity):
        rows = generate_hypotheses(
            model, START, num_beams=2, diversity=diversity, diversity_penalty=10, max_new_tokens=8
        )
        return next(tokens for tokens, _, group in rows if group == 1)

    assert get_second_group("hamming") == (6, 2, 3, 4, 5, EOS_TOKEN_ID)
    assert get_second_group("ngram") == (2, 7, 8, EOS_TOKEN_ID)


def test_auto_apportions_groups_by_tempered_probability():
    # D'Hondt on 0.6, 0.3 and 0.1 to the power 1 / 1.1, which is 0.629, 0.335 and 0.123, gives ten seats as 6, 3 and 1.
    model = build_markov_model(TABLE)
    model.generation_config.diversity_penalty = 9.0  # saved for another function
    rows = generate_hypotheses(
        model, START, num_beams=10, num_beam_groups=10, diversity="auto", max_new_tokens=1, unique_sequences=False
    )
    assert [tokens for tokens, _, _ in rows] == [(A,)] * 6 + [(B,)] * 3 + [(C,)]


@pytest.mark.parametrize(("beams", "first"), [(2, 1), (5, 1), (6, 2), (15, 3), (20, 4)])
def test_auto_gives_a_fifth_of_the_beams_to_group_0(beams, first):
    rows = generate_hypotheses(
        build_markov_model(TABLE), START, num_beams=beams, diversity="auto", unique_sequences=False
    )
    assert sorted(group for _, _, group in rows) == [0] * first + list(range(1, beams - first + 1))


def test_nan_scores_raise_usage_error():
    model = build_markov_model(TABLE)
    model.table.data[A, B] = torch.nan
    with pytest.raises(ValueError, match="scores contain NaN"):
        generate_hypotheses(model, START, num_beams=2, diversity="hamming")


def test_trace_records_displaced_candidates():
    options = {"num_beams": 3, "diversity": 0.5, "max_new_tokens": 4, "return_dict_in_generate": True}
    assert build_markov_model(TABLE).generate(torch.tensor([[START]]), **options).traces is None
    (trace,) = build_markov_model(TABLE).generate(torch.tensor([[START]]), **options, output_trace=True).traces
    assert trace.choices[:3] == [(0, (A,), None), (1, (A,), None), (2, (B,), (A,))]
    assert not any(choice.instead_of for choice in trace.choices[3:])
    assert [result.tokens for result in trace.results] == [(A, EOS_TOKEN_ID)]
