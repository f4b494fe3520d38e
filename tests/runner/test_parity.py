"""The parity check detects errors that a single unpadded step would miss, and tolerates harmless differences."""

import pytest
import torch
import transformers as hf

import dbs_hf
from dbs_hf.runner.decode_model import logits_are_close
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores


def build_model_with_logit_bias(compute_bias):
    """Build a subclass whose `forward` adds `compute_bias(model, attention_mask)` to one token's logit."""

    class BiasedModel(hf.Qwen2ForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
            outputs = super().forward(input_ids, attention_mask, position_ids, **kwargs)
            outputs.logits[:, -1, 5] += compute_bias(self, attention_mask)
            return outputs

    model = build_model("Qwen2", enabled=False)
    model.__class__ = BiasedModel
    return dbs_hf.enable(model)


def count_passes(model, mask):
    model.passes = getattr(model, "passes", 0) + 1
    return model.passes


def generate_with_hf_cache(model, inputs, **options):
    output = generate_diverse(model, inputs, output_hidden_states=True, **options)
    assert output.decoder == "general"
    return output


@pytest.mark.parametrize("schedule", [pytest.param("lockstep", marks=pytest.mark.device), "staggered"])
def test_position_derived_from_mask_length(schedule):
    model = build_model_with_logit_bias(lambda model, mask: mask.shape[1] / 2)
    inputs = build_inputs("Qwen2", model)
    # The mask of the paged backend in lockstep has the true length. That parity result must not be reused.
    expected = generate_diverse(model, inputs)
    assert expected.decoder == ("shared" if model.device.type == "cpu" else "general")
    assert_same_output(expected, generate_with_hf_cache(model, inputs))
    assert_same_output(generate_diverse(model, inputs, group_schedule=schedule), expected)


def test_parity_check_restores_module_attributes():
    model = build_model_with_logit_bias(count_passes)
    inputs = build_inputs("Qwen2", model)
    first = generate_diverse(model, inputs)
    assert first.decoder == "shared"
    assert_same_output(first, generate_with_hf_cache(model, inputs))


def test_overridden_kwargs_update_uses_general_runner(monkeypatch):
    def skip_positions(self, *args, **kwargs):
        updated = hf.GenerationMixin._update_model_kwargs_for_generation(self, *args, **kwargs)
        updated["position_ids"][:, -1] += 5 * (updated["position_ids"].shape[1] == 11)
        return updated

    model = build_model("Qwen2")
    monkeypatch.setattr(type(model), "_update_model_kwargs_for_generation", skip_positions, raising=False)
    assert generate_diverse(model, build_inputs("Qwen2", model)).decoder == "general"


def test_parity_check_is_repeated_for_padded_encoder_inputs(monkeypatch):
    def build_additive_mask(attention_mask, **kwargs):
        return None if attention_mask is None or attention_mask.all() else (attention_mask[:, None, None] - 1) * 1e9

    monkeypatch.setattr(hf.models.bart.modeling_bart, "create_bidirectional_mask", build_additive_mask)
    model = build_model("BART")
    inputs = build_inputs("BART", model)
    assert generate_diverse(model, {name: value[1:2] for name, value in inputs.items()}).decoder == "shared"
    assert_true_scores(model, inputs, generate_diverse(model, inputs))


@pytest.mark.parametrize("length", [7, 8])
def test_parity_check_stays_within_position_embedding(length, monkeypatch):
    """On a GPU, an index past the embedding aborts the process."""
    original_forward = torch.nn.Embedding.forward

    def checked_forward(embedding, ids):
        assert ids.max() < embedding.num_embeddings
        return original_forward(embedding, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", checked_forward)
    model = build_model("GPT-2", n_positions=8)
    output = generate_diverse(model, build_inputs("GPT-2", model, length), max_new_tokens=9 - length)
    assert output.sequences.shape == (15, 9)


def test_logits_are_close_ignores_only_rounding_offsets_and_masked_tokens():
    generator = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, 4, 1000, generator=generator)
    assert logits_are_close((2 * logits - 200).bfloat16(), (2 * logits - 200.5).bfloat16(), 0.1)
    assert not logits_are_close((logits + noise / 4).bfloat16(), logits.bfloat16(), 0.1)
    logits[:, :100] = -torch.inf
    assert logits_are_close(logits, logits, 0.003)
    assert not logits_are_close(logits + noise / 100, logits, 0.003)
