"""An optional record of a search, from which its tree is drawn."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dbs_hf.diversity import Tokens
from dbs_hf.search.candidates import BucketSelection, get_topk_indices
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.results import RankedHypothesis
from dbs_hf.search.state import StepInput


class TraceEntry(NamedTuple):
    """A candidate that a group selected at some step, as an open beam or as a finished hypothesis.

    Attributes:
        group: The group id, from 0.
        tokens: The generated tokens up to that step, without the prompt.
        instead_of: If that step's penalty caused its selection, a candidate that the penalty displaced. Else None.

    Example:
        >>> for choice in output.traces[0].choices:
        ...     if choice.instead_of:
        ...         print(tokenizer.decode(choice.tokens), "instead of", tokenizer.decode(choice.instead_of))
    """

    group: int
    tokens: Tokens
    instead_of: Tokens | None


@dataclass
class Trace:
    """The search for one input: every selection of its groups, and the resulting n-best list.

    Attributes:
        choices: A `TraceEntry` for every candidate that a group selected.
        results: A `RankedHypothesis` for each returned sequence, best first.
        num_beams: The total number of beams.
        diversity: The name of the diversity function, which has no effect on a search with one group.
        diversity_penalty: Its weight, λ.
        end_tokens: The EOS token ids.
        cut: The tokens of the results that the length limit truncated.

    Example:
        >>> output = model.generate(
        ...     **inputs, num_beams=4, diversity="hamming", output_trace=True, return_dict_in_generate=True
        ... )
        >>> [result.group for result in output.traces[0].results]
    """

    choices: list[TraceEntry] = field(default_factory=list)
    results: list[RankedHypothesis] = field(default_factory=list)
    num_beams: int = 1
    diversity: str = "hamming"
    diversity_penalty: float = 0.0
    end_tokens: frozenset[int] = frozenset()
    cut: frozenset[Tokens] = frozenset()

    def mark_truncated(self, end_tokens: frozenset[int], limit: int, forced: bool) -> Trace:
        """A copy with `end_tokens` and `cut` set. An EOS token that is `forced` at `limit` counts as truncation."""
        longest = (result.tokens for result in self.results if len(result.tokens) >= limit)
        cut = frozenset(tokens for tokens in longest if forced or tokens[-1] not in end_tokens)
        return replace(self, end_tokens=end_tokens, cut=cut)


class TraceRecorder:
    """Records what each group selected, and what it would have selected without that step's penalty."""

    def __init__(self, batch_size: int, config: SearchConfig) -> None:
        self._entries: list[list[TraceEntry]] = [[] for _ in range(batch_size)]
        self._config = config

    def record_step(self, step: StepInput, selections: list[BucketSelection]) -> None:
        for selection in selections:
            for group, batch_index in np.ndindex(selection.indices.shape[:2]):
                self._entries[batch_index] += self._build_entries(step, selection, (group, batch_index))

    def build_traces(self, results: list[list[RankedHypothesis]]) -> list[Trace]:
        config, cls = self._config, type(self._config.diversity)
        settings = config.num_beams, vars(cls).get("name") or cls.__name__, config.diversity_penalty
        return [Trace(entries, nbest, *settings) for entries, nbest in zip(self._entries, results, strict=True)]

    def _build_entries(self, step: StepInput, selection: BucketSelection, pool: tuple[int, int]) -> list[TraceEntry]:
        bucket = selection.candidates
        group, objective, ends = bucket.group_indices[pool[0]], selection.objective[pool], bucket.stop_mask[pool] < 0

        def get_sequences(indices: np.ndarray) -> list[Tokens]:
            indices = indices[objective[indices] > -np.inf]
            rows = step.beams.build_sequences(bucket.beam_indices[pool][indices], bucket.token_ids[pool][indices])
            return [tuple(row) for row in rows[:, -step.lengths[group] :].tolist()]

        best = get_topk_indices(objective, bucket.group_size)
        selected = selection.indices[pool] - bucket.pool_starts[pool]
        penalised = unpenalised = get_sequences(best)
        if self._config.seed is None:  # a sampled selection is never attributed to the penalty
            unpenalised = get_sequences(get_topk_indices(bucket.scores[pool], bucket.group_size))
        promoted, displaced = set(penalised) - set(unpenalised), set(unpenalised) - set(penalised)
        alternatives = (tokens for tokens in unpenalised if tokens in displaced)
        return [
            TraceEntry(step.layout.group_ids[group], tokens, next(alternatives, None) if tokens in promoted else None)
            for tokens in get_sequences(selected[~ends[selected]]) + get_sequences(best[ends[best]])
        ]
