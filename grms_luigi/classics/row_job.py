"""The base of the jobs that read delimited rows, and its parser."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

import polars as pl

from grms_luigi.classics.batch_job import InputStreams
from grms_luigi.classics.frame_job import FrameJob, Frames, TextChunk, scan_records
from grms_luigi.classics.text_input import build_line_error, normalize_text
from grms_luigi.errors import InputError

_AMOUNT_HEADER = re.compile(
    r"(?i)((unit|order|total|net)[ _]?)?(amount|price|total|quantity|qty|count|value|score) ?(\(.*\))?"
)
_QUOTED_FIELD = r'"(?:[^"]|"")*"'
_NON_EMPTY_LINE = re.compile(rb"[^\s,;].*")
_ASCII_SPACES = b" \t\v\f"
_SEPARATOR_SAMPLE_LINES = 25


def _detect_separator(data: bytes, column_count: int) -> str:
    """Return a comma, unless most lines have `column_count` fields between semicolons or tabs."""
    if b";" not in data and b"\t" not in data:
        return ","
    separators = []
    for match in islice(_NON_EMPTY_LINE.finditer(data), _SEPARATOR_SAMPLE_LINES):
        line = re.sub(_QUOTED_FIELD, "x", match[0].decode())
        candidates = re.findall("[,;\t]", line)  # in order of appearance, since a later comma may be a decimal mark
        fitting = (mark for mark in candidates if line.rstrip(mark + " ").count(mark) == column_count - 1)
        separators.append(next(fitting, ","))
    return max(separators, key=separators.count, default=",")


def _split_fields(separator: str, column_count: int, *, has_quotes: bool) -> list[pl.Expr]:
    """Return expressions for a line's fields and then its remainder. They are null for a line that cannot be parsed."""
    if not has_quotes:  # several times faster
        parts = pl.col("line").str.splitn(separator, column_count + 1)
        return [parts.struct[index].str.strip_chars() for index in range(column_count + 1)]
    field = f'( *{_QUOTED_FIELD} *| *[^" {separator}][^{separator}]*| *)'  # a quote inside a field is an inch mark
    line_pattern = f"^{field}" + f"(?:{separator}{field})?" * (column_count - 1) + f"({separator}*)$"
    parts = pl.col("line").str.extract_groups(line_pattern)
    return [_unquote_field(parts.struct[index].str.strip_chars()) for index in range(column_count + 1)]


def _unquote_field(field: pl.Expr) -> pl.Expr:
    content = field.str.strip_prefix('"').str.strip_suffix('"').str.replace_all('""', '"', literal=True)
    return pl.when(field.str.starts_with('"')).then(content.str.strip_chars()).otherwise(field)


def _remove_header(chunk: TextChunk, separator: str, columns: tuple[str, ...]) -> bytes:
    """Return the chunk's data, without the file's first line if its amount is a column name."""
    if chunk.is_file_start and "amount" in columns and (first_line := _NON_EMPTY_LINE.search(chunk.data)):
        last_field = first_line[0].decode().rstrip(separator + " ").rpartition(separator)[2]
        if _AMOUNT_HEADER.fullmatch(last_field.strip().strip('"').strip()):
            return chunk.data[first_line.end() + 1 :]
    return chunk.data


def _is_valid_row(columns: tuple[str, ...], *, has_tabs: bool) -> pl.Expr:
    """Require every field, a non-empty first field, and a finite `amount`."""
    conditions = [pl.col(columns[0]) != "", pl.col(columns[-1]).is_not_null()]
    if has_tabs:  # a tab in a field would add a column to the output
        conditions += [~pl.col(name).str.contains("\t", literal=True) for name in columns if name != "anything"]
    if "amount" in columns:
        conditions.append(pl.col("amount").cast(pl.Float64, strict=False).is_finite())
    return pl.all_horizontal(conditions).fill_null(False)


def _try_parse_simple_rows(data: bytes, separator: str, columns: tuple[str, ...]) -> pl.DataFrame | None:
    """Parse several times faster than `_parse_rows`, if no line has quotes or extra fields and the amount is last."""
    if b'"' in data or columns[-1] != "amount":
        return None
    query = scan_records([data], dict.fromkeys(columns, str), separator)
    if not data.isascii() or any(space in data for space in _ASCII_SPACES if space != ord(separator)):
        query = query.select(pl.all().str.strip_chars())
    try:
        rows = query.collect()
    except pl.exceptions.PolarsError:  # a line with too many fields
        return None
    is_valid = _is_valid_row(columns, has_tabs=separator != "\t" and b"\t" in data)
    return rows if rows.select(is_valid.all()).item() else None


def _parse_rows(path: str, data: bytes, separator: str, columns: tuple[str, ...]) -> pl.DataFrame:
    fields = _split_fields(separator, len(columns), has_quotes=b'"' in data)
    rows = (
        pl.scan_lines(b"\n" + data)  # polars would take a start like `x^2` for a zlib header
        .filter(pl.col("line").str.strip_chars(" \t,;") != "")
        .with_columns(field.alias(name) for field, name in zip(fields, (*columns, "remainder"), strict=True))
        .collect()
    )
    has_no_extra_fields = (pl.col("remainder").str.strip_chars(separator) == "").fill_null(True)
    invalid_rows = rows.filter(~(_is_valid_row(columns, has_tabs=b"\t" in data) & has_no_extra_fields))
    if not invalid_rows.is_empty():
        expected_format = ",".join(columns)
        if "amount" in columns:
            expected_format += " with an amount like -1234.5"
        raise build_line_error(path, invalid_rows["line"][0], expected_format)
    return rows.select(columns)


def parse_batch(batch: list[TextChunk], columns: tuple[str, ...]) -> Iterator[pl.DataFrame]:
    """Yield the rows in order, as strings. Consecutive chunks with the same separator form one frame."""
    for separator, chunks in groupby(batch, lambda chunk: _detect_separator(chunk.data, len(columns))):
        texts = [(chunk.path, _remove_header(chunk, separator, columns)) for chunk in chunks]
        data = b"".join(text if text.endswith(b"\n") else text + b"\n" for _, text in texts if text)
        try:
            rows = _try_parse_simple_rows(data, separator, columns)
            yield _parse_rows("", data, separator, columns) if rows is None else rows
        except InputError:
            for path, text in texts:  # parse each file separately, so that the error names the right one
                _parse_rows(path, text, separator, columns)
            raise


class RowJob(FrameJob):
    """A batch is a frame of `COLUMNS`, all of them strings."""

    COLUMNS: tuple[str, ...]
    BATCH_BYTES = 1 << 22

    def read_mapper_input(self, inputs: InputStreams) -> Frames:
        return ((None, rows) for batch in self.read_batches(inputs) for rows in parse_batch(batch, self.COLUMNS))

    def read_cached_file(self, path: str, columns: tuple[str, ...]) -> pl.DataFrame:
        """Return the rows of a small file in the distributed cache."""
        source_path = self.get_source_path(path)
        data = normalize_text(source_path, Path(path).read_bytes())
        return next(parse_batch([TextChunk(source_path, data, is_file_start=True)], columns))
