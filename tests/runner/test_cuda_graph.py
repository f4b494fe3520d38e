"""Graphs are captured once per shape bucket, and no call replays one that is stale or in use."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
from transformers import MinPLogitsWarper

import dbs_hf
from dbs_hf.graphs import GraphWorkspace, cache, workspace
from dbs_hf.graphs.cache import LIMIT_VARIABLE
from dbs_hf.runner import models
from tests.architectures import ARCHITECTURES, assert_same_output, build_inputs, build_model, generate_diverse
from tests.emulation.graph import counters
from tests.runner.device_checks import assert_matches_cpu
from tests.teacher_forcing import assert_true_scores

pytestmark = pytest.mark.device

SHARED = [name for name, architecture in ARCHITECTURES.items() if architecture.decoder == "shared"]
#: Their steps need values on the host: whether the rotary frequencies must change, or which tokens end an image.
EAGER = {"Llama, dynamic positions", "T5Gemma 2"}
#: The model, the logits processors and the top-k.
GRAPHS_PER_STEP = 3
SHORT = {"max_new_tokens": 3}


@pytest.fixture
def pop_capture_count(log):
    """Returns the number of captures since its last call, and requires that none has failed."""

    def pop():
        messages = log.text
        log.clear()
        assert "runs eagerly" not in messages
        return messages.count("Captured a CUDA graph")

    return pop


def get_allocated_bytes(device):
    gc.collect()
    return torch.get_device_module(device).memory_allocated(device)


@pytest.mark.parametrize("name", SHARED)
def test_second_call_captures_nothing_and_matches_cpu(name, log, pop_capture_count):
    model = build_model(name)
    if "experts" in str(model) and model.device.type != "cuda":  # Transformers switches by itself in a CUDA capture
        model.set_experts_implementation("batched_mm")
    generate_diverse(model, build_inputs(name, model, length=9), **SHORT)
    if name in EAGER:
        assert "requires a host sync" in log.text
    else:
        assert pop_capture_count() == GRAPHS_PER_STEP
    assert_matches_cpu(model, build_inputs(name, model, length=13), max_new_tokens=6)
    assert name in EAGER or pop_capture_count() == 0


@pytest.mark.parametrize("name", ["T5", "Llama"])
def test_forward_of_model_with_fused_step_is_captured_too(name, monkeypatch, pop_capture_count):
    monkeypatch.setattr(models, "STACKS", {})
    model = build_model(name)
    assert_matches_cpu(model, build_inputs(name, model))
    assert pop_capture_count() == GRAPHS_PER_STEP


def test_three_tokens_with_1000_beams_replay(pop_capture_count):
    model = build_model("Qwen3")
    options = SHORT | {"num_beams": 1000, "num_beam_groups": 10}
    generate_diverse(model, build_inputs("Qwen3", model, length=20), **options)
    assert pop_capture_count() >= GRAPHS_PER_STEP
    inputs = build_inputs("Qwen3", model, length=25)
    output = generate_diverse(model, inputs, **options)
    assert pop_capture_count() == 0
    assert_same_output(output, generate_diverse(dbs_hf.enable(model, cuda_graphs=False), inputs, **options))
    assert pop_capture_count() == 0


@pytest.mark.parametrize("name", ["T5", "Qwen2"])
def test_replayed_processors_use_the_present_call(name, pop_capture_count):
    model = build_model(name)
    options = {"no_repeat_ngram_size": 2, "repetition_penalty": 1.5, "min_new_tokens": 4, "forced_eos_token_id": 2}
    options |= {"encoder_no_repeat_ngram_size": 1, "encoder_repetition_penalty": 0.7, "bad_words_ids": [[5], [9]]}
    assert_matches_cpu(model, build_inputs(name, model, length=12), **options)
    pop_capture_count()
    assert_matches_cpu(model, build_inputs(name, model, length=9), **options)
    assert pop_capture_count() == 0
    for change in {"repetition_penalty": 0.6}, {"bad_words_ids": [[7], [8]]}, {"min_new_tokens": 7}:
        assert_matches_cpu(model, build_inputs(name, model, length=9), **options | change)


def test_long_output_grows_the_buffers_and_keeps_each_graph(pop_capture_count):
    model = build_model("Gemma 3")
    options = {"min_new_tokens": 36, "max_new_tokens": 36, "no_repeat_ngram_size": 3}
    generate_diverse(model, build_inputs("Gemma 3", model, length=9), **options)
    assert pop_capture_count() > GRAPHS_PER_STEP
    assert_matches_cpu(model, build_inputs("Gemma 3", model, length=11), **options)
    assert pop_capture_count() == 0


def test_processor_variants_do_not_prevent_capture_of_the_model(monkeypatch, pop_capture_count):
    monkeypatch.setattr(workspace, "MAX_GRAPHS_PER_FUNCTION", 3)
    model = build_model("Llama", num_hidden_layers=1)
    inputs = build_inputs("Llama", model)
    for penalty in 1.1, 1.2, 1.3:
        generate_diverse(model, inputs, repetition_penalty=penalty, **SHORT)
    pop_capture_count()
    assert_matches_cpu(model, inputs, repetition_penalty=1.4, **SHORT)
    assert pop_capture_count() == 0
    assert_matches_cpu(model, inputs, repetition_penalty=1.4, max_new_tokens=12)  # a larger step capacity
    assert pop_capture_count() == 1


def test_numpy_scalar_of_a_processor_selects_its_graph():
    model = build_model("Llama", num_hidden_layers=1)
    inputs = build_inputs("Llama", model)
    for min_p in np.float32([0.9, 0.01]):
        assert_matches_cpu(model, inputs, logits_processor=[MinPLogitsWarper(min_p)], max_new_tokens=5)


def test_garbage_collection_is_disabled_only_during_a_capture():
    states = []
    model = build_model_with_logit_hook(lambda logits: states.append(gc.isenabled()))
    generate_diverse(model, build_inputs("Qwen2", model), **SHORT)
    assert states.count(False) == 1 and gc.isenabled()


def test_failed_allocation_ends_the_lease(monkeypatch):
    model = build_model("Llama", num_hidden_layers=1)
    inputs = build_inputs("Llama", model)
    generate_diverse(model, inputs, **SHORT)

    def raise_out_of_memory(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(GraphWorkspace, "get_buffer", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError) as error:
        generate_diverse(model, inputs, **SHORT)
    assert error.traceback and len(cache._idle_entries[model]) == 1  # the traceback still refers to the runner


def test_finished_inputs_leave_padding_rows():
    model = build_model("Jamba", num_experts=1)
    options = {"eos_token_id": list(range(2, 40, 3)), "max_new_tokens": 10**6, "early_stopping": True}
    assert_matches_cpu(model, build_inputs("Jamba", model), **options)


def edit_in_place(model):
    for weight in model.parameters():
        weight.data.mul_(1.1)


def replace_data(model):
    for weight in model.parameters():
        weight.data = weight.data * 1.1


def replace_parameter(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def move_and_edit(model):
    device = model.device
    edit_in_place(model.cpu())
    model.to(device)


def change_scaling(model):
    for module in model.modules():
        if hasattr(module, "scaling"):
            module.scaling *= 2


@pytest.mark.parametrize("change", [edit_in_place, replace_data, replace_parameter, move_and_edit, change_scaling])
@pytest.mark.parametrize("name", ["T5", "Qwen2"])
def test_replay_follows_changed_model(name, change):
    model = build_model(name)
    inputs = build_inputs(name, model)
    before = generate_diverse(model, inputs, **SHORT)
    change(model)
    after = assert_matches_cpu(model, inputs, **SHORT)
    assert not after.sequences_scores.allclose(before.sequences_scores)


def test_replay_follows_active_adapter():
    base = build_model("Llama")
    inputs = build_inputs("Llama", base)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    device = base.device
    model = peft.get_peft_model(base.cpu(), config, "first")
    model.add_adapter("second", copy.deepcopy(config))
    model.to(device).eval()
    scores = []
    for adapter in "first", "second", "first":
        model.set_adapter(adapter)
        output = generate_diverse(model, inputs, **SHORT)
        assert output.decoder == "shared"
        assert_true_scores(model, inputs, output)
        scores.append(output.sequences_scores.tolist())
    assert scores[0] == scores[2] != scores[1]
    with model.disable_adapter():
        assert_true_scores(model, inputs, generate_diverse(model, inputs, **SHORT))


def test_nan_from_earlier_call_does_not_reach_next():
    model = build_model("T5")
    embedding = model.encoder.embed_tokens.weight.data
    saved = embedding.clone()
    embedding.fill_(torch.nan)[:3] = saved[:3]
    with pytest.raises(ValueError, match="NaN"):
        generate_diverse(model, build_inputs("T5", model, length=20))
    embedding.copy_(saved)
    assert_matches_cpu(model, build_inputs("T5", model, length=10))


def test_threads_never_share_a_graph_or_a_capture(pop_capture_count):
    model = build_model("Qwen2")
    calls = [build_inputs("Qwen2", model, length) for length in (9, 10, 11, 12, 40, 41, 13, 14)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda inputs: generate_diverse(model, inputs), calls))
    assert pop_capture_count() >= 2 * GRAPHS_PER_STEP
    for output, inputs in zip(outputs, calls, strict=True):
        assert_same_output(output, generate_diverse(model, inputs))


def test_memory_is_flat_over_200_random_shapes_and_freed_with_the_model(monkeypatch, request):
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    device = torch.empty(0, device=request.config.getoption("--device")).device
    model, rng = build_model("Llama", num_hidden_layers=1), np.random.default_rng(0)
    allocated_bytes = [get_allocated_bytes(device)]
    for index in range(200):
        input_ids = torch.from_numpy(rng.integers(3, 38, (rng.integers(1, 5), rng.integers(1, 60)))).to(device)
        model.generate(input_ids, num_beams=int(rng.choice([2, 40])), num_beam_groups=2, max_new_tokens=2)
        if index % 50 == 49:
            allocated_bytes.append(get_allocated_bytes(device))
    assert allocated_bytes[-1] > allocated_bytes[0]
    assert max(allocated_bytes[2:]) - allocated_bytes[1] < 1 << 20
    reference = weakref.ref(model)
    del model
    assert get_allocated_bytes(device) < allocated_bytes[-1] - (1 << 19)
    assert reference() is None


def test_invalid_memory_limit_is_named(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1 GB")
    model = build_model("Llama")
    with pytest.raises(ValueError, match=f"{LIMIT_VARIABLE} .* '1 GB'"):
        generate_diverse(model, build_inputs("Llama", model))


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 8, "num_beam_groups": 8},
        {"num_beams": 12, "num_beam_groups": 5},
        {"num_beams": 20, "num_beam_groups": None, "num_return_sequences": 5, "diversity": "auto"},
        {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2},
        {"do_sample": True, "top_p": 0.9, "temperature": 0.7},
    ],
    ids=lambda options: "-".join(options),
)
def test_step_has_one_upload_one_read_and_at_most_8_launches(options):
    model = build_model("Qwen2", vocab_size=9000)
    if model.device.type != "emulated":
        pytest.skip("only the emulated device counts operators")
    inputs, totals = build_inputs("Qwen2", model), []
    for length in 13, 10, 13:
        counters.clear()
        generate_diverse(model, inputs, min_new_tokens=length, max_new_tokens=length, **options)
        totals.append(counters.copy())
    per_step = {name: count / 3 for name, count in (totals[2] - totals[1]).items()}
    assert per_step == {"uploads": 1, "reads": 1, "kernels": 2, "replays": GRAPHS_PER_STEP}


def test_attention_memory_is_linear_in_num_beams():
    """The largest tensor of a step would grow 16-fold with a mask over all beams' slots."""
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)

    def measure_largest_tensor(num_beams):
        with LargestTensor() as mode:
            generate_diverse(model, inputs, num_beams=num_beams, num_beam_groups=2, **SHORT)
        return mode.numel

    dbs_hf.enable(model, cuda_graphs=False)
    assert measure_largest_tensor(400) <= 4 * measure_largest_tensor(100)


