"""int8 matmul kernels: one scale per output feature for the weights, and one per row for the activations."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F

from dbs_hf.errors import UsageError
from dbs_hf.runner.ops.kernels import (
    FBGEMM_ALIGNMENT,
    PackedWeight,
    PackingKernel,
    TensorFunction,
    bind_operator,
    multiply_in_blocks,
    split_rows,
)

_INT8_MAX = 127
#: A matrix with this many output features per input feature is treated as an LM head. Some fused MLPs qualify too.
_MIN_HEAD_ASPECT_RATIO = 8
#: An LM head is equalized if a column's standard deviation is below this multiple of the median.
_MAX_NARROW_COLUMN_RATIO = 0.25
_SAMPLED_ROWS = 2048

#: Maps int8 codes and their scales to the product with activations in [-1, 1], which it may overwrite.
type _PackCodes = Callable[[torch.Tensor, torch.Tensor], TensorFunction]


def validate_quantization(quantization: object, devices: Iterable[torch.device]) -> None:
    """Raise `UsageError` unless `quantization` is None, or is "int8" and all `devices` are the CPU."""
    if quantization not in (None, "int8"):
        raise UsageError(f'`quantization` must be "int8" or None, but is {quantization!r}')
    if quantization and (device := next((device for device in devices if device.type != "cpu"), None)):
        raise UsageError(f'`quantization="int8"` runs on the CPU only, but the device is {str(device)!r}')


def _quantize_weight(weight: torch.Tensor, transform: TensorFunction) -> tuple[torch.Tensor, torch.Tensor]:
    """Return int8 codes and a float32 scale per output feature, for `transform` of each block of rows.

    AVX2 adds the products of two adjacent weights in a saturating int16, so the scale also bounds each such pair's sum.
    """
    codes, scales = torch.empty(weight.shape, dtype=torch.int8, device="cpu"), []
    for block, block_codes in zip(split_rows(weight), split_rows(codes), strict=True):
        block = transform(block)
        magnitudes = torch.cat((block, block[:, :-1:2] + block[:, 1::2]), dim=1).abs_()
        scales.append(magnitudes.amax(1).div_(_INT8_MAX).clamp_(min=1e-20))
        block_codes.copy_((block / scales[-1][:, None]).round_())
    return codes, torch.cat(scales)


def _compute_column_statistics(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the columns' means and relative deviations if `weight` is an LM head with nearly constant columns.

    In T5 and GPT-2 those columns meet activations of 100 times the usual size, which would set each row's scale.
    """
    if len(weight) < _MIN_HEAD_ASPECT_RATIO * weight.shape[1]:
        return None
    deviations, means = torch.std_mean(weight[:: max(len(weight) // _SAMPLED_ROWS, 1)].float(), dim=0)
    ratios = deviations / deviations.median()
    return (means, ratios.clamp_(0.01, 1)) if ratios.min() < _MAX_NARROW_COLUMN_RATIO else None


def _multiply_scaled_rows(multiply: TensorFunction, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    """With a scale per row, no row affects another's rounding. A row of zeros gets arbitrary codes and the scale 0."""
    scales = x.abs().amax(-1, True)
    output = multiply(x / scales)
    return output.mul_(scales) if bias is None else torch.addcmul(bias, output, scales, out=output)


def _pack_int8(pack_codes: _PackCodes, weight: torch.Tensor) -> PackedWeight:
    if (statistics := _compute_column_statistics(weight)) is None:
        multiply = pack_codes(*_quantize_weight(weight, torch.Tensor.float))
        return lambda bias: partial(_multiply_scaled_rows, multiply, bias)
    means, ratios = statistics
    multiply = pack_codes(*_quantize_weight(weight, lambda block: (block - means).div_(ratios)))

    def multiply_equalized(bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
        output = _multiply_scaled_rows(multiply, (x * means).sum(-1, True), x * ratios)
        return output if bias is None else output.add_(bias)

    return lambda bias: partial(multiply_equalized, bias)


def _pack_for_fbgemm(codes: torch.Tensor, scales: torch.Tensor) -> TensorFunction:
    zero_points = torch.zeros_like(scales, dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated
        quantized = torch._make_per_channel_quantized_tensor(codes, scales.double(), zero_points, 0)
        packed = torch.ops.quantized.linear_prepack(quantized)
    multiply = bind_operator(torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default)
    input_scale, input_zero_point = 1 / _INT8_MAX, _INT8_MAX + 1
    return lambda x: multiply(x, input_scale, input_zero_point, packed)


def _pack_portably(codes: torch.Tensor, scales: torch.Tensor) -> TensorFunction:
    scales = scales / _INT8_MAX
    return lambda x: multiply_in_blocks(F.linear, x.mul_(_INT8_MAX).round_().nan_to_num_(), codes).mul_(scales)


FBGEMM_INT8 = PackingKernel(
    "FBGEMM int8", partial(_pack_int8, _pack_for_fbgemm), 1, torch.float32, 0.05, FBGEMM_ALIGNMENT
)
#: The same arithmetic in public operators, at the speed of float32.
PORTABLE_INT8 = PackingKernel("portable int8", partial(_pack_int8, _pack_portably), 1, torch.float32, 0.05)
