"""Converts texts, conversations, images and audio to model inputs."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import batched, repeat
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    BatchEncoding,
    BatchFeature,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from dbs_hf.audio import SAMPLING_RATE
from dbs_hf.checkpoint.text_only import TextOnlyProcessor
from dbs_hf.errors import DataError, UsageError
from dbs_hf.generation.config import ResolvedGenerationConfig
from dbs_hf.images import ImageSource, read_image
from dbs_hf.request import CAPTION_PROMPT, Messages, Prompt, get_reply_prefix

# Tokenizers allocate hundreds of bytes per character, so both the number and the length of their inputs are bounded.
_TOKENIZER_BATCH_SIZE = 32
_LONG_TEXT_CHARS = 20_000
_WHISPER_PROMPT_LENGTH = 4  # start, language, task, no timestamps


class InputPreprocessor:
    """The base class of `Checkpoint`: the model's input format and length limits."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, processor: Any = None, chat: bool = True
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.processor = processor  # None for a text-only model

        config = model.config
        has_chat_template = bool(getattr(processor or tokenizer, "chat_template", None))
        self.chat = chat and has_chat_template and not config.is_encoder_decoder
        self.is_blip = config.model_type == "blip"
        self.is_whisper = config.model_type == "whisper"
        takes_media = processor is not None and not isinstance(processor, TextOnlyProcessor)
        self.is_completion_model = not (config.is_encoder_decoder or self.chat or takes_media)
        is_language_model = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        self._requires_media = takes_media and not (self.chat or is_language_model)

        if self.is_whisper:
            self.max_positions: float = config.max_target_positions
        else:
            is_text_seq2seq = config.is_encoder_decoder and not processor
            text_config = config if is_text_seq2seq else config.get_text_config(decoder=True)
            self.max_positions = getattr(text_config, "max_position_embeddings", None) or math.inf
        # A model with relative positions, such as T5, has no hard limit. Its tokenizer has the training length.
        self.max_input_tokens = self.max_positions if self.max_positions < math.inf else tokenizer.model_max_length

        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if not (config.is_encoder_decoder or self.is_blip):
            tokenizer.padding_side = "left"
        if model.generation_config.pad_token_id is None:
            model.generation_config.pad_token_id = tokenizer.pad_token_id

    @property
    def default_max_new_tokens(self) -> int:
        """The limit when a call sets none. Transformers' default of 20 would truncate sentences."""
        if self.is_completion_model:
            return 40  # such a model seldom generates EOS
        if self.is_whisper:
            return int(self.max_positions // 2)  # as in OpenAI's decoder: enough for 30 seconds of speech
        config = self.model.generation_config
        saved_limit = config.max_new_tokens or (config.max_length or 0) - 1
        return saved_limit if self.model.config.is_encoder_decoder and saved_limit > 20 else 256

    def resolve_config(self, options: Mapping[str, Any]) -> ResolvedGenerationConfig:
        return ResolvedGenerationConfig(options, options.get("generation_config"), [self.model.generation_config])

    def encode(
        self,
        texts: Sequence[Prompt] | None,
        images: Sequence[ImageSource] | None = None,
        sounds: Sequence[np.ndarray] | None = None,
    ) -> dict[str, Any]:
        """Return a padded batch on the model's device.

        `texts` are strings or lists of messages. With `images` (paths or Pillow) they are optional prompts.
        `sounds` are mono samples at 16 kHz, of at most 30 seconds each.
        """
        texts = texts if texts and (any(texts) or not (images or sounds)) else None
        if sounds:
            batch = self._encode_audio(texts, sounds)
        elif images:
            batch = self._encode_images(texts, images)
        elif self._requires_media:
            task, modality = ("speech", "audio") if self.is_whisper else ("captioning", "an image")
            raise UsageError(f"{self.model.name_or_path!r} is a {task} checkpoint: it needs {modality}")
        elif not texts:
            raise UsageError("there are no texts to encode")
        else:
            batch = self._tokenize(self._render_prompts(texts), padding=True, return_tensors="pt")
        if texts and "attention_mask" in batch:
            for text, token_count in zip(texts, batch["attention_mask"].sum(-1).tolist(), strict=True):
                self.check_length(token_count, _describe_input(text))
        return dict(BatchFeature(dict(batch)).to(device=self.model.device, dtype=self.model.dtype))

    def count_tokens(self, texts: Sequence[Prompt], labels: Sequence[str] | None = None) -> list[int]:
        """Return the length of each rendered prompt. A count above twice the model's limit is a lower bound."""
        counts = []
        rendered = map(self.render_prompt, texts, labels or repeat("an input"), strict=False)
        for prompts in batched(rendered, _TOKENIZER_BATCH_SIZE, strict=False):
            input_ids = self._tokenize([prompt[:_LONG_TEXT_CHARS] for prompt in prompts])["input_ids"]
            for prompt, token_ids in zip(prompts, input_ids, strict=True):
                counts.append(len(token_ids) if len(prompt) <= _LONG_TEXT_CHARS else self._count_long_prompt(prompt))
        return counts

    def check_length(self, token_count: int, label: str) -> None:
        """Reject an input that exceeds `max_input_tokens`."""
        limit = self.max_input_tokens
        if token_count > limit:
            count = f"over {2 * limit}" if token_count > 2 * limit else token_count
            raise DataError(f"{label} has {count} tokens, and the model takes at most {limit}")

    def get_prompt_length(self, batch: Mapping[str, Any]) -> int:
        """Return the number of prompt tokens in each output sequence. For Whisper it is an upper bound."""
        if self.is_whisper:
            return _WHISPER_PROMPT_LENGTH
        if self.model.config.is_encoder_decoder or "input_ids" not in batch:
            return 1
        return batch["input_ids"].shape[1] - self.is_blip  # BLIP drops the separator that ends its prompt

    def render_prompt(self, prompt: Prompt, label: str = "an input", with_image: bool = False) -> str:
        """Apply the chat template to `prompt`, if one is in use."""
        if not self.chat:
            if isinstance(prompt, str):
                return prompt
            raise UsageError(
                f"{label}: messages, `system` and `reply_start` need a chat template, "
                f"and {self.model.name_or_path!r} has none in use"
            )
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        has_reply_prefix = bool(get_reply_prefix(messages))
        try:
            text = (self.processor or self.tokenizer).apply_chat_template(
                _build_multimodal_messages(messages, with_image) if self.processor else messages,
                add_generation_prompt=not has_reply_prefix,
                continue_final_message=has_reply_prefix,
                tokenize=False,
            )
        except (TemplateError, ValueError) as error:
            raise UsageError(f"{label} is rejected by the checkpoint's chat template: {error}") from error
        if messages[0]["role"] == "system" and messages[0]["content"].strip() not in text:
            raise UsageError(f"{label} has a system message, which the checkpoint's chat template omits")
        return text

    def _tokenize(self, prompts: list[str], **options: Any) -> BatchEncoding:
        return self.tokenizer(
            prompts, add_special_tokens=not self.chat, return_token_type_ids=False, verbose=False, **options
        )

    def _count_long_prompt(self, prompt: str) -> int:
        char_count = _LONG_TEXT_CHARS
        while True:
            token_count = len(self._tokenize([prompt[:char_count]])["input_ids"][0])
            if char_count >= len(prompt) or token_count > 2 * self.max_input_tokens:
                return token_count
            char_count *= 2

    def _render_prompts(self, texts: Sequence[Prompt], with_image: bool = False) -> list[str]:
        prompts = [self.render_prompt(text, with_image=with_image) for text in texts]
        for text, prompt in zip(texts, prompts, strict=True):
            if len(prompt) > _LONG_TEXT_CHARS:
                self.check_length(self._count_long_prompt(prompt), _describe_input(text))
        return prompts

    def _encode_audio(self, texts: Sequence[Prompt] | None, waveforms: Sequence[np.ndarray]) -> Mapping[str, Any]:
        name = self.model.name_or_path
        if not self.is_whisper:
            raise UsageError(f"{name!r} is not a Whisper checkpoint: it cannot take audio")
        if texts:
            raise UsageError(f"{name!r} takes audio only, with no prompt")
        extractor = self.processor.feature_extractor
        if (seconds := max(map(len, waveforms)) / SAMPLING_RATE) > extractor.chunk_length:
            raise UsageError(f"the audio lasts {seconds:.1f} s, and the model takes {extractor.chunk_length} s")
        return extractor(list(waveforms), sampling_rate=SAMPLING_RATE, return_attention_mask=True, return_tensors="pt")

    def _encode_images(self, texts: Sequence[Prompt] | None, sources: Sequence[ImageSource]) -> Mapping[str, Any]:
        name = self.model.name_or_path
        if self.processor is None or self.is_whisper:
            raise UsageError(f"{name!r} reads {'audio' if self.is_whisper else 'text'} only: it cannot take an image")
        if texts and len(texts) != len(sources):
            raise UsageError(f"each image needs one prompt, got {len(sources)} images and {len(texts)} prompts")
        images = [read_image(source) for source in sources]
        if self.chat:
            texts = [text or CAPTION_PROMPT for text in texts or [""] * len(images)]
            prompts = self._render_prompts(texts, with_image=True)
            has_bos = bool(self.tokenizer.bos_token) and prompts[0].startswith(self.tokenizer.bos_token)
            nested_images = [[image] for image in images]
            return self.processor(
                images=nested_images, text=prompts, add_special_tokens=not has_bos, padding=True, return_tensors="pt"
            )
        if texts is None:
            return self.processor(images=images, return_tensors="pt")
        if self.model.config.model_type == "vision-encoder-decoder":
            raise UsageError(f"{name!r} takes images only, with no prompt")
        if self.is_blip and len(set(self.count_tokens(texts))) > 1:
            raise UsageError("BLIP cannot pad its prompts: give them one length, or use a batch size of 1")
        return self.processor(images=images, text=self._render_prompts(texts), padding=True, return_tensors="pt")


def _build_multimodal_messages(messages: Messages, with_image: bool) -> Messages:
    """Convert each content to the list that a processor's template takes. The image joins the first user message."""
    messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    if with_image:
        next((each for each in messages if each["role"] == "user"), messages[0])["content"].insert(0, {"type": "image"})
    return messages


def _describe_input(text: Prompt) -> str:
    return f"the input {textwrap.shorten(str(text)[:200], 40)!r}"
