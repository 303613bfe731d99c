"""Publish to SQLite. Readers keep reading while GRMS writes, and after it is killed."""

import os
import re
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, override

from grms_luigi.databases import sql
from grms_luigi.databases.publish_session import (
    InsertBatch,
    LockUnavailableError,
    PublishSession,
    RowsRejectedError,
    retry_while_locked,
)
from grms_luigi.databases.sql import ColumnInfo, ColumnType, TableInfo, quote_identifiers, quote_literal
from grms_luigi.databases.sqlite import journal
from grms_luigi.errors import DatabaseError
from grms_luigi.storage import get_storage

if TYPE_CHECKING:
    import polars as pl

type StatementParameters = list[list[object]]  # one flat list for each multi-row INSERT

ROWS_PER_STATEMENT = 1000
BUSY_TIMEOUT_SECONDS = 0.5
_TYPE_NAMES = {
    ColumnType.TEXT: "TEXT",
    ColumnType.INTEGER: "INTEGER",
    ColumnType.BIGINT: "INTEGER",
    ColumnType.DOUBLE: "REAL",
}
_MANAGED_COMMENT = f"/* {sql.MANAGED_TABLE_COMMENT} */"
_IDENTIFIER = r"""(?:"(?:[^"]|"")*"|`(?:[^`]|``)*`|'(?:[^']|'')*'|\[[^]]*]|[^\s(]+)"""
_CREATE_TABLE_PREFIX = re.compile(rf"CREATE TABLE\s*{_IDENTIFIER}", re.I)
_CREATE_INDEX_PREFIX = re.compile(rf"CREATE (?:UNIQUE )?INDEX\s*{_IDENTIFIER}\s*ON\s*{_IDENTIFIER}", re.I)


def _normalize_type(column_name: str, declared_type: str) -> str:
    """Return the type that a column stores unchanged, by SQLite's affinity rules. A declared length is enforced."""
    if "int" in declared_type:
        return "bigint"
    if re.search("char|clob|text|blob|^$|^any$", declared_type):
        return "varchar" + "".join(re.findall(r"\(.*\)", declared_type))
    if column_name == "exp" or re.search("real|floa|doub", declared_type):
        return "double"
    return "bigint"


