"""Define the interface of a database backend, and the Luigi target of a published table."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol

import luigi

from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.url import DatabaseUrl, parse_server_url

FETCH_ROW_COUNT = 10_000


class RowBatch(NamedTuple):
    column_names: list[str]
    rows: Sequence[Sequence[object]]


class MarkedTable(Protocol):
    """A table whose marker records the fingerprint of its rows."""

    @property
    def table_name(self) -> str: ...
    @property
    def marker_table_name(self) -> str: ...
    @property
    def fingerprint(self) -> str: ...
    def exists(self) -> bool: ...
    def mark_complete(self) -> None: ...
    def create_marker_table(self) -> None: ...


class TableTarget[T: MarkedTable](luigi.Target):
    """A published table. Creating the target opens no connection, and it never holds a password."""

    def __init__(self, url: DatabaseUrl, destination: T) -> None:
        self.destination = destination
        self.db = url.text
        self.table = destination.table_name
        self.fingerprint = destination.fingerprint

    def __str__(self) -> str:
        return self.table

    def exists(self) -> bool:
        """Return whether the live table holds this fingerprint's rows now."""
        return self.destination.exists()


class DatabaseBackend(ABC):
    """One database, named by a URL whose password has been extracted. The defaults suit a server.

    Every backend is imported with the registry, so a subclass imports its driver only when it connects.
    """

    name: ClassVar[str]
    schemes: ClassVar[tuple[str, ...]]
    url_form: ClassVar[str]  # for help and error messages

    def __init__(self, url: str) -> None:
        self.file_path = self.parse_file_path(url)
        self.url = DatabaseUrl(url, self.file_path) if self.file_path else parse_server_url(url, self.url_form)
        self.absolute_url = url  # valid from any working directory
        self.database_id = url  # equal for the tables that one session can swap together

    @classmethod
    def parse_file_path(cls, url: str) -> str | None:
        """Return the absolute path of the database's file, or None for a server."""
        return None

    def exists(self) -> bool:
        """Return False if `open_session` would create the database."""
        return True

    def validate_table_name(self, table_name: str) -> None:  # noqa: B027
        """Raise `SettingError` if the database reserves `table_name`. Does not connect."""

    def create_target[T: MarkedTable](self, destination: T) -> TableTarget[T]:
        return TableTarget(self.url, destination)

    @abstractmethod
    def open_session(self) -> PublishSession: ...

    @abstractmethod
    def open_read_cursor(self) -> AbstractContextManager[Any]:
        """Yield a streaming DB-API cursor that cannot write, and raise the driver's errors as `DatabaseError`."""

    def stream_query(self, sql: str) -> Generator[RowBatch]:
        """Yield the rows of `sql` in at least one batch. The result is known to be complete only at the end."""
        with self.open_read_cursor() as cursor:
            cursor.execute(sql)
            column_names = [column[0] for column in cursor.description or ()]
            yield RowBatch(column_names, cursor.fetchmany(FETCH_ROW_COUNT))
            while rows := cursor.fetchmany(FETCH_ROW_COUNT):
                yield RowBatch(column_names, rows)
