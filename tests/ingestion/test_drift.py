"""Duplicate files, and files whose schema or values differ from the other files'."""

from pathlib import Path

import pytest

from grms_luigi.errors import InputError
from support.logs import format_csv, load_in_splits, load_log, write_log

DAY = 86_400
START_TIME = 1_700_000_000
HEADER = ("order_id", "customer_id", "sku", "description", "qty", "timestamp")


def build_daily_rows(day):
    return [
        (
            day * 100 + row,
            500 + row % 17,
            f"S{(day + row) % 50}",
            f"Thing {(day + row) % 50}",
            1,
            START_TIME + day * DAY,
        )
        for row in range(40)
    ]


@pytest.fixture(autouse=True)
def week_of_files(isolated_directory):
    for day in range(7):
        write_log(format_csv([HEADER, *build_daily_rows(day)]), f"log/{day}.csv")


def drop_column(rows, name):
    index = HEADER.index(name)
    return [row[:index] + row[index + 1 :] for row in [HEADER, *rows]]


@pytest.mark.parametrize(
    ("corrupt_rows", "message"),
    [
        (lambda rows: drop_column(rows, "qty"), "has no count column"),
        (lambda rows: drop_column(rows, "timestamp"), "has no time column"),
        (lambda rows: drop_column(rows, "customer_id"), "has no user column"),
        (lambda rows: [HEADER, *((*row[:2], "", *row[3:]) for row in rows)], "has no item on any row"),
        (lambda rows: [HEADER, *((row[0], "", *row[2:]) for row in rows)], "has no user on any row"),
        (lambda rows: [HEADER, *((*row[:2], row[3], row[2], *row[4:]) for row in rows)], "has items that are new"),
    ],
)
@pytest.mark.parametrize("file_count", [1, 2])
def test_drift_check_rejects_anomalous_file(corrupt_rows, message, file_count):
    for day in range(7, 7 + file_count):
        write_log(format_csv(corrupt_rows(build_daily_rows(day))), f"log/{day}.csv")
    with pytest.raises(InputError, match=rf"7\.csv {message}.*unlike-files"):
        load_log("log")
    _, statistics = load_log("log", unlike_files=True)
    assert statistics.row_count == 280 + 40 * file_count


def test_drift_check_accepts_small_file_and_added_column():
    write_log(format_csv([HEADER, (1, "", "NEW", "Novelty", 1, START_TIME)]), "log/7.csv")
    write_log(format_csv([HEADER[:3]]), "log/8.csv")
    for day in range(10, 20):
        rows = [(*row, "paid") for row in build_daily_rows(day)]
        write_log(format_csv([(*HEADER, "status"), *rows]), f"log/9{day}.csv")
    _, statistics = load_log("log")
    assert statistics.row_count == 681
    assert statistics.has_timestamps


def test_duplicate_file_counts_once():
    write_log(Path("log/3.csv").read_bytes(), "log/3 (1).csv")
    _, statistics = load_log("log")
    assert statistics.row_count == 280
    assert "3 (1).csv is a copy of" in statistics.format_summary()[-1]


@pytest.mark.parametrize("split_bytes", [500, 1 << 20])
@pytest.mark.parametrize("days_ahead", [365, 3650])
def test_timestamp_outlier_counts_as_malformed(split_bytes, days_ahead):
    outlier = (1, 500, "S1", "Thing 1", 1, START_TIME + days_ahead * DAY)
    write_log(format_csv([HEADER, *build_daily_rows(7), outlier]), "log/7.csv")
    with pytest.raises(InputError, match=r"7\.csv, line 42: the time .* is far past the log's end, 2023-11-21"):
        load_log("log")
    rows, statistics, _ = load_in_splits("log", split_bytes, max_bad_rows=1)
    assert rows.height == statistics.usable_row_count == 320
    assert statistics.last_time == START_TIME + 7 * DAY
