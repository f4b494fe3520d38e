"""On a CPU without half-precision instructions, a half-precision model computes in float32."""

import copy

import pytest
import torch

from dbs_hf.runner.ops import kernel_selection, packed_weights
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores

CPU_ONLY = True
pytestmark = pytest.mark.usefixtures("force_onednn")


@pytest.fixture(autouse=True)
def hide_half_instructions(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


def cast_inputs(inputs, dtype):
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.bfloat16) for name in ("Llama", "T5", "GPT-2", "BART", "Whisper", "Gemma 3", "BLOOM", "Qwen2-VL")]
    + [("Llama", torch.float16), ("T5", torch.float16)],
)
@pytest.mark.parametrize("is_packed", [True, False])
def test_output_equals_that_of_float32_copy(name, dtype, is_packed, monkeypatch):
    if not is_packed:
        monkeypatch.setenv(packed_weights.LIMIT_ENV_VAR, "0")
    model = build_model(name).to(dtype)
    inputs = cast_inputs(build_inputs(name, model), dtype)
    expected = generate_diverse(copy.deepcopy(model).float(), cast_inputs(inputs, torch.float32))
    output = generate_diverse(model, inputs)
    assert_same_output(output, expected)
    assert output.decoder == expected.decoder
    assert {weight.dtype for weight in model.parameters()} == {dtype}


def test_hooks_and_hidden_states_keep_the_models_dtype():
    model, dtypes = build_model("Llama").half(), set()
    inputs = build_inputs("Llama", model)
    assert generate_diverse(model, inputs, output_hidden_states=True).hidden_states[1][-1].dtype == torch.float16
    model.lm_head.register_forward_hook(lambda module, args, output: dtypes.update((args[0].dtype, output.dtype)))
    assert_true_scores(model, inputs, generate_diverse(model, inputs), tolerance=0.02)
    assert dtypes == {torch.float16}


def test_native_bfloat16_is_used_on_cpu_with_instructions(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    assert kernel_selection.select_compute_dtype("onednn", torch.bfloat16) == torch.bfloat16
    assert kernel_selection.select_compute_dtype("onednn", torch.float16) == torch.float32
    model = build_model("Llama").bfloat16()
    inputs = build_inputs("Llama", model)
    assert_true_scores(model, inputs, generate_diverse(model, inputs), tolerance=0.1)
