"""A rerun never serves a stale or damaged output, and resumes from the valid ones."""

import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from grms_luigi import (
    DuplicateDataForResult,
    GoodsCooccurrenceMatrix,
    MakeSumForMultiplication,
    SaveToDB,
    SaveToFile,
    UserBuyGoodsList,
)
from grms_luigi.errors import InputError, ResourceLimitError
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.summary import RunStatus, read_run_summaries
from grms_luigi.tasks.graph import NUMBERED_STEPS, STEPS
from support.commands import run_grms, run_luigi
from support.databases import execute_sql, read_table_rows
from support.example import EXAMPLE_PATH, EXAMPLE_ROWS
from support.reference import ReferenceRecommender
from support.requirements import require_dependency
from support.soak import EXPECTED_OUTCOMES, Soak

GRMS_PATH = Path(sys.executable).with_name("grms")
WORKDIR = Path("grms-work")
ALL_STEP_NUMBERS = [1, 2, 3, 4, 5, 6, 7]
KILLED_RUN_SCRIPT = """
import os, signal, sys, luigi, grms_luigi
step = getattr(grms_luigi, sys.argv[1])
step.event_handler(luigi.Event.SUCCESS)(lambda _: os.kill(os.getpid(), signal.SIGKILL))
luigi.build([grms_luigi.SaveToDB(purchases="log.tsv", memory="1K")], local_scheduler=True)
"""


def read_latest_summary():
    return next(read_run_summaries(Workdir(str(WORKDIR))))


def read_rebuilt_steps():
    """Return the numbers of the steps that the latest run built."""
    steps = read_latest_summary().steps
    numbers = [STEPS[name].number for name, step in steps.items() if step.is_reused is False]
    return sorted(filter(None, numbers))


def run_pipeline(**settings):
    """Publish log.tsv, and return the numbers of the steps that were built."""
    build_task(SaveToDB(**{"purchases": "log.tsv"} | settings))
    return read_rebuilt_steps()


def write_log(seed, row_count=300):
    """Write a random log.tsv, and return the expected rows of the table."""
    generator = random.Random(seed)
    user_count = row_count // 6
    log = [(f"u{generator.randrange(user_count):05}", f"i{generator.randrange(40):02}", 1) for _ in range(row_count)]
    Path("log.tsv").write_text("".join(f"{user}\t{item}\t{count}\n" for user, item, count in log))
    return [row[:3] for row in ReferenceRecommender(log).compute_lists()]


def list_outputs(step_number):
    return list(WORKDIR.glob(f"{NUMBERED_STEPS[step_number].__name__}-*"))


def find_output(step_number):
    return list_outputs(step_number)[0]


def flip_bit(path, generator):
    content = bytearray(path.read_bytes())
    content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
    path.write_bytes(content)


def truncate_file(path, _generator):
    os.truncate(path, path.stat().st_size - 1)


def delete_file(path, _generator):
    path.unlink()


def rewrite_log_before(monkeypatch, step_class):
    """Replace log.tsv after the run has taken its fingerprint, when `step_class` starts."""
    init_local = step_class.init_local

    def rewrite_and_plan(step):
        write_log(seed=2)
        return init_local(step)

    monkeypatch.setattr(step_class, "init_local", rewrite_and_plan)


@pytest.mark.parametrize(
    ("overrides", "expected_steps"),
    [
        ({"threads": 1, "memory": "1K"}, []),
        ({"table": "other"}, []),
        ({"fill": "popular"}, [7]),
        ({"explain": True}, [7]),
        ({"top_n": 3}, [5, 6, 7]),
        ({"weight": "log"}, [4, 5, 6, 7]),
        ({"similarity": "cosine"}, [2, 3, 4, 5, 6, 7]),
        ({"neighbours": 5}, [2, 3, 5, 6, 7]),
        ({"max_basket": 9}, ALL_STEP_NUMBERS),
    ],
)
def test_setting_rebuilds_only_affected_steps(overrides, expected_steps):
    write_log(seed=1)
    run_pipeline()
    assert run_pipeline(**overrides) == expected_steps


