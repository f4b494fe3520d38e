"""Stopping criteria that remember which rows have finished, and return one value for the whole batch."""

import threading

import pytest
import torch
import transformers as hf

from tests.architectures import EOS_TOKEN_ID, assert_same_output, build_inputs, build_model, generate_diverse
from tests.markov import build_markov_model, generate_hypotheses
from tests.teacher_forcing import get_generated_tokens


class AllClosed(hf.StoppingCriteria):
    """Stops once each of its rows has had `token`, as lm-evaluation-harness does."""

    def __init__(self, token, rows):
        self.token = token
        self.closed = [False] * rows

    def __call__(self, input_ids, scores, **kwargs):
        for row, closed in enumerate(self.closed):
            self.closed[row] = closed or bool(input_ids[row, -1] == self.token)
        return all(self.closed)


class LazyAllClosed(hf.StoppingCriteria):
    """The same, with no visible state until a row finishes."""

    def __init__(self, token, rows):
        self.token = token
        self.closed = set()

    def __call__(self, input_ids, scores, **kwargs):
        self.closed.update((input_ids[:, -1] == self.token).nonzero().flatten().tolist())
        return len(self.closed) == len(input_ids)


class AllClosedWithLock(AllClosed):
    def __init__(self, token, rows):
        super().__init__(token, rows)
        self.lock = threading.Lock()


def create_closure_criterion(token, rows):
    closed = set()

    class Criterion(hf.StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            closed.update((input_ids[:, -1] == token).nonzero().flatten().tolist())
            return len(closed) == len(input_ids)

    return Criterion()


@pytest.mark.parametrize("create_criterion", [AllClosed, LazyAllClosed, AllClosedWithLock, create_closure_criterion])
def test_batch_criterion_stops_search_when_last_row_finishes(distilgpt2, create_criterion):
    model, tokenizer = distilgpt2
    inputs = dict(tokenizer(["I want to go", "She said it was"], return_tensors="pt", padding=True))
    stop = tokenizer.convert_tokens_to_ids(".")
    options = {"num_beams": 2, "num_beam_groups": 2, "diversity": 3.0, "suppress_tokens": [tokenizer.eos_token_id]}
    output = generate_diverse(
        model, inputs, **options, max_new_tokens=40, stopping_criteria=[create_criterion(stop, 4)]
    )
    firsts = [tokens.index(stop) + 1 for _, tokens in get_generated_tokens(output)]
    assert min(firsts) < max(firsts) == output.beam_indices.shape[1]
    assert_same_output(output, generate_diverse(model, inputs, **options, max_new_tokens=max(firsts)))


def test_batch_criterion_receives_beams_in_group_order_once_per_step():
    class RecordingCriterion(hf.StoppingCriteria):
        def __init__(self):
            self.seen = []

        def __call__(self, input_ids, scores, **kwargs):
            self.seen.append(input_ids.clone())
            return len(self.seen) == 4

    model, recorder = build_model("Llama"), RecordingCriterion()
    options = {"num_beams": 3, "unique_sequences": False, "suppress_tokens": [EOS_TOKEN_ID]}
    output = generate_diverse(model, build_inputs("Llama", model), **options, stopping_criteria=[recorder])
    in_group_order = output.sequences[(output.group_ids + 3 * torch.arange(3).repeat_interleave(3)).argsort()]
    assert [rows.tolist() for rows in recorder.seen] == [in_group_order[:, :end].tolist() for end in range(7, 11)]


def test_criterion_sized_for_batch_is_accepted():
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)
    assert_same_output(
        generate_diverse(model, inputs, stopping_criteria=[AllClosed(-1, 3)]), generate_diverse(model, inputs)
    )


@pytest.mark.parametrize("create_criterion", [AllClosed, LazyAllClosed])
def test_batch_criterion_does_not_truncate_backfill_beams(create_criterion):
    # Both groups generate 2 5. The backfill beam takes the longer path, 3 4 5.
    model = build_markov_model([[1, 0, 0, 0, 0, 0], [0, 0, 0.8, 0.2, 0, 0], *torch.eye(6)[[5, 4, 5, 2]].tolist()])
    rows = generate_hypotheses(
        model, 1, num_beams=2, diversity=0.1, max_new_tokens=9, stopping_criteria=[create_criterion(5, 2)]
    )
    assert [(tokens, group) for tokens, _, group in rows] == [((2, 5), 0), ((3, 4, 5), -1)]
