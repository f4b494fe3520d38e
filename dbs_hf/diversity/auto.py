"""The diversity function that needs no tuning."""

import numpy as np

from dbs_hf.diversity.counts import NGramCounts, TokenPresence
from dbs_hf.diversity.vectorized import CandidateBatch, PenaltyState, VectorizedDiversity

#: A group is late if its scope already has this many selected candidates.
_LATE_THRESHOLD = 20
#: A late group's weights for the trigram penalty, and for a token that occurs in a selected sequence.
_LATE_TRIGRAM_WEIGHT, _LATE_TOKEN_WEIGHT = 0.35, 1.1


class AutoDiversity(VectorizedDiversity):
    """log(1 + c), where c counts the trigram that a candidate completes, in the sequences that earlier groups selected.

    Subtracting that divides a token's probability by (1 + c) ** λ, which is D'Hondt's rule for apportionment.
    Groups that reach the same context thus split over its next tokens in proportion to p ** (1 / λ): widely where
    the model is uncertain, and not at all where it is confident, for any model and any number of groups.

    That finds new wordings, but often of the same content. So after 20 selected candidates, groups favour new tokens:
    their penalty is 0.35 of the above, plus 1.1 for a token that occurs anywhere in the selected sequences.

    It takes no arguments, and `diversity="auto"` selects it.

    Example:
        >>> model.generate(**inputs, diversity="auto", num_return_sequences=5)  # searches 20 beams, and returns 5
    """

    name = "auto"
    default_strength = 1.1
    first_group_share = 0.2

    def create_penalty_state(self, batch: CandidateBatch) -> PenaltyState:
        trigrams = NGramCounts(batch, 3, from_start=True, transform=np.log1p)
        has_late_groups = np.bincount(batch.scope_ids).max() > _LATE_THRESHOLD
        return _AutoPenaltyState(batch, trigrams) if has_late_groups else trigrams


class _AutoPenaltyState:
    def __init__(self, batch: CandidateBatch, trigrams: PenaltyState) -> None:
        self._trigrams, self._tokens = trigrams, TokenPresence(batch)
        #: Per group [batch_size, top_k].
        self._scope_ids = [scope_ids for beams in batch.beam_indices for scope_ids in batch.scope_ids.take(beams)]
        #: [scopes]. Counting stops once all remaining groups are late.
        self._selected_counts = np.zeros(batch.scope_count, np.int64)
        self._all_late = False

    def compute_penalties(self, group: int) -> np.ndarray:
        penalties = self._trigrams.compute_penalties(group)
        if self._all_late:
            return self._compute_late_penalties(group, penalties)
        is_late = self._selected_counts.take(self._scope_ids[group]) >= _LATE_THRESHOLD
        if not is_late.any():
            return penalties
        return np.where(is_late, self._compute_late_penalties(group, penalties), penalties)

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        self._trigrams.add_selected(group, indices)
        self._tokens.add_selected(group, indices)
        if not self._all_late:
            np.add.at(self._selected_counts, self._scope_ids[group].take(indices), 1)
            self._all_late = bool(self._selected_counts.min() >= _LATE_THRESHOLD)

    def _compute_late_penalties(self, group: int, trigram_penalties: np.ndarray) -> np.ndarray:
        return _LATE_TOKEN_WEIGHT * self._tokens.compute_penalties(group) + _LATE_TRIGRAM_WEIGHT * trigram_penalties
