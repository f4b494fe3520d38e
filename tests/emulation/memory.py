"""Tensors of the emulated device. Each storage points into a CPU storage, which kernels reach through an alias."""

import weakref

import torch

DEVICE_TYPE = "emulated"
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_live_storages = weakref.WeakSet()


def is_emulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE_TYPE


def call_cpu_kernel(operator, *args, **kwargs):
    """For operators that only edit metadata, whose CPU kernel therefore suits any device."""
    return operator.redispatch(_CPU_KEYS, *args, **kwargs)


def get_host_alias(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage().host_storage
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def adopt_host_tensor(host, target=None):
    """Point `target`, by default a new emulated tensor, at the memory of the CPU tensor `host`."""
    host_storage = host.untyped_storage()
    device = torch.device(DEVICE_TYPE, 0)
    storage = torch._C._construct_storage_from_data_pointer(host_storage.data_ptr(), device, host_storage.nbytes())
    storage.host_storage = host_storage
    _live_storages.add(storage)
    target = torch._C._acc.create_empty_tensor((0,), host.dtype) if target is None else target
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    call_cpu_kernel(set_storage, target, storage, host.storage_offset(), host.shape, host.stride())
    return target


def clone_storage(storage, clone_with_allocator=torch.UntypedStorage.clone):
    """Replaces `UntypedStorage.clone`, which `deepcopy` calls, since this device has no allocator."""
    if storage.device.type != DEVICE_TYPE:
        return clone_with_allocator(storage)
    host_storage = getattr(storage, "host_storage", torch.UntypedStorage()).clone()
    return adopt_host_tensor(torch.empty(0, dtype=torch.uint8).set_(host_storage)).untyped_storage()


def get_allocated_bytes(device=None):
    return sum(storage.nbytes() for storage in list(_live_storages))
