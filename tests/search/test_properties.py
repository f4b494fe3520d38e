"""The search against the reference implementation, on seeded random models whose scores depend on the whole prefix."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dbs_hf
from dbs_hf.diversity.counts import TokenPresence
from dbs_hf.diversity.vectorized import VectorizedDiversity
from dbs_hf.search import SearchConfig, topk
from tests import reference
from tests.search.random_models import RandomLanguageModel, random_models, search_configs, seeded


@pytest.fixture(scope="module", autouse=True)
def use_two_round_topk():
    """Scale the top-k's thresholds down, so that a vocabulary of 60 takes the path that real vocabularies take."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topk, "_TWO_ROUND_MIN_SIZE", 60)
        patch.setattr(topk, "_TWO_ROUND_MIN_RATIO", 2)
        patch.setattr(topk, "_MAX_BLOCK_SIZE", 4)
        patch.setattr(topk, "_VECTOR_SIZE", 4)
        yield


class CustomBigrams(dbs_hf.DiversityLogitsProcessor):
    def penalty(self, prefix, tokens, picks):
        return [picks.ngrams(2)[(*prefix[-1:], token)] + len(picks.ending_in.get(token, ())) for token in tokens]


class HalfAuto(dbs_hf.AutoDiversity):
    def penalty(self, prefix, tokens, picks):
        return [value / 2 for value in super().penalty(prefix, tokens, picks)]


class BagOfTokens(VectorizedDiversity):
    def create_penalty_state(self, batch):
        return TokenPresence(batch)


VECTORS = np.random.default_rng(0).normal(size=(60, 4))
FUNCTIONS = {
    "hamming": (dbs_hf.HammingDiversity(), reference.compute_hamming_penalty),
    "auto": (dbs_hf.AutoDiversity(), reference.compute_auto_penalty),
    "bigram": (dbs_hf.NGramDiversity(), reference.build_ngram_penalty(2)),
    "trigram": (dbs_hf.NGramDiversity(3), reference.build_ngram_penalty(3)),
    "cumulative": (dbs_hf.CumulativeDiversity(2.0), reference.build_cumulative_penalty(2.0)),
    "embedding": (dbs_hf.EmbeddingDiversity(VECTORS), reference.build_embedding_penalty(VECTORS.tolist())),
    "unigram": (dbs_hf.NGramDiversity(1), reference.build_ngram_penalty(1)),
    "presence": (BagOfTokens(), lambda candidate, picks: any(candidate[-1] in pick for pick in picks)),
    "custom": (
        CustomBigrams(),
        lambda *arguments: reference.build_ngram_penalty(2)(*arguments) + reference.compute_hamming_penalty(*arguments),
    ),
    "subclass": (HalfAuto(), lambda *arguments: reference.compute_auto_penalty(*arguments) / 2),
}


@pytest.mark.parametrize("schedule", ["lockstep", "staggered"])
@pytest.mark.parametrize("name", FUNCTIONS)
@settings(seeded, max_examples=40)
@given(random_models, search_configs())
def test_group_hypotheses_match_reference(name, schedule, model, options):
    function, penalty = FUNCTIONS[name]
    options = replace(options, diversity=function, group_schedule=schedule, unique_sequences=False)
    for index, results in enumerate(model.get_nbest(options)):
        lists = model.run_reference(index, options, penalty)
        expected = {(group, tokens): score for group, found in enumerate(lists) for tokens, score in found.items()}
        assert {(result.group, result.tokens): result.score for result in results} == pytest.approx(expected)
        assert [result.score for result in results] == sorted((result.score for result in results), reverse=True)


@settings(seeded, max_examples=200)
@given(random_models, search_configs())
def test_default_nbest_is_full_distinct_and_contains_group_hypotheses(model, options):
    lists = model.get_nbest(options)
    for batch in model.batches:
        assert len(set(batch)) == len(batch)
        assert max(Counter(index for index, _ in batch).values()) <= options.num_beams
    for index, results in enumerate(lists):
        found = set().union(*model.run_reference(index, options))
        sequences = {result.tokens for result in results}
        available = zip(
            range(options.num_beams), model.enumerate_sequences(index, options.max_new_tokens), strict=False
        )
        assert len(sequences) == len(results) == len(list(available))
        assert {result.tokens for result in results if result.group >= 0} == found
        for tokens, score, _, _ in results:
            steps = [model.get_log_probs(index, tokens[:i])[token].item() for i, token in enumerate(tokens)]
            assert score == pytest.approx(sum(steps) / len(tokens) ** options.length_penalty)
            assert model.is_finished(tokens) or len(tokens) == options.max_new_tokens
            assert not any(model.is_finished(tokens[:i]) for i in range(1, len(tokens)))


