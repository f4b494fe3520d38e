"""Formats one input's candidates as a table for the terminal."""

from itertools import zip_longest

from dbs_hf.cli.parsing import Input
from dbs_hf.cli.records import BASELINE_KEY, DIVERSE_KEY, NBestLists
from dbs_hf.printable import escape_unprintable, get_display_width
lazy from dbs_hf.checkpoint import Candidate

SEPARATOR = "  |  "


def format_table(item: Input, lists: NBestLists, terminal_width: float) -> str:
    """The baseline list goes beside the diverse list if both fit in `terminal_width`, and otherwise below it."""
    if item.is_blank:
        return ""
    is_reranked = any(candidate.rerank_score is not None for candidate in lists[DIVERSE_KEY])
    lines = [f"{' rerank' * is_reranked}{'score':>7}  group  text"]
    for candidate in lists[DIVERSE_KEY]:
        lines.append(_format_row(candidate, f"{'spare' if candidate.group < 0 else candidate.group:>5}  "))
    if BASELINE_KEY in lists:
        left = ["Diverse beam search", *lines]
        right = ["Plain beam search", f"{'score':>7}  text", *map(_format_row, lists[BASELINE_KEY])]
        left_width = max(map(get_display_width, left))
        lines = left + right
        if left_width + len(SEPARATOR) + max(map(get_display_width, right)) <= terminal_width:
            pairs = zip_longest(left, right, fillvalue="")
            lines = [a + " " * (left_width - get_display_width(a)) + SEPARATOR + b for a, b in pairs]
    return "\n".join([format_heading(item) + " (truncated)" * item.is_truncated, *lines, "", ""])


def format_heading(item: Input) -> str:
    """Show the media file and the text. For a conversation, the text is its last message."""
    values = [item.fields.get(key) for key in ("input", "prompt")]
    text = ": ".join(str(value[-1].get("content") if isinstance(value, list) else value) for value in values if value)
    return escape_unprintable(text) + (", {start:.1f} to {end:.1f} s".format_map(item.fields) if item.segment else "")


def _format_row(candidate: Candidate, group_cell: str = "") -> str:
    text = " ".join(f"{word.text} ({word.probability:.2f})" for word in candidate.words) or candidate.text
    text = escape_unprintable(text) + (" [...]" if candidate.cut else "")
    rerank_cell = "" if candidate.rerank_score is None else f"{candidate.rerank_score:7.3f}"
    return f"{rerank_cell}{candidate.score:7.3f}  {group_cell}{text}"
