"""The SQLite backend."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, override

from grms_luigi.databases.backend import DatabaseBackend
from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.url import split_scheme
from grms_luigi.errors import DatabaseError, SettingError

READ_TIMEOUT_SECONDS = 60


class SqliteBackend(DatabaseBackend):
    name = "sqlite"
    schemes = ("sqlite",)
    url_form = "sqlite:///FILE"

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.absolute_url = f"sqlite:///{self.url.database}"
        self.database_id = os.path.realpath(self.url.database)

    @override
    @classmethod
    def parse_file_path(cls, url: str) -> str:
        _, remainder = split_scheme(url)
        match = re.fullmatch("///(.+)", remainder)
        if not match or match[1] == ":memory:":
            raise SettingError("An SQLite URL names a file: sqlite:///relative/path or sqlite:////absolute/path.")
        return os.path.abspath(os.path.expanduser(match[1]))

    @override
    def exists(self) -> bool:
        return os.path.exists(self.url.database)

    @override
    def validate_table_name(self, table_name: str) -> None:
        if table_name.lower().startswith("sqlite_"):
            raise SettingError(f"SQLite reserves names such as table={table_name}. Choose another --table.")

    def open_session(self) -> PublishSession:
        from grms_luigi.databases.sqlite.session import SqliteSession

        os.makedirs(os.path.dirname(self.url.database), exist_ok=True)
        return SqliteSession(self.url.database)

    @contextmanager
    def open_read_cursor(self) -> Iterator[Any]:
        import sqlite3

        from grms_luigi.databases.sqlite.journal import connect_read_only

        path = self.url.database
        if not os.path.isfile(path):
            raise DatabaseError(f"The SQLite database {path} does not exist. Check its URL.")
        try:
            with closing(connect_read_only(path, READ_TIMEOUT_SECONDS)) as connection:
                yield connection.cursor()
        except sqlite3.Error as error:
            raise DatabaseError(f"The query failed on {path}: {error}") from None
