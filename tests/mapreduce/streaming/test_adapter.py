"""`MRJobTask` with users' own jobs, on the local runner."""

import gzip
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from grms_luigi.errors import JobError
from support.classic_cases import run_task, write_file, write_files
from support.commands import run_command
from support.example import CHECKOUT
from support.user_jobs import Faulty, Lengths, Lines, Sizes

DOCUMENTED_JOB = re.search(r"```python\n(.*?)```", (CHECKOUT / "docs" / "classics.md").read_text(), re.S)[1]


def run_repeats_job(code):
    """Run `code` as repeats.py, and return the content of every output of its task in the workdir."""
    write_file("repeats.py", code)
    arguments = ["--module", "repeats", "Repeats", "--paths", "a.txt", "--local-scheduler"]
    run_command("luigi", *arguments, env={"PYTHONPATH": ".", "PYTHONDONTWRITEBYTECODE": "1"})
    assert len(list(Path("grms-work").glob("WordCount-*"))) == 1
    outputs = Path("grms-work").glob("Repeats-*")
    return sorted("".join(part.read_text() for part in sorted(output.glob("part-*"))) for output in outputs)


def test_documented_job_reruns_only_when_its_code_changes():
    write_file("a.txt", "to be or not to be")
    assert run_repeats_job(DOCUMENTED_JOB) == ["1\t2\n2\t2\n"]
    assert run_repeats_job(DOCUMENTED_JOB) == ["1\t2\n2\t2\n"]
    write_file("weights.py", "WEIGHT = 10")
    weighted_job = "from weights import WEIGHT\n" + DOCUMENTED_JOB.replace(", 1\n", ", WEIGHT\n")
    assert run_repeats_job(weighted_job) == ["1\t2\n2\t2\n", "1\t20\n2\t20\n"]
    write_file("weights.py", "WEIGHT = 30")
    assert run_repeats_job(weighted_job)[-1] == "1\t60\n2\t60\n"


def test_adapter_runs_job_defined_in_main_script():
    main = "import luigi\nif __name__ == '__main__': assert luigi.build([Repeats(paths='a')], local_scheduler=True)"
    write_file("a", "w w")
    run_command(sys.executable, write_file("pipeline.py", f"{DOCUMENTED_JOB}\n{main}"))
    assert [part.read_text() for part in Path("grms-work").glob("Repeats-*/part-*")] == ["2\t1\n"]


def test_adapter_runs_job_with_filter_combiner_command_and_cached_file():
    write_files({"in/a.gz": gzip.compress(b"to be\n#not this\n"), "in/b": "not to\n" * 9, "stop.txt": "be"})
    task = Lengths(paths="in", stop="stop.txt", threads=3)
    assert run_task(task) == ['"TWO"\t10', "3\t9"]
    assert task.output().read_manifest().counters == {"stopped": 1}
    write_file("stop.txt", "to")
    assert not task.complete()


def test_runner_groups_small_files_if_job_takes_many_files():
    task = Lines(paths=[write_file(name, name) for name in "abcd"], threads=2)
    assert run_task(task) == ['"lines"\t"ab"', '"lines"\t"cd"']


def test_runner_passes_whole_files_to_raw_mapper():
    task = Sizes(paths=[write_file("a", "x\n" * 50), write_file("b", b"\xff\0")], threads=4)
    assert run_task(task) == ['"a"\t100', '"b"\t2']


@pytest.mark.parametrize(("line", "message"), [("divide", r"(?s)user_jobs.py.*ZeroDivisionError"), ("die", "137")])
def test_runner_stops_other_tasks_and_leaves_no_output_after_failure(line, message):
    task = Faulty(paths=[write_file("a", "wait"), write_file("b", line)], threads=2)
    with pytest.raises(JobError, match=message):
        run_task(task)
    assert not [*Path("grms-work").glob("Faulty*"), *Path("grms-work").glob(".grms-draft*")]


def test_workers_exit_when_luigi_is_killed():
    code = "import luigi; from support.user_jobs import Faulty; luigi.build([Faulty(paths='a')], local_scheduler=True)"
    write_file("a", "wait")
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT / "tests")}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as luigi_process:
        while len(children := psutil.Process(luigi_process.pid).children(recursive=True)) < 2:
            assert luigi_process.poll() is None
            time.sleep(0.05)
        luigi_process.kill()
    _, survivors = psutil.wait_procs(children, timeout=20)
    assert [process for process in survivors if process.status() != psutil.STATUS_ZOMBIE] == []
