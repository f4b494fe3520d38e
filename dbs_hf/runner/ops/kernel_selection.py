"""Selects kernels for this CPU. Each decision is made once per process, when a call first needs it."""

import logging
import os
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from dbs_hf.errors import UsageError
from dbs_hf.runner.ops import int8, kernels
from dbs_hf.runner.ops.kernels import PackingKernel, TensorFunction

logger = logging.getLogger("dbs_hf")

KERNELS_ENV_VAR = "DBS_HF_KERNELS"
_FEW_ROWS, _MANY_ROWS = 12, 96
#: A kernel's time may be this multiple of `F.linear`'s. Near-ties are common, and must not flip with timing noise.
#: For few rows, the timed matrix is small enough that oneDNN's fixed cost hides its gain.
_MAX_TIME_RATIOS = {_FEW_ROWS: 1.5, _MANY_ROWS: 0.8}
#: The keys of `torch.cpu.get_capabilities()` for instructions that multiply matrices of each dtype.
_HALF_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"), torch.float16: ("amx_fp16", "fp16_arith")}

type Linear = Callable[..., torch.Tensor]

#: (setting, kernel name) → whether the kernel is used
_decisions: dict[tuple[str, str], bool] = {}


def get_kernel_setting() -> str:
    setting = os.environ.get(KERNELS_ENV_VAR) or "auto"
    if setting not in ("auto", "onednn", "pytorch"):
        raise UsageError(f"{KERNELS_ENV_VAR} must be auto, onednn or pytorch, but is {setting!r}")
    return setting


def select_unpacked_kernel(setting: str, has_few_rows: bool) -> Linear:
    """Return the faster of `F.linear` and oneDNN for float32 weights in their own layout."""
    multiply = kernels.multiply_with_onednn
    name = f"oneDNN on unpacked weights for {'few' if has_few_rows else 'many'} rows"
    kernel = PackingKernel(name, partial(_bind_weight, multiply), 0, torch.float32, 1e-5)
    return multiply if _accept_kernel(setting, kernel, _FEW_ROWS if has_few_rows else _MANY_ROWS) else F.linear


def select_compute_dtype(setting: str, dtype: torch.dtype) -> torch.dtype:
    """Return float32, unless the CPU has instructions for the half-precision `dtype` that are faster."""
    capabilities = torch.cpu.get_capabilities()
    if not any(map(capabilities.get, _HALF_INSTRUCTIONS.get(dtype, ()))):
        return torch.float32
    kernel = PackingKernel(f"native {dtype}", partial(_bind_weight, F.linear), 0, dtype, 0.02)
    return dtype if _accept_kernel(setting, kernel, _MANY_ROWS) else torch.float32


def select_packing_kernel(setting: str, weights: list[torch.Tensor], dtype: torch.dtype) -> PackingKernel | None:
    """Return the fastest kernel that holds `weights` without loss and computes in `dtype`, if there is one."""
    if dtype != torch.float32:
        is_usable = dtype == torch.bfloat16 and _accept_kernel(setting, kernels.ONEDNN_BFLOAT16)
        return kernels.ONEDNN_BFLOAT16 if is_usable else None
    if _accept_kernel(setting, kernels.FBGEMM_FLOAT16) and all(map(kernels.fits_float16, weights)):
        return kernels.FBGEMM_FLOAT16
    return kernels.ONEDNN_FLOAT32 if _accept_kernel(setting, kernels.ONEDNN_FLOAT32, _FEW_ROWS) else None


def select_int8_kernel(setting: str) -> PackingKernel:
    return int8.FBGEMM_INT8 if _accept_kernel(setting, int8.FBGEMM_INT8) else int8.PORTABLE_INT8


def _bind_weight(linear: Linear, weight: torch.Tensor) -> kernels.PackedWeight:
    return lambda bias: lambda x: linear(x, weight, bias)


def _accept_kernel(setting: str, kernel: PackingKernel, timed_rows: int | None = None) -> bool:
    """Whether `kernel` matches `F.linear` in float32 and, on "auto", is fast enough for `timed_rows` rows if given."""
    key = f"{setting} {torch.backends.quantized.engine} {torch.backends.mkldnn.enabled}", kernel.name
    if key not in _decisions:
        try:
            is_accepted = setting != "pytorch" and _test_kernel(kernel, timed_rows if setting == "auto" else None)
        except AttributeError, RuntimeError, TypeError:  # this build of PyTorch, or this CPU, lacks the operator
            is_accepted = False
        is_accepted = _decisions.setdefault(key, is_accepted)  # if two threads race, both use the first result
        logger.info(
            "CPU kernel %s (%s=%s): %s", "used" if is_accepted else "not used", KERNELS_ENV_VAR, setting, key[1]
        )
    return _decisions[key]


def _test_kernel(kernel: PackingKernel, timed_rows: int | None) -> bool:
    if kernel.name.startswith("oneDNN") and not torch.backends.mkldnn.enabled:
        return False
    generator = torch.Generator(device="cpu").manual_seed(0)
    weight, x = (
        torch.rand(row_count, 512, generator=generator, dtype=torch.float32, device="cpu").sub_(0.5).bfloat16().float()
        for row_count in (768 if timed_rows else 64, timed_rows or _FEW_ROWS)
    )
    bias, kernel_input = weight[:, 0].contiguous(), x.to(kernel.dtype)
    multiply = kernel.pack(weight.to(kernel.dtype))(bias.to(kernel.dtype))
    expected = F.linear(x, weight, bias)
    if not (multiply(kernel_input) - expected).abs().max() <= kernel.tolerance * expected.abs().max():
        return False
    if timed_rows is None:
        return True
    reference = partial(F.linear, weight=weight, bias=bias)
    timings = [(_time_kernel(multiply, kernel_input), _time_kernel(reference, x)) for _ in range(4)]
    seconds, reference_seconds = map(min, zip(*timings, strict=True))
    return seconds < _MAX_TIME_RATIOS[timed_rows] * reference_seconds


def _time_kernel(multiply: TensorFunction, x: torch.Tensor) -> float:
    start = time.perf_counter()
    multiply(x)
    return time.perf_counter() - start
