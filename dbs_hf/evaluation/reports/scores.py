"""Each method's scores on a test set, and their differences from the baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.methods.spec import Record
from dbs_hf.evaluation.metrics import References, Statistic, paired_bootstrap, score_lists
from dbs_hf.evaluation.reports.table import ReportRow, ReportTable, format_cell

MethodScores = Mapping[str, Mapping[str, Statistic]]  # by method, then by column


def score_records(config: Config, records: Sequence[Record], references: References) -> dict[str, Statistic]:
    lists = [record["candidates"] for record in records]
    texts = [[item["text"] for item in n_best] for n_best in lists]
    best_logprobs = [n_best[0]["log_probability"] if n_best else None for n_best in lists]
    return score_lists(texts, references, [*config.metrics, "diversity"], config.ks) | {
        "spare_share": _compute_fraction([[item["group"] == -1 for item in n_best] for n_best in lists]),
        "cut_share": _compute_fraction([[item["cut"] for item in n_best if "cut" in item] for n_best in lists]),
        "log_probability": Statistic.mean(best_logprobs),  # type: ignore[arg-type]
        "seconds": Statistic.mean([record["seconds"] for record in records]),
    }


def _compute_fraction(flags_by_example: Sequence[Sequence[bool]]) -> Statistic:
    """Return the fraction of true flags over all examples, which is undefined if there are no flags."""
    return Statistic(np.array([[sum(flags), len(flags)] for flags in flags_by_example], dtype=float))


def compare_scores(config: Config, statistic: Statistic, baseline: Statistic) -> ReportRow:
    """Return `value`, and its `difference` from the baseline with the paired interval `low` to `high`."""
    comparison = paired_bootstrap(statistic, baseline, resamples=config.scoring.resamples, seed=config.seed)
    return {"value": statistic.value(), **asdict(comparison)}


def format_difference(row: ReportRow, suffix: str = "") -> str:
    difference, low, high = (format_cell(row[key + suffix], "+") for key in ("difference", "low", "high"))
    return f"{difference} [{low}, {high}]"


def build_score_table(config: Config, name: str, scores: MethodScores) -> ReportTable:
    values = {method: {column: item.value() for column, item in columns.items()} for method, columns in scores.items()}
    rows: list[ReportRow] = [{"method": method, **values[method]} for method in values]
    display_rows = [{"": column} | {row["method"]: row[column] for row in rows} for column in values[config.baseline]]
    note = (
        f"{len(scores[config.baseline]['seconds'])} examples, B = {config.beams}. @1 is the top hypothesis and @k the "
        "oracle over the first k. spare_share and cut_share are the fractions of backfilled and of truncated "
        "hypotheses. log_probability is the top hypothesis's, and seconds are per example, the encoder included."
    )
    return ReportTable(name, f"{name}: scores", note, rows, display_rows)


def build_difference_table(config: Config, name: str, scores: MethodScores) -> ReportTable:
    baseline = scores[config.baseline]
    rows = [
        {"method": method, "column": column} | compare_scores(config, statistic, baseline[column])
        for method, columns in scores.items()
        if method != config.baseline
        for column, statistic in columns.items()
    ]
    display_rows = [
        {"": column} | {row["method"]: format_difference(row) for row in rows if row["column"] == column}
        for column in baseline
    ]
    note = (
        f"With 95% paired bootstrap intervals from {config.scoring.resamples} resamples of the examples. "
        "Time is measured per batch, so its interval is too narrow."
    )
    return ReportTable(f"{name}.differences", f"{name}: differences from {config.baseline}", note, rows, display_rows)
