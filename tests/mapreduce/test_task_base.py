"""The run context, the manifest and the class hierarchy that every job shares."""

import json
from pathlib import Path

import pytest

from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.run_context import cache_per_run, run_context
from grms_luigi.tasks.graph import NUMBERED_STEPS
from support import toy_jobs


@cache_per_run
def create_token(*arguments, **options):
    return object()


class IndexedJob(toy_jobs.SourceJob):
    def get_index_version(self):
        return "by size"

    def build_metadata(self):
        return {"totals": {10: 1, 9: 2}}


def test_cache_per_run_reuses_result_for_same_arguments():
    with run_context():
        token = create_token(1, size=2)
        assert create_token(1, size=2) is token
        assert create_token(1, size=3) is not token
        assert create_token(1, count=2) is not token
        assert create_token(1, 2) is not token


def test_cache_per_run_recomputes_in_next_run():
    with run_context():
        token = create_token()
    with run_context():
        assert create_token() is not token


def test_manifest_stores_metadata_beside_fixed_keys():
    job = IndexedJob()
    run_id = build_task(job)
    record = json.loads(Path(job.output().path, "_manifest.json").read_text())
    assert record.keys() == {"totals", "numbering", "seconds", "run", "read_with", "parts", "checksums", "digest"}
    manifest = job.output().read_manifest()
    assert (manifest.run_id, manifest.index_version) == (run_id, "by size")
    assert manifest.metadata == {"totals": {"10": 1, "9": 2}}


@pytest.mark.parametrize("number", range(1, 8))
def test_step_hierarchy_stays_within_four_classes(number):
    classes = [base for base in NUMBERED_STEPS[number].__mro__ if base.__module__.startswith("grms_luigi.")]
    assert len(classes) <= 4, classes
