"""The sources of interactions: files, a query, or a frame."""

import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, override

import polars as pl
from polars.io.plugins import register_io_source

from grms_luigi.databases.registry import is_database_url
from grms_luigi.errors import InputError, SettingError, StorageError
from grms_luigi.ingestion.cells import ERROR_COLUMN, format_sample_rows
from grms_luigi.ingestion.discovery import discover_files
from grms_luigi.ingestion.drift import remove_duplicate_files
from grms_luigi.ingestion.formats.segments import (
    ESTIMATED_ROW_BYTES,
    SNAPSHOT_NAME,
    FileFormat,
    FileLocation,
    FileSegment,
)
from grms_luigi.ingestion.formats.workbook import close_workbook
from grms_luigi.ingestion.inference import SourceSchema, check_required_columns, infer_source_schema, inspect_files
from grms_luigi.ingestion.joins import TableJoin
from grms_luigi.ingestion.parsing.corrections import finalize_rows
from grms_luigi.ingestion.parsing.row_validation import INTERACTION_COLUMNS, InteractionBatch, ParseOptions
from grms_luigi.ingestion.planning import MAX_SPLIT_BYTES, InputSplit, plan_splits, read_split
from grms_luigi.ingestion.query import write_snapshot
from grms_luigi.ingestion.reconciliation import reconcile_splits
from grms_luigi.ingestion.schema.column_matching import SchemaRequest
from grms_luigi.ingestion.schema.header_detection import build_named_schema
from grms_luigi.ingestion.schema.table_schema import SAMPLE_ROW_COUNT, TableSchema
from grms_luigi.ingestion.settings import (
    FRAME_FILE_NAME,
    TEMPORARY_FILE_LABELS,
    TRAINING_FILE_NAME,
    EventType,
    IngestionSettings,
    RequiredColumns,
)
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.storage import FileEntry, get_storage, to_absolute_path

_SCHEMA_SUFFIX = ".schema.json"
_NO_REQUIRED_COLUMNS = RequiredColumns()
_RECONCILED_ROLES = ("order", "status", "cancelled")


@dataclass
class InteractionSource(ABC):
    """Interactions in stored files, which step 1 fingerprints and its mappers read."""

    files: list[FileEntry]
    settings: IngestionSettings
    required_columns: RequiredColumns = field(default_factory=RequiredColumns)
    scratch_directory: str | None = None  # local; without one, temporary files last only as long as this object

    @cached_property
    def schema(self) -> SourceSchema:
        return self._load_schema()

    @abstractmethod
    def _load_schema(self) -> SourceSchema: ...

    def _create_directory(self) -> str:
        directory = tempfile.mkdtemp(prefix="grms-", dir=self.scratch_directory)
        if not self.scratch_directory:
            weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return directory

    def plan_splits(self, split_bytes: int = MAX_SPLIT_BYTES, *, reconcile: bool = False) -> list[InputSplit]:
        """Return the splits. `reconcile` takes a pass over the rows, and applies the rules of `ingestion.orders`.

        Without it, the batches have signatures that tell whether those rules could change any row.
        """
        schemas = [segment.schema for segment in self.schema.segments if not segment.schema.is_baskets]
        has_order_roles = any(role in schema.columns for schema in schemas for role in _RECONCILED_ROLES)
        is_reconciled = not has_order_roles or self.files[0].name == TRAINING_FILE_NAME
        splits = plan_splits(self.schema, split_bytes, is_reconciled=is_reconciled)
        if reconcile and not is_reconciled:
            return reconcile_splits(splits, self.settings, self._create_directory())
        return splits

    def read_batches(
        self, split_bytes: int = MAX_SPLIT_BYTES, *, with_locations: bool = False
    ) -> Iterator[InteractionBatch]:
        """Yield all batches in order. The caller sums and validates their statistics, then finalizes the rows."""
        for split in self.plan_splits(split_bytes, reconcile=True):
            yield from read_split(split, self.settings, with_locations=with_locations)

    def read_all(self, *, with_locations: bool = False) -> tuple[pl.DataFrame, IngestionStatistics]:
        """Return all the rows, finalized, and their validated statistics."""
        batches = list(self.read_batches(with_locations=with_locations))
        statistics = IngestionStatistics.merge(batch.statistics for batch in batches)
        statistics.validate(self.settings)
        return finalize_rows(pl.concat([batch.rows for batch in batches], how="diagonal"), statistics), statistics


