"""Write the tables of docs/results.md from run directories: `python scripts/results_tables.py [RUNS]`.

Each table is between the comments `<!-- KIND RUN ARGUMENTS -->` and `<!-- end -->`, KIND being a key of `ROW_BUILDERS`.
Each run's `results.json` is copied to docs/results/, so that the page can be regenerated without the run.
A table with neither file is left unchanged.
"""

import json
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from dbs_hf.evaluation.reports.table import ReportRow, format_markdown_table
from dbs_hf.files import write_atomic

PAGE = Path(__file__).resolve().parent.parent / "docs" / "results.md"
SYMBOLS = {"diversity_penalty": "λ", "num_beam_groups": "G", "num_beams": "B"}
Tables = dict[str, list[ReportRow]]


def build_score_rows(tables: Tables, test_set: str, *columns: str) -> list[ReportRow]:
    """Return beam search's scores and each other method's relative gain. `*_share` columns stay absolute."""
    beam = next(row for row in tables[test_set] if row["method"] == "beam")
    differences = {(row["method"], row["column"]): row for row in tables[f"{test_set}.differences"]}

    def get_cell(row: ReportRow, column: str) -> str | float | None:
        if column.endswith("_share"):
            return f"{row[column]:.1%}"
        if row is beam or not beam[column]:
            return row[column]
        difference = differences[row["method"], column]
        return _format_gain(*(100 * difference[key] / beam[column] for key in ("difference", "low", "high")))

    rows = [beam, *(row for row in tables[test_set] if row is not beam and row["method"] != "greedy")]
    strengths = {row["method"]: _format_strength(json.loads(row["options"])) for row in tables["run.methods"]}
    return [
        {"Method": row["method"], "Strength": strengths[row["method"]]}
        | {name: get_cell(row, name) for name in columns}
        for row in rows
    ]


def build_subset_rows(tables: Tables, test_set: str, methods: str, *columns: str) -> list[ReportRow]:
    """Return the score rows of beam search and of the comma-separated `methods`."""
    return [
        row for row in build_score_rows(tables, test_set, *columns) if row["Method"] in ("beam", *methods.split(","))
    ]


def build_paper_rows(tables: Tables, test_set: str, method: str) -> list[ReportRow]:
    """Return the measured and published gains of `method`."""
    return [
        {
            "Score": row["column"],
            method: _format_gain(row["difference_percent"], row["low_percent"], row["high_percent"]),
            "Paper": f"{row['paper_percent']:+.1f}%",
            "Verdict": row["verdict"],
        }
        for row in tables[f"{test_set}.paper"]
        if row["method"] == method and row["low_percent"] is not None
    ]


def build_curve_rows(tables: Tables, *options: str) -> list[ReportRow]:
    """Return, for each value of each option, the oracle scores of beam search and of the curve's method."""
    points: dict[str, ReportRow] = {}
    for option in options:
        for row in tables[f"curve.{option}"]:
            name = f"{SYMBOLS[option]} = {row[option]:g}"
            point = points.setdefault(name, {"Setting": name})
            if row["method"] == "beam":
                point["Beam search's oracle"] = row["oracle"]
            else:
                gain = (100 * row[key] / point["Beam search's oracle"] for key in ("oracle_gain", "low", "high"))
                point |= {"Oracle": row["oracle"], "Gain": _format_gain(*gain), "distinct_4": row["distinct_4"]}
    return list(points.values())


ROW_BUILDERS: dict[str, Callable[..., list[ReportRow]]] = {
    "scores": build_score_rows,
    "subset": build_subset_rows,
    "paper": build_paper_rows,
    "curves": build_curve_rows,
}


def _format_strength(options: dict[str, float]) -> str | None:
    value = options.get("diversity_penalty", options.get("strength"))
    return None if value is None else f"{value:g}"


def _format_gain(difference: float, low: float, high: float) -> str:
    return f"{difference:+.1f}% [{low:+.1f}, {high:+.1f}]"


def update_page(page: Path, runs_directory: Path) -> None:
    def render_table(match: re.Match[str]) -> str:
        kind, run, *arguments = match[1].split()
        copy_path, results_path = page.with_suffix("") / f"{run}.json", runs_directory / run / "results.json"
        if results_path.exists():
            copy_path.parent.mkdir(exist_ok=True)
            shutil.copyfile(results_path, copy_path)
        if not copy_path.exists():
            print(f"No results of {run}: the table `{match[1]}` is unchanged.", file=sys.stderr)
            return match[0]
        rows = ROW_BUILDERS[kind](json.loads(copy_path.read_text(encoding="utf-8"))["tables"], *arguments)
        return f"<!-- {match[1]} -->\n\n{format_markdown_table(rows)}\n<!-- end -->"

    text = re.sub(r"<!-- (.+?) -->.*?<!-- end -->", render_table, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    write_atomic(page, text)


if __name__ == "__main__":
    update_page(PAGE, Path(sys.argv[1] if len(sys.argv) > 1 else "runs"))
