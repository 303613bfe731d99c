"""Run throwaway database servers, and provide fixtures that return the URL of a new database."""

import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import tempfile
import time
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pymysql
import pytest

from grms_luigi.databases.registry import create_backend
from grms_luigi.databases.sql import quote_identifiers
from support.requirements import require_dependency

GALERA_LIBRARY = "/usr/lib/galera/libgalera_smm.so"
STARTUP_TIMEOUT_SECONDS = 120


def find_server_program(kind):
    if kind == "postgres":
        debian_programs = map(str, Path("/usr/lib/postgresql").glob("*/bin/postgres"))
        return shutil.which("postgres") or max(debian_programs, default=None)
    if kind == "mysql":
        return shutil.which(os.environ.get("GRMS_TEST_MYSQLD", ""))
    program_name = "pgbouncer" if kind == "pgbouncer" else "mariadbd"
    return shutil.which(program_name) or shutil.which(program_name, path="/usr/sbin")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def generate_name(prefix):
    return prefix + uuid.uuid4().hex[:8]


class Server:
    """MariaDB or MySQL on a free port of 127.0.0.1, whose root has no password."""

    scheme = "mysql"
    system_database = "mysql"
    database_options = "CHARACTER SET utf8mb4"
    kill_signal = signal.SIGKILL

    def __init__(self, kind, directory, options):
        self.kind = kind
        self.directory = Path(directory)
        self.port = find_free_port()
        self.system_user = None
        self.command = [*self.install(), *options]

    def install(self):
        """Create the data directory, and return the command that starts the server."""
        program = find_server_program(self.kind)
        arguments = ["--no-defaults", f"--datadir={self.directory}/data", f"--tmpdir={self.directory}"]
        if os.geteuid() == 0:
            arguments.append("--user=root")
        listen_arguments = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.directory}/sock"]
        if self.kind == "mysql":
            command = [program, *arguments, "--initialize-insecure"]
            listen_arguments.append("--mysqlx=OFF")
        else:
            command = ["mariadb-install-db", *arguments, "--auth-root-authentication-method=normal", "--skip-test-db"]
        subprocess.run(command, check=True, capture_output=True)
        return [program, *arguments, *listen_arguments]

    def start(self):
        log_path = self.directory / "log"
        with log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, cwd=self.directory, user=self.system_user
            )
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                execute_sql(self.build_url(self.system_database), "SELECT 1")
                return
            except pymysql.OperationalError, psycopg.OperationalError:
                time.sleep(0.1)
        self.kill()
        raise RuntimeError(f"{self.kind} did not start:\n{log_path.read_text()}")

    def kill(self):
        self.process.send_signal(self.kill_signal)
        self.process.wait()

    def build_url(self, database):
        return f"{self.scheme}://root@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        name = generate_name("shop")
        execute_sql(self.build_url(self.system_database), f"CREATE DATABASE {name} {self.database_options}")
        return self.build_url(name)


class PostgresServer(Server):
    """PostgreSQL, where root needs no password and every other account does."""

    scheme = "postgresql"
    system_database = "postgres"
    database_options = ""
    kill_signal = signal.SIGQUIT  # as abrupt as SIGKILL, but it also ends the server's child processes

    def install(self):
        if os.geteuid() == 0:  # it refuses to run as root
            self.system_user = "nobody"
            shutil.chown(self.directory, self.system_user)
        program = Path(find_server_program(self.kind)).resolve()
        data = self.directory / "data"
        command = [program.with_name("initdb"), data, "--username=root", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run(command, check=True, capture_output=True, cwd=self.directory, user=self.system_user)
        (data / "pg_hba.conf").write_text("host all root 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n")
        return [program, "-D", data, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]


class PgBouncer(Server):
    """A pool of one connection, in transaction mode, to the database at `url`."""

    scheme = "postgresql"

    def __init__(self, directory, url):
        self.upstream_url = create_backend(url).url
        self.system_database = self.upstream_url.database
        super().__init__("pgbouncer", directory, ())

    def install(self):
        if os.geteuid() == 0:  # it refuses to run as root
            self.system_user = "nobody"
            shutil.chown(self.directory, self.system_user)
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.upstream_url.port} user=root\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 1\nignore_startup_parameters = options\n"
        )
        return [find_server_program(self.kind), "pgbouncer.ini"]


class BacktickCursor(psycopg.Cursor):
    def execute(self, statement, *arguments, **options):
        standard_sql = re.sub("`((?:[^`]|``)*)`", lambda name: quote_identifiers(name[1].replace("``", "`")), statement)
        return super().execute(standard_sql, *arguments, **options)


@contextmanager
def run_server(kind, *options):
    server_class = PostgresServer if kind == "postgres" else Server
    with tempfile.TemporaryDirectory(prefix="grms-") as directory:  # a socket's path must be short
        server = server_class(kind, directory, options)
        server.start()
        try:
            yield server
        finally:
            server.kill()


