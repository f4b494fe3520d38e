"""`allowed_sequences`: a node's state is its node in the input's `Trie`."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch

from dbs_hf.constraints.base import Constraint, PerInput
from dbs_hf.errors import UsageError
from dbs_hf.search import DecodeBatch
from dbs_hf.trie import ROOT_NODE, Trie


class TrieConstraint(Constraint[int]):
    """One call's `allowed_sequences`.

    It passes through `generate` as the prefix function, so it has that position among the logits processors. The
    search reads all rows at once, with `get_allowed_tokens`. HF's greedy decoding and sampling call it row by row.
    """

    def __init__(self, allowed_sequences: Any, has_prefix_function: bool = False) -> None:
        if has_prefix_function:
            raise UsageError("Pass `allowed_sequences` or `prefix_allowed_tokens_fn`, but not both")
        is_shared = isinstance(allowed_sequences, Trie)
        tries = [allowed_sequences] if is_shared else allowed_sequences
        if not (isinstance(tries, list | tuple) and {isinstance(trie, Trie) for trie in tries} == {True}):
            raise UsageError(
                "`allowed_sequences` must be a dbs_hf.Trie, or a list with one for each input, "
                f"but is {allowed_sequences!r:.100}"
            )
        for index, trie in enumerate(tries):
            if not trie.max_length:
                raise UsageError(f"`allowed_sequences` allows nothing for input {index}: its Trie is empty")
        self._tries = PerInput[Trie]("allowed_sequences", tries, is_shared)
        self.max_length = max(trie.max_length for trie in tries)
        #: The trie and the row range of each run of the current step's rows.
        self._runs: list[tuple[Trie, slice]] = []
        self._prompt_length: int | None = None
        self._seen_batch_size = 0

    def require_termination(self, eos_token_ids: Collection[int], max_new_tokens: int) -> None:
        """Reject a sequence that neither ends in EOS nor reaches `max_new_tokens`: it could never be returned."""
        for trie in dict.fromkeys(self._tries.values):
            for token_id, length in trie.shortest_ending_with.items():
                if token_id not in eos_token_ids and length < max_new_tokens:
                    raise UsageError(
                        f"`allowed_sequences` holds a sequence of {length} tokens whose last, {token_id}, is not an "
                        "EOS token. Append the EOS token to each, or set `max_new_tokens` if all have that length."
                    )

    def always_starts_with(self, token_id: int) -> bool:
        return all(trie.get_next_tokens([]) == [token_id] for trie in self._tries.values)

    def __call__(self, batch_index: int, input_ids: torch.Tensor) -> list[int]:
        if self._prompt_length is None:
            self._prompt_length = len(input_ids)
        self._seen_batch_size = max(self._seen_batch_size, batch_index + 1)
        if len(input_ids) > self._prompt_length or batch_index >= len(self._tries.values):  # a mismatch is now certain
            self._tries.require_batch_size(self._seen_batch_size, "Trie")
        token_ids = self._tries.get_value(batch_index).get_next_tokens(input_ids[self._prompt_length :].tolist())
        # HF also calls this for finished rows, and rejects an empty list.
        return token_ids or [int(input_ids[-1])]

    def get_allowed_tokens(self, batch: DecodeBatch, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of tokens that each row allows, and all those tokens, row by row."""
        self._tries.require_batch_size(len(batch.tree.roots), "Trie")
        self._runs = list(self._split_rows(batch.batch_indices))
        if (highest_token := max(trie.highest_token for trie, _ in self._runs)) >= vocab_size:
            raise UsageError(
                f"`allowed_sequences` holds the token {highest_token}, but the model has {vocab_size} tokens"
            )
        states = np.array(self._update_states(batch))
        counts, token_ids = zip(*[trie.get_child_tokens(states[rows]) for trie, rows in self._runs], strict=True)
        return np.concatenate(counts), np.concatenate(token_ids)

    def _get_initial_state(self, batch_index: int) -> int:
        return ROOT_NODE

    def _advance_states(self, parent_ids: np.ndarray, token_ids: np.ndarray) -> list[int]:
        states = np.array(self._get_states(parent_ids))
        return np.concatenate([trie.get_children(states[rows], token_ids[rows]) for trie, rows in self._runs]).tolist()

    def _split_rows(self, batch_indices: np.ndarray) -> Iterator[tuple[Trie, slice]]:
        stop, counts = 0, np.bincount(batch_indices).tolist()
        for trie, indices in groupby(range(len(counts)), self._tries.get_value):
            start, stop = stop, stop + sum(counts[index] for index in indices)
            yield trie, slice(start, stop)
