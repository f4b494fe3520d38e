"""Parquet output. The format cannot be appended to, so the job store keeps all records and the file is written last."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice, repeat
from pathlib import Path
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from dbs_hf.cli.inputs import InputSource
from dbs_hf.cli.job_store import JobStore, Result
from dbs_hf.cli.output import ResumeState
from dbs_hf.cli.records import BASELINE_KEY, DIVERSE_KEY, convert_to_text, make_unique
from dbs_hf.files import get_suffix
from dbs_hf.files.text import open_bytes

_EXPORTED_KEY = "parquet exported"  # a key of the `settings` table
_CHUNK_INPUTS = 256
_ROW_GROUP_BYTES = 32 * 2**20

type Row = dict[str, Any]


class ParquetWriter:
    """Writes the input table's columns, then `added_columns`, which get the prefix `dbs_` on a name collision.

    The `marks` table has the digest of each file that the job wrote.
    """

    def __init__(self, store: JobStore, source: InputSource, columns: list[str], added_columns: list[str]) -> None:
        self._store, self._path = store, store.output_path
        self._source, self._columns, self._added_columns = source, columns, added_columns
        self._parquet_writer_class = pq.ParquetWriter  # a missing PyArrow fails before any work
        if not self._path.exists() and store.get_setting(_EXPORTED_KEY):  # deleting the output restarts the job
            store.clear()
        store.require_no_foreign_output()
        self._exported_count = self._verify_output()
        self.resume_state = ResumeState.from_indices(0, store.iter_indices(0))

    def add_results(self, results: list[Result]) -> None:
        with self._store.database:
            self._store.insert_results(results)

    def finalize_output(self) -> int:
        store = self._store
        [result_count] = store.database.execute("SELECT count(*) FROM results").fetchone()
        if result_count != self._exported_count:
            self._export_file(result_count)
        store.set_setting(_EXPORTED_KEY, True)
        self.add_results([])
        return store.count_errors()

    def _verify_output(self) -> int:
        """Return the number of inputs in the existing output, which must be a file that this job wrote."""
        if not (self._path.exists() and self._path.stat().st_size):
            return 0
        query = "SELECT records FROM marks WHERE digest = ?"
        mark = self._store.database.execute(query, [_compute_digest(self._path)]).fetchone()
        self._store.require_unmodified(mark is not None)
        return mark[0]

    def _export_file(self, result_count: int) -> None:
        target = self._path.resolve()
        temporary_path = target.with_name(f".{target.name}.partial")  # the job's lock makes a fixed name safe
        try:
            with temporary_path.open("wb") as file:
                self._write_tables(self._iter_tables(), file)
                file.flush()
                os.fsync(file.fileno())
            self._verify_output()
            with self._store.database as database:
                mark = (result_count, temporary_path.stat().st_size, _compute_digest(temporary_path))
                database.execute("REPLACE INTO marks VALUES (?, ?, ?)", mark)
            temporary_path.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), str(self._path)) from error
        finally:
            temporary_path.unlink(missing_ok=True)

    def _write_tables(self, tables: Iterator[Any], file: Any) -> None:
        first = next(tables)
        with self._parquet_writer_class(file, first.schema) as writer:
            row_group: list[Any] = []
            byte_count = 0
            for table in chain([first], tables):
                if byte_count > _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(row_group))
                    row_group, byte_count = [], 0
                row_group.append(table)
                byte_count += table.nbytes
            writer.write_table(pa.concat_tables(row_group))

    def _iter_tables(self) -> Iterator[Any]:
        types = _get_record_types()
        added_types = _infer_types(
            chain.from_iterable(self._iter_records()), {name: types.get(name) for name in self._added_columns}
        )
        records_by_input = self._iter_records()
        for table in self._iter_input_tables():
            chunk = list(islice(records_by_input, table.num_rows if self._columns else _CHUNK_INPUTS))
            if not chunk:
                return
            rows = list(chain.from_iterable(chunk))
            added = _build_table(rows, added_types)
            if not self._columns:
                yield added
                continue
            if len(rows) > len(chunk):  # an audio file has one record per segment
                table = table.take([index for index, records in enumerate(chunk) for _ in records])
            for name in added.column_names:
                table = table.append_column(make_unique(name, "dbs_", self._columns), added[name])
            yield table

    def _iter_records(self) -> Iterator[list[Row]]:
        return (list(map(json.loads, text.splitlines())) for text in self._store.iter_consecutive_texts(0))

    def _iter_input_tables(self) -> Iterator[Any]:
        """Yield the input's columns in chunks, with one row per input."""
        source = self._source
        if not self._columns:
            yield from repeat(None)
        elif source.path and get_suffix(source.path) == ".parquet" and source.has_one_input_per_row:
            with open_bytes(source.path) as file:  # as Arrow arrays, which Python values cannot always reproduce
                source.require_unmodified(is_open=False)
                for batch in pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_CHUNK_INPUTS):
                    source.require_unmodified(is_open=True)
                    yield pa.Table.from_batches([batch])
        else:
            types = _infer_types(self._iter_input_rows(), dict.fromkeys(self._columns))
            yield from (
                _build_table(rows, types) for rows in batched(self._iter_input_rows(), _CHUNK_INPUTS, strict=False)
            )

    def _iter_input_rows(self) -> Iterator[Row]:
        is_workbook = self._source.path and get_suffix(self._source.path) == ".xlsx"  # its empty cells are read as ""
        for item in self._source:
            yield {name: value for name, value in item.columns.items() if not (is_workbook and value == "")}


