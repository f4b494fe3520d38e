"""The n-best lists of the traced searches, as responsive HTML and as plain text."""

from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

from dbs_hf.printable import escape_unprintable
from dbs_hf.tree import svg
lazy from dbs_hf.search import Trace

EXCLUSIVE_FLAG = "only in this list"
STYLE = (
    ".lists{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(100%,24rem),1fr));gap:0 2rem;max-width:70rem}"
    "h1{font-size:1.1rem;font-weight:400}h2{font-size:1rem;margin:1rem 0 0}h2+p{margin:0 0 .4rem}"
    "h1,h2+p,td{overflow-wrap:anywhere}table{border-collapse:collapse;width:100%}"
    "th,td{padding:.35rem .5rem .35rem 0;text-align:start;vertical-align:baseline;border-bottom:1px solid #8884}"
    "th,small,h2+p{color:var(--faint);font-size:.8rem;font-weight:400}"
    "td:not(:last-child){width:1%;white-space:nowrap;font-variant-numeric:tabular-nums}"
    "td b{display:inline-block;min-width:1.1em;padding:0 .4em;border-radius:1em;background:currentColor;"
    "font-size:.8rem;text-align:center}td b span{color:#000}td .c0 span{color:#fff}"
    "small{white-space:nowrap;border:1px solid;border-radius:.3em;padding:0 .3em}"
)


class Entry(NamedTuple):
    group: int
    score: str
    text: str
    flags: list[str]


class NBestTable(NamedTuple):
    heading: str
    settings: str
    entries: list[Entry]

    def format_text(self) -> str:
        lines = [f"{self.heading}: {self.settings}"]
        for group, score, text, flags in self.entries:
            label = "backfill" if group < 0 else f"group {group}"
            lines.append(f"  {score}  {label:8}  {text}" + "".join(f"  [{flag}]" for flag in flags))
        return "\n".join(lines)

    def format_html(self, colours: svg.GroupColours) -> str:
        rows = ["<tr><th>Group</th><th>Score</th><th>Text</th></tr>"]
        for group, score, text, flags in self.entries:
            label = "backfill" if group < 0 else f'<b class="{colours.get_class({group})}"><span>{group}</span></b>'
            notes = "".join(f" <small>{flag}</small>" for flag in flags)
            rows.append(f"<tr><td>{label}</td><td>{score}</td><td><bdi>{escape(text)}</bdi>{notes}</td></tr>")
        table = "\n".join(rows)
        return f"<section><h2>{self.heading}</h2><p>{escape(self.settings)}</p>\n<table>{table}</table></section>"


def count_groups(trace: Trace) -> int:
    return len({choice.group for choice in trace.choices})


def build_tables(traces: list[Trace], decode_tokens: Callable[[Sequence[int]], str]) -> list[NBestTable]:
    """Build one n-best list per trace, and flag each hypothesis that is missing from another list."""
    texts = [[escape_unprintable(decode_tokens(result.tokens).strip()) for result in trace.results] for trace in traces]
    common_texts = set.intersection(*map(set, texts))
    lists = []
    for trace, trace_texts in zip(traces, texts, strict=True):
        entries = []
        for result, text in zip(trace.results, trace_texts, strict=True):
            flags = ["truncated"] * (result.tokens in trace.cut) + [EXCLUSIVE_FLAG] * (text not in common_texts)
            entries.append(Entry(result.group, f"{result.score:.3f}".replace("-", "−"), text, flags))
        lists.append(NBestTable(*_describe_search(trace), entries))
    return lists


def _describe_search(trace: Trace) -> tuple[str, str]:
    """Return the algorithm's name and its settings."""
    group_count = count_groups(trace)
    beams = f"{trace.num_beams} beam{'s' * (trace.num_beams > 1)}"
    if group_count <= 1:
        return "Beam search", beams
    return "Diverse beam search", f"{trace.diversity}, λ = {trace.diversity_penalty:g}, {beams} in {group_count} groups"
