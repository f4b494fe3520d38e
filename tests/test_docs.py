"""The manual's examples print what it shows, its links resolve, and its tables match their data."""

import json
import re
import shutil
from pathlib import Path

import pytest

from scripts.save_outputs import render_page_outputs
from tests.architectures import ARCHITECTURES

ROOT = Path(__file__).parent.parent
DOCS_DIRECTORY = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]


def read_page(path):
    return path.read_text(encoding="utf-8")


def parse_table_rows(text):
    """Return the cells of the first Markdown table in `text`, without its header."""
    lines = re.search(r"(?m)(^\|.*\n)+", text)[0].splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]


def get_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_page(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if "```python\n" in read_page(page)], ids=lambda p: p.name)
def test_examples_print_exactly_the_documented_output(page, tmp_path, monkeypatch):
    """After an intended change, `python scripts/save_outputs.py PAGE` saves the new output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    shutil.copy(DOCS_DIRECTORY / "call.ogg", tmp_path / "docs")
    assert render_page_outputs(page).splitlines() == read_page(page).splitlines()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_files_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", read_page(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_anchors_exist(page):
    links = re.findall(r"\]\(([^):#]*\.md)?#([^)]+)\)", read_page(page))
    assert [(name, anchor) for name, anchor in links if anchor not in get_anchors(page.parent / (name or page))] == []


def test_architecture_table_lists_the_tested_architectures():
    rows = parse_table_rows(read_page(DOCS_DIRECTORY / "models.md").partition("## Tested architectures")[2])
    assert sorted(row[0] for row in rows) == sorted(ARCHITECTURES)


def test_gains_compared_with_the_paper_match_the_stored_results():
    tables = re.findall(
        r"(?s)<!-- paper (\S+) (\S+) (\S+) -->(.*?)<!-- end -->", read_page(DOCS_DIRECTORY / "results.md")
    )
    assert tables
    for run_name, split, method, table in tables:
        stored_tables = json.loads((DOCS_DIRECTORY / "results" / f"{run_name}.json").read_bytes())["tables"]
        stored_rows = {row["column"]: row for row in stored_tables[f"{split}.paper"] if row["method"] == method}
        for metric, gain, published_gain, _ in parse_table_rows(table):
            keys = ("difference_percent", "low_percent", "high_percent", "paper_percent")
            numbers = [float(number) for number in re.findall(r"[+-][\d.]+", f"{gain} {published_gain}")]
            assert numbers == pytest.approx([stored_rows[metric][key] for key in keys], abs=0.051)
