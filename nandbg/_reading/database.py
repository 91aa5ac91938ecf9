"""Opening a trace file, and running a client's SQL on it so that it can do no damage."""

import contextlib
import datetime
import decimal
import itertools
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb

from nandbg import __version__
from nandbg._base import platform
from nandbg._base.errors import NandbgError, reason_of
from nandbg._format import upgrade, wire
from nandbg._format.sql import MAX_SQL, Query, Rows
from nandbg._store.layout import path_obstacle

WRITER_MEGABYTES = 256  # the daemon shares its machine with the training run
TIME_LIMIT = 60.0  # seconds: far more than any of nandbg's own statements takes
MAX_NESTING = 100  # brackets: DuckDB takes many seconds to parse some deeper ones
MAX_ROWS, MAX_ANSWER_BYTES = 1_000_000, 128 * 2**20  # an answer is held in memory whole

Settings = dict[str, Any]

DAEMON_SETTINGS: Settings = {
    "storage_compatibility_version": "v1.4.0",  # or 1.x clients cannot open the file
    "memory_limit": f"{WRITER_MEGABYTES}MB",  # it fills this with cached blocks
    "max_temp_directory_size": "512MB",
    "checkpoint_threshold": "64MB",  # each checkpoint compresses the last row group again
    "threads": 1,  # the other cores belong to the training run
}
_READER_SETTINGS: Settings = {"memory_limit": "2GB", "max_temp_directory_size": "0KB"}
_READING_STATEMENTS = {"SELECT", "EXPLAIN", "PRAGMA", "MULTI"}  # PIVOT is a MULTI
_HELD = re.compile(r"\block\b|already open in|sharing violation", re.IGNORECASE)  # not "block"
_COPY = re.compile(rb"(copy|export)\b", re.IGNORECASE)


