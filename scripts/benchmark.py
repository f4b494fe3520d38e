"""Time dbs_hf against Transformers 4.56.2, the installed Transformers and CTranslate2, alternating in one run.

Needs Linux, an otherwise idle machine, and the `eval` extra for the chart. The peers are installed on first use.

  benchmark.py t5-narrow smollm2 --contenders dbs_hf ctranslate2    only these timings, for tuning
  benchmark.py headline --results DIR                               one section, saved as one JSON file per workload
  benchmark.py --results DIR --resume --page docs/speed.md          the workloads that DIR lacks, then the page
  benchmark.py --device cuda --page docs/speed-gpu.md               the GPU workloads and their page
"""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path

from benchmarking import report
from benchmarking.measurement import WorkerError, WorkerPool, get_median_seconds, measure_workload
from benchmarking.workloads import CONTENDERS, CPU_WORKLOADS, GPU_WORKLOADS, SECTIONS, WORKLOADS, Workload

DEFAULT_SENTENCES = Path(__file__).with_name("benchmarking") / "sentences.txt"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument(
        "workloads",
        nargs="*",
        choices=[*SECTIONS, *WORKLOADS],
        metavar="WORKLOAD",
        help="sections or workloads, by default all for the device: %(choices)s",
    )
    add_argument("--contenders", nargs="+", choices=CONTENDERS, help="time only these, and print no tables")
    add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    add_argument("--rounds", type=int, default=3, help="timed rounds after the first call; fewer for slow peers")
    add_argument("--sentences", type=Path, default=DEFAULT_SENTENCES, help="English sentences, one per line")
    add_argument("--results", type=Path, help="directory for the raw results; the tables cover all results in it")
    add_argument("--resume", action="store_true", help="skip the workloads that have a file in --results")
    add_argument("--page", type=Path, help="also write the tables and the method to this Markdown file")
    add_argument("--peer-directory", type=Path, help="existing `pip install --target` directory with the peers")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    if not arguments.sentences.is_file():
        parser.error(f"--sentences must be a file, got {arguments.sentences}")
    if arguments.peer_directory and not (arguments.peer_directory / "transformers").is_dir():
        parser.error(f"--peer-directory {arguments.peer_directory} has no subdirectory `transformers`")
    if arguments.resume and not arguments.results:
        parser.error("--resume requires --results")
    if arguments.contenders and (arguments.results or arguments.page):
        parser.error("--contenders gives partial results, so it cannot be combined with --results or --page")
    return arguments


def select_workloads(names: list[str], device: str) -> list[Workload]:
    if not names:
        return CPU_WORKLOADS if device == "cpu" else GPU_WORKLOADS
    return [workload for name in names for workload in SECTIONS.get(name) or [WORKLOADS[name]]]


def main() -> None:
    arguments = parse_arguments()
    results = {}
    if arguments.results:
        arguments.results.mkdir(parents=True, exist_ok=True)
        results = {path.stem: json.loads(path.read_bytes()) for path in arguments.results.glob("*.json")}
    failed_workloads = []
    with closing(WorkerPool(arguments.device, arguments.sentences.resolve(), arguments.peer_directory)) as pool:
        for workload in select_workloads(arguments.workloads, arguments.device):
            if arguments.resume and workload.name in results:
                continue
            try:
                result = measure_workload(pool, workload, arguments.rounds, arguments.contenders)
            except WorkerError as error:
                print(f"{workload.name}: {error}", file=sys.stderr)
                failed_workloads.append(workload.name)
                pool.close()
                continue
            results[workload.name] = result
            if arguments.results:
                (arguments.results / f"{workload.name}.json").write_text(json.dumps(result), encoding="utf-8")
            for contender, timing in result["contenders"].items():
                summary = f"{get_median_seconds(timing):.3f} s per round, warm-up {timing['warm_up_seconds']:.3f} s"
                print(f"{workload.name}, {contender}: {summary}", file=sys.stderr)
    if results and not arguments.contenders:
        print(report.render_tables(results))
        if arguments.page:
            report.write_page(arguments.page, results)
    if failed_workloads:
        raise SystemExit(f"Failed workloads: {', '.join(failed_workloads)}")


if __name__ == "__main__":
    main()
