"""The configuration of one search."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from dbs_hf.diversity import DiversityLogitsProcessor, HammingDiversity, Tokens
from dbs_hf.search.constraint import ProgressTracker, SequenceValidator

#: The logarithm of the smallest float64. A lower log-probability underflows to probability 0 in any precision.
LOG_OF_ZERO = -745.0


@dataclass(frozen=True)
class SearchConfig:
    """Validated options, under the names that `generate` gives them."""

    num_beams: int
    num_beam_groups: int
    num_return_sequences: int
    diversity: DiversityLogitsProcessor = field(default_factory=HammingDiversity)
    diversity_penalty: float = 0.5
    group_schedule: str = "lockstep"
    unique_sequences: bool = True
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    #: The number of beams that group 0 has beyond its even share.
    first_group_extra: int = 0
    output_trace: bool = False
    output_token_logprobs: bool = False
    max_new_tokens: int = 20
    #: Token ids → text. If set, hypotheses are deduplicated by text.
    decode_tokens: Callable[[Tokens], str] | None = None
    #: A text that has only this token and whitespace counts as blank.
    unknown_token: str = ""
    #: Text → deduplication key.
    unique_by: Callable[[str], Hashable] | None = None
    #: BOS, EOS and padding ids, which deduplication ignores if `decode_tokens` is None.
    special_token_ids: frozenset[int] = frozenset()
    #: (the `RankedHypothesis`s of all B beams, best first; `num_return_sequences`) → the indices of those to return.
    select_outputs: Callable[[list[Any], int], list[int]] | None = None
    #: (batch index, the same hypotheses) → a score for each, by which they are selected and sorted instead.
    compute_rerank_scores: Callable[[int, list[Any]], Any] | None = None
    #: Whether to reproduce Transformers' standard beam search exactly, with one group.
    plain_beams: bool = False
    #: Whether the beams of finished inputs keep decoding, as Transformers' per-step outputs require.
    keep_done_inputs: bool = False
    #: Log-probabilities at or below this value are treated as −inf.
    forbidden_score: float = LOG_OF_ZERO
    #: If set, groups sample their candidates.
    seed: int | None = None
    validator: SequenceValidator | None = None
    #: If set, the search must be a `BeamAllocationSearch`.
    progress_tracker: ProgressTracker | None = None
    #: (batch index, tokens) → the part of a hypothesis's log-probability that ranks it, but is not reported.
    compute_bonus: Callable[[int, Tokens], float] | None = None

    @property
    def group_sizes(self) -> list[int]:
        """The number of beams in each group. The first groups take the remainder."""
        size, remainder = divmod(self.num_beams - self.first_group_extra, self.num_beam_groups)
        sizes = [size + (group < remainder) for group in range(self.num_beam_groups)]
        return [sizes[0] + self.first_group_extra, *sizes[1:]]

    @property
    def replaces_duplicates(self) -> bool:
        return self.unique_sequences and not self.plain_beams

    @property
    def nbest_size(self) -> int:
        """The number of hypotheses that the search collects per input."""
        return self.num_beams if self.select_outputs or self.compute_rerank_scores else self.num_return_sequences

    def apply_length_penalty(self, score: Any, length: Any) -> Any:
        """`score` and `length` are scalars or arrays."""
        return score / length ** float(self.length_penalty)