class Locked(NandbgError):
    """Another process holds the file."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is held open by another program. Close it there.")


class OlderFormat(NandbgError):
    """The file must be upgraded before it can be written to."""


def open_trace(
    path: Path, *, output: Path | None = None, settings: Settings = _READER_SETTINGS
) -> duckdb.DuckDBPyConnection:
    """Open a trace read-only, as if it had the current format. SQL may write only in `output`."""
    if output is not None:
        settings = {"memory_limit": "2GB", "temp_directory": str(output / "spill")}
    _check_header(path)
    connection = _connect(path, settings, read_only=True, output=output)
    if _is_current(connection, path):
        return connection
    with connection:
        stored = upgrade.tables_in(connection)
    with _explaining_failure(path), contextlib.ExitStack() as on_failure:
        memory = on_failure.enter_context(duckdb.connect(config=settings))
        upgrade.CURRENT.present(memory, path, stored)
        _guard(memory, output)
        on_failure.pop_all()
    return memory


def empty_trace(name: str) -> duckdb.DuckDBPyConnection:
    """In memory, to stand in for one that cannot be read."""
    memory = duckdb.connect(config=_READER_SETTINGS)
    upgrade.CURRENT.create(memory)
    memory.execute("INSERT INTO raw.run (name) VALUES (?)", [name])
    _guard(memory, None)
    return memory


def open_to_write(path: Path, *, may_upgrade: bool) -> duckdb.DuckDBPyConnection:
    """For the daemon. A file in an older format is upgraded in place, or refused."""
    _check_header(path)
    connection = connect_to_write(path)
    if not _is_current(connection, path):
        with connection:
            if not may_upgrade:
                raise OlderFormat(f"{path} has an older trace format.")
            upgrade.CURRENT.upgrade(connection)
        return connect_to_write(path)
    return connection


def connect_to_write(path: Path) -> duckdb.DuckDBPyConnection:
    """To any DuckDB file, or to a new one."""
    return _connect(path, DAEMON_SETTINGS, read_only=False, output=None)


def _connect(
    path: Path, settings: Settings, *, read_only: bool, output: Path | None
) -> duckdb.DuckDBPyConnection:
    with _explaining_failure(path):
        connection = duckdb.connect(str(path), read_only=read_only, config=settings)
        # Connections to one file in one process share their settings.
        if not connection.execute("SELECT current_setting('lock_configuration')").fetchall()[0][0]:
            _guard(connection, output)
        return connection


@contextlib.contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        if _HELD.search(str(error).replace(str(path), "")):
            raise Locked(path) from None
        raise NandbgError(f"cannot open {path}, which may be damaged: {error}") from None


def _is_current(connection: duckdb.DuckDBPyConnection, path: Path) -> bool:
    """False for an older format. What this release cannot read at all is closed and refused."""
    try:
        [(version, written_by)] = connection.execute(
            "SELECT format_version, written_by FROM raw.run"
        ).fetchall()
    except (duckdb.Error, ValueError):
        connection.close()
        raise NandbgError(f"{path} is a DuckDB file, but not a nandbg trace.") from None
    if version > (current := upgrade.CURRENT.version):
        connection.close()
        raise NandbgError(
            f"{path} has trace format {version} (from nandbg {written_by}), and nandbg "
            f"{__version__} reads formats up to {current}. Upgrade nandbg to open it."
        )
    return bool(version == current)


def _guard(connection: duckdb.DuckDBPyConnection, output: Path | None) -> None:
    """These stop accidents. They are not a sandbox."""
    if output is not None:
        connection.execute("SET allowed_directories = ?", [[str(output)]])
    with contextlib.suppress(duckdb.CatalogException):  # DuckDB 1.4 lacks it
        connection.execute("SET allowed_configs = ['max_memory']")  # the daemon shares it out
    connection.execute(
        "SET autoinstall_known_extensions = false; SET enable_external_access = false; "
        "SET lock_configuration = true"
    )


def _check_header(path: Path) -> None:
    # DuckDB would open a CSV or SQLite file too. Closing this handle drops the process's lock
    # on the file, so it must come before the connection.
    try:
        with open(path, "rb", opener=platform.open_private) as file:
            magic = file.read(12)[8:]
    except BlockingIOError:
        raise Locked(path) from None
    except OSError as error:
        raise NandbgError(f"cannot read {path}: {reason_of(error)}.") from None
    if obstacle := path_obstacle(path, with_log=Path(f"{path}.wal").exists()):
        raise NandbgError(f"cannot read {path}: {obstacle}. Move it, or rename it.")
    if magic != b"DUCK":
        raise NandbgError(f"{path} is not a nandbg trace. Traces are the .duckdb files in a store.")


def run_read_only(cursor: duckdb.DuckDBPyConnection, query: Query) -> Rows:
    timer = threading.Timer(TIME_LIMIT, cursor.interrupt)
    timer.start()
    try:
        _check_reads_only(cursor, query.statement)
        if query.trial is not None:
            cursor.execute("SET VARIABLE nandbg_trial = ?", [query.trial])
        cursor.execute("BEGIN TRANSACTION READ ONLY")
        result = cursor.execute(query.statement, query.parameters)
        columns = [column[0] for column in result.description or []]
        rows = _fetched(result)
    except duckdb.InterruptException:
        raise NandbgError(f"the query was stopped. The time limit is {TIME_LIMIT:g} s.") from None
    except (duckdb.OutOfMemoryException, MemoryError):
        raise NandbgError("the query needs more memory than it may have. Narrow it.") from None
    except duckdb.Error as error:
        raise NandbgError(str(error).strip()) from None
    except RecursionError:
        raise NandbgError("the answer's values nest too deeply.") from None
    except RuntimeError as error:  # how DuckDB reports Ctrl-C
        raise (error.__cause__ or KeyboardInterrupt()) from None
    finally:
        timer.cancel()
        with contextlib.suppress(duckdb.Error):
            cursor.execute("ROLLBACK")
    return Rows(columns, rows)


def _fetched(result: duckdb.DuckDBPyConnection) -> list[list[Any]]:
    rows: list[list[Any]] = []
    size = 0
    while chunk := result.fetchmany(256):
        rows += [[_plain(value) for value in row] for row in chunk]
        size += len(wire.pack(rows[-len(chunk) :]))
        if len(rows) > MAX_ROWS or size > MAX_ANSWER_BYTES:
            limit = f"{MAX_ROWS:,} rows" if len(rows) > MAX_ROWS else f"{MAX_ANSWER_BYTES >> 20} MB"
            raise NandbgError(
                f"the answer has more than {limit}. Add a LIMIT, or open the finished run's file "
                "in DuckDB."
            )
    return rows


def _check_reads_only(cursor: duckdb.DuckDBPyConnection, text: str) -> None:
    if len(text) > MAX_SQL:
        raise NandbgError(f"an SQL statement has at most {MAX_SQL:,} characters.")
    data = text.encode()
    starts = [start for start, _ in duckdb.tokenize(text)]
    depths = itertools.accumulate((data[at] in b"([{") - (data[at] in b")]}") for at in starts)
    if max(depths, default=0) > MAX_NESTING:
        raise NandbgError(f"its brackets nest too deeply. The limit is {MAX_NESTING}.")
    statements = cursor.extract_statements(text)
    if len(statements) != 1:
        raise NandbgError(f"give one SQL statement at a time, not {len(statements)}.")
    # EXPLAIN ANALYZE runs a COPY, and DuckDB lets that write to the trace's own path.
    copies = any(_COPY.match(data, start) for start in starts)
    if statements[0].type.name not in _READING_STATEMENTS or copies:
        raise NandbgError("a trace is read-only: only statements that read it are allowed.")


def _plain(value: Any) -> Any:
    """The same value from a file and from the daemon, in types that msgpack and JSON carry."""
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**64 else str(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ", "milliseconds")
    return str(value)