def test_fingerprint_uses_content_of_item_list():
    write_log(seed=1)
    Path("excluded.txt").write_text("i01\ni02\n")
    run_pipeline(exclude_items="excluded.txt")
    Path("excluded.txt").write_text("i02\r\ni01\r\n")
    assert run_pipeline(exclude_items="excluded.txt") == []
    Path("excluded.txt").write_text("i03\n")
    assert run_pipeline(exclude_items="excluded.txt") == [5, 6, 7]
    assert "i03" not in {item for _, item, _ in read_table_rows()}


def test_task_detects_edit_with_same_size_and_timestamp():
    write_log(seed=1)
    task = SaveToDB(purchases="log.tsv")
    build_task(task)
    original_stat = os.stat("log.tsv")
    expected_rows = write_log(seed=2)
    os.utime("log.tsv", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert os.stat("log.tsv").st_size == original_stat.st_size
    assert not task.complete()
    build_task(task)
    assert read_table_rows() == expected_rows


def test_rerun_detects_added_file():
    os.mkdir("logs")
    shutil.copy(EXAMPLE_PATH, "logs/monday.txt")
    run_pipeline(purchases="logs")
    Path("logs/tuesday.txt").write_text("10007\t20003\t1\n")
    run_pipeline(purchases="logs")
    assert ("10007", "20006", 1) in read_table_rows()


def test_rerun_republishes_earlier_input_without_rebuilding(database):
    for seed in (1, 2, 1):
        expected_rows = write_log(seed)
        rebuilt_steps = run_pipeline(db=database)
        assert read_table_rows(database) == expected_rows
    assert rebuilt_steps == []


@pytest.mark.parametrize("statement", ["drop table results", "delete from results"])
def test_rerun_reloads_lost_table(database, statement):
    run_pipeline(purchases=EXAMPLE_PATH, db=database)
    execute_sql(database, statement)
    assert run_pipeline(purchases=EXAMPLE_PATH, db=database) == []
    assert read_table_rows(database) == EXAMPLE_ROWS


def test_step_1_discards_input_that_changes_while_read(monkeypatch):
    expected_rows = write_log(seed=1)
    with monkeypatch.context() as patch:
        rewrite_log_before(patch, UserBuyGoodsList)
        with pytest.raises(InputError, match="changed while it was being read"):
            run_pipeline()
    write_log(seed=1)
    assert 1 in run_pipeline()
    assert read_table_rows() == expected_rows


def test_run_ignores_input_that_changes_after_step_1(monkeypatch):
    expected_rows = write_log(seed=1)
    rewrite_log_before(monkeypatch, GoodsCooccurrenceMatrix)
    run_pipeline()
    assert read_table_rows() == expected_rows


@pytest.mark.parametrize("damage_file", [delete_file, truncate_file, flip_bit])
@pytest.mark.parametrize("step_number", ALL_STEP_NUMBERS)
def test_rerun_rebuilds_damaged_part(step_number, damage_file):
    expected_rows = write_log(seed=1)
    run_pipeline()
    damage_file(max(find_output(step_number).glob("part-*")), random.Random(step_number))
    for later_number in range(step_number + 1, 8):
        shutil.rmtree(find_output(later_number))
    assert run_pipeline(table="again", memory="1K") == list(range(step_number, 8))
    assert read_table_rows(table="again") == expected_rows


def test_flipped_bit_invalidates_any_stored_file():
    expected_rows = write_log(seed=1)
    generator = random.Random(1)
    run_pipeline()
    directories_by_task = {directory.name.partition("-")[0]: directory for directory in sorted(WORKDIR.glob("*-v*"))}
    numbered_names = {step_class.__name__ for step_class in NUMBERED_STEPS.values()}
    skipped_names = {"GoodsForecast", "GoodsFeatures"}  # the log has no timestamps
    assert directories_by_task.keys() == numbered_names | skipped_names | {"GoodsCatalogue", "PersonalReranker"}
    cases = [(name, "_manifest.json") for name in directories_by_task]
    cases += [(name, "part-*") for name in directories_by_task if name not in skipped_names]
    for case_index, (task_name, pattern) in enumerate(cases):
        directory = directories_by_task[task_name]
        flip_bit(generator.choice(sorted(directory.glob(pattern))), generator)
        assert not JobOutput(str(directory)).exists()
        run_pipeline(table=f"t{case_index}")
        assert read_table_rows(table=f"t{case_index}") == expected_rows
        build_task(STEPS[task_name](purchases="log.tsv"))
        assert JobOutput(str(directory)).exists()


def test_show_rejects_scores_of_other_buckets():
    write_log(seed=1)
    run_pipeline(threads=1)
    expected_lines = sorted(run_grms("show", 6).stdout.splitlines())
    shutil.rmtree(find_output(1))
    build_task(UserBuyGoodsList(purchases="log.tsv", threads=3))
    process = run_grms("show", 6, check=False)
    assert process.returncode != 0
    assert not process.stdout
    assert "MakeSumForMultiplication" in process.stderr
    build_task(MakeSumForMultiplication(purchases="log.tsv"))
    assert sorted(run_grms("show", 6).stdout.splitlines()) == expected_lines


@pytest.mark.parametrize(("memory", "expected_steps"), [(None, [1, 7]), ("1K", [1, 4, 5, 6, 7])])
def test_rerun_rebuilds_scores_only_if_buckets_changed(memory, expected_steps):
    expected_rows = write_log(seed=1)
    run_pipeline()
    shutil.rmtree(find_output(1))
    shutil.rmtree(find_output(7))
    assert run_pipeline(table="again", memory=memory) == expected_steps
    assert read_table_rows(table="again") == expected_rows


def test_workdir_outputs_are_private():
    execute_sql("sqlite:///shop.db", "create table sales(uid, sku)", "insert into sales values (1,'a'),(1,'b'),(2,'a')")
    user_directory = Path("existing")
    user_directory.mkdir()
    user_directory.chmod(0o755)
    for workdir in (WORKDIR, user_directory):
        build_task(SaveToDB(purchases="sqlite:///shop.db", query="select uid, sku from sales", workdir=str(workdir)))
    build_task(SaveToFile(purchases=EXAMPLE_PATH, path="lists.tsv", workdir=str(user_directory)))
    outputs = [path for path in user_directory.iterdir() if not path.name.startswith(".grms-lock")]
    assert len(outputs) > 9
    assert {path.stat().st_mode & 0o777 for path in (WORKDIR, *outputs)} == {0o700}
    assert user_directory.stat().st_mode & 0o777 == 0o755


def test_complete_changes_no_file():
    def read_change_times():
        return {path: path.stat().st_ctime_ns for path in Path().rglob("*")}

    write_log(seed=1)
    step = DuplicateDataForResult(purchases="log.tsv")
    assert not step.complete()
    assert list(read_change_times()) == [Path("log.tsv")]
    run_pipeline()
    change_times = read_change_times()
    assert step.complete()
    assert read_change_times() == change_times


@pytest.mark.parametrize("last_step_number", [1, 2, 4, 6, 7])
def test_run_resumes_after_kill(last_step_number):
    expected_rows = write_log(seed=1, row_count=6000)
    command = [sys.executable, "-c", KILLED_RUN_SCRIPT, NUMBERED_STEPS[last_step_number].__name__]
    assert subprocess.call(command, stderr=subprocess.DEVNULL) == -signal.SIGKILL
    unfinished_steps = [number for number in ALL_STEP_NUMBERS if not list_outputs(number)]
    run_grms("run", "log.tsv", "--memory", "1G")
    assert last_step_number not in unfinished_steps
    assert read_rebuilt_steps() == unfinished_steps
    assert read_table_rows() == expected_rows
    assert not list(WORKDIR.glob(".grms-draft-*"))


def test_run_reports_write_failure_and_resumes():
    expected_rows = write_log(seed=1, row_count=30_000)
    build_task(SaveToDB(purchases="log.tsv", workdir="other-work", table="t"))  # fills the kernel cache

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))  # step 5's parts are the first that are larger

    process = run_grms("run", "log.tsv", "--output", "out.tsv", check=False, preexec_fn=limit_file_size)
    assert process.returncode != 0
    assert "No space is left" in process.stderr
    assert "Traceback" not in process.stderr
    assert read_latest_summary().status is RunStatus.FAILED
    assert run_pipeline() == [5, 6, 7]
    assert read_table_rows() == expected_rows


