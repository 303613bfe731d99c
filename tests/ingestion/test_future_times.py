"""A time in the future is never the end of the log."""

import re
import time

import pytest

from grms_luigi.errors import InputError
from support.in_process import run_cli
from support.logs import format_csv, load_in_splits, load_log, write_log

HOUR = 3600
DAY = 24 * HOUR


def write_timed_log(offsets):
    """Write a row for each of `offsets`, in seconds from now. Return the path and the current time."""
    now = int(time.time())
    rows = [(f"u{index}", "x", now + offset) for index, offset in enumerate(offsets)]
    return write_log(format_csv([("user", "item", "time"), *rows])), now


@pytest.mark.parametrize("split_bytes", [1, 10_000])
@pytest.mark.parametrize("future_days", [1, 30, 200])
def test_last_time_ignores_future_row(future_days, split_bytes):
    path, now = write_timed_log([-9 * DAY, future_days * DAY, -2 * DAY])
    rows, statistics, _ = load_in_splits(path, split_bytes)
    assert statistics.last_time == now - 2 * DAY
    assert rows.height == 3
    assert re.search(r"Rows dated in the future: 1 .*log.csv, line 3", statistics.format_summary()[-1])


def test_last_time_allows_for_time_zones():
    path, now = write_timed_log([-DAY, 14 * HOUR])
    _, statistics = load_log(path)
    assert statistics.last_time == now + 14 * HOUR


def test_validation_rejects_only_future_times():
    path, _ = write_timed_log([30 * DAY, 31 * DAY])
    with pytest.raises(InputError, match=r"Every time in time is in the future.*time-column"):
        load_log(path)


def test_history_counts_from_last_past_time():
    now = int(time.time())
    rows = [("a", "x", now - DAY), ("a", "y", now - DAY), ("b", "x", now - DAY), ("c", "z", now + 30 * DAY)]
    path = write_log(format_csv([("user", "item", "time"), *rows]))
    run_cli("run", path, "--history", 7, "--sold-within", 7, "--similarity", "count")
    assert "y" in run_cli("recommend", "b").split()
