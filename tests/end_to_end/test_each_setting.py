"""Whichever setting changes, a workdir that earlier runs have used gives the same result as an empty one."""

import random
import shutil
from pathlib import Path

import luigi
import polars as pl
import pytest

from grms_luigi import SaveAll, model
from grms_luigi.config.fields import SettingEffect
from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.run_context import run_context
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.list_output import read_result_set
from support.databases import execute_sql

HEADER = "customer_id,sku,quantity,ordered_at,order_id,status,title,who,what,many,when,lot,phase,kk,label"
PRODUCTS_FILE = {"products": "products.csv"}
STOCK_COLUMN = PRODUCTS_FILE | {"product_stock_column": "parity"}
NAMES_AS_IDS = PRODUCTS_FILE | {"item_column": "title", "product_id_column": "name", "product_option_column": "fit"}
PURCHASES_QUERY = {"purchases": "sqlite:///shop.db", "query": "select * from sales"}
PRODUCTS_QUERY = {"products": "sqlite:///shop.db", "products_query": "select * from goods"}

# The setting, its new value, and the other settings without which it would change nothing.
CHANGES = {
    "encoding": ("cp1251", {"purchases": "western.csv", "encoding": "cp1252"}),
    "purchases": ("half.csv", {}),
    "query": ("select * from sales where quantity = 1", PURCHASES_QUERY),
    "user_column": ("who", {}),
    "item_column": ("what", {}),
    "count_column": ("many", {}),
    "time_column": ("when", {}),
    "order_column": ("lot", {}),
    "name_column": ("label", {}),
    "price_column": ("many", {}),
    "brand_column": ("phase", {}),
    "status_column": ("phase", {}),
    "cancelled_column": ("many", {}),
    "event_column": ("none", {}),
    "statuses": ("cancelled=purchase", {}),
    "events": ("view=purchase", {"event_column": "kk"}),
    "where": ("quantity = 1", {}),
    "guests": ("u1,u2", {}),
    "layout": ("baskets", {"purchases": "pairs.txt", "layout": "rows"}),
    "quoting": ("none", {"purchases": "quoted.csv"}),
    "unlike_files": (True, {"purchases": "unlike"}),
    "date_order": ("month-first", {"purchases": "dates.csv", "date_order": "day-first"}),
    "max_bad_rows": (0, {"purchases": "bad.csv", "max_bad_rows": 1}),
    "top_n": (2, {}),
    "per_category": (1, PRODUCTS_FILE),
    "rerank": ("on", {}),
    "fill": ("popular", {"similarity": "count", "min_support": 9}),
    "explain": (True, {}),
    "control_fraction": (0.5, {}),
    "similarity": ("jaccard", {}),
    "alpha": (1.5, {"similarity": "walk"}),
    "beta": (1.5, {"similarity": "walk"}),
    "gamma": (1.5, {"similarity": "walk"}),
    "shrink": (1, {"similarity": "ridge"}),
    "neighbours": (2, {}),
    "min_support": (5, {}),
    "basket": ("order", {"similarity": "count"}),
    "weight": ("count", {"similarity": "count"}),
    "half_life": (9, {"similarity": "count"}),
    "max_basket": (7, {}),
    "history": (90, {}),
    "exclude_users": ("users.txt", {}),
    "products": ("products.csv", {}),
    "products_query": ("select * from goods where sku <> 'é3'", PRODUCTS_QUERY),
    "product_id_column": ("successor", PRODUCTS_FILE),
    "product_name_column": ("none", NAMES_AS_IDS),
    "product_option_column": ("none", NAMES_AS_IDS),
    "product_parent_column": ("category", PRODUCTS_FILE),
    "product_variants_column": ("members", PRODUCTS_FILE),
    "product_category_column": ("parity", PRODUCTS_FILE),
    "product_price_column": ("parity", PRODUCTS_FILE),
    "product_brand_column": ("parity", PRODUCTS_FILE),
    "product_stock_column": ("parity", PRODUCTS_FILE),
    "product_available_column": ("parity", PRODUCTS_FILE),
    "product_status_column": ("parity", PRODUCTS_FILE),
    "product_discontinued_column": ("parity", PRODUCTS_FILE),
    "product_boost_column": ("parity", PRODUCTS_FILE),
    "product_backorders_column": ("third", STOCK_COLUMN),
    "product_tracker_column": ("third", STOCK_COLUMN),
    "product_codes": ("parity:0=yes", STOCK_COLUMN),
    "keep_fees": (True, {}),
    "sold_within": (3, {}),
    "only_items": ("items.txt", {}),
    "exclude_items": ("items.txt", {}),
    "repeat_items": ("items.txt", {}),
    "exclude_pairs": ("pairs.csv", {}),
    "pinned_items": ("pins.csv", {}),
}


