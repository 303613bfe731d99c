import json
import math
import os
import random
import sqlite3
import stat
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import polars as pl
import pytest
from luigi.configuration import get_config

from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from grms_luigi.evaluation import ground_truth, splitting, trials
from grms_luigi.evaluation.metrics import MetricScores
from grms_luigi.storage import get_storage
from support.commands import run_grms
from support.databases import execute_sql
from support.hadoop import update_config
from support.in_process import dispatch_command
from support.learnable_logs import START_TIME, UNTIMED_COLUMNS, generate_rows, run_evaluate, write_rows
from support.reference import SECONDS_PER_DAY, Row

TOP_N = 5


def read_lists(table_name, key_column="uid", item_column="gid"):
    lists = defaultdict(list)
    rows = execute_sql("sqlite:///grms.db", f"select {key_column}, {item_column} from {table_name} order by pos")
    for key, item in rows:
        lists[key].append(item)
    return lists


def get_buyer(row):
    return row.user or ("guest", row.order)


def sum_quantities(rows, get_key=get_buyer):
    quantities = defaultdict(Counter)
    for row in rows:
        quantities[get_key(row)][row.item] += row.count
    return quantities


def get_owned_items(quantities):
    return {item for item, quantity in quantities.items() if quantity > 0}


def compute_recalls(lists, relevant_items):
    return [len(items.intersection(lists[user])) / len(items) for user, items in relevant_items.items()]


def compute_dcg(indices):
    return sum(1 / math.log2(index + 2) for index in indices)


def compute_list_metrics(lists, relevant_items, catalogue):
    hits = {
        user: [index for index, item in enumerate(lists[user]) if item in items]
        for user, items in relevant_items.items()
    }
    ideal_dcg = {user: compute_dcg(range(min(TOP_N, len(items)))) for user, items in relevant_items.items()}
    return {
        "recall": mean(compute_recalls(lists, relevant_items)),
        "ndcg": mean(compute_dcg(hits[user]) / ideal_dcg[user] for user in hits),
        "precision": mean(len(hits[user]) / TOP_N for user in hits),
        "hit_rate": mean(bool(hits[user]) for user in hits),
        "coverage": len(set().union(*lists.values())) / len(catalogue),
    }


def compute_page_metrics(pages, orders):
    line_scores = [
        [len(order.intersection(pages[item])) / min(TOP_N, len(order) - 1) for item in order]
        for order in orders
        if len(order) > 1
    ]
    return {"found_by_order": mean(map(mean, line_scores)), "found": mean(chain.from_iterable(line_scores))}


def rank_by_popularity(rows, excluded_items):
    """Yield the ranking over all time, and over each window that is shorter than the log's 100 days."""
    quantities = sum_quantities(rows)
    end_time = max(row.time for row in rows)
    last_times = defaultdict(int)
    for row in rows:
        if row.count > 0 and quantities[get_buyer(row)][row.item] > 0 and row.item not in excluded_items:
            last_times[get_buyer(row), row.item] = max(last_times[get_buyer(row), row.item], row.time)
    all_time = Counter(item for _, item in last_times)
    for days in (math.inf, 3, 7, 14, 30, 90):
        recent = Counter(item for (_, item), time in last_times.items() if time > end_time - days * SECONDS_PER_DAY)
        yield sorted(all_time, key=lambda item, recent=recent: (-recent[item], -all_time[item], item))


def assert_metrics_equal(table, expected, expected_baseline):
    assert {name: table[name] for name in expected} == pytest.approx(expected)
    assert {name: table["baseline"][name] for name in expected_baseline} == pytest.approx(expected_baseline)


