"""Runner selection for modified models: scores stay correct, and the shared runner is used where it is safe."""

import pytest
import torch
import transformers as hf
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import dbs_hf
from dbs_hf.runner import models
from tests.architectures import EOS_TOKEN_ID, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores


def get_verified_runner_name(model, name="Llama", tolerance=1e-4, length=6):
    """Check the scores against teacher forcing, and return the name of the runner."""
    inputs = build_inputs(name, model, length)
    output = generate_diverse(model, inputs)
    assert_true_scores(model, inputs, output, tolerance)
    return output.decoder


def attend_with_scaled_query(module, query, *args, **kwargs):
    return sdpa_attention_forward(module, 3 * query, *args, **kwargs)


@pytest.mark.parametrize("name", ["sharper", "sdpa"])
def test_custom_attention_function_uses_general_runner(name, monkeypatch):
    model = build_model("Llama")
    assert get_verified_runner_name(model) == "shared"
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, name, attend_with_scaled_query)
    monkeypatch.setitem(hf.AttentionMaskInterface._global_mapping, name, sdpa_mask)
    model.set_attn_implementation(name)
    assert get_verified_runner_name(model) == "general"


def apply_reversed_rope(q, k, cos, sin, apply_rope=modeling_llama.apply_rotary_pos_emb):
    return apply_rope(q, k, cos, -sin)


@pytest.mark.parametrize(
    "rotary", [apply_reversed_rope, hf.models.cohere.modeling_cohere.apply_rotary_pos_emb], ids=["custom", "cohere"]
)
def test_patching_rope_after_first_call_disables_fused_step(rotary, monkeypatch, log):
    model = build_model("Llama")
    assert get_verified_runner_name(model) == "shared"
    assert "with the fused decode step" in log.messages[-1]
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotary)
    assert get_verified_runner_name(model) == "shared"
    assert "with the model's forward" in log.messages[-1]


