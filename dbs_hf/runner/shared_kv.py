"""The "shared" runner: each key and value is stored once, however many beams attend to it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from dbs_hf.graphs import GraphWorkspace, round_up_to_bucket, supports_graphs
from dbs_hf.graphs.cache import lease_workspace
from dbs_hf.runner.attention.paged import PagedAttentionBackend
from dbs_hf.runner.attention.static import StaticAttentionBackend
from dbs_hf.runner.base import PrefillOutput
from dbs_hf.runner.decode_model import DecodeModel
from dbs_hf.runner.hf.model_copy import get_original


@dataclass(frozen=True)
class RunnerConfig:
    """The decode steps that a search will request."""

    num_beams: int
    max_steps: int
    mixed_lengths: bool

    def allows_static_backend(self, device: torch.device) -> bool:
        """On a device with graphs, kernel launches cost more than padding rows do."""
        return supports_graphs(device) and not self.mixed_lengths


class SharedKVRunner:
    """Runs `decode_model` on the KV cache of the prefill, through the paged or the static attention backend."""

    name = "shared"
    outputs = None
    workspace: GraphWorkspace | None = None

    def __init__(self, decode_model: DecodeModel, prefill: PrefillOutput, config: RunnerConfig) -> None:
        self.mixed_lengths = config.mixed_lengths and not decode_model.requires_lockstep
        self._output_device = prefill.model_inputs.input_ids.device
        self._prefill_logits = prefill.outputs.logits[:, -1].to(self._output_device, copy=True)
        self._device = decode_model.prompt_kv_caches[0].keys.device
        args = decode_model, prefill.model_inputs.batch_size, prefill.prompt_length
        self._exit_stack = ExitStack()
        self._backend: StaticAttentionBackend | PagedAttentionBackend
        if replace(config, mixed_lengths=self.mixed_lengths).allows_static_backend(self._device):
            with self._exit_stack:  # ends the lease if the allocation of a buffer fails
                workspace = self._open_workspace(decode_model, prefill, config.num_beams)
                self._backend = StaticAttentionBackend(*args, config.num_beams, config.max_steps, workspace)
                self._exit_stack = self._exit_stack.pop_all()
            self.workspace = workspace if self._device == self._output_device else None
        else:
            self._backend = PagedAttentionBackend(*args, self._device)
        decode_model.prompt_kv_caches.clear()  # the backend may have copied them
        self._position_limit = prefill.position_limit

    def get_prefill_logits(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._prefill_logits, self._backend.root_ids.to(self._output_device)

    def decode_step(self, parent_ids: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._position_limit.max_positions is not None:
            self._position_limit.require_position(self._backend.get_max_generated(parent_ids))
        logits, sequence_ids = self._backend.decode_step(parent_ids.to(self._device), tokens.to(self._device))
        return logits.to(self._output_device), sequence_ids.to(self._output_device)

    def free_sequences(self, sequence_ids: torch.Tensor) -> None:
        self._backend.free_sequences(sequence_ids)

    def close(self) -> None:
        self._exit_stack.close()

    def _open_workspace(self, decode_model: DecodeModel, prefill: PrefillOutput, num_beams: int) -> GraphWorkspace:
        """Lease the cached workspace for this shape bucket. The parity check's runner gets one without graphs."""
        model = get_original(prefill.modules[0])
        if decode_model.parity_result is None or not getattr(model, "dbs_cuda_graphs", True):
            return GraphWorkspace(self._device)
        lengths = [prefill.prompt_length, *(kv_cache.keys.shape[2] for kv_cache in decode_model.cross_kv_caches[:1])]
        # The parity result stands for the model's code and config, and for the names of the call's inputs.
        key = decode_model.parity_result, prefill.model_inputs.batch_size, num_beams, *map(round_up_to_bucket, lengths)
        return self._exit_stack.enter_context(lease_workspace(model, prefill.modules, key, self._device))
