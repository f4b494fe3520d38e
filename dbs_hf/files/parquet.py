"""Parquet files, read in batches through PyArrow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import pyarrow.parquet

from dbs_hf.errors import DataError
from dbs_hf.files.text import open_bytes


def iter_parquet_rows(path: Path) -> Iterator[list[Any]]:
    """Yield the column names, then the values of each row."""
    with open_bytes(path) as file:
        try:
            parquet_file = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield parquet_file.schema_arrow.names
            for batch in parquet_file.iter_batches(256):
                yield from map(list, zip(*map(_convert_array, batch.columns), strict=True))
        except (pyarrow.ArrowException, ValueError, LookupError) as error:
            raise DataError(f"cannot read {path} as Parquet: {error}") from error


def _convert_array(array: Any) -> list[Any]:
    try:
        return array.to_pylist()
    except ValueError, OverflowError:
        return list(map(_convert_scalar, array))


def _convert_scalar(scalar: Any) -> Any:
    """A time that `datetime` cannot represent, with nanoseconds or a year above 9999, becomes ISO 8601 text."""
    try:
        return scalar.as_py()
    except ValueError, OverflowError:
        if isinstance(scalar, pyarrow.StructScalar):
            return {name: _convert_scalar(scalar[name]) for name in scalar}
        if isinstance(scalar, pyarrow.ListScalar):
            return _convert_array(scalar.values)
        return scalar.cast(pyarrow.string()).as_py().replace(" ", "T")
