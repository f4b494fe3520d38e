"""Visual question generation (the paper's Table 3).

This is `dbs-hf evaluate`, with configs/vqg-smolvlm-full.yaml unless a config comes first.
"""

import sys
from pathlib import Path

from dbs_hf.cli.evaluate import run_script

if __name__ == "__main__":
    sys.exit(run_script(Path(__file__).resolve().parents[1] / "configs" / "vqg-smolvlm-full.yaml", sys.argv[1:]))
