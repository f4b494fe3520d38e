"""Loads the model, tokenizer and processor of a checkpoint with the matching Auto classes."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from dbs_hf.checkpoint.text_only import TextOnlyProcessor
from dbs_hf.errors import UsageError

logger = logging.getLogger(__name__)

#: A vision encoder-decoder builds its encoder's pooler, but does not use it. TrOCR's checkpoints omit it.
_UNUSED_WEIGHT_PREFIX = "encoder.pooler."


def load_components(
    name: str | PathLike[str],
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    processor_options: Mapping[str, Any] | None,
    revision: str | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, Any]:
    """Return the model on `device`, its tokenizer, and its processor, which is None for a text-only model."""
    device = _resolve_device(device)
    if (str(name).startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
        raise UsageError(f"cannot load the checkpoint {str(name)!r}: there is no such directory")
    if revision is not None and Path(name).is_dir():
        raise UsageError(f"`revision` selects a version of a Hub checkpoint, but {str(name)!r} is a directory")
    hub_options = {"trust_remote_code": False, "revision": revision or "main"}
    dtype = dtype or (torch.float32 if device.type == "cpu" else "auto")
    try:
        config = transformers.AutoConfig.from_pretrained(name, **hub_options)
        model_class, processor_class = _get_auto_classes(config)
        processor = processor_class and _load_processor(name, processor_class, config, hub_options)
        tokenizer = getattr(processor, "tokenizer", None)
        if tokenizer is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub_options)
        with _suppress_pooler_report():
            model, info = model_class.from_pretrained(name, dtype=dtype, output_loading_info=True, **hub_options)
    except Exception as error:  # each file format and Hub client has its own exception classes
        raise UsageError(f"cannot load the checkpoint {str(name)!r}: {_describe_error(error)}") from error
    if missing := sorted(key for key in info["missing_keys"] if not key.startswith(_UNUSED_WEIGHT_PREFIX)):
        logger.warning("%s lacks %d weights, which are randomly initialised, e.g. %s", name, len(missing), missing[0])

    image_processor = getattr(processor, "image_processor", processor)
    takes_no_images = isinstance(processor, TextOnlyProcessor)  # it raises at the first image
    for option, value in () if takes_no_images else (processor_options or {}).items():
        if not hasattr(image_processor, option):
            raise UsageError(f"{str(name)!r} has no image processor with the option {option!r}")
        setattr(image_processor, option, value)
    return model.to(device), tokenizer, processor


@contextmanager
def _suppress_pooler_report() -> Iterator[None]:
    """Drop Transformers' load report about the unused pooler. `load_components` reports the other missing weights."""

    def should_log(record: logging.LogRecord) -> bool:
        return _UNUSED_WEIGHT_PREFIX not in record.getMessage() or "MISMATCH" in record.getMessage()

    hf_logger = logging.getLogger(PreTrainedModel.__module__)
    hf_logger.addFilter(should_log)
    try:
        yield
    finally:
        hf_logger.removeFilter(should_log)


def _load_processor(
    name: str | PathLike[str], processor_class: Any, config: PreTrainedConfig, hub_options: Mapping[str, Any]
) -> Any:
    """A vision-language model that also takes text alone gets a `TextOnlyProcessor` if its processor fails to load."""
    try:
        return processor_class.from_pretrained(name, **hub_options)
    except (ImportError, OSError, ValueError) as error:
        if config.is_encoder_decoder:
            raise
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub_options)
        processor_config, _ = transformers.ProcessorMixin.get_processor_dict(name, **hub_options)
        chat_template = processor_config.get("chat_template") or tokenizer.chat_template
        if not chat_template and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise
        return TextOnlyProcessor(tokenizer, chat_template, _describe_error(error))


def _describe_error(error: Exception) -> str:
    """Return the first paragraph of the message on one line. Transformers wraps its lines within sentences."""
    if "torchvision" in str(error).lower() and not transformers.utils.is_torchvision_available():
        return 'its processor needs torchvision, which is in the extra "images": pip install ".[images]"'
    return " ".join(str(error).strip().partition("\n\n")[0].split()) or type(error).__name__


def _resolve_device(name: str | torch.device | None) -> torch.device:
    is_cuda_disabled = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not (name or is_cuda_disabled or torch.cuda.is_available()) and shutil.which("nvidia-smi"):
        logger.warning(
            "An NVIDIA driver is installed, but PyTorch %s %s, so the model runs on the CPU. "
            "Install a build for your driver (pytorch.org), or choose the device 'cpu'",
            torch.__version__,
            "cannot use the GPU" if torch.version.cuda else "has no CUDA",
        )
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"cannot use the device {str(name)!r}: {str(error).splitlines()[0]}") from error
    return device


def _get_auto_classes(config: PreTrainedConfig) -> tuple[Any, Any]:
    """Return the Auto classes of the model and of its processor. The latter is None for a text-only model."""
    config_class = type(config)
    if config.model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq, transformers.AutoProcessor
    if config.model_type == "vision-encoder-decoder":  # no combined processor: AutoProcessor would return a tokenizer
        return transformers.AutoModelForImageTextToText, AutoImageProcessor
    if config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText, transformers.AutoProcessor
    if config.is_encoder_decoder:
        if config_class in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForSeq2SeqLM, None
    elif config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
        config_class not in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", False)
    ):
        return transformers.AutoModelForCausalLM, None
    raise UsageError(f"a {config.model_type} model does not generate text from text or images, and is not Whisper")
