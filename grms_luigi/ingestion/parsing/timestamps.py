"""Parse timestamps into seconds since 1970. A time without a zone is UTC."""

import re
from enum import StrEnum
from itertools import product
from typing import cast

import polars as pl

from grms_luigi.ingestion.cells import (
    ParsedColumn,
    cast_to_text,
    expand_distinct,
    format_cell_error,
    get_minimum,
    set_null_where,
    strip_cells,
)
from grms_luigi.ingestion.time_buckets import DAY_SECONDS


class DateOrder(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


_DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d", "%d-%b-%y", "%d-%b-%Y", "%d %B %Y", "%B %d %Y", "%b-%d-%y", "%b-%d-%Y"]
_NUMERIC_DATE_FORMATS = {DateOrder.DAY_FIRST: ["%d-%m-%y", "%d-%m-%Y"], DateOrder.MONTH_FIRST: ["%m-%d-%y", "%m-%d-%Y"]}
_TIME_FORMATS = [
    " %H:%M:%S%.f",
    "",
    " %H:%M",
    " %H:%M:%S%.f%#z",
    " %H:%M%#z",
    " %I:%M:%S %p",
    " %I:%M %p",
    " %I:%M:%S %p%#z",
    "%H%M",
    "%H%M%S",
]
_ZONE_OFFSETS = {
    "PST": "-08",
    "PDT": "-07",
    "MST": "-07",
    "MDT": "-06",
    "EST": "-05",
    "EDT": "-04",
    "CET": "+01",
    "CEST": "+02",
}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:([ T])\d\d:\d\d(:\d\d)?)?")
_NUMERIC_DATE = re.compile(r"\d\d?([-/.])\d\d?\1\d{4}( \d\d?:\d\d(:\d\d)?)?")
# Text that does not match is rejected without trying every format.
_POSSIBLE_DATE_PATTERN = r"\d{8}|\d\D+\d+\D+\d|[A-Za-z]{3}.*\d\D+\d\d|\d\W*[A-Za-z]{3}.*\d\d"
_NORMALIZATIONS = {
    r"^(\d+)[/.年] ?(\d+|[A-Za-z]{3})[/.月] ?(\d+)日?": "$1-$2-$3",
    r"(\d)T(\d)|,?\s+": "$1 $2",
    r" ?(Z|UTC|GMT)$": "",
    r"^(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]* ": "",
    r" (?:GMT|UTC)([-+]\d)": "$1",
    **{f" {zone}$": offset for zone, offset in _ZONE_OFFSETS.items()},
    r"(:\d\d(?:\.\d+)?) ([-+]\d)": "$1$2",
}
DAY_AND_MONTH_PATTERN = r"^\s*(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?\d{2,4}\b"
_MAX_TIMESTAMP = 4_102_444_800  # the year 2100; a later time, or one before 1970, is a placeholder or a typing error
_MIN_NUMERIC_TIMESTAMP = 300_000_000
_TICKS_PER_SECOND = (1, 10**3, 10**6, 10**9)
_SPREADSHEET_EPOCH_DAY = 25_569  # 1970 as a spreadsheet's serial number
_SPREADSHEET_MAX_DAY = 73_050
_MAX_UNPARSED_VALUES = 50_000  # with more distinct unparsed cells, a rare format would not make the column usable
_PROBE_VALUE_COUNT = 50


def _extract_leading_numbers(dates: pl.Series) -> pl.DataFrame:
    return dates.str.extract_groups(DAY_AND_MONTH_PATTERN).struct.unnest().cast(pl.Int8)


def detect_date_orders(cells: pl.Series) -> list[DateOrder]:
    """Return the order that the dates prove, both orders if they are ambiguous, and none if order is irrelevant."""
    if cells.dtype.is_numeric() or cells.dtype.is_temporal():
        return []
    first, second = _extract_leading_numbers(strip_cells(cells.unique()))
    day_first_count = ((first > 12) & (second <= 12)).sum()
    month_first_count = ((second > 12) & (first <= 12)).sum()
    if day_first_count or month_first_count:
        return [DateOrder.DAY_FIRST if day_first_count >= month_first_count else DateOrder.MONTH_FIRST]
    return list(DateOrder) if (first != second).any() else []


