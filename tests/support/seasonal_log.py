"""A synthetic log with the size and shape of Online Retail: wholesale customers, and items that come into season."""

import numpy as np
import polars as pl

from support.random_logs import START_TIME
from support.reference import SECONDS_PER_DAY

DAY_COUNT = 320
END_TIME = START_TIME + DAY_COUNT * SECONDS_PER_DAY
SCHEMA = dict.fromkeys(("order", "user", "item", "time"), pl.Int64)


def generate_seasonal_log(seed, user_count=3800, item_count=3800, orders_per_day=55):
    """Return about 20 rows for each order. The log ends at END_TIME."""
    generator = np.random.default_rng(seed)
    activity = generator.lognormal(0, 1, user_count)
    popularity = generator.lognormal(0, 1.2, item_count)
    peak_days = generator.uniform(0, DAY_COUNT + 30, item_count)
    season_days = generator.uniform(3, 60, item_count)
    frames = []
    for day in range(DAY_COUNT):
        demand = popularity * (0.1 + np.exp(-np.abs(day - peak_days) / season_days))
        sizes = generator.geometric(1 / 20, orders_per_day)
        orders = np.arange(1, orders_per_day + 1) + day * orders_per_day
        users = generator.choice(user_count, orders_per_day, p=activity / activity.sum())
        items = generator.choice(item_count, sizes.sum(), p=demand / demand.sum())
        times = START_TIME + orders * SECONDS_PER_DAY // orders_per_day
        frames.append(pl.DataFrame([orders.repeat(sizes), users.repeat(sizes), items, times.repeat(sizes)], SCHEMA))
    return pl.concat(frames).with_columns(pl.col("user") + 1)


def add_orders(log, orders):
    """Return `log` with `orders`, each a user, a list of items, and its time in days after END_TIME."""
    rows = [
        (1_000_000 + index, user, item, END_TIME + int(days * SECONDS_PER_DAY))
        for index, (user, items, days) in enumerate(orders)
        for item in items
    ]
    return pl.concat([log, pl.DataFrame(rows, SCHEMA, orient="row")])
