import math

import numpy as np
import pytest
from scipy import stats

from dbs_hf.evaluation.metrics import Statistic, paired_bootstrap, score_lists


def test_mean_and_subsets_exclude_missing_values():
    statistic = Statistic.mean([1, 2, None, 9])
    assert statistic.value() == 4
    assert statistic.subset([0, 1]).value() == 1.5
    assert statistic.subset([False, True, True, True]).value() == 5.5
    assert math.isnan(statistic.subset([]).value())
    assert math.isnan(statistic.subset([2]).value())


def test_interval_of_a_mean_is_the_paired_t_interval():
    rng = np.random.default_rng(0)
    baseline = rng.normal(10, 5, 6000)  # enough examples for the resamples to be drawn in two chunks
    system = baseline + rng.normal(0.5, 1, 6000)
    result = paired_bootstrap(Statistic.mean(system), Statistic.mean(baseline))
    assert (result.low, result.high) == pytest.approx(
        stats.ttest_rel(system, baseline).confidence_interval(), abs=0.004
    )
    assert result.difference == pytest.approx(system.mean() - baseline.mean())
    assert result.relative == pytest.approx(system.mean() / baseline.mean() - 1)
    assert result.low > 0


def test_resamples_are_scored_as_corpora():
    references = [["the cat sat on the mat"], ["a dog ran in the big park today"]]
    system = score_lists([["the cat sat on the mat"], ["a dog ran in a park"]], references, ["bleu"])["bleu@1"]
    baseline = score_lists([["the cat sat on a mat"], ["a dog ran in the big park"]], references, ["bleu"])["bleu@1"]
    extremes = sorted(system.subset([i, i]).value() - baseline.subset([i, i]).value() for i in (0, 1))
    result = paired_bootstrap(system, baseline)
    assert [result.low, result.high] == pytest.approx(extremes)
    assert not (result.low > 0 or result.high < 0)


def test_bootstrap_is_deterministic_per_seed():
    system, baseline = map(Statistic.mean, np.random.default_rng(1).normal(size=(2, 30)))
    assert (
        paired_bootstrap(system, baseline)
        == paired_bootstrap(system, baseline)
        != paired_bootstrap(system, baseline, seed=1)
    )


def test_a_gain_over_a_negative_baseline_is_positive():
    assert paired_bootstrap(Statistic.mean([-1, -1]), Statistic.mean([-2, -2])).relative == 0.5


def test_undefined_fields_are_nan():
    result = paired_bootstrap(Statistic.mean([1]), Statistic.mean([0]))
    assert result.difference == 1
    assert np.isnan([result.relative, result.low, result.high]).all()
    assert not (result.low > 0 or result.high < 0)


def test_unequal_example_counts_are_rejected():
    with pytest.raises(ValueError, match="got 2 and 1"):
        paired_bootstrap(Statistic.mean([1, 2]), Statistic.mean([1]))
