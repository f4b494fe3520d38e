"""The benchmark's models and input batches. This module also runs under Transformers 4.56.2."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
import transformers as hf

from benchmarking.peers import CACHE_DIRECTORY
from benchmarking.workloads import HUB_CHECKPOINTS, Workload

type Batch = dict[str, torch.Tensor]


def _build_blip_config() -> Any:
    text_config = {"num_attention_heads": 12, "vocab_size": 30524}
    return hf.BlipConfig(text_config=text_config, vision_config={"initializer_range": 0.02})


def _build_vit_gpt2_config() -> Any:
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(), hf.GPT2Config())
    config.decoder_start_token_id = config.pad_token_id = config.eos_token_id = 50256
    return config


def _build_marian_config() -> Any:
    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    return hf.MarianConfig(
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 59513),
        vocab_size=59514,
        d_model=512,
        max_position_embeddings=512,
        activation_function="swish",
        scale_embedding=True,
    )


def _bind_causal_config(config_class: Any, *sizes: int, **fields: Any) -> Callable[[], Any]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    fields |= dict(zip((*names, "num_key_value_heads"), sizes, strict=True))
    return partial(config_class, pad_token_id=0, eos_token_id=2, max_position_embeddings=8192, **fields)


_GEMMA = {"head_dim": 256, "sliding_window": 512}
_TIED = {"tie_word_embeddings": True}
_T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0}
_NLLB = partial(hf.M2M100Config, vocab_size=256206)
#: name → (model class, factory for a config of the published size, or None for a Hub checkpoint)
_MODELS: dict[str, tuple[str, Callable[[], Any] | None]] = {
    "t5-small": ("T5ForConditionalGeneration", None),
    "smollm2": ("LlamaForCausalLM", None),
    "distilgpt2": ("GPT2LMHeadModel", None),
    "smolvlm": ("Idefics3ForConditionalGeneration", None),
    "whisper-tiny": ("WhisperForConditionalGeneration", None),
    "blip": ("BlipForConditionalGeneration", _build_blip_config),
    "vit-gpt2": ("VisionEncoderDecoderModel", _build_vit_gpt2_config),
    "marian": ("MarianMTModel", _build_marian_config),
    "t5-base": ("T5ForConditionalGeneration", partial(hf.T5Config, **_T5_BASE)),
    "bart-large": ("BartForConditionalGeneration", hf.BartConfig),
    "nllb-6": ("M2M100ForConditionalGeneration", partial(_NLLB, encoder_layers=6, decoder_layers=6)),
    "nllb": ("M2M100ForConditionalGeneration", _NLLB),
    "gemma-270m": (
        "Gemma3ForCausalLM",
        _bind_causal_config(hf.Gemma3TextConfig, 262144, 640, 2048, 18, 4, 1, **_GEMMA),
    ),
    "gemma-1b": ("Gemma3ForCausalLM", _bind_causal_config(hf.Gemma3TextConfig, 262144, 1152, 6912, 26, 4, 1, **_GEMMA)),
    "qwen-1.5b": ("Qwen2ForCausalLM", _bind_causal_config(hf.Qwen2Config, 151936, 1536, 8960, 28, 12, 2, **_TIED)),
    "qwen3-1.7b": ("Qwen3ForCausalLM", _bind_causal_config(hf.Qwen3Config, 151936, 2048, 6144, 28, 16, 8, **_TIED)),
    "tiny-llama": ("LlamaForCausalLM", _bind_causal_config(hf.LlamaConfig, 1000, 16, 32, 1, 2, 2)),
    "llama-1b": ("LlamaForCausalLM", _bind_causal_config(hf.LlamaConfig, 128256, 2048, 8192, 16, 32, 8, **_TIED)),
    "llama-8b": ("LlamaForCausalLM", _bind_causal_config(hf.LlamaConfig, 128256, 4096, 14336, 32, 32, 8)),
}
#: The models whose tokenizer is passed to `enable`.
TEXT_CHECKPOINTS = ("t5-small", "smollm2", "distilgpt2")


@lru_cache(maxsize=1)
def build_random_model(name: str, dtype: str, device: str) -> Any:
    class_name, build_config = _MODELS[name]
    assert callable(build_config)
    torch.manual_seed(0)
    with torch.device(device):
        model = getattr(hf, class_name)._from_config(build_config(), dtype=getattr(torch, dtype))
    if name == "marian":
        model.generation_config.bad_words_ids = [[model.config.pad_token_id]]
    return model.to(device, getattr(torch, dtype)).eval()


def resolve_checkpoint(name: str) -> str:
    """Return the model's Hub name or directory. Random weights are saved once, so all contenders load the same ones."""
    if name in HUB_CHECKPOINTS:
        return HUB_CHECKPOINTS[name]
    directory = CACHE_DIRECTORY / f"random-{name}"
    if not directory.exists():
        partial_directory = CACHE_DIRECTORY / f"partial-{name}"
        dtype = "bfloat16" if name == "llama-1b" else "float32"  # the published Llama checkpoints are bfloat16
        build_random_model(name, dtype, "cpu").save_pretrained(partial_directory)
        build_random_model.cache_clear()
        partial_directory.rename(directory)
    return str(directory)


