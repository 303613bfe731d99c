"""Swap PostgreSQL tables, and give the successor what belongs to a table and not to its name.

A rename alone would take the indexes, views and grants along to the backup. So the successor gets the same indexes and
grants, and the views are redefined. A table with a dependent that cannot be carried over, such as another account's
view, is not renamed: its rows are replaced instead.
"""

from typing import NamedTuple

from grms_luigi.databases.postgres.access_control import (
    read_access_control,
    read_default_access_control,
    restrict_access,
    set_access_control,
)
from grms_luigi.databases.postgres.catalog import format_oid, generate_temporary_name, has_table
from grms_luigi.databases.postgres.views import define_view, drop_view, read_views, restore_properties
from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.sql import STANDARD_COLUMNS, Rename, compute_stable_hash, quote_identifiers
from grms_luigi.errors import DatabaseError

MAX_VIEW_DEPTH = 50
# Whether this account can recreate the relation `c`.
_IS_REPLACEABLE = (
    "pg_has_role(c.relowner, 'USAGE') AND has_schema_privilege(c.relnamespace, 'CREATE') AND c.relpersistence = 'p'"
)


class Index(NamedTuple):
    name: str
    constraint: str | None  # such as "PRIMARY KEY (uid, pos)"
    is_unique: bool
    method: str  # such as " USING btree (gid)"

    def compute_standby_name(self, table_oid: int) -> str:
        """Return the index's name on a table that is not live, since index names are unique in a schema."""
        index_fields = [self.name, self.constraint, self.is_unique, self.method]
        return "grms_" + compute_stable_hash((table_oid, index_fields))[:20]


def _read_indexes(session: PublishSession, table_name: str) -> list[Index]:
    rows = session.execute(
        "SELECT relname, pg_get_constraintdef(c.oid), indisunique, substring(pg_get_indexdef(indexrelid), ' USING .*') "
        "FROM pg_index JOIN pg_class i ON i.oid = indexrelid "
        "LEFT JOIN pg_constraint c ON conindid = indexrelid AND conrelid = indrelid "
        f"WHERE indrelid = {format_oid(table_name)} AND indisvalid ORDER BY relname"
    )
    return [Index(*row) for row in rows]


def copy_indexes(session: PublishSession, source_name: str, target_name: str) -> None:
    """Leave `target_name` with exactly the indexes of `source_name`, under their standby names."""
    target = quote_identifiers(target_name)
    target_oid = session.fetch_value(f"SELECT {format_oid(target_name)}")
    missing_indexes = {index.compute_standby_name(target_oid): index for index in _read_indexes(session, source_name)}
    for index in _read_indexes(session, target_name):
        if index.name in missing_indexes:
            del missing_indexes[index.name]
        elif index.constraint:
            session.execute(f"ALTER TABLE {target} DROP CONSTRAINT {quote_identifiers(index.name)}")
        else:
            session.execute(f"DROP INDEX {quote_identifiers(index.name)}")
    for name, index in missing_indexes.items():
        if index.constraint:
            session.execute(f"ALTER TABLE {target} ADD CONSTRAINT {quote_identifiers(name)} {index.constraint}")
        else:
            index_type = "UNIQUE INDEX" if index.is_unique else "INDEX"
            session.execute(f"CREATE {index_type} {quote_identifiers(name)} ON {target}{index.method}")


def prepare_swap(
    session: PublishSession, live_names: list[str], renames: list[Rename]
) -> tuple[list[str], dict[str, str]]:
    """Do the slow part of a swap, which blocks no reader, and return the arguments of `rename_tables`."""
    sources: dict[str, str] = {}
    for old_name, new_name in renames:
        sources[new_name] = sources.pop(old_name, old_name)
    replaced_names = [name for name in live_names if sources.get(name, name) != name and has_table(session, name)]
    for live_name in live_names:
        if live_name in sources and not has_table(session, live_name):  # its successor may be a backup, with no grants
            set_access_control(session, quote_identifiers(sources[live_name]), read_default_access_control(session))
    for live_name in replaced_names:
        successor_name = sources[live_name]
        if _can_rename(session, live_name):
            copy_indexes(session, live_name, successor_name)
        else:
            _exchange_rows(session, live_name, successor_name)
            exchanged_names = {live_name: successor_name, successor_name: live_name}
            sources = {name: exchanged_names.get(source, source) for name, source in sources.items()}
    sources = {name: source for name, source in sources.items() if name != source}
    return [name for name in replaced_names if name in sources], sources


def _can_rename(session: PublishSession, table_name: str) -> bool:
    """Return whether this account owns the table and its views, and only indexes, checks and defaults depend on it."""
    is_plain = session.fetch_value(
        f"SELECT {_IS_REPLACEABLE} AND has_schema_privilege(relowner, relnamespace, 'CREATE') AND NOT relrowsecurity "
        "AND reloptions IS NULL AND reltablespace = 0 AND relreplident = 'd' "
        f"FROM pg_class c WHERE oid = {format_oid(table_name)}"
    )
    return is_plain and not session.execute(
        "SELECT 1 FROM pg_class t JOIN pg_depend d ON d.deptype <> 'i' AND (d.refclassid, d.refobjid) IN "
        "(('pg_class'::regclass, t.oid), ('pg_type'::regclass, t.reltype)) "
        f"WHERE t.oid = {format_oid(table_name)} AND (d.classid, d.objid) NOT IN ("
        "SELECT 'pg_class'::regclass, indexrelid FROM pg_index WHERE indrelid = t.oid "
        "UNION ALL SELECT 'pg_constraint'::regclass, oid FROM pg_constraint WHERE conrelid = t.oid "
        "UNION ALL SELECT 'pg_attrdef'::regclass, oid FROM pg_attrdef WHERE adrelid = t.oid "
        "UNION ALL SELECT 'pg_rewrite'::regclass, r.oid FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class "
        f"WHERE c.relkind = 'v' AND r.rulename = '_RETURN' AND {_IS_REPLACEABLE})"
    )