@pytest.mark.parametrize(
    "settings",
    [{}, {"similarity": "walk", "half_life": 30, "repeat_items": ["all-0", "1-1"], "exclude_items": ["all-1"]}],
)
def test_evaluate_matches_hand_scored_tables(capsys, settings):
    train_rows = generate_rows()
    test_rows = [*generate_rows(seed=2, user_count=90), Row("u1", "never sold", 1, START_TIME, "late")]
    flags = [write_rows("train.csv", train_rows), "--top-n", TOP_N]
    for name, value in settings.items():
        if isinstance(value, list):
            Path(name).write_text("\n".join(value))
        flags += ["--" + name.replace("_", "-"), name if isinstance(value, list) else value]
    dispatch_command("run", *flags, "--all")
    figures = run_evaluate(capsys, *flags, "--test", write_rows("test.csv", test_rows))

    users = {row.user for row in train_rows} - {None}
    catalogue = {row.item for row in train_rows}
    train_quantities = sum_quantities(train_rows)
    owned_items = {user: get_owned_items(train_quantities[user]) for user in users}
    test_quantities = sum_quantities(row for row in test_rows if row.user)
    test_items = {user: get_owned_items(quantities) for user, quantities in test_quantities.items()}
    repeat_items = set(settings.get("repeat_items", ()))
    unlistable_items = {user: set(train_quantities[user]) - (owned_items[user] & repeat_items) for user in users}
    excluded_items = set(settings.get("exclude_items", ()))
    rankings = list(rank_by_popularity(train_rows, excluded_items))

    def build_lists(ranking):
        lists = {user: [item for item in ranking if item not in unlistable_items[user]][:TOP_N] for user in users}
        return defaultdict(list, lists)

    new_items = {user: items for user in test_items if (items := test_items[user] - unlistable_items.get(user, set()))}
    baseline_lists = max(map(build_lists, rankings), key=lambda lists: mean(compute_recalls(lists, new_items)))
    expected = compute_list_metrics(read_lists("results"), new_items, catalogue)
    assert_metrics_equal(figures, expected, compute_list_metrics(baseline_lists, new_items, catalogue))
    assert (figures["users"], figures["new_users"]) == (len(new_items), 10)
    gains = np.subtract(compute_recalls(read_lists("results"), new_items), compute_recalls(baseline_lists, new_items))
    margin = 1.987 * stdev(gains) / math.sqrt(len(gains))  # Student's t, for about 90 users
    interval = figures["gain"]["recall"]["low"], figures["gain"]["recall"]["high"]
    assert interval == pytest.approx((gains.mean() - margin, gains.mean() + margin), abs=margin / 500)

    def list_most_bought(user):
        rows = [row for row in train_rows if row.user == user and row.count > 0]
        times = {item: {row.time for row in rows if row.item == item} for item in owned_items[user] - excluded_items}
        return sorted(times, key=lambda item: (-len(times[item]), -max(times[item]), item))[:TOP_N]

    repurchases = {user: items for user in test_items if (items := test_items[user] & owned_items.get(user, set()))}
    baseline_lists = {user: list_most_bought(user) for user in users}
    expected = compute_list_metrics(read_lists("results_again"), repurchases, catalogue)
    assert_metrics_equal(figures["buy_again"], expected, compute_list_metrics(baseline_lists, repurchases, catalogue))

    orders = list(map(get_owned_items, sum_quantities(test_rows, lambda row: (row.user, row.order)).values()))
    baselines = []
    for ranking in rankings:
        pages = {item: [other for other in ranking if other != item][:TOP_N] for item in set().union(*orders)}
        baselines.append(compute_page_metrics(pages, orders))
    expected = compute_page_metrics(read_lists("results_similar", "gid", "other"), orders)
    assert_metrics_equal(figures["product_page"], expected, max(baselines, key=itemgetter("found_by_order")))


def test_confidence_interval_covers_true_difference():
    """An order's lines succeed or fail together, so they must not count as separate samples."""
    generator = np.random.default_rng(0)
    covered_count = 0
    for _ in range(1000):
        line_counts = generator.integers(2, 12, 60).astype(float)
        better, worse = (
            MetricScores({"found": line_counts * (generator.random(60) < hit_rate)}, {"found": line_counts})
            for hit_rate in (0.5, 0.4)
        )
        gain = better.compare_with(worse, "found")
        covered_count += gain.low < 0.1 < gain.high
    assert 925 < covered_count < 970


def test_evaluate_withholds_verdict_for_few_users(capsys):
    gain = run_evaluate(capsys, write_rows("log.csv", generate_rows(user_count=12)))["gain"]["recall"]
    assert (gain["low"], gain["verdict"]) == (None, "too few to tell")


