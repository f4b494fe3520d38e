"""Measure `dbs-hf generate` as a job, for docs/jobs.md. Imports and model loading are outside every timing.

python scripts/measure_job.py overhead   CPU time per row and peak memory of one process, with a constant-time search
python scripts/measure_job.py writer     CPU time per row of a rank 0 that only reads the input and writes the output
python scripts/measure_job.py scaling    wall time of two ranks against one, with one thread each; needs idle cores
"""

import argparse
import csv
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import repeat
from pathlib import Path
from typing import Any
from unittest.mock import patch

from dbs_hf import cli
from dbs_hf.cli.ranks import StoreRankGroup
lazy from dbs_hf.checkpoint import Candidate, Checkpoint

MODEL = "google-t5/t5-small"
PREFIX = "translate English to French:"
DEFAULT_ROW_COUNTS = {"overhead": 1_000_000, "writer": 100_000, "scaling": 1024}
SENTENCE_PARTS = (
    ("The committee", "My neighbour", "A young engineer", "The old museum", "Our school", "The city council"),
    ("rejected", "announced", "quietly paid for", "never mentioned", "will discuss", "has approved"),
    ("the new bridge", "a plan for cheaper housing", "two more concerts", "the report on clean water"),
    ("last week.", "after a long debate.", "in spite of the rain.", "before the end of the summer holidays."),
)


def write_table(path: Path, row_count: int) -> None:
    generator = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows([index, " ".join(map(generator.choice, SENTENCE_PARTS))] for index in range(row_count))


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def run_rank(measurement: str, directory: Path, row_count: int) -> None:
    """Run the command in this process, and save its timings in `directory`."""
    checkpoint = Checkpoint.load(MODEL, "cpu")
    rank, searched_count = int(os.environ.get("RANK", 0)), 0
    peaks: dict[str, float] = {}
    candidates = [
        Candidate("Le comité a rejeté le nouveau pont hier.", -0.4321, group, (1,) * 12) for group in range(4)
    ]

    def return_constant_lists(requests: list[Any], **_: Any) -> list[list[Candidate]]:
        nonlocal searched_count
        searched_count += len(requests)
        if searched_count >= row_count // 10 and not peaks:
            peaks["early_megabytes"] = get_peak_megabytes()
        return [candidates] * len(requests)

    if measurement == "scaling":
        checkpoint(["Thank you."] * 2, prefix=PREFIX, num_beams=4)  # packs the weights and runs the parity check
    else:
        patch.object(checkpoint, "run_requests", return_constant_lists).start()
    if measurement == "writer" and rank == 0:
        patch.object(StoreRankGroup, "iter_claims", lambda *_: repeat(False)).start()
    arguments = ["generate", "--input", directory / "in.csv", "--column", "text", "--output", directory / "out.jsonl"]
    arguments += ["--model", MODEL, "--prefix", PREFIX, "--num-beams", 4, "--device", "cpu"]
    with patch.object(Checkpoint, "load", return_value=checkpoint):
        start_time, start_cpu_time = time.time(), time.process_time()
        if status := cli.main(list(map(str, arguments))):
            sys.exit(status)
    report = {"start": start_time, "end": time.time(), "cpu_seconds": time.process_time() - start_cpu_time}
    (directory / f"{rank}.json").write_text(json.dumps(report | peaks | {"megabytes": get_peak_megabytes()}))


def launch_job(measurement: str, rank_count: int, row_count: int, directory: Path) -> list[dict[str, float]]:
    """Return each rank's report."""
    directory.mkdir()
    write_table(directory / "in.csv", row_count)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *(launcher if rank_count == 2 else []), __file__, measurement]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    subprocess.run([*command, f"--rows={row_count}", f"--job-directory={directory}"], env=environment, check=True)
    with (directory / "out.jsonl").open("rb") as file:
        assert sum(1 for _ in file) == row_count
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(rank_count)]


def print_measurement(measurement: str, row_count: int, directory: Path) -> None:
    if measurement == "scaling":
        seconds = []
        for rank_count in (1, 2):
            reports = launch_job(measurement, rank_count, row_count, directory / str(rank_count))
            seconds.append(max(each["end"] for each in reports) - max(each["start"] for each in reports))
        is_identical = (directory / "1/out.jsonl").read_bytes() == (directory / "2/out.jsonl").read_bytes()
        print(f"{row_count} rows: one rank {seconds[0]:.1f} s, two ranks {seconds[1]:.1f} s")
        print(f"speedup {seconds[0] / seconds[1]:.2f}; identical output files: {is_identical}")
        return
    report, *_ = launch_job(measurement, 1 if measurement == "overhead" else 2, row_count, directory / "job")
    print(f"{row_count} rows: {report['cpu_seconds'] / row_count * 1e6:.0f} µs of CPU time per row on rank 0")
    if measurement == "overhead":
        print(f"peak memory: {report['early_megabytes']:.0f} MB after a tenth, {report['megabytes']:.0f} MB at the end")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=DEFAULT_ROW_COUNTS)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--job-directory", type=Path, help=argparse.SUPPRESS)  # given to the ranks
    args = parser.parse_args()
    row_count = args.rows or DEFAULT_ROW_COUNTS[args.measurement]
    if args.job_directory:
        run_rank(args.measurement, args.job_directory, row_count)
        return
    with tempfile.TemporaryDirectory() as directory:
        print_measurement(args.measurement, row_count, Path(directory))


if __name__ == "__main__":
    main()
