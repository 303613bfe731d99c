"""Behaviour specific to Hadoop. `test_runners.py` has the contract that it shares with the embedded runner."""

import io
import os
import pickle
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import luigi
import numpy as np
import pytest

from grms_luigi import UserBuyGoodsList
from grms_luigi.errors import JobError, SettingError
from grms_luigi.mapreduce.block import encode_block
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.hadoop import runner
from grms_luigi.mapreduce.hadoop.node import encode_key, read_records
from grms_luigi.mapreduce.hadoop.submission import detach_from_worker, write_job_files
from support import toy_jobs
from support.commands import run_command
from support.example import CHECKOUT
from support.hadoop import update_config
from support.storage import read_bytes, write_bytes

DRIVER_SCRIPT = """
import logging, sys
from grms_luigi.mapreduce.build import build_task
from support.toy_jobs import SleepJob

logging.getLogger("grms").setLevel(logging.DEBUG)
logging.getLogger("grms").addHandler(logging.StreamHandler())
build_task(SleepJob(runner="hadoop", seconds=int(sys.argv[1])))
"""


def run_on_hadoop(job_class, **settings):
    job = job_class(runner="hadoop", **settings)
    build_task(job)
    return job


def get_yarn_state(application):
    return re.search(r"\tState : (\w+)", run_command("yarn", "application", "-status", application).stdout)[1]


