"""`grms audience`, and products by name."""

import csv
import io
import json
import random
from contextlib import redirect_stdout
from pathlib import Path

import polars as pl
import pytest

from grms_luigi import model
from grms_luigi.errors import InputError, SettingError
from support.in_process import dispatch_command, isolate_directory, run_cli

RUN_ARGUMENTS = ("run", "log.csv", "--products", "products.csv", "--rerank", "off")
PRODUCTS = """\
sku,name,parent,category,brand
t1,Green tea,,Tea,Leaf
t2,Black tea,,Tea,Leaf
t3,Tea strainer,,Tea,Leaf
c1-s,Café mug small,c1,Coffee,Bean
c1-l,Café mug large,c1,Coffee,Bean
c2,Dark roast,,Coffee,Bean
c3,t1,,Coffee,Bean
by-name,Green tea tin,,,
by-category,Oolong,,Tea,
by-brand,Moka pot,,,Bean
blank,,,,
"""
ITEMS_BY_GROUP = {"tea": ["t1", "t2", "t3"], "coffee": ["c1-s", "c1-l", "c2", "c3"]}


def write_shop(seed=0):
    """Write a log in which each user buys two items of one group, and return its users and items."""
    generator = random.Random(seed)
    pairs = [
        (f"{group}{index}", item)
        for group, items in ITEMS_BY_GROUP.items()
        for index in range(20)
        for item in generator.sample(items, 2)
    ]
    lines = [f"{user},{item},2024-03-{generator.randint(1, 28):02}\n" for user, item in pairs]
    Path("log.csv").write_text("".join(["user,item,time\n", *lines]))
    Path("products.csv").write_text(PRODUCTS, "utf-8")
    return pairs


