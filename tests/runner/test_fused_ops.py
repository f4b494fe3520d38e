"""Fused operators, compared with Transformers' modules. The GPU's RMSNorm runs on a CPU here."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from dbs_hf.runner.ops.fused import _fused_rms_norm, get_fused_forward


@pytest.mark.parametrize(
    ("weight_dtype", "input_dtype"),
    [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)],
)
@pytest.mark.parametrize("norm_class", [LlamaRMSNorm, T5LayerNorm, Gemma3RMSNorm])
def test_fused_rms_norm_matches_module_forward(norm_class, weight_dtype, input_dtype):
    torch.manual_seed(0)
    norm = norm_class(64, eps=0.1).requires_grad_(False).to(weight_dtype)
    norm.weight.normal_(std=0.3)
    x = torch.randn(5, 1, 64).to(input_dtype)
    torch.testing.assert_close(_fused_rms_norm(norm.forward, norm.weight, 0.1, norm_class is Gemma3RMSNorm, x), norm(x))


@pytest.mark.parametrize("name", ["gelu_new", "gelu_pytorch_tanh"])
def test_fused_gelu_matches_module_forward(name):
    activation = ACT2FN[name]
    x = torch.cat((torch.linspace(-12, 12, 2001), torch.tensor([-1e12, 1e12, 0.0])))
    torch.testing.assert_close(get_fused_forward(activation)(x), activation(x), atol=1e-6, rtol=1e-6)
