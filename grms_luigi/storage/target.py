"""The mapping from a path to its storage backend, and the Luigi target that works on every backend."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from luigi.contrib.hdfs import HdfsTarget

from grms_luigi.errors import SettingError
from grms_luigi.storage.base import Storage
from grms_luigi.storage.local import LocalStorage
from grms_luigi.storage.object_store import ObjectStorage

_SCHEME_PATTERN = re.compile(r"([\w+:]{2,})://")  # a single letter is a Windows drive
_DOWNLOAD_HINT = "Download it first, since HTTP does not reliably report when a file has changed."
_UNSUPPORTED_SCHEME_HINTS = {"file": "Use the plain local path.", "http": _DOWNLOAD_HINT, "https": _DOWNLOAD_HINT}


def _create_hdfs_storage() -> Storage:
    """Return the configured client. Both are stateless, so they are safe across threads, forks and pickles."""
    from grms_luigi.storage.hdfs.cluster_config import get_luigi_setting
    from grms_luigi.storage.hdfs.command import CommandStorage

    if get_luigi_setting("hdfs", "client") == "hadoopcli":
        return CommandStorage()
    from grms_luigi.storage.hdfs.namenode import SnakebiteStorage

    return SnakebiteStorage()


_STORAGE_FACTORIES = {"": LocalStorage, "hdfs": _create_hdfs_storage}  # fsspec handles every other scheme


def _parse_scheme(path: str) -> str:
    match = _SCHEME_PATTERN.match(path)
    return match[1] if match else ""


def get_storage(path: str) -> Storage:
    return _STORAGE_FACTORIES.get(_parse_scheme(path), ObjectStorage)()


def get_workdir_storage(path: str) -> Storage:
    """Return the storage for `path`, which must support locks and atomic directory renames."""
    scheme = _parse_scheme(path)
    if scheme not in _STORAGE_FACTORIES:
        raise SettingError(f"The workdir must be local or on HDFS (hdfs://), and cannot be on {scheme}://.")
    return get_storage(path)


def to_absolute_path(path: str) -> str:
    """Return a URL or an absolute local path, with forward slashes on every platform."""
    scheme = _parse_scheme(path)
    if scheme in _UNSUPPORTED_SCHEME_HINTS:
        raise SettingError(f"GRMS cannot use {scheme}:// here. {_UNSUPPORTED_SCHEME_HINTS[scheme]}")
    if scheme:
        return path.rstrip("/")
    # No shell expands the ~ in a config file, or in `--output=~/x`.
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def resolve_real_path(path: str) -> str:
    """Return the absolute path with symbolic links resolved."""
    absolute_path = to_absolute_path(path)
    return absolute_path if _parse_scheme(path) else os.path.realpath(absolute_path).replace(os.sep, "/")


class StoredTarget(HdfsTarget):
    """A file or directory. Luigi's own class would start a JVM for each call, whatever its `fs`."""

    fs: Storage
    is_tmp = False  # Luigi's `__del__` reads it, even if `path` was rejected before Luigi's `__init__` ran

    def __init__(self, path: str) -> None:
        path = to_absolute_path(path)
        super().__init__("/", fs=get_storage(path))  # Luigi rejects a colon, which a local path may contain
        self.path = path

    def open(self, mode: str = "r") -> Any:
        """Open as UTF-8 text or as bytes. A write is committed when its `with` block exits."""
        match mode:
            case "r":
                return io.TextIOWrapper(self.fs.open_reader(self.path), "utf-8")
            case "rb":
                return self.fs.open_reader(self.path)
            case "w":
                return self._open_text_writer()
            case "wb":
                return self.fs.open_atomic_writer(self.path)
        raise ValueError(f"mode={mode!r} is not supported. A target opens with r, rb, w or wb.")

    @contextmanager
    def _open_text_writer(self) -> Iterator[IO[str]]:
        with self.fs.open_atomic_writer(self.path) as file:
            text_file = io.TextIOWrapper(file, "utf-8", newline="\n")
            yield text_file
            text_file.detach()
