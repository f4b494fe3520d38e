"""Build the rows of the pages' tables from n-best lists."""

from collections.abc import Callable

import numpy as np

from auto_study.decoding import DecodedTask, Texts
from auto_study.tasks import get_word_key
from dbs_hf.checkpoint.embeddings import load_embedding_fn
from dbs_hf.evaluation.metrics import References, Statistic, paired_bootstrap, score_lists
from dbs_hf.search.similarity import compute_cosine_similarities

Row = dict[str, str]
_SELECTING_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_JUDGING_ENCODER = "sentence-transformers/all-mpnet-base-v2"


def build_quality_rows(decoded: DecodedTask) -> list[Row]:
    """Compare the oracle and top-1 scores of `auto` with those of N-beam search."""
    metric, size = str(decoded.task.metric), decoded.task.list_size
    auto, beam = (_score_texts(decoded, texts) for texts in (decoded.select_texts(size), decoded.get_texts("beam")))
    best, top = f"{metric}@{size}", f"{metric}@1"
    return [
        {
            "Task": decoded.name,
            "Examples": str(len(decoded.examples)),
            f"Best of {size}: plain → `auto`": f"{beam[best].value():#.3g} → {auto[best].value():#.3g}",
            "Gain": _format_gain(auto[best], beam[best]),
            "Gain of the top hypothesis": _format_gain(auto[top], beam[top]),
        }
    ]


def build_consensus_rows(decoded: DecodedTask) -> list[Row]:
    """Compare the one output of `rerank="consensus"` with the top hypothesis of N-beam search."""
    complete = [[min(rows, key=lambda row: row.cut).text] for rows in decoded.get_hypotheses("beam")]
    consensus, beam, complete_beam = (
        _score_texts(decoded, texts)[f"{decoded.task.metric}@1"]
        for texts in (decoded.select_texts(1, rerank="consensus"), decoded.get_texts("beam"), complete)
    )
    return [
        {
            "Task": decoded.name,
            "Examples": str(len(decoded.examples)),
            "Plain beams → consensus": f"{beam.value():#.3g} → {consensus.value():#.3g}",
            "Gain": _format_gain(consensus, beam),
            "Gain over their best complete hypothesis": _format_gain(consensus, complete_beam),
        }
    ]


def build_meaning_rows(decoded: DecodedTask) -> list[Row]:
    """Measure variety and relevance with another sentence encoder than the one that selects."""
    size, embed = decoded.task.list_size, load_embedding_fn(_JUDGING_ENCODER, "cpu")

    def compute_statistics(texts: Texts) -> dict[str, Statistic]:
        values = []
        for example, n_best in zip(decoded.examples, texts, strict=True):
            similarity = compute_cosine_similarities(embed([example.text or "", *n_best]))
            pairs = similarity[1:, 1:][np.triu_indices(len(n_best), 1)]
            values.append([(pairs > 0.9).mean(), pairs.mean(), similarity[0, 1:].mean()])
        columns = ("Pairs above 0.9, %", "Similarity of pairs × 100", "Similarity to the question × 100")
        return dict(zip(columns, map(Statistic.mean, 100 * np.transpose(values)), strict=True))

    distinct_samples = [
        {get_word_key(row.text): row.text for row in rows} for rows in decoded.get_hypotheses("sampling")
    ]
    methods = {
        "`auto` with `embedding_fn`": decoded.select_texts(
            size, embedding_fn=load_embedding_fn(_SELECTING_ENCODER, "cpu")
        ),
        "`auto`": decoded.select_texts(size),
        "Plain beams": decoded.get_texts("beam"),
        "Sampling": decoded.get_texts("sampling"),
        "Sampling, no duplicates": [list(samples.values())[:size] for samples in distinct_samples],
    }
    return _compare_methods(methods, compute_statistics)


def _compare_methods(
    methods: dict[str, Texts], compute_statistics: Callable[[Texts], dict[str, Statistic]]
) -> list[Row]:
    """Return one row per method. Each row after the first includes the first method's difference from it."""
    statistics = {method: compute_statistics(texts) for method, texts in methods.items()}
    first, rows = next(iter(statistics.values())), []
    for method, columns in statistics.items():
        rows.append({"Method": method} | {column: f"{columns[column].value():.1f}" for column in columns})
        for column in columns if columns is not first else ():
            comparison = paired_bootstrap(first[column], columns[column])
            rows[-1][column] += f" ({_format_interval(comparison.difference, comparison.low, comparison.high)})"
    return rows


def _score_texts(decoded: DecodedTask, texts: Texts) -> dict[str, Statistic]:
    references = References([example.references for example in decoded.examples])
    return score_lists(texts, references, [str(decoded.task.metric)], [decoded.task.list_size])


def _format_gain(statistic: Statistic, baseline: Statistic) -> str:
    results = paired_bootstrap(statistic, baseline)
    percent = 100 / baseline.value()
    return _format_interval(percent * results.difference, percent * results.low, percent * results.high, unit="%")


def _format_interval(value: float, low: float, high: float, unit: str = "") -> str:
    return f"{value:+.1f}{unit} [{low:+.1f}, {high:+.1f}]"
