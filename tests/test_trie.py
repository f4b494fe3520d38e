"""The trie, against a scan of its sequences."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from dbs_hf import Trie


def get_next_tokens(trie, prefixes):
    return [trie.get_next_tokens(prefix) for prefix in prefixes]


@pytest.mark.parametrize("seed", range(20))
def test_next_tokens_match_linear_scan(seed):
    rng = np.random.default_rng(seed)
    alphabet = np.array([0, 1, 7, 2**32 - 1])
    sequences = [rng.choice(alphabet, rng.integers(1, 6)).tolist() for _ in range(3 * seed)]
    trie = Trie(iter(sequences))
    assert trie.max_length == max(map(len, sequences), default=0)
    for length in range(7):
        prefixes = rng.choice(alphabet, (30, length)).tolist()
        expected = [sorted({s[length] for s in sequences if s[:length] == p and len(s) > length}) for p in prefixes]
        assert get_next_tokens(trie, prefixes) == expected


@pytest.mark.parametrize(
    "convert",
    [np.array, torch.tensor, lambda rows: set(map(tuple, rows)), lambda rows: [torch.tensor(row) for row in rows]],
)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda trie: pickle.loads(pickle.dumps(trie))])
def test_trie_accepts_arrays_and_survives_copying(convert, clone):
    trie = clone(Trie(convert([[4, 5], [4, 3], [9, 5], [4, 5]])))
    assert get_next_tokens(trie, [[4], [9], [5]]) == [[3, 5], [5], []]


@pytest.mark.parametrize("sequence", [[], [3, -1], [3, 1.5], "Paris", 7, None, [[3]], [2**32]], ids=repr)
def test_invalid_sequence_error_has_its_index(sequence):
    with pytest.raises(ValueError, match="sequence 1 is"):
        Trie([[3, 4], sequence])


def test_memory_stays_under_200_bytes_per_sequence():
    sequences = np.random.default_rng(0).integers(30000, size=(20000, 8)).tolist()
    tracemalloc.start()
    Trie(sequences)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * len(sequences)
