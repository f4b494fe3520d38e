"""n-gram diversity, which also detects shifted copies."""

from dataclasses import dataclass

from dbs_hf.diversity.counts import NGramCounts
from dbs_hf.diversity.vectorized import CandidateBatch, PenaltyState, VectorizedDiversity
from dbs_hf.errors import require_integer


@dataclass(eq=False)
class NGramDiversity(VectorizedDiversity):
    """Counts how often the n-gram that a candidate completes occurs in the sequences that earlier groups selected.

    Finished sequences do not count: a finished group selects no more candidates.

    Args:
        n: The number of tokens in an n-gram, at least 1. `diversity="ngram"` selects the default.

    Example:
        >>> model.generate(**inputs, num_beams=6, num_return_sequences=6, diversity=NGramDiversity(n=3))
    """

    name = "ngram"
    n: int = 2

    def __post_init__(self) -> None:
        self.n = require_integer("n", self.n, 1)

    def create_penalty_state(self, batch: CandidateBatch) -> PenaltyState:
        return NGramCounts(batch, self.n)