def parse_timestamps(cells: pl.Series, date_order: DateOrder | None) -> ParsedColumn:
    if cells.dtype in (pl.Date, pl.Datetime):
        return ParsedColumn(_mask_out_of_range(cells.dt.epoch("s")))
    if (compact_seconds := _parse_ten_digit_dates(cells)) is not None:
        seconds = compact_seconds
    elif cells.dtype.is_integer():
        seconds = _convert_integers(cells)
    else:
        cells = cast_to_text(cells)
        uniform_seconds = _parse_uniform_format(cells, date_order)
        if uniform_seconds is None:
            return _parse_mixed_formats(cells, date_order)
        seconds = uniform_seconds
    if seconds.null_count() == cells.null_count():
        return ParsedColumn(seconds)
    unparsed_indices = (seconds.is_null() & cells.is_not_null()).arg_true()
    values, errors = _parse_mixed_formats(cast_to_text(cells.gather(unparsed_indices)), date_order)
    if errors is not None:
        errors = errors.clear(len(cells)).scatter(unparsed_indices, errors)
    return ParsedColumn(seconds.scatter(unparsed_indices, values), errors)


def _parse_ten_digit_dates(cells: pl.Series) -> pl.Series | None:
    """Parse `2025011509` as an hour or `2501150930` as a minute, unless most `cells` are no such dates.

    As seconds since 1970 these are after 2032, and under one in five of those numbers is also a valid date.
    """
    first_cell = str(next(iter(cells.head(100).drop_nulls()), ""))
    if not re.fullmatch(r"(199|[23]\d\d)\d{7}(\.0)?", first_cell):
        return None
    digits = cast_to_text(cells).str.strip_suffix(".0")
    readings = (_parse_format(digits + "00", "%Y%m%d%H%M"), _parse_format(digits, "%y%m%d%H%M"))
    return next((seconds for seconds in readings if seconds.count() >= 0.9 * cells.count()), None)


def _parse_uniform_format(cells: pl.Series, date_order: DateOrder | None) -> pl.Series | None:
    """Parse the cells that have the first cell's format, leaving the others null. Return None if it is not common."""
    first_cell = next(iter(cells.head(100).drop_nulls()), "")
    if first_cell.isascii() and first_cell.isdecimal() and len(first_cell) > 8:
        return _convert_integers(cells.cast(pl.Int64, strict=False))
    if date_order and (match := _NUMERIC_DATE.fullmatch(first_cell)):
        separator, minutes, seconds = match.groups()
        date_format = separator.join(("%d", "%m", "%Y") if date_order is DateOrder.DAY_FIRST else ("%m", "%d", "%Y"))
        return _parse_format(cells, date_format + (" %H:%M" if minutes else "") + (":%S" if seconds else ""))
    if not (match := _ISO_DATE.match(first_cell)):
        return None
    separator, seconds = match.groups()
    iso_format = "%Y-%m-%d" + (f"{separator}%H:%M" if separator else "") + (":%S" if seconds else "")
    if (cells.str.len_bytes() == match.end()).all():
        return _parse_format(cells, iso_format)
    if not seconds:
        return None
    # Polars is several times slower with a fraction or a zone in the format. Such suffixes are few, so each distinct
    # one is parsed once, as an offset from a reference time.
    suffixes = cells.str.slice(match.end())
    if "." in first_cell:
        suffixes = suffixes.str.strip_chars_start(".0123456789")
    distinct = suffixes.unique().drop_nulls()
    offsets = _parse_mixed_formats("1970-01-02 12:00:00" + distinct, None).values - 36 * 3600
    local_seconds = _parse_format(cells.str.head(match.end()), iso_format)
    return _mask_out_of_range(local_seconds + suffixes.replace_strict(distinct, offsets, default=None))


