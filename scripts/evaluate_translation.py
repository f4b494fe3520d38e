"""Machine translation (the paper's Table 4).

This is `dbs-hf evaluate`, with configs/translation-marian.yaml unless a config comes first.
"""

import sys
from pathlib import Path

from dbs_hf.cli.evaluate import run_script

if __name__ == "__main__":
    sys.exit(run_script(Path(__file__).resolve().parents[1] / "configs" / "translation-marian.yaml", sys.argv[1:]))
