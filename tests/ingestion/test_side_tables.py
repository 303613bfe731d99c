"""Lists of ids and of pairs, from files and queries."""

import sqlite3
from contextlib import closing

import pytest

from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError, SettingError
from grms_luigi.ingestion import is_query, read_ids, read_pairs, read_products
from support.logs import write_log, write_workbook


@pytest.mark.parametrize(
    "content",
    [
        "007\nthé\nA B",
        "\ufeff007\r\n\r\n thé \r\nA B\r\n007\r\n",
        '"007"\r"thé"\r  "A B" \r',
        '="007"\nthé\nA B\n',
        "sep=,\nsku\n007\nthé\nA B\n",
        "SKU,\n007,\nthé,\n,\nA B,\n",
        "Items to leave out\n\nsku\n007\nthé\nA B\n",
        "007\t\nthé\t\nA B\t\n".encode("utf-16"),
        "reason;sku\nold;007\n;thé\nbroken;A B\n",
        '{"sku": "007"}\n{"sku": "thé"}\n{"sku": "A B"}\n',
    ],
)
def test_read_ids_accepts_format(content):
    assert read_ids(write_log(content), "item").to_list() == ["007", "thé", "A B"]


def test_read_ids_applies_encoding_only_to_non_unicode():
    assert read_ids(write_log("thé\n"), "item", encoding="gbk").to_list() == ["thé"]
    path = write_log("007;\nthé;\n".encode("cp1252"))
    assert read_ids(path, "item", encoding="cp1252").to_list() == ["007", "thé"]


def test_read_ids_accepts_workbook():
    assert read_ids(write_workbook(Items=[["sku"], [20001], [], ["007"]]), "item").to_list() == ["20001", "007"]


def test_read_ids_keeps_separators_and_header_words():
    path = write_log('"a,b"\n"c;d"\n7" frame\nitem\n')
    assert read_ids(path, "item").to_list() == ["a,b", "c;d", '7" frame', "item"]


def test_read_ids_lowercases_emails():
    assert read_ids(write_log("E-mail\nKim@X.com\n"), "user").to_list() == ["kim@x.com"]


@pytest.mark.parametrize("content", ["", "sku\n"])
def test_read_ids_accepts_empty_list(content):
    assert read_ids(write_log(content), "item").is_empty()


@pytest.mark.parametrize(("content", "message"), [("a\nb, c\nd\n", "line 2: has 2 field"), ("a,b,c\n", "3 column")])
def test_read_ids_rejects_extra_fields(content, message):
    with pytest.raises(InputError, match=message):
        read_ids(write_log(content), "item")


def test_read_ids_rejects_missing_file():
    with pytest.raises(InputError, match="absent does not exist"):
        read_ids("absent", "item")


@pytest.mark.parametrize(
    "content", ["7 A\n8 B\n", "uid,gid,exp,pos\n7,A,3,1\n8,B,2,1\n", "sku,customer_id\nA,7\nB,8\n"]
)
def test_read_pairs_accepts_format(content):
    assert read_pairs(write_log(content)).rows() == [("7", "A"), ("8", "B")]


def test_side_tables_load_from_query():
    with closing(sqlite3.connect("shop.db")) as connection:
        connection.executescript("create table t (who, what, stock); insert into t values (7, 'A', 0), (8, 'B', 2)")
    url = "sqlite:///shop.db"
    assert read_ids("select what from t where stock = 0", "item", url).to_list() == ["A"]
    assert read_ids("select who from t where stock < 0", "user", url).is_empty()
    assert read_pairs("SELECT who, what\nFROM t", url).rows() == [("7", "A"), ("8", "B")]
    products = read_products(Settings.parse(products=url, products_query="select what as id, stock from t")).rows
    assert products.select("id", "available").rows() == [("A", False), ("B", True)]


def test_is_query_rejects_file_name():
    assert not is_query("select items.txt")


def test_read_ids_rejects_query_without_database():
    with pytest.raises(SettingError, match="is a query, but"):
        read_ids("select what from t", "item", "log.csv")
