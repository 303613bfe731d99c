"""The classic jobs and the adapter on a real cluster."""

import sys

import pytest

from grms_luigi import GroupTopN, InvertedIndex
from grms_luigi.errors import InputError
from grms_luigi.mapreduce.hadoop.submission import find_streaming_jar
from grms_luigi.storage import get_storage
from support.classic_cases import (
    EDGE_CASES,
    format_arguments,
    get_job_module,
    run_task,
    sort_by_key,
    write_edge_case,
    write_file,
)
from support.commands import run_command, run_grms
from support.user_jobs import Lengths


def write_hdfs_file(path, content):
    with get_storage(path).open_writer(path) as file:
        file.write(content.encode())


@pytest.mark.parametrize("job_name", EDGE_CASES)
def test_job_handles_edge_cases_on_hadoop(cluster, job_name):
    case = write_edge_case(job_name)
    process = run_grms("classic", job_name, *format_arguments(case.arguments), "--runner", "hadoop", "--threads", 2)
    assert sort_by_key(process.stdout.splitlines()) == case.expected_lines
    assert ("unknown product, kept with an empty name: 1" in process.stderr) == (job_name == "join")
    assert not get_storage(cluster).list_entries(f"{cluster}/work")


def test_job_reports_malformed_line_on_hdfs(cluster):
    write_hdfs_file(f"{cluster}/é, [1].csv", "g,x,1\ng,x,five\n")
    with pytest.raises(InputError, match=rf"{cluster}/é, \[1\].csv has a line .*'g,x,five'"):
        run_task(GroupTopN(paths=f"{cluster}/*.csv", runner="hadoop"))


def test_local_runner_reads_and_writes_hdfs(cluster):
    write_hdfs_file(f"{cluster}/x/a.txt", "w w")
    task = InvertedIndex(paths=[f"{cluster}/x", write_file("y/a.txt", "w")])
    assert run_task(task) == ["w\tx/a.txt-->2 y/a.txt-->1"]
    assert task.output().path.startswith(cluster)


def test_adapter_runs_user_job_on_hadoop(cluster):
    path = write_file("a", "to be\n#no\nnot to\n")
    task = Lengths(paths=path, stop=write_file("stop", "be"), runner="hadoop", threads=1)
    assert run_task(task) == ['"TWO"\t2', "3\t1"]


def test_job_runs_standalone_on_mrjob_hadoop_runner(cluster):
    case = write_edge_case("inverted-index")
    flags = ["--no-conf", "-r", "hadoop", "--python-bin", sys.executable, "--hadoop-tmp-dir", cluster]
    flags += ["--hadoop-streaming-jar", find_streaming_jar()]
    process = run_command(
        sys.executable, "-m", get_job_module("inverted-index"), *flags, *format_arguments(case.arguments)
    )
    assert sort_by_key(process.stdout.splitlines()) == case.expected_lines
