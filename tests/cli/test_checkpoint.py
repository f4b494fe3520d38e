import pytest
import torch
import transformers
from PIL import Image

from dbs_hf.checkpoint import Checkpoint
from tests.tiny_checkpoints import LAYERS, POSITIONS

TEXTS = ["a dog runs on the grass", "two cats"]
SEARCH = {"num_beams": 4, "diversity": "hamming", "max_new_tokens": 6}


def compute_teacher_forced_score(checkpoint, model_name, text, image, tokens):
    """Mean log-probability of `tokens` for one unpadded input, from one plain forward pass."""
    model, tokenizer, tokens = checkpoint.model, checkpoint.tokenizer, list(tokens)
    if model_name in ("gpt2", "chat"):
        prompt = tokenizer(f"[user]{text}[bot]" if model_name == "chat" else text).input_ids
        inputs = {"input_ids": torch.tensor([prompt + tokens])}
    elif model_name == "blip":
        prompt = [model.config.text_config.bos_token_id, *tokenizer(text or "", add_special_tokens=False).input_ids]
        inputs = {"input_ids": torch.tensor([prompt + tokens])}
    else:
        inputs = {"decoder_input_ids": torch.tensor([[model.generation_config.decoder_start_token_id, *tokens]])}
    if model_name == "marian":
        inputs |= tokenizer(text, return_tensors="pt")
    if image:
        inputs |= checkpoint.processor(images=Image.open(image), return_tensors="pt")
    with torch.no_grad():
        log_probs = model(**inputs).logits[0, -len(tokens) - 1 : -1].log_softmax(-1)
    return log_probs[range(len(tokens)), tokens].mean().item()


@pytest.mark.parametrize(
    ("model_name", "texts"),
    [
        ("marian", TEXTS),
        ("gpt2", TEXTS),
        ("chat", TEXTS),
        ("blip", None),
        ("blip", ["a photo of", "what is this"]),
        ("vit-gpt2", None),
    ],
)
def test_padded_batch_scores_match_teacher_forcing(checkpoint_paths, images, model_name, texts):
    checkpoint = Checkpoint.load(checkpoint_paths[model_name], device="cpu")
    images = images if checkpoint.processor else None
    lists = checkpoint.generate(checkpoint.encode(texts, images), forced_eos_token_id=None, **SEARCH)

    assert checkpoint.decoder == "shared"
    for text, image, candidates in zip(texts or [None] * 2, images or [None] * 2, lists, strict=True):
        assert len({candidate.tokens for candidate in candidates}) == 4
        for candidate in candidates:
            expected = compute_teacher_forced_score(checkpoint, model_name, text, image, candidate.tokens)
            assert candidate.score == pytest.approx(expected, abs=1e-4)
            assert candidate.log_probability == pytest.approx(expected * len(candidate.tokens), abs=1e-3)
            decoded = checkpoint.tokenizer.decode(candidate.tokens, skip_special_tokens=True)
            assert candidate.text.strip() == decoded.strip()


def test_padding_sequences_are_dropped_and_tokens_end_at_eos(checkpoint_paths):
    checkpoint = Checkpoint.load(checkpoint_paths["marian"])
    dog, cats = checkpoint.tokenizer.convert_tokens_to_ids(["▁dog", "▁cats"])

    def allow_one_word(_, prefix):
        return [dog, cats] if len(prefix) == 1 else [0]

    for candidates in checkpoint.generate(checkpoint.encode(TEXTS), prefix_allowed_tokens_fn=allow_one_word, **SEARCH):
        assert {(each.text, each.tokens, each.ended) for each in candidates} == {
            ("dog", (dog, 0), True),
            ("cats", (cats, 0), True),
        }


def test_default_max_new_tokens_is_capped_by_the_remaining_positions(checkpoint_paths):
    checkpoint = Checkpoint.load(checkpoint_paths["chat"])
    [candidates] = checkpoint.generate(checkpoint.encode(["hi"]), num_beam_groups=2, suppress_tokens=[256])
    assert [len(each.tokens) for each in candidates] == [POSITIONS - len("[user]hi[bot]")] * 2
    assert not any(each.ended for each in candidates)


def test_lengths_above_the_position_limit_are_rejected(checkpoint_paths):
    checkpoint = Checkpoint.load(checkpoint_paths["gpt2"])
    with pytest.raises(ValueError, match="has 65 tokens, and the model takes at most 64"):
        checkpoint.encode(["ok", "x" * 65])
    with pytest.raises(ValueError, match=r"max_new_tokens=6 does not fit.*64 positions.*takes 60"):
        checkpoint.generate(checkpoint.encode(["x" * 60]), **SEARCH)


@pytest.mark.parametrize(
    ("model_name", "texts", "with_images", "message"),
    [
        ("marian", TEXTS, True, "reads text only"),
        ("blip", TEXTS, False, "needs an image"),
        ("blip", TEXTS, True, "cannot pad its prompts"),
        ("blip", TEXTS[:1], True, "2 images and 1 prompts"),
        ("vit-gpt2", TEXTS, True, "no prompt"),
    ],
)
def test_unsupported_modality_is_rejected(checkpoint_paths, images, model_name, texts, with_images, message):
    with pytest.raises(ValueError, match=message):
        Checkpoint.load(checkpoint_paths[model_name]).encode(texts, images if with_images else None)


def test_processor_options_and_dtype_apply_to_the_batch(checkpoint_paths, images):
    checkpoint = Checkpoint.load(checkpoint_paths["blip"], dtype="bfloat16", processor_options={"do_resize": False})
    pixels = checkpoint.encode(None, images)["pixel_values"]
    assert (pixels.shape, pixels.dtype) == ((2, 3, 20, 24), torch.bfloat16)
    with pytest.raises(ValueError, match="do_image_splitting"):
        Checkpoint.load(checkpoint_paths["blip"], processor_options={"do_image_splitting": False})


def test_non_generative_model_is_rejected(tmp_path):
    transformers.BertConfig(**LAYERS).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="a bert model does not generate text"):
        Checkpoint.load(tmp_path)


def test_remote_code_is_not_executed(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ValueError, match="custom code"):
        Checkpoint.load(tmp_path)
    assert not (tmp_path / "ran").exists()
