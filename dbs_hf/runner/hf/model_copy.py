"""A per-call shallow copy of a model, which shares its weights, and the checks of which modules can be copied."""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, Cache, PreTrainedModel

from dbs_hf import compat
from dbs_hf.errors import UsageError
from dbs_hf.runner.hf.float64_attention import select_float64_attention
from dbs_hf.runner.ops import kernel_selection
from dbs_hf.runner.ops.int8 import validate_quantization
from dbs_hf.runner.ops.linear import HALF_DTYPES, build_fast_linear, supports_fast_linear
from dbs_hf.runner.ops.packed_weights import PackedWeightCache
from dbs_hf.runner.ops.promotion import convert_cache, convert_to_float32, promote_modules

_ORIGINAL_ATTRIBUTE = "_dbs_hf_original"
_WEIGHT_CACHE_ATTRIBUTE = "_dbs_hf_weight_cache"
#: RecurrentGemma keeps these attributes from its last call, which may have been in another thread.
_STATE_IN_MODULES = ("conv1d_state", "recurrent_states")
_LIBRARIES = ("transformers.", "torch.", "kernels.", "peft.tuners.lora.")


def shallow_copy_model[Model: nn.Module](model: Model, kwargs: dict[Any, Any]) -> tuple[Model, dict[Any, Any]]:
    """Return a shallow copy of `model` with fast linear layers, and the call's `kwargs` in the copy's dtype.

    Attributes set on the copy do not affect `model`.

    Two kinds of submodule are shared instead, because external code may refer to them: a user-defined module that does
    not use the attention interface, and the innermost model that contains a pre-hook or an overridden `forward` (as
    with offloading and sharding).
    """
    if is_shallow_copy(model):
        return model, kwargs
    copies: dict[Any, Any] = {}
    model_copy = model if compat.has_global_hooks() else _copy_module(model, copies)
    weight_cache = PackedWeightCache(model, getattr(model, "dbs_quantization", None))
    for module_copy in filter(_is_model, copies.values()):
        vars(module_copy)[_WEIGHT_CACHE_ATTRIBUTE] = weight_cache
    linears = _find_fast_linears(model, copies, weight_cache)
    is_promoted = _should_promote(model, copies, linears, weight_cache, kwargs)
    is_promoted = is_promoted and promote_modules(copies.values(), {copies[module] for module in linears})
    for module in linears:
        vars(copies[module])["forward"] = build_fast_linear(module, weight_cache, is_promoted)
    if weight_cache.quantization:
        select_float64_attention(
            filter(find_attention_interface, filter(is_shallow_copy, _get_text_modules(model_copy)))
        )
    return model_copy, {name: convert_to_float32(value) for name, value in kwargs.items()} if is_promoted else kwargs


