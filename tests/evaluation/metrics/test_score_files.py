"""`dbs-hf score` on the files that other programs write."""

import json

import pytest
from sacrebleu import corpus_bleu

DOG, CAT = "a dog runs in the park", "two cats sleep on one sofa"
TEXT = ("r.txt", f"{DOG}\n{CAT}\n")
BY_ID = ("h.json", [{"image_id": 2, "caption": CAT}, {"image_id": 1, "caption": DOG}])


def format_wmt(*parts):
    def format_segments(texts):
        return "".join(f'<seg id="{number}">{text}</seg>' for number, text in enumerate(texts, 1))

    body = "\n".join(f"<{tag}><p>{format_segments(texts)}</p></{tag.split()[0]}>" for tag, texts in parts)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<dataset>\n<doc id="d">\n{body}\n</doc>\n</dataset>\n'


def format_jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def build_flickr(*images):
    rows = [
        {"imgid": n, "filename": name, "split": "test", "sentences": [{"raw": t}]} for n, (name, t) in enumerate(images)
    ]
    return "r.json", {"images": rows}


def build_coco(*images):
    rows = [{"id": key, "image_id": key, "file_name": name, "caption": text} for key, name, text in images]
    return "r.json", {"images": rows, "annotations": rows}


def build_captions(first, second):
    return "h.jsonl", format_jsonl({"input": first, "candidates": [DOG]}, {"input": second, "candidates": [CAT]})