@settings(seeded, max_examples=150)
@given(random_models, search_configs(), st.sampled_from([None, 11, 1000]), st.data())
def test_backfill_hypotheses_match_reference(model, options, keys, data):
    def key(tokens):
        return str(
            tokens if keys is None else sum(token * (position + 1) for position, token in enumerate(tokens)) % keys
        )

    size = data.draw(st.sampled_from([options.num_beams, (options.num_beams + 1) // 2]))
    options = replace(options, num_return_sequences=size, decode_tokens=key)
    for index, results in enumerate(model.get_nbest(options)):
        steps = []
        found = {
            key(tokens) for hypotheses in model.run_reference(index, options, steps=steps) for tokens in hypotheses
        }
        backfill = reference.search_backfill(
            lambda tokens, index=index: model.get_log_probs(index, tokens).tolist(),
            steps,
            model.eos_token_ids,
            model.is_finished,
            size,
            key,
            options.length_penalty,
        )
        assert len({key(result.tokens) for result in results}) == len(results)
        assert {result.tokens for result in results if result.group < 0} == set(backfill[: max(size - len(found), 0)])
        assert sum(result.group >= 0 for result in results) == min(size, len(found))


@settings(seeded, max_examples=100)
@given(random_models, search_configs(), st.sampled_from(list(FUNCTIONS)), st.sampled_from([None, 7]))
def test_schedules_agree_on_backfill_and_sampling(model, options, name, seed):
    options = replace(options, diversity=FUNCTIONS[name][0], seed=seed)
    staggered, lockstep = model.run(replace(options, group_schedule="staggered")), model.run(options)
    assert staggered.results == lockstep.results
    assert np.array_equal(staggered.beam_indices, lockstep.beam_indices)


@seeded
@given(random_models, search_configs())
def test_group_0_is_no_worse_than_standard_beam_search_of_its_size(model, options):
    options = replace(options, early_stopping=False)
    for index, results in enumerate(model.get_nbest(options)):
        (standard,) = model.run_reference(index, options, group_sizes=options.group_sizes[:1])
        assert max(result.score for result in results if result.group == 0) >= max(standard.values()) - 1e-9


@seeded
@given(random_models, search_configs())
def test_truncated_nbest_contains_best_hypothesis_of_each_group(model, options):
    options = replace(options, num_return_sequences=options.num_beam_groups)
    for index, results in enumerate(model.get_nbest(options)):
        best = {max(found, key=found.get) for found in model.run_reference(index, options)}
        assert best <= {result.tokens for result in results}
        if len(best) == options.num_beam_groups:
            assert sorted(result.group for result in results) == list(range(options.num_beam_groups))


def test_the_staggered_schedule_runs_t_plus_g_minus_1_batches():
    model = RandomLanguageModel(0, 60, 0, 0, False)
    model.get_nbest(SearchConfig(4, 4, 4, diversity_penalty=100, group_schedule="staggered", max_new_tokens=5))
    steps = [sorted(len(tokens) for index, tokens in batch if index == 0) for batch in model.batches]
    # The empty prefix is scored once for all groups.
    assert steps == [[0], [1], [1, 2], [1, 2, 3], [1, 2, 3, 4], [2, 3, 4], [3, 4], [4]]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_logits_processor_matches_reference_penalty(name):
    function, penalty = FUNCTIONS[name]
    avoided = [(5, 6, 5, 6, 9), (5, 7, 5, 8), (4, 6)]
    input_ids, scores = torch.tensor([[1, 1, 5, 6, 5], [1, 1, 3, 7, 5]]), torch.randn(2, 60)
    picks = [avoided[0][:4], avoided[1]]
    expected = torch.tensor([[penalty((*row[2:], token), picks) for token in range(60)] for row in input_ids.tolist()])
    assert expected.sum() > 0
    torch.testing.assert_close(
        function.against(avoided, 0.7, prompt_length=2)(input_ids, scores), scores - 0.7 * expected
    )
