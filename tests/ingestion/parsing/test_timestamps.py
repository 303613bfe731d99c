"""Timestamp formats, and the order of day and month."""

from datetime import UTC, datetime

import pytest

from grms_luigi.errors import InputError
from support.logs import format_csv, load_in_splits, load_log, parse_rows, write_log

MIXED_FORMATS = [
    "2024-01-25T19:00:00.5+01:00",
    "2024-01-25T18:00:00Z",
    "2024-01-25 18:00",
    "1706205600",
    "25.01.2024 18:00",
]


def parse_times(*cells, **settings):
    content = format_csv([("user", "item", "time"), *(("u", "x", cell) for cell in cells)])
    rows = parse_rows(content, history=1, **settings)
    return [datetime.fromtimestamp(row[3], UTC).strftime("%Y-%m-%d %H:%M") for row in rows]


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-25 18:00:00", "2024-01-25T18:00:00.123Z", "2024-01-25T19:00+01:00", "2024-01-25 13:00:00 -0500"),
        *("25/01/2024 18:00", "25.1.24 18:00:00", "1/25/2024 6:00 PM", "1/25/24, 6:00:00 pm", "2024/1/25 18:00"),
        *("2024年1月25日 18:00", "25-Jan-24 18:00", "25 Jan 2024 18:00", "January 25, 2024 18:00", "20240125180000"),
        *("1706205600", "1706205600.5", "1706205600000", "1706205600000000", "45316.75", "45316,75"),
        *("Jan-25-24 18:00:00", "Jan 25, 2024 10:00:00 AM PST", "Thu, 25 Jan 2024 18:00:00 GMT"),
    ],
)
def test_timestamp_parser_accepts_format(cell):
    assert parse_times(cell) == ["2024-01-25 18:00"]


@pytest.mark.parametrize("first_index", range(len(MIXED_FORMATS)))
def test_timestamp_parser_accepts_mixed_formats(first_index):
    assert set(parse_times(*MIXED_FORMATS[first_index:], *MIXED_FORMATS[:first_index])) == {"2024-01-25 18:00"}


def test_timestamp_parser_accepts_dates_without_time():
    assert parse_times("2024-01-25", "20240125", "25/1/2024", "45316") == ["2024-01-25 00:00"] * 4


def test_ambiguous_dates_require_date_order():
    content = "user,item,time\nu,x,01/02/2024\n"
    with pytest.raises(InputError, match="date-order"):
        parse_rows(content, history=1)
    rows, statistics = load_log("log.csv")
    assert rows.rows() == [("u", "x", 1)]
    assert "Set date-order" in statistics.no_timestamps_reason
    assert parse_times("01/02/2024", date_order="month-first") == ["2024-01-02 00:00"]
    assert parse_times("02/02/2024") == ["2024-02-02 00:00"]


def test_date_order_is_inferred_from_any_file():
    write_log("user,item,time\nu,x,01/02/2024\n", "log/a.csv")
    write_log("user,item,time\n" + "u,x,03/02/2024\n" * 40_000 + "u,x,13/02/2024\n", "log/b.csv")
    rows, _, _ = load_in_splits("log", 100_000, history=1)
    assert rows["time"][0] == datetime(2024, 2, 1, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("cell", ["", "soon", "2024-02-30", "01/26/2024", "0000-00-00 00:00:00", "9999-12-31", "12"])
def test_invalid_required_time_is_malformed(cell):
    with pytest.raises(InputError, match="line 3: "):
        parse_rows(f"user,item,time\nu,x,25/01/2024\nu,x,{cell}\n", history=1)