@pytest.mark.parametrize("flags", ["--workdir disk/work", "--db sqlite:///disk/shop.db", "--output disk/out.tsv"])
def test_run_reports_full_disk_and_resumes(flags):
    can_mount = shutil.which("unshare") and subprocess.call(["unshare", "-rm", "true"]) == 0
    require_dependency(can_mount, "a mount namespace (unshare -rm)")
    expected_rows = write_log(seed=1, row_count=30_000)
    script = f"""
        mkdir disk && mount -t tmpfs -o size=64k none disk || exit
        {GRMS_PATH} run log.tsv {flags} 2>stderr.txt && exit 1
        mount -o remount,size=64m disk && {GRMS_PATH} run log.tsv {flags} && cp -r disk/. .
    """
    subprocess.run(["unshare", "-rm", "sh", "-c", script], check=True)
    message = Path("stderr.txt").read_text()
    assert re.search("full|space", message)
    assert "Traceback" not in message
    if flags.startswith("--output"):
        assert Path("out.tsv").read_text() == "".join("{}\t{}\t{}\n".format(*row) for row in expected_rows)
    elif flags.startswith("--db"):
        assert read_table_rows("sqlite:///shop.db") == expected_rows
    else:
        assert read_table_rows() == expected_rows


def test_run_fails_before_matrix_if_disk_is_too_small(monkeypatch):
    write_log(seed=1)
    disk_usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    with pytest.raises(ResourceLimitError, match="Set neighbours to 100"):
        run_pipeline()
    assert read_rebuilt_steps() == [1]


