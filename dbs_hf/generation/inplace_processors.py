"""Versions of the common logits processors that suit arbitrary rows and static buffers.

HF's processors copy all scores several times per step. These write only the scores that change, keep their data on the
device, and read nothing on the host, so that a CUDA graph can replay them.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial
from numbers import Real
from typing import Any, NamedTuple, Protocol

import torch
from transformers import LogitsProcessor
from transformers.generation import logits_process as hf

from dbs_hf.errors import UsageError
from dbs_hf.generation.layout import HFBeamLayout, StepRows
from dbs_hf.search.topk import compute_topk

#: (rows, scores [num_rows, vocab_size]) → scores. It may overwrite them.
RowProcessor = Callable[[StepRows, torch.Tensor], torch.Tensor]
#: Pads token ids in static buffers. It lies outside every vocabulary, so the processors here ignore it.
PADDING_ID = 2**31 - 1

#: HF's processors that read only the scores and their scalar attributes. Types must match exactly.
_WARPERS = {
    hf.EpsilonLogitsWarper,
    hf.InfNanRemoveLogitsProcessor,
    hf.LogitNormalization,
    hf.MinPLogitsWarper,
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
    hf.TypicalLogitsWarper,
}
#: Processors that suppress fixed tokens: the attribute with the token ids, and whether it applies at a sequence length.
_SUPPRESSORS: dict[type, tuple[str, Callable[[Any, int], bool]]] = {
    hf.MinLengthLogitsProcessor: ("eos_token_id", lambda p, length: length < p.min_length),
    hf.MinNewTokensLengthLogitsProcessor: (
        "eos_token_id",
        lambda p, length: length - p.prompt_length_to_skip < p.min_new_tokens,
    ),
    hf.SuppressTokensLogitsProcessor: ("suppress_tokens", lambda p, length: True),
    hf.SuppressTokensAtBeginLogitsProcessor: ("begin_suppress_tokens", lambda p, length: length == p.begin_index),
}
#: Processors that force fixed tokens, in the same form.
_FORCERS: dict[type, tuple[str, Callable[[Any, int], bool]]] = {
    hf.ForcedBOSTokenLogitsProcessor: ("bos_token_id", lambda p, length: length == 1),
    hf.ForcedEOSTokenLogitsProcessor: ("eos_token_id", lambda p, length: length == p.max_length - 1),
}
_INPLACE_CLASSES = {
    *_WARPERS,
    *_SUPPRESSORS,
    *_FORCERS,
    hf.EncoderNoRepeatNGramLogitsProcessor,
    hf.EncoderRepetitionPenaltyLogitsProcessor,
    hf.NoRepeatNGramLogitsProcessor,
    hf.RepetitionPenaltyLogitsProcessor,
}


class StoreInput(Protocol):
    def __call__(self, name: Hashable, tensor: torch.Tensor, dim: int | None = None) -> torch.Tensor:
        """Return `tensor` on the device. A static copy may be longer along `dim`, where it holds `PADDING_ID`."""
        ...


class InplaceProcessor(NamedTuple):
    apply: RowProcessor
    #: Sequence length → a value that determines the kernels of `apply` and the buffers that they read.
    get_graph_key: Callable[[int], Hashable]


def has_inplace_version(processor: LogitsProcessor) -> bool:
    if type(processor) is hf.NoBadWordsLogitsProcessor:
        return all(len(word) == 1 for word in processor.sequence_bias)
    return type(processor) in _INPLACE_CLASSES


def build_inplace_processor(processor: LogitsProcessor, layout: HFBeamLayout, store: StoreInput) -> InplaceProcessor:
    """`processor` must satisfy `has_inplace_version`."""
    cls = type(processor)
    if cls is hf.NoBadWordsLogitsProcessor:
        token_ids = [token_id for (token_id,) in processor.sequence_bias]
        return _build_token_mask(token_ids, lambda length: True, store, option="bad_words_ids")
    if cls in _SUPPRESSORS or cls in _FORCERS:
        attribute, applies = (_SUPPRESSORS | _FORCERS)[cls]
        token_ids = torch.as_tensor(getattr(processor, attribute)).flatten().tolist()
        option = f"forced_{attribute}" if cls in _FORCERS else ""
        return _build_token_mask(token_ids, partial(applies, processor), store, option, forces=cls in _FORCERS)

    # The prompt's padding varies from call to call, so it is in a buffer and not in the key.
    scalars = [(name, v) for name, v in vars(processor).items() if isinstance(v, Real) and "length" not in name]
    key: list[Any] = [cls, *scalars]

    def store_per_input(tensor: torch.Tensor) -> torch.Tensor:
        """Keep one row per input of a `tensor` that may have been expanded for beams."""
        rows = torch.arange(layout.batch_size) * len(tensor) // layout.batch_size
        stored = store(tuple(key), tensor[rows].long(), dim=1 if tensor.ndim > 1 else None)
        key.append(stored.shape)
        return stored

    apply: RowProcessor
    if cls is hf.LogitNormalization:
        apply = _normalize_scores
    elif cls is hf.RepetitionPenaltyLogitsProcessor:
        skip = processor.prompt_ignore_length
        is_unset = not isinstance(skip, torch.Tensor) and not skip
        skip = None if is_unset else store_per_input(torch.as_tensor(skip).flatten())
        apply = partial(_apply_repetition_penalty, processor.penalty, skip)
    elif cls is hf.EncoderRepetitionPenaltyLogitsProcessor:
        apply = partial(_penalize_encoder_tokens, processor.penalty, store_per_input(processor.encoder_input_ids))
    elif cls is hf.NoRepeatNGramLogitsProcessor:
        apply = partial(_ban_repeated_ngrams, processor.ngram_size)
    elif cls is hf.EncoderNoRepeatNGramLogitsProcessor:
        apply = partial(_ban_encoder_ngrams, store_per_input(_get_encoder_ngrams(processor)))
    else:
        apply = partial(_apply_warper, processor)
    graph_key = tuple(key)
    return InplaceProcessor(apply, lambda length: graph_key)


def _build_token_mask(
    token_ids: list[int], applies: Callable[[int], bool], store: StoreInput, option: str = "", forces: bool = False
) -> InplaceProcessor:
    """Suppress or force `token_ids` at the lengths where it `applies`. Ids out of range are an error of `option`."""
    key = tuple(token_ids), forces

    @cache
    def get_columns(vocab_size: int) -> torch.Tensor:
        if option and max(token_ids, default=0) >= vocab_size:
            raise UsageError(f"`{option}` holds the token {max(token_ids)}, but the model has {vocab_size} tokens")
        # A replay skips this call. The buffer is still valid then, since its name determines its contents.
        return store(key, torch.tensor([i for i in token_ids if 0 <= i < vocab_size], dtype=torch.int64))

    def apply_mask(rows: StepRows, scores: torch.Tensor) -> torch.Tensor:
        if not applies(rows.length):
            return scores
        columns = get_columns(scores.shape[1])
        return (
            scores.fill_(-torch.inf).index_fill_(1, columns, 0)
            if forces
            else scores.index_fill_(1, columns, -torch.inf)
        )

    return InplaceProcessor(apply_mask, lambda length: applies(length) and key)


def _apply_warper(warper: LogitsProcessor, rows: StepRows, scores: torch.Tensor) -> torch.Tensor:
    if type(warper) is hf.TopPLogitsWarper and warper.filter_value == -torch.inf:
        return _apply_top_p(warper, rows.input_ids, scores)
    return warper(rows.input_ids, scores)


def _normalize_scores(rows: StepRows, scores: torch.Tensor) -> torch.Tensor:
    """A log-softmax that leaves a row with no allowed token at −inf, which drops its beam, and not at NaN."""
    is_empty = scores.amax(1, keepdim=True).isneginf()
    return scores.log_softmax(1).masked_fill_(is_empty, -torch.inf)


def _apply_repetition_penalty(
    penalty: float, skip: torch.Tensor | None, rows: StepRows, scores: torch.Tensor
) -> torch.Tensor:
    """Penalize each row's tokens after the first `skip` [batch_size]."""
    token_ids = rows.input_ids
    if skip is not None:
        is_skipped = (token_ids != PADDING_ID).cumsum(1) <= skip[rows.device_batch_indices, None]
        token_ids = token_ids.masked_fill(is_skipped, PADDING_ID)
    return _penalize_tokens(scores, token_ids, penalty)