class FileSource(InteractionSource):
    """Files in any supported format, whose schema is inferred from their contents."""

    @override
    def _load_schema(self) -> SourceSchema:
        request = SchemaRequest(self.settings, self.required_columns)
        files, notes = remove_duplicate_files(self.files)
        try:
            segments = inspect_files(files, request)
        except InputError, SettingError:  # a table of orders or customers has no item column
            if schema := self._join_tables(files, request, notes):
                return schema
            raise
        has_several_headers = len({tuple(segment.schema.header) for segment in segments}) > 1
        if has_several_headers and (schema := self._join_tables(files, request, notes)):
            return schema
        if not segments:
            label = files[0].path if len(files) == 1 else self.settings.source_label
            raise InputError(f"The purchase log {label} is empty.")
        schema = infer_source_schema(segments, request, notes)
        close_workbook()
        return schema

    def _join_tables(self, files: list[FileEntry], request: SchemaRequest, notes: list[str]) -> SourceSchema | None:
        """Return the schema of the joined log, or None unless `files` hold both order lines and their orders."""
        tables = []
        with suppress(InputError, SettingError):
            tables = inspect_files(files, SchemaRequest(self.settings, roles={}))
        join = TableJoin(tables, request)
        if not join.links:
            return None
        directory = self._create_directory()
        with tempfile.TemporaryDirectory(dir=directory) as spill_directory:
            segments = join.write_segments(directory, spill_directory)
        close_workbook()
        schema = infer_source_schema(segments, request, notes + join.format_notes())
        error_index = {ERROR_COLUMN: len(segments[0].schema.header) - 1}
        segments = [segment.with_columns({**segment.schema.columns, **error_index}) for segment in schema.segments]
        return replace(schema, segments=segments)


class QuerySource(FileSource):
    """A snapshot of a query's rows, so that every reader sees the same ones."""

    @classmethod
    def from_query(
        cls, directory: str, settings: IngestionSettings, required_columns: RequiredColumns = _NO_REQUIRED_COLUMNS
    ) -> Self:
        path = f"{directory}/{SNAPSHOT_NAME}"
        with open(path, "wb") as file:
            write_snapshot(str(settings.purchases), settings.query, file, settings)
        return cls(discover_files(path), settings, required_columns)


