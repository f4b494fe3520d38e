"""`python -m tests.cli.failing_rank ARGUMENTS` is the command, except that rank 1 gets SIGKILL once.

Rank 0 waits within a batch until then, so the job is unfinished at that point on any machine.
"""

import os
import signal
import sys
import time
from pathlib import Path

from dbs_hf.cli import main
from dbs_hf.cli.batch_generator import BatchGenerator

MARKER_PATH = Path("killed")
generate_results = BatchGenerator.generate_results


def generate_or_kill(generator, *arguments):
    if is_first_attempt and generator.counts["inputs"] >= 4:
        if os.environ["RANK"] == "1":
            MARKER_PATH.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while not MARKER_PATH.exists():
            time.sleep(0.05)
    return generate_results(generator, *arguments)


if __name__ == "__main__":
    is_first_attempt = not MARKER_PATH.exists()
    BatchGenerator.generate_results = generate_or_kill
    sys.exit(main())
