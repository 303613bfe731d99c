"""Storage on S3 and other fsspec stores. It holds inputs and published files, but never a workdir."""

import errno
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any, BinaryIO

from grms_luigi.errors import GrmsError, SettingError, StorageError
from grms_luigi.storage.base import BUFFER_BYTES, MAX_CHUNK_BYTES, ChunkStream, FileEntry, Storage, open_chunk_reader

# In a bucket an upload is atomic, there are no directories, and a rename is a copy.
_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
_VERSION_KEYS = ("etag", "generation", "lastmodified", "last_modified", "mtime", "modify")
_MAX_UPLOAD_NAME_LENGTH = 100


class ObjectStoreError(StorageError, OSError):
    """The store rejected a request, or is unreachable."""


def _get_client(url: str) -> Any:
    """Return the fsspec file system for `url`. fsspec caches one for each process and address."""
    scheme, _, location = url.partition("://")
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        hint = f"{error}."
        if scheme.startswith("s3"):
            hint = "Install GRMS with the extra [s3], or pip install s3fs."
        elif error.name == "fsspec":
            hint = f"Install fsspec and its package for {scheme}://."
        raise SettingError(f"A package that {scheme}:// requires is missing. {hint}") from None
    except ValueError:
        raise SettingError(f"GRMS cannot use {scheme}:// here. Use a local path, hdfs:// or s3://.") from None
    authority = location.partition("/")[0]
    return fsspec.url_to_fs(f"{scheme}://{authority}")[0]


@contextmanager
def _use_client(url: str) -> Iterator[Any]:
    """Yield the client for `url`, and convert its own errors, such as for missing credentials, to `OSError`."""
    try:
        yield _get_client(url)
    except GrmsError:
        raise
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, f"No such file or bucket ({error})", url) from error
    except Exception as error:
        code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        raise ObjectStoreError(code, str(error).rstrip(".") or repr(error), url) from error


def _build_entry(client: Any, path: str, info: Mapping[str, Any]) -> FileEntry:
    metadata = {key.lower(): value for key, value in info.items()}
    version = next((metadata[key] for key in _VERSION_KEYS if metadata.get(key)), "")
    if not version and metadata.get("created"):
        version = metadata["created"]
        if info["type"] == "file":  # overwriting a file may keep its creation time
            with suppress(NotImplementedError):
                version = client.modified(path)
    if isinstance(version, datetime):  # some stores return a datetime from one call, and a number from another
        version = version.timestamp()
    return FileEntry(path, info["size"] or 0, info["type"] == "directory", f"{info['size']}-{version}")


def _is_in_bucket(url: str) -> bool:
    return url.partition("://")[0] in _BUCKET_SCHEMES


def _read_chunks(path: str, size: int, offset: int) -> ChunkStream:
    """Yield chunks of doubling size, since most readers need either the first lines of a file or all of it."""
    request_bytes = BUFFER_BYTES
    with _use_client(path) as client, client.open(path, "rb", cache_type="none") as file:
        file.seek(offset)
        while offset < size:
            chunk = file.read(request_bytes)
            if not chunk:
                raise OSError(f"Unexpected end of file at byte {offset} of {size}")
            yield chunk
            offset += len(chunk)
            request_bytes = min(2 * request_bytes, MAX_CHUNK_BYTES)


def _list_children(client: Any, directory: str) -> list[FileEntry]:
    """In a bucket a key may have `//`, and a name may be both an object and a directory."""
    prefix = client._strip_protocol(directory).strip("/") + "/"
    listing = {(info["name"].lstrip("/"), info["type"]): info for info in client.ls(directory, detail=True)}
    if _is_in_bucket(directory) and (prefix, "directory") in listing:  # fsspec cannot list a directory with no name
        for key, info in client.find(directory, detail=True).items():
            if match := re.match(rf"({re.escape(prefix)}/+[^/]+)(/?)", key):
                child_info = {"type": "directory", "size": 0} if match[2] else info
                listing[match[1], child_info["type"]] = child_info
    entries = []
    for (key, entry_type), info in listing.items():
        # A web console creates a directory as an empty object, with or without a final slash.
        is_marker = entry_type == "file" and not info["size"] and (key, "directory") in listing
        if key.rstrip("/").startswith(prefix) and not is_marker:
            entries.append(_build_entry(client, f"{directory}/{key.removeprefix(prefix).rstrip('/')}", info))
    return sorted(entries)