def _parse_mixed_formats(cells: pl.Series, date_order: DateOrder | None) -> ParsedColumn:
    distinct = cells.unique().drop_nulls()
    stripped = strip_cells(distinct)
    seconds = _convert_numbers(stripped.str.replace(",", ".").cast(pl.Float64, strict=False))
    reason = f"is not a {date_order or 'known kind of'} date from 1970 to 2099"
    dates = set_null_where(stripped, ~stripped.str.contains(_POSSIBLE_DATE_PATTERN) | seconds.is_not_null())
    if dates.count():
        for pattern, replacement in _NORMALIZATIONS.items():
            dates = dates.str.replace_all(pattern, replacement)
        needs_order = dates.str.contains(DAY_AND_MONTH_PATTERN).any()
        date_formats = _DATE_FORMATS
        if needs_order:
            date_formats = _NUMERIC_DATE_FORMATS[date_order or DateOrder.DAY_FIRST] + _DATE_FORMATS
        seconds = _fill_from_formats(seconds, dates, list(map("".join, product(date_formats, _TIME_FORMATS))))
        if needs_order and not date_order:
            first, second = _extract_leading_numbers(dates)
            seconds = set_null_where(seconds, first != second)
            reason += "; date-order may be missing"
    errors = pl.select(pl.when(seconds.is_null()).then(format_cell_error("time", pl.lit(stripped), reason)))
    return expand_distinct(cells, distinct, seconds, errors.to_series())


def _fill_from_formats(seconds: pl.Series, dates: pl.Series, formats: list[str]) -> pl.Series:
    """Fill the nulls of `seconds`. Formats that match a probe go first, because most sources have only one."""
    for is_probing in (True, False):
        for date_format in formats:
            missing = (seconds.is_null() & dates.is_not_null()).arg_true()
            if missing.is_empty() or (not is_probing and len(missing) > _MAX_UNPARSED_VALUES):
                return seconds
            probe = missing.gather_every(len(missing) // _PROBE_VALUE_COUNT + 1)
            if not is_probing or _parse_format(dates.gather(probe), date_format).count():
                seconds = seconds.scatter(missing, _parse_format(dates.gather(missing), date_format))
    return seconds


def _parse_format(cells: pl.Series, date_format: str) -> pl.Series:
    times = cells.str.to_datetime(date_format, time_unit="ms", strict=False, cache=False)
    return _mask_out_of_range(times.dt.epoch("ms") // 1000)


def _mask_out_of_range(seconds: pl.Series) -> pl.Series:
    if get_minimum(seconds) >= 0 and cast(int, seconds.max() or 0) < _MAX_TIMESTAMP:
        return seconds
    return set_null_where(seconds, ~seconds.is_between(0, _MAX_TIMESTAMP, closed="left"))


def _convert_integers(numbers: pl.Series) -> pl.Series:
    minimum = get_minimum(numbers)
    maximum = cast(int, numbers.max() or 0)
    for ticks in _TICKS_PER_SECOND:
        if _MIN_NUMERIC_TIMESTAMP * ticks <= minimum and maximum < _MAX_TIMESTAMP * ticks:
            return (numbers // ticks if ticks > 1 else numbers).cast(pl.Int64)
    return _convert_numbers(numbers.cast(pl.Float64))


def _convert_numbers(numbers: pl.Series) -> pl.Series:
    """Convert a spreadsheet's serial days, or seconds to nanoseconds since 1970, to seconds.

    From 1980 on, their ranges overlap neither each other nor dates written as `20240105` or `202401051030`.
    """
    number = pl.lit(numbers)
    is_serial_day = number.is_between(_SPREADSHEET_EPOCH_DAY, _SPREADSHEET_MAX_DAY)
    from_days = pl.when(is_serial_day).then(((number - _SPREADSHEET_EPOCH_DAY) * DAY_SECONDS).round())
    from_ticks = [
        pl.when((number / ticks).is_between(_MIN_NUMERIC_TIMESTAMP, _MAX_TIMESTAMP)).then(number // ticks)
        for ticks in _TICKS_PER_SECOND
    ]
    return pl.select(pl.coalesce(from_days, *from_ticks).cast(pl.Int64)).to_series()
