"""Format detection, on the local disk and on HDFS."""

import gzip
from pathlib import Path

import polars as pl
import pytest

from grms_luigi.errors import InputError
from support.logs import HEADER, ROWS, format_csv, load_in_splits, parse_rows, write_log, write_workbook
from support.storage import write_bytes


@pytest.mark.parametrize(
    "content", ["<!DOCTYPE html>\n<html>", "<table><tr><td>u</td></tr>", "<orders>\n<order id='1'/>"]
)
def test_detection_rejects_markup(content):
    with pytest.raises(InputError, match="XML or HTML"):
        parse_rows(content)


def test_detection_reads_every_format_on_hdfs(cluster):
    item_ids = "全脂牛奶 新鲜鸡蛋 东北大米 天然矿泉水 有机西红柿 原味酸奶 全麦面包 花生油 绿茶饮料 速冻水饺"
    expected_rows = [*ROWS * 300, *(("10001", item_id, 1) for item_id in item_ids.split())]
    table = [HEADER, *expected_rows]
    write_log(format_csv(table).encode("gbk"), "log/a.csv")
    write_log(gzip.compress(format_csv(table).encode("utf-16")), "log/b.gz")
    write_workbook("log/c.xlsx", Log=table)
    pl.DataFrame(expected_rows, schema=HEADER, orient="row").write_parquet("log/d.parquet")
    for path in Path("log").iterdir():
        write_bytes(f"{cluster}/{path}", path.read_bytes())
    rows, statistics, _ = load_in_splits(f"{cluster}/log/*.*", split_bytes=5000)
    _, local_statistics, _ = load_in_splits("log", split_bytes=5000)
    assert rows.rows() == expected_rows * 4
    assert statistics == local_statistics