def test_concurrent_runs_share_workdir(database):
    expected_rows = write_log(seed=1, row_count=6000)
    command = [GRMS_PATH, "run", "log.tsv", "--db", database]
    processes = [subprocess.Popen([*command, "--memory", memory], stderr=subprocess.PIPE) for memory in ("1K", "1G")]
    messages = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], messages
    assert read_table_rows(database) == expected_rows


def test_waiting_run_names_lock_holder():
    with Workdir(str(WORKDIR)).lock("the test"):
        process = subprocess.Popen([GRMS_PATH, "run", EXAMPLE_PATH], stderr=subprocess.PIPE, text=True)
        assert f"process {os.getpid()}" in process.stderr.readline()
    process.communicate()
    assert read_table_rows() == EXAMPLE_ROWS


@pytest.mark.parametrize(("flags", "expected_exit_code"), [([], 0), (["--lock-size", "1"], 10)])
def test_luigi_command_runs_in_two_directories_unless_locked(flags, expected_exit_code):
    arguments = ["SaveToDB", "--purchases", EXAMPLE_PATH, *flags]
    Path("second").mkdir()
    with Workdir(str(WORKDIR)).lock("the test"):
        command = [GRMS_PATH.with_name("luigi"), "--module", "grms_luigi", *arguments]
        first_process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert any("Waiting for" in line for line in first_process.stderr)
        second_process = run_luigi(*arguments, cwd="second", check=False)
    first_process.communicate()
    assert first_process.returncode == 0
    assert second_process.returncode == expected_exit_code, second_process.stdout
    assert Path("second/grms.db").exists() == (expected_exit_code == 0)


def test_pruning_removes_old_outputs_and_keeps_user_files():
    user_paths = [WORKDIR / name for name in ("notes.txt", "UserBuyGoodsList-old/part-0", "grms-runs/mine.json")]
    for path in user_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    for seed in range(6):
        write_log(seed)
        run_pipeline()
    assert len(list_outputs(7)) == 3
    run_grms("clean")
    assert len(list_outputs(7)) == 1
    assert run_grms("show", 7).stdout
    assert all(path.exists() for path in user_paths)


