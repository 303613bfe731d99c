"""Divide a source into splits of similar size, and read one split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from math import ceil
from typing import Any, Self

import polars as pl
import xxhash

from grms_luigi.ingestion.cells import cast_to_text
from grms_luigi.ingestion.formats.compression import HEAD_BYTES
from grms_luigi.ingestion.formats.detection import read_tables
from grms_luigi.ingestion.formats.parquet import MIN_SLICE_ROWS
from grms_luigi.ingestion.formats.segments import ESTIMATED_ROW_BYTES, FileFormat, FileSegment
from grms_luigi.ingestion.formats.tables import RawTable, build_table, concatenate_tables, validate_encoding
from grms_luigi.ingestion.formats.text import TextFile, read_row_blocks
from grms_luigi.ingestion.formats.workbook import close_workbook
from grms_luigi.ingestion.inference import SourceSchema
from grms_luigi.ingestion.orders import FILE_COLUMN, REPEATED_COLUMN
from grms_luigi.ingestion.parsing.row_validation import InteractionBatch, RowValidator
from grms_luigi.ingestion.schema.table_schema import TableSchema
from grms_luigi.ingestion.settings import IngestionSettings
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.storage import get_storage

MAX_SPLIT_BYTES = 32 << 20  # larger splits are read no faster
_BOUNDARY_SCAN_BYTES = 1 << 18
_MAX_EXCESS_MALFORMED_ROWS = 10_000  # beyond `max_bad_rows`; counting more would only delay the error


@dataclass(frozen=True)
class InputSplit:
    """One mapper's input. It is self-contained, because it is sent to Hadoop nodes as JSON."""

    schema: SourceSchema
    batch_bytes: int
    patch_paths: dict[str, str] | None = None  # by batch index; None until the source's orders are reconciled

    @property
    def paths(self) -> list[str]:
        return [*(segment.path for segment in self.schema.segments), *(self.patch_paths or {}).values()]

    @property
    def estimated_row_count(self) -> int:
        return sum(segment.row_count for segment in self.schema.segments)

    @property
    def estimated_bytes(self) -> int:
        """The size as decompressed text."""
        return sum(segment.size for segment in self.schema.segments)

    def relocate(self, new_paths: dict[str, str]) -> Self:
        """Return a split that reads copies of the files. Messages still name the originals."""
        segments = [segment.relocate(new_paths) for segment in self.schema.segments]
        patch_paths = self.patch_paths and {key: new_paths.get(path, path) for key, path in self.patch_paths.items()}
        return replace(self, schema=replace(self.schema, segments=segments), patch_paths=patch_paths)

    def to_json(self) -> dict[str, object]:
        return {"schema": self.schema.to_json(), "batch_bytes": self.batch_bytes, "patch_paths": self.patch_paths}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(SourceSchema.from_json(record["schema"]), record["batch_bytes"], record["patch_paths"])


def plan_splits(schema: SourceSchema, split_bytes: int, *, is_reconciled: bool) -> list[InputSplit]:
    """Divide large files and pack small ones. Only the first split carries the statistics of inference."""
    groups: list[list[FileSegment]] = [[]]
    group_bytes = 0
    for segment in schema.segments:
        for part in _split_segment(segment, split_bytes):
            if groups[-1] and group_bytes + part.size > split_bytes:
                groups.append([])
                group_bytes = 0
            groups[-1].append(part)
            group_bytes += part.size
    schemas = [replace(schema, segments=groups[0])]
    schemas += [SourceSchema(group, schema.options, IngestionStatistics()) for group in groups[1:]]
    return [InputSplit(split_schema, split_bytes, {} if is_reconciled else None) for split_schema in schemas]


