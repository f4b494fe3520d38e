"""The "general" runner: the model's `forward` and Transformers' cache, with one row per distinct prefix."""

import torch
from transformers import PreTrainedModel

from dbs_hf import compat
from dbs_hf.errors import UsageError
from dbs_hf.graphs import GraphWorkspace
from dbs_hf.runner.base import MEDIA_INPUTS, PrefillOutput, has_media, map_batch_tensors


class HFCacheRunner:
    """Reorders the model's cache at each step. A sequence id is a row index in that cache."""

    name = "general"
    mixed_lengths = False
    workspace: GraphWorkspace | None = None

    def __init__(self, model: PreTrainedModel, prefill: PrefillOutput) -> None:
        self._model = model
        self._input_ids, self._rows_per_input = prefill.model_inputs.input_ids, prefill.model_inputs.rows_per_input
        self.outputs, self._kwargs = prefill.outputs, dict(prefill.next_kwargs)
        self._batch_indices = self._get_sequence_ids() // self._rows_per_input
        self._position_limit, self._step_count = prefill.position_limit, 0
        cache_name = compat.get_cache_name(self._kwargs)
        has_cache = self._kwargs.get("use_cache") and cache_name
        if not (has_cache and compat.can_reorder_cache(model, self._kwargs[cache_name or ""])):
            if has_media(self._kwargs) and not model.config.is_encoder_decoder:
                raise UsageError(f"{type(model).__name__} has no reorderable cache, so it takes only `input_ids`")
            # Without a reorderable cache, every step recomputes the whole sequence.
            self._kwargs["use_cache"] = False
            self._drop_cache()

    def get_prefill_logits(self) -> tuple[torch.Tensor, torch.Tensor]:
        sequence_ids = self._get_sequence_ids()[:: self._rows_per_input]
        return self.outputs.logits[:: self._rows_per_input, -1].to(sequence_ids.device, copy=True), sequence_ids

    def decode_step(self, parent_ids: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._position_limit.require_position(self._step_count)
        self._step_count += 1
        self.outputs = None
        self._reorder_rows(parent_ids)
        self._input_ids = input_ids = torch.cat((self._input_ids[parent_ids], tokens[:, None]), dim=1)
        next_length = 1 if self._kwargs["use_cache"] else None
        inputs = self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=next_length, **self._kwargs)
        self.outputs = self._model(**inputs, return_dict=True)
        self._kwargs = compat.update_model_kwargs(self._model, self.outputs, self._kwargs)
        if not next_length:
            self._drop_cache()
        logits = self.outputs.logits[:, -1].to(tokens.device, copy=True, memory_format=torch.contiguous_format)
        return logits, self._get_sequence_ids()

    def close(self) -> None:
        """No-op: nothing outlives the call."""

    def free_sequences(self, sequence_ids: torch.Tensor) -> None:
        """No-op: each step drops the rows that have no child."""

    def _drop_cache(self) -> None:
        self._kwargs = {name: value for name, value in self._kwargs.items() if name not in compat.CACHE_NAMES}

    def _get_sequence_ids(self) -> torch.Tensor:
        return torch.arange(len(self._input_ids), device=self._input_ids.device)

    def _reorder_rows(self, rows: torch.Tensor) -> None:
        """Select `rows` from the cache and from the other model kwargs."""
        if rows.equal(self._get_sequence_ids()):
            return
        batch_indices = self._batch_indices[rows]
        row_count, same_inputs = len(self._batch_indices), batch_indices.equal(self._batch_indices)
        if cache_name := compat.get_cache_name(self._kwargs):
            self._kwargs[cache_name] = compat.reorder_cache(self._model, self._kwargs[cache_name], rows, same_inputs)

        def select(name: str, value: torch.Tensor, dim: int) -> torch.Tensor:
            if value.shape[dim] != row_count or (cache_name and name.startswith(MEDIA_INPUTS)):
                return value
            return value.index_select(dim, rows.to(value.device))

        if not same_inputs:  # the rows of one input differ only in the cache
            self._kwargs = map_batch_tensors(self._kwargs, select)
        self._batch_indices = batch_indices
