"""Compare a run's relative gains over beam search with those that the paper reports."""

import math
from collections.abc import Mapping

from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.methods.spec import DecodingSpec
from dbs_hf.evaluation.reports.scores import format_difference
from dbs_hf.evaluation.reports.table import ReportRow, ReportTable, format_cell

# Vijayakumar et al. (2018), Tables 1 to 4: top-1, oracle@5, @10 and @20, and distinct 4-grams.
# As printed there, the last three sibling-rank values of Table 3 equal those of Table 1.
PUBLISHED_SCORES = {
    1: {
        "beam": (16.27, 22.96, 25.14, 27.34, 5.67),
        "dbs": (16.783, 23.08, 26.08, 28.09, 13.44),
        "sibling": (16.35, 22.71, 25.23, 27.59, 8.94),
        "mmi": (16.74, 23.27, 26.10, 27.94, 6.10),
    },
    2: {
        "beam": (4.93, 7.04, 7.94, 8.74, 2.50),
        "dbs": (5.357, 7.357, 8.269, 9.293, 7.33),
        "sibling": (5.08, 7.24, 8.09, 8.91, 5.31),
        "mmi": (5.12, 7.17, 8.16, 8.56, 8.42),
    },
    3: {
        "beam": (15.17, 21.96, 23.16, 26.74, 5.23),
        "dbs": (16.49, 23.11, 25.71, 27.94, 12.24),
        "sibling": (15.45, 22.41, 25.23, 27.59, 8.94),
        "mmi": (16.34, 22.92, 25.12, 27.19, 7.21),
    },
    4: {
        "beam": (13.52, 16.67, 17.63, 18.44, 3.23),
        "dbs": (13.69, 17.51, 17.80, 18.77, 5.54),
        "sibling": (13.63, 17.11, 17.50, 18.34, 4.61),
        "mmi": (13.40, 17.54, 17.97, 18.86, 4.31),
    },
}


def classify_gain(low: float, high: float, published_gain: float) -> str:
    """Compare the confidence interval of a measured gain with zero and with `published_gain`."""
    contains_zero, contains_published = low <= 0 <= high, low <= published_gain <= high
    if math.isnan(low) or (contains_zero and contains_published):
        return "too few examples to tell"
    if contains_published:
        return "as in the paper"
    if contains_zero:
        return "no clear difference, unlike the paper"
    if (low > 0) != (published_gain > 0):
        return "opposite to the paper"
    return "larger than in the paper" if abs(low) > abs(published_gain) else "smaller than in the paper"


def find_paper_methods(specs: Mapping[str, DecodingSpec]) -> dict[str, str]:
    """Map the first method of each published kind to that kind. Prefer DBS without backfill, which is Algorithm 1."""
    names_by_kind: dict[str, str] = {}
    for name, spec in sorted(specs.items(), key=lambda item: _uses_backfill(item[1])):
        diversity = spec.options.get("diversity", "hamming")
        if spec.kind in ("dbs", "sibling", "mmi") and (diversity == "hamming" or isinstance(diversity, int | float)):
            names_by_kind.setdefault(spec.kind, name)
    return {name: kind for kind, name in names_by_kind.items()}


def _uses_backfill(spec: DecodingSpec) -> bool:
    return spec.kind == "dbs" and spec.options.get("unique_sequences") is not False


def build_paper_table(
    config: Config, table_number: int, name: str, specs: Mapping[str, DecodingSpec], differences: ReportTable
) -> ReportTable:
    """Compare on the run's first metric, and on SPICE and the scene-graph score that approximates it."""
    published, kinds = PUBLISHED_SCORES[table_number], find_paper_methods(specs)
    metrics = [config.metrics[0], *(metric for metric in config.metrics if metric in ("spice", "scene_graph"))]
    column_indices = {f"{metric}@{k}": index for metric in metrics for index, k in enumerate((1, 5, 10, 20))}
    column_indices["distinct_4"] = 4
    rows: list[ReportRow] = []
    display_rows: list[ReportRow] = []
    for row in differences.rows:
        method, index = row["method"], column_indices.get(row["column"])
        if method in kinds and index is not None:
            baseline_score = abs(row["value"] - row["difference"]) or math.nan
            gain = {f"{key}_percent": 100 * row[key] / baseline_score for key in ("difference", "low", "high")}
            published_gain = 100 * (published[kinds[method]][index] / published["beam"][index] - 1)
            verdict = classify_gain(gain["low_percent"], gain["high_percent"], published_gain)
            if _uses_backfill(specs[method]):
                verdict = "not the paper's method: it uses backfill"
            label = {"method": method, "column": row["column"]}
            rows.append(label | gain | {"paper_percent": published_gain, "verdict": verdict})
            cells = {"here, %": format_difference(gain, "_percent"), "paper, %": format_cell(published_gain, "+")}
            display_rows.append(label | cells | {"verdict": verdict})
    note = (
        f"Gains as a percentage of beam search's score. The paper's Table {table_number} uses "
        f"{'BLEU-4' if table_number == 4 else 'SPICE'}, a recurrent model and B = 20."
    )
    return ReportTable(f"{name}.paper", f"{name}: gains beside the paper's", note, rows, display_rows)
