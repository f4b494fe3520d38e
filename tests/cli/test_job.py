"""`--output`: table input and output, and resuming interrupted jobs."""

import csv
import errno
import io
import json
import os
import shutil
import sqlite3
import sys
import threading
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from dbs_hf.checkpoint import Candidate, Checkpoint
from tests.tiny_checkpoints import SENTENCES

ROWS = [
    {"id": f"{number:03}", "text": SENTENCES[number % 5][: 30 - number // 2], "note": ' é, "1.50"\n-x'}
    for number in range(40)
]
ROWS[7] |= {"text": "", "note": "=A1"}


@pytest.fixture
def run_job(run_command, checkpoint_paths, tmp_path, monkeypatch):
    """Run a job on a table in a temporary directory. Later arguments take precedence."""
    monkeypatch.chdir(tmp_path)
    with open("in.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ROWS[0])
        writer.writeheader()
        writer.writerows(ROWS)
    table = ["--input", "in.csv", "--column", "text", "--model", checkpoint_paths["gpt2"]]
    search = ["--num-beams", 2, "--max-new-tokens", 2, "--batch-size", 2]
    return lambda output, *arguments: run_command(*table, *search, "--output", output, *arguments)


@pytest.fixture
def search_spy(monkeypatch):
    """The labels of the inputs searched so far. Raises KeyboardInterrupt once there are `interrupt_at`."""

    class SearchSpy(list):
        interrupt_at = None

    spy, run_requests = SearchSpy(), Checkpoint.run_requests

    def record_labels(self, requests, **options):
        if spy.interrupt_at is not None and len(spy) >= spy.interrupt_at:
            spy.interrupt_at = None
            raise KeyboardInterrupt
        spy.extend(request.label for request in requests)
        return run_requests(self, requests, **options)

    monkeypatch.setattr(Checkpoint, "run_requests", record_labels)
    return spy


def test_input_columns_are_preserved(run_job):
    assert run_job("out.jsonl")[:2] == run_job("out.csv")[:2] == (0, "")
    records = list(map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines()))
    assert [{key: record[key] for key in ROWS[0]} for record in records] == ROWS
    assert [record["line"] for record in records[:3]] == [2, 4, 6]
    with open("out.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [{key: row[key] for key in ROWS[0]} for row in rows if row["rank"] in ("1", "")] == ROWS
    assert [float(row["score"]) for row in rows if row["rank"]] == [
        candidate["score"] for record in records for candidate in record["candidates"]
    ]


@pytest.mark.parametrize(("suffix", "arguments"), [("jsonl", []), ("csv", ["--do-sample"])])
def test_resumed_job_repeats_no_search_and_matches_an_uninterrupted_job(run_job, search_spy, suffix, arguments):
    run_job(f"whole.{suffix}", *arguments)
    search_spy.clear()
    for interrupt_at in (1, 9, 35):
        search_spy.interrupt_at = interrupt_at
        status, _, err = run_job(f"out.{suffix}", *arguments)
        assert (status, "the same command to resume" in err) == (130, True)
    assert run_job(f"out.{suffix}", *arguments)[0] == run_job(f"out.{suffix}", *arguments)[0] == 0
    assert len(search_spy) == len(set(search_spy)) == len(ROWS) - 1  # one row is blank
    assert Path(f"out.{suffix}").read_bytes() == Path(f"whole.{suffix}").read_bytes()


def test_partial_write_is_completed_on_resume(run_job, search_spy, monkeypatch):
    run_job("whole.csv")
    search_spy.clear()
    complete, fsync = Path("whole.csv").read_bytes(), os.fsync

    def raise_disk_full(file):
        if os.fstat(file).st_size > 900:
            os.ftruncate(file, 900)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    status, _, err = run_job("out.csv")
    assert (status, err.splitlines()[-1]) == (1, "dbs-hf: error: out.csv: No space left on device")
    monkeypatch.setattr(os, "fsync", fsync)
    assert (run_job("out.csv")[0], len(search_spy), Path("out.csv").read_bytes()) == (0, len(ROWS) - 1, complete)

    os.truncate("out.csv", len(complete) // 2)  # as after an interrupted copy
    assert (run_job("out.csv")[0], Path("out.csv").read_bytes()) == (0, complete)


def test_resume_rejects_changed_settings_or_modified_output(run_job, search_spy, checkpoint_paths):
    search_spy.interrupt_at = 20
    run_job("out.jsonl")
    path, original = Path("out.jsonl"), Path("out.jsonl").read_bytes()
    Path("other.csv").write_bytes(Path("in.csv").read_bytes().replace(b"039", b"39"))
    for arguments, message in [
        (["--num-beams", 3], "started with --num-beams 2, not 3"),
        (["--diversity", "ngram"], '--diversity unset, not "ngram"'),
        (["--dtype", "bfloat16"], '--dtype "float32", not "bfloat16"'),
        (["--model", checkpoint_paths["chat"]], "a different --model"),
        (["--input", "other.csv"], "different input data"),
    ]:
        status, _, err = run_job(path, *arguments)
        assert (status, message in err, path.read_bytes()) == (1, True, original)
    for changed in (original.replace(b"000", b"111"), original + b"mine\n", b"mine\n"):
        path.write_bytes(changed)
        status, _, err = run_job(path)
        assert (status, "was modified" in err, path.read_bytes()) == (1, True, changed)

    path.write_bytes(original)
    shutil.copytree(checkpoint_paths["gpt2"], "moved")
    assert run_job(path, "--batch-size", 5, "--model", "moved")[0] == 0
    assert [json.loads(line)["id"] for line in path.read_text("utf-8").splitlines()] == [row["id"] for row in ROWS]
    path.unlink()
    assert run_job(path, "--num-beams", 3, "--batch-size", 40)[0] == 0


def test_failed_start_modifies_and_creates_no_files(run_job):
    Path("a.csv.job").write_text("my notes\n" * 100)
    with closing(sqlite3.connect("b.csv.job")) as database:
        database.execute("CREATE TABLE mine (x)")
    original = {path: path.read_bytes() for path in Path().iterdir()}
    assert [run_job(name)[0] for name in ("in.csv", "a.csv", "b.csv")] == [1, 1, 1]
    assert run_job("c.csv", "--diversity", "colour")[0] == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == original


def test_concurrent_job_on_the_same_output_is_rejected(run_job, monkeypatch):
    def start_second_job(*_, **__):
        status, _, err = run_job("out.csv")
        assert (status, err) == (1, "dbs-hf: error: another process is writing out.csv\n")
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "run_requests", start_second_job)
    assert run_job("out.csv")[0] == 130


@pytest.mark.parametrize("table", [b'\n{"id": "007", "text": "a"}\n', b"id,text\n007,a\n", b"id\ttext\n007\ta\n"])
def test_table_format_is_detected_on_standard_input(run_job, monkeypatch, table):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(table)))
    assert run_job("out.jsonl", "--input", "-")[0] == 0
    assert json.loads(Path("out.jsonl").read_bytes())["id"] == "007"


def test_named_pipe_format_comes_from_its_suffix(run_command, checkpoint_paths, tmp_path):
    os.mkfifo(pipe := tmp_path / "in.csv")
    threading.Thread(target=pipe.write_text, args=["id,text\n007,a\n"], daemon=True).start()
    status, out, err = run_command("--input", pipe, "--model", checkpoint_paths["gpt2"])
    assert (status, out, "It has 'id', 'text'" in err) == (1, "", True)


def test_no_header_keeps_the_first_row(run_job):
    Path("in.tsv").write_text("Hello.\t\nYes.\tOui\nNo.\tNon\n")
    assert run_job("out.jsonl", "--input", "in.tsv", "--no-header", "--column", 1)[0] == 0
    lines = Path("out.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["input"] for line in lines] == ["Hello.", "Yes.", "No."]


def test_output_path_equal_to_the_input_is_rejected(run_job):
    run_job("out.jsonl")
    assert run_job("out.jsonl", "--input", "./out.jsonl")[::2] == (
        1,
        "dbs-hf: error: out.jsonl is the --input file: choose another output path\n",
    )


@pytest.mark.parametrize("in_place", [True, False])
def test_input_modified_during_the_job_never_reaches_the_output(run_job, monkeypatch, in_place):
    path, run_requests = Path("in.csv"), Checkpoint.run_requests
    original = "id,text,more\n" + f"old,a dog,{'x' * 1000}\n" * 70
    path.write_text(original)

    def modify_input(self, requests, **options):
        monkeypatch.setattr(Checkpoint, "run_requests", run_requests)
        if not in_place:
            path.unlink()
        path.write_text(original.replace("old", "newer"))
        return run_requests(self, requests, **options)

    monkeypatch.setattr(Checkpoint, "run_requests", modify_input)
    status, _, err = run_job("out.jsonl")
    assert (status, "in.csv was modified while" in err) == (in_place, in_place)
    path.write_text(original)
    assert run_job("out.jsonl")[0] == 0
    assert [json.loads(line)["id"] for line in Path("out.jsonl").read_bytes().splitlines()] == ["old"] * 70


def test_memory_does_not_grow_with_the_rows(run_job, monkeypatch):
    monkeypatch.setattr(
        Checkpoint, "run_requests", lambda _, batch, **__: [[Candidate("x", -1.0, 0, ())] for _ in batch]
    )
    monkeypatch.setattr(Checkpoint, "count_tokens", lambda _, texts, labels: list(map(len, texts)))
    peaks = []
    for rows in (1, 1100, 4400):
        Path("in.csv").write_text("text,more\n" + f"a dog,{'x' * 1000}\n" * rows)
        tracemalloc.start()
        assert run_job(f"{rows}.jsonl", "--batch-size", 32)[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 1_000_000  # the further rows hold 3.3 MB
