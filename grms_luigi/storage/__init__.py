"""One interface to files on a local disk, on HDFS or in an object store."""

from grms_luigi.storage.base import FileEntry, Storage
from grms_luigi.storage.local import copy_permissions
from grms_luigi.storage.process import ProcessIdentity
from grms_luigi.storage.target import (
    StoredTarget,
    get_storage,
    get_workdir_storage,
    resolve_real_path,
    to_absolute_path,
)

__all__ = [
    "FileEntry",
    "ProcessIdentity",
    "Storage",
    "StoredTarget",
    "copy_permissions",
    "get_storage",
    "get_workdir_storage",
    "resolve_real_path",
    "to_absolute_path",
]
