"""`rerank` and `embedding_fn`: how the returned sequences are selected from all the searched hypotheses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dbs_hf.diversity import Tokens
from dbs_hf.errors import UsageError
from dbs_hf.search import RankedHypothesis
from dbs_hf.search.consensus import compute_consensus_scores
from dbs_hf.search.coverage import select_for_coverage
from dbs_hf.search.similarity import Embedder

CONSENSUS = "consensus"


@dataclass(frozen=True)
class OutputSelector:
    """Decodes hypotheses for the caller's functions, and validates what those return."""

    rerank: str | Callable[[int, list[str]], Any] | None
    embedding_fn: Callable[[list[str]], Any] | None
    decode_tokens: Callable[[Tokens], str] | None
    max_new_tokens: int

    def select_outputs(self, hypotheses: Sequence[RankedHypothesis], count: int) -> list[int]:
        """The indices of the `count` hypotheses that "auto" returns."""
        return select_for_coverage(hypotheses, count, self._get_embedder())

    def compute_rerank_scores(self, input_index: int, hypotheses: Sequence[RankedHypothesis]) -> np.ndarray:
        if not callable(self.rerank):
            return compute_consensus_scores(hypotheses, self.max_new_tokens, self._get_embedder())
        scores = _convert_to_array("rerank", self.rerank(input_index, self._decode_hypotheses(hypotheses)))
        if scores.shape not in ((len(hypotheses),), (len(hypotheses), 1)):
            raise UsageError(
                f"`rerank` must return one score for each of its {len(hypotheses)} texts, but returned the shape "
                f"{list(scores.shape)}. It gets all the searched hypotheses, not `num_return_sequences` of them."
            )
        if np.isnan(scores).any():
            text = self._decode_hypotheses(hypotheses)[np.isnan(scores).argmax()]
            raise UsageError(f"`rerank` returned NaN as the score of the text {text!r:.100}")
        return scores.ravel()

    def _get_embedder(self) -> Embedder | None:
        return None if self.embedding_fn is None else self._embed_hypotheses

    def _embed_hypotheses(self, hypotheses: Sequence[RankedHypothesis]) -> np.ndarray:
        assert self.embedding_fn is not None
        vectors = _convert_to_array("embedding_fn", self.embedding_fn(self._decode_hypotheses(hypotheses)))
        if vectors.ndim != 2 or len(vectors) != len(hypotheses) or not vectors.size:
            raise UsageError(
                f"`embedding_fn` must return one vector for each of its {len(hypotheses)} texts, but returned the "
                f"shape {list(vectors.shape)}"
            )
        if not np.isfinite(vectors).all():
            raise UsageError("`embedding_fn` returned a vector that contains NaN or an infinite value")
        return vectors

    def _decode_hypotheses(self, hypotheses: Sequence[RankedHypothesis]) -> list[str]:
        assert self.decode_tokens
        return [self.decode_tokens(hypothesis.tokens) for hypothesis in hypotheses]


def validate_selection_options(rerank: Any, embedding_fn: Any, is_auto: bool, has_tokenizer: bool) -> None:
    is_consensus = isinstance(rerank, str) and rerank == CONSENSUS
    if not (rerank is None or is_consensus or callable(rerank)):
        raise UsageError(
            f"`rerank` must be {CONSENSUS!r} or a function (input_index, texts) -> scores, but is {rerank!r:.100}"
        )
    if embedding_fn is not None:
        if not callable(embedding_fn):
            raise UsageError(f"`embedding_fn` must be a function from texts to vectors, but is {embedding_fn!r:.100}")
        if callable(rerank):
            raise UsageError("`embedding_fn` has no effect beside a `rerank` function, whose scores alone select")
        if not (is_auto or is_consensus):
            raise UsageError(f"`embedding_fn` has no effect without `diversity='auto'` or `rerank={CONSENSUS!r}`")
    for name, value in ("rerank", rerank), ("embedding_fn", embedding_fn):
        if callable(value) and not has_tokenizer:
            raise UsageError(f"A function as `{name}` needs a tokenizer: call `dbs_hf.enable(model, tokenizer)`")


def _convert_to_array(option_name: str, value: Any) -> np.ndarray:
    """Accept numbers in nested lists, arrays, or tensors of any dtype and device."""

    def copy_to_host(item: Any) -> Any:
        return item.detach().cpu().double().numpy() if isinstance(item, torch.Tensor) else item

    try:
        return np.asarray(
            [*map(copy_to_host, value)] if isinstance(value, list | tuple) else copy_to_host(value), float
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"`{option_name}` must return numbers, but returned {value!r:.100}") from error
