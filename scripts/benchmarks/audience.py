"""How many of a product's next buyers `grms audience` finds, beside the most recent and the most frequent buyers.

Each method picks 5% of the customers, none of whom owns the product. A product's recall is the share of its new buyers
after the inner cutoff who were picked. The figures are means over products, with their standard errors.
"""

import argparse
import random
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import fmean, stdev

import polars as pl
from quality_splits import PUBLIC_LOGS, TrainTestSplit, build_split
from timing import print_header, print_row

from grms_luigi import DuplicateDataForResult
from grms_luigi.inspection.audience import AudienceFinder
from grms_luigi.inspection.recommendations import RecommendationReader
from grms_luigi.inspection.similar_items import find_product
from grms_luigi.mapreduce.build import build_task
from grms_luigi.runs.summary import find_latest_summary

AUDIENCE_SHARE = 0.05
MAX_PRODUCT_COUNT = 200  # sampled from each group


def open_finder(split: TrainTestSplit) -> AudienceFinder:
    """Run GRMS on the train side, with a product table that also lists the test side's new products."""
    products = split.products
    if products is None:
        products = pl.concat([split.train.select("item"), split.test.select("item")]).unique()
    products.write_parquet("products.parquet")
    split.train.write_parquet("train.parquet")
    build_task(DuplicateDataForResult(purchases="train.parquet", products="products.parquet", rerank="off"))
    reader = RecommendationReader(find_latest_summary("grms-work", DuplicateDataForResult))
    finder = AudienceFinder(reader, reader.settings)
    finder.read_buckets = list(finder.read_buckets()).copy  # read them once for all products
    return finder


def group_users(rows: pl.DataFrame) -> dict[str, set[str]]:
    return {item: set(users) for item, users in rows.group_by("item").agg("user").rows()}


def format_mean(values: list[float]) -> str:
    return f"{fmean(values):.3f} ± {stdev(values) / len(values) ** 0.5:.3f}"


def measure_log(log_name: str, split: TrainTestSplit) -> None:
    finder = open_finder(split)
    train, test = (rows.cast({"user": pl.String, "item": pl.String}) for rows in (split.train, split.test))
    owners = group_users(train)
    buyers = group_users(test.join(train, ["user", "item"], "anti"))
    users = train.group_by("user").agg(last_time=pl.max("time"), order_count=pl.n_unique("time"))
    baselines = [
        users.sort(*columns, "user", descending=True)["user"].to_list()
        for columns in (("last_time", "order_count"), ("order_count", "last_time"))
    ]
    user_count = round(AUDIENCE_SHARE * len(users))
    for label, item_ids in (("with sales", buyers.keys() & owners.keys()), ("new", buyers.keys() - owners.keys())):
        recalls = []
        for item_id in random.Random(0).sample(sorted(item_ids), min(MAX_PRODUCT_COUNT, len(item_ids))):
            audiences = [finder.find_users([find_product(finder.reader, item_id)], user_count)["user"].to_list()]
            for ranking in baselines:
                audiences.append([user for user in ranking if user not in owners.get(item_id, ())][:user_count])
            recalls.append([len(buyers[item_id].intersection(picked)) / len(buyers[item_id]) for picked in audiences])
        means = [format_mean([row[index] for row in recalls]) for index in range(3)]
        gains = [format_mean([row[0] - row[index] for row in recalls]) for index in (1, 2)]
        print_row(f"`{log_name}`", f"{len(recalls)} {label}", *means, *gains)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench audience", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets; see docs/choosing-settings.md")
    arguments = parser.parse_args()
    print_header("Log", "Products", "GRMS", "Most recent", "Most frequent", "Gain over recent", "Gain over frequent")
    for log_name in ("retail", "grocery"):
        split = build_split(PUBLIC_LOGS[log_name], arguments.data, is_inner=True)
        with tempfile.TemporaryDirectory(prefix="grms-audience-") as directory, chdir(directory):
            measure_log(log_name, split)


if __name__ == "__main__":
    main()
