import pytest

from dbs_hf.evaluation.metrics import MetricUnavailableError, check_metrics, score_lists
from dbs_hf.evaluation.metrics.propositions import extract_propositions
from dbs_hf.evaluation.metrics.scene_graph import SceneGraphScorer, load_parser

MISSING = SceneGraphScorer.missing()
requires_parser = pytest.mark.skipif(bool(MISSING), reason=f"needs {'; '.join(MISSING)}")


def compute_f_score(caption, *references):
    return score_lists([[caption]], [references], ["scene_graph"])["scene_graph@1"].value()


@requires_parser
@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a young girl is holding two kites", "girl, girl/young, kite, kite/two, girl/hold/kite"),
        ("a cat is sitting on top of a table", "cat, top, table, cat/sit on top/table"),
        ("a herd of cows is grazing", "herd, cow, herd/of/cow, cow/graze"),
        ("the man 's car is red", "man, car, man/have/car, car/red"),
        ("a man is holding a cup and a plate", "man, cup, plate, man/hold/cup, man/hold/plate"),
    ],
)
def test_dependency_rules_extract_propositions(caption, expected):
    assert {"/".join(item) for item in extract_propositions(load_parser()(caption))} == set(expected.split(", "))


@requires_parser
def test_f_score_matches_worked_example():
    # {car, car/red} against {car, car/blue, street, car/on/street}: precision 1/2, recall 1/4
    assert compute_f_score("A red car.", "A blue car.", "A car on a street.") == pytest.approx(1 / 3)
    assert compute_f_score("", "A blue car.") == 0


@requires_parser
def test_synonyms_match_and_count_once():
    assert compute_f_score("a red sofa", "a red couch", "a red sofa") == 1
    assert compute_f_score("a motorcycle", "a bicycle", "a bike") == 1  # through the synonym that was merged away
    assert compute_f_score("a motorcycle", "a bicycle") == 0


def test_missing_wordnet_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path))
    with pytest.raises(MetricUnavailableError, match=r"'scene_graph' needs .*WordNet in .*wordnet-base"):
        check_metrics(["scene_graph"])
