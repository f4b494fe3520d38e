"""`json_schema`, `regex` and `grammar`: an llguidance matcher per node masks the next token."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
lazy import llguidance

from dbs_hf.constraints.base import Constraint, PerInput
from dbs_hf.constraints.vocabulary import Vocabulary
from dbs_hf.errors import UsageError
from dbs_hf.search import DecodeBatch
from dbs_hf.search.state import encode_edges
from dbs_hf.search.transfers import copy_to_device


@dataclass(slots=True)
class _GrammarState:
    #: None for an input without a grammar.
    matcher: llguidance.LLMatcher | None
    batch_index: int
    text: bytes = b""
    #: The bytes with which every continuation begins.
    forced_text: bytes = b""
    #: One bit per token, set if it may follow. It is computed when the node runs.
    bitmask: bytes = b""

    def allows_token(self, token_id: int) -> bool:
        return bool(self.bitmask[token_id >> 3] >> (token_id & 7) & 1)


class GrammarConstraint(Constraint[_GrammarState]):
    """One search's grammars. It implements the search's `SequenceValidator`."""

    def __init__(
        self, matchers: PerInput[llguidance.LLMatcher | None], vocabulary: Vocabulary, eos_token_ids: Collection[int]
    ) -> None:
        self.option = matchers.name
        self._matchers, self._vocabulary, self._eos_token_ids = matchers, vocabulary, eos_token_ids
        #: This step's evaluated candidates, by (node, token): their states, and whether they are redundant.
        self._children: dict[tuple[int, int], _GrammarState] = {}
        self._is_redundant: dict[tuple[int, int], bool] = {}
        #: By the hash of (batch index, text): the best log-probability among the nodes, and this step's candidates.
        self._node_log_probs: dict[int, float] = {}
        self._candidate_log_probs: dict[int, float] = {}

    def mask_scores(self, batch: DecodeBatch, scores: torch.Tensor) -> torch.Tensor:
        """Set the forbidden tokens of `scores` [rows, vocab_size] to −inf, with one upload of a bit per token."""
        states, vocab_size = self._update_states(batch), scores.shape[1]
        self._tree, self._children, self._is_redundant, self._candidate_log_probs = batch.tree, {}, {}, {}
        for state, log_prob in zip(states, batch.tree.log_probs.take(batch.nodes).tolist(), strict=True):
            key = hash((state.batch_index, state.text))
            self._node_log_probs[key] = max(log_prob, self._node_log_probs.get(key, log_prob))
        ((words,),) = copy_to_device([[self._build_bitmasks(states, vocab_size).view(np.int64)]], scores.device)
        biases = _get_bias_table(scores.device).index_select(0, words.view(torch.uint8).flatten().int())
        return scores.add_(biases.view(len(scores), -1)[:, :vocab_size])

    def is_valid(self, node: int, token_id: int) -> bool:
        matcher = self._get_final_matcher(node, token_id)
        return matcher is None or (not matcher.is_error() and matcher.is_accepting())

    def could_continue(self, node: int, token_id: int) -> bool:
        matcher = self._get_final_matcher(node, token_id)
        return not (matcher is None or token_id in self._eos_token_ids or matcher.is_stopped())

    def normalize_text(self, text: str) -> str:
        """JSON texts with equal values become equal, whatever their escapes, number formats and key order."""
        if self.option != "json_schema":
            return text
        try:
            return json.dumps(json.loads(text, parse_float=_parse_float), sort_keys=True, ensure_ascii=False)
        except ValueError:  # this input has no schema
            return text

    def find_forced(self, nodes: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """A token is forced if the grammar dictates all of its bytes."""
        first_node = min(self._states)  # a step's nodes are consecutive. NULL_NODE is clipped to any of them.
        forced_lengths = np.zeros(len(self._states), np.int64)
        for node, state in self._states.items():
            forced_lengths[node - first_node] = len(state.forced_text)
        token_lengths = self._vocabulary.token_lengths.take(token_ids, mode="clip")
        return (token_lengths > 0) & (token_lengths <= forced_lengths.take(nodes - first_node, mode="clip"))

    def find_redundant(self, nodes: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        edges = [edge for edge, is_redundant in self._is_redundant.items() if is_redundant]
        return np.isin(encode_edges(nodes, token_ids), encode_edges(*np.array(edges, np.int64).reshape(-1, 2).T))

    def evaluate_candidates(self, nodes: np.ndarray, token_ids: np.ndarray, log_probs: np.ndarray) -> bool:
        log_probs = log_probs + self._tree.log_probs.take(nodes)
        order, has_redundant = (-log_probs).argsort(kind="stable"), False
        for node, token_id, log_prob in zip(*(a[order].tolist() for a in (nodes, token_ids, log_probs)), strict=True):
            if (node, token_id) not in self._is_redundant:
                self._is_redundant[node, token_id] = self._is_retokenization(node, token_id, log_prob)
                has_redundant |= self._is_redundant[node, token_id]
        return has_redundant

    def _is_retokenization(self, node: int, token_id: int, log_prob: float) -> bool:
        """Whether a candidate could only write, in other tokens, what another candidate or an earlier beam writes."""
        parent, piece = self._states[node], self._vocabulary.get_bytes(token_id)
        if parent.matcher is None or not piece or token_id in self._eos_token_ids:
            return False
        child = self._get_child(node, token_id)
        if child.forced_text:  # under `yes|no`, "y" is a detour to "yes"
            canonical = self._vocabulary.encode_prefix(piece + child.forced_text)[0]
            if len(self._vocabulary.token_bytes[canonical]) > len(piece) and parent.allows_token(canonical):
                return True
        key = hash((child.batch_index, child.text))
        if log_prob <= max(self._node_log_probs.get(key, -np.inf), self._candidate_log_probs.get(key, -np.inf)):
            return True
        self._candidate_log_probs[key] = log_prob
        return False

    def _get_initial_state(self, batch_index: int) -> _GrammarState:
        if (matcher := self._matchers.get_value(batch_index)) is None:
            return _GrammarState(None, batch_index)
        matcher = matcher.deep_copy()
        return _GrammarState(matcher, batch_index, b"", matcher.compute_ff_bytes())

    def _advance_states(self, parent_ids: np.ndarray, token_ids: np.ndarray) -> list[_GrammarState]:
        return list(map(self._get_child, parent_ids.tolist(), token_ids.tolist(), strict=True))

    def _get_child(self, node: int, token_id: int) -> _GrammarState:
        parent, piece = self._states[node], self._vocabulary.get_bytes(token_id)
        if parent.matcher is None or not (piece or parent.text):  # the text starts after a forced BOS token
            return parent
        if (node, token_id) not in self._children:
            matcher = parent.matcher.deep_copy()
            forced_text = matcher.compute_ff_bytes() if matcher.consume_token(token_id) else b""
            self._children[node, token_id] = _GrammarState(
                matcher, parent.batch_index, parent.text + piece, forced_text
            )
        return self._children[node, token_id]

    def _get_final_matcher(self, node: int, token_id: int) -> llguidance.LLMatcher | None:
        return (self._states[node] if token_id in self._eos_token_ids else self._get_child(node, token_id)).matcher

    def _build_bitmasks(self, states: list[_GrammarState], vocab_size: int) -> np.ndarray:
        """uint8 [rows, a multiple of 8]. The model's EOS tokens replace the matcher's."""
        matcher_eos_id = len(self._vocabulary.token_bytes)
        bitmasks = np.zeros((len(states), 8 * (max(vocab_size, matcher_eos_id) // 64 + 1)), np.uint8)
        may_end = np.ones(len(states), np.uint8)
        for row, state in enumerate(states):
            if state.matcher is None:
                bitmasks[row] = 0xFF
                continue
            state.bitmask = state.matcher.compute_bitmask()
            if state.matcher.stop_reason().endswith("TooComplex"):
                raise UsageError(f"`{self.option}` is too complex to generate: {state.matcher.get_error():.300}")
            if may_continue := not state.matcher.is_error():
                bitmasks[row, : len(state.bitmask)] = np.frombuffer(state.bitmask, np.uint8)
                bitmasks[row, matcher_eos_id >> 3] &= ~np.uint8(1 << (matcher_eos_id & 7))
            may_end[row] = may_continue and state.matcher.is_accepting()
        for token_id in self._eos_token_ids:
            if 0 <= token_id < vocab_size:
                column, shift = bitmasks[:, token_id >> 3], token_id & 7
                column[:] = column & ~np.uint8(1 << shift) | may_end << shift
        return bitmasks


@cache
def _get_bias_table(device: torch.device) -> torch.Tensor:
    """[256, 8]: for each bit of a byte, 0 if it is set and −inf if not."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.from_numpy(np.where(bits, 0, -np.inf).astype(np.float32)).to(device)


def _parse_float(text: str) -> float | int:
    value = float(text)
    return int(value) if value.is_integer() else value
