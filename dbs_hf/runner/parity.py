"""The parity check: a decode model is used only after its logits match the model's on Transformers' cache."""

import sys
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedModel

from dbs_hf import compat
from dbs_hf.runner.base import PrefillOutput
from dbs_hf.runner.decode_model import DecodeModel, ParityResult, UnsupportedModelError, logits_are_close
from dbs_hf.runner.hf.decode_inputs import fork_cache
from dbs_hf.runner.hf.model_copy import get_original, get_weight_cache, preserve_attributes
from dbs_hf.runner.hf_cache import HFCacheRunner
from dbs_hf.runner.ops.promotion import PromotedWeight
from dbs_hf.runner.shared_kv import RunnerConfig, SharedKVRunner

#: For each model, the most recent (key, result) pairs of checks that passed.
_parity_cache: WeakKeyDictionary[nn.Module, list[tuple[Any, ParityResult]]] = WeakKeyDictionary()
_MAX_CACHE_ENTRIES = 16
_NUM_BEAMS, _NUM_STEPS = 2, 2
_SCALAR_TYPES = {bool, int, float, str}


class ParityCheck:
    """Compares two decode steps with two rows per input, on the schedule that the search will use."""

    def __init__(self, model: PreTrainedModel, prefill: PrefillOutput, config: RunnerConfig) -> None:
        self._model, self._prefill = model, prefill
        self._quantization = get_weight_cache(model).quantization
        # Spare capacity makes the static backend's masks longer than its sequences, as they are in a search.
        self._config = replace(config, num_beams=_NUM_BEAMS, max_steps=2 * _NUM_STEPS)

    def verify(self, decode_model: DecodeModel) -> DecodeModel:
        """Return `decode_model` if it passes now, or has passed with the same code, config and call signature."""
        model, modules = get_original(self._model), self._prefill.modules
        functions = _get_model_functions(modules)
        model_key = [*map(type, modules)], functions, _get_config_snapshot(model.config), self._model.dtype
        key = (
            decode_model.name,
            model_key,
            _get_scalar_attributes(modules),
            self._quantization,
            self._get_call_signature(),
        )
        result = next((result for cached_key, result in _parity_cache.get(model, ()) if cached_key == key), None)
        if result is None:
            self._compare(decode_model.copy_for_parity_check(functions))
            result = ParityResult(self._tolerance)
            _parity_cache[model] = [(key, result), *_parity_cache.get(model, ())][:_MAX_CACHE_ENTRIES]
        decode_model.parity_result = result
        return decode_model

    def _get_call_signature(self) -> tuple[Any, ...]:
        """Return the call's kwarg names, the masks that contain padding, the device, the schedule and the backend."""
        kwargs = {name: value for name, value in self._prefill.next_kwargs.items() if value is not None}
        masks = {name: value for name, value in kwargs.items() if name.endswith("attention_mask")}
        padded = {name for name, mask in masks.items() if isinstance(mask, torch.Tensor) and not mask.all()}
        device = self._prefill.outputs.logits.device
        return set(kwargs), padded, device, self._config, self._config.allows_static_backend(device)

    def _compare(self, decode_model: DecodeModel) -> None:
        reference = self._reference
        try:
            with preserve_attributes(self._prefill.modules):
                logits, expected = self._run_shared_steps(decode_model, *reference)
        except UnsupportedModelError:
            raise
        except Exception as error:  # the reference steps have just succeeded, so the decode model is the cause
            raise UnsupportedModelError(f"{decode_model.name} raised {type(error).__name__}: {error}") from error
        if not logits_are_close(logits, expected, self._tolerance):
            raise UnsupportedModelError(f"the logits of {decode_model.name} differ from the reference logits")

    def _run_shared_steps(
        self, decode_model: DecodeModel, tokens: torch.Tensor, logits: torch.Tensor, second_best: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the actual and the expected logits of the rows that follow the reference `tokens`."""
        runner = SharedKVRunner(decode_model, self._prefill, self._config)
        roots = runner.get_prefill_logits()[1]
        first_tokens = torch.stack((second_best, tokens[:, 0]), dim=1)
        first, sequence_ids = runner.decode_step(roots.repeat_interleave(2), first_tokens.flatten())
        first, children = first[1::2].clone(), sequence_ids[1::2]
        # Both rows extend the second row, except that on the staggered schedule one restarts from the prompt.
        parents, steps = ((roots, children), [0, 1]) if runner.mixed_lengths else ((children, children), [1, 1])
        second, _ = runner.decode_step(torch.stack(parents, dim=1).flatten(), tokens[:, steps].flatten())
        return torch.cat((first, second)), torch.cat((logits[:, 0], logits[:, steps].flatten(0, 1)))

    @cached_property
    def _tolerance(self) -> float:
        """In half precision or with quantization, two correct implementations differ by several per cent."""
        if self._quantization:
            return 0.2
        weights = [weight for module in self._prefill.modules for weight in module.parameters(recurse=False)]
        is_plain = all(type(weight) in (nn.Parameter, torch.Tensor, PromotedWeight) for weight in weights)
        return 0.003 if is_plain and all(weight.dtype in (torch.float32, torch.float64) for weight in weights) else 0.1

    @cached_property
    def _reference(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Two greedy steps on a fork of Transformers' cache.

        Returns the tokens (batch_size, 2), the logits after each (batch_size, 2, vocab_size), and the second most
        likely first token (batch_size,).
        """
        prefill, message = self._prefill, "the prompt leaves too few positions for the parity check"
        if prefill.position_limit.remaining_positions < _NUM_STEPS:
            raise UnsupportedModelError(message)
        kwargs = prefill.next_kwargs | {compat.get_cache_name(prefill.next_kwargs) or "": fork_cache(prefill.cache)}
        runner = HFCacheRunner(self._model, replace(prefill, next_kwargs=kwargs))
        logits, sequence_ids = runner.get_prefill_logits()
        tokens, second_best = logits.topk(2).indices.unbind(1)
        try:
            with preserve_attributes(prefill.modules):
                first, sequence_ids = runner.decode_step(sequence_ids, tokens)
                second, _ = runner.decode_step(sequence_ids, first.argmax(1))
        except IndexError as error:  # a position embedding that `max_positions` does not recognise
            raise UnsupportedModelError(message) from error
        return torch.stack((tokens, first.argmax(1)), dim=1), torch.stack((first, second), dim=1), second_best


def _get_model_functions(modules: list[nn.Module]) -> list[Any]:
    """Return the current functions of the modules' classes and of the Python modules that define them."""
    classes: dict[Any, None] = dict.fromkeys(map(type, modules))
    python_modules = dict.fromkeys(
        sys.modules[cls.__module__] for cls in classes if cls.__module__.startswith("transformers.models.")
    )
    values = [value for namespace in (*classes, *python_modules) for value in list(vars(namespace).values())]
    return [cls.forward for cls in classes] + [value for value in values if callable(value)]


def _get_scalar_attributes(modules: list[nn.Module]) -> list[Any]:
    """Return attributes such as `scaling`. After a change, a fused step that ignores one must fail the check."""
    return [
        value for module in modules for value in vars(get_original(module)).values() if type(value) in _SCALAR_TYPES
    ]


def _get_config_snapshot(config: Any) -> dict[str, Any]:
    return {name: _get_config_snapshot(v) if hasattr(v, "sub_configs") else repr(v) for name, v in vars(config).items()}
