"""Options of `Checkpoint` that refer to rows, configs or texts, and checkpoints whose processor cannot be loaded."""

import json

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import dbs_hf
from dbs_hf.checkpoint import Checkpoint
from dbs_hf.checkpoint.batching import partition_for_padding
from tests import tiny_checkpoints as tiny
from tests.architectures import ARCHITECTURES, VOCAB_SIZE, build_inputs, build_model, generate_diverse

SEARCH = {"num_beams": 2, "diversity": "hamming", "max_new_tokens": 3}
TEXTS = ["a woman holds an umbrella", "a dog", "two cats sit"]  # not sorted by length


@pytest.fixture(scope="module")
def marian(checkpoint_paths):
    return Checkpoint.load(checkpoint_paths["marian"])


def build_word_tokenizer():
    """Like SentencePiece, it drops the space before the first word of what it decodes."""
    pieces = ["<pad>", "<s>", "</s>", "<unk>", *(f"▁w{index}" for index in range(4, VOCAB_SIZE))]
    backend = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


class ForceTokenPerInput(hf.LogitsProcessor):
    def __init__(self, token_ids):
        self.token_ids = torch.tensor(token_ids)

    def __call__(self, input_ids, scores):
        token_ids = self.token_ids.repeat_interleave(len(scores) // len(self.token_ids))
        return torch.full_like(scores, -torch.inf).scatter(1, token_ids[:, None], 0)


def test_logits_processor_sees_inputs_in_the_given_order(marian):
    words = ["woman", "dog", "cats"]
    processor = ForceTokenPerInput(marian.tokenizer.convert_tokens_to_ids([f"▁{word}" for word in words]))
    lists = marian(TEXTS, logits_processor=[processor], **SEARCH)
    assert [candidates[0]["text"].split()[0] for candidates in lists] == words


def test_stopping_criterion_sees_inputs_in_the_given_order(marian):
    def stop_at_input_number(input_ids, scores, **kwargs):
        return input_ids.shape[1] - 1 > torch.arange(len(input_ids)) // 2

    options = SEARCH | {"max_new_tokens": 5, "min_new_tokens": 4}
    lists = marian(TEXTS, stopping_criteria=[stop_at_input_number], **options)
    assert [candidates[0]["tokens"] for candidates in lists] == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "texts", "options", "message"),
    [
        ("marian", TEXTS, {"batch_size": 2}, r"3 inputs exceed `batch_size` \(2\)"),
        ("marian", ["a dog", "", "two cats"], {}, "input 1 is blank"),
        ("gpt2", TEXTS, {"repetition_penalty": 2.0}, "need separate batches"),
    ],
)
def test_row_dependent_processor_needs_one_batch_unless_rowwise(checkpoint_paths, name, texts, options, message):
    checkpoint, processor = Checkpoint.load(checkpoint_paths[name]), ForceTokenPerInput([5])
    with pytest.raises(ValueError, match=f"`logits_processor`.*{message}.*`rowwise = True`"):
        checkpoint(texts, logits_processor=[processor], **SEARCH, **options)
    processor.rowwise = True
    lists = checkpoint(texts, logits_processor=[processor, hf.TemperatureLogitsWarper(2.0)], **SEARCH, **options)
    assert list(map(bool, lists)) == list(map(bool, texts))


@pytest.mark.parametrize("keywords", [{}, {"max_new_tokens": 2}, {"num_return_sequences": 5}])
def test_generation_config_acts_as_keywords(marian, keywords):
    fields = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 3.0, "max_new_tokens": 4, "length_penalty": 0}
    config, batch = hf.GenerationConfig(**fields), marian.encode(TEXTS)
    expected = fields | keywords | {"num_beams": keywords.get("num_return_sequences", 4)}
    assert marian(TEXTS, generation_config=config, **keywords) == marian(TEXTS, **expected)
    assert marian.generate(batch, generation_config=config, **keywords) == marian.generate(batch, **expected)


@pytest.mark.parametrize("name", ["output_scores", "output_logits", "output_attentions", "output_hidden_states"])
def test_per_step_outputs_are_rejected(marian, name):
    with pytest.raises(ValueError, match=f"`{name}` would have no effect"):
        marian("a dog", **SEARCH, **{name: True})


