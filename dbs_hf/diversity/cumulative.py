"""Cumulative diversity: a Hamming penalty that decays as two sequences diverge."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain

import numpy as np

from dbs_hf.diversity.counts import TokenCounts
from dbs_hf.diversity.vectorized import CandidateBatch, PenaltyState, VectorizedDiversity
from dbs_hf.errors import UsageError, require_number


@dataclass(eq=False)
class CumulativeDiversity(VectorizedDiversity):
    """Hamming, with each match weighted by exp(−d / gamma), d being the number of earlier positions that differ.

    The paper leaves the form open. fairseq's function of this name is another one, which grows with agreement.

    Args:
        gamma: Above 0. The higher it is, the more slowly the penalty decays as two sequences diverge.
            `diversity="cumulative"` selects the default.

    Example:
        >>> model.generate(**inputs, num_beams=6, num_return_sequences=6, diversity=CumulativeDiversity(gamma=2.0))
    """

    name = "cumulative"
    gamma: float = 1.0

    def __post_init__(self) -> None:
        self.gamma = require_number("gamma", self.gamma, minimum=0)
        if self.gamma == 0:
            raise UsageError("`gamma` must be above 0, but is 0")

    def create_penalty_state(self, batch: CandidateBatch) -> PenaltyState:
        return _DecayedTokenCounts(batch, self.gamma)


class _DecayedTokenCounts(TokenCounts):
    #: Prefixes are compared in chunks of about this many tokens.
    _CHUNK_SIZE = 2**22

    def __init__(self, batch: CandidateBatch, gamma: float) -> None:
        super().__init__(batch, batch.scope_ids, batch.scope_count)
        self._gamma = gamma
        self._prefixes = batch.prefixes
        self._beam_indices = list(chain(*batch.beam_indices))
        #: By cell: the beams of its selected candidates.
        self._selected_beams: defaultdict[int, list[int]] = defaultdict(list)

    def compute_penalties(self, group: int) -> np.ndarray:
        penalties = super().compute_penalties(group)
        matched = penalties.ravel().nonzero()[0]
        size = max(int(self._CHUNK_SIZE / (1 + penalties.max() * self._prefixes.shape[1])), 1)
        for start in range(0, len(matched), size):
            indices = matched[start : start + size]
            selected_beams = [self._selected_beams[cell] for cell in self._cells[group].take(indices).tolist()]
            # One entry for each pair of a candidate and a selected candidate with the same token.
            pair_indices = np.arange(len(indices)).repeat(list(map(len, selected_beams)))
            prefixes = self._prefixes.take(self._beam_indices[group].take(indices).take(pair_indices), 0)
            others = self._prefixes.take(np.fromiter(chain.from_iterable(selected_beams), np.int64), 0)
            penalties.put(indices, np.bincount(pair_indices, np.exp((prefixes != others).sum(1) / -self._gamma)))
        return penalties

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        super().add_selected(group, indices)
        cells, beams = self._cells[group].take(indices), self._beam_indices[group].take(indices)
        for cell, beam in zip(cells.tolist(), beams.tolist(), strict=True):
            self._selected_beams[cell].append(beam)
