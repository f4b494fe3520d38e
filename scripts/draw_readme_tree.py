"""Redraw docs/tree.svg, the figure in the README."""

from pathlib import Path

from dbs_hf.cli import main

TEXT = "translate English to French: Prices rose sharply last year."
FLAGS = "--model google-t5/t5-small --num-beams 6 --diversity-penalty 0.8 --compare"

if __name__ == "__main__":
    figure_path = Path(__file__).parents[1] / "docs" / "tree.svg"
    raise SystemExit(main(["generate", TEXT, *FLAGS.split(), "--tree", str(figure_path)]))
