"""Infer the schema of a whole source: the columns of every file, and the decisions that all its files share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any, Self

import polars as pl

from grms_luigi.errors import InputError, SettingError
from grms_luigi.ingestion.column_selection import ColumnSelector, check_one_item_per_cell
from grms_luigi.ingestion.drift import SCAN_BYTES, check_schema_drift
from grms_luigi.ingestion.formats.detection import inspect_file, read_tables
from grms_luigi.ingestion.formats.segments import FileSegment
from grms_luigi.ingestion.parsing.conditions import add_condition_columns, find_condition_columns
from grms_luigi.ingestion.parsing.row_validation import ParseOptions
from grms_luigi.ingestion.parsing.timestamps import DAY_AND_MONTH_PATTERN, DateOrder, detect_date_orders
from grms_luigi.ingestion.schema.column_matching import SchemaRequest
from grms_luigi.ingestion.schema.table_schema import SAMPLE_ROW_COUNT, Row
from grms_luigi.ingestion.settings import IngestionSettings, RequiredColumns
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.storage import FileEntry

_DATE_SCAN_BYTES = 1 << 18
_POOLED_SAMPLE_ROWS = 1000
_MAX_FULL_SAMPLES = 500  # to save memory, earlier files keep only a reduced sample
_REDUCED_SAMPLE_ROWS = 10


@dataclass(frozen=True)
class SourceSchema:
    """All that is needed to parse a source, or a part of one, without further inference."""

    segments: list[FileSegment]
    options: ParseOptions
    statistics: IngestionStatistics  # the notes from inference

    @property
    def columns(self) -> Mapping[str, int]:
        """The column index of each role in the first file."""
        return self.segments[0].schema.columns

    def to_json(self) -> dict[str, object]:
        return {
            "segments": [segment.to_json() for segment in self.segments],
            "date_order": self.options.date_order,
            "required_columns": list(self.options.required_columns),
            "has_orders": self.options.has_orders,
            "has_events": self.options.has_events,
            "statistics": self.statistics.to_json(),
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        date_order = DateOrder(record["date_order"]) if record["date_order"] else None
        required_columns = RequiredColumns(*record["required_columns"])
        options = ParseOptions(date_order, required_columns, record["has_orders"], record["has_events"])
        segments = [FileSegment.from_json(segment) for segment in record["segments"]]
        return cls(segments, options, IngestionStatistics.from_json(record["statistics"]))


def _truncate_sample(segment: FileSegment, row_count: int) -> FileSegment:
    return replace(segment, schema=replace(segment.schema, sample_rows=segment.schema.sample_rows[:row_count]))


def inspect_files(files: Iterable[FileEntry], request: SchemaRequest) -> list[FileSegment]:
    """Return a segment for each table in `files`, with its header and sample rows."""
    segments: list[FileSegment] = []
    for file in files:
        for segment in inspect_file(file, request):
            segments.append(segment)
            if (index := len(segments) - _MAX_FULL_SAMPLES - 1) >= 0:
                segments[index] = _truncate_sample(segments[index], _REDUCED_SAMPLE_ROWS)
    # The file of a day without sales may be only a header, possibly an outdated one.
    return [segment for segment in segments if _has_rows(segment)] or segments


def _has_rows(segment: FileSegment) -> bool:
    return bool(segment.schema.sample_rows) or segment.schema.is_baskets or segment.row_count > 1


def infer_source_schema(segments: list[FileSegment], request: SchemaRequest, notes: Iterable[str] = ()) -> SourceSchema:
    settings = request.settings
    required_columns = request.required_columns
    segments, statistics = select_columns(segments, request)
    if not settings.unlike_files:
        check_schema_drift(segments)
    check_required_columns(segments, required_columns)
    time_column_errors = []
    untimed_segment = _find_segment_without(segments, "time")
    if untimed_segment and _has_column(segments, "time"):
        time_column_errors.append(f"{untimed_segment.label} has no time column")
        segments = _drop_column(segments, "time")
    if _find_segment_without(segments, "order") and not _find_segment_without(segments, "user"):
        segments = _drop_column(segments, "order")
    date_order, ambiguous_label = _infer_date_order(segments, settings)
    if ambiguous_label:
        error = f"dates in {ambiguous_label} could be day-first or month-first. Set date-order to one of these"
        if required_columns.timestamps or any(segment.schema.is_used_in_condition("time") for segment in segments):
            raise InputError(f"The {error}.")
        time_column_errors.append(f"the {error}")
        segments = _drop_column(segments, "time")
    options = ParseOptions(date_order, required_columns, _has_column(segments, "order"), _has_column(segments, "event"))
    statistics += IngestionStatistics(notes=list(notes), time_column_errors=time_column_errors)
    return SourceSchema([_truncate_sample(segment, 0) for segment in segments], options, statistics)


def check_required_columns(segments: list[FileSegment], required_columns: RequiredColumns) -> None:
    for role, is_required, dependents in (
        ("time", required_columns.timestamps, "history, half-life and sold-within need"),
        ("order", required_columns.orders, "basket=order needs"),
    ):
        if is_required and (segment := _find_segment_without(segments, role)):
            raise InputError(f"{segment.label} has no {role} column, which {dependents}. Name it with {role}-column.")


def _has_column(segments: list[FileSegment], role: str) -> bool:
    return any(role in segment.schema.columns for segment in segments)


def _find_segment_without(segments: list[FileSegment], role: str) -> FileSegment | None:
    return next((segment for segment in segments if role not in segment.schema.columns), None)


def _drop_column(segments: list[FileSegment], role: str) -> list[FileSegment]:
    return [
        segment.with_columns({key: index for key, index in segment.schema.columns.items() if key != role})
        for segment in segments
    ]


def _infer_date_order(segments: list[FileSegment], settings: IngestionSettings) -> tuple[DateOrder | None, str | None]:
    """Scan until a date proves the order. If none does, return the label of a file whose dates are ambiguous."""
    if settings.date_order:
        return DateOrder(settings.date_order), None
    ambiguous_label = None
    for segment in segments:
        index = segment.schema.columns.get("time")
        if index is None:
            continue
        sample_text = "\n".join(row[index] for row in segment.schema.sample_rows if row[index])
        if sample_text and not re.search(DAY_AND_MONTH_PATTERN, sample_text, re.M):
            continue
        for table in read_tables(segment.with_columns({"time": index}), _DATE_SCAN_BYTES):
            possible_orders = detect_date_orders(table.rows["time"])
            if len(possible_orders) == 1:
                return possible_orders[0], None
            if possible_orders and not ambiguous_label:
                ambiguous_label = segment.label
    return None, ambiguous_label


def select_columns(
    segments: list[FileSegment], request: SchemaRequest
) -> tuple[list[FileSegment], IngestionStatistics]:
    """Return `segments` with their columns, and notes. Files with one header get the same columns, so ids agree."""
    keys = [
        (*segment.schema.header, *segment.schema.columns.items(), segment.schema.min_field_count)
        for segment in segments
    ]
    groups = defaultdict(list)
    for key, segment in zip(keys, segments, strict=True):
        groups[key].append(segment)
    statistics = IngestionStatistics()
    group_schemas = {}
    for key, group in groups.items():
        schema = group[0].schema
        label = group[0].label
        stride = ceil(len(group) * SAMPLE_ROW_COUNT / _POOLED_SAMPLE_ROWS)
        sample_rows = [row for segment in group[::stride] for row in segment.schema.sample_rows]
        if schema.header:
            selector = ColumnSelector(schema.header, sample_rows, request, label, partial(_scan_columns, group))
            selection = selector.select_columns()
            schema = replace(schema, columns=selection.columns, has_placeholder_item=selection.has_placeholder_item)
            statistics += IngestionStatistics(notes=selection.notes)
        elif request.is_interactions and sample_rows:
            item_index = schema.columns["item"]
            check_one_item_per_cell([row[item_index] for row in sample_rows], f"column {item_index + 1}", label)
        if where := request.settings.where:
            if schema.is_baskets:
                raise SettingError(f"{label} has a basket on each line, and no columns for where={where!r} to test.")
            schema = add_condition_columns(schema, sample_rows, where, label)
        group_schemas[key] = schema
    selected_segments = []
    for key, segment in zip(keys, segments, strict=True):
        shared = group_schemas[key]
        min_field_count = max(shared.min_field_count, max(shared.columns.values()) + 1)
        schema = replace(
            segment.schema,
            columns=shared.columns,
            has_placeholder_item=shared.has_placeholder_item,
            condition_types=shared.condition_types,
            min_field_count=min_field_count,
        )
        selected_segments.append(replace(segment, schema=schema))
    return selected_segments, statistics


def _scan_columns(segments: list[FileSegment], columns: dict[str, int]) -> Iterator[pl.DataFrame]:
    return (table.rows for segment in segments for table in read_tables(segment.with_columns(columns), SCAN_BYTES))


def find_used_columns(
    header: Row, sample_rows: list[Row], settings: IngestionSettings, *, include_email: bool = False
) -> set[int]:
    """Return the indices of the columns that ingestion may read, so that a copy of the rows can omit the others.

    `sample_rows` are text, with "" for NULL. If they leave a role uncertain, all its candidates are included. An
    e-mail column is included with `include_email`, or if it is needed to tell whether user 0 is a placeholder.
    """
    request = SchemaRequest(settings)
    label = "the query's result"
    try:
        selection = ColumnSelector(header, sample_rows[:SAMPLE_ROW_COUNT], request, label).select_columns()
    except InputError, SettingError:
        return set(range(len(header)))  # inference on all the rows will succeed, or report the error
    columns = selection.columns
    indices = {index for role, index in columns.items() if role != "email"}
    for role, groups in selection.candidates.items():
        if request.roles[role].disqualifiers and groups and (role in selection.uncertain_roles or len(groups[0]) > 1):
            indices.update(*groups)
    has_user_zero = "user" in columns and any(row[columns["user"]] == "0" for row in sample_rows)
    if "email" in columns and (include_email or has_user_zero):
        indices.add(columns["email"])
    if "brand" in columns and any("\ufffd" in row[columns["brand"]] for row in sample_rows):  # a binary key
        indices.discard(columns["brand"])
    if settings.where:
        indices.update(find_condition_columns(settings.where, header, label).values())
    return indices
