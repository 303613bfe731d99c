"""The identity and liveness of the process that holds a lock or started a run."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class ProcessIdentity:
    host: str
    pid: int

    @classmethod
    def get_current(cls) -> Self:
        return cls(socket.gethostname(), os.getpid())

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def is_on_this_host(self) -> bool:
        return self.host == socket.gethostname()

    def may_be_running(self, started_before: float | None = None) -> bool:
        """Return False only for a process of this host that is known to have exited.

        A pid is reused after a reboot or a container restart, so a process that was created after the Unix time
        `started_before` is a different one.
        """
        import psutil

        if not self.is_on_this_host:
            return True
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_pid_reused = started_before is not None and process.create_time() > started_before
            return not is_pid_reused and process.status() != psutil.STATUS_ZOMBIE
        return psutil.pid_exists(self.pid)
