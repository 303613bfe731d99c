"""HDFS through `hadoop fs`, and the translation of Hadoop's errors.

Each call starts a JVM, but works wherever Hadoop's own client does.
"""

import errno
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, BinaryIO

from grms_luigi.storage.base import BUFFER_BYTES, ChunkStream, FileEntry, Storage, open_chunk_reader, open_chunk_writer
from grms_luigi.storage.hdfs.cluster_config import get_hadoop_command, qualify_url
from grms_luigi.storage.hdfs.lock import acquire_claim_lock

HADOOPCLI_HINT = "To access HDFS only through the hadoop command, set client = hadoopcli under [hdfs]."

_ERRNO_BY_PATTERN = {
    r"ParentNotDirectoryException|[Ii]s not a directory": errno.ENOTDIR,
    r"Path is not a file|exists as a directory|Is a directory": errno.EISDIR,
    r"FileNotFoundException|No such file or directory": errno.ENOENT,
    r"FileAlreadyExistsException|File exists": errno.EEXIST,
    r"PathIsNotEmptyDirectoryException|Directory is not empty": errno.ENOTEMPTY,
    r"QuotaExceededException|quota .* is exceeded": errno.EDQUOT,
    r"AccessControlException|Permission denied": errno.EACCES,
}


def build_open_file_error(path: str) -> OSError:
    """Return the error for a file under construction, whose last block the NameNode does not yet know."""
    hint = "Run again once it is closed. If its writer has died, close it with hdfs debug recoverLease -path"
    return OSError(errno.EBUSY, f"The file is still being written. {hint}", path)


def translate_hadoop_error(error_text: str, path: str) -> OSError:
    """Convert an error from a NameNode, WebHDFS or the `hadoop` command, without its Java stack trace."""
    lines = [line for line in error_text.splitlines() if line.strip() and not line.startswith("\t")]
    message = " ".join(lines[-3:])
    if "is under construction" in message:
        return build_open_file_error(path)
    code = next((code for pattern, code in _ERRNO_BY_PATTERN.items() if re.search(pattern, message)), errno.EIO)
    if "SIMPLE authentication is not enabled" in message:
        message += f" {HADOOPCLI_HINT}"
    return OSError(code, message, path)


def escape_glob(url: str) -> str:
    """Qualify and escape `url`, since Hadoop's tools treat every path as a glob."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", qualify_url(url))


def build_entry(path: str, size: int, modification_time: int, *, is_directory: bool) -> FileEntry:
    return FileEntry(path, size, is_directory, f"{size}-{modification_time}")


@contextmanager
def _start_command(path: str, *arguments: str, stdin: int | None = None, stdout: int | None = None) -> Iterator[Any]:
    """Yield the process of `hadoop fs ARGUMENTS`, and raise its failure as an `OSError` about `path`."""
    command = [*get_hadoop_command(), "fs", *arguments]
    with tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr)
        except OSError as error:  # a FileNotFoundError would look like a missing file on HDFS
            raise OSError(f"Cannot run {command[0]}. Set command under [hadoop] to its path.") from error
        try:
            with process:
                try:
                    yield process
                except BaseException as error:
                    if not isinstance(error, BrokenPipeError):
                        process.kill()
                    raise
        except BrokenPipeError:
            if process.wait() == 0:  # otherwise the command failed, and its stderr has the cause
                raise
        if process.returncode:
            stderr.seek(0)
            raise translate_hadoop_error(stderr.read().decode(errors="replace"), path)


def _run_command(path: str, *arguments: str) -> str:
    with _start_command(path, *arguments, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
    return output.decode()


def _stat_glob(path: str, pattern: str) -> list[FileEntry]:
    """Return the entries that match `pattern`, with their base names for paths."""
    try:
        listing = _run_command(path, "-stat", "/%F/%b/%Y/%n/", pattern)
    except FileNotFoundError, NotADirectoryError:
        return []
    statuses = re.findall(r"^/([a-z ]+)/(\d+)/(\d+)/([^/]*)/$", listing, re.MULTILINE)
    return sorted(
        build_entry(name, int(size), int(modification_time), is_directory=file_type == "directory")
        for file_type, size, modification_time, name in statuses
    )


def _read_chunks(path: str, offset: int) -> ChunkStream:
    with _start_command(path, "-cat", escape_glob(path), stdout=subprocess.PIPE) as process:
        while chunk := process.stdout.read(BUFFER_BYTES):
            yield chunk[offset:]
            offset = max(0, offset - len(chunk))


class CommandStorage(Storage):
    is_on_cluster = True

    def stat(self, path: str) -> FileEntry | None:
        entries = _stat_glob(path, escape_glob(path))
        return entries[0]._replace(path=path) if entries else None

    def list_entries(self, directory: str) -> list[FileEntry]:
        entries = _stat_glob(directory, f"{escape_glob(directory).rstrip('/')}/*")
        return [entry._replace(path=f"{directory.removesuffix('/')}/{entry.name}") for entry in entries]

    def mkdir(self, path: str, parents: bool = True, raise_if_exists: bool = False) -> None:
        if raise_if_exists and self.exists(path):
            raise FileExistsError(errno.EEXIST, "File exists", path)
        if parents or not self.isdir(path):
            self._create_directory(path, parents=parents)

    def _create_directory(self, path: str, *, parents: bool) -> None:
        options = ["-p"] if parents else []
        _run_command(path, "-mkdir", *options, escape_glob(path))

    def remove(self, path: str, recursive: bool = True, skip_trash: bool = True) -> None:
        if recursive or not self.isdir(path):
            _run_command(path, "-rm", "-r", "-f", "-skipTrash", escape_glob(path))
        else:
            _run_command(path, "-rmdir", escape_glob(path))

    def move(self, path: str, dest: str) -> None:
        """Rename `path`. The command cannot replace a file atomically, so `dest` is briefly missing."""
        if replaced_entry := self.stat(dest):
            if replaced_entry.is_directory or self.require_entry(path).is_directory:
                raise FileExistsError(errno.EEXIST, "File exists", dest)
            self.remove(dest)
        _run_command(path, "-mv", escape_glob(path), escape_glob(dest))

    def _set_mode(self, path: str, mode: int) -> None:
        _run_command(path, "-chmod", f"{mode:o}", escape_glob(path))

    def check_closed(self, path: str) -> None:
        _run_command(path, "-checksum", escape_glob(path))  # the only command that rejects an open file

    def open_reader(self, path: str, offset: int = 0) -> BinaryIO:
        return open_chunk_reader(partial(_read_chunks, path), self._require_file(path).size, offset)

    @contextmanager
    def open_writer(self, path: str) -> Iterator[BinaryIO]:
        self._reject_directory(path)  # the command would write a file into it
        self.mkdir(path.rpartition("/")[0])
        with (
            _start_command(path, "-put", "-f", "-d", "-", escape_glob(path), stdin=subprocess.PIPE) as process,
            open_chunk_writer(process.stdin.write) as file,
        ):
            yield file

    def acquire_lock(self, path: str, *, blocking: bool = True) -> AbstractContextManager[None]:
        return acquire_claim_lock(self, path, blocking=blocking)
