import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest
from luigi.configuration import get_config

from grms_luigi import recommend
from grms_luigi.errors import InputError, SettingError
from support.example import EXAMPLE_PATH, EXAMPLE_ROWS
from support.learnable_logs import START_TIME
from support.reference import SECONDS_PER_DAY, ReferenceRecommender

ROWS = [line.split() for line in EXAMPLE_PATH.read_text().splitlines()]
COLUMNS = {"user": [row[0] for row in ROWS], "item": [row[1] for row in ROWS]}
for_each_frame_class = pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])


def extract_rows(frame, names=("uid", "gid", "exp")):
    return list(zip(*(frame[name].to_list() for name in names), strict=True))


@for_each_frame_class
def test_recommend_returns_example_without_side_effects(frame_class, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lists = recommend(frame_class(COLUMNS))
    assert type(lists) is frame_class
    assert list(lists.columns) == ["uid", "gid", "exp", "pos"]
    assert sorted(extract_rows(lists)) == sorted(EXAMPLE_ROWS)
    assert capfd.readouterr() == ("", "")
    assert not os.listdir()


@pytest.mark.parametrize("dtype", ["int64", "uint16", "float64", "Int64", "category", "object", "string"])
def test_recommend_keeps_pandas_id_types(dtype):
    frame = pd.DataFrame(COLUMNS, index=[5] * len(ROWS)).astype(int).astype(dtype)
    lists = recommend(frame)
    assert list(lists.dtypes[:2]) == list(frame.dtypes)
    assert len(lists.merge(frame.drop_duplicates("user"), left_on="uid", right_on="user")) == len(EXAMPLE_ROWS)


@pytest.mark.parametrize(
    "dtype", [pl.Int32, pl.Float64, pl.Categorical, pl.Enum(sorted({*COLUMNS["user"], *COLUMNS["item"]}))]
)
def test_recommend_keeps_polars_id_types(dtype):
    frame = pl.DataFrame(COLUMNS).cast(dtype)
    assert len(recommend(frame).join(frame, left_on="gid", right_on="item", how="semi")) == len(EXAMPLE_ROWS)


@for_each_frame_class
def test_recommend_keeps_id_text_and_digits(frame_class):
    large_id = 2**62
    frame = frame_class(
        {"user": ["1.0", "2.0", "2.0", None, " 3"], "item": [large_id + 1, large_id + 1, large_id + 2, 5, 7]}
    )
    lists = recommend(frame, explain=True, fill="popular", top_n=1)
    assert extract_rows(lists) == [("1.0", large_id + 2, 1), ("2.0", 7, 0), (" 3", large_id + 1, 0)]
    assert lists["because"][0] == large_id + 1
    assert pd.isna(lists["because"][1])


@for_each_frame_class
def test_recommend_applies_settings_and_columns(frame_class):
    rows = [
        (user, item, 1 + index % 3, START_TIME + index * SECONDS_PER_DAY) for index, (user, item, *_) in enumerate(ROWS)
    ]
    users, items, counts, times = map(list, zip(*rows, strict=True))
    dates = [datetime.fromtimestamp(time, UTC) for time in times]
    frame = frame_class(
        {"notes": [[1]] * len(rows), "SKU": items, "who": users, "Quantity": counts, "Order Date": dates}
    )
    settings = {"similarity": "cosine", "half_life": 4, "weight": "count", "top_n": 2}
    expected = [
        (user, item, pytest.approx(score))
        for user, item, score, _ in ReferenceRecommender(rows, **settings).compute_lists()
    ]
    assert extract_rows(recommend(frame, user_column="who", **settings)) == expected


@for_each_frame_class
def test_recommend_applies_events_statuses_and_where(frame_class):
    columns = {
        "email": ["A@x", "a@x", "b@x", "b@x", "b@x", "b@x"],
        "sku": ["x", "y", "x", "y", "y", "y"],
        "what": ["buy", "buy", "buy", "view", "buy", "buy"],
        "status": ["paid", "paid", "paid", None, "cancelled", "paid"],
        "price": [1, 1, 1, 1, 1, 0],
    }
    assert extract_rows(recommend(frame_class(columns), where="price > 0", similarity="count")) == [("b@x", "y", 1)]


def test_recommend_reads_numbered_columns_by_position():
    assert sorted(extract_rows(recommend(pd.DataFrame(ROWS)))) == sorted(EXAMPLE_ROWS)


@for_each_frame_class
def test_recommend_returns_empty_frame_without_candidates(frame_class):
    assert recommend(frame_class({"user": [1], "item": [2]}), explain=True).shape == (0, 5)


@pytest.mark.parametrize(
    ("frame", "settings", "error_class", "message"),
    [
        (pl.DataFrame(COLUMNS), {"topn": 3}, SettingError, "no setting named topn"),
        (pl.DataFrame(COLUMNS), {"top_n": -1}, SettingError, "top-n='-1' is invalid"),
        (pl.DataFrame(COLUMNS), {"db": "sqlite:///x.db"}, SettingError, "db does not apply"),
        (pl.DataFrame(COLUMNS), {"half_life": 3}, InputError, "the frame has no time column"),
        (pl.DataFrame({"a": [1], "b": [2]}), {}, InputError, "the frame has no user or item column"),
        (pd.DataFrame({"user": [1], "item": [2], "count": ["many"]}), {}, InputError, "the frame, row 1"),
        (pd.DataFrame({"user": [], "item": []}), {}, InputError, "no purchases in the frame"),
        (
            pd.DataFrame([[1, 2, 3]], columns=["user", "item", "item"]),
            {},
            InputError,
            "more than one column named 'item'",
        ),
        (COLUMNS, {}, InputError, "not a dict"),
    ],
)
def test_recommend_rejects_invalid_arguments(frame, settings, error_class, message):
    with pytest.raises(error_class, match=message):
        recommend(frame, **settings)


def test_recommend_ignores_configured_input_and_database():
    get_config().read_string("[grms]\npurchases = gone.csv\nquery = select 1\ndb = ${NOT_SET}\ntop-n = 1")
    assert set(recommend(pl.DataFrame(COLUMNS))["pos"]) == {1}


def test_recommend_isolates_threads():
    frames = [pl.DataFrame(COLUMNS), pl.DataFrame({"user": [1], "item": [2], "count": [-1]})] * 2
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(recommend, frame) for frame in frames]
    assert [type(future.exception()) for future in futures] == [type(None), InputError] * 2
    assert sorted(extract_rows(futures[2].result())) == sorted(EXAMPLE_ROWS)


def test_import_avoids_heavy_libraries():
    script = """
import sys
sys.modules["pyarrow"] = None
import grms_luigi
assert not {"polars", "numpy", "numba"} & sys.modules.keys()
import pandas
print(grms_luigi.recommend(pandas.DataFrame({"user": list("aab"), "item": list("xyx")})).values.tolist())
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("[['b', 'y', 1, 1]]\n", "")
