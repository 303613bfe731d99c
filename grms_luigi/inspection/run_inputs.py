"""Finds the log and the reference tables of a finished run, by the digests that it recorded."""

import os
from contextlib import suppress

import polars as pl

from grms_luigi import ingestion
from grms_luigi.errors import GrmsError
from grms_luigi.mapreduce.inputs import compute_digest, snapshot_inputs
from grms_luigi.runs.summary import RunSummary
from grms_luigi.storage import get_storage
from grms_luigi.tasks.snapshots import SnapshotPurchases
from grms_luigi.tasks.step import create_step
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList
from grms_luigi.tasks.table_sources import read_excluded_users


def find_log_path(summary: RunSummary) -> str | None:
    """Return a path that has the log as the run read it, or None if the log has changed or is missing."""
    return next((path for path in _list_log_paths(summary) if is_same_log(path, summary)), None)


def is_same_log(path: str, summary: RunSummary) -> bool:
    with suppress(GrmsError):
        return snapshot_inputs(path).digest == UserBuyGoodsList.read_stored_metadata(summary)["input_digest"]
    return False


def _list_log_paths(summary: RunSummary) -> list[str]:
    """Return the paths at which the run's log may still be."""
    if summary.settings.query:  # the summary names the first snapshot with these rows, which may have been pruned
        prefix = f"{SnapshotPurchases.__name__}-"
        outputs = summary.workdir.list_outputs()
        return [f"{output.path}/{ingestion.SNAPSHOT_NAME}" for output in outputs if output.name.startswith(prefix)]
    paths = [str(summary.settings.purchases)]
    if get_storage(summary.input_paths[0]).is_local:  # an absolute path, for a command in another directory
        paths.append(os.path.commonpath(summary.input_paths))
    return list(dict.fromkeys(paths))


def find_reference_table(summary: RunSummary, name: str) -> pl.DataFrame | None:
    """Return the table that the run read for the setting `name`, or None if no copy of it is left."""
    settings = summary.settings
    digest = summary.input_digests.get(name)
    if name == "exclude_users":  # never stored, so only its source has it
        user_ids = read_excluded_users(settings)
        is_unchanged = compute_digest(user_ids) == digest if user_ids else digest is None
        return pl.DataFrame({"user": user_ids}, {"user": pl.String}) if is_unchanged else None
    # Without `query`, reading the product table does not wait for a snapshot of the purchases.
    step = create_step(UserBuyGoodsList, settings, db=settings.db, query=None, workdir=summary.workdir.path)
    return step.get_reference_requirement()["reference_tables"].find_table(name, digest)
