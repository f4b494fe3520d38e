"""A generation pipeline: a model with its preprocessing of text, images and audio, and its detokenization."""

from dbs_hf.checkpoint.candidates import Candidate
from dbs_hf.checkpoint.core import Checkpoint
