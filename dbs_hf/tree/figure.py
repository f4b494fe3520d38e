"""The figure: one or two trees, a title and a legend, as SVG, an HTML page or notebook output."""

import base64
import functools
import math
import textwrap
from dataclasses import dataclass
from html import escape
from itertools import accumulate
from os import PathLike
from pathlib import Path

lazy from transformers import PreTrainedTokenizerBase
lazy from transformers.utils import ModelOutput

from dbs_hf.errors import UsageError
from dbs_hf.files import write_atomic
from dbs_hf.printable import escape_unprintable
from dbs_hf.tree import lists, svg
from dbs_hf.tree.nodes import OTHER_PARENT_SYMBOL, SPACE_SYMBOL, Tokens, build_tree
from dbs_hf.tree.panel import DEFERRED_LABEL, TRUNCATED_LABEL, WRAP_SYMBOL, Panel, TreeLayout
lazy from dbs_hf.generation.texts import build_decode_function  # lazy: `get_file_format` must not import torch
lazy from dbs_hf.search import Trace

MARGIN = 16
GUTTER = 32
#: Two trees are stacked vertically if their total width exceeds this.
PAGE_WIDTH = 1100
#: The title and the legend wrap at the width of the trees, or at this width if it is greater.
MIN_TEXT_WIDTH = 420
LEGEND_GAP = 16
_SYMBOL_LABELS = {
    OTHER_PARENT_SYMBOL: "that candidate extends another beam",
    SPACE_SYMBOL: "space token",
    WRAP_SYMBOL: "continues the line above",
    DEFERRED_LABEL: "continues below, at that letter",
    TRUNCATED_LABEL: "reached the length limit",
}
_THEME_CSS = "background:{};color:{};--faint:{}"
_PAGE_STYLE = (
    f"html{{color-scheme:light dark;{_THEME_CSS.format(*svg.LIGHT)}}}"
    f"@media(prefers-color-scheme:dark){{html{{{_THEME_CSS.format(*svg.DARK)}}}}}"
    f"body{{margin:{MARGIN}px;font:16px/1.4 system-ui,sans-serif}}"
    f"figure{{margin:1.5rem -{MARGIN}px;overflow-x:auto}}{lists.STYLE}"
)


@dataclass(frozen=True, repr=False)
class Tree:
    """The result of `draw_tree`. It renders inline in a notebook, and prints as its n-best lists.

    Attributes:
        svg: The figure as SVG.
        html: A self-contained page with the n-best lists and the figure. It runs no script.
        text: The lists as plain text.
        width, height: The figure's size in pixels.

    Example:
        >>> tree = draw_tree(out, tokenizer)
        >>> print(tree)
        >>> tree.save("tree.html")
    """

    svg: str
    html: str
    text: str
    width: int
    height: int

    def save(self, path: str | PathLike[str]) -> None:
        """Write an .svg file or an .html page."""
        write_atomic(Path(path), self.svg if get_file_format(path) == "svg" else self.html)

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.image  # Jupyter strips SVG, even inside HTML, from untrusted notebooks

    @property
    def image(self) -> str:
        """The figure as an HTML `img` element with a data URL. It shrinks to the width of its container."""
        source = base64.b64encode(self.svg.encode()).decode()
        attributes = f'width="{self.width}" style="max-width:100%;height:auto" alt="Search tree"'
        return f'<img src="data:image/svg+xml;base64,{source}" {attributes}>'


def get_file_format(path: str | PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in (".svg", ".html", ".htm"):
        raise UsageError(f"a tree is saved as .svg or .html, but the file is {str(path)!r}")
    return "svg" if suffix == ".svg" else "html"


def draw_tree(
    output: ModelOutput,
    tokenizer: PreTrainedTokenizerBase,
    index: int = 0,
    *,
    beside: ModelOutput | None = None,
    title: str = "",
    dropped: bool = False,
) -> Tree:
    """Draw a search as a tree of tokens. The result renders inline in a notebook, and has `save(path)`.

    Args:
        output: The output of `generate` with `output_trace=True` and `return_dict_in_generate=True`.
        tokenizer: The tokenizer that decodes the output.
        index: The batch index of the input to draw.
        beside: The output of a second such call, usually standard beam search.
        title: Text above the trees.
        dropped: Also draw the beams that were selected at some step but are not in the n-best list.

    Example:
        >>> out = model.generate(**inputs, num_beam_groups=4, output_trace=True, return_dict_in_generate=True)
        >>> draw_tree(out, tokenizer).save("tree.html")
    """

    @functools.cache
    def decode(tokens: Tokens) -> str:
        return tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    traces = [_get_trace(output, "output", index)]
    if beside is not None:
        traces.insert(0, _get_trace(beside, "beside", index))
    tables = lists.build_tables(traces, build_decode_function(tokenizer, traces[-1].end_tokens))
    colours = _assign_colours(traces, dropped)
    layouts = [TreeLayout(trace, decode, colours) for trace in traces]
    trees = [layout.draw(build_tree(trace, decode, dropped)) for layout, trace in zip(layouts, traces, strict=True)]
    panels = [_stack_vertically([_draw_heading(table), tree], 0) for table, tree in zip(tables, trees, strict=True)]
    if sum(panel.width + GUTTER for panel in panels) <= PAGE_WIDTH:
        panels = [_stack_horizontally(panels, GUTTER)]
    max_width = max(MIN_TEXT_WIDTH, *(panel.width for panel in panels))
    legend = _draw_legend({mark for layout in layouts for mark in layout.marks}, max_width)
    body = _stack_vertically([*_draw_title(title, max_width), *panels, legend], 16)
    width, height = math.ceil(body.width) + 2 * MARGIN, math.ceil(body.height) + 2 * MARGIN
    figure = (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="dbs-tree" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" aria-label="Search tree">\n<style>{colours.style}{svg.STYLE}</style>\n'
        f'<rect class="paper" width="{width}" height="{height}" rx="6"/>\n'
        f"{svg.translate(MARGIN, MARGIN, body.markup)}\n</svg>\n"
    )
    page = _render_page(title, "\n".join(table.format_html(colours) for table in tables), figure)
    return Tree(figure, page, "\n".join(table.format_text() for table in tables), width, height)


def _render_page(title: str, tables: str, figure: str) -> str:
    """The tables are inside a `dbs-tree` element, so that the SVG's style sheet gives them the group colours."""
    heading = f'<h1 dir="auto">{escape(escape_unprintable(" ".join(title.split())))}</h1>' if title else ""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>Search tree</title>'
        f'<meta name="viewport" content="width=device-width,initial-scale=1"><style>{_PAGE_STYLE}</style></head>\n'
        f'<body>{heading}<div class="dbs-tree lists">\n{tables}</div>\n'
        f'<figure tabindex="0">{figure}</figure></body></html>\n'
    )


