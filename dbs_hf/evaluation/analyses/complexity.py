"""Image complexity (section 5.1): a support vector regressor from ResNet features to visual search difficulty."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm
lazy import torch
lazy from scipy.stats import kendalltau, pearsonr
lazy from sklearn.model_selection import KFold, cross_val_predict
lazy from sklearn.pipeline import make_pipeline
lazy from sklearn.preprocessing import Normalizer
lazy from sklearn.svm import SVR
lazy from transformers import AutoModel
lazy from transformers.models.auto.image_processing_auto import AutoImageProcessor

from dbs_hf.errors import DataError
from dbs_hf.evaluation.config.schema import ComplexityConfig, Config
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.data.sources import check_images
from dbs_hf.evaluation.reports.scores import MethodScores, compare_scores, format_difference
from dbs_hf.evaluation.reports.table import ReportRow, ReportTable, format_cell
from dbs_hf.files import read_rows

COMPLEXITY_CLASSES = ("simple", "average", "complex")
FOLD_COUNT = 10


def load_scored_images(config: Config, analysis: ComplexityConfig) -> dict[Example, float]:
    """Return the images in `analysis.images` that have a row (image name, score) in `analysis.scores`."""
    root = config.data.root or Path()
    path, directory = root / analysis.scores, root / analysis.images
    scores: dict[str, float] = {}
    for line, cells in read_rows(path, header=False):
        try:
            score = float(cells.get("2", "").replace(",", "."))
        except ValueError:
            score = math.nan
        if math.isfinite(score) and not any(text.strip() for text in list(cells.values())[2:]):
            scores[Path(cells["1"].strip()).stem] = score
        elif scores:  # a row before the first score is a title or a header
            raise DataError(f"{path}, line {line} is not an image's name and its score: {[*cells.values()]!r:.80}")
    images = [file for file in sorted(directory.glob("*")) if file.suffix.lower() in Image.registered_extensions()]
    scored = {Example(image.name, (), image=image): scores[image.stem] for image in images if image.stem in scores}
    check_images(list(scored))
    if len(scored) < FOLD_COUNT:
        raise DataError(f"analyses.complexity needs {FOLD_COUNT} images in {directory} scored in {path}: {len(scored)}")
    return scored


def estimate_difficulty(config: Config, analysis: ComplexityConfig, examples: Sequence[Example]) -> dict[str, Any]:
    """Predict each example's difficulty. An image of the training set gets its out-of-fold prediction."""
    scored = load_scored_images(config, analysis)
    training_indices = {example.image_bytes(): index for index, example in enumerate(scored)}
    indices = [training_indices.get(example.image_bytes()) for example in examples]
    unseen = [example for example, index in zip(examples, indices, strict=True) if index is None]
    features, unseen_features = np.split(_extract_features(analysis.model, [*scored, *unseen]), [len(scored)])
    regressor, out_of_fold, correlations = fit_regressor(features, np.array(list(scored.values())), config.seed)
    predictions = iter(regressor.predict(unseen_features) if unseen else [])
    difficulty = [float(next(predictions) if index is None else out_of_fold[index]) for index in indices]
    return {"scored_images": len(scored), **correlations, "difficulty": difficulty}


def fit_regressor(features: np.ndarray, scores: np.ndarray, seed: int) -> tuple[Any, np.ndarray, dict[str, float]]:
    """Return the regressor, its out-of-fold predictions, and their correlations with `scores`."""
    regressor = make_pipeline(Normalizer(), SVR())
    predictions = cross_val_predict(regressor, features, scores, cv=KFold(FOLD_COUNT, shuffle=True, random_state=seed))
    pearson, kendall = pearsonr(predictions, scores), kendalltau(predictions, scores)
    low, high = pearson.confidence_interval()
    values = {"pearson": pearson.statistic, "low": low, "high": high, "kendall": kendall.statistic}
    return regressor.fit(features, scores), predictions, {key: float(value) for key, value in values.items()}


def classify_difficulty(difficulty: Sequence[float]) -> np.ndarray:
    """The class boundaries are the mean ± one standard deviation."""
    values = np.asarray(difficulty)
    mean, std = values.mean(), values.std() or math.inf  # equal values are all average
    return np.select([values <= mean - std, values >= mean + std], ["simple", "complex"], "average")


def build_complexity_table(config: Config, result: dict[str, Any], scores: MethodScores) -> ReportTable:
    classes = classify_difficulty(result["difficulty"])
    rows: list[ReportRow] = []
    display_rows: list[ReportRow] = []
    for name in filter(classes.__contains__, COMPLEXITY_CLASSES):
        mask, baseline = classes == name, scores[config.baseline]
        for method, columns in scores.items():
            label = {"class": name, "images": int(mask.sum()), "method": method}
            display_rows.append(dict(label))
            for column in (f"{config.metrics[0]}@{k}" for k in config.ks):
                row = compare_scores(config, columns[column].subset(mask), baseline[column].subset(mask))
                rows.append(label | {"column": column} | row)
                gain = "" if method == config.baseline else f" ({format_difference(row)})"
                display_rows[-1][column] = format_cell(row["value"]) + gain
    pearson, low, high, kendall = (format_cell(result[key]) for key in ("pearson", "low", "high", "kendall"))
    note = (
        f"The regressor was trained on {result['scored_images']} scored images. Its {FOLD_COUNT}-fold "
        f"cross-validated correlation is {pearson} (Pearson; 95% interval {low} to {high}) or {kendall} (Kendall); "
        "the paper reports 0.41. In brackets: the gain over beam search, with its 95% interval."
    )
    return ReportTable("analysis.complexity", "Scores by image complexity", note, rows, display_rows)


def _extract_features(name: str, examples: Sequence[Example]) -> np.ndarray:
    processor, model = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name, dtype=torch.float32)
    images = (example.open_image() for example in tqdm(examples, "Image features", unit="image", mininterval=1))
    with torch.inference_mode():
        outputs = (model(**processor(images=image, return_tensors="pt")) for image in images)
        return np.stack([output.pooler_output.flatten().numpy() for output in outputs])
