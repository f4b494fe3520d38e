"""Calls that name the Hub's remote code, and models whose `generate` other code has wrapped."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers as hf

import dbs_hf
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse

HUB = {"custom_generate": "transformers-community/group-beam-search"}


@pytest.fixture(autouse=True)
def no_remote_code(monkeypatch):
    monkeypatch.setattr(hf.GenerationMixin, "load_custom_generate", lambda self, name, **kwargs: lambda **kwargs: name)


@pytest.mark.parametrize("trust", [{}, {"trust_remote_code": True}, {"trust_remote_code": False}], ids=str)
@pytest.mark.parametrize("name", ["T5", "Llama", "BLIP", "Whisper"])
def test_hub_name_runs_local_search(name, trust):
    model = build_model(name)
    inputs = build_inputs(name, model)
    assert_same_output(generate_diverse(model, inputs, **HUB, **trust), generate_diverse(model, inputs))
    assert model.generate(**inputs, max_new_tokens=3, **HUB, **trust).equal(model.generate(**inputs, max_new_tokens=3))


def test_other_custom_generate_is_forwarded_to_hf():
    model = build_model("T5")
    assert generate_diverse(model, build_inputs("T5", model), custom_generate="someone/else") == "someone/else"


def build_wrapped_model(name, binding="bound", **defaults):
    """Wrap `generate` so that it fills in `defaults`, and then enable the model."""
    model = build_model(name, enabled=False)
    original = model.generate if binding == "bound" else lambda *a, **k: type(model).generate(model, *a, **k)
    model.generate = lambda *args, **kwargs: original(*args, **defaults | kwargs)
    return dbs_hf.enable(dbs_hf.enable(model))


@pytest.mark.parametrize("binding", ["bound", "through the class"])
@pytest.mark.parametrize("extra", [{}, {"diversity": "ngram"}, HUB], ids=str)
@pytest.mark.parametrize("name", ["T5", "Llama", "BLIP", "Whisper"])
def test_wrapper_installed_before_enable_still_applies(name, extra, binding):
    defaults = {"min_new_tokens": 3, "repetition_penalty": 0.2}
    model = build_wrapped_model(name, binding, **defaults)
    inputs = build_inputs(name, model)
    expected = generate_diverse(build_model(name), inputs, **extra, **defaults)
    assert_same_output(generate_diverse(model, inputs, **extra), expected)
    expected = build_model(name, enabled=False).generate(**inputs, max_new_tokens=3, **defaults)
    assert model.generate(**inputs, max_new_tokens=3).equal(expected)


def test_wrapper_may_supply_num_beams():
    model = build_wrapped_model("T5", num_beams=4, num_return_sequences=4)
    inputs = build_inputs("T5", model)
    options = {"num_beam_groups": 2, "max_new_tokens": 5}
    expected = build_model("T5").generate(**inputs, **options, num_beams=4, num_return_sequences=4)
    assert model.generate(**inputs, **options).equal(expected)


def test_wrapper_may_copy_kwargs_and_run_in_another_thread():
    model = build_model("T5", enabled=False)
    inputs, original = build_inputs("T5", model), model.generate
    with ThreadPoolExecutor(1) as executor:
        model.generate = lambda **kwargs: executor.submit(original, **copy.deepcopy(kwargs)).result()
        assert_same_output(generate_diverse(dbs_hf.enable(model), inputs), generate_diverse(build_model("T5"), inputs))


def test_older_pickle_of_wrapped_model_loads():
    """The pickle holds the two globals to which older versions bound the wrapper."""
    route_through = pickle.loads(b"cdbs_hf.generation.routing\nroute_through\n.")
    argument = pickle.loads(b"cdbs_hf.generation.mixin\n_stock_generate\n.")
    model = build_model("T5")
    inputs = build_inputs("T5", model)
    expected = generate_diverse(model, inputs)
    model.generate = functools.partial(
        route_through, model, functools.partial(hf.GenerationMixin.generate, model), argument
    )
    assert_same_output(generate_diverse(pickle.loads(pickle.dumps(model)), inputs), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_wrapped_model_copy_uses_copied_weights(clone):
    model = build_model("T5", enabled=False)
    model.generate = functools.partial(hf.GenerationMixin.generate, model)
    inputs = build_inputs("T5", model)
    model_copy = clone(dbs_hf.enable(model))
    model.lm_head.weight.data.zero_()
    assert_same_output(generate_diverse(model_copy, inputs), generate_diverse(build_model("T5"), inputs))


def test_wrapper_that_drops_kwargs_raises():
    model = build_model("T5", enabled=False)
    model.generate = lambda input_ids, **kwargs: input_ids
    with pytest.raises(ValueError, match="Other code has replaced `generate`"):
        generate_diverse(dbs_hf.enable(model), build_inputs("T5", model))
