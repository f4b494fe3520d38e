"""The interface of all constraints: a node's state derives from its parent's state and one token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dbs_hf.errors import UsageError
from dbs_hf.search import DecodeBatch


class PerInput[Value](NamedTuple):
    """The value of the option `name`: one for all inputs if `is_shared`, and otherwise one for each."""

    name: str
    values: Sequence[Value]
    is_shared: bool

    def get_value(self, batch_index: int) -> Value:
        return self.values[0 if self.is_shared else batch_index]

    def require_batch_size(self, batch_size: int, noun: str = "entry") -> None:
        if not self.is_shared and batch_size != len(self.values):
            raise UsageError(
                f"`{self.name}` must have one {noun} for each input, but has {len(self.values)}, "
                f"and the call has {'at least ' * (batch_size > len(self.values))}{batch_size} inputs"
            )


class Constraint[State](ABC):
    """Holds the states of the current step's nodes, on the host. Beams that share a node share its state."""

    _states: dict[int, State]

    @abstractmethod
    def _get_initial_state(self, batch_index: int) -> State: ...

    @abstractmethod
    def _advance_states(self, parent_ids: np.ndarray, token_ids: np.ndarray) -> list[State]:
        """The state after each (parent node, token) pair. It must leave the parents' states unchanged."""

    def _update_states(self, batch: DecodeBatch) -> list[State]:
        """Return the state of each row, and drop those of the previous step. Call it once per step."""
        parent_ids, token_ids, _, lengths = batch.tree.records.take(batch.nodes, 0).T
        if lengths[0]:
            states = self._advance_states(parent_ids, token_ids)
        else:
            states = [self._get_initial_state(index) for index in batch.batch_indices.tolist()]
        self._states = dict(zip(batch.nodes.tolist(), states, strict=True))
        return states

    def _get_states(self, nodes: np.ndarray) -> list[State]:
        return [self._states[node] for node in nodes.tolist()]
