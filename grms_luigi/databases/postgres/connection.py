"""Run statements on one PostgreSQL server process, also behind a pool in transaction mode such as PgBouncer.

Such a pool reassigns the process whenever no transaction is open, and its settings and advisory locks then belong to
another client. So each transaction ends in the same message that begins the next, and every setting is local to one.
An idle transaction has no snapshot and locks no table, so it delays nothing on the server.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import errors

from grms_luigi.databases.publish_session import (
    LOCK_TIMEOUT_SECONDS,
    LockUnavailableError,
    RowsRejectedError,
    retry_while_locked,
)
from grms_luigi.databases.sql import quote_identifiers, quote_literal
from grms_luigi.errors import DatabaseError

SHORT_LOCK_TIMEOUT = "400ms"  # under the usual deadlock_timeout, so that GRMS is aborted and never a reader
LONG_LOCK_TIMEOUT = f"{LOCK_TIMEOUT_SECONDS}s"  # only for locks that block no website
TRANSACTION_PARAMETERS = {
    "standard_conforming_strings": "on",
    "lock_timeout": SHORT_LOCK_TIMEOUT,
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "row_security": "off",  # an error instead of a partial view of a table
    "jit": "off",
    "extra_float_digits": "1",  # a checksum reads the text of a score
}


def format_error(error: psycopg.Error) -> str:
    """Return the server's message and its detail on one line."""
    parts = (error.diag.message_primary or str(error).partition("\n")[0], error.diag.message_detail)
    return "; ".join(" ".join(part.split()).rstrip(".") for part in parts if part)


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except errors.LockNotAvailable, errors.DeadlockDetected:
        raise LockUnavailableError("a transaction that has the table open") from None
    except (psycopg.IntegrityError, psycopg.DataError, errors.ProgramLimitExceeded) as error:
        raise RowsRejectedError(format_error(error)) from None
    except psycopg.Error as error:
        raise DatabaseError(f"The database failed: {format_error(error)}.") from None


class PinnedConnection:
    def __init__(self, connection: psycopg.Connection, search_path_statement: str) -> None:
        """Take over `connection`, and use the first existing schema of the path that `search_path_statement` sets."""
        self.driver = connection
        self._has_open_block = False
        settings = [f"SET LOCAL {name} = {quote_literal(value)}" for name, value in TRANSACTION_PARAMETERS.items()]
        self._begin_statement = "; ".join(["BEGIN ISOLATION LEVEL READ COMMITTED", *settings])
        self._send(f"{self._begin_statement}; {search_path_statement}")
        [(self.schema,)] = self._send("SELECT current_schema()")
        if not self.schema:
            self.close()
            raise DatabaseError(
                "No schema of the URL or of the account's search_path exists. "
                "Name one in the URL, in its exact case: ?schema=NAME."
            )
        # Only one schema, so that a name means the same table in a look-up and in CREATE TABLE.
        self._begin_statement += f"; SET LOCAL search_path = {quote_identifiers(self.schema)}, pg_temp"
        self._send(f"ROLLBACK; {self._begin_statement}")

    def close(self) -> None:
        with suppress(DatabaseError):
            self._send("ROLLBACK")
        self.driver.close()

    def execute(self, statement: str) -> list[Any]:
        """Commit `statement`, unless `open_transaction` is active."""

        def commit_statement() -> list[Any]:
            with self._commit_on_exit():
                return self._send(statement)

        if self._has_open_block:
            return self._send(statement)  # an error aborts the transaction, so only all of it can be retried
        return retry_while_locked(commit_statement)

    @contextmanager
    def open_transaction(self, lock_timeout: str) -> Iterator[None]:
        """Open a transaction, or a savepoint inside another."""
        with translate_errors(), self.driver.transaction() if self._has_open_block else self._commit_on_exit():
            self._send(f"SET LOCAL lock_timeout = '{lock_timeout}'")
            yield

    @contextmanager
    def _commit_on_exit(self) -> Iterator[None]:
        # The server refreshes its catalog cache when a transaction begins, and the idle one may predate a new table.
        self._send(f"ROLLBACK; {self._begin_statement}")
        self._has_open_block = True
        try:
            yield
            # A deferred constraint must fail before COMMIT, whose failure would leave no transaction open.
            self._send(f"SET CONSTRAINTS ALL IMMEDIATE; COMMIT; {self._begin_statement}")
        except BaseException:
            with suppress(DatabaseError):
                self._send(f"ROLLBACK; {self._begin_statement}")
            raise
        finally:
            self._has_open_block = False

    def _send(self, statement: str) -> list[Any]:
        with translate_errors():
            cursor = self.driver.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []
