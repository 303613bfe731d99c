"""One live table with its helper tables, on an open session."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from grms_luigi import model
from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.sql import STANDARD_COLUMNS, Rename, TableInfo
from grms_luigi.errors import DatabaseError, GrmsError
from grms_luigi.publishing.column_validation import validate_columns
from grms_luigi.publishing.destination import ProgressCallback
from grms_luigi.publishing.guards import ITEM_SAMPLE_ROW_COUNT, LiveResult
from grms_luigi.publishing.marker import (
    Marker,
    TableNames,
    TableVersion,
    compute_schema_hash,
    create_marker_table,
    is_marker_table,
    read_marker,
    write_marker,
)
from grms_luigi.publishing.table_spec import USER_KEY, ResultSet, TableSpec
from grms_luigi.publishing.table_statistics import TableStatistics, format_current_time

MAX_STORED_FINGERPRINTS = 100


class PublishedTable:
    """The `plan_*` methods change only `marker` and `renames`. They take effect when the database does the renames."""

    def __init__(self, session: PublishSession, table_name: str) -> None:
        self.session = session
        self.names = TableNames.from_live_name(table_name)
        self.marker = read_marker(session, self.names.marker)
        self.renames: list[Rename] = []

    @property
    def published_at(self) -> str:
        """The ISO time of the publication that last changed the live result, or "" if it is unknown."""
        version = self.marker.live
        return (version.first_published_at or version.statistics.published_at or "") if version else ""

    def has_fingerprint(self, fingerprint: str) -> bool:
        version = self.marker.live
        if not version or version.fingerprint != fingerprint or not version.is_complete:
            return False
        return self.read_live_version() is not None

    def can_roll_back(self) -> bool:
        return self.marker.can_roll_back and self.session.describe_table(self.names.previous) is not None

    def read_live_version(
        self, matches: Callable[[TableVersion, PublishSession, TableInfo], bool] = TableVersion.matches_table
    ) -> TableVersion | None:
        """Return the marker's live version if the table still `matches` it."""
        live_table = self.session.describe_table(self.names.live)
        version = self.marker.live
        return version if version and live_table and matches(version, self.session, live_table) else None

    def check_replaceable(self, table_spec: TableSpec) -> TableInfo | None:
        """Return the live table, if any. Raise `DatabaseError` if a table of `table_spec` cannot replace it."""
        self._check_helper_names()
        live_table = self._check_swappable()
        if live_table:
            validate_columns(live_table, table_spec)
        return live_table

    def read_live_result(self, table_spec: TableSpec) -> LiveResult | None:
        """Return what the guards read from the live table, or None if it is missing or empty."""
        if not self.check_replaceable(table_spec):
            return None
        version = self.read_live_version(TableVersion.matches_sample)
        statistics = version.statistics if version else self._recount(self.marker.live, table_spec)
        if not statistics.row_count:
            return None
        return LiveResult(
            statistics,
            partial(self.session.find_existing_ids, self.names.live, str(table_spec.key_column)),
            partial(self.session.sample_ids, self.names.live, table_spec.item_column, ITEM_SAMPLE_ROW_COUNT),
        )

    @contextmanager
    def begin_change(self) -> Iterator[None]:
        """Drop the temporary tables of a killed run on entry, and the tables that this change displaced on exit."""
        self._check_helper_names()
        self._drop_temporary_tables()
        create_marker_table(self.session, self.names.next_marker)
        try:
            yield
        finally:
            with suppress(GrmsError):  # if the database is unreachable, the next run drops them
                self._drop_temporary_tables()

    def stage_result(
        self, result_set: ResultSet, fingerprint: str, statistics: TableStatistics, report_progress: ProgressCallback
    ) -> TableVersion:
        from grms_luigi.publishing.loader import load_staging_table  # it loads polars

        staging_table = load_staging_table(self.session, self.names, result_set, report_progress)
        return TableVersion.from_table(
            self.session, staging_table, result_set.table_spec.column_names, fingerprint, statistics
        )

    def delete_users(self, user_ids: list[str]) -> None:
        """Delete from the live table and its backup. Unlike the planned changes, this takes effect immediately."""
        live = self._delete_user_rows(self.names.live, self.marker.live, user_ids)
        previous = self._delete_user_rows(self.names.previous, self.marker.previous, user_ids)
        self.marker = replace(self.marker, live=live, previous=previous)

    def delete_control_users(self, control_fraction: float) -> None:
        """Delete from the live table immediately, and record that it now has this `control_fraction`."""
        import polars as pl

        version = self.marker.live
        if not version or not self.session.describe_table(self.names.live):
            return
        user_ids = pl.Series(self.session.read_distinct_ids(self.names.live, USER_KEY.name), dtype=pl.String)
        control_ids = user_ids.filter(model.is_in_control(user_ids, control_fraction)).to_list()
        provenance = version.statistics.provenance
        provenance = replace(provenance, settings={**(provenance.settings or {}), "control_fraction": control_fraction})
        version = self._delete_user_rows(self.names.live, version, control_ids) or version
        version = replace(version, statistics=replace(version.statistics, provenance=provenance))
        self.marker = replace(self.marker, live=version)

    def plan_erasure_record(self, fingerprints: list[str]) -> None:
        earlier = [fingerprint for fingerprint in self.marker.erased_fingerprints if fingerprint not in fingerprints]
        self.marker = replace(self.marker, erased_fingerprints=(earlier + fingerprints)[-MAX_STORED_FINGERPRINTS:])

    def plan_swap(self, staged_version: TableVersion, *, allows_empty: bool) -> None:
        live_table = self._check_swappable()  # again, because the load may have taken minutes
        self.renames = self._build_exchange(self.names.staging, self.names.live)
        # A table that someone emptied must not overwrite the existing backup.
        protects_backup = self.marker.can_roll_back and not allows_empty
        live_version = self.marker.live
        if live_version and live_version.fingerprint == staged_version.fingerprint and not self.marker.was_restored:
            # A reload keeps the backup, so that a rollback still undoes the last change of the result.
            staged_version = replace(staged_version, first_published_at=self.published_at)
        elif live_table and not (protects_backup and self.session.is_empty(live_table.name)):
            self.renames += self._build_exchange(self.names.staging, self.names.previous)
            self.marker = replace(
                self.marker,
                previous=self.read_live_version(TableVersion.matches_sample),
                previous_schema_hash=compute_schema_hash(live_table),
                can_roll_back=True,
            )
        rolled_back = [other for other in self.marker.rolled_back_fingerprints if other != staged_version.fingerprint]
        self.marker = replace(
            self.marker, live=staged_version, rolled_back_fingerprints=rolled_back, erased_fingerprints=[]
        )

    def plan_completion(self, table_spec: TableSpec, fingerprint: str) -> None:
        """Record that the live table, as it is now, holds the rows of `fingerprint`."""
        live_table = self.check_replaceable(table_spec)
        if not live_table:
            raise DatabaseError(f"There is no table {self.names.live} to mark as complete.")
        statistics = replace(self._recount(None, table_spec), published_at=format_current_time())
        version = TableVersion.from_table(self.session, live_table, table_spec.column_names, fingerprint, statistics)
        self.marker = replace(self.marker, live=version)

    def plan_rollback(self) -> None:
        live_table = self._check_swappable()
        rolled_back = list(self.marker.rolled_back_fingerprints)
        if self.marker.live:
            rolled_back.append(self.marker.live.fingerprint)
        self.renames = self._build_exchange(self.names.previous, self.names.live)
        self.marker = Marker(
            live=self.marker.previous,
            previous_schema_hash=compute_schema_hash(live_table) if live_table else None,
            rolled_back_fingerprints=rolled_back[-MAX_STORED_FINGERPRINTS:],
            erased_fingerprints=self.marker.erased_fingerprints,
        )

    def plan_empty_rollback(self, table_spec: TableSpec) -> None:
        """Undo the table's first publication by swapping in an empty table, so that queries of it keep working."""
        live_table = self._check_swappable()
        if not live_table or not self.marker.live:
            return
        self.session.copy_table_definition(live_table.name, self.names.staging)
        staging_table = replace(live_table, name=self.names.staging)
        with self.session.open_writers(staging_table, live_table.name, table_spec.primary_key, is_large=False):
            pass  # closing the writers copies the indexes
        self.renames = self._build_exchange(self.names.staging, self.names.live)
        self.renames += self._build_exchange(self.names.staging, self.names.previous)
        self.marker = Marker(
            rolled_back_fingerprints=[self.marker.live.fingerprint],
            previous_schema_hash=compute_schema_hash(live_table),
        )

    def prepare_commit(self) -> list[Rename]:
        """Write the next marker, and return the renames that apply the plan."""
        self.session.limit_readers(self.names.next_marker, self.names.live)
        write_marker(self.session, self.names.next_marker, self.marker)
        return self.renames + self._build_exchange(self.names.next_marker, self.names.marker)

    def _recount(self, version: TableVersion | None, table_spec: TableSpec) -> TableStatistics:
        row_count = self.session.count_rows(self.names.live)
        key_column = table_spec.key_column
        list_count = self.session.count_distinct(self.names.live, key_column) if key_column else 1
        if version:
            return replace(version.statistics, row_count=row_count, list_count=list_count)
        return TableStatistics(row_count=row_count, list_count=list_count)

    def _delete_user_rows(self, name: str, version: TableVersion | None, user_ids: list[str]) -> TableVersion | None:
        """Return the version of the table `name` after the deletion. One that was already outdated stays so."""
        table = self.session.describe_table(name)
        if not table or USER_KEY.name not in table.columns:
            return version
        existing_ids = self.session.find_existing_ids(name, USER_KEY.name, user_ids)
        if not existing_ids:
            return version
        was_current = version is not None and version.matches_table(self.session, table)
        self.session.delete_rows(name, USER_KEY.name, sorted(existing_ids))
        if version is None:
            return None
        version = replace(version, statistics=version.statistics.with_excluded_users(len(user_ids)))
        if not was_current:
            return version
        list_count = version.statistics.list_count - len(existing_ids)
        statistics = replace(version.statistics, row_count=self.session.count_rows(name), list_count=list_count)
        column_names = version.column_names or STANDARD_COLUMNS
        reduced_version = TableVersion.from_table(self.session, table, column_names, version.fingerprint, statistics)
        return replace(reduced_version, is_complete=False, first_published_at=version.first_published_at)

    def _check_helper_names(self) -> None:
        names = self.names
        self.session.check_helper_tables(names.live)
        tables = {name: table for name in names[1:] if (table := self.session.describe_table(name))}
        managed_names = set()
        if is_marker_table(tables.get(names.marker)):
            managed_names.add(names.marker)
        if is_marker_table(tables.get(names.next_marker)):
            managed_names.update((names.next_marker, names.staging))
        if names.previous in tables and compute_schema_hash(tables[names.previous]) == self.marker.previous_schema_hash:
            managed_names.add(names.previous)
        for name in tables:
            if name not in managed_names:
                raise DatabaseError(
                    f"To publish {names.live}, GRMS needs the name {name}, but a table that it did not create has it. "
                    "Rename that table, or choose another --table."
                )

    def _check_swappable(self) -> TableInfo | None:
        """Return the live table, if any. Raise `DatabaseError` if a swap would damage it."""
        live_table = self.session.describe_table(self.names.live)
        if live_table and (blockers := self.session.list_swap_blockers(live_table.name)):
            raise DatabaseError(
                f"The table {live_table.name} {blockers[0]}, so swapping in a new table would damage it. "
                "Publish to a plain table with --table, and copy the rows from there."
            )
        return live_table

    def _drop_temporary_tables(self) -> None:
        self.session.drop_table(self.names.staging)
        self.session.drop_table(self.names.next_marker)

    def _build_exchange(self, source_name: str, target_name: str) -> list[Rename]:
        """Return the renames from `source_name` to `target_name`. An existing target takes the source's name."""
        if not self.session.describe_table(target_name):
            return [(source_name, target_name)]
        return [(target_name, self.names.spare), (source_name, target_name), (self.names.spare, source_name)]