def _split_segment(segment: FileSegment, split_bytes: int) -> Iterator[FileSegment]:
    is_text = segment.format in (FileFormat.DELIMITED, FileFormat.JSON_LINES)
    is_seekable = get_storage(segment.path).is_local and not segment.location.member
    if segment.format is FileFormat.PARQUET and segment.row_count and is_seekable:
        slice_rows = max(split_bytes // ESTIMATED_ROW_BYTES, MIN_SLICE_ROWS)
        for start in range(0, segment.row_count, slice_rows):
            row_count = min(slice_rows, segment.row_count - start)
            yield replace(segment, start=start, row_count=row_count, size=row_count * ESTIMATED_ROW_BYTES)
    elif is_text and segment.size > split_bytes and TextFile.from_segment(segment).is_splittable():
        offsets = _find_row_boundaries(segment, segment.size // ceil(segment.size / split_bytes))
        for start, end in pairwise(offsets):
            row_count = ceil(segment.row_count * (end - start) / offsets[-1])
            yield replace(segment, start=start, end=end, size=end - start, row_count=row_count)
    else:
        yield segment


def _find_row_boundaries(segment: FileSegment, part_bytes: int) -> list[int]:
    """Return offsets about `part_bytes` apart, from 0 to the file's size, with the header in the first part."""
    dialect = segment.schema.dialect
    quoted_separator = dialect.quoted_separator if dialect else None
    offsets = [0]
    offset = head_line_count = 0
    with get_storage(segment.path).open_reader(segment.path) as stream:
        for block in read_row_blocks(stream, min(part_bytes, _BOUNDARY_SCAN_BYTES), quoted_separator):
            if offset < 2 * HEAD_BYTES:
                head_line_count += block.count(b"\n")
            offset += len(block)
            if offset - offsets[-1] >= part_bytes and head_line_count >= segment.schema.skip_row_count:
                offsets.append(offset)
    return offsets if offsets[-1] == offset else [*offsets, offset]


def read_split(
    split: InputSplit, settings: IngestionSettings, *, with_locations: bool = False
) -> Iterator[InteractionBatch]:
    """Yield the interactions of `split`, in at least one batch.

    Malformed rows raise no error here. `IngestionStatistics.validate` raises it for the whole source, so that the
    message does not depend on the splits.
    """
    all_segments = split.schema.segments
    label = all_segments[0].label if len(all_segments) == 1 else settings.source_label
    pending_statistics = split.schema.statistics
    malformed_row_count = 0
    for batch_index, (table, schema, encodings) in enumerate(read_raw_batches(split)):
        if patch_path := (split.patch_paths or {}).get(str(batch_index)):
            table = _apply_patch(table, patch_path)
        validator = RowValidator(table, schema, split.schema.options, settings, label)
        signatures = validator.compute_signatures() if split.patch_paths is None else None
        batch = validator.build_batch(with_locations=with_locations)
        malformed_row_count += batch.statistics.malformed_row_count
        is_aborted = malformed_row_count > settings.max_bad_rows + _MAX_EXCESS_MALFORMED_ROWS
        pending_statistics += IngestionStatistics(encodings=encodings, aborted_split_count=int(is_aborted))
        yield InteractionBatch(batch.rows, batch.statistics + pending_statistics, signatures)
        if is_aborted:
            return
        pending_statistics = IngestionStatistics()


def hash_label(label: str) -> int:
    return xxhash.xxh3_64_intdigest(label.encode(errors="replace"))


def read_raw_batches(split: InputSplit) -> Iterator[tuple[RawTable, TableSchema, list[str]]]:
    """Yield each batch's unparsed rows, schema and encodings other than UTF-8. Every read gives the same batches."""
    for (_, schema), segments in groupby(split.schema.segments, key=lambda segment: (segment.format, segment.schema)):
        for tables in _read_table_groups(list(segments), split.batch_bytes, tag_files=split.patch_paths is None):
            encodings = sorted({part.encoding.name for part in tables} - {"utf-8"})
            yield concatenate_tables(tables or [build_table([], schema, str)]), schema, encodings
    close_workbook()


def _apply_patch(table: RawTable, patch_path: str) -> RawTable:
    with get_storage(patch_path).open_reader(patch_path) as file:
        patch = pl.read_ipc(file.read())
    cells = pl.select(row=pl.int_range(table.rows.height)).join(patch, "row", "left", maintain_order="left")
    columns = []
    for new_cells in cells.drop("row"):
        if new_cells.count() and new_cells.name in (*table.rows.columns, REPEATED_COLUMN):
            old_cells = cast_to_text(table.rows.get_column(new_cells.name, default=new_cells))
            columns.append(new_cells.fill_null(old_cells))
    return replace(table, rows=table.rows.with_columns(columns))


def _read_table_groups(segments: list[FileSegment], batch_bytes: int, *, tag_files: bool) -> Iterator[list[RawTable]]:
    """Yield at least one group of tables to concatenate, because validation has a high fixed cost for each table."""
    group: list[RawTable] = []
    group_bytes = 0
    for segment in segments:
        for table in read_tables(segment, batch_bytes):
            is_text = segment.format is FileFormat.DELIMITED
            if tag_files:
                file_hash = pl.lit(hash_label(segment.label), pl.UInt64)
                table = replace(table, rows=table.rows.with_columns(file_hash.alias(FILE_COLUMN)))
            if group and (group_bytes + table.size > batch_bytes or not (is_text or _have_same_types(table, group[0]))):
                yield group
                group = []
                group_bytes = 0
            group.append(validate_encoding(table, segment.schema))
            group_bytes += table.size
    yield group


def _have_same_types(left: RawTable, right: RawTable) -> bool:
    return left.rows.schema == right.rows.schema
