"""Applies logits processors to the search's rows, which vary in number from step to step."""

from functools import partial

import torch
from transformers import LogitsProcessor
from transformers.generation import logits_process as hf

from dbs_hf import compat
from dbs_hf.constraints import TrieConstraint
from dbs_hf.generation.constraints import apply_prefix_function, apply_trie
from dbs_hf.generation.inplace_processors import RowProcessor, build_inplace_processor, has_inplace_version
from dbs_hf.generation.layout import HFBeamLayout, StepRows
from dbs_hf.search import DecodeBatch

#: Further stateless processors that treat rows independently. Types must match exactly.
_ROWWISE = {
    hf.EtaLogitsWarper,
    hf.ExponentialDecayLengthPenalty,
    hf.NoBadWordsLogitsProcessor,
    hf.SequenceBiasLogitsProcessor,
    hf.TopHLogitsWarper,
    hf.WatermarkLogitsProcessor,
    hf.WhisperTimeStampLogitsProcessor,
}


class LogitsProcessorAdapter:
    """The logits processors of one call, in their order."""

    def __init__(self, processors: list[LogitsProcessor], layout: HFBeamLayout) -> None:
        self._layout = layout
        self.trie_constraint: TrieConstraint | None = None
        rowwise = [_get_rowwise_processor(processor, layout) for processor in processors]
        #: Whether every processor treats rows independently, so that an input's rows may come in several calls.
        self.is_rowwise = all(rowwise)
        self._processors = [new or self._adapt(old) for new, old in zip(rowwise, processors, strict=True)]

    def __call__(self, batch: DecodeBatch, scores: torch.Tensor) -> torch.Tensor:
        """Process `scores` [num_rows, vocab_size], possibly in place. `batch.tokens` is None without processors."""
        if batch.tokens is None:
            return scores
        layout, device_indices = self._layout, batch.device_batch_indices
        input_ids = torch.cat((layout.prompt_ids.index_select(0, device_indices), batch.tokens), dim=1)
        length = input_ids.shape[1]
        rows = StepRows(
            batch.batch_indices, device_indices, input_ids, layout.prompt_length, layout.batch_size, length, batch
        )
        for processor in self._processors:
            scores = processor(rows, scores)
        return scores

    def _adapt(self, processor: LogitsProcessor) -> RowProcessor:
        """Adapt a processor that needs all rows of an input at once."""
        if type(processor) is not hf.PrefixConstrainedLogitsProcessor:
            return partial(self._apply_in_hf_layout, processor)
        function = compat.get_prefix_allowed_tokens_fn(processor)
        if not isinstance(function, TrieConstraint):
            return partial(apply_prefix_function, function)
        self.trie_constraint = function
        return partial(apply_trie, function)

    def _apply_in_hf_layout(self, processor: LogitsProcessor, rows: StepRows, scores: torch.Tensor) -> torch.Tensor:
        source_rows, hf_rows = self._layout.map_rows(rows.batch_indices)
        input_ids = self._layout.expand_input_ids(rows.batch_indices, rows.input_ids)
        return processor(input_ids, scores[source_rows])[hf_rows].float()


def _get_rowwise_processor(processor: LogitsProcessor, layout: HFBeamLayout) -> RowProcessor | None:
    """Return `processor` for arbitrary rows, in place if possible, or None if one row may affect another."""
    if has_inplace_version(processor):
        device = layout.prompt_ids.device
        return build_inplace_processor(processor, layout, lambda name, tensor, dim=None: tensor.to(device)).apply
    if type(processor) in _ROWWISE or getattr(processor, "rowwise", False):
        return lambda rows, scores: processor(rows.input_ids, scores).float()
    return None
