import json
import os
import shutil
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from dbs_hf.cli import main
from dbs_hf.evaluation.methods.decoder import BatchDecoder
from dbs_hf.evaluation.runs.store import ResultStore
from tests.evaluation.experiments import assert_same_lists, read_candidate_records, save_config


def run_evaluate(config, run, *arguments):
    return main(["evaluate", str(config), "--output", str(run), *arguments])


def read_files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def get_texts(records):
    return [[candidate["text"] for candidate in record["candidates"]] for record in records]


@pytest.fixture(scope="module")
def config(tmp_path_factory, marian_directory):
    return save_config(tmp_path_factory.mktemp("config"), marian_directory)


@pytest.fixture(scope="module")
def finished(config):
    assert run_evaluate(config, config.parent / "run") == 0
    return config.parent / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def decoded(monkeypatch):
    """The (method kind, example id) of every n-best list that is decoded."""
    calls, decode = [], BatchDecoder.decode

    def record_and_decode(self, examples, specs):
        calls.extend((spec.kind, example.id) for spec in specs for example in examples)
        return decode(self, examples, specs)

    monkeypatch.setattr(BatchDecoder, "decode", record_and_decode)
    return calls


def test_test_set_uses_the_best_grid_point(finished):
    tuned = json.loads((finished / "tuning.json").read_text())["dbs"]
    worst, best = sorted(tuned["grid"], key=lambda point: point["score"])
    assert worst["score"] < best["score"] and tuned["best"] == best["values"]
    methods = json.loads((finished / "results.json").read_text())["tables"]["run.methods"]
    assert json.loads(methods[1]["options"])["diversity_penalty"] == best["values"]["diversity_penalty"]


def test_tables_match_sacrebleu(finished):
    from sacrebleu import corpus_chrf

    top = [record["candidates"][0]["text"] for record in read_candidate_records(finished)["candidates/news/beam.jsonl"]]
    references = [json.loads(line)["references"][0] for line in (finished / "references/news.jsonl").open()]
    tables = json.loads((finished / "results.json").read_text())["tables"]
    beam, dbs, _ = tables["news"]
    assert beam["chrf@1"] == pytest.approx(corpus_chrf(top, [references]).score)
    [gain] = [row for row in tables["news.differences"] if (row["method"], row["column"]) == ("dbs", "chrf@4")]
    assert gain["difference"] == pytest.approx(dbs["chrf@4"] - beam["chrf@4"])


def test_scoring_from_the_stored_config_loads_no_model(run, finished, monkeypatch):
    monkeypatch.delattr(BatchDecoder, "__init__")
    (run / "results.json").unlink()
    assert main(["evaluate", str(run / "config.yaml"), "--step", "score"]) == 0
    assert (run / "results.json").read_text() == (finished / "results.json").read_text()


@pytest.mark.parametrize("batches", [1, 4])  # while tuning, and on the test set
def test_interrupted_run_resumes(config, finished, tmp_path, monkeypatch, decoded, batches, capsys):
    add, written = ResultStore.add_results, []

    def add_or_interrupt(self, rows):
        if len(written) == batches:
            raise KeyboardInterrupt
        add(self, rows)
        written.append(len(rows))

    with monkeypatch.context() as patch:
        patch.setattr(ResultStore, "add_results", add_or_interrupt)
        assert run_evaluate(config, tmp_path / "run") == 130
    assert run_evaluate(config, tmp_path / "run", "--step", "score") == 1
    assert "decode first" in capsys.readouterr().err
    decoded.clear()
    assert run_evaluate(config, tmp_path / "run", "--step", "decode") == 0
    assert sum(written) + len(decoded) == 3 * 2 + 7 * 3
    assert_same_lists(tmp_path / "run", finished)
    assert not (tmp_path / "run/report.md").exists()


