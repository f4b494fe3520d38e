"""A substitute for a multimodal processor that cannot be loaded. Text needs only the tokenizer."""

from dataclasses import dataclass
from typing import Any, NoReturn

from transformers import PreTrainedTokenizerBase

from dbs_hf.errors import UsageError


@dataclass
class TextOnlyProcessor:
    """Applies the processor's chat template, and raises `load_error` for images."""

    tokenizer: PreTrainedTokenizerBase
    chat_template: str | dict[str, str] | None
    load_error: str

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        template = self.chat_template["default"] if isinstance(self.chat_template, dict) else self.chat_template
        return self.tokenizer.apply_chat_template(messages, chat_template=template, **options)

    def __call__(self, **inputs: Any) -> NoReturn:
        raise UsageError(f"cannot process images for {self.tokenizer.name_or_path!r}: {self.load_error}")