def test_evaluate_trains_on_events_and_tests_on_purchases(capsys):
    """Each user adds a rare item to the cart and later buys it. Held-out views are not relevant items."""
    rows = [(f"u{user}", "bread", 0, "purchase") for user in range(40)]
    rows += [(f"u{user}", f"rare-{user}", 0, "purchase") for user in range(40, 200)]
    for user in range(40):
        rows += [(f"u{user}", f"rare-{40 + user}", *values) for values in ((8, "cart"), (10, "purchase"))]
        rows += [(f"u{user}", "window", 10, "view"), (f"u{40 + user}", f"rare-{100 + user}", 10, "view")]
    log = pl.DataFrame(rows, ["user", "item", "time", "event"], orient="row")
    log.with_columns(time=START_TIME + pl.col("time") * SECONDS_PER_DAY).write_csv("log.csv")
    figures = run_evaluate(capsys, "log.csv", "--top-n", 2)
    assert (figures["users"], figures["pairs"]) == (40, 40)
    assert figures["recall"] == 1
    assert figures["gain"]["recall"]["verdict"] == "better"


def test_evaluate_uses_best_sellers_without_times(capsys):
    figures = run_evaluate(capsys, write_rows("log.csv", generate_rows(), UNTIMED_COLUMNS))
    assert (figures["baseline_name"], figures["buy_again"]) == ("best sellers", None)


def test_evaluate_scores_product_page_without_users(capsys):
    rows = [(order, f"{order % 20}-{side}") for order in range(600) for side in "ab"]
    pl.DataFrame(rows, ["order_id", "item"], orient="row").write_csv("log.csv")
    figures = run_evaluate(capsys, "log.csv")
    assert "recall" not in figures
    assert figures["product_page"]["found"] == 1
    assert figures["product_page"]["gain"]["found"]["verdict"] == "better"


def test_evaluate_applies_each_tables_settings(capsys):
    expected = run_evaluate(capsys, write_rows("log.csv", generate_rows()))
    flagged = run_evaluate(capsys, "log.csv", "--similarity", "lift", "--top-n", 3)
    get_config().read_string("[SaveToDB]\nsimilarity = lift\ntop-n = 3")
    configured = run_evaluate(capsys, "log.csv")
    assert configured["recall"] == flagged["recall"] != expected["recall"]
    assert configured["product_page"] == expected["product_page"] != flagged["product_page"]


def test_evaluate_maps_variants_and_reads_query_tables(capsys):
    """The same shop twice: once with files and no variants, and once in a database with two sizes of everything."""
    rows = generate_rows()
    items = sorted({row.item for row in rows})
    excluded_pairs = [(f"u{user}", "all-0") for user in range(40)]
    Path("products.csv").write_text("\n".join(["sku", *items]))
    Path("users.csv").write_text("u1\nu2")
    write_rows("pairs.csv", excluded_pairs, ["user", "item"])
    lists = ["--products", "products.csv", "--exclude-users", "users.csv", "--exclude-pairs", "pairs.csv"]
    expected = run_evaluate(capsys, write_rows("log.csv", rows), *lists)

    with closing(sqlite3.connect("shop.db")) as db:
        tables = {
            "sales (user, item, count, time, order_id)": [
                row._replace(item=row.item + "SL"[int((row.user or "u0")[1:]) % 2]) for row in rows
            ],
            "goods (sku, parent)": [(item + size, item) for item in items for size in "SL"],
            "mailed (user, item)": [(user, f"{item}S") for user, item in excluded_pairs],
        }
        for table, values in tables.items():
            db.execute(f"create table {table}")
            db.executemany(f"insert into {table} values ({', '.join('?' * len(values[0]))})", values)
        db.commit()
    with_variants = run_evaluate(
        capsys,
        *("sqlite:///shop.db", "--query", "select * from sales"),
        *("--products", "sqlite:///shop.db", "--products-query", "select * from goods"),
        *("--exclude-users", "select distinct user from sales where user in ('u1', 'u2')"),
        *("--exclude-pairs", "select * from mailed"),
    )
    assert with_variants == expected
    without_rules = run_evaluate(capsys, "log.csv")
    assert expected["users"] < without_rules["users"]
    assert expected["pairs"] < run_evaluate(capsys, "log.csv", *lists[:4])["pairs"]


def test_evaluate_ignores_row_order_and_memory(capsys, monkeypatch):
    expected = run_evaluate(capsys, write_rows("log.csv", rows := generate_rows()))
    for module in (ground_truth, splitting):
        monkeypatch.setattr(module, "get_batch_row_count", lambda _: 100)
    assert (
        run_evaluate(capsys, write_rows("log.csv", random.Random(0).sample(rows, len(rows))), "--threads", 3)
        == expected
    )


