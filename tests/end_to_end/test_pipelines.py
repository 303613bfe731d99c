"""GRMS among a user's own Luigi tasks, and in luigid."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from collections import Counter
from pathlib import Path

import luigi
import pytest
from luigi.configuration import get_config
from luigi.contrib.hdfs import HdfsTarget

from grms_luigi import SaveAll, SaveToDB
from grms_luigi.config.parameters import get_output_path
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.tasks.graph import NUMBERED_STEPS, STEPS
from support.commands import run_command, run_luigi
from support.databases import create_user, execute_sql, read_table_rows
from support.example import CHECKOUT, EXAMPLE_PATH, EXAMPLE_ROWS, read_example_lines

PIPELINE_SCRIPT = f"""
import shutil
import luigi
import grms_luigi
from mrjob.job import MRJob

class Export(luigi.Task):
    def output(self):
        return luigi.LocalTarget("exported.txt")

    def run(self):
        shutil.copy({str(EXAMPLE_PATH)!r}, self.output().path)

class SaveToDB(luigi.WrapperTask):
    def requires(self):
        yield grms_luigi.SaveToDB(purchases=Export(), table="north")
        yield grms_luigi.SaveToDB(purchases=Export(), table="south", top_n=1)

class Lengths(MRJob):
    def mapper(self, _, line):
        yield len(line.split("\\t")[1].split(",")), 1

    def reducer(self, length, users):
        yield length, sum(users)

class BasketSizes(grms_luigi.MRJobTask):
    job = Lengths
    orders = luigi.Parameter()

    def requires(self):
        return self.clone(grms_luigi.UserBuyGoodsList, purchases=self.orders)

class FailingTask(luigi.Task):
    def run(self):
        raise ValueError("their own")
"""


def run_user_pipeline(*arguments, **options):
    Path("company.py").write_text(PIPELINE_SCRIPT)
    return run_command(
        "luigi",
        "--module",
        "company",
        *arguments,
        env={"PYTHONPATH": f".{os.pathsep}{CHECKOUT}"},
        timeout=180,
        **options,
    )


@pytest.mark.parametrize("workers", [1, 2])
def test_pipeline_publishes_two_shops_despite_task_name_clash(workers):
    assert ":)" in run_user_pipeline("SaveToDB", "--local-scheduler", "--workers", workers).stderr
    assert read_table_rows(table="north") == EXAMPLE_ROWS
    assert len(read_table_rows(table="south")) == 6
    assert "Did not run any tasks" in run_user_pipeline("SaveToDB", "--local-scheduler").stderr


@pytest.mark.parametrize("number", [1, 2, 3, 4, 6, 7])
def test_step_output_opens_as_text(number):
    step = NUMBERED_STEPS[number](purchases=EXAMPLE_PATH, top_n=0)
    with pytest.raises(FileNotFoundError):
        step.output().open()
    build_task(step)
    with step.output().open() as lines:
        assert sorted(lines.read().splitlines()) == sorted(read_example_lines(number))


def test_user_job_reads_step_and_own_section():
    Path("luigi.cfg").write_text(f"[BasketSizes]\norders = {EXAMPLE_PATH}\nworkdir = theirs\n")
    run_user_pipeline("BasketSizes", "--local-scheduler")
    written = "".join(part.read_text() for part in Path("theirs").glob("BasketSizes-*/part-*"))
    sizes = Counter(line.count(",") + 1 for line in read_example_lines(1))
    assert sorted(written.splitlines()) == sorted(f"{size}\t{users}" for size, users in sizes.items())


def test_user_job_exits_non_zero_on_failure():
    Path("bad.tsv").write_text("1\ta\t1\n2\tb\t1\n2\ta\tmany\n")
    assert run_user_pipeline("BasketSizes", "--orders", "bad.tsv", "--local-scheduler", check=False).returncode == 30


class UserTarget(HdfsTarget):
    pass


@pytest.mark.parametrize("target_class", [HdfsTarget, UserTarget])
@pytest.mark.parametrize(
    ("path", "expected_url"),
    [("in/a", "hdfs:///user/shop/in/a"), ("/in/a", "hdfs:///in/a"), ("hdfs://other/a", "hdfs://other/a")],
)
def test_get_output_path_resolves_luigi_hdfs_target(monkeypatch, target_class, path, expected_url):
    monkeypatch.setenv("HADOOP_USER_NAME", "shop")
    upstream = luigi.ExternalTask()
    monkeypatch.setattr(upstream, "output", lambda: target_class(path))
    assert get_output_path(upstream) == expected_url


BARRIER_SCRIPT = """
import multiprocessing, os, sys, time
import luigi
import grms_luigi

def add_barrier(step, other):
    original_init_local = step.init_local

    def init_local(self):
        open(step.__name__, "w").close()
        open("log.tsv", "a").write("late\\t20001\\t1\\n")
        for _ in range(1200):
            if os.path.exists(other.__name__):
                return original_init_local(self)
            time.sleep(0.1)
        raise TimeoutError("it ran alone")

    step.init_local = init_local

