"""Adapt a published table to Luigi's `MySqlTarget`. Imported on demand, because `luigi.contrib` is slow to load."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from grms_luigi.compat.contrib import mysqldb
from grms_luigi.databases.backend import MarkedTable, TableTarget
from grms_luigi.databases.url import DatabaseUrl

if TYPE_CHECKING:
    import pymysql


class MySqlTableTarget[T: MarkedTable](TableTarget[T], mysqldb.MySqlTarget):
    """Luigi's target on PyMySQL, with a marker that is swapped with the table. Luigi's own outlives the rows."""

    def __init__(self, url: DatabaseUrl, destination: T, connect: Callable[..., pymysql.Connection]) -> None:
        user = url.options.get("user")
        mysqldb.MySqlTarget.__init__(
            self, "", url.database, user, None, destination.table_name, destination.fingerprint
        )
        super().__init__(url, destination)
        self.host = url.host  # Luigi would split an IPv6 address at its colons
        self.port = url.port
        self.marker_table = destination.marker_table_name
        self._connect = connect

    def connect(self, autocommit: bool = False) -> pymysql.Connection:
        return self._connect(autocommit=autocommit)

    def exists(self, connection: pymysql.Connection | None = None) -> bool:
        return super().exists()

    def create_marker_table(self) -> None:
        self.destination.create_marker_table()

    def touch(self, connection: pymysql.Connection | None = None) -> None:
        """Commit the rows written through `connection`, and mark the table as complete with its current rows."""
        if connection:
            connection.commit()
        self.destination.mark_complete()
