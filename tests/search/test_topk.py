"""The top-k routines against full sorts."""

import numpy as np
import pytest
import torch

from dbs_hf.search.candidates import get_topk_indices
from dbs_hf.search.topk import LogProbTable, compute_topk


@pytest.mark.parametrize("vocab_size", [4096, 8192, 50257])
def test_compute_topk_matches_torch_topk(vocab_size):
    scores = torch.randn(9, vocab_size, generator=torch.Generator().manual_seed(0))
    scores[0, -1] = 9
    scores[1, :: -(-vocab_size // 1024) * 64] += 9  # the best all in one block
    assert all(map(torch.equal, compute_topk(scores, 20), scores.topk(20), strict=True))


@pytest.mark.parametrize("sparsity", [0, 0.9995])
@pytest.mark.parametrize("vocab_size", [50, 1001, 5003])
def test_pool_topk_matches_torch_topk(vocab_size, sparsity):
    rng = torch.Generator().manual_seed(0)
    scores, offsets = torch.randn(9, vocab_size, generator=rng), torch.randn(2, 6, generator=rng)
    scores[torch.rand(scores.shape, generator=rng) < sparsity] = -torch.inf
    rows = torch.tensor([[0, 1, 2, 3, 4, 5], [8, 7, 6, 5, 5, 4]])
    values, tokens, members = LogProbTable(scores).compute_pool_topk(30, rows, offsets)
    assert values.equal(scores[rows.gather(1, members), tokens])
    assert ((members * vocab_size + tokens).diff() > 0).all()
    expected = (scores[rows] + offsets[:, :, None]).flatten(1).topk(30).values
    assert (values + offsets.gather(1, members)).sort(descending=True).values.equal(expected)


@pytest.mark.parametrize("n", [2, 40, 200])
def test_topk_indices_break_ties_by_index(n):
    scores = np.random.default_rng(0).integers(50, size=(2, 3, 900)).astype(float)
    scores[0, 0, 10:] = -np.inf
    expected = [sorted(range(900), key=lambda position, row=row: -row[position])[:n] for row in scores.reshape(6, -1)]
    assert get_topk_indices(scores, n).reshape(6, n).tolist() == expected