def _penalize_encoder_tokens(penalty: float, ids: torch.Tensor, rows: StepRows, scores: torch.Tensor) -> torch.Tensor:
    return _penalize_tokens(scores, ids[rows.device_batch_indices], penalty)


def _ban_encoder_ngrams(ngrams: torch.Tensor, rows: StepRows, scores: torch.Tensor) -> torch.Tensor:
    return _ban_ngrams(ngrams[rows.device_batch_indices], rows.input_ids, scores)


def _penalize_tokens(scores: torch.Tensor, token_ids: torch.Tensor, penalty: float) -> torch.Tensor:
    values = scores.gather(1, token_ids.long().clamp(max=scores.shape[1] - 1))
    return _scatter_scores(scores, token_ids, torch.where(values < 0, values * penalty, values / penalty), penalty >= 1)


def _ban_repeated_ngrams(ngram_size: int, rows: StepRows, scores: torch.Tensor) -> torch.Tensor:
    ids = rows.input_ids
    return scores if ids.shape[1] < ngram_size else _ban_ngrams(ids.unfold(1, ngram_size, 1), ids, scores)


def _ban_ngrams(ngrams: torch.Tensor, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Mask each token that would complete one of its row's `ngrams` [num_rows, num_ngrams, ngram_size]."""
    context_length = ngrams.shape[2] - 1
    if input_ids.shape[1] < context_length:
        return scores
    token_ids = ngrams[..., -1]
    for offset in range(1, context_length + 1):
        token_ids = token_ids.masked_fill(ngrams[..., -1 - offset] != input_ids[:, -offset, None], scores.shape[1])
    return _scatter_scores(scores, token_ids, scores.new_full(token_ids.shape, -torch.inf), is_lower=True)


def _get_encoder_ngrams(processor: LogitsProcessor) -> torch.Tensor:
    """Return [batch_size, num_ngrams, ngram_size]. All encoder inputs have one length, and so equally many n-grams."""
    ngrams = [
        [(*context, token_id) for context, token_ids in table.items() for token_id in token_ids]
        for table in processor.generated_ngrams
    ]
    return torch.tensor(ngrams, dtype=torch.int64).view(len(ngrams), len(ngrams[0]), processor.ngram_size)


def _scatter_scores(scores: torch.Tensor, ids: torch.Tensor, values: torch.Tensor, is_lower: bool) -> torch.Tensor:
    """Write `values` at token `ids` [num_rows, count], except ids ≥ vocab_size. All are lower, or all are higher."""
    max_id = scores.shape[1] - 1
    values = values.masked_fill(ids > max_id, torch.inf if is_lower else -torch.inf)  # the reduction's identity
    return scores.scatter_reduce_(1, ids.long().clamp(max=max_id), values, "amin" if is_lower else "amax")


def _apply_top_p(warper: LogitsProcessor, input_ids: torch.Tensor, scores: torch.Tensor, k: int = 64) -> torch.Tensor:
    """Find the nucleus among the top `k`, and widen `k` as needed. On a CPU a full sort costs more than the model."""
    if not scores.is_cpu or not warper.min_tokens_to_keep <= k < scores.shape[1]:
        return warper(input_ids, scores)
    values, token_ids = compute_topk(scores, k)
    reaches_top_p = (values - scores.logsumexp(1, keepdim=True)).exp().cumsum(1) >= warper.top_p
    is_removed = reaches_top_p.roll(1, dims=1)
    is_removed[:, : warper.min_tokens_to_keep] = False
    retry = ~reaches_top_p[:, -1]
    retried_scores = _apply_top_p(warper, input_ids[retry], scores[retry], 16 * k) if retry.any() else scores[:0]
    scores.fill_(-torch.inf).scatter_(1, token_ids, values.masked_fill_(is_removed, -torch.inf))[retry] = retried_scores
    return scores
