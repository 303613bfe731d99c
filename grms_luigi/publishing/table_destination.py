"""A published table, and the transactions that publish or roll back several tables, all or none."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import luigi

from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.registry import create_backend
from grms_luigi.databases.sql import Rename
from grms_luigi.errors import DatabaseError, SettingError
from grms_luigi.publishing.destination import ProgressCallback, PublishRequest, check_path_writable
from grms_luigi.publishing.guards import Comparison, check_exclusions, compare_with_live, raise_first_violation
from grms_luigi.publishing.marker import Marker, TableNames, create_marker_table
from grms_luigi.publishing.published_table import PublishedTable
from grms_luigi.publishing.table_spec import ASSIGNMENT_SPEC, USER_KEY, TableSpec
from grms_luigi.publishing.table_statistics import format_current_time

UNKNOWN_SPEC = TableSpec("", ())  # sufficient to read a marker or to roll back


class TableDestination:
    """A `Destination` in a database. It holds no connection and no password."""

    def __init__(self, url: str, table_name: str, table_spec: TableSpec = UNKNOWN_SPEC, fingerprint: str = "") -> None:
        self.backend = create_backend(url)
        self.name = self.table_name = table_name
        self.marker_table_name = TableNames.from_live_name(table_name).marker
        self.table_spec = table_spec
        self.fingerprint = fingerprint

    def create_target(self) -> luigi.Target:
        return self.backend.create_target(self)

    @contextmanager
    def open_table(self) -> Iterator[PublishedTable | None]:
        """Yield the table for reading, with no lock. Yield None, and create nothing, if the database is missing."""
        if not self.backend.exists():
            yield None
            return
        with self.backend.open_session() as session:
            yield PublishedTable(session, self.name)

    def read_marker(self) -> Marker:
        with self.open_table() as table:
            return table.marker if table else Marker()

    def exists(self) -> bool:
        with self.open_table() as table:
            return table is not None and table.has_fingerprint(self.fingerprint)

    def check_writable(self) -> None:
        if self.backend.file_path:
            check_path_writable(self.backend.file_path)
        self.backend.validate_table_name(self.name)
        if self.backend.exists():
            with self.backend.open_session() as session, session.lock_tables([self.name]):
                table = PublishedTable(session, self.name)
                table.check_replaceable(self.table_spec)
                session.check_privileges(list(table.names), table.names.spare)

    def compare_result(self, request: PublishRequest) -> Comparison:
        with self.open_table() as table:
            return _compare_table(self, table, request, format_current_time())

    def publish_result(self, request: PublishRequest, report_progress: ProgressCallback) -> Comparison:
        return publish_tables({self: request}, report_progress)[self]

    def needs_erasure(self, fingerprints: list[str]) -> bool:
        """Return whether the table or its backup may hold the users that the results `fingerprints` exclude."""
        with self.open_table() as table:
            if (
                not table
                or not table.marker.was_published
                or set(fingerprints) <= set(table.marker.erased_fingerprints)
            ):
                return False
            descriptions = map(table.session.describe_table, (table.names.live, table.names.previous))
            return any(description and USER_KEY.name in description.columns for description in descriptions)

    def check_erasable(self) -> None:
        if self.backend.file_path:
            check_path_writable(self.backend.file_path)
        with self.open_table() as table:
            if table:
                table.session.check_delete_privilege(table.names.live)
                table.session.check_delete_privilege(table.names.previous)

    def erase_users(self, user_ids: list[str], fingerprints: list[str]) -> None:
        with _lock_tables([self]) as tables, tables[self].begin_change():
            tables[self].delete_users(user_ids)
            tables[self].plan_erasure_record(fingerprints)
            _commit_tables(tables.values())

    def read_control_fraction(self) -> float | None:
        """Return the setting that the live rows comply with, or None if no run's rows are live."""
        with self.open_table() as table:
            if not (table and table.marker.live and table.session.describe_table(self.name)):
                return None
            settings: Mapping[str, Any] = table.marker.live.statistics.provenance.settings or {}
            return float(settings.get("control_fraction", 0))

    def delete_control_users(self, control_fraction: float) -> None:
        with _lock_tables([self]) as tables, tables[self].begin_change():
            tables[self].delete_control_users(control_fraction)
            _commit_tables(tables.values())

    def create_marker_table(self) -> None:
        with self.backend.open_session() as session:
            create_marker_table(session, self.marker_table_name)

    def mark_complete(self) -> None:
        """Record that the live table, as it is now, holds this fingerprint's rows."""
        with _lock_tables([self]) as tables, tables[self].begin_change():
            tables[self].plan_completion(self.table_spec, self.fingerprint)
            _commit_tables(tables.values())