def test_text_functions_see_the_candidate_text():
    tokenizer = build_word_tokenizer()
    tokenizer.chat_template = "{% for message in messages %} {{ message.content }}{% endfor %}"
    checkpoint, seen = Checkpoint(build_model("Llama"), tokenizer), {"unique_by": set(), "rerank": set()}
    conversations = [
        [{"role": "user", "content": "w5"}, {"role": "assistant", "content": prefix}] for prefix in ("w6", "w7")
    ]

    def get_key(text):
        seen["unique_by"].add(text)
        return text

    def rerank(index, texts):
        seen["rerank"].update(texts)
        return [0] * len(texts)

    lists = checkpoint(conversations, unique_by=get_key, rerank=rerank, suppress_tokens=[0, 1, 2, 3], **SEARCH)
    assert [{candidate["text"][:3] for candidate in candidates} for candidates in lists] == [{"w6 "}, {"w7 "}]
    texts = {candidate["text"] for candidates in lists for candidate in candidates}
    assert texts == seen["rerank"] and texts <= seen["unique_by"]


LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
TEXT_MODELS = [(name, {}) for name, each in ARCHITECTURES.items() if each.input_type in ("text", "unpadded")]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [*TEXT_MODELS, ("Phi-3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8})],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_list_does_not_depend_on_padding(name, overrides):
    checkpoint = Checkpoint(build_model(name, **overrides), build_word_tokenizer())
    short, long = "w5 w6", "w7 w8 w9 w10 w11 w12 w13 w14 w15"
    expected = [pytest.approx(candidate, abs=1e-4) for candidate in checkpoint(short, **SEARCH)]
    assert checkpoint([short, long], **SEARCH)[0] == expected


@pytest.mark.parametrize(
    "name",
    [name for name, each in ARCHITECTURES.items() if each.input_type in ("smolvlm", "llava", "qwen-vl", "blip2")],
)
def test_image_prompts_share_a_batch_only_if_padding_changes_nothing(name):
    model = build_model(name)
    batch = build_inputs(name, model)
    is_token = batch["attention_mask"][0].bool()
    unpadded = {key: value.chunk(3)[0] for key, value in batch.items()}
    unpadded |= {key: value[:, is_token] for key, value in unpadded.items() if key.endswith(("_ids", "_mask"))}
    outputs = [generate_diverse(model, inputs, max_new_tokens=3) for inputs in (batch, unpadded)]
    is_invariant = outputs[0].sequences_scores[:5].allclose(outputs[1].sequences_scores, atol=1e-4)
    assert is_invariant or partition_for_padding(Checkpoint(model, build_word_tokenizer()), [9, 11], {}) == [[0], [1]]


def test_unknown_token_stays_in_the_text():
    checkpoint, token_ids = Checkpoint(build_model("T5"), build_word_tokenizer()), [5, 3, 6, 2]
    assert checkpoint("w5", allowed_sequences=dbs_hf.Trie([token_ids]))[0]["text"] == "w5<unk> w6"


@pytest.mark.parametrize("chat_template", [None, "{% for m in messages %}[{{ m.content[0].text }}]{% endfor %}"])
def test_text_needs_no_image_processor(tmp_path, images, chat_template):
    if hf.utils.is_torchvision_available():
        pytest.skip("with torchvision the processor loads")
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny.save_gpt2(tmp_path / "gpt2"))
    tokenizer.chat_template = chat_template
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text = ARCHITECTURES["Qwen3.5"].config | {"vocab_size": len(tokenizer)}
    model = hf.Qwen3_5ForConditionalGeneration(hf.Qwen3_5Config(text_config=text, vision_config=vision)).eval()
    for component in model, tokenizer:
        component.save_pretrained(tmp_path / "qwen")
    processor_config = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor"}
    (tmp_path / "qwen/preprocessor_config.json").write_text(json.dumps(processor_config))

    checkpoint = Checkpoint.load(tmp_path / "qwen")
    input_ids = tokenizer("[hi]" if chat_template else "hi", return_tensors="pt").input_ids
    [[candidate]] = checkpoint.generate(checkpoint.encode(["hi"]), max_new_tokens=3)
    assert list(candidate.tokens) == model.generate(input_ids, max_new_tokens=3)[0, input_ids.shape[1] :].tolist()
    assert len(checkpoint("hi", **SEARCH)) == 2
    with pytest.raises(ValueError, match=r'needs torchvision.*pip install "\.\[images\]"'):
        checkpoint(images=images, **SEARCH)
