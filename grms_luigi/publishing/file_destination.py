"""A published `.tsv`, `.csv` or `.parquet` file, and the metadata file that records it in the workdir."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from grms_luigi.databases.sql import compute_stable_hash
from grms_luigi.errors import SettingError, StorageError
from grms_luigi.publishing.destination import ProgressCallback, PublishRequest, check_path_writable
from grms_luigi.publishing.guards import Comparison, LiveResult, compare_with_live, raise_first_violation
from grms_luigi.publishing.table_spec import ResultSet, TableSpec
from grms_luigi.publishing.table_statistics import TableStatistics, format_current_time
from grms_luigi.storage import StoredTarget, copy_permissions, get_storage, resolve_real_path, to_absolute_path

FILE_EXTENSIONS = (".tsv", ".csv", ".parquet")
METADATA_DIRECTORY = "grms-published"
METADATA_FORMAT = 1
MAX_ERASURE_KEYS = 100


@dataclass(frozen=True, kw_only=True)
class FileMetadata:
    path: str
    size: int
    version: str  # changes whenever the file is written
    fingerprint: str
    column_names: tuple[str, ...]
    statistics: TableStatistics | None  # None if release 0.1 wrote the file
    format: int = METADATA_FORMAT
    erasure_keys: tuple[
        str, ...
    ] = ()  # each hashes a result's fingerprint and a file version without its excluded users

    def matches_file(self) -> bool:
        entry = get_storage(self.path).stat(self.path)
        return entry is not None and entry.size == self.size and entry.version == self.version

    def to_json(self) -> dict[str, object]:
        record = {
            "format": self.format,
            "fingerprint": self.fingerprint,
            "columns": list(self.column_names),
            "path": self.path,
            "size": self.size,
            "stamp": self.version,
        }
        if self.statistics:
            record["figures"] = self.statistics.to_json()
        if self.erasure_keys:
            record["cleared_for"] = list(self.erasure_keys)
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            format=record["format"],
            fingerprint=record["fingerprint"],
            column_names=tuple(record["columns"]),
            path=record["path"],
            size=record["size"],
            version=record["stamp"],
            statistics=TableStatistics.from_json(record["figures"]) if "figures" in record else None,
            erasure_keys=tuple(record.get("cleared_for", ())),
        )


def _read_metadata(metadata_path: str) -> FileMetadata | None:
    record = get_storage(metadata_path).read_json(metadata_path)
    return FileMetadata.from_json(record) if record and "path" in record else None


def get_metadata_path(workdir: str, file_path: str) -> str:
    return f"{to_absolute_path(workdir)}/{METADATA_DIRECTORY}/{compute_stable_hash(file_path)}.json"


def list_published_files(workdir: str) -> Iterator[FileMetadata]:
    for entry in get_storage(workdir).list_entries(f"{to_absolute_path(workdir)}/{METADATA_DIRECTORY}"):
        if entry.name.endswith(".json") and (metadata := _read_metadata(entry.path)):
            yield metadata


class FileDestination(StoredTarget):
    """A `Destination` and its own Luigi target. It exists only while the file matches its metadata."""

    def __init__(self, path: str, table_spec: TableSpec, fingerprint: str, workdir: str) -> None:
        self.extension = os.path.splitext(path)[1].lower()
        if self.extension not in FILE_EXTENSIONS:
            raise SettingError(f"The output {path} must end in .tsv, .csv or .parquet.")
        super().__init__(resolve_real_path(path))  # write through a symbolic link instead of replacing it
        self.name = self.path
        self.table_spec = table_spec
        self.fingerprint = fingerprint
        self._workdir_storage = get_storage(workdir)
        self._metadata_directory = f"{to_absolute_path(workdir)}/{METADATA_DIRECTORY}"
        self._metadata_path = get_metadata_path(workdir, self.path)

    def create_target(self) -> Self:
        return self

    def exists(self) -> bool:
        with self._translate_errors():
            metadata = _read_metadata(self._metadata_path)
            return (
                metadata is not None
                and metadata.matches_file()
                and metadata.format == METADATA_FORMAT
                and metadata.fingerprint == self.fingerprint
                and metadata.column_names == self.table_spec.column_names
            )

    def check_writable(self) -> None:
        with self._translate_errors():
            self.fs.check_root_exists(self.path)
            if self.fs.is_local:
                check_path_writable(self.path)
            elif self.fs.isdir(self.path):
                raise StorageError(f"Cannot write {self.path}: it is a directory.")

    def compare_result(self, request: PublishRequest) -> Comparison:
        from grms_luigi.publishing.file_formats import read_live_file

        result_set = request.result_set
        with self._translate_errors(), self._fetch_live_file() as local_path:
            metadata = _read_metadata(self._metadata_path)
            statistics = metadata.statistics if metadata else None
            live = None
            if local_path:
                is_unchanged = metadata is not None and metadata.matches_file()
                live = read_live_file(local_path, self.extension, self.table_spec, statistics, recount=not is_unchanged)
            if statistics and not live:  # a consumer has moved the file away, or emptied it
                live = LiveResult(statistics)
            comparison = compare_with_live(
                self.path, result_set, request.provenance, live, format_current_time(), request.max_drop
            )
            if not request.force and self.exists():
                return replace(comparison, is_live=True, violations=[])
            if local_path and not result_set.row_count:
                violation = f"The result is empty, and would replace {self.path}. {result_set.empty_reason or ''}"
                comparison.violations.insert(0, violation.strip())
            return comparison

    def publish_result(self, request: PublishRequest, report_progress: ProgressCallback) -> Comparison:
        self.check_writable()
        with self._translate_errors():
            self._workdir_storage.make_private(self._metadata_directory)
            with self._workdir_storage.acquire_lock(f"{self._metadata_path}.lock"):
                comparison = self.compare_result(request)
                if comparison.is_live:
                    return comparison
                if not request.force:
                    raise_first_violation([comparison])
                self.write_rows(request.result_set, report_progress)
                self._write_metadata(comparison.new)
        return comparison

    def write_rows(self, result_set: ResultSet, report_progress: ProgressCallback = lambda *_: None) -> None:
        """Replace the file atomically, with no guards and no metadata."""
        from grms_luigi.publishing.file_formats import WRITERS

        with self._translate_errors():
            self._remove_temporary_files()
            with self.fs.open_atomic_writer(self.path) as file:
                copy_permissions(self.path, file)
                WRITERS[self.extension](result_set, file, partial(report_progress, f"Writing {self.path}"))

    def needs_erasure(self, fingerprints: list[str]) -> bool:
        """Return whether the published file may hold the users that the results `fingerprints` exclude."""
        with self._translate_errors():
            metadata = _read_metadata(self._metadata_path)
            return metadata is not None and not set(self._compute_erasure_keys(fingerprints)) <= set(
                metadata.erasure_keys
            )

    def check_erasable(self) -> None:
        self.check_writable()

    def erase_users(self, user_ids: list[str], fingerprints: list[str]) -> None:
        """Rewrite the file without the rows of `user_ids`, if it has any."""
        from grms_luigi.publishing.file_formats import copy_without_users

        with (
            self._translate_errors(),
            self._workdir_storage.acquire_lock(f"{self._metadata_path}.lock"),
            self._fetch_live_file() as local_path,
            tempfile.TemporaryFile() as filtered_file,
        ):
            metadata = _read_metadata(self._metadata_path)
            if not local_path or not metadata:
                return
            self._remove_temporary_files()
            was_unchanged = metadata.matches_file()
            if counts := copy_without_users(local_path, self.extension, user_ids, filtered_file):
                self.check_writable()
                filtered_file.seek(0)
                with self.fs.open_atomic_writer(self.path) as file:
                    copy_permissions(self.path, file)
                    shutil.copyfileobj(filtered_file, file)
                if metadata.statistics:
                    metadata = replace(metadata, statistics=metadata.statistics.with_excluded_users(len(user_ids)))
                if was_unchanged:  # it is still GRMS's file, but no longer a whole result
                    entry = self.fs.require_entry(self.path)
                    statistics = replace(metadata.statistics, **counts) if metadata.statistics else None
                    metadata = replace(
                        metadata, size=entry.size, version=entry.version, fingerprint="", statistics=statistics
                    )
            erasure_keys = (*metadata.erasure_keys, *self._compute_erasure_keys(fingerprints))[-MAX_ERASURE_KEYS:]
            self._workdir_storage.write_json(
                self._metadata_path, replace(metadata, erasure_keys=erasure_keys).to_json()
            )

    def _compute_erasure_keys(self, fingerprints: list[str]) -> list[str]:
        entry = self.fs.stat(self.path)
        if entry is None:
            return []
        return [compute_stable_hash((fingerprint, entry.size, entry.version)) for fingerprint in fingerprints]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Cannot write {self.path}: {error}") from None

    @contextmanager
    def _fetch_live_file(self) -> Iterator[str | None]:
        """Yield the path of the live file or of a local copy, or None if there is no live file."""
        if not self.fs.exists(self.path):
            yield None
        elif self.fs.is_local:
            yield self.path
        else:
            with tempfile.TemporaryDirectory() as directory:
                with self.fs.open_reader(self.path) as remote_file, open(f"{directory}/live", "wb") as local_file:
                    shutil.copyfileobj(remote_file, local_file)
                yield local_file.name

    def _write_metadata(self, statistics: TableStatistics) -> None:
        entry = self.fs.stat(self.path)
        if entry is None:  # a consumer has already moved the file away
            self._workdir_storage.remove(self._metadata_path)
            return
        metadata = FileMetadata(
            path=self.path,
            size=entry.size,
            version=entry.version,
            fingerprint=self.fingerprint,
            column_names=self.table_spec.column_names,
            statistics=statistics,
        )
        self._workdir_storage.write_json(self._metadata_path, metadata.to_json())

    def _remove_temporary_files(self) -> None:
        """Remove what `open_atomic_writer` left for this path in a killed run."""
        directory, _, file_name = self.path.rpartition("/")
        for entry in self.fs.list_entries(directory or "/"):
            if re.fullmatch(rf"\.{re.escape(file_name)}\.grms-draft-[0-9a-f]{{8}}", entry.name):
                self.fs.remove(entry.path)
