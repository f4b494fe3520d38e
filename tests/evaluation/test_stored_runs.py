"""Every release must open the run directories of earlier ones. Never regenerate a fixture: add one per format.

Each was decoded by a tiny Marian with every method kind, from the same config. Tables and plots are omitted.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

from dbs_hf.cli import main
from dbs_hf.errors import DataError, UsageError
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.runs import inputs
from dbs_hf.evaluation.runs.migrate import migrate_run_directory
from tests.evaluation.experiments import read_candidate_records

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "v1", tmp_path / "run")


def score_run(run, *arguments):
    return main(["evaluate", str(run / "config.yaml"), "--step", "score", *arguments])


def read_store(run):
    with closing(sqlite3.connect(f"{(run / 'decoded.sqlite').as_uri()}?mode=ro", uri=True)) as connection:
        return connection.execute("SELECT recipe, example, record FROM lists ORDER BY rowid").fetchall()


def read_manifest(run):
    return json.loads((run / "run.json").read_text())


@pytest.mark.parametrize(("version", "nucleus_score", "cut_share"), [("v1", 16.37, None), ("v2", 28.14, 1)])
def test_stored_run_is_scored_from_its_config(tmp_path, version, nucleus_score, cut_share):
    run = shutil.copytree(STORED / version, tmp_path / "run")
    assert score_run(run) == 0
    assert not (run / "earlier").exists()
    tables = json.loads((run / "results.json").read_text())["tables"]
    expected = dict.fromkeys(["beam", "dbs", "sibling", "mmi"], 29.92) | {"divmbest": 43.64, "nucleus": nucleus_score}
    scores = {row["method"]: row["chrf@2"] for row in tables["news.first-1"]}
    assert scores == pytest.approx(expected | {"greedy": 6.59}, abs=0.005)
    assert tables["news.first-1"][0]["cut_share"] == cut_share
    assert tables["analysis.errors"][1] == {"method": "beam", "search": 0, "model": 2, "neither": 0, "unscored": 0}
    assert [row["num_beams"] for row in tables["curve.num_beams"]] == [3, 3]


def change_test_references(corpus):
    return replace(corpus, test={"news": [replace(item, references=("zzz",)) for item in corpus.test["news"]]})


def change_language_model_texts(corpus):
    return replace(corpus, language_model_texts=["zzz"])


def reject_data(corpus):
    raise DataError("two readings")


@pytest.mark.parametrize("change", [change_test_references, change_language_model_texts, reject_data])
def test_stored_run_whose_data_is_read_differently_is_scored_from_its_copy(run, change, monkeypatch, capsys):
    assert score_run(run) == 0  # writes the copy, which the fixture omits
    expected = (run / "results.json").read_text(), read_candidate_records(run), read_manifest(run)
    (run / "results.json").unlink()
    load_corpus = inputs.load_corpus
    monkeypatch.setattr(inputs, "load_corpus", lambda config: change(load_corpus(config)))
    assert score_run(run) == 0
    assert "copy of the examples" in capsys.readouterr().err
    assert ((run / "results.json").read_text(), read_candidate_records(run), read_manifest(run)) == expected
    assert not (run / "earlier").exists()


def test_migration_keeps_every_record_and_writes_the_keys_of_version_2(run):
    migrate_run_directory(run)
    rows, manifest = read_store(run), read_manifest(run)
    assert [(key.rsplit(" ", 1)[0], *rest) for key, *rest in rows] == read_store(STORED / "v1")
    assert {row[:2] for row in rows} == {row[:2] for row in read_store(STORED / "v2")}
    for version, fields in ("v1", ["config", "versions", "decoder"]), ("v2", ["format_version", "examples", "sources"]):
        expected = read_manifest(STORED / version)
        assert [manifest[field] for field in fields] == [expected[field] for field in fields]


def test_migration_interrupted_before_the_manifest_write_reruns(run):
    migrate_run_directory(run)
    expected = read_store(run), read_manifest(run)
    shutil.copy(STORED / "v1/run.json", run)
    migrate_run_directory(run)
    assert (read_store(run), read_manifest(run)) == expected


def test_migration_keeps_the_digest_of_a_complexity_estimate(run):
    (run / "complexity.json").write_text('{"source": "abc"}')
    migrate_run_directory(run)
    assert read_manifest(run)["sources"]["analyses.complexity"] == "abc"


def test_locked_run_is_not_migrated(run):
    with FileLock(run / ".lock"), pytest.raises(UsageError, match="locked by another process"):
        migrate_run_directory(run)
    assert (read_store(run), read_manifest(run)) == (read_store(STORED / "v1"), read_manifest(STORED / "v1"))


def test_migrated_run_keeps_its_lists_after_a_config_change(run):
    assert score_run(run) == 0
    expected = read_candidate_records(run)
    assert score_run(run, "--set=methods.sibling=null", "--set=methods.dbs.tune.diversity_penalty=[0]") == 0
    del expected["candidates/news/sibling.jsonl"]
    assert read_candidate_records(run) == expected


def test_migrated_run_is_not_extended(run, capsys):
    assert main(["evaluate", str(run / "config.yaml"), "--set", "methods.divmbest.limit=2"]) == 1
    assert "older search revision cannot be extended" in capsys.readouterr().err
    assert [row[1:] for row in read_store(run)] == [row[1:] for row in read_store(STORED / "v1")]
    assert (run / "config.yaml").read_text() == (STORED / "v1/config.yaml").read_text()


def test_unfinished_version_1_run_exports_its_lists(run, capsys):
    with closing(sqlite3.connect(run / "decoded.sqlite")) as connection, connection:
        connection.execute('DELETE FROM lists WHERE record LIKE \'%"input": "two cats%\'')
    assert score_run(run) == 1
    assert f"now in {run / 'unfinished'}" in capsys.readouterr().err
    files = [str(run / "unfinished" / name) for name in ("candidates/news/divmbest.jsonl", "references/news.jsonl")]
    assert main(["score", files[0], "--references", files[1], "--metrics", "chrf", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["chrf@2"] == pytest.approx(43.64, abs=0.005)


def test_tally_excludes_identical_lists_of_a_version_1_sheet(run, capsys):
    (run / "preference/sheet.csv").write_text("item,list_a,list_b,choice\nitem-8a5d64a1,x,y,A\nitem-6e1178c8,x,x,A\n")
    assert main(["tally", str(run), str(run / "preference/sheet.csv")]) == 0
    assert "| all | 1 | 1 | 1.000 |" in capsys.readouterr().out


def test_tally_reads_a_version_1_key(run, capsys):
    (run / "answers.csv").write_text("item,choice\nitem-8a5d64a1,A\nitem-6e1178c8,B\n")
    assert main(["tally", str(run), str(run / "answers.csv")]) == 0
    assert "| all | 2 | 2 | 1.000 |" in capsys.readouterr().out


def test_image_fingerprint_is_stable():
    assert Example("7", ("a dog",), image=b"pixels").fingerprint == "9e7a0dbca9c0cc104506"


def test_later_format_is_rejected_and_unchanged(run, capsys):
    manifest = read_manifest(run) | {"format_version": 3}
    (run / "run.json").write_text(json.dumps(manifest))
    assert score_run(run) == 1
    assert "has format version 3" in capsys.readouterr().err
    assert read_manifest(run) == manifest
