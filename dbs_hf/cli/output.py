"""Writes records in input order, to standard output or to a file that can be resumed after any interruption."""

import hashlib
import os
import sys
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from tqdm import tqdm

from dbs_hf.cli.job_store import JobStore, Result

_MAX_APPEND_RECORDS = 1024  # bounds memory when a delayed batch makes many stored records ready


@dataclass(frozen=True)
class ResumeState:
    """The input indices that earlier runs finished."""

    bounds: list[int] = field(default_factory=list)  # start, stop, start, stop, ... of sorted disjoint ranges
    #: Whether the output ends within records that must be generated again. They must come out byte for byte as
    #: before, so their batches keep the finished inputs.
    has_partial_record: bool = False

    @classmethod
    def from_indices(cls, prefix_count: int, indices: Iterable[int], has_partial_record: bool = False) -> ResumeState:
        bounds = [0, prefix_count]
        for index in indices:
            if bounds[-1] == index:
                bounds[-1] += 1
            else:
                bounds += index, index + 1
        return cls(bounds, has_partial_record)

    def __len__(self) -> int:
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    def __contains__(self, index: int) -> bool:
        return self.contains_range(index, index + 1)

    def contains_range(self, start: int, stop: int) -> bool:
        position = bisect_right(self.bounds, start)
        return position % 2 == 1 and stop <= self.bounds[position]


class Writer(Protocol):
    resume_state: ResumeState

    def add_results(self, results: list[Result]) -> None:
        """Take results in any order, each input's once."""

    def finalize_output(self) -> int:
        """Complete the output, and return the number of inputs that have an error."""


class StdoutWriter:
    """Prints each record once all earlier ones are printed."""

    def __init__(self) -> None:
        self.resume_state = ResumeState()
        self._written_count = self._error_count = 0
        self._pending: dict[int, str] = {}  # by input index

    def add_results(self, results: list[Result]) -> None:
        self._pending.update((result.input_index, result.text) for result in results)
        self._error_count += sum(result.has_error for result in results)
        start = self._written_count
        while self._written_count in self._pending:
            self._written_count += 1
        with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
            print("".join(map(self._pending.pop, range(start, self._written_count))), end="", flush=True)

    def finalize_output(self) -> int:
        return self._error_count


class AppendWriter:
    """An append-only output file, with the job store as its write-ahead log.

    Each batch is committed to the store before it is appended to the file. Any bytes after the last committed
    offset must be a prefix of the next records.
    """

    def __init__(self, store: JobStore) -> None:
        self.header = ""  # written before the first record
        self._store, self._path = store, store.output_path
        self._written_count, self._offset, self._digest = 0, 0, hashlib.sha256()
        if not self._path.exists():  # deleting the output restarts the job
            store.clear()
        store.require_no_foreign_output()
        has_partial_record = store.is_started and self._seek_last_commit()
        indices = store.iter_indices(self._written_count)
        self.resume_state = ResumeState.from_indices(self._written_count, indices, has_partial_record)
        store.database.execute(  # these records were lost from a truncated output
            "DELETE FROM errors WHERE input_index >= ? AND input_index NOT IN (SELECT place FROM results)",
            [self._written_count],
        )

    def add_results(self, results: list[Result]) -> None:
        try:
            while self._commit_and_append(results) == _MAX_APPEND_RECORDS:
                results = []
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def finalize_output(self) -> int:
        self.add_results([])
        if self._store.database.execute("PRAGMA freelist_count").fetchone()[0]:
            self._store.database.executescript("VACUUM")
        return self._store.count_errors()

    def _commit_and_append(self, results: list[Result]) -> int:
        """Store `results`, append the records that are next in order, and return how many those are."""
        store, start = self._store, self._written_count
        with self._path.open("a+b", buffering=0) as file:
            with store.database as database:
                store.insert_results(results)
                texts = list(islice(store.iter_consecutive_texts(start), _MAX_APPEND_RECORDS))
                data = "".join([self.header, *texts] if texts and not start else texts).encode()
                bytes_written = min(len(data), os.fstat(file.fileno()).st_size - self._offset)
                file.seek(self._offset)
                store.require_unmodified(bytes_written >= 0 and file.read(bytes_written) == data[:bytes_written])
                digest = self._digest.copy()
                digest.update(data)
                database.execute("DELETE FROM results WHERE place < ?", [start])
                if bytes_written < len(data):  # offsets of a write that did not complete
                    database.execute("DELETE FROM marks WHERE records > ?", [start])
                commit = (start + len(texts), self._offset + len(data), digest.hexdigest())
                database.execute("REPLACE INTO marks VALUES (?, ?, ?)", commit)
            while bytes_written < len(data):
                bytes_written += file.write(data[bytes_written:])
            if data:
                os.fsync(file.fileno())
        self._written_count, self._offset, self._digest = start + len(texts), self._offset + len(data), digest
        return len(texts)

    def _seek_last_commit(self) -> bool:
        """Verify the output up to its last committed offset. Return whether bytes follow that offset."""
        store, file_size = self._store, self._path.stat().st_size
        store.require_unmodified(file_size <= store.database.execute("SELECT max(size) FROM marks").fetchone()[0])
        commits = store.database.execute("SELECT * FROM marks WHERE size <= ? ORDER BY records", [file_size])
        with self._path.open("rb") as file:
            for record_count, offset, digest in commits:
                self._digest.update(file.read(offset - self._offset))
                store.require_unmodified(self._digest.hexdigest() == digest)
                self._written_count, self._offset = record_count, offset
        return file_size > self._offset
