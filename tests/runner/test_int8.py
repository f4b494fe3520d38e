"""`quantization="int8"`."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache

import dbs_hf
from dbs_hf.errors import UsageError
from dbs_hf.runner.ops import int8, kernel_selection, packed_weights
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores, select_input

CPU_ONLY = True
pytestmark = pytest.mark.usefixtures("force_onednn")


@pytest.fixture(params=["selected", "portable"])
def kernel(request):
    return int8.PORTABLE_INT8 if request.param == "portable" else kernel_selection.select_int8_kernel("auto")


def build_matrices(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def compute_relative_errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def test_each_row_is_accurate_and_independent_of_other_rows(kernel):
    weight, bias, x = build_matrices((100, 65), 100, (5, 65))
    x *= torch.tensor([1e4, 1, 1e-2, 0, 3])[:, None]
    multiply = kernel.pack(weight)(bias)
    assert compute_relative_errors(multiply(x), F.linear(x, weight, bias)).max() < 0.02
    torch.testing.assert_close(multiply(x), torch.cat([multiply(row) for row in x.split(1)]), atol=1e-6, rtol=1e-6)


def test_extreme_values_do_not_saturate(kernel):
    weight, x = torch.ones(32, 64), torch.ones(1, 64)
    assert compute_relative_errors(kernel.pack(weight)(None)(x), F.linear(x, weight)).max() < 0.01


def test_lm_head_is_accurate_with_outlier_activations_on_constant_columns(kernel):
    weight, bias, x = build_matrices((1024, 64), 1024, (4, 64))
    weight[:, 7], x[:, 7] = 1 + weight[:, 7] / 100, 300
    expected = F.linear(x, weight, bias)
    assert (kernel.pack(weight)(bias)(x) - expected).std() < 0.03 * expected.std()


def test_packing_emits_no_warning(kernel):
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            kernel.pack(torch.ones(32, 32))(None)(torch.ones(1, 32))
    finally:
        torch.set_warn_always(False)
    assert not caught


@pytest.mark.parametrize("name", ["T5", "Llama", "GPT-2", "BLOOM", "Whisper"])
def test_first_call_quantizes_all_layers_and_preserves_the_model(name, monkeypatch):
    monkeypatch.delenv(kernel_selection.KERNELS_ENV_VAR)
    monkeypatch.setenv(packed_weights.LIMIT_ENV_VAR, "0")
    model = dbs_hf.enable(build_model(name), quantization="int8")
    inputs, state = build_inputs(name, model), copy.deepcopy(model.state_dict())
    first = generate_diverse(model, inputs)
    layers = [module for module in model.modules() if type(module).__name__ in ("Linear", "Conv1D")]
    quantized_ids = {weight_id for entry in packed_weights._list_entries() for weight_id, _ in entry.digests}
    assert quantized_ids == {id(layer.weight) for layer in layers}
    assert first.sequences_scores.equal(generate_diverse(model, inputs).sequences_scores)
    assert_true_scores(model, inputs, first, tolerance=0.3)
    with pytest.raises(AssertionError):
        assert_true_scores(model, inputs, first)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert_true_scores(model, inputs, generate_diverse(dbs_hf.enable(model), inputs))


@pytest.mark.parametrize("name", ["T5", "Llama", "GPT-2", "BART", "Qwen2"])
def test_result_does_not_depend_on_batch(name):
    model = dbs_hf.enable(build_model(name), quantization="int8")
    inputs = build_inputs(name, model)
    scores = generate_diverse(model, inputs).sequences_scores.chunk(len(inputs["input_ids"]))
    for index, expected in enumerate(scores):
        actual = generate_diverse(model, select_input(inputs, index)).sequences_scores
        assert actual.equal(expected)


def test_pretrained_translation_does_not_depend_on_batch(t5_small):
    """A real model has enough activations for a difference in the last bit to change an int8 code."""
    model, tokenizer = dbs_hf.enable(copy.copy(t5_small[0]), quantization="int8"), t5_small[1]
    sentences = ["The harbour was closed for three days after the storm, and two ferries were cancelled.", "Come in."]
    sentences += ["Most of the older residents would rather repair the bridge than build a tunnel."]
    texts = [f"translate English to French: {sentence}" for sentence in sentences]

    def compute_scores(texts):
        inputs = tokenizer(texts, return_tensors="pt", padding=True)
        options = {"num_beams": 4, "num_beam_groups": 2, "num_return_sequences": 4, "max_new_tokens": 20}
        return model.generate(**inputs, **options, return_dict_in_generate=True).sequences_scores

    assert compute_scores(texts).equal(torch.cat([compute_scores([text]) for text in texts]))


def test_output_follows_edited_weights():
    model = dbs_hf.enable(build_model("Llama").bfloat16(), quantization="int8")
    inputs = build_inputs("Llama", model)
    before = generate_diverse(model, inputs)
    model.lm_head.weight.data[7, 3] += 2
    after = generate_diverse(model, inputs)
    assert not after.sequences_scores.equal(before.sequences_scores)
    assert_same_output(after, generate_diverse(copy.deepcopy(model), inputs))


@pytest.mark.parametrize("options", [{}, {"output_token_logprobs": True, "return_dict_in_generate": True}])
def test_greedy_search_is_quantized(options):
    model = dbs_hf.enable(build_model("Llama"), quantization="int8")
    model.generate(**build_inputs("Llama", model), max_new_tokens=2, **options)
    assert packed_weights.get_packed_bytes() > 0


def test_greedy_search_is_quantized_through_a_wrapper_of_generate():
    model = build_model("Llama", enabled=False)
    model.generate = functools.partial(model.generate, max_new_tokens=2)
    dbs_hf.enable(model, quantization="int8").generate(**build_inputs("Llama", model))
    assert packed_weights.get_packed_bytes() > 0


@pytest.mark.parametrize("name", ["Llama", "BLOOM"])
@pytest.mark.parametrize("is_passed_in", [False, True])
def test_half_precision_model_continues_from_the_cache_of_a_greedy_search(name, is_passed_in):
    model = dbs_hf.enable(build_model(name).bfloat16(), quantization="int8")
    options = {"cache": DynamicCache()} if is_passed_in else {"return_dict_in_generate": True}
    output = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, **options)
    sequences, cache = (output, options["cache"]) if is_passed_in else (output.sequences, output.cache)
    logits = model(sequences[:, -1:], cache=cache).logits[:, -1].float()
    assert compute_relative_errors(logits, model(sequences).logits[:, -1].float()).max() < 0.1


def test_unsupported_value_device_and_model_raise():
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)
    with pytest.raises(UsageError, match="\"int8\" or None, but is 'int4'"):
        dbs_hf.enable(model, quantization="int4")
    with pytest.raises(UsageError, match="needs linear layers in float32 or half precision"):
        generate_diverse(dbs_hf.enable(model.double(), quantization="int8"), inputs)
    with pytest.raises(UsageError, match="CPU only, but the device is 'meta'"):
        generate_diverse(model.to("meta"), inputs)
    with pytest.raises(UsageError, match="CPU only, but the device is 'meta'"):
        dbs_hf.enable(model, quantization="int8")
