"""A job's output: a directory of part files, and the manifest that validates them."""

import io
import json
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, override

from grms_luigi.errors import JobError
from grms_luigi.mapreduce.inputs import compute_checksum, compute_digest
from grms_luigi.mapreduce.resources import get_usable_cores
from grms_luigi.mapreduce.run_context import cache_per_run, run_context
from grms_luigi.storage import FileEntry, StoredTarget

MANIFEST_NAME = "_manifest.json"
MIN_PARALLEL_CHECKSUM_BYTES = 16 << 20
READ_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Manifest:
    run_id: str
    seconds: float | None
    part_sizes: Mapping[str, int] = field(default_factory=dict)
    checksums: Mapping[str, str] = field(default_factory=dict)
    index_version: str | None = None
    index_dependencies: Mapping[str, str | None] = field(default_factory=dict)  # index versions, by output name
    counters: Mapping[str, int] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)  # the task's own keys, stored beside the others

    def to_json(self) -> dict[str, object]:
        record: dict[str, object] = {
            **self.metadata,
            "seconds": self.seconds,
            "run": self.run_id,
            "read_with": self.index_dependencies,
            "parts": self.part_sizes,
            "checksums": self.checksums,
        }
        if self.index_version is not None:
            record["numbering"] = self.index_version
        if self.counters:
            record["counters"] = self.counters
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        remaining = dict(record)
        return cls(
            run_id=remaining.pop("run"),
            seconds=remaining.pop("seconds", None),
            part_sizes=remaining.pop("parts"),
            checksums=remaining.pop("checksums", {}),
            index_version=remaining.pop("numbering", None),
            index_dependencies=remaining.pop("read_with", {}),
            counters=remaining.pop("counters", {}),
            metadata=remaining,
        )


def _compute_checksums(*files: FileEntry) -> dict[str, str]:
    if sum(file.size for file in files) < MIN_PARALLEL_CHECKSUM_BYTES:
        return {file.name: compute_checksum(file) for file in files}
    with ThreadPoolExecutor(get_usable_cores()) as pool:
        checksums = pool.map(compute_checksum, files)
        return {file.name: checksum for file, checksum in zip(files, checksums, strict=True)}


_compute_checksums_once = cache_per_run(_compute_checksums)


class ChunkStream(io.RawIOBase):
    """A binary stream over a generator of byte strings."""

    def __init__(self, chunks: Generator[bytes]) -> None:
        self._chunks = chunks
        self._current_chunk = io.BytesIO()

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Any) -> int:
        if byte_count := self._current_chunk.readinto(buffer):
            return byte_count
        self._current_chunk = io.BytesIO(next(filter(None, self._chunks), b""))
        return self._current_chunk.readinto(buffer)

    @override
    def close(self) -> None:
        self._chunks.close()
        super().close()


class JobOutput(StoredTarget):
    """A job's output directory, which `open()` reads as one text file.

    A temporary output has no manifest yet. `render_text` gives the text form of parts that are not text.
    """

    def __init__(
        self, path: str, *, is_temporary: bool = False, render_text: Callable[[], Iterator[bytes]] | None = None
    ) -> None:
        super().__init__(path)
        self.is_temporary = is_temporary
        self._render_text = render_text

    @override
    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_render_text": None}  # it references a task, which a node does not need

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_text(self) -> bool:
        return self._render_text is None

    def _list_part_files(self) -> list[FileEntry]:
        return [entry for entry in self.fs.list_entries(self.path) if entry.name.startswith("part-")]

    def _read_matching_manifest(self, part_files: list[FileEntry]) -> Manifest | None:
        record = self.fs.read_json(f"{self.path}/{MANIFEST_NAME}")
        if not isinstance(record, dict):
            return None
        stored_digest = record.pop("digest", None)
        if stored_digest != compute_digest(record):
            return None
        manifest = Manifest.from_json(record)
        return manifest if manifest.part_sizes == {file.name: file.size for file in part_files} else None

    def read_manifest(self) -> Manifest | None:
        """Return the manifest, or None unless every part exists with its recorded size. It reads no part."""
        return self._read_matching_manifest(self._list_part_files())

    def _require_manifest(self) -> Manifest:
        manifest = self.read_manifest()
        if manifest is None:
            raise JobError(f"{self.path} was removed or damaged during the run. Run again to rebuild it.")
        return manifest

    def read_metadata[MetadataT](self, parse: Callable[[Mapping[str, Any]], MetadataT]) -> MetadataT:
        """Return what the task's `build_metadata()` recorded, converted by `parse`."""
        return parse(self._require_manifest().metadata)

    def read_index_version(self) -> str | None:
        manifest = self.read_manifest()
        return manifest.index_version if manifest else None

    def write_manifest(self, manifest: Manifest) -> None:
        """Store `manifest` with the sizes and checksums of the parts, and with a digest of itself."""
        part_files = self._list_part_files()
        part_sizes = {file.name: file.size for file in part_files}
        record = replace(manifest, part_sizes=part_sizes, checksums=_compute_checksums(*part_files)).to_json()
        digest = compute_digest(json.loads(json.dumps(record)))  # JSON converts integer keys, which changes their order
        self.fs.write_json(f"{self.path}/{MANIFEST_NAME}", record | {"digest": digest})

    def _read_verified_manifest(self) -> Manifest | None:
        with run_context() as context:
            part_files = self._list_part_files()
            manifest = self._read_matching_manifest(part_files)
            if manifest is None:
                return None
            if manifest.run_id != context.id and manifest.checksums != _compute_checksums_once(*part_files):
                return None
            for name, index_version in manifest.index_dependencies.items():
                dependency = JobOutput(self.path.removesuffix(self.name) + name)._read_verified_manifest()
                if dependency is None or dependency.index_version != index_version:
                    return None
            return manifest

    @override
    def exists(self) -> bool:
        """Return whether the parts are intact, and each index dependency still has the recorded index version."""
        return self._read_verified_manifest() is not None

    def list_parts(self) -> list[str]:
        if self.is_temporary:
            return [file.path for file in self._list_part_files()]
        return [f"{self.path}/{name}" for name in self._require_manifest().part_sizes]

    def get_size(self) -> int:
        return sum(file.size for file in self._list_part_files())

    def _read_stored_bytes(self) -> Iterator[bytes]:
        for path in self.list_parts():
            with self.fs.open_reader(path) as stream:
                yield from iter(partial(stream.read, READ_CHUNK_BYTES), b"")

    def discard_if_unreadable(self) -> None:
        """Read every part, and remove the output if the storage reports an error."""
        try:
            for _ in self._read_stored_bytes():
                pass
        except OSError:
            self.remove()

    def read_chunks(self) -> Generator[bytes]:
        """Yield the text form, in chunks of any size."""
        yield from self._render_text() if self._render_text else self._read_stored_bytes()

    @override
    def open(self, mode: str = "r") -> Any:
        if mode not in ("r", "rb"):
            raise ValueError(f"mode={mode!r} is not supported: only the job writes its output.")
        if not self.exists():
            raise FileNotFoundError(f"{self.path} is missing or damaged. Run its task first.")
        stream = io.BufferedReader(ChunkStream(self.read_chunks()))
        return stream if mode == "rb" else io.TextIOWrapper(stream, "utf-8")
