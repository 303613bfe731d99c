"""`grms classic`: run a classic job, and print its output."""

import argparse
import sys
import tempfile
import uuid
from collections.abc import Mapping

from grms_luigi.classics.tasks import CommonFriends, GroupTopN, InvertedIndex, MapSideJoin, WordCount
from grms_luigi.errors import SettingError
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.run_context import run_context
from grms_luigi.mapreduce.streaming.staging import copy_file
from grms_luigi.mapreduce.workdir import Workdir

TASK_CLASS_BY_JOB = {
    "word-count": WordCount,
    "inverted-index": InvertedIndex,
    "common-friends": CommonFriends,
    "join": MapSideJoin,
    "top-n": GroupTopN,
}
JOB_BY_FLAG = {"products": "join", "n": "top-n"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", choices=TASK_CLASS_BY_JOB, metavar="JOB", help=", ".join(TASK_CLASS_BY_JOB))
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, directory or glob, local, hdfs:// or s3://")
    add_job_flags(parser)


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--products", metavar="FILE", help="for join: a file of product,name")
    parser.add_argument("--n", type=int, help="for top-n: how many amounts to keep per group (default: 2)")


def get_job_flags(arguments: argparse.Namespace) -> dict[str, object]:
    flags = {name: value for name in JOB_BY_FLAG if (value := getattr(arguments, name)) is not None}
    for name in flags:
        if JOB_BY_FLAG[name] != arguments.job:
            raise SettingError(f"--{name} is only for {JOB_BY_FLAG[name]}.")
    return flags


def run_command(arguments: argparse.Namespace, settings: Mapping[str, object]) -> None:
    task = TASK_CLASS_BY_JOB[arguments.job](paths=arguments.paths, **get_job_flags(arguments), **settings)

    # The result is only printed, so it is built in a directory that is removed afterwards.
    parent_directory = task.workdir if task.runner == "hadoop" or "workdir" in settings else tempfile.gettempdir()
    workdir = Workdir(f"{parent_directory}/grms-classic-{uuid.uuid4().hex}")
    task = task.clone(workdir=workdir.path)
    try:
        with run_context():
            build_task(task)
            for part_path in task.output().list_parts():
                copy_file(part_path, sys.stdout.buffer)
                workdir.storage.remove(part_path)  # a join's result is as large as its input, so do not store it twice
    finally:
        workdir.storage.remove(workdir.path)
