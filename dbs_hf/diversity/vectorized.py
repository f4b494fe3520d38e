"""Vectorized diversity functions: the penalties of all inputs' candidates, one group at a time."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from dbs_hf.diversity.base import DiversityLogitsProcessor, Picks, Tokens

#: Left-pads a prefix that is shorter than the others.
NO_TOKEN = -1


class CandidateBatch(NamedTuple):
    """The candidates of one step. Groups are numbered consecutively through the buckets."""

    #: Per bucket [groups, batch_size, top_k]: each candidate's beam, and its next token.
    beam_indices: list[np.ndarray]
    token_ids: list[np.ndarray]
    #: [beams, length]: the generated tokens.
    prefixes: np.ndarray
    #: [beams]: a candidate is compared with the selected candidates of its scope, which is one input at one time step.
    scope_ids: np.ndarray
    #: [beams]
    group_indices: np.ndarray
    vocab_size: int

    @property
    def scope_count(self) -> int:
        return int(self.scope_ids.max()) + 1


class PenaltyState(Protocol):
    """The candidates that the groups have selected so far at one step."""

    def compute_penalties(self, group: int) -> np.ndarray:
        """[batch_size, top_k]: the similarity of each of the group's candidates to the selected ones."""

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        """Record the group's selection. `indices` are flat indices into its [batch_size, top_k]."""


class _FixedPenaltyState(NamedTuple):
    """Compares every group with group 0 of `state` only."""

    state: PenaltyState

    def compute_penalties(self, group: int) -> np.ndarray:
        return self.state.compute_penalties(group + 1)

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        pass


class VectorizedDiversity(DiversityLogitsProcessor):
    """A built-in function. It is implemented once, as a `PenaltyState`, from which `penalty` is derived."""

    #: The k for which a beam's top-k tokens usually include its best token after the penalty.
    typical_top_k: ClassVar[int] = 8

    def create_penalty_state(self, batch: CandidateBatch) -> PenaltyState:
        raise NotImplementedError

    def create_fixed_state(self, batch: CandidateBatch, selected: np.ndarray, scope_ids: np.ndarray) -> PenaltyState:
        """A state that compares with the `selected` sequences [selected, length + 1] in `scope_ids`, and no others."""
        indices = np.arange(len(selected))
        extended_batch = CandidateBatch(  # the sequences become the candidates of a new group 0
            [len(batch.scope_ids) + indices[None, None], *batch.beam_indices],
            [selected[None, None, :, -1].astype(np.int64), *batch.token_ids],
            np.concatenate((batch.prefixes, selected[:, :-1])),
            np.concatenate((batch.scope_ids, scope_ids)),
            np.concatenate((batch.group_indices + 1, np.zeros_like(scope_ids))),
            batch.vocab_size,
        )
        state = self.create_penalty_state(extended_batch)
        state.add_selected(0, indices)
        return _FixedPenaltyState(state)

    def penalty(self, prefix: Tokens, tokens: list[int], picks: Picks) -> Sequence[float]:
        if not (picks and len(tokens)):
            return [0.0] * len(tokens)
        token_ids, selected = np.array([[tokens]]), np.array(list(picks))
        prefixes, zero = np.array([prefix], dtype=np.int64), np.zeros(1, dtype=np.int64)
        vocab_size = int(max(token_ids.max(), selected.max(), prefixes.max(initial=0))) + 1
        batch = CandidateBatch([np.zeros_like(token_ids)], [token_ids], prefixes, zero, zero, vocab_size)
        return self.create_fixed_state(batch, selected, zero.repeat(len(selected))).compute_penalties(0)[0].tolist()


def get_vectorized_diversity(function: DiversityLogitsProcessor) -> VectorizedDiversity | None:
    """`function`, if it is vectorized and its `penalty` is not overridden."""
    is_inherited = getattr(function.penalty, "__func__", None) is VectorizedDiversity.penalty
    return function if is_inherited and isinstance(function, VectorizedDiversity) else None
