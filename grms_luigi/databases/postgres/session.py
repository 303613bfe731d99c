"""Publish to PostgreSQL. Rows are sent by COPY, and the indexes are built afterwards."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, override

from grms_luigi.databases import sql
from grms_luigi.databases.postgres import swap
from grms_luigi.databases.postgres.access_control import restrict_access
from grms_luigi.databases.postgres.catalog import format_comment, format_oid, has_table
from grms_luigi.databases.postgres.connection import (
    LONG_LOCK_TIMEOUT,
    SHORT_LOCK_TIMEOUT,
    PinnedConnection,
    translate_errors,
)
from grms_luigi.databases.publish_session import (
    DeleteDeniedError,
    InsertBatch,
    LockUnavailableError,
    PublishSession,
    RowsRejectedError,
    retry_while_locked,
)
from grms_luigi.databases.sql import ColumnInfo, ColumnType, TableInfo, quote_identifiers, quote_literal
from grms_luigi.errors import DatabaseError, SettingError

if TYPE_CHECKING:
    import polars as pl

MAX_NAME_BYTES = 63  # the server silently truncates a longer name
MAX_KEY_PREFIX_LENGTH = 49  # of a table name that is used to name its primary key
SCHEMA_PUBLICATION_VERSION = 150000  # the first server with FOR TABLES IN SCHEMA
_TYPE_NAMES = {
    ColumnType.TEXT: "text",
    ColumnType.INTEGER: "integer",
    ColumnType.BIGINT: "bigint",
    ColumnType.DOUBLE: "double precision",
}
_NORMALIZED_TYPES = {
    "integer": "int",
    "real": "float",
    "double precision": "double",
    "numeric": "decimal",
    "character varying": "varchar",
    "character": "char",
    "citext": "text",
}
_RELATION_KINDS = {"v": "view", "m": "materialized view", "p": "partitioned table", "f": "foreign table"}


def _normalize_type(declared_type: str) -> str:
    if declared_type.endswith("]"):
        return "array"
    unqualified_type = declared_type.rpartition(".")[2]
    type_name, parenthesis, sizes = unqualified_type.partition("(")
    return _NORMALIZED_TYPES.get(type_name, type_name) + parenthesis + sizes


class PostgresSession(PublishSession[bytes]):
    exact_ids_hint = (
        "Give its id columns the type text and a deterministic collation, or drop it and let GRMS create it."
    )
    reports_rejected_row = True
    _exact_text_template = '(CAST({} AS text) COLLATE "C")'

    def __init__(self, connection: PinnedConnection) -> None:
        self._connection = connection
        self._schema = connection.schema

    def close(self) -> None:
        self._connection.close()

    def execute(self, statement: str) -> list[Any]:
        return self._connection.execute(statement)

    @contextmanager
    def lock_tables(self, table_names: list[str]) -> Iterator[None]:
        with ExitStack() as stack:
            for table_name in sorted(table_names):
                stack.enter_context(self._hold_advisory_lock(table_name))
            yield

    @contextmanager
    def _hold_advisory_lock(self, table_name: str) -> Iterator[None]:
        key = int(sql.compute_stable_hash(("grms", self._schema, table_name))[:15], 16)

        def acquire_lock() -> None:
            if not self.fetch_value(f"SELECT pg_try_advisory_lock({key})"):
                raise LockUnavailableError(f"the run that holds {table_name}")

        retry_while_locked(acquire_lock)
        try:
            yield
        finally:
            with suppress(DatabaseError):
                self.execute(f"SELECT pg_advisory_unlock({key})")

    def check_privileges(self, table_names: list[str], absent_table_name: str) -> None:
        if self.fetch_value("SHOW transaction_read_only") == "on":
            raise DatabaseError("The database is read-only, as a standby is. Publish to the primary server.")
        if not self.fetch_value(f"SELECT has_schema_privilege({quote_literal(self._schema)}, 'CREATE')"):
            raise DatabaseError(f"Access is denied: GRMS needs the privilege CREATE on the schema {self._schema}.")
        for name in table_names:
            condition = "pg_has_role(relowner, 'USAGE')"
            message = f"Access is denied: GRMS needs to own the table {name}"
            if name == table_names[0]:
                checks = [f"has_table_privilege(oid, '{privilege}')" for privilege in ("SELECT", "INSERT", "DELETE")]
                condition += f" OR {' AND '.join(checks)}"
                message += ", or to have SELECT, INSERT and DELETE on it"
            if self.execute(f"SELECT 1 FROM pg_class WHERE oid = {format_oid(name)} AND NOT ({condition})"):
                raise DatabaseError(f"{message}.")

    @override
    def check_helper_tables(self, live_name: str) -> None:
        condition = "puballtables"
        if self._connection.driver.info.server_version >= SCHEMA_PUBLICATION_VERSION:
            schema_oid = f"{quote_literal(quote_identifiers(self._schema))}::regnamespace"
            condition += f" OR oid IN (SELECT pnpubid FROM pg_publication_namespace WHERE pnnspid = {schema_oid})"
        publications = self.execute(f"SELECT pubname FROM pg_publication WHERE {condition} ORDER BY 1")
        if publications:
            raise DatabaseError(
                f"The publication {publications[0][0]} covers every new table in the schema {self._schema}, so its "
                f"subscribers would halt on the helper tables of {live_name}. Make it list its tables with FOR TABLE, "
                "or publish to a database or a schema that it does not cover."
            )

    @override
    def check_delete_privilege(self, table_name: str) -> None:
        if self.fetch_value(f"SELECT NOT has_table_privilege({format_oid(table_name)}, 'DELETE')"):
            raise DeleteDeniedError(table_name)

    def _read_comment(self, table_name: str) -> str | None:
        return self.fetch_value(f"SELECT obj_description({format_oid(table_name)}, 'pg_class')")

    def describe_table(self, table_name: str) -> TableInfo | None:
        if len(table_name.encode()) > MAX_NAME_BYTES:
            raise SettingError(
                f"table={table_name} exceeds PostgreSQL's limit of {MAX_NAME_BYTES} bytes. Choose a shorter --table."
            )
        if not has_table(self, table_name):
            return None
        column_rows = self.execute(
            "SELECT attname, format_type(atttypid, atttypmod), attnotnull AND NOT atthasdef AND attidentity = '' "
            f"FROM pg_attribute WHERE attrelid = {format_oid(table_name)} AND attnum > 0 AND NOT attisdropped "
            "ORDER BY attnum"
        )
        columns = {
            name: ColumnInfo(declared_type, _normalize_type(declared_type), is_required)
            for name, declared_type, is_required in column_rows
        }
        return TableInfo(table_name, columns, is_managed=self._read_comment(table_name) == sql.MANAGED_TABLE_COMMENT)

    def list_swap_blockers(self, table_name: str) -> list[str]:
        oid = format_oid(table_name)
        kinds = self.execute(f"SELECT relkind FROM pg_class WHERE oid = {oid} AND relkind <> 'r'")
        blockers = [f"is a {_RELATION_KINDS.get(kind, 'relation of another kind')}" for (kind,) in kinds]
        if self.execute(f"SELECT 1 FROM pg_inherits WHERE {oid} IN (inhrelid, inhparent) LIMIT 1"):
            blockers.append("has a parent table or a child table")
        triggers = self.execute(f"SELECT tgname FROM pg_trigger WHERE tgrelid = {oid} AND NOT tgisinternal")
        blockers += [f"has the trigger {trigger}" for (trigger,) in triggers]
        foreign_keys = self.execute(
            "SELECT conname, conrelid::regclass::text FROM pg_constraint "
            f"WHERE contype = 'f' AND {oid} IN (conrelid, confrelid)"
        )
        return blockers + [f"is part of the foreign key {key} of {child}" for key, child in foreign_keys]

    @override
    def read_first_rows(self, table_name: str, column_names: list[str], row_count: int) -> list[Any]:
        """Return the lowest rows, as a heap has no stable order. An index on the first column finds them quickly."""
        columns = quote_identifiers(*column_names) or "1"
        order = f"ORDER BY {columns}" if column_names else ""
        return self.execute(f"SELECT {columns} FROM {quote_identifiers(table_name)} {order} LIMIT {row_count}")

    def compute_checksum(self, table_name: str, column_names: list[str]) -> str:
        aggregates = f"COUNT(*), SUM(hashtextextended(ROW({quote_identifiers(*column_names)})::text, 0))"
        return sql.compute_stable_hash(self.execute(f"SELECT {aggregates} FROM {quote_identifiers(table_name)}"))

    def get_server_time(self) -> float:
        return float(self.fetch_value("SELECT extract(epoch FROM clock_timestamp())"))

    def copy_table_definition(self, source_name: str, table_name: str) -> None:
        table = quote_identifiers(table_name)
        comment = format_comment(self._read_comment(source_name))
        self.execute(
            f"CREATE TABLE {table} (LIKE {quote_identifiers(source_name)} INCLUDING ALL EXCLUDING INDEXES); "
            f"COMMENT ON TABLE {table} IS {comment}"
        )
        restrict_access(self, table_name, source_name)

    @override
    def limit_readers(self, table_name: str, live_name: str) -> None:
        if has_table(self, live_name):
            restrict_access(self, table_name, live_name, keeps_readers=True)

    def create_managed_table(
        self, table_name: str, definition: sql.TableDefinition, live_table: TableInfo | None
    ) -> None:
        table = quote_identifiers(table_name)
        if live_table is None:
            columns = ", ".join(column.format_sql(_TYPE_NAMES[column.type]) for column in definition.columns)
            comment = quote_literal(sql.MANAGED_TABLE_COMMENT)
            self.execute(f"CREATE TABLE {table} ({columns}); COMMENT ON TABLE {table} IS {comment}")
            return
        changes = [f"DROP {name}" for name in definition.list_obsolete_columns(live_table)]
        for column in definition.columns:
            if column.name not in live_table.columns:
                changes.append(f"ADD {column.format_sql(_TYPE_NAMES[column.type])}")
            elif column.type in (ColumnType.BIGINT, ColumnType.DOUBLE):  # a score's type depends on the settings
                changes.append(f"ALTER {quote_identifiers(column.name)} TYPE {_TYPE_NAMES[column.type]}")
        self.copy_table_definition(live_table.name, table_name)
        if changes:  # a table with no score has none
            self.execute(f"ALTER TABLE {table} {', '.join(changes)}")

    @override
    @contextmanager
    def open_writers(
        self, staging_table: TableInfo, live_name: str, primary_key: tuple[str, ...], *, is_large: bool
    ) -> Iterator[list[PublishSession[bytes]]]:
        """Load with FREEZE, which shows the rows to every snapshot and needs TRUNCATE in the same transaction."""
        table = quote_identifiers(staging_table.name)
        with self._connection.open_transaction(LONG_LOCK_TIMEOUT):
            self.execute(f"TRUNCATE {table}")
            yield [self]
            if has_table(self, live_name):
                swap.copy_indexes(self, live_name, staging_table.name)
            else:
                key_name = f"{live_name}_pkey"
                constraint = f"PRIMARY KEY ({quote_identifiers(*primary_key)})"
                if len(live_name) <= MAX_KEY_PREFIX_LENGTH and not has_table(self, key_name):
                    constraint = f"CONSTRAINT {quote_identifiers(key_name)} {constraint}"
                self.execute(f"ALTER TABLE {table} ADD {constraint}")
            self.execute(f"ANALYZE {table}")

    def make_visible_to_snapshots(self, table_name: str) -> None:
        table = quote_identifiers(table_name)
        with self._connection.open_transaction(LONG_LOCK_TIMEOUT), self._connection.driver.cursor() as cursor:
            with cursor.copy(f"COPY {table} TO STDOUT".encode()) as source:
                data = b"".join(source)
            self.execute(f"TRUNCATE {table}")
            with cursor.copy(f"COPY {table} FROM STDIN (FREEZE)".encode()) as sink:
                sink.write(data)

    def encode_batches(self, frame: pl.DataFrame, table: TableInfo) -> Iterator[InsertBatch[bytes]]:
        import polars as pl

        integer_columns = [  # COPY rejects "2.0" for an integer
            sql.widen_float32(column).cast(pl.Int64)
            for column in frame.iter_columns()
            if column.dtype.is_float() and re.match("(small|big)?int", table.columns[column.name].normalized_type)
        ]
        buffer = io.BytesIO()
        frame.with_columns(integer_columns).write_csv(buffer, include_header=False)
        payload = buffer.getvalue()
        if b"\0" in payload:
            has_nul = pl.any_horizontal(pl.col(pl.String).str.contains("\0", literal=True))
            error = RowsRejectedError("PostgreSQL cannot store the character NUL")
            error.row = frame.filter(has_nul).row(0, named=True)
            raise error
        yield InsertBatch(frame, payload)

    def insert_batch(self, table: TableInfo, batch: InsertBatch[bytes]) -> None:
        columns = quote_identifiers(*batch.rows.columns)
        statement = f"COPY {quote_identifiers(table.name)} ({columns}) FROM STDIN (FORMAT csv, FREEZE)"
        with translate_errors(), self._connection.driver.cursor() as cursor, cursor.copy(statement.encode()) as sink:
            sink.write(batch.payload)

    @override
    def _format_text_literal(self, text: str, column: ColumnInfo) -> str:
        return self._format_exact_literal(text)

    @override
    def _format_exact_literal(self, text: str) -> str:
        return "NULL" if "\0" in text else quote_literal(text)

    def swap_tables(self, live_names: list[str], renames: list[sql.Rename]) -> None:
        with self._connection.open_transaction(LONG_LOCK_TIMEOUT):
            renamed_live_names, sources = swap.prepare_swap(self, live_names, renames)

            def rename_in_savepoint() -> None:
                with self._connection.open_transaction(SHORT_LOCK_TIMEOUT):
                    swap.rename_tables(self, renamed_live_names, sources)

            retry_while_locked(rename_in_savepoint)
