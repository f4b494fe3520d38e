import csv
import io
import json
import math

import numpy as np
import pytest
from matplotlib.colors import to_hex

from dbs_hf.evaluation.analyses import complexity, curves, errors, preference
from dbs_hf.evaluation.config.loader import load_config
from dbs_hf.evaluation.config.schema import ComplexityConfig, PreferenceConfig, ScoringConfig
from dbs_hf.evaluation.data import DataError, Example
from dbs_hf.evaluation.methods.spec import DecodingSpec
from dbs_hf.evaluation.reports.paper import build_paper_table, classify_gain
from dbs_hf.evaluation.reports.plots import draw_line_plot
from dbs_hf.evaluation.reports.table import PlotPoint, ReportTable, format_csv_table
from tests.evaluation.experiments import save_config
from tests.tiny_checkpoints import save_image


def make_n_best(**scores):
    return [{"text": text, "score": score} for text, score in scores.items()]


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        (make_n_best(reference=-1.0), "search"),
        (make_n_best(reference=-1.0, best=-2.0), "search"),
        (make_n_best(reference=-3.0), "model"),
        (make_n_best(best=-1.9999), "neither"),
        (make_n_best(), "unscored"),
    ],
)
def test_errors_are_classified_as_search_or_model_errors(references, expected):
    assert errors.classify_error(make_n_best(best=-2.0, second=-5.0), references) == expected


def test_smallest_matching_baseline_num_beams_is_found():
    scores = {"beam": {5: 1.0, 10: 2.0, 40: 3.0}, "dbs": {5: 2.0, 10: 3.5}}
    rows = [{"method": m, "num_beams": b, "oracle": score} for m in scores for b, score in scores[m].items()]
    assert [row["plain_beams"] for row in curves.find_matching_num_beams(rows, "dbs")] == [10, "more than 40"]


def test_complexity_classes_split_at_one_standard_deviation():
    assert complexity.classify_difficulty([2, 4, 4, 4, 5, 5, 7, 9]).tolist() == [
        "simple",
        *["average"] * 5,
        "complex",
        "complex",
    ]


def test_correlation_uses_out_of_fold_predictions():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(100, 8))
    assert complexity.fit_regressor(features, features[:, 0], 0)[2]["pearson"] > 0.85
    assert complexity.fit_regressor(features, rng.normal(size=100), 0)[2]["pearson"] < 0.25


def test_paper_table_compares_relative_gains(tmp_path):
    row = {"column": "chrf@20", "value": 55.0, "difference": 5.0, "low": 1.0, "high": 8.0}

    def build_rows(**methods):
        config = load_config(save_config(tmp_path, "unused"))
        specs = {name: DecodingSpec("dbs").with_options(options) for name, options in methods.items()}
        differences = ReportTable("", "", "", [row | {"method": name} for name in methods])
        return build_paper_table(config, 1, "coco", specs, differences).rows

    [gain] = build_rows(backfill={}, algorithm_1={"unique_sequences": False})
    assert (gain["difference_percent"], gain["low_percent"], gain["high_percent"]) == (10, 2, 16)
    assert gain["paper_percent"] == pytest.approx(2.74, abs=0.005)  # as section 5.2 states it
    assert (gain["method"], gain["verdict"]) == ("algorithm_1", "as in the paper")
    assert "not the paper's method" in build_rows(backfill={})[0]["verdict"]
    assert build_rows(auto={"diversity": "auto"}) == []


def test_paper_table_includes_the_scene_graph_score(tmp_path):
    config = load_config(save_config(tmp_path, "unused"))
    config = config.model_copy(update={"scoring": ScoringConfig(metrics=["cider", "scene_graph", "rouge_l"])})
    row = {"method": "mmi", "value": 55.0, "difference": 5.0, "low": 1.0, "high": 8.0}
    differences = ReportTable("", "", "", [row | {"column": f"{metric}@5"} for metric in config.metrics])
    rows = build_paper_table(config, 1, "coco", {"mmi": DecodingSpec("mmi").with_options({})}, differences).rows
    assert [row["column"] for row in rows] == ["cider@5", "scene_graph@5"]


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-1, 5, "too few examples to tell"),
        (math.nan, math.nan, "too few examples to tell"),
        (-1, 2, "no clear difference, unlike the paper"),
        (1, 2, "smaller than in the paper"),
        (4, 5, "larger than in the paper"),
        (-5, -4, "opposite to the paper"),
    ],
)
def test_gain_is_classified_by_its_interval(low, high, expected):
    assert classify_gain(low, high, 3) == expected


def test_plot_styles_are_distinct_and_stable():
    methods = [f"m{number}" for number in range(14)]

    def draw_axes(shown):
        comparison = {"value": 5.0, "difference": 1.0, "low": -1.0, "high": 2.0}
        points = [PlotPoint(method, k, "bleu", comparison) for method in shown for k in (1, 5)]
        return draw_line_plot(points, methods, "k", "").axes

    scores, differences = draw_axes(methods)
    assert len({to_hex(line.get_color()) for line in scores.lines}) == 14
    assert np.all(np.diff([line.get_linewidth() for line in scores.lines]) < 0)
    assert draw_axes(["m3", "m12"])[0].lines[1].get_color() == scores.lines[12].get_color()
    bars = [intervals.get_segments()[0] for intervals in differences.collections]
    assert len({bar[0, 0] for bar in bars}) == 14
    assert bars[1][:, 1].tolist() == [-1, 2]


