"""Registers an attention implementation in Transformers, and patches a shallow copy's configs to select it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from dbs_hf.runner.decode_model import UnsupportedModelError
from dbs_hf.runner.hf.float64_attention import FLOAT64_IMPLEMENTATION
from dbs_hf.runner.hf.model_copy import find_attention_interface, is_library_code, is_shallow_copy, patch_attribute

_NAME = "dbs_hf"


class _Dispatcher:
    """The current attention and mask functions of one shallow copy. All of its patched configs share this object."""

    attend: Callable[..., Any] | None = None
    build_mask: Callable[..., Any] | None = None

    def __deepcopy__(self, memo: Any) -> _Dispatcher:
        return self


AttentionInterface.register(
    _NAME, lambda module, *args, **kwargs: module.config.dispatcher.attend(module, *args, **kwargs)
)
AttentionMaskInterface.register(_NAME, lambda config, **kwargs: config.dispatcher.build_mask(**kwargs))


class AttentionCall(NamedTuple):
    """The arguments of one attention call in the prefill."""

    module: nn.Module
    keys: torch.Tensor
    values: torch.Tensor
    kwargs: dict[str, Any]
    #: The number of trailing keys that later positions can attend to.
    window: int


class AttentionPatch:
    """Records or redirects the attention calls of a shallow copy's decoder modules."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._hf_functions = {module: _get_hf_attention(module) for module in filter(find_attention_interface, modules)}
        if not self._hf_functions:
            raise UnsupportedModelError("the model does not use the attention interface")
        self._dispatcher = _Dispatcher()
        self._hf_configs = {module: vars(module)["config"] for module in modules if _has_patchable_config(module)}
        copies: dict[int, Any] = {}
        self._patched_configs = {
            module: self._patch_config(config, copies) for module, config in self._hf_configs.items()
        }
        self._calls: list[AttentionCall] = []

    def pop_calls(self) -> list[AttentionCall]:
        """Return and clear the calls of the last forward pass under `record_calls`."""
        calls, self._calls = self._calls, []
        return calls

    def get_implementation(self, module: nn.Module) -> str:
        name = self._hf_configs[module]._attn_implementation
        return "sdpa" if name == FLOAT64_IMPLEMENTATION else name

    @contextmanager
    def record_calls(self, model: PreTrainedModel) -> Iterator[None]:
        """Record the keys and values that attention receives, which can differ from those in the cache."""

        def attend(
            module: nn.Module, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any
        ) -> Any:
            window = _get_window_size(
                key.shape[2], attention_mask, kwargs.get("sliding_window"), self.get_implementation(module)
            )
            self._calls.append(AttentionCall(module, key, value, kwargs, window))
            with patch_attribute({module: self._hf_configs[module]}, "config"):
                return self._hf_functions[module](module, query, key, value, attention_mask, *args, **kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            self._calls.clear()  # a chunked prefill takes several passes
            return type(model).forward(model, *args, **kwargs)

        # Patch only the attention modules, so that masks keep the format that Transformers' functions expect.
        configs = {module: self._patched_configs[module] for module in self._hf_functions}
        with patch_attribute({model: forward}, "forward"), self._apply_configs(configs, attend, None):
            yield

    def redirect_calls(self, attend: Callable[..., Any], build_mask: Callable[..., Any]) -> Any:
        """Return a context in which `attend` and `build_mask` replace the model's attention and mask functions."""
        return self._apply_configs(self._patched_configs, attend, build_mask)

    @contextmanager
    def _apply_configs(
        self, configs: dict[Any, Any], attend: Callable[..., Any], build_mask: Callable[..., Any] | None
    ) -> Iterator[None]:
        self._dispatcher.attend, self._dispatcher.build_mask = attend, build_mask
        try:
            with patch_attribute(configs, "config"):
                yield
        finally:
            self._dispatcher.attend = self._dispatcher.build_mask = None  # they would keep the KV cache alive

    def _patch_config(self, config: Any, copies: dict[int, Any]) -> Any:
        if id(config) not in copies:
            patched = copies[id(config)] = copy.copy(config)
            inner = {
                k: self._patch_config(v, copies) for k, v in vars(config).items() if isinstance(v, PreTrainedConfig)
            }
            vars(patched).update(inner, _attn_implementation_internal=_NAME, dispatcher=self._dispatcher)
        return copies[id(config)]


def _has_patchable_config(module: nn.Module) -> bool:
    return is_shallow_copy(module) and isinstance(vars(module).get("config"), PreTrainedConfig)


def _get_hf_attention(module: nn.Module) -> Callable[..., Any]:
    """Return the attention function that `module` calls. Only those of Transformers can be replaced."""
    lookup = find_attention_interface(module)
    if lookup is None or not _has_patchable_config(module):
        raise UnsupportedModelError(f"the attention of {type(module).__name__} cannot be redirected")
    interface, namespace = lookup
    name = vars(module)["config"]._attn_implementation or "eager"
    function = interface.get(name, namespace.get("eager_attention_forward"))
    is_float64 = name == FLOAT64_IMPLEMENTATION
    mask_function = AttentionMaskInterface().get("sdpa" if is_float64 else name)
    if not ((is_float64 or is_library_code(function)) and is_library_code(mask_function)):
        raise UnsupportedModelError(f"the attention function {name!r} is not from Transformers")
    return function


def _get_window_size(kv_length: int, mask: Any, sliding_window: int | None, implementation: str) -> int:
    """Flash attention applies `sliding_window`. Other kernels apply the mask, which some models build without it."""
    if not sliding_window or sliding_window >= kv_length:
        return kv_length
    if not isinstance(mask, torch.Tensor) or mask.ndim != 4:
        return sliding_window if "flash" in implementation else kv_length
    outside_window = mask[..., -1, :-sliding_window]
    return kv_length if (outside_window if mask.dtype == torch.bool else outside_window == 0).any() else sliding_window
