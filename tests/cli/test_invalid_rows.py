"""`--on-error record`, `--truncate` and out-of-memory batches, in the command and in `Checkpoint`."""

import csv
import io
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

from dbs_hf.checkpoint import Checkpoint
from dbs_hf.errors import DataError
from tests.cli.test_stored_files import read_records
from tests.tiny_checkpoints import SENTENCES, WORDS

LINES = [
    b'{"id": 1, "text": "a dog"}',
    b'{"id": 2, "text": "%s"}' % (b"x" * 70),
    b'{"id": 3, "text": "caf\xe9"}',
    b'{"id": 4, "text": ',
    b'{"id": 5}',
    b'{"id": 6, "text": [{"from": "human"}]}',
    b'{"id": 7, "text": [{"role": "user", "content": "hi"}]}',  # the model has no chat template
    b'{"id": 8, "text": "two cats", "error": "mine"}',
]
SEARCH = {"num_beams": 2, "max_new_tokens": 4}


@pytest.fixture
def run_job(run_command, checkpoint_paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_bytes(b"\n".join(LINES))
    arguments = ["--input=in.jsonl", "--column=text", "--model", checkpoint_paths["gpt2"]]
    return lambda *flags: run_command(*arguments, "--num-beams=2", "--max-new-tokens=4", *flags)


@pytest.fixture(scope="module")
def gpt2(checkpoint_paths):
    return Checkpoint.load(checkpoint_paths["gpt2"])


def get_texts(candidates):
    return [candidate["text"] for candidate in candidates]


def test_default_lists_every_invalid_row_before_any_search(run_job, monkeypatch):
    monkeypatch.setattr(Checkpoint, "run_requests", None)
    status, out, err = run_job("--output=out.jsonl")
    assert (status, out, list(Path().glob("out*"))) == (1, "", [])
    assert [line for line in range(1, 9) if f"in.jsonl, line {line}" in err] == [2, 3, 4, 5, 6, 7]
    assert "6 of 8 inputs are invalid; --on-error record" in err.splitlines()[-1]


def test_each_invalid_row_costs_one_record_and_a_rerun_keeps_the_status(run_job, gpt2):
    for _ in range(2):
        status, _, err = run_job("--output=out.jsonl", "--on-error=record")
        assert (status, "6 of 8 inputs have an error in their record" in err) == (3, True)
    first, *invalid, last = read_records("out.jsonl")
    assert [get_texts(each["candidates"]) for each in (first, last)] == list(
        map(get_texts, gpt2(["a dog", "two cats"], **SEARCH))
    )
    assert ("error" in first, "error" in last, last["source_error"]) == (False, False, "mine")
    assert [(each.get("id"), each["candidates"]) for each in invalid] == [(id, []) for id in (2, None, None, 5, 6, 7)]
    assert all(each["error"].startswith(f"in.jsonl, line {each['line']}") for each in invalid)


def test_csv_gets_status_columns(run_job):
    Path("in.csv").write_text(f"id,text\n1,a dog\n2,one,too many\n3,{'x' * 70}\n")
    assert run_job("--input=in.csv", "--output=out.csv", "--on-error=record", "--truncate", "-n", 1)[0] == 3
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [(row["id"], row["rank"], row["truncated"], "has 3 cells" in row["error"]) for row in rows] == [
        ("1", "1", "false", False),
        ("2", "", "false", True),
        ("3", "1", "true", False),
    ]


@pytest.mark.parametrize("flags", [["--system=Be brief."], ["--max-new-tokens=64"], ["--diversity=colour"]])
def test_invalid_flag_is_not_recorded_as_an_error_of_each_row(run_job, flags):
    assert (run_job("--output=out.jsonl", "--on-error=record", *flags)[0], list(Path().glob("out*"))) == (1, [])


def test_invalid_byte_on_standard_input_costs_one_line(run_command, checkpoint_paths, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a dog\ncaf\xe9\ntwo cats\n")))
    status, out, _ = run_command("--input=-", "--json", "--model", checkpoint_paths["gpt2"], "--max-new-tokens=2")
    records = list(map(json.loads, out.splitlines()))
    assert (status, [len(each["candidates"]) for each in records]) == (1, [8, 0, 8])
    assert records[1]["error"].startswith("standard input, line 2 is not UTF-8")


def test_truncated_record_has_the_list_of_the_shortened_text(run_job, gpt2):
    text = " ".join(SENTENCES)
    Path("in.jsonl").write_text(f'{{"text": "a dog"}}\n{{"text": "{text}"}}')
    status, out, err = run_job("--truncate", "--json", "--prefix=say:")
    short, long = map(json.loads, out.splitlines())
    assert (status, "truncated" in short, long["truncated"], long["input"]) == (0, False, True, text)
    assert long["candidates"] == [pytest.approx(each, abs=1e-4) for each in gpt2(f"say: {text}"[:60], **SEARCH)]
    assert "--truncate shortened 1 of the inputs" in err


def test_truncation_equals_that_of_the_tokenizer(checkpoint_paths, monkeypatch):
    checkpoint, text, input_ids = Checkpoint.load(checkpoint_paths["marian"]), " ".join(WORDS * 9), []
    generate = checkpoint.model.generate
    monkeypatch.setattr(
        checkpoint.model, "generate", lambda **kwargs: input_ids.append(kwargs["input_ids"]) or generate(**kwargs)
    )
    nbest = checkpoint(text, truncate=True, **SEARCH)
    assert input_ids[0].tolist() == checkpoint.tokenizer([text], truncation=True, max_length=64)["input_ids"]
    assert (nbest.truncated, [candidate["truncated"] for candidate in nbest]) == (True, [True, True])


def test_truncation_keeps_the_chat_template_and_the_short_messages(checkpoint_paths):
    checkpoint, options = Checkpoint.load(checkpoint_paths["chat"]), SEARCH | {"system": "Hi.", "reply_start": "So"}
    kept_length = 64 - 4 - len("[system]Hi.[user][assistant]So")
    expected = [each | {"truncated": True} for each in checkpoint(("abc" * 99)[:kept_length], **options)]
    assert checkpoint("abc" * 99, truncate=True, **options) == expected


def test_checkpoint_lists_or_records_every_invalid_input(gpt2, caplog):
    texts = ["a dog", "x" * 70, 5, "two cats"]
    with pytest.raises(DataError, match=r"2 inputs are invalid:\ntexts\[1\] has 70 tokens.*\ntexts\[2\] must be"):
        gpt2(texts, **SEARCH)
    lists = gpt2(texts, on_error="record", **SEARCH)
    assert lists == [*gpt2(["a dog", "", "", "two cats"], **SEARCH)]
    assert [nbest.error and nbest.error[:8] for nbest in lists] == [None, "texts[1]", "texts[2]", None]
    assert "2 of 4 inputs have an `error`" in caplog.text


def test_checkpoint_records_an_unreadable_image(checkpoint_paths, images):
    checkpoint = Checkpoint.load(checkpoint_paths["vit-gpt2"])
    lists = checkpoint(images=[images[0], "missing.png", images[1]], on_error="record", **SEARCH)
    assert list(map(get_texts, lists[::2])) == list(map(get_texts, checkpoint(images=images, **SEARCH)))
    assert lists[1].error == "images[1]: cannot read the image missing.png: No such file or directory"


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60), None])
def test_batch_that_runs_out_of_memory_is_split(run_job, gpt2, monkeypatch, allocate):
    """The model has memory for 30 prompt tokens, including padding."""
    texts, forward = ["a", "a dog", "two cats", "the red sofa", "a man", "x" * 40], transformers.GPT2Model.forward
    options = SEARCH | {"prefix_allowed_tokens_fn": lambda index, _: [65 + index, 66 + index]}
    expected, expected_constrained = gpt2(texts[:-1], **SEARCH), gpt2(texts[:-1], **options)

    def run_limited_forward(self, input_ids=None, *args, **kwargs):
        if input_ids is not None and input_ids.numel() > 30:
            if allocate is None:
                raise torch.OutOfMemoryError("CUDA out of memory")
            allocate()
        return forward(self, input_ids, *args, **kwargs)

    monkeypatch.setattr(transformers.GPT2Model, "forward", run_limited_forward)
    assert list(map(get_texts, gpt2(texts[:-1], **options))) == list(map(get_texts, expected_constrained))
    Path("in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    assert run_job("--output=out.jsonl")[0] == 70
    assert run_job("--output=out.jsonl", "--on-error=record")[0] == 3
    *records, last = read_records("out.jsonl")
    assert [get_texts(each["candidates"]) for each in records] == list(map(get_texts, expected))
    assert "line 6: the search ran out of memory" in last["error"]
