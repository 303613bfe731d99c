"""The layout of `workdir`. The directory may hold the user's files too, so GRMS recognizes its own by name."""

import errno
import re
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from grms_luigi.errors import StorageError, describe_system_error, is_disk_full
from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.storage import FileEntry, get_workdir_storage, to_absolute_path

_OUTPUT_NAME = re.compile(r"\w+-v\d+-[0-9a-f]{32}")
_SCRATCH_NAME = re.compile(r"\.grms-draft-(?P<slot>[0-9a-f]{2})[0-9a-f]{30}")


class Workdir:
    """An `operation` argument names the caller's work, for error messages."""

    def __init__(self, path: str) -> None:
        self.path = to_absolute_path(path)
        self.storage = get_workdir_storage(self.path)
        self.runs_directory = f"{self.path}/grms-runs"

    def _describe_error(self, error: OSError, operation: str) -> str:
        error_path = str(error.filename or "")
        is_workdir_error = bool(error_path) and (error_path.startswith(self.path) or self.path.startswith(error_path))
        may_be_workdir_error = is_workdir_error or (self.storage.is_local and not error_path)
        if is_disk_full(error) and may_be_workdir_error:
            return f"No space is left for workdir={self.path}. Free some space, and run again."
        if is_workdir_error and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return (
                f"This account cannot use workdir={self.path} ({error.strerror}). "
                "Run as its owner, or set workdir to a directory of your own."
            )
        prefix = "" if error_path else f"{operation} failed: "
        return f"{prefix}{describe_system_error(error)}"

    @contextmanager
    def translate_errors(self, operation: str) -> Iterator[None]:
        """Convert an `OSError` into a `StorageError` with a one-line message."""
        try:
            yield
        except OSError as error:
            raise StorageError(self._describe_error(error, operation)) from error

    def create(self) -> None:
        """Create private directories, since they hold customer data. An existing workdir keeps its permissions."""
        if not self.storage.exists(self.path):
            self.storage.make_private(self.path)
        self.storage.make_private(self.runs_directory)

    def write_run_file(self, path: str, value: object) -> None:
        """Write `value` as JSON to `path`, which is in `runs_directory`."""
        with self.translate_errors("Writing the run's summary"):
            self.create()
            self.storage.write_json(path, value)

    def _lock_slot(self, slot: str, *, blocking: bool = True) -> AbstractContextManager[None]:
        """Lock one of 256 slots that outputs share. Removing a per-output lock file could admit two holders."""
        lock_directory = f"{self.path}/.grms-locks"
        self.storage.mkdir(lock_directory)
        return self.storage.acquire_lock(f"{lock_directory}/{slot}", blocking=blocking)

    @contextmanager
    def lock(self, operation: str) -> Iterator[None]:
        """Lock the whole workdir for a short clean-up, after removing the scratch directories of dead runs."""
        with self.translate_errors(operation):
            self.create()
            with self.storage.acquire_lock(f"{self.path}/.grms-lock"):
                for entry in self.storage.list_entries(self.path):
                    if match := _SCRATCH_NAME.fullmatch(entry.name):
                        with suppress(BlockingIOError), self._lock_slot(match["slot"], blocking=False):
                            self.storage.remove(entry.path)
                yield

    @contextmanager
    def lock_output(self, output_path: str, operation: str) -> Iterator[str]:
        """Lock one output, and yield a private scratch directory. Other outputs may be built concurrently."""
        slot = compute_digest(output_path.rpartition("/")[2])[:2]
        scratch_directory = f"{self.path}/.grms-draft-{slot}{uuid.uuid4().hex[2:]}"
        with self.translate_errors(operation), self._lock_slot(slot):
            try:
                self.storage.make_private(scratch_directory)
                yield scratch_directory
            finally:
                self.storage.remove(scratch_directory)

    def get_output_path(self, task_name: str, format_version: int, fingerprint: str) -> str:
        return f"{self.path}/{task_name}-v{format_version}-{fingerprint}"

    def list_outputs(self) -> list[FileEntry]:
        entries = self.storage.list_entries(self.path)
        return [entry for entry in entries if entry.is_directory and _OUTPUT_NAME.fullmatch(entry.name)]
