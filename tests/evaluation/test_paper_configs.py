"""The Marian, BLIP and ViT-GPT2 configs end to end, on tiny random checkpoints and synthetic data in their formats."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
import transformers
import yaml

from dbs_hf.cli import main
from dbs_hf.evaluation.metrics import QUALITY_METRICS
from tests import tiny_checkpoints
from tests.evaluation.experiments import ROWS, read_candidate_records
from tests.tiny_checkpoints import SENTENCES, save_image

ROOT = Path(__file__).parents[2]
SMALL_CURVES = "{diversity_penalty: [0], num_beam_groups: [2], num_beams: [2], plain_beams: [5], length_penalty: [1]}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for directory in ("newstest", "coco/val2014", "pascal50s/images", "difficulty"):
        (root / directory).mkdir(parents=True)
    for year, rows in (
        (2012, [[f"{text} {n}", target] for n in range(201) for text, target in ROWS[:5]]),
        (2013, ROWS[5:9]),
        (2014, ROWS[9:]),
    ):
        for side, language in enumerate(("en", "fr")):
            lines = [row[side] + " a" * (year - 2012) for row in rows]
            (root / f"newstest/newstest{year}.{language}").write_text("\n".join(lines))

    images = []
    for number in range(12):
        save_image(root / f"coco/val2014/{number}.png", number)
        save_image(root / f"pascal50s/images/{number}.png", 100 + number)
        image = {"cocoid": number, "filepath": "val2014", "filename": f"{number}.png"}
        sentences = [{"raw": SENTENCES[(number + offset) % 5]} for offset in range(2)]
        images.append(image | {"split": ("train", "val", "test")[number % 3], "sentences": sentences})
    (root / "coco/dataset_coco.json").write_text(json.dumps({"images": images}))
    for number in range(12, 203):  # the configs keep 200 for tuning
        save_image(root / f"pascal50s/images/{number}.png", 100 + number)
    rows = [(f"{number}.png", np.array(SENTENCES[number % 4 :][:2], dtype=object)) for number in range(203)]
    scipy.io.savemat(root / "pascal50s/pascal50S.mat", {"refs": np.array(rows, [("image", object), ("sent", object)])})
    (root / "difficulty/VSD_dataset.csv").write_text("".join(f"{n},{3 + n % 4}.5\n" for n in range(12)))

    torch.manual_seed(0)
    resnet = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]))
    resnet.save_pretrained(root / "resnet")
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained(root / "resnet")
    return root


@pytest.mark.parametrize(
    ("script", "name", "save"),
    [
        ("translation", "translation-marian", tiny_checkpoints.save_marian),
        ("captioning", "coco-blip", tiny_checkpoints.save_blip),
        ("captioning", "coco-vit-gpt2", tiny_checkpoints.save_vit_gpt2),
        ("captioning", "pascal50s-blip", tiny_checkpoints.save_blip),
        ("captioning", "pascal50s-vit-gpt2", tiny_checkpoints.save_vit_gpt2),
    ],
)
def test_paper_config_runs_end_to_end(data, tmp_path, monkeypatch, script, name, save):
    config, run = ROOT / "configs" / f"{name}.yaml", tmp_path / "run"
    methods = yaml.safe_load(config.read_text())["methods"]
    overrides = [
        f"model.name={save(tmp_path / 'model')}",
        "beams=3",
        "generate.max_new_tokens=4",
        "scoring.resamples=5",
    ]
    overrides += [f"analyses.curves={SMALL_CURVES}", "analyses.preference.method=greedy"]
    overrides += [f"methods.{m}.tune.{k}={v[:1]}" for m in methods for k, v in methods[m].get("tune", {}).items()]
    if script == "captioning":
        overrides.append(f"analyses.complexity.model={data / 'resnet'}")
    has_scene_graph = name == "coco-blip" and not QUALITY_METRICS["scene_graph"].missing()
    overrides += ["scoring.metrics=[cider, scene_graph]"] * has_scene_graph
    arguments = [] if name in ("translation-marian", "coco-blip") else [str(config)]  # the scripts' defaults
    arguments += ["--data", str(data), "--output", str(run), "--limit", "3", *(f"--set={c}" for c in overrides)]
    monkeypatch.setattr(sys, "argv", ["script", *arguments])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(ROOT / "scripts" / f"evaluate_{script}.py"), run_name="__main__")
    assert exit_info.value.code == 0

    lists = read_candidate_records(run)
    assert {Path(path).stem for path in lists} == set(methods)
    for path, records in lists.items():
        assert [len(record["candidates"]) for record in records] == [1 if "greedy" in path else 3] * 3
    tables = json.loads((run / "results.json").read_text())["tables"]
    assert all(row["unscored"] == 0 for row in tables["analysis.errors"])
    assert tables["curve.diversity_penalty"][1]["oracle_gain"] is not None
    assert (run / "plots/curve.num_beams.png").read_bytes().startswith(b"\x89PNG")
    if script == "captioning":
        assert "trained on 12 scored images" in (run / "report.md").read_text()
        assert (run / "preference/sheet.html").read_text().count("<img") == 3
    if has_scene_graph:
        [paper_rows] = (rows for table, rows in tables.items() if table.endswith(".paper") and "first" not in table)
        assert {"cider@1", "scene_graph@1"} <= {row["column"] for row in paper_rows}
    if name == "coco-blip":
        assert_complexity_tracks_the_scores_file(data, run, tmp_path)


def assert_complexity_tracks_the_scores_file(data, run, tmp_path):
    def rescore_difficulty(*arguments):
        assert main(["evaluate", str(run / "config.yaml"), "--step", "score", *arguments]) == 0
        assert json.loads((run / "results.json").read_text())["tables"]["analysis.complexity"]
        return np.array(json.loads((run / "complexity.json").read_text())["difficulty"])

    before = np.array(json.loads((run / "complexity.json").read_text())["difficulty"])
    moved = shutil.copytree(data, tmp_path / "data")
    (moved / "difficulty/VSD_dataset.csv").write_text("".join(f"{n},{13 + n % 4}.5\n" for n in range(12)))
    assert rescore_difficulty("--data", str(moved)) == pytest.approx(before + 10, abs=0.01)
    shutil.rmtree(moved)
    assert rescore_difficulty() == pytest.approx(before + 10, abs=0.01)