class SqliteSession(PublishSession[StatementParameters]):
    exact_ids_hint = "Give its id columns the type TEXT and the binary collation, or drop it and let GRMS create it."
    _exact_text_template = "CAST({} AS BLOB)"
    _table_scan_hint = "NOT INDEXED"

    def __init__(self, path: str) -> None:
        self._path = path
        self._real_path = os.path.realpath(path)
        self._has_locked = False
        self._is_wal_enabled = False
        self._needs_vacuum = False
        self._connection = self._call_driver(
            lambda: sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
        )
        self._max_variables = self._connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)  # 999 before 3.32
        self.execute("PRAGMA secure_delete = OFF")  # some builds overwrite every page of a dropped table
        self.execute("PRAGMA legacy_alter_table = ON")  # views keep the live name, and do not follow a rename

    def close(self) -> None:
        if self._has_locked:
            journal.close_restoring_journal(self._connection, self._real_path)
        else:
            journal.close_keeping_wal(self._connection, self._real_path)

    def _call_driver[T](self, operation: Callable[[], T]) -> T:
        """Call `operation`, retrying while the file is locked and translating the driver's errors."""

        def call_once() -> T:
            try:
                return operation()
            except sqlite3.IntegrityError as error:
                raise RowsRejectedError(str(error)) from None
            except (sqlite3.Error, OSError) as error:
                if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    raise LockUnavailableError(f"a transaction that has {self._path} open") from None
                raise DatabaseError(f"The database {self._path} failed: {error}.") from None

        return retry_while_locked(call_once)

    def _enable_wal(self) -> None:
        if not self._is_wal_enabled:
            self._call_driver(lambda: journal.enable_wal(self._connection, self._real_path))
            self._is_wal_enabled = True

    def _run_in_transaction(self, operation: Callable[[], None]) -> None:
        def run_once() -> None:
            try:
                self._connection.execute("BEGIN IMMEDIATE")
                operation()
                self._connection.commit()
            finally:
                self._connection.rollback()

        self._enable_wal()
        self._call_driver(run_once)

    def execute(self, statement: str) -> list[Any]:
        if not statement.startswith(("SELECT", "PRAGMA")):
            self._enable_wal()
        return self._call_driver(lambda: self._connection.execute(statement).fetchall())

    def _read_create_statement(self, table_name: str) -> str | None:
        name = quote_literal(table_name)
        rows = self.execute(f"SELECT sql FROM sqlite_master WHERE type <> 'trigger' AND name = {name} COLLATE NOCASE")
        return rows[0][0] if rows else None

    def _read_dependents(self, table_name: str, object_type: str) -> dict[str, str]:
        """Return the CREATE statement of each explicit index, or each trigger, of the table by name."""
        condition = f"type = '{object_type}' AND sql NOT NULL AND tbl_name = {quote_literal(table_name)} COLLATE NOCASE"
        return dict(self.execute(f"SELECT name, sql FROM sqlite_master WHERE {condition}"))

    @contextmanager
    def lock_tables(self, table_names: list[str]) -> Iterator[None]:
        directory, file_name = os.path.split(self._real_path)
        with get_storage(directory).acquire_lock(f"{directory}/.{file_name}.grms-lock"):
            self._has_locked = True
            yield
            if self._needs_vacuum:  # deleted rows stay in the file's free pages until it is rewritten
                self.execute("VACUUM")
                self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                self._needs_vacuum = False
                self._is_wal_enabled = False

    def check_privileges(self, table_names: list[str], absent_table_name: str) -> None:
        """Do nothing: SQLite has only file permissions, which the caller checks on `DatabaseBackend.file_path`."""

    def describe_table(self, table_name: str) -> TableInfo | None:
        create_statement = self._read_create_statement(table_name)
        if create_statement is None:
            return None
        columns = {}
        column_rows = self.execute(f"PRAGMA table_xinfo({quote_identifiers(table_name)})")
        for _, name, declared_type, is_not_null, default, is_in_key, is_generated in column_rows:
            name = name.lower()
            declared_type = declared_type.lower()
            is_row_id = is_in_key and declared_type == "integer" and name != "pos"
            is_required = bool(is_not_null) and default is None and not (is_generated or is_row_id)
            columns[name] = ColumnInfo(declared_type, _normalize_type(name, declared_type), is_required)
        return TableInfo(table_name, columns, is_managed=_MANAGED_COMMENT in create_statement)

    def list_swap_blockers(self, table_name: str) -> list[str]:
        blockers = []
        create_statement = self._read_create_statement(table_name)
        if create_statement and not _CREATE_TABLE_PREFIX.match(create_statement):
            blockers.append(f"is a {create_statement.split()[1].lower()} table")
        blockers += [f"has the trigger {trigger}" for trigger in self._read_dependents(table_name, "trigger")]
        name = quote_literal(table_name)
        foreign_keys = self.execute(
            "SELECT child.name FROM sqlite_master child, pragma_foreign_key_list(child.name) parent "
            f'WHERE child.name = {name} COLLATE NOCASE OR parent."table" = {name} COLLATE NOCASE'
        )
        return blockers + [f"is part of a foreign key of {child}" for (child,) in foreign_keys]

    def compute_checksum(self, table_name: str, column_names: list[str]) -> str:
        """Hash each list with one call, because SQLite has no hash function, and a call for each row is slow."""
        names = [quote_identifiers(name) for name in column_names] or ["''"]
        key, *cells = (f"IFNULL({name}, char(1))" for name in names)
        list_text = " || char(2) || ".join([key, *(f"group_concat({cell}, char(3))" for cell in cells)])
        lists = (
            f"SELECT COUNT(*) AS row_count, crc32(CAST({list_text} AS BLOB)) AS checksum "
            f"FROM {quote_identifiers(table_name)} NOT INDEXED GROUP BY {names[0]} COLLATE BINARY"
        )
        self._connection.create_function("crc32", 1, zlib.crc32)
        return sql.compute_stable_hash(self.execute(f"SELECT SUM(row_count), SUM(checksum) FROM ({lists})"))

    def get_server_time(self) -> float:
        return time.time()

    def copy_table_definition(self, source_name: str, table_name: str) -> None:
        table = quote_identifiers(table_name)
        _, body = _CREATE_TABLE_PREFIX.split(self._read_create_statement(source_name) or "", maxsplit=1)
        self.execute(f"CREATE TABLE {table}{body}")
        # An index's name is taken until the swap. Meanwhile, copies of the unique ones catch a duplicate at its row.
        for index_number, index_statement in enumerate(self._read_dependents(source_name, "index").values()):
            if index_statement.startswith("CREATE UNIQUE"):
                _, body = _CREATE_INDEX_PREFIX.split(index_statement, maxsplit=1)
                temporary_name = quote_identifiers(f"{table_name}_{index_number}")
                self.execute(f"CREATE UNIQUE INDEX {temporary_name} ON {table}{body}")

    def create_managed_table(
        self, table_name: str, definition: sql.TableDefinition, live_table: TableInfo | None
    ) -> None:
        columns = []
        for column in definition.columns:
            # SQLite 3.40's integrity_check reports false NULLs in a NOT NULL column that precedes a column of the key.
            is_nullable = column.name not in definition.primary_key
            columns.append(replace(column, is_nullable=is_nullable).format_sql(_TYPE_NAMES[column.type]))
        if live_table:
            managed_names = {*sql.STANDARD_COLUMNS, *(column.name for column in definition.columns)}
            live_columns = self.execute(f"PRAGMA table_info({quote_identifiers(live_table.name)})")
            for _, name, declared_type, _, default, _ in live_columns:
                if name.lower() not in managed_names:
                    columns.append(f"{quote_identifiers(name)} {declared_type} DEFAULT {default or 'NULL'}")
        self.execute(
            f"CREATE TABLE {quote_identifiers(table_name)} ({_MANAGED_COMMENT} {', '.join(columns)}, "
            f"PRIMARY KEY ({quote_identifiers(*definition.primary_key)})) WITHOUT ROWID"
        )

    def encode_batches(self, frame: pl.DataFrame, table: TableInfo) -> Iterator[InsertBatch[StatementParameters]]:
        values: list[object] = [None] * (frame.height * frame.width)
        for column_index, column in enumerate(frame.iter_columns()):
            values[column_index :: frame.width] = sql.widen_float32(column).to_list()
        stride = min(ROWS_PER_STATEMENT, self._max_variables // frame.width) * frame.width
        yield InsertBatch(frame, [values[start : start + stride] for start in range(0, len(values), stride)])

    def insert_batch(self, table: TableInfo, batch: InsertBatch[StatementParameters]) -> None:
        # OR ABORT overrides a table definition that replaces or ignores a conflicting row.
        prefix = f"INSERT OR ABORT INTO {quote_identifiers(table.name)} ({quote_identifiers(*batch.rows.columns)})"
        row_placeholder = f"({','.join('?' * batch.rows.width)})"

        def insert_rows() -> None:
            for parameters in batch.payload:
                row_count = len(parameters) // batch.rows.width
                self._connection.execute(f"{prefix} VALUES {','.join([row_placeholder] * row_count)}", parameters)

        self._run_in_transaction(insert_rows)

    def make_visible_to_snapshots(self, table_name: str) -> None:
        """Do nothing: a transaction resolves names as they were when it began, so it reads the previous table."""

    @override
    def _format_text_literal(self, text: str, column: ColumnInfo) -> str:
        return f"CAST(x'{text.encode().hex()}' AS TEXT)" if "\0" in text else quote_literal(text)

    @override
    def delete_rows(self, table_name: str, column_name: str, ids: list[str]) -> None:
        super().delete_rows(table_name, column_name, ids)
        self._needs_vacuum = True

    def swap_tables(self, live_names: list[str], renames: list[sql.Rename]) -> None:
        """Drop each live table's indexes and rebuild them on its successor, since index names are unique per file."""

        def rename_tables() -> None:
            live_indexes = [self._read_dependents(live_name, "index") for live_name in live_names]
            for old_name, new_name in renames:
                for index_name in self._read_dependents(old_name, "index"):
                    self.execute(f"DROP INDEX {quote_identifiers(index_name)}")
                self.execute(f"ALTER TABLE {quote_identifiers(old_name)} RENAME TO {quote_identifiers(new_name)}")
            for indexes in live_indexes:
                for index_statement in indexes.values():
                    self.execute(index_statement)

        self._run_in_transaction(rename_tables)