@contextmanager
def _lock_tables(destinations: Collection[TableDestination]) -> Iterator[dict[TableDestination, PublishedTable]]:
    """Open one session for each database. A table's own config section may name another database."""
    destinations_by_database = defaultdict[str, list[TableDestination]](list)
    for destination in destinations:
        destinations_by_database[destination.backend.database_id].append(destination)
    with ExitStack() as stack:
        tables: dict[TableDestination, PublishedTable] = {}
        for _, group in sorted(destinations_by_database.items()):
            backend = group[0].backend
            if backend.file_path:
                check_path_writable(backend.file_path)
            session = stack.enter_context(backend.open_session())
            table_names = sorted({destination.name for destination in group})
            stack.enter_context(session.lock_tables(table_names))
            tables_by_name = {name: PublishedTable(session, name) for name in table_names}
            tables |= {destination: tables_by_name[destination.name] for destination in group}
        yield {destination: tables[destination] for destination in destinations}


def _commit_tables(tables: Iterable[PublishedTable]) -> None:
    """Write every marker, and then do one swap in each database."""
    renames = defaultdict[PublishSession, list[Rename]](list)
    swapped_names = defaultdict[PublishSession, list[str]](list)
    for table in tables:
        renames[table.session] += table.prepare_commit()
        if table.renames:
            swapped_names[table.session].append(table.names.live)
    for session, session_renames in renames.items():
        session.swap_tables(swapped_names[session], session_renames)


def _compare_table(
    destination: TableDestination, table: PublishedTable | None, request: PublishRequest, published_at: str
) -> Comparison:
    result_set = request.result_set
    live = table.read_live_result(result_set.table_spec) if table else None
    comparison = compare_with_live(
        destination.name, result_set, request.provenance, live, published_at, request.max_drop
    )
    if table and not request.force and table.has_fingerprint(destination.fingerprint):
        return replace(comparison, is_live=True, violations=[])

    violations = comparison.violations
    violations += request.violations
    if not live and table and table.marker.live:  # an opt-out outlasts a table that was dropped or emptied
        violations += check_exclusions(comparison, table.marker.live.statistics, request.max_drop)
    if table and destination.fingerprint in table.marker.rolled_back_fingerprints:
        violations.insert(0, f"The identical result was rolled back from the table {destination.name}.")
    if result_set.not_applicable_reason and violations:
        violations.insert(0, f"The live {destination.name} would be emptied. {result_set.not_applicable_reason}")
    elif not result_set.row_count and not result_set.table_spec.allows_empty:
        reason = result_set.not_applicable_reason or result_set.empty_reason or ""
        violations.insert(0, f"The result for the table {destination.name} is empty. {reason}".strip())
    return comparison