@pytest.mark.parametrize(
    ("results", "references"),
    [
        (("h.txt", f"{DOG}\r\n{CAT}"), TEXT),
        (("h.txt.gz", f"{DOG}\n\n{CAT}\n\n"), ("r.txt.gz", f"{DOG}\n\n{CAT}")),
        (
            ("h.nbest", f"0 ||| x ||| F0= -3 ||| -3\n0 ||| {DOG} ||| F0= -9 ||| -1e-05\n1 ||| {CAT} ||| F0= 1 ||| 1"),
            TEXT,
        ),
        (("h.nbest", f"0 ||| {DOG}\n0 ||| x\n1 ||| {CAT}\n"), TEXT),
        (("h.nbest", f"0 ||| x ||| F= 1 ||| -3 ||| 0-0\n0 ||| {DOG} ||| F= 0 ||| -1 ||| 0-0\n1 ||| {CAT}"), TEXT),
        (("h.jsonl", format_jsonl({"candidates": ["x", DOG], "scores": [-2, -1]}, {"candidates": [CAT]})), TEXT),
        (("h.json", [[{"text": "x", "log_probability": -2}, {"text": DOG, "log_probability": -1}], [CAT]]), TEXT),
        (("h.tsv", f"id\trank\tcandidate\n1\t10\tx\n1\t9\t{DOG}\n2\t1\t{CAT}\n"), TEXT),
        (("h.csv", f"text,prediction\nx,{DOG}\ny,{CAT}\n"), TEXT),
        (("h.csv", f"line,search,Candidates,prediction\nA,plain,3,{DOG}\nA,plain,4,{CAT}\n"), TEXT),
        (("h.csv", f"input,output,split\nx y,{DOG},test\ny z,{CAT},test\n"), TEXT),
        (("h.csv", f"id,rank,score,prediction\n1,2,9,x\n1,1,0,{DOG}\n2,1,0,{CAT}\n"), TEXT),
        (("h.csv", f'candidates,scores\n"[""x"", ""{DOG}""]",[-2. -1.]\n{CAT},\n'), TEXT),
        (("h.json", [[{"generated_text": DOG}, {"generated_text": "x"}], [{"generated_text": CAT}]]), TEXT),
        (("h.json", {"1": DOG, "1,000": CAT}), ("r.csv", f"id;reference\n1,000;{CAT}\n1;{DOG}\n")),
        (
            ("h.log", f"loading\nS-1\ty\nH-1\t-1\tc@@\nD-1\t-1\t{CAT}\nD-0\t-2.5\tx\nD-0\t-0.5\t{DOG}\nP-0\t-1 -2\n"),
            TEXT,
        ),
        (("h.json", [DOG, CAT]), ("r.json", [[DOG, "x"], [CAT]])),
        (("h.json", [[DOG, "x"], [CAT]]), TEXT),
        (("h.jsonl", format_jsonl([DOG, "x"], [CAT])), TEXT),
        (("h.json", {"2": [CAT, "x"], "1": DOG}), TEXT),
        (
            (
                "h.jsonl",
                format_jsonl(
                    {"candidates": [{"text": "x", "score": -2}, {"text": DOG, "score": -1}]}, {"candidates": CAT}
                ),
            ),
            TEXT,
        ),
        (("h.json", [{"image_id": 1, "caption": "x", "score": 0.1}, *({"score": 0.5} | r for r in BY_ID[1])]), TEXT),
        (("h.tsv", f"2\t{CAT}\n1\t{DOG}\n"), TEXT),
        (
            (
                "h.jsonl",
                format_jsonl(*({"line": n, "input": "y", "ID": n, "candidates": [t]} for n, t in [(2, CAT), (1, DOG)])),
            ),
            ("r.json", {"1": DOG, "2": CAT}),
        ),
        (
            ("h.jsonl", format_jsonl(*({"line": n, "candidates": t} for n, t in enumerate([[DOG], [], [CAT]], 1)))),
            ("r", f"{DOG}\n\n{CAT}"),
        ),
        (
            ("h.csv", f"id,line,candidate\n9,2,{CAT}\n8,3,\n007,4,{DOG}\n"),
            ("r.csv", f"id,reference\n007,{DOG}\n8,\n9,{CAT}\n"),
        ),
        (BY_ID, ("r.json", BY_ID[1])),
        (BY_ID, ("r.jsonl.gz", format_jsonl(*({"id": 70 + n} | row for n, row in enumerate(BY_ID[1]))))),
        (BY_ID, ("r.csv", f"My table;\nid;references\n1.0;{DOG}\n2,0;{CAT}\n")),
        (BY_ID, ("r.tsv", f"1\t{DOG}\n1\tx\n2\t{CAT}\n")),
        (("h.jsonl", format_jsonl({"id": 1.0, "candidates": [DOG]}, {"id": "2.0", "candidates": [CAT]})), TEXT),
        (("h.txt", f"{DOG}\n{CAT}"), ("r.tsv", f'source\treference\n"One. \t"{DOG}\nTwo."\t{CAT}"\n')),
        (("h.txt", f"{DOG}\n{CAT}"), ("r.xml", format_wmt(("src", "xy"), ("ref", "pq"), ("ref", [DOG, CAT])))),
        (("h.xml", format_wmt(("src", "xy"), ("ref", "pq"), ('hyp system="a"', [DOG, CAT]))), TEXT),
        (build_captions("photos/1.jpg", "photos/0.jpg"), build_coco((0, "1.jpg", DOG), (1, "0.jpg", CAT))),
        (build_captions("c:\\a\\1.jpg", "b/1.jpg"), build_coco((5, "b/1.jpg", CAT), (6, "a/1.jpg", DOG))),
        (
            build_captions("COCO_val2014_000042.jpg", "9.png"),
            build_coco((42, "000042.jpg", DOG), (9, "000009.jpg", CAT)),
        ),
        (
            build_captions("1000092795.jpg", "10002456.jpg"),
            build_flickr(("10002456.jpg", CAT), ("1000092795.jpg", DOG)),
        ),
        (BY_ID, build_flickr(("2.jpg", CAT), ("1.jpg", DOG))),
        (build_captions("x/dog.jpg", "x/cat.jpg"), ("r.csv", f"image,caption\ncat.jpg,{CAT}\ndog.jpg,{DOG}\n")),
    ],
    ids=lambda file: file[0],
)
def test_perfect_output_scores_one(run_score, results, references):
    scores = run_score(results, references, "--metrics", "rouge_l")
    assert isinstance(scores, dict), scores
    assert (scores["examples"], scores["rouge_l"]) == (2, pytest.approx(1))


