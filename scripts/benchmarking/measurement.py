"""Runs the contenders of a workload alternately, in worker processes."""

import json
import statistics
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarking.peers import CACHE_DIRECTORY, build_peer_environment
from benchmarking.workloads import CT2, CT2_INT8, DBS, DBS_CONTENDERS, OLD_GROUP, OLD_PLAIN, Workload

type Result = dict[str, Any]

#: Contenders that run in another contender's process.
_SHARED_PROCESSES = {OLD_PLAIN: OLD_GROUP, CT2_INT8: CT2}
_PEER_PROCESSES = (OLD_GROUP, CT2)
_COLD_START_PROCESSES = (DBS, OLD_GROUP)
#: A peer gets no further round once its timed rounds total this many seconds.
_CPU_PEER_SECONDS, _GPU_PEER_SECONDS = 5.0, 0.5


class WorkerError(RuntimeError):
    """A worker process exited before it responded."""


class WorkerPool:
    """Named worker processes, which start on their first request and persist across workloads."""

    def __init__(self, device: str, sentences_path: Path, peer_directory: Path | None) -> None:
        self.device, self.sentences_path = device, sentences_path
        self._peer_directory = peer_directory
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def start_process(self, name: str) -> subprocess.Popen[str]:
        if name not in self._processes:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", "benchmarking.worker", self.device, str(self.sentences_path)],
                env=build_peer_environment(self._peer_directory) if name in _PEER_PROCESSES else None,
                cwd=Path(__file__).resolve().parents[1],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        return self._processes[name]

    def call_method(self, contender: str, method: str, *arguments: Any) -> Any:
        process = self.start_process(_SHARED_PROCESSES.get(contender, contender))
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):  # an exited worker is reported below
            print(json.dumps([method, *arguments]), file=process.stdin, flush=True)
        if not (response := process.stdout.readline()):
            raise WorkerError(f"the worker of {contender} exited with status {process.wait()} in {method}")
        return json.loads(response)

    def stop_process(self, name: str) -> None:
        if process := self._processes.pop(name, None):
            with suppress(BrokenPipeError), process:
                process.kill()

    def close(self) -> None:
        for name in list(self._processes):
            self.stop_process(name)


def get_median_seconds(timing: Result) -> float:
    return statistics.median(timing["round_seconds"])


def _load_workload(pool: WorkerPool, workload: Workload, contenders: list[str]) -> None:
    contenders_by_process = defaultdict(list)
    for contender in contenders:
        contenders_by_process[_SHARED_PROCESSES.get(contender, contender)].append(contender)
    if workload.has_random_checkpoint and not (CACHE_DIRECTORY / f"random-{workload.model}").exists():
        # 4.56.2 saves the random weights, because only its files load in both releases.
        pool.call_method(OLD_GROUP, "resolve_checkpoint", workload.model)
    if workload.cold_start:
        for name in _COLD_START_PROCESSES:
            pool.stop_process(name)
    for name in contenders_by_process:
        pool.start_process(name)
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(pool.call_method, name, "load_workload", workload.name, process_contenders)
            for name, process_contenders in contenders_by_process.items()
        ]
    for future in futures:
        future.result()


def measure_workload(pool: WorkerPool, workload: Workload, round_count: int, selection: list[str] | None) -> Result:
    """Time the workload's contenders and variants, or only the contenders in `selection`."""
    contenders = selection or [DBS, *workload.baselines]
    _load_workload(pool, workload, contenders)
    calls: dict[str, tuple[str, dict[str, Any]]] = {contender: (contender, {}) for contender in contenders}
    if not selection:
        calls |= {label: (DBS, overrides) for label, overrides in workload.variants.items()}

    timings: dict[str, Result] = {}
    for label, (contender, overrides) in calls.items():
        if contender not in DBS_CONTENDERS and not workload.cold_start:  # a peer's first call is not reported
            overrides = {"min_new_tokens": 2, "max_new_tokens": 2}
        seconds = pool.call_method(contender, "time_batches", contender, 1, overrides)
        timings[label] = {"warm_up_seconds": seconds, "round_seconds": []}

    peer_seconds = _CPU_PEER_SECONDS if pool.device == "cpu" else _GPU_PEER_SECONDS
    for _ in range(round_count):
        for label, (contender, overrides) in calls.items():
            round_seconds = timings[label]["round_seconds"]
            if contender in DBS_CONTENDERS or sum(round_seconds) < peer_seconds:
                seconds = pool.call_method(contender, "time_batches", contender, workload.batch_count, overrides)
                round_seconds.append(seconds)

    result: Result = {"contenders": timings, "round_count": round_count, "sentences": pool.sentences_path.name}
    if not selection:
        result |= pool.call_method(DBS, "describe_environment")
        result["packed_bytes"] = pool.call_method(DBS, "get_packed_bytes")
        for contender in timings.keys() & _COLD_START_PROCESSES:
            timings[contender]["memory_bytes"] = pool.call_method(contender, "get_memory_growth")
        if workload.build_dtype:
            result |= pool.call_method(DBS, "measure_weight_read", workload.name, DBS)
    return result
