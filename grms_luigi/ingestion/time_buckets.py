"""A coarse histogram of the purchase times, which shows the outliers after the end of the log."""

from itertools import pairwise
from typing import NamedTuple

DAY_SECONDS = 86_400
TIME_BUCKET_SECONDS = 30 * DAY_SECONDS
MIN_OUTLIER_GAP_SECONDS = 90 * DAY_SECONDS
MAX_OUTLIER_ROWS = 100
MAX_CLOCK_LEAD_SECONDS = 15 * 3600  # a local time in UTC+14 that is read as UTC, on a clock that is an hour fast
_IMPLAUSIBLE_GAP_SECONDS = 5 * 365 * DAY_SECONDS


class TimeBucket(NamedTuple):
    """The purchases in one interval of TIME_BUCKET_SECONDS. It is stored as a list, in this order."""

    first_time: int
    last_time: int
    row_count: int
    location: str  # of the first purchase


def merge_time_buckets(left: list[TimeBucket], right: list[TimeBucket]) -> list[TimeBucket]:
    merged: dict[int, TimeBucket] = {}
    for bucket in sorted(left + right):
        index = bucket.first_time // TIME_BUCKET_SECONDS
        if earlier := merged.get(index):
            last_time = max(earlier.last_time, bucket.last_time)
            bucket = earlier._replace(last_time=last_time, row_count=earlier.row_count + bucket.row_count)
        merged[index] = bucket
    return list(merged.values())


def find_outlier_buckets(buckets: list[TimeBucket]) -> list[TimeBucket]:
    """Return the trailing buckets that follow an unusually long gap and hold a small share of the rows."""
    total_rows = sum(bucket.row_count for bucket in buckets)
    earlier_rows = longest_gap = 0
    for index, (earlier, later) in enumerate(pairwise(buckets), 1):
        earlier_rows += earlier.row_count
        gap = later.first_time - earlier.last_time
        max_rows = earlier_rows / 5 if gap > _IMPLAUSIBLE_GAP_SECONDS else min(earlier_rows / 100, MAX_OUTLIER_ROWS)
        if gap > max(MIN_OUTLIER_GAP_SECONDS, 4 * longest_gap) and total_rows - earlier_rows <= max_rows:
            return buckets[index:]
        # The gap after an early outlier, such as a time in 1970, is not a gap in sales.
        longest_gap = max(longest_gap, gap) if earlier_rows > total_rows / 100 else 0
    return []
