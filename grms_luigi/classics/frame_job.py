"""The base of the five jobs: an `MRJob` that maps and reduces polars frames, each of which holds many records.

A frame's rows are its records, and its first column is their key. Between the phases they are lines of tab-separated
text, so any runner can shuffle them. A reducer gets the records of many keys at once, and always all those of a key.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import polars as pl
from mrjob.compat import jobconf_from_env

from grms_luigi.classics.batch_job import BatchJob, InputStreams, TextProtocol
from grms_luigi.classics.text_input import normalize_text

type Frames = Iterator[tuple[None, pl.DataFrame]]  # what a mapper or reducer yields; the keys are inside the frame
type Schema = dict[str, type]

_WHITESPACE = [character for character in map(chr, range(0x3001)) if character.isspace()]  # as in `str.split`
_WHITESPACE_TO_NEWLINE = bytes(ord("\n") if byte < 128 and chr(byte) in _WHITESPACE else byte for byte in range(256))


class TextChunk(NamedTuple):
    """Whole records of one file."""

    path: str
    data: bytes
    is_file_start: bool


def scan_records(texts: Iterable[bytes], schema: Schema, separator: str = "\t") -> pl.LazyFrame:
    """Parse lines of unquoted fields."""
    header = separator.join(schema).encode()  # without it, polars would take a first word like `x^2` for a zlib header
    data = b"\n".join([header, *texts])
    return pl.scan_csv(data, separator=separator, quote_char=None, schema=pl.Schema(schema), empty_string_is_null=False)


class Combiner:
    """Holds a mapper's records, and applies `combine` often enough that memory is proportional to the keys."""

    MAX_GROWTH_FACTOR = 4  # combining after every batch would take time proportional to batches × keys

    def __init__(self, combine: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        self._combine = combine
        self._frames: list[pl.DataFrame] = []

    def add(self, records: pl.DataFrame) -> None:
        self._frames.append(records)
        if sum(map(len, self._frames)) > self.MAX_GROWTH_FACTOR * len(self._frames[0]):
            self._frames = [self._combine(pl.concat(self._frames))]

    def emit(self) -> Frames:
        if self._frames:
            records = self._combine(pl.concat(self._frames))
            yield None, records.sort(pl.first())  # the shuffle's own sort is fast on sorted input


class FrameJob(BatchJob):
    INTERNAL_PROTOCOL = TextProtocol
    STEP_DESCRIPTIONS: tuple[str, ...]  # for each step, the sentence that `grms trace` prints
    REDUCER_SCHEMAS: tuple[Schema, ...] = ()  # for each step, the columns that its reducer receives
    REDUCER_BATCH_BYTES = 1 << 20

    def read_batches(self, inputs: InputStreams) -> Iterator[list[TextChunk]]:
        """Group chunks into batches, so that small files share the fixed cost of a frame."""
        batch = []
        byte_count = 0
        is_first_split = jobconf_from_env("mapreduce.map.input.start", "0") == "0"
        for path, stream in inputs:
            is_file_start = is_first_split
            for chunk in self.read_chunks(stream):
                data = normalize_text(path, chunk)
                if data and not data.isspace():
                    batch.append(TextChunk(path, data, is_file_start))
                    byte_count += len(data)
                    is_file_start = False
                if byte_count > self.batch_bytes // 2:
                    yield batch
                    batch = []
                    byte_count = 0
        if batch:
            yield batch

    def read_reducer_input(self, stream: BinaryIO, step_num: int) -> Frames:
        """Yield frames of about `REDUCER_BATCH_BYTES`, each extended to the end of its last key."""
        next_line = stream.readline()
        while next_line:
            block = next_line + stream.read(self.REDUCER_BATCH_BYTES) + stream.readline()
            last_line = block[block.rfind(b"\n", 0, -1) + 1 :]
            key_prefix = last_line.partition(b"\t")[0] + b"\t"
            parts = [block]
            while (next_line := stream.readline()).startswith(key_prefix):
                parts.append(next_line)
            yield None, scan_records([b"".join(parts)], self.REDUCER_SCHEMAS[step_num]).collect()

    def reduce_pairs(self, pairs: Iterable[tuple[Any, Any]], step_num: int = 0) -> Iterator[tuple[Any, Any]]:
        reducer = self.steps()[step_num]["reducer"]
        return (pair for key, records in pairs for pair in reducer(key, records))

    def write_pairs(self, pairs: Iterator[tuple[Any, Any]], step_num: int, phase: str) -> None:
        """Write `(None, frame)` as the frame's rows, and any other pair as one record."""
        write = self.stdout.write
        for key, value in pairs:
            if key is None:
                self.stdout.flush()  # polars bypasses the buffer
                value.write_csv(self.stdout, separator="\t", include_header=False, quote_style="never")
            else:
                write(f"{key}\t{value}\n".encode())


def _replace_whitespace_with_newlines(data: bytes) -> bytes:
    if not data.isascii():
        text = data.decode()
        for character in _WHITESPACE:
            if not character.isascii() and character in text:
                data = data.replace(character.encode(), b"\n")
    return data.translate(_WHITESPACE_TO_NEWLINE)


def _build_file_column(names: list[str], texts: list[bytes]) -> pl.Expr | pl.Series:
    """Repeat each name once for each line of its text."""
    if len(set(names)) == 1:
        return pl.lit(names[0], pl.Categorical)
    line_counts = [text.count(b"\n") + 1 for text in texts]
    files = pl.DataFrame({"name": pl.Series(names, dtype=pl.Categorical), "line_count": line_counts})
    return files.select(pl.col("name").repeat_by("line_count").explode()).to_series()


class WordJob(FrameJob):
    """A batch is a lazy frame with a row for each word of the text: the `word`, and optionally its `file`."""

    HAS_FILE_COLUMN = False
    BATCH_BYTES = 1 << 24
    RECORD_DELIMITERS = b"\n\r \t"  # so that a file with no line breaks is still read in batches

    def read_mapper_input(self, inputs: InputStreams) -> Iterator[tuple[None, pl.LazyFrame]]:
        return ((None, self._scan_words(batch)) for batch in self.read_batches(inputs))

    def _scan_words(self, batch: list[TextChunk]) -> pl.LazyFrame:
        texts = [_replace_whitespace_with_newlines(chunk.data) for chunk in batch]
        words = scan_records([*texts, b""], {"word": str})
        if self.HAS_FILE_COLUMN:
            names = [self.get_short_name(chunk.path) for chunk in batch]
            words = words.with_columns(file=_build_file_column(names, texts))
        return words.filter(pl.col("word") != "")
