"""A shop with patterns that co-occurrence hardly shows: each customer keeps to one brand, and restocks on a cycle."""

import random
from datetime import datetime, timedelta

import polars as pl

ITEM_COUNT = 300
BRAND_COUNT = 10
DAY_COUNT = 200
FUTURE_DAY_COUNT = 30
START_TIME = datetime(2025, 1, 1)


def build_products():
    indices = range(ITEM_COUNT)
    return pl.DataFrame(
        {
            "sku": [f"i{index}" for index in indices],
            "name": [f"{('red', 'blue', 'green')[index % 3]} thing {index}" for index in indices],
            "brand": [f"b{index % BRAND_COUNT}" for index in indices],
            "category": [f"c{index % 7}" for index in indices],
            "price": [1 + index % 13 for index in indices],
        }
    )


def generate_log(seed=1, user_count=300, loyalty=0.8, restocked_count=0):
    """Return the purchases of DAY_COUNT days, and those of the FUTURE_DAY_COUNT days after them."""
    generator = random.Random(seed)
    end_day = DAY_COUNT + FUTURE_DAY_COUNT
    rows = []
    for user in range(user_count):
        brand_items = range(user % BRAND_COUNT, ITEM_COUNT, BRAND_COUNT)
        for _ in range(8):
            item = generator.choice(brand_items if generator.random() < loyalty else range(ITEM_COUNT))
            rows.append((f"u{user}", f"i{item}", generator.uniform(0, end_day)))
        for item in generator.sample(range(ITEM_COUNT), restocked_count):
            interval = generator.randint(45, 60)
            rows += [(f"u{user}", f"i{item}", day) for day in range(generator.randrange(interval), end_day, interval)]
    timed_rows = [(user, item, START_TIME + timedelta(hours=round(24 * day))) for user, item, day in rows]
    log = pl.DataFrame(timed_rows, ["user", "item", "time"], orient="row")
    is_past = pl.col("time") < START_TIME + timedelta(days=DAY_COUNT)
    return log.filter(is_past), log.filter(~is_past)


def count_hits(lists, future):
    return len(lists.join(future, left_on=["uid", "gid"], right_on=["user", "item"], how="semi"))
