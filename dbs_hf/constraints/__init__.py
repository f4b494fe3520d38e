"""Constraints on generated sequences. Each keeps one state per node of the search's prefix tree. Start at base.py."""

from dbs_hf.constraints.base import PerInput
from dbs_hf.constraints.call import CONSTRAINT_OPTIONS, PHRASE_OPTIONS, CallConstraints, SearchConstraints, is_per_input
from dbs_hf.constraints.grammar_compiler import GRAMMAR_OPTIONS
from dbs_hf.constraints.trie import TrieConstraint
