"""Publish to MySQL or MariaDB.

Rows are sent as long INSERT statements that polars formats, which work on every server and fail on a value that does
not fit. A large managed table is filled by LOAD DATA LOCAL where the server allows it.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, override

import pymysql

from grms_luigi.compat.local_infile import load_data_from_memory
from grms_luigi.databases import sql
from grms_luigi.databases.mysql.encoding import Payload, encode_insert_values
from grms_luigi.databases.mysql.errors import (
    DENIED_CODES,
    READ_ONLY_CODES,
    REJECTED_ROW_CODES,
    MySqlServerError,
    translate_error,
)
from grms_luigi.databases.mysql.galera import Lease
from grms_luigi.databases.mysql.hidden_objects import has_trigger_privilege, is_referenced
from grms_luigi.databases.publish_session import (
    DeleteDeniedError,
    InsertBatch,
    LockUnavailableError,
    MissingTableError,
    PublishSession,
    RowsRejectedError,
    retry_while_locked,
)
from grms_luigi.databases.sql import ColumnInfo, ColumnType, TableInfo, quote_identifiers, quote_literal
from grms_luigi.errors import DatabaseError

if TYPE_CHECKING:
    import polars as pl

# Standard quoting; an error instead of a truncated value; and an id of 0 stays 0.
SQL_MODE = "ANSI_QUOTES,NO_BACKSLASH_ESCAPES,STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO"
MAX_WRITER_COUNT = 3  # the server's work dominates a load, and it serves each connection with one core
MAX_STATEMENT_BYTES = 1 << 20
MIN_ID_LENGTH = 64
MAX_ID_LENGTH = 760  # an InnoDB key holds 3,072 bytes, at four per character
# The bytes are sent unconverted, so the columns must be utf8mb4.
_LOAD_DATA_FORMAT = """CHARACTER SET binary FIELDS TERMINATED BY ',' ENCLOSED BY '"' ESCAPED BY ''"""
# An Aria table is neither crash-safe nor encrypted, so it must reach no replica or cluster, and hold no secret.
_ARIA_VARIABLES = {
    "innodb_alter_copy_bulk": "ON",
    "log_bin": "OFF",
    "wsrep_on": "OFF",
    "innodb_encrypt_tables": "OFF",
    "enforce_storage_engine": "",  # else the table would stay in InnoDB, but with no key
}


class MySqlSession(PublishSession[Payload]):
    exact_ids_hint = (
        "Give its id columns the character set utf8mb4 and a binary collation, or drop it and let GRMS create it."
    )
    _exact_text_template = "CAST(CONVERT({} USING utf8mb4) AS BINARY)"
    _table_scan_hint = "USE INDEX ()"

    def __init__(self, connect: Callable[[], pymysql.Connection]) -> None:
        self._connect = connect
        self._connection = connect()
        self._cursor = self._connection.cursor()
        self._lease: Lease | None = None
        self._uses_load_data = False
        self._is_mariadb = "MariaDB" in self._connection.get_server_info()
        self.execute(f"SET sql_mode = '{SQL_MODE}', lock_wait_timeout = 1, wait_timeout = 3600")
        self._statement_bytes = min(MAX_STATEMENT_BYTES, self.fetch_value("SELECT @@max_allowed_packet") // 2)
        self._is_clustered = ("wsrep_on", "ON") in self.execute("SHOW VARIABLES LIKE 'wsrep_on'")
        if self._is_clustered:
            self.execute("SET wsrep_sync_wait = 15")  # read everything that other nodes have committed

    def close(self) -> None:
        self._connection.close()

    def _execute_once(self, statement: str) -> list[Any]:
        try:
            self._cursor.execute(statement)
        except pymysql.MySQLError as error:
            raise translate_error(error) from None
        return list(self._cursor.fetchall())

    def execute(self, statement: str) -> list[Any]:
        if self._lease and statement.startswith(("CREATE", "ALTER", "DROP", "RENAME", "DELETE")):
            self._lease.renew()
        return retry_while_locked(lambda: self._execute_once(statement))

    def _read_catalog(self, table_name: str, columns: str, view: str = "tables", order: str = "") -> list[Any]:
        condition = f"table_schema = DATABASE() AND table_name = {quote_literal(table_name)}"
        return self.execute(f"SELECT {columns} FROM information_schema.{view} WHERE {condition} {order}")

    @contextmanager
    def lock_tables(self, table_names: list[str]) -> Iterator[None]:
        with ExitStack() as stack:
            if self._is_clustered:
                renewal_session = stack.enter_context(MySqlSession(self._connect))
                self._lease = Lease(self, renewal_session)
                stack.callback(setattr, self, "_lease", None)
                stack.enter_context(self._lease.hold())
            else:
                for table_name in sorted(table_names):
                    stack.enter_context(self._hold_named_lock(table_name))
            yield

    @contextmanager
    def _hold_named_lock(self, table_name: str) -> Iterator[None]:
        # The lock belongs to the working connection, so a statement that outlives this process still holds it.
        database = self.fetch_value("SELECT DATABASE()")
        lock_name = quote_literal("grms-" + sql.compute_stable_hash((database.lower(), table_name.lower())))

        def acquire_lock() -> None:
            if not self.fetch_value(f"SELECT GET_LOCK({lock_name}, 1)"):
                connection_id = self.fetch_value(f"SELECT IS_USED_LOCK({lock_name})")
                raise LockUnavailableError(f"the run on connection {connection_id}, which holds {table_name}")

        retry_while_locked(acquire_lock)
        try:
            yield
        finally:
            with suppress(MySqlServerError):
                self.execute(f"DO RELEASE_LOCK({lock_name})")

    def check_privileges(self, table_names: list[str], absent_table_name: str) -> None:
        """Send statements that fail harmlessly on a missing table, since the server checks privileges first."""
        renames = []
        for name in table_names:
            if name != absent_table_name:
                renames += [(absent_table_name, name), (name, absent_table_name)]
        selects = [f"SELECT * FROM {quote_identifiers(name)} LIMIT 0" for name in table_names]
        for statement in [*selects, _format_rename(renames)]:
            try:
                with suppress(LockUnavailableError, MissingTableError):
                    self._execute_once(statement)
            except MySqlServerError as error:
                if error.code in DENIED_CODES + READ_ONLY_CODES:
                    raise
        if not has_trigger_privilege(self, table_names[0]):  # without it, the server reports no triggers
            reason = f"access to the triggers of {table_names[0]} is denied, and a swap would lose them"
            raise MySqlServerError(DENIED_CODES[0], reason)

    @override
    def check_delete_privilege(self, table_name: str) -> None:
        try:
            with suppress(LockUnavailableError, MissingTableError):
                self._execute_once(f"EXPLAIN DELETE FROM {quote_identifiers(table_name)} WHERE FALSE")
        except MySqlServerError as error:
            if error.code in DENIED_CODES:
                raise DeleteDeniedError(table_name) from None
            raise

    def describe_table(self, table_name: str) -> TableInfo | None:
        try:
            column_rows = self.execute(f"SHOW FULL COLUMNS FROM {quote_identifiers(table_name)}")
        except MissingTableError:
            return None
        columns = {}
        for name, column_type, collation, nullable, _, default, extra, *_ in column_rows:
            is_generated = "auto_increment" in extra or "GENERATED" in extra
            is_required = nullable == "NO" and default is None and not is_generated
            narrow_collation = None if "utf8mb4" in str(collation) else collation
            columns[name.lower()] = ColumnInfo(column_type, column_type, is_required, narrow_collation)
        is_managed = (sql.MANAGED_TABLE_COMMENT,) in self._read_catalog(table_name, "table_comment")
        return TableInfo(table_name, columns, is_managed)

    def list_swap_blockers(self, table_name: str) -> list[str]:
        name = quote_literal(table_name)
        table_types = self._read_catalog(table_name, "table_type")
        triggers = self.execute(
            "SELECT trigger_name FROM information_schema.triggers "
            f"WHERE event_object_schema = DATABASE() AND event_object_table = {name}"
        )
        foreign_keys = self.execute(
            "SELECT constraint_name, table_name FROM information_schema.referential_constraints "
            f"WHERE (constraint_schema = DATABASE() AND table_name = {name}) "
            f"OR (unique_constraint_schema = DATABASE() AND referenced_table_name = {name})"
        )
        blockers = [
            *(f"is a {table_type.lower()} table" for (table_type,) in table_types if table_type != "BASE TABLE"),
            *(f"has the trigger {trigger}" for (trigger,) in triggers),
            *(f"is part of the foreign key {key} of {child}" for key, child in foreign_keys),
        ]
        if not blockers and is_referenced(self, table_name, is_mariadb=self._is_mariadb):
            blockers.append("is referenced by a foreign key of a table that this account cannot see")
        return blockers

    def compute_checksum(self, table_name: str, column_names: list[str]) -> str:
        # The cast lets columns of different character sets be joined. No id holds a NUL or a tab.
        cells = [f"IFNULL(CAST({quote_identifiers(name)} AS BINARY), x'00')" for name in column_names] or ["1"]
        aggregates = f"COUNT(*), SUM(CRC32(CONCAT_WS(x'09', {', '.join(cells)})))"
        return sql.compute_stable_hash(self.execute(f"SELECT {aggregates} FROM {quote_identifiers(table_name)}"))

    def get_server_time(self) -> float:
        return float(self.fetch_value("SELECT UNIX_TIMESTAMP()"))

    @override
    def should_count_rows(self, table_name: str, since: float) -> bool:
        """Use the time of the last write, which the server keeps until it restarts, as counting takes seconds."""
        if not self._is_mariadb:
            self.execute("SET information_schema_stats_expiry = 0")
        update_times = self._read_catalog(table_name, "UNIX_TIMESTAMP(update_time)")
        return any(update_time and update_time > since for (update_time,) in update_times)

    def copy_table_definition(self, source_name: str, table_name: str) -> None:
        self.execute(f"CREATE TABLE {quote_identifiers(table_name)} LIKE {quote_identifiers(source_name)}")

    def _format_column(self, column: sql.ColumnDefinition) -> str:
        if column.type is not ColumnType.TEXT:
            return column.format_sql(column.type.name)
        length = min(max(column.max_length, MIN_ID_LENGTH), MAX_ID_LENGTH)
        collation = "utf8mb4_nopad_bin" if self._is_mariadb else "utf8mb4_0900_bin"
        return column.format_sql(f"VARCHAR({length}) CHARACTER SET utf8mb4 COLLATE {collation}")

    def create_managed_table(
        self, table_name: str, definition: sql.TableDefinition, live_table: TableInfo | None
    ) -> None:
        table = quote_identifiers(table_name)
        if live_table is None:
            self.execute(
                f"CREATE TABLE {table} ({', '.join(map(self._format_column, definition.columns))}, "
                f"PRIMARY KEY ({quote_identifiers(*definition.primary_key)})) "
                f"ENGINE = InnoDB COMMENT = {quote_literal(sql.MANAGED_TABLE_COMMENT)}"
            )
            return
        changes = []
        for column in definition.columns:
            action = "MODIFY" if column.name in live_table.columns else "ADD"
            changes.append(f"{action} {self._format_column(column)}")
        changes += [f"DROP {name}" for name in definition.list_obsolete_columns(live_table)]
        self.copy_table_definition(live_table.name, table_name)
        self.execute(f"ALTER TABLE {table} {', '.join(changes)}")

    @override
    @contextmanager
    def open_writers(
        self, staging_table: TableInfo, live_name: str, primary_key: tuple[str, ...], *, is_large: bool
    ) -> Iterator[list[PublishSession[Payload]]]:
        # A user's table may have no key, and then only the order of insertion keeps each list in rank order.
        is_bulk_load = is_large and staging_table.is_managed
        is_utf8mb4 = not any(column.collation for column in staging_table.columns.values())
        self._uses_load_data = is_bulk_load and is_utf8mb4 and bool(self.fetch_value("SELECT @@local_infile"))
        if is_bulk_load and self._can_load_through_aria(staging_table.name, primary_key):
            # Aria fills a table with no key three times as fast as InnoDB. Converting it back is the rebuild that
            # `make_visible_to_snapshots` would do in any case.
            alter_table = f"ALTER TABLE {quote_identifiers(staging_table.name)}"
            self.execute(f"{alter_table} DROP PRIMARY KEY, ENGINE = Aria TRANSACTIONAL = 0")
            yield [self]
            self.execute(f"{alter_table} ADD PRIMARY KEY ({quote_identifiers(*primary_key)}), ENGINE = InnoDB")
            self.execute(f"{alter_table} TRANSACTIONAL = DEFAULT PAGE_CHECKSUM = DEFAULT, ALGORITHM = INSTANT")
            return
        with ExitStack() as stack:
            writers: list[PublishSession[Payload]] = [self]
            with suppress(DatabaseError):  # the account may be allowed fewer connections
                while is_bulk_load and len(writers) < MAX_WRITER_COUNT:
                    writer = stack.enter_context(MySqlSession(self._connect))
                    writer._uses_load_data = self._uses_load_data
                    writers.append(writer)
            yield writers
        self.make_visible_to_snapshots(staging_table.name)

    def _can_load_through_aria(self, table_name: str, primary_key: tuple[str, ...]) -> bool:
        """Check the server's variables, and that the table has no option or index that a conversion could lose."""
        variable_names = ", ".join(map(quote_literal, _ARIA_VARIABLES))
        if dict(self.execute(f"SHOW VARIABLES WHERE variable_name IN ({variable_names})")) != _ARIA_VARIABLES:
            return False
        is_plain_innodb = self._read_catalog(table_name, "engine, create_options") == [("InnoDB", "")]
        index_columns = self._read_catalog(table_name, "index_name, column_name", "statistics", "ORDER BY seq_in_index")
        return is_plain_innodb and index_columns == [("PRIMARY", name) for name in primary_key]

    def make_visible_to_snapshots(self, table_name: str) -> None:
        """Rebuild the table, which makes it newer than all of its rows, here and on every replica.

        InnoDB hides from a transaction the rows that are newer than it, but fails its read of a newer table.
        """
        self.execute(f"ALTER TABLE {quote_identifiers(table_name)} FORCE")

    def encode_batches(self, frame: pl.DataFrame, table: TableInfo) -> Iterator[InsertBatch[Payload]]:
        if self._uses_load_data:
            buffer = io.BytesIO()
            frame.write_csv(buffer, include_header=False, quote_style="non_numeric", null_value="NULL")
            yield InsertBatch(frame, buffer.getvalue())
        else:
            yield from encode_insert_values(frame, self._statement_bytes)

    def insert_batch(self, table: TableInfo, batch: InsertBatch[Payload]) -> None:
        target = f"{quote_identifiers(table.name)} ({quote_identifiers(*batch.rows.columns)})"
        if isinstance(batch.payload, str):
            self.execute(f"INSERT INTO {target} VALUES ({batch.payload})")
            if self._cursor.warning_count:
                for _, code, message in self.execute("SHOW WARNINGS"):
                    if code in REJECTED_ROW_CODES:
                        raise RowsRejectedError(message)
        elif not (self._uses_load_data and self._try_load_data(table.name, batch.rows, batch.payload)):
            self._uses_load_data = False
            for values_batch in self.encode_batches(batch.rows, table):
                self.insert_batch(table, values_batch)

    def _try_load_data(self, table_name: str, rows: pl.DataFrame, data: bytes) -> bool:
        """Roll back and return False unless the load is exact: LOAD DATA truncates and drops with only a warning."""
        statement = (
            f"LOAD DATA LOCAL INFILE 'grms' INTO TABLE {quote_identifiers(table_name)} "
            f"{_LOAD_DATA_FORMAT} ({quote_identifiers(*rows.columns)})"
        )
        self.execute("BEGIN")
        try:
            row_count, warning_count = load_data_from_memory(self._connection, statement, data, self._statement_bytes)
            is_exact = row_count == rows.height and warning_count == 0
        except pymysql.MySQLError:
            is_exact = False
        try:
            self._execute_once("COMMIT" if is_exact else "ROLLBACK")
        except LockUnavailableError:  # a cluster may abort a transaction at its commit
            return False
        return is_exact

    @override
    def _format_text_literal(self, text: str, column: ColumnInfo) -> str:
        if not column.collation:
            return quote_literal(text)
        character_set = column.collation.split("_")[0]
        return f"CONVERT({quote_literal(text)} USING {character_set}) COLLATE {column.collation}"

    @override
    def delete_rows(self, table_name: str, column_name: str, ids: list[str]) -> None:
        self.check_delete_privilege(table_name)
        self.execute("SET sql_mode = REPLACE(@@sql_mode, 'STRICT_ALL_TABLES', '')")  # an id may be outside the charset
        try:
            super().delete_rows(table_name, column_name, ids)
        finally:
            self.execute(f"SET sql_mode = '{SQL_MODE}'")

    def swap_tables(self, live_names: list[str], renames: list[sql.Rename]) -> None:
        self.execute(_format_rename(renames))


def _format_rename(renames: list[sql.Rename]) -> str:
    clauses = [f"{quote_identifiers(old_name)} TO {quote_identifiers(new_name)}" for old_name, new_name in renames]
    return f"RENAME TABLE {', '.join(clauses)}"
