"""The baselines that change the objective of beam search, and the logits processor that applies them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from transformers import LogitsProcessor

from dbs_hf.evaluation.methods.language_model import NGramModel

Sequences = Sequence[Sequence[int]]
TopK = tuple[torch.Tensor, torch.Tensor]  # scores and token ids, both (batch_size * num_beams, k)
RescoreFunction = Callable[[Sequences, torch.Tensor, int], TopK]  # (generated prefixes, scores, k)


@dataclass(eq=False)
class RescoringLogitsProcessor(LogitsProcessor):
    """Keeps the `top_k` rescored tokens of each row, since the search can select no others.

    It records each score offset, so that hypotheses can be ranked by the model's log-probability, as in the paper,
    without another forward pass.
    """

    rescore: RescoreFunction
    num_beams: int
    top_k: int
    prompt_length: int
    #: The top-k token ids and their offsets, by (batch index, *prefix).
    _offsets: dict[tuple[int, ...], tuple[list[int], list[float]]] = field(default_factory=dict, init=False)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        prefixes = input_ids[:, self.prompt_length :].tolist()
        rescored, token_ids = self.rescore(prefixes, scores, min(self.top_k, scores.shape[1]))
        offsets = (rescored - scores.gather(1, token_ids)).tolist()
        for row, (prefix, row_ids) in enumerate(zip(prefixes, token_ids.tolist(), strict=True)):
            self._offsets.setdefault((row // self.num_beams, *prefix), (row_ids, offsets[row]))
        return torch.full_like(scores, -math.inf).scatter_(1, token_ids, rescored)

    def sum_offsets(self, batch_index: int, token_ids: Sequence[int]) -> float:
        """Return the total that was added to the log-probability of one hypothesis."""
        steps = (self._offsets[(batch_index, *token_ids[:position])] for position in range(len(token_ids)))
        return sum(offsets[ids.index(token_id)] for token_id, (ids, offsets) in zip(token_ids, steps, strict=True))


def rescore_by_sibling_rank(strength: float, prefixes: Sequences, scores: torch.Tensor, k: int) -> TopK:
    """Li and Jurafsky (2016): subtract `strength` × a candidate's zero-based rank among those of its beam."""
    values, token_ids = scores.topk(k)
    return values - strength * torch.arange(k, device=scores.device), token_ids


def rescore_by_mutual_information(
    strength: float, model: NGramModel, first_tokens: float, prefixes: Sequences, scores: torch.Tensor, k: int
) -> TopK:
    """Li et al. (2015): log P(y | x) − `strength` × log U(y), with U applied to the `first_tokens` tokens of y."""
    if len(prefixes[0]) < first_tokens:
        logprobs = torch.stack([model.compute_logprobs(prefix, scores.shape[1]) for prefix in prefixes])
        scores = scores.sub(logprobs.to(scores.device), alpha=strength)
    return scores.topk(k)


def rescore_by_hamming_distance(
    strength: float, solutions: Sequence[Sequences], prefixes: Sequences, scores: torch.Tensor, k: int
) -> TopK:
    """Gimpel et al. (2013): subtract `strength` for each of the input's `solutions` with the token at this position."""
    position, scores = len(prefixes[0]), scores.clone()
    for rows, sequences in zip(scores.chunk(len(solutions)), solutions, strict=True):
        if counts := Counter(token_ids[position] for token_ids in sequences if len(token_ids) > position):
            rows[:, list(counts)] -= strength * scores.new_tensor(list(counts.values()))
    return scores.topk(k)