def test_clean_all_removes_every_output():
    run_grms("run", EXAMPLE_PATH)
    run_grms("clean", "--all")
    assert not Workdir(str(WORKDIR)).list_outputs()
    assert "luigi --module grms_luigi" in run_grms("show", 7, check=False).stderr


def test_show_reads_latest_run_that_built_nothing():
    write_log(seed=1)
    for purchases, table in ((EXAMPLE_PATH, "a"), ("log.tsv", "b"), (EXAMPLE_PATH, "a")):
        run_luigi("SaveToDB", "--purchases", purchases, "--table", table)
    assert run_grms("show", 1, "--key", "10005").stdout == "10005\t20001\n"


def test_rollback_holds_until_forced():
    first_rows = write_log(seed=1)
    run_grms("run", "log.tsv")
    second_rows = write_log(seed=2)
    run_grms("run", "log.tsv")
    run_grms("rollback")
    assert "force" in run_grms("run", "log.tsv", check=False).stderr
    assert read_table_rows() == first_rows
    run_grms("run", "log.tsv", "--force")
    assert read_table_rows() == second_rows


def test_run_writes_summary():
    Path("log.csv").write_text("user,item,date\n1,a,2024-03-01\n1,b,2024-03-02\n2,a,2024-03-03\n,b,2024-03-04\n")
    run_pipeline(purchases="log.csv", half_life=30)
    [path] = (WORKDIR / "grms-runs").glob("2*.json")
    summary = json.loads(path.read_text())
    assert summary["inputs"] == [{"path": os.path.abspath("log.csv"), "bytes": os.path.getsize("log.csv")}]
    assert summary["account"]["rows"] == 4
    assert summary["account"]["guests"] == 1
    assert summary["settings"]["half-life"] == 30
    assert summary["newest_purchase"].startswith("2024-03-04")
    assert summary["published"]["rows"] == 1
    assert min(step["seconds"] for step in summary["steps"].values()) >= 0


@pytest.mark.parametrize(
    ("run_program", "arguments"),
    [(run_grms, ["run"]), (run_grms, ["run", "--all"]), (run_luigi, ["SaveToDB"])],
    ids=["run", "run_all", "luigi"],
)
def test_rejected_run_writes_summary(run_program, arguments):
    def assert_run_fails(*flags):
        assert run_program(*arguments, "--purchases", "log.tsv", *flags, check=False).returncode != 0

    assert_run_fails()
    assert not WORKDIR.exists()

    write_log(seed=1)
    run_pipeline()
    execute_sql("sqlite:///grms.db", "create table incompatible(x)")
    assert_run_fails("--table", "incompatible")
    assert read_latest_summary().status is RunStatus.FAILED
    assert "incompatible" in read_latest_summary().error

    os.rename("log.tsv", "moved.tsv")
    assert_run_fails()
    assert "log.tsv" in read_latest_summary().error
    assert run_grms("show", 7).stdout
    os.rename("moved.tsv", "log.tsv")
    assert run_pipeline() == []


def test_fingerprint_uses_current_rows_of_query(database):
    execute_sql(
        database,
        "create table sales(uid varchar(9), sku varchar(9))",
        "insert into sales values ('1','a'),('1','b'),('2','a')",
    )
    settings = {"purchases": database, "query": "select uid, sku from sales", "db": database}
    run_pipeline(**settings)
    assert run_pipeline(**settings) == []
    execute_sql(database, "insert into sales values ('3','b')")
    assert run_pipeline(**settings) == ALL_STEP_NUMBERS
    assert read_table_rows(database) == [("2", "b", 1), ("3", "a", 1)]


def test_soak_has_only_expected_outcomes(mariadb, tmp_path):
    counts = Soak(mariadb, tmp_path, input_count=2).run(kill_count=8)
    assert counts.keys() <= EXPECTED_OUTCOMES
    assert counts["kills"] >= 8
    assert counts["nights"] > 0
    assert counts["reads"] > 0
