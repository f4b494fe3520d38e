"""Models whose `generate`, state or outputs differ from the usual: SeamlessM4T, RAG, GLM-Image, Gemma 3n, Whisper."""

import copy

import pytest
import torch
import transformers as hf

import dbs_hf
from tests.architectures import BART, LLAMA, PLAIN, TOKENS, VOCAB_SIZE, build_inputs, build_model, generate_diverse

GROUPS = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 5.0, "num_return_sequences": 4}
INPUTS = {"input_ids": torch.tensor([[5, 6, 7], [8, 9, 10]]), "attention_mask": torch.ones(2, 3, dtype=torch.int64)}


def randomize_weights(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(0, 0.2) if weight.ndim > 1 else weight.data.fill_(1)
    return model.eval()


@pytest.fixture(scope="module", params=["SeamlessM4T", "SeamlessM4Tv2"])
def seamless(request):
    """The whole model, and a text-to-text model with the same weights."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    stacks = ("encoder", "decoder", "t2u_encoder", "t2u_decoder")
    config = getattr(hf, f"{request.param}Config")(
        **TOKENS,
        **{f"{stack}_{name}": size for stack in stacks for name, size in sizes.items()},
        **dict.fromkeys(["t2u_variance_predictor_embed_dim", "t2u_variance_predictor_hidden_dim", "hidden_size"], 16),
        **dict.fromkeys(["unit_embed_dim", "lang_embed_dim", "spkr_embed_dim", "upsample_initial_channel"], 4),
        **dict.fromkeys(["t2u_vocab_size", "unit_hifi_gan_vocab_size", "char_vocab_size"], 20),
        speech_encoder_layers=1,
        speech_encoder_attention_heads=2,
        speech_encoder_intermediate_size=16,
        upsample_rates=[2],
        upsample_kernel_sizes=[4],
        vocoder_offset=0,
        t2u_max_new_tokens=3,
    )
    model = randomize_weights(getattr(hf, f"{request.param}Model")(config))
    for name in "text_decoder_lang_to_code_id", "t2u_lang_code_to_id", "vocoder_lang_code_to_id":
        setattr(model.generation_config, name, {"fra": 4})
    model.generation_config.update(max_new_tokens=3)
    model.generation_config.id_to_text = dict.fromkeys(map(str, range(VOCAB_SIZE)), "a")
    model.generation_config.char_to_id = {"a": 5}
    text_model = getattr(hf, f"{request.param}ForTextToText")(config).eval()
    text_model.load_state_dict(model.state_dict(), strict=False)
    text_model.generation_config = copy.deepcopy(model.generation_config)
    return dbs_hf.enable(model), dbs_hf.enable(text_model)


@pytest.mark.parametrize("prefix", ["", "text_"])
def test_seamless_text_stage_runs_the_search(seamless, prefix):
    model, text_model = seamless
    expected = text_model.generate(**INPUTS, tgt_lang="fra", **GROUPS)
    options = {prefix + name: value for name, value in GROUPS.items()} | {"tgt_lang": "fra"}
    output = model.generate(**INPUTS, **options, generate_speech=False)
    assert output.sequences.equal(expected) and set(output.group_ids.tolist()) >= {0, 1}

    options |= {"speech_max_new_tokens": 3, "return_intermediate_token_ids": True}
    speech = model.generate(**INPUTS, **options)
    spoken = expected if model.config.model_type.endswith("v2") else expected[::4]  # version 1 speaks only the best
    assert speech.sequences.equal(spoken) and len(speech.waveform) == len(spoken)


def test_seamless_text_stage_follows_a_trie(seamless):
    options = {"tgt_lang": "fra", "generate_speech": False, "text_allowed_sequences": dbs_hf.Trie([[9, 8, 2]])}
    assert seamless[0].generate(**INPUTS, **options).sequences[:, -3:].tolist() == [[9, 8, 2]] * 2


def test_rag_is_rejected_by_name_and_keeps_plain_beam_search():
    config = hf.RagConfig.from_question_encoder_generator_configs(
        hf.DPRConfig(**PLAIN), hf.BartConfig(**BART), n_docs=2
    )
    model = randomize_weights(hf.RagTokenForGeneration(config))
    inputs = {f"context_{name}": value for name, value in INPUTS.items()} | {"doc_scores": torch.ones(1, 2)}
    inputs |= {"num_beams": 2, "max_length": 4, "decoder_start_token_id": 1}
    expected = model.generate(**inputs)
    assert dbs_hf.enable(model, plain_beams=True).generate(**inputs).equal(expected)
    with pytest.raises(ValueError, match="RagTokenForGeneration has its own decoding loop"):
        model.generate(**inputs, num_beam_groups=2)


@pytest.mark.parametrize("name", ["RecurrentGemma", "Llama"])
def test_plain_beams_accepts_inputs_embeds(name):
    model = build_model(name, enabled=False)
    options = {"inputs_embeds": model.get_input_embeddings()(INPUTS["input_ids"]), "num_beams": 2, "max_new_tokens": 3}
    expected = copy.deepcopy(model).generate(**options)
    assert dbs_hf.enable(model, plain_beams=True).generate(**options).equal(expected)


def test_glm_image_positions_follow_the_beams():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = hf.GlmImageConfig(
        text_config=LLAMA | {"vision_vocab_size": 30, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "image_size": 16},
        vq_config={"embed_dim": 16, "num_embeddings": 8, "latent_channels": 16},
        image_token_id=39,
        image_start_token_id=38,
        image_end_token_id=37,
    )
    model = randomize_weights(hf.GlmImageForConditionalGeneration(config))
    inputs = INPUTS | {
        "input_ids": torch.tensor([[5, 6, 38], [8, 9, 38]]),
        "image_grid_thw": torch.tensor([[1, 2, 3], [1, 3, 2]]),
        "images_per_sample": torch.tensor([1, 1]),
    }
    options = {"max_new_tokens": 5, "num_beams": 3, "return_dict_in_generate": True, "output_scores": True}
    expected = [model.generate(**{k: v[index, None] for k, v in inputs.items()}, **options) for index in range(2)]
    output = dbs_hf.enable(model, plain_beams=True).generate(**inputs, **options)
    assert output.sequences.tolist() == [each.sequences[0].tolist() for each in expected]
    torch.testing.assert_close(output.sequences_scores, torch.cat([each.sequences_scores for each in expected]))
    diverse = generate_diverse(model, inputs, max_new_tokens=5)
    for index, scores in enumerate(diverse.sequences_scores.chunk(2)):
        single = generate_diverse(model, {k: v[index, None] for k, v in inputs.items()}, max_new_tokens=5)
        torch.testing.assert_close(scores, single.sequences_scores)


@pytest.mark.parametrize("name", ["Gemma 3n", "Llama"])
def test_hidden_states_are_expanded_along_their_batch_axis(name):
    model = build_model(name)
    options = {"num_beams": 2, "max_new_tokens": 2, "output_hidden_states": True, "return_dict_in_generate": True}
    expected = model.generate(**INPUTS, **options).hidden_states
    actual = model.generate(**INPUTS, **options, custom_generate=dbs_hf.diverse_beam_search).hidden_states
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [1, 2])
def test_identical_whisper_inputs_get_separate_lists_without_enable(count):
    model = build_model("Whisper", enabled=False)
    inputs = {"input_features": build_inputs("Whisper", model)["input_features"][[0, 0]]}
    output = generate_diverse(model, inputs, num_return_sequences=count, custom_generate=dbs_hf.diverse_beam_search)
    assert output.sequences[:count].equal(output.sequences[count:])
    assert output.sequences.equal(
        generate_diverse(build_model("Whisper"), inputs, num_return_sequences=count).sequences
    )


def test_whisper_list_keeps_its_prompt_with_force_unique_generate_call():
    model = build_model("Whisper")
    inputs = build_inputs("Whisper", model)
    sequences = generate_diverse(model, inputs, force_unique_generate_call=True, return_dict_in_generate=False)
    assert sequences.equal(generate_diverse(model, inputs).sequences)
