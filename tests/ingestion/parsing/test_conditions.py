"""The setting `where`."""

import pytest

from grms_luigi.errors import InputError, SettingError
from support.logs import load_purchased_items, parse_rows, summarize_log, write_log

SALES = "user,item,Unit Price,Sales Channel,date,gift\n"
SALES += "u,1,9.5,web,25/01/2024,true\nu,2,10,pos,03/02/2024,false\nu,3,,web,04/02/2024,\n"


@pytest.mark.parametrize(
    ("where", "items"),
    [
        ("\"Sales Channel\" = 'web'", "1 3"),
        ("unit_price > 9.75", "2"),
        ("unit_price is null or item in (1, 7)", "1 3"),
        ("item <> '2' and sales_channel like 'w%'", "1 3"),
        ("date >= '2024-02-03'", "2 3"),
        ("date < DATE '2024-02-01'", "1"),
        ("not gift", "2"),
    ],
)
def test_where_filters_rows(where, items):
    assert load_purchased_items(write_log(SALES), where=where) == {"u": items}
    assert "left out by where" in summarize_log(SALES, where=where)


@pytest.mark.parametrize(
    ("where", "message"),
    [("price > 1", "no column 'price'"), ("item >", "where"), ("item + 1", "neither"), ("item = 1 item = 2", "where")],
)
def test_where_rejects_invalid_condition(where, message):
    with pytest.raises(SettingError, match=message):
        parse_rows(SALES, where=where)


def test_where_excludes_row_before_validation():
    assert parse_rows("user,item,qty\nu,x,1\ntest,x,?\n", where="user <> 'test'") == [("u", "x", 1)]


def test_where_numbers_columns_without_header():
    assert parse_rows("u,x,1\nu,y,5\n", where="column_3 > 2") == [("u", "y", 5)]


def test_where_reports_cell_of_wrong_type():
    with pytest.raises(InputError, match="line 3: the price 'free' is no number"):
        parse_rows("user,item,price\nu,x,1\nu,y,free\n", where="price > 0")
