"""Readers that produce `Example`s from local files and Hub data sets."""

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.example import Example
from dbs_hf.evaluation.data.sources import Source
