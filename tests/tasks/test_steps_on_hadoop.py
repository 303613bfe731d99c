"""The seven steps on Hadoop and HDFS. Each step is a job of several JVMs, so each test covers several behaviours."""

import gzip
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from compression import zstd
from pathlib import Path

import luigi
import polars as pl
import pytest
from luigi.contrib.hdfs import HdfsTarget

from grms_luigi import DuplicateDataForResult, SaveToDB, UserBuyGoodsList, UserBuyGoodsVector
from grms_luigi.errors import JobError, StorageError
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.storage import get_storage
from grms_luigi.tasks.graph import STEPS
from grms_luigi.tasks.list_output import read_result_set
from support.commands import run_command, run_grms, run_luigi
from support.databases import create_user, execute_sql, read_table_rows
from support.example import CHECKOUT, EXAMPLE_PATH, EXAMPLE_ROWS, read_example_lines
from support.hadoop import update_config
from support.step_outputs import list_files_recursively, read_manifests
from support.storage import read_bytes, write_bytes

SHOP_DIRECTORY = CHECKOUT / "data" / "shop"
FOODS = "全脂牛奶 新鲜鸡蛋 东北大米 矿泉水 有机西红柿 原味酸奶 全麦面包 花生油 绿茶饮料 速冻水饺"
PASSWORD = "hunter2-of-the-shop"
SPECIAL_IDS = ['say "hi"', "a,b", "c:d", "it's", "商品甲", "007", "7", "back\\slash", "AB", "ab"]
BASKET_SIZES_MODULE = """
import luigi
import grms_luigi
from mrjob.job import MRJob

class BasketSizesJob(MRJob):
    def mapper(self, _, line):
        yield len(line.split("\\t")[1].split(",")), 1

    def reducer(self, size, counts):
        yield size, sum(counts)

class BasketSizes(grms_luigi.MRJobTask):
    job = BasketSizesJob
    orders = luigi.Parameter()

    def requires(self):
        return self.clone(grms_luigi.UserBuyGoodsList, purchases=self.orders)
"""


def write_log_in_every_format(directory):
    generator = random.Random(5)
    items = SPECIAL_IDS + [f"{size}{food}" for size in ("大包", "小袋", "进口") for food in FOODS.split()]
    orders = [(f"o{index}", f"用户 {generator.choice(SPECIAL_IDS)} {generator.randrange(6)}") for index in range(400)]
    rows = [(*order, item, generator.choice([1, 1, 2, -1])) for order in orders for item in generator.sample(items, 4)]
    slices = pl.DataFrame(rows, ["order_id", "user_id", "sku", "quantity"], orient="row").iter_slices(200)
    directory.mkdir()
    (directory / "plain, [1].csv").write_text(next(slices).write_csv(), "utf-8-sig")
    (directory / "商店.csv").write_text(next(slices).write_csv(separator=";"), "gbk")
    (directory / "wide.txt").write_text(next(slices).write_csv(separator="\t", line_terminator="\r\n"), "utf-16")
    (directory / "small.csv.gz").write_bytes(gzip.compress(next(slices).write_csv().encode()))
    (directory / "small.csv.zst").write_bytes(zstd.compress(next(slices).write_csv(separator="|").encode()))
    next(slices).write_parquet(directory / "table.parquet")
    next(slices).write_ndjson(directory / "lines.jsonl")
    next(slices).write_excel(directory / "book.xlsx")


def build_and_read_rows(step):
    build_task(step)
    return pl.concat(read_result_set(step).read_frames()).sort(pl.all()).rows()


def corrupt_replica(path):
    """Overwrite some bytes of the file's first block on the DataNode's disk, which the NameNode does not notice."""
    from grms_luigi.storage.hdfs.namenode import call_namenode

    first_block = call_namenode(path, "getBlockLocations", offset=0, length=1).response.locations.blocks[0]
    [replica_path] = Path(os.environ["HADOOP_HOME"]).parent.glob(f"data/**/blk_{first_block.b.blockId}")
    with replica_path.open("r+b") as file:
        file.seek(200)
        file.write(b"bad")