def _list_column_changes(session: PublishSession, live_name: str, successor_name: str) -> list[str]:
    """Return the ALTER TABLE clauses that would give the live table the successor's standard columns."""
    live_table = session.describe_table(live_name)
    successor_table = session.describe_table(successor_name)
    assert live_table and successor_table
    changes = []
    for name in STANDARD_COLUMNS:
        before = live_table.columns.get(name)
        after = successor_table.columns.get(name)
        if after and not before:
            changes.append(f"ADD {name} {after.declared_type}")
        elif before and not after:
            changes.append(f"DROP {name}")
        elif before and after and before.declared_type != after.declared_type:
            changes.append(f"ALTER {name} TYPE {after.declared_type}")
    return changes


def _copy_rows(session: PublishSession, source_name: str, target_name: str) -> None:
    select = "SELECT attname FROM pg_attribute WHERE attnum > 0 AND NOT attisdropped AND attgenerated = '' AND attrelid"
    shared_rows = session.execute(
        f"{select} = {format_oid(source_name)} INTERSECT {select} = {format_oid(target_name)}"
    )
    columns = quote_identifiers(*(name for (name,) in shared_rows))
    session.execute(
        f"INSERT INTO {quote_identifiers(target_name)} ({columns}) OVERRIDING SYSTEM VALUE "
        f"SELECT {columns} FROM {quote_identifiers(source_name)}"
    )


def _exchange_rows(session: PublishSession, live_name: str, successor_name: str) -> None:
    """Exchange the tables' rows. This is slower than a rename, but readers see the previous rows until the commit."""
    backup_name = generate_temporary_name()
    session.copy_table_definition(live_name, backup_name)
    _copy_rows(session, live_name, backup_name)
    session.execute(f"DELETE FROM {quote_identifiers(live_name)}")
    changes = ", ".join(_list_column_changes(session, live_name, successor_name))
    if changes:
        try:
            if session.execute(f"SELECT 1 FROM pg_publication_rel WHERE prrelid = {format_oid(live_name)}"):
                raise DatabaseError("The table is in a publication, so each subscriber needs the change first.")
            session.execute(f"ALTER TABLE {quote_identifiers(live_name)} {changes}")
        except DatabaseError as error:
            raise DatabaseError(
                f"These settings need a change to the table {live_name}: {changes}. "
                f"Make it yourself, or publish to another --table. {error}"
            ) from None
    _copy_rows(session, successor_name, live_name)
    successor = quote_identifiers(successor_name)
    session.execute(f"DROP TABLE {successor}; ALTER TABLE {quote_identifiers(backup_name)} RENAME TO {successor}")


def rename_tables(session: PublishSession, live_names: list[str], sources: dict[str, str]) -> None:
    """Give each key of `sources` to the table that its value names. `live_names` keep their views and grants."""
    # A view's column cannot change its type, so when a score does, the views are dropped and recreated.
    changes = [change for name in live_names for change in _list_column_changes(session, name, sources[name])]
    must_recreate_views = any(change.startswith("ALTER") for change in changes)
    views = read_views(session, live_names, MAX_VIEW_DEPTH if must_recreate_views else 1)
    dropped_views = {}
    for view in reversed(views):  # a reader locks a view before its table, so the swap must too
        if must_recreate_views:
            dropped_views[view] = drop_view(session, view)
        else:
            define_view(session, view)
    lock_order = sorted(sources.values(), key=lambda name: name in live_names)
    session.execute(f"LOCK TABLE {quote_identifiers(*lock_order)}")

    for live_name in live_names:
        successor = quote_identifiers(sources[live_name])
        set_access_control(session, successor, read_access_control(session, quote_identifiers(live_name)))
        session.execute(f"ALTER TABLE {successor} DISABLE ROW LEVEL SECURITY")  # a table that has it is not renamed
        restrict_access(session, live_name, live_name)
        _transfer_index_names(session, live_name, sources[live_name])
    temporary_names = {name: generate_temporary_name() for name in sources}
    renames = [(source, temporary_names[name]) for name, source in sources.items()]
    renames += [(temporary_names[name], name) for name in sources]
    for old_name, new_name in renames:
        session.execute(f"ALTER TABLE {quote_identifiers(old_name)} RENAME TO {quote_identifiers(new_name)}")
    for view in views:
        define_view(session, view)
    for view, properties in dropped_views.items():
        restore_properties(session, view, properties)


def _transfer_index_names(session: PublishSession, live_name: str, successor_name: str) -> None:
    [(live_oid, successor_oid)] = session.execute(f"SELECT {format_oid(live_name)}, {format_oid(successor_name)}")
    for index in _read_indexes(session, live_name):
        name = quote_identifiers(index.name)
        session.execute(f"ALTER INDEX {name} RENAME TO {index.compute_standby_name(live_oid)}")
        session.execute(f"ALTER INDEX IF EXISTS {index.compute_standby_name(successor_oid)} RENAME TO {name}")
