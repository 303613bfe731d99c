"""Id normalization, and the user ids that are placeholders for guests."""

from decimal import Decimal

import polars as pl
import pytest

from grms_luigi.ingestion import normalize_ids, read_ids, strip_float_suffix
from support.logs import HEADER, ROWS, format_csv, load_in_splits, load_log, load_purchased_items, parse_rows, write_log


@pytest.mark.parametrize(
    "ids", [["007", "7"], ["12345678901234567890", "12345678901234567891"], ["1.1", "1.10", "1.0"], ["ab", "AB", "1E5"]]
)
def test_parser_keeps_ids_as_written(ids):
    rows = [(value, value, 1) for value in ids]
    assert parse_rows(format_csv([HEADER, *rows])) == rows


def test_parser_composes_unicode_ids():
    rows = [("Jos\u00e9", "caf\u00e9", 1), ("Jose\u0301", "cafe\u0301", 1)]
    assert parse_rows(format_csv([HEADER, *rows])) == [rows[0], rows[0]]


@pytest.mark.parametrize("cell", [" 7", "7 ", "\u00a07", "7\u3000", "7.0", '="7"', '"=""7"""'])
def test_parser_normalizes_one_cell_among_integers(cell):
    assert set(parse_rows("7\t8\t1\n" * 500 + f"{cell}\t8\t1\n")) == {("7", "8", 1)}


def test_parser_unwraps_text_formulas():
    content = 'user,sku,qty\n="001",="007",1\n=1+1,="",1\n=1+1,x,1\n'
    assert parse_rows(content) == [("001", "007", 1), ("=1+1", "x", 1)]
    assert read_ids(write_log('="007"\n"=""008"""\n'), "item").to_list() == ["007", "008"]


def test_float_suffix_removal_depends_on_all_files():
    write_log("1.0,2.0,1\n", "log/a.csv")
    write_log("3,x,1\n", "log/b.csv")
    rows, _, _ = load_in_splits("log", 1)
    assert rows.rows() == [("1", "2.0", 1), ("3", "x", 1)]


def test_strip_float_suffix_keeps_fractions():
    assert strip_float_suffix(pl.Series(["1.0", "1.10", None])).to_list() == ["1", "1.10", None]


def test_float_suffix_removal_ignores_excluded_rows():
    content = "user,item,count\n1.0,x,1\nSubtotal,,1\nbad,x,?\n2.0,x,1\n"
    assert parse_rows(content, max_bad_rows=1) == [("1", "x", 1), ("2", "x", 1)]


def test_float_suffix_removal_follows_majority():
    path = write_log("12347.0,85.0\n12348.0,86.0\nsomeone,POST\n")
    assert load_purchased_items(path) == {"12347": "85", "12348": "86", "someone": "POST"}


@pytest.mark.parametrize("marker", ["", '""', " ", "\\N", "NULL", "null", "NaN", "#N/A", "#REF!"])
def test_parser_reads_null_marker_as_missing(marker):
    rows, statistics = load_log(write_log(format_csv([HEADER, *ROWS]) + f"{marker},x,1\nu,{marker},1\n"))
    assert rows.rows() == [*ROWS, (None, "x", 1)]
    assert statistics.guest_row_count == statistics.no_item_row_count == 1


def test_parser_accepts_na_only_as_item():
    assert parse_rows("u,NA,1\nNA,x,1\n") == [("u", "NA", 1), (None, "x", 1)]


def test_parser_reads_decimals_as_integers():
    ids = pl.Series([Decimal(17850), Decimal(100)], dtype=pl.Decimal(38, 9))
    pl.DataFrame({"user": ids, "item": ids}).write_parquet("log.parquet")
    expected = {"17850": "17850", "100": "100"}
    assert load_purchased_items("log.parquet") == expected
    assert load_purchased_items(write_log(format_csv(zip(ids, ids, strict=True)))) == expected


def test_normalize_ids_matches_source():
    _, statistics = load_log(write_log("user,item\nKim@X.com,5.0\n"))
    assert normalize_ids(pl.Series([" KIM@x.com", "Kim"]), "user", statistics).to_list() == ["kim@x.com", "Kim"]
    assert normalize_ids(pl.Series(["5.0", "5"]), "item", statistics).to_list() == ["5", "5"]


def parse_user_ids(*user_ids, **settings):
    """Return the parsed `user_ids`, after checking that they do not depend on the split size."""
    path = write_log(format_csv([("user", "item"), *((user_id, "x") for user_id in user_ids)]))
    from_many_splits, _, _ = load_in_splits(path, 20, **settings)
    from_one_split, _, _ = load_in_splits(path, 10_000, **settings)
    assert from_many_splits["user"].to_list() == from_one_split["user"].to_list()
    return from_one_split["user"].to_list()


@pytest.mark.parametrize("guest_id", ["0", "0.0", "-1", "Guest", "anonymous", "游客", "00000000-0000-0000"])
def test_guest_placeholder_becomes_null(guest_id):
    assert parse_user_ids("12347.0", guest_id, "12348.0") == ["12347", None, "12348"]
    assert parse_user_ids("12347", guest_id) == ["12347", None]
    _, statistics = load_log("log.csv")
    assert "1 usable, 1 with no user" in "".join(statistics.format_summary())


def test_user_zero_is_guest_only_with_evidence():
    assert parse_user_ids(0, 0, 1, 2, 3) == ["0", "0", "1", "2", "3"]
    assert parse_user_ids(*[0] * 20, 1, 2, 2) == [None] * 20 + ["1", "2", "2"]
    assert load_purchased_items(write_log("user_id,email,sku\n0,a@x,A\n0,b@x,B\n1,c@x,C\n")) == {"1": "C"}


def test_guests_setting_overrides_detection():
    assert parse_user_ids(0, -1, "Guest", 77, guests="none") == ["0", "-1", "Guest", "77"]
    assert parse_user_ids(0, "99.0", "Till", "77.0", guests="99, till") == ["0", None, None, "77"]
    assert parse_user_ids(0, 99, 77, guests="99") == ["0", None, "77"]
