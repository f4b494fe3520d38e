"""Format tables as Markdown and as CSV, escaping text cells in both."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dbs_hf.files import escape_csv_formula
from dbs_hf.printable import get_display_width

ReportRow = dict[str, Any]


class PlotPoint(NamedTuple):
    method: str
    x: float
    panel: str
    comparison: ReportRow  # see `scores.compare_scores`


@dataclass(frozen=True)
class ReportTable:
    """`rows` have full precision, for CSV and JSON. `display_rows` replace them in Markdown, if given."""

    name: str
    title: str
    note: str
    rows: list[ReportRow]
    display_rows: list[ReportRow] | None = None
    plot_points: Sequence[PlotPoint] = ()

    def to_markdown(self) -> str:
        return f"## {self.title}\n\n{self.note}\n\n{format_markdown_table(self.display_rows or self.rows)}"


def format_markdown_table(rows: Sequence[Mapping[str, Any]], *, escape: bool = True, align: bool = False) -> str:
    """The keys of `rows` are the header. Pass `escape=False` if the cells are already Markdown.

    With `align`, cells are padded to line up in a fixed-width font: the first column left, the others right.
    """
    header = _get_columns(rows)
    lines = [header, ["---"] * len(header), *([format_cell(row.get(key)) for key in header] for row in rows)]
    if escape:
        lines = [list(map(escape_markdown, line)) for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in (_align_columns(lines) if align else lines))


def _align_columns(lines: list[list[str]]) -> list[list[str]]:
    """`lines[1]` is the delimiter row."""
    columns = []
    for index, cells in enumerate(zip(*lines, strict=True)):
        width = max(map(get_display_width, cells))
        paddings = [" " * (width - get_display_width(cell)) for cell in cells]
        padded = [padding + cell if index else cell + padding for cell, padding in zip(cells, paddings, strict=True)]
        columns.append([padded[0], "-" * width, *padded[2:]])
    return list(map(list, zip(*columns, strict=True)))


def format_cell(cell: Any, sign: str = "") -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "–"
    return f"{cell:{sign}.{2 if abs(cell) >= 2 else 3}f}" if isinstance(cell, float) else str(cell)


def escape_markdown(text: str) -> str:
    """Leave "]" unescaped unless "(" or "[" follows, and "_" inside a word: neither is markup there."""
    return re.sub(r"[\\|*`<>&~]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def format_csv_table(rows: list[ReportRow]) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, _get_columns(rows), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _escape_csv_cell(cell) for key, cell in row.items()} for row in rows)
    return buffer.getvalue()


def _get_columns(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _escape_csv_cell(cell: Any) -> Any:
    """A spreadsheet evaluates text that starts like a formula, and starts a row at an unquoted carriage return."""
    if isinstance(cell, str):
        return escape_csv_formula(re.sub(r"\r\n?", "\n", cell))
    return "" if isinstance(cell, float) and math.isnan(cell) else cell
