"""The search's state: the prefix tree, the open beams, and the input and result of a step."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

#: The node of an empty slot.
NULL_NODE = 0


def encode_edges(parent_ids: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """One integer key for each (parent node, token) pair."""
    return (parent_ids << 28) + token_ids


class PrefixTree:
    """One node for each distinct prefix of each input. Beams with equal tokens share a node, and so a model row.

    Node ids follow the order of creation. The ids from 1 to `batch_size` are the roots, which have no tokens.
    """

    def __init__(self, batch_size: int) -> None:
        self.size = batch_size + 1
        self.roots = np.arange(1, self.size)
        #: [capacity, 4]: each node's parent id, last token id, batch index and length.
        self.records = np.zeros((self.size, 4), np.int64)
        self.records[self.roots, 2] = range(batch_size)
        #: [capacity]: the cumulative log-probability, with no penalty.
        self.log_probs = np.zeros(self.size)
        self.log_probs[NULL_NODE] = -np.inf
        self._child_index: dict[int, int] = {}

    def add_children(self, parent_ids: np.ndarray, token_ids: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
        """Return the node of each (parent, token) pair, creating those that do not exist."""
        index = self._child_index
        first_id = self.size - len(index)
        keys = encode_edges(parent_ids, token_ids).tolist()
        nodes = np.array([index.setdefault(key, first_id + len(index)) for key in keys], np.int64)
        self.size = first_id + len(index)
        if self.size > len(self.log_probs):
            self.records = np.concatenate((self.records, np.zeros((self.size, 4), np.int64)))
            self.log_probs = np.concatenate((self.log_probs, np.zeros(self.size)))
        records = self.records.take(parent_ids, 0)
        records[:, 0], records[:, 1] = parent_ids, token_ids
        records[:, 3] += 1
        self.records[nodes] = records
        self.log_probs[nodes] = self.log_probs.take(parent_ids) + log_probs
        return nodes

    def has_children(self, parent_ids: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """Whether each (parent, token) pair is a node."""
        keys = encode_edges(parent_ids, token_ids)
        return np.fromiter(map(self._child_index.__contains__, keys.ravel().tolist()), bool).reshape(keys.shape)

    def clear_child_index(self) -> None:
        """Free the index. Nodes that have children must get no more after this call."""
        self._child_index = {}

    def get_paths(self, nodes: np.ndarray) -> np.ndarray:
        """[nodes, max_length + 1]: the path from the root to each of `nodes`, right-padded with NULL_NODE."""
        lengths, parent_ids = self.records[nodes, 3], self.records[: self.size, 0].copy()
        ancestors = np.full((lengths.max() + 2, len(nodes)), NULL_NODE)
        for row in ancestors[:-1]:
            row[:] = nodes
            nodes = parent_ids.take(nodes)
        distances = np.maximum(lengths[:, None] - np.arange(len(ancestors) - 1), -1)
        return ancestors[distances, np.arange(len(lengths))[:, None]]

    def compute_beam_indices(self) -> np.ndarray:
        """Each node's index among its input's nodes of equal length: which of the B rows scores it."""
        _, _, batch_indices, lengths = self.records[: self.size].T
        levels = lengths * len(self.roots) + batch_indices
        levels[NULL_NODE] = -1
        order = levels.argsort(kind="stable")
        counts = np.bincount(levels + 1)
        beam_indices = np.empty_like(order)
        beam_indices[order] = np.arange(self.size) - (counts.cumsum() - counts).repeat(counts)
        return beam_indices


class BeamCandidates(NamedTuple):
    """Beams, each followed by one token. All fields have the same shape."""

    #: Flat indices into [batch_size, num_slots].
    beam_indices: np.ndarray
    token_ids: np.ndarray
    log_probs: np.ndarray
    #: Cumulative scores, including the diversity penalties of all steps so far.
    scores: np.ndarray

    def select(self, index: np.ndarray) -> BeamCandidates:
        return BeamCandidates(*(field[index] for field in self))

    @staticmethod
    def concatenate(parts: list[BeamCandidates]) -> BeamCandidates:
        return parts[0] if len(parts) == 1 else BeamCandidates(*map(np.concatenate, zip(*parts, strict=True)))


class BeamState(NamedTuple):
    """The open beams. Each group has a contiguous range of an input's slots, with its best beam first."""

    #: [batch_size, num_slots], NULL_NODE in an empty slot.
    nodes: np.ndarray
    #: [batch_size, num_slots]: cumulative penalised scores, −inf in an empty slot.
    scores: np.ndarray
    #: [batch_size, num_slots, length]: the generated tokens.
    token_ids: np.ndarray

    @staticmethod
    def create_empty(batch_size: int, num_slots: int, length: int) -> BeamState:
        shape = batch_size, num_slots
        return BeamState(np.full(shape, NULL_NODE), np.full(shape, -np.inf), np.zeros((*shape, length), np.int32))

    @staticmethod
    def concatenate(parts: list[BeamState]) -> BeamState:
        return BeamState(*(np.concatenate(fields, axis=1) for fields in zip(*parts, strict=True)))

    @property
    def length(self) -> int:
        return self.token_ids.shape[2]

    @property
    def flat_token_ids(self) -> np.ndarray:
        return self.token_ids.reshape(self.nodes.size, self.length)

    def build_sequences(self, beam_indices: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """[candidates, length + 1]: the tokens of each beam, followed by its entry of `token_ids`."""
        return np.concatenate((self.flat_token_ids.take(beam_indices, 0), token_ids[:, None]), axis=1, dtype=np.int32)

    def append_tokens(self, selected: BeamCandidates, slots: np.ndarray, num_slots: int, tree: PrefixTree) -> BeamState:
        """The next step's beams, with `selected` in the flat `slots`, which ascend within each input."""
        beam_indices, token_ids, log_probs, scores = selected
        beams = BeamState.create_empty(len(self.nodes), num_slots, self.length + 1)
        beams.nodes.put(slots, tree.add_children(self.nodes.take(beam_indices), token_ids, log_probs))
        beams.scores.put(slots, scores)
        beams.flat_token_ids[slots] = self.build_sequences(beam_indices, token_ids)
        return beams


class GroupLayout:
    """The slots of the consecutive groups `group_ids`, which take a step together."""

    def __init__(self, group_sizes: list[int], group_ids: range, batch_size: int) -> None:
        self.group_ids = group_ids
        self.sizes = np.array(group_sizes[group_ids.start : group_ids.stop])
        self.first_slots = self.sizes.cumsum() - self.sizes
        self.num_slots = int(self.sizes.sum())
        #: The number of beams in the groups before `group_ids`.
        self.slot_offset = sum(group_sizes[: group_ids.start])
        #: [batch_size × num_slots]: each beam's input, and its group as an index into `group_ids`.
        self.batch_indices = np.arange(batch_size).repeat(self.num_slots)
        self.group_indices = np.tile(np.arange(len(group_ids)).repeat(self.sizes), batch_size)
        #: For each bucket, its flat slots [groups, batch_size, group_size].
        self.buckets: list[np.ndarray] = []
        slots = np.arange(batch_size * self.num_slots).reshape(batch_size, -1)
        for size, groups in groupby(self.sizes.tolist()):
            bucket, slots = np.split(slots, [size * len(list(groups))], axis=1)
            self.buckets.append(bucket.reshape(batch_size, -1, size).transpose(1, 0, 2).copy())

    def create_initial_beams(self, tree: PrefixTree) -> BeamState:
        """Each group starts with one beam, which has no tokens."""
        beams = BeamState.create_empty(len(tree.roots), self.num_slots, 0)
        beams.nodes[:, self.first_slots], beams.scores[:, self.first_slots] = tree.roots[:, None], 0
        return beams


class StepInput(NamedTuple):
    layout: GroupLayout
    beams: BeamState
    #: [groups]: the length of each group's sequences after this step.
    lengths: np.ndarray
    #: [batch_size × num_slots]: penalties apply within a scope, which is one input at one time step.
    scope_ids: np.ndarray
    #: The sequences [selected, length + 1] that earlier iterations selected in these scopes, and their scope ids.
    previously_selected: tuple[np.ndarray, np.ndarray] | None = None


class BeamStep(NamedTuple):
    """The result of one step's selection."""

    #: Each group's best candidates that do not end, and their flat destination slots.
    selected: BeamCandidates
    slots: np.ndarray
    #: The candidates that end and rank within their group's size.
    finished: BeamCandidates | None = None
    #: Whether each of `finished` ranks first in its group.
    finished_is_best: np.ndarray | None = None

    def filter_selected(self, mask: np.ndarray) -> BeamStep:
        return BeamStep(self.selected.select(mask), self.slots[mask])
