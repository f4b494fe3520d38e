"""Diversity functions: a candidate's similarity to the sequences that earlier groups selected."""

from dbs_hf.diversity.auto import AutoDiversity
from dbs_hf.diversity.base import DiversityLogitsProcessor, Picks, Tokens
from dbs_hf.diversity.cumulative import CumulativeDiversity
from dbs_hf.diversity.embedding import EmbeddingDiversity
from dbs_hf.diversity.hamming import HammingDiversity
from dbs_hf.diversity.ngram import NGramDiversity
