"""Long-running use: threads, interrupts, weight updates and bounded memory."""

import functools
import gc
import itertools
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from dbs_hf.runner.attention import paged
from dbs_hf.runner.ops import output_buffer, packed_weights
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores

CPU_ONLY = True
pytestmark = pytest.mark.usefixtures("force_onednn")


@pytest.mark.parametrize("name", ["T5", "Llama", "BLOOM", "Whisper", "Gemma 3", "Qwen2-VL", "RecurrentGemma"])
def test_concurrent_calls_match_sequential_calls(name):
    model = build_model(name)
    calls = [
        {},
        {"num_beams": 3},
        {"num_beam_groups": 4},
        {"num_beams": 6, "diversity": "ngram", "group_schedule": "staggered"},
    ]

    if name in ("Qwen2-VL", "RecurrentGemma"):  # Transformers' `generate` is not thread-safe for these
        calls = calls[2:] * 2

    def generate(index):
        inputs = build_inputs(name, model, length=5 + index % 3)
        return model.generate(**inputs, **calls[index % 4], max_new_tokens=10).tolist()

    with ThreadPoolExecutor(6) as threads:
        concurrent_outputs = list(threads.map(generate, range(24)))
    assert concurrent_outputs == [generate(index) for index in range(24)]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 8.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 2.0}
        | {"original_max_position_embeddings": 16},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_threads_do_not_share_length_dependent_rope_state(rope):
    model = build_model("Llama", rope_parameters=rope | {"rope_theta": 100.0}, max_position_embeddings=16)
    frequencies = model.model.rotary_emb.inv_freq.clone()

    def generate(index):
        return generate_diverse(
            model, build_inputs("Llama", model, length=(4, 30, 60)[index % 3])
        ).sequences_scores.tolist()

    with ThreadPoolExecutor(6) as threads:
        concurrent_outputs = list(threads.map(generate, range(18)))
    assert concurrent_outputs == [generate(index) for index in range(3)] * 6
    assert model.model.rotary_emb.inv_freq.equal(frequencies)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_resets_packed_weights_lock():
    with packed_weights._lock:  # simulates another thread that is packing weights
        child = multiprocessing.get_context("fork").Process(target=packed_weights.get_packed_bytes, daemon=True)
        child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


def test_keyboard_interrupt_at_any_point_preserves_torch_and_model_state():
    model = build_model("Gemma 3")
    inputs = build_inputs("Gemma 3", model)
    expected = generate_diverse(model, inputs, max_new_tokens=3)
    for point in itertools.count(0, 211):
        calls = itertools.count()

        def interrupt(frame, event, argument, calls=calls, point=point):
            if next(calls) == point:
                raise KeyboardInterrupt

        with torch.no_grad():  # PyTorch's `no_grad` can itself be interrupted
            try:
                sys.settrace(interrupt)
                generate_diverse(model, inputs, max_new_tokens=3)
                break
            except KeyboardInterrupt:
                assert not torch.overrides.has_torch_function((torch.ones(1),))
                assert model.model.layers[0].self_attn.config is model.config
            finally:
                sys.settrace(None)
    assert point > 2000
    assert_same_output(generate_diverse(model, inputs, max_new_tokens=3), expected)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("name", ["Llama", "GPT-NeoX"])
def test_exception_in_logits_processor_preserves_model_state(name, error):
    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 9:
            raise error
        return scores

    def get_model_state():
        return [(type(module), list(vars(module)), len(module._forward_hooks)) for module in model.modules()], repr(
            model.generation_config
        )

    model = build_model(name)
    inputs = build_inputs(name, model)
    expected, before = generate_diverse(model, inputs), get_model_state()
    with pytest.raises(error):
        generate_diverse(model, inputs, logits_processor=[interrupt])
    assert get_model_state() == before
    assert torch.is_grad_enabled()
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert_same_output(generate_diverse(model, inputs), expected)


def apply_optimizer_step(model):
    model(input_ids=torch.tensor([[3, 4, 5]]), labels=torch.tensor([[3, 4, 5]])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.3).step()


def swap_two_columns(model):
    data = model.model.layers[1].self_attn.v_proj.weight.data
    data[:, :2] = data[:, :2].flip(1)


@pytest.mark.parametrize(
    "change",
    [
        apply_optimizer_step,
        lambda model: model.load_state_dict({name: value * 1.1 for name, value in model.state_dict().items()}),
        lambda model: model.lm_head.weight.data[7, 3].add_(0.5),
        lambda model: model.model.layers[0].self_attn.k_proj.bias.data.add_(1),
        swap_two_columns,
        lambda model: model.resize_token_embeddings(48, mean_resizing=False),
    ],
)
def test_scores_reflect_updated_weights(change):
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)
    before = generate_diverse(model, inputs)
    assert packed_weights.get_packed_bytes() > 0
    change(model)
    after = generate_diverse(model, inputs)
    assert not after.sequences_scores.equal(before.sequences_scores)
    assert_true_scores(model, inputs, after)


