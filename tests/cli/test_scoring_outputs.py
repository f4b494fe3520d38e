"""`dbs-hf score` reads every output format of `dbs-hf generate` without flags, and with equal results."""

import json

import pytest
from sacrebleu import corpus_chrf

from dbs_hf.cli import main
from tests.tiny_checkpoints import SENTENCES


@pytest.fixture
def generate_and_score(run_command, checkpoint_paths, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "references.txt").write_text("\n".join(SENTENCES))

    def run(input_name, output_name, *arguments):
        search = ["--model", checkpoint_paths["marian"], "-n", 3, "--max-new-tokens", 5, *arguments]
        status, _, err = run_command("--input", input_name, "--column", "text", "--output", output_name, *search)
        assert status in (0, 3), err
        assert main(["score", output_name, "--references", "references.txt", "--metrics", "chrf", "--json"]) == 0
        scores = json.loads(capsys.readouterr().out)
        assert scores.pop("columns")["results"]["format"] == "dbs-hf generate"
        return scores

    return run


@pytest.mark.parametrize("column", ["id", "line", "candidates", "beam_search"])
def test_input_columns_do_not_change_the_scores(generate_and_score, tmp_path, column):
    texts = [*SENTENCES[:-1], "dog " * 100]
    rows = [f"{len(texts) - index},{text}" for index, text in enumerate(texts)]  # line numbers, in reverse order
    (tmp_path / "in.csv").write_text("\n".join([f"{column},text", *rows]))
    flags = ["--on-error", "record", "--rerank", "consensus", "--output-token-logprobs"]
    scores = [generate_and_score("in.csv", f"out.{suffix}", *flags) for suffix in ("jsonl", "csv", "parquet")]
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    best_texts = [record["candidates"][0]["text"] if record["candidates"] else "" for record in records]
    assert scores[0]["chrf"] == pytest.approx(corpus_chrf(best_texts, [SENTENCES]).score)
    assert scores[0] == scores[1] == scores[2]


def test_lists_of_an_earlier_job_in_the_input_are_not_scored(generate_and_score, tmp_path):
    (tmp_path / "in.csv").write_text("\n".join(["text", *SENTENCES]))
    earlier_scores = generate_and_score("in.csv", "earlier.jsonl", "--compare")
    expected = generate_and_score("in.csv", "expected.jsonl", "--max-new-tokens", 2)
    assert generate_and_score("earlier.jsonl", "out.parquet", "--max-new-tokens", 2) == expected != earlier_scores
