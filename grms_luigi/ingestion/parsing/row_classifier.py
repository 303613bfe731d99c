"""Classify raw rows by their event, status and refund columns."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import polars as pl

from grms_luigi.ingestion.cells import cast_to_text, strip_cells
from grms_luigi.ingestion.parsing.counts import parse_counts
from grms_luigi.ingestion.schema.roles import filter_role_keys, get_role_name
from grms_luigi.ingestion.schema.table_schema import TableSchema
from grms_luigi.ingestion.schema.value_mapping import FALSE_PATTERN, classify_event, classify_status
from grms_luigi.ingestion.schema.vendors import find_vendor
from grms_luigi.ingestion.settings import EventType, IngestionSettings, ValueMeaning
from grms_luigi.ingestion.statistics import MAX_LISTED_VALUES, ValueCounts

_EVENT_TYPE_CODES = {ValueMeaning[event_type.name]: event_type.value for event_type in EventType} | {
    ValueMeaning.RETURN: EventType.PURCHASE.value,
    ValueMeaning.CODE: EventType.PURCHASE.value,
}


class _ClassifiedValue(NamedTuple):
    display_text: str
    meaning: ValueMeaning


class RowClassifier:
    """Classifies the rows of one raw table. An attribute is None if the table has no column that determines it."""

    def __init__(self, rows: pl.DataFrame, schema: TableSchema, settings: IngestionSettings) -> None:
        self._rows = rows
        self._schema = schema
        self._values_by_key: dict[str, Mapping[str | None, _ClassifiedValue]] = {}
        self.event_types: pl.Series | None = None  # null for an ignored event
        self.is_return: pl.Series | None = None
        self.is_cancelled: pl.Series | None = None
        self.is_variant_line = self._parse_flags("part_of") if "part_of" in rows else None
        if "event" in rows:
            self._classify_values("event", partial(classify_event, events=settings.events))
            self.event_types = self._map_meanings("event", _EVENT_TYPE_CODES.get, pl.UInt8)
            self.is_return = self._map_meanings("event", ValueMeaning.RETURN.__eq__, pl.Boolean)
        flags = [self._parse_flags(key) for key in filter_role_keys(rows.columns, "cancelled")]
        for key in filter_role_keys(rows.columns, "status"):
            classify = partial(classify_status, statuses=settings.statuses, vendor=find_vendor(schema.header))
            self._classify_values(key, partial(classify, column_name=schema.get_column_name(key)))
            flags.append(self._map_meanings(key, ValueMeaning.IGNORE.__eq__, pl.Boolean))
        if flags:
            self.is_cancelled = pl.select(pl.any_horizontal(*map(pl.lit, flags))).to_series()

    def _classify_values(self, key: str, classify: Callable[[str], ValueMeaning]) -> None:
        cells = cast_to_text(self._rows[key]).unique()
        is_filtered = self._schema.is_used_in_condition(key)
        values = {}
        for cell, text in zip(cells, strip_cells(cells).fill_null(""), strict=True):
            meaning = classify(text)
            if meaning is ValueMeaning.CODE and is_filtered:  # the codes that `where` selects are the purchases
                meaning = ValueMeaning.PURCHASE
            values[cell] = _ClassifiedValue(text[:40], meaning)
        self._values_by_key[key] = values

    def _map_meanings(self, key: str, convert: Callable[[ValueMeaning], object], dtype: type[pl.DataType]) -> pl.Series:
        values = self._values_by_key[key]
        distinct = pl.Series(list(values), dtype=pl.String)
        results = pl.Series([convert(value.meaning) for value in values.values()], dtype=dtype)
        return cast_to_text(self._rows[key]).replace_strict(distinct, results, default=None)

    def _parse_flags(self, key: str) -> pl.Series:
        return ~strip_cells(self._rows[key]).str.contains(FALSE_PATTERN).fill_null(True)

    def compute_refunds(self) -> tuple[pl.Series | None, list[pl.Series]]:
        """Return each row's refunded plus cancelled quantity, and the errors of the cells that hold them."""
        parse_quantities = partial(parse_counts, prefers_decimal_comma=self._schema.prefers_decimal_comma)
        quantities = []
        errors = []
        for role in ("refunded", "withdrawn"):
            columns = [parse_quantities(self._rows[key]) for key in filter_role_keys(self._rows.columns, role)]
            errors += [column.errors for column in columns if column.errors is not None]
            if columns:  # a returned item is usually refunded too, so only the largest of a role's columns counts
                quantities.append(pl.max_horizontal(pl.lit(column.values).abs() for column in columns))
        return pl.select(pl.sum_horizontal(quantities)).to_series() if quantities else None, errors

    def count_values(self, mask: pl.Series | None) -> ValueCounts:
        """Count the status and event values of the rows in `mask`, or of all rows if it is None."""
        counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for key, values in self._values_by_key.items():
            cells = cast_to_text(self._rows[key]).alias("cell")
            for cell, row_count in (cells if mask is None else cells.filter(mask)).value_counts().rows():
                display_text, meaning = values[cell]
                counts[get_role_name(key)][meaning.value][display_text] += row_count
        return {
            role: {meaning: dict(sorted(rows.items())[:MAX_LISTED_VALUES]) for meaning, rows in sorted(groups.items())}
            for role, groups in counts.items()
        }