def _get_record_types() -> dict[str, Any]:
    """Return the types of the record keys that can be empty in a whole job."""
    real, integer = pa.float64(), pa.int64()
    fields = {"text": pa.string(), "score": real, "group": integer, "cut": pa.bool_(), "tokens": integer}
    candidates = pa.list_(pa.struct(fields | {"log_probability": real}))
    return {DIVERSE_KEY: candidates, BASELINE_KEY: candidates, "error": pa.string(), "prompt": pa.string()}


def _infer_types(rows: Iterable[Row], initial_types: dict[str, Any]) -> dict[str, Any]:
    """Return each column's Arrow type, or None if no type holds all its values exactly."""
    types = {name: initial_type or pa.null() for name, initial_type in initial_types.items()}
    classes: defaultdict[str, set[type]] = defaultdict(set)
    for chunk in batched(rows, _CHUNK_INPUTS, strict=False):
        for name, known_type in types.items():
            if known_type is not None:
                values = [row.get(name) for row in chunk]
                classes[name].update(map(_get_value_class, values))
                types[name] = _widen_type(known_type, values)
    for name, value_classes in classes.items():
        value_classes.discard(type(None))
        is_uniform = len(value_classes) <= 1 or value_classes in ({int, float}, {int, _LargeInt})
        if not (is_uniform and _is_writable(types[name])):
            types[name] = None
    return types


class _LargeInt:
    """Marks an integer that a float64 cannot represent."""


def _get_value_class(value: Any) -> type:
    return _LargeInt if isinstance(value, int) and abs(value) > 2**53 else type(value)


def _widen_type(known_type: Any, values: list[Any]) -> Any:
    try:
        schemas = [pa.schema({"value": each}) for each in (known_type, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException, OverflowError, UnicodeError:
        return None


def _is_writable(arrow_type: Any) -> bool:
    """Parquet has no type for an object without keys."""
    if arrow_type is None:
        return False
    try:
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema({"value": arrow_type})).close()
    except pa.ArrowException:
        return False
    return True


def _build_table(rows: Sequence[Row], types: dict[str, Any]) -> Any:
    """A column whose type is None becomes text."""
    arrays = {}
    for name, arrow_type in types.items():
        values = [row.get(name) for row in rows]
        if arrow_type is None:
            values = [None if value is None else convert_to_text(value).encode(errors="replace") for value in values]
        utf8_name = name.encode(errors="backslashreplace").decode()  # a JSON key can hold a lone surrogate
        arrays[utf8_name] = pa.array(values, pa.string() if arrow_type is None else arrow_type)
    return pa.table(arrays)


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
