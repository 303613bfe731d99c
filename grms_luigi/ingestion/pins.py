"""Read `pinned-items`: an item and its position, and optionally a source item and a time window."""

import re
from difflib import get_close_matches
from typing import override

import polars as pl

from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import ParsedColumn, format_cell_error, set_null_where, strip_cells
from grms_luigi.ingestion.formats.tables import RawTable
from grms_luigi.ingestion.parsing.ids import ParsedIds, parse_ids
from grms_luigi.ingestion.parsing.timestamps import DateOrder, detect_date_orders, parse_timestamps
from grms_luigi.ingestion.schema.column_matching import format_column_names
from grms_luigi.ingestion.schema.column_names import normalize_column_name
from grms_luigi.ingestion.schema.roles import ID_LIST_ROLES, NameRank, Role, TieBreak
from grms_luigi.ingestion.schema.table_schema import TableSchema
from grms_luigi.ingestion.settings import IngestionSettings
from grms_luigi.ingestion.side_tables import raise_first_error, read_side_tables
from grms_luigi.ingestion.time_buckets import DAY_SECONDS

MAX_POSITION = 2**31 - 1
_MIN_MISSPELLING_SIMILARITY = 0.8
_OPTIONAL_COLUMNS = ("source_item", "start_time", "end_time")
_SCHEMA = {"item": pl.String, "position": pl.Int64, "source_item": pl.String}
_SCHEMA |= {"start_time": pl.Int64, "end_time": pl.Int64}
_TIME_SUFFIX = "(time|timestamp|date|datetime|day|at|on)?(utc|gmt)?"
# Databases write these for a window with no start, or with no end.
_UNBOUNDED_PATTERNS = {
    "start_time": r"^(000[01]|1900)-|^-infinity$",
    "end_time": r"^(0000|2[1-9]\d\d|9999)-|^infinity$",
}
_TIME_OF_DAY_PATTERN = r":|\d{9}|\d[T ]\d{4}(\d\d)?Z$"


class _PatternRole(Role):
    """A role whose one pattern is a regular expression for the normalized column name."""

    @override
    def rank_name(self, name: str) -> NameRank | None:
        is_match = re.fullmatch(self.name_patterns[0], normalize_column_name(name))
        return NameRank(0, has_fillers=False) if is_match else None


_ROLES = {
    "item": ID_LIST_ROLES["item"],
    "count": _PatternRole(["position|pos|rank|slot"]),  # the role that follows the item in a file with no header
    "source_item": _PatternRole(["(source|page)(item|product)?(id|sku)?"], tie_break=TieBreak.FAIL),
    "start_time": _PatternRole([f"(valid|active|date)?(starts?|begins?|from){_TIME_SUFFIX}"], tie_break=TieBreak.FAIL),
    "end_time": _PatternRole(
        [f"(valid|active|date)?(ends?|until|to|expires?|expiry){_TIME_SUFFIX}"], tie_break=TieBreak.FAIL
    ),
}


def read_pins(value: str, database_url: str | None, settings: IngestionSettings) -> pl.DataFrame:
    """Return the distinct pins of `value`, a path or a SELECT. Times are in seconds, and `end_time` is exclusive."""
    frames = [pl.DataFrame(schema=_SCHEMA)]
    for table, schema in read_side_tables(value, _ROLES, database_url, settings.encoding):
        _check_columns(table, schema)
        frames.append(_parse_pins(table, settings.date_order))
    return pl.concat(frames).unique().sort(pl.all())


def _check_columns(table: RawTable, schema: TableSchema) -> None:
    """Raise `InputError` if the position is missing, or if a misspelled column would silently widen the pins."""
    if "count" not in schema.columns:
        raise InputError(f"{table.locate_row(0)}: has no position. pinned-items needs the columns item and position.")
    unused_names = [name for index, name in enumerate(schema.header) if index not in schema.columns.values()]
    for role in _OPTIONAL_COLUMNS:
        misspelled_names = [
            name
            for name in unused_names
            if get_close_matches(normalize_column_name(name), [role.replace("_", "")], 1, _MIN_MISSPELLING_SIMILARITY)
        ]
        if misspelled_names and role not in schema.columns:
            raise InputError(f"pinned-items has the column {format_column_names(misspelled_names)}. Name it {role}.")


def _parse_pins(table: RawTable, date_order: str | None) -> pl.DataFrame:
    no_cells = pl.repeat(None, len(table.rows), dtype=pl.String, eager=True)
    cells = {role: table.rows.get_column(role, default=no_cells) for role in _ROLES}
    is_header = pl.Series([bool(_ROLES["count"].rank_name(cell or "")) for cell in strip_cells(cells["count"])])
    cells = {role: set_null_where(column, is_header) for role, column in cells.items()}  # of concatenated files
    times = {name: strip_cells(cells[name]) for name in _UNBOUNDED_PATTERNS}
    proven_orders = detect_date_orders(pl.concat(times.values()))
    order = DateOrder(date_order) if date_order else None
    if len(proven_orders) == 1:
        [order] = proven_orders
    columns: dict[str, ParsedColumn | ParsedIds] = {
        "item": parse_ids(cells["item"], "item"),
        "position": _parse_positions(cells["count"]),
        "source_item": parse_ids(cells["source_item"], "item"),
        **{name: _parse_bounds(text, name, order) for name, text in times.items()},
    }
    for column in columns.values():
        raise_first_error(column.errors, table)
    pins = pl.DataFrame({name: column.values for name, column in columns.items()}).cast(pl.Schema(_SCHEMA))
    is_filled = pl.any_horizontal(pl.all().is_not_null())
    errors = pl.coalesce(
        *(pl.when(is_filled, pl.col(name).is_null()).then(pl.lit(f"has no {name}")) for name in ("item", "position")),
        pl.when(pl.col("end_time") <= pl.col("start_time")).then(pl.lit("its end_time is not after its start_time")),
    )
    raise_first_error(pins.select(errors).to_series(), table)
    return pins.filter(is_filled)


def _parse_positions(cells: pl.Series) -> ParsedColumn:
    text = strip_cells(cells)
    positions = text.str.replace(r"[.,]0{1,2}$", "").cast(pl.Int64, strict=False)
    is_invalid = text.is_not_null() & ~positions.is_between(1, MAX_POSITION).fill_null(False)
    error = format_cell_error("position", pl.lit(text), "is not a whole number from 1 up")
    return ParsedColumn(positions, pl.select(pl.when(is_invalid).then(error)).to_series())


def _parse_bounds(text: pl.Series, name: str, date_order: DateOrder | None) -> ParsedColumn:
    """Parse the column `name` of the windows. An `end_time` with no time of day includes its whole day."""
    text = set_null_where(text, text.str.contains(_UNBOUNDED_PATTERNS[name]))
    seconds, errors = parse_timestamps(text, date_order)
    if name == "end_time":
        is_date = (seconds % DAY_SECONDS == 0) & ~text.str.contains(_TIME_OF_DAY_PATTERN)
        seconds += DAY_SECONDS * is_date.cast(pl.Int64)
    return ParsedColumn(seconds, errors)
