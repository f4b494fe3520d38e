"""The notebooks run from top to bottom, and are saved with their output."""

import re
from pathlib import Path

import nbformat
import pytest

from scripts.save_outputs import run_notebook
from tests import tiny_checkpoints as tiny

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)


def get_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def get_tree_outputs(notebook):
    return [output for output in get_outputs(notebook) if "Search tree" in output.get("data", {}).get("text/html", "")]


def load_with_inputs(name, **values):
    """Load a notebook with these variables reassigned in its first code cell."""
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / name, as_version=4)
    cell = next(cell for cell in notebook.cells if cell.cell_type == "code")
    for variable, value in values.items():
        cell.source, replacement_count = re.subn(rf"(?m)^{variable} = .*", f"{variable} = {value!r}", cell.source)
        assert replacement_count == 1
    return notebook


@parametrize_notebooks
def test_notebook_is_saved_with_the_output_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert get_tree_outputs(notebook)
    assert not [output for output in get_outputs(notebook) if output.get("name") == "stderr"]
    assert not re.search(r"site-packages|/(home|Users|root|tmp)/", str(get_outputs(notebook)))
    assert path.stat().st_size < 300_000


@pytest.mark.notebooks
@parametrize_notebooks
def test_notebook_runs_and_draws_its_trees(path):
    saved, executed = nbformat.read(path, as_version=4), run_notebook(nbformat.read(path, as_version=4))
    assert len(get_tree_outputs(executed)) == len(get_tree_outputs(saved))
    assert "truncated" not in str(get_outputs(executed))


@pytest.mark.notebooks
@pytest.mark.parametrize("save_checkpoint", [tiny.save_blip, tiny.save_vit_gpt2])
def test_one_line_switches_the_captioning_model(save_checkpoint, tmp_path):
    notebook = load_with_inputs("2_images.ipynb", MAX_NEW_TOKENS=4)
    [cell] = [cell for cell in notebook.cells if cell.source.endswith("MODEL = SMOLVLM")]
    cell.source = cell.source.removesuffix("SMOLVLM") + repr(str(save_checkpoint(tmp_path / "model")))
    assert len(get_tree_outputs(run_notebook(notebook))) == 1
    assert "only writes captions" in str(get_outputs(notebook))
    assert "[truncated]" in get_tree_outputs(notebook)[0].data["text/plain"]


@pytest.mark.notebooks
def test_tutorial_searches_match_on_a_short_sentence():
    notebook = run_notebook(load_with_inputs("3_how_it_works.ipynb", SENTENCE="Thank you.", REFERENCES=["Merci."]))
    assert "Merci." in get_tree_outputs(notebook)[-1].data["text/plain"]


@pytest.mark.notebooks
def test_tutorial_runs_without_a_penalty_and_marks_every_truncated_hypothesis():
    notebook = run_notebook(load_with_inputs("3_how_it_works.ipynb", LAMBDA=0, MAX_NEW_TOKENS=3, REFERENCES=[]))
    cells = [cell for cell in notebook.cells if cell.cell_type == "code" and "{format_hypothesis(" in cell.source]
    lines = [line for cell in cells for output in cell.outputs for line in output.text.splitlines() if "Nous" in line]
    assert len(lines) > 20 and all("[truncated]" in line for line in lines)


@parametrize_notebooks
def test_notebook_links_resolve_under_the_documented_launch(path):
    """Jupyter serves no file above the directory that it is given, so the command must name none."""
    assert "\njupyter lab\n" in (NOTEBOOK_DIRECTORY.parent / "docs/tree.md").read_text(encoding="utf-8")
    prose = "".join(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "markdown")
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (path.parent / target).exists()] == []


@parametrize_notebooks
def test_notebook_has_no_output_widget(path):
    """nbclient responds to such a widget on the socket where it awaits the cell's reply.

    A reply that arrives just before is then missed, and the run waits for the cell's timeout with an idle kernel.
    """
    code = "".join(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code")
    assert not re.search(r"\b(interact\w*|Output)\(", code)
