"""Run `python -m dbs_hf` with tuning that takes longer than the default timeout of a collective."""

import runpy
import time
from datetime import timedelta
from unittest.mock import patch

import torch.distributed as dist

from dbs_hf.evaluation import pipeline

DEFAULT_TIMEOUT = timedelta(seconds=1)
init_process_group, tune_methods = dist.init_process_group, pipeline.tune_methods


def init_with_short_default_timeout(*args, timeout=None, **kwargs):
    init_process_group(*args, timeout=timeout or DEFAULT_TIMEOUT, **kwargs)


def tune_slowly(*args):
    time.sleep(2 * DEFAULT_TIMEOUT.total_seconds())
    return tune_methods(*args)


if __name__ == "__main__":
    with (
        patch.object(dist, "init_process_group", init_with_short_default_timeout),
        patch.object(pipeline, "tune_methods", tune_slowly),
    ):
        runpy.run_module("dbs_hf", run_name="__main__")
