"""Text files, decompressed and transcoded to UTF-8, in chunks of complete rows."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import BinaryIO, NamedTuple, Self

from grms_luigi.errors import InputError
from grms_luigi.ingestion.formats import compression
from grms_luigi.ingestion.formats.compression import HEAD_BYTES
from grms_luigi.ingestion.formats.encoding import UTF8, TextEncoding, detect_encoding, detect_utf16
from grms_luigi.ingestion.formats.segments import FileLocation, FileSegment
from grms_luigi.storage import FileEntry, get_storage

MAX_LINE_BYTES = 1 << 20
_LINE_ENDING_SAMPLE_BYTES = 4096
_MAX_BYTES_PER_CHARACTER = 4


def read_row_blocks(stream: BinaryIO, block_bytes: int, quoted_separator: bytes | None) -> Iterator[bytes]:
    """Yield blocks of about `block_bytes` that end at a row boundary. With a separator, fields may be quoted."""
    while block := stream.read(block_bytes):
        if not block.endswith(b"\n"):
            block += stream.readline(MAX_LINE_BYTES + 1)
        if quoted_separator and ends_inside_quotes(block, quoted_separator):
            parts = [block]
            remaining_bytes = MAX_LINE_BYTES
            while remaining_bytes > 0 and (line := stream.readline(MAX_LINE_BYTES + 1)):
                parts.append(line)
                remaining_bytes -= len(line)
                if not ends_inside_quotes(b'"\n' + line, quoted_separator):
                    break
            block = b"".join(parts)
        yield block


def ends_inside_quotes(block: bytes, separator: bytes) -> bool:
    """Return whether a block that starts outside quotes ends inside them.

    Counting quotes fails on the inch mark in `7" frame`, so this scans runs of quotes backwards. An even run changes
    nothing, an odd run at the start of a field toggles the state, and any other odd run ends outside quotes.
    """
    is_inside = False
    run_start = len(block)
    while (run_end := block.rfind(b'"', 0, run_start) + 1) > 0:
        run_start = run_end - 1
        while block[run_start - 1 : run_start] == b'"':
            run_start -= 1
        if (run_end - run_start) % 2 == 0:
            continue
        field_start = run_start
        while separator != b" " and block[field_start - 1 : field_start] == b" ":
            field_start -= 1
        if block[field_start - 1 : field_start] not in (b"", b"\n", b"\r", separator):
            break
        is_inside = not is_inside
    return is_inside


@lru_cache(64)
def _detect_file_encoding(location: FileLocation, cache_key: FileEntry) -> TextEncoding:
    """Detect the encoding from the start of the file, so that all its segments agree."""
    with compression.open_decompressed(location) as stream:
        if codec_name := detect_utf16(stream.peek(HEAD_BYTES)):
            return TextEncoding(codec_name)
        return detect_encoding(read_row_blocks(stream, HEAD_BYTES, None), location.label)


class _Transcoder(io.RawIOBase):
    """A stream of any text as UTF-8 with LF line endings."""

    def __init__(self, stream: BinaryIO, encoding_name: str) -> None:
        self._text_stream = io.TextIOWrapper(stream, encoding_name, errors="replace")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._text_stream.read(len(buffer) // _MAX_BYTES_PER_CHARACTER).encode()
        buffer[: len(data)] = data
        return len(data)


class _LineStream(NamedTuple):
    stream: io.BufferedReader  # its lines end with LF
    is_transcoded: bool


@dataclass
class TextChunk:
    """Complete rows in UTF-8, and their position in the file."""

    data: bytes
    location: FileLocation
    is_last: bool
    preceding_line_count: int = 0
    uncounted_bytes: int = 0  # before the chunk; their lines are counted only when a message needs a line number
    source_encoding: TextEncoding = UTF8

    def locate_line(self, line_index: int) -> str:
        """Return the file and line number of the chunk's line at `line_index`."""
        if self.uncounted_bytes:
            with get_storage(self.location.path).open_reader(self.location.path) as stream:
                while self.uncounted_bytes and (block := stream.read(min(self.uncounted_bytes, MAX_LINE_BYTES))):
                    self.uncounted_bytes -= len(block)
                    self.preceding_line_count += block.count(b"\n")
        return f"{self.location.label}, line {self.preceding_line_count + line_index + 1}"

    def validate_line_lengths(self) -> None:
        line_start = 0
        while line_start + MAX_LINE_BYTES < len(self.data):
            line_end = self.data.rfind(b"\n", line_start, line_start + MAX_LINE_BYTES + 1)
            if line_end < 0:
                line = self.locate_line(self.data.count(b"\n", 0, line_start))
                raise InputError(f"{line} is longer than the limit of {MAX_LINE_BYTES >> 20} MB. Is it a purchase log?")
            line_start = line_end + 1


