"""One job on several ranks. Most tests run the ranks as threads, since each process start imports torch."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.distributed import TCPStore

from dbs_hf.checkpoint import Checkpoint
from dbs_hf.cli import build_parser, job, ranks
from dbs_hf.cli.batch_generator import BatchGenerator
from dbs_hf.errors import DataError, UsageError
from tests.cli.test_stored_files import ARGUMENTS, STORED, read_records
from tests.tiny_checkpoints import SENTENCES

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses SIGKILL")
ROOT = Path(__file__).parents[2]
LINES = [f"{SENTENCES[index % 5][: 5 + index % 23]} {index}" for index in range(90)]


@pytest.fixture
def arguments(checkpoint_paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("\n".join(LINES))
    search = ["-n", "2", "--num-beams=2", "--max-new-tokens=2", "--batch-size=1"]
    return ["--input=in.txt", f"--model={checkpoint_paths['gpt2']}", *search]


@pytest.fixture
def server():
    return TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def run_threads(server, function, rank_count):
    """Call `function(group)` on each rank, and return each one's result or exception."""

    def run_rank(rank):
        return function(ranks.StoreRankGroup(TCPStore("127.0.0.1", server.port), rank, rank_count))

    with ThreadPoolExecutor(rank_count) as executor:
        futures = [executor.submit(run_rank, rank) for rank in range(rank_count)]
    return [future.exception() or future.result() for future in futures]


@pytest.fixture
def run_ranks(server, arguments, monkeypatch):
    """Run the job with one thread per rank. All calls share a store, as the attempts of torchrun do."""
    local, lock = threading.local(), threading.Lock()

    def serialize(function):  # loading and seeding use state of the process
        def call_exclusively(*args, **kwargs):
            with lock:
                return function(*args, **kwargs)

        return call_exclusively

    @contextmanager
    def join_ranks():
        with local.group.monitor_ranks():
            yield local.group

    def run(rank_count, *flags, last_rank_flags=()):
        def run_rank(group):
            local.group = group
            own_flags = last_rank_flags if group.rank == rank_count - 1 else ()
            return job.run_job(build_parser().parse_args(["generate", *arguments, *flags, *own_flags]))

        with monkeypatch.context() as patch:
            patch.setattr(job, "join_ranks", join_ranks)
            patch.setattr(Checkpoint, "load", serialize(Checkpoint.load))
            patch.setattr(BatchGenerator, "generate_results", serialize(BatchGenerator.generate_results))
            return run_threads(server, run_rank, rank_count)

    return run


@pytest.mark.parametrize("flags", [["--batch-size=3"], ["--do-sample"]])
def test_any_rank_count_resumes_to_the_output_of_one_process(run_command, run_ranks, arguments, monkeypatch, flags):
    assert run_command(*arguments, *flags, "--output=expected.csv")[0] == 0
    searched_lines, failure_counts, run_requests = [], [20, 50], Checkpoint.run_requests

    def search_or_fail(self, requests, **options):
        if failure_counts and len(searched_lines) >= failure_counts[0]:
            raise RuntimeError(f"device failure {failure_counts.pop(0)}")
        searched_lines.extend(request.line for request in requests)
        return run_requests(self, requests, **options)

    monkeypatch.setattr(Checkpoint, "run_requests", search_or_fail)
    for rank_count, failure_count in (3, 20), (2, 50):
        errors = run_ranks(rank_count, *flags, "--output=out.csv")
        assert all(f"device failure {failure_count}" in str(error) for error in errors)
    assert run_ranks(4, *flags, "--output=out.csv") == [0] * 4
    assert Path("out.csv").read_bytes() == Path("expected.csv").read_bytes()
    assert len(searched_lines) <= len(LINES) + 2 * 3 * 3  # at most two batches of each rank that was stopped


def test_ranks_share_the_validation_and_the_error_count(run_ranks, capsys):
    Path("in.txt").write_text("\n".join("x" * 99 if index % 20 == 0 else "a" for index in range(50)))
    assert all("3 of 50 inputs are invalid" in str(error) for error in run_ranks(2, "--output=out.jsonl"))
    err = capsys.readouterr().err
    assert [err.count(f"in.txt, line {line} has 99 tokens") for line in (1, 21, 41)] == [1, 1, 1]
    assert run_ranks(2, "--json", "--on-error=record") == [3, 3]
    out, err = capsys.readouterr()
    assert [(each["line"], "error" in each) for each in map(json.loads, out.splitlines())] == [
        (index + 1, index % 20 == 0) for index in range(50)
    ]
    assert err.count("3 of 50 inputs have an error") == 1


