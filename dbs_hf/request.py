"""Generation requests, the prompt template, and the default options of the command and of `Checkpoint.__call__`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, repeat
from typing import TYPE_CHECKING, Any, Self

from dbs_hf.errors import DataError, UsageError

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import, and `--help` would then load NumPy
    from dbs_hf.audio import AudioSegment
    from dbs_hf.images import ImageSource

CAPTION_PROMPT = "Describe this image in one sentence."
DEFAULT_NUM_RETURN_SEQUENCES = 8
_DEFAULTED_OPTIONS = ("diversity", "diversity_penalty", "num_beams", "num_beam_groups", "num_return_sequences")
_NO_DIVERSITY = {"num_beam_groups": 1, "diversity_penalty": 0}
_BASELINES = {"none": _NO_DIVERSITY, "sampling": _NO_DIVERSITY | {"do_sample": True, "num_beams": 1}}

Messages = list[dict[str, Any]]  # each with a "role" and a "content"
Prompt = str | Messages


@dataclass(frozen=True)
class Request:
    label: str  # identifies the request in error messages, such as "in.csv, line 7"
    prompt: Prompt = ""
    image: ImageSource | None = None
    segment: AudioSegment | None = None
    error: str | None = None  # why the request is invalid; it is then blank
    is_truncated: bool = False

    @property
    def is_blank(self) -> bool:
        return not self.prompt and self.image is None and self.segment is None

    def reject(self, reason: object) -> Self:
        """Return a blank copy whose `error` is `reason`, starting with the label."""
        error = str(reason) if str(reason).startswith(self.label) else f"{self.label}: {reason}"
        return replace(self, prompt="", image=None, segment=None, error=error)


@dataclass(frozen=True)
class PromptTemplate:
    """The prefix, system message and reply prefix that are applied to every input."""

    prefix: str = ""
    system: str | None = None
    reply_start: str | None = None

    def build_prompt(self, value: Any, label: str, with_image: bool = False) -> Prompt:
        """Build the prompt for a string or a list of messages. A blank `value` without an image gives ""."""
        if isinstance(value, list) and value:
            if self.prefix:
                raise DataError(f"{label} is a list of messages, which takes no prefix")
            return self._apply_to_messages([_normalize_message(message, label) for message in value], label)
        if not (isinstance(value, str | list) or is_missing(value)):
            raise DataError(f"{label} must be a text or a list of messages, got {value!r:.60}")
        if isinstance(value, str) and value.strip():
            text = self.prefix + (" " if self.prefix[-1:].strip() else "") + value
        elif with_image:
            text = self.prefix
        else:
            return ""
        if not (self.system or self.reply_start):
            return _require_utf8(text, label)
        return self._apply_to_messages([{"role": "user", "content": text or CAPTION_PROMPT}], label)

    def _apply_to_messages(self, messages: Messages, label: str) -> Messages:
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        if self.reply_start:
            if get_reply_prefix(messages):
                raise DataError(f"{label} already ends with an assistant message, so `reply_start` cannot be applied")
            messages = [*messages, {"role": "assistant", "content": self.reply_start}]
        for message in messages:
            _require_utf8(message["content"], label)
        return messages


def apply_default_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in `diversity`, `num_return_sequences` and, unless "auto" derives it, `num_beams`."""
    options = {name: value for name, value in options.items() if value is not None or name not in _DEFAULTED_OPTIONS}
    if options.get("do_sample") and options.get("num_beams") == 1 and "diversity_penalty" not in options:
        options.setdefault("diversity", "sampling")  # as Transformers spells plain sampling
    if options.get("diversity") == "sampling":
        options.setdefault("num_return_sequences", options.get("num_beams", DEFAULT_NUM_RETURN_SEQUENCES))
    options = expand_baseline(options)
    diversity = options.setdefault("diversity", "hamming" if "diversity_penalty" in options else "auto")
    name = diversity.get("name") if isinstance(diversity, Mapping) else getattr(diversity, "name", diversity)
    if name != "auto" or "num_beam_groups" in options:
        lower_bounds = (options.get(key, 0) for key in ("num_beam_groups", "num_return_sequences"))
        options.setdefault("num_beams", max(DEFAULT_NUM_RETURN_SEQUENCES, *lower_bounds))
    options.setdefault("num_return_sequences", options.get("num_beams", DEFAULT_NUM_RETURN_SEQUENCES))
    return options


def expand_baseline(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replace `diversity="none"` (plain beams) or `"sampling"` (plain sampling) with the options of `generate`."""
    name = options.get("diversity")
    implied = _BASELINES.get(name, {}) if isinstance(name, str) else {}
    for key, value in implied.items():
        if options.get(key) not in (None, value):
            raise UsageError(f"`diversity={name!r}` means `{key}={value}`, but `{key}` is {options[key]!r}")
    return {**options, **implied, "diversity": "hamming"} if implied else dict(options)


def is_missing(value: Any) -> bool:
    """Whether `value` is None, or the NaN that pandas reads from an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def get_reply_prefix(prompt: Prompt) -> str:
    """Return the content of a final assistant message, which the model continues, or "" if there is none."""
    return prompt[-1]["content"] if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" else ""


def pair_with_images(prompts: Iterable[Any], prompt_count: int, images: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair prompts and images one to one. A single prompt or a single image is broadcast."""
    if prompt_count == 1:
        return zip(repeat(next(iter(prompts))), images)
    if len(images) not in (1, prompt_count):
        raise DataError(f"{prompt_count} prompts do not match {len(images)} images: give one for all, or one each")
    return zip(prompts, cycle(images))


def _normalize_message(message: Any, label: str) -> dict[str, Any]:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content") or ("" if message.get("tool_calls") else None)
        if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
            content = "".join(part["text"] for part in content)
        if isinstance(content, str) or message.get("content") == "":
            # Parquet fills the fields that only other messages have with None, which a template would act on.
            return {key: value for key, value in message.items() if value is not None} | {"content": content or ""}
    raise DataError(f'{label}: a message needs a "role" and a "content" of text, got {message!r:.60}')


def _require_utf8(text: str, label: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise DataError(f"{label} is not UTF-8") from None
    return text
