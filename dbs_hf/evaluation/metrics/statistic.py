"""Corpus scores kept as per-example counts, so that subsets and resamples need no rescoring."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from dbs_hf.errors import UsageError

_MAX_WEIGHTS_PER_CHUNK = 2**22  # bounds the bootstrap's memory


def compute_ratio(totals: np.ndarray) -> float:
    """Compute the mean from a summed `(value, weight)` row."""
    return float(totals[0] / totals[1]) if totals[1] else math.nan


@dataclass(frozen=True, eq=False)
class Statistic:
    """A score that is a function of the sum of one row per example."""

    rows: np.ndarray  # (example_count, statistic_size)
    aggregate: Callable[[np.ndarray], float] = compute_ratio
    signature: str = ""

    @classmethod
    def mean(cls, values: ArrayLike, signature: str = "") -> Statistic:
        """The mean of one number per example. `None` and NaN mark examples that have no value, and are excluded."""
        numbers = np.asarray(values, dtype=float)
        is_defined = ~np.isnan(numbers)
        return cls(np.column_stack([np.where(is_defined, numbers, 0.0), is_defined]), compute_ratio, signature)

    def __len__(self) -> int:
        return len(self.rows)

    def value(self) -> float:
        """The score of all the examples; NaN if there are none."""
        return self.aggregate(self.rows.sum(axis=0)) if len(self) else math.nan

    def subset(self, examples: ArrayLike) -> Statistic:
        """The same statistic on the examples given by indices or by a boolean mask."""
        selection = np.asarray(examples)
        return replace(self, rows=self.rows[selection] if selection.size else self.rows[:0])


@dataclass(frozen=True)
class Comparison:
    """A score minus its baseline's. `relative` is a fraction of the baseline's magnitude, and NaN where that is 0."""

    difference: float
    relative: float
    low: float
    high: float


def paired_bootstrap(
    statistic: Statistic, baseline: Statistic, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Comparison:
    """Compare two systems on the same examples, with a percentile interval for the difference (Koehn, 2004).

    The interval is NaN where the difference is undefined or there are fewer than two examples.
    """
    example_count = len(statistic)
    if example_count != len(baseline):
        raise UsageError(f"`statistic` and `baseline` must have equal lengths, got {example_count} and {len(baseline)}")
    if resamples < 1 or not 0 < confidence < 1:
        raise UsageError(f"Expected resamples >= 1 and 0 < confidence < 1, got {resamples} and {confidence}")
    baseline_score = baseline.value()
    difference = statistic.value() - baseline_score
    relative = difference / abs(baseline_score) if baseline_score else math.nan
    if example_count < 2 or not math.isfinite(difference):
        return Comparison(difference, relative, math.nan, math.nan)

    rng = np.random.default_rng(seed)
    step = max(1, _MAX_WEIGHTS_PER_CHUNK // example_count)
    differences = []
    for start in range(0, resamples, step):
        counts = rng.multinomial(example_count, np.full(example_count, 1 / example_count), min(step, resamples - start))
        weights = counts.astype(float)  # (resamples, example_count)
        for totals, baseline_totals in zip(weights @ statistic.rows, weights @ baseline.rows, strict=True):
            differences.append(statistic.aggregate(totals) - baseline.aggregate(baseline_totals))
    low, high = np.nanquantile(differences, [(1 - confidence) / 2, (1 + confidence) / 2])
    return Comparison(difference, relative, float(low), float(high))