add_barrier(grms_luigi.GoodsCooccurrenceList, grms_luigi.UserBuyGoodsVector)
add_barrier(grms_luigi.UserBuyGoodsVector, grms_luigi.GoodsCooccurrenceList)

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    task = grms_luigi.SaveToDB(purchases="log.tsv", db=os.environ["SHOP"])
    result = luigi.build([task], workers=2, local_scheduler=True, detailed_summary=True)
    sys.exit(result.status != luigi.LuigiStatusCode.SUCCESS)
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_share_one_run_across_concurrent_steps(start_method, mariadb):
    """Each step waits for the other, and appends a row to the log that this run must not see."""
    url = create_user(mariadb, password="s3cret").replace("@", ":s3cret@")
    shutil.copy(EXAMPLE_PATH, "log.tsv")
    Path("barrier.py").write_text(BARRIER_SCRIPT)
    run_command(sys.executable, "barrier.py", start_method, env={"SHOP": url}, timeout=300)
    assert read_table_rows(mariadb) == EXAMPLE_ROWS
    assert len({JobOutput(str(path)).read_manifest().run_id for path in Path("grms-work").glob("*-v*")}) == 1


def test_user_task_keeps_luigi_defaults():
    process = run_user_pipeline("FailingTask", "--local-scheduler")
    assert "Traceback" in process.stderr and "DEBUG" in process.stderr
    assert process.returncode == 0


def test_import_leaves_config_and_loads_no_heavy_library():
    script = (
        "import sys, luigi, grms_luigi;"
        f"grms_luigi.SaveAll(purchases={str(EXAMPLE_PATH)!r}).complete();"
        "heavy = {'polars', 'numpy', 'numba', 'snakebite', 'mrjob'} & set(sys.modules);"
        "print(luigi.configuration.get_config().sections(), heavy)"
    )
    process = run_command(sys.executable, "-c", script)
    assert (process.stdout, process.stderr) == ("[] set()\n", "")


def test_save_all_applies_member_section():
    def get_member_settings(**settings):
        return [(task.similarity, task.top_n) for task in SaveAll(**settings).get_members()[:2]]

    assert get_member_settings() == [("auto", 20), ("auto", 20)]
    get_config().read_string("[grms]\nsimilarity = llr\n[SaveSimilarItems]\ntop-n = 5\n")
    assert get_member_settings(top_n=9) == [("llr", 9), ("llr", 5)]


@pytest.fixture
def luigid(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([CHECKOUT / "scripts" / "scheduler", str(port)], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
        process.terminate()


def call_luigid(luigid, method, **data):
    with urllib.request.urlopen(f"{luigid}/api/{method}?data={urllib.parse.quote(json.dumps(data))}") as reply:
        return json.load(reply)["response"]


def test_luigid_shows_graph(luigid, mariadb):
    url = create_user(mariadb, password="s3cret").replace("@", ":s3cret@")
    Path("luigi.cfg").write_text(f"[grms]\npurchases = {EXAMPLE_PATH}\ndb = {url}\n")
    assert "Running locally" not in run_luigi("SaveToDB", "--scheduler-url", luigid).stderr
    graph = call_luigid(luigid, "graph")
    [check] = [name for name in graph if name.startswith("grms.CheckBeforePublishing")]
    assert graph.pop(check)["status"] == "DONE"
    names = {task["name"] for task in graph.values()}
    assert {"SaveToDB", *(name for name, step in STEPS.items() if step.number)} <= names <= {"SaveToDB", *STEPS}
    for task in graph.values():
        assert (task["status"], task["status_message"], task["progress_percentage"]) == ("DONE", "done", 100)
        assert task["deps"] and (check in task["deps"]) == (task["name"] in ("UserBuyGoodsList", "SaveToDB"))
        assert set(task["params"]) <= {"purchases", "db"}
    assert "s3cret" not in json.dumps(graph)

    execute_sql(mariadb, "drop table results")
    run_luigi("SaveToDB", "--scheduler-url", luigid)
    assert read_table_rows(mariadb) == EXAMPLE_ROWS


def start_blocked_run(luigid, directory):
    """Start a run in `directory`, and return once its first step is running and waits for the workdir's lock."""
    command = ["luigi", "--module", "grms_luigi", "SaveToDB", "--purchases", EXAMPLE_PATH, "--scheduler-url", luigid]
    process = subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True)
    assert any("Waiting for" in line for line in process.stderr)
    return process


def test_luigid_publishes_second_shop_and_rerun_after_kill(luigid):
    with Workdir("north/grms-work").lock("the test"), start_blocked_run(luigid, "north") as killed_process:
        try:
            run_luigi("SaveToDB", "--purchases", EXAMPLE_PATH, "--scheduler-url", luigid)
        finally:
            killed_process.kill()
    assert read_table_rows() == EXAMPLE_ROWS
    run_luigi("SaveToDB", "--purchases", EXAMPLE_PATH, "--scheduler-url", luigid, cwd="north")
    assert read_table_rows("sqlite:///north/grms.db") == EXAMPLE_ROWS


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [({"max_age": 1}, "The setting max-age needs"), ({"table": "other"}, "The table other has no column")],
    ids=["save", "preflight"],
)
def test_luigid_failure_message_starts_with_cause(luigid, settings, expected_message):
    execute_sql("sqlite:///grms.db", "CREATE TABLE other (x int)")
    assert not luigi.build([SaveToDB(purchases=str(EXAMPLE_PATH), **settings)], scheduler_url=luigid)
    [task_id] = call_luigid(luigid, "task_list", status="FAILED", upstream_status="")
    assert json.loads(call_luigid(luigid, "fetch_error", task_id=task_id)["error"]).startswith(expected_message)