def test_table_cells_are_escaped():
    table = ReportTable("name", "Title", "Note", [{"text": "=1|<b>\n[a](b)", "number": -1.5}])
    assert r"| =1\|\<b\> [a\](b) | -1.500 |" in table.to_markdown()
    assert list(csv.reader(io.StringIO(format_csv_table(table.rows))))[1] == ["'=1|<b>\n[a](b)", "-1.5"]


def test_carriage_return_does_not_split_a_csv_row():
    text = format_csv_table([{"text": "a\r=1+1"}])
    assert list(csv.reader(io.StringIO(text, newline=""))) == [["text"], ["a\n=1+1"]]


def test_scored_images_are_validated_and_other_files_skipped(tmp_path):
    config = load_config(save_config(tmp_path, "unused"), data_directory=tmp_path)
    analysis = ComplexityConfig(scores="scores.csv", images=".")
    (tmp_path / "scores.csv").write_text("Name;Score\n" + "".join(f"{n};{n},5\n" for n in range(10)))
    expected = {save_image(tmp_path / f"{n}.png"): n + 0.5 for n in range(10)}
    (tmp_path / "3.xml").write_text("<annotation/>")
    assert {
        example.image: score for example, score in complexity.load_scored_images(config, analysis).items()
    } == expected
    (tmp_path / "4.png").write_text("not found")
    with pytest.raises(DataError, match=r"do not open: 4\.png"):
        complexity.load_scored_images(config, analysis)


@pytest.fixture
def study(tmp_path):
    examples = [Example(str(n), ("reference",), text=f"=input <{n}>") for n in range(8)]
    lists = {"dbs": [[f"diverse {n}"] for n in range(8)], "beam": [[f"plain {n}"] for n in range(8)]}
    files = preference.build_study_files(PreferenceConfig(), examples, lists, [2, 4, 4, 4, 5, 5, 7, 9], seed=0)
    (tmp_path / "preference").mkdir()
    (tmp_path / preference.KEY_FILE).write_text(files[preference.KEY_FILE])
    return files, list(csv.DictReader(io.StringIO(files[preference.SHEET_FILE].lstrip("\ufeff"))))


def test_sheet_is_blind_balanced_and_shuffled(study):
    files, rows = study
    assert not any(
        name in files[shown] for name in ("dbs", "beam") for shown in (preference.SHEET_FILE, preference.PAGE_FILE)
    )
    assert sum(row["list_a"].startswith("diverse") for row in rows) == 4
    inputs = [row["input"] for row in rows]
    assert inputs != sorted(inputs) == [f"'=input <{n}>" for n in range(8)]
    assert "=input &lt;3&gt;" in files[preference.PAGE_FILE]


def test_sheet_omits_identical_lists():
    examples = [Example(str(n), ("reference",), text=str(n)) for n in range(3)]
    lists = {"dbs": [["a", "b", "x"], ["b", "a"], ["a", "c"]], "beam": [["a", "b", "y"], ["a", "b"], ["a", "b"]]}
    key = json.loads(
        dict(preference.build_study_files(PreferenceConfig(candidates=2), examples, lists, None, 0))[
            preference.KEY_FILE
        ]
    )
    assert ([item["id"] for item in key["items"].values()], key["identical"]) == (["2"], 2)
    assert not list(
        preference.build_study_files(
            PreferenceConfig(candidates=1), examples[:1], {"a": [["x"]], "b": [["x"]]}, None, 0
        )
    )


def test_tally_counts_wins_and_rejects_invalid_answers(study, tmp_path):
    files, rows = study
    lines = ["Item;Choice"]
    for row in rows:  # the diverse list wins on inputs 5 to 7, and input 0 has no answer
        number = int(row["list_a"][-1])
        side = "a" if row["list_a"].startswith("diverse") == (number >= 5) else " B"
        lines.append(f"{row['item']};{side if number else ''}")
    (tmp_path / "answers.csv").write_text("\n".join(lines))
    table = preference.tally_preferences(tmp_path, [tmp_path / "answers.csv"])
    assert [(row["class"], row["items"], row["preferred"]) for row in table.rows] == [
        ("all", 7, 3 / 7),
        ("average", 5, 1 / 5),
        ("complex", 2, 1),
    ]
    assert "without an answer: 1" in table.note

    item = next(iter(json.loads(files[preference.KEY_FILE])["items"]))
    for line, message in ((f"{item},both", "must be A, B or empty"), ("item-0,a", "not an item"), ("", "no answer")):
        (tmp_path / "answers.csv").write_text(f"item,choice\n{line}")
        with pytest.raises(DataError, match=message):
            preference.tally_preferences(tmp_path, [tmp_path / "answers.csv"])
