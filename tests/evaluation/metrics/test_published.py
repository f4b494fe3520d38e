"""Agreement with coco-caption on its own example results. Needs `metric_reference/` under `DBS_HF_DATA`."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from dbs_hf.evaluation.data.matching import match_references
from dbs_hf.evaluation.data.references import read_references
from dbs_hf.evaluation.data.results import read_results
from dbs_hf.evaluation.metrics import QUALITY_METRICS, score_lists

DATA_DIRECTORY = Path(os.environ.get("DBS_HF_DATA", "")) / "metric_reference"
pytestmark = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="needs metric_reference/ under DBS_HF_DATA")


def get_references(results, path):
    return [example.references for example in match_references(results, read_references(path))[0]]


def score_top1(metric, results):
    if missing := QUALITY_METRICS[metric].missing():
        pytest.skip(f"needs {'; '.join(missing)}")
    references = get_references(results, DATA_DIRECTORY / "fakecap_references.json")
    return score_lists([result.texts for result in results], references, [metric])[f"{metric}@1"]


@pytest.fixture(scope="module")
def results():
    return read_results(DATA_DIRECTORY / "captions_val2014_fakecap_results.json").lists


@pytest.mark.parametrize(
    ("metric", "published"), [("cider", 0.600), ("bleu4", 0.191), ("rouge_l", 0.396), ("spice", 0.133)]
)
def test_scores_match_published_values(results, metric, published):
    assert score_top1(metric, results).value() == pytest.approx(published, abs=0.001)


def test_scene_graph_correlates_with_spice(results):
    items = json.loads((DATA_DIRECTORY / "fakecap_spice_per_image.json").read_text())
    spice = {str(item["image_id"]): item["scores"]["All"]["f"] for item in items}
    scored = [result for result in results if result.id in spice]
    actual = score_top1("scene_graph", scored).rows[:, 0]
    assert np.corrcoef(actual, [spice[result.id] for result in scored])[0, 1] >= 0.90


def test_cider_speed_workload_has_oracle_above_top1(results):
    """The workload behind the speed figure in docs/metrics.md."""
    rng = random.Random(0)
    images = get_references(results, DATA_DIRECTORY / "fakecap_references.json") * 5

    def sample_variant(captions):
        tokens = rng.choice(captions).split()
        for word in rng.sample(rng.choice(rng.choice(images)).split(), 2):
            tokens[rng.randrange(len(tokens))] = word
        return " ".join(tokens)

    candidates, references = (
        [[sample_variant(captions) for _ in range(size)] for captions in images] for size in (20, 5)
    )
    columns = score_lists(candidates, references, ["cider"], [20])
    assert columns["cider@20"].value() > columns["cider@1"].value() > 0
