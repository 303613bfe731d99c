"""Check MySQL's passwords, TLS, option files and privileges, and its Luigi target."""

import pickle
import traceback
from contextlib import closing

import pytest

from grms_luigi.compat.contrib import mysqldb
from grms_luigi.databases.mysql import MySqlBackend
from grms_luigi.databases.mysql.errors import REQUIRED_PRIVILEGES
from grms_luigi.databases.url import extract_password
from grms_luigi.errors import DatabaseError, SettingError
from grms_luigi.publishing.table_destination import roll_back_table
from support.databases import create_user, execute_sql, list_tables, read_sorted_rows
from support.results import (
    CREATE_CLASSIC_TABLE,
    ROWS_A,
    ROWS_B,
    assert_publish_rejected,
    build_destination,
    build_rows,
    publish_rows,
)

PASSWORD = "pä#ß 密@:/x"
PRIVILEGES = REQUIRED_PRIVILEGES.split(", ")
FILES_REQUIRING_TLS = [
    {".my.cnf": "[client]\nloose-ssl-mode = REQUIRED"},
    {".my.cnf": "[client]\nloose_ssl"},
    {".my.cnf": "[client]\nenable-ssl"},
    {".my.cnf": "[client]\nssl-cipher = HIGH"},
    {".my.cnf": "[client-mariadb]\nssl"},
    {".my.cnf": "[client-server]\nssl = 1"},
    {".my.cnf": "[mysql]\nssl-verify-server-cert"},
    {".my.cnf": "[client]\nssl\n[mysql]\nskip-ssl"},
    {".my.cnf": "!include ~/tls.cnf", "tls.cnf": "!include .my.cnf\n[client]\nssl"},
    {".my.cnf": "[client]\n!include other.cnf\nssl", "other.cnf": "[mysqldump]\nquick"},
    {".my.cnf": "!includedir conf.d", "conf.d/tls.cnf": "[client]\nssl-mode=required"},
    {"server/my.cnf": "[client]\nssl"},
]


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def url_without_tls(mariadb_server):
    url = mariadb_server.build_url("mysql")
    if fetch_cipher(url):
        pytest.skip("this MariaDB offers TLS by default")
    return url


def fetch_value(url, statement):
    with closing(MySqlBackend(url).connect()) as connection, connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[-1]


def fetch_cipher(url):
    return fetch_value(url, "SHOW STATUS LIKE 'Ssl_cipher'")


def test_connect_uses_each_password_source(server, tmp_path, monkeypatch):
    url = create_user(server.create_database(), password=PASSWORD)
    file_text = (
        f'!includedir /nowhere\n[client]\nsocket=/nowhere\npassword = "{PASSWORD}" # mine\n[mysqldump]\npassword=no'
    )
    for file_name, query_string in (("shop.cnf", "?option-file=shop.cnf"), (".my.cnf", "")):
        (tmp_path / file_name).write_text(file_text)
        assert fetch_value(url + query_string, "SELECT 1") == 1

    wrong_password = "wrong" + PASSWORD
    monkeypatch.setenv("GRMS_DB_PASSWORD", wrong_password)
    with pytest.raises(DatabaseError, match=r"Access denied.*GRMS_DB_PASSWORD") as raised:
        build_destination(url, ROWS_A).check_writable()
    assert wrong_password not in "".join(traceback.format_exception(raised.value))

    public_url = extract_password(url.replace("@", f":{PASSWORD}@"))
    target = MySqlBackend(public_url).create_target(publish_rows(public_url, ROWS_A))
    assert PASSWORD.encode() not in pickle.dumps(target) + repr(vars(target)).encode()


@pytest.mark.parametrize(
    "options", ["useSSL=true", "requireSSL=true&useSSL=false", "sslMode=REQUIRED", "ssl-mode=trust"]
)
def test_connect_uses_tls_when_required(mysql, options):
    assert fetch_cipher(f"{mysql}?{options}")


