"""Fused decode steps: for BLIP, whose attention cannot be patched, and where the benchmark gains over 15%."""

import logging
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from dbs_hf.runner.decode_model import UnsupportedModelError
from dbs_hf.runner.models import bart, blip, gpt2, llama, t5
from dbs_hf.runner.models.base import DecoderStack
from dbs_hf.runner.ops.packed_weights import PackedWeightCache

logger = logging.getLogger("dbs_hf")

#: Model class name → the function that builds its `DecoderStack`.
STACKS: dict[str, Callable[[Any, PackedWeightCache], DecoderStack]] = {
    "BlipTextLMHeadModel": blip.build_stack,
    "T5ForConditionalGeneration": t5.build_stack,
    "BartForConditionalGeneration": bart.build_stack,
    "MarianMTModel": bart.build_stack,
    "MBartForConditionalGeneration": bart.build_stack,
    "PegasusForConditionalGeneration": bart.build_stack,
    "M2M100ForConditionalGeneration": bart.build_stack,
    "GPT2LMHeadModel": gpt2.build_stack,
    "VisionEncoderDecoderModel": gpt2.build_stack,
    "LlamaForCausalLM": llama.build_stack,
    "SmolVLMForConditionalGeneration": llama.build_stack,
    "Idefics3ForConditionalGeneration": llama.build_stack,
}


def requires_fused_model(model: PreTrainedModel) -> bool:
    """Whether the model can use `SharedKVRunner` only through a fused decode step."""
    return STACKS.get(_get_class_name(model)) is blip.build_stack


def build_decoder_stack(model: PreTrainedModel, weight_cache: PackedWeightCache) -> DecoderStack | None:
    """Return the stack registered for the model's class name, or None. The parity check must still verify it."""
    try:
        return STACKS[_get_class_name(model)](model, weight_cache) if _get_class_name(model) in STACKS else None
    except (UnsupportedModelError, AttributeError, TypeError) as error:
        logger.debug("%s has no fused decode step: %s", type(model).__name__, error)
        return None


def _get_class_name(model: PreTrainedModel) -> str:
    """Return the name of the class that defines `forward`, which may be a base class."""
    return type(model).forward.__qualname__.removesuffix(".forward")
