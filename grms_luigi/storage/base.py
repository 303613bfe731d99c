"""The storage interface, and the file objects that its backends share. Paths are absolute local paths or URLs."""

import errno
import io
import json
import mmap
import os
import shutil
import tempfile
import uuid
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO, NamedTuple, cast

from luigi.target import FileSystem

BUFFER_BYTES = 1 << 20
MAX_CHUNK_BYTES = 16 * BUFFER_BYTES

type ChunkStream = Generator[bytes | memoryview]


class FileEntry(NamedTuple):
    path: str
    size: int
    is_directory: bool
    version: str  # changes whenever the file is written

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Storage(FileSystem):
    """A Luigi `FileSystem`, so that it can be the `fs` of an `HdfsTarget`. Failures raise `OSError`."""

    is_local = False
    is_on_cluster = False  # whether Hadoop's nodes can read it

    @abstractmethod
    def stat(self, path: str) -> FileEntry | None:
        """Return the entry at `path`, or None if it does not exist."""

    @abstractmethod
    def list_entries(self, directory: str) -> list[FileEntry]:
        """Return the children of `directory` sorted by name, or an empty list if it does not exist."""

    @abstractmethod
    def mkdir(self, path: str, parents: bool = True, raise_if_exists: bool = False) -> None: ...

    @abstractmethod
    def remove(self, path: str, recursive: bool = True, skip_trash: bool = True) -> None:
        """Delete a file or directory, if it exists."""

    @abstractmethod
    def move(self, path: str, dest: str) -> None:
        """Rename atomically. A file replaces a file; a directory never replaces, or nests in, another."""

    @abstractmethod
    def open_reader(self, path: str, offset: int = 0) -> BinaryIO:
        """Return a buffered stream positioned at byte `offset`."""

    @abstractmethod
    def open_writer(self, path: str) -> AbstractContextManager[BinaryIO]:
        """Write a new file in place, creating its parent directories."""

    @abstractmethod
    def acquire_lock(self, path: str, *, blocking: bool = True) -> AbstractContextManager[None]:
        """Hold the lock at `path`, logging its holder while waiting. A killed process leaves no stale lock.

        Raises:
            BlockingIOError: The lock is held and `blocking` is False.
        """

    @abstractmethod
    def _set_mode(self, path: str, mode: int) -> None: ...

    def make_private(self, path: str) -> None:
        """Restrict a file or directory to its owner. A missing `path` is created as a directory."""
        entry = self.stat(path)
        if entry is None:
            self.mkdir(path)
        is_file = entry is not None and not entry.is_directory
        self._set_mode(path, 0o600 if is_file else 0o700)

    def check_closed(self, path: str) -> None:
        """Raise `OSError` if the storage knows that the file is still open for writing."""

    def check_root_exists(self, path: str) -> None:
        """Raise `OSError` if `path` is in a bucket that does not exist."""

    def map_file(self, path: str) -> memoryview:
        """Map the whole file into memory, read-only."""
        with self.open_reader(path) as file, tempfile.TemporaryFile() as local_copy:
            shutil.copyfileobj(file, local_copy, BUFFER_BYTES)
            local_copy.flush()
            return map_open_file(local_copy)

    def require_entry(self, path: str) -> FileEntry:
        entry = self.stat(path)
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        return entry

    def _require_file(self, path: str) -> FileEntry:
        entry = self.require_entry(path)
        if entry.is_directory:
            raise IsADirectoryError(errno.EISDIR, "Is a directory", path)
        return entry

    def _reject_directory(self, path: str) -> None:
        if self.isdir(path):
            raise IsADirectoryError(errno.EISDIR, "Is a directory", path)

    def exists(self, path: str) -> bool:
        return self.stat(path) is not None

    def isdir(self, path: str) -> bool:
        entry = self.stat(path)
        return entry is not None and entry.is_directory

    def listdir(self, path: str) -> list[str]:
        return [entry.path for entry in self.list_entries(path)]

    def rename_dont_move(self, path: str, dest: str) -> None:
        self.move(path, dest)

    @contextmanager
    def open_atomic_writer(self, path: str) -> Iterator[BinaryIO]:
        """Write a temporary file and rename it, so that readers see the previous file or the complete new one."""
        directory, _, name = path.rpartition("/")
        temporary_path = f"{directory}/.{name}.grms-draft-{uuid.uuid4().hex[:8]}"
        try:
            with self.open_writer(temporary_path) as file:
                yield file
            self.move(temporary_path, path)
        except BaseException:
            self.remove(temporary_path)
            raise

    def read_json(self, path: str) -> Any:
        """Return the parsed file, or None if it is missing or truncated."""
        try:
            with self.open_reader(path) as file:
                return json.load(file)
        except FileNotFoundError, NotADirectoryError, ValueError:
            return None

    def write_json(self, path: str, value: object) -> None:
        with self.open_atomic_writer(path) as file:
            file.write(json.dumps(value, indent=2).encode() + b"\n")


def map_open_file(file: BinaryIO) -> memoryview:
    """Map `file` read-only. Pages load on access, and are unmapped when the last view is released."""
    if os.fstat(file.fileno()).st_size == 0:
        return memoryview(b"")
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class _ChunkReader(io.RawIOBase):
    def __init__(self, read_chunks: Callable[[int], ChunkStream], size: int, offset: int) -> None:
        self._read_chunks = read_chunks
        self._size = size
        self._restart_at(offset)

    def _restart_at(self, offset: int) -> None:
        self._offset = offset
        self._chunks = self._read_chunks(offset)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}
        new_offset = origins[whence] + offset
        if new_offset != self._offset:
            self._chunks.close()
            self._restart_at(new_offset)
        return new_offset

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            try:
                self._unread = memoryview(next(filter(None, self._chunks), b""))
            except BaseException:
                self._restart_at(self._offset)  # an exhausted generator would look like the end of the file
                raise
        byte_count = min(len(buffer), len(self._unread))
        buffer[:byte_count] = self._unread[:byte_count]
        self._unread = self._unread[byte_count:]
        self._offset += byte_count
        return byte_count

    def close(self) -> None:
        self._chunks.close()
        super().close()


class _ChunkWriter(io.RawIOBase):
    def __init__(self, send_chunk: Callable[[memoryview], object]) -> None:
        self._send_chunk = send_chunk
        self._offset = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def write(self, data: Any) -> int:
        chunk = memoryview(data).cast("B")[:MAX_CHUNK_BYTES]
        if chunk:
            self._send_chunk(chunk)
        self._offset += len(chunk)
        return len(chunk)


def open_chunk_reader(read_chunks: Callable[[int], ChunkStream], size: int, offset: int) -> BinaryIO:
    """Return a seekable file over `read_chunks(offset)`, which yields the bytes from `offset` to the end."""
    return cast(BinaryIO, io.BufferedReader(_ChunkReader(read_chunks, size, offset), BUFFER_BYTES))


def open_chunk_writer(send_chunk: Callable[[memoryview], object]) -> BinaryIO:
    return cast(BinaryIO, io.BufferedWriter(_ChunkWriter(send_chunk), BUFFER_BYTES))
