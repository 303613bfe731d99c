"""Point PostgreSQL's views at a table's successor."""

from typing import NamedTuple

from grms_luigi.databases.postgres.access_control import AccessControl, read_access_control, set_access_control
from grms_luigi.databases.postgres.catalog import format_oid, format_relation_oid
from grms_luigi.databases.publish_session import LockUnavailableError, PublishSession
from grms_luigi.errors import DatabaseError

# Selects the statements that restore a view's defaults, triggers and rules, and then its comments and theirs.
_RESTORE_STATEMENTS_QUERY = """
WITH part (catalog, id, definition) AS (
    SELECT tableoid, oid, pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = {oid}
    UNION ALL SELECT tableoid, oid, pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = {oid} AND rulename <> '_RETURN'
    UNION ALL SELECT d.tableoid, d.oid,
        format('ALTER VIEW %s ALTER %I SET DEFAULT %s', adrelid::regclass, attname, pg_get_expr(adbin, adrelid))
    FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE adrelid = {oid}
    UNION ALL SELECT 'pg_class'::regclass, {oid}, NULL
)
SELECT definition, 1 FROM part WHERE definition IS NOT NULL
UNION ALL SELECT format('COMMENT ON %s %s IS %L', replace(type, 'view column', 'column'), identity, description), 2
FROM part JOIN pg_description ON (classoid, objoid) = (catalog, id), pg_identify_object(classoid, objoid, objsubid)
ORDER BY 2
"""


class View(NamedTuple):
    sql_name: str
    definition: str  # what follows the name in CREATE VIEW


class ViewProperties(NamedTuple):
    """What DROP VIEW discards, and CREATE OR REPLACE VIEW keeps."""

    access_control: AccessControl
    restore_statements: list[str]


def read_views(session: PublishSession, table_names: list[str], max_depth: int) -> list[View]:
    """Return the views that read `table_names` through at most `max_depth` levels, each after those that it reads."""
    rows = session.execute(
        "WITH RECURSIVE reader (id, depth) AS ("
        f"SELECT unnest(ARRAY[{', '.join(map(format_oid, table_names))}]::oid[]), 0 UNION SELECT c.oid, depth + 1 "
        "FROM pg_depend d JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid "
        "AND d.refclassid = 'pg_class'::regclass AND r.ev_class <> d.refobjid JOIN pg_class c ON c.oid = r.ev_class "
        f"JOIN reader ON id = d.refobjid WHERE c.relkind = 'v' AND depth < {max_depth}) "
        "SELECT id::regclass::text, COALESCE('WITH (' || array_to_string(reloptions, ', ') || ')', '') "
        "|| ' AS ' || pg_get_viewdef(id) "
        "FROM (SELECT id, MAX(depth) AS depth FROM reader GROUP BY id) deepest JOIN pg_class ON oid = id "
        "WHERE depth > 0 ORDER BY depth, id"
    )
    return [View(*row) for row in rows]


def drop_view(session: PublishSession, view: View) -> ViewProperties:
    rows = session.execute(_RESTORE_STATEMENTS_QUERY.format(oid=format_relation_oid(view.sql_name)))
    properties = ViewProperties(read_access_control(session, view.sql_name), [statement for statement, _ in rows])
    session.execute(f"DROP VIEW {view.sql_name}")
    return properties


def restore_properties(session: PublishSession, view: View, properties: ViewProperties) -> None:
    for statement in properties.restore_statements:
        session.execute(statement)
    set_access_control(session, view.sql_name, properties.access_control)


def define_view(session: PublishSession, view: View) -> None:
    try:
        session.execute(f"CREATE OR REPLACE VIEW {view.sql_name} {view.definition}")
    except LockUnavailableError:
        raise
    except DatabaseError as error:
        raise DatabaseError(
            f"The view {view.sql_name} cannot read the new table, so the live table is unchanged. {error}"
        ) from None
