"""Check docs/results.md against the stored scores, and its script against values computed on paper."""

import json
import re
from pathlib import Path

import pytest

from scripts.results_tables import update_page

DOCS = Path(__file__).parents[2] / "docs"


def test_page_gains_equal_the_ratios_of_the_stored_scores():
    """The script derives gains from the `.differences` tables; this test uses only the raw scores."""
    page = (DOCS / "results.md").read_text(encoding="utf-8")
    blocks = re.findall(r"(?s)<!-- (?:scores|subset) (\S+) (\S+) .*?-->(.*?)<!-- end -->", page)
    assert len(blocks) == 6
    for run_name, test_set, table in blocks:
        tables = json.loads((DOCS / f"results/{run_name}.json").read_text(encoding="utf-8"))["tables"]
        scores = {row["method"]: row for row in tables[test_set]}
        header, _, *rows = (line.strip("| ").split(" | ") for line in table.strip().splitlines())
        for method, _, *cells in rows:
            for column, cell in zip(header[2:], cells, strict=True):
                expected = scores[method][column]
                if column.endswith("_share"):
                    expected *= 100
                elif method != "beam":
                    expected = 100 * (expected / scores["beam"][column] - 1)
                assert float(cell.split("%")[0]) == pytest.approx(expected, abs=0.0501 if "%" in cell else 0.00501)


def test_script_formats_known_results_and_reuses_its_copy(tmp_path):
    gain = {"method": "dbs", "column": "bleu@4", "difference": 2.0, "low": -1.0, "high": 4.0}
    percentages = {"difference_percent": 5.0, "low_percent": -2.5, "high_percent": 10.0, "paper_percent": 1.8}
    tables = {
        "news": [
            {"method": "beam", "bleu@4": 40.0, "cut_share": 0},
            {"method": "dbs", "bleu@4": 42.0, "cut_share": 0.25},
        ],
        "news.differences": [gain],
        "news.paper": [gain | percentages | {"verdict": "unclear"}],
        "run.methods": [
            {"method": "beam", "options": "{}"},
            {"method": "dbs", "options": '{"diversity_penalty": 0.8}'},
        ],
        "curve.num_beams": [
            {"method": "beam", "num_beams": 5, "oracle": 20.0},
            {"method": "dbs", "num_beams": 5, "oracle": 23.0, "oracle_gain": 3, "low": 1, "high": 4, "distinct_4": 0.5},
        ],
    }
    (tmp_path / "run").mkdir()
    (tmp_path / "run/results.json").write_text(json.dumps({"tables": tables}))
    directives = ["scores run news bleu@4 cut_share", "paper run news dbs", "curves run num_beams"]
    template = "".join(f"<!-- {line} -->\n<!-- end -->\n" for line in directives) + "<!-- paper absent -->x<!-- end -->"
    page = tmp_path / "page.md"
    for runs_directory in tmp_path, tmp_path / "missing":
        page.write_text(template)
        update_page(page, runs_directory)
        assert {
            "| beam | – | 40.00 | 0.0% |",
            "| dbs | 0.8 | +5.0% [-2.5, +10.0] | 25.0% |",
            "| bleu@4 | +5.0% [-2.5, +10.0] | +1.8% | unclear |",
            "| B = 5 | 20.00 | 23.00 | +15.0% [+5.0, +20.0] | 0.500 |",
            "<!-- paper absent -->x<!-- end -->",
        } <= set(page.read_text(encoding="utf-8").splitlines())
