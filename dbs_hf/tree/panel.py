"""Layout of one search tree, with one row per leaf and tokens from left to right."""

from collections import deque
from collections.abc import Iterator
from itertools import count, product, zip_longest
from string import ascii_uppercase
from typing import NamedTuple

from dbs_hf.tree import svg
from dbs_hf.tree.nodes import OTHER_PARENT_SYMBOL, SPACE_SYMBOL, DecodeFunction, Node
lazy from dbs_hf.search import RankedHypothesis, Trace

ROW_HEIGHT = 24
NOTE_HEIGHT = 11  # extra height of a row with a displaced candidate
NOTE_INDENT = 12  # width reserved for its diamond
FORK_WIDTH = 10  # horizontal extent of a branch's curve
GAP = 1.5  # between the lines under two tokens
WRAP_WIDTH = 720  # past this x, a row that would exceed `MAX_LINE_WIDTH` wraps before its next word
MAX_LINE_WIDTH = 840  # past this x, a row wraps before its next token
WRAP_SYMBOL = "↳"
TRUNCATED_LABEL = "… truncated"
DEFERRED_LABEL = "→ A"  # stands for every letter


class Panel(NamedTuple):
    markup: str
    width: float
    height: float


class TreeLayout:
    """Draws rows from the top down, depth first, so that no branch crosses another.

    A long row wraps onto the next line, to the right of the branches that pass there. If too little width remains,
    it ends in a letter, and its remainder is deferred to a separate subtree below.
    """

    def __init__(self, trace: Trace, decode: DecodeFunction, colours: svg.GroupColours) -> None:
        self._trace, self._decode, self._colours = trace, decode, colours
        #: The marks that `draw` has used, for the legend: text symbols, line classes, and "displaced".
        self.marks: set[str] = set()
        self._elements: list[str] = []
        self._right = self._y = 0.0
        #: The start coordinates of each drawn node's next branch.
        self._branch_starts: dict[Node, tuple[float, float]] = {}
        #: A stack of (parent, branch) pairs that are not drawn yet.
        self._pending: list[tuple[Node, Node | RankedHypothesis]] = []
        self._deferred: deque[tuple[str, Node]] = deque()
        self._letters = ("".join(name) for size in count(1) for name in product(ascii_uppercase, repeat=size))

    def draw(self, root: Node) -> Panel:
        self._draw_subtree(root, 1.0)
        while self._deferred:
            letter, node = self._deferred.popleft()
            self._y += ROW_HEIGHT / 2
            start = self._draw_note(0, self._y + ROW_HEIGHT, f"{letter} →")
            self._draw_subtree(Node((), children=[node]), start + 4)
        return Panel("\n".join(self._elements), self._right, self._y + 8)

    def _draw_subtree(self, root: Node, x: float) -> None:
        self._branch_starts[root] = x, self._y + ROW_HEIGHT
        self._pending += [(root, branch) for branch in reversed(_get_branches(root))]
        while self._pending:
            self._draw_row(*self._pending.pop())

    def _draw_row(self, parent: Node, branch: Node | RankedHypothesis) -> None:
        nodes, result = _follow_to_leaf(branch)
        self._y += ROW_HEIGHT
        x, parent_y = self._branch_starts[parent]
        if parent_y < self._y:
            classes = self._get_classes(branch) if isinstance(branch, Node) else self._colours.get_class({branch.group})
            path = f"M{x:.1f} {parent_y:g}V{self._y - 8:g}q0 8 8 8h{FORK_WIDTH - 8}"
            self._elements.append(svg.draw_line(path, classes))
            self._branch_starts[parent] = x, self._y - 8
            x += FORK_WIDTH
        has_notes = False
        widths = list(_iter_widths(nodes))
        remaining = sum(widths)
        for node, width in zip(nodes, widths, strict=True):
            if node is branch:
                overflows = x > MAX_LINE_WIDTH + FORK_WIDTH  # avoid wrapping here: it leaves an empty fork
            else:
                overflows = x > WRAP_WIDTH and x + (remaining if node.label.startswith(" ") else width) > MAX_LINE_WIDTH
            if overflows:
                indent = max((self._branch_starts[fork][0] for fork, _ in self._pending), default=0) + FORK_WIDTH
                if indent > WRAP_WIDTH * 0.6:
                    self._deferred.append((letter := next(self._letters), node))
                    self._draw_note(x + 4, self._y, f"→ {letter}")
                    self.marks.add(DEFERRED_LABEL)
                    break
                self._y += ROW_HEIGHT + NOTE_HEIGHT * has_notes
                x, has_notes = self._draw_note(indent, self._y, WRAP_SYMBOL) + 4, False
                self.marks.add(WRAP_SYMBOL)
            self._draw_token(node, x, width)
            x, remaining = x + width, remaining - width
            has_notes |= bool(node.displaced)
            self._branch_starts[node] = x, self._y
            self._pending += [(node, other) for other in reversed(_get_branches(node)[1:])]
        else:
            if result:
                self._draw_leaf(result, x + 4)
        self._y += NOTE_HEIGHT * has_notes

    def _get_classes(self, node: Node) -> str:
        return self._colours.get_class(node.groups) + ("" if node.returned else " dropped")

    def _draw_token(self, node: Node, x: float, width: float) -> None:
        y = self._y
        markup = svg.draw_line(f"M{x:.1f} {y:g}h{width - GAP:.1f}", self._get_classes(node))
        markup += svg.draw_text(x, y - 5, node.label, classes="" if node.returned else "faint")
        self.marks |= {*self._get_classes(node).split()} | ({node.label} & {SPACE_SYMBOL})
        if node.displaced:
            group, label, _ = node.displaced[0]
            self.marks |= (
                {"displaced"} | ({label[:1], label[-1:]} & {SPACE_SYMBOL}) | ({label[:1]} & {OTHER_PARENT_SYMBOL})
            )
            markup += svg.draw_diamond(x + 2, y + 8, self._colours.get_class({group}))
            markup += svg.draw_text(x + NOTE_INDENT, y + 11.5, label, "note", "faint")
            lines = [f"Group {candidate.group}'s penalty displaced: {candidate.text}" for candidate in node.displaced]
            markup = svg.add_tooltip(lines, markup)
            width = max(width, NOTE_INDENT + svg.measure_text(label, "note"))
        self._add_element(markup, x + width)

    def _draw_leaf(self, result: RankedHypothesis, x: float) -> None:
        """Draw the group and the score."""
        y = self._y
        if result.group < 0:
            badge, width = svg.draw_text(x, y + 3.5, "backfill", "note", "faint"), svg.measure_text("backfill", "note")
        else:
            badge, width = svg.draw_badge(x, y, result.group, self._colours.get_class({result.group})), svg.BADGE_WIDTH
        score = f" {result.score:.3f}".replace("-", "−")
        markup = badge + svg.draw_text(x + width - 3, y + 4, score, classes="score")
        x += width + svg.measure_text(score)
        self._add_element(svg.add_tooltip([self._decode(result.tokens)], markup), x)
        if result.tokens in self._trace.cut:
            self._draw_note(x + 2, y + 4, TRUNCATED_LABEL)
            self.marks.add(TRUNCATED_LABEL)

    def _draw_note(self, x: float, y: float, content: str) -> float:
        """Draw muted text, and return its right x coordinate."""
        end = x + svg.measure_text(content, "note")
        self._add_element(svg.draw_text(x, y - 1, content, "note", "faint"), end)
        return end

    def _add_element(self, markup: str, right: float) -> None:
        self._elements.append(markup)
        self._right = max(self._right, right)


def _get_branches(node: Node) -> list[Node | RankedHypothesis]:
    return [*node.results, *node.children]


def _follow_to_leaf(branch: Node | RankedHypothesis | None) -> tuple[list[Node], RankedHypothesis | None]:
    """Follow first branches to a leaf. Return the nodes and the hypothesis, which is `None` for a dropped beam."""
    nodes = []
    while isinstance(branch, Node):
        nodes.append(branch)
        branch = next(iter(_get_branches(branch)), None)
    return nodes, branch


def _iter_widths(nodes: list[Node]) -> Iterator[float]:
    """Yield each node's width. A note may extend under later tokens, but not past a fork or another note."""
    overhang = 0.0
    for node, next_node in zip_longest(nodes, nodes[1:]):
        width = max(svg.measure_text(node.label), 2) + GAP
        if node.displaced:
            overhang = NOTE_INDENT + svg.measure_text(node.displaced[0].label, "note") + 2 * GAP
        if next_node is None or next_node.displaced or len(_get_branches(node)) > 1:
            width = max(width, overhang)
        overhang -= width
        yield width
