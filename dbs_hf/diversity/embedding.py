"""Embedding diversity: a Hamming penalty that extends to tokens of similar meaning."""

import copy
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from dbs_hf.diversity.vectorized import CandidateBatch, PenaltyState, VectorizedDiversity
from dbs_hf.errors import UsageError


class EmbeddingDiversity(VectorizedDiversity):
    """Sums the cosine similarities of a candidate's token to each selected token. Negative ones count as 0.

    Args:
        matrix: A tensor or array with one vector per token id. Without it, as with `diversity="embedding"`, the
            model's token embeddings are used.

    Example:
        >>> model.generate(**inputs, num_beams=6, num_return_sequences=6, diversity=EmbeddingDiversity(word_vectors))
    """

    name = "embedding"
    typical_top_k = 16

    def __init__(self, matrix: Any = None) -> None:
        self.matrix: Any = None if matrix is None else torch.as_tensor(matrix).detach()
        if self.matrix is not None and self.matrix.ndim != 2:
            raise UsageError(f"`matrix` must have a row for each token, but its shape is {tuple(self.matrix.shape)}")

    def for_model(self, model: PreTrainedModel) -> EmbeddingDiversity:
        if self.matrix is not None:
            return self
        decoder = model.get_decoder() if model.config.is_encoder_decoder else model
        bound = copy.copy(self)
        bound.matrix = _get_embedding_matrix(getattr(decoder, "get_input_embeddings", model.get_output_embeddings)())
        return bound

    def create_penalty_state(self, batch: CandidateBatch) -> PenaltyState:
        if self.matrix is None:
            raise UsageError("EmbeddingDiversity needs a `matrix`, or `for_model(model)`, outside the search")
        return _SimilaritySums(batch, self.matrix)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() if self.matrix is None else {"name": "EmbeddingDiversity(matrix)"}


def _get_embedding_matrix(embedding: Any) -> Any:
    """The vectors of an embedding module, as something that a tensor of token ids can index."""
    weight = embedding.weight
    if callable(weight):  # PyTorch's own quantised embedding
        return weight().dequantize()
    if hasattr(weight, "full_tensor"):  # sharded: gathered once, since every rank must make the same collective calls
        return weight.full_tensor().detach()
    if weight.is_meta or weight.ndim != 2 or not weight.numel():  # offloaded: a call of the module loads all of it
        return _ModuleLookup(embedding)[torch.arange(embedding.num_embeddings)]
    if type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.is_floating_point():
        return weight.detach()
    return _ModuleLookup(embedding)


def _should_precompute_pairs(vectors: torch.Tensor) -> bool:
    """On an accelerator, all similarities of a few thousand tokens are read in one transfer, not one per group."""
    return not vectors.is_cpu and len(vectors) <= 4096


class _ModuleLookup:
    """Rows that only their module can read, as when they are quantised."""

    def __init__(self, embedding: Any) -> None:
        self._embedding = embedding

    def __len__(self) -> int:
        return self._embedding.num_embeddings

    @torch.no_grad()
    def __getitem__(self, tokens: Any) -> torch.Tensor:
        weight = self._embedding.weight
        return self._embedding(torch.as_tensor(tokens, device="cpu" if weight.is_meta else weight.device))


class _SimilaritySums:
    """For each scope, the summed similarities of its selected tokens to every token that some candidate has."""

    def __init__(self, batch: CandidateBatch, matrix: Any) -> None:
        is_used = np.zeros(batch.vocab_size, bool)
        for token_ids in batch.token_ids:
            is_used[token_ids] = True
        used_ids, columns = is_used.nonzero()[0], is_used.cumsum() - 1
        if used_ids[-1] >= len(matrix):
            raise UsageError(f"`matrix` has {len(matrix)} rows, but the model produces token {used_ids[-1]}")
        self._vectors = torch.nn.functional.normalize(matrix[torch.from_numpy(used_ids)].float())
        self._pairs = self._compute_similarities(self._vectors) if _should_precompute_pairs(self._vectors) else None
        self._sums = np.zeros((batch.scope_count, len(used_ids)), np.float32)
        #: Per group [batch_size, top_k]: flat indices into `_sums`.
        self._cells: list[np.ndarray] = []
        for beams, token_ids in zip(batch.beam_indices, batch.token_ids, strict=True):
            self._cells += list(batch.scope_ids.take(beams) * len(used_ids) + columns.take(token_ids))

    def compute_penalties(self, group: int) -> np.ndarray:
        return self._sums.take(self._cells[group])

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        if group + 1 == len(self._cells):
            return
        scope_ids, columns = np.divmod(self._cells[group].take(indices), self._sums.shape[1])
        scope_ids, scope_inverse = np.unique(scope_ids, return_inverse=True)
        columns, column_inverse = np.unique(columns, return_inverse=True)
        counts = np.zeros((len(scope_ids), len(columns)), np.float32)
        np.add.at(counts, (scope_inverse, column_inverse), 1)
        if self._pairs is None:
            similarities = self._compute_similarities(self._vectors[torch.from_numpy(columns)])
        else:
            similarities = self._pairs[columns]
        self._sums[scope_ids] += (torch.from_numpy(counts) @ torch.from_numpy(similarities)).numpy()

    def _compute_similarities(self, vectors: torch.Tensor) -> np.ndarray:
        return (vectors @ self._vectors.T).clamp_(min=0).cpu().numpy()
