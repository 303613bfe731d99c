"""The five jobs' tasks, through Luigi and through `grms classic`."""

import os
import re
import sys
from pathlib import Path

import pytest
from luigi.contrib.hdfs import HdfsTarget

from grms_luigi import GroupTopN, InvertedIndex, MapSideJoin, WordCount
from grms_luigi.compat.contrib import hadoop
from support.classic_cases import (
    SAMPLES_DIRECTORY,
    format_arguments,
    run_task,
    sort_by_key,
    write_edge_case,
    write_file,
    write_files,
)
from support.commands import run_command, run_grms, run_luigi
from support.example import CHECKOUT

IMPORT_CHECK_SCRIPT = """
import sys
from grms_luigi import MapSideJoin
from grms_luigi.mapreduce.build import build_task

task = MapSideJoin(paths=sys.argv[1], products=sys.argv[2])
print(task.complete(), end=" ")
build_task(task)
print({"mrjob", "polars", "numpy"} & set(sys.modules))
"""

WINDOWS_SITECUSTOMIZE = """
import multiprocessing, os
multiprocessing.set_start_method("spawn", force=True)
for name in ("fork", "sched_getaffinity", "sendfile"):
    delattr(os, name)
os.process_cpu_count = os.cpu_count  # as on a platform with no CPU affinity
def deny_symlink(*arguments, **options):
    raise OSError("A required privilege is not held by the client")
os.symlink = deny_symlink
"""


def test_luigi_process_imports_no_heavy_library():
    """Without them, it can fork its workers."""
    paths = (SAMPLES_DIRECTORY / "orders.csv", SAMPLES_DIRECTORY / "products.csv")
    assert run_command(sys.executable, "-c", IMPORT_CHECK_SCRIPT, *paths).stdout == "False set()\n"


def test_task_runs_once_for_equivalent_paths():
    write_files({"in/a.txt": "x y", "in/b.txt": "y"})
    run_luigi("WordCount", "--paths", "in/a.txt", "in/b.txt")
    assert "Did not run any tasks" in run_luigi("WordCount", "--paths", '["in/a.txt", "in/b.txt"]').stderr
    task = WordCount(paths=["in/a.txt", Path("in/b.txt")])
    assert isinstance(task, hadoop.JobTask)
    assert isinstance(task.output(), HdfsTarget)
    assert task.complete()
    assert run_task(task) == ["x\t1", "y\t2"]
    assert WordCount(paths="in").output().path == WordCount(paths="in/[ab].txt").output().path


def test_output_path_depends_only_on_inputs_and_job_flags():
    write_files({"x/a.csv": "g,p,1", "y/a.csv": "g,p,1", "p.csv": "p,tea"})
    tasks = [GroupTopN(paths="x"), GroupTopN(paths="x", n=3), InvertedIndex(paths="x"), InvertedIndex(paths="y")]
    tasks.append(MapSideJoin(paths="y", products="p.csv"))
    original_paths = [task.output().path for task in tasks]
    assert len(set(original_paths)) == len(tasks)
    assert GroupTopN(paths="x", threads=7, memory="1G").output().path == original_paths[0]
    write_files({"x/a.csv": "g,p,2", "p.csv": "p,rye"})
    is_unchanged = [task.output().path == path for task, path in zip(tasks, original_paths, strict=True)]
    assert is_unchanged == [False, False, False, True, False]


def test_task_counts_repeated_file_once_with_special_characters_in_paths():
    path = write_file("a [1] #,%/é.txt", "w")
    assert run_task(InvertedIndex(paths=[path, "a [1] #,%"], workdir="w [x] #")) == ["w\té.txt-->1"]


def test_command_leaves_no_files(tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("temporary")
    process = run_grms("classic", "word-count", write_file("a.txt", ""), env={"TMPDIR": str(temporary_directory)})
    assert process.stdout == ""
    assert os.listdir() == ["a.txt"]
    assert not os.listdir(temporary_directory)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["word-count", "absent.txt"], "No file was found at absent.txt."),
        (["join", "a.txt"], "The join needs --products"),
        (["word-count", "a.txt", "--n", "2"], "--n is only for top-n."),
        (["top-n", "a.txt", "--n", "0"], "--n must be at least 1"),
        (["top-n", "a.txt", "--top-n", "3"], "would change nothing"),
        (["common-friends", "a.txt"], "a.txt has a line that is not person:friend,friend,...: 'w'"),
    ],
)
def test_command_reports_user_error_in_one_line(arguments, message):
    write_file("a.txt", "w")
    process = run_grms("classic", *arguments, check=False)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert message in process.stderr


def test_documented_commands_print_documented_output():
    page = (CHECKOUT / "docs" / "classics.md").read_text()
    examples = re.findall(r"^\$ grms (classic .*)\n((?:[^$`].*\n)+)", page, re.M)
    assert len(examples) >= 2
    for command_line, expected_output in examples:
        assert run_grms(*command_line.split(), cwd=CHECKOUT).stdout.expandtabs() == expected_output


@pytest.mark.parametrize("job_name", ["common-friends", "join"])
def test_command_runs_without_fork_symlinks_or_path(job_name):
    case = write_edge_case(job_name)
    site_directory = Path(write_file("site/sitecustomize.py", WINDOWS_SITECUSTOMIZE)).parent.absolute()
    environment = {"PATH": "", "PYTHONPATH": os.pathsep.join([str(site_directory), str(CHECKOUT)])}
    program = Path(sys.executable).with_name("grms")
    arguments = ["classic", job_name, *format_arguments(case.arguments), "--threads", 2]
    process = run_command(program, *arguments, env=environment)
    assert sort_by_key(process.stdout.splitlines()) == case.expected_lines


def test_task_has_no_recommender_settings():
    expected_names = {"runner", "workdir", "threads", "memory", "encoding", "paths", "pool"}
    assert set(WordCount.get_param_names(include_significant=True)) == expected_names


def test_task_output_is_complete_with_little_memory():
    path = write_file("a.txt", " ".join(f"w{index * 7919 % 50_000}" for index in range(100_000)))
    expected_lines = sorted(f"w{index}\t2" for index in range(50_000))
    assert run_task(WordCount(paths=path, memory="1M", threads=2)) == expected_lines
