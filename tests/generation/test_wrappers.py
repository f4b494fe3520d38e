"""Everything that wraps a model returns the model's n-best list."""

import copy
import pickle
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import dbs_hf
from tests import tiny_checkpoints
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores, get_generated_tokens

SEARCH = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 6}


@pytest.mark.parametrize("options", [{"diversity": "ngram"}, {"num_beam_groups": 2}, {"diversity_penalty": 2}], ids=str)
def test_text_generation_pipeline_matches_generate(distilgpt2, options):
    model, tokenizer = distilgpt2
    prompts = ["The sea", "It was late in the evening"]
    rows = model.generate(**tokenizer(prompts, return_tensors="pt", padding=True), **SEARCH, **options)
    expected = tokenizer.batch_decode(rows, skip_special_tokens=True)
    at_call = hf.pipeline("text-generation", model=model, tokenizer=tokenizer)(
        prompts, batch_size=2, do_sample=False, **SEARCH, **options
    )
    configured = hf.pipeline("text-generation", model=model, tokenizer=tokenizer, **SEARCH, **options)
    at_start = configured(prompts, do_sample=False)
    for result in at_call, at_start:
        assert [row["generated_text"] for rows in result for row in rows] == expected


def test_image_text_to_text_pipeline_matches_generate(tmp_path):
    tiny_checkpoints.save_blip(tmp_path)
    pipeline = hf.pipeline("image-text-to-text", model=str(tmp_path))
    image = hf.image_utils.load_image(str(tiny_checkpoints.save_image(tmp_path / "image.png")))
    options = SEARCH | {"diversity": 2.0}
    rows = dbs_hf.enable(pipeline.model).generate(**pipeline.processor(image, "a", return_tensors="pt"), **options)
    result = pipeline(image, text="a", generate_kwargs=options, return_tensors=True)
    assert [row["generated_token_ids"].tolist() for row in result] == rows.tolist()


def test_seq2seq_trainer_predict_matches_generate(tmp_path):
    model = build_model("T5")
    inputs = build_inputs("T5", model)
    options = {"num_beams": 4, "diversity": "ngram", "diversity_penalty": 3.0, "max_length": 8}
    rows = [{name: value[i] for name, value in inputs.items()} | {"labels": torch.tensor([5, 2])} for i in range(3)]
    expected = model.generate(**inputs, **options).tolist()
    for config, keywords in (
        (None, options),
        (hf.GenerationConfig(**options, decoder_start_token_id=0, pad_token_id=0), {}),
    ):
        arguments = hf.Seq2SeqTrainingArguments(
            tmp_path, predict_with_generate=True, generation_config=config, use_cpu=True, report_to=[]
        )
        predictions = hf.Seq2SeqTrainer(model, arguments).predict(rows, **keywords).predictions
        assert predictions[:, :8].tolist() == expected


@pytest.mark.parametrize(("name", "task"), [("Llama", "CAUSAL_LM"), ("GPT-2", "CAUSAL_LM"), ("T5", "SEQ_2_SEQ_LM")])
def test_lora_applies_when_enabled_or_merged_only(name, task):
    base = build_model(name, enabled=False)
    inputs = build_inputs(name, base)
    plain = generate_diverse(build_model(name), inputs)
    config = peft.LoraConfig(task_type=task, init_lora_weights=False, fan_in_fan_out=name == "GPT-2")
    model = dbs_hf.enable(peft.get_peft_model(base, config).eval())
    output = generate_diverse(model, inputs)
    assert output.decoder == "shared"
    assert not output.sequences_scores.allclose(plain.sequences_scores)
    assert_true_scores(model, inputs, output)
    with model.disable_adapter():
        assert_same_output(generate_diverse(model, inputs), plain)
    assert_same_output(generate_diverse(model.merge_and_unload(), inputs), output)


