"""Model runners: they compute next-token logits for the sequences of a search."""

from dbs_hf.runner.base import ModelInputs, ModelRunner
from dbs_hf.runner.factory import create_model_runner
from dbs_hf.runner.hf.model_copy import generate_on_copy