def test_hadoop_runner_fills_mariadb_like_embedded_runner(cluster, mariadb, tmp_path):
    write_log_in_every_format(tmp_path / "log")
    Path("excluded.txt").write_text("商品甲\n")
    flags = ["--purchases", "log", "--similarity", "cosine", "--neighbours", 10, "--basket", "order"]
    flags += ["--exclude-items", "excluded.txt", "--explain", "--top-n", 5, "--threads", 2]
    update_config("grms", db=create_user(mariadb, password=PASSWORD).replace("@", f":{PASSWORD}@"))
    job_file_properties = f"""
        mapreduce.task.files.preserve.filepattern = .*
        yarn.app.mapreduce.am.staging-dir = {cluster}/staging
        mapreduce.jobhistory.intermediate-done-dir = /tmp/hadoop-yarn/staging/history/done_intermediate
    """
    update_config("hadoop", jobconfs=job_file_properties)

    process = run_luigi("SaveToDB", *flags, "--runner", "hadoop")
    run_grms("run", *flags, "--workdir", "local", "--table", "embedded")

    rows = execute_sql(mariadb, "SELECT * FROM results ORDER BY uid, pos")
    assert rows == execute_sql(mariadb, "SELECT * FROM embedded ORDER BY uid, pos")
    assert {row[1] for row in rows} >= set(SPECIAL_IDS) - {"商品甲"}
    manifests = read_manifests(cluster)
    for name in ("UserBuyGoodsList", "GoodsCooccurrenceList", "MakeSumForMultiplication", "DuplicateDataForResult"):
        assert manifests[name]["counters"]["Launched reduce tasks"] >= 2

    paths = list(list_files_recursively(cluster))
    assert {"job-instance.pickle", "job.xml"} <= {path.rpartition("/")[2] for path in paths}
    assert [path for path in paths if PASSWORD.encode() in read_bytes(path)] == []
    assert PASSWORD not in process.stderr + process.stdout


def test_hadoop_runner_builds_every_list_like_embedded_runner(cluster, bucket, monkeypatch):
    for step_class in STEPS.values():
        monkeypatch.setattr(step_class, "is_auxiliary", False)  # so that all run on Hadoop, as for a large log
    purchases = f"{bucket}/orders.csv"
    write_bytes(purchases, (SHOP_DIRECTORY / "orders.csv").read_bytes())
    Path("staff.txt").write_text("1001\n")
    settings = {"purchases": purchases, "products": str(SHOP_DIRECTORY / "products.csv"), "exclude_users": "staff.txt"}
    settings |= {"explain": True, "per_category": 3}

    list_classes = [step_class for step_class in STEPS.values() if hasattr(step_class, "table_spec")]
    assert len(list_classes) == 5
    for step_class in list_classes:
        step = step_class(runner="hadoop", **settings)
        rows = build_and_read_rows(step)
        assert rows, step_class
        assert rows == build_and_read_rows(step_class(workdir="local", **settings)), step_class
        assert step.output().read_manifest().counters["Launched map tasks"]
    assert "counters" in read_manifests(cluster)["GoodsForecast"]


def test_killed_hadoop_run_resumes_under_either_runner(cluster):
    purchases = f"{cluster}/in put/a,b.txt"
    output_path = f"{cluster}/lists.tsv"
    write_bytes(purchases, EXAMPLE_PATH.read_bytes())
    arguments = ["run", purchases, "--output", output_path, "--runner", "hadoop"]
    with subprocess.Popen([Path(sys.executable).with_name("grms"), *arguments], start_new_session=True) as driver:
        while "UserBuyGoodsList" not in read_manifests(cluster):
            assert driver.poll() is None
            time.sleep(0.5)
        time.sleep(3)  # into the next job
        os.killpg(driver.pid, signal.SIGKILL)
    manifests_at_kill = read_manifests(cluster)

    run_luigi("MakeSumForMultiplication", "--purchases", purchases)
    run_grms(*arguments)

    manifests = read_manifests(cluster)
    assert manifests_at_kill.items() <= manifests.items()
    hadoop_steps = {name for name, manifest in manifests.items() if "counters" in manifest}
    assert hadoop_steps == {"UserBuyGoodsList", "DuplicateDataForResult"}
    rows = [line.split("\t") for line in read_bytes(output_path).decode().splitlines()]
    assert sorted((user, item, int(score)) for user, item, score in rows) == sorted(EXAMPLE_ROWS)


