"""Modules whose `forward` edits their weights in place, which the model shares with each call's shallow copy."""

import copy

import peft
import pytest
import torch

from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse

CPU_ONLY = True
pytestmark = [pytest.mark.usefixtures("force_onednn"), pytest.mark.parametrize("dtype", [torch.float32, torch.float16])]


def test_rwkv_rescales_its_weights_once(dtype):
    model = build_model("RWKV", rescale_every=1).to(dtype)
    inputs, reference = build_inputs("RWKV", model), copy.deepcopy(model)
    reference(**inputs)
    for _ in range(2):
        assert_same_output(generate_diverse(model, inputs), generate_diverse(reference, inputs))
    model(**inputs)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)


def test_disabled_lora_adapter_is_unmerged(dtype):
    base = build_model("Llama").to(dtype)
    inputs = build_inputs("Llama", base)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    model.merge_adapter()
    reference = copy.deepcopy(model)
    reference.unmerge_adapter()
    generate_diverse(model, inputs)  # packs the merged weights
    with model.disable_adapter(), reference.disable_adapter():
        assert_same_output(generate_diverse(model, inputs), generate_diverse(reference, inputs))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)