def write_csv(path, rows, header=HEADER):
    lines = [",".join(map(str, row)) for row in rows]
    if header:
        lines.insert(0, header)
    Path(path).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def write_inputs():
    generator = random.Random(2)
    rows = []
    for order in range(120):
        user = generator.randrange(30)
        dates = [f"2026-{generator.randint(1, 9):02}-{generator.randint(1, 9):02}" for _ in range(2)]
        for item in generator.sample(range(16), 3):
            default_columns = [f"u{user}", f"é{item}", generator.randint(1, 2), dates[0], f"o{order}"]
            default_columns += [
                generator.choice(["completed"] * 9 + ["cancelled"]),
                f"Thing {item}" if item else "Postage",
            ]
            other_columns = [f"u{order % 25}", f"é{item * 7 % 11}", generator.randint(0, 2), dates[1], f"o{order // 2}"]
            other_columns += [
                generator.choice(["completed", "cancelled"]),
                generator.choice(["purchase", "view"]),
                f"Lamp {item}",
            ]
            rows.append([*default_columns, *other_columns])

    write_csv("log.csv", rows)
    Path("western.csv").write_text(Path("log.csv").read_text("utf-8"), "cp1252")
    write_csv("half.csv", rows[:180])
    write_csv("bad.csv", [*rows, ["u1", "é1", "many", *rows[0][3:]]])
    write_csv("dates.csv", [[*row[:3], "/".join(reversed(row[3].split("-"))), *row[4:]] for row in rows])
    write_csv("pairs.txt", [row[:2] for row in rows], "")
    Path("unlike").mkdir()
    for day in range(4):
        write_csv(f"unlike/{day}.csv", rows[day::4])
    write_csv("unlike/4.csv", [row[:2] for row in rows[:90]], "customer_id,sku")
    goods = [(f"é{item}", f"Thing {item}", f"shelf {item % 3}") for item in range(1, 15)]
    products = [
        (
            *row,
            f"é{item + 1}",
            item % 2,
            int(item % 3 == 0),
            "Default Title" if item % 4 else "S",
            "sku=é2" * (item == 1),
        )
        for item, row in enumerate(goods, 1)
    ]
    write_csv("products.csv", products, "sku,name,category,successor,parity,third,fit,members")
    write_csv("quoted.csv", [[f'"{user}"', *cells] for user, *cells in rows])
    write_csv("users.txt", [["u1"], ["u2"]], "")
    write_csv("pins.csv", [["é1", 1, ""], ["é2", 1, "é3"]], "item,position,source_item")
    write_csv("items.txt", [["é1"], ["é2"], ["é3"]], "")
    write_csv("pairs.csv", [[f"u{user}", f"é{item}"] for user in range(30) for item in (1, 2)], "user,item")
    for table, columns, values in (
        ("sales", HEADER.split(",")[:6], rows),
        ("goods", ["sku", "name", "category"], goods),
    ):
        tuples = ", ".join(str(tuple(row[: len(columns)])) for row in values)
        execute_sql(
            "sqlite:///shop.db", f"create table {table}({', '.join(columns)})", f"insert into {table} values {tuples}"
        )


class AllLists(luigi.WrapperTask):
    settings = luigi.DictParameter()

    def requires(self):
        return SaveAll(**self.settings).requires()


def compute_outcome(settings):
    """Return every table's rows and the known prices and brands, or the message of the input error."""
    task = AllLists({"purchases": "log.csv", "threads": 1} | settings)
    try:
        with run_context():
            build_task(task)
            steps = luigi.task.flatten(task.requires())
            return [*map(read_rows, steps), read_attributes(steps[0].get_step(GoodsCatalogue))]
    except InputError as error:
        return str(error)


def read_attributes(step):
    attributes = model.build_item_attributes(step.read_catalogue(), step.read_reference_tables())
    return [row for row in attributes.select("price", "brand").rows() if any(row)]


def read_rows(step):
    frames = list(read_result_set(step).read_frames())
    return pl.concat(frames).rows() if frames else []


def test_changes_cover_every_setting_with_result_effect():
    expected_names = Settings.get_names(SettingEffect.READING, SettingEffect.FILTER, SettingEffect.RANKING)
    assert CHANGES.keys() == set(expected_names)


@pytest.fixture(scope="module")
def baseline_runs():
    """Return a cache of the directory and the outcome of a run, by its baseline settings."""
    return {}


@pytest.mark.parametrize("name", CHANGES)
def test_used_workdir_matches_empty_workdir(name, baseline_runs, tmp_path_factory, monkeypatch):
    value, baseline = CHANGES[name]
    if str(baseline) not in baseline_runs:
        directory = tmp_path_factory.mktemp("baseline")
        monkeypatch.chdir(directory)
        write_inputs()
        baseline_runs[str(baseline)] = directory, compute_outcome(baseline)
    directory, baseline_outcome = baseline_runs[str(baseline)]
    monkeypatch.chdir(shutil.copytree(directory, tmp_path_factory.mktemp("changed"), dirs_exist_ok=True))
    expected_outcome = compute_outcome(baseline | {name: value, "workdir": "empty"})
    assert expected_outcome != baseline_outcome, "the change must affect the result"
    assert isinstance(expected_outcome, list) or name == "max_bad_rows", expected_outcome
    assert compute_outcome(baseline | {name: value}) == expected_outcome
