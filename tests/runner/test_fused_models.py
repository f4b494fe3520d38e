"""Fused decode steps follow the attributes of the modules, and no step indexes a position table past its end."""

import pytest
import torch
import transformers as hf

import dbs_hf
from dbs_hf.runner import models
from tests.architectures import ARCHITECTURES, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores

FUSED = {name for name, architecture in ARCHITECTURES.items() if architecture.model_class in models.STACKS}


@pytest.mark.parametrize("name", sorted(FUSED - {"Llama, dynamic positions"} | {"BLIP"}))
def test_scores_follow_float_attributes_changed_after_the_first_call(name, log):
    model = build_model(name)
    inputs = build_inputs(name, model)
    generate_diverse(model, inputs, max_new_tokens=2)
    for module in model.modules():
        for attribute, value in vars(module).items():
            if type(value) is float and "drop" not in attribute and not isinstance(module, torch.nn.Dropout):
                setattr(module, attribute, 0.05 if "eps" in attribute else 0.7 * value)
    assert_true_scores(model, inputs, generate_diverse(model, inputs, max_new_tokens=4))
    assert [line for line in log.messages if "runner" in line][-1].endswith("with the fused decode step")


def test_changed_attribute_that_a_fused_step_ignores_repeats_the_parity_check(log):
    model = build_model("T5")
    inputs = build_inputs("T5", model)
    generate_diverse(model, inputs, max_new_tokens=2)
    model.decoder.block[0].layer[0].SelfAttention.has_relative_attention_bias = False
    assert_true_scores(model, inputs, generate_diverse(model, inputs, max_new_tokens=4))
    assert "the logits of the fused decode step differ" in log.text


def test_m2m100_generates_past_its_initial_position_table():
    model = build_model("M2M-100, NLLB", max_position_embeddings=8)
    inputs = build_inputs("M2M-100, NLLB", model)
    output = generate_diverse(model, inputs, min_new_tokens=14, max_new_tokens=14, suppress_tokens=[0])
    assert_true_scores(model, inputs, output)


@pytest.mark.parametrize("prompt_length", [5, 7, 8])
@pytest.mark.parametrize(
    ("model_class", "sizes"),
    [
        ("GPT2LMHeadModel", {}),
        ("GPTJForCausalLM", {"rotary_dim": 4}),
        ("CodeGenForCausalLM", {"rotary_dim": 4}),
        ("CTRLLMHeadModel", {"dff": 16}),
        ("OpenAIGPTLMHeadModel", {}),
    ],
)
def test_no_step_reads_past_the_position_table(model_class, sizes, prompt_length):
    """On a GPU, such an index aborts the process, so no `IndexError` may occur, even one that is caught."""

    class RejectIndexErrors(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            try:
                return function(*args, **kwargs or {})
            except IndexError as error:
                pytest.fail(str(error))

    torch.manual_seed(0)
    cls = getattr(hf, model_class)
    tokens = {"vocab_size": 40, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    model = dbs_hf.enable(
        cls(cls.config_class(n_embd=32, n_layer=1, n_head=4, n_positions=8, **tokens, **sizes)).eval()
    )
    inputs = {"input_ids": torch.randint(3, 38, (1, prompt_length))}
    with RejectIndexErrors():
        assert generate_diverse(model, inputs, max_new_tokens=9 - prompt_length).sequences.shape == (5, 9)
        with pytest.raises(ValueError, match="the model's 8 positions"):
            generate_diverse(model, inputs, max_new_tokens=10 - prompt_length)
