"""`Checkpoint.__call__`, and the independence of an input's n-best list from its batch."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

import dbs_hf
from dbs_hf.checkpoint import Checkpoint
from dbs_hf.checkpoint.batching import batch_by_length, plan_batches
from dbs_hf.request import Request
from tests.tiny_checkpoints import LAYERS, POSITIONS, SENTENCES

SEARCH = {"num_beams": 4, "diversity": "hamming", "max_new_tokens": 6}


def approximate_lists(lists):
    return [[pytest.approx(candidate, abs=1e-3) for candidate in results] for results in lists]


def test_call_matches_the_command_and_works_in_dataset_map(checkpoint_paths, generate_records):
    import datasets

    checkpoint = Checkpoint.load(checkpoint_paths["marian"])
    rows = datasets.Dataset.from_dict({"text": [*SENTENCES, " ", None]})
    mapped = rows.map(
        lambda batch: {"candidates": checkpoint(batch["text"], num_beams=4, max_new_tokens=6, batch_size=2)},
        batched=True,
    )
    expected = [record["candidates"] for record in generate_records("marian", *SENTENCES)]
    assert list(mapped["candidates"]) == approximate_lists([*expected, [], []])
    assert [checkpoint(SENTENCES[0], num_beams=4, max_new_tokens=6)] == approximate_lists(expected[:1])


def test_nan_input_gets_an_empty_list(checkpoint_paths):
    assert list(map(len, Checkpoint.load(checkpoint_paths["gpt2"])(["a", float("nan")], **SEARCH))) == [4, 0]


def test_baseline_with_one_beam_has_a_score(generate_records):
    [record] = generate_records("marian", "a dog", "--num-beams", 1, "--compare")
    assert [record["beam_search"]] == approximate_lists([record["candidates"]])


@pytest.mark.parametrize(("device", "warned"), [(None, True), ("cpu", False)])
def test_unusable_gpu_logs_a_warning(checkpoint_paths, monkeypatch, caplog, device, warned):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", {"nvidia-smi": "/usr/bin/nvidia-smi"}.get)
    Checkpoint.load(checkpoint_paths["gpt2"], device)
    assert ("runs on the CPU" in caplog.text) == warned


def test_blip_batches_prompts_of_different_lengths(checkpoint_paths, images):
    checkpoint, prompts = Checkpoint.load(checkpoint_paths["blip"]), ["a photo of", "a"]
    unbatched = [checkpoint(prompt, images=image, **SEARCH) for prompt, image in zip(prompts, images, strict=True)]
    assert checkpoint(prompts, images=images, **SEARCH) == approximate_lists(unbatched)


def test_prefix_function_receives_the_original_input_index(checkpoint_paths):
    checkpoint = Checkpoint.load(checkpoint_paths["marian"])
    words = ["dog", "cats", "man", "woman", "photo"]
    ids = checkpoint.tokenizer.convert_tokens_to_ids([f"▁{word}" for word in words])

    def get_allowed_tokens(index, row):
        return [ids[index]] if len(row) == 1 else [0]

    lists = checkpoint(SENTENCES, batch_size=2, prefix_allowed_tokens_fn=get_allowed_tokens, **SEARCH)
    assert [results[0]["text"] for results in lists] == words


def test_long_prompt_does_not_lower_the_length_limit_of_its_batch(checkpoint_paths):
    checkpoint, texts = Checkpoint.load(checkpoint_paths["gpt2"]), ["a dog", "x" * (POSITIONS - 3), "two"]
    options = {"num_beams": 2, "diversity": "hamming", "suppress_tokens": [256]}
    assert [results[0]["tokens"] for results in checkpoint(texts, **options)] == [40, 3, 40]
    assert [len(results[0].tokens) for results in checkpoint.generate(checkpoint.encode(texts), **options)] == [
        40,
        3,
        40,
    ]


@pytest.mark.parametrize(
    ("family", "config_options", "options"),
    [
        ("Rwkv", {"hidden_size": 16, "num_hidden_layers": 2}, {}),
        ("RecurrentGemma", LAYERS | {"num_hidden_layers": 3, "lru_width": 16}, {}),
        ("Bart", {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}, {}),
        ("Llama", LAYERS, {"repetition_penalty": 5.0, "sequence_bias": [[[256], 4.0]]}),
        ("Llama", LAYERS, {"min_length": 7, "sequence_bias": [[[256], 4.0]]}),
    ],
)
def test_batched_results_equal_unbatched_results(checkpoint_paths, family, config_options, options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=257, eos_token_id=256, pad_token_id=256, **config_options
    )
    model = dbs_hf.enable(getattr(transformers, f"{family}ForCausalLM")(config).eval())
    checkpoint = Checkpoint(model, transformers.AutoTokenizer.from_pretrained(checkpoint_paths["gpt2"]))
    texts, options = ["a dog", "two cats sit", "a man"], SEARCH | options | {"max_new_tokens": 3}
    assert checkpoint(texts, **options) == approximate_lists(checkpoint(text, **options) for text in texts)


def test_forced_eos_counts_as_truncation(checkpoint_paths):
    checkpoint = Checkpoint.load(checkpoint_paths["marian"])
    [truncated] = checkpoint.generate(checkpoint.encode(["a dog"]), min_new_tokens=5, **SEARCH)
    assert {(each.tokens[-1], each.ended, each.cut) for each in truncated} == {(0, False, True)}
    complete = checkpoint("a dog", exponential_decay_length_penalty=(1, 30.0), **SEARCH)
    assert {each["cut"] for each in complete} == {False}


def test_stop_string_is_not_truncation_and_adds_no_token(checkpoint_paths):
    suppressed = [token for token in range(257) if token not in (64, 65)]  # all but "a" and "b"
    results = Checkpoint.load(checkpoint_paths["gpt2"])("x", stop_strings=["b"], suppress_tokens=suppressed, **SEARCH)
    assert any(each["text"].endswith("b") for each in results)
    assert [(each["tokens"], each["cut"]) for each in results] == [
        (len(e["text"]), "b" not in e["text"]) for e in results
    ]


def test_byte_fallback_tokens_decode_after_a_multibyte_prompt():
    pieces = ["<unk>", "▁", "a", "o", "k", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<unk>")
    config = transformers.LlamaConfig(vocab_size=len(pieces), bos_token_id=0, eos_token_id=0, **LAYERS)
    checkpoint = Checkpoint(dbs_hf.enable(transformers.LlamaForCausalLM(config)), tokenizer)

    def generate_text(text, tokens):
        complete = tokenizer.encode("ok 🙂" + text)
        options = {"prefix_allowed_tokens_fn": lambda _, row: [complete[len(row)]], "max_new_tokens": tokens}
        return checkpoint("ok 🙂", **SEARCH | options)[0]["text"]

    assert generate_text("\n🙂 ok", 8) == "\n🙂 ok"
    assert generate_text(" ok", 3) == " ok"
    assert generate_text("\n🙂🙂", 7) == "\n🙂\ufffd\ufffd"


def test_oversized_input_is_rejected_without_full_tokenization(checkpoint_paths, monkeypatch):
    checkpoint, sizes = Checkpoint.load(checkpoint_paths["gpt2"]), []
    tokenize = type(checkpoint.tokenizer).__call__

    def record_sizes(self, texts, **options):
        sizes.extend(map(len, texts))
        return tokenize(self, texts, **options)

    monkeypatch.setattr(type(checkpoint.tokenizer), "__call__", record_sizes)
    with pytest.raises(ValueError, match=r"texts\[1\] has over 128 tokens, and the model takes at most 64"):
        checkpoint(["ok", "word " * 10**6])
    with pytest.raises(ValueError, match="has over 128 tokens"):
        checkpoint.encode(["word " * 10**6])
    assert max(sizes) <= 20_000


def test_batches_are_sorted_by_length_and_bounded_in_tokens():
    requests = [Request("", prompt) for prompt in ("a", "a", "a", "a", "")]
    assert plan_batches(requests, [9, 1, 8, 2, 0], 2) == [[2, 0], [1, 3], [4]]
    assert plan_batches(requests[:4], [2000, 2000, 2000, 5000], 8) == [[0, 1], [2], [3]]


def test_batch_by_length_is_stable_and_has_no_empty_batch():
    assert batch_by_length([3, 1, 3, 1, 3], 2) == [[1, 3], [0, 2], [4]]
    assert batch_by_length([9, 8], 2, max_batch_tokens=5) == [[1], [0]]
    assert batch_by_length([], 2) == []


def test_text_keeps_added_tokens_and_skips_forced_bos(checkpoint_paths):
    checkpoint = Checkpoint.load(checkpoint_paths["gpt2"])
    checkpoint.tokenizer.add_special_tokens({"extra_special_tokens": ["<fr>", "<item_7>"]})
    checkpoint.model.resize_token_embeddings(259, mean_resizing=False)
    options = {
        "forced_bos_token_id": 257,
        "prefix_allowed_tokens_fn": lambda _, row: [[257], [258], [256]][len(row) - 1],
    }
    assert [each["text"] for each in checkpoint("x", **SEARCH, **options)] == ["<item_7>"]


def test_deduplication_ignores_surrounding_whitespace(checkpoint_paths):
    checkpoint = Checkpoint.load(checkpoint_paths["chat"])
    allowed = checkpoint.tokenizer.encode("ab ")
    suppressed = [token for token in range(257) if token not in allowed]
    results = checkpoint("hi", diversity="hamming", num_beams=9, max_new_tokens=2, suppress_tokens=suppressed)
    assert sorted(each["text"] for each in results if each["text"]) == ["a", "aa", "ab", "b", "ba", "bb"]
