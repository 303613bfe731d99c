"""What earlier releases stored can be read, published over, rolled back, pruned and erased."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from luigi.configuration import get_config

from grms_luigi.databases.sql import compute_stable_hash
from grms_luigi.errors import GuardError, JobError
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.file_destination import FileMetadata
from grms_luigi.publishing.marker import Marker, TableNames
from grms_luigi.publishing.table_statistics import extract_comparable_settings
from grms_luigi.runs.summary import read_run_summaries, serialize_settings
from support.databases import execute_sql, read_sorted_rows
from support.example import CHECKOUT
from support.in_process import read_status, run_cli
from support.shop import write_shop

FIXTURES = CHECKOUT / "tests" / "fixtures"
FORMAT1_TABLES = ("results", "results_similar", "results_popular")
TABLES = {"format1": FORMAT1_TABLES, "format2": (*FORMAT1_TABLES, "results_again", "results_category")}
DUMPS = ["format1/sqlite", "format1/mariadb", "format2/sqlite", "format2/mariadb", "format2/postgres"]
SQLITE_DUMPS = ["format1/sqlite", "format2/sqlite"]
FORMAT2_FILE_METADATA = FIXTURES / "format2" / "grms-published" / "8c8b0b58eaac361d90f16c42c1a09bb5.json"


@pytest.fixture(params=DUMPS)
def stored_release(request):
    """Restore a release's database, summaries and leases, and return the release and the database's URL."""
    release, backend = request.param.split("/")
    url = request.getfixturevalue(backend)
    execute_sql(url, *(FIXTURES / f"{request.param}.sql").read_text().split(";\n")[:-1])
    shutil.copy(FIXTURES / release / "log.csv", ".")
    Path("grms-work/grms-runs").mkdir(parents=True)
    for path in (FIXTURES / release / "grms-runs").iterdir():  # backdated, so that they precede any new run
        backdated_path = Path("grms-work/grms-runs", path.name.replace("2027", "2020", 1))
        backdated_path.write_text(path.read_text().replace('"2027', '"2020'))
    return release, url


def read_tables(release, url, suffix=""):
    return [read_sorted_rows(url, table + suffix) for table in TABLES[release]]


def list_product_arguments(release):
    return ["--products", FIXTURES / release / "products.csv"] if release == "format2" else []


def create_stored_outputs(release):
    """Create a directory that holds the user u001 under each task name of `release`, and return their paths."""
    names = {
        step.output_name for summary in read_run_summaries(Workdir("grms-work")) for step in summary.steps.values()
    }
    names.add(f"SnapshotPurchases-v1-{'0' * 32}")
    if release == "format2":
        names.update(name for name in (FIXTURES / release / "workdir.txt").read_text().split() if "-v" in name)
    directories = [Path("grms-work", name) for name in names]
    for directory in directories:
        directory.mkdir()
        (directory / "part-00000").write_text("u001")
    assert len(directories) > 10
    return directories


def test_status_opens_stored_markers_and_summaries(stored_release):
    release, url = stored_release
    report = read_status("--db", url)
    assert report["ok"]
    assert sorted(report["last_run"]["to"]) == sorted(TABLES[release])
    row_counts = [len(rows) for rows in read_tables(release, url)]
    assert [(entry["state"], entry["rows"]) for entry in report["live"]] == [("live", count) for count in row_counts]
    assert {summary.settings.top_n for summary in read_run_summaries(Workdir("grms-work"))} == {2}


@pytest.mark.parametrize("stored_release", SQLITE_DUMPS, indirect=True)
def test_recommend_rejects_outputs_of_earlier_format(stored_release):
    with pytest.raises(JobError, match="another release"):
        run_cli("recommend", "u001")


def test_rollback_restores_stored_backups(stored_release):
    release, url = stored_release
    backups = read_tables(release, url, "_grms_previous")
    run_cli("rollback", "--all", "--db", url)
    assert read_tables(release, url) == backups


@pytest.mark.parametrize("is_tuned", [False, True])
def test_run_publishes_over_stored_tables_and_rolls_back(stored_release, is_tuned):
    release, url = stored_release
    if is_tuned:
        get_config().read_string((FIXTURES / release / "tuned.cfg").read_text())
    stored_tables = read_tables(release, url)
    run_cli("run", "log.csv", "--all", "--db", url, "--top-n", 3, *list_product_arguments(release))
    summary = next(summary for summary in read_run_summaries(Workdir("grms-work")) if summary.task_name == "SaveToDB")
    assert (summary.settings.similarity != "auto") == is_tuned
    assert all(new != stored for new, stored in zip(read_tables(release, url), stored_tables, strict=True))
    assert read_tables(release, url, "_grms_previous") == stored_tables
    assert read_status("--db", url)["ok"]
    output = run_cli("rollback", "--all", "--db", url)
    assert ("Left results_again as it is: it has no earlier version." in output) == (release == "format1")
    assert read_tables(release, url) == stored_tables


@pytest.mark.parametrize("stored_release", ["format1/sqlite", "format1/mariadb"], indirect=True)
def test_guards_compare_with_format1_tables(stored_release):
    _, url = stored_release
    write_shop(1, users=3)
    with pytest.raises(GuardError, match="covers 3 users, under half of the 14"):
        run_cli("run", "log.csv", "--db", url)
    write_shop(1, user="C{}")
    with pytest.raises(GuardError, match="changed their format"):
        run_cli("run", "log.csv", "--db", url)


@pytest.mark.parametrize("stored_release", ["format2/sqlite"], indirect=True)
def test_guards_compare_with_format2_table_and_file(stored_release):
    release, url = stored_release
    shutil.copy(FIXTURES / release / "lists.csv", ".")
    output_path = os.path.realpath("lists.csv")
    metadata_path = Path("grms-work/grms-published", f"{compute_stable_hash(output_path)}.json")
    metadata_path.parent.mkdir()
    metadata_path.write_text(FORMAT2_FILE_METADATA.read_text().replace("/srv/shop/lists.csv", output_path))
    arguments = ["run", "log.csv", "--top-n", 2, *list_product_arguments(release)]
    write_shop(1, users=14, items=16, orders=20)
    for flags in (["--db", url], ["--output", "lists.csv"]):
        with pytest.raises(GuardError, match="The log has 60 rows, under half of the 180"):
            run_cli(*arguments, *flags)
    shutil.copy(FIXTURES / release / "log.csv", ".")
    assert "Wrote 28 rows" in run_cli(*arguments, "--output", "lists.csv")


@pytest.mark.parametrize("stored_release", SQLITE_DUMPS, indirect=True)
def test_clean_prunes_outputs_under_released_task_names(stored_release):
    directories = create_stored_outputs(stored_release[0])
    other_output = Path("grms-work", f"WordCount-v1-{'0' * 32}")
    other_output.mkdir()
    run_cli("clean")
    assert [directory for directory in directories if directory.exists()] == []
    assert other_output.exists()


@pytest.mark.parametrize("stored_release", SQLITE_DUMPS, indirect=True)
def test_exclude_users_erases_released_outputs_and_tables(stored_release):
    release, url = stored_release
    create_stored_outputs(release)
    Path("excluded.txt").write_text("u001\n")
    assert "u001" in repr(read_tables(release, url))
    run_cli("run", "log.csv", "--db", url, "--exclude-users", "excluded.txt", *list_product_arguments(release))
    paths = [path for path in Path("grms-work").rglob("*") if path.is_file()]
    assert [path for path in paths if b"u001" in path.read_bytes()] == []
    assert "u001" not in repr(read_tables(release, url) + read_tables(release, url, "_grms_previous"))


@pytest.mark.parametrize("stored_release", ["format2/sqlite"], indirect=True)
def test_marker_serializes_to_stored_text(stored_release):
    release, url = stored_release
    for table in TABLES[release]:
        [(state,)] = execute_sql(url, f"SELECT state FROM {table}_grms_marker")
        assert json.dumps(Marker.from_json(json.loads(state)).to_json()) == state


def test_file_metadata_serializes_to_stored_text():
    text = FORMAT2_FILE_METADATA.read_text()
    metadata = FileMetadata.from_json(json.loads(text))
    assert json.dumps(metadata.to_json(), indent=2) + "\n" == text
    assert compute_stable_hash(metadata.path) == FORMAT2_FILE_METADATA.stem
    assert "figures" not in replace(metadata, statistics=None).to_json()


def test_run_summary_serializes_to_stored_record():
    summaries = list(read_run_summaries(Workdir(str(FIXTURES / "format2"))))
    assert len(summaries) == 12
    for summary in summaries:
        assert summary.to_json() == json.loads(Path(summary.path).read_text())


@pytest.mark.parametrize("release", TABLES)
def test_settings_keep_every_stored_key(release):
    summary = next(read_run_summaries(Workdir(str(FIXTURES / release))))
    assert summary.stored_settings.items() <= serialize_settings(summary.settings).items()


def test_provenance_keeps_stored_setting_keys():
    stored_settings = json.loads(FORMAT2_FILE_METADATA.read_text())["figures"]["settings"]
    summaries = read_run_summaries(Workdir(str(FIXTURES / "format2")))
    settings = next(summary.settings for summary in summaries if summary.task_name == "SaveToFile")
    assert stored_settings.items() <= extract_comparable_settings(settings).items()


def test_table_names_keep_stored_hash_for_long_name():
    assert TableNames.from_live_name("x" * 41).marker == "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx_4c204bbc_grms_marker"
