"""Batch construction. An input's n-best list must not depend on the other inputs of its batch."""

import inspect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from dbs_hf.checkpoint.options import find_per_input_constraints
from dbs_hf.checkpoint.preprocessing import InputPreprocessor
from dbs_hf.request import Request
from dbs_hf.search.coverage import get_auto_num_beams

SORT_WINDOW_BATCHES = 16  # batches sorted together: more means less padding, fewer means lower latency
MAX_BATCH_TOKENS = 4096  # including padding
MAX_BATCH_BEAMS = 256
MAX_BATCH_TEXTS = 32
MAX_BATCH_MEDIA = 4  # images or audio segments


def get_default_batch_size(options: Mapping[str, Any], has_media: bool) -> int:
    count, reranks = options.get("num_return_sequences", 1), options.get("rerank") is not None
    num_beams = max(options.get("num_beams") or get_auto_num_beams(count, reranks), count)
    return max(1, min(MAX_BATCH_MEDIA if has_media else MAX_BATCH_TEXTS, MAX_BATCH_BEAMS // num_beams))


def batch_by_length(lengths: Sequence[int], batch_size: int, max_batch_tokens: float = math.inf) -> list[list[int]]:
    """Split the indices of `lengths`, stably sorted by length, into batches of at most `batch_size`.

    A padded batch has at most `max_batch_tokens` tokens, unless it is a single input that is longer.
    """
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not batches or len(batches[-1]) == batch_size or (len(batches[-1]) + 1) * lengths[index] > max_batch_tokens:
            batches.append([])
        batches[-1].append(index)
    return batches


def plan_batches(requests: Sequence[Request], lengths: Sequence[int], batch_size: int) -> list[list[int]]:
    """Return batches of request indices, ordered by their smallest index. Blank requests form a separate batch."""
    nonblank = [index for index, request in enumerate(requests) if not request.is_blank]
    blank = [index for index, request in enumerate(requests) if request.is_blank]
    batches = batch_by_length([lengths[index] for index in nonblank], batch_size, MAX_BATCH_TOKENS)
    return sorted(filter(None, [*([nonblank[index] for index in batch] for batch in batches), blank]), key=min)


def partition_for_padding(
    preprocessor: InputPreprocessor, lengths: Sequence[int], options: Mapping[str, Any]
) -> list[list[int]]:
    """Partition the indices of the prompt `lengths` so that padding within a partition changes no result."""
    config = preprocessor.resolve_config(options)
    needs_equal_lengths = config.get("encoder_repetition_penalty", 1.0) != 1.0
    max_new_tokens = 0  # an encoder-decoder's outputs do not use the prompt's positions
    if not preprocessor.model.config.is_encoder_decoder:
        max_new_tokens = options.get("max_new_tokens") or preprocessor.default_max_new_tokens
        model: Any = getattr(preprocessor.model, "get_base_model", lambda: preprocessor.model)()  # unwraps PEFT
        needs_equal_lengths |= (
            # Recurrent state includes the padding, and a model without `position_ids` counts it as positions.
            bool(getattr(model, "_is_stateful", False))
            or "recurrent" in getattr(model.config, "block_types", ())
            or not {"attention_mask", "position_ids"} <= inspect.signature(model.forward).parameters.keys()
            # These options penalise the pad token, which is often the EOS token, or count it as length.
            or config.get("repetition_penalty", 1.0) != 1.0
            or config.get("no_repeat_ngram_size") == 1
            or config.get("min_length", 0) != 0
            or options.get("max_length") is not None
        )
    # Length-dependent RoPE switches its frequencies for the whole batch, when the longest row reaches a threshold.
    rope = getattr(preprocessor.model.config.get_text_config(), "rope_parameters", None) or {}
    rope_threshold = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
    max_shared_length = min(preprocessor.max_positions, rope_threshold)
    partitions = defaultdict(list)
    for index, length in enumerate(lengths):
        affects_batch = length + max_new_tokens > max_shared_length  # its length limit, or its RoPE frequencies
        partitions[length if needs_equal_lengths or affects_batch else None].append(index)
    return list(partitions.values())


def select_options(options: Mapping[str, Any], indices: Sequence[int]) -> dict[str, Any]:
    """Return `options` with the per-input values restricted to the inputs at `indices`."""
    selected = dict(options)
    for name in ("allowed_sequences", "adapter_names", "language"):
        if isinstance(values := options.get(name), list | tuple):
            selected[name] = [values[index] for index in indices]
    for name in find_per_input_constraints(options):
        selected[name] = [options[name][index] for index in indices]
    if get_allowed_tokens := options.get("prefix_allowed_tokens_fn"):
        selected["prefix_allowed_tokens_fn"] = lambda index, token_ids: get_allowed_tokens(indices[index], token_ids)
    if callable(rerank := options.get("rerank")):
        selected["rerank"] = lambda index, texts: rerank(indices[index], texts)
    return selected
