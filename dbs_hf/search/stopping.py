"""Which candidates end a sequence, and when the whole search stops."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from dbs_hf.search.config import SearchConfig
from dbs_hf.search.state import BeamState, BeamStep, StepInput, encode_edges


class StopConditions(NamedTuple):
    eos_token_ids: Collection[int] = ()
    #: (sorted batch indices [rows], generated tokens [rows, length]) → whether a criterion ends each row.
    stops_sequence: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    #: (the selected candidates' flat slots in [batch_size, B], their tokens) → whether this is the groups' last step.
    stops_batch: Callable[[np.ndarray, np.ndarray], bool] | None = None
    #: (batch indices, tokens) of the backfill beams → whether they may stop too, after `stops_batch` was true.
    backfill_may_stop: Callable[[np.ndarray, np.ndarray], bool] = lambda batch_indices, token_ids: True


class StopChecker:
    """Stopping criteria are slow, so they are evaluated only on selected candidates, and cached for one step."""

    def __init__(self, conditions: StopConditions, vocab_size: int, config: SearchConfig) -> None:
        self.eos_token_count = len(conditions.eos_token_ids)
        #: A criterion may end every candidate, so the search for one that continues stops after this many.
        self.max_candidate_count = 256 + config.num_beams * (self.eos_token_count + 2)
        #: [vocab_size]: −inf for an EOS token, else 0.
        self.eos_mask = np.zeros(vocab_size, np.float32)
        self.eos_mask[[token_id for token_id in conditions.eos_token_ids if 0 <= token_id < vocab_size]] = -np.inf
        #: The length at which the groups' open beams finish. A timeout or a criterion may reduce it.
        self.final_length = self._max_new_tokens = config.max_new_tokens
        self._conditions = conditions
        self.clear_cache()

    def clear_cache(self) -> None:
        self._evaluated = self._stopped = np.empty(0, np.int64)  # edge keys

    def update_final_length(self, step: StepInput, beam_step: BeamStep) -> int:
        stops_batch, length = self._conditions.stops_batch, int(step.lengths[0])
        if stops_batch and length < self.final_length:
            sequences = step.beams.build_sequences(beam_step.selected.beam_indices, beam_step.selected.token_ids)
            self.final_length = length if stops_batch(beam_step.slots, sequences) else self.final_length
        return self.final_length

    def stops_backfill(self, batch_indices: np.ndarray, sequences: np.ndarray) -> bool:
        """Whether the backfill beams finish as `sequences` [rows, length], once the groups have stopped."""
        at_limit = sequences.shape[1] == self._max_new_tokens
        return at_limit or self._conditions.backfill_may_stop(batch_indices, sequences)

    def get_stop_mask(self, parents: BeamState, beam_indices: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """−inf for the candidates that are known to end, else 0."""
        mask = self.eos_mask.take(token_ids)
        if len(self._stopped):
            mask[np.isin(encode_edges(parents.nodes.take(beam_indices), token_ids), self._stopped)] = -np.inf
        return mask

    def evaluate_criteria(self, parents: BeamState, beam_indices: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """Evaluate the criteria on the candidates that are not cached. Return the beam indices of those that end."""
        if self._conditions.stops_sequence is None:
            return beam_indices[:0]
        keys = encode_edges(parents.nodes.take(beam_indices), token_ids)
        new = (~np.isin(keys, self._evaluated)).nonzero()[0]
        if not len(new):
            return beam_indices[:0]
        new = new[beam_indices[new].argsort(kind="stable")]
        sequences = parents.build_sequences(beam_indices[new], token_ids[new])
        stopped = new[self._conditions.stops_sequence(beam_indices[new] // parents.nodes.shape[1], sequences)]
        self._evaluated, self._stopped = np.append(self._evaluated, keys[new]), np.append(self._stopped, keys[stopped])
        return beam_indices[stopped]