def test_new_method_and_examples_reuse_stored_lists(config, run, finished, decoded, capsys):
    assert run_evaluate(config, run, "--set", "methods.greedy.kind=greedy", "--set", "data.test.news.limit=8") == 0
    new = [("greedy", str(number)) for number in range(4, 12)] + [(kind, "11") for kind in ("beam", "dbs", "nucleus")]
    assert sorted(decoded) == sorted(new)
    assert "reusing 21 of 32 lists" in capsys.readouterr().err
    assert (run / "earlier/1/report.md").read_text() == (finished / "report.md").read_text()


def test_method_with_a_limit_is_compared_on_its_subset(config, run, decoded):
    overrides = ["methods.greedy={kind: greedy, limit: 2}", "analyses.errors={}", "scoring.pool=true"]
    overrides.append("data.test.more={format: inline, rows: [[a dog, a dog], [two cats, two cats], [sofa, sofa]]}")
    assert run_evaluate(config, run, *(f"--set={override}" for override in overrides)) == 0
    assert sorted(key for kind, key in decoded if kind == "greedy") == ["1", "2", "4", "5"]
    results = json.loads((run / "results.json").read_text())
    sizes = {"news": 7, "news.first-2": 2, "more": 3, "more.first-2": 2, "pooled": 10, "pooled.first-2": 4}
    assert results["examples"] == sizes
    assert [len(results["tables"][name]) for name in sizes] == [3, 4] * 3


@pytest.mark.parametrize(
    ("override", "lists"),
    [
        ("methods.nucleus=null", {}),
        ("data.test.news.limit=6", {}),
        ("methods.dbs.tune.diversity_penalty=[0, 2, 2.0001]", {"dbs": 3}),
        ("seed=1", {"nucleus": 7}),
        ("methods.nucleus.options.top_p=1", {"nucleus": 7}),
        ("methods.beam.options={bad_words_ids: null}", {"beam": 7}),  # overrides the checkpoint's value
        ("model.prompt=a dog", {"beam": 7, "dbs": 13, "nucleus": 7}),
    ],
)
def test_override_decodes_only_the_affected_lists(config, run, finished, decoded, override, lists):
    assert run_evaluate(config, run, "--set", override, "--step", "decode") == 0
    assert Counter(kind for kind, _ in decoded) == lists
    assert (run / "earlier/1/report.md").read_text() == (finished / "report.md").read_text()
    decoded.clear()
    assert run_evaluate(config, run, "--step", "decode") == 0
    assert not decoded
    assert_same_lists(run, finished)


def test_error_analysis_uses_the_forced_bos_token(config, run):
    def get_reference_scores(token):
        overrides = ["--set=analyses.errors={limit: 2}", f"--set=generate.forced_bos_token_id={token}", "--limit=2"]
        assert run_evaluate(config, run, *overrides) == 0
        return {json.loads(line)["reference"]["score"] for line in (run / "errors/verdicts.jsonl").open()}

    assert get_reference_scores(5).isdisjoint(get_reference_scores(6))


def test_new_language_model_text_invalidates_only_mmi(config, run, decoded):
    for text in ("a dog", "two cats"):
        overrides = ["--set=methods.mmi.kind=mmi", f"--set=data.language_model.rows=[[a, {text}]]"]
        assert run_evaluate(config, run, *overrides, "--step", "decode") == 0
    assert Counter(kind for kind, _ in decoded) == {"mmi": 14}


def test_extended_grid_is_rescored_without_the_model(config, run, monkeypatch):
    overrides = ["--set=tuning.widen=1", "--set=methods.dbs.tune.diversity_penalty=[0.1, 50]"]
    assert run_evaluate(config, run, *overrides, "--step", "decode") == 0
    tuned = (run / "tuning.json").read_text()
    assert [point["values"]["diversity_penalty"] for point in json.loads(tuned)["dbs"]["grid"]] in (
        [0.1, 50, 0.05],
        [0.1, 50, 100],
    )
    monkeypatch.delattr(BatchDecoder, "__init__")
    (run / "tuning.json").unlink()
    assert main(["evaluate", str(run / "config.yaml"), "--step", "score"]) == 0
    assert (run / "tuning.json").read_text() == tuned