def read_output(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        dispatch_command(*arguments)
    return output.getvalue()


def read_audience(*arguments, user_count=99):
    lines = read_output("audience", *arguments, "--user-count", user_count).splitlines()
    return [line.split("\t") for line in lines]


@pytest.fixture(scope="module")
def shop_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    with pytest.MonkeyPatch.context() as monkeypatch:
        isolate_directory(directory, monkeypatch)
        write_shop()
        run_cli(*RUN_ARGUMENTS)
    return directory


@pytest.fixture
def finished_run(shop_directory, monkeypatch):
    monkeypatch.chdir(shop_directory)


@pytest.mark.usefixtures("finished_run")
@pytest.mark.parametrize(
    ("item", "group"),
    [("t2", "tea"), ("c2", "coffee"), ("by-name", "tea"), ("by-category", "tea"), ("by-brand", "coffee")],
)
def test_audience_prefers_buyers_of_related_items(item, group):
    rows = read_audience(item, user_count=4)
    assert [user.rstrip("0123456789") for user, _ in rows] == [group] * 4


@pytest.mark.usefixtures("finished_run")
def test_audience_ranks_every_user_for_product_without_attributes():
    rows = read_audience("blank")
    assert rows == sorted(rows, key=lambda row: (-float(row[1]), row[0]))
    assert sum(float(score) for _, score in rows) == pytest.approx(40)
    assert read_audience("blank", user_count=3) == rows[:3]


@pytest.mark.parametrize("seed", range(2))
def test_audience_omits_exactly_owners_and_excluded_users(seed):
    pairs = write_shop(seed)
    generator = random.Random(seed)
    user_ids = sorted({user for user, _ in pairs})
    excluded = generator.sample(user_ids, 9)
    Path("users.txt").write_text(f"{excluded[0]}\n")
    Path("pairs.csv").write_text(f"user,item\n{excluded[1]},c1-l\n{excluded[8]},t2\n")
    run_cli(*RUN_ARGUMENTS, "--exclude-users", "users.txt", "--exclude-pairs", "pairs.csv", "--control-fraction", 0.2)
    Path("users.txt").write_text("\n".join([excluded[0], *excluded[2:5], excluded[5].upper()]))
    Path("more.txt").write_text("\n".join(excluded[6:8]))
    owners = {user for user, item in pairs if item in ("t1", "c1-s", "c1-l")}
    control_users = pl.Series(user_ids).filter(model.is_in_control(pl.Series(user_ids), 0.2))
    expected_users = set(user_ids).difference(owners, excluded[:8], control_users)
    assert expected_users
    assert {user for user, _ in read_audience("t1", "c1-s", "--exclude-users", "more.txt")} == expected_users


def test_audience_is_independent_of_row_order_and_buckets():
    write_shop()
    run_cli(*RUN_ARGUMENTS, "--threads", 1)
    expected_rows = read_audience("t2", "by-brand", user_count=7)
    header, *lines = Path("log.csv").read_text().splitlines(keepends=True)
    Path("log.csv").write_text("".join([header, *reversed(lines)]))
    run_cli(*RUN_ARGUMENTS, "--threads", 5)
    assert read_audience("t2", "by-brand", user_count=7) == expected_rows


def test_audience_puts_browsing_user_first():
    lines = [f"u{index},i{index % 3},purchase,2024-03-{index + 1:02}\n" for index in range(12)]
    Path("log.csv").write_text("".join(["user,item,event,time\n", *lines, "u1,i0,view,2024-03-11\n"]))
    run_cli("run", "log.csv")
    assert read_audience("i0")[0][0] == "u1"


def test_audience_escapes_formula_in_csv_of_log_without_times():
    Path("log.csv").write_text("user,item\n=1+1,a\nbob,a\nbob,b\ncy,c\ncy,a\n")
    run_cli("run", "log.csv")
    run_cli("audience", "b", "--user-count", 5, "--output", "out/audience.csv")
    rows = list(csv.DictReader(Path("out/audience.csv").read_text().splitlines()))
    assert sorted(row["uid"] for row in rows) == ["'=1+1", "cy"]


@pytest.mark.usefixtures("finished_run")
@pytest.mark.parametrize("name", ["audience.tsv", "audience.parquet"])
def test_audience_writes_printed_rows_to_file(name, tmp_path):
    path = tmp_path / name
    run_cli("audience", "t2", "--user-count", 5, "--output", path)
    frame = pl.read_csv(path, separator="\t", has_header=False) if path.suffix == ".tsv" else pl.read_parquet(path)
    assert frame.rows() == [(user, pytest.approx(float(score))) for user, score in read_audience("t2", user_count=5)]


@pytest.mark.usefixtures("finished_run")
@pytest.mark.parametrize(
    ("arguments", "error_class", "message"),
    [
        (("t1", "absent"), InputError, "knows no item absent"),
        (("tea",), InputError, "'tea' matches 4 products. Name one by its id:\n  by-name\t'Green tea tin'\n  t1"),
        (("t1", "--user-count", 0), SettingError, "user-count=0 is invalid"),
        (("t1", "--output", "log.csv"), SettingError, "the input log.csv"),
        (("t1", "--output", "audience.xlsx"), SettingError, "must end in"),
    ],
)
def test_audience_rejects_invalid_arguments(arguments, error_class, message):
    with pytest.raises(error_class, match=message):
        run_cli("audience", "--user-count", 5, *arguments)


@pytest.mark.usefixtures("finished_run")
@pytest.mark.parametrize(
    ("text", "item_id"), [("t1", "t1"), (" green  TEA", "t1"), ("roast", "c2"), ("large cafe mug", "c1-l")]
)
def test_commands_resolve_name(text, item_id):
    assert json.loads(read_output("similar", text, "--json"))["cart"] == [item_id]
    assert read_audience(text) == read_audience(item_id)


@pytest.mark.usefixtures("finished_run")
def test_audience_takes_variants_of_one_product_as_one_match():
    assert read_audience("mug") == read_audience("c1")
