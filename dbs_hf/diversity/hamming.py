"""Hamming diversity, the paper's default."""

from dbs_hf.diversity.counts import TokenCounts
from dbs_hf.diversity.vectorized import CandidateBatch, PenaltyState, VectorizedDiversity


class HammingDiversity(VectorizedDiversity):
    """Counts the candidates with the same token that earlier groups selected at this step.

    It takes no arguments, and `diversity="hamming"` selects it. `diversity_penalty` sets its weight.

    Example:
        >>> model.generate(**inputs, num_beams=6, num_return_sequences=6, diversity=HammingDiversity())
    """

    name = "hamming"
    typical_top_k = 32

    def create_penalty_state(self, batch: CandidateBatch) -> PenaltyState:
        return TokenCounts(batch, batch.scope_ids, batch.scope_count)
