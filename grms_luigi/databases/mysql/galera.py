"""Lock tables on a Galera or Percona XtraDB cluster, which rejects GET_LOCK or confines it to one node.

The lock is a lease in a table, which the cluster replicates. To acquire or renew it, a run inserts the next turn
number, and the primary key lets only one run do that. So it needs only CREATE, INSERT and DROP.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from grms_luigi.databases.publish_session import (
    LockUnavailableError,
    MissingTableError,
    PublishSession,
    RowsRejectedError,
    retry_while_locked,
)
from grms_luigi.databases.sql import quote_literal
from grms_luigi.errors import DatabaseError

LEASE_TABLE = "grms_lock"
LEASE_SECONDS = 120
RENEWAL_INTERVAL_SECONDS = 10.0


class LeaseRow(NamedTuple):
    turn: int
    holder: str  # the account and its node, stored in the column `place`
    connection_id: int
    age_seconds: int


class Lease:
    def __init__(self, publishing_session: PublishSession, renewal_session: PublishSession) -> None:
        """Create a lease for `publishing_session`, which `renewal_session` renews while the former is busy."""
        self._session = renewal_session
        self._turn = 0
        self._renewal_lock = threading.Lock()
        [(_, node)] = publishing_session.execute("SHOW STATUS LIKE 'wsrep_gcomm_uuid'")
        [(account, self._connection_id)] = publishing_session.execute("SELECT CURRENT_USER(), CONNECTION_ID()")
        self.holder = f"{account} on the node {node}"

    @contextmanager
    def hold(self) -> Iterator[None]:
        retry_while_locked(self.acquire)
        stop_event = threading.Event()

        def renew_periodically() -> None:
            with suppress(DatabaseError):  # the publishing session detects the loss before its next change
                while not stop_event.wait(RENEWAL_INTERVAL_SECONDS):
                    self.renew()

        thread = threading.Thread(target=renew_periodically, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            with suppress(DatabaseError):
                self.renew()
                self._session.drop_table(LEASE_TABLE)

    def acquire(self) -> None:
        """Take the lease, or raise `LockUnavailableError`."""
        try:
            if not self._session.describe_table(LEASE_TABLE):
                self._session.execute(
                    f"CREATE TABLE IF NOT EXISTS {LEASE_TABLE} "
                    "(turn BIGINT PRIMARY KEY, place TEXT, connection BIGINT, taken BIGINT) ENGINE = InnoDB"
                )
            latest = self._read_latest_row()
            is_free = latest.age_seconds >= LEASE_SECONDS or self._is_abandoned(latest)
            if not (is_free and self._claim_turn(latest.turn + 1)):
                holder = latest.holder or "another account"
                raise LockUnavailableError(f"the run of {holder}, which holds {LEASE_TABLE}")
        except MissingTableError:
            raise LockUnavailableError("a run that is just ending") from None

    def renew(self) -> None:
        with self._renewal_lock:
            if not self._claim_turn(self._turn + 1):
                raise DatabaseError(
                    f"This run stalled, and another has taken over its lease in {LEASE_TABLE}. It changed nothing more."
                )

    def _read_latest_row(self) -> LeaseRow:
        columns = "turn, place, connection, UNIX_TIMESTAMP() - taken"
        rows = self._session.execute(f"SELECT {columns} FROM {LEASE_TABLE} ORDER BY turn DESC LIMIT 1")
        return LeaseRow(*rows[0]) if rows else LeaseRow(0, "", 0, LEASE_SECONDS)

    def _is_abandoned(self, row: LeaseRow) -> bool:
        """Detect a killed run before its lease expires. An account sees only its own connections to this node."""
        statement = f"SELECT 1 FROM information_schema.processlist WHERE id = {row.connection_id}"
        return row.holder == self.holder and not self._session.execute(statement)

    def _claim_turn(self, turn: int) -> bool:
        is_renewal = self._turn > 0 and turn == self._turn + 1
        if is_renewal:
            latest = self._read_latest_row()
            if (latest.turn, latest.holder, latest.connection_id) != (self._turn, self.holder, self._connection_id):
                return False
        values = f"{turn}, {quote_literal(self.holder)}, {self._connection_id}, UNIX_TIMESTAMP()"
        try:
            self._session.execute(f"INSERT INTO {LEASE_TABLE} VALUES ({values})")
        except RowsRejectedError:
            return False
        self._turn = turn
        return self._read_latest_row().turn == turn
