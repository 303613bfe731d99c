"""The corrections that only a whole source can decide: each batch adds evidence, and `finalize_rows` applies it."""

import time
from dataclasses import replace

import polars as pl

from grms_luigi.ingestion.cells import ParsedColumn, strip_cells
from grms_luigi.ingestion.formats.tables import RawTable
from grms_luigi.ingestion.parsing.attributes import parse_brands
from grms_luigi.ingestion.parsing.ids import FLOAT_SUFFIX_PATTERN, LOW_NUMBER_PATTERN, ParsedIds, strip_float_suffix
from grms_luigi.ingestion.statistics import ID_ROLES, MAX_LOW_USER_ID, IngestionStatistics
from grms_luigi.ingestion.time_buckets import (
    MAX_CLOCK_LEAD_SECONDS,
    MAX_OUTLIER_ROWS,
    MIN_OUTLIER_GAP_SECONDS,
    TIME_BUCKET_SECONDS,
    TimeBucket,
)


def add_low_user_statistics(
    statistics: IngestionStatistics, table: RawTable, rows: pl.DataFrame, users: ParsedIds, mask: pl.Series | None
) -> IngestionStatistics:
    """Add the evidence on whether user 0 is a placeholder, from the parsed `rows` of `table` in `mask`."""
    if users.integers is not None:
        is_low = users.integers.is_between(0, MAX_LOW_USER_ID)
    else:
        low_ids = users.special.filter(users.special.str.contains(LOW_NUMBER_PATTERN))
        if low_ids.is_empty():
            return statistics
        is_low = rows["user"].is_in(low_ids.implode())
    rows = rows.select("user", "count")
    if "email" in table.rows:
        rows = rows.with_columns(table.rows["email"])
    rows = rows.filter(is_low if mask is None else is_low & mask)
    user_number = pl.col("user").str.replace(FLOAT_SUFFIX_PATTERN, "$1").cast(pl.Int8)
    user_zero_rows = rows.filter(user_number == 0)
    email_hashes = []
    if "email" in rows:
        emails = strip_cells(user_zero_rows["email"]).drop_nulls().str.to_lowercase()
        email_hashes = emails.hash(0).unique().sort().head(2).to_list()
    return replace(
        statistics,
        low_user_row_counts=dict(rows.filter(user_number <= MAX_LOW_USER_ID)["user"].value_counts().rows()),
        user_zero_return_count=int((user_zero_rows["count"] < 0).sum()),
        user_zero_email_hashes=email_hashes,
    )


def add_time_statistics(
    statistics: IngestionStatistics, table: RawTable, parsed_times: ParsedColumn, label: str, mask: pl.Series | None
) -> IngestionStatistics:
    """Add the time buckets and the untimed rows, from the rows of `table` in `mask`."""
    all_times, errors = parsed_times
    times = all_times if mask is None else all_times.filter(mask)

    def find_first_row(matches: pl.Series) -> int:
        return (matches if mask is None else matches & mask).arg_true()[0]

    untimed_row_errors = []
    if times.has_nulls():
        index = find_first_row(all_times.is_null())
        error = None if errors is None else errors[index]
        untimed_row_errors.append(f"{table.locate_row(index)}: {error or 'has no time'}")
    # Buckets are negated in the future, so that none holds both past and future times.
    max_time = int(time.time()) + MAX_CLOCK_LEAD_SECONDS
    bucket_index = pl.col("time") // TIME_BUCKET_SECONDS
    if (times > max_time).any():
        bucket_index = pl.when(pl.col("time") > max_time).then(-bucket_index).otherwise(bucket_index)
    timed_rows = times.drop_nulls().to_frame().with_columns(bucket=bucket_index)
    ranges = timed_rows.group_by("bucket").agg(first=pl.min("time"), last=pl.max("time"), row_count=pl.len())
    buckets: list[TimeBucket] = []
    for _, first_time, last_time, row_count in ranges.sort("first").rows():
        if buckets:
            may_be_outlier = first_time - buckets[-1].last_time > MIN_OUTLIER_GAP_SECONDS
        else:
            may_be_outlier = len(ranges) == 1 or row_count <= MAX_OUTLIER_ROWS // 10
        location = label
        if may_be_outlier or first_time > max_time:  # locating a line is slow, and only these messages need it
            location = table.locate_row(find_first_row(all_times == first_time))
        buckets.append(TimeBucket(first_time, last_time, row_count, location))
    return replace(
        statistics,
        time_buckets=[bucket for bucket in buckets if bucket.first_time <= max_time],
        future_buckets=[bucket for bucket in buckets if bucket.first_time > max_time],
        untimed_row_count=times.null_count(),
        untimed_row_errors=untimed_row_errors,
    )


def finalize_rows(rows: pl.DataFrame, statistics: IngestionStatistics) -> pl.DataFrame:
    """Apply the corrections that depend on the whole source's `statistics`, to whichever columns `rows` has.

    Drops timestamp outliers, nulls a user 0 that is a placeholder, and strips `.0` from ids. Names and brands are
    stripped here and not in parsing, because a step has by now reduced them to a few for each item.
    """
    if "time" in rows and statistics.max_valid_time is not None:
        is_outlier = rows["time"] > statistics.max_valid_time
        if is_outlier.any():
            rows = rows.filter(~is_outlier.fill_null(False))
    if "user" in rows and statistics.guest_user_ids:
        rows = rows.with_columns(pl.when(~pl.col("user").is_in(statistics.guest_user_ids)).then("user"))
    for role in ID_ROLES:
        if role in rows and statistics.has_integer_ids[role] and statistics.float_formatted_id_counts.get(role):
            rows = rows.with_columns(strip_float_suffix(rows[role]))
    if "brand" in rows:
        rows = rows.with_columns(brand=parse_brands(rows["brand"]))
    return rows.with_columns(strip_cells(rows["name"])) if "name" in rows else rows
