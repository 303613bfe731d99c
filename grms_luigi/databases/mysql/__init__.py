"""The backend for MySQL and MariaDB."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, override

from grms_luigi.databases.backend import DatabaseBackend, MarkedTable, TableTarget
from grms_luigi.databases.mysql.options import build_connect_arguments, normalize_url_options
from grms_luigi.databases.publish_session import LOCK_TIMEOUT_SECONDS, PublishSession
from grms_luigi.databases.sql import strip_zero_fraction
from grms_luigi.errors import DatabaseError

if TYPE_CHECKING:
    import pymysql

DEFAULT_PORT = 3306
_ACCESS_DENIED_CODES = (1045, 1698)
# GROUP_CONCAT was cut; a value exceeded max_allowed_packet; a limit on rows or recursion; and three limits on time.
_TRUNCATION_WARNING_CODES = (1260, 1301, 1931, 1317, 1969, 3024)


class MySqlBackend(DatabaseBackend):
    name = "mysql"
    schemes = ("mysql", "mariadb")
    url_form = "mysql://USER@HOST:PORT/DATABASE"

    def __init__(self, url: str) -> None:
        super().__init__(url)
        host = self.url.host or "localhost"
        port = self.url.port or DEFAULT_PORT
        self.url = replace(self.url, host=host, port=port, options=normalize_url_options(self.url.options))

    def connect(self, **pymysql_options: Any) -> pymysql.Connection:
        import pymysql

        try:
            return pymysql.connect(**build_connect_arguments(self.url) | pymysql_options)
        except (pymysql.MySQLError, OSError) as error:
            location = f"{self.url.database} on {self.url.host}, port {self.url.port}"
            message = f"Cannot connect to the database {location}: {error.args[-1]}."
            if error.args[0] in _ACCESS_DENIED_CODES:
                message += " Give the password in GRMS_DB_PASSWORD, ~/.my.cnf or the URL in luigi.cfg."
            raise DatabaseError(message) from None

    def connect_for_writing(self, *, autocommit: bool = True) -> pymysql.Connection:
        from pymysql.constants import CLIENT

        # The flag allows LOAD DATA LOCAL from memory. PyMySQL still sends no file that the server asks for.
        timeouts = {"read_timeout": LOCK_TIMEOUT_SECONDS, "write_timeout": LOCK_TIMEOUT_SECONDS}
        return self.connect(autocommit=autocommit, client_flag=CLIENT.LOCAL_FILES, **timeouts)

    @override
    def create_target[T: MarkedTable](self, destination: T) -> TableTarget[T]:
        from grms_luigi.databases.mysql.luigi_target import MySqlTableTarget

        return MySqlTableTarget(self.url, destination, self.connect_for_writing)

    def open_session(self) -> PublishSession:
        from grms_luigi.databases.mysql.session import MySqlSession

        return MySqlSession(self.connect_for_writing)

    @contextmanager
    def open_read_cursor(self) -> Iterator[Any]:
        import pymysql
        from pymysql.constants import FIELD_TYPE

        from grms_luigi.databases.mysql.cursor import StreamingCursor

        # With no other converter, values stay the server's own text.
        converters = dict.fromkeys((FIELD_TYPE.DECIMAL, FIELD_TYPE.NEWDECIMAL), strip_zero_fraction)
        connection = self.connect(conv=converters, autocommit=None)
        cursor = connection.cursor(StreamingCursor)
        is_mariadb = "MariaDB" in connection.get_server_info()
        try:
            cursor.execute(f"SET sql_select_limit = {2**64 - 1}")  # a server's limit truncates without a warning
            if is_mariadb:
                cursor.execute("SET max_error_count = 65535, sql_notes = 0")
            cursor.execute("SET SESSION TRANSACTION READ ONLY")
            cursor.execute("START TRANSACTION")
            yield cursor
            _check_result_is_complete(cursor, is_mariadb=is_mariadb)
        except pymysql.MySQLError as error:
            raise DatabaseError(f"The query failed on {self.url.database}: {error.args[-1]}") from None
        finally:
            with suppress(pymysql.MySQLError):
                cursor.close()
            with suppress(pymysql.MySQLError):
                connection.close()


def _check_result_is_complete(cursor: Any, *, is_mariadb: bool) -> None:
    cursor.execute("SHOW WARNINGS")
    warnings = cursor.fetchall()
    for _, code, message in warnings:
        if int(code) in _TRUNCATION_WARNING_CODES or "incomplete" in message:
            raise DatabaseError(f"The server truncated the query's result: {message.rstrip('.')}. Raise that limit.")
    cursor.execute("SHOW COUNT(*) WARNINGS")
    warning_count = int(cursor.fetchall()[0][0])
    # MariaDB's warning of missing rows comes last, so it is the first to be lost. MySQL fails the query instead.
    if is_mariadb and warning_count > len(warnings) > 0:
        raise DatabaseError(
            f"The query raised {warning_count:,} warnings and the server kept {len(warnings):,}, so its result is "
            f"not known to be complete. Fix their cause. The first is: {warnings[0][2]}."
        )
