"""Files written by commit bbfeb6f still open. Do not regenerate `stored/` with later code.

`out.jsonl` and its `.job` file come from `ARGUMENTS`, interrupted after the first batch: one record is written and one
is pending. `complete.jsonl` is the uninterrupted output. The pickle is `enable(model, tokenizer, plain_beams=True)`.
"""

import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from dbs_hf.checkpoint import Checkpoint
from dbs_hf.checkpoint.fingerprint import compute_full_fingerprint

STORED = Path(__file__).parent / "stored"
ARGUMENTS = ["--input=in.csv", "--column=text", "--model=checkpoint", "--output=out.jsonl"]
ARGUMENTS += ["--num-beams=2", "--max-new-tokens=3", "--batch-size=2"]


@pytest.fixture(autouse=True)
def job_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "job"))


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def test_stored_job_resumes_to_the_uninterrupted_output(run_command):
    status, _, err = run_command(*ARGUMENTS)
    assert (status, "2 of 4 inputs were already done" in err) == (0, True)
    for actual, expected in zip(read_records("out.jsonl"), read_records("complete.jsonl"), strict=True):
        assert actual == expected | {"candidates": [pytest.approx(each, abs=1e-4) for each in expected["candidates"]]}


def test_stored_job_rejects_changed_input_or_model(run_command, checkpoint_paths):
    Path("changed.csv").write_text(Path("in.csv").read_text().replace("a man", "a cat"))
    for argument, message in [
        ("--input=changed.csv", "started with different input data"),
        (f"--model={checkpoint_paths['gpt2']}", "started with a different --model"),
    ]:
        status, _, err = run_command(*ARGUMENTS, argument)
        assert (status, message in err) == (1, True)
    assert Path("out.jsonl").read_bytes() == (STORED / "out.jsonl").read_bytes()


def test_every_stored_setting_is_compared(run_command):
    """A renamed argparse destination would silently disable the check of its stored key."""
    with closing(sqlite3.connect("out.jsonl.job")) as database:
        keys = [key for (key,) in database.execute("SELECT name FROM settings")]
    assert {"--num-beams", "--dtype", "other input"} < set(keys)
    for key in keys:
        shutil.copy(STORED / "out.jsonl.job", ".")
        with closing(sqlite3.connect("out.jsonl.job", autocommit=True)) as database:
            database.execute("UPDATE settings SET value = '-1' WHERE name = ?", [key])
        status, _, err = run_command(*ARGUMENTS)
        assert (status, "was started with" in err) == (1, True), key


def test_stored_pickle_generates_the_stored_lists():
    model = pickle.loads(Path("enabled_model.pickle").read_bytes())
    assert model.dbs_plain_beams
    checkpoint = Checkpoint(model, model.dbs_tokenizer)
    for record in read_records("complete.jsonl"):
        expected = [pytest.approx(candidate, abs=1e-4) for candidate in record["candidates"]]
        assert checkpoint(record["input"], num_beams=2, max_new_tokens=3) == expected


def test_full_fingerprint_equals_the_stored_value():
    if json.loads(Path("checkpoint/config.json").read_text())["transformers_version"] != version("transformers"):
        pytest.skip("the fingerprint includes the Transformers version")
    checkpoint = Checkpoint.load("checkpoint", "cpu")
    assert compute_full_fingerprint(checkpoint.model, checkpoint.tokenizer, None) == "743f640362441adca533"


def test_stored_job_does_not_resume_in_int8(run_command):
    status, _, err = run_command(*ARGUMENTS, "--quantization=int8")
    assert (status, "started with --quantization unset" in err) == (1, True)
