"""Model fingerprints. `.job` files and run directories store them, so the hashed bytes must not change."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

SAMPLED_ELEMENTS_PER_PARAMETER = 256


def compute_sampled_fingerprint(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str:
    """Hash the generation config, vocabulary size, chat template and the first elements of each parameter."""
    generation_options = model.generation_config.to_diff_dict()
    generation_options.pop("transformers_version", None)
    metadata = repr((sorted(generation_options.items()), len(tokenizer), tokenizer.chat_template))
    samples = (
        parameter.data.flatten()[:SAMPLED_ELEMENTS_PER_PARAMETER].cpu().float()
        for parameter in model.parameters()
        if type(parameter.data) is torch.Tensor  # a quantised subclass may not support slicing
    )
    return _hash_tensors(metadata, samples)


def compute_full_fingerprint(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, processor: Any) -> str:
    """Hash the configs, vocabulary, chat template and whole state dict. `processor` is None for a text-only model."""
    image_processor = getattr(processor, "image_processor", processor)
    metadata = [
        model.config.to_json_string(),
        model.generation_config.to_json_string(),
        tokenizer.get_vocab(),
        getattr(processor, "chat_template", None) or tokenizer.chat_template,
        image_processor.to_json_string() if image_processor else None,
    ]
    return _hash_tensors(json.dumps(metadata, sort_keys=True), model.state_dict().values())[:20]


def _hash_tensors(metadata: str, tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256(metadata.encode())
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
