"""Define what publishing needs from a database. Shared statements are standard SQL, which every session accepts."""

import logging
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import batched
from typing import TYPE_CHECKING, Any, ClassVar, Self

from grms_luigi.databases.sql import (
    UUID_PATTERN,
    ColumnInfo,
    Rename,
    TableDefinition,
    TableInfo,
    decode_id,
    quote_identifiers,
    quote_literal,
)
from grms_luigi.errors import DatabaseError

if TYPE_CHECKING:
    import polars as pl

LOCK_TIMEOUT_SECONDS = 3600
LOCK_RETRY_INTERVAL_SECONDS = 1.0
IDS_PER_STATEMENT = 5000

logger = logging.getLogger("grms")


class LockUnavailableError(DatabaseError):
    """Another connection holds a lock, and nothing was changed."""

    def __init__(self, lock_holder: str) -> None:
        super().__init__(lock_holder)
        self.lock_holder = lock_holder


class MissingTableError(DatabaseError):
    pass


class DeleteDeniedError(DatabaseError):
    def __str__(self) -> str:
        return f"To delete rows from {self.args[0]}, GRMS needs the privilege DELETE."


class RowsRejectedError(DatabaseError):
    """The database cannot store some row of a batch unchanged."""

    row: dict[str, object] | None = None


@dataclass(frozen=True)
class InsertBatch[P]:
    rows: pl.DataFrame
    payload: P  # the same rows, encoded for the driver


def retry_while_locked[T](operation: Callable[[], T]) -> T:
    """Call `operation` until it stops raising `LockUnavailableError`, and return its result.

    Polls instead of blocking, because new readers queue behind a session that waits for a table lock.
    """
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    has_warned = False
    while True:
        try:
            return operation()
        except LockUnavailableError as error:
            if time.monotonic() > deadline:
                raise DatabaseError(
                    f"Timed out after {LOCK_TIMEOUT_SECONDS} s waiting for {error.lock_holder}. End it, and run again."
                ) from None
            if not has_warned:
                logger.warning("Waiting for %s.", error.lock_holder)
                has_warned = True
            time.sleep(LOCK_RETRY_INTERVAL_SECONDS)