def publish_tables(
    requests: Mapping[TableDestination, PublishRequest],
    report_progress: ProgressCallback,
    excluded_users: Sequence[str] = (),
    user_destinations: Sequence[TableDestination] = (),
) -> dict[TableDestination, Comparison]:
    """Check and load every table, and then swap them in together.

    `excluded_users` are also deleted from what GRMS has published to `user_destinations`, and from their backups.
    """
    report_progress("Locking", 0.0)
    database_ids = {destination.backend.database_id for destination in requests}
    user_destinations = [
        destination
        for destination in user_destinations
        if destination.backend.exists() or destination.backend.database_id in database_ids
    ]
    with _lock_tables([*requests, *user_destinations]) as tables, ExitStack() as stack:
        if len({tables[destination] for destination in requests}) < len(requests):
            raise SettingError("Two results have the same db and table. Give each task its own table in the config.")
        published_at = format_current_time()
        comparisons = {
            destination: _compare_table(destination, tables[destination], request, published_at)
            for destination, request in requests.items()
        }
        raise_first_violation(comparisons[destination] for destination in requests if not requests[destination].force)

        outdated = {
            tables[destination]: destination for destination in requests if not comparisons[destination].is_live
        }
        user_tables = [tables[destination] for destination in user_destinations]
        erased_tables = [table for table in user_tables if table.marker.was_published or table in outdated]
        changed_tables = list(dict.fromkeys([*outdated, *erased_tables]))
        for table in changed_tables:
            stack.enter_context(table.begin_change())
        staged_versions = {}
        for table, destination in outdated.items():
            result_set = requests[destination].result_set
            statistics = comparisons[destination].new
            staged_versions[table] = table.stage_result(
                result_set, destination.fingerprint, statistics, report_progress
            )
        # Delete before the swap, so that no kill can leave these users in a backup once the new tables are live.
        if excluded_users:
            for table in erased_tables:
                table.delete_users(list(excluded_users))

        report_progress(f"Swapping in {', '.join(table.names.live for table in outdated)}", 1.0)
        for table, destination in outdated.items():
            table.plan_swap(staged_versions[table], allows_empty=destination.table_spec.allows_empty)
        for table in erased_tables:
            table.plan_erasure_record([destination.fingerprint for destination in requests])
        _commit_tables(changed_tables)
    return comparisons


def roll_back_tables(destinations: Sequence[TableDestination]) -> list[str]:
    """Undo the latest publication to any of `destinations`, in each one that it changed. Return a message for each."""
    existing_destinations = [destination for destination in destinations if destination.backend.exists()]
    if not existing_destinations:
        database_id = destinations[0].backend.database_id
        raise DatabaseError(f"There is no database {database_id}, so there is nothing to restore.")
    with _lock_tables(existing_destinations) as tables, ExitStack() as stack:
        published_tables = [table for table in tables.values() if table.marker.was_published]
        latest_time = max((table.published_at for table in published_tables), default="")
        latest_tables = [table for table in published_tables if table.published_at == latest_time]
        restored_tables = [table for table in latest_tables if table.can_roll_back()]
        # A table that was already restored has no earlier version, and the others must not roll back without it.
        is_partly_restored = bool(latest_time) and any(table.marker.was_restored for table in latest_tables)
        if is_partly_restored or not restored_tables:
            blocking_tables = [table for table in latest_tables if table not in restored_tables]
            name = blocking_tables[0].names.live if blocking_tables else existing_destinations[0].name
            raise DatabaseError(f"There is no earlier version of the table {name} to restore.")

        for table in restored_tables:
            stack.enter_context(table.begin_change())
            table.plan_rollback()
        for destination, table in tables.items():  # before its first publication, no user was assigned
            if destination.table_spec == ASSIGNMENT_SPEC and table in latest_tables and table not in restored_tables:
                stack.enter_context(table.begin_change())
                table.plan_empty_rollback(destination.table_spec)
                restored_tables.append(table)
        _commit_tables(restored_tables)
        messages = [_describe_restored_table(table) for table in restored_tables]
        for table in published_tables:
            if table not in restored_tables:
                messages.append(_describe_skipped_table(table, is_latest=table in latest_tables))
        return messages


def roll_back_table(url: str, table_name: str) -> str:
    return roll_back_tables([TableDestination(url, table_name)])[0]


def _describe_restored_table(table: PublishedTable) -> str:
    row_count = table.session.count_rows(table.names.live)
    message = f"Restored the previous version of {table.names.live}, with {row_count:,} rows."
    if table.marker.previous_schema_hash:
        message += f" The rows that it replaced are in {table.names.previous}."
    return message


def _describe_skipped_table(table: PublishedTable, *, is_latest: bool) -> str:
    if table.marker.was_restored:
        reason = "it has been restored already"
    elif is_latest:
        reason = "it has no earlier version"
    else:
        reason = "the latest publication did not change it"
    return f"Left {table.names.live} as it is: {reason}."
