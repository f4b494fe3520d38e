"""Table formats of a job: encodings, CSV dialects, Parquet output, media columns and appended rows."""

import csv
import datetime
import decimal
import json
import math
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from dbs_hf.checkpoint import Candidate, Checkpoint
from tests.cli.test_media import save_wav
from tests.cli.test_stored_files import read_records


@pytest.fixture
def run_job(run_command, checkpoint_paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(input_name, output_name, *flags, model_name="gpt2", column="--column=text"):
        search = ["--model", checkpoint_paths[model_name], "--num-beams=2", "--max-new-tokens=2"]
        return run_command(*flags, "--input", input_name, "--output", output_name, column, *search)

    return run


@pytest.fixture
def searched_lines(monkeypatch):
    lines, run_requests = [], Checkpoint.run_requests

    def record_lines(self, requests, **options):
        lines.extend(request.line for request in requests)
        return run_requests(self, requests, **options)

    monkeypatch.setattr(Checkpoint, "run_requests", record_lines)
    return lines


@pytest.mark.parametrize(
    ("encoding", "delimiter", "has_bom"), [("utf-8-sig", ";", True), ("utf-16", "\t", True), ("cp1252", "|", False)]
)
def test_csv_output_keeps_the_delimiter_and_the_byte_order_mark(run_job, encoding, delimiter, has_bom):
    Path("in.csv").write_text(f"id{delimiter}text\n1,5{delimiter}café\n", encoding)
    assert run_job("in.csv", "out.csv", f"--encoding={encoding.removesuffix('-sig')}")[0] == 0
    with open("out.csv", encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    assert header[:2] == ["\ufeff" * has_bom + "id", "text"]
    assert [row[:4] for row in rows] == [["1,5", "café", "2", rank] for rank in "12"]


def test_job_without_a_stored_csv_format_continues_with_commas(run_job):
    Path("in.csv").write_text("id,text\n1,a\n")
    run_job("in.csv", "out.csv")
    with closing(sqlite3.connect("out.csv.job", autocommit=True)) as database:
        assert database.execute("DELETE FROM settings WHERE name IN ('csv format', '--truncate')").rowcount == 2
    Path("in.csv").write_text("id;text\n1;a\n2;b\n")
    assert "was started with --truncate false, not true" in run_job("in.csv", "out.csv", "--truncate")[2]
    assert run_job("in.csv", "out.csv")[0] == 0
    with open("out.csv", encoding="utf-8", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["a", "a", "b", "b"]


def test_nan_and_infinity_become_null_in_json(run_job):
    pq.write_table(pa.table({"text": ["a"], "x": [math.nan], "y": [[1.5, -math.inf]]}), "in.parquet")
    assert run_job("in.parquet", "out.jsonl")[0] == 0
    record = json.loads(Path("out.jsonl").read_bytes(), parse_constant=pytest.fail)
    assert (record["x"], record["y"]) == (None, [1.5, None])


def test_workbook_values_keep_their_types(run_job):
    day = datetime.date(2024, 1, 2)
    with xlsxwriter.Workbook("in.xlsx", {"default_date_format": "yyyy-mm-dd"}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([["id", "text", "day"], [7, "a dog", day], ["", "two cats", day]]):
            sheet.write_row(index, 0, row)
    assert run_job("in.xlsx", "out.parquet")[0] == run_job("in.xlsx", "out.csv")[0] == 0
    assert pq.read_table("out.parquet", columns=["id", "day"]).to_pydict() == {"id": [7, None], "day": [day, day]}
    assert Path("out.csv").read_text().splitlines()[1].startswith("7,a dog,2024-01-02,2,1,")


def test_parquet_output_has_the_input_table_and_the_json_candidates(run_job):
    columns = {
        "text": pa.array(["a dog", None, "x" * 70], pa.large_string()),
        "line": pa.array([1, None, 3], pa.int8()),
        "time": pa.array([1, 2, 10**18 + 1], pa.timestamp("ns", "Europe/Paris")),
        "price": pa.array([decimal.Decimal("1.50")] * 3, pa.decimal128(5, 2)),
        "label": pa.array(["a", "b", "a"]).dictionary_encode(),
        "vector": pa.array([[0.1], [], None], pa.list_(pa.float32())),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    for name in ("out.parquet", "out.jsonl"):
        assert run_job("in.parquet", name, "--on-error=record", "--output-token-logprobs")[0] == 3
    table, records = pq.read_table("out.parquet"), read_records("out.jsonl")
    assert table.select(list(columns)).equals(pq.read_table("in.parquet"))
    assert table.drop_columns(list(columns)).to_pylist() == [
        {"dbs_line": each["line"], "candidates": each["candidates"], "error": each.get("error")} for each in records
    ]


def test_parquet_types_of_json_lines_cover_all_rows(run_job):
    first = {"text": "a", "number": 1, "late": None, "mixed": 1, "large": 2**60 + 1, "empty": {}}
    last = {"text": "b", "number": 1.5, "late": {"k": [1]}, "mixed": "x", "large": 0.5, "empty": {}}
    Path("in.jsonl").write_text("\n".join(map(json.dumps, [first, *[{"text": ""}] * 300, last])))
    assert run_job("in.jsonl", "out.parquet")[0] == 0
    assert pq.read_table("out.parquet", columns=list(first)).to_pylist()[::301] == [
        first | {"mixed": "1", "large": str(2**60 + 1), "empty": "{}"},
        last | {"large": "0.5", "empty": "{}"},
    ]


def test_parquet_job_resumes_rejects_a_modified_file_and_restarts_after_deletion(run_job, searched_lines, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("in.csv").write_text("text\na dog\ntwo cats\n")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt)
        assert run_job("in.csv", "out.parquet")[0] == 130
    assert sorted(os.listdir()) == ["in.csv", "out.parquet.job"]
    assert (run_job("in.csv", "out.parquet")[0], searched_lines) == (0, [2, 3])
    assert pq.read_table("out.parquet")["text"].to_pylist() == ["a dog", "two cats"]
    Path("out.parquet").write_text("mine")
    assert ("was modified" in run_job("in.csv", "out.parquet")[2], Path("out.parquet").read_text()) == (True, "mine")
    Path("out.parquet").unlink()
    assert (run_job("in.csv", "out.parquet", "--seed=1")[0], searched_lines) == (0, [2, 3, 2, 3])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_appended_rows_extend_a_finished_job(run_job, searched_lines, suffix):
    path, output_name, original = Path("in.csv"), f"out.{suffix}", "id,text\n1,a dog\n2,two cats\n"
    for content, expected_status in [
        (original, 0),
        (original + f"3,{'x' * 70}\n", 1),  # a rejected extension must not block a corrected one
        (original + "3,a man\n", 0),
        (original, 1),
        (original.replace("dog", "cat") + "3,a man\n4,a sofa\n", 1),
    ]:
        path.write_text(content)
        assert run_job(path, output_name, "--batch-size=1")[0] == expected_status
    assert searched_lines == [2, 3, 4]
    path.write_text(original + "3,a man\n")
    run_job(path, f"expected.{suffix}", "--batch-size=1")
    assert Path(output_name).read_bytes() == Path(f"expected.{suffix}").read_bytes()


def test_appended_row_cannot_add_a_csv_column(run_job):
    Path("in.jsonl").write_text('{"text": "a"}\n')
    run_job("in.jsonl", "out.csv")
    Path("in.jsonl").write_text('{"text": "a"}\n{"text": "b", "id": 2}\n')
    assert "the appended rows have the column 'id'" in run_job("in.jsonl", "out.csv")[2]


def test_image_column_takes_relative_paths_and_embedded_files(run_job, generate_records, images):
    options = {"model_name": "blip", "column": "--image-column=image"}
    expected = generate_records("blip", "a dog", "--image", *images, "--num-beams=2", "--max-new-tokens=2")
    Path("tables").mkdir()
    Path("tables/paths.csv").write_text("image,text\n../0.png,a dog\n../1.png,a dog\n")
    structs = [{"bytes": images[0].read_bytes(), "path": "0.png"}, {"bytes": None, "path": "../1.png"}]
    contents = [path.read_bytes() for path in images]
    pq.write_table(pa.table({"image": structs}), "tables/structs.parquet")
    pq.write_table(pa.table({"image": contents}), "tables/bytes.parquet")
    for name, prompt in ("paths.csv", "--column=text"), ("structs.parquet", "a dog"), ("bytes.parquet", "a dog"):
        assert run_job(f"tables/{name}", f"{name}.jsonl", prompt, **options)[0] == 0
        assert [each["candidates"] for each in read_records(f"{name}.jsonl")] == [
            each["candidates"] for each in expected
        ]
    assert read_records("structs.parquet.jsonl")[0]["image"] == {"bytes": None, "path": "0.png"}
    assert run_job("tables/bytes.parquet", "out.parquet", **options)[0] == 0
    assert pq.read_table("out.parquet")["image"].to_pylist() == contents


def test_unreadable_images_are_listed_or_recorded(run_job, images):
    options = {"model_name": "vit-gpt2", "column": "--image-column=image"}
    Path("in.csv").write_text("id,image\n1,0.png\n2,missing.png\n3,\n4,in.csv\n5,1.png\n")
    status, _, err = run_job("in.csv", "out.jsonl", **options)
    assert (status, "line 3: cannot read the image" in err, "line 5: in.csv is not an image" in err) == (1, True, True)
    assert run_job("in.csv", "out.jsonl", "--on-error=record", **options)[0] == 3
    assert [(len(each["candidates"]), "error" in each) for each in read_records("out.jsonl")] == [
        (2, False),
        (0, True),
        (0, False),
        (0, True),
        (2, False),
    ]


def test_audio_column_gives_a_record_per_segment(run_job, monkeypatch):
    def report_durations(_, requests, **options):
        return [[Candidate(f"{len(request.segment.samples) / 16_000:.2f}", -1.0, 0, ())] for request in requests]

    monkeypatch.setattr(Checkpoint, "run_requests", report_durations)
    samples = np.full(40 * 16_000, 0.5)
    samples[28 * 16_000 : 28 * 16_000 + 3200] = 0
    long_path = save_wav(Path("long.wav"), samples, 16_000)
    save_wav(Path("short.wav"), samples[:8000], 16_000)
    cells = [{"bytes": long_path.read_bytes()}, {"path": "missing.wav"}, {"bytes": b"x"}, {"path": "short.wav"}]
    pq.write_table(pa.table({"id": [1, 2, 3, 4], "audio": cells}), "in.parquet")
    assert "2 of 4 inputs are invalid" in run_job("in.parquet", "out.parquet", column="--audio-column=audio")[2]
    assert run_job("in.parquet", "out.parquet", "--on-error=record", column="--audio-column=audio")[0] == 3
    assert [
        (row["id"], row["start"], row["end"], [float(each["text"]) for each in row["candidates"]], bool(row["error"]))
        for row in pq.read_table("out.parquet").to_pylist()
    ] == [
        (1, 0, 28.1, [28.1], False),
        (1, 28.1, 40, [11.9], False),
        (2, None, None, [], True),
        (3, None, None, [], True),
        (4, 0, 0.5, [0.5], False),
    ]


def test_parquet_output_escapes_a_lone_surrogate_in_a_column_name(run_command, checkpoint_paths, tmp_path):
    input_path, output_path = tmp_path / "in.jsonl", tmp_path / "out.parquet"
    input_path.write_text(json.dumps({"text": "a dog", "\ud800": 1}))
    search = ["--model", checkpoint_paths["marian"], "-n", 2, "--max-new-tokens", 2]
    status, _, err = run_command("--input", input_path, "--column", "text", "--output", output_path, *search)
    assert status == 0, err
    assert pq.read_table(output_path)["\\ud800"].to_pylist() == [1]
