"""Measure `diversity="auto"` and its selections, and write the tables of docs/auto.md and docs/reranking.md."""

import argparse
import re
from pathlib import Path

from auto_study import tables
from auto_study.decoding import DecodedTask
from auto_study.tasks import TASKS

from dbs_hf.evaluation.reports.table import format_markdown_table
from dbs_hf.files import write_atomic

PAGES = [Path(__file__).resolve().parent.parent / "docs" / name for name in ("auto.md", "reranking.md")]
#: By the name in the comment that marks the table on its page.
ROW_BUILDERS = {
    "quality": tables.build_quality_rows,
    "consensus": tables.build_consensus_rows,
    "meaning": tables.build_meaning_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with newstest/ and pascal50s/")
    parser.add_argument("--lists", type=Path, default=Path("runs/auto"), help="the cache directory of n-best lists")
    parser.add_argument("--tables", nargs="+", choices=ROW_BUILDERS, default=ROW_BUILDERS, help="default: all")
    args = parser.parse_args()
    args.lists.mkdir(parents=True, exist_ok=True)

    rows: dict[str, list[tables.Row]] = {table: [] for table in args.tables}
    for name, task in TASKS.items():
        if requested := rows.keys() & task.tables:
            decoded = DecodedTask(name, task, task.load_examples(args.data), args.lists / f"{name}.json")
            for table in requested:
                rows[table] += ROW_BUILDERS[table](decoded)

    def render_table(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n\n{format_markdown_table(rows[match[1]], escape=False)}\n<!-- end -->"

    pattern = rf"(?s)<!-- ({'|'.join(rows)}) -->.*?<!-- end -->"
    for page in PAGES:
        write_atomic(page, re.sub(pattern, render_table, page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()
