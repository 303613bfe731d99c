"""The exceptions that are shown to users without a traceback, and messages for the operating system's errors."""

import errno
import os
import tempfile
import traceback

_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class GrmsError(Exception):
    """An error that the user can fix. Its message names the cause and the fix."""


class SettingError(GrmsError):
    """A setting, flag or config file is invalid."""


class InputError(GrmsError):
    """The purchase log, a reference table or a classic job's input is missing, malformed or ambiguous."""


class GuardError(GrmsError):
    """A data quality check refused to publish a result."""


class DatabaseError(GrmsError):
    """A database is unreachable, or rejected a query or a table."""


class StorageError(GrmsError):
    """A file system is unreachable, or rejected a read or a write."""


class JobError(GrmsError):
    """A runner failed, or a step's output is missing."""


class ResourceLimitError(GrmsError):
    """The input exceeds the `memory` setting or a documented limit."""


def is_disk_full(error: BaseException) -> bool:
    if getattr(error, "errno", None) in _DISK_FULL_CODES:
        return True
    # polars raises errors without an errno, and gives the code only in the text.
    return any(f"(os error {code})" in str(error) for code in _DISK_FULL_CODES)


def describe_system_error(error: BaseException) -> str | None:
    """Return a one-line message for a memory or I/O failure, or None if `error` is a bug that needs its traceback."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return "Out of memory. Set memory below the limit of the process, so that the work is partitioned."

    path = str(getattr(error, "filename", None) or "")
    temporary_directory = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")  # gettempdir() would fail again
    may_be_temporary = not path or path.startswith(temporary_directory)
    if (is_disk_full(error) and may_be_temporary) or "No usable temporary" in str(error):
        location = f"in the temporary directory {temporary_directory}"
        if not path:
            location += ", or for the output"
        return f"No space is left {location}. Free some, or set TMPDIR to another directory."

    if not isinstance(error, OSError):
        return None
    if path and error.strerror:
        return f"Cannot use {path}: {error.strerror.rstrip('.')}."
    return str(error) or repr(error)


def describe_failure(error: BaseException) -> str:
    """Return a failed task's message for luigid: the cause, followed by the traceback only if `error` is a bug."""
    if isinstance(error, GrmsError):
        return str(error)
    traceback_text = "".join(traceback.format_exception(error))
    return describe_system_error(error) or f"{type(error).__name__}: {error}\n\n{traceback_text}"