def test_import_creates_no_tensor():
    program = """
import torch, transformers.generation.utils, transformers.modeling_utils
class RejectTensorCalls(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, *rest, **more):
        raise SystemExit(f"importing has called {function}")
with RejectTensorCalls():
    import dbs_hf.generation
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_hooks_and_replaced_modules_are_honoured():
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)
    with model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: -output):
        assert_true_scores(model, inputs, generate_diverse(model, inputs))
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: x
    assert_true_scores(model, inputs, generate_diverse(model, inputs))
    del mlp.forward
    model.model.layers[1].self_attn.o_proj = torch.nn.Sequential(
        model.model.layers[1].self_attn.o_proj, torch.nn.Tanh()
    ).eval()
    model.model.layers[0].post_attention_layernorm = torch.nn.Identity().eval()
    model.model.layers[1].mlp = torch.nn.Identity().eval()
    assert_true_scores(model, inputs, generate_diverse(model, inputs))


def test_global_hooks_patched_classes_and_removed_layers_are_honoured(monkeypatch):
    model = build_model("Llama", num_hidden_layers=3)
    inputs = build_inputs("Llama", model)
    mlp = type(model.model.layers[0].mlp)
    with torch.nn.modules.module.register_module_forward_hook(lambda m, args, out: -out if type(m) is mlp else out):
        assert_true_scores(model, inputs, generate_diverse(model, inputs))
    with monkeypatch.context() as patch:
        patch.setattr(mlp, "forward", functools.wraps(mlp.forward)(lambda self, x: x))
        assert_true_scores(model, inputs, generate_diverse(model, inputs))
    del model.model.layers[1]
    assert_true_scores(model, inputs, generate_diverse(model, inputs))


def test_packed_weights_are_bounded_and_freed_with_the_model(monkeypatch):
    model = build_model("Llama", hidden_size=256, intermediate_size=512)
    inputs = build_inputs("Llama", model)
    expected = generate_diverse(model, inputs)
    assert packed_weights.get_packed_bytes() > 3 << 20
    for megabytes in 1, 0:
        monkeypatch.setenv(packed_weights.LIMIT_ENV_VAR, str(megabytes))
        assert_same_output(generate_diverse(model, inputs), expected)
        assert packed_weights.get_packed_bytes() <= megabytes << 20
    monkeypatch.delenv(packed_weights.LIMIT_ENV_VAR)
    with monkeypatch.context() as patch:
        patch.setattr(packed_weights, "_get_available_memory", lambda: 4 << 20)
        generate_diverse(model, inputs)
        assert 0 < packed_weights.get_packed_bytes() <= 1 << 20
    del model
    gc.collect()
    assert packed_weights.get_packed_bytes() == 0


@pytest.mark.parametrize("name", ["Llama", "BART", "BLOOM"])
def test_weights_are_freed_without_the_garbage_collector(name):
    model = build_model(name)
    gc.disable()
    try:
        generate_diverse(model, build_inputs(name, model))
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model
        assert all(weight() is None for weight in weights)
        assert packed_weights.get_packed_bytes() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["Llama", "BART", "M2M-100, NLLB"])
def test_generated_tensors_support_autograd(name):
    """Decode steps run in inference mode, whose tensors autograd rejects."""
    model = build_model(name)
    output = generate_diverse(model, build_inputs(name, model), output_scores=True)
    assert not any(tensor.is_inference() for tensor in (*output.scores, *model.buffers()))
    model.train()(input_ids=output.sequences, labels=output.sequences).loss.backward()
    assert model.get_output_embeddings().weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_output_buffer_is_reused_only_when_unreferenced(dtype, monkeypatch):
    monkeypatch.setattr(output_buffer, "MAX_CHUNK_BYTES", 1000)
    outputs, x = output_buffer.OutputBuffer(), torch.arange(404).view(202, 1, 2).to(dtype)

    def repeat_features(x):
        return outputs.matmul(lambda rows: rows.repeat_interleave(2, -1), x, out_features=4)

    kept = repeat_features(x)[5:]
    data_pointer = kept.untyped_storage().data_ptr()
    assert repeat_features(-x).equal(-x.repeat_interleave(2, -1))
    assert kept.equal(x[5:].repeat_interleave(2, -1))
    del kept
    assert repeat_features(x).data_ptr() == data_pointer == outputs._buffer.ctypes.data


def test_memory_does_not_grow_over_1000_calls():
    model = build_model("GPT-2", n_layer=1)
    inputs = build_inputs("GPT-2", model)

    def measure_memory_after(calls):
        for _ in range(calls):
            generate_diverse(model, inputs, max_new_tokens=3)
        gc.collect()
        return psutil.Process().memory_info().rss, len(gc.get_objects())

    (size, objects), (later_size, later_objects) = measure_memory_after(50), measure_memory_after(1000)
    assert later_size - size < 5 << 20
    assert later_objects - objects < 500


def test_200_beams_are_distinct_with_correct_scores():
    model = build_model("T5")
    inputs = {name: value[:2] for name, value in build_inputs("T5", model).items()}
    output = generate_diverse(model, inputs, num_beams=200, num_beam_groups=200, max_new_tokens=5)
    assert [len(rows.unique(dim=0)) for rows in output.sequences.chunk(2)] == [200, 200]
    assert_true_scores(model, inputs, output)


@pytest.mark.parametrize("schedule", ["lockstep", "staggered"])
def test_scores_match_teacher_forcing_after_1000_tokens(schedule):
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)
    assert_true_scores(
        model,
        inputs,
        generate_diverse(model, inputs, min_new_tokens=1000, max_new_tokens=1000, group_schedule=schedule),
    )


def test_slot_allocator_reuses_slots_of_freed_sequences():
    allocator = paged.SlotAllocator(batch_size=1, prompt_slots=0)
    parent_id, sequence_ids = 0, np.array([0])
    for _ in range(1000):  # one of 20 sequences survives each step
        previous_ids, sequence_ids = sequence_ids, allocator.append_slots(np.full(20, parent_id))
        allocator.free_sequences(previous_ids)
        parent_id = sequence_ids[7]
    assert len(set(allocator.get_slot_tables(sequence_ids)[7].tolist())) == 1000
    assert allocator.capacity < 2200
    with pytest.raises(ValueError, match="freed"):
        allocator.append_slots(previous_ids)
