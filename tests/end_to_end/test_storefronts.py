"""The recipe in docs/website.md for two storefronts that share one model."""

import re
from pathlib import Path

from grms_luigi import DuplicateDataForResult
from grms_luigi.inspection.selection import select_runs
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing import table_destination
from grms_luigi.runs.retention import RETAINED_RUN_COUNT
from grms_luigi.runs.summary import find_latest_summary, read_summaries_of_run
from grms_luigi.tasks.graph import STEPS
from support.commands import run_grms
from support.databases import execute_sql
from support.example import CHECKOUT
from support.in_process import dispatch_command, read_status
from support.shop import write_shop

PAGE = (CHECKOUT / "docs" / "website.md").read_text()
FIRST_COMMAND, SECOND_COMMAND = (line.split() for line in re.findall(r"^grms (run .*)", PAGE, re.M))
MODEL_STEP_NAMES = [name for name, step in STEPS.items() if step.number in (1, 2, 3, 4)]


def write_stock(first_index):
    """Stock 30 items from `first_index` on. Return those that may be recommended."""
    item_ids = [f"i{index:03}" for index in range(first_index, first_index + 30)]
    Path("stock-de.txt").write_text("\n".join(item_ids))
    Path("hidden-de.txt").write_text(item_ids[0])
    return set(item_ids[1:])


def read_latest_summaries(**overrides):
    summary = find_latest_summary(select_runs(overrides), DuplicateDataForResult)
    return read_summaries_of_run(Workdir("grms-work"), summary.run_id)


def test_storefronts_share_model_without_blocking_or_pruning(postgres, monkeypatch):
    write_shop(seed=1)
    Path("log.csv").rename("orders.csv")
    write_stock(first_index=0)
    commit_tables = table_destination._commit_tables

    def run_second_before_commit(tables):  # the first run holds its locks and its lease
        run_grms(*SECOND_COMMAND, "--db", postgres, timeout=600)
        commit_tables(tables)

    with monkeypatch.context() as patch:
        patch.setattr(table_destination, "_commit_tables", run_second_before_commit)
        dispatch_command(*FIRST_COMMAND, "--db", postgres)
    for index in range(1, RETAINED_RUN_COUNT + 2):
        steps = [step for summary in read_latest_summaries(table="de") for step in summary.steps.items()]
        model_states = {(name, step.is_reused) for name, step in steps if name in MODEL_STEP_NAMES}
        assert model_states == {(name, True) for name in MODEL_STEP_NAMES}
        allowed_ids = write_stock(first_index=index)
        dispatch_command(*SECOND_COMMAND, "--db", postgres)

    assert all(summary.has_all_outputs() for summary in read_latest_summaries(table="results"))
    assert {item_id for (item_id,) in execute_sql(postgres, "SELECT gid FROM de")} == allowed_ids
    assert execute_sql(postgres, "SELECT COUNT(DISTINCT gid) FROM results") == [(40,)]
    assert read_status("--db", postgres)["ok"]
