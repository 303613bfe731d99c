"""The local runner's input splits and shuffle: each mapper sorts its lines, and each reducer merges one key range.

Whole lines are compared, so reducers see them in the same order however the input was split.
"""

import bz2
import gzip
import io
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO, Self

from grms_luigi.mapreduce.manifest import ChunkStream

IO_BUFFER_BYTES = 1 << 16
_MIN_MERGE_READ_BYTES = 1 << 10
_SAMPLES_PER_REDUCER = 64
_OPENER_BY_SUFFIX: dict[str, Callable[[str], Any]] = {".gz": gzip.open, ".bz2": bz2.open}  # by name, as on Hadoop


class _RangeReader(io.RawIOBase):
    def __init__(self, path: str, start: int, length: int) -> None:
        self._remaining_bytes = length
        self._file = io.FileIO(path)
        self._file.seek(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        byte_count = self._file.readinto(memoryview(buffer)[: self._remaining_bytes])
        self._remaining_bytes -= byte_count
        return byte_count

    def close(self) -> None:
        self._file.close()
        super().close()


@dataclass(frozen=True)
class FileSplit:
    """A byte range of a local file that holds whole lines."""

    path: str
    start: int
    length: int
    is_whole_file: bool = False

    @classmethod
    def from_file(cls, path: str) -> Self:
        return cls(path, 0, os.path.getsize(path), is_whole_file=True)

    @property
    def is_compressed(self) -> bool:
        return self.path.endswith(tuple(_OPENER_BY_SUFFIX))

    def open(self) -> BinaryIO:
        if self.is_compressed:
            return _OPENER_BY_SUFFIX[os.path.splitext(self.path)[1]](self.path)
        return io.BufferedReader(_RangeReader(self.path, self.start, self.length), IO_BUFFER_BYTES)


def _skip_line(stream: BinaryIO) -> None:
    while (chunk := stream.readline(IO_BUFFER_BYTES)) and not chunk.endswith(b"\n"):
        pass


def _split_file(file: FileSplit, split_bytes: int) -> Iterator[FileSplit]:
    if file.length <= split_bytes or file.is_compressed:
        yield file
        return
    with open(file.path, "rb") as stream:
        while (start := stream.tell()) < file.length:
            stream.seek(min(start + split_bytes, file.length) - 1)
            _skip_line(stream)
            yield FileSplit(file.path, start, stream.tell() - start)


def split_files(paths: list[str], mapper_count: int) -> list[FileSplit]:
    """Return one split per file, and more for a file that is larger than one mapper's share of the input."""
    files = [FileSplit.from_file(path) for path in paths]
    split_bytes = sum(file.length for file in files) // mapper_count + 1
    return [split for file in files for split in _split_file(file, split_bytes)]


def group_small_files(splits: list[FileSplit], mapper_count: int) -> list[list[FileSplit]]:
    """Assign consecutive whole, uncompressed files to one mapper, until it has its share of the input."""
    target_bytes = sum(split.length for split in splits) / mapper_count
    groups: list[list[FileSplit]] = []
    group_bytes = 0
    is_group_open = False
    for split in splits:
        is_groupable = split.is_whole_file and not split.is_compressed
        if not (is_group_open and is_groupable) or group_bytes + split.length / 2 > target_bytes:
            groups.append([])
            group_bytes = 0
        groups[-1].append(split)
        group_bytes += split.length
        is_group_open = is_groupable
    return groups


def _read_lines(stream: BinaryIO, byte_count: int) -> list[bytes]:
    """Return the lines in about the next `byte_count` bytes, without line endings."""
    lines = (stream.read(byte_count) + stream.readline()).split(b"\n")
    if not lines[-1]:
        lines.pop()
    return lines


def _sort_and_join(lines: list[bytes]) -> bytes:
    lines.sort()
    lines.append(b"")
    return b"\n".join(lines)


def sort_into_runs(path: str, run_bytes: int) -> list[str]:
    """Replace a file with sorted runs of about `run_bytes` each, and return their paths."""
    run_paths: list[str] = []
    with open(path, "rb") as stream:
        while lines := _read_lines(stream, run_bytes):
            run_paths.append(f"{path}-sorted-{len(run_paths)}")
            with open(run_paths[-1], "wb") as sink:
                sink.write(_sort_and_join(lines))
    os.remove(path)
    return run_paths


def _read_line_at(stream: BinaryIO, offset: int) -> bytes:
    """Return the first line that starts at or after `offset`, or b"" at the end of the file."""
    stream.seek(max(offset - 1, 0))
    if offset:
        _skip_line(stream)
    return stream.readline()


def _find_key_offset(stream: BinaryIO, key: bytes, file_bytes: int) -> int:
    """Return the offset of the first line that is not less than `key`."""

    def is_key_reached(offset: int) -> bool:
        line = _read_line_at(stream, offset)
        return not line or line[:-1] >= key

    line = _read_line_at(stream, bisect_left(range(file_bytes), True, key=is_key_reached))
    return stream.tell() - len(line)


def _sample_boundary_keys(runs: list[FileSplit], reducer_count: int) -> list[bytes]:
    sample_interval = sum(run.length for run in runs) // (reducer_count * _SAMPLES_PER_REDUCER) + 1
    keys = []
    offset = 0
    for run in runs:
        with open(run.path, "rb") as stream:
            while offset < run.length:
                line = _read_line_at(stream, offset) or _read_line_at(stream, 0)
                keys.append(line[:-1].partition(b"\t")[0])
                offset += sample_interval
        offset -= run.length
    if not keys:
        return []
    keys.sort()
    quantiles = {keys[len(keys) * index // reducer_count] for index in range(1, reducer_count)}
    return sorted(quantiles - {keys[0]})


def partition_runs(run_paths: list[str], reducer_count: int) -> list[list[FileSplit]]:
    """Return the splits of the sorted runs for each key range. There are from one to `reducer_count` ranges."""
    runs = [FileSplit.from_file(path) for path in run_paths]
    boundary_keys = _sample_boundary_keys(runs, reducer_count)
    partitions: list[list[FileSplit]] = [[] for _ in range(len(boundary_keys) + 1)]
    for run in runs:
        with open(run.path, "rb") as stream:
            offsets = [0, *(_find_key_offset(stream, key, run.length) for key in boundary_keys), run.length]
        for partition, (start, end) in zip(partitions, pairwise(offsets), strict=True):
            if end > start:
                partition.append(FileSplit(run.path, start, end - start))
    return partitions


class _MergeCursor:
    """Buffers the next lines of a sorted split. It keeps no file open, since there may be thousands of splits."""

    def __init__(self, split: FileSplit) -> None:
        self.lines: list[bytes] = []
        self._path = split.path
        self._offset = split.start
        self._end = split.start + split.length
        self._line_count_after_refill = 0

    def has_unread_lines(self) -> bool:
        return self._offset < self._end

    def refill(self, byte_count: int) -> None:
        if self.has_unread_lines() and 2 * len(self.lines) <= self._line_count_after_refill:
            with open(self._path, "rb") as stream:
                stream.seek(self._offset)
                self.lines += _read_lines(stream, min(byte_count, self._end - self._offset - 1))
                self._offset = stream.tell()
            self._line_count_after_refill = len(self.lines)

    def pop_lines(self, max_line: bytes | None) -> list[bytes]:
        line_count = len(self.lines) if max_line is None else bisect_right(self.lines, max_line)
        popped_lines = self.lines[:line_count]
        del self.lines[:line_count]
        return popped_lines


def _merge_splits(splits: list[FileSplit], buffer_bytes: int) -> Generator[bytes]:
    cursors = [_MergeCursor(split) for split in splits]
    while cursors:
        for cursor in cursors:
            cursor.refill(max(buffer_bytes // len(cursors), _MIN_MERGE_READ_BYTES))
        # No unread line can sort before `max_line`.
        max_line = min((cursor.lines[-1] for cursor in cursors if cursor.has_unread_lines()), default=None)
        lines = []
        for cursor in cursors:
            lines += cursor.pop_lines(max_line)
        yield _sort_and_join(lines)
        cursors = [cursor for cursor in cursors if cursor.lines or cursor.has_unread_lines()]


def open_merged(splits: list[FileSplit], buffer_bytes: int) -> BinaryIO:
    """Open the lines of sorted `splits` as one sorted stream that holds about `buffer_bytes` in memory."""
    return io.BufferedReader(ChunkStream(_merge_splits(splits, buffer_bytes)), IO_BUFFER_BYTES)