@pytest.mark.parametrize("mode", ["mixin", "callable", "no num_beams"])
@pytest.mark.parametrize(("name", "task"), [("Llama", "CAUSAL_LM"), ("T5", "SEQ_2_SEQ_LM")])
def test_adapter_names_select_lora_per_input(name, task, mode):
    base = build_model(name, enabled=mode != "callable")
    inputs = build_inputs(name, base)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task, init_lora_weights=False), "first")
    model.add_adapter("second", peft.LoraConfig(task_type=task, init_lora_weights=False))
    # With many EOS tokens, inputs finish at different steps.
    options = {"eos_token_id": list(range(2, 40, 3)), "early_stopping": True} | {
        "mixin": {},
        "callable": {"custom_generate": dbs_hf.diverse_beam_search},
        "no num_beams": {"num_beams": None, "num_return_sequences": 5},
    }[mode]
    names = ["second", "__base__", "first"]
    output = generate_diverse(model.eval(), inputs, adapter_names=names, **options)
    assert not any(module._forward_pre_hooks for module in model.modules())
    for index, adapter in enumerate(names):
        with model.disable_adapter() if adapter == "__base__" else nullcontext(model.set_adapter(adapter)):
            expected = generate_diverse(model, inputs, **options)
        rows = slice(5 * index, 5 * index + 5)
        assert get_generated_tokens(output)[rows] == get_generated_tokens(expected)[rows]
        torch.testing.assert_close(output.sequences_scores[rows], expected.sequences_scores[rows], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.parametrize(("name", "task"), [("Llama", "CAUSAL_LM"), ("BART", "SEQ_2_SEQ_LM")])
def test_prompt_tuning_matches_hf_beam_search(name, task, method):
    model = dbs_hf.enable(
        peft.get_peft_model(build_model(name, enabled=False), method(task_type=task, num_virtual_tokens=3)).eval()
    )
    inputs = build_inputs(name, model)
    options = {"num_beam_groups": 1, "min_new_tokens": 8, "output_scores": True}
    output, expected = (
        generate_diverse(model, inputs, diversity="hamming", **options),
        generate_diverse(model, inputs, **options),
    )
    assert get_generated_tokens(output) == get_generated_tokens(expected)
    torch.testing.assert_close(output.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=0)


def test_offloaded_layers_keep_output(tmp_path):
    model = build_model("Llama")
    inputs = build_inputs("Llama", model)
    model.save_pretrained(tmp_path)
    cpu_map = dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    for device_map in "cpu", cpu_map | {"model.layers.1": "disk"}:
        loaded = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path, device_map=device_map, offload_folder=tmp_path / "disk"
        )
        for diversity in "hamming", "embedding":
            assert_same_output(
                generate_diverse(dbs_hf.enable(loaded), inputs, diversity=diversity),
                generate_diverse(model, inputs, diversity=diversity),
            )


@pytest.mark.parametrize(("name", "decoder"), [("Llama", "shared"), ("BLOOM", "general")])
def test_compiled_forward_keeps_output(name, decoder):
    model = build_model(name)
    inputs = build_inputs(name, model)
    expected = generate_diverse(model, inputs, max_new_tokens=3)
    assert_same_output(
        generate_diverse(dbs_hf.enable(torch.compile(model, backend="eager")), inputs, max_new_tokens=3), expected
    )
    model.forward = torch.compile(model.forward, backend="eager")
    output = generate_diverse(model, inputs, max_new_tokens=3)
    assert output.decoder == decoder
    assert_same_output(output, expected)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)
@pytest.mark.parametrize("name", ["T5", "Llama", "BLIP", "Whisper"])
def test_copies_stay_enabled(name, clone):
    model = build_model(name)
    inputs = build_inputs(name, model)
    output = generate_diverse(model, inputs)
    assert_same_output(generate_diverse(clone(model), inputs), clone(output))
    assert clone(output).decoder == "shared"


@pytest.mark.parametrize("mixin_first", [True, False])
def test_mixin_subclass_matches_enabled_model(mixin_first):
    bases = (dbs_hf.DiverseBeamSearchMixin, hf.LlamaForCausalLM)
    expected = build_model("Llama")
    model = type("Own", bases if mixin_first else bases[::-1], {})(expected.config).eval()
    model.load_state_dict(expected.state_dict())
    inputs = build_inputs("Llama", model)
    assert_same_output(generate_diverse(model, inputs), generate_diverse(expected, inputs))


@pytest.fixture(scope="module")
def whisper():
    """whisper-tiny, its processor, and two waveforms."""
    time = np.arange(32000) / 16000
    waveforms = [(np.sin(time * pitch * (1 + time)) * np.sin(time * 9)).astype(np.float32) for pitch in (900, 2500)]
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    return dbs_hf.enable(model), hf.AutoProcessor.from_pretrained("openai/whisper-tiny"), waveforms


def test_whisper_returns_nbest_from_one_search(whisper):
    model, processor, waveforms = whisper
    inputs = dict(processor(waveforms, sampling_rate=16000, return_tensors="pt"))
    options = SEARCH | {"num_beam_groups": 2, "language": "fr", "task": "translate"}
    encoded = []
    with model.model.encoder.register_forward_hook(lambda module, args, output: encoded.append(len(output[0]))):
        output = generate_diverse(model, inputs, **options)
    assert encoded == [2]
    prompt = ["<|startoftranscript|>", "<|fr|>", "<|translate|>", "<|notimestamps|>"]
    assert {tuple(processor.tokenizer.convert_ids_to_tokens(row[:4])) for row in output.sequences.tolist()} == {
        tuple(prompt)
    }
    assert [len(rows.unique(dim=0)) for rows in output.sequences.chunk(2)] == [4, 4]
    assert_true_scores(model, inputs, output, tolerance=1e-3)
    assert model.generate(**inputs, **options).equal(output.sequences[:, 4:])


