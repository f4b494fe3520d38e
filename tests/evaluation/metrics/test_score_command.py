import argparse
import json

import pytest

from dbs_hf.cli import score

DOG, CAT = "a dog runs in the park", "two cats sleep on one sofa"
COCO = {"annotations": [{"image_id": key, "caption": text} for key, text in [(9, CAT), (42, DOG), (7, "unused")]]}


def format_jsonl(*rows):
    return "".join(
        json.dumps({**fields, "candidates": [{"text": text, "score": -1.0, "group": 0} for text in texts]}) + "\n"
        for fields, texts in rows
    )


def format_results(first, second):
    return format_jsonl((first, [DOG, "x"]), (second, ["x", CAT]))


@pytest.fixture
def run_score(tmp_path, capsys):
    def run_score(results, references, *options):
        (tmp_path / "results").write_text(results, encoding="utf-8")
        path = tmp_path / ("references.txt" if isinstance(references, str) else "references.json")
        path.write_bytes((references if isinstance(references, str) else json.dumps(references)).encode())
        parser = argparse.ArgumentParser()
        score.register(parser.add_subparsers())
        args = parser.parse_args(["score", str(tmp_path / "results"), "--references", str(path), *options])
        args.run(args)
        return capsys.readouterr().out

    return run_score


@pytest.mark.parametrize(
    ("results", "references"),
    [
        (json.dumps([{"image_id": key, "caption": text} for key, text in [(42, DOG), (9, "x"), (9, CAT)]]), COCO),
        (format_results({"id": "42"}, {"id": 9}), COCO),
        (f"[{','.join(format_results({'id': 42}, {'id': 9}).splitlines())}]", COCO),
        (format_results({"input": "val/COCO_val2014_000000000042.jpg"}, {"input": "c:\\val\\000000000009.jpg"}), COCO),
        (format_results({"input": "photos/dog.png"}, {"input": "photos/cat.png"}), {"cat.png": [CAT], "dog": DOG}),
        (format_results({"input": "2"}, {"input": "1"}), f"\ufeff{DOG}\r\n\r\n{CAT}\r\n\r\n"),
        (format_results({"id": "3"}, {"id": "1"}), f"{CAT}\nunused\n{DOG}\n"),
    ],
)
def test_every_format_gives_the_same_scores(run_score, results, references):
    scores = json.loads(run_score(results, references, "--json"))
    expected = {"examples": 2, "cider": 5, "cider@2": 10, "rouge_l": 0.5, "bleu4@2": 1, "bleu@2": 100, "chrf@2": 100}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert "tok:13a" in scores["signatures"]["bleu"]


def test_table_has_top1_oracle_and_diversity_scores(run_score):
    table = run_score(format_results({}, {}), f"{DOG}\n{CAT}", "--metrics", "ROUGE_L, diversity")
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()]
    assert rows[0] == ["2 examples", "top-1", "oracle@2"]
    assert rows[2] == ["rouge_l", "0.500", "1.000"]
    assert ["length", "3.50"] in rows


def test_more_reference_files_add_references(run_score, tmp_path):
    (tmp_path / "more.txt").write_text("y\nx\n")
    output = run_score(format_results({}, {}), f"{DOG}\n{CAT}", "--references", str(tmp_path / "more.txt"), "--json")
    assert json.loads(output)["rouge_l"] == pytest.approx(1)


def test_an_undefined_score_is_null(run_score):
    assert json.loads(run_score(format_jsonl(({}, [DOG]), ({}, [CAT])), f"{DOG}\n{CAT}", "--json"))["self_bleu"] is None


@pytest.mark.parametrize(
    ("results", "references", "options", "message"),
    [
        ("", COCO, [], "contains no results"),
        ('[{"image_id": 9}]', COCO, [], "no column called .* it has 'image_id'.*--column"),
        ('{"candidates": [7]}', COCO, [], "record 1, column 'candidates' must be a text"),
        (format_results({"id": 42}, {"id": 5}), COCO, [], "no references for 1 of the 2 results, such as '5'"),
        (format_results({"input": "a"}, {"input": "b"}), {"1": DOG, "2": CAT}, [], "no references for 2 of the 2"),
        (format_results({"id": 9}, {"id": 9}), COCO, [], "more than one result for '9'"),
        (format_results({}, {}), DOG, [], "2 results but .* has 1 lines"),
        (format_results({"id": 42}, {"id": 9}), COCO, ["-k", "3"], "-k 3 exceeds the 2 hypotheses"),
    ],
)
def test_invalid_input_is_rejected(run_score, results, references, options, message):
    with pytest.raises(ValueError, match=message):
        run_score(results, references, *options)
