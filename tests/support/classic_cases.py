"""An edge-case input for each classic job, and helpers that run the jobs."""

import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import NamedTuple

from grms_luigi import CommonFriends, GroupTopN, InvertedIndex, MapSideJoin, WordCount
from grms_luigi.mapreduce.build import build_task
from support.example import CHECKOUT

SAMPLES_DIRECTORY = CHECKOUT / "data" / "classics"


class ClassicCase(NamedTuple):
    task_class: type
    files: dict[str, str]
    arguments: dict[str, object]
    expected_lines: list[str]


TEXTS = {"x/a.txt": "\ufeffwell--known  é -->\r\nA a\ta\r\n", "y/a.txt": "a well--known\n\n", "y/b.txt": '"q\\ a'}

EDGE_CASES = {
    "word-count": ClassicCase(
        WordCount,
        TEXTS,
        {"paths": ["x", "y"]},
        ['"q\\\t1', "-->\t1", "A\t1", "a\t4", "well--known\t2", "é\t1"],
    ),
    "inverted-index": ClassicCase(
        InvertedIndex,
        TEXTS,
        {"paths": ["x", "y"]},
        [
            '"q\\\tb.txt-->1',
            "-->\tx/a.txt-->1",
            "A\tx/a.txt-->1",
            "a\tb.txt-->1 x/a.txt-->2 y/a.txt-->1",
            "well--known\tx/a.txt-->1 y/a.txt-->1",
            "é\tx/a.txt-->1",
        ],
    ),
    "common-friends": ClassicCase(
        CommonFriends,
        {"friends.txt": "\ufeffB:E,C,C\r\nA: C,  E ,\r\n\r\nE:\r\nD:E\r\nD:é\r\né:é"},
        {"paths": ["friends.txt"]},
        ["A-B\tC E", "A-D\tE", "B-D\tE", "D-é\té"],
    ),
    "join": ClassicCase(
        MapSideJoin,
        {
            "orders.csv": "\ufefforder,product,amount\r\n1,007,3\r\n2,  7 ,1.50\r\n\r\n3,p9,-2\r\n1,007,3",
            "products.csv": '\ufeff007,"thé, ""green"""\r\n7,7" frame\r\n7,7" frame\r\n',
        },
        {"paths": ["orders.csv"], "products": "products.csv"},
        ['1\tthé, "green"\t007\t3', '1\tthé, "green"\t007\t3', '2\t7" frame\t7\t1.50', "3\t\tp9\t-2"],
    ),
    "top-n": ClassicCase(
        GroupTopN,
        {"amounts.csv": "\ufeffa,x,9.5\r\nb,,-10\r\na,x,10\r\nb,y,-9\r\na,y,  2\r\na,z,10.0\r\na,z,9.5\r\nc,z,007"},
        {"paths": ["amounts.csv"], "n": 3},
        ["a\t10.0", "a\t10", "a\t9.5", "b\t-9", "b\t-10", "c\t007"],
    ),
}


def write_file(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def write_files(content_by_path):
    for path, content in content_by_path.items():
        write_file(path, content)


def write_edge_case(job_name):
    case = EDGE_CASES[job_name]
    write_files(case.files)
    return case


@contextmanager
def enter_directory_with(content_by_path):
    """Work in a new directory that holds these files. Hypothesis runs many examples in one test's directory."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_files(content_by_path)
        yield


def run_task(task):
    """Build `task`, and return the lines of its output."""
    build_task(task)
    with task.output().open() as output:
        return output.read().split("\n")[:-1]


def sort_by_key(lines):
    """Sort stably: keys may come in any order, but the lines of one key may not."""
    return sorted(lines, key=lambda line: line.partition("\t")[0])


def format_arguments(arguments):
    """Convert a task's keyword arguments to command-line arguments."""
    command_line = list(arguments["paths"])
    for name, value in arguments.items():
        if name != "paths":
            command_line += [f"--{name}", str(value)]
    return command_line


def get_job_module(job_name):
    return "grms_luigi.classics." + job_name.replace("-", "_")
