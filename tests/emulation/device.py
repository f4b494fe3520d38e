"""The kernels of the emulated device, and its counterpart of the `torch.cuda` module."""

import contextlib
import functools
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.emulation.graph import Graph, counters, get_capturing_graph
from tests.emulation.memory import (
    DEVICE_TYPE,
    adopt_host_tensor,
    call_cpu_kernel,
    clone_storage,
    get_allocated_bytes,
    get_host_alias,
    is_emulated,
)

aten = torch.ops.aten
_COPIES = {aten.copy_, aten._to_copy}
#: These accept indices on the host, and read boolean indices there.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ALLOCATIONS = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty}
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_METADATA_ONLY = {aten.set_, aten._unsafe_view, aten.unsafe_split, aten.lift_fresh, aten.is_pinned, aten.is_same_size}


def _multiply_to_dtype(left, right, out_dtype):
    return left.to(out_dtype) @ right.to(out_dtype)


def _count_integers(values, *args):
    return torch.histc(values.double(), *args).to(values.dtype)


#: Operators and dtypes that CUDA has and the CPU lacks.
_CUDA_ONLY_KERNELS = {aten.bmm.dtype: _multiply_to_dtype, aten.histc.default: _count_integers}


def _classify_call(operator, tensors, target_device):
    """The counter that a call increments, or None."""
    packet = operator.overloadpacket
    has_host_operand = any(not is_emulated(tensor) and (tensor.ndim or packet in _COPIES) for tensor in tensors)
    if packet in _COPIES:
        to_host = not is_emulated(tensors[0]) if packet is aten.copy_ else str(target_device) == "cpu"
        return "reads" if to_host else "uploads" if has_host_operand else "kernels"
    if packet in _INDEXING and is_emulated(tensors[0]):
        if any(tensor.dtype == torch.bool for tensor in tensors[1 : None if packet is aten.index else -1]):
            return "reads"
        return "uploads" if has_host_operand else "kernels"
    if has_host_operand and target_device is None:
        raise RuntimeError(f"Expected all tensors of {operator} to be on the same device, but found emulated and cpu")
    if packet in _ALLOCATIONS:
        return None
    return "kernels" if _VALUE_DEPENDENT.isdisjoint(operator.tags) else "reads"


@functools.cache
def _get_mutated_arguments(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(index, argument.name) for index, argument in arguments if argument.is_write]


def _run_kernel(operator, *args, **kwargs):
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    target_device = kwargs.get("device")
    counter = _classify_call(operator, tensors, target_device)
    mutated = [kwargs[name] if name in kwargs else args[index] for index, name in _get_mutated_arguments(operator)]
    mutated = [tensor for tensor in tree_leaves(mutated) if is_emulated(tensor)]
    if graph := get_capturing_graph():
        if counter in ("reads", "uploads"):
            raise RuntimeError(f"{operator}: operation not permitted when stream is capturing")
        is_factory = operator.overloadpacket.__name__.startswith("new_")
        graph.register_operands([] if is_factory else filter(is_emulated, tensors), mutated)
    elif counter:
        counters[counter] += 1

    aliases = {id(tensor): get_host_alias(tensor) for tensor in tensors if is_emulated(tensor)}
    host_args, host_kwargs = tree_map_only(
        torch.Tensor,
        lambda tensor: aliases.get(id(tensor), tensor.clone() if graph and tensor.is_cpu else tensor),
        (args, kwargs),
    )
    if target_device is not None:
        host_kwargs["device"] = torch.device("cpu")
    kernel = _CUDA_ONLY_KERNELS.get(operator, operator)
    host_result = kernel(*host_args, **host_kwargs)
    if graph and counter:
        graph.record_kernel(kernel, host_args, host_kwargs, host_result)
    elif graph:
        graph.record_kernel(lambda: host_result, (), {}, host_result)
    for tensor in mutated:  # `resize_` and `out=` can reallocate
        if aliases[id(tensor)].shape != tensor.shape:
            adopt_host_tensor(aliases[id(tensor)], tensor)

    originals = {id(aliases.get(id(tensor), tensor)): tensor for tensor in tensors}

    def to_device(value):
        if not isinstance(value, torch.Tensor) or str(target_device) == "cpu":
            return value
        return originals[id(value)] if id(value) in originals else adopt_host_tensor(value)

    return tree_map(to_device, host_result)


class _Stream:
    def __init__(self, device=None, priority=0):
        pass

    def wait_stream(self, other):
        pass


class _DeviceModule(_DummyBackendModule):
    CUDAGraph, Stream = Graph, _Stream
    device = stream = staticmethod(contextlib.nullcontext)
    memory_allocated = memory_reserved = staticmethod(get_allocated_bytes)
    current_stream = staticmethod(functools.cache(_Stream))

    def get_device_properties(self, device):
        return types.SimpleNamespace(total_memory=1 << 30)

    def empty_cache(self):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


@functools.cache
def register_device():
    """Returns the library of kernels, which must stay alive."""
    _setup_privateuseone_for_python_backend(DEVICE_TYPE, _DeviceModule())
    torch.UntypedStorage.clone = clone_storage
    library, has_kernel = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified_name.partition("::")
        if namespace != "aten" or has_kernel(qualified_name, "CompositeImplicitAutograd"):
            continue
        packet_name, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet_name), overload or "default")
        edits_metadata = operator.is_view or operator.overloadpacket in _METADATA_ONLY
        if edits_metadata or (torch.Tag.inplace_view in operator.tags and operator.overloadpacket is not aten.resize_):
            if has_kernel(qualified_name, "CPU"):
                library.impl(name, functools.partial(call_cpu_kernel, operator), "PrivateUse1")
        elif operator is aten._copy_from.default:  # `torch.tensor(data, device=...)`
            library.impl(
                name, lambda source, target, *_: _run_kernel(aten.copy_.default, target, source), "PrivateUse1"
            )
        else:
            library.impl(name, functools.partial(_run_kernel, operator), "PrivateUse1")
    return library
