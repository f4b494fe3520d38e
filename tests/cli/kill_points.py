"""`python -m tests.cli.kill_points` kills a writer before each executed line, resumes it, and checks the output.

It forks for each line, so it runs in a process of its own, without torch. It prints the number of lines.
"""

import os
import signal
import sys
from itertools import count
from pathlib import Path

from dbs_hf.cli import job_store, output
from dbs_hf.cli.job_store import Result, open_job_store

BATCHES = [[1, 3], [0], [4, 2]]
ERROR_INDEX = 3


def run_writer(path, log_path):
    with open_job_store(path) as store:
        writer = output.AppendWriter(store)
        writer.header = "header\n"
        store.require_settings({"--seed": 0}, {})
        for batch in BATCHES:
            if indices := [index for index in batch if index not in writer.resume_state]:
                writer.add_results([Result(index, f"record {index}\n", index == ERROR_INDEX) for index in indices])
                with log_path.open("a") as log:
                    print(*indices, file=log)
        return writer.finalize_output()


def kill_at_line(line_count):
    executed_counts = count(1)

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (output.__file__, job_store.__file__):
            return None
        if event == "line" and next(executed_counts) == line_count:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


if __name__ == "__main__":
    for line_count in count(1):
        path, log_path = Path(f"{line_count}.csv"), Path(f"{line_count}.log")
        log_path.touch()
        if not (pid := os.fork()):
            kill_at_line(line_count)
            run_writer(path, log_path)
            os._exit(0)
        if not os.waitpid(pid, 0)[1]:
            break
        assert run_writer(path, log_path) == 1
        assert path.read_text() == "header\n" + "".join(f"record {index}\n" for index in range(5))
        stored_indices = log_path.read_text().split()
        assert len(stored_indices) == len(set(stored_indices))
    print(line_count)
