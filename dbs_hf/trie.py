"""A trie of token sequences, stored as one sorted array for batched prefix lookups."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from dbs_hf.errors import UsageError

#: A node's key is its parent's index times this, plus its token id.
_STRIDE = 2**32
ROOT_NODE = 0


class Trie:
    """The sequences that `generate(allowed_sequences=...)` may produce.

    Args:
        sequences: Lists of token ids, or the rows of an array. Each holds the generated tokens only, with the EOS
            token: no prompt, and no decoder start token. Order and duplicates do not matter.

    Example:
        >>> titles = Trie(tokenizer(["Paris", "Berlin", "London"]).input_ids)
        >>> model.generate(**inputs, num_beams=3, num_return_sequences=3, allowed_sequences=titles)
    """

    def __init__(self, sequences: Iterable[Sequence[int]] | np.ndarray | torch.Tensor) -> None:
        tokens, lengths = _flatten_sequences(sequences)
        #: The highest token id, or −1 if there are no sequences.
        self.highest_token = int(tokens.max()) if len(tokens) else -1
        #: For each token that some sequence ends with, the length of the shortest that does.
        self.shortest_ending_with: dict[int, int] = {}
        #: The length of the longest sequence.
        self.max_length = 0

        # Nodes are numbered level by level in the order of their keys, so all keys are sorted and siblings lie
        # together. The root is node 0. The last node has no children, and represents any prefix outside the trie.
        keys = array("q", [-1])
        # [num_unfinished]: each sequence's next index in `tokens`, and its current node.
        indices, nodes = lengths.cumsum(dtype=np.int64) - lengths, np.zeros(len(lengths), dtype=np.int64)
        while len(indices):
            nodes = nodes * _STRIDE + tokens[indices]
            order = nodes.argsort(kind="stable")  # fast, since the parents are in order already
            nodes = nodes[order]
            indices, lengths = indices[order], lengths[order]
            del order
            nodes = self._add_level(keys, nodes)
            continues = lengths > self.max_length
            for token in np.unique(tokens[indices[~continues]]).tolist():
                self.shortest_ending_with.setdefault(token, self.max_length)
            nodes = nodes[continues]
            indices, lengths = indices[continues] + 1, lengths[continues]
        keys.append(2**63 - 1)
        self._keys = np.frombuffer(keys, dtype=np.int64)

    def _add_level(self, keys: array, new_keys: np.ndarray) -> np.ndarray:
        """Append the unique values of the sorted `new_keys` to `keys`, and return the node index of each."""
        is_first = np.concatenate(([True], new_keys[1:] != new_keys[:-1]))
        first_node = len(keys)
        keys.frombytes(new_keys[is_first].view(np.uint8).data)
        self.max_length += 1
        return is_first.cumsum() + (first_node - 1)

    def get_children(self, nodes: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """The node that each of `token_ids` leads to from its entry of `nodes`."""
        keys = nodes * _STRIDE + token_ids
        children = self._keys.searchsorted(keys)
        return np.where(self._keys[children] == keys, children, len(self._keys) - 1)

    def get_child_tokens(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of tokens that may follow each of `nodes`, and all those tokens, ascending within a node."""
        starts, stops = self._keys.searchsorted((nodes * _STRIDE, (nodes + 1) * _STRIDE))
        counts = stops - starts
        children = np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts)
        return counts, self._keys[children] & (_STRIDE - 1)

    def get_next_tokens(self, prefix: Sequence[int]) -> list[int]:
        """The tokens that may follow `prefix`, in ascending order."""
        nodes = np.array([ROOT_NODE])
        for token_id in prefix:
            nodes = self.get_children(nodes, np.array([token_id]))
        return self.get_child_tokens(nodes)[1].tolist()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A trie that was pickled by version 0.2 has a list with one entry per level in place of `max_length`."""
        vars(self).update({"max_length": len(state.get("_fan_outs", ()))} | state)


def _flatten_sequences(sequences: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return all token ids in one array, and the length of each sequence."""
    tokens, lengths = array("I"), array("I")
    if isinstance(sequences, torch.Tensor):
        sequences = sequences.cpu().numpy()  # whose rows are much faster to iterate over
    for sequence in sequences:
        start = len(tokens)
        try:
            tokens.extend(sequence.tolist() if hasattr(sequence, "tolist") else sequence)
        except TypeError, OverflowError:
            del tokens[start:]
        if len(tokens) == start:
            raise UsageError(
                f"Each sequence of a Trie must hold one or more token ids, which are integers of at least 0, "
                f"but sequence {len(lengths)} is {sequence!r:.200}"
            )
        lengths.append(len(tokens) - start)
    return np.frombuffer(tokens, dtype=np.uint32), np.frombuffer(lengths, dtype=np.uint32)
