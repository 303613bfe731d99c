"""Time GRMS's reader beside `polars.read_csv` of text columns, on a CSV with a header and eight columns.

Both run in this process, on every core. GRMS also detects the columns, checks every value and accounts for every row.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import polars as pl
from logs import START_TIMESTAMP, LogSize, generate_purchases
from timing import Measurement, format_ratio, measure_call, measure_interleaved, print_header, print_row

from grms_luigi import ingestion
from grms_luigi.config.settings import Settings
from grms_luigi.mapreduce.resources import get_usable_cores

ROUND_COUNT = 9
USED_COLUMNS = ["InvoiceNo", "StockCode", "Description", "Quantity", "InvoiceDate", "UnitPrice", "CustomerID"]


def write_log(path: str, row_count: int) -> None:
    """Write a log with the columns of Online Retail."""
    row_index = pl.int_range(pl.len())
    purchases = generate_purchases(LogSize(user_count=row_count // 16, item_count=100_000, row_count=row_count))
    purchases.select(
        InvoiceNo=500_000 + row_index // 8,
        StockCode="item",
        Description=pl.format("PRODUCT {} IN A BOX", "item"),
        Quantity="count",
        InvoiceDate=pl.from_epoch(START_TIMESTAMP + 3 * row_index).dt.to_string("%F %T"),
        UnitPrice=pl.col("item") % 1000 / 100,
        CustomerID="user",
        Country=pl.lit("United Kingdom"),
    ).write_csv(path)


def count_rows_with_grms(path: str) -> int:
    """Read `path` as step 1's mappers do, and return the number of rows."""
    settings = Settings(purchases=path)

    def count_split_rows(split: ingestion.InputSplit) -> int:
        return sum(len(batch.rows) for batch in ingestion.read_split(split, settings))

    splits = ingestion.build_source(ingestion.discover_files(path), settings).plan_splits()
    with ThreadPoolExecutor(get_usable_cores()) as pool:
        return sum(pool.map(count_split_rows, splits))


def count_rows_with_polars(path: str, columns: list[str] | None = None) -> int:
    return len(pl.read_csv(path, columns=columns, infer_schema=False))


def measure_reader(count_rows: Callable[[str], int], path: str, expected_row_count: int) -> Measurement:
    def read_log() -> None:
        row_count = count_rows(path)
        if row_count != expected_row_count:
            sys.exit(f"{count_rows} read row_count={row_count}, expected {expected_row_count}.")

    return measure_call(read_log)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench reading", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    row_count = parser.parse_args().rows
    readers = {
        "GRMS": count_rows_with_grms,
        "polars": count_rows_with_polars,
        "polars, only the columns that GRMS uses": partial(count_rows_with_polars, columns=USED_COLUMNS),
    }
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/log.csv"
        write_log(path, row_count)
        benchmarks = {name: partial(measure_reader, reader, path, row_count) for name, reader in readers.items()}
        measurements = measure_interleaved(benchmarks, ROUND_COUNT)
    print_header("Reader", "Time", "GRMS / reader")
    for name, measurement in measurements.items():
        print_row(name, f"{measurement.seconds:.2f} s", format_ratio(measurements["GRMS"], measurement))


if __name__ == "__main__":
    main()