def _get_trace(output: ModelOutput, name: str, index: int) -> Trace:
    traces = getattr(output, "traces", None)
    if not traces:
        raise UsageError(
            f"`{name}` has no trace: call `generate` on an enabled model "
            "with `output_trace=True` and `return_dict_in_generate=True`"
        )
    if not -len(traces) <= index < len(traces):
        raise UsageError(f"`index` must be below the number of inputs of `{name}` ({len(traces)}), but is {index}")
    return traces[index]


def _assign_colours(traces: list[Trace], dropped: bool) -> svg.GroupColours:
    returned = {result.group for trace in traces for result in trace.results if result.group >= 0}
    selected = {choice.group for trace in traces for choice in trace.choices} if dropped else set()
    return svg.GroupColours([*sorted(returned or {0}), *sorted(selected)])


def _draw_heading(table: lists.NBestTable) -> Panel:
    heading, settings, _ = table
    markup = svg.draw_text(0, 14, heading, "heading") + svg.draw_text(0, 30, settings, "note", "setting faint")
    return Panel(markup, max(svg.measure_text(heading, "heading"), svg.measure_text(settings, "note")), 36)


def _draw_title(title: str, max_width: float) -> list[Panel]:
    lines = textwrap.wrap(title, int(max_width / svg.measure_text(" ")), max_lines=3, placeholder=" …")
    markup = "".join(svg.draw_text(0, 12 + 16 * number, line, classes="faint") for number, line in enumerate(lines))
    return [Panel(markup, max(map(svg.measure_text, lines)), 16 * len(lines))] if lines else []


def _draw_legend(marks: set[str], max_width: float) -> Panel:
    """Draw the entries for `marks`, in rows of at most `max_width`."""
    shapes = {
        "badge": (svg.draw_badge(0, 7, 0, "c0"), "group, then score"),
        "one group": (svg.draw_line("M0 7h20", "c0"), "prefix of one group"),
        "shared": (svg.draw_line("M0 7h20", "shared"), "prefix of several groups"),
        "backfill": (svg.draw_line("M0 7h20", "backfill"), "backfill: replaces a duplicate"),
        "dropped": (svg.draw_line("M0 7h20", "c0 dropped"), "dropped beam"),
        "displaced": (svg.draw_diamond(12, 7, "shared"), "candidate that the penalty displaced"),
    }
    marks = marks | {"badge", "one group"}
    entries = [(markup, 20.0, label) for mark, (markup, label) in shapes.items() if mark in marks]
    entries += [
        (svg.draw_text(0, 10.5, symbol, "note", "symbol"), svg.measure_text(symbol, "note"), label)
        for symbol, label in _SYMBOL_LABELS.items()
        if symbol in marks
    ]
    rows: list[list[Panel]] = [[]]
    for markup, symbol_width, label in entries:
        x = symbol_width + 5
        entry = Panel(markup + svg.draw_text(x, 10.5, label, "note", "faint"), x + svg.measure_text(label, "note"), 14)
        if rows[-1] and sum(panel.width + LEGEND_GAP for panel in rows[-1]) + entry.width > max_width:
            rows.append([])
        rows[-1].append(entry)
    return _stack_vertically([_stack_horizontally(row, LEGEND_GAP) for row in rows], 4)


def _stack_horizontally(panels: list[Panel], gap: float) -> Panel:
    *offsets, end = accumulate((panel.width + gap for panel in panels), initial=0.0)
    markup = "".join(svg.translate(x, 0, panel.markup) for x, panel in zip(offsets, panels, strict=True))
    return Panel(markup, end - gap, max(panel.height for panel in panels))


def _stack_vertically(panels: list[Panel], gap: float) -> Panel:
    *offsets, end = accumulate((panel.height + gap for panel in panels), initial=0.0)
    markup = "".join(svg.translate(0, y, panel.markup) for y, panel in zip(offsets, panels, strict=True))
    return Panel(markup, max(panel.width for panel in panels), end - gap)
