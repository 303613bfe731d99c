"""`pinned-items`, across the tables and the commands."""

import json
import random
from datetime import datetime
from functools import partial
from pathlib import Path

import polars as pl
import pytest

import grms_luigi
from grms_luigi import DuplicateDataForResult, SaveAll
from grms_luigi.errors import GuardError, InputError
from grms_luigi.inspection.trace.step_jobs import trace_steps
from grms_luigi.mapreduce.build import build_task
from grms_luigi.runs.summary import find_latest_summary
from support.databases import execute_sql
from support.in_process import run_cli
from support.shop_rules import (
    ShopFacts,
    check_rules,
    get_item_ids,
    publish_all_tables,
    read_tables,
    write_random_shop,
)
from support.steering import insert_pins, write_pins

RULE_SETTINGS = [
    {"similarity": "auto", "top_n": 6, "per_category": 2, "exclude_pairs": "pairs.csv", "explain": True},
    {"similarity": "count", "top_n": 8, "fill": "popular", "exclude_items": "items.csv", "threads": 3, "memory": "1K"},
    {"similarity": "cosine", "top_n": 1000, "per_category": 3, "exclude_pairs": "pairs.csv"},
]
RUN_ARGUMENTS = ("run", "log.csv", "--similarity", "count", "--pinned-items", "pins.csv")


def write_random_pins(seed, shop):
    generator = random.Random(seed)
    skus = sorted(shop.products)
    sources = [None, None, *generator.sample(skus, 3), *map(shop.get_parent, generator.sample(skus, 3))]
    pins = [(generator.choice(skus), generator.choice([1, 1, 2, 3, 5, 8, 40]), source) for source in sources * 5]
    write_pins(pins)
    return pins


def write_ring_log(user_count=60):
    """Write a log in which user n bought the items n, n + 1 and n + 2, so that every list has other items."""
    lines = [f"u{user},i{(user + step) % user_count}\n" for user in range(user_count) for step in range(3)]
    Path("log.csv").write_text("".join(["user,item\n", *lines]))


def query_items(*arguments):
    output = run_cli(*arguments, "--json")
    return json.loads(output[output.index("{") :])["items"]


def read_list(user_id):
    return get_item_ids(read_tables("grms.db")["results"][user_id])


@pytest.mark.parametrize("seed", range(3))
def test_pins_match_reference_in_every_table(seed):
    settings = write_random_shop(seed) | RULE_SETTINGS[seed]
    shop = ShopFacts(settings)
    pins = write_random_pins(seed, shop)
    unpinned = publish_all_tables(**settings)
    tables = publish_all_tables(**settings, pinned_items="pins.csv")
    check_rules(tables, settings)
    for name in ("results_again", "results_category"):
        assert tables[name] == unpinned[name]
    assert tables["results"].keys() == unpinned["results"].keys()
    for name in ("results", "results_popular", "results_similar"):
        assert tables[name] != unpinned[name]
        for key, rows in tables[name].items():
            sources = {key, shop.get_parent(key)} if name == "results_similar" else {None}
            owned = {shop.get_parent(key)} | shop.traded_parents[key]
            owned |= {parent for user, parent in shop.excluded_pairs if user == key}
            list_pins = [
                (position, sku)
                for sku, position, source in pins
                if source in sources and sku in shop.allowed and shop.get_parent(sku) not in owned
            ]
            expected, pinned_skus = insert_pins(get_item_ids(unpinned[name].get(key, [])), list_pins, shop)
            assert get_item_ids(rows) == expected, (name, key)
            for sku, score, *because in rows:
                if sku in pinned_skus:  # ORDER BY exp must give it the same position
                    assert [row[1] for row in rows].count(score) == 1
                    assert not any(because)


@pytest.mark.parametrize("similarity", ["auto", "count"])
def test_commands_agree_with_pinned_tables(similarity):
    settings = write_random_shop(4) | {"similarity": similarity, "top_n": 5}
    settings |= write_pins([("new", 2), ("new-kind", 3), ("new-kind", 1, "new")])
    build_task(SaveAll(**settings))
    tables = read_tables("grms.db")
    queries = [(("recommend", user), rows) for user, rows in list(tables["results"].items())[:4]]
    queries += [(("recommend", "nobody"), tables["results_popular"][""])]
    for command, rows in queries:
        items = query_items(*command)
        assert [(item["id"], item["score"]) for item in items] == rows
        assert [reason["name"] for reason in items[1]["reasons"]] == ["being pinned"]
        assert all(sum(reason["score"] for reason in item["reasons"]) == item["score"] for item in items)
    first_item = query_items("similar", "new")[0]
    assert (first_item["id"], first_item["reason"]) == ("new-kind", "being pinned")

    summary = find_latest_summary("grms-work", DuplicateDataForResult)
    *_, trace = trace_steps(summary, last_number=None, is_keyed=True)
    expected_pairs = [(user, sku) for user in sorted(tables["results"]) for sku, _ in tables["results"][user]]
    assert sorted(((row.key, row.value[0]) for row in trace.outputs), key=lambda pair: pair[0]) == expected_pairs
    assert summary.list_statistics["exposure"]["new"] == len(tables["results"])