def test_connect_rejects_server_without_required_tls(url_without_tls):
    with pytest.raises(DatabaseError, match="SSL is required"):
        MySqlBackend(url_without_tls + "?useSSL=true").connect()


def test_connect_verifies_certificate_when_required(mysql, mysql_server):
    authority_option = f"ssl-ca={mysql_server.directory}/data/ca.pem"
    assert fetch_cipher(f"{mysql}?{authority_option}")
    assert not fetch_cipher(f"{mysql}?useSSL=false")
    for options in ("verifyServerCertificate=true", f"{authority_option}&sslMode=VERIFY_IDENTITY"):
        with pytest.raises(DatabaseError, match="certificate"):
            MySqlBackend(f"{mysql}?{options}").connect()


@pytest.mark.parametrize("files", FILES_REQUIRING_TLS, ids=lambda files: " ".join(" ".join(files.values()).split()))
def test_url_cannot_disable_tls_required_by_option_file(url_without_tls, tmp_path, monkeypatch, files):
    monkeypatch.setenv("MYSQL_HOME", str(tmp_path / "server"))
    for file_name, text in files.items():
        (tmp_path / file_name).parent.mkdir(exist_ok=True)
        (tmp_path / file_name).write_text(text)
    for query_string in ("", "?useSSL=false", "?ssl-mode=disabled"):
        with pytest.raises(DatabaseError, match="SSL is required"):
            MySqlBackend(url_without_tls + query_string).connect()


def test_option_file_follows_client_rules(mysql, mysql_server, tmp_path):
    option_file = tmp_path / ".my.cnf"
    option_file.write_text(f"[client-mariadb]\nloose-ssl-ca={mysql_server.directory}/data/ca.pem\ntls-version=TLSv1.3")
    assert fetch_cipher(mysql)
    option_file.write_text("[mysqld]\nssl\n[client]\nssl\nskip-ssl")
    assert not fetch_cipher(mysql)


@pytest.mark.parametrize(
    ("text", "message"),
    [("[client]\nssl-fp=00:11", "unsupported TLS option sslfp"), ("!include missing.cnf", "Cannot read")],
)
def test_connect_rejects_invalid_option_file(mysql, tmp_path, text, message):
    (tmp_path / ".my.cnf").write_text(text)
    with pytest.raises(SettingError, match=message):
        MySqlBackend(mysql).connect()


@pytest.mark.parametrize("missing_privilege", PRIVILEGES)
def test_check_privileges_detects_missing_privilege(server, missing_privilege):
    admin_url = server.create_database()
    url = create_user(admin_url, ", ".join(name for name in PRIVILEGES if name != missing_privilege))
    with pytest.raises(DatabaseError, match=f"denied.*needs the privileges {REQUIRED_PRIVILEGES}"):
        build_destination(url, ROWS_A).check_writable()
    assert list_tables(admin_url) == []


def test_publish_keeps_grants_with_documented_privileges(server, monkeypatch):
    monkeypatch.setattr("grms_luigi.publishing.loader.ROWS_PER_CHUNK", 100)
    admin_url = server.create_database()
    url = create_user(admin_url, REQUIRED_PRIVILEGES)
    publish_rows(url, ROWS_A)
    website_url = create_user(admin_url, "SELECT", scope="results")
    execute_sql(admin_url, f"ALTER USER {MySqlBackend(url).url.options['user']} WITH MAX_USER_CONNECTIONS 2")
    publish_rows(url, build_rows(200))
    assert fetch_value(website_url, "SELECT COUNT(*) FROM results") == 400
    roll_back_table(url, "results")
    assert fetch_value(website_url, "SELECT COUNT(*) FROM results") == len(ROWS_A)


