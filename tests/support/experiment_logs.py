"""Synthetic shops in which an experiment with a known lift has run."""

import hashlib
from datetime import datetime, timedelta

import numpy as np
import polars as pl

START_DATE = "2024-03-01"
EARLIER_DAY_COUNT = 56


def is_control_user(user_id, control_fraction):
    """Apply the documented rule, with none of the package's code."""
    return int(hashlib.sha256(f"grms-control:{user_id}".encode()).hexdigest()[:16], 16) / 2**64 < control_fraction


def build_experiment_log(user_count=2000, day_count=28, lift=0.0, seed=1):
    """Return one row an order. Users differ in rate and in price. With control-fraction 0.5, `lift` scales prices."""
    generator = np.random.default_rng(seed)
    total_day_count = EARLIER_DAY_COUNT + day_count
    users = np.repeat(np.arange(user_count), generator.poisson(generator.gamma(2, total_day_count / 40, user_count)))
    days = generator.integers(-EARLIER_DAY_COUNT, day_count, len(users))
    prices = generator.lognormal(3, 0.8, user_count)[users] * generator.lognormal(0, 0.3, len(users))
    is_treated = np.array([not is_control_user(f"u{user}", 0.5) for user in range(user_count)])[users] & (days >= 0)
    start = datetime.fromisoformat(START_DATE)
    return pl.DataFrame(
        {
            "order_id": [f"o{index}" for index in range(len(users))],
            "user_id": [f"u{user}" for user in users],
            "item_id": [f"i{item}" for item in generator.integers(0, 30, len(users))],
            "quantity": 1,
            "unit_price": (prices * (1 + lift * is_treated)).round(2),
            "time": [f"{start + timedelta(days=int(day), hours=12)}" for day in days],
        }
    )
