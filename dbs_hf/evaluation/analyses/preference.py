"""The paper's forced-choice study: a blind, shuffled sheet for raters, and the tally of their answers."""

import base64
import hashlib
import html
import io
import json
import logging
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

lazy from scipy.stats import binomtest, pearsonr

from dbs_hf.errors import DataError
from dbs_hf.evaluation.analyses.complexity import COMPLEXITY_CLASSES, classify_difficulty
from dbs_hf.evaluation.config.schema import PreferenceConfig
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.reports.table import ReportRow, ReportTable, format_csv_table
from dbs_hf.evaluation.runs.migrate import upgrade_preference_key
from dbs_hf.files import read_csv, read_json

logger = logging.getLogger(__name__)

KEY_FILE, PAGE_FILE, SHEET_FILE = "preference/key.json", "preference/sheet.html", "preference/sheet.csv"
KEY_VERSION = 1
_PAGE_HEADER = """<!doctype html>
<meta charset="utf-8">
<title>Which list is better?</title>
<style>body { font-family: sans-serif; max-width: 60em; margin: auto } td { vertical-align: top; width: 50% }</style>
<h1>Which list is better?</h1>
<p>For each item, write A or B in the choice column of sheet.csv. Choose one even if they are close.</p>
"""


def build_study_files(
    analysis: PreferenceConfig,
    examples: Sequence[Example],
    lists: Mapping[str, Sequence[Sequence[str]]],
    difficulty: Sequence[float] | None,
    seed: int,
) -> dict[str, str]:
    """Return each file's content by name. `lists` has two methods, and each is on side A for half of the items."""
    shown = [[sorted(texts[: analysis.candidates]) for texts in pair] for pair in zip(*lists.values(), strict=True)]
    eligible = [index for index, (first, second) in enumerate(shown) if first != second]
    if identical_count := len(examples) - len(eligible):
        logger.info("The preference sheet omits %d of %d examples with identical lists.", identical_count, len(shown))
    rng = random.Random(seed)
    indices = rng.sample(eligible, min(analysis.limit, len(eligible)))
    orders = [list(lists)[:: 1 if position % 2 else -1] for position in range(len(indices))]
    rng.shuffle(orders)
    classes = classify_difficulty(difficulty).tolist() if difficulty else []
    items: dict[str, dict[str, Any]] = {}
    rows, page = [], _PAGE_HEADER
    for index, order in zip(indices, orders, strict=True):
        example = examples[index]
        sides = [lists[method][index][: analysis.candidates] for method in order]
        # The id is a content hash, so that a sheet cannot be tallied against another sheet's key.
        item_id = "item-" + hashlib.sha256(json.dumps([example.fingerprint, sides]).encode()).hexdigest()[:8]
        items[item_id] = {"id": example.id, "a": order[0], "b": order[1]}
        if difficulty:
            items[item_id] |= {"class": classes[index], "difficulty": difficulty[index]}
        list_a, list_b = ("\n".join(side) for side in sides)
        rows.append({"item": item_id, "input": example.label, "list_a": list_a, "list_b": list_b, "choice": ""})
        page += _render_item(item_id, example, sides)
    key = {"format_version": KEY_VERSION, "method": analysis.method, "identical": identical_count, "items": items}
    sheet = "\ufeff" + format_csv_table(rows)  # spreadsheets detect UTF-8 by the BOM
    return {KEY_FILE: json.dumps(key, indent=1), PAGE_FILE: page, SHEET_FILE: sheet} if items else {}


def tally_preferences(directory: Path, sheets: Sequence[Path]) -> ReportTable:
    """Compute how often the method was preferred. Each item counts once, as the mean of its answers."""
    key = read_json(directory / KEY_FILE)
    if key.get("format_version") != KEY_VERSION:
        raise DataError(f"{directory / KEY_FILE} is not a preference key of format version {KEY_VERSION}")
    key = upgrade_preference_key(key, directory / SHEET_FILE)
    items = {item_id: item for item_id, item in key["items"].items() if item_id not in key.get("excluded", ())}
    wins = defaultdict(list)
    for sheet in dict.fromkeys(path.resolve() for path in sheets):
        for item_id, side in _read_answers(sheet, key["items"]).items():
            if item_id in items:
                wins[item_id].append(items[item_id][side] == key["method"])
    if not wins:
        raise DataError("the sheets contain no answer: write A or B in the choice column")
    win_rates = {item_id: fmean(answers) for item_id, answers in wins.items()}

    rows: list[ReportRow] = []
    for name in ("all", *COMPLEXITY_CLASSES):
        if ids := [item_id for item_id in wins if name in ("all", items[item_id].get("class"))]:
            win_count = sum(win_rates[item_id] for item_id in ids)
            low, high = binomtest(round(win_count), len(ids)).proportion_ci(method="wilson")
            counts = {"class": name, "items": len(ids), "answers": sum(len(wins[item_id]) for item_id in ids)}
            rows.append(counts | {"preferred": win_count / len(ids), "low": float(low), "high": float(high)})
    note = f"With 95% Wilson intervals over items. Items without an answer: {len(items) - len(wins)}."
    note += f" Examples omitted because their lists are identical: {key['identical']}."
    difficulty = [items[item_id].get("difficulty") for item_id in wins]
    if len(set(difficulty)) > 1 and len(set(win_rates.values())) > 1:
        note += f" Correlation with difficulty: {pearsonr(difficulty, list(win_rates.values())).statistic:.2f}."
    return ReportTable("preference", f"Preference for {key['method']} over beam search", note, rows)


def _read_answers(sheet: Path, items: Mapping[str, object]) -> dict[str, str]:
    answers: dict[str, str] = {}
    for row in read_csv(sheet, ["item", "choice"]):
        item_id, side = row["item"].lower(), row["choice"].lower()
        if item_id not in items:
            raise DataError(f"{sheet}: {row['item']!r} is not an item of this run's sheet")
        if side not in ("a", "b", ""):
            raise DataError(f"{sheet}: the choice for {item_id} must be A, B or empty, got {row['choice']!r}")
        if side and answers.setdefault(item_id, side) != side:
            raise DataError(f"{sheet}: {item_id} has two answers; use one sheet per rater")
    return answers


def _render_item(item_id: str, example: Example, sides: Sequence[Sequence[str]]) -> str:
    input_html = html.escape(example.label)
    if example.image is not None:
        image, jpeg = example.open_image(), io.BytesIO()
        image.thumbnail((400, 400))
        image.save(jpeg, "JPEG")
        encoded = base64.b64encode(jpeg.getvalue()).decode()
        input_html = f'<img alt="{input_html}" src="data:image/jpeg;base64,{encoded}">'
    cells = "".join(f"<td><ol>{''.join(f'<li>{html.escape(text)}' for text in side)}</ol>" for side in sides)
    return f'<h2>{item_id}</h2>\n<p>{input_html}</p>\n<table width="100%"><tr><th>A<th>B<tr>{cells}</table>\n'
