"""Tiny random checkpoints, with tokenizers and image processors, saved as the real ones are and built offline.

Each `save_*` function fills a directory and returns it.
The weights are seeded, and large enough that outputs depend on the input.
"""

import io
import json
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

SENTENCES = [
    "a dog runs on the grass",
    "two cats sit on a red sofa",
    "the man rides a small bike",
    "a woman holds an umbrella in the street",
    "what is this photo of",
]
WORDS = sorted({word for sentence in SENTENCES for word in sentence.split()})
POSITIONS = 64
IMAGE_SIZE = {"height": 16, "width": 16}
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {**LAYERS, "image_size": 16, "patch_size": 8, "initializer_range": 0.5}
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[bot]{% endif %}"
)


def save_image(path, seed=0, size=(24, 20)):
    """Random blocks of colour."""
    pixels = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST).save(path)
    return Path(path)


def save_marian(directory):
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES), model_writer=pieces, model_type="word", use_all_vocab=True, minloglevel=2
    )
    for side in ("source", "target"):
        (directory / f"{side}.spm").write_bytes(pieces.getvalue())
    tokens = ["</s>", "<unk>", *(f"▁{word}" for word in WORDS), "<pad>"]
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    tokenizer = transformers.MarianTokenizer(
        *(str(directory / name) for name in ("source.spm", "target.spm", "vocab.json")), model_max_length=POSITIONS
    )
    pad_token_id = len(tokens) - 1
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.MarianConfig(
        vocab_size=len(tokens),
        d_model=16,
        max_position_embeddings=POSITIONS,
        init_std=0.3,
        pad_token_id=pad_token_id,
        decoder_start_token_id=pad_token_id,
        eos_token_id=0,
        forced_eos_token_id=0,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    torch.manual_seed(0)
    model = transformers.MarianMTModel(config)
    model.final_logits_bias[0, tokenizer.unk_token_id] = -10  # it would decode to nothing
    model.generation_config.bad_words_ids = [[pad_token_id]]
    return _save_components(directory, model, tokenizer)


def save_blip(directory):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    text = {
        **LAYERS,
        "vocab_size": len(tokens) + 1,
        "encoder_hidden_size": 16,
        "max_position_embeddings": POSITIONS,
        "initializer_range": 0.5,
        "pad_token_id": 0,
        "eos_token_id": 2,
        "sep_token_id": 3,
        "bos_token_id": len(tokens),  # as in the real checkpoints, an id that the tokenizer does not know
    }
    torch.manual_seed(0)
    config = transformers.BlipConfig(text_config=text, vision_config=VISION, initializer_range=0.5)
    model = transformers.BlipForConditionalGeneration(config)
    processor = transformers.BlipProcessor(transformers.BlipImageProcessorPil(size=IMAGE_SIZE), tokenizer)
    return _save_components(directory, model, processor)


def save_vit_gpt2(directory):
    tokenizer = _build_byte_tokenizer()
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION), _build_gpt2_config(tokenizer)
    )
    torch.manual_seed(0)
    model = transformers.VisionEncoderDecoderModel(config)
    eos_token_id = tokenizer.eos_token_id
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=eos_token_id,
        bos_token_id=eos_token_id,
        eos_token_id=eos_token_id,
        pad_token_id=eos_token_id,
    )
    return _save_components(directory, model, tokenizer, transformers.ViTImageProcessorPil(size=IMAGE_SIZE))


def save_gpt2(directory, chat=False):
    """A causal model with no pad token. With `chat`, it has a chat template and samples by default."""
    tokenizer = _build_byte_tokenizer()
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(_build_gpt2_config(tokenizer))
    if chat:
        tokenizer.chat_template = CHAT_TEMPLATE
        model.generation_config.update(do_sample=True, temperature=0.7)
    return _save_components(directory, model, tokenizer)


def _build_byte_tokenizer():
    """One token for each byte."""
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    return transformers.GPT2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])


def _build_gpt2_config(tokenizer):
    eos_token_id = tokenizer.eos_token_id
    return transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_embd=16,
        n_layer=2,
        n_head=2,
        n_positions=POSITIONS,
        initializer_range=0.5,
        bos_token_id=eos_token_id,
        eos_token_id=eos_token_id,
    )


def _save_components(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return Path(directory)
