"""`grms experiment`: the estimator's error rates, what counts as revenue, and the verdicts."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from grms_luigi.errors import InputError, SettingError
from grms_luigi.evaluation.experiment.estimator import compare_groups
from grms_luigi.evaluation.experiment.stored_result import describe_run_experiment
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.summary import read_run_summaries
from support.example import CHECKOUT
from support.experiment_logs import START_DATE, build_experiment_log, is_control_user
from support.in_process import run_cli

TEST_FLAGS = ("--control-fraction", 0.5, "--start-date", START_DATE)
SPLIT_COUNT = 300


def analyze_log(rows, *flags):
    rows.write_csv("log.csv")
    return json.loads(run_cli("experiment", "log.csv", "--json", *(flags or TEST_FLAGS)))


def build_users(generator, user_count=1500):
    """Return outcomes with a heavy tail, of which the earlier ones predict the later."""
    rates = generator.gamma(1, 1, user_count)
    prices = generator.lognormal(3, 1.2, user_count)
    orders = {prefix: generator.poisson(rates) for prefix in ("", "recent_", "earlier_")}
    orders["earlier_"] += orders["recent_"]
    revenues = {f"{prefix}revenue": counts * prices for prefix, counts in orders.items()}
    return pl.DataFrame({f"{prefix}orders": counts for prefix, counts in orders.items()} | revenues)


@pytest.mark.parametrize(("control_fraction", "true_lift"), [(0.5, 0), (0.15, 0), (0.5, 0.2)])
def test_interval_covers_true_lift_in_95_percent_of_splits(control_fraction, true_lift):
    generator = np.random.default_rng(1)
    users = build_users(generator)
    covered_count = 0
    for _ in range(SPLIT_COUNT):
        is_control = generator.random(len(users)) < control_fraction
        factors = np.where(is_control, 1, 1 + true_lift)
        split = [users.with_columns(is_control=is_control, revenue=pl.col("revenue") * factors)]
        lift = compare_groups(split.copy, ["revenue"]).metrics["revenue"].lift
        covered_count += lift.low <= true_lift <= lift.high
    assert 0.92 <= covered_count / SPLIT_COUNT <= 0.98


def test_earlier_spending_narrows_interval():
    generator = np.random.default_rng(2)
    users = build_users(generator).with_columns(is_control=generator.random(1500) < 0.5)
    blind_users = users.with_columns(pl.col("^(earlier|recent)_.*$") * 0)
    adjusted, unadjusted = (compare_groups([frame].copy).metrics["revenue"].lift for frame in (users, blind_users))
    assert adjusted.standard_error < 0.85 * unadjusted.standard_error


@pytest.mark.parametrize(("lift", "verdict"), [(0.4, "higher"), (-0.4, "lower"), (0, "no clear difference")])
def test_experiment_finds_injected_lift(lift, verdict):
    result = analyze_log(build_experiment_log(lift=lift))
    assert result["verdict"] == verdict
    for name, true_lift in {"revenue": lift, "orders": 0, "conversion": 0}.items():
        assert result["metrics"][name]["low"] < true_lift < result["metrics"][name]["high"]


def test_experiment_means_match_log():
    rows = build_experiment_log(user_count=400)
    result = analyze_log(rows)
    known_users = set(rows.filter(pl.col("time") < START_DATE)["user_id"])
    control_users = [user for user in known_users if is_control_user(user, 0.5)]
    orders = rows.filter(pl.col("time") >= START_DATE, pl.col("user_id").is_in(control_users))
    totals = {"revenue": orders["unit_price"].sum(), "orders": len(orders), "conversion": orders["user_id"].n_unique()}
    assert result["users"] == {"control": len(control_users), "treatment": len(known_users) - len(control_users)}
    for name, total in totals.items():
        assert result["metrics"][name]["control"] == pytest.approx(total / len(control_users), abs=1e-6)


def test_experiment_ignores_row_order_and_memory(monkeypatch):
    monkeypatch.setenv("GRMS_TEST_SMALL_MEMORY", "1")
    rows = build_experiment_log(user_count=6000)
    assert len(rows) > 20_000  # two partitions
    shuffled_rows = rows.sample(fraction=1, shuffle=True, seed=1)
    assert analyze_log(shuffled_rows, *TEST_FLAGS, "--memory", "20MB") == analyze_log(rows)


def append_rows(rows, *extra_rows):
    return pl.concat([rows, pl.DataFrame(extra_rows, rows.schema, orient="row")])


def test_experiment_ignores_fees_guests_and_returned_orders():
    rows = build_experiment_log(user_count=400)
    earlier_order = rows.filter(pl.col("time") < START_DATE, pl.col("user_id").is_unique()).row(0, named=True)
    user = earlier_order["user_id"]
    time = f"{START_DATE} 13:00:00"
    noisy_rows = append_rows(
        rows,
        ("x1", user, "Postage", 1, 500.0, time),
        ("x2", None, "i1", 1, 500.0, time),
        ("x3", user, "sofa", 9, 500.0, time),
        ("x4", user, "sofa", -9, None, time),
        ("x5", user, earlier_order["item_id"], -1, 500.0, time),
    )
    assert analyze_log(noisy_rows) == analyze_log(rows)


def test_experiment_limits_one_huge_order():
    rows = build_experiment_log()
    user = rows.filter(pl.col("time") < START_DATE)["user_id"][0]
    huge_rows = append_rows(rows, ("x1", user, "i1", 80_000, 50.0, f"{START_DATE} 13:00:00"))
    expected, revenue = (analyze_log(log)["metrics"]["revenue"] for log in (rows, huge_rows))
    assert revenue["lift"] == pytest.approx(expected["lift"], abs=0.03)


def test_experiment_leaves_out_excluded_users():
    rows = build_experiment_log(user_count=400)
    Path("users.txt").write_text("u1\nu2\n")
    expected = analyze_log(rows.filter(~pl.col("user_id").is_in(["u1", "u2"])))
    assert analyze_log(rows, *TEST_FLAGS, "--exclude-users", "users.txt") == expected


def test_experiment_detects_missing_control_users():
    rows = build_experiment_log()
    lost_users = [f"u{user}" for user in range(600) if is_control_user(f"u{user}", 0.5)]
    result = analyze_log(rows.filter(~pl.col("user_id").is_in(lost_users)))
    assert result["verdict"] == "sample ratio mismatch"
    assert not result["sample_ratio"]["ok"]


@pytest.mark.parametrize(
    ("options", "verdict", "pattern"),
    [
        ({"user_count": 40}, "too few buyers", "The shop is too small"),
        ({"day_count": 13, "lift": 1}, "too short", "too short to judge: it has run for 13 of at least 14 days"),
        ({"user_count": 300}, "no clear difference", "too small to detect a lift of 5%"),
    ],
)
def test_experiment_says_when_evidence_is_insufficient(options, verdict, pattern):
    result = analyze_log(build_experiment_log(**options))
    assert result["verdict"] == verdict
    assert pattern in result["summary"]


def test_experiment_judges_orders_without_prices():
    result = analyze_log(build_experiment_log().drop("unit_price", "order_id"))
    assert result["metrics"]["revenue"] is None
    assert "orders per user" in result["summary"]
    assert "The log has no prices" in result["notes"][-1]


@pytest.mark.parametrize(
    ("flags", "error_class", "pattern"),
    [
        (("--start-date", START_DATE), SettingError, "control-fraction is not set"),
        ((*TEST_FLAGS[:3], "01/03/2024"), SettingError, "start-date='01/03/2024' is invalid"),
        ((*TEST_FLAGS[:3], "2023-01-01"), InputError, "start-date=2023-01-01 00:00 is outside the log"),
        ((*TEST_FLAGS[:3], "2024-06-01"), InputError, "start-date=2024-06-01 00:00 is outside the log"),
        ((*TEST_FLAGS, "--time-column", "none"), InputError, "An experiment needs times"),
    ],
)
def test_experiment_rejects_invalid_request(flags, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        analyze_log(build_experiment_log(user_count=40), *flags)


def test_plan_needs_longer_test_for_smaller_lift_or_control_group():
    rows = build_experiment_log()
    even_days, uneven_days = (
        [entry["days"] for entry in analyze_log(rows, "--control-fraction", fraction)["required_days"]]
        for fraction in (0.5, 0.1)
    )
    assert even_days == sorted(set(even_days), reverse=True)
    assert all(even < uneven for even, uneven in zip(even_days, uneven_days, strict=True))


def test_plan_says_when_shop_is_too_small():
    build_experiment_log(user_count=20).write_csv("log.csv")
    assert "The shop is too small for a test" in run_cli("experiment", "log.csv")


def test_documented_recipe_runs():
    build_experiment_log(user_count=600, lift=1).write_csv("orders.csv")
    recipe = re.search(r"```sh\n(.*?)```", (CHECKOUT / "docs" / "experiments.md").read_text(), re.S)[1]
    plan, run, analysis = (line.partition("#")[0].split()[1:] for line in recipe.splitlines())
    assert "a lift of 5% in revenue per user" in run_cli(*plan)
    run_cli(*run, "--rerank", "off")
    summary = next(read_run_summaries(Workdir("grms-work")))
    assert not describe_run_experiment(summary).rows
    output = run_cli(*analysis)
    assert output.startswith("Revenue per user is higher with the personal lists")
    assert output.startswith(describe_run_experiment(summary).verdict)
