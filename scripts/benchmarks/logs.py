"""logs.py NAME OUTPUT [PUBLIC_DIRECTORY]: write a benchmark log as `user TAB item TAB count`, with no header.

NAME is a key of SIZES, GENERATED_LOGS or PUBLIC_LOGS. A suffix, as in `medium-timed`, selects one of DERIVED_TABLES.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

COLUMNS = ["user", "item", "count"]
EXAMPLE_PATH = Path(__file__).resolve().parents[2] / "data" / "matrix.txt"
START_TIMESTAMP = 1_700_000_000
SECONDS_PER_DAY = 86_400
ITEMS_PER_DEPARTMENT = 500
PREFERRED_DEPARTMENT_SHARE = 0.7


class LogSize(NamedTuple):
    user_count: int
    item_count: int
    row_count: int


SIZES = {
    "small": LogSize(10_000, 5_000, 100_000),
    "medium": LogSize(80_000, 30_000, 1_000_000),
    "large": LogSize(600_000, 100_000, 10_000_000),
    "huge": LogSize(6_000_000, 500_000, 100_000_000),
}


def generate_purchases(size: LogSize = SIZES["medium"], zipf_exponent: float = 0.9, seed: int = 1) -> pl.DataFrame:
    """Return a log with Zipf item popularity and long-tailed basket sizes.

    Each user buys mostly from two departments, so that co-occurrence carries a signal beyond popularity.
    """
    user_count, item_count, row_count = size
    generator = np.random.default_rng(seed)
    department_count = max(2, item_count // ITEMS_PER_DEPARTMENT)
    item_departments = np.sort(generator.integers(department_count, size=item_count))
    cumulative_popularity = np.cumsum(1.0 / (generator.permutation(item_count) + 10.0) ** zipf_exponent)
    total_popularity = cumulative_popularity[-1]
    department_offsets = np.searchsorted(item_departments, np.arange(department_count + 1))
    department_bounds = np.concatenate([[0.0], cumulative_popularity])[department_offsets]

    cumulative_activity = np.cumsum(np.minimum(generator.lognormal(0.0, 1.1, user_count), 200.0))
    users = np.searchsorted(cumulative_activity, generator.random(row_count) * cumulative_activity[-1])
    seed_items = np.searchsorted(cumulative_popularity, generator.random((user_count, 2)) * total_popularity)
    departments = item_departments[seed_items][users, generator.integers(2, size=row_count)]
    is_in_department = generator.random(row_count) < PREFERRED_DEPARTMENT_SHARE
    lower_bounds = np.where(is_in_department, department_bounds[departments], 0.0)
    upper_bounds = np.where(is_in_department, department_bounds[departments + 1], total_popularity)
    draws = lower_bounds + generator.random(row_count) * (upper_bounds - lower_bounds)
    items = np.searchsorted(cumulative_popularity, draws).clip(max=item_count - 1)

    user_ids = 10_000_000 + generator.permutation(user_count)[users]
    item_ids = 20_000_000 + generator.permutation(item_count)[items]
    return pl.DataFrame({"user": user_ids, "item": item_ids, "count": generator.geometric(0.8, row_count)})


def generate_long_id_log() -> pl.DataFrame:
    return generate_purchases(seed=3).with_columns(
        user=pl.format("customer.{}@mail.example.com", pl.col("user").hash()),
        item=pl.format("SKU-HOME-AND-GARDEN-{}-XL", pl.col("item").hash()),
    )


def generate_large_account_log() -> pl.DataFrame:
    """Return a `medium` log with five more users, of 5,000 items each."""
    log = generate_purchases(seed=4)
    items = log["item"].unique().sort()
    accounts = [pl.DataFrame({"user": user, "item": items.sample(5000, seed=user), "count": 1}) for user in range(5)]
    return pl.concat([log, *accounts], how="vertical_relaxed")


def generate_dense_log() -> pl.DataFrame:
    generator = np.random.default_rng(5)
    users = generator.integers(10_000, size=1_000_000)
    items = generator.integers(3000, size=1_000_000)
    return pl.DataFrame({"user": users, "item": items, "count": 1})


def generate_wide_log(item_count: int) -> pl.DataFrame:
    """Return a log with as many users as items, and three rows for each user."""
    items = np.random.default_rng(1).integers(item_count, size=3 * item_count)
    return pl.DataFrame({"user": np.arange(3 * item_count) // 3, "item": items, "count": 1})


def read_triples(path: Path) -> pl.DataFrame:
    return pl.read_csv(path, separator="\t", has_header=False, new_columns=COLUMNS)


def read_online_retail(public_directory: Path) -> pl.DataFrame:
    """Return the purchased pairs, since the peers can neither read the daily files nor subtract returns."""
    rows = pl.read_csv(public_directory / "online-retail" / "*.csv", infer_schema=False).drop_nulls("CustomerID")
    pairs = rows.group_by(user=pl.col("CustomerID").str.strip_suffix(".0"), item="StockCode", maintain_order=True)
    return pairs.agg(count=pl.col("Quantity").cast(pl.Int64).sum()).filter(pl.col("count") > 0)


def read_gowalla(public_directory: Path) -> pl.DataFrame:
    return pl.concat(read_triples(public_directory / f"gowalla-{side}.tsv") for side in ("train", "test"))


def add_timestamps(log: pl.DataFrame) -> pl.DataFrame:
    """Return `log` with random times over 500 days."""
    timestamps = START_TIMESTAMP + np.random.default_rng(1).integers(500 * SECONDS_PER_DAY, size=len(log))
    return log.with_columns(timestamp=pl.from_epoch(pl.Series(timestamps)))


def add_orders(log: pl.DataFrame) -> pl.DataFrame:
    """Return `log` with random days over a year, and one order for each user and quarter."""
    day = pl.int_range(pl.len()).hash() % 365
    return log.with_columns(time=START_TIMESTAMP + SECONDS_PER_DAY * day, order=pl.format("{}-{}", "user", day // 92))


def build_products(log: pl.DataFrame) -> pl.DataFrame:
    """Return a product table in 200 categories. A fifth are variants, a tenth sold out and a hundredth boosted."""
    items = log["item"].unique().sort()
    index = pl.col("index")
    return pl.DataFrame({"sku": items, "index": np.random.default_rng(2).permutation(len(items))}).select(
        "sku",
        parent=pl.when(index < len(items) // 5).then(pl.format("P{}", index // 4)),
        category=pl.format("C{}", index // 4 % 200),
        stock=index % 10,
        boost=pl.when(index % 100 == 1).then(1.5).otherwise(1.0),
    )


def sample_items(log: pl.DataFrame) -> pl.DataFrame:
    """Return a tenth of the items."""
    return log["item"].unique().sort().sample(fraction=0.1, seed=1).to_frame()


GENERATED_LOGS = {
    "example": lambda: read_triples(EXAMPLE_PATH),
    "seed-2": lambda: generate_purchases(seed=2),
    "skew-0.6": lambda: generate_purchases(zipf_exponent=0.6, seed=6),
    "skew-1.1": lambda: generate_purchases(zipf_exponent=1.1, seed=7),
    "long-ids": generate_long_id_log,
    "big-accounts": generate_large_account_log,
    "dense": generate_dense_log,
    "wide-700k": lambda: generate_wide_log(700_000),
}
PUBLIC_LOGS = {"online-retail": read_online_retail, "gowalla": read_gowalla}
DERIVED_TABLES = {"timed": add_timestamps, "orders": add_orders, "products": build_products, "items": sample_items}


def build_log(name: str, public_directory: Path) -> pl.DataFrame:
    if name in SIZES:
        return generate_purchases(SIZES[name])
    if name in GENERATED_LOGS:
        return GENERATED_LOGS[name]()
    if name in PUBLIC_LOGS:
        return PUBLIC_LOGS[name](public_directory)
    sys.exit(f"Unknown log={name}. Choose from {', '.join([*SIZES, *GENERATED_LOGS, *PUBLIC_LOGS])}.")


def main(name: str, output_path: str, public_directory: str = ".") -> None:
    log_name, _, suffix = name.rpartition("-")
    if suffix in DERIVED_TABLES:
        table = DERIVED_TABLES[suffix](build_log(log_name, Path(public_directory)))
        has_header = table.width > 1  # A list of ids has none.
    else:
        table = build_log(name, Path(public_directory))
        has_header = False
    table.write_csv(output_path, separator="\t", include_header=has_header, datetime_format="%Y-%m-%d %H:%M:%S")


if __name__ == "__main__":
    main(*sys.argv[1:])
