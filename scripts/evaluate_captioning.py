"""Image captioning (the paper's Tables 1 and 2).

This is `dbs-hf evaluate`, with configs/coco-blip.yaml unless a config comes first.
"""

import sys
from pathlib import Path

from dbs_hf.cli.evaluate import run_script

if __name__ == "__main__":
    sys.exit(run_script(Path(__file__).resolve().parents[1] / "configs" / "coco-blip.yaml", sys.argv[1:]))
