"""The other forms of input, and the optional outputs."""

import copy

import pytest
import torch
import transformers as hf

import dbs_hf
from dbs_hf import compat
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse
from tests.teacher_forcing import assert_true_scores, get_generated_tokens, select_input

CACHE = compat.CACHE_NAMES[0]
ENTRY_POINTS = pytest.mark.parametrize(
    "mode", [{}, {"custom_generate": dbs_hf.diverse_beam_search}], ids=["mixin", "callable"]
)


@ENTRY_POINTS
@pytest.mark.parametrize("name", ["T5", "Llama", "GPT-2", "OPT"])
def test_inputs_embeds_match_input_ids(name, mode):
    model = build_model(name, enabled=not mode)
    inputs = build_inputs(name, model)
    expected = generate_diverse(model, inputs, **mode)
    embeddings = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    output = generate_diverse(model, inputs, inputs_embeds=embeddings, **mode)
    assert [tokens for _, tokens in get_generated_tokens(output)] == [
        tokens for _, tokens in get_generated_tokens(expected)
    ]
    torch.testing.assert_close(output.sequences_scores, expected.sequences_scores)


@pytest.mark.parametrize("length", [3, 30])
@pytest.mark.parametrize("name", ["T5", "BART", "Marian", "ViT-GPT2", "LongT5"])
def test_decoder_input_ids_prefix_the_output(name, length):
    model = build_model(name)
    inputs = build_inputs(name, model)
    prompt = torch.randint(3, 38, (3, length), generator=torch.Generator().manual_seed(0))
    output = generate_diverse(model, inputs, decoder_input_ids=prompt, group_schedule="staggered")
    assert output.sequences[::5, 1 : length + 1].equal(prompt)
    assert_true_scores(model, inputs, output)


def test_blip_text_prompt_prefixes_the_output():
    model = build_model("BLIP")
    inputs = build_inputs("BLIP", model)
    output = generate_diverse(model, inputs, input_ids=torch.tensor([[1, 5, 6, 2], [1, 7, 8, 2], [1, 9, 9, 2]]))
    assert output.sequences[::5, 1].tolist() == [5, 7, 9]
    assert_true_scores(model, inputs, output)


@pytest.mark.parametrize("name", ["T5", "LongT5"])
def test_encoder_outputs_are_reusable(name):
    model = build_model(name)
    inputs = build_inputs(name, model)
    given = {"encoder_outputs": model.get_encoder()(**inputs), "attention_mask": inputs["attention_mask"]}
    for _ in range(2):
        assert_same_output(generate_diverse(model, given), generate_diverse(model, inputs))
    given["encoder_outputs"] = given["encoder_outputs"].to_tuple()
    assert_same_output(generate_diverse(model, given), generate_diverse(model, inputs))


@pytest.mark.parametrize("name", ["Llama", "OPT"])
def test_empty_cache_is_not_mutated(name):
    model, cache = build_model(name), hf.DynamicCache()
    inputs = build_inputs(name, model)
    assert_same_output(generate_diverse(model, inputs, **{CACHE: cache}), generate_diverse(model, inputs))
    assert cache.get_seq_length() == 0


@ENTRY_POINTS
@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.parametrize("name", ["Llama", "GPT-NeoX"])
def test_prefilled_cache_is_used_and_not_mutated(name, copies, mode):
    model = build_model(name, enabled=not mode)
    inputs = build_inputs(name, model)
    start = {key: value[:, :4].repeat_interleave(copies, 0) for key, value in inputs.items()}
    cache = hf.DynamicCache(config=model.config)
    with torch.no_grad():
        model(**start, position_ids=(start["attention_mask"].cumsum(1) - 1).clamp(min=0), **{CACHE: cache})
    before = copy.deepcopy(cache)
    assert_same_output(
        generate_diverse(model, inputs, **{CACHE: cache}, **mode), generate_diverse(model, inputs, **mode)
    )
    assert cache.layers[0].keys.equal(before.layers[0].keys)
    cache.layers[0].values.zero_()
    assert (
        generate_diverse(model, inputs, **{CACHE: cache}, **mode).sequences.tolist()
        != generate_diverse(model, inputs, **mode).sequences.tolist()
    )


