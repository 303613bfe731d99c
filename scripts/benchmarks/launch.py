"""Measure a boosted new product's exposure on Online Retail, by its number of buyers."""

import argparse
from datetime import datetime
from itertools import product
from tempfile import TemporaryDirectory

import polars as pl

from grms_luigi import DuplicateDataForResult
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.run_context import run_context
from grms_luigi.tasks.item_lists import SimilarGoodsList
from grms_luigi.tasks.list_output import read_result_set

END_TIME = datetime(2011, 10, 15)
BUYER_COUNTS = (0, 1, 3, 10, 30)
CATEGORY_PATTERN = r"\b(BAG|CAKE|CANDLE|LIGHT|CHRISTMAS|MUG|SIGN|CARD|BOX|HEART|CLOCK|WRAP|TEA|BOTTLE)"


def write_log(source_directory: str, path: str) -> pl.DataFrame:
    """Add the product NEW<n> to the last order of each of the last n buyers of a bag. Return the log's products."""
    log = pl.read_csv(f"{source_directory}/*.csv", infer_schema=False)
    log = log.filter(pl.col("InvoiceDate").str.to_datetime() < END_TIME)
    products = log.group_by(sku="StockCode").agg(name=pl.col("Description").drop_nulls().mode().min())
    products = products.with_columns(
        category=pl.col("name").str.extract(CATEGORY_PATTERN).fill_null("OTHER"), boost=1.0
    )
    sales = log.drop_nulls("CustomerID").filter(pl.col("Quantity").cast(int) > 0)
    bag_sales = sales.filter(pl.col("Description").str.contains(r"\bBAG")).sort("InvoiceDate", descending=True)
    buyers = bag_sales.unique("CustomerID", keep="first", maintain_order=True)
    new_sales = [
        buyers.head(count).with_columns(StockCode=pl.lit(f"NEW{count}"), Description=pl.lit("NOVELTY"))
        for count in BUYER_COUNTS
    ]
    pl.concat([log, *new_sales]).write_csv(path)
    return products


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source_directory", help="the daily files of Online Retail")
    parser.add_argument("--category", default="BAG", help="the new product's category")
    parser.add_argument("--boosts", nargs="+", type=float, default=[1, 1.5, 2])
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        settings = {"purchases": f"{directory}/log.csv", "products": f"{directory}/products.csv"}
        products = write_log(arguments.source_directory, settings["purchases"])
        new_skus = [f"NEW{count}" for count in BUYER_COUNTS]
        for boost, sku in product(arguments.boosts, new_skus):
            new_rows = [(other, "NOVELTY", arguments.category, boost * (other == sku)) for other in new_skus]
            pl.concat([products, pl.DataFrame(new_rows, products.schema, orient="row")]).write_csv(settings["products"])
            for step_class, column in ((DuplicateDataForResult, "gid"), (SimilarGoodsList, "other")):
                step = step_class(**settings, workdir=f"{directory}/work")
                build_task(step)
                with run_context():
                    result_set = read_result_set(step)
                    list_count = sum((frame[column] == sku).sum() for frame in result_set.read_frames())
                print(f"boost {boost:g}, {sku}, {step.title}: {list_count:,} of {result_set.list_count:,}", flush=True)


if __name__ == "__main__":
    main()
