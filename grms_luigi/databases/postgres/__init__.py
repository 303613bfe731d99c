"""The PostgreSQL backend. libpq reads the URL's options, its own environment variables and ~/.pgpass."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from grms_luigi.databases.backend import DatabaseBackend
from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.sql import quote_identifiers, quote_literal, strip_zero_fraction
from grms_luigi.databases.url import DatabaseUrl, get_password
from grms_luigi.errors import DatabaseError, SettingError

if TYPE_CHECKING:
    import psycopg

_SEARCH_PATH_OPTION = re.compile(r"(?:-c\s*|--)search[_-]path=((?:\\.|\S)+)", re.I)
_EMPTY_SSL_OPTION = re.compile(r"[?&;]ssl=?(?:[&;]|$)")  # JDBC reads it as ssl=true


class PostgresBackend(DatabaseBackend):
    name = "postgresql"
    schemes = ("postgresql", "postgres")
    url_form = "postgresql://USER@HOST:PORT/DATABASE"

    def connect(self) -> psycopg.Connection:
        """Open a connection in autocommit mode."""
        try:
            import psycopg
        except ImportError:
            raise DatabaseError("PostgreSQL needs psycopg. Install it: pip install 'grms-luigi[postgres]'") from None

        url = self.url
        url_parts = {"dbname": url.database, "host": url.host, "port": url.port, "password": get_password(url.text)}
        arguments: dict[str, Any] = {name: value for name, value in url_parts.items() if value}
        arguments |= {"fallback_application_name": "grms", **_translate_options(url), "client_encoding": "UTF8"}
        try:
            return psycopg.connect(psycopg.conninfo.make_conninfo(**arguments), autocommit=True, prepare_threshold=None)
        except psycopg.Error as error:
            first_line = str(error).partition("\n")[0]
            reason = " ".join(first_line.split()).rstrip(".")
            message = f"Cannot connect to the database {url.database}: {reason}."
            if "password" in reason:  # libpq gives no SQLSTATE for a failed connection
                message += " Give the password in GRMS_DB_PASSWORD, ~/.pgpass or the URL in luigi.cfg."
            if "certificate" in reason:
                message += " Name the authority's certificate in the URL: sslrootcert=PATH."
            raise DatabaseError(message) from None

    def open_session(self) -> PublishSession:
        connection = self.connect()  # first, because it explains a missing psycopg
        from grms_luigi.databases.postgres.connection import PinnedConnection
        from grms_luigi.databases.postgres.session import PostgresSession

        return PostgresSession(PinnedConnection(connection, _format_search_path_statement(self.url.options)))

    @contextmanager
    def open_read_cursor(self) -> Iterator[Any]:
        connection = self.connect()
        import psycopg
        from psycopg.adapt import Loader
        from psycopg.types.string import TextLoader

        from grms_luigi.databases.postgres.connection import format_error

        class DecimalLoader(Loader):
            def load(self, data: Any) -> str:
                return strip_zero_fraction(str(data, "ascii"))

        for type_info in psycopg.postgres.types:
            if type_info.name not in ("bytea", "bool"):  # the rest stay the server's own text
                loader = DecimalLoader if type_info.name == "numeric" else TextLoader
                connection.adapters.register_loader(type_info.oid, loader)
        try:
            with closing(connection):
                connection.execute(f"BEGIN READ ONLY; {_format_search_path_statement(self.url.options)}".encode())
                # Plan for all the rows, and start each scan at the same row.
                for setting in ("cursor_tuple_fraction = 1", "synchronize_seqscans = off", "DateStyle = ISO"):
                    connection.execute(f"SET LOCAL {setting}".encode())
                with connection.cursor("grms") as cursor:
                    yield cursor
        except psycopg.Error as error:
            raise DatabaseError(f"The query failed on {self.url.database}: {format_error(error)}") from None


def _format_search_path_statement(url_options: dict[str, str]) -> str:
    """Return SQL that sets a transaction's search_path, since a pool drops startup options and shares its sessions."""
    startup_paths = _SEARCH_PATH_OPTION.findall(url_options.get("options", os.environ.get("PGOPTIONS", "")))
    if jdbc_path := url_options.get("currentSchema"):  # JDBC folds an unquoted name, so that spelling comes first
        search_path = f"{jdbc_path}, {quote_identifiers(jdbc_path)}"
    elif schema := url_options.get("schema"):
        is_sql_list = schema.startswith('"') or "," in schema
        search_path = schema if is_sql_list else quote_identifiers(schema)
    elif startup_paths:
        search_path = re.sub(r"\\(.)", r"\1", startup_paths[-1])
    else:
        return "SET LOCAL search_path TO DEFAULT"
    return f"SELECT set_config('search_path', {quote_literal(search_path)}, true)"


def _translate_options(url: DatabaseUrl) -> dict[str, str]:
    """Return the URL's options for libpq: without JDBC's and Prisma's for the schema, and with `ssl` as `sslmode`."""
    options = {name: value for name, value in url.options.items() if name not in ("currentSchema", "schema")}
    if "sslpassword" in options:
        raise SettingError("Put sslpassword in a PostgreSQL service file. In the URL it would be logged.")
    if options.pop("ssl", "false").lower() != "false" or _EMPTY_SSL_OPTION.search(url.text):
        options.setdefault("sslmode", "verify-full")
    return options
