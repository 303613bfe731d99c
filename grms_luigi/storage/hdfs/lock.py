"""A lock on HDFS that needs no daemon to renew it.

A contender creates a claim, which is an empty directory named after its process, and then lists the claims. The
NameNode serializes operations, so at most one contender sees only its own. A stale claim is removed by its unique
name, so a newer claim is never removed by mistake.
"""

import errno
import logging
import random
import re
import shlex
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from grms_luigi.storage.base import Storage
from grms_luigi.storage.process import ProcessIdentity

logger = logging.getLogger("grms")

_CLAIM_PATTERN = re.compile(r"(?P<pid>\d+)@(?P<host>.+)-(?P<time>\d+)-[0-9a-f]{32}")
_CLOCK_TOLERANCE_SECONDS = 5
_POLL_INTERVAL_SECONDS = (0.3, 0.7)
_COLLISION_BACKOFF_SECONDS = (0.0, 0.2)


def _collect_live_claims(storage: Storage, path: str) -> dict[str, ProcessIdentity]:
    """Return the holder of each live claim by its path, and remove the stale claims."""
    processes_by_claim = {}
    for entry in storage.list_entries(path):
        if match := _CLAIM_PATTERN.fullmatch(entry.name):
            holder = ProcessIdentity(match["host"], int(match["pid"]))
            if holder.may_be_running(started_before=int(match["time"]) + _CLOCK_TOLERANCE_SECONDS):
                processes_by_claim[entry.path] = holder
            else:
                storage.remove(entry.path)
    return processes_by_claim


def _wait_until_released(storage: Storage, path: str) -> None:
    previous_claims: set[str] = set()
    has_logged = False
    while processes_by_claim := _collect_live_claims(storage, path):
        # A claim that was listed only once may be a contender's, which is about to withdraw it.
        for claim_path in previous_claims & processes_by_claim.keys():
            holder = processes_by_claim[claim_path]
            hint = f"If that run has ended, clear it with: hadoop fs -rm -r {shlex.quote(claim_path)}"
            if not holder.is_on_this_host:
                raise OSError(f"{path} is held by {holder}. {hint}")
            if not has_logged:
                logger.warning("Waiting for %s, held by %s. %s", path, holder, hint)
                has_logged = True
        previous_claims = set(processes_by_claim)
        time.sleep(random.uniform(*_POLL_INTERVAL_SECONDS))


@contextmanager
def acquire_claim_lock(storage: Storage, path: str, *, blocking: bool) -> Iterator[None]:
    process = ProcessIdentity.get_current()
    while True:
        claim_path = f"{path}/{process.pid}@{process.host}-{time.time():.0f}-{uuid.uuid4().hex}"
        try:
            storage.mkdir(claim_path)
            if list(_collect_live_claims(storage, path)) == [claim_path]:
                yield
                return
        finally:
            storage.remove(claim_path)
        if not blocking:
            raise BlockingIOError(errno.EAGAIN, "Another process holds the lock", path)
        time.sleep(random.uniform(*_COLLISION_BACKOFF_SECONDS))
        _wait_until_released(storage, path)
