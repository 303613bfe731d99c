"""Storage on the local disk."""

import errno
import logging
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from grms_luigi.storage.base import FileEntry, Storage, map_open_file
from grms_luigi.storage.process import ProcessIdentity

logger = logging.getLogger("grms")


def copy_permissions(source_path: str, file: BinaryIO) -> None:
    """Give `file` the group and mode of `source_path`, so that replacing a private file does not expose it."""
    if not hasattr(os, "fchown") or not os.path.exists(source_path):  # on Windows, files inherit permissions
        return
    status = os.stat(source_path)
    with suppress(PermissionError):  # this user may not be in the group
        os.fchown(file.fileno(), -1, status.st_gid)
    os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))


class LocalStorage(Storage):
    is_local = True

    def stat(self, path: str) -> FileEntry | None:
        try:
            status = os.stat(path)
        except FileNotFoundError, NotADirectoryError:
            return None
        # The ctime changes even when a tool restores the mtime.
        version = f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        return FileEntry(path, status.st_size, stat.S_ISDIR(status.st_mode), version)

    def list_entries(self, directory: str) -> list[FileEntry]:
        try:
            names = sorted(os.listdir(directory))
        except FileNotFoundError, NotADirectoryError:
            return []
        entries = (self.stat(f"{directory.removesuffix('/')}/{name}") for name in names)
        return [entry for entry in entries if entry is not None]

    def mkdir(self, path: str, parents: bool = True, raise_if_exists: bool = False) -> None:
        Path(path).mkdir(parents=parents, exist_ok=not raise_if_exists)

    def remove(self, path: str, recursive: bool = True, skip_trash: bool = True) -> None:
        with suppress(FileNotFoundError):
            if os.path.islink(path) or not os.path.isdir(path):
                os.remove(path)
            elif recursive:
                shutil.rmtree(path)
            else:
                os.rmdir(path)

    def move(self, path: str, dest: str) -> None:
        if os.path.isdir(dest):
            raise FileExistsError(f"The directory {dest} already exists")
        os.replace(path, dest)

    def open_reader(self, path: str, offset: int = 0) -> BinaryIO:
        file = open(path, "rb")  # noqa: SIM115 (the caller closes it)
        file.seek(offset)
        return file

    def open_writer(self, path: str) -> BinaryIO:
        self.mkdir(os.path.dirname(path))
        return open(path, "wb")

    def map_file(self, path: str) -> memoryview:
        with open(path, "rb") as file:
            # Windows cannot rename or delete a directory while a file in it is mapped.
            return memoryview(file.read()) if os.name == "nt" else map_open_file(file)

    def _set_mode(self, path: str, mode: int) -> None:
        try:
            os.chmod(path, mode)
        except OSError as error:  # FAT and some shares have no modes, and another user may own a container's volume
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise

    @contextmanager
    def acquire_lock(self, path: str, *, blocking: bool = True) -> Iterator[None]:
        from filelock import FileLock, Timeout

        lock = FileLock(path)
        holder_path = Path(f"{path}.holder")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if not blocking:
                raise BlockingIOError(errno.EAGAIN, "Another process holds the lock", path) from None
            holder = holder_path.read_text() if holder_path.exists() else "a run"
            logger.warning("Waiting for %s, held by %s.", path, holder)
            lock.acquire()
        try:
            holder_path.write_text(str(ProcessIdentity.get_current()))
            yield
        finally:
            lock.release()
