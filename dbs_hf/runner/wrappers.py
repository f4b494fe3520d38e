"""Model runner wrappers that select each row's LoRA adapter, or synchronize processes at each decode step."""

from functools import partial
from typing import Any

import torch
from torch import distributed, nn

from dbs_hf import compat
from dbs_hf.errors import UsageError
from dbs_hf.runner import ModelInputs
from dbs_hf.runner.base import ModelRunner


class _RunnerWrapper:
    """Delegates every attribute that a subclass does not define."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)


class AdapterNames:
    """PEFT's `adapter_names`, for rows that change from step to step.

    During a call, PEFT's hooks pass each layer one fixed list, with a name for each row of HF's beam search. Inside
    this context, later hooks replace that list with the names of the current rows.
    """

    def __init__(self, model: nn.Module, inputs: ModelInputs) -> None:
        self._batch_size = inputs.batch_size
        #: The batch index of each current row.
        self.batch_indices = [row // inputs.rows_per_input for row in range(len(inputs.input_ids))]
        self._layers = [(layer, names) for layer in model.modules() if (names := compat.get_adapter_names(layer))]
        self._hooks: list[Any] = []
        if any(len(names) % inputs.batch_size for _, names in self._layers):
            raise UsageError(f"`adapter_names` must hold one name for each of the {inputs.batch_size} inputs")

    def __enter__(self) -> AdapterNames:
        for layer, names in self._layers:
            hook = partial(self._inject_names, names[:: len(names) // self._batch_size])
            self._hooks.append(layer.register_forward_pre_hook(hook, with_kwargs=True))
        return self

    def __exit__(self, *exception: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def wrap_runner(self, runner: ModelRunner) -> Any:
        """Make `runner` update `batch_indices`. A model with hooks on its decoder layers gets `HFCacheRunner`."""
        return _AdapterRunner(runner, self) if self._layers and runner.name == "general" else runner

    def _inject_names(self, names: list[str], layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return args, kwargs | {"adapter_names": [names[index] for index in self.batch_indices]}


class _AdapterRunner(_RunnerWrapper):
    def __init__(self, runner: ModelRunner, adapter_names: AdapterNames) -> None:
        super().__init__(runner)
        self._adapter_names = adapter_names

    def decode_step(self, parents: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._adapter_names.batch_indices = [self._adapter_names.batch_indices[row] for row in parents.tolist()]
        return self._runner.decode_step(parents, tokens)


class SyncedRunner(_RunnerWrapper):
    """`synced_gpus`. A sharded model needs every process in every forward pass, so a finished one keeps stepping.

    Processes all-reduce a flag once after the prefill and once before each step, as HF's decoding loops do, so the
    other processes may run those loops.
    """

    def __init__(self, runner: ModelRunner, device: torch.device) -> None:
        super().__init__(runner)
        self._device = device
        #: The sequence ids of the last forward pass, or None if it failed.
        self._sequence_ids: torch.Tensor | None = torch.zeros(1, dtype=torch.int64, device=device)

    def __enter__(self) -> Any:
        self._all_reduce_active(is_active=True)
        return self

    def decode_step(self, parents: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._all_reduce_active(is_active=True)
        self._sequence_ids = None
        logits, self._sequence_ids = self._runner.decode_step(parents, tokens)
        return logits, self._sequence_ids

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        """Run dummy steps until all processes finish, also if this search failed outside the model."""
        if self._sequence_ids is None or not isinstance(error, Exception | None):
            return
        sequence_id = self._sequence_ids[:1]
        while self._all_reduce_active(is_active=False):
            if self._runner.name == "general":  # `SharedKVRunner` never runs a sharded model
                _, sequence_id = self._runner.decode_step(sequence_id, torch.zeros_like(sequence_id))

    def _all_reduce_active(self, is_active: bool) -> bool:
        """Return whether any process is active."""
        active_count = torch.tensor(float(is_active), device=self._device)
        distributed.all_reduce(active_count)
        return bool(active_count)
