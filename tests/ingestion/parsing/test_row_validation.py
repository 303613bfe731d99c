"""Quantities, and the rows that are malformed."""

import re

import pytest

from grms_luigi.errors import InputError
from support.logs import HEADER, ROWS, format_csv, load_log, parse_rows

VALID_CSV = format_csv([HEADER, *ROWS])


@pytest.mark.parametrize(
    ("cell", "count"),
    [
        ("2", 2),
        ("2.0", 2),
        ("2,0", 2),
        ("-2", -2),
        ("−2", -2),
        ("(2)", -2),
        ("2-", -2),
        ("+2", 2),
        ("0,125", 0.125),
        ("1 200", 1200),
        ("1,200.5", 1200.5),
        ("1.200,5", 1200.5),
        ("1,200,000", 1.2e6),
        ("1.000", 1),
        ("1e3", 1000),
    ],
)
def test_count_parser_accepts_format(cell, count):
    assert parse_rows(format_csv([HEADER, ("u", "x", cell)])) == [("u", "x", count)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("u,x", "has 2 field(s), not 3"),
        ("u,x,1,9", "has 4 field(s), not 3"),
        ("u,x,", "has no count"),
        ("u,x,two", "the count 'two' is not a number"),
        ("u,x,inf", "not a number"),
        ("u,x,1e999", "not a number"),
        ('u,x,"1,200"', "thousands or a fraction"),
        ("u,9.78E+12,1", "lost its last digits"),
        ('"9,78E+12",x,1', "lost its last digits"),
        ("u,a\tb,1", "tab"),
        ('u,"a\nb",1', "line break"),
        (f"u,{'9' * 256},1", "limit of 255"),
    ],
)
def test_malformed_row_fails_unless_allowed(row, message):
    with pytest.raises(InputError, match=rf"log\.csv, line 6: .*{re.escape(message)}.*\n.*max-bad-rows=0"):
        parse_rows(f"{VALID_CSV}{row}\nv,y,1\n")
    rows, statistics = load_log("log.csv", max_bad_rows=1)
    assert rows.rows() == [*ROWS, ("v", "y", 1)]
    assert statistics.malformed_row_count == 1
    assert message in statistics.format_summary()[-1]


def test_count_parser_rejects_ambiguous_point_in_semicolon_file():
    with pytest.raises(InputError, match="thousands or a fraction"):
        parse_rows("user;item;count\nu;x;1.200\n")


@pytest.mark.parametrize(("line", "message"), [("a,b,u,x,\n", "line 7: has 5"), ("u,x,m\n", "line 7: has 3")])
def test_validator_counts_unused_fields(line, message):
    with pytest.raises(InputError, match=message):
        parse_rows("note,user,item,more\n" + "n,u,x,\n" * 5 + line)


def test_validator_rejects_value_in_blank_column():
    with pytest.raises(InputError, match="line 201: has a value"):
        parse_rows("u,x,\n" * 200 + "u,x,5\n")


def test_reader_rejects_line_over_limit():
    with pytest.raises(InputError, match="line 6 is longer than the limit of 1 MB"):
        parse_rows(VALID_CSV + "x" * (3 << 20), max_bad_rows=5)


def test_validator_rejects_invalid_order_id_only_when_required():
    content = "user,item,order_id\nu,x,1.2E+15\nu,y,7\n"
    assert parse_rows(content) == [("u", "x", 1, None), ("u", "y", 1, "7")]
    with pytest.raises(InputError, match="lost its last digits"):
        parse_rows(content, basket="order")
