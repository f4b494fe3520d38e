"""Linear layers on the fastest CPU kernel, which replace `forward` in a shallow copy of the model."""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from dbs_hf.runner.ops import kernel_selection, kernels
from dbs_hf.runner.ops.output_buffer import OutputBuffer
from dbs_hf.runner.ops.packed_weights import PackedWeightCache

TensorFunction = Callable[[torch.Tensor], torch.Tensor]
LINEAR_CLASSES = (nn.Linear, Conv1D)
HALF_DTYPES = (torch.bfloat16, torch.float16)
#: Below this many weights the fixed cost of a kernel call outweighs any gain.
MIN_WEIGHTS = 1 << 16
#: A layer with fewer input or output features, such as a LoRA factor or a router, is not quantized.
_MIN_QUANTIZED_FEATURES = 16
#: A layer with at least this many output features is treated as the LM head.
_MIN_VOCAB_SIZE = 30_000
#: After this many steps on unpacked weights, a first call has gained enough on Transformers to afford packing.
_MAX_UNPACKED_STEPS = 64
#: Above this many rows, converting half-precision weights is a negligible part of a product.
_MAX_PACKED_ENCODER_ROWS = 256
_MAX_FEW_ROWS = 48


class _Matmul:
    """The product with the concatenated weights of one or more layers. It switches to a packed copy when that pays."""

    def __init__(self, modules: Sequence[Any], dtype: torch.dtype, weight_cache: PackedWeightCache) -> None:
        self.dtype, self._weight_cache = dtype, weight_cache
        self._weights = [module._parameters["weight"] for module in modules]
        self._biases = [module._parameters.get("bias") for module in modules]
        self._transposed = type(modules[0]) is Conv1D  # GPT-2's weights are (in_features, out_features)
        self._step_count = 0
        self.packed: TensorFunction | None = None
        #: The sequence lengths that identify this as a layer of the decode step. None means any length.
        self.step_lengths: Container[int] | None = ()
        self._is_kernel_selected = False

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not self._is_kernel_selected and self._benefits_from_packing(x):
            self._step_count += 1
            self._weight_cache.should_pack |= self._step_count > _MAX_UNPACKED_STEPS
            if self._step_count == 1 or self._weight_cache.should_pack:
                self.load_packed()
        if self.packed is not None:
            return self.packed(x)
        outputs = [self._multiply_unpacked(x, *pair) for pair in zip(self._weights, self._biases, strict=True)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def get_out_features(self) -> list[int]:
        return [weight.shape[self._transposed] for weight in self._weights]

    def load_packed(self) -> None:
        parts = self._weight_cache.get_packed(self._weights, self._transposed, self.dtype)
        self._is_kernel_selected = parts is not None or self._weight_cache.should_pack
        if parts is None:
            return
        bias, ends = self._concatenate_biases(), list(accumulate(size for _, size in parts))
        functions = [
            bind_bias(None if bias is None else bias[end - size : end])
            for (bind_bias, size), end in zip(parts, ends, strict=True)
        ]
        multiply = functions[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in functions], dim=-1)
        is_lm_head = ends[-1] >= _MIN_VOCAB_SIZE
        self.packed = partial(OutputBuffer().matmul, multiply, out_features=ends[-1]) if is_lm_head else multiply

    def _benefits_from_packing(self, x: torch.Tensor) -> bool:
        """For a layer that runs once per call, validating a copy of float32 weights takes as long as the copy saves."""
        if self._weight_cache.quantization or self.step_lengths is None or x.shape[-2] in self.step_lengths:
            return True
        has_few_rows = x.numel() <= _MAX_PACKED_ENCODER_ROWS * x.shape[-1]
        return has_few_rows and self._weights[0].dtype != self.dtype and self._weight_cache.fits_whole_model

    def _concatenate_biases(self) -> torch.Tensor | None:
        if all(bias is None for bias in self._biases):
            return None
        sizes = zip(self._biases, self.get_out_features(), strict=True)
        biases = [self._weights[0].new_zeros(size) if bias is None else bias.detach() for bias, size in sizes]
        return torch.cat(biases).to(self.dtype)

    def _multiply_unpacked(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        weight = weight.T if self._transposed else weight
        if self.dtype != torch.float32:
            return F.linear(x, weight, bias)
        multiply = self._weight_cache.get_unpacked_kernel(x.numel() <= _MAX_FEW_ROWS * x.shape[-1])
        if weight.dtype == self.dtype:
            return multiply(x, weight, bias)
        output = kernels.multiply_in_blocks(multiply, x, weight, self._weight_cache.scratch)
        return output if bias is None else output.add_(bias)


class FastLinear:
    """The `forward` of one linear layer."""

    def __init__(self, module: Any, io_dtype: torch.dtype, matmul: _Matmul) -> None:
        self.module, self.io_dtype, self.matmul = module, io_dtype, matmul
        #: Replaces `matmul` once the layer is fused with others.
        self.fused: TensorFunction | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        matmul = self.matmul
        if type(x) is not torch.Tensor or x.ndim < 2 or not x.numel() or torch.is_grad_enabled():
            return self._call_module(x)
        if x.dtype is matmul.dtype is self.io_dtype:
            return (self.fused or matmul.packed or matmul)(x)
        return self.fused(x.to(self.io_dtype)) if self.fused else _multiply_converted(matmul, self.io_dtype, x)

    def _call_module(self, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.module.weight.to(self.io_dtype), self.module.bias
        bias = None if bias is None else bias.to(self.io_dtype)
        return F.linear(x, weight.T if type(self.module) is Conv1D else weight, bias)


def supports_fast_linear(module: Any, quantization: str | None) -> bool:
    """Whether `module` is a plain linear layer on the CPU that is large enough to gain."""
    if type(module) not in LINEAR_CLASSES:
        return False
    weight = module._parameters.get("weight")
    return (
        type(weight) in (torch.Tensor, nn.Parameter)  # a subclass, such as a quantized one, has its own kernels
        and weight.is_cpu
        and weight.layout == torch.strided
        and weight.dtype in (torch.float32, *HALF_DTYPES)
        and (min(weight.shape) >= _MIN_QUANTIZED_FEATURES if quantization else weight.numel() >= MIN_WEIGHTS)
    )


def build_fast_linear(module: Any, weight_cache: PackedWeightCache, is_promoted: bool) -> FastLinear:
    """Return the `forward` for `module`. If `is_promoted`, its outputs are float32 for any dtype of its weight."""
    weight = module._parameters["weight"]
    weight_cache.weights.append(weight)
    dtype = torch.float32
    if weight.dtype != dtype and not (is_promoted or weight_cache.quantization):
        dtype = kernel_selection.select_compute_dtype(weight_cache.kernel_setting, weight.dtype)
    return FastLinear(module, torch.float32 if is_promoted else weight.dtype, _Matmul([module], dtype, weight_cache))


def mark_step_layers(modules: Iterable[Any], seq_lens: Container[int] | None = None) -> None:
    """Mark the linear layers in `modules` as part of the decode step, so that they are packed.

    `seq_lens` restricts this to calls with those sequence lengths, which excludes cross-attention's keys and values.
    """
    for layer in filter(None, map(_get_fast_linear, modules)):
        layer.matmul.step_lengths = seq_lens


def fuse_linears(modules: Sequence[Any], weight_cache: PackedWeightCache) -> TensorFunction | None:
    """Return one matmul for layers with the same input, with concatenated outputs, or None if unavailable.

    Each layer's `forward` also uses its split of the result, so the prefill needs no second packed copy.
    """
    layers = list(filter(None, map(_get_fast_linear, modules)))
    if len(layers) < len(modules) or len({(layer.io_dtype, layer.matmul.dtype) for layer in layers}) > 1:
        return None
    matmul, io_dtype = layers[0].matmul, layers[0].io_dtype
    if len(layers) > 1:
        matmul = _Matmul([layer.module for layer in layers], matmul.dtype, weight_cache)
    matmul.step_lengths = None
    if matmul.packed is None:
        matmul.load_packed()
    multiply = (matmul.packed or matmul) if io_dtype == matmul.dtype else partial(_multiply_converted, matmul, io_dtype)
    if len(layers) > 1:
        get_split = partial(_get_split, multiply, matmul.get_out_features(), {})
        for index, layer in enumerate(layers):
            layer.fused = partial(get_split, index)
    return multiply


def _multiply_converted(matmul: _Matmul, output_dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return matmul(x.to(matmul.dtype)).to(output_dtype)


def _get_split(
    multiply: TensorFunction, sizes: list[int], pending: dict[int, Any], index: int, x: torch.Tensor
) -> torch.Tensor:
    """Return the output of layer `index`. `pending` maps the other layers' indices to (input, output)."""
    if index not in pending or pending[index][0] is not x:
        pending.update(enumerate((x, part) for part in multiply(x).split(sizes, dim=-1)))
    return pending.pop(index)[1]


def _get_fast_linear(module: nn.Module) -> FastLinear | None:
    forward = vars(module).get("forward")
    return forward if type(forward) is FastLinear else None
