"""`hotwords`: a bonus for each token of a hotword, from an Aho-Corasick automaton over token ids.

A sequence's bonus counts the tokens of its complete hotwords and of its current partial match. A token's bias is the
change in that count, so a match that fails returns its bonus. Each hotword earns it once, or loops would win.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from dbs_hf.constraints.base import Constraint, PerInput
from dbs_hf.constraints.vocabulary import Vocabulary, is_unspaced
from dbs_hf.diversity import Tokens
from dbs_hf.search import DecodeBatch
from dbs_hf.search.transfers import copy_to_device

DEFAULT_HOTWORD_BIAS = 3.0


@dataclass(eq=False, slots=True)
class _Node:
    """A prefix of a hotword's tokens."""

    depth: int = 0
    children: dict[int, _Node] = field(default_factory=dict)
    #: The node of its longest proper suffix. None at the root.
    failure: _Node | None = None
    #: The longest hotword that ends here, and its number of tokens.
    match: tuple[str, int] | None = None
    #: The hotwords that have this prefix.
    hotwords: set[str] = field(default_factory=set)

    def follow_token(self, token_id: int) -> _Node:
        node = self
        while token_id not in node.children and node.failure:
            node = node.failure
        return node.children.get(token_id, node)


class _HotwordState(NamedTuple):
    node: _Node
    #: The hotwords that have earned their bonus, and their number of tokens.
    credited: frozenset[str] = frozenset()
    credited_count: int = 0
    #: How many tokens of the partial match `credited_count` includes.
    overlap: int = 0

    @property
    def token_count(self) -> int:
        return self.credited_count + self.node.depth - self.overlap

    def credit_match(self, continues_word: bool) -> _HotwordState:
        """Credit the hotword that ends here, unless the next token lengthens it to another word."""
        hotword, length = self.node.match or ("", 0)
        if not hotword or hotword in self.credited or (continues_word and not is_unspaced(hotword[-1])):
            return self
        count = self.credited_count + min(length, self.node.depth - self.overlap)
        return _HotwordState(self.node, self.credited | {hotword}, count, self.node.depth)

    def follow_token(self, token_id: int, continues_word: bool) -> _HotwordState:
        node, credited, count, overlap = self.credit_match(continues_word)
        child = node.follow_token(token_id)
        while child.failure and child.hotwords <= credited:  # a repetition gets no bonus for its partial match
            child = child.failure
        return _HotwordState(child, credited, count, max(overlap - (node.depth + 1 - child.depth), 0))


class HotwordAutomaton:
    def __init__(self, hotwords: Sequence[str], vocabulary: Vocabulary) -> None:
        self.root = _Node()
        #: The start of an output, where a hotword needs no leading space.
        self.start = _Node(failure=self.root)
        for hotword in hotwords:
            _insert_hotword(self.root, hotword, vocabulary.encode_phrase(hotword, "hotwords"))
            if is_unspaced(hotword[0]):
                _insert_hotword(self.root, hotword, vocabulary.encode(hotword.encode()))
            elif not vocabulary.strips_leading_space:
                _insert_hotword(self.start, hotword, vocabulary.encode(hotword.encode()))
        #: By hotword: the tokens that begin it at the root.
        self.first_tokens: dict[str, list[int]] = {hotword: [] for hotword in hotwords}
        for token_id, child in self.root.children.items():
            for hotword in child.hotwords:
                self.first_tokens[hotword].append(token_id)
        queue = deque([self.root, self.start])
        while queue:
            node = queue.popleft()
            for token_id, child in node.children.items():
                child.failure = node.failure.follow_token(token_id) if node.failure else node
                child.match = child.match or child.failure.match
                queue.append(child)


class HotwordConstraint(Constraint[_HotwordState]):
    def __init__(self, automata: PerInput[HotwordAutomaton], vocabulary: Vocabulary, bias: float) -> None:
        self._automata, self._bias = automata, bias
        self._continues_word = vocabulary.continues_word
        #: On the device: whether a token begins a hotword [automata, vocab_size], and `_continues_word` [vocab_size].
        self._indicators: tuple[torch.Tensor, torch.Tensor] | None = None

    def add_bias(self, batch: DecodeBatch, scores: torch.Tensor) -> torch.Tensor:
        """Add each token's bias to `scores` [rows, vocab_size], with one upload."""
        states, vocab_size = self._update_states(batch), scores.shape[1]
        # [rows, 2]: the change for a token that matches nothing, if it starts a new word and if it continues one.
        resets = [[s.credit_match(glued).credited_count - s.token_count for glued in (False, True)] for s in states]
        corrections = {}  # by flat index, for the tokens that extend a partial match or begin a credited hotword
        for row, state in enumerate(states):
            node, automaton = state.node, self._automata.get_value(batch.batch_indices[row])
            token_ids = [i for hotword in state.credit_match(False).credited for i in automaton.first_tokens[hotword]]
            while node.failure:
                token_ids += node.children
                node = node.failure
            for token_id in token_ids:
                if token_id < vocab_size:
                    child = self._advance_state(state, token_id)
                    partial_count = child.token_count - child.credited_count
                    corrections[row * vocab_size + token_id] = partial_count - (token_id in automaton.root.children)
        arrays: list[np.ndarray] = [np.array(resets, np.float32), np.fromiter(corrections, np.int64)]
        arrays.append(np.fromiter(corrections.values(), np.float32))
        ((offsets, cells, values),) = copy_to_device([arrays], scores.device)
        begins_hotword, continues_word = self._indicators = self._indicators or self._build_indicators(scores)
        changes = torch.addcmul(offsets[:, :1], offsets[:, 1:] - offsets[:, :1], continues_word)
        changes += begins_hotword if self._automata.is_shared else begins_hotword[batch.device_batch_indices]
        changes.view(-1).index_add_(0, cells, values)
        return scores.add_(changes, alpha=self._bias)

    def compute_bonus(self, batch_index: int, token_ids: Tokens) -> float:
        """The sum of the biases that `add_bias` gave a sequence."""
        return self._bias * reduce(self._advance_state, token_ids, self._get_initial_state(batch_index)).token_count

    def _get_initial_state(self, batch_index: int) -> _HotwordState:
        return _HotwordState(self._automata.get_value(batch_index).start)

    def _advance_states(self, parent_ids: np.ndarray, token_ids: np.ndarray) -> list[_HotwordState]:
        return list(map(self._advance_state, self._get_states(parent_ids), token_ids.tolist(), strict=True))

    def _advance_state(self, state: _HotwordState, token_id: int) -> _HotwordState:
        return state.follow_token(token_id, token_id < len(self._continues_word) and self._continues_word[token_id])

    def _build_indicators(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        vocab_size, token_count = scores.shape[1], len(self._continues_word)
        rows = np.zeros((len(self._automata.values) + 1, max(vocab_size, token_count)), np.float32)
        for row, automaton in zip(rows, self._automata.values, strict=False):
            row[list(automaton.root.children)] = 1
        rows[-1, :token_count] = self._continues_word
        indicators = torch.from_numpy(rows[:, :vocab_size].copy()).to(scores.device)
        return indicators[:-1], indicators[-1]


def _insert_hotword(node: _Node, hotword: str, token_ids: Tokens | None) -> None:
    if token_ids:
        for token_id in token_ids:
            node = node.children.setdefault(token_id, _Node(node.depth + 1))
            node.hotwords.add(hotword)
        node.match = hotword, len(token_ids)
