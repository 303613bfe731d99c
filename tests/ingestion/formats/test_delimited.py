"""Delimited text, as real tools save it, yields the same rows as a clean CSV file."""

import re

import pytest

from grms_luigi.errors import InputError, SettingError
from support.logs import HEADER, ROWS, format_csv, load_log, parse_rows, write_log

TABLE = [HEADER, *ROWS]
CLEAN_CSV = format_csv(TABLE)
EQUIVALENT_LOGS = {
    **{f"{separator!r}": format_csv(TABLE, separator) for separator in "\t,;|\x01 "},
    **{f"{separator!r} headerless": format_csv(ROWS, separator) for separator in "\t,;|\x01 "},
    **{
        f"{ending!r} line endings": format_csv(TABLE, line_ending=ending) for ending in ("\r\n", "\r", "\r\r\n", "\n\n")
    },
    **{name: CLEAN_CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    "pasted": "".join(f"\u00a0 \u00a0{user} \u00a0 {item}   {count} \n\u00a0\n" for user, item, count in ROWS),
    "colons": format_csv(TABLE).replace(",", "::"),
    "numbered columns above": "0,1,2\n" + CLEAN_CSV,
    "no last line end": CLEAN_CSV.rstrip(),
    "blank lines around": f"\n\n{CLEAN_CSV}\n\n",
    "spaces around": CLEAN_CSV.replace(",", " , "),
    "all quoted": "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in TABLE),
    "quoted after spaces": "".join(", ".join(f'"{cell}"' for cell in row) + "\n" for row in TABLE),
    "titles": 'Sales; January\n"Exported 2024-02-01, by shop"\n\n' + CLEAN_CSV,
    "padded titles": "Sales,,\n,,\n" + CLEAN_CSV,
    "separator hint": "sep=;\n" + format_csv(TABLE, ";"),
    "comment above no header": "# exported nightly\n" + format_csv(ROWS, "\t"),
    "concatenated": (format_csv(TABLE[:3]).encode("utf-8-sig") + format_csv([HEADER, *ROWS[2:]]).encode("utf-8-sig")),
    "empty rows": CLEAN_CSV.replace("\n", "\n,,\n"),
    "empty columns": format_csv([("", user, "", item, count, "") for user, item, count in TABLE]),
    "empty columns headerless": format_csv([("", user, "", item, count, "") for user, item, count in ROWS]),
    "rows end in a separator": format_csv([HEADER]) + format_csv(ROWS, line_ending=",\n"),
    "header ends in a separator": format_csv([HEADER], line_ending=",\n") + format_csv(ROWS),
    **{f"totals {row}": CLEAN_CSV + row for row in ("Total,,5\n", ",TOTAL:,5", "合计,5\n", "Total,14,5\n\n", ",,5\n")},
    "any order": format_csv([(count, item, user) for user, item, count in TABLE]),
    "quoted notes": format_csv([(*HEADER, "note"), *((*row, 'a, "b"\nc;d') for row in ROWS)]),
    "inch marks": format_csv([(*HEADER, "note")]) + format_csv(ROWS, line_ending=',7" frame\n'),
    "notes after spaces": format_csv([(*HEADER, "note")]) + format_csv(ROWS, line_ending=', "a, b"\n'),
    "quotes in Hive": format_csv([(*HEADER, "note")], "\x01") + format_csv(ROWS, "\x01", '\x01"big\n'),
    "decimal points": format_csv([(user + ".0", item, float(count)) for user, item, count in ROWS]),
    "decimal commas": format_csv([(user + ",0", item, f"{count},0") for user, item, count in ROWS], ";"),
    "decimal commas and spaces": "".join(f"{user} {item} {count},0\n" for user, item, count in ROWS),
}


@pytest.mark.parametrize("variant", EQUIVALENT_LOGS)
def test_delimited_reader_matches_clean_csv(variant):
    assert parse_rows(EQUIVALENT_LOGS[variant]) == ROWS


@pytest.mark.parametrize("header_rows", [[], [("uid", "goods")]])
def test_count_defaults_to_one_with_two_columns(header_rows):
    pairs = [row[:2] for row in ROWS]
    assert parse_rows(format_csv(header_rows + pairs)) == [(*pair, 1) for pair in pairs]


@pytest.mark.parametrize(
    "header",
    [
        ("Customer ID", "SKU", "Quantity"),
        ("user_id", "product_id", "QTY"),
        ("uid", "StockCode", "count"),
        ("用户编号", "商品编号", "购买次数"),
    ],
)
def test_header_matches_and_reports_common_names(header):
    content = format_csv([("weight", *header), *((9, *row) for row in ROWS)])
    rows, statistics = load_log(write_log(content))
    assert rows.rows() == ROWS
    assert statistics.format_summary()[0] == "Columns: user = {}, item = {}, count = {}".format(*header)


@pytest.mark.parametrize("column_name", ["price", "UnitPrice", "amount", "total"])
def test_count_ignores_monetary_column(column_name):
    rows, statistics = load_log(write_log(f"user,item,{column_name}\na,x,12\n"))
    assert rows.drop("price", strict=False).rows() == [("a", "x", 1)]
    assert "each row counts 1" in statistics.format_summary()[0]


def test_column_settings_accept_names_and_numbers():
    german_csv = format_csv([("Kunde", "Ware", "Menge"), *ROWS])
    assert parse_rows(german_csv, user_column="kunde", item_column=2, count_column="Menge") == ROWS
    reversed_csv = format_csv([("x", *reversed(row)) for row in ROWS])
    assert parse_rows(reversed_csv, user_column=4, item_column=3, count_column=2) == ROWS
    assert parse_rows("a,x,2.99\n", count_column=3) == [("a", "x", 2.99)]
    assert parse_rows("a,x,2.99\n", count_column="none") == [("a", "x", 1)]
    assert parse_rows("user_id,customer_id,sku\na,b,x\n", user_column="customer_id") == [("b", "x", 1)]


def test_column_setting_rejects_unknown_name():
    with pytest.raises(SettingError, match="item-column='sku'"):
        parse_rows(CLEAN_CSV, item_column="sku")


def test_delimited_reader_accepts_prefix_like_zlib_magic():
    assert parse_rows("x^a,b,1\n") == [("x^a", "b", 1)]


def test_name_column_describes_preceding_id():
    assert parse_rows("user_id,name,sku\na,Ann,x\n") == [("a", "x", 1)]
    assert parse_rows("user_id,sku,name\na,x, Mug \n") == [("a", "x", 1, "Mug")]


@pytest.mark.parametrize(
    ("content", "settings", "expected_message"),
    [
        ("", {}, "is empty"),
        ("\n \n", {}, "is empty"),
        ("user,item\n", {}, "no purchases"),
        ("user,item", {}, "no purchases"),
        ("user,item\n,x\n", {}, "1 with no user"),
        ("user_id,customer_id,sku\na,b,x\n", {}, "'user_id', 'customer_id'. Set user-column"),
        ("id,Goods\n1,milk\n", {}, "Set user-column; the columns are 'id', 'Goods'"),
        ("Asiakas,Ware\n1,2\n", {}, "Set user-column and item-column"),
        ("Asiakas,Ware\nK1,W2\nK2,W2\nK3,W1\n", {}, "Set user-column and item-column"),
        (CLEAN_CSV, {"history": 30}, "time-column"),
        (CLEAN_CSV, {"basket": "order"}, "order-column"),
        ("a,x,2.99\nb,y,10.49\n", {}, "more like prices"),
        ("a,x,1700000000\n", {}, "more like times"),
        ("a,x,1,5\n", {}, "user-column, item-column and count-column"),
        ("just some words of a letter\n", {}, "no header"),
        ("order,item1,item2,item3\n1,a,b,\n", {}, "one row per order"),
        ("customer,Product 1,Product 2\nu,a,b\n", {}, "one row per order"),
        ("u,milk,bread\nv,tea,jam\n", {}, "one row per order"),
        ("milk,bread,jam,tea\nmilk,tea,egg,ham\n", {}, "spread over columns"),
        (format_csv([*ROWS, HEADER, *ROWS]), {}, "data above its header"),
        (CLEAN_CSV + "item,user,count\nx,a,1\n", {}, "line 6 is a header unlike the first"),
        (CLEAN_CSV + 'a,"x,1\nb,y,1\n', {"max_bad_rows": 9}, "line 6 opens a quote"),
        ('user,item,note\nu,x,"big\nv,y,"small\nw,z,n\n', {}, "line 2 opens a quote"),
        (CLEAN_CSV + 'a,x,"1', {}, "line 6 opens a quote"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), {}, "log.csv"),
    ],
)
def test_delimited_reader_rejects_invalid_log(content, settings, expected_message):
    with pytest.raises(InputError, match=re.escape(expected_message)):
        parse_rows(content, **settings)
