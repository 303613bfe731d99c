"""Parse URLs, select a backend, and import only what scheduling needs."""

import subprocess
import sys
import traceback

import pytest

from grms_luigi.databases.registry import create_backend, get_database_file
from grms_luigi.databases.url import DatabaseUrl
from grms_luigi.errors import SettingError
from support.databases import is_mysql
from support.results import ROWS_A, build_destination, publish_rows

JDBC_URL = "jdbc:mariadb://[::1]:3307/my%20shop?user=me&useUnicode=true&characterEncoding=UTF-8&serverTimezone=GMT+8"
SCHEDULING_SCRIPT = """
import sys
from grms_luigi.publishing.file_destination import FileDestination
from grms_luigi.publishing.table_destination import TableDestination
from grms_luigi.publishing.table_spec import ITEM, RANK, SCORE, USER_KEY, TableSpec

_, url, fingerprint = sys.argv
assert not {"sqlite3", "pymysql", "psycopg"} & set(sys.modules)
table_spec = TableSpec("", (USER_KEY, ITEM, SCORE, RANK))
table = TableDestination(url, "results", table_spec, fingerprint)
table.check_writable()
assert table.create_target().exists()
file = FileDestination("lists.parquet", table_spec, "f", "work")
file.check_writable()
file.exists()
print(*sorted({"numpy", "polars", "pymysql"} & set(sys.modules)))
"""


def test_get_database_file_returns_absolute_path(tmp_path):
    assert get_database_file("sqlite:///grms.db") == str(tmp_path / "grms.db")
    assert get_database_file("jdbc:sqlite:////srv/a b.db") == "/srv/a b.db"
    assert get_database_file(JDBC_URL) is None


def test_create_backend_parses_jdbc_url():
    backend = create_backend(JDBC_URL)
    assert backend.name == "mysql"
    assert backend.url == DatabaseUrl(JDBC_URL, "my shop", "::1", 3307, {"user": "me"})
    target = backend.create_target(build_destination(JDBC_URL, ROWS_A))
    assert (target.host, target.port, target.user, target.database) == ("::1", 3307, "me", "my shop")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sqlite://x.db", "names a file"),
        ("mysql://me@127.0.0.1", "must have the form"),
        ("mysql://127.0.0.1:secret/d", "must have the form"),
        ("mysql://127.0.0.1/d?keyStore=secret", "unsupported option keyStore"),
        ("oracle://127.0.0.1/secret", "must have the form sqlite:.*, mysql:.* or postgresql:"),
    ],
)
def test_create_backend_rejects_invalid_url_without_repeating_it(url, message):
    with pytest.raises(SettingError, match=message) as raised:
        create_backend(url)
    assert "secret" not in "".join(traceback.format_exception(raised.value))


def test_scheduling_imports_no_heavy_module(database):
    fingerprint = publish_rows(database, ROWS_A).fingerprint
    command = [sys.executable, "-c", SCHEDULING_SCRIPT, database, fingerprint]
    imported_modules = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert imported_modules == (["pymysql"] if is_mysql(database) else [])
