"""The entry points from `generate`, and the adapters between the objects of Transformers (HF) and the search."""

from dbs_hf.generation.custom_generate import diverse_beam_search
from dbs_hf.generation.mixin import DiverseBeamSearchMixin, enable
