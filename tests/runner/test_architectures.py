"""Every architecture's scores, compared with teacher forcing."""

import pytest
import torch

import dbs_hf
from dbs_hf.runner import models
from tests.architectures import ARCHITECTURES, assert_same_output, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores

SHARED = [name for name, architecture in ARCHITECTURES.items() if architecture.decoder == "shared"]
#: These use the shared runner, but recurrent state or length-dependent RoPE requires the lockstep schedule.
LOCKSTEP = {"Jamba", "Bamba", "LFM2", "Qwen3.5", "Falcon-H1", "Llama, dynamic positions"}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_scores_equal_teacher_forcing_under_both_schedules(name):
    model = build_model(name)
    inputs = build_inputs(name, model)
    output = generate_diverse(model, inputs)
    assert output.decoder == ARCHITECTURES[name].decoder
    assert_true_scores(model, inputs, output)
    assert all(len(set(map(tuple, rows.tolist()))) == 5 for rows in output.sequences.chunk(3))

    staggered = generate_diverse(model, inputs, group_schedule="staggered")
    assert staggered.schedule == ("staggered" if name in set(SHARED) - LOCKSTEP else "lockstep")
    assert_same_output(staggered, output)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_custom_generate_matches_mixin(name):
    model = build_model(name, enabled=False)
    inputs = build_inputs(name, model)
    output = generate_diverse(model, inputs, custom_generate=dbs_hf.diverse_beam_search)
    expected = generate_diverse(dbs_hf.enable(model), inputs)
    assert output.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(output.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", SHARED)
def test_all_backends_and_runners_give_the_same_output(name, monkeypatch, request):
    model = build_model(name)
    inputs = build_inputs(name, model, length=30)  # longer than MAX_PAGED_PROMPT_LENGTH
    expected = generate_diverse(model, inputs, max_new_tokens=12)
    assert_true_scores(model, inputs, expected)

    def assert_expected_output(decoder="shared", **options):
        output = generate_diverse(model, inputs, max_new_tokens=12, **options)
        assert output.decoder == decoder
        assert_same_output(output, expected)

    request.getfixturevalue("force_onednn")
    assert_expected_output(group_schedule="staggered")
    if name != "BLIP":
        monkeypatch.setattr(models, "STACKS", {})
        assert_expected_output()
    for module in model.modules():
        module.register_forward_hook(lambda *arguments: None)
    assert_expected_output("general")


def test_every_fused_model_is_covered_and_passes_parity_check(log):
    for name in SHARED:
        model = build_model(name)
        if any(type(module).__name__ in models.STACKS for module in model.modules()):
            generate_diverse(model, build_inputs(name, model), max_new_tokens=2)
    assert {line.split()[0] for line in log.messages if "with the fused decode step" in line} == set(models.STACKS)
