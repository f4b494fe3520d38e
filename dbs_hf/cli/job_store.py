"""The `.job` file: a SQLite database of a job's settings and finished records. Only rank 0 opens it."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dbs_hf.errors import DataError

JOB_VERSION = 2
# Keys of the `settings` table. They are part of the file format: a renamed key would disable its check on old jobs.
DTYPE_KEY = "--dtype"
FINGERPRINT_KEY = "another checkpoint than this --model"
INPUT_DIGEST_KEY = "other input"
CSV_FORMAT_KEY = "csv format"
_DIGEST_MESSAGES = {FINGERPRINT_KEY: "a different --model", INPUT_DIGEST_KEY: "different input data"}
_APPLICATION_ID = int.from_bytes(b"dbsj", "big")
_MIGRATIONS = (  # from the version that is its index to the next
    f"""
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE marks (records INTEGER PRIMARY KEY, size INTEGER, digest TEXT);  -- committed offsets of the output
    CREATE TABLE results (place INTEGER PRIMARY KEY, text TEXT);  -- by input index; possibly not in the output yet
    """,
    "CREATE TABLE errors (input_index INTEGER PRIMARY KEY);  -- the inputs whose record has an error\n",
)


class Result(NamedTuple):
    input_index: int
    text: str  # the input's formatted records
    has_error: bool = False


class JobStore:
    """Changes are not durable until a writer commits them with a batch, so a job that fails to start changes none."""

    def __init__(self, database: sqlite3.Connection, output_path: Path) -> None:
        self.database, self.output_path = database, output_path
        self._stored_settings = dict(database.execute("SELECT name, value FROM settings"))
        self._settings: dict[str, str] = {}

    @property
    def is_started(self) -> bool:
        return bool(self._stored_settings)

    def clear(self) -> None:
        for table in ("settings", "marks", "results", "errors"):
            self.database.execute(f"DELETE FROM {table}")
        self._stored_settings = {}

    def get_setting(self, key: str, default: Any = None) -> Any:
        return json.loads(self._stored_settings[key]) if key in self._stored_settings else default

    def set_setting(self, key: str, value: Any) -> None:
        self._settings[key] = dump_setting(value)

    def require_settings(self, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """Raise `DataError` if the job was started with other values.

        A job that does not store a key predates it, and so ran with its value in `defaults`.
        """
        differences = []
        for key, value in settings.items():
            self.set_setting(key, value)
            current = self._settings[key]
            stored = self._stored_settings.get(key, dump_setting(defaults.get(key, value)))
            if self.is_started and stored != current:
                differences.append(_DIGEST_MESSAGES.get(key, f"{key} {stored:.60}, not {current:.60}"))
        if differences:
            path = self.output_path if self.output_path.exists() else get_job_path(self.output_path)
            raise DataError(
                f"{path} was started with {'; '.join(differences).replace(' null', ' unset')}. "
                "To resume, run the original command; to restart, delete that file or choose another --output"
            )

    def require_no_foreign_output(self) -> None:
        path = self.output_path
        if not self.is_started and path.exists() and path.stat().st_size:
            raise DataError(f"{path} exists, and {path}.job has no record of it: choose another --output")

    def require_unmodified(self, is_unmodified: bool) -> None:
        if not is_unmodified:
            raise DataError(
                f"{self.output_path} was modified after the job wrote it: delete it, or choose another --output"
            )

    def insert_results(self, results: list[Result]) -> None:
        """Add `results` and the settings to the open transaction."""
        self.database.executemany("REPLACE INTO settings VALUES (?, ?)", self._settings.items())
        self._settings.clear()
        self.database.executemany("INSERT INTO results VALUES (?, ?)", (result[:2] for result in results))
        self.database.executemany("REPLACE INTO errors VALUES (?)", (each[:1] for each in results if each.has_error))

    def iter_consecutive_texts(self, start: int) -> Iterator[str]:
        """Yield the stored records from the input index `start` to the first one that is missing."""
        with closing(self.database.execute("SELECT * FROM results WHERE place >= ? ORDER BY place", [start])) as rows:
            for expected_index, (index, text) in enumerate(rows, start):
                if index != expected_index:
                    return
                yield text

    def iter_indices(self, start: int) -> Iterable[int]:
        rows = self.database.execute("SELECT place FROM results WHERE place >= ? ORDER BY place", [start])
        return (index for (index,) in rows)

    def count_errors(self) -> int:
        return self.database.execute("SELECT count(*) FROM errors").fetchone()[0]


def dump_setting(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def get_job_path(output_path: Path) -> Path:
    return output_path.with_name(output_path.name + ".job")


@contextmanager
def open_job_store(output_path: Path) -> Iterator[JobStore]:
    """Open the store of `output_path` under an exclusive lock. The caller serialises the access of its threads."""
    job_path = get_job_path(output_path)
    is_new = not job_path.exists()
    try:
        with closing(sqlite3.connect(job_path, timeout=0, check_same_thread=False)) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
            _migrate_schema(database, job_path)
            try:
                yield JobStore(database, output_path)
            finally:
                database.rollback()
                if is_new and not database.execute("SELECT 1 FROM settings").fetchone():  # no batch was committed
                    database.close()
                    job_path.unlink()
    except sqlite3.Error as error:
        if "locked" in str(error):
            raise DataError(f"another process is writing {output_path}") from error
        raise OSError(0, str(error), str(job_path)) from error


def _migrate_schema(database: sqlite3.Connection, job_path: Path) -> None:
    application_id, version = database.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
    is_empty = not (application_id or version or database.execute("SELECT 1 FROM sqlite_master").fetchone())
    if not is_empty and application_id != _APPLICATION_ID:
        raise DataError(f"{job_path} exists and is not a dbs-hf job file: choose another --output")
    if version > JOB_VERSION:
        raise DataError(f"{job_path} has format version {version}, and this release of dbs-hf reads {JOB_VERSION}")
    if version < JOB_VERSION:
        database.executescript(f"BEGIN; {''.join(_MIGRATIONS[version:])} PRAGMA user_version = {JOB_VERSION}; COMMIT;")
