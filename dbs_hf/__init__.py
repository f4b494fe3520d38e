"""Diverse Beam Search (Vijayakumar et al., 2018) for Hugging Face Transformers."""

# Lazy, so that `dbs-hf --help` does not import torch.
lazy from dbs_hf.checkpoint import Candidate, Checkpoint
lazy from dbs_hf.diversity import (
    AutoDiversity,
    CumulativeDiversity,
    DiversityLogitsProcessor,
    EmbeddingDiversity,
    HammingDiversity,
    NGramDiversity,
    Picks,
)
lazy from dbs_hf.generation import DiverseBeamSearchMixin, diverse_beam_search, enable
lazy from dbs_hf.tree import draw_tree
lazy from dbs_hf.trie import Trie

__all__ = [
    "AutoDiversity",
    "Candidate",
    "Checkpoint",
    "CumulativeDiversity",
    "DiverseBeamSearchMixin",
    "DiversityLogitsProcessor",
    "EmbeddingDiversity",
    "HammingDiversity",
    "NGramDiversity",
    "Picks",
    "Trie",
    "diverse_beam_search",
    "draw_tree",
    "enable",
]
