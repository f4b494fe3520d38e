"""The search's optimizations change no result: adaptive top-k, sparse count tables and packed transfers."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dbs_hf
from dbs_hf.diversity import counts
from dbs_hf.search import SearchConfig
from tests import reference
from tests.markov import build_markov_model
from tests.search.random_models import RandomLanguageModel, StubRunner, random_models, search_configs, seeded

VECTORS = np.random.default_rng(0).normal(size=(9000, 4))
FUNCTIONS = [
    dbs_hf.HammingDiversity(),
    dbs_hf.AutoDiversity(),
    dbs_hf.NGramDiversity(),
    dbs_hf.CumulativeDiversity(),
    dbs_hf.EmbeddingDiversity(VECTORS),
]


@pytest.mark.device
@settings(seeded, max_examples=60)
@given(
    random_models
    | st.builds(
        RandomLanguageModel, st.integers(0, 99), st.just(9000), st.just(1), st.sampled_from([0, 0.999]), st.just(False)
    ),
    search_configs(),
    st.sampled_from(FUNCTIONS),
    st.sampled_from([None, None, 7]),
    st.sampled_from(["lockstep", "staggered"]),
)
def test_accelerator_path_matches_cpu_path(pytestconfig, model, options, function, seed, schedule):
    options = replace(options, diversity=function, seed=seed)
    expected = model.get_nbest(options)
    assert model.run(replace(options, group_schedule=schedule), pytestconfig.getoption("--device")).results == expected


@pytest.mark.parametrize("schedule", ["lockstep", "staggered"])
@pytest.mark.parametrize(
    ("function", "penalty"),
    [
        (FUNCTIONS[2], reference.build_ngram_penalty(2)),
        (FUNCTIONS[4], reference.build_embedding_penalty(VECTORS.tolist())),
    ],
    ids=["ngram", "embedding"],
)
def test_large_vocabulary_with_high_penalty_matches_reference(function, penalty, schedule):
    model = RandomLanguageModel(3, 9000, 1, 0.9, False)
    options = SearchConfig(4, 3, 4, function, 30.0, schedule, unique_sequences=False, max_new_tokens=3)
    found = {(result.group, result.tokens) for result in model.get_nbest(options)[1]}
    assert found == {
        (g, tokens) for g, hypotheses in enumerate(model.run_reference(1, options, penalty)) for tokens in hypotheses
    }


@pytest.mark.parametrize("groups", [1, 16384])
def test_maximum_num_beams_returns_distinct_sequences(groups):
    probabilities = torch.rand(130, 130, generator=torch.Generator().manual_seed(0)) * (torch.arange(130) > 0)
    start = torch.tensor([[1]])
    options = {"num_beams": 16384, "num_return_sequences": 16384, "num_beam_groups": groups, "diversity": "hamming"}
    rows = build_markov_model(probabilities).generate(start, attention_mask=start, max_new_tokens=2, **options)
    assert len(rows.unique(dim=0)) == 16384
    assert rows.all()


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("schedule", ["lockstep", "staggered"])
def test_log_probs_are_freed_before_next_forward_pass(schedule, seed, monkeypatch):
    alive, alive_counts, compute_logits = weakref.WeakValueDictionary(), [], StubRunner.compute_logits

    def record_logits(self, rows):
        alive_counts.append(len(alive))
        logits, sequence_ids = compute_logits(self, rows)
        alive[len(alive_counts)] = logits
        return logits, sequence_ids

    monkeypatch.setattr(StubRunner, "compute_logits", record_logits)
    gc.disable()  # a device's memory must not wait for the collector
    try:
        RandomLanguageModel(0, 600, 0, 0, False).get_nbest(
            SearchConfig(6, 6, 6, group_schedule=schedule, max_new_tokens=8, seed=seed)
        )
    finally:
        gc.enable()
    assert len(alive_counts) >= 8
    assert max(alive_counts) <= (schedule == "staggered")  # that schedule keeps the prompts' scores


@pytest.mark.parametrize("name", ["auto", "ngram"])
@pytest.mark.parametrize("seed", range(3))
def test_sparse_count_table_matches_reference(name, seed, monkeypatch):
    monkeypatch.setattr(counts, "_MAX_DENSE_SIZE", -(2**30))
    function, penalty = {
        "auto": (FUNCTIONS[1], reference.compute_auto_penalty),
        "ngram": (FUNCTIONS[2], reference.build_ngram_penalty(2)),
    }[name]
    model = RandomLanguageModel(seed, 12, 1, 0.3, False)
    options = SearchConfig(30, 26, 30, function, 2.0, unique_sequences=False, first_group_extra=4, max_new_tokens=8)
    for index, results in enumerate(model.get_nbest(options)):
        expected = {
            (g, tokens)
            for g, hypotheses in enumerate(model.run_reference(index, options, penalty))
            for tokens in hypotheses
        }
        assert {(result.group, result.tokens) for result in results} == expected