def test_prompt_and_text_are_separated_by_one_space(config, tmp_path):
    for name, prompt in ("bare", "a"), ("spaced", "'a '"):
        assert run_evaluate(config, tmp_path / name, f"--set=model.prompt={prompt}", "--limit=2", "--step=decode") == 0
    assert_same_lists(tmp_path / "bare", tmp_path / "spaced")


def test_backfilled_and_truncated_fractions_are_reported(config, run):
    methods = "{beam: {kind: beam}, backfill: {kind: dbs, options: {diversity_penalty: 0}}, "
    methods += "paper: {kind: dbs, options: {diversity_penalty: 0, unique_sequences: false}}}"
    generate = "{max_new_tokens: 3, min_new_tokens: 3, forced_eos_token_id: null}"
    assert run_evaluate(config, run, f"--set=methods={methods}", f"--set=generate={generate}") == 0
    rows = json.loads((run / "results.json").read_text())["tables"]["news"]
    assert [(row["spare_share"], row["cut_share"]) for row in rows] == [(0, 1), (0.75, 1), (0, 1)]
    assert rows[2]["unique_share"] == 0.25


CUSTOM_CLASS_SOURCE = """
from dataclasses import dataclass
from dbs_hf import DiversityLogitsProcessor

@dataclass
class CustomDiversity(DiversityLogitsProcessor):
    weight: float = 0

    def penalty(self, prefix, tokens, picks):
        return [self.weight * len(picks.ending_in.get(token, ())) for token in tokens]
"""