def get_backend_name(url):
    return create_backend(url).name


def is_mysql(url):
    return get_backend_name(url) == "mysql"


def is_postgres(url):
    return get_backend_name(url) == "postgresql"


def open_connection(url):
    """Connect as an administrator, with autocommit on. Names may be quoted with backticks on every database."""
    backend = create_backend(url)
    if backend.name == "sqlite":
        return sqlite3.connect(backend.file_path, isolation_level=None, check_same_thread=False)
    arguments = {"host": backend.url.host, "port": backend.url.port, "user": "root", "autocommit": True}
    if backend.name == "postgresql":
        return psycopg.connect(**arguments, dbname=backend.url.database, cursor_factory=BacktickCursor)
    return pymysql.connect(**arguments, database=backend.url.database, ssl_disabled=True)


def execute_sql(url, *statements):
    """Run the statements, and return the last one's rows."""
    with closing(open_connection(url)) as connection:
        cursor = connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        return list(cursor.fetchall()) if cursor.description else []


def read_table_rows(db="sqlite:///grms.db", table="results"):
    return execute_sql(db, f"SELECT uid, gid, exp FROM {table} ORDER BY uid, pos")


def read_sorted_rows(url, table="results", columns="*"):
    return sorted(execute_sql(url, f"SELECT {columns} FROM `{table.replace('`', '``')}`"))


def list_tables(url):
    statements = {
        "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table'",
        "mysql": "SHOW TABLES",
        "postgresql": "SELECT tablename FROM pg_tables WHERE schemaname = 'public'",
    }
    return sorted(name for (name,) in execute_sql(url, statements[get_backend_name(url)]))


def create_user(url, privileges="ALL", password="", scope="*"):
    """Create an account with `privileges` on `scope`, and return its URL without the password."""
    name = generate_name("user")
    create_statement = f"CREATE USER {name} IDENTIFIED BY '{password}'"
    if is_postgres(url):
        create_statement = f"CREATE USER {name} PASSWORD '{password}'"
        scope = "SCHEMA public" if scope == "*" else scope
    execute_sql(url, create_statement, f"GRANT {privileges} ON {scope} TO {name}")
    return url.replace("//root@", f"//{name}@")


def _run_session_server(kind, description, *options):
    require_dependency(find_server_program(kind), description)
    speed_options = ["--innodb-flush-log-at-trx-commit=2", "--sync-binlog=0", "--performance-schema=OFF"]
    if kind == "postgres":
        speed_options = ["--fsync=off"]
    with run_server(kind, *speed_options, *options) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server():
    yield from _run_session_server("mariadb", "MariaDB (mariadbd on PATH)")


@pytest.fixture(scope="session")
def mysql_server():
    yield from _run_session_server("mysql", "MySQL (the path of mysqld in GRMS_TEST_MYSQLD)")


@pytest.fixture(scope="session")
def postgres_server():
    yield from _run_session_server("postgres", "PostgreSQL (postgres on PATH, or Debian's package)")


@pytest.fixture(scope="session")
def galera_server():
    """Run a cluster of one node, with every port on 127.0.0.1."""
    require_dependency(os.path.exists(GALERA_LIBRARY), "Galera (Debian's galera-4)")
    yield from _run_session_server(
        "mariadb",
        "MariaDB (mariadbd on PATH)",
        *("--wsrep-on=ON", f"--wsrep-provider={GALERA_LIBRARY}", "--wsrep-cluster-address=gcomm://"),
        *("--binlog-format=ROW", "--innodb-autoinc-lock-mode=2", "--wsrep-node-address=127.0.0.1"),
        f"--wsrep-provider-options=gmcast.listen_addr=tcp://127.0.0.1:{find_free_port()};gcache.size=16M",
    )


@pytest.fixture
def postgres(postgres_server):
    return postgres_server.create_database()


@pytest.fixture
def pgbouncer(postgres):
    """Return the URL of a pool in front of the database `postgres`."""
    require_dependency(find_server_program("pgbouncer"), "PgBouncer (pgbouncer on PATH)")
    with tempfile.TemporaryDirectory(prefix="grms-") as directory:
        pool = PgBouncer(directory, postgres)
        pool.start()
        yield pool.build_url(pool.system_database)
        pool.kill()


@pytest.fixture
def mariadb(mariadb_server):
    return mariadb_server.create_database()


@pytest.fixture
def mysql(mysql_server):
    return mysql_server.create_database()


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path}/shop.db"


@pytest.fixture(params=["sqlite", "mariadb", "mysql", "postgres"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["mariadb", "mysql"])
def server(request):
    """Return MariaDB and MySQL in turn. A test that kills the server must start it again."""
    return request.getfixturevalue(f"{request.param}_server")
