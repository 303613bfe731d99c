"""JSON Lines and JSON arrays."""

import json

import pytest

from grms_luigi.errors import InputError
from support.logs import HEADER, ROWS, load_in_splits, parse_rows, write_log

OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
JSON_LINES = "".join(json.dumps(fields) + "\n" for fields in OBJECTS)


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_streams_elements(indent):
    assert parse_rows(json.dumps(OBJECTS * 8000, indent=indent)) == ROWS * 8000


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_rejects_truncated_file(indent):
    with pytest.raises(InputError, match="object 32000 is not valid JSON, or the file is truncated"):
        parse_rows(json.dumps(OBJECTS * 8000, indent=indent)[:-9])


def test_json_lines_reads_in_splits():
    rows, _, _ = load_in_splits(write_log(JSON_LINES), split_bytes=50)
    assert rows.rows() == ROWS


def test_json_lines_keeps_numbers_as_text():
    content = '{"item": 1.10, "extra": [1]}\n\n{"item": 1.1, "user": 12345678901234567890}\n'
    assert parse_rows(content) == [(None, "1.10", 1), ("12345678901234567890", "1.1", 1)]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (JSON_LINES + '{"user": "a", "it', "line 5: is not a JSON object"),
        ('{"user": "a", "item": ["x", "y"]}', "one row per item"),
        ('{"orders": [{"user": "a", "item": "x"}]}', "flat objects"),
    ],
    ids=["truncated", "nested_item", "nested_orders"],
)
def test_json_lines_rejects_invalid_objects(content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_rows(content)
