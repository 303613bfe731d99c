"""Byte streams of stored files and zip members, raw or decompressed. Errors name the user's file."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import cast

from grms_luigi.errors import InputError, StorageError
from grms_luigi.ingestion.formats.segments import FileLocation
from grms_luigi.storage import FileEntry, get_storage

HEAD_BYTES = 1 << 16
_PREFIX_BYTES = 200
_SAMPLE_BYTES = 1 << 20
_MAX_DECOMPRESSED_SAMPLE_BYTES = 32 << 20
# These modules are imported on first use, because a Python build may lack some of them.
_MAGIC_BY_CODEC = {
    "compression.gzip": re.compile(rb"\x1f\x8b"),
    "compression.zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd starts with a skippable frame
    "compression.bz2": re.compile(rb"BZh[1-9](1AY&|\x17rE8)"),
    "compression.lzma": re.compile(rb"\xfd7zXZ"),
}


def _find_codec(prefix: bytes) -> ModuleType | None:
    return next((import_module(name) for name, magic in _MAGIC_BY_CODEC.items() if magic.match(prefix)), None)


def _get_decompression_errors() -> tuple[type[Exception], ...]:
    error_classes = [EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error]
    with suppress(ImportError):
        error_classes.append(import_module("compression.lzma").LZMAError)
    with suppress(ImportError):
        error_classes.append(import_module("compression.zstd").ZstdError)
    return tuple(error_classes)


@contextmanager
def _translate_decompression_errors(label: str) -> Iterator[None]:
    try:
        yield
    except _get_decompression_errors() as error:
        raise InputError(f"{label} is corrupt or truncated: {error}.") from error


def get_cache_key(path: str) -> FileEntry:
    """Return a key for values derived from a file. It changes when the file does."""
    return get_storage(path).stat(path) or FileEntry(path, size=0, is_directory=False, version="")


@lru_cache(2)  # otherwise opening each member would parse the whole central directory
def open_archive(file: FileEntry) -> zipfile.ZipFile:
    storage = get_storage(file.path)
    return zipfile.ZipFile(file.path if storage.is_local else io.BytesIO(storage.map_file(file.path)))


def _open_member(location: FileLocation, member: str) -> io.BufferedReader:
    try:
        stream = open_archive(get_cache_key(location.path)).open(member)
    except (RuntimeError, zipfile.BadZipFile) as error:  # encrypted, or compressed by a method that Python lacks
        cause = "it has a password" if "password" in str(error) else error
        raise InputError(f"Cannot read {location.label}: {cause}. Extract the archive first.") from None
    return io.BufferedReader(cast(io.RawIOBase, stream), HEAD_BYTES)


@contextmanager
def open_raw(location: FileLocation, offset: int = 0) -> Iterator[io.BufferedReader]:
    """Open a file at byte `offset`, or a zip member at its start."""
    try:
        if location.member:
            with _translate_decompression_errors(location.label), _open_member(location, location.member) as member:
                yield member
        else:
            with get_storage(location.path).open_reader(location.path, offset) as stream:
                yield cast(io.BufferedReader, stream)
    except OSError as error:
        raise StorageError(f"Cannot read {location.label}: {error.strerror or error}.") from error


@contextmanager
def open_decompressed(location: FileLocation) -> Iterator[io.BufferedReader]:
    with open_raw(location) as stream:
        codec = _find_codec(stream.peek(_PREFIX_BYTES))
        if codec is None:
            yield stream
        else:
            with _translate_decompression_errors(location.label):
                yield codec.open(stream)


def read_prefix(location: FileLocation) -> bytes:
    """Return enough leading bytes to identify the format."""
    with open_raw(location) as stream:
        return stream.read(_PREFIX_BYTES)


def read_into_memory(location: FileLocation) -> io.BytesIO:
    """Return the whole file, for a format that needs random access."""
    with open_raw(location) as stream:
        return io.BytesIO(stream.read())


def is_compressed(location: FileLocation) -> bool:
    return _find_codec(read_prefix(location)) is not None


def estimate_decompressed_size(file: FileEntry, prefix: bytes) -> int:
    """Return the exact size of an uncompressed or small file, or extrapolate the ratio of its first megabyte."""
    codec = _find_codec(prefix)
    if codec is None:
        return file.size
    with open_raw(FileLocation.from_path(file.path)) as stream:
        compressed_sample = io.BytesIO(stream.read(_SAMPLE_BYTES))
    decompressed_bytes = 0
    with suppress(*_get_decompression_errors()), codec.open(compressed_sample) as stream:
        while decompressed_bytes < _MAX_DECOMPRESSED_SAMPLE_BYTES and (block := stream.read1(_SAMPLE_BYTES)):
            decompressed_bytes += len(block)
    return decompressed_bytes * file.size // compressed_sample.tell()