class FrameSource(InteractionSource):
    """Typed rows in a temporary Parquet file. Their schema is stored beside them, so that tasks infer nothing."""

    @property
    def path(self) -> str:
        """The value of `purchases` with which tasks read this source."""
        return self.files[0].path

    @classmethod
    def from_frame(
        cls,
        rows: pl.DataFrame,
        directory: str,
        settings: IngestionSettings,
        required_columns: RequiredColumns = _NO_REQUIRED_COLUMNS,
    ) -> Self:
        """Store a user's frame in `directory`, and infer its schema as for a file."""
        location = _write_rows(rows.lazy(), directory, FRAME_FILE_NAME)
        request = SchemaRequest(settings, required_columns)
        sample_rows = format_sample_rows(rows.head(SAMPLE_ROW_COUNT))
        table_schema = build_named_schema(rows.columns, sample_rows, request, location.label)
        return cls._store_schema(infer_source_schema([_build_segment(location, table_schema)], request), settings)

    @classmethod
    def from_interactions(
        cls, read_batches: Callable[[], Iterator[pl.DataFrame]], columns: Collection[str], directory: str
    ) -> Self:
        """Store `columns` of finalized rows in `directory`, one batch at a time. Their roles are already known."""
        event_names = {event_type.value: event_type.name.lower() for event_type in EventType}
        conversions = {
            "time": pl.from_epoch("time"),
            "event_type": pl.col("event_type").replace_strict(event_names, return_dtype=pl.String).alias("event"),
        }
        expressions = [conversions.get(name, pl.col(name)) for name in INTERACTION_COLUMNS if name in columns]
        types = next(read_batches()).clear().select(expressions).schema
        rows = register_io_source(lambda *_: (batch.select(expressions) for batch in read_batches()), schema=types)
        location = _write_rows(rows, directory, TRAINING_FILE_NAME)
        table_schema = TableSchema(
            header=types.names(),
            columns={role: index for index, role in enumerate(types)},
            skip_row_count=0,
            min_field_count=len(types),
            max_field_count=len(types),
        )
        options = ParseOptions(None, _NO_REQUIRED_COLUMNS, has_orders="order" in types, has_events="event" in types)
        schema = SourceSchema([_build_segment(location, table_schema)], options, IngestionStatistics())
        return cls._store_schema(schema, IngestionSettings(guests="none"))

    @classmethod
    def _store_schema(cls, schema: SourceSchema, settings: IngestionSettings) -> Self:
        location = schema.segments[0].location
        storage = get_storage(location.path)
        with _translate_write_errors(location):
            storage.write_json(location.path + _SCHEMA_SUFFIX, schema.to_json())
        settings = replace(settings, purchases=location.path)
        return cls([storage.require_entry(location.path)], settings, schema.options.required_columns)

    @override
    def _load_schema(self) -> SourceSchema:
        schema = SourceSchema.from_json(get_storage(self.path).read_json(self.path + _SCHEMA_SUFFIX))
        check_required_columns(schema.segments, self.required_columns)
        return replace(schema, options=schema.options._replace(required_columns=self.required_columns))


@contextmanager
def _translate_write_errors(location: FileLocation) -> Iterator[None]:
    try:
        yield
    except (OSError, pl.exceptions.ComputeError) as error:
        directory = location.path.rpartition("/")[0]
        message = f"Cannot write {location.label} to {directory}: {error}. Free some disk space, or set TMPDIR."
        raise StorageError(message) from None


def _write_rows(rows: pl.LazyFrame, directory: str, file_name: str) -> FileLocation:
    location = FileLocation(to_absolute_path(f"{directory}/{file_name}"), TEMPORARY_FILE_LABELS[file_name])
    with _translate_write_errors(location):
        rows.sink_parquet(location.path, compression="uncompressed", statistics=False, row_group_size=1 << 16)
    return location


def _build_segment(location: FileLocation, schema: TableSchema) -> FileSegment:
    row_count = pl.scan_parquet(location.path, glob=False).select(pl.len()).collect().item()
    size = row_count * ESTIMATED_ROW_BYTES
    return FileSegment(location=location, format=FileFormat.PARQUET, schema=schema, size=size, row_count=row_count)


def build_source(
    files: list[FileEntry], settings: IngestionSettings, required_columns: RequiredColumns = _NO_REQUIRED_COLUMNS
) -> InteractionSource:
    """Return a FrameSource if one wrote `files`, and otherwise a FileSource."""
    is_frame = len(files) == 1 and files[0].name in TEMPORARY_FILE_LABELS
    if is_frame and get_storage(files[0].path).exists(files[0].path + _SCHEMA_SUFFIX):
        return FrameSource(files, settings, required_columns)
    return FileSource(files, settings, required_columns)


@contextmanager
def open_source(
    settings: IngestionSettings, required_columns: RequiredColumns | None = None
) -> Iterator[InteractionSource]:
    """Yield the source that `purchases` and `query` name. A query's snapshot is deleted on exit."""
    if not settings.purchases:
        raise SettingError("No purchase log is named. Set purchases to a file, directory or glob, or a database URL.")
    if required_columns is None:
        required_columns = getattr(settings, "required_columns", _NO_REQUIRED_COLUMNS)
    if is_database_url(settings.purchases):
        with tempfile.TemporaryDirectory(prefix="grms-") as directory:
            yield QuerySource.from_query(directory, settings, required_columns)
    else:
        yield build_source(discover_files(settings.purchases), settings, required_columns)