class NewAttention(modeling_llama.LlamaAttention):
    """An unknown architecture: no RoPE, gated values, and overridable keys and kwargs."""

    keywords: dict = {}  # noqa: RUF012

    def transform_keys(self, keys):
        return keys

    def forward(self, hidden_states, position_embeddings, attention_mask, **kwargs):
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        q, k, v = (
            project(hidden_states).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        v = v * k.sigmoid()
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        attn_output, _ = attend(self, q, self.transform_keys(k), v, attention_mask, scaling=0.7, **self.keywords)
        return self.o_proj(attn_output.flatten(2)), None


@pytest.mark.parametrize(
    ("overrides", "runner_name"),
    [
        ({}, "shared"),
        ({"transform_keys": lambda self, keys: keys.tanh()}, "shared"),
        ({"transform_keys": lambda self, keys: keys + torch.arange(keys.shape[2]).to(keys)[:, None] / 4}, "general"),
        ({"keywords": {"forgetting": 0.5}}, "general"),
    ],
    ids=["plain", "keys changed one by one", "keys changed by position", "unknown keyword"],
)
def test_runner_selection_for_unknown_architecture(overrides, runner_name):
    model = build_model("Llama")
    for layer in model.model.layers:
        layer.self_attn.__class__ = type("Changed", (NewAttention,), overrides)
    assert get_verified_runner_name(model) == runner_name


def test_layer_without_attention_interface_uses_general_runner():
    class CustomAttention(torch.nn.Module):
        def forward(self, hidden_states, **kwargs):
            cache, x = kwargs.get("cache", kwargs.get("past_key_values")), hidden_states[:, None]
            history = x if cache is None else cache.update(x, x, 1)[0]
            return history.cumsum(2)[:, 0, -x.shape[2] :], None

    model = build_model("Qwen2")
    model.model.layers[1].self_attn = CustomAttention().eval()
    inputs = {"input_ids": build_inputs("Qwen2", model)["input_ids"][1:2]}
    output = generate_diverse(model, inputs)
    assert output.decoder == "general"
    assert_true_scores(model, inputs, output)


@pytest.mark.parametrize("setting", ["attention_chunk_size", "sliding_window"])
@pytest.mark.parametrize("fused", [True, False])
def test_unused_window_in_config_does_not_truncate_kv_cache(setting, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(models, "STACKS", {})
    assert get_verified_runner_name(build_model("Llama", **{setting: 4})) == "shared"


def test_forward_hook_receives_original_module():
    model, hooked_modules = build_model("Llama"), set()
    model.lm_head.register_forward_hook(lambda module, *rest: hooked_modules.add(module))
    assert get_verified_runner_name(model) == "general"
    assert hooked_modules == {model.lm_head}


def test_t5_in_float16_clamps_states_that_overflow():
    model = build_model("T5")
    model.decoder.block[0].layer[2].DenseReluDense.wo.weight.data.mul_(6e4)
    assert get_verified_runner_name(model.half(), "T5", tolerance=0.05) == "shared"


def test_t5_loaded_in_float16_keeps_some_layers_in_float32(tmp_path):
    build_model("T5").save_pretrained(tmp_path)
    model = hf.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float16)
    assert len({weight.dtype for weight in model.parameters()}) == 2
    assert get_verified_runner_name(dbs_hf.enable(model), "T5", tolerance=0.02) == "shared"


@pytest.mark.parametrize("backend", ["paged", pytest.param("static", marks=pytest.mark.device)])
@pytest.mark.parametrize("name", ["OPT", "GPT-2"])
def test_scores_in_half_precision_are_not_rounded_before_the_softmax(name, backend):
    """A bias common to all keys cancels in the softmax, unless the scores are rounded first."""
    model = build_model(name)
    for layer_name, module in model.named_modules():
        if layer_name.endswith(("k_proj", "c_attn")):
            module.bias.data[slice(32, 64) if name == "GPT-2" else slice(None)] += 200
    assert get_verified_runner_name(model.half(), name, tolerance=0.006, length=40) == "shared"


@pytest.mark.usefixtures("force_onednn")
@pytest.mark.parametrize("layer_name", ["proj", "k_proj"], ids=["whole", "partly"])
@pytest.mark.parametrize("fused", [True, False])
def test_torchao_model_uses_shared_runner(layer_name, fused, monkeypatch):
    quantization = pytest.importorskip("torchao.quantization")
    model = build_model("Llama")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), lambda module, name: name.endswith(layer_name))
    if not fused:
        monkeypatch.setattr(models, "STACKS", {})
    assert get_verified_runner_name(model) == "shared"


@pytest.mark.parametrize("name", ["Llama", "Gemma 3"])
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_model_uses_shared_runner(name, bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    unquantized = build_model(name, hidden_size=64, intermediate_size=64, head_dim=32)
    unquantized.save_pretrained(tmp_path)
    config = hf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=unquantized.device)
    assert get_verified_runner_name(dbs_hf.enable(model), name, tolerance=0.1) == "shared"


def test_hidden_state_hooks_do_not_accumulate_on_layer_with_pre_hook():
    model = build_model("Llama")
    model.model.layers[0].register_forward_pre_hook(lambda *arguments: None)
    for _ in range(2):
        assert (
            len(generate_diverse(model, build_inputs("Llama", model), output_hidden_states=True).hidden_states[0]) == 3
        )


def test_longrope_frequencies_persist_after_long_input_finishes():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 2.0}
    model = build_model("Llama", rope_parameters=rope | {"original_max_position_embeddings": 16, "rope_theta": 100.0})
    inputs = {name: value[:2] for name, value in build_inputs("Llama", model, length=20).items()}
    inputs["attention_mask"][0, :15] = 0

    def compute_short_input_scores(long_input_ends):
        def get_allowed_tokens(index, ids):
            return [EOS_TOKEN_ID] if index == 1 and long_input_ends and len(ids) > 21 else list(range(3, 38))

        output = generate_diverse(model, inputs, prefix_allowed_tokens_fn=get_allowed_tokens)
        assert output.decoder == "shared"
        return output.sequences_scores[:5]

    torch.testing.assert_close(compute_short_input_scores(True), compute_short_input_scores(False), atol=1e-4, rtol=0)
