"""Convert a raw table into interactions, and count every row that is excluded."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import polars as pl

from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import (
    ERROR_COLUMN,
    ParsedColumn,
    cast_to_text,
    get_minimum,
    set_null_where,
    strip_cells,
)
from grms_luigi.ingestion.formats.tables import RawTable
from grms_luigi.ingestion.orders import FILE_COLUMN, REPEATED_COLUMN, OrderKeys, compute_signatures
from grms_luigi.ingestion.parsing.attributes import cast_to_text_or_null, parse_unit_prices
from grms_luigi.ingestion.parsing.conditions import evaluate_condition
from grms_luigi.ingestion.parsing.corrections import add_low_user_statistics, add_time_statistics
from grms_luigi.ingestion.parsing.counts import parse_counts
from grms_luigi.ingestion.parsing.ids import (
    count_id_formats,
    mask_guest_ids,
    mask_item_zero,
    parse_ids,
    strip_float_suffix,
)
from grms_luigi.ingestion.parsing.row_classifier import RowClassifier
from grms_luigi.ingestion.parsing.timestamps import DateOrder, parse_timestamps
from grms_luigi.ingestion.schema.column_names import normalize_column_name
from grms_luigi.ingestion.schema.header_detection import TOTAL_LABEL_PATTERN
from grms_luigi.ingestion.schema.roles import ATTRIBUTE_PATTERNS, INTERACTION_ROLES, filter_role_keys, get_role_name
from grms_luigi.ingestion.schema.table_schema import TableSchema
from grms_luigi.ingestion.settings import EventType, IngestionSettings, RequiredColumns
from grms_luigi.ingestion.statistics import ID_ROLES, MAX_LISTED_VALUES, IngestionStatistics

INTERACTION_COLUMNS = ("user", "item", "count", "time", "order", "name", "price", "brand", "event_type")
_LINE_DEFAULTS = {
    "order": (None, pl.String),
    "time": (None, pl.Int64),
    "event_type": (None, pl.UInt8),
    "is_cancelled": (False, pl.Boolean),
    "is_continuation": (False, pl.Boolean),
    "refunded": (0, pl.Float64),
    FILE_COLUMN: (0, pl.UInt64),
}


@dataclass(frozen=True)
class InteractionBatch:
    rows: pl.DataFrame  # INTERACTION_COLUMNS; from time on, only if the source has them. A guest's user is null.
    statistics: IngestionStatistics
    signatures: pl.DataFrame | None = None  # of `compute_signatures`, if the rows may still need reconciling


class ParseOptions(NamedTuple):
    """The decisions that apply to every file of a source."""

    date_order: DateOrder | None
    required_columns: RequiredColumns  # an unreadable cell in one of these makes its row malformed
    has_orders: bool  # in any file
    has_events: bool


class _Reason(Enum):
    REPEATED_HEADER = auto()
    REPEATED = auto()
    FILTERED = auto()
    MALFORMED = auto()
    NO_ITEM = auto()
    CANCELLED = auto()
    OTHER_EVENT = auto()
    ZERO_QUANTITY = auto()
    REFUNDED = auto()


# The summary does not count the status and event values of rows that are excluded for these reasons.
_UNCLASSIFIED_REASONS = {
    _Reason.REPEATED_HEADER,
    _Reason.REPEATED,
    _Reason.FILTERED,
    _Reason.MALFORMED,
    _Reason.NO_ITEM,
}


class _Exclusion(NamedTuple):
    reason: _Reason
    mask: pl.Series
    error: pl.Series | str | None = None  # for malformed rows


class RowValidator:
    """Parses and validates one raw table. A mask of None selects all rows, so a clean table is never filtered."""

    def __init__(
        self, table: RawTable, schema: TableSchema, options: ParseOptions, settings: IngestionSettings, label: str
    ) -> None:
        self._table = table
        self._schema = schema
        self._options = options
        self._settings = settings
        self._label = label
        self._classifier = RowClassifier(table.rows, schema, settings)
        no_cells = pl.Series(dtype=pl.String).clear(table.rows.height)
        id_roles = ID_ROLES if options.has_orders else ("user", "item")
        self._ids = {role: parse_ids(table.rows.get_column(role, default=no_cells), role) for role in id_roles}
        self._columns = self._parse_columns()
        names = [name for name in INTERACTION_COLUMNS if name in self._columns]
        self._rows = pl.DataFrame({name: self._columns[name].values for name in names})
        self._are_counts_positive = get_minimum(self._rows["count"]) > 0
        self._refunds, self._refund_errors = self._classifier.compute_refunds()

    def _parse_columns(self) -> dict[str, ParsedColumn]:
        raw_rows = self._table.rows
        columns = {role: ParsedColumn(ids.values, ids.errors) for role, ids in self._ids.items()}
        columns["user"] = columns["user"]._replace(values=mask_guest_ids(self._ids["user"], self._settings.guests))
        if self._schema.has_placeholder_item:
            columns["item"] = columns["item"]._replace(values=mask_item_zero(columns["item"].values))
        columns["count"] = self._parse_counts()
        if "time" in raw_rows:
            columns["time"] = parse_timestamps(raw_rows["time"], self._options.date_order)
        if "name" in raw_rows:
            columns["name"] = ParsedColumn(cast_to_text(raw_rows["name"]))
        if "price" in raw_rows:
            columns["price"] = ParsedColumn(parse_unit_prices(raw_rows["price"], columns["count"].values, self._schema))
        if "brand" in raw_rows:
            columns["brand"] = ParsedColumn(cast_to_text_or_null(raw_rows["brand"]))
        if self._classifier.event_types is not None:
            columns["event_type"] = ParsedColumn(self._classifier.event_types)
        elif self._options.has_events:
            purchases = pl.repeat(EventType.PURCHASE.value, raw_rows.height, dtype=pl.UInt8, eager=True)
            columns["event_type"] = ParsedColumn(purchases)
        return columns

    def _parse_counts(self) -> ParsedColumn:
        raw_rows = self._table.rows
        if "count" in raw_rows:
            counts, errors = parse_counts(raw_rows["count"], prefers_decimal_comma=self._schema.prefers_decimal_comma)
        else:
            counts, errors = ParsedColumn(pl.repeat(1.0, raw_rows.height, eager=True))
        if self._classifier.event_types is None or self._classifier.is_return is None:
            return ParsedColumn(counts, errors)
        # A non-purchase event has no quantity, and a return may be written with a positive one.
        is_browsing = self._classifier.event_types > EventType.PURCHASE.value
        signed = pl.when(is_browsing).then(1.0).when(self._classifier.is_return).then(-counts.abs()).otherwise(counts)
        if errors is not None:
            errors = set_null_where(errors, is_browsing)
        return ParsedColumn(pl.select(signed).to_series(), errors)

    def describe_lines(self) -> dict[str, pl.Series]:
        """Return the parsed values that the rules of orders read, for every raw row. Call it before `build_batch`."""
        optional = {
            FILE_COLUMN: self._table.rows.get_column(FILE_COLUMN, default=None),
            "is_cancelled": self._classifier.is_cancelled,
            "refunded": self._refunds,
        }
        lines = self._rows.drop("name", *ATTRIBUTE_PATTERNS, strict=False).to_dict()
        lines |= {name: values for name, values in optional.items() if values is not None}
        for name, (value, dtype) in _LINE_DEFAULTS.items():
            if name not in lines:
                lines[name] = pl.Series([value], dtype=dtype).new_from_index(0, self._rows.height)
        for role, ids in self._ids.items():
            if ids.distinct.str.contains_any([".0", ",0"]).any():
                lines[role] = strip_float_suffix(lines[role])
        if "order" in self._table.rows and lines["order"].has_nulls() and not self._options.has_events:
            is_blank = lines["order"].is_null() & lines["user"].is_null() & lines["time"].is_null()
            lines["is_continuation"] = is_blank & ~lines["item"].str.contains(TOTAL_LABEL_PATTERN).fill_null(True)
        return lines

    def compute_signatures(self) -> pl.DataFrame:
        keys = [key for key in OrderKeys.from_schema(self._schema).head if key not in ("user", "time")]
        shared_cells = [self._table.rows[key] for key in (*keys, "part_of") if key in self._table.rows]
        return compute_signatures(self.describe_lines(), shared_cells)

    def build_batch(self, *, with_locations: bool = False) -> InteractionBatch:
        """`with_locations` adds the column `location`, with each row's file and line. It is slow."""
        kept_mask, statistics = self._apply_exclusions()
        if with_locations:
            locations = map(self._table.locate_row, range(self._rows.height))
            self._rows = self._rows.with_columns(pl.Series("location", list(locations), pl.String))
        if self._refunds is not None:
            count = pl.col("count")
            self._rows = self._rows.with_columns(pl.when(count > 0).then(count - self._refunds).otherwise(count))
        rows = self._rows if kept_mask is None else self._rows.filter(kept_mask)
        purchase_mask = kept_mask
        purchases = rows
        if "event_type" in rows:
            is_purchase = self._rows["event_type"] == EventType.PURCHASE.value
            purchase_mask = is_purchase if kept_mask is None else kept_mask & is_purchase
            purchases = self._rows.filter(purchase_mask)
        text_ids = {role: ids.distinct for role, ids in self._ids.items() if len(ids.distinct)}
        format_counts = {role: count_id_formats(rows[role], distinct) for role, distinct in text_ids.items()}
        statistics = replace(
            statistics,
            other_event_row_count=statistics.other_event_row_count + rows.height - purchases.height,
            guest_row_count=purchases["user"].null_count(),
            order_row_count=purchases["order"].count() if "order" in rows else 0,
            return_row_count=0 if self._are_counts_positive else purchases.filter(pl.col("count") < 0)["user"].count(),
            column_names=self._collect_column_names(),
            float_formatted_id_counts={role: count for role, (count, _) in format_counts.items() if count},
            non_numeric_id_counts={role: count for role, (_, count) in format_counts.items() if count},
        )
        if self._settings.guests is None:
            statistics = add_low_user_statistics(statistics, self._table, self._rows, self._ids["user"], purchase_mask)
        if "time" in rows:
            statistics = add_time_statistics(statistics, self._table, self._columns["time"], self._label, purchase_mask)
        return InteractionBatch(rows, statistics)

    def _find_exclusions(self) -> Iterator[_Exclusion]:
        """Yield the exclusions in order of priority: the first that includes a row is its reason."""
        raw_rows = self._table.rows
        rows = self._rows
        yield from _exclude_malformed(raw_rows.get_column(ERROR_COLUMN, default=None))
        if (is_header := self._find_repeated_headers()) is not None:
            yield _Exclusion(_Reason.REPEATED_HEADER, is_header)
        for key in filter_role_keys(raw_rows.columns, "blank"):
            has_value = strip_cells(raw_rows[key]).is_not_null()
            yield _Exclusion(_Reason.MALFORMED, has_value, "has a value in an otherwise empty column")
        if REPEATED_COLUMN in raw_rows:
            yield _Exclusion(_Reason.REPEATED, raw_rows[REPEATED_COLUMN].is_not_null())
        if self._settings.where:
            matches = evaluate_condition(raw_rows, self._schema, self._settings.where, self._options.date_order)
            yield from _exclude_malformed(matches.errors)
            yield _Exclusion(_Reason.FILTERED, ~matches.values)
        if self._classifier.is_cancelled is not None:  # a refund's own negative row stays, to offset the purchase
            yield _Exclusion(_Reason.CANCELLED, self._classifier.is_cancelled & ~(rows["count"] < 0).fill_null(False))
        if "event_type" in rows and rows["event_type"].has_nulls():
            yield _Exclusion(_Reason.OTHER_EVENT, rows["event_type"].is_null() & rows["item"].is_not_null())
        yield from _exclude_malformed(self._columns["item"].errors)
        if rows["item"].has_nulls():
            yield _Exclusion(_Reason.NO_ITEM, rows["item"].is_null())
        if rows["user"].has_nulls() and self._ids["item"].distinct.str.contains(TOTAL_LABEL_PATTERN).any():
            yield _Exclusion(_Reason.NO_ITEM, rows["item"].str.contains(TOTAL_LABEL_PATTERN) & rows["user"].is_null())
        if self._classifier.is_variant_line is not None:
            yield _Exclusion(_Reason.NO_ITEM, self._classifier.is_variant_line)
        yield from _exclude_malformed(self._columns["user"].errors)
        yield from self._exclude_missing("count")
        if not self._are_counts_positive:
            yield _Exclusion(_Reason.ZERO_QUANTITY, rows["count"] == 0)
        for errors in self._refund_errors:
            yield from _exclude_malformed(errors)
        if self._refunds is not None:
            yield _Exclusion(_Reason.REFUNDED, (rows["count"] > 0) & (rows["count"] <= self._refunds))
        if self._options.required_columns.timestamps:
            yield from self._exclude_missing("time")
        if self._options.required_columns.orders:
            yield from _exclude_malformed(self._columns["order"].errors)

    def _exclude_missing(self, role: str) -> Iterator[_Exclusion]:
        values, errors = self._columns[role]
        yield from _exclude_malformed(errors)
        if values.has_nulls():
            yield _Exclusion(_Reason.MALFORMED, values.is_null(), f"has no {role}")

    def _find_repeated_headers(self) -> pl.Series | None:
        """Find the header rows inside concatenated files. Raise InputError if one has another column order."""
        header = self._schema.header
        raw_rows = self._table.rows
        if not header or not self._ids["item"].distinct.is_in(header).any():
            return None
        basket_ids = strip_cells(raw_rows["user" if "user" in raw_rows else "order"])
        is_header = self._rows["item"].is_in(header) & basket_ids.is_in(header)
        roles = [role for role in INTERACTION_COLUMNS if role in raw_rows and role not in ATTRIBUTE_PATTERNS]
        expected_names = [normalize_column_name(self._schema.get_column_name(role)) for role in roles]
        for index in is_header.arg_true():
            if [normalize_column_name(str(raw_rows[role][index])) for role in roles] != expected_names:
                location = self._table.locate_row(index)
                raise InputError(f"{location} is a header unlike the first. Keep each layout in its own file.")
        return is_header

    def _apply_exclusions(self) -> tuple[pl.Series | None, IngestionStatistics]:
        """Return the mask of the rows to keep, and the statistics of the exclusions."""
        exclusions = [exclusion for exclusion in self._find_exclusions() if exclusion.mask.any()]
        if not exclusions:
            value_counts = self._classifier.count_values(None)
            return None, IngestionStatistics(row_count=self._rows.height, value_counts=value_counts)
        kept_mask = classified_mask = pl.repeat(True, self._rows.height, eager=True)
        row_counts = Counter[_Reason]()
        errors: list[tuple[int, str]] = []
        for reason, mask, error in exclusions:
            excluded_mask = mask.fill_null(False) & kept_mask
            kept_mask = kept_mask & ~excluded_mask
            if reason in _UNCLASSIFIED_REASONS:
                classified_mask = classified_mask & ~excluded_mask
            row_counts[reason] += int(excluded_mask.sum())
            if error is not None:
                indices = excluded_mask.arg_true().head(MAX_LISTED_VALUES)
                errors += [(index, error if isinstance(error, str) else error[index]) for index in indices]
        return kept_mask, IngestionStatistics(
            row_count=self._rows.height - row_counts[_Reason.REPEATED_HEADER],
            no_item_row_count=row_counts[_Reason.NO_ITEM],
            zero_quantity_row_count=row_counts[_Reason.ZERO_QUANTITY],
            cancelled_row_count=row_counts[_Reason.CANCELLED],
            refunded_row_count=row_counts[_Reason.REFUNDED],
            repeated_row_count=row_counts[_Reason.REPEATED],
            other_event_row_count=row_counts[_Reason.OTHER_EVENT],
            filtered_row_count=row_counts[_Reason.FILTERED],
            malformed_row_count=row_counts[_Reason.MALFORMED],
            row_errors=[f"{self._table.locate_row(row)}: {text}" for row, text in sorted(errors)[:MAX_LISTED_VALUES]],
            value_counts=self._classifier.count_values(classified_mask),
        )

    def _collect_column_names(self) -> dict[str, list[str]]:
        if self._schema.is_baskets:
            return {"item": ["every cell of a line"]}
        names: dict[str, list[str]] = {}
        for key, index in self._schema.columns.items():
            if (role := get_role_name(key)) in INTERACTION_ROLES:
                names[role] = sorted([*names.get(role, ()), self._schema.get_column_name(key) or f"column {index + 1}"])
        return names


def _exclude_malformed(errors: pl.Series | None) -> Iterator[_Exclusion]:
    if errors is not None:
        yield _Exclusion(_Reason.MALFORMED, errors.is_not_null(), errors)
