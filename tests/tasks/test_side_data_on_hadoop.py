"""The reranker's splits and the e-mail history on Hadoop's nodes. The steps before them run embedded, to save time."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from grms_luigi import SaveToFile
from grms_luigi.mapreduce.build import build_task
from grms_luigi.model.reranking import training_lists
from grms_luigi.tasks import save_task, split_steps
from grms_luigi.tasks.goods_features import GoodsFeatures
from grms_luigi.tasks.rerankers import PersonalReranker
from support.loyal_shop import generate_log
from support.shop import write_shop
from support.storage import read_bytes


def test_splits_on_nodes_give_same_reranker(cluster, monkeypatch):
    monkeypatch.setattr(training_lists, "MAX_SPLIT_COUNT", 1)
    for step_class in (split_steps.SplitBaskets, split_steps.SplitTrainingLists):
        monkeypatch.setattr(step_class, "is_auxiliary", False)  # so that they run on nodes, as for a large log
    generate_log()[0].write_csv("log.csv")
    settings = {"purchases": "log.csv", "rerank": "on"}
    build_task(GoodsFeatures(**settings))

    stored_models = []
    for task in (PersonalReranker(runner="hadoop", **settings), PersonalReranker(workdir="local", **settings)):
        build_task(task)
        assert task.read_metadata()["is_used"]
        stored_models.append(read_bytes(task.output().list_parts()[0]))
    assert stored_models[0] == stored_models[1]


def test_recent_recommendations_are_excluded_on_nodes(cluster, monkeypatch):
    settings = write_shop(1) | {"exclude_recent_days": 7}

    def publish_week(week, name, **overrides):
        run_time = datetime(2024, 7, 1, 12, tzinfo=UTC) + timedelta(weeks=week)
        monkeypatch.setattr(save_task, "get_run_time", lambda: run_time)
        build_task(SaveToFile(path=str(Path(name).absolute()), **settings, **overrides))
        return pl.read_csv(name).sort("uid", "pos")  # lists on HDFS are sorted only within a block

    first_week = publish_week(0, "cluster.csv")
    publish_week(0, "local.csv", workdir="local")
    second_week = publish_week(1, "cluster.csv", runner="hadoop")
    assert second_week.equals(publish_week(1, "local.csv", workdir="local"))
    assert len(second_week) == len(first_week)
    assert second_week.join(first_week, ["uid", "gid"]).is_empty()
