"""Run notebooks and pages of the manual, and save each with its output.

A page's output is any `text` block that directly follows a `python` block. With no arguments, this runs all notebooks
and docs/recipes.md.
"""

import argparse
import contextlib
import io
import re
import sys
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
_EXAMPLE = re.compile(r"^(```python\n(.*?)^```\n)(\n```text\n.*?^```\n)?", re.MULTILINE | re.DOTALL)


def render_page_outputs(page: Path) -> str:
    """Run the Python blocks of `page` in order, as one program, and return its text with their output updated."""
    namespace = {"__name__": __name__}

    def run_example(example: re.Match[str]) -> str:
        block, code, output = example.groups()
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            exec(compile(code, page.name, "exec"), namespace)
        return f"{block}\n```text\n{stdout.getvalue()}```\n" if output else block

    return _EXAMPLE.sub(run_example, page.read_text(encoding="utf-8"))


def run_notebook(notebook: Any) -> Any:
    NotebookClient(
        notebook, record_timing=False, store_widget_state=False, coalesce_streams=True, timeout=600
    ).execute()
    for cell in notebook.cells:
        # Warnings depend on the environment that ran the notebook, so they are printed and not saved.
        for output in [output for output in cell.get("outputs", []) if output.get("name") == "stderr"]:
            sys.stderr.write(output.text)
            cell.outputs.remove(output)
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_paths = [*sorted(ROOT.glob("notebooks/*.ipynb")), ROOT / "docs" / "recipes.md"]
    parser.add_argument("files", nargs="*", type=Path, default=default_paths)
    for path in [path.resolve() for path in parser.parse_args().files]:
        if path.suffix == ".ipynb":
            nbformat.write(run_notebook(nbformat.read(path, as_version=4)), path)
        else:
            path.write_text(render_page_outputs(path), encoding="utf-8")


if __name__ == "__main__":
    main()