def test_pin_of_parent_shows_available_variant():
    write_ring_log()
    rows = [f"i{item},,1" for item in range(60)] + ["tee-s,tee,0", "tee-m,tee,1", "cap-s,cap,0", "cap-m,cap,1"]
    Path("products.csv").write_text("\n".join(["sku,parent,stock", *rows]))
    write_pins([("tee", 1), ("cap-s", 2), ("i77", 3), ("i30", 21)])
    output = run_cli(*RUN_ARGUMENTS, "--products", "products.csv")
    assert read_list("u5") == ["tee-m", "i4", "i8", "i3", "i9"]
    assert "Boosted or pinned, in the final lists (60 in all): tee-m on 60, i30 on 4, cap-s on 0." in output
    for note in ("unknown ids: i77.", "unavailable or excluded: cap-s.", "beyond top-n=20: i30."):
        assert note in output


def test_pin_window_changes_result_of_unchanged_files(monkeypatch):
    write_ring_log()
    write_pins([("i30", 1, None, "2025-11-28T00:00:00+01:00", "2025-11-30"), ("i40", 1, None, "2030-01-01")])
    for time, expected_first_item, is_published in (
        ("2025-11-27T22:59Z", "i4", True),
        ("2025-11-27T23:00Z", "i30", True),
        ("2025-11-30T23:59Z", "i30", False),
        ("2025-12-01T00:00Z", "i4", True),
    ):
        monkeypatch.setattr("grms_luigi.tasks.pin_schedule.get_run_time", partial(datetime.fromisoformat, time))
        output = run_cli(*RUN_ARGUMENTS)
        assert read_list("u5")[0] == expected_first_item
        assert ("Wrote" in output) == is_published, output


def test_pin_change_rebuilds_only_step_7():
    write_ring_log()
    write_pins([])
    run_cli(*RUN_ARGUMENTS)
    write_pins([("i30", 1)])
    run_cli(*RUN_ARGUMENTS)
    steps = find_latest_summary("grms-work", DuplicateDataForResult).steps
    assert [name for name, step in steps.items() if not step.is_reused] == ["DuplicateDataForResult"]


def test_guards_accept_new_pins_and_reject_truncated_log():
    write_ring_log()
    write_pins([])
    run_cli(*RUN_ARGUMENTS, "--top-n", 1)
    write_pins([("i30", 1)])
    run_cli(*RUN_ARGUMENTS, "--top-n", 1)  # 60 recommended items fall to a few
    assert read_list("u5") == ["i30"]
    write_ring_log(user_count=35)
    write_pins([("i30", 1), ("i31", 1)])
    with pytest.raises(GuardError, match="The log has 105 rows"):
        run_cli(*RUN_ARGUMENTS, "--top-n", 1)


def test_pins_come_from_query():
    write_ring_log()
    rows = "('i30', 2, '9999-12-31'), ('i40', 1, '2001-01-01')"
    execute_sql("sqlite:///grms.db", "create table pins(sku, pos, ends_at)", f"insert into pins values {rows}")
    run_cli(*RUN_ARGUMENTS[:-1], "SELECT * FROM pins")
    assert read_list("u5")[:2] == ["i4", "i30"]


def test_pins_reject_misformatted_id():
    write_ring_log()
    write_pins([("i30", 1), ("I31", 2)])
    with pytest.raises(InputError, match=r"pinned-items has ids .* 'I31' for 'i31'"):
        run_cli(*RUN_ARGUMENTS)


def test_recommend_applies_pins_to_frame():
    frame = pl.DataFrame({"user": [1, 1, 2, 2, 3], "item": [10, 20, 10, 30, 40]})
    lists = grms_luigi.recommend(frame, **write_pins([(40, 1)]))
    assert lists.select("uid", "gid", "pos").rows() == [(1, 40, 1), (1, 30, 2), (2, 40, 1), (2, 20, 2)]


def test_evaluate_ignores_pins():
    write_random_shop(5)
    arguments = ("evaluate", "log.csv", "--top-n", 2, "--similarity", "count", "--json")
    write_pins([("p0", 1), ("gone", 2)])
    assert run_cli(*arguments, "--pinned-items", "pins.csv") == run_cli(*arguments)
