"""`diversity="auto"` with `num_return_sequences` and no `num_beams`, through every entry point."""

import pytest
import torch
import transformers as hf

import dbs_hf
from dbs_hf.search.coverage import get_auto_num_beams
from tests.architectures import assert_same_output, build_inputs, build_model
from tests.teacher_forcing import assert_true_scores, get_generated_tokens, select_input

COMMON = {"max_new_tokens": 6, "return_dict_in_generate": True}
AUTO = COMMON | {"diversity": "auto", "num_return_sequences": 3}
NUM_BEAMS = get_auto_num_beams(3)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["T5", "BART", "Llama", "BLOOM", "BLIP", "LLaVA", "Whisper"])
def test_auto_selects_from_full_beam_in_score_order(name, count):
    model = build_model(name)
    inputs, num_beams = build_inputs(name, model), get_auto_num_beams(count)
    output = model.generate(**inputs, **AUTO | {"num_return_sequences": count})
    wide = get_generated_tokens(
        model.generate(**inputs, **AUTO | {"num_beams": num_beams, "num_return_sequences": num_beams})
    )
    rows = get_generated_tokens(output)
    assert len(rows) == 3 * count
    for index in range(3):
        ranks = [wide[index * num_beams :][:num_beams].index(row) for row in rows[index * count :][:count]]
        assert ranks == sorted(set(ranks))
        assert count > 1 or ranks == [0]
    if name != "BART":  # which forces its last token
        assert_true_scores(model, inputs, output)


def test_num_return_sequences_defaults_to_one():
    model = build_model("T5")
    inputs = build_inputs("T5", model)
    expected = model.generate(**inputs, **AUTO | {"num_return_sequences": 1})
    assert_same_output(model.generate(**inputs, **COMMON, diversity="auto"), expected)
    callable_only = {"diversity": "auto", "custom_generate": dbs_hf.diverse_beam_search}
    assert_same_output(build_model("T5", enabled=False).generate(**inputs, **COMMON, **callable_only), expected)


@pytest.mark.parametrize("name", ["T5", "Llama"])
def test_batched_output_equals_unbatched_output(name):
    model = build_model(name)
    inputs = build_inputs(name, model)
    alone = [
        row
        for index in range(3)
        for _, row in get_generated_tokens(model.generate(**select_input(inputs, index), **AUTO))
    ]
    assert [row for _, row in get_generated_tokens(model.generate(**inputs, **AUTO))] == alone


@pytest.mark.parametrize("stored_beams", [None, 2, 4])
@pytest.mark.parametrize("name", ["T5", "BLIP", "Whisper"])
def test_auto_overrides_saved_num_beams(name, stored_beams):
    model = build_model(name)
    inputs = build_inputs(name, model)
    expected = model.generate(**inputs, **AUTO, num_beams=NUM_BEAMS)
    model.generation_config.num_beams = stored_beams
    config = hf.GenerationConfig()
    vars(config).update(AUTO)  # the constructor rejects several sequences without beams
    assert_same_output(model.generate(**inputs, **AUTO), expected)
    assert_same_output(model.generate(**inputs, generation_config=config), expected)


def test_auto_loads_from_saved_config(tmp_path):
    model = build_model("T5")
    inputs = build_inputs("T5", model)
    expected = model.generate(**inputs, **AUTO, num_beams=NUM_BEAMS)
    model.generation_config.diversity = "auto"
    model.save_pretrained(tmp_path)
    loaded = dbs_hf.enable(hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path))
    assert_same_output(loaded.generate(**inputs, **COMMON, num_return_sequences=3), expected)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("beams", [3, 4, 9])
def test_explicit_num_beams_is_kept_when_equal_to_saved_value(enabled, beams):
    model = build_model("T5", enabled=enabled)
    model.generation_config.num_beams = 4
    inputs, options = build_inputs("T5", model), AUTO | {"num_beams": beams, "output_scores": True}
    output = model.generate(**inputs, **options, custom_generate=None if enabled else dbs_hf.diverse_beam_search)
    assert len(output.scores[0]) == 3 * beams
    assert_same_output(output, build_model("T5").generate(**inputs, **options))


@pytest.mark.parametrize("name", ["T5", "Llama"])
def test_scores_and_traces_match_selected_sequences(name):
    model = build_model(name)
    inputs = build_inputs(name, model)
    output = model.generate(**inputs, **AUTO, output_scores=True, output_trace=True, length_penalty=0.0)
    assert_same_output(output, model.generate(**inputs, **AUTO, length_penalty=0.0))
    assert len(output.scores[0]) == 3 * NUM_BEAMS
    steps = model.compute_transition_scores(output.sequences, output.scores, output.beam_indices)
    torch.testing.assert_close(steps.sum(1), output.sequences_scores)
    traced = [list(result.tokens) for trace in output.traces for result in trace.results]
    assert traced == [row for _, row in get_generated_tokens(output)]


def test_text_generation_pipeline_matches_generate(distilgpt2):
    model, tokenizer = distilgpt2
    options = {"diversity": "auto", "num_return_sequences": 3, "max_new_tokens": 4, "do_sample": False}
    rows = model.generate(**tokenizer("The sea", return_tensors="pt"), **options, num_beams=NUM_BEAMS)
    results = hf.pipeline("text-generation", model=model, tokenizer=tokenizer)("The sea", **options)
    assert [result["generated_text"] for result in results] == tokenizer.batch_decode(rows, skip_special_tokens=True)