def test_custom_diversity_class_is_imported_and_fingerprinted(config, run, tmp_path, monkeypatch, decoded, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_diversity.py").write_text(CUSTOM_CLASS_SOURCE)
    method = (
        "{kind: dbs, options: {diversity: {name: 'my_diversity:CustomDiversity', weight: 4}, diversity_penalty: 0.5}}"
    )
    overrides = [f"--set=methods.custom={method}", "--set=methods.dbs={kind: dbs, options: {diversity_penalty: 2}}"]
    assert run_evaluate(config, run, *overrides, "--step", "decode") == 0
    lists = read_candidate_records(run)
    actual, hamming = (get_texts(lists[f"candidates/news/{name}.jsonl"]) for name in ("custom", "dbs"))
    assert actual == hamming

    decoded.clear()
    (tmp_path / "my_diversity.py").write_text(CUSTOM_CLASS_SOURCE.replace("self.weight *", "0 *"))
    del sys.modules["my_diversity"]
    assert run_evaluate(config, run, *overrides, "--step", "decode") == 0
    assert len(decoded) == 7
    assert get_texts(read_candidate_records(run)["candidates/news/custom.jsonl"]) != hamming

    del sys.modules["my_diversity"]
    assert main(["evaluate", str(run / "config.yaml"), "--step", "score"]) == 0
    assert "my_diversity" not in sys.modules
    for path, message in (
        ("absent.CustomDiversity", "cannot import the diversity class"),
        ("json:loads", "is not a subclass"),
    ):
        assert run_evaluate(config, run, f"--set=methods.dbs.options.diversity={path}") == 1
        assert message in capsys.readouterr().err


def test_moved_run_is_scored_with_or_without_its_data(config, tmp_path, monkeypatch, capsys):
    (data := tmp_path / "here/data").mkdir(parents=True)
    (data / "a.tsv").write_text("a dog\ta dog runs\ntwo cats\tcats\n")
    source = "--set=data.test.news={format: table, path: a.tsv, header: false, columns: {text: 1, references: 2}}"
    assert run_evaluate(config, tmp_path / "here/run", source, "--data", str(data)) == 0
    run = (tmp_path / "here").rename(tmp_path / "there") / "run"
    expected, score = (run / "results.json").read_text(), ["evaluate", str(run / "config.yaml"), "--step", "score"]
    for directory, uses_copy in (tmp_path / "there/data", False), (tmp_path / "nowhere", True):
        monkeypatch.setenv("DBS_HF_DATA", str(directory))
        (run / "results.json").unlink()
        assert main(score) == 0
        assert (run / "results.json").read_text() == expected
        assert ("copy of the examples" in capsys.readouterr().err) == uses_copy
        shutil.rmtree(directory, ignore_errors=True)
    assert main([*score, "--set", "scoring.metrics=[bleu]"]) == 0
    assert "bleu@4" in capsys.readouterr().out
    assert main([*score, "--limit", "1"]) == 1
    assert "Set the data directory" in capsys.readouterr().err
    (tmp_path / "a.tsv").write_text("one column")
    assert main([*score, "--data", str(tmp_path)]) == 1  # invalid data does not fall back to the copy


def test_files_left_by_a_kill_do_not_block_the_directory(config, tmp_path):
    for name in (".lock", "decoded.sqlite", "decoded.sqlite-journal", ".run.json.123", "run.json.part"):
        (tmp_path / name).touch()
    assert run_evaluate(config, tmp_path, "--limit", "1", "--step", "decode") == 0


def test_changed_data_is_decoded_and_changed_weights_are_rejected(config, marian_directory, tmp_path, decoded, capsys):
    model = shutil.copytree(marian_directory, tmp_path / "model")
    for name in ("a.en", "a.fr"):
        (tmp_path / name).write_text("a dog\ntwo cats\n")
    arguments = ["--data", str(tmp_path), "--set", f"model.name={model}", "--step", "decode"]
    arguments += ["--set", "data.test.news={format: parallel, source: a.en, references: a.fr}"]
    assert run_evaluate(config, tmp_path / "run", *arguments, "--limit", "1") == 0

    decoded.clear()
    (tmp_path / "a.en").write_text("a bike\ntwo cats\n")
    assert run_evaluate(config, tmp_path / "run", *arguments, "--limit", "1") == 0
    assert len(decoded) == 3

    before = read_files(tmp_path / "run")
    weights = load_file(model / "model.safetensors")
    weights["final_logits_bias"] = torch.ones_like(weights["final_logits_bias"])
    save_file(weights, model / "model.safetensors")
    assert run_evaluate(config, tmp_path / "run", *arguments) == 1
    assert "another environment (checkpoint " in capsys.readouterr().err
    assert read_files(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("methods.nucleus.options.topp=0.5", "topp"),
        ("methods.dbs.tune.diversity_penalty=[1, -1]", "diversity_penalty"),
        ("generate.max_new_tokens=500", "max_new_tokens=500 does not fit"),
        (f"data.test.news={{format: inline, rows: [[a, b], [{'dog ' * 80}, c]]}}", "input with id 2 has 81 tokens"),
    ],
    ids=range(4),
)
def test_invalid_options_and_inputs_fail_before_decoding(config, tmp_path, decoded, override, message, capsys):
    assert run_evaluate(config, tmp_path / "run", "--set", override) == 1
    assert message in capsys.readouterr().err
    assert not decoded


def test_run_of_an_older_search_revision_is_not_extended(config, run, decoded, capsys):
    manifest = json.loads((run / "run.json").read_text())
    manifest["decoder"]["search"] = "2"
    (run / "run.json").write_text(json.dumps(manifest))
    assert run_evaluate(config, run, "--set", "data.test.news.limit=8") == 1
    assert "older search revision cannot be extended" in capsys.readouterr().err
    assert not decoded


def test_locked_or_unrelated_directory_is_rejected(config, run, capsys):
    with FileLock(run / ".lock"):
        assert run_evaluate(config, run) == 1
    assert "another process" in capsys.readouterr().err
    assert run_evaluate(config, run / "tables") == 1
    assert "not a run directory" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_match_one_process_when_tuning_exceeds_the_default_timeout(config, finished, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port), "-m", "tests.evaluation.slow_tuning"]
    result = subprocess.run(
        [*launch, "evaluate", str(config), "--output", str(tmp_path / "run"), "--step", "decode"],
        env=os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    assert "Decoding on 2 processes" in result.stderr
    assert_same_lists(tmp_path / "run", finished)
    assert (tmp_path / "run/tuning.json").read_text() == (finished / "tuning.json").read_text()
