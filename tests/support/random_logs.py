"""Random logs and settings, and the comparison of GRMS's output with the reference."""

import random
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import pytest
from hypothesis import strategies as st

from grms_luigi import SaveAll, SaveToFile
from grms_luigi.mapreduce.build import build_task
from support.reference import MEASURES, SECONDS_PER_DAY, Event, ReferenceRecommender, Row

MEASURE_NAMES = tuple(MEASURES)  # all but the regressions
ITEM_LIST_SETTINGS = ("only_items", "exclude_items", "repeat_items")
START_TIME = 1_700_000_000


def generate_log(seed, users, items, rows, counts=(1, 1, 1, 2, 3, -1, -2, 0)):
    """Return a skewed log with ties, returns, guests, one-item users, and the user "all", who owns every item."""
    generator = random.Random(seed)
    item_ids = [f"i{number}" for number in generator.sample(range(items), items)]
    popularity = [1 / (rank + 1) for rank in range(items)]
    log = [Row("all", item, 1, order="big") for item in item_ids] + [Row("one", item_ids[-1], 1, order="small")]
    for item in generator.choices(item_ids, popularity, k=rows):
        user = generator.randrange(users)
        visit = generator.randrange(3)
        time = (7 * visit + user % 5) * SECONDS_PER_DAY
        log.append(Row(f"u{user}" if user % 11 else None, item, generator.choice(counts), time, f"o{user}-{visit}"))
    generator.shuffle(log)
    return [row._replace(time=row.time + START_TIME) for row in log]


def generate_sparse_log(seed, users, items, rows):
    return [row for row in generate_log(seed, users, items, rows) if row.user != "all"]


def generate_irregular_log():
    """Return a log with a customer over every limit, an order id of two users, and a late order."""
    generator = random.Random(5)
    log = generate_sparse_log(2, users=60, items=90, rows=500)
    for order in range(90):
        time = START_TIME + generator.randrange(-20, 18) * SECONDS_PER_DAY
        items = [order % 3, *generator.sample(range(3, 90), 4)]
        log += [Row("heavy", f"i{item}", 1, time, f"h{order}") for item in items]
    log += [Row(user, item, 1, START_TIME, "shared") for user, item in [("u1", "i1"), ("u2", "i2"), (None, "i3")]]
    return [*log, Row("late", "i5", 1, START_TIME + 70 * SECONDS_PER_DAY, "late")]


def add_browse_events(log, seed=0):
    generator = random.Random(seed)
    items = sorted({row.item for row in log} | {"never sold"})
    users = sorted({row.user for row in log if row.user} | {"only looks"})
    events = [Event(*row, "purchase") for row in log]
    for event_type in generator.choices(["view", "view", "cart", "favourite"], k=len(log)):
        user = generator.choice(users)
        item = generator.choice(items)
        events.append(Event(user, item, 1, START_TIME + generator.randrange(14 * SECONDS_PER_DAY), None, event_type))
    return events


LOGS = st.builds(generate_log, st.integers(0, 999), st.integers(2, 60), st.integers(2, 50), st.integers(0, 400))
RESOURCES = st.fixed_dictionaries({"threads": st.integers(1, 3), "memory": st.sampled_from(["1K", "64K", "1G"])})
ITEM_LISTS = st.lists(st.integers(0, 20).map("i{}".format), min_size=1, max_size=12)
SCORING_SETTINGS = {
    "top_n": st.sampled_from([0, 1, 3, 20]),
    "neighbours": st.sampled_from([0, 0, 1, 5]),
    "weight": st.sampled_from(["binary", "count", "log"]),
    "similarity": st.sampled_from(MEASURE_NAMES),
}
FILTER_SETTINGS = {
    "basket": st.just("order"),
    "min_support": st.integers(2, 3),
    "max_basket": st.integers(3, 10),
    "history": st.sampled_from([7, 14.5]),
    "half_life": st.sampled_from([1, 30]),
    "sold_within": st.sampled_from([2, 10]),
    "fill": st.just("popular"),
} | dict.fromkeys(ITEM_LIST_SETTINGS, ITEM_LISTS)
REGRESSION_SETTINGS = st.fixed_dictionaries(
    {
        "similarity": st.sampled_from(["auto", "auto", "ridge", "blend"]),
        "top_n": st.sampled_from([0, 3, 20]),
        "neighbours": st.sampled_from([0, 4]),
    },
    optional=FILTER_SETTINGS
    | {"weight": st.just("log"), "shrink": st.just(5), "repeat_items": ITEM_LISTS | st.just("all")},
)


def write_task_settings(directory, log, settings):
    """Write the log and the lists of items to `directory`, and return the settings with their paths."""
    columns = Event._fields if isinstance(log[0], Event) else Row._fields
    pl.DataFrame(log, columns, orient="row", infer_schema_length=None).write_csv(directory / "log.csv")
    defaults = {"purchases": directory / "log.csv", "workdir": directory / "work", "force": True, "similarity": "count"}
    task_settings = defaults | settings
    for name in ITEM_LIST_SETTINGS:
        if settings.get(name, "all") != "all":
            (directory / name).write_text("\n".join(settings[name]))
            task_settings[name] = directory / name
    return task_settings


def run_recommender(log, **settings):
    with TemporaryDirectory() as directory:
        build_task(SaveToFile(path=f"{directory}/out.parquet", **write_task_settings(Path(directory), log, settings)))
        return pl.read_parquet(f"{directory}/out.parquet")


def query_published_tables(log, settings, *queries):
    """Publish every table, and return the rows of each query."""
    with TemporaryDirectory() as directory:
        build_task(SaveAll(db=f"sqlite:///{directory}/shop.db", **write_task_settings(Path(directory), log, settings)))
        with closing(sqlite3.connect(f"{directory}/shop.db")) as connection:
            return [connection.execute(query).fetchall() for query in queries]


def assert_rows_equal(actual, expected):
    """Compare rows whose third value is a score."""
    assert [row[:2] + row[3:] for row in actual] == [row[:2] + row[3:] for row in expected]
    assert [row[2] for row in actual] == pytest.approx([row[2] for row in expected], rel=1e-6, abs=0)


def _group_scores(rows):
    scores_by_key = defaultdict(dict)
    for key, item, score, *_ in rows:
        scores_by_key[key][item] = score
    return scores_by_key


def assert_rows_close(actual, expected):
    """Compare rows of key, item and score. Rounding may swap two nearly equal scores, even across the cut-off."""
    actual_lists = _group_scores(actual)
    expected_lists = _group_scores(expected)
    assert list(actual_lists) == list(expected_lists)
    for key, scores in actual_lists.items():
        last_score = list(scores.values())[-1]
        tolerance = {"rel": 1e-4, "abs": 1 if isinstance(last_score, int) else 1e-7}
        assert list(scores.values()) == pytest.approx(list(expected_lists[key].values()), **tolerance)
        expected_scores = {item: expected_lists[key].get(item, last_score) for item in scores}
        assert scores == pytest.approx(expected_scores, **tolerance)


def assert_matches_reference(log, resources=None, **settings):
    actual = run_recommender(log, explain=True, **settings, **resources or {})
    expected_ranks = actual.select(pl.int_range(1, pl.len() + 1).over("uid")).to_series()
    assert actual["pos"].to_list() == expected_ranks.to_list()
    expected = ReferenceRecommender(log, **settings).compute_lists()
    assert_rows_equal(actual.drop("pos").rows(), expected)
    if actual["exp"].dtype.is_integer():
        assert actual["exp"].to_list() == [row[2] for row in expected]
    return actual
