"""Penalty states that count how often the selected sequences have a token in some context."""

from itertools import accumulate, chain

import numpy as np

from dbs_hf.diversity.vectorized import NO_TOKEN, CandidateBatch

#: The odd multiplier of the 64-bit polynomial hash of a context.
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
#: A table of up to this many cells is always dense.
_MAX_DENSE_SIZE = 2**15


class TokenCounts:
    """Counts the selected candidates that have the same token and context as a candidate.

    `context_ids` [beams] are below `context_count`. Each (context, token) pair has one cell of a table.
    The penalty is the count, or `transform` of it, which must map 0 to 0.
    """

    def __init__(
        self, batch: CandidateBatch, context_ids: np.ndarray, context_count: int, transform: np.ufunc | None = None
    ) -> None:
        buckets = zip(batch.beam_indices, batch.token_ids, strict=True)
        cells = [context_ids.take(beams) * batch.vocab_size + token_ids for beams, token_ids in buckets]
        size = context_count * batch.vocab_size
        #: If a dense table would be mostly unused: the sorted pairs of the candidates, which alone get cells.
        self._sparse_keys = None
        if size > _MAX_DENSE_SIZE + 32 * sum(part.size for part in cells):
            self._sparse_keys, ids = _factorize_values(np.concatenate([part.ravel() for part in cells]))
            ends = accumulate(part.size for part in cells)
            cells = [ids[end - part.size : end].reshape(part.shape) for part, end in zip(cells, ends, strict=True)]
            size = len(self._sparse_keys)
        #: The last cell absorbs padding.
        self._counts = np.zeros(size + 1)
        self._transform = transform
        #: Per group [batch_size, top_k].
        self._cells = list(chain(*cells))

    def compute_penalties(self, group: int) -> np.ndarray:
        counts = self._counts.take(self._cells[group])
        return self._transform(counts) if self._transform else counts

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        np.add.at(self._counts, self._cells[group].take(indices), 1.0)


class NGramCounts(TokenCounts):
    """Counts the n-gram that a candidate completes, at any position of the selected sequences.

    For a sequence shorter than `n`, the n-gram is the whole sequence if `from_start` is set, and else the count is 0.
    """

    def __init__(
        self, batch: CandidateBatch, n: int, from_start: bool = False, transform: np.ufunc | None = None
    ) -> None:
        hashes = _hash_contexts(batch, n, from_start)
        current_hashes, context_ids = _factorize_values(hashes[:, -1])
        super().__init__(batch, context_ids, len(current_hashes), transform)

        #: [beams, max_count]: the cells that a beam's prefix increments when one of its candidates is selected.
        self._prefix_cells = None
        beams, positions = _find_recurring_contexts(hashes, batch.group_indices)
        if len(beams):
            contexts, found = _search_sorted(current_hashes, hashes[beams, positions])
            token_ids = batch.prefixes[beams, positions]
            cells, found = contexts * batch.vocab_size + token_ids, found & (token_ids != NO_TOKEN)
            if self._sparse_keys is not None:
                cells, has_cell = _search_sorted(self._sparse_keys, cells)
                found &= has_cell
            beams, cells = beams[found], cells[found]
        if len(beams):
            columns = np.arange(len(beams)) - beams.searchsorted(beams)
            self._prefix_cells = np.full((len(context_ids), columns.max() + 1), len(self._counts) - 1)
            self._prefix_cells[beams, columns] = cells
            self._beam_indices = list(chain(*batch.beam_indices))

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        cells = self._cells[group].take(indices)
        if self._prefix_cells is not None:
            cells = np.concatenate((cells, self._prefix_cells.take(self._beam_indices[group].take(indices), 0).ravel()))
        np.add.at(self._counts, cells, 1.0)


class TokenPresence:
    """Whether a candidate's token occurs anywhere in the selected sequences. This needs no search of the prefixes."""

    def __init__(self, batch: CandidateBatch) -> None:
        #: [scopes, vocab_size + 1]. NO_TOKEN maps to the unused last column of the previous row.
        self._is_present = np.zeros((batch.scope_count, batch.vocab_size + 1), bool)
        row_starts = batch.scope_ids * (batch.vocab_size + 1)
        self._prefix_cells = batch.prefixes + row_starts[:, None]
        buckets = zip(batch.beam_indices, batch.token_ids, strict=True)
        self._cells = [cells for beams, token_ids in buckets for cells in row_starts.take(beams) + token_ids]
        self._beam_indices = list(chain(*batch.beam_indices))

    def compute_penalties(self, group: int) -> np.ndarray:
        return self._is_present.take(self._cells[group])

    def add_selected(self, group: int, indices: np.ndarray) -> None:
        self._is_present.put(self._cells[group].take(indices), True)
        self._is_present.put(self._prefix_cells.take(self._beam_indices[group].take(indices), 0), True)


def _hash_contexts(batch: CandidateBatch, n: int, from_start: bool) -> np.ndarray:
    """[beams, length + 1]: for each token so far and for the next, a hash of its scope and the n − 1 tokens before."""
    scope_ids, (beam_count, length) = batch.scope_ids, batch.prefixes.shape
    context_size = min(n - 1, length + 1)
    padded = np.empty((beam_count, context_size + length), np.int64)
    padded[:, :context_size], padded[:, context_size:] = NO_TOKEN, batch.prefixes
    if context_size and not from_start:  # a beam that is too short gets a unique scope, and so no matches
        scope_ids = np.where(padded[:, length] == NO_TOKEN, -1 - np.arange(beam_count), scope_ids)
    hashes = scope_ids[:, None].repeat(length + 1, 1)
    for offset in range(context_size):
        hashes *= _HASH_MULTIPLIER
        hashes += padded[:, offset : offset + length + 1]
    return hashes


def _find_recurring_contexts(hashes: np.ndarray, group_indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """The beams and positions of the tokens whose context is the current one of a later group, with false positives.

    This prefilter compares only the low bits of `hashes`, so that few tokens of a long prefix need a full lookup.
    """
    size = 64 << len(group_indices).bit_length()
    bins = hashes & (size - 1)
    last_groups = np.zeros(size, np.int16)
    group_indices = group_indices.astype(np.int16)
    np.maximum.at(last_groups, bins[:, -1], group_indices)
    recurs = last_groups.take(bins) > group_indices[:, None]
    recurs[:, -1] = False
    return np.divmod(recurs.ravel().nonzero()[0], recurs.shape[1])


def _factorize_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted `values`, and the index of each value among them. Equal values get the same index."""
    if len(values) > 512:
        return np.unique(values, return_inverse=True)
    sorted_values = np.sort(values)  # three times as fast for few values, and duplicates are harmless
    return sorted_values, sorted_values.searchsorted(values)


def _search_sorted(sorted_values: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each of `values` in `sorted_values`, and whether it is present."""
    indices = sorted_values.searchsorted(values)
    return indices, sorted_values.take(indices, mode="clip") == values
