"""CPU kernels and packed weights: lossless by default, current after edits, and made only when they pay."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dbs_hf.runner.ops import kernel_selection, kernels, linear, packed_weights
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores

CPU_ONLY = True
pytestmark = pytest.mark.usefixtures("force_onednn")
requires_fbgemm = pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="no FBGEMM")


def build_weight(row_count=70, column_count=512):
    return torch.randn(row_count, column_count, generator=torch.Generator().manual_seed(0))


def unpack_weight(weight):
    """Return the matrix that the packed copy of `weight` multiplies by."""
    parts = packed_weights.PackedWeightCache().get_packed([weight])
    return torch.cat([bind_bias(None)(torch.eye(weight.shape[1])) for bind_bias, _ in parts], dim=1).T


@requires_fbgemm
@pytest.mark.parametrize(
    ("transform", "bytes_per_weight"),
    [
        (lambda weight: weight, 4),
        (lambda weight: weight.half(), 2),
        (lambda weight: weight.bfloat16(), 2),
        (lambda weight: weight.bfloat16().float(), 2),
        (lambda weight: weight.bfloat16() * 2.0**20, 4),
        (lambda weight: weight.bfloat16() * 2.0**-24, 4),
        (lambda weight: torch.cat((weight[1:].half().float(), weight[:1])), 4),
    ],
    ids=["float32", "float16", "bfloat16", "converted", "overflow", "underflow", "last row"],
)
def test_float16_copy_is_made_only_if_lossless(transform, bytes_per_weight, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(kernels, "SCRATCH_ELEMENTS", 1)
    weight = transform(build_weight())
    original = weight.clone()
    assert (unpack_weight(weight) - original).abs().max() <= 2**-24 * original.abs().max()
    assert packed_weights.get_packed_bytes() == bytes_per_weight * weight.numel()
    assert weight.equal(original)


def test_weight_at_odd_address_is_packed():
    expected = build_weight()
    weight = torch.frombuffer(bytearray(b"-" + expected.numpy().tobytes()), dtype=torch.float32, offset=1)
    assert weight.data_ptr() % 2 == 1
    assert unpack_weight(weight.view_as(expected)).equal(expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_packed_copy_follows_small_edits(dtype):
    weight = (build_weight() + 5).to(dtype)
    array = np.from_dlpack(weight.view(torch.uint8))
    edits = [
        lambda: None,
        lambda: weight.data[5].copy_(weight[5].roll(4)),
        lambda: weight.data[:2].copy_(weight[:2].flip(0)),
        lambda: weight.data[:, 3::4].neg_(),
        lambda: weight.data[-1, -1].mul_(2),
        lambda: np.bitwise_xor.at(array, (7, 0), 1),
    ]
    for edit in edits:
        edit()
        assert unpack_weight(weight).equal(weight.float())
    assert weight.untyped_storage().resizable()


def test_edit_is_detected_when_weights_are_hashed_in_parallel(monkeypatch):
    monkeypatch.setattr(packed_weights, "_MIN_PARALLEL_HASH_BYTES", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)
    generate_diverse(model, inputs)
    model.model.layers[1].self_attn.v_proj.weight.data[3, 3] += 2
    assert_true_scores(model, inputs, generate_diverse(model, inputs))


def test_kernel_selection_is_validated_logged_and_configurable(monkeypatch, log):
    monkeypatch.setattr(kernel_selection, "_decisions", {})
    assert kernel_selection.select_unpacked_kernel("onednn", True) is kernels.multiply_with_onednn
    assert "used (DBS_HF_KERNELS=onednn): oneDNN" in log.text
    assert kernel_selection.select_unpacked_kernel("pytorch", True) is F.linear
    monkeypatch.setattr(kernels, "multiply_with_onednn", lambda x, weight, bias: x.new_zeros(len(x), len(bias)))
    assert kernel_selection.select_unpacked_kernel("auto", True) is F.linear, "an incorrect kernel was selected"
    monkeypatch.setenv(kernel_selection.KERNELS_ENV_VAR, "fast")
    with pytest.raises(ValueError, match=r"DBS_HF_KERNELS.*'fast'"):
        kernel_selection.get_kernel_setting()


def test_missing_operators_cost_only_speed(monkeypatch):
    model = build_model("GPT-2").half().float()
    inputs = build_inputs("GPT-2", model)
    monkeypatch.setattr(kernel_selection, "_decisions", {})
    monkeypatch.delattr(torch._C, "_dispatch_call_boxed")
    assert_true_scores(model, inputs, generate_diverse(model, inputs))
    assert packed_weights.get_packed_bytes() == 0


@pytest.fixture
def automatic_kernels(force_onednn, monkeypatch):
    monkeypatch.delenv(kernel_selection.KERNELS_ENV_VAR)


@requires_fbgemm
@pytest.mark.usefixtures("automatic_kernels")
@pytest.mark.parametrize("name", ["Llama", "T5", "GPT-2"])
def test_short_first_call_skips_packing_and_parity_check(name):
    model = build_model(name).half().float()
    inputs = build_inputs(name, model)
    first = generate_diverse(model, inputs, max_new_tokens=3)
    assert (first.decoder, packed_weights.get_packed_bytes()) == ("general", 0)
    second = generate_diverse(model, inputs, max_new_tokens=3)
    assert second.decoder == "shared"
    assert packed_weights.get_packed_bytes() > 0
    assert_same_output(first, second)


@requires_fbgemm
@pytest.mark.usefixtures("automatic_kernels")
@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
@pytest.mark.parametrize(("min_tokens", "max_steps", "is_packed"), [(12, 64, False), (32, 64, True), (12, 8, True)])
def test_first_call_packs_for_foreseen_or_completed_steps(name, min_tokens, max_steps, is_packed, monkeypatch):
    monkeypatch.setattr(linear, "_MAX_UNPACKED_STEPS", max_steps)
    model = build_model(name).half().float()
    inputs = build_inputs(name, model)
    output = generate_diverse(model, inputs, min_new_tokens=min_tokens, max_new_tokens=min_tokens)
    assert (packed_weights.get_packed_bytes() > 0) == is_packed
    assert_true_scores(model, inputs, output)
