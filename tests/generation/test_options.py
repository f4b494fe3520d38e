"""The sources, defaults and validation of options."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers as hf

import dbs_hf
from dbs_hf.generation.config import ResolvedGenerationConfig
from dbs_hf.search.coverage import get_auto_num_beams
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import select_input

CALLABLE = {"custom_generate": dbs_hf.diverse_beam_search}


@pytest.fixture(params=["mixin", "callable"])
def call(request):
    """`generate` on a tiny T5, through each of the two interfaces."""
    model = build_model("T5", enabled=request.param == "mixin")
    extra = CALLABLE if request.param == "callable" else {}
    model.generation_config.update(max_new_tokens=6, return_dict_in_generate=True)
    return lambda **options: model.generate(**build_inputs("T5", model), **options, **extra)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("diversity_penalty", value) for value in (-1, float("nan"), float("inf"), "0.5", True)],
        *[("num_beam_groups", value) for value in (0, -2, 2.5, 5, "2")],
        *[
            ("diversity", value)
            for value in ("hammming", -0.5, True, ["hamming"], dbs_hf.HammingDiversity, {"name": "ngram", "m": 3})
        ],
        ("group_schedule", "wave"),
        ("unique_sequences", "no"),
        ("length_penalty", float("nan")),
        ("length_penalty", -500),
        ("num_return_sequences", 5),
        ("early_stopping", "always"),
    ],
)
def test_invalid_option_error_has_name_and_value(call, name, value):
    with pytest.raises(ValueError, match=f"`{name}`.*{re.escape(str(value))}"):
        call(**{"num_beams": 4, "num_beam_groups": 2} | {name: value})


@pytest.mark.parametrize("value", [-1, float("nan")])
def test_invalid_diversity_penalty_raises_without_groups(call, value):
    with pytest.raises(ValueError, match="`diversity_penalty`"):
        call(num_beams=4, diversity_penalty=value)


def test_excessive_num_beams_raises_before_encoder_runs():
    model = build_model("T5")
    model.encoder.register_forward_pre_hook(lambda *arguments: pytest.fail("the encoder ran"))
    with pytest.raises(ValueError, match="`num_beams` must be an integer from 1 to 16384, but is 1000000"):
        generate_diverse(model, build_inputs("T5", model), num_beams=10**6, num_return_sequences=1)


@pytest.mark.parametrize("name", ["streamer", "assistant_model"])
def test_single_sequence_option_is_rejected(name):
    model = build_model("T5")
    with pytest.raises(ValueError, match=f"`{name}`"):
        generate_diverse(model, build_inputs("T5", model), **{name: build_model("T5")})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("guidance_scale", 2.0),
        ("penalty_alpha", 0.6),
        ("dola_layers", "high"),
        ("low_memory", True),
        ("prompt_lookup_num_tokens", 3),
        ("num_assistant_tokens", 3),
        ("cache_implementation", "offloaded_static"),
        ("watermarking_config", hf.SynthIDTextWatermarkingConfig(2, [1, 2])),
        ("logits_processor", [dbs_hf.HammingDiversity()]),
    ],
)
def test_unsupported_option_is_rejected(call, name, value, monkeypatch):
    if name == "cache_implementation":  # Transformers makes that cache before it calls a callable, on a CUDA stream
        monkeypatch.setattr(torch, "Stream", object)
    with pytest.raises(ValueError, match=f"`{name}`"):
        call(num_beams=4, num_beam_groups=2, **{name: value})


def test_static_cache_warns_and_keeps_output(call):
    with pytest.warns(UserWarning, match="`cache_implementation` has no effect"):
        output = call(num_beam_groups=3, cache_implementation="static")
    assert_same_output(output, call(num_beam_groups=3))


@pytest.mark.parametrize(
    "options",
    [
        {"diversity": "hamming"},
        {"diversity": 0.5},
        {"diversity": dbs_hf.HammingDiversity()},
        {"diversity_penalty": 0.5},
        {"num_beam_groups": 4},
    ],
)
def test_defaults_apply_to_kwargs_and_config(call, options):
    size = {"num_beams": 4, "num_return_sequences": 4}
    expected = call(**size, num_beam_groups=4, diversity="hamming", diversity_penalty=0.5, unique_sequences=True)
    assert_same_output(call(**size, **options), expected)
    assert_same_output(call(generation_config=hf.GenerationConfig(**size, **options)), expected)


def test_num_beams_defaults_to_num_beam_groups(call):
    assert_same_output(call(num_beam_groups=3, diversity=2), call(num_beams=3, num_beam_groups=3, diversity_penalty=2))


def test_zero_diversity_penalty_makes_groups_identical(call):
    options = {"num_beams": 3, "num_beam_groups": 3, "num_return_sequences": 3, "unique_sequences": False}
    for output in (
        call(**options, diversity_penalty=0),
        call(generation_config=hf.GenerationConfig(**options, diversity_penalty=0.0)),
    ):
        assert all(len(rows.unique(dim=0)) == 1 for rows in output.sequences.chunk(3))


def test_conflicting_diversity_penalties_raise(call):
    with pytest.raises(ValueError, match="different penalties"):
        call(num_beams=2, diversity=1.0, diversity_penalty=2.0)


def test_saved_legacy_defaults_do_not_disable_diversity():
    model = build_model("T5")
    inputs = build_inputs("T5", model)
    expected = generate_diverse(model, inputs, num_beam_groups=5)
    model.generation_config.update(num_beam_groups=1, diversity_penalty=0.0)
    assert_same_output(generate_diverse(model, inputs, num_beam_groups=None, diversity="hamming"), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"do_sample": True}, {"num_beams": 2, "num_beam_groups": 1, "diversity_penalty": 0.0}],
)
@pytest.mark.parametrize("name", ["T5", "Llama", "BLIP", "Whisper"])
def test_call_without_diversity_matches_hf(name, options):
    outputs = []
    for model in build_model(name, enabled=False), build_model(name):
        torch.manual_seed(0)
        outputs.append(model.generate(**build_inputs(name, model), max_new_tokens=5, **options).tolist())
    assert outputs[0] == outputs[1]


def test_kwargs_disable_saved_options():
    model = build_model("T5")
    inputs = build_inputs("T5", model)
    greedy, grouped = model.generate(**inputs, max_new_tokens=5), generate_diverse(model, inputs)
    model.generation_config.update(num_beams=4, num_beam_groups=2, diversity_penalty=0.5)
    output = model.generate(**inputs, max_new_tokens=5, num_beams=1, num_beam_groups=1, return_dict_in_generate=True)
    assert output.sequences.equal(greedy) and not hasattr(output, "group_ids")
    model.generation_config.stop_strings = ["a"]
    assert_same_output(generate_diverse(model, inputs, stop_strings=None), grouped)


def test_diversity_without_num_beams_raises(call):
    with pytest.raises(ValueError, match="`num_beams` is 1"):
        call(diversity="hamming")


@pytest.mark.parametrize(
    ("keywords", "given", "saved", "beams"),
    [
        ({"diversity": "auto", "num_return_sequences": 5}, {}, {}, get_auto_num_beams(5)),
        (
            {"diversity": "auto", "num_return_sequences": 5},
            {},
            {"num_beams": 6, "num_beam_groups": 1},
            get_auto_num_beams(5),
        ),
        ({"num_return_sequences": 5}, {"diversity": "auto"}, {"num_beams": 4}, get_auto_num_beams(5)),
        ({"num_return_sequences": 5}, {}, {"diversity": "auto"}, get_auto_num_beams(5)),
        ({"diversity": "auto", "num_return_sequences": 16384}, {}, {}, 16384),
        ({"diversity": "auto", "num_return_sequences": 5, "num_beams": 6}, {}, {}, 6),
        ({"diversity": "auto", "num_return_sequences": 5}, {"num_beams": 6}, {}, 6),
        ({"diversity": "auto", "num_return_sequences": 5, "num_beam_groups": 6}, {}, {}, 6),
        ({"num_return_sequences": 5}, {}, {"diversity": "auto", "num_beams": 6}, 6),
        ({"num_return_sequences": 5}, {}, {"diversity": "auto", "num_beams": 4}, get_auto_num_beams(5)),
        ({"diversity": "auto"}, {}, {"num_beams": 6}, 6),
        ({"diversity": "auto"}, {}, {}, get_auto_num_beams(1)),
        ({"diversity": "hamming", "num_return_sequences": 5}, {}, {"num_beams": 4}, 5),
    ],
)
def test_auto_resolves_num_beams_unless_caller_sets_it(keywords, given, saved, beams):
    resolved = ResolvedGenerationConfig(keywords, hf.GenerationConfig(**given), [hf.GenerationConfig(**saved)])
    assert resolved.resolve_search_options()["num_beams"] == beams


def test_max_num_beams_returns_unique_sequences():
    model = build_model("T5")
    output = generate_diverse(
        model, select_input(build_inputs("T5", model), 0), num_beams=16384, num_beam_groups=2, max_new_tokens=3
    )
    assert len(output.sequences.unique(dim=0)) == 16384


def test_positional_generation_config_matches_kwargs():
    model = build_model("T5")
    ids = build_inputs("T5", model)["input_ids"]
    options = {"num_beams": 4, "num_beam_groups": 2, "num_return_sequences": 4, "max_new_tokens": 5}
    assert model.generate(ids, hf.GenerationConfig(**options)).tolist() == model.generate(ids, **options).tolist()


def test_importing_patches_nothing():
    script = (
        "import transformers as hf; before = dict(vars(hf.GenerationMixin)), dict(vars(hf.GenerationConfig));"
        "from dbs_hf import *; assert before == (dict(vars(hf.GenerationMixin)), dict(vars(hf.GenerationConfig)))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_enable_rejects_invalid_model_and_tokenizer():
    with pytest.raises(TypeError, match="GPT2Model is not a Transformers model that can generate"):
        dbs_hf.enable(build_model("GPT-2").transformer)
    with pytest.raises(TypeError, match="`tokenizer` must be a tokenizer or a processor, but is 'gpt2'"):
        dbs_hf.enable(build_model("GPT-2"), "gpt2")


@pytest.mark.parametrize("values", [[-1.0], [float("nan")], []])
def test_invalid_penalty_values_raise(call, values):
    class InvalidDiversity(dbs_hf.DiversityLogitsProcessor):
        def penalty(self, prefix, tokens, picks):
            return values * len(tokens)

    with pytest.raises(ValueError, match=r"InvalidDiversity\.penalty"):
        call(num_beams=2, diversity=InvalidDiversity())


SAVED = {"num_beams": 5, "num_beam_groups": 3, "diversity_penalty": 2.0, "num_return_sequences": 5, "max_new_tokens": 8}


@pytest.mark.parametrize(
    "diversity", ["ngram", dbs_hf.NGramDiversity(3), dbs_hf.CumulativeDiversity(0.25), dbs_hf.EmbeddingDiversity()]
)
@pytest.mark.parametrize("name", ["T5", "GPT-NeoX", "BLIP", "LLaVA"])
def test_options_survive_save_and_load(name, diversity, tmp_path):
    model = build_model(name)
    inputs = build_inputs(name, model)
    custom_options = {"diversity": diversity, "unique_sequences": False}
    expected = model.generate(**inputs, **SAVED, **custom_options).tolist()
    assert expected != model.generate(**inputs, **SAVED).tolist()
    for option, value in (SAVED | custom_options).items():
        setattr(model.generation_config, option, value)
    model.save_pretrained(tmp_path)
    loaded = getattr(hf, type(model).__name__).from_pretrained(tmp_path)
    assert dbs_hf.enable(loaded).generate(**inputs).tolist() == expected


@pytest.mark.parametrize("custom_options", [{}, {"diversity": "ngram"}, {"diversity": {"name": "ngram", "n": 3}}])
def test_transformers_4_config_loads(custom_options, tmp_path):
    model = build_model("T5")
    inputs = build_inputs("T5", model)
    model.save_pretrained(tmp_path)
    tokens = {"decoder_start_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    stored = {"_from_model_config": True, "transformers_version": "4.41.2"} | tokens | SAVED | custom_options
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    loaded = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = model.generate(**inputs, **SAVED, **custom_options).tolist()
    assert loaded.generate(**inputs, **CALLABLE).tolist() == expected
    assert dbs_hf.enable(loaded).generate(**inputs).tolist() == expected

    earlier = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(stored | {"num_beams": 9, "diversity": "embedding"}))
    assert not hasattr(dbs_hf.enable(earlier).generation_config, "diversity")  # it was loaded from another file


@pytest.mark.parametrize(
    ("stored", "equivalent"),
    [
        ({"name": "ngram", "n": 3}, dbs_hf.NGramDiversity(3)),
        ({"name": "cumulative", "gamma": 0.25}, dbs_hf.CumulativeDiversity(0.25)),
        ({"name": "embedding"}, "embedding"),
        ({"name": "auto"}, "auto"),
        (2.0, "hamming"),
    ],
)
def test_release_0_1_0_config_loads_all_fields(stored, equivalent, tmp_path):
    model = build_model("T5")
    inputs = build_inputs("T5", model)
    model.save_pretrained(tmp_path)
    options = SAVED | {"group_schedule": "staggered", "unique_sequences": False}
    fields = options | {"diversity": stored, "decoder_start_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(fields))
    loaded = dbs_hf.enable(hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path))
    assert {name: getattr(loaded.generation_config, name) for name in fields} == fields
    assert loaded.generate(**inputs).equal(model.generate(**inputs, **options, diversity=equivalent))


def test_unserializable_diversity_raises_after_load(tmp_path):
    model = build_model("T5")
    model.generation_config.diversity = dbs_hf.EmbeddingDiversity(torch.eye(40))
    model.save_pretrained(tmp_path)
    loaded = dbs_hf.enable(hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path))
    with pytest.raises(ValueError, match=r"`diversity`.*EmbeddingDiversity\(matrix\)"):
        loaded.generate(**build_inputs("T5", model), num_beams=2)
