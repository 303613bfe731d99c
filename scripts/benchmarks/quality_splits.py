"""The public logs of the quality suite, each split at a date."""

import lzma
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl
from quality_metrics import select_purchases


@dataclass(frozen=True)
class PublicLog:
    file_name: str
    read_rows: Callable[[Path], pl.DataFrame]
    cutoff: datetime
    inner_cutoff: datetime  # about as long before `cutoff` as the test side lasts


@dataclass(frozen=True)
class TrainTestSplit:
    train: pl.DataFrame
    test: pl.DataFrame  # the purchases of users who occur in `train`
    products: pl.DataFrame | None


def read_retail(path: Path) -> pl.DataFrame:
    """Return the rows of Online Retail, without returns and guests."""
    with tarfile.open(path) as archive:
        daily_files = [archive.extractfile(member).read() for member in archive if member.isfile()]
    rows = pl.concat(pl.read_csv(content, infer_schema=False) for content in daily_files)
    return rows.filter(pl.col("CustomerID").is_not_null(), pl.col("Quantity").cast(pl.Int64) > 0).select(
        user=pl.col("CustomerID").str.strip_suffix(".0"),
        item="StockCode",
        order="InvoiceNo",
        time=pl.col("InvoiceDate").str.to_datetime(),
        name="Description",
        price=pl.col("UnitPrice").cast(pl.Float64),
    )


def read_grocery(path: Path) -> pl.DataFrame:
    rows = pl.read_csv(lzma.decompress(path.read_bytes()), separator="\t")
    return rows.select(user="user_id", item="item_id", time=pl.from_epoch("time"))


def read_tmall(path: Path) -> pl.DataFrame:
    rows = pl.read_csv(lzma.decompress(path.read_bytes()))
    return rows.select(user="user_id", item="item_id", event="event", time=pl.col("date").str.to_datetime())


PUBLIC_LOGS = {
    "retail": PublicLog("online-retail.tar.xz", read_retail, datetime(2011, 11, 9), datetime(2011, 10, 9)),
    "grocery": PublicLog("amazon-grocery.tsv.xz", read_grocery, datetime(2014, 1, 1), datetime(2013, 7, 1)),
    "tmall": PublicLog("tmall-events.csv.xz", read_tmall, datetime(2013, 7, 16), datetime(2013, 6, 16)),
}


def build_products(rows: pl.DataFrame, cutoff: datetime) -> pl.DataFrame:
    """Return each item's last name and median price before `cutoff`, or those of its first rows if it is newer."""
    is_first_row = pl.col("time") == pl.col("time").min().over("item")
    usable_rows = rows.filter((pl.col("time") < cutoff) | is_first_row).sort("time", "name", "price")
    return usable_rows.group_by("item").agg(pl.col("name").last(), pl.col("price").median()).sort("item")


def build_split(log: PublicLog, data_directory: Path, *, is_inner: bool) -> TrainTestSplit:
    """Return the split of `log` at its cutoff. If `is_inner`, split the rows before it at the inner cutoff instead."""
    rows = log.read_rows(data_directory / log.file_name)
    cutoff = log.cutoff
    if is_inner:
        rows = rows.filter(pl.col("time") < log.cutoff)
        cutoff = log.inner_cutoff
    products = None
    if "name" in rows.columns:
        products = build_products(rows, cutoff)
        rows = rows.drop("name", "price")
    train = rows.filter(pl.col("time") < cutoff)
    test = rows.filter(pl.col("time") >= cutoff).join(train, on="user", how="semi", maintain_order="left")
    return TrainTestSplit(train, select_purchases(test), products)
