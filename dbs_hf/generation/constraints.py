"""Constraints at the boundary with Transformers: their options, the stored ones that they override, prefix masks."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel
from transformers.generation import logits_process as hf

from dbs_hf.constraints import CONSTRAINT_OPTIONS, GRAMMAR_OPTIONS, PHRASE_OPTIONS, CallConstraints, TrieConstraint
from dbs_hf.errors import UsageError
from dbs_hf.generation.config import ResolvedGenerationConfig
from dbs_hf.generation.layout import StepRows
from dbs_hf.generation.texts import get_original_tokenizer
from dbs_hf.search.transfers import copy_to_device

#: The options that ban tokens, and the processors that each creates.
BANNING_OPTIONS = {
    "min_length": (hf.MinLengthLogitsProcessor,),
    "min_new_tokens": (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor),
    "no_repeat_ngram_size": (hf.NoRepeatNGramLogitsProcessor,),
    "encoder_no_repeat_ngram_size": (hf.EncoderNoRepeatNGramLogitsProcessor,),
    "bad_words_ids": (hf.NoBadWordsLogitsProcessor,),
    "suppress_tokens": (hf.SuppressTokensLogitsProcessor,),
    "begin_suppress_tokens": (hf.SuppressTokensAtBeginLogitsProcessor,),
    "forced_bos_token_id": (hf.ForcedBOSTokenLogitsProcessor,),
    "forced_eos_token_id": (hf.ForcedEOSTokenLogitsProcessor,),
}


def compile_constraints(resolved: ResolvedGenerationConfig, model: PreTrainedModel) -> CallConstraints | None:
    """Validate and compile the call's grammars, required phrases and hotwords, if it has any."""
    names = [name for name in CONSTRAINT_OPTIONS if resolved.has_text_constraint([name])]
    if not names:
        return None
    names += ["hotword_bias", "allowed_sequences"]
    values = {name: resolved.get(name) for name in names if resolved.get(name) is not None}
    for name in values.keys() & PHRASE_OPTIONS:
        if resolved.get("do_sample"):
            raise UsageError(f"`{name}` cannot be used with sampling: pass `do_sample=False`")
        if resolved.get("output_trace"):
            raise UsageError(f"`{name}` cannot be used with `output_trace`, since its groups exchange their beams")
    tokenizer = None if resolved.get("tokenizer") is None else get_original_tokenizer(resolved.get("tokenizer"))
    return CallConstraints(values, tokenizer, starts_text=model.config.is_encoder_decoder)


def find_stored_options(
    names: Iterable[str], resolved: ResolvedGenerationConfig, saved: Collection[GenerationConfig | None]
) -> list[str]:
    """Those of `names` that have the value of a `saved` config. A pipeline passes a copy of one in each call."""
    values = ((name, resolved.get(name)) for name in names)
    return [name for name, value in values if value is not None and value in [getattr(c, name, None) for c in saved]]


def get_conflicting_options(resolved: ResolvedGenerationConfig, trie: TrieConstraint | None) -> list[str]:
    """The options that could remove valid outputs of the call's trie or grammar. Their stored values are ignored."""
    if not (trie or resolved.has_text_constraint(GRAMMAR_OPTIONS)):
        return []
    keeps_bos = not trie or trie.always_starts_with(resolved.get("forced_bos_token_id"))  # a grammar starts after it
    return [name for name in BANNING_OPTIONS if not (keeps_bos and name == "forced_bos_token_id")]


def may_override_bans(processors: list[LogitsProcessor]) -> bool:
    """Whether required phrases outrank the `processors`. A caller's own code, or prefix function, outranks them."""
    return all(
        type(p).__module__ == hf.__name__ and type(p) is not hf.PrefixConstrainedLogitsProcessor for p in processors
    )


def apply_trie(trie: TrieConstraint, rows: StepRows, scores: torch.Tensor) -> torch.Tensor:
    assert rows.batch
    return _mask_except(rows, scores, *trie.get_allowed_tokens(rows.batch, scores.shape[1]))


def apply_prefix_function(function: Callable[..., Any], rows: StepRows, scores: torch.Tensor) -> torch.Tensor:
    """Call `prefix_allowed_tokens_fn` on live prefixes only. A prefix with no allowed token is dropped."""
    vocab_size = scores.shape[1]
    allowed = [_to_id_array(function(*row)) for row in zip(rows.batch_indices.tolist(), rows.input_ids, strict=True)]
    token_ids = np.concatenate(allowed)
    if len(invalid := token_ids[(token_ids < -vocab_size) | (token_ids >= vocab_size)]):
        raise UsageError(
            f"`prefix_allowed_tokens_fn` returned the token {invalid[0]}, but the model has {vocab_size} tokens"
        )
    return _mask_except(rows, scores, np.array([len(row_ids) for row_ids in allowed]), token_ids % vocab_size)


def _to_id_array(tokens: Any) -> np.ndarray:
    if isinstance(tokens, torch.Tensor):
        tokens = tokens.cpu().numpy()
    if isinstance(tokens, np.ndarray):
        return np.flatnonzero(tokens) if tokens.dtype == bool else tokens.astype(np.int64).ravel()
    return np.fromiter(tokens, np.int64)


def _mask_except(rows: StepRows, scores: torch.Tensor, counts: np.ndarray, token_ids: np.ndarray) -> torch.Tensor:
    """Set all `scores` to −inf, except at `token_ids`, of which each row has its entry of `counts`.

    As in HF, the constraint takes precedence if all tokens that it allows for an input are masked: they score 0.
    """
    row_offsets = scores.shape[1] * np.arange(len(scores))
    ((indices,),) = copy_to_device([[row_offsets.repeat(counts) + token_ids]], scores.device)
    flat_scores = scores.reshape(-1)
    kept = flat_scores[indices]
    batch_indices = rows.device_batch_indices[indices // scores.shape[1]]
    finite_counts = kept.new_zeros(rows.batch_size).index_add_(0, batch_indices, (~kept.isneginf()).to(kept.dtype))
    kept.masked_fill_(finite_counts[batch_indices] == 0, 0)
    return flat_scores.fill_(-torch.inf).scatter_(0, indices, kept).view_as(scores)
