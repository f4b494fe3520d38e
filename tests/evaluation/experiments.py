"""A small translation experiment on a tiny random Marian, which tests vary with overrides."""

import json

import pytest
import yaml

from tests.tiny_checkpoints import SENTENCES, WORDS

ROWS = [[" ".join(WORDS[n : n + 2 + n % 4]), SENTENCES[n % len(SENTENCES)]] for n in range(14)]


def build_config(model):
    return {
        "task": "translation",
        "model": {"name": str(model)},
        "data": {
            "validation": {"format": "inline", "rows": ROWS, "limit": 3},
            "language_model": {"format": "inline", "rows": [["-", sentence + " a"] for sentence in SENTENCES]},
            "test": {"news": {"format": "inline", "rows": ROWS, "skip": 3, "limit": 7}},
        },
        "beams": 4,
        "batch_size": 2,
        "generate": {"max_new_tokens": 6},
        "methods": {
            "beam": {"kind": "beam"},
            "dbs": {"kind": "dbs", "tune": {"diversity_penalty": [0, 2]}},
            "nucleus": {"kind": "nucleus"},
        },
        "scoring": {"resamples": 20, "metrics": ["chrf"]},
        "tuning": {"metric": "chrf", "widen": 0},
    }


def save_config(directory, model):
    path = directory / "experiment.yaml"
    path.write_text(yaml.safe_dump(build_config(model), sort_keys=False))
    return path


def read_candidate_records(run):
    return {
        str(path.relative_to(run)): [json.loads(line) for line in path.read_text().splitlines()]
        for path in run.glob("candidates/*/*.jsonl")
    }


def assert_same_lists(run, other):
    """Require the same texts in the same order, and scores equal up to rounding."""
    actual_lists, expected_lists = read_candidate_records(run), read_candidate_records(other)
    assert actual_lists and actual_lists.keys() == expected_lists.keys()
    for path in actual_lists:
        for record, expected in zip(actual_lists[path], expected_lists[path], strict=True):
            assert record["id"] == expected["id"]
            assert record["candidates"] == [pytest.approx(candidate, abs=1e-4) for candidate in expected["candidates"]]
