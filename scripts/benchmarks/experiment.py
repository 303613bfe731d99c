"""How often `grms experiment` errs on Online Retail: in A/A splits, and with an injected lift.

Each split hashes the customers with another salt. The exit code is 1 if a rate for revenue is outside its bounds.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import polars as pl

from grms_luigi import model
from grms_luigi.config.settings import Settings
from grms_luigi.evaluation.experiment.estimator import METRIC_NAMES, GroupComparison, compare_groups
from grms_luigi.evaluation.experiment.outcomes import UserLog

type Injection = Callable[[pl.DataFrame, int], pl.DataFrame]  # takes the users and a seed

INJECTED_LIFT = 0.1
FALSE_POSITIVE_BOUNDS = (0.03, 0.07)
MIN_COVERAGE = 0.93


def inject_nothing(users: pl.DataFrame, _seed: int) -> pl.DataFrame:
    return users


def inject_spending(users: pl.DataFrame, _seed: int) -> pl.DataFrame:
    """Make every treatment user spend more."""
    return users.with_columns(pl.col("revenue") * pl.when("is_control").then(1).otherwise(1 + INJECTED_LIFT))


def inject_buyers(users: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Remove the purchases of random control users, so that more of the treatment users buy."""
    is_kept = pl.Series(np.random.default_rng(seed).random(len(users)) < 1 / (1 + INJECTED_LIFT))
    return users.with_columns(pl.col("revenue", "orders") * (is_kept | ~users["is_control"]))


def compare_splits(users: pl.DataFrame, masks: list[pl.Series], inject: Injection) -> list[GroupComparison]:
    splits = ([inject(users.with_columns(is_control=mask), seed)] for seed, mask in enumerate(masks))
    return [compare_groups(frames.copy) for frames in splits]


def compute_coverage(comparisons: list[GroupComparison], metric_name: str, true_lift: float) -> float:
    lifts = (comparison.metrics[metric_name].lift for comparison in comparisons)
    return sum(lift is not None and lift.low <= true_lift <= lift.high for lift in lifts) / len(comparisons)


def format_rates(rates: dict[str, float]) -> str:
    return ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items())


def measure_fraction(users: pl.DataFrame, control_fraction: float, split_count: int) -> bool:
    """Print the rates for one `control_fraction`, and return whether those for revenue are within their bounds."""
    masks = [model.is_in_control(users["user"], control_fraction, f"{index}:") for index in range(split_count)]
    null_splits = compare_splits(users, masks, inject_nothing)
    false_positive_rates = {name: 1 - compute_coverage(null_splits, name, 0) for name in METRIC_NAMES}
    spending_coverage = compute_coverage(compare_splits(users, masks, inject_spending), "revenue", INJECTED_LIFT)
    buyer_splits = compare_splits(users, masks, inject_buyers)
    buyer_coverages = {name: compute_coverage(buyer_splits, name, INJECTED_LIFT) for name in METRIC_NAMES}
    revenues = [split.metrics["revenue"] for split in null_splits]
    raw_lifts = [revenue.treatment_mean / revenue.control_mean - 1 for revenue in revenues]
    adjusted_lifts = [revenue.lift.estimate for revenue in revenues if revenue.lift]

    print(f"control-fraction {control_fraction}, {split_count:,} splits of {len(users):,} users")
    print("  A/A false positives:", format_rates(false_positive_rates))
    print(f"  coverage of {INJECTED_LIFT:.0%} more spending: revenue {spending_coverage:.1%}")
    print(f"  coverage of {INJECTED_LIFT:.0%} more buyers:", format_rates(buyer_coverages))
    for label, lifts in (("raw", raw_lifts), ("adjusted", adjusted_lifts)):
        low, high = np.quantile(lifts, [0.025, 0.975])
        print(f"  95% of the {label} A/A lifts in revenue: {low:+.1%} to {high:+.1%}")
    min_rate, max_rate = FALSE_POSITIVE_BOUNDS
    coverage = min(spending_coverage, buyer_coverages["revenue"])
    return min_rate <= false_positive_rates["revenue"] <= max_rate and coverage >= MIN_COVERAGE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purchases", metavar="ONLINE_RETAIL_PATH")
    parser.add_argument("--split-count", type=int, default=1000)
    parser.add_argument("--start-date", type=datetime.fromisoformat, default="2011-11-09")
    parser.add_argument("--control-fractions", type=float, nargs="+", default=[0.5, 0.1])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        log = UserLog.read(Settings.parse(purchases=arguments.purchases), directory)
        outcomes = pl.concat(log.compute_outcomes(int(arguments.start_date.replace(tzinfo=UTC).timestamp())))
    users = outcomes.filter(is_new=False).sort("user")
    results = [measure_fraction(users, fraction, arguments.split_count) for fraction in arguments.control_fractions]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