def split_log(path):
    split = splitting.TrainTestSplit.from_log(Settings(purchases=path), ".")
    return split, pl.concat(split.read_train_rows()), pl.concat(split.read_test_rows())


@pytest.mark.parametrize("columns", [UNTIMED_COLUMNS, (*UNTIMED_COLUMNS, "time")])
def test_split_separates_sides_in_any_row_order(columns):
    rows = generate_rows()
    _, train_rows, test_rows = split_log(write_rows("log.csv", rows, columns))
    _, shuffled, _ = split_log(write_rows("shuffled.csv", random.Random(0).sample(rows, len(rows)), columns))
    assert Counter(train_rows.rows()) == Counter(shuffled.rows())
    assert len(train_rows) + len(test_rows) == len(rows)
    assert 0.7 < len(train_rows) / len(rows) < 0.9
    if "time" in columns:
        times = sorted(row.time for row in rows if row.count > 0)
        assert train_rows["time"].max() < test_rows["time"].min() == times[len(times) * 4 // 5]
    else:
        assert train_rows.join(test_rows, ["user", "item"]).is_empty()


@pytest.mark.parametrize(("later", "held_out"), [(0, "random"), (1, "from 2020-09-13")])
def test_split_is_random_for_single_timestamp(later, held_out):
    rows = [row._replace(time=START_TIME + later * (index < 20)) for index, row in enumerate(generate_rows())]
    assert held_out in split_log(write_rows("log.csv", rows))[0].description


def test_evaluate_keeps_temporary_files_private(tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    modes = set()
    build_task = trials.build_task

    def record_and_build(task):
        modes.update(stat.S_IMODE(path.stat().st_mode) for path in temporary.iterdir())
        build_task(task)

    monkeypatch.setattr(trials, "build_task", record_and_build)
    dispatch_command("evaluate", write_rows("log.csv", generate_rows()))
    assert modes == {0o700}


@pytest.mark.parametrize(
    ("train", "test", "other"), [("{}.0", "{}", "4"), ("{}", "{}.0", "4"), ("{}.0", "{}.0", "x"), ("{}", "{}.0", "x")]
)
def test_evaluate_matches_float_formatted_ids(capsys, train, test, other):
    def format_pairs(id_format, pairs):
        return [(id_format.format(user), id_format.format(item)) for user, item in pairs]

    write_rows("train.csv", [*format_pairs(train, [(1, 7), (2, 7), (2, 8)]), (other, other)], UNTIMED_COLUMNS)
    write_rows("test.csv", format_pairs(test, [(1, 8)]), UNTIMED_COLUMNS)
    assert run_evaluate(capsys, "train.csv", "--test", "test.csv")["recall"] == 1


def test_evaluate_prints_only_json_and_cleans_up(tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    process = run_grms("evaluate", write_rows("log.csv", generate_rows()), "--json", env={"TMPDIR": str(temporary)})
    assert json.loads(process.stdout)["recall"] > 0
    assert sorted(os.listdir()) == ["log.csv", "temporary"]
    assert not os.listdir(temporary)


def test_evaluate_cleans_up_after_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(InputError, match=r"missing\.txt"):
        dispatch_command("evaluate", write_rows("log.csv", generate_rows()), "--only-items", "missing.txt")
    assert os.listdir() == ["log.csv"]


def test_evaluate_rejects_test_file_inside_purchases():
    write_rows("train.csv", generate_rows())
    with pytest.raises(InputError, match="among the purchases"):
        dispatch_command("evaluate", "*.csv", "--test", write_rows("test.csv", generate_rows(seed=2)))


def test_evaluate_explains_log_without_returning_users():
    rows = [(user, "a", 1, START_TIME + user) for user in range(20)]
    with pytest.raises(InputError, match=r"nothing to measure.*time-column"):
        dispatch_command("evaluate", write_rows("log.csv", rows))


def test_evaluate_matches_embedded_on_hadoop(cluster, capsys):
    embedded = run_evaluate(capsys, write_rows("log.csv", generate_rows()))
    update_config("grms", runner="hadoop", threads=1)
    assert run_evaluate(capsys, "log.csv") == embedded
    assert not get_storage(cluster).list_entries(f"{cluster}/work")
