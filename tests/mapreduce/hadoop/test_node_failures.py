"""Several nodes, one of which fails. These tests need exclusive use of `scripts/cluster start --nodes 3`."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from grms_luigi.mapreduce.build import build_task
from support import toy_jobs
from support.commands import run_command, run_grms
from support.example import CHECKOUT
from support.requirements import require_dependency
from support.step_outputs import read_manifests
from support.storage import read_bytes, write_bytes

CLUSTER_SCRIPT = CHECKOUT / "scripts" / "cluster"


@pytest.fixture(autouse=True)
def require_three_nodes(cluster):
    require_dependency(os.environ.get("GRMS_TEST_NODES") == "3", "scripts/cluster start --nodes 3")


def find_task_node():
    """Return the number of a node that runs a task and no application master, or None."""
    data = Path(os.environ["HADOOP_HOME"]).parent / "data-3"
    for node, directory in enumerate([data, data / "node-2", data / "node-3"], 1):
        files = directory.glob("nm-local-dir/nmPrivate/*/*/*.pid")
        with suppress(FileNotFoundError):  # a container has just ended
            running = [file.stem for file in files if psutil.pid_exists(int(file.read_text() or -1))]
            if running and not any(container.endswith("_000001") for container in running):
                return node
    return None


def test_speculative_attempt_replaces_straggler_without_duplicates():
    job = toy_jobs.StragglerJob(runner="hadoop")
    build_task(job)
    attempts = dict(block.payload for block in job.read_blocks())
    assert len(job.read_blocks()) == len(attempts) == 3
    assert attempts[2] == 1


def test_run_matches_embedded_runner_after_node_failure(cluster):
    generator = random.Random(3)
    rows = (f"{user}\t{item}\t1\n" for user in range(3000) for item in generator.sample(range(300), 8))
    log = f"{cluster}/log.tsv"
    write_bytes(log, "".join(rows).encode())
    run_grms("run", log, "--workdir", "local", "--output", "embedded.tsv")

    output = f"{cluster}/lists.tsv"
    arguments = ["run", log, "--runner", "hadoop", "--threads", 3, "--output", output]
    try:
        with ThreadPoolExecutor() as pool:
            run = pool.submit(run_grms, *arguments, timeout=900)
            while not (node := find_task_node()):
                assert not run.done(), run.result()
                time.sleep(0.05)
            run_command(CLUSTER_SCRIPT, "kill", node)
            run.result()
        lists = read_bytes(output)
    finally:
        run_command(CLUSTER_SCRIPT, "start")

    assert sorted(lists.splitlines()) == sorted(Path("embedded.tsv").read_bytes().splitlines())
    counters = read_manifests(cluster)["UserBuyGoodsList"]["counters"]
    assert any(
        counters.get(f"{outcome} {phase} tasks") for outcome in ("Killed", "Failed") for phase in ("map", "reduce")
    )
