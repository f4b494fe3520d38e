"""Colours and SVG primitives. All text is escaped by `draw_text` or `add_tooltip`."""

import colorsys
from collections.abc import Iterable
from html import escape

from dbs_hf.printable import escape_unprintable, get_display_width

#: The first six are Okabe and Ito's colour-blind-safe palette, without the two that are illegible on white or on black.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#9a72f0", "#93b81c", "#a68064", "#ff5c77")
#: The golden angle as a fraction of a turn, so that generated hues never repeat.
HUE_STEP = 0.381966
FONT_SIZES = {"token": 12, "note": 10, "heading": 14}
#: The width of a monospace character, in em.
CHAR_WIDTH = 0.6


def _build_theme(background: str, foreground: str, muted: str) -> str:
    return (
        f".dbs-tree .paper{{fill:{background}}}.dbs-tree text{{fill:{foreground}}}.dbs-tree text.faint{{fill:{muted}}}"
        f".dbs-tree .shared{{color:{foreground}}}.dbs-tree .backfill{{color:{muted}}}"
    )


#: Background, foreground and muted foreground colours.
LIGHT = "#fff", "#1f2328", "#59636e"
DARK = "#0d1117", "#e6edf3", "#9198a1"
# The style sheet of an inline SVG applies to the whole page, so each rule is scoped to `.dbs-tree`.
STYLE = (
    ".dbs-tree text{font-family:ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace;white-space:pre}"
    + "".join(f".dbs-tree .{font_class}{{font-size:{size}px}}" for font_class, size in FONT_SIZES.items())
    + ".dbs-tree .heading,.dbs-tree .number{font-weight:bold}"
    ".dbs-tree .line{fill:none;stroke:currentColor;stroke-width:2.5}.dbs-tree .line.shared{stroke-width:1.5}"
    ".dbs-tree .line.backfill{stroke-width:1.5;stroke-dasharray:2 2}.dbs-tree .line.dropped{stroke-width:1;opacity:.6}"
    ".dbs-tree .mark{fill:currentColor}.dbs-tree text.number{fill:#000}.dbs-tree .c0 text.number{fill:#fff}"
    + _build_theme(*LIGHT)
    + f"@media(prefers-color-scheme:dark){{{_build_theme(*DARK)}}}"
)
BADGE_WIDTH = 20


class GroupColours:
    """Assigns colours to `groups` in order, so that the first groups get the most distinguishable ones."""

    def __init__(self, groups: Iterable[int]) -> None:
        self._indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}

    def get_class(self, groups: set[int]) -> str:
        """Return the CSS class of a branch that belongs to `groups`. A negative group denotes backfill beams."""
        search_groups = [group for group in groups if group >= 0]
        if len(search_groups) == 1:
            return f"c{self._indices[search_groups[0]]}"
        return "shared" if search_groups else "backfill"

    @property
    def style(self) -> str:
        return "".join(f".dbs-tree .c{index}{{color:{_get_colour(index)}}}" for index in self._indices.values())


def _get_colour(index: int) -> str:
    if index < len(PALETTE):
        return PALETTE[index]
    channels = colorsys.hls_to_rgb(index * HUE_STEP % 1, 0.64, 0.45)  # light enough for a black number
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def measure_text(content: str, font_class: str = "token") -> float:
    return get_display_width(escape_unprintable(content)) * CHAR_WIDTH * FONT_SIZES[font_class]


def draw_text(x: float, y: float, content: str, font_class: str = "token", classes: str = "") -> str:
    """Draw text scaled to its measured width, so that the layout does not depend on the viewer's font."""
    word = content.lstrip(" ")
    if not word:
        return ""
    length = measure_text(word, font_class)
    x += measure_text(content, font_class) - length
    return (
        f'<text class="{f"{font_class} {classes}".strip()}" x="{x:.1f}" y="{y:g}" textLength="{length:.1f}" '
        f'lengthAdjust="spacingAndGlyphs">{escape(escape_unprintable(word))}</text>'
    )


def add_tooltip(lines: list[str], markup: str) -> str:
    return "<g><title>" + "\n".join(escape(escape_unprintable(line)) for line in lines) + f"</title>{markup}</g>"


def draw_line(path: str, classes: str) -> str:
    return f'<path class="line {classes}" d="{path}"/>'


def draw_diamond(x: float, y: float, classes: str) -> str:
    """Draw a diamond with its left corner at (x, y)."""
    return f'<path class="mark {classes}" d="M{x:.1f} {y:g}l4-4 4 4-4 4z"/>'


def draw_badge(x: float, y: float, group: int, classes: str) -> str:
    """Draw a group's index on its colour. The middle of its left edge is at (x, y)."""
    number = draw_text(x + (BADGE_WIDTH - measure_text(str(group), "note")) / 2, y + 3.5, str(group), "note", "number")
    shape = f'<rect class="mark" x="{x:.1f}" y="{y - 7:g}" width="{BADGE_WIDTH}" height="14" rx="7"/>'
    return f'<g class="{classes}">{shape}{number}</g>'


def translate(x: float, y: float, markup: str) -> str:
    return f'<g transform="translate({x:.1f} {y:g})">{markup}</g>'