@pytest.mark.parametrize("flag", ["--seed=1", "--batch-size=2", "--output=other.jsonl"])
def test_ranks_with_different_commands_are_rejected(run_ranks, flag):
    errors = run_ranks(2, "--output=out.jsonl", last_rank_flags=[flag])
    assert all(f"0 and 1 differ in {flag.partition('=')[0]}" in str(error) for error in errors)
    assert any(isinstance(error, UsageError) for error in errors)
    assert os.listdir() == ["in.txt"]


def test_second_job_on_the_same_output_stops_on_every_rank(run_ranks):
    with job.open_job_store(Path("out.jsonl")):
        first, second = run_ranks(2, "--output=out.jsonl")
    assert isinstance(first, DataError)
    assert str(second) == "rank 1 stops because rank 0 failed: another process is writing out.jsonl"


def test_stalled_rank_blocks_no_other_and_large_results_arrive_whole(server):
    received, is_finished = [], threading.Event()
    results = {1: [["é" * 2_000_000]], 2: [["b" * 3_000_000]]}  # as JSON, the first exceeds the store's limit

    def run_rank(group):
        with group.monitor_ranks(), group.collect_results(received.extend) as submit:
            claims = group.iter_claims("test")
            if group.rank < 2:
                assert is_finished.wait(60)
            claim_count = sum(next(claims) for _ in range(10))
            is_finished.set()
            submit(results.get(group.rank, []))
        return claim_count

    assert run_threads(server, run_rank, 3) == [0, 0, 10]
    assert sorted(received) == results[2] + results[1]


def test_rank_without_heartbeats_stops_the_job(server, monkeypatch):
    def run_rank(group):
        if group.rank == 0:
            with group.monitor_ranks():
                group.all_gather(None)

    monkeypatch.setattr(ranks, "HEARTBEAT_TIMEOUT_SECONDS", 1)
    assert "rank 1 sent no heartbeat" in str(run_threads(server, run_rank, 2)[0])


@pytest.mark.parametrize(("name", "expected"), [(None, "cuda:3"), ("cuda", "cuda:3"), ("cuda:0",) * 2, ("cpu",) * 2])
def test_local_rank_selects_the_gpu(monkeypatch, name, expected):
    current_devices = []
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", current_devices.append)
    assert (ranks.select_device(name), current_devices) == (expected, [3] if expected == "cuda:3" else [])


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_modules(*commands):
    """Run `python -m COMMAND` for all commands at once, and return their combined output. All must succeed."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    with Path("log.txt").open("a") as log:
        options = {"env": environment, "stdout": log, "stderr": log}
        processes = [subprocess.Popen([sys.executable, "-m", *command], **options) for command in commands]
    try:
        statuses = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.terminate()  # a launcher then stops its ranks
    assert statuses == [0] * len(commands), Path("log.txt").read_text()
    return Path("log.txt").read_text()


def test_two_torchrun_agents_restart_a_killed_rank(run_command, arguments):
    assert run_command(*arguments, "--output=expected.jsonl")[0] == 0
    agent = ["torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    agent += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{find_free_port()}", "--rdzv-id=test"]
    command = [*agent, "-m", "tests.cli.failing_rank", "generate", *arguments, "--output=out.jsonl"]
    assert run_modules(command, command).count("of 90 inputs were already done") == 1
    assert Path("killed").exists()
    assert Path("out.jsonl").read_bytes() == Path("expected.jsonl").read_bytes()


def test_accelerate_resumes_a_stored_job_of_version_1_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "job"))
    launcher = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    log = run_modules(
        [*launcher, f"--main_process_port={find_free_port()}", "-m", "dbs_hf", "generate", *ARGUMENTS, "--verbose"]
    )
    assert ("2 of 4 inputs were already done" in log, "rank 1: " in log) == (True, True)
    for actual, expected in zip(read_records("out.jsonl"), read_records("complete.jsonl"), strict=True):
        assert actual == expected | {"candidates": [pytest.approx(each, abs=1e-4) for each in expected["candidates"]]}


def test_sigkill_at_any_line_of_the_writer_loses_and_repeats_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert int(run_modules(["tests.cli.kill_points"])) > 100
