"""Quality and diversity metrics of n-best lists, with paired bootstrap intervals. See docs/metrics.md."""

from dbs_hf.evaluation.metrics.lists import QUALITY_METRICS, References, check_metrics, score_lists
from dbs_hf.evaluation.metrics.scorer import MetricUnavailableError
from dbs_hf.evaluation.metrics.statistic import Comparison, Statistic, paired_bootstrap
