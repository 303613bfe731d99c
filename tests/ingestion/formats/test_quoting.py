"""Valid RFC 4180 is read as such, and another quoting style only where that fails or `quoting` asks."""

from pathlib import Path

import pytest

from grms_luigi.errors import InputError
from support.logs import format_csv, load_in_splits, load_log, parse_rows, write_log

EXPORTS = Path(__file__).parents[1] / "exports"


@pytest.mark.parametrize("item", ['30\\", tail', '9\\"', '{"t":"a \\"b\\" c"}', "C:\\dir\\"])
def test_reader_keeps_backslashes_in_valid_rfc4180(item):
    assert parse_rows(format_csv([("user", "item", "qty"), ("u", item, 1)])) == [("u", item, 1)]


def test_reader_accepts_amazon_title_with_open_quote():
    rows, _ = load_log(str(EXPORTS / "amazon-open-quote.txt"))
    assert rows["item"].to_list() == ["MUG", "TEA", "MUG", "TEA", "MUG"]
    assert rows["name"][0] == '"Best Aunt Ever Mug, 11 oz'


@pytest.mark.parametrize("split_bytes", [40_000, 1 << 24])
@pytest.mark.parametrize("items", [['"Best Mug'], ['"Best Mug', '"Best Tea'], ['"Best" Mug', '7" frame']])
def test_reader_accepts_unquoted_tab_separated_text_in_any_split(items, split_bytes):
    all_items = [*["x"] * 20_000, *items, *["x"] * 40_000]
    content = "user\titem\tqty\n" + "".join(f"u\t{item}\t1\n" for item in all_items)
    rows, _, _ = load_in_splits(write_log(content), split_bytes)
    assert rows["item"].to_list() == all_items


def test_quoting_none_reads_quotes_as_text():
    content = 'user,item,qty\nu,"big,1\nv,"small",1\n'
    with pytest.raises(InputError, match="set quoting=none"):
        parse_rows(content)
    rows, _, _ = load_in_splits(write_log(content), 1000, quoting="none")
    assert rows["item"].to_list() == ['"big', '"small"']


def test_quoting_setting_overrides_detection():
    assert parse_rows('user,item\nu,"a\\"\\"b"\n', quoting="backslash") == [("u", 'a""b', 1)]
    content = 'user,item,note\nu,x,"a\nb,c,d\ne,f,g\nh"\n'
    assert parse_rows(content, quoting="rfc4180") == [("u", "x", 1)]
