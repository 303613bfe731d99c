"""Parquet files."""

from datetime import date, datetime
from pathlib import Path

import polars as pl
import pytest

from grms_luigi.errors import InputError
from support.logs import load_log, parse_rows


def write_parquet(**columns):
    pl.DataFrame(columns).write_parquet("log.parquet")
    return "log.parquet"


@pytest.mark.parametrize("timestamp", [datetime(2024, 1, 2), date(2024, 1, 2), 1704153600, "2024-01-02"])
def test_parquet_converts_typed_columns(timestamp):
    path = write_parquet(
        user=[17850.0, float("nan"), None],
        item=pl.Series(["a", " b", "c"], dtype=pl.Categorical),
        count=pl.Series([1, 2, 3], dtype=pl.UInt8),
        time=[timestamp] * 3,
        order=pl.Series([2**64 - 1, 2, None], dtype=pl.UInt64),
        name=["Mug", None, None],
    )
    rows, _ = load_log(path, history=1, basket="order")
    assert rows.rows() == [
        ("17850", "a", 1, 1704153600, str(2**64 - 1), "Mug"),
        (None, "b", 2, 1704153600, "2", None),
        (None, "c", 3, 1704153600, None, None),
    ]


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ({"item": [1.0, 2.0**60]}, "row 2: the item .* lost its last digits"),
        ({"item": pl.Series([1, 2**25], dtype=pl.Float32)}, "row 2: the item .* lost its last digits"),
        ({"item": [1, 2], "count": [1.0, float("nan")]}, "row 2: has no count"),
        ({"item": [None, None]}, "2 with no item"),
        ({"item": [[1, 2], [3]]}, "one row per item"),
        ({"item": [b"\xff", b"a"]}, "not text"),
    ],
)
def test_parquet_rejects_invalid_columns(columns, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_log(write_parquet(user=["a", "b"], **columns))


def test_parquet_rejects_truncated_file():
    content = Path(write_parquet(user=["a"], item=["b"])).read_bytes()
    with pytest.raises(InputError, match="as Parquet"):
        parse_rows(content[:-20])
