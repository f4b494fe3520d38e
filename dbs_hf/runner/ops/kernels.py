"""The CPU matmul kernels. Each is a private operator of PyTorch, and `kernel_selection` validates it before use."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

type TensorFunction = Callable[[torch.Tensor], torch.Tensor]
#: A packed weight matrix: it maps a bias, or None, to the linear layer's function.
type PackedWeight = Callable[[torch.Tensor | None], TensorFunction]

#: Weights are converted in blocks of this many elements, which stay in the CPU's cache.
BLOCK_ELEMENTS = 1 << 18
#: The float32 elements in 32 MB, from which malloc always maps new pages.
SCRATCH_ELEMENTS = 1 << 23
FBGEMM_ALIGNMENT = 512


class PackingKernel(NamedTuple):
    """A kernel that reads its own copy of the weights."""

    name: str
    #: Takes (out_features, in_features), which it does not modify or keep.
    pack: Callable[[torch.Tensor], PackedWeight]
    bytes_per_weight: int
    #: The dtype of its inputs and outputs.
    dtype: torch.dtype
    #: The largest error that validation accepts, relative to the largest output.
    tolerance: float
    #: The copy's input features are padded to a multiple of this.
    alignment: int = 1

    def compute_packed_bytes(self, matrices: list[torch.Tensor]) -> int:
        in_features = -(-matrices[0].shape[1] // self.alignment) * self.alignment
        return self.bytes_per_weight * in_features * sum(map(len, matrices))


def bind_operator(operator: torch._ops.OpOverload) -> Callable[..., torch.Tensor]:
    """Skip the search for `__torch_function__`, which takes 12 µs for a packed argument; the call itself takes 3."""
    return partial(torch._C._dispatch_call_boxed, operator._handle)


def allocate_scratch(element_count: int = 0) -> torch.Tensor:
    """Return at least `element_count` float32 elements, whose pages take memory only from their first write.

    Temporaries on the heap would leave holes between the packed weights, which stay resident.
    """
    return torch.empty(max(element_count, SCRATCH_ELEMENTS), dtype=torch.float32, device="cpu")


def copy_to_scratch(scratch: torch.Tensor, *matrices: torch.Tensor) -> torch.Tensor:
    """Return the concatenated rows of `matrices` as a view of `scratch`."""
    if len(matrices) == 1:
        return scratch.as_strided(matrices[0].shape, (matrices[0].shape[1], 1)).copy_(matrices[0])
    row_counts, column_count = [len(matrix) for matrix in matrices], matrices[0].shape[1]
    result = scratch[: sum(row_counts) * column_count].view(-1, column_count)
    for rows, matrix in zip(result.split_with_sizes(row_counts), matrices, strict=True):
        rows.copy_(matrix)
    return result


def split_rows(weight: torch.Tensor, block_elements: int = BLOCK_ELEMENTS) -> tuple[torch.Tensor, ...]:
    """Split a matrix into blocks of about `block_elements`, each with a multiple of 64 rows."""
    row_count = max(block_elements // weight.shape[1] // 64, 1) * 64
    return (weight,) if weight.shape[0] <= row_count else weight.split(row_count)


def multiply_with_onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def multiply_in_blocks(
    multiply: Callable[..., torch.Tensor], x: torch.Tensor, weight: torch.Tensor, scratch: torch.Tensor | None = None
) -> torch.Tensor:
    """Return `multiply(x, weight)` for float32 `x` and a narrower `weight`, with no full-size copy of it."""
    row_count = x.numel() // x.shape[-1]
    blocks = split_rows(weight, BLOCK_ELEMENTS * min(4 + row_count // 16, 16))  # each block reads all of `x`
    if scratch is None or len(scratch) < blocks[0].numel():
        scratch = x.new_empty(blocks[0].numel())
    outputs = [multiply(x, copy_to_scratch(scratch, block)) for block in blocks]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


def _pack_for_onednn(weight: torch.Tensor, dtype: torch.dtype) -> PackedWeight:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), 64)
    multiply = bind_operator(torch.ops.mkldnn._linear_pointwise.default)
    return lambda bias: lambda x: multiply(x, packed, bias, "none", [], "")


def fits_float16(weight: torch.Tensor) -> bool:
    """Whether float16 holds `weight` to within 2 ** -24, its spacing near 0, and 2 ** -18 of the largest element."""
    max_error = max_value = 0.0
    blocks = split_rows(weight)
    exact_scratch, half_scratch, error_scratch = allocate_scratch(3 * blocks[0].numel()).chunk(3)
    for block in blocks:
        block = copy_to_scratch(exact_scratch, block)
        rounded = copy_to_scratch(half_scratch.view(torch.float16), block)
        error = float(copy_to_scratch(error_scratch, rounded).sub_(block).abs_().max())
        if not error <= 2**-24:
            return False
        max_error, max_value = max(max_error, error), max(max_value, float(block.max()))
    return max_error <= 2**-18 * max_value


def _pack_float16(weight: torch.Tensor) -> PackedWeight:
    """`weight` must pass `fits_float16`: the operator clamps larger values in place."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous())
    multiply = bind_operator(torch.ops.quantized.linear_dynamic_fp16.default)
    return lambda bias: (lambda x: multiply(x, packed)) if bias is None else lambda x: multiply(x, packed).add_(bias)


ONEDNN_FLOAT32 = PackingKernel("oneDNN float32", partial(_pack_for_onednn, dtype=torch.float32), 4, torch.float32, 1e-5)
ONEDNN_BFLOAT16 = PackingKernel(
    "oneDNN bfloat16", partial(_pack_for_onednn, dtype=torch.bfloat16), 2, torch.bfloat16, 0.02
)
#: Stores float16, and accumulates in float32.
FBGEMM_FLOAT16 = PackingKernel("FBGEMM float16", _pack_float16, 2, torch.float32, 1e-5, FBGEMM_ALIGNMENT)