def test_grant_on_live_table_exposes_no_helper_table(server):
    admin_url = server.create_database()
    publish_rows(admin_url, ROWS_A)
    website_url = create_user(admin_url, "SELECT", scope="results")
    publish_rows(admin_url, ROWS_B)
    visible_tables = "SELECT GROUP_CONCAT(table_name) FROM information_schema.tables WHERE table_schema = DATABASE()"
    assert fetch_value(website_url, visible_tables) == "results"


@pytest.mark.parametrize("other_id", ["AB", "ab "])
def test_publish_rejects_ids_that_table_without_index_would_merge(mariadb, other_id):
    execute_sql(mariadb, CREATE_CLASSIC_TABLE)
    assert_publish_rejected(mariadb, sorted([("ab", "g", 1, 1), (other_id, "h", 1, 1)]), DatabaseError, "as equal")


def test_check_rejects_foreign_key_from_hidden_database(server):
    admin_url = server.create_database()
    url = create_user(admin_url, REQUIRED_PRIVILEGES)
    execute_sql(admin_url, f"{CREATE_CLASSIC_TABLE[:-1]}, UNIQUE (uid, gid))")
    expected_definition = execute_sql(admin_url, "SHOW CREATE TABLE results")
    publish_rows(url, ROWS_A)
    assert execute_sql(admin_url, "SHOW CREATE TABLE results") == expected_definition
    foreign_key = f"FOREIGN KEY (uid, gid) REFERENCES {MySqlBackend(url).url.database}.results (uid, gid)"
    execute_sql(server.create_database(), f"CREATE TABLE clicks (uid varchar(20), gid varchar(20), {foreign_key})")
    with pytest.raises(DatabaseError, match="foreign key"):
        build_destination(url, ROWS_B).check_writable()


def test_check_privileges_accepts_role_and_database_pattern(server):
    admin_url = server.create_database()
    url = create_user(admin_url, "USAGE")
    parsed_url = MySqlBackend(url).url
    user = parsed_url.options["user"]
    role = "role" + parsed_url.database
    execute_sql(
        admin_url,
        f"CREATE ROLE {role}",
        f"GRANT {REQUIRED_PRIVILEGES} ON `{parsed_url.database[:-2]}%`.* TO {role}",
        f"GRANT {role} TO {user}",
        f"SET DEFAULT ROLE {role} {'TO' if server.kind == 'mysql' else 'FOR'} {user}",
    )
    assert publish_rows(url, ROWS_A).exists()


def test_delete_rows_reports_missing_privilege(mariadb):
    url = create_user(mariadb, REQUIRED_PRIVILEGES)
    publish_rows(url, ROWS_A)
    with MySqlBackend(url).open_session() as session, pytest.raises(DatabaseError, match="needs the privilege DELETE"):
        session.delete_rows("results", "uid", ["u000001"])


def test_target_implements_luigi_mysql_target(server):
    url = server.create_database()
    target = MySqlBackend(url).create_target(build_destination(url, ROWS_A))
    assert isinstance(target, mysqldb.MySqlTarget)
    target.create_marker_table()
    assert list_tables(url) == [target.marker_table]
    assert not target.exists()
    with closing(target.connect()) as connection:
        connection.cursor().execute(CREATE_CLASSIC_TABLE)
        connection.cursor().execute("INSERT INTO results VALUES ('u', 'g', 1)")
        target.touch(connection)
        assert target.exists(connection)
    assert read_sorted_rows(url) == [("u", "g", 1)]
    publish_rows(url, ROWS_B)
    assert not target.exists()


def test_stream_query_returns_bits_as_numbers(server):
    url = server.create_database()
    execute_sql(
        url,
        "CREATE TABLE goods (active BIT(1), visible BIT(1), mask BIT(8))",
        "INSERT INTO goods VALUES (1, 1, 49), (0, NULL, NULL)",
    )
    query = "SELECT active, mask, COALESCE(visible, active), IF(active, mask, mask) FROM goods"
    [batch] = MySqlBackend(url).stream_query(query)
    assert list(batch.rows) == [("1", "49", "1", "49"), ("0", None, "0", None)]
