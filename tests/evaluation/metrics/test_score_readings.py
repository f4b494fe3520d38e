"""Files that have more than one reading, and the flags of `dbs-hf score` that select one."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from sacrebleu import corpus_bleu, corpus_chrf

DOG, CAT = "a dog runs in the park", "two cats sleep on one sofa"
TEXT = ("r.txt", f"{DOG}\n{CAT}\n")
CHRF = ("--metrics", "chrf")


def get_scores(output):
    assert isinstance(output, dict), output
    return {name: value for name, value in output.items() if name != "columns"}


def format_table(suffix, rows):
    """Return the (name, content) of `rows` as pandas writes them."""
    frame, buffer = pd.DataFrame(rows), io.BytesIO()
    if suffix == "jsonl":
        frame.to_json(buffer, orient="records", lines=True)
    elif suffix == "xlsx":
        frame.to_excel(buffer, index=False, engine="xlsxwriter")
    else:
        getattr(frame, f"to_{suffix}")(buffer, index=False)
    return f"table.{suffix}", buffer.getvalue()


def format_sgml(*documents):
    return "".join(f'<doc docid="{name}"><seg id="1">{text}</seg></doc>\n' for name, text in documents)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
@pytest.mark.parametrize("name", ["prediction", "pred", "model_output"])
def test_gold_caption_is_not_scored_as_the_prediction(run_score, suffix, name):
    table = format_table(suffix, {"image_id": [1, 2], "caption": [DOG, CAT], name: ["zzz", "cats"]})
    assert f"'caption', '{name}'. Select one with --column" in run_score(table, table, "--reference-column", "caption")
    output = run_score(table, table, "--column", name, "--reference-column", "caption", *CHRF)
    assert output["chrf"] == pytest.approx(corpus_chrf(["zzz", "cats"], [[DOG, CAT]]).score)
    assert (output["columns"]["results"]["text"], output["columns"]["references"][0]["text"]) == (name, ["caption"])


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("text_name", "list_name"), [("output", "input"), ("translation", "translations"), ("prediction", "nbest")]
)
def test_list_beside_a_text_needs_the_column_flag(run_score, suffix, text_name, list_name):
    table = format_table(suffix, {text_name: [DOG, CAT], list_name: [["zzz", DOG], ["zzz", CAT]]})
    assert f"'{text_name}', '{list_name}'. Select one with --column" in run_score(table, TEXT)
    output = run_score(table, TEXT, "--column", list_name, *CHRF)
    assert (output["chrf"], output["chrf@2"]) == (0, 100)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    "convert",
    [json.dumps, list, tuple, lambda texts: np.array(texts, dtype=object)],
    ids=["JSON", "list", "tuple", "NumPy"],
)
def test_list_cells_score_as_in_json_lines(run_score, suffix, convert):
    lists = {
        "candidates": [['a dog\'s "run"', DOG * 4, DOG], ["two cats", "x"]],
        "references": [[DOG, "a dog"], ["it's", CAT]],
    }
    records = format_table("jsonl", lists)
    table = format_table(suffix, {name: list(map(convert, column)) for name, column in lists.items()})
    expected = get_scores(run_score(records, records))
    assert expected["chrf"] == pytest.approx(
        corpus_chrf(['a dog\'s "run"', "two cats"], [[DOG, "it's"], ["a dog", CAT]]).score
    )
    assert get_scores(run_score(table, table)) == expected


def test_numbered_reference_columns_need_the_flag(run_score):
    table = format_table("csv", {"prediction": [DOG, CAT], "reference": [DOG, "x"], "reference_2": ["x", CAT]})
    assert "'reference', 'reference_2'. Select one with --reference-column" in run_score(table, table)
    flags = ["--reference-column", "reference", "--reference-column", "reference_2"]
    assert run_score(table, table, *flags, *CHRF)["chrf"] == 100


def test_two_id_columns_need_the_flag(run_score):
    table = format_table("csv", {"id": [1, 2], "image_id": [2, 1], "prediction": [CAT, DOG]})
    assert "'id' and 'image_id'. Select one with --id-column" in run_score(table, TEXT)
    assert run_score(table, TEXT, "--id-column", "image_id", *CHRF)["chrf"] == 100
    assert "no column 'key'" in run_score(("h.txt", TEXT[1]), TEXT, "--id-column", "key")


def test_baseline_may_have_another_column(run_score):
    table = format_table("csv", {"new": [DOG, CAT], "old": ["zzz", "zzz"]})
    for baseline, flags, expected in [(table, [], 100), (table, ["--baseline-column", "old"], 0), (TEXT, [], 100)]:
        output = run_score(table, TEXT, "--column", "new", *flags, *CHRF, baseline=baseline)
        assert output["differences"]["chrf"]["baseline"] == expected


def test_missing_values_are_blank(run_score):
    rows = [
        {"prediction": float("nan"), "references": [DOG, float("nan")]},
        {"prediction": "nan", "references": [CAT, float("nan")]},
    ]
    output = run_score(("t.json", rows), ("t.json", rows), "--metrics", "rouge_l")
    assert (output["rouge_l"], output["columns"]["results"]["empty_lists"]) == (0, 1)


def test_table_is_aligned_and_names_the_columns(run_score):
    results = ("h.csv", f"id,prediction\n2,{CAT}\n1,{DOG}\n")
    lines = run_score(results, TEXT, "--metrics", "chrf,rouge_l", table=True).splitlines()
    assert lines[:4] == [
        "| 2 examples |  top-1 |",
        "| ---------- | ------ |",
        "| chrf       | 100.00 |",
        "| rouge_l    |  1.000 |",
    ]
    assert lines[-2].endswith("h.csv (format: table; text: prediction; id: id; matched by: id)")
    assert lines[-1].endswith("r.txt (format: text)")


@pytest.mark.parametrize("suffix", ["sgm", "xml"])
def test_segments_are_paired_by_document_and_segment_id(run_score, suffix):
    references = (f"r.{suffix}", f"<refset>{format_sgml(('a', DOG), ('b', CAT))}</refset>")

    def score(*documents):
        return run_score((f"h.{suffix}", f"<tstset>{format_sgml(*documents)}</tstset>"), references)

    assert score(("b", CAT), ("a", DOG))["bleu"] == pytest.approx(100)
    assert "such as segment '1' of document 'c'" in score(("a", DOG), ("c", CAT))
    assert "the results lack segment '1' of document 'b'" in score(("a", DOG))


def test_further_references_are_paired_with_the_first_by_id(run_score, tmp_path):
    (tmp_path / "more.sgm").write_text(format_sgml(("b", CAT), ("a", DOG)))
    first = ("r.sgm", format_sgml(("a", "x"), ("b", "y")))
    assert run_score(("h.txt", TEXT[1]), first, "--references", str(tmp_path / "more.sgm"), *CHRF)["chrf"] == 100


def test_quotation_in_parentheses_is_a_text(run_score):
    texts = ['("a dog")', '("two cats", he said, "sleep")']
    table = format_table("csv", {"prediction": texts})
    assert run_score(table, ("r.txt", "\n".join(texts)), *CHRF)["chrf"] == 100


def test_bare_cr_does_not_start_a_segment(run_score):
    hypotheses, references = ["a dog\rruns in the park", "two cats sleep"], [DOG, "two cats sleep on\rone sofa"]
    output = run_score(("h.txt", "\n".join(hypotheses)), ("r.txt", "\n".join(references)))
    assert (output["examples"], output["bleu"]) == (2, pytest.approx(corpus_bleu(hypotheses, [references]).score))


@pytest.mark.parametrize("code", ["zh", "zho", "chi", "cmn", "yue", "ZH", "zh-CN", "zh_Hans", "zho_Hant", "cn"])
def test_every_code_for_chinese_selects_its_tokenizer(run_score, code):
    output = run_score(
        ("h.txt", "我们都很喜欢猫"), ("r.txt", "我们都很喜欢狗"), "--language", code, "--metrics", "bleu"
    )
    assert output["bleu"] == pytest.approx(corpus_bleu(["我们都很喜欢猫"], [["我们都很喜欢狗"]], tokenize="zh").score)


def test_chinese_needs_a_valid_language(run_score):
    files = ("h.txt", "我们都很喜欢猫"), ("r.txt", "我们都很喜欢狗")
    assert "give --language zh or --language ja" in run_score(*files)
    for code in "Chinese", "en-zh":
        assert f"got '{code}'" in run_score(*files, "--language", code)
    assert "tok:13a" in run_score(*files, "--language", "und", "--metrics", "bleu")["signatures"]["bleu"]


def test_encoding_never_garbles_a_utf8_file(run_score):
    text = "un café crème\n"
    for encoding in ("cp1252", "utf-16"):
        results, references = ("h.txt", text.encode(encoding)), ("r.txt", text.encode(encoding))
        assert "--encoding" in run_score(results, references)
        assert run_score(results, references, "--encoding", encoding, *CHRF)["chrf"] == 100
    files = ("h.txt", text), ("r.txt", text.encode("cp1252"))
    assert "valid both as UTF-8 and as cp1252" in run_score(*files, "--encoding", "cp1252")
    assert run_score(*files, "--reference-encoding", "cp1252", *CHRF)["chrf"] == 100


@pytest.mark.parametrize(
    "file",
    [
        ("f.json", {"annotations": [{"image_id": 1, "caption": ["a"]}]}),
        ("f.json", {"annotations": [], "images": [{"id": 1, "file_name": 3}]}),
        ("f.json", {"images": [["a"]]}),
        ("f.json", "7"),
        ("f.json", [{}]),
        ("f.jsonl", ""),
        ("f.jsonl", '{"references": {"a": 1}, "prediction": {"a": 1}}'),
        ("f.mat", b"MATLAB 5.0" + b"\xff" * 200),
        ("f.xml", '<?xml version="1.0" encoding="shift_jis"?><a/>'),
        ("f.sgm", "text"),
        ("f.csv", ""),
        ("f.xlsx", "text"),
        ("f.parquet", b"PAR1\0\0\0\0PAR1"),
    ],
    ids=lambda file: file[0],
)
def test_malformed_file_gives_an_error_that_names_it(run_score, file):
    assert file[0] in run_score(file, TEXT)
    assert file[0] in run_score(TEXT, file)
