"""`enable(model, plain_beams=True)`, against Transformers' own beam search on a model that is not enabled."""

import copy
import logging
import pickle

import peft
import pytest
import torch
import transformers as hf

import dbs_hf
from dbs_hf import compat
from tests.architectures import EOS_TOKEN_ID, build_inputs, build_model

SEARCH = {"num_beams": 4, "num_return_sequences": 3, "max_new_tokens": 10}
SCORED = {"return_dict_in_generate": True, "output_scores": True}
#: With many EOS tokens, rows end at many lengths and the stopping rule matters.
MANY_EOS = {"eos_token_id": list(range(2, 40, 5))}


def generate_both(name, **options):
    """Return the outputs of the enabled model and of Transformers."""
    outputs = []
    for model in dbs_hf.enable(build_model(name), plain_beams=True), build_model(name, enabled=False):
        torch.manual_seed(0)
        outputs.append(model.generate(**build_inputs(name, model), **SEARCH | copy.deepcopy(options)))
    return outputs


def assert_matches_hf(output, expected):
    assert output.decoder in ("shared", "general")
    assert output.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(output.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("name", ["T5", "Llama"])
def test_early_stopping_modes_match_hf(name, early_stopping, length_penalty):
    assert_matches_hf(
        *generate_both(name, **SCORED, **MANY_EOS, early_stopping=early_stopping, length_penalty=length_penalty)
    )


@pytest.mark.parametrize("max_new_tokens", [4, 5, 6])
def test_nbest_filled_at_last_step_accepts_better_unfinished_beams(max_new_tokens):
    options = {"num_beams": 5, "eos_token_id": [2, 7, 9, 19, 29, 37, 38], "min_new_tokens": 1, "early_stopping": True}
    options |= {"length_penalty": 3.0, "repetition_penalty": 1.7, "max_new_tokens": max_new_tokens}
    assert_matches_hf(*generate_both("BART", **SCORED, **options))


@pytest.mark.parametrize("name", ["BART", "GPT-2", "BLIP", "BLIP-2, OPT", "Idefics3", "Qwen2-VL", "Mamba", "Whisper"])
def test_architectures_match_hf(name):
    options = {"num_return_sequences": 1} if name == "Whisper" else {}
    assert_matches_hf(*generate_both(name, **SCORED, **options))
    output, expected = generate_both(name, **options)
    assert output.equal(expected)


class ByPosition(hf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores - (torch.arange(scores.shape[1]) + input_ids.shape[1]) % 3


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
        {"forced_eos_token_id": EOS_TOKEN_ID, "bad_words_ids": [[9, 9]], "renormalize_logits": True},
        {"prefix_allowed_tokens_fn": lambda index, input_ids: [EOS_TOKEN_ID, *range(5 * index + 3, 5 * index + 12)]},
        {"logits_processor": [ByPosition()]},
        {"pad_token_id": 1},
        {"num_beams": 30, "num_return_sequences": 30},
        {"use_cache": False},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize("name", ["BART", "Llama"])
def test_options_match_hf(name, options):
    assert_matches_hf(*generate_both(name, **SCORED | MANY_EOS | options))


@pytest.mark.parametrize("method", ["adapter_names", peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_peft_models_match_hf(method):
    base = build_model("Llama", enabled=False)
    options = build_inputs("Llama", base) | SEARCH | SCORED | MANY_EOS
    if method == "adapter_names":
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        options["adapter_names"] = ["default", "__base__", "default"]
    else:
        config = method(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(base, config).eval()
    expected = model.generate(**options)
    assert_matches_hf(dbs_hf.enable(model, plain_beams=True).generate(**options), expected)


def test_transition_scores_match_hf():
    model = build_model("T5")
    actual, expected = (
        model.compute_transition_scores(o.sequences, o.scores, o.beam_indices) for o in generate_both("T5", **SCORED)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


class AfterNine(hf.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] == 9


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"stopping_criteria": [AfterNine()]},
        {"output_hidden_states": True},
        {"cache_implementation": "static"},
        {"length_penalty": 51.0},
        {"watermarking_config": hf.SynthIDTextWatermarkingConfig(2, [1, 2])},
        {compat.CACHE_NAMES[0]: hf.DynamicCache()},
    ],
    ids=lambda options: "+".join(options),
)
def test_unsupported_option_falls_back_to_hf(options, caplog):
    with caplog.at_level(logging.INFO, "dbs_hf"):
        output, expected = generate_both("Llama", **SCORED, **options)
    assert type(output) is type(expected)
    assert output.sequences.equal(expected.sequences) and output.sequences_scores.equal(expected.sequences_scores)
    assert f"`{next(iter(options))}`" in caplog.text


@pytest.mark.parametrize(("name", "options"), [("Whisper", {}), ("T5", {"num_beams": 1, "num_return_sequences": 1})])
def test_whisper_nbest_and_greedy_decoding_fall_back_to_hf(name, options):
    output, expected = generate_both(name, **SCORED, **options)
    assert type(output) is type(expected) and output.sequences.equal(expected.sequences)


def test_plain_beams_uses_saved_num_beams_and_survives_pickling():
    model = dbs_hf.enable(build_model("T5"), plain_beams=True)
    model.generation_config.update(**SEARCH, **SCORED)
    inputs = build_inputs("T5", model)
    assert_matches_hf(pickle.loads(pickle.dumps(model)).generate(**inputs), dbs_hf.enable(model).generate(**inputs))
    assert not hasattr(model.generate(**inputs), "decoder")


@pytest.mark.parametrize("options", [{}, {"stop_strings": [".", " the"]}, {"early_stopping": True}], ids=str)
@pytest.mark.parametrize("checkpoint", ["t5_small", "distilgpt2"])
def test_real_checkpoints_match_hf_including_duplicate_texts(checkpoint, options, request):
    model, tokenizer = request.getfixturevalue(checkpoint)
    inputs = tokenizer(["translate English to French: OK", "The sea was"], return_tensors="pt", padding=True)
    options = SCORED | options | {"num_beams": 8, "num_return_sequences": 8, "max_new_tokens": 10}
    expected = model.generate(**inputs, **options, tokenizer=tokenizer)
    assert_matches_hf(dbs_hf.enable(copy.copy(model), tokenizer, True).generate(**inputs, **options), expected)
