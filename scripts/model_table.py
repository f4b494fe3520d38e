"""Write the table in docs/models.md from the architectures that the tests sweep. Run it from the checkout's root."""

import runpy
from pathlib import Path

from dbs_hf.evaluation.reports.table import format_markdown_table

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "models.md"
HEADER = "| Architecture | Class | Decoder | What it tests |\n"


def table() -> str:
    architectures = runpy.run_path(str(ROOT / "tests" / "architectures.py"))["ARCHITECTURES"]
    rows = [
        {"Architecture": name, "Class": f"`{a.model_class}`", "Decoder": a.decoder, "What it tests": a.feature}
        for name, a in architectures.items()
    ]
    return format_markdown_table(rows, escape=False)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + table(), encoding="utf-8")