@lru_cache(maxsize=1)
def load_model(name: str, device: str, **loading_options: Any) -> Any:
    """Load a checkpoint as the README does, with no copy of its memory-mapped weights."""
    model = getattr(hf, _MODELS[name][0]).from_pretrained(resolve_checkpoint(name), **loading_options).to(device)
    for parameter in model.parameters():
        parameter.detach().sum()  # faults the mapped pages in, which would otherwise count as the search's memory
    return model


@cache
def load_tokenizer(name: str) -> Any:
    return hf.AutoTokenizer.from_pretrained(resolve_checkpoint("t5-small" if name == "marian" else name))


def _build_texts(workload: Workload, sentences: list[str]) -> list[list[str]]:
    """Return the texts of each batch."""
    stride, text_count = workload.sentences_per_text, workload.batch_count * workload.batch_size
    texts = [" ".join(sentences[(i * stride + j) % len(sentences)] for j in range(stride)) for i in range(text_count)]
    if workload.model in ("t5-small", "marian"):
        texts = [f"translate English to French: {text}" for text in texts]
    elif workload.model == "distilgpt2":
        texts = [" ".join(text.split()[:8]) for text in texts]
    return [texts[start : start + workload.batch_size] for start in range(0, text_count, workload.batch_size)]


def build_batches(workload: Workload, sentences: list[str]) -> list[Batch]:
    """Return the model inputs. Images and audio are seeded noise, which costs the same as real data."""
    name, batch_shape = workload.model, (workload.batch_count, workload.batch_size)
    generator = torch.Generator().manual_seed(0)
    if workload.prompt_tokens:
        input_ids = torch.randint(5, 1000, (*batch_shape, workload.prompt_tokens), generator=generator)
        return [{"input_ids": batch, "attention_mask": torch.ones_like(batch)} for batch in input_ids]
    if name in ("blip", "vit-gpt2", "whisper-tiny"):
        key = "input_features" if name == "whisper-tiny" else "pixel_values"
        shape = {"blip": (3, 384, 384), "vit-gpt2": (3, 224, 224), "whisper-tiny": (80, 3000)}[name]
        features = torch.randn(*batch_shape, *shape, generator=generator)
        return [{key: batch} for batch in features.to(getattr(torch, workload.build_dtype or "float32"))]
    if name == "smolvlm":
        from PIL import Image

        processor = hf.AutoProcessor.from_pretrained(resolve_checkpoint(name), do_image_splitting=False)
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        pixels = torch.randint(256, (workload.batch_count, 8, 8, 3), generator=generator, dtype=torch.uint8)
        images = [Image.fromarray(image.numpy()).resize((512, 512)) for image in pixels]
        return [dict(processor(text=prompt, images=[image], return_tensors="pt")) for image in images]
    return [
        dict(load_tokenizer(name)(texts, return_tensors="pt", padding=len(texts) > 1))
        for texts in _build_texts(workload, sentences)
    ]
