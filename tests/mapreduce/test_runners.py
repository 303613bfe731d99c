"""The contract of `BlockJob`, on the embedded runner and on Hadoop."""

import numpy as np
import pytest

from grms_luigi.errors import InputError, JobError
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.part_file import read_part
from grms_luigi.storage import get_storage
from support import toy_jobs
from support.hadoop import update_config
from support.storage import SPECIAL_CHARACTERS_NAME

ADVERSE_PROPERTIES = """
    mapreduce.output.fileoutputformat.compress = true
    mapreduce.job.maps = 50
    mapreduce.map.maxattempts = 1
"""


@pytest.fixture(params=["embedded", "embedded on hdfs", "hadoop"])
def settings(request, tmp_path):
    directory = tmp_path
    if request.param != "embedded":
        directory = request.getfixturevalue("cluster")
        update_config("hadoop", jobconfs=ADVERSE_PROPERTIES)
    return {"runner": request.param.split()[0], "workdir": f"{directory}/{SPECIAL_CHARACTERS_NAME}"}


def test_runner_routes_blocks_by_key_with_side_data_and_settings(settings):
    job = toy_jobs.RemainderSumJob(threads=7, **settings)
    build_task(job)

    source = job.requires()
    assert len(source.output().list_parts()) == 2
    assert sorted(block.values[0] for block in source.read_blocks()) == list(range(0, 200_000, 10_000))
    assert len(job.read_blocks()) == 3
    for key in (0, 2, 3):
        [block] = read_part(f"{job.output().path}/part-{key:05}")
        assert block.payload == [key, 21, 20, 7]
        assert block.values.tolist() == [sum(range(key, 200_000, 4)) + (1_000_000 if key == 0 else 0)]
        assert block.words["word"].to_list() == sorted(toy_jobs.WORDS)
    if settings["runner"] == "hadoop":
        assert job.output().read_manifest().counters["Launched map tasks"] == 3


@pytest.mark.parametrize("job_class", [toy_jobs.NoInputJob, toy_jobs.NoOutputJob, toy_jobs.SkippedJob])
def test_runner_completes_empty_job(settings, job_class):
    job = job_class(**settings)
    build_task(job)
    assert job.complete()
    assert job.read_blocks() == []


def test_runner_shuffles_large_blocks(settings):
    job = toy_jobs.LargeBlockJob(memory="1G", **settings)
    build_task(job)
    [block] = job.read_blocks()
    assert np.array_equal(block.values, 3 * np.arange(20_000_000))


def test_runner_raises_mapper_input_error_and_cleans_up(settings):
    with pytest.raises(InputError) as raised:
        build_task(toy_jobs.InputErrorJob(**settings))
    assert str(raised.value) == "Line 7 of 商品.csv is malformed."
    entries = get_storage(settings["workdir"]).list_entries(settings["workdir"])
    assert [entry.name for entry in entries if not entry.name.startswith((".grms-lock", "grms-runs"))] == []


def test_runner_raises_mapper_python_error(settings):
    job = toy_jobs.KeyErrorJob(**settings)
    with pytest.raises((KeyError, JobError), match="'no such key'"):
        build_task(job)
    assert not job.complete()
