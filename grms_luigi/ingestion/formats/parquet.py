"""Parquet files, read in slices."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import polars as pl

from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import format_sample_rows
from grms_luigi.ingestion.formats.compression import read_into_memory
from grms_luigi.ingestion.formats.segments import ESTIMATED_ROW_BYTES, FileFormat, FileLocation, FileSegment
from grms_luigi.ingestion.formats.tables import RawTable
from grms_luigi.ingestion.schema.column_matching import SchemaRequest
from grms_luigi.ingestion.schema.header_detection import build_named_schema
from grms_luigi.ingestion.schema.table_schema import SAMPLE_ROW_COUNT
from grms_luigi.storage import get_storage

PARQUET_MAGIC = b"PAR1\x15"
MIN_SLICE_ROWS = 10_000  # each slice decodes its pages again


@contextmanager
def _scan_parquet(location: FileLocation) -> Iterator[pl.LazyFrame]:
    storage = get_storage(location.path)
    is_mappable = storage.is_local and not location.member  # polars reads any other stream whole
    try:
        with storage.open_reader(location.path) if is_mappable else read_into_memory(location) as file:
            yield pl.scan_parquet(file)
    except (pl.exceptions.PolarsError, OSError) as error:
        raise InputError(f"Cannot read {location.label} as Parquet: {error}") from None


def inspect_parquet(location: FileLocation, request: SchemaRequest) -> FileSegment:
    with _scan_parquet(location) as scan:
        head = scan.head(SAMPLE_ROW_COUNT).collect()
        row_count = scan.select(pl.len()).collect().item()
    schema = build_named_schema(head.columns, format_sample_rows(head), request, location.label)
    return FileSegment(location, FileFormat.PARQUET, schema, size=row_count * ESTIMATED_ROW_BYTES, row_count=row_count)


def read_parquet_tables(segment: FileSegment, batch_bytes: int) -> Iterator[RawTable]:
    def locate_row(slice_start: int, row_index: int) -> str:
        return f"{segment.label}, row {slice_start + row_index + 1}"

    slice_rows = max(batch_bytes // ESTIMATED_ROW_BYTES, MIN_SLICE_ROWS)
    end = segment.start + segment.row_count
    with _scan_parquet(segment.location) as scan:
        selection = scan.select(pl.nth(index).alias(role) for role, index in segment.schema.columns.items())
        for start in range(segment.start, end, slice_rows):
            rows = selection.slice(start, min(slice_rows, end - start)).collect()
            yield RawTable(rows, partial(locate_row, start), rows.height * ESTIMATED_ROW_BYTES)