def test_hadoop_runner_reports_malformed_row_like_embedded_runner(cluster):
    Path("log.csv").write_text("user,item,count\n" + "a,b,1\n" * 3000 + "a,b,many\n")
    hadoop_process = run_grms("run", "log.csv", "--runner", "hadoop", check=False)
    embedded_process = run_grms("run", "log.csv", "--workdir", "local", check=False)
    assert hadoop_process.returncode == 1
    assert "3002" in hadoop_process.stderr.replace(",", "")
    assert hadoop_process.stderr == embedded_process.stderr


def test_rerun_rebuilds_replaced_or_corrupt_hdfs_part(cluster):
    step = DuplicateDataForResult(purchases=EXAMPLE_PATH)
    build_task(step)
    part_path = step.output().list_parts()[0]
    content = bytearray(read_bytes(part_path))
    content[-70] ^= 1
    get_storage(part_path).remove(part_path)
    write_bytes(part_path, bytes(content))
    assert not step.complete()
    build_task(step)

    corrupt_replica(step.output().list_parts()[0])
    with pytest.raises((StorageError, OSError), match="checksum"):
        build_task(SaveToDB(purchases=EXAMPLE_PATH))
    build_task(SaveToDB(purchases=EXAMPLE_PATH))
    assert read_table_rows() == EXAMPLE_ROWS


def test_corrupt_part_is_discarded_when_node_reads_it(cluster):
    vector_step = UserBuyGoodsVector(purchases=EXAMPLE_PATH, runner="hadoop", threads=1)
    basket_step = UserBuyGoodsList(purchases=EXAMPLE_PATH)
    build_task(vector_step.clone(runner="embedded"))
    vector_step.output().remove()
    corrupt_replica(basket_step.output().list_parts()[0])
    with pytest.raises(JobError, match=r"(?i)checksum|BlockMissing|could not obtain block"):
        build_task(vector_step)
    assert not basket_step.complete()


def test_user_job_on_hadoop_reads_step_lines(cluster):
    build_task(UserBuyGoodsList(purchases=EXAMPLE_PATH))
    Path("company.py").write_text(BASKET_SIZES_MODULE)
    flags = ["--orders", EXAMPLE_PATH, "--runner", "hadoop", "--threads", 1, "--local-scheduler"]
    environment = {"PYTHONPATH": f".{os.pathsep}{CHECKOUT}"}
    run_command("luigi", "--module", "company", "BasketSizes", *flags, env=environment, timeout=180)
    [output_path] = [entry.path for entry in Workdir(f"{cluster}/work").list_outputs() if "BasketSizes" in entry.name]
    with JobOutput(output_path).open() as lines:
        user_counts_by_size = dict(map(int, line.split()) for line in lines)
    assert user_counts_by_size == Counter(line.count(",") + 1 for line in read_example_lines(1))


def test_purchases_task_may_output_relative_hdfs_target(cluster, request):
    class RelativeTarget(HdfsTarget):
        pass

    class ExportedLog(luigi.ExternalTask):
        def output(self):
            return RelativeTarget(f"{cluster.rpartition('/')[2]}/log.txt")

    task = SaveToDB(purchases=ExportedLog())
    log_path = task.settings.purchases
    request.addfinalizer(lambda: get_storage(log_path).remove(log_path.rpartition("/")[0]))
    write_bytes(log_path, EXAMPLE_PATH.read_bytes())
    build_task(task)
    assert read_table_rows() == EXAMPLE_ROWS


def test_step_1_joins_and_reconciles_on_hadoop(cluster):
    Path("shop").mkdir()
    Path("shop/orders.csv").write_text("order_id,customer_id\n1,a\n2,a\n3,b\n")
    Path("shop/lines-1.csv").write_text("order_id,sku,quantity\n1,x,1\n1,y,1\n2,y,-1\n3,x,1\n")
    Path("shop/lines-2.csv").write_text("order_id,sku,quantity\n1,x,1\n1,y,1\n3,z,1\n")
    task = UserBuyGoodsList(purchases="shop", runner="hadoop")
    build_task(task)
    with task.output().open() as lines:
        assert sorted(line.split() for line in lines) == [["a", "x"], ["b", "x,z"]]
