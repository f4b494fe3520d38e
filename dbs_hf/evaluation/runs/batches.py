"""Split the pending decoding work into batches."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from dbs_hf.checkpoint.batching import batch_by_length
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.methods.spec import DecodingSpec
from dbs_hf.evaluation.runs.store import ResultStore

DecodingRequest = tuple[DecodingSpec, Sequence[Example]]
WorkBatch = tuple[list[Example], tuple[DecodingSpec, ...]]  # examples that need the same specs share an encoder pass


def plan_pending_batches(requests: Iterable[DecodingRequest], store: ResultStore, batch_size: int) -> list[WorkBatch]:
    """Completing a batch leaves the other batches unchanged, so the plan depends on neither restarts nor world size."""
    pending: dict[str, tuple[Example, set[DecodingSpec]]] = {}
    for spec, examples in requests:
        for example in store.find_missing(spec, examples):
            pending.setdefault(example.fingerprint, (example, set()))[1].add(spec)

    examples_by_specs = defaultdict(list)
    for _, (example, specs) in sorted(pending.items()):
        examples_by_specs[tuple(sorted(specs, key=str))].append(example)
    return [
        ([examples[index] for index in indices], specs)
        for specs, examples in examples_by_specs.items()
        for indices in batch_by_length([len(example.text or "") for example in examples], batch_size)
    ]
