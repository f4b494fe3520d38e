"""Seeded random models whose scores depend on the whole prefix, behind a stub runner that validates its calls."""

import functools

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st

from dbs_hf.search import DiverseBeamSearch, LanguageModel, SearchConfig, StaggeredBeamSearch, StopConditions
from tests import reference

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


class StubRunner:
    def __init__(self, model, mixed_lengths, device="cpu"):
        self.model, self.device = model, device
        self.mixed_lengths = mixed_lengths
        #: By sequence id: (batch index, tokens), or None once freed.
        self.rows = []
        self.last = range(0)

    def get_prefill_logits(self):
        return self.compute_logits([(0, ()), (1, ())])

    def decode_step(self, parents, tokens):
        assert self.mixed_lengths or set(parents.tolist()) <= set(self.last)
        pairs = zip([self.rows[parent] for parent in parents.tolist()], tokens.tolist(), strict=True)
        return self.compute_logits([(index, (*prefix, token)) for (index, prefix), token in pairs])

    def free_sequences(self, sequence_ids):
        for sequence_id in sequence_ids.tolist():
            assert self.rows[sequence_id] is not None
            self.rows[sequence_id] = None

    def compute_logits(self, rows):
        assert [index for index, _ in rows] == sorted(index for index, _ in rows)
        self.model.batches.append(rows)
        self.last = range(len(self.rows), len(self.rows) + len(rows))
        self.rows += rows
        logits = torch.stack([self.model.get_log_probs(*row) for row in rows])
        return logits.to(self.device), torch.tensor(self.last).to(self.device)

    def compute_log_probs(self, batch, logits):
        seen = list(zip(batch.batch_indices.tolist(), map(tuple, batch.tokens.tolist()), strict=True))
        assert seen == [self.rows[sequence_id] for sequence_id in batch.sequence_ids.tolist()]
        return logits


class RandomLanguageModel:
    """A random model with two inputs. Some tokens are impossible, and a criterion may stop some sequences."""

    def __init__(self, seed, vocab_size, eos_token_ids, sparsity, with_criterion):
        self.arguments = seed, vocab_size, eos_token_ids, sparsity, with_criterion
        self.eos_token_ids = range(eos_token_ids)
        self.with_criterion = with_criterion
        self.batches = []

        @functools.cache
        def get_log_probs(index, tokens):
            rng = np.random.default_rng([seed, index, len(tokens), *tokens])
            logits = torch.tensor(rng.normal(size=vocab_size) * 2, dtype=torch.float32)
            impossible = (rng.random(vocab_size) < sparsity) & (np.arange(vocab_size) != rng.integers(vocab_size))
            logits[impossible] = -torch.inf
            return logits.log_softmax(0)

        self.get_log_probs = get_log_probs

    def __repr__(self):
        return f"RandomLanguageModel{self.arguments}"

    def is_finished(self, tokens):
        return tokens[-1] in self.eos_token_ids or (self.with_criterion and sum(tokens) % 7 == 3)

    def run(self, options, device="cpu"):
        self.batches.clear()
        staggered = options.group_schedule == "staggered"
        runner = StubRunner(self, staggered, device)
        stops_sequence = (lambda batch_indices, tokens: tokens.clip(0).sum(1) % 7 == 3) if self.with_criterion else None
        language_model = LanguageModel(runner, runner.compute_log_probs, reads_tokens=True)
        return (StaggeredBeamSearch if staggered else DiverseBeamSearch)(
            language_model, 2, StopConditions(self.eos_token_ids, stops_sequence), options
        ).run()

    def get_nbest(self, options):
        return self.run(options).results

    def run_reference(self, index, options, penalty=reference.compute_hamming_penalty, group_sizes=None, steps=None):
        beams, groups = options.num_beams - options.first_group_extra, options.num_beam_groups
        return reference.search_groups(
            lambda tokens: self.get_log_probs(index, tokens).tolist(),
            group_sizes or [len(range(g, beams, groups)) + options.first_group_extra * (g == 0) for g in range(groups)],
            self.is_finished,
            options.max_new_tokens,
            penalty,
            options.diversity_penalty,
            options.length_penalty,
            options.early_stopping,
            steps,
        )

    def enumerate_sequences(self, index, limit, tokens=()):
        if tokens and (self.is_finished(tokens) or len(tokens) == limit):
            yield tokens
            return
        for token in self.get_log_probs(index, tokens).isfinite().nonzero().flatten().tolist():
            yield from self.enumerate_sequences(index, limit, (*tokens, token))


random_models = st.builds(
    RandomLanguageModel,
    st.integers(0, 10**6),
    st.sampled_from([4, 7, 60]),
    st.integers(0, 2),
    st.sampled_from([0, 0, 0.7]),
    st.booleans(),
)


@st.composite
def search_configs(draw):
    beams = draw(st.integers(1, 8))
    groups = draw(st.integers(1, beams))
    return SearchConfig(
        num_beams=beams,
        num_beam_groups=groups,
        num_return_sequences=beams,
        diversity_penalty=draw(st.sampled_from([0.0, 0.3, 1.0, 10.0])),
        length_penalty=draw(st.sampled_from([-0.5, 0.0, 1.0, 2.0])),
        early_stopping=draw(st.sampled_from([False, True, "never"])),
        first_group_extra=draw(st.sampled_from([0, 0, beams - groups])),
        max_new_tokens=draw(st.integers(1, 6)),
    )