class LargestTensor(torch.overrides.TorchFunctionMode):
    numel = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_cpu:
            self.numel = max(self.numel, result.numel())
        return result


def build_model_with_logit_hook(update_logits):
    """A subclass whose `forward` passes the logits of each decode step to `update_logits`."""
    model = build_model("Qwen2", enabled=False)

    class HookedModel(type(model)):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
            outputs = super().forward(input_ids, attention_mask, position_ids, **kwargs)
            update_logits(outputs.logits)
            return outputs

    model.__class__ = HookedModel
    return dbs_hf.enable(model)


@pytest.mark.parametrize(
    "read_on_host",
    [lambda x: x.sum().item(), lambda x: bool(x.any()), lambda x: x[x > 0], lambda x: x.nonzero(), lambda x: x.cpu()],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_step_that_syncs_runs_eagerly(read_on_host, mode, log):
    model = build_model_with_logit_hook(read_on_host)
    inputs = build_inputs("Qwen2", model)
    with mode():
        output = generate_diverse(model, inputs, **SHORT)
    assert output.decoder == "shared" and "requires a host sync" in log.text
    assert_true_scores(model, inputs, output)


def test_step_that_reads_tensor_outside_the_model_runs_eagerly(log):
    biases = {}
    model = build_model_with_logit_hook(lambda logits: logits.add_(biases["current"]))
    inputs = build_inputs("Qwen2", model)
    for _ in range(2):
        biases["current"] = torch.randn(model.config.vocab_size).to(model.device)
        assert_true_scores(model, inputs, generate_diverse(model, inputs, **SHORT))
    assert "that later calls lack" in log.text


def test_python_value_frozen_by_capture_is_detected(log):
    bias = [0.0]
    model = build_model_with_logit_hook(lambda logits: logits[..., 5].add_(bias[0]))
    inputs = build_inputs("Qwen2", model)
    generate_diverse(model, inputs, max_new_tokens=2)
    bias[0] = 5.0
    assert_true_scores(model, inputs, generate_diverse(model, inputs))
    assert "replayed logits differ" in log.text


def test_experts_that_loop_on_the_host_run_eagerly(log):
    model = build_model("Mixtral")
    model.set_experts_implementation("grouped_mm")
    assert_matches_cpu(model, build_inputs("Mixtral", model), **SHORT)
    assert "runs eagerly" in log.text
    assert torch.rand(9, device=model.device).std() > 0
