"""Detection of text encodings, and the checks that keep a wrong guess from being silent."""

import sys

import pytest

from grms_luigi.errors import InputError
from grms_luigi.ingestion.formats.encoding import UncertainEncodingError
from support.logs import HEADER, format_csv, load_log, parse_rows, write_log

ITEMS_BY_ENCODING = {
    "gbk": "全脂牛奶 酸奶 苹果 香肠 蔬菜 咖啡 面包 黄油 啤酒 矿泉水",
    "cp932": "緑茶セット コーヒー豆 紅茶 お茶碗 おにぎり みそ汁 牛乳 りんご 食パン たまご",
    "euc-kr": "녹차 커피 우유 사과 김치 라면 생수 계란 두부 맥주",
    "big5": "綠茶 咖啡豆 牛奶 蘋果 香腸 蔬菜 麵包 啤酒 礦泉水 雞蛋",
    "cp1250": "mąka żółtko masło jabłko śliwka gęś węgorz książka łosoś świeca",
    "cp1251": "молоко хлеб масло яблоко сыр кофе сахар рыба мясо вода",
    "cp1252": "café thé crème brûlée Müsli Käse Größe pâté bière gâteau",
    "utf-8": "é",
    "utf-16": "牛奶",
}


@pytest.mark.parametrize("ascii_row_count", [0, 10_000])
@pytest.mark.parametrize("encoding", ITEMS_BY_ENCODING)
def test_detection_decodes_and_reports_encoding(encoding, ascii_row_count):
    expected_rows = [("u", "plain", 1)] * ascii_row_count
    expected_rows += [("u", item_id, 1) for item_id in ITEMS_BY_ENCODING[encoding].split()]
    rows, statistics = load_log(write_log(format_csv([HEADER, *expected_rows]).encode(encoding)))
    assert rows.rows() == expected_rows
    is_reported = any(line.startswith("Encoding: ") for line in statistics.format_summary())
    assert is_reported == (encoding != "utf-8")


@pytest.mark.parametrize(
    ("encoding", "item_id"), [("cp1252", "Käse"), ("cp1250", "mąka"), ("gbk", "鲞"), ("big5", "綠茶")]
)
def test_uncertain_encoding_rejects_non_ascii_ids(encoding, item_id):
    content = f"1,{item_id},1\n".encode(encoding)
    with pytest.raises(UncertainEncodingError, match=r"line 1.*the item reads '.*Set encoding"):
        parse_rows(content)
    assert parse_rows(content, encoding=encoding) == [("1", item_id, 1)]


def test_uncertain_encoding_allows_ascii_ids():
    assert parse_rows("user,item,town\n1,x,Köln\n".encode("cp1252")) == [("1", "x", 1)]


def test_recognized_header_confirms_uncertain_encoding():
    assert parse_rows("用户编号,商品名称\n1,酸奶\n".encode("gbk")) == [("1", "酸奶", 1, "酸奶")]


@pytest.mark.parametrize("encoding", ["cp1252", "gbk"])
def test_validation_rejects_utf8_row_in_other_encoding(encoding):
    rows = [("u", item_id, 1) for item_id in ITEMS_BY_ENCODING[encoding].split()]
    content = format_csv(rows).encode(encoding) + format_csv(rows[:1]).encode()
    with pytest.raises(InputError, match="line 11: the item is in UTF-8"):
        parse_rows(content)
    assert parse_rows(content, max_bad_rows=1) == rows


@pytest.mark.parametrize(
    ("item_id", "invalid_bytes"), [("Käse", "Käse".encode("cp1252")), ("酸奶", "酸奶".encode("gbk")), ("é", b"\xc3")]
)
def test_detection_keeps_utf8_despite_one_invalid_line(item_id, invalid_bytes):
    content = f"1,{item_id},1\n".encode() * 5 + b"2," + invalid_bytes + b",1\n"
    with pytest.raises(InputError, match="line 6"):
        parse_rows(content)
    assert parse_rows(content, max_bad_rows=1) == [("1", item_id, 1)] * 5


def test_encoding_setting_overrides_detection():
    assert parse_rows("u,молоко,1\n".encode("cp1251"), encoding="cp1251") == [("u", "молоко", 1)]
    with pytest.raises(InputError, match="set encoding"):
        parse_rows("u,thé,1\n".encode("cp1252"), encoding="utf-8")


def test_detection_requests_encoding_without_chardetng(monkeypatch):
    monkeypatch.setitem(sys.modules, "chardetng_py", None)
    content = "u,thé,1\n"
    with pytest.raises(InputError, match=r"chardetng-py.*is not installed\. Set encoding"):
        parse_rows(content.encode("cp1252"))
    assert parse_rows(content.encode("cp1252"), encoding="cp1252") == [("u", "thé", 1)]
    assert parse_rows(content.encode("utf-16")) == [("u", "thé", 1)]
