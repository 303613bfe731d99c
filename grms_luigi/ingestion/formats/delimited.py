"""Delimited text. Polars parses regular blocks; the `csv` module parses the rest, and tracks line numbers."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np
import polars as pl

from grms_luigi.errors import InputError
from grms_luigi.ingestion.formats.dialects import escape_literal_quotes, normalize_dialect, parse_rows
from grms_luigi.ingestion.formats.segments import FileSegment
from grms_luigi.ingestion.formats.tables import Locator, RawTable, Record, build_table, build_tables, expand_baskets
from grms_luigi.ingestion.formats.text import TextFile, ends_inside_quotes, read_row_blocks
from grms_luigi.ingestion.schema.header_detection import is_footer_row
from grms_luigi.ingestion.schema.table_schema import CsvDialect, TableSchema

_FALLBACK_BLOCK_BYTES = 1 << 18
_CPU_CACHE_BYTES = 1 << 18
_MAX_FOOTER_BYTES = 1000
_MIN_EMBEDDED_ROW_SHARE = 0.8


def read_delimited_tables(segment: FileSegment, batch_bytes: int) -> Iterator[RawTable]:
    schema = segment.schema
    dialect = schema.dialect
    assert dialect is not None
    parser = _BlockParser(schema, dialect)
    lines_to_skip = schema.skip_row_count if segment.start == 0 else 0
    file = TextFile.from_segment(segment)
    for chunk in file.read_chunks(batch_bytes, dialect.quoted_separator, segment.start, segment.end):
        data = chunk.data
        skipped_line_count = 0
        if lines_to_skip:
            stream = io.BytesIO(data)
            skipped_line_count = len(list(islice(stream, lines_to_skip)))
            lines_to_skip -= skipped_line_count
            data = stream.read()
        data = normalize_dialect(data, dialect)
        locate_line = _shift_locator(chunk.locate_line, skipped_line_count)
        if schema.is_baskets:
            records = expand_baskets(parse_rows(data, dialect, locate_line), locate_line(0))
            tables = build_tables(records, schema, locate_line, batch_bytes)
        else:
            while chunk.is_last and (footer_offset := _find_footer(data, dialect)) is not None:
                data = data[:footer_offset]
                yield build_table([(0, [])], schema, chunk.locate_line)  # counted as a row with no item
            if data.endswith((b"\n\n", b"\n\r\n")):  # trailing blank lines would force the slow parser
                data = data.rstrip(b"\r\n")
            tables = parser.parse_block(data, locate_line)
        for table in tables:
            yield replace(table, encoding=chunk.source_encoding)


def _find_footer(data: bytes, dialect: CsvDialect) -> int | None:
    """Return the byte offset of the last row of `data`, if that row is a footer."""
    tail_offset = max(len(data) - _MAX_FOOTER_BYTES, 0)
    tail = data[tail_offset:].rstrip(b" \r\n" + dialect.separator.encode())
    line_start = tail.rfind(b"\n") + 1
    is_complete_line = line_start > 0 or tail_offset == 0
    if is_complete_line and any(is_footer_row(row) for _, row in parse_rows(tail[line_start:], dialect)):
        return tail_offset + line_start
    return None


def _shift_locator(locate_line: Locator, line_count: int) -> Locator:
    return lambda line_index: locate_line(line_count + line_index)


def _count_lines(data: bytes) -> int:
    """Count in slices that fit the CPU cache, which is several times faster than `bytes.count`."""
    codes = np.frombuffer(data, np.uint8)[:-1]
    starts = range(0, len(codes), _CPU_CACHE_BYTES)
    return 1 + sum(int(np.count_nonzero(codes[start : start + _CPU_CACHE_BYTES] == ord("\n"))) for start in starts)


@dataclass(frozen=True)
class _BlockParser:
    schema: TableSchema
    dialect: CsvDialect

    def parse_block(self, data: bytes, locate_line: Locator, *, may_subdivide: bool = True) -> Iterator[RawTable]:
        rows = self._parse_with_polars(data)
        if rows is not None:
            yield RawTable(rows, self._build_row_locator(data, rows.height, locate_line), len(data))
        elif may_subdivide and len(data) > _FALLBACK_BLOCK_BYTES:  # so that one irregular row slows only its block
            line_count = 0
            for block in read_row_blocks(io.BytesIO(data), _FALLBACK_BLOCK_BYTES, self.dialect.quoted_separator):
                yield from self.parse_block(block, _shift_locator(locate_line, line_count), may_subdivide=False)
                line_count += block.count(b"\n")
        else:
            data = escape_literal_quotes(data, self.dialect)
            yield build_table(self._parse_records(data, locate_line), self.schema, locate_line)

    def _build_row_locator(self, data: bytes, row_count: int, locate_line: Locator) -> Locator:
        @cache
        def list_line_indices() -> range | list[int]:
            if _count_lines(data) <= row_count:
                return range(row_count)
            return [line_index for line_index, _ in parse_rows(data, self.dialect)]

        return lambda row_index: locate_line(list_line_indices()[row_index])

    def _parse_with_polars(self, data: bytes) -> pl.DataFrame | None:
        """Return the selected columns, or None unless every row has exactly `max_field_count` fields."""
        separator = self.dialect.separator
        quote = '"' if self.dialect.quoted_separator else None
        if quote and ends_inside_quotes(data, separator.encode()):  # polars would drop the last character
            return None
        # Every column is parsed, since polars would otherwise accept a row that is too long.
        text_types: dict[str, type[pl.DataType]] = {
            str(index): pl.String for index in range(self.schema.max_field_count)
        }
        columns = self.schema.columns
        candidate_types = [text_types]
        if "count" in columns and list(columns.values()).count(columns["count"]) == 1:
            candidate_types.insert(0, text_types | {str(columns["count"]): pl.Int64})
        for types in candidate_types:
            with suppress(pl.exceptions.PolarsError, OSError):  # OSError: polars takes a leading `x^` for zlib data
                rows = pl.read_csv(data, has_header=False, separator=separator, quote_char=quote, schema=types)
                if self._has_short_rows(rows, data) or self._has_embedded_rows(rows, data):
                    return None
                return pl.DataFrame([rows[str(index)].alias(role) for role, index in columns.items()])
        return None

    def _has_short_rows(self, rows: pl.DataFrame, data: bytes) -> bool:
        """Count the separators outside quotes, since polars pads a short row with nulls."""
        if not rows.to_series(-1).has_nulls():
            return False
        kept_bytes = self.dialect.separator.encode() + (b'"' if self.dialect.quoted_separator else b"")
        punctuation = data.translate(None, bytes(set(range(256)) - set(kept_bytes)))
        unquoted_runs = punctuation.replace(b'""', b"").split(b'"')[::2]
        return sum(map(len, unquoted_runs)) != rows.height * (self.schema.max_field_count - 1)

    def _may_have_stray_quotes(self, data: bytes) -> bool:
        return (
            self.dialect.quoted_separator is not None
            and not (self.dialect.is_verbatim or self.dialect.quoting)
            and b'"' in data
        )

    def _has_embedded_rows(self, rows: pl.DataFrame, data: bytes) -> bool:
        if not self._may_have_stray_quotes(data) or _count_lines(data) <= rows.height:
            return False
        return any(
            self._contains_rows(cell, column_index)
            for column_index, cells in enumerate(rows)
            if cells.dtype == pl.String
            for cell in cells.filter(cells.str.contains("\n", literal=True)).unique()
        )

    def _contains_rows(self, cell: str, column_index: int) -> bool:
        """Return whether a multiline cell is really several rows between two stray quotes."""
        field_counts = [line.count(self.dialect.separator) + 1 for line in cell.split("\n")]
        first_count, *inner_counts, last_count = field_counts
        width = self.schema.max_field_count
        if width == 1:
            return False
        valid_row_count = sum(self.schema.min_field_count <= count <= width for count in inner_counts)
        if valid_row_count > 1 and valid_row_count >= _MIN_EMBEDDED_ROW_SHARE * len(inner_counts):
            return True
        completes_outer_rows = first_count == width - column_index and last_count == column_index + 1
        is_aligned = completes_outer_rows and valid_row_count == len(inner_counts)
        return is_aligned and width > 2 and any(map(str.isdigit, cell))

    def _parse_records(self, data: bytes, locate_line: Locator) -> Iterator[Record]:
        separator = self.dialect.separator
        min_field_count = self.schema.min_field_count
        check_quotes = self._may_have_stray_quotes(data)
        for line_index, row in parse_rows(data, self.dialect, locate_line):
            if check_quotes and any("\n" in cell and self._contains_rows(cell, i) for i, cell in enumerate(row)):
                line = locate_line(line_index)
                raise InputError(
                    f"{line} opens a quote that encloses the rows after it. Remove it or double it, or set quoting "
                    "to none if the log quotes nothing, or to rfc4180 if those lines are one value."
                )
            if min_field_count <= len(row) <= self.schema.max_field_count:
                yield line_index, row
            elif is_footer_row(row):
                yield line_index, []
            elif "".join(row).strip():
                yield line_index, f"has {len(row)} field(s), not {min_field_count}: {separator.join(row)[:80]!r}"
