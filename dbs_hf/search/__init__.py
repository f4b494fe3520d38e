"""Diverse Beam Search over any `LanguageModel`. Start at beam_search.py.

B is `num_beams`, G is `num_beam_groups` and T is `max_new_tokens`. A *candidate* is a beam followed by one token.
A *slot* is a column of the beam arrays [batch_size, num_slots], and a *node* is one distinct prefix in the
`PrefixTree`. A *bucket* holds consecutive groups of equal size, whose candidates fit one array.
"""

from dbs_hf.search.allocation import BeamAllocationSearch
from dbs_hf.search.beam_search import DiverseBeamSearch
from dbs_hf.search.config import SearchConfig
from dbs_hf.search.logprobs import DecodeBatch, LanguageModel
from dbs_hf.search.results import BACKFILL_GROUP_ID, RankedHypothesis, SearchOutput
from dbs_hf.search.staggered import StaggeredBeamSearch
from dbs_hf.search.stopping import StopConditions
from dbs_hf.search.trace import Trace
