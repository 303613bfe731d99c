"""Digests of values and files, and the snapshot that a run takes of its input files."""

import io
import json
from dataclasses import dataclass

import xxhash

from grms_luigi.errors import InputError
from grms_luigi.ingestion.discovery import discover_files
from grms_luigi.mapreduce.run_context import cache_per_run
from grms_luigi.storage import FileEntry, get_storage

CHECKSUM_BUFFER_BYTES = 1 << 18


def compute_digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def compute_checksum(file: FileEntry) -> str:
    """Hash a local file. A remote file is immutable and its storage verifies reads, so its version suffices."""
    storage = get_storage(file.path)
    if not storage.is_local:
        return file.version
    content_hash = xxhash.xxh3_128()
    buffer = memoryview(bytearray(min(file.size + 1, CHECKSUM_BUFFER_BYTES)))
    with storage.open_reader(file.path) as stream:
        while byte_count := stream.readinto(buffer):  # type: ignore[attr-defined]
            content_hash.update(buffer[:byte_count])
    return content_hash.hexdigest()


def _compute_identity(file: FileEntry) -> str:
    storage = get_storage(file.path)
    try:
        storage.check_closed(file.path)
        checksum = compute_checksum(file)
    except io.UnsupportedOperation:
        raise InputError(
            f"{file.path} is a pipe, and GRMS reads its input more than once. Save it to a file."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {file.path}: {error.strerror or error}.") from error
    return f"{file.name} {checksum}" if storage.is_local else f"{file.path} {file.size} {checksum}"


@dataclass(frozen=True)
class InputSnapshot:
    files: list[FileEntry]
    identities: list[str]

    @property
    def digest(self) -> str:
        return compute_digest(self.identities)

    def check_unchanged(self) -> None:
        """Raise if a file has changed. Timestamps catch a reverted change, and checksums one within a clock tick."""
        for file, identity in zip(self.files, self.identities, strict=True):
            if get_storage(file.path).stat(file.path) != file or _compute_identity(file) != identity:
                raise InputError(f"{file.path} changed while it was being read. Run again once it is fully written.")


@cache_per_run
def snapshot_inputs(*paths: str, hint: str | None = None) -> InputSnapshot:
    """Return the files at `paths` as this run first saw them. `hint` replaces the advice for a missing file."""
    options = {} if hint is None else {"hint": hint}
    try:
        files = [file for path in paths for file in discover_files(path, **options)]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or paths[0]}: {error.strerror or error}.") from error
    return InputSnapshot(files, [_compute_identity(file) for file in files])
