from types import SimpleNamespace

import pytest

from dbs_hf.search import RankedHypothesis, Trace
from dbs_hf.search.trace import TraceEntry


@pytest.fixture
def build_output():
    """Build a stub traced output in which group g found `sequences[g]`."""

    def build(*sequences, instead_of=None):
        paths = [tuple(tokens) for tokens in sequences]
        steps = [(group, path[:end]) for group, path in enumerate(paths) for end in range(1, len(path) + 1)]
        choices = [TraceEntry(group, tokens, (instead_of or {}).get(tokens)) for group, tokens in steps]
        results = [RankedHypothesis(path, -1.0 - group, group, -1.0) for group, path in enumerate(paths)]
        return SimpleNamespace(traces=[Trace(choices, results, len(paths))])

    return build


@pytest.fixture
def build_stub_tokenizer():
    """Build a stub tokenizer in which token i is `pieces[i]`."""
    return lambda *pieces: SimpleNamespace(decode=lambda ids, **_: "".join(pieces[token] for token in ids))
