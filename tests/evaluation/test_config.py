import json
import math
from pathlib import Path

import pytest
import yaml

from dbs_hf.evaluation.config.loader import dump_config, load_config
from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.corpus import load_corpus
from dbs_hf.evaluation.methods.spec import DecodingSpec
from dbs_hf.evaluation.metrics import QUALITY_METRICS
from dbs_hf.evaluation.reports.paper import find_paper_methods
from dbs_hf.evaluation.tuning import tune_methods
from tests.evaluation.experiments import ROWS, save_config
from tests.tiny_checkpoints import save_image

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def path(tmp_path):
    return save_config(tmp_path, "unused")


@pytest.mark.parametrize("shipped", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_compare_dbs_with_beam_search(shipped):
    config = Config.model_validate(yaml.safe_load(shipped.read_text()))
    assert (config.baseline, config.methods["dbs"].kind) == ("beam", "dbs")
    assert set(config.metrics) <= QUALITY_METRICS.keys()
    if config.scoring.paper_table:
        specs = {name: DecodingSpec.from_method(config, method, {}) for name, method in config.methods.items()}
        assert find_paper_methods(specs) == {"dbs_paper": "dbs", "sibling": "sibling", "mmi": "mmi"}
        assert specs["dbs_paper"].options["unique_sequences"] is False


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("beems=3", "unknown key beems"),
        ("data.test.news.limt=3", r"unknown key data\.test\.news\.limt"),
        ("methods.dbs.kind=dsb", r"methods\.dbs\.kind: Input should be"),
        ("model=null", "model is missing"),
        ("methods.beam=null", "needs one of kind beam"),
        ("data.validation=null", r"methods\.dbs\.tune needs data\.validation"),
        ("scoring.metrics=[blue]", "unknown metric 'blue'"),
        ("generate.num_beams=3", "beams sets the size"),
        ("generate.return_dict_in_generate=false", "return_dict_in_generate is not an option"),
        ("methods.beam.options.diversity_penalty=1", "diversity_penalty needs the kind dbs"),
        ("methods.beam.options={length_penalty: null}", "length_penalty must be a number"),
        ("methods.beam.tune.length_penalty=[1, null]", "length_penalty must be a number"),
        ("scoring={language: Chinese}", "a code such as fr"),
        ("analyses.curves.method=beam", "must name a method of kind dbs"),
        ("format_version=2", "later release"),
        ("beams", "KEY=VALUE"),
    ],
)
def test_invalid_config_error_names_the_key(path, override, message):
    with pytest.raises(ValueError, match=message):
        load_config(path, [override])


def test_missing_tokenizer_is_reported_on_load(path, monkeypatch):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(ValueError, match=r"sacrebleu\[ja\]"):
        load_config(path, ["scoring={language: ja}"])


def test_duplicate_key_is_rejected(path):
    path.write_text(path.read_text() + "beams: 5\n")
    with pytest.raises(ValueError, match=r"line \d+: duplicate key beams"):
        load_config(path)


def test_data_directory_precedence(path, tmp_path, monkeypatch):
    monkeypatch.setenv("DBS_HF_DATA", str(tmp_path / "variable"))
    assert load_config(path).data.root == tmp_path / "variable"
    assert load_config(path, ["data.root=configured"]).data.root == tmp_path / "configured"
    assert load_config(path, ["data.root=configured"], tmp_path / "flag").data.root == tmp_path / "flag"


def test_validation_and_test_overlap_is_rejected(path):
    with pytest.raises(ValueError, match=r"data\.test\.news and data\.validation share 1 examples, such as id 3"):
        load_corpus(load_config(path, ["data.test.news.skip=2"]))


def test_overlap_check_ignores_id_case_and_reference(path):
    copied = [f"data.validation={{format: inline, rows: [[new, x], [' {ROWS[5][0].upper()}', y]]}}"]
    with pytest.raises(ValueError, match="share 1 examples, such as id 6 and id 2"):
        load_corpus(load_config(path, copied))
    corpus = load_corpus(load_config(path, [*copied, "data.drop_shared=true"]))
    assert ([example.text for example in corpus.validation], len(corpus.first_test_set)) == (["new"], 7)


def test_language_model_and_test_overlap_is_rejected(path):
    overrides = ["methods.mmi.kind=mmi", f"data.language_model.rows=[[a, b], [c, {ROWS[4][1]}]]"]
    with pytest.raises(ValueError, match=r"data\.test\.news and data\.language_model share 1"):
        load_corpus(load_config(path, overrides))


def test_overlap_check_compares_image_content(path, tmp_path):
    overrides = ["task=captioning"]
    for key, name in ("validation", "a"), ("test.news", "b"):
        save_image(tmp_path / f"{name}.png", 1)
        (tmp_path / f"{name}.csv").write_text(f"image,references\n{name}.png,{name}\n")
        overrides.append(f"data.{key}={{format: table, path: {name}.csv, columns: {{image: image}}}}")
    with pytest.raises(ValueError, match="share 1 examples"):
        load_corpus(load_config(path, overrides, tmp_path))


def test_exponent_notation_round_trips(path):
    config = load_config(path, ["methods.dbs.tune.diversity_penalty=[5e-1, 1E0, 1.5e1]", "model.prompt='1e5'"])
    assert config.methods["dbs"].tune["diversity_penalty"] == [0.5, 1, 15]
    path.write_text(dump_config(config))
    assert load_config(path) == config


@pytest.mark.parametrize(
    ("grid", "peak", "expected_values"),
    [
        ([0.1, 0.3], 0.025, [0.1, 0.3, 0.05, 0.025, 0.0125]),
        ([0.1, 0.3], 0.6, [0.1, 0.3, 0.6, 1.2]),
        ([0.1, 0.3], 50, [0.1, 0.3, 0.6, 1.2, 2.4, 4.8]),  # at most four extensions
        ([0.1, 0.3, 0.9], 0.3, [0.1, 0.3, 0.9]),
        ([0, 0.3], 0, [0, 0.3]),
        ([0.3], 5, [0.3]),
    ],
)
def test_grid_extends_until_the_best_value_is_interior(path, grid, peak, expected_values):
    config = load_config(path, [f"methods.dbs.tune.diversity_penalty={grid}", "tuning.widen=null"])

    def score_specs(specs):
        return {spec: -abs(math.log((spec.options["diversity_penalty"] + 1e-3) / (peak + 1e-3))) for spec in specs}

    result = tune_methods(config, score_specs, config.tuning.widen)["dbs"]
    assert [point["values"]["diversity_penalty"] for point in result["grid"]] == expected_values
    assert result["best"]["diversity_penalty"] == min(expected_values, key=lambda value: abs(value - peak))


def test_tuned_values_load_from_another_run(path, tmp_path):
    override = [f"tuning.from_run={tmp_path}"]
    with pytest.raises(ValueError, match="must finish its tuning first"):
        load_config(path, override)
    (tmp_path / "tuning.json").write_text(json.dumps({"dbs": {"kind": "dbs", "best": {"diversity_penalty": 0.7}}}))
    method = load_config(path, override).methods["dbs"]
    assert (method.options, method.tune) == ({"diversity_penalty": 0.7}, {})