def test_asr_pipeline_matches_generate(whisper):
    model, processor, waveforms = whisper
    options = {"num_beams": 4, "diversity": 1.0, "max_new_tokens": 6, "language": "en"}
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    result = hf.pipeline("automatic-speech-recognition", model=model, **parts)(waveforms[0], generate_kwargs=options)
    tokens = model.generate(**processor(waveforms[0], sampling_rate=16000, return_tensors="pt"), **options)
    assert result["text"] == processor.batch_decode(tokens, skip_special_tokens=True)[0]


@pytest.mark.parametrize(
    "search",
    [{"num_beams": 4, "diversity": 1.0}, {"num_beams": None, "diversity": "auto"}],
    ids=["hamming", "auto"],
)
def test_asr_pipeline_returns_nbest_per_input(whisper, search):
    model, processor, waveforms = whisper
    options = search | {"num_return_sequences": 3, "max_new_tokens": 4, "language": "en"}
    rows = model.generate(**processor(waveforms, sampling_rate=16000, return_tensors="pt"), **options)
    texts = [{"text": text} for text in processor.batch_decode(rows, skip_special_tokens=True)]
    assert texts[:3] != texts[3:]
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    pipeline = hf.pipeline("automatic-speech-recognition", model=model, **parts)
    assert pipeline(waveforms[1], generate_kwargs=options) == texts[3:]
    assert pipeline(waveforms, batch_size=2, generate_kwargs=options) == [texts[:3], texts[3:]]


def test_asr_pipeline_rejects_nbest_for_chunked_audio(whisper):
    model, processor, waveforms = whisper
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    pipeline = hf.pipeline("automatic-speech-recognition", model=model, chunk_length_s=1, **parts)
    with pytest.raises(ValueError, match=r"`num_return_sequences` \(4\).*`chunk_length_s`"):
        pipeline(waveforms[0], generate_kwargs=SEARCH | {"diversity": 1.0, "language": "en"})


@pytest.mark.parametrize("search", [{}, {"diversity": "auto", "num_beam_groups": None, "num_return_sequences": 2}])
@pytest.mark.parametrize("batch_indices", [[0], [0, 1, 2], [0, 0]])
def test_whisper_custom_generate_infers_batch_size_from_mask(batch_indices, search):
    model, enabled = build_model("Whisper", enabled=False), build_model("Whisper")
    features = build_inputs("Whisper", model)["input_features"][batch_indices]
    inputs = {"input_features": features, "attention_mask": torch.ones(len(batch_indices), 20, dtype=torch.int64)}
    for options in search, search | {"num_return_sequences": 1}:
        output = generate_diverse(model, inputs, **options, custom_generate=dbs_hf.diverse_beam_search)
        assert output.sequences.tolist() == generate_diverse(enabled, inputs, **options).sequences.tolist()


def test_custom_generate_rejects_nbest_in_unpatched_asr_pipeline():
    """It takes a new process, in which no speech model has been enabled."""
    script = """if True:
        import numpy, pytest, transformers, dbs_hf
        pipeline = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
        options = dict(custom_generate=dbs_hf.diverse_beam_search, diversity=1.0, num_return_sequences=2, language="en")
        with pytest.raises(ValueError, match="`num_return_sequences` .2. must be 1.*`dbs_hf.enable"):
            pipeline(numpy.zeros(16000, "float32"), generate_kwargs=options)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_whisper_long_form_uses_best_hypothesis_per_segment(whisper):
    model, processor, waveforms = whisper
    long = np.tile(waveforms[0], 17)
    inputs = processor(long, sampling_rate=16000, return_tensors="pt", truncation=False, return_attention_mask=True)
    options = {
        "num_beams": 2,
        "max_new_tokens": 5,
        "language": "en",
        "return_timestamps": True,
        "early_stopping": "never",
    }
    options |= {"no_speech_threshold": 0.99, "logprob_threshold": -9.0, "temperature": (0.0, 0.5)}
    expected = model.generate(**inputs, **options)
    output = model.generate(**inputs, **options, num_beam_groups=1, diversity="hamming")
    assert output["sequences"].equal(expected["sequences"]) if isinstance(expected, dict) else output.equal(expected)
    with pytest.raises(ValueError, match=r"`num_return_sequences`.*longer than one 30-second segment"):
        model.generate(**inputs, num_beams=2, diversity="hamming", num_return_sequences=2, return_timestamps=True)