class PublishSession[P](ABC):
    """One connection, whose batches have payloads of type `P`. Every statement commits or raises `DatabaseError`."""

    exact_ids_hint: ClassVar[str]  # advice for a table that would change or merge ids
    reports_rejected_row: ClassVar[bool] = False  # whether the database's own messages identify the row
    _exact_text_template: ClassVar[str]  # wraps a column so that it compares byte for byte
    _table_scan_hint: ClassVar[str] = ""  # follows a table's name, and forbids reading an index instead

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def execute(self, statement: str) -> list[Any]: ...

    @abstractmethod
    def lock_tables(self, table_names: list[str]) -> AbstractContextManager[None]:
        """Exclude other runs from the tables. A killed process must leave no lock behind."""

    @abstractmethod
    def check_privileges(self, table_names: list[str], absent_table_name: str) -> None:
        """Raise unless the account may create and swap `table_names`, of which the first is the live table."""

    def check_helper_tables(self, live_name: str) -> None:  # noqa: B027
        """Raise `DatabaseError` if creating and filling helper tables for `live_name` would do damage."""

    def limit_readers(self, table_name: str, live_name: str) -> None:  # noqa: B027
        """Take from a new table any access that it was given on creation, and that `live_name` does not give."""

    def check_delete_privilege(self, table_name: str) -> None:  # noqa: B027
        """Raise `DeleteDeniedError` unless the account may delete from the table, which need not exist yet."""

    @abstractmethod
    def describe_table(self, table_name: str) -> TableInfo | None: ...

    @abstractmethod
    def list_swap_blockers(self, table_name: str) -> list[str]:
        """Return what a swap would damage, each as the predicate of a sentence about the table."""

    @abstractmethod
    def compute_checksum(self, table_name: str, column_names: list[str]) -> str:
        """Hash the columns of every row. A rename or a rebuild of the table keeps the result, which markers store."""

    @abstractmethod
    def get_server_time(self) -> float: ...

    @abstractmethod
    def copy_table_definition(self, source_name: str, table_name: str) -> None: ...

    @abstractmethod
    def create_managed_table(self, table_name: str, definition: TableDefinition, live_table: TableInfo | None) -> None:
        """Create a table from `definition`, keeping what the user has added to `live_table`."""

    @abstractmethod
    def encode_batches(self, frame: pl.DataFrame, table: TableInfo) -> Iterator[InsertBatch[P]]:
        """Split and encode `frame`. Must send no statement, because another thread may be using the connection."""

    @abstractmethod
    def insert_batch(self, table: TableInfo, batch: InsertBatch[P]) -> None:
        """Store every row unchanged, or raise `RowsRejectedError`."""

    @abstractmethod
    def make_visible_to_snapshots(self, table_name: str) -> None:
        """Ensure that a transaction which began while the table was being loaded never reads only part of it."""

    @abstractmethod
    def swap_tables(self, live_names: list[str], renames: list[Rename]) -> None:
        """Apply `renames` atomically, for readers and across a crash. `live_names` keep indexes, grants and views."""

    @contextmanager
    def open_writers(
        self, staging_table: TableInfo, live_name: str, primary_key: tuple[str, ...], *, is_large: bool
    ) -> Iterator[list[PublishSession[P]]]:
        """Yield the sessions that may load `staging_table` concurrently. On exit it is ready for the swap."""
        yield [self]
        self.make_visible_to_snapshots(staging_table.name)

    def should_count_rows(self, table_name: str, since: float) -> bool:
        """Return whether to count a large table's rows to detect a change after the server time `since`."""
        return True

    def fetch_value(self, statement: str) -> Any:
        return self.execute(statement)[0][0]

    def count_rows(self, table_name: str) -> int:
        return self.fetch_value(f"SELECT COUNT(*) FROM {quote_identifiers(table_name)}")

    def count_distinct(self, table_name: str, column_name: str) -> int:
        column = quote_identifiers(column_name)
        return self.fetch_value(f"SELECT COUNT(DISTINCT {column}) FROM {quote_identifiers(table_name)}")

    def is_empty(self, table_name: str) -> bool:
        return not self.execute(f"SELECT 1 FROM {quote_identifiers(table_name)} LIMIT 1")

    def drop_table(self, table_name: str) -> None:
        self.execute(f"DROP TABLE IF EXISTS {quote_identifiers(table_name)}")

    def read_first_rows(self, table_name: str, column_names: list[str], row_count: int) -> list[Any]:
        """Return rows that are cheap to read, and are the same ones for as long as the table is unchanged."""
        columns = quote_identifiers(*column_names) or "1"
        table = quote_identifiers(table_name)
        return self.execute(f"SELECT {columns} FROM {table} {self._table_scan_hint} LIMIT {row_count}")

    def sample_ids(self, table_name: str, column_name: str, row_count: int) -> list[str]:
        """Return the column's non-null values in any `row_count` rows."""
        id_expression = self._format_id_expression(table_name, column_name)
        rows = self.execute(f"SELECT {id_expression} FROM {quote_identifiers(table_name)} LIMIT {row_count}")
        return [decode_id(value) for (value,) in rows if value is not None]

    def read_distinct_ids(self, table_name: str, column_name: str) -> list[str]:
        id_expression = self._format_id_expression(table_name, column_name)
        rows = self.execute(f"SELECT DISTINCT {id_expression} FROM {quote_identifiers(table_name)}")
        return [decode_id(value) for (value,) in rows if value is not None]

    def find_existing_ids(self, table_name: str, column_name: str, ids: list[str]) -> set[str]:
        """Return those of `ids` that the column contains, byte for byte."""
        id_expression = self._format_id_expression(table_name, column_name)
        select = f"SELECT DISTINCT {id_expression} FROM {quote_identifiers(table_name)}"
        existing_ids = set[str]()
        for condition in self._build_id_conditions(table_name, column_name, ids):
            existing_ids.update(decode_id(value) for (value,) in self.execute(f"{select} WHERE {condition}"))
        return existing_ids

    def count_rows_with_ids(self, table_name: str, column_names: list[str], ids: list[str]) -> int:
        """Count the rows in which any of the columns contains one of `ids`, byte for byte."""
        conditions: list[str] = []
        for column_name in column_names:
            existing_ids = sorted(self.find_existing_ids(table_name, column_name, ids))
            conditions += self._build_id_conditions(table_name, column_name, existing_ids)
        if not conditions:
            return 0
        return self.fetch_value(f"SELECT COUNT(*) FROM {quote_identifiers(table_name)} WHERE {' OR '.join(conditions)}")

    def find_colliding_ids(self, table_name: str, column_name: str) -> tuple[str, str] | None:
        """Return two different ids that the column's collation treats as equal, if there are any."""
        column = quote_identifiers(column_name)
        exact_text = self._exact_text_template.format(column)
        rows = self.execute(
            f"SELECT MIN({exact_text}), MAX({exact_text}) FROM {quote_identifiers(table_name)} "
            f"GROUP BY {column} HAVING MIN({exact_text}) <> MAX({exact_text}) LIMIT 1"
        )
        return (decode_id(rows[0][0]), decode_id(rows[0][1])) if rows else None

    def delete_rows(self, table_name: str, column_name: str, ids: list[str]) -> None:
        for condition in self._build_id_conditions(table_name, column_name, ids):
            self.execute(f"DELETE FROM {quote_identifiers(table_name)} WHERE {condition}")

    def _format_text_literal(self, text: str, column: ColumnInfo) -> str:
        """Format `text` for comparison with `column`."""
        return quote_literal(text)

    def _format_exact_literal(self, text: str) -> str:
        """Format `text` for comparison with `_exact_text_template`."""
        return f"x'{text.encode().hex()}'"

    def _describe_column(self, table_name: str, column_name: str) -> ColumnInfo:
        table = self.describe_table(table_name)
        if table is None or column_name not in table.columns:
            raise MissingTableError(f"There is no table {table_name} with a column {column_name}.")
        return table.columns[column_name]

    def _format_id_expression(self, table_name: str, column_name: str) -> str:
        if self._describe_column(table_name, column_name).is_numeric:
            return quote_identifiers(column_name)
        return self._exact_text_template.format(quote_identifiers(column_name))

    def _build_id_conditions(self, table_name: str, column_name: str, ids: list[str]) -> Iterator[str]:
        """Yield conditions that together select the rows with `ids`: an index narrows, and the bytes decide."""
        column = self._describe_column(table_name, column_name)
        quoted_name = quote_identifiers(column_name)
        if column.is_numeric:
            ids = [text for text in ids if re.fullmatch("0|-?[1-9][0-9]{0,37}", text)]
        elif column.normalized_type == "uuid":
            ids = [text for text in ids if re.fullmatch(UUID_PATTERN, text)]
        for id_batch in batched(ids, IDS_PER_STATEMENT, strict=False):
            if column.is_numeric:
                yield f"{quoted_name} IN ({', '.join(id_batch)})"
                continue
            collated_ids = ", ".join(self._format_text_literal(text, column) for text in id_batch)
            exact_ids = ", ".join(map(self._format_exact_literal, id_batch))
            exact_text = self._exact_text_template.format(quoted_name)
            yield f"{quoted_name} IN ({collated_ids}) AND {exact_text} IN ({exact_ids})"
