"""`python -m dbs_hf` is the `dbs-hf` command."""

import sys

from dbs_hf.cli import main

sys.exit(main())