class ObjectStorage(Storage):
    def stat(self, path: str) -> FileEntry | None:
        with suppress(FileNotFoundError), _use_client(path) as client:
            client.invalidate_cache()
            entry = _build_entry(client, path, client.info(path))
            if _is_in_bucket(path) and not entry.is_directory and not entry.size:
                with suppress(PermissionError):  # a reader of single objects may not list them
                    return entry._replace(is_directory=bool(_list_children(client, path)))
            return entry
        return None

    def list_entries(self, directory: str) -> list[FileEntry]:
        if _is_in_bucket(directory) or self.isdir(directory):
            with suppress(FileNotFoundError), _use_client(directory) as client:
                client.invalidate_cache()
                return _list_children(client, directory)
        return []

    def check_root_exists(self, path: str) -> None:
        scheme, _, location = path.partition("://")
        bucket = f"{scheme}://{location.partition('/')[0]}"
        with suppress(ObjectStoreError):  # a policy may allow only one prefix of the bucket
            if _is_in_bucket(path) and not self.exists(bucket):
                raise FileNotFoundError(f"the bucket {bucket} does not exist. Create it, or correct its name.")

    def mkdir(self, path: str, parents: bool = True, raise_if_exists: bool = False) -> None:
        if raise_if_exists and self.exists(path):
            raise FileExistsError(errno.EEXIST, "File exists", path)
        if not _is_in_bucket(path):  # makedirs would create a mistyped bucket
            with _use_client(path) as client:
                client.makedirs(path, exist_ok=True)

    def remove(self, path: str, recursive: bool = True, skip_trash: bool = True) -> None:
        """Delete one file at a time, since fsspec's `rm` treats `path` as a glob."""
        entry = self.stat(path)
        if entry is None:
            return
        children = self.list_entries(path) if entry.is_directory else []
        if children and not recursive:
            raise OSError(errno.ENOTEMPTY, "Directory not empty", path)
        for child in children:
            self.remove(child.path)
        with _use_client(path) as client:
            if not entry.is_directory:
                client.rm_file(path)
            elif not _is_in_bucket(path):
                client.rmdir(path)

    def move(self, path: str, dest: str) -> None:
        self._require_file(path)
        self._reject_directory(dest)
        with _use_client(path) as client:
            if _is_in_bucket(path):
                client.cp_file(path, dest)
                client.rm_file(path)
            else:
                client.mv(path, dest)

    def open_reader(self, path: str, offset: int = 0) -> BinaryIO:
        size = self._require_file(path).size
        return open_chunk_reader(partial(_read_chunks, path, size), size, offset)

    @contextmanager
    def open_writer(self, path: str) -> Iterator[BinaryIO]:
        """Upload a local copy, because fsspec's own stream commits partial data when its writer fails."""
        self._reject_directory(path)
        parent, _, name = path.rpartition("/")
        with tempfile.TemporaryDirectory(prefix="grms-upload-") as directory:
            local_path = f"{directory}/{name[-_MAX_UPLOAD_NAME_LENGTH:]}"  # its extension sets the content type
            with open(local_path, "wb") as file:
                yield file
            self.mkdir(parent)
            with _use_client(path) as client:
                client.put_file(local_path, path)

    def open_atomic_writer(self, path: str) -> AbstractContextManager[BinaryIO]:  # type: ignore[override]
        return self.open_writer(path) if _is_in_bucket(path) else super().open_atomic_writer(path)

    def acquire_lock(self, path: str, *, blocking: bool = True) -> AbstractContextManager[None]:
        raise OSError(errno.ENOTSUP, "An object store has no locks", path)

    def _set_mode(self, path: str, mode: int) -> None:
        """Do nothing: the store's own policy controls access."""
