"""The marker: a one-row table beside each published table, which records what that table and its backup hold.

A marker is never updated. Its successor is written under another name and renamed in the same transaction as the
rows, so no crash can separate the two. The keys in `to_json` and the inputs of `compute_stable_hash` are stored in
users' databases: changing one changes the format.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.sql import STANDARD_COLUMNS, TableInfo, compute_stable_hash, quote_identifiers, quote_literal
from grms_luigi.errors import DatabaseError
from grms_luigi.publishing.table_statistics import TableStatistics, omit_missing_values

MARKER_FORMAT = 2  # format 1 lacks most of the statistics
CHECKSUM_ROW_COUNT = 1000
MAX_ALWAYS_COUNTED_ROWS = 250_000
MAX_PREFIX_LENGTH = 40  # leaves space, within MySQL's 64 characters, for our suffix and that of a constraint's name


class TableNames(NamedTuple):
    live: str
    marker: str
    previous: str
    staging: str
    next_marker: str  # created before `staging` and dropped after it, so it also proves that GRMS created `staging`
    spare: str  # used only inside a rename

    @classmethod
    def from_live_name(cls, live_name: str) -> Self:
        prefix = live_name
        if len(live_name) > MAX_PREFIX_LENGTH:
            hash_suffix = "_" + compute_stable_hash(live_name)[:8]
            prefix = live_name[: MAX_PREFIX_LENGTH - len(hash_suffix)] + hash_suffix
        helper_names = (f"{prefix}_grms_{role}" for role in ("marker", "previous", "staging", "next", "spare"))
        return cls(live_name, *helper_names)


def compute_sample_checksum(session: PublishSession, table: TableInfo) -> str:
    """Hash the first rows, which are cheap to read whatever the table's size and keys."""
    column_names = [name for name in STANDARD_COLUMNS if name in table.columns]
    return compute_stable_hash((column_names, session.read_first_rows(table.name, column_names, CHECKSUM_ROW_COUNT)))


def compute_schema_hash(table: TableInfo) -> str:
    return compute_stable_hash(list(table.columns))


@dataclass(frozen=True)
class TableVersion:
    """The rows of one run in a table."""

    statistics: TableStatistics
    fingerprint: str
    sample_checksum: str
    written_at: float  # on the server's clock
    is_complete: bool = True  # False once excluded users were deleted from it
    checksum: str | None = None  # of every row; None if an earlier release wrote the table
    column_names: list[str] | None = None  # those in `checksum`: a column that a user adds is theirs to edit
    first_published_at: str | None = None  # set if these rows replaced those of the same result

    @classmethod
    def from_table(
        cls,
        session: PublishSession,
        table: TableInfo,
        column_names: Sequence[str],
        fingerprint: str,
        statistics: TableStatistics,
    ) -> Self:
        existing_names = [name for name in column_names if name in table.columns]
        return cls(
            statistics=statistics,
            fingerprint=fingerprint,
            sample_checksum=compute_sample_checksum(session, table),
            written_at=session.get_server_time(),
            checksum=session.compute_checksum(table.name, existing_names),
            column_names=existing_names,
        )

    def matches_table(self, session: PublishSession, table: TableInfo) -> bool:
        """Return whether no row was edited. It scans the whole table."""
        if self.column_names is None:
            return self.matches_sample(session, table)
        # The sample also changes with a standard column that was added, which the next load fills.
        if compute_sample_checksum(session, table) != self.sample_checksum:
            return False
        has_columns = table.columns.keys() >= set(self.column_names)
        return has_columns and session.compute_checksum(table.name, self.column_names) == self.checksum

    def matches_sample(self, session: PublishSession, table: TableInfo) -> bool:
        """Return whether the first rows and the row count are unchanged, so that `statistics` still apply."""
        if compute_sample_checksum(session, table) != self.sample_checksum:
            return False
        row_count = self.statistics.row_count
        if row_count <= MAX_ALWAYS_COUNTED_ROWS or session.should_count_rows(table.name, self.written_at):
            return session.count_rows(table.name) == row_count
        return True

    def to_json(self) -> dict[str, object]:
        return self.statistics.to_json() | {
            "fingerprint": self.fingerprint,
            "seal": self.sample_checksum,
            "written": self.written_at,
            "is_whole": self.is_complete,
            **omit_missing_values(
                checksum=self.checksum, columns=self.column_names, first_published=self.first_published_at
            ),
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            statistics=TableStatistics.from_json(record),
            fingerprint=record["fingerprint"],
            sample_checksum=record["seal"],
            written_at=record["written"],
            is_complete=record.get("is_whole", True),
            checksum=record.get("checksum"),
            column_names=record.get("columns"),
            first_published_at=record.get("first_published"),
        )


@dataclass(frozen=True)
class Marker:
    live: TableVersion | None = None
    previous: TableVersion | None = None  # also None if the backup's rows are not those of a run
    previous_schema_hash: str | None = None  # None if GRMS has kept no backup
    can_roll_back: bool = False
    rolled_back_fingerprints: list[str] = field(default_factory=list)
    erased_fingerprints: list[str] = field(default_factory=list)  # results whose excluded users are in neither table

    @property
    def was_published(self) -> bool:
        return bool(self.live or self.previous_schema_hash)

    @property
    def was_restored(self) -> bool:
        """Whether the latest change was a rollback."""
        return bool(self.rolled_back_fingerprints) and not self.can_roll_back

    def to_json(self) -> dict[str, object]:
        return {
            "live": self.live.to_json() if self.live else None,
            "previous": self.previous.to_json() if self.previous else None,
            "previous_layout": self.previous_schema_hash,
            "can_roll_back": self.can_roll_back,
            "rolled_back": self.rolled_back_fingerprints,
            "cleared_for": self.erased_fingerprints,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            live=TableVersion.from_json(record["live"]) if record["live"] else None,
            previous=TableVersion.from_json(record["previous"]) if record["previous"] else None,
            previous_schema_hash=record.get("previous_layout"),
            can_roll_back=record.get("can_roll_back", False),
            rolled_back_fingerprints=record.get("rolled_back", []),
            erased_fingerprints=record.get("cleared_for", []),
        )


def is_marker_table(table: TableInfo | None) -> bool:
    return table is not None and "grms_format" in table.columns


def create_marker_table(session: PublishSession, table_name: str) -> None:
    columns = "grms_format INTEGER PRIMARY KEY, state TEXT NOT NULL"
    session.execute(f"CREATE TABLE IF NOT EXISTS {quote_identifiers(table_name)} ({columns})")


def read_marker(session: PublishSession, table_name: str) -> Marker:
    """Return the stored marker, or an empty one if there is none."""
    if not is_marker_table(session.describe_table(table_name)):
        return Marker()
    rows = session.execute(f"SELECT grms_format, state FROM {quote_identifiers(table_name)}")
    if not rows:
        return Marker()
    marker_format, state = rows[0]
    if marker_format > MARKER_FORMAT:
        raise DatabaseError(
            f"The table {table_name} was written by a later release of GRMS: grms_format={marker_format}, "
            f"and this release reads up to {MARKER_FORMAT}. Upgrade GRMS."
        )
    return Marker.from_json(json.loads(state))


def write_marker(session: PublishSession, table_name: str, marker: Marker) -> None:
    state = quote_literal(json.dumps(marker.to_json()))
    session.execute(f"INSERT INTO {quote_identifiers(table_name)} VALUES ({MARKER_FORMAT}, {state})")
    session.make_visible_to_snapshots(table_name)
