"""With `--device`, the search and its logits processors return the same sequences as on a CPU."""

import itertools

import pytest
import torch

import dbs_hf
from tests.architectures import ARCHITECTURES, EOS_TOKEN_ID, build_inputs, build_model, generate_diverse
from tests.constraints.tiny_tokenizer import build_tokenizer
from tests.emulation.graph import counters
from tests.runner.device_checks import assert_matches_cpu
from tests.teacher_forcing import assert_true_scores

pytestmark = pytest.mark.device

TOKENIZER = build_tokenizer()
OPTIONS = [
    *({"diversity": name} for name in ("hamming", "auto", "ngram", "cumulative", "embedding")),
    {"group_schedule": "staggered"},
    {"unique_sequences": False},
    {"do_sample": True, "top_p": 0.9, "top_k": 0},
    {"do_sample": True, "top_k": 5, "group_schedule": "staggered"},
    {"no_repeat_ngram_size": 2, "repetition_penalty": 1.5, "bad_words_ids": [[5], [7, 8]], "min_new_tokens": 6},
    {"forced_eos_token_id": EOS_TOKEN_ID, "suppress_tokens": [4, 9]},
    {"prefix_allowed_tokens_fn": lambda index, tokens: [EOS_TOKEN_ID, *range(5 + index, 20)]},
    {"allowed_sequences": dbs_hf.Trie([[a, b, EOS_TOKEN_ID] for a in range(5, 15) for b in range(a, 20)])},
    {"tokenizer": TOKENIZER, "regex": "[a-e]{2,4} [01]"},
    {"tokenizer": TOKENIZER, "required_phrases": [["a a"], [], ["de", "1"]], "no_repeat_ngram_size": 1},
    {"tokenizer": TOKENIZER, "hotwords": [["a a b"], [], ["de 1"]], "hotword_bias": 4},
    {"force_words_ids": [[5, 6], [[7], [8, 9]]]},
    {"stopping_criteria": [lambda ids, scores, **rest: ids[:, -1] % 7 == 0]},
    {"num_beams": 300, "num_beam_groups": 30, "num_return_sequences": 300, "max_new_tokens": 4},
    {"output_hidden_states": True},
    {"output_token_logprobs": True, "rerank": "consensus"},
    {"output_token_logprobs": True, "repetition_penalty": 1.5},
    {"output_trace": True, "output_logits": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("name", ["T5", "Qwen2"])
def test_device_output_matches_cpu(name, options):
    model = build_model(name)
    assert_matches_cpu(model, build_inputs(name, model), **options)


def test_trie_step_makes_one_blocking_read():
    model = build_model("Qwen2")
    if model.device.type != "emulated":
        pytest.skip("only the emulated device counts transfers")
    inputs, read_counts = build_inputs("Qwen2", model), []
    for length in 8, 5, 8:  # the first call includes the parity check
        trie = dbs_hf.Trie(list(itertools.product((5, 6, 7), repeat=length)))
        counters.clear()
        generate_diverse(model, inputs, allowed_sequences=trie, max_new_tokens=length)
        read_counts.append(counters["reads"])
    assert read_counts[2] - read_counts[1] == 3


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if ARCHITECTURES[name].decoder == "general"])
def test_general_runner_matches_cpu(name):
    model = build_model(name)
    assert_matches_cpu(model, build_inputs(name, model), max_new_tokens=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["T5", "Gemma 2", "Qwen2"])
def test_half_precision_scores_equal_teacher_forcing(name, dtype):
    model = build_model(name).to(dtype)
    inputs = build_inputs(name, model, length=30)
    output = generate_diverse(model, inputs, max_new_tokens=4)
    assert output.decoder == "shared"
    assert_true_scores(model, inputs, output, tolerance=20 * torch.finfo(dtype).eps)