@contextmanager
def start_driver(seconds):
    """Yield a driver process whose job has started, and the job's application id."""
    with subprocess.Popen(
        [sys.executable, "-uc", DRIVER_SCRIPT, str(seconds)],
        env=os.environ | {"PYTHONPATH": str(CHECKOUT / "tests")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        application = next(match[1] for line in process.stdout if (match := re.search(r"application (appl\w+)", line)))
        next(line for line in process.stdout if "map 0%" in line)
        yield process, application


@pytest.mark.parametrize("reducer_count", [1, 3, 31, 4096, 50_000])
def test_encode_key_routes_each_key_to_own_reducer(reducer_count):
    def compute_partition(data):  # HashPartitioner on a BytesWritable
        hash_code = 1
        for byte in memoryview(data).cast("b"):
            hash_code = 31 * hash_code + byte
        return hash_code % reducer_count

    assert [compute_partition(encode_key(key, reducer_count)) for key in range(reducer_count)] == list(
        range(reducer_count)
    )


def test_job_pickle_omits_password_and_user_task(tmp_path):
    class Export(luigi.Task):
        token = luigi.Parameter()

        def output(self):
            return luigi.LocalTarget("sales.tsv")

    job = UserBuyGoodsList(purchases=Export(token="hunter2"), db="mysql://shop:hunter2@localhost/shop")
    pickled = write_job_files(job, detach_from_worker(job), tmp_path)[-1].read_bytes()
    assert b"hunter2" not in pickled and b"Export" not in pickled
    assert pickle.loads(pickled).settings == job.settings


def test_runner_rejects_local_workdir(cluster):
    with pytest.raises(SettingError, match="set it to hdfs://"):
        run_on_hadoop(toy_jobs.SleepJob, workdir="work")


@pytest.mark.parametrize(
    "name",
    [
        "mapreduce.job.reduces",
        "mapred.reduce.tasks",
        "mapreduce.job.partitioner.class",
        "mapreduce.map.failures.maxpercent",
        "mapred.max.reduce.failures.percent",
        "mapreduce.map.skip.maxrecords",
        "mapreduce.input.linerecordreader.line.maxlength",
        "mapreduce.input.fileinputformat.inputdir",
        "mapred.input.format.class",
        "mapred.combiner.class",
        "stream.non.zero.exit.is.failure",
    ],
)
def test_runner_rejects_reserved_property(cluster, name):
    update_config("hadoop", jobconfs=f"mapreduce.job.priority = HIGH\n{name} = 4")
    with pytest.raises(SettingError, match=f"Remove {name} from jobconfs"):
        run_on_hadoop(toy_jobs.SleepJob)


def test_node_rejects_unplanned_reducer_count(cluster):
    with pytest.raises(JobError, match="gave OverriddenReducerCountJob 2 reducers instead of 1"):
        run_on_hadoop(toy_jobs.OverriddenReducerCountJob)


def test_read_records_rejects_misrouted_key():
    block = b"".join(encode_block(toy_jobs.NumberBlock(np.arange(3))))
    records = b"".join(struct.pack(">i4si", 4, encode_key(key, 3), len(block)) + block for key in (1, 2))
    blocks = read_records(io.BytesIO(records), {encode_key(1, 3)})
    assert next(blocks)[1].values.tolist() == [0, 1, 2]
    with pytest.raises(JobError, match="another reducer's key"):
        next(blocks)


def test_runner_retries_transient_error_and_killed_attempt(cluster):
    assert [block.payload for block in run_on_hadoop(toy_jobs.FailingTwiceJob).read_blocks()] == [None, 2]


def test_runner_uses_uber_job_for_small_input(cluster):
    build_task(toy_jobs.SourceJob())
    job = run_on_hadoop(toy_jobs.CheapReducerJob)
    assert [(block.payload[0], *block.values) for block in job.read_blocks()] == [
        (key, sum(range(key, 200_000, 4))) for key in (0, 2, 3)
    ]
    assert job.output().read_manifest().counters["TOTAL_LAUNCHED_UBERTASKS"] == 2


def test_runner_runs_small_auxiliary_job_locally(cluster):
    build_task(toy_jobs.SourceJob())
    update_config("hadoop", command="no-jvm-may-start")
    assert len(run_on_hadoop(toy_jobs.AuxiliaryJob).read_blocks()) == 3


def test_runner_keeps_silent_task_alive_and_reports_progress(cluster):
    timeout = "mapreduce.task.timeout = 10000\nmapreduce.task.timeout.check-interval-ms = 500"
    timeout += "\nmapreduce.job.ubertask.enable = false"
    update_config("hadoop", pool="nightly", scheduler="fair", jobconfs=f"{timeout}\nmapreduce.map.maxattempts = 1")
    job = toy_jobs.SleepJob(runner="hadoop", seconds=14, memory="2G")
    links = []
    statuses = []
    job.set_tracking_url = links.append
    job.set_status_message = statuses.append
    job.set_progress_percentage = lambda _: None
    job.run()

    properties = job.read_blocks()[0].payload
    assert properties["mapreduce_job_queuename"] == "nightly"
    assert properties["mapreduce_task_timeout"] == "10000"
    assert properties["mapreduce_job_name"] == "GRMS SleepJob"
    assert int(properties["mapreduce_map_memory_mb"]) > 3000
    assert [link.split("/")[-2] for link in links] == [properties["mapreduce_job_id"].replace("job", "application")]
    assert statuses[-2:] == ["map 100%", "done"]


def test_runner_reports_yarn_rejection(cluster):
    update_config("hadoop", pool="no-such-queue")
    with pytest.raises(JobError, match="unknown queue: no-such-queue"):
        run_on_hadoop(toy_jobs.SleepJob)


def test_node_rejects_other_polars_version(cluster, monkeypatch):
    monkeypatch.setattr(runner, "version", lambda _: "1.0.0")
    with pytest.raises(JobError, match=r"it has polars [\d.]+, and the driver has 1\.0\.0\. Under \[hadoop\]"):
        run_on_hadoop(toy_jobs.SleepJob)


def test_node_names_missing_library(cluster):
    update_config("hadoop", python_executable=f"{sys.executable} -S")
    with pytest.raises(JobError, match="cannot run the job: No module named 'polars'"):
        run_on_hadoop(toy_jobs.SleepJob)


@pytest.mark.parametrize(
    "send_signal", [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGTERM)]
)
def test_tracker_kills_application_on_signal(cluster, send_signal):
    with start_driver(120) as (process, application):
        send_signal(process.pid)
        process.communicate()
    assert process.returncode and get_yarn_state(application) == "KILLED"


def test_tracker_kills_application_if_client_logs_at_warn(cluster):
    config_directory = shutil.copytree(os.environ["HADOOP_CONF_DIR"], Path("conf").absolute())
    log_config = config_directory / "log4j.properties"
    log_config.write_text(log_config.read_text().replace("rootLogger=INFO", "rootLogger=WARN"))
    tag = cluster.rpartition("/")[2]
    update_config("hadoop", jobconfs=f"mapreduce.job.tags={tag}")
    environment = os.environ | {"PYTHONPATH": f"{CHECKOUT}:{CHECKOUT}/tests", "HADOOP_CONF_DIR": str(config_directory)}
    command = [sys.executable, "-c", DRIVER_SCRIPT, "60"]
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        match = None
        while not match and process.poll() is None:
            match = re.search(r"application_\w+", run_command("yarn", "application", "-list", "-appTags", tag).stdout)
        os.killpg(process.pid, signal.SIGINT)
    assert get_yarn_state(match[0]) == "KILLED"


def test_tracker_reports_killed_application(cluster):
    with start_driver(120) as (process, application):
        run_command("yarn", "application", "-kill", application)
        assert "JobError: SleepJob failed on Hadoop" in process.communicate()[0]
    assert not toy_jobs.SleepJob(runner="hadoop").complete()


def test_orphaned_job_leaves_next_run_intact(cluster):
    with start_driver(3) as (process, orphan):
        os.killpg(process.pid, signal.SIGKILL)
    assert not toy_jobs.SleepJob(runner="hadoop").complete()
    job = run_on_hadoop(toy_jobs.SleepJob)
    while get_yarn_state(orphan) == "RUNNING":
        time.sleep(1)
    [block] = job.read_blocks()
    assert job.complete() and block.payload["mapreduce_job_id"] != orphan.replace("application", "job")


def test_node_compiles_kernel_once_with_packed_environment(cluster):
    assert run_on_hadoop(toy_jobs.KernelJob, workdir=f"{cluster}/a").read_blocks()[0].payload["prefix"] == sys.prefix
    archive = f"{cluster}/packed, once/python.tar.gz"
    run_command(CHECKOUT / "scripts" / "pack-env", archive)
    update_config("hadoop", environment=archive)
    second = run_on_hadoop(toy_jobs.KernelJob, workdir=f"{cluster}/b").read_blocks()[0].payload
    assert not second["compiled"]
    assert Path(second["polars"]).is_relative_to(second["prefix"]) and second["prefix"] != sys.prefix


@pytest.mark.filterwarnings("ignore::luigi.parameter.UnconsumedParameterWarning")
def test_node_script_runs_plain_luigi_job(cluster):
    update_config("hadoop", python_executable=sys.executable)
    write_bytes(f"{cluster}/lines", b"a\nb\na\n")
    build_task(toy_jobs.PlainLuigiJob(cluster))
    assert read_bytes(f"{cluster}/counts/part-00000") == b"a\t2\nb\t1\n"
