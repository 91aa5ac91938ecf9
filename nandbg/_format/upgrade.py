"""The trace's format, and how a file in an older one comes to look like it.

A format only adds to the one before: new tables, and new columns at the end of a table. Views and
macros may change freely. To add a format:

1. Edit tables.sql and views.sql.
2. Append a `Step` to `STEPS`. Give it a fill for each new column whose default will not do.
3. Add a trace in the new format to tests/formats.

New tables and columns need no listing, since they are found by comparing a file with tables.sql.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import duckdb

from nandbg import __version__


@dataclass(frozen=True)
class Step:
    """What a format has to be told about the files from before it.

    `fills` maps a new "table.column" to SQL over the columns to its left in the same row.
    """

    fills: Mapping[str, str] = field(default_factory=dict)


STEPS: Sequence[Step] = (  # the first makes format 2 out of format 1
    Step({"unwatched.hides_harm": "what LIKE 'CUDA graphs%'"}),
    Step(),
)

_READ_IN_ROWID_ORDER = ("fates",)  # a view has no rowid, so these small tables are copied


class Column(NamedTuple):
    """A column of a table in the `raw` schema."""

    type: str
    default: str  # SQL


Tables = dict[str, dict[str, Column]]


def tables_in(connection: duckdb.DuckDBPyConnection) -> Tables:
    described = connection.execute(
        "SELECT table_name, column_name, data_type, coalesce(column_default, 'NULL') "
        "FROM duckdb_columns() WHERE schema_name = 'raw' AND database_name = current_database() "
        "ORDER BY column_index"
    )
    tables: Tables = {}
    for table, name, type, default in described.fetchall():
        tables.setdefault(table, {})[name] = Column(type, default)
    return tables


@dataclass(frozen=True)
class Format:
    """The SQL that makes a trace's tables and views, and the steps that led to it."""

    tables: str
    views: str
    steps: Sequence[Step]

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    def create(self, connection: duckdb.DuckDBPyConnection) -> None:
        connection.execute(self.tables)
        connection.execute(self.views)

    def present(self, memory: duckdb.DuckDBPyConnection, path: Path, stored: Tables) -> None:
        """Make an empty database show the older file at `path`, which it only reads."""
        _attach_unlisted(memory, path)
        memory.execute(self.tables)
        for table, columns in tables_in(memory).items():
            if table not in stored:
                continue
            rows = f"SELECT * FROM stored.raw.{table}"
            for name, column in columns.items():
                if name not in stored[table]:
                    value = self._fill(table, name) or column.default
                    rows = f'SELECT *, ({value})::{column.type} AS "{name}" FROM ({rows})'
            kind = "TABLE" if table in _READ_IN_ROWID_ORDER else "VIEW"
            memory.execute(f"DROP TABLE raw.{table}; CREATE {kind} raw.{table} AS {rows}")
        memory.execute(self.views)

    def upgrade(self, file: duckdb.DuckDBPyConnection) -> None:
        """Change an older file into this format, wholly or not at all."""
        with duckdb.connect() as empty:
            empty.execute(self.tables)
            wanted = tables_in(empty)
        stored = tables_in(file)
        file.execute("BEGIN")
        for table, columns in wanted.items():
            self._add_missing(file, table, columns, stored)
        file.execute(self.views)
        file.execute(
            "UPDATE raw.run SET format_version = ?, written_by = ?", [self.version, __version__]
        )
        file.execute("COMMIT")

    def _add_missing(
        self,
        file: duckdb.DuckDBPyConnection,
        table: str,
        columns: dict[str, Column],
        stored: Tables,
    ) -> None:
        declared = {
            name: f'"{name}" {column.type} DEFAULT {column.default}'
            for name, column in columns.items()
        }
        if table not in stored:
            file.execute(f"CREATE TABLE raw.{table} ({', '.join(declared.values())})")
            return
        for name, column in columns.items():
            if name in stored[table]:
                continue
            file.execute(f"ALTER TABLE raw.{table} ADD COLUMN {declared[name]}")
            if fill := self._fill(table, name):  # unlike an UPDATE, this keeps no undo log
                file.execute(
                    f'ALTER TABLE raw.{table} ALTER "{name}" TYPE {column.type} USING {fill}'
                )

    def _fill(self, table: str, column: str) -> str | None:
        fills = {name: sql for step in self.steps for name, sql in step.fills.items()}
        return fills.get(f"{table}.{column}")


def _attach_unlisted(memory: duckdb.DuckDBPyConnection, path: Path) -> None:
    """Otherwise information_schema would list the file's own views beside the current ones."""
    attach = "ATTACH '{}' AS stored".format(str(path).replace("'", "''"))
    with contextlib.suppress(duckdb.BinderException):
        memory.execute(f"{attach} (READ_ONLY, HIDDEN)")
        return
    # DuckDB 1.4 cannot hide a database, but it builds information_schema on these.
    memory.execute(f"{attach} (READ_ONLY)")
    for listing in ("duckdb_tables", "duckdb_views", "duckdb_columns"):
        memory.execute(
            f"CREATE TEMP VIEW {listing} AS FROM {listing}() "
            "WHERE database_name = current_database() AND NOT internal"
        )


def _script(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


CURRENT = Format(_script("tables.sql"), _script("views.sql"), STEPS)