@pytest.mark.parametrize("options", [{"use_cache": False}, {"prefill_chunk_size": 4}], ids=str)
@pytest.mark.parametrize("name", ["Llama", "GPT-2", "BLOOM"])
def test_cache_options_change_no_result(name, options):
    model = build_model(name)
    inputs = build_inputs(name, model)
    assert_same_output(generate_diverse(model, inputs, **options), generate_diverse(model, inputs))


@pytest.mark.parametrize("name", ["T5", "BLIP", "Idefics3", "Qwen2-VL", "Whisper", "Mamba"])
def test_use_cache_false_matches_cached_output(name):
    model = build_model(name)
    inputs = build_inputs(name, model)
    assert_same_output(generate_diverse(model, inputs, use_cache=False), generate_diverse(model, inputs))


@pytest.mark.parametrize("length", [6, 30])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.15), (torch.float16, 0.02), (torch.float64, 1e-5)])
@pytest.mark.parametrize("name", ["T5", "Llama", "GPT-NeoX"])
def test_scores_are_float32_for_any_model_dtype(name, dtype, tolerance, length):
    model = build_model(name).to(dtype)
    inputs = build_inputs(name, model, length)
    output = generate_diverse(model, inputs, output_scores=True)
    assert output.scores[0].dtype == output.sequences_scores.dtype == torch.float32
    assert_true_scores(model, inputs, output, tolerance)


@pytest.mark.parametrize("name", ["T5", "Llama", "Gemma 3"])
def test_transition_scores_sum_to_sequence_scores(name):
    model = build_model(name)
    inputs = build_inputs(name, model)
    options = {"eos_token_id": list(range(2, 40, 2)), "length_penalty": 0.0, "diversity": 0.1}
    output = generate_diverse(model, inputs, output_scores=True, output_logits=True, **options)
    assert (output.beam_indices == -1).any()
    assert_true_scores(model, inputs, output, length_penalty=0)
    for steps, normalise in (output.scores, False), (output.logits, True):
        transitions = model.compute_transition_scores(output.sequences, steps, output.beam_indices, normalise)
        torch.testing.assert_close(transitions.sum(1), output.sequences_scores)


@pytest.mark.parametrize("name", ["BART", "Llama"])
def test_attentions_and_hidden_states_follow_beam_indices(name):
    model = build_model(name, attn_implementation="eager")
    inputs = build_inputs(name, model)
    output_options = {"output_attentions": True, "output_hidden_states": True}
    output = generate_diverse(model, inputs, **output_options)
    assert_same_output(output, generate_diverse(model, inputs))
    assert generate_diverse(model, inputs).decoder == "shared"  # the hooks that Transformers leaves behind do not count

    side = "decoder_" if name == "BART" else ""
    for row in range(5, 10):  # the input with no padding
        forced = model(**select_input(inputs, 1) | {f"{side}input_ids": output.sequences[row, None]}, **output_options)
        prompt, tokens = get_generated_tokens(output)[row]
        step = len(tokens) - 1
        row_index, position = output.beam_indices[row, step], len(prompt) + step - 1
        torch.testing.assert_close(
            output[f"{side}hidden_states"][step][-1][row_index, -1], forced[f"{side}hidden_states"][-1][0, position]
        )
        torch.testing.assert_close(
            output[f"{side}attentions"][step][1][row_index, :, -1],
            forced[f"{side}attentions"][1][0, :, position, : position + 1],
        )
        if side:
            torch.testing.assert_close(
                output.cross_attentions[step][0][row_index, :, -1], forced.cross_attentions[0][0, :, position]
            )
            torch.testing.assert_close(output.encoder_hidden_states[-1][1], forced.encoder_hidden_states[-1][0])


def test_exceeding_max_positions_raises():
    model = build_model("GPT-2", n_positions=8)
    with pytest.raises(ValueError, match="the model's 8 positions"):
        generate_diverse(model, build_inputs("GPT-2", model), min_new_tokens=8)