def test_xml_references_match_sacrebleu(run_score):
    output = ["a dog runs in the R&D park", ""]
    references = ("r.xml", format_wmt(("src", "xy"), ("ref", ["a dog runs in the R&amp;D lab", CAT])))
    expected = corpus_bleu(output, [["a dog runs in the R&D lab", CAT]]).score
    assert run_score(("h.txt", "\n".join(output) + "\n"), references)["bleu"] == pytest.approx(expected)


def test_nonadjacent_duplicate_inputs_are_separate_examples(run_score):
    rows = [("a", DOG), ("a", "x"), ("b", CAT), ("a", DOG)]
    results = "h.jsonl", format_jsonl(*({"input": source, "prediction": text} for source, text in rows))
    scores = run_score(results, ("r.txt", f"{DOG}\n{CAT}\n{DOG}\n"), "--metrics", "rouge_l")
    assert (scores["examples"], scores["rouge_l"]) == (3, pytest.approx(1))


def test_list_size_groups_consecutive_lines(run_score):
    results = ("h.txt", f"{DOG}\nx\nx\n{CAT}\n")
    assert "give --list-size 2" in run_score(results, TEXT)
    scores = run_score(results, TEXT, "--list-size", "2")
    assert (scores["rouge_l"], scores["rouge_l@2"]) == pytest.approx((0.5, 1))


@pytest.mark.parametrize(
    ("results", "references", "message"),
    [
        (
            build_captions("1.jpg", "2.jpg"),
            build_coco((1, "dog.jpg", DOG), (2, "cat.jpg", CAT)),
            "no references for 2 of the 2",
        ),
        (build_captions("1.jpg", "2.jpg"), build_coco((5, "b/1.jpg", CAT), (6, "a/1.jpg", DOG)), "matches ids 5 and 6"),
        (("h.txt", f"{DOG}\n{CAT}"), ("r.json", BY_ID[1]), "neither ids nor inputs"),
        (("h.txt", f"{DOG}\nx\n{CAT}"), ("r.txt", f"{DOG}\n\n{CAT}"), "a result for the line or id 2, which is blank"),
        (("h.nbest", f"0 ||| {DOG}\n2 ||| {CAT}"), TEXT, "no list for the sentence 1"),
        (("h.json", [[{"text": "a", "score": 1}, "b"], [CAT]]), TEXT, "only some candidates have a score"),
        (("h.xml", format_wmt(("src", "xy"), ("ref", [DOG, CAT]))), TEXT, "output of one system, but has 0 systems"),
        (BY_ID, ("r.csv", f"id,reference\n1,{DOG}\n1.0,x\n2,{CAT}\n"), "the ids '1' and '1.0'"),
        (("h.json", {"predictions": [DOG, CAT], "references": [DOG, CAT]}), TEXT, "one record, or as the columns"),
        (("h.csv", "prediction\n['a' ... 'z']\nb\n"), TEXT, "starts and ends like a list"),
        (BY_ID, ("r.csv", f"english,french\nx,{DOG}\ny,{CAT}\n"), "no column called references"),
    ],
    ids=range(11),
)
def test_ambiguous_input_is_rejected(run_score, results, references, message):
    assert message in run_score(results, references)


def test_baseline_is_paired_by_example_id(run_score):
    references = ("r.json", {str(n): f"w{n} x" for n in range(20)})
    results = {str(n): f"w{n} x" if n % 2 else "y" for n in range(20)}
    options = ("h.json", results), references, "--metrics", "rouge_l"
    unchanged = run_score(*options, baseline=("b.json", dict(reversed(results.items()))))["differences"]["rouge_l"]
    assert unchanged == {"baseline": 0.5, "difference": 0, "relative": 0, "low": 0, "high": 0}
    worse = ("b.json", dict.fromkeys(results, "y"))
    gain = run_score(*options, baseline=worse)["differences"]["rouge_l"]
    assert (gain["low"], gain["difference"], gain["high"]) == pytest.approx((0.3, 0.5, 0.7), abs=0.051)  # binomial
    row = run_score(*options, baseline=worse, table=True).splitlines()[2]
    assert row.replace("|", "").split()[:4] == ["rouge_l@1", "0.500", "0.000", "+0.500"]
    assert "19 are in only one" in run_score(*options, baseline=("b.json", {"3": "y"}))
