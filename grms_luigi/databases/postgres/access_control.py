"""Move PostgreSQL's grants to a table's successor, and keep helper tables no more readable than the live table."""

from typing import NamedTuple

from grms_luigi.databases.postgres.catalog import format_oid, format_relation_oid, generate_temporary_name
from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.sql import quote_identifiers, quote_literal


class Grant(NamedTuple):
    privilege: str  # with its column, if it has one
    grantee: str
    is_grantable: bool


class AccessControl(NamedTuple):
    """The owner and grants of a table or view. Role names are quoted for SQL."""

    owner: str
    grants: frozenset[Grant]


def read_access_control(session: PublishSession, sql_name: str) -> AccessControl:
    oid = format_relation_oid(sql_name)
    grant_rows = session.execute(
        "SELECT privilege_type || part, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, "
        "is_grantable FROM (SELECT '' AS part, COALESCE(relacl, acldefault('r', relowner)) AS acl FROM pg_class "
        f"WHERE oid = {oid} UNION ALL SELECT ' (' || quote_ident(attname) || ')', attacl FROM pg_attribute "
        f"WHERE attrelid = {oid} AND NOT attisdropped) lists, aclexplode(acl)"
    )
    owner = session.fetch_value(f"SELECT relowner::regrole::text FROM pg_class WHERE oid = {oid}")
    return AccessControl(owner, frozenset(Grant(*row) for row in grant_rows))


def set_access_control(session: PublishSession, sql_name: str, access_control: AccessControl) -> None:
    current = read_access_control(session, sql_name)
    if current == access_control:
        return
    for grantee in {grant.grantee for grant in current.grants}:
        session.execute(f"REVOKE ALL ON {sql_name} FROM {grantee} CASCADE")
    session.execute(f"ALTER TABLE {sql_name} OWNER TO {access_control.owner}")
    for grant in access_control.grants:
        grant_option = " WITH GRANT OPTION" if grant.is_grantable else ""
        session.execute(f"GRANT {grant.privilege} ON {sql_name} TO {grant.grantee}{grant_option}")


def read_default_access_control(session: PublishSession) -> AccessControl:
    """Return what a new table gets from the account's default privileges."""
    probe_name = generate_temporary_name()
    session.execute(f"CREATE TABLE {probe_name} ()")
    access_control = read_access_control(session, probe_name)
    session.drop_table(probe_name)
    return access_control


def restrict_access(session: PublishSession, table_name: str, live_name: str, *, keeps_readers: bool = False) -> None:
    """Revoke every grant but the owner's. With `keeps_readers`, roles that may read all of `live_name` keep theirs.

    Row security is enabled if `live_name` has it, because the role pg_read_all_data needs no grant.
    """
    table = quote_identifiers(table_name)
    live_oid = format_oid(live_name)
    access_control = read_access_control(session, table)
    for grantee in {grant.grantee for grant in access_control.grants} - {access_control.owner}:
        role = "'public'" if grantee == "PUBLIC" else f"{quote_literal(grantee)}::regrole::oid"
        if not (keeps_readers and session.fetch_value(f"SELECT has_table_privilege({role}, {live_oid}, 'SELECT')")):
            session.execute(f"REVOKE ALL ON {table} FROM {grantee} CASCADE")
    if session.fetch_value(f"SELECT relrowsecurity FROM pg_class WHERE oid = {live_oid}"):
        session.execute(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
