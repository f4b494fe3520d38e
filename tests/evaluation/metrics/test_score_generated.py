"""The output of `dbs-hf generate` scores without flags, and equally in every format."""

import csv
import io
import json

import pyarrow.parquet
import pytest
from sacrebleu import corpus_chrf

from dbs_hf.files import escape_csv_formula

DOG, CAT = "a dog runs in the park", "two cats sleep on one sofa"
LISTS = [["=a dog runs", DOG], [], ['["two cats", "sleep"]', "'=x"]]
REFERENCES = [DOG, "a bird sings", CAT]
IDS, IMAGES = ["9", "007", "1"], ["dog.jpg", "bird.jpg", "cat.jpg"]
METRICS = {"group": 0, "cut": False, "tokens": 3, "log_probability": -1.0}
CONFLICTING_COLUMNS = {
    "line": "A",
    "search": "plain",
    "Candidates": "x",
    "candidate": "y",
    "rank": "7",
    "caption": DOG,
    "dbs_group": "z",
}


def build_hypotheses(texts):
    """The order is that of `rerank_score`, which is the reverse of that of `score`."""
    return [
        {"text": text, "score": index - 9.0, **METRICS, "rerank_score": -1.0 * index}
        for index, text in enumerate(texts)
    ]


def build_records(tables, compare):
    return [
        {
            "line": line,
            "input": cells["source"],
            **{f"source_{name}" if name == "line" else name: value for name, value in cells.items()},
        }
        | {"candidates": build_hypotheses(texts), "error": None if texts else "too long"}
        | ({"beam_search": build_hypotheses([reference] if texts else [])} if compare else {})
        for line, (cells, texts, reference) in enumerate(zip(tables, LISTS, REFERENCES, strict=True), 2)
    ]


def build_flat_rows(tables, compare):
    rows = []
    for cells, record in zip(tables, build_records(tables, compare), strict=True):
        lists = {"diverse": record["candidates"], "plain": record.get("beam_search", [])}
        entries = [(search, *pair) for search, items in lists.items() for pair in enumerate(items, 1)]
        for search, rank, item in entries or [(None, None, dict.fromkeys(build_hypotheses("x")[0]))]:
            added = {"line": record["line"], **({"search": search} if compare else {}), "rank": rank}
            added |= {"candidate" if name == "text" else name: value for name, value in item.items()}
            added["error"] = record["error"]
            rows.append(cells | {f"dbs_{name}" if name in cells else name: value for name, value in added.items()})
    return rows


def format_parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return "h.parquet", buffer.getvalue()


def format_csv(rows, delimiter):
    text = io.StringIO()
    cells = [[escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows]
    csv.writer(text, delimiter=delimiter).writerows([list(rows[0]), *cells])
    return "h.csv", "\ufeff" + text.getvalue()


def build_outputs(tables, compare):
    records, rows = build_records(tables, compare), build_flat_rows(tables, compare)
    json_lines = "".join(json.dumps(record) + "\n" for record in records)
    tabular = [format_csv(rows, ","), format_csv(rows, "\t"), format_csv(rows[::-1], ";"), format_parquet(rows)]
    return [("h.jsonl", json_lines), ("h.txt", json_lines), format_parquet(records), *tabular]


@pytest.mark.parametrize("compare", [False, True])
@pytest.mark.parametrize(
    ("has_ids", "references"),
    [
        (True, ("r.txt", "\n".join(REFERENCES))),
        (True, ("r.json", dict(sorted(zip(IDS, REFERENCES, strict=True))))),
        (False, ("r.json", dict(sorted(zip(IMAGES, REFERENCES, strict=True))))),
        (False, ("r.csv", "id,reference\n" + "".join(map("{},{}\n".format, IDS, REFERENCES, strict=True)))),
    ],
    ids=["by order", "by id", "by input", "by row"],
)
def test_every_format_gives_the_same_scores(run_score, compare, has_ids, references):
    tables = [
        ({"id": key} if has_ids else {}) | {"source": image} | CONFLICTING_COLUMNS
        for key, image in zip(IDS, IMAGES, strict=True)
    ]
    outputs = [run_score(file, references, "--metrics", "chrf,diversity") for file in build_outputs(tables, compare)]
    expected = corpus_chrf([texts[0] if texts else "" for texts in LISTS], [REFERENCES]).score
    for output in outputs:
        assert isinstance(output, dict), output
        assert (output["chrf"], output.pop("columns")["results"]["empty_lists"]) == (pytest.approx(expected), 1)
        assert output == outputs[0]


def test_column_flag_selects_the_plain_beam_search(run_score):
    expected = corpus_chrf([DOG, "", CAT], [REFERENCES]).score
    for file in build_outputs([{"source": image} for image in IMAGES], compare=True):
        output = run_score(file, ("r.txt", "\n".join(REFERENCES)), "--column", "beam_search", "--metrics", "chrf")
        assert output["chrf"] == pytest.approx(expected)


def test_audio_segments_of_one_file_are_separate_lists(run_score):
    header = "input,start,end,line,rank,candidate,score,group,cut,tokens,log_probability\n"
    rows = [f"a.mp3,{start},,1,1,{text},-1,0,false,3,-3\n" for start, text in [(0, DOG), (28, CAT)]]
    assert run_score(("h.csv", header + "".join(rows)), ("r.txt", f"{DOG}\n{CAT}"), "--metrics", "chrf")["chrf"] == 100