def generate_on_copy(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call Transformers' `generate` on a shallow copy of the enabled `model`."""
    positional = {str(index): value for index, value in enumerate(args)}
    model_copy, kwargs = shallow_copy_model(model, kwargs | positional)
    output = model_copy.dbs_base_generate(*[kwargs.pop(name) for name in positional], **kwargs)
    if model_copy.dtype != model.dtype:  # the caller may pass a cache on to `model`
        for value in (*kwargs.values(), *(output.values() if isinstance(output, dict) else ())):
            if isinstance(value, Cache):
                convert_cache(value, model.dtype)
    return output


def get_weight_cache(model: nn.Module) -> PackedWeightCache:
    """Return the cache of the linear layers of `model`, a result of `shallow_copy_model`."""
    return vars(model).get(_WEIGHT_CACHE_ATTRIBUTE) or PackedWeightCache()


def _find_fast_linears(model: nn.Module, copies: dict[Any, Any], weight_cache: PackedWeightCache) -> list[Any]:
    quantization = weight_cache.quantization
    is_enabled = (quantization or weight_cache.kernel_setting != "pytorch") and not torch.is_autocast_enabled("cpu")
    linears = [module for module in copies if supports_fast_linear(module, quantization)] if is_enabled else []
    validate_quantization(quantization, (weight.device for weight in islice(model.parameters(), 1)))
    if quantization and not linears:
        raise UsageError(
            f"`quantization={quantization!r}` needs linear layers in float32 or half precision, without autocast, "
            f"forward pre-hooks or a replaced `forward`, but {type(model).__name__} has none"
        )
    return linears


def _should_promote(
    model: Any, copies: dict[Any, Any], linears: list[Any], weight_cache: PackedWeightCache, kwargs: dict[Any, Any]
) -> bool:
    """Whether float32 is faster than the model's half precision, and no user code would see the other dtype."""
    dtypes = {module._parameters["weight"].dtype for module in linears}.intersection(HALF_DTYPES)
    if not weight_cache.quantization:
        select_dtype = functools.partial(kernel_selection.select_compute_dtype, weight_cache.kernel_setting)
        dtypes = {dtype for dtype in dtypes if select_dtype(dtype) != dtype}
    if not dtypes or any(
        compat.get_cache_batch_size(kwargs.get(name)) for name in (*compat.CACHE_NAMES, "past_key_values")
    ):
        return False
    configs = kwargs.get("generation_config"), getattr(model, "generation_config", None), model.config
    for name in "output_attentions", "output_hidden_states":
        if kwargs.get(name) or any(getattr(config, name, None) for config in configs):
            return False
    children = (child for module in copies for child in module._modules.values() if child is not None)
    return all(child in copies for child in children) and not any(map(compat.has_foreign_hooks, copies))


def is_shallow_copy(module: nn.Module) -> bool:
    return _ORIGINAL_ATTRIBUTE in vars(module)


def get_original(module: nn.Module) -> Any:
    return vars(module).get(_ORIGINAL_ATTRIBUTE, module)


@contextmanager
def patch_attribute(values: dict[Any, Any], attribute: str) -> Iterator[None]:
    """Temporarily set `attribute` on each module in `values`. The modules must be shallow copies."""
    previous = {module: vars(module).get(attribute) for module in values}
    for module, value in values.items():
        vars(module)[attribute] = value
    try:
        yield
    finally:
        for module, value in previous.items():
            vars(module)[attribute] = value
            if value is None:
                del vars(module)[attribute]


@contextmanager
def preserve_attributes(modules: list[nn.Module]) -> Iterator[None]:
    """On exit, restore the attributes and buffers of the shallow copies among `modules`."""
    copies = filter(is_shallow_copy, modules)
    saved = [(state, dict(state)) for module in copies for state in (vars(module), module._buffers)]
    try:
        yield
    finally:
        for state, previous in saved:
            state.clear()
            state.update(previous)


def get_decoder_modules(model: PreTrainedModel) -> list[Any]:
    """Return the modules of `model`, except its text, image and audio encoders, which run before any decode step."""
    encoders = {model.get_encoder(modality=modality) for modality in ("image", "audio")}
    if model.config.is_encoder_decoder:
        encoders.add(model.get_encoder())
    return list(dict.fromkeys(_iter_modules(model, encoders.__contains__)))


def _get_text_modules(model: Any) -> list[Any]:
    """Return the modules of `model`, except its image and audio encoders, whose inputs have no padding."""
    has_text_encoder = model.config.is_encoder_decoder and model.main_input_name == "input_ids"
    return get_decoder_modules(model) + (list(model.get_encoder().modules()) if has_text_encoder else [])


def _iter_modules(module: nn.Module, skip: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield `module` and its descendants in pre-order, except the subtrees for which `skip` is true."""
    stack = [module]
    while stack:
        yield (module := stack.pop())
        for child in reversed(module._modules.values()):
            if child is not None and not skip(child):
                stack.append(child)


def _copy_module(module: nn.Module | None, copies: dict[Any, Any]) -> Any:
    if module in copies:  # a module with two parents stays one module
        return copies[module]
    if module is None or not _can_be_copied(module):
        return module
    # During the call, such an edit would miss the packed weights, and only the copy would record that it was made.
    compat.apply_pending_weight_edits(module)
    module_copy = copies[module] = object.__new__(type(module))
    state = vars(module_copy)
    state.update(vars(module))
    state[_ORIGINAL_ATTRIBUTE] = module
    state["_modules"] = {name: _copy_module(child, copies) for name, child in module._modules.items()}
    # Length-dependent RoPE updates its frequencies in place.
    updates_buffers = "rope_type" in state and any(name in str(state["rope_type"]) for name in ("dynamic", "longrope"))
    state["_buffers"] = copy.deepcopy(module._buffers) if updates_buffers else dict(module._buffers)
    hooks = state["_forward_hooks"] = OrderedDict()
    for key, hook in module._forward_hooks.items():
        hooks[key] = _bind_hook(module, hook)
    for name in _STATE_IN_MODULES:
        if name in state:
            state[name] = None
    for name in ("forward", "_compiled_call_impl"):  # these are bound to the original
        state.pop(name, None)
    return module_copy


def _can_be_copied(module: nn.Module) -> bool:
    # Transformers installs its hidden-state hooks once, and sets a flag on the model. With the flag on a copy, a shared
    # layer would gain one more hook per call.
    for part in _iter_modules(module, _is_model) if _is_model(module) else (module,):
        if part._forward_pre_hooks or has_replaced_forward(part):
            return False
    is_library_class = type(module).__module__.startswith(_LIBRARIES)
    return is_library_class or any(map(find_attention_interface, module.modules()))


def _is_model(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel)


def _bind_hook(module: nn.Module, hook: Callable[..., Any]) -> Callable[..., Any]:
    """Return a hook that passes the original `module` to `hook`, which may use it as a key."""
    return lambda module_copy, *arguments: hook(module, *arguments)


def is_library_code(function: Any) -> bool:
    """Whether `function` and all that it wraps are defined in `_LIBRARIES`. `functools.wraps` copies `__module__`."""
    if isinstance(function, functools.partial):
        return is_library_code(function.func)
    is_library = getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES)
    return is_library and (not hasattr(function, "__wrapped__") or is_library_code(function.__wrapped__))


def find_attention_interface(module: nn.Module) -> tuple[AttentionInterface, dict[str, Any]] | None:
    """Return the `AttentionInterface` that `module` uses and the globals of the method that uses it, or None."""
    cls: type = module.__class__
    return _find_class_interface(cls)


@functools.lru_cache(maxsize=1024)
def _find_class_interface(cls: type) -> tuple[AttentionInterface, dict[str, Any]] | None:
    for base in cls.__mro__:
        if base is nn.Module or base.__module__ == "transformers.modeling_utils":
            break
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            for name in method.__code__.co_names if inspect.isfunction(method) else ():
                if isinstance(interface := method.__globals__.get(name), AttentionInterface):
                    return interface, method.__globals__
    return None


def has_replaced_forward(module: nn.Module) -> bool:
    """Whether the instance overrides `forward`. A compiled version of the class's `forward` does not count."""
    if (forward := vars(module).get("forward")) is None:
        return False
    compiled = getattr(forward, "_torchdynamo_orig_callable", None)
    return compiled is None or inspect.unwrap(compiled) is not inspect.unwrap(type(module).forward)
