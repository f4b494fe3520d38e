"""The in-place logits processors, against those of the installed Transformers, on random rows."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dbs_hf.generation.layout import HFBeamLayout
from dbs_hf.generation.logits_processors import LogitsProcessorAdapter
from dbs_hf.runner import ModelInputs
from dbs_hf.search import DecodeBatch

BATCH_SIZE, NUM_BEAMS, VOCAB_SIZE = 3, 4, 6


def sample_tokens(rng, *shape, extra_ids=0):
    return torch.from_numpy(rng.integers(VOCAB_SIZE + extra_ids, size=shape))


def sample_integer(rng, low, high):
    return int(rng.integers(low, high + 1))


def build_prefix_function(rng):
    table = [
        [sample_tokens(rng, sample_integer(rng, 1, 3)).tolist() for _ in range(VOCAB_SIZE)] for _ in range(BATCH_SIZE)
    ]
    convert = [list, torch.tensor, np.array][sample_integer(rng, 0, 2)]
    return lambda index, input_ids: convert(table[index][input_ids[-1]])


PROCESSORS = {
    "min_length": lambda c: hf.MinLengthLogitsProcessor(sample_integer(c, 0, 9), sample_tokens(c, 2)),
    "min_new_tokens": lambda c: hf.MinNewTokensLengthLogitsProcessor(1, sample_integer(c, 0, 9), sample_tokens(c, 2)),
    "suppress_tokens": lambda c: hf.SuppressTokensLogitsProcessor(sample_tokens(c, 3, extra_ids=3).tolist()),
    "begin_suppress_tokens": lambda c: hf.SuppressTokensAtBeginLogitsProcessor(
        sample_tokens(c, 3).tolist(), sample_integer(c, 1, 4)
    ),
    "forced_bos_token_id": lambda c: hf.ForcedBOSTokenLogitsProcessor(sample_integer(c, 0, 5)),
    "forced_eos_token_id": lambda c: hf.ForcedEOSTokenLogitsProcessor(sample_integer(c, 2, 6), sample_tokens(c, 2)),
    "bad_words_ids": lambda c: hf.NoBadWordsLogitsProcessor(sample_tokens(c, 3, 1).tolist()),
    "repetition_penalty": lambda c: hf.RepetitionPenaltyLogitsProcessor(c.uniform(0.2, 3)),
    "repetition_penalty, ignoring": lambda c: hf.RepetitionPenaltyLogitsProcessor(
        c.uniform(0.2, 3), sample_integer(c, 0, 3)
    ),
    "encoder_repetition_penalty": lambda c: hf.EncoderRepetitionPenaltyLogitsProcessor(
        c.uniform(0.2, 3), sample_tokens(c, BATCH_SIZE, 3).repeat_interleave(NUM_BEAMS, 0)
    ),
    "no_repeat_ngram_size": lambda c: hf.NoRepeatNGramLogitsProcessor(sample_integer(c, 1, 4)),
    "encoder_no_repeat_ngram_size": lambda c: hf.EncoderNoRepeatNGramLogitsProcessor(
        sample_integer(c, 1, 4), sample_tokens(c, BATCH_SIZE, sample_integer(c, 1, 30))
    ),
    "repetition_penalty, padded": lambda c: hf.RepetitionPenaltyLogitsProcessor(
        c.uniform(0.2, 3), sample_tokens(c, BATCH_SIZE).repeat_interleave(NUM_BEAMS)
    ),
}


def build_adapter(processor, device="cpu"):
    inputs = ModelInputs(torch.zeros(BATCH_SIZE, 0, dtype=torch.int64, device=device), {})
    return LogitsProcessorAdapter([processor], HFBeamLayout(inputs, NUM_BEAMS, 0))


def build_batch(batch_indices, input_ids):
    device_indices = torch.from_numpy(batch_indices).to(input_ids.device)
    return DecodeBatch(batch_indices, device_indices, device_indices, input_ids, nodes=None, tree=None)


def assert_matches_hf(processor, rng, banned=0.2, extra_ids=0):
    """HF's processor gets every input's live rows, repeated to fill its beams."""
    live = [
        np.arange(NUM_BEAMS)[: sample_integer(rng, int(index == 1), NUM_BEAMS)] + index * NUM_BEAMS
        for index in range(BATCH_SIZE)
    ]
    sources = np.concatenate([np.resize(rows, NUM_BEAMS) for rows in live])
    rows = np.concatenate(live)
    input_ids = sample_tokens(rng, BATCH_SIZE * NUM_BEAMS, sample_integer(rng, 1, 12), extra_ids=extra_ids)
    scores = torch.from_numpy(rng.normal(size=(BATCH_SIZE * NUM_BEAMS, VOCAB_SIZE))).float()
    scores[torch.from_numpy(rng.random(scores.shape) < banned)] = -torch.inf
    expected = processor(input_ids[sources], scores[sources])[rows]
    assert build_adapter(processor)(build_batch(rows // NUM_BEAMS, input_ids[rows]), scores[rows]).equal(expected)


@pytest.mark.parametrize("name", PROCESSORS)
def test_inplace_processor_matches_hf(name):
    rng = np.random.default_rng(0)
    for _ in range(100):
        # A prompt can hold ids past the vocabulary, such as an image's placeholder.
        assert_matches_hf(PROCESSORS[name](rng), rng, extra_ids=2)


@pytest.mark.parametrize("banned", [0, 0.8])
def test_prefix_function_matches_hf(banned):
    rng = np.random.default_rng(0)
    for _ in range(100):
        assert_matches_hf(hf.PrefixConstrainedLogitsProcessor(build_prefix_function(rng), NUM_BEAMS), rng, banned)


@pytest.mark.parametrize("top_p", [0.1, 0.9])
def test_top_p_matches_hf(top_p):
    sharpness = torch.tensor([0.5, 3, 4, 6, 30])[:, None]  # nuclei of one token up to most of the vocabulary
    scores = torch.randn(5, 9000, generator=torch.Generator().manual_seed(0)) * sharpness
    warper, input_ids = hf.TopPLogitsWarper(top_p, min_tokens_to_keep=2), torch.zeros(5, 1, dtype=torch.int64)
    assert build_adapter(warper)(build_batch(np.array([0, 0, 1, 2, 2]), input_ids), scores.clone()).equal(
        warper(input_ids, scores)
    )


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert not any(tensor.is_cpu and tensor.ndim for tensor in tensors), f"{function} needs an upload"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", PROCESSORS)
def test_step_makes_no_host_transfer(name):
    """Tensors on the meta device have no values, so reading one from the host raises."""
    rng = np.random.default_rng(0)
    processors, inputs = build_adapter(PROCESSORS[name](rng), "meta"), np.array([0, 0, 2])
    steps = [
        (build_batch(inputs, sample_tokens(rng, 3, n).to("meta")), torch.empty(3, VOCAB_SIZE, device="meta"))
        for n in range(1, 8)
    ]
    for step in steps:  # the first pass uploads the constants
        processors(*step)
    with NoHostTensors():
        for step in steps:
            assert processors(*step).is_meta
