"""Escaping and display width of generated text, for terminals and figures."""

import re
import unicodedata

# Control characters, line separators and bidirectional overrides, and the code points that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_unprintable(text: str) -> str:
    """Replace unprintable characters with backslash escapes."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def get_display_width(text: str) -> int:
    """Count monospace columns: zero for a combining mark, two for an East Asian wide character."""
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in visible)
