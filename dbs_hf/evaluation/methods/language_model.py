"""The input-independent language model U(y) of the mutual-information objective."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch

from dbs_hf.errors import require_integer

_BOS_TOKEN_ID = -1


class NGramModel:
    """An n-gram model over token ids with Witten-Bell interpolation, down to the uniform distribution."""

    def __init__(self, sentences: Iterable[Sequence[int]], order: int) -> None:
        self.order = require_integer("order", order, 1)
        self._counts: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)  # next tokens, by context
        for sentence in sentences:
            for position, token_id in enumerate(sentence):
                for context in self._get_contexts(sentence[:position]):
                    self._counts[context][token_id] += 1
        self._tensor_cache: dict[tuple[int, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def compute_logprobs(self, prefix: Sequence[int], vocab_size: int) -> torch.Tensor:
        """Return the next token's log-probabilities, (vocab_size,)."""
        probabilities = torch.full((vocab_size,), 1 / vocab_size)
        for context in self._get_contexts(prefix):
            if counter := self._counts.get(context):
                if context not in self._tensor_cache:
                    self._tensor_cache[context] = torch.tensor([*counter]), torch.tensor([*counter.values()]).float()
                token_ids, counts = self._tensor_cache[context]
                probabilities.mul_(len(counter)).index_add_(0, token_ids, counts).div_(counts.sum() + len(counter))
        return probabilities.log()

    def _get_contexts(self, prefix: Sequence[int]) -> list[tuple[int, ...]]:
        """Return the suffixes of `prefix`, from the empty one to the one of length `order` - 1."""
        history = (_BOS_TOKEN_ID, *prefix[-self.order :])
        return [history[len(history) - size :] for size in range(min(self.order, len(history) + 1))]
