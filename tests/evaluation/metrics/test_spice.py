"""The Java scorer's protocol, tested with a stub for `java`. SPICE's values are not tested."""

import sys

import pytest

from dbs_hf.evaluation.metrics import MetricUnavailableError, check_metrics, score_lists

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the java stub is a script")

REVERSING_STUB = """
items = json.load(open(sys.argv[sys.argv.index("spice-1.0.jar") + 1]))
responses = [{"image_id": i["image_id"], "scores": {"All": {"f": float(i["test"] in i["refs"])}}} for i in items]
with open(sys.argv[sys.argv.index("-out") + 1], "w") as file:
    json.dump(responses[::-1], file)
"""


@pytest.fixture
def spice_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DBS_HF_SPICE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def install_stub(spice_directory, script, version="1.8.0_392"):
    (spice_directory / "lib").mkdir()
    for name in ("spice-1.0.jar", "lib/stanford-corenlp-3.6.0.jar", "lib/stanford-corenlp-3.6.0-models.jar"):
        (spice_directory / name).touch()
    banner = f"""if "-version" in sys.argv: sys.exit('openjdk version "{version}"')"""
    (spice_directory / "java").write_text(f"#!{sys.executable}\nimport json, sys\n{banner}\n{script}")
    (spice_directory / "java").chmod(0o755)


def test_all_missing_dependencies_are_reported(spice_directory):
    with pytest.raises(MetricUnavailableError, match=r"java on the PATH.*spice-1\.0\.jar.*3\.6\.0-models\.jar"):
        check_metrics(["spice"])


def test_unsupported_java_version_is_rejected(spice_directory):
    install_stub(spice_directory, REVERSING_STUB, "17.0.15")
    with pytest.raises(MetricUnavailableError, match="Java 8 or 11: the Java 17 on the PATH lacks"):
        check_metrics(["spice"])


def test_scores_are_matched_to_hypotheses_by_id(spice_directory):
    install_stub(spice_directory, REVERSING_STUB)
    columns = score_lists([["a cat", "", "A dog."], ["a cat", "a cat"]], [["a dog"], ["A cat!"]], ["spice"], [3])
    assert [columns["spice@1"].subset([i]).value() for i in (0, 1)] == [0, 1]
    assert columns["spice@3"].value() == 1


def test_scorer_failure_reports_the_java_exception(spice_directory):
    install_stub(spice_directory, "sys.exit('java.lang.OutOfMemoryError: Java heap space\\n\\tat somewhere')")
    with pytest.raises(MetricUnavailableError, match=r"OutOfMemoryError: Java heap space$"):
        score_lists([["a cat"]], [["a dog"]], ["spice"])
