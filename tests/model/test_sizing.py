"""Disk and memory use grow no faster than the log."""

from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest

from grms_luigi import GoodsCooccurrenceList, GoodsCooccurrenceMatrix, UserBuyGoodsList
from grms_luigi.errors import ResourceLimitError
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.part_file import read_part, write_part
from grms_luigi.model import ScoreBlock, sizing
from support.random_logs import generate_log, write_task_settings
from support.requirements import require_dependency


def write_three_item_baskets(item_count):
    items = np.random.default_rng(1).integers(item_count, size=3 * item_count)
    path = f"{item_count}.parquet"
    pl.DataFrame({"user": np.arange(len(items)) // 3, "item": items}).write_parquet(path)
    return path


def test_matrix_size_grows_linearly_and_matches_estimate(monkeypatch):
    estimated_sizes = []

    def record_estimate(workdir, required_bytes, output_name, hint):
        if output_name == "matrix":
            estimated_sizes.append(required_bytes)

    monkeypatch.setattr(sizing, "_check_free_space", record_estimate)
    stored_sizes = []
    for item_count in (200_000, 800_000):
        settings = {"purchases": write_three_item_baskets(item_count), "memory": "2G", "threads": 2}
        steps = [GoodsCooccurrenceList(**settings), GoodsCooccurrenceMatrix(**settings)]
        build_task(steps[-1])
        stored_sizes.append(sum(step.output().get_size() for step in steps))
    assert stored_sizes[1] < 1.3 * 4 * stored_sizes[0]
    assert estimated_sizes == pytest.approx(stored_sizes, rel=0.4)


def test_item_limit_raises_before_pairs_are_counted():
    with pytest.raises(ResourceLimitError, match="items need more memory"):
        build_task(GoodsCooccurrenceMatrix(purchases=write_three_item_baskets(100_000), memory="100M", threads=2))
    assert not list(Path("grms-work").glob("Goods*"))


def test_small_budget_produces_several_buckets_and_tiles(tmp_path):
    log = generate_log(1, users=60, items=50, rows=400)
    settings = write_task_settings(tmp_path, log, {"memory": "1K", "threads": 1})
    matrix_step = GoodsCooccurrenceMatrix(**settings)
    build_task(matrix_step)
    assert UserBuyGoodsList(**settings).read_metadata()["bucket_count"] > 3
    assert len(matrix_step.output().list_parts()) > 3


def test_part_releases_pages_after_each_block():
    require_dependency(psutil.LINUX, "Linux's map of a process's memory")
    scores = np.ones(1 << 20, np.uint32)
    path = Path("part").absolute()
    write_part(str(path), [ScoreBlock(0, 0, np.array([0, len(scores)]), scores, scores)] * 8)
    resident_sizes = []
    for block in read_part(str(path)):
        assert block.items.sum() == block.scores.sum()
        resident_sizes += [mapping.rss for mapping in psutil.Process().memory_maps() if mapping.path == str(path)]
    assert len(resident_sizes) == 8
    assert max(resident_sizes) < path.stat().st_size / 4