@dataclass(frozen=True)
class TextFile:
    location: FileLocation
    configured_encoding: str | None

    @classmethod
    def from_segment(cls, segment: FileSegment) -> Self:
        return cls(segment.location, segment.encoding)

    @cached_property
    def encoding(self) -> TextEncoding:
        if self.configured_encoding:
            return TextEncoding(self.configured_encoding)
        return _detect_file_encoding(self.location, compression.get_cache_key(self.location.path))

    @contextmanager
    def _open_lines(self) -> Iterator[_LineStream]:
        with compression.open_decompressed(self.location) as stream:
            prefix = stream.peek(HEAD_BYTES)[:_LINE_ENDING_SAMPLE_BYTES]
            has_cr_line_endings = prefix.count(b"\r") > 2 * prefix.count(b"\n")
            if has_cr_line_endings or detect_utf16(prefix):
                transcoder = _Transcoder(stream, self.encoding.name)
                yield _LineStream(io.BufferedReader(transcoder, HEAD_BYTES), is_transcoded=True)
            else:
                yield _LineStream(stream, is_transcoded=False)

    @contextmanager
    def open_text(self) -> Iterator[io.TextIOWrapper]:
        with compression.open_decompressed(self.location) as stream:
            yield io.TextIOWrapper(stream, self.encoding.name, errors="replace")

    def is_splittable(self) -> bool:
        """Return whether a byte range of the stored file can be read on its own."""
        with self._open_lines() as (_, is_transcoded):
            return not (is_transcoded or self.location.member or compression.is_compressed(self.location))

    def read_head(self) -> bytes:
        """Return the first lines in UTF-8. The last one is truncated if it exceeds `MAX_LINE_BYTES`."""
        with self._open_lines() as (stream, is_transcoded):
            data = next(read_row_blocks(stream, HEAD_BYTES, None), b"")
        chunk = TextChunk(data, self.location, is_last=False)
        return self._convert_to_utf8(chunk, is_transcoded=is_transcoded).data

    def read_chunks(
        self, chunk_bytes: int, quoted_separator: bytes | None, start: int = 0, end: int | None = None
    ) -> Iterator[TextChunk]:
        """Yield the file in chunks of about `chunk_bytes`, or the byte range from `start` to `end` as one chunk."""
        if end is not None:
            yield self._read_range(start, end)
            return
        with self._open_lines() as (stream, is_transcoded):
            line_count = 0
            for data in read_row_blocks(stream, chunk_bytes, quoted_separator):
                chunk = TextChunk(data, self.location, is_last=not stream.peek(1), preceding_line_count=line_count)
                chunk.validate_line_lengths()
                yield self._convert_to_utf8(chunk, is_transcoded=is_transcoded)
                if not chunk.is_last:
                    line_count += data.count(b"\n")

    def _read_range(self, start: int, end: int) -> TextChunk:
        with compression.open_raw(self.location, start) as stream:
            data = stream.read(end - start)
            is_last = not stream.read(1)
        if len(data) != end - start:
            raise InputError(f"{self.location.label} changed while it was being read. Run again once it is complete.")
        chunk = TextChunk(data, self.location, is_last, uncounted_bytes=start)
        chunk.validate_line_lengths()
        return self._convert_to_utf8(chunk, is_transcoded=False)

    def _convert_to_utf8(self, chunk: TextChunk, *, is_transcoded: bool) -> TextChunk:
        is_ascii = chunk.data.isascii()
        if is_transcoded or not is_ascii:
            chunk.source_encoding = self.encoding
        if is_ascii:
            return chunk
        if not is_transcoded and self.encoding.name != "utf-8":
            chunk.data = chunk.data.decode(self.encoding.name, errors="replace").encode()
        # Concatenated files have one BOM each. Searching for its first byte alone is much faster.
        if codecs.BOM_UTF8[0] in chunk.data:
            chunk.data = chunk.data.replace(codecs.BOM_UTF8, b"")
        return chunk
