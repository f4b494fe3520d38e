"""`required_phrases` and `force_words_ids`: each node's progress, from which the search allocates its beams."""

from collections.abc import Callable, Collection
from itertools import chain, zip_longest

import numpy as np
import torch

from dbs_hf.constraints.base import Constraint, PerInput
from dbs_hf.constraints.phrase_matcher import PhraseMatcher, PhraseState
from dbs_hf.errors import InputError, UsageError
from dbs_hf.search import DecodeBatch
from dbs_hf.search.constraint import Progress
from dbs_hf.search.transfers import copy_to_device


class PhraseConstraint(Constraint[PhraseState]):
    """One search's required phrases. It implements the search's `ProgressTracker`."""

    def __init__(
        self,
        matchers: PerInput[PhraseMatcher],
        eos_token_ids: Collection[int],
        max_new_tokens: int,
        overrides_bans: bool,
        follows_word: Collection[int],
    ) -> None:
        """`follows_word` has the batch indices of the prompts that end in a word."""
        self._overrides_bans, self._follows_word = overrides_bans, follows_word
        self.option = matchers.name
        self._matchers, self._eos_token_ids, self._max_new_tokens = matchers, eos_token_ids, max_new_tokens
        for index, matcher in enumerate(matchers.values):
            if (count := matcher.initial_state.progress.tokens_needed) > max_new_tokens:
                reason = f"`{self.option}` takes {count} tokens, but `max_new_tokens` is {max_new_tokens}"
                raise UsageError(reason) if matchers.is_shared else InputError(index, reason)

    def process_scores(
        self, batch: DecodeBatch, scores: torch.Tensor, process: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        """Apply the logits processors `process`. With `overrides_bans`, they cannot ban a token that a beam needs:
        one that continues a phrase, or begins one at the last step that leaves room for it."""
        states, vocab_size = self._update_states(batch), scores.shape[1]
        length = batch.tree.records[batch.nodes[0], 3]
        if not length and (highest_token := max(m.highest_token for m in self._matchers.values)) >= vocab_size:
            raise UsageError(f"`{self.option}` holds the token {highest_token}, but the model has {vocab_size} tokens")
        needed_cells = [
            row * vocab_size + token_id
            for row, state in enumerate(states if self._overrides_bans else ())
            for token_id in state.advancing_tokens
            if token_id in state.continuing_tokens or length + state.progress.tokens_needed >= self._max_new_tokens
        ]
        if not needed_cells:
            return process(batch, scores)
        ((cells,),) = copy_to_device([[np.array(needed_cells)]], scores.device)
        unprocessed = scores.reshape(-1).index_select(0, cells)
        flat_scores = process(batch, scores).reshape(-1)
        processed = flat_scores.index_select(0, cells)
        return flat_scores.index_copy_(0, cells, torch.where(processed.isneginf(), unprocessed, processed)).view_as(
            scores
        )

    def get_advancing_tokens(self, nodes: np.ndarray) -> np.ndarray:
        columns = zip_longest(*[state.advancing_tokens for state in self._get_states(nodes)], fillvalue=-1)
        return np.array(list(columns), np.int64).reshape(-1, len(nodes)).T

    def measure_progress(self, nodes: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        progress = np.zeros((*token_ids.shape, len(Progress._fields)))
        for row, state in enumerate(self._get_states(nodes)):
            if state.pending:
                children = [state if i in self._eos_token_ids else state[i] for i in token_ids[row].tolist()]
                progress[row].flat = np.fromiter(chain.from_iterable([child.progress for child in children]), float)
        return progress

    def _get_initial_state(self, batch_index: int) -> PhraseState:
        matcher = self._matchers.get_value(batch_index)
        return matcher.state_after_word if batch_index in self._follows_word else matcher.initial_state

    def _advance_states(self, parent_ids: np.ndarray, token_ids: np.ndarray) -> list[PhraseState]:
        return [state[i] for state, i in zip(self._get_states(parent_ids), token_ids.tolist(), strict=True)]
