"""Language codes, which select the tokenizer of BLEU."""

import regex
from langcodes import Language, tag_is_valid

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.metrics.scorer import TextLists

_UNSPACED_CHARACTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")


def normalize_language(code: str) -> str:
    """Convert an ISO 639 code or a language tag to the form that sacreBLEU knows: `zho` and `zh_Hans` are `zh`."""
    if not code:
        return ""
    if tag_is_valid(code):
        language = Language.get(code).language
    elif len(code) == 2 and tag_is_valid(f"und-{code}"):  # a country code, such as `cz`, which stored configs can hold
        language = Language.get(f"und-{code}").maximize().language
    else:
        raise UsageError(f"The language must be a code such as fr, zho or zh-CN (ISO 639 or BCP 47), got {code!r}")
    return "zh" if Language.make(language).maximize().script in ("Hans", "Hant") else language or ""


def is_unsegmented(references: TextLists) -> bool:
    """Return whether most of the text is Chinese or Japanese without spaces between its words."""
    text = "\n".join(text for texts in references for text in texts)
    unspaced_count = len(_UNSPACED_CHARACTER.findall(text))
    return 2 * unspaced_count > len(text) and 10 * text.count(" ") < unspaced_count
