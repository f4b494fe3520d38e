"""The extension point: a diversity function as a Transformers logits processor."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from transformers import LogitsProcessor

Tokens = tuple[int, ...]


class Picks:
    """The sequences that earlier groups of one input selected at this step, as tuples of generated tokens.

    All have the same length, and a sequence that two groups selected occurs twice.

    Args:
        sequences: The selected sequences. The search supplies them; build your own to test a `penalty`.

    Attributes:
        ending_in: Maps a token to the sequences that end in it.

    Example:
        >>> picks = Picks([(5, 6, 7), (5, 6, 8)])
        >>> picks.ending_in[7], picks.ngrams(2)[5, 6], len(picks)
        ([(5, 6, 7)], 2, 2)
    """

    def __init__(self, sequences: Iterable[Tokens] = ()) -> None:
        self._sequences: list[Tokens] = []
        self._ngrams: dict[int, tuple[Counter[Tokens], int]] = {}
        self.ending_in: dict[int, list[Tokens]] = {}
        for sequence in sequences:
            self.add(sequence)

    def __iter__(self) -> Iterator[Tokens]:
        return iter(self._sequences)

    def __len__(self) -> int:
        return len(self._sequences)

    def add(self, sequence: Tokens) -> None:
        self._sequences.append(sequence)
        self.ending_in.setdefault(sequence[-1], []).append(sequence)

    def ngrams(self, n: int) -> Counter[Tokens]:
        """How often each n-gram occurs, at any position. Each sequence is counted once, on first use."""
        counts, counted = self._ngrams.get(n) or (Counter(), 0)
        for sequence in self._sequences[counted:]:
            counts.update(zip(*[sequence[i:] for i in range(n)], strict=False))
        self._ngrams[n] = counts, len(self._sequences)
        return counts


@dataclass(eq=False)
class DiversityLogitsProcessor(LogitsProcessor):
    """A diversity function, the paper's Δ: a candidate's similarity to what earlier groups selected at this step.

    It takes no arguments. A subclass implements only `penalty`. The search calls that on the top-k
    candidates, and `against` makes the same method a logits processor over the whole vocabulary.

    Example:
        >>> class BagOfTokens(DiversityLogitsProcessor):
        ...     def penalty(self, prefix, tokens, picks):
        ...         return [sum(token in pick for pick in picks) for token in tokens]
        >>> model.generate(**inputs, num_beams=4, num_return_sequences=4, diversity=BagOfTokens())
    """

    #: The value of `diversity=` that selects this class. Only the built-in functions have one.
    name: ClassVar[str | None] = None
    #: The default `diversity_penalty`, λ.
    default_strength: ClassVar[float] = 0.5
    #: Without `num_beam_groups`: the fraction of the beams in group 0. All other groups have one beam.
    first_group_share: ClassVar[float] = 0.0
    #: Each row is processed independently, so the search may pass any rows in any order.
    rowwise: ClassVar[bool] = True

    def penalty(self, prefix: Tokens, tokens: list[int], picks: Picks) -> Sequence[float]:
        """Return, for each of `tokens`, the similarity of `prefix + (token,)` to `picks`: a finite number ≥ 0.

        The result must depend on the arguments alone, since the order of calls differs between schedules.

        Args:
            prefix: A beam's generated tokens so far, without the prompt.
            tokens: Candidates for its next token.
            picks: The sequences that earlier groups selected at this step. Each is one token longer than `prefix`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define penalty(prefix, tokens, picks)")

    def for_model(self, model: torch.nn.Module) -> DiversityLogitsProcessor:
        """Return the function to use for one search with `model`."""
        return self

    def against(
        self, sequences: Iterable[Sequence[int]], strength: float, prompt_length: int
    ) -> DiversityLogitsProcessor:
        """Return a logits processor that steers every row away from `sequences`, in any decoding method.

        Args:
            sequences: Lists of generated tokens, without the prompt.
            strength: λ, by which the penalty is multiplied.
            prompt_length: The number of prompt tokens in each row. For most encoder-decoders that is 1.

        Example:
            >>> steer = HammingDiversity().against([first], strength=5.0, prompt_length=1)
            >>> model.generate(**inputs, logits_processor=[steer])
        """
        bound = copy.copy(self)
        bound.__dict__["_avoided"] = [tuple(map(int, sequence)) for sequence in sequences], strength, prompt_length
        return bound

    @property
    def has_sequences_to_avoid(self) -> bool:
        """Whether this object came from `against`."""
        return "_avoided" in vars(self)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sequences, strength, prompt_length = vars(self).get("_avoided", ([], 0.0, 0))
        length = input_ids.shape[1] - prompt_length + 1
        picks = Picks(sequence[:length] for sequence in sequences if len(sequence) >= length)
        if not picks:
            return scores
        token_ids = list(range(scores.shape[1]))
        penalties = [self.penalty(tuple(row), token_ids, picks) for row in input_ids[:, prompt_length:].tolist()]
        return scores - strength * scores.new_tensor(penalties)

    def to_dict(self) -> dict[str, Any]:
        """The form that `GenerationConfig` saves. A function that cannot be rebuilt is saved by its class name."""
        if vars(type(self)).get("name") is None:
            return {"name": type(self).__qualname__}
        return {"name": self.name} | {field.name: getattr(self, field.name) for field in fields(self)}
