"""Adding, validating, summarizing and serializing ingestion statistics."""

import json

import pytest

from grms_luigi.errors import InputError
from grms_luigi.ingestion import IngestionSettings, IngestionStatistics
from support.logs import HEADER, ROWS, format_csv, load_in_splits, load_log, parse_rows, write_log

DAY = 86_400
START_TIME = 1_700_000_000
VALID_CSV = format_csv([HEADER, *ROWS])
# A record in the format of release 0.2, with a different value under every key.
STORED_RECORD = """{
"rows": 1000, "guests": 2, "no_item": 3, "zero_count": 4, "cancelled": 5, "refunded": 6, "other_events": 7,
"unwanted": 8, "returns": 9, "rejected": 10, "unfinished": 11, "ordered": 12, "untimed": 13,
"rejections": ["log.csv, line 2: has no count"], "first_untimed": ["log.csv, line 3: has no time"],
"columns": {"user": ["uid"]}, "notes": ["A note."], "time_trouble": ["b.csv has no time column"],
"encodings": ["cp1252"], "meanings": {"status": {"ignore": {"closed": 5}}}, "periods": [[100, 200, 14, "log.csv"]],
"dotted": {"user": 15}, "worded": {"item": 16}, "low_users": {"1": 17}, "zero_returns": 18, "zero_emails": [19],
"last_time": 200, "whole": {"user": true, "item": false, "order": true}
}"""


def test_serializer_preserves_stored_keys():
    record = json.loads(STORED_RECORD)
    statistics = IngestionStatistics.from_json(record)
    assert json.dumps(statistics.to_json()) == json.dumps(record)
    assert statistics.format_summary()[1] == (
        "Rows: 1,000 read, 955 usable (9 of them returns), 2 with no user, 3 with no item, 4 with count 0, "
        "5 of cancelled orders, 6 refunded in full, 7 of other events, 8 left out by where, 10 malformed"
    )


def test_serializer_reads_release_0_1_record():
    flags = {"user": True, "item": False, "order": False}
    record = {"rows": 5, "guests": 1, "columns": {"user": ["u"]}, "last_time": START_TIME}
    statistics = IngestionStatistics.from_json(record | {"dotted": flags, "whole": flags})
    assert statistics.usable_row_count == 4
    assert statistics.last_time == START_TIME
    assert statistics.has_integer_ids == flags


def test_addition_is_commutative():
    _, first = load_log(write_log("uid,sku,time\n1.0,x,2024-01-01\n,,\n1,x,?\n"), history=1, max_bad_rows=1)
    _, second = load_log(write_log("user,item,time\na,7,2024-01-02\nb\n"), history=1, max_bad_rows=1)
    assert first + second == second + first
    assert first + IngestionStatistics() == first
    assert (first + second).last_time == second.last_time


def test_summary_counts_every_row():
    _, statistics = load_log(write_log(VALID_CSV + ",x,-1\nu,,1\nu,x,0\nu,x,?\n"), max_bad_rows=1)
    assert statistics.format_summary()[1] == (
        "Rows: 8 read, 4 usable (1 of them returns), 1 with no user, 1 with no item, 1 with count 0, 1 malformed"
    )


def test_max_bad_rows_applies_to_whole_source():
    for day in range(3):
        write_log(VALID_CSV + f"u{day},x,?\n" * 50, f"log/{day}.csv")
    _, statistics, _ = load_in_splits("log", 1000, max_bad_rows=100)
    assert statistics.malformed_row_count == 150
    assert len(statistics.row_errors) == 100
    assert "0.csv, line 6:" in statistics.row_errors[0]
    assert "1.csv, line 55:" in statistics.row_errors[-1]
    with pytest.raises(InputError, match="150 rows are malformed"):
        statistics.validate(IngestionSettings(max_bad_rows=149))


def test_validation_message_ignores_split_size():
    write_log("user,item,qty\n" + ("u,x,1\n" * 300 + "u,x,?\n") * 30)
    messages = set()
    for split_bytes in (1000, 7000, 1 << 20):
        _, statistics, _ = load_in_splits("log.csv", split_bytes)
        with pytest.raises(InputError, match=r"^30 rows are malformed:\n.*line 302") as error:
            statistics.validate(IngestionSettings())
        messages.add(str(error.value))
    assert len(messages) == 1


def test_validation_omits_skip_hint_when_majority_is_malformed():
    with pytest.raises(InputError, match="count = qty") as error:
        parse_rows("user,item,qty\n" + "u,x,red\n" * 20)
    assert "max-bad-rows" not in str(error.value)


@pytest.mark.parametrize("days", [[0, 1, 400], [*[0] * 200, *[300] * 200, 700], [*[0] * 200, *[200] * 20]])
def test_last_time_includes_rows_after_sales_gap(days):
    rows = [("u", "x", START_TIME + day * DAY) for day in days]
    _, statistics = load_log(write_log(format_csv([("user", "item", "time"), *rows])))
    assert statistics.last_time == START_TIME + days[-1] * DAY


@pytest.mark.parametrize(("unreadable_count", "has_timestamps"), [(1, True), (9, False)])
def test_validation_accepts_unreadable_optional_times(unreadable_count, has_timestamps):
    content = "user,item,date\n" + "u,x,2024-01-01\n" * 20 + "u,y,soon\n" * unreadable_count
    rows, statistics = load_log(write_log(content))
    assert rows["time"].null_count() == unreadable_count
    assert statistics.has_timestamps == has_timestamps
    assert "line 22: the time 'soon'" in statistics.format_summary()[-1]


def test_serializer_preserves_stored_role_names():
    content = "user,sku,qty_ordered,qty_refunded,qty_canceled,is_cancelled,parent_item_id\nu,x,1,0,0,0,\n"
    _, statistics = load_log(write_log(content))
    expected_roles = {"user", "item", "count", "refunded", "withdrawn", "cancelled", "part_of"}
    assert statistics.to_json()["columns"].keys() == expected_roles
