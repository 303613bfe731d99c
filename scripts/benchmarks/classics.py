"""Time `grms classic` beside per-record mrjob, DuckDB and Hadoop's own word count, and check that they agree.

    scripts/cluster exec scripts/bench classics

Each implementation is a whole process, from files to a file, and its memory is that of its largest process. mrjob uses
its local runner, on every core. Hadoop runs in local mode, and is skipped without `scripts/cluster exec`. Common
friends gets 500 edges for each megabyte.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

from timing import (
    BENCHMARKS_DIRECTORY,
    Measurement,
    build_peer_command,
    format_ratio,
    measure_command,
    measure_interleaved,
    print_header,
    print_row,
)

JOB_ARGUMENTS = {
    "word-count": ["texts"],
    "inverted-index": ["texts"],
    "common-friends": ["friends.txt"],
    "join": ["orders.csv", "--products", "products.csv"],
    "top-n": ["amounts.csv"],
}
SMALL_FILE_COUNT = 10_000
EXAMPLES_JAR = Path(os.environ.get("HADOOP_HOME", ""), "hadoop-mapreduce-examples.jar")


def measure_grms(job_name: str, job_arguments: list[str], output_path: str) -> Measurement:
    with open(output_path, "wb") as output:
        return measure_command("grms", "classic", job_name, *job_arguments, stdout=output)


def measure_mrjob(job_name: str, output_path: str) -> Measurement:
    script_path = BENCHMARKS_DIRECTORY / "classics_mrjob.py"
    command = [
        sys.executable,
        script_path,
        "--no-conf",
        "-r",
        "local",
        "--no-bootstrap-mrjob",
        *JOB_ARGUMENTS[job_name],
    ]
    with open(output_path, "wb") as output:
        return measure_command(*command, stdout=output, env=os.environ | {"JOB": job_name})


def measure_duckdb(job_name: str, output_path: str) -> Measurement:
    Path(output_path).unlink(missing_ok=True)  # No implementation's time includes deleting its previous output.
    return measure_command(*build_peer_command("classics_duckdb.py", job_name, output_path))


def measure_hadoop_word_count(output_path: str) -> Measurement:
    shutil.rmtree("hadoop-output", ignore_errors=True)
    local_mode_properties = {
        "mapreduce.framework.name": "local",
        "fs.defaultFS": "file:///",
        "hadoop.tmp.dir": Path("hadoop-tmp").absolute(),
        "mapreduce.local.map.tasks.maximum": os.cpu_count(),
    }
    flags = [f"-D{name}={value}" for name, value in local_mode_properties.items()]
    # The test cluster disables the optimizing JIT compiler, which this long job needs.
    environment = os.environ | {"HADOOP_OPTS": "-XX:TieredStopAtLevel=4"}
    command = ["hadoop", "jar", EXAMPLES_JAR, "wordcount", *flags, "texts", "hadoop-output"]
    measurement = measure_command(*command, env=environment)
    os.replace("hadoop-output/part-r-00000", output_path)
    return measurement


def hash_sorted_lines(path: str) -> str:
    with subprocess.Popen(["sort", path], stdout=subprocess.PIPE, env=os.environ | {"LC_ALL": "C"}) as process:
        return hashlib.file_digest(process.stdout, "sha256").hexdigest()


def check_outputs_agree(job_name: str, output_paths: list[str]) -> None:
    """Exit unless the files at `output_paths` have the same lines, in any order, and are not empty."""
    digests = {path: hash_sorted_lines(path) for path in output_paths}
    if len(set(digests.values())) > 1 or os.path.getsize(output_paths[0]) == 0:
        sys.exit(f"The outputs of job={job_name} differ or are empty: {digests}")


def compare_implementations(job_name: str, options: argparse.Namespace) -> None:
    benchmarks = {
        "GRMS": partial(measure_grms, job_name, JOB_ARGUMENTS[job_name], "GRMS.out"),
        "DuckDB": partial(measure_duckdb, job_name, "DuckDB.out"),
    }
    if not options.quick:
        benchmarks["mrjob"] = partial(measure_mrjob, job_name, "mrjob.out")
        if job_name == "word-count" and EXAMPLES_JAR.exists():
            benchmarks["Hadoop"] = partial(measure_hadoop_word_count, "Hadoop.out")
    measurements = measure_interleaved(benchmarks, options.rounds)
    check_outputs_agree(job_name, [f"{name}.out" for name in benchmarks])

    grms = measurements.pop("GRMS")
    duckdb = measurements.pop("DuckDB")
    other_cells = {name: f"{other} ({format_ratio(other, grms)})" for name, other in measurements.items()}
    duckdb_ratio = format_ratio(grms, duckdb)
    print_row(job_name, grms, duckdb, duckdb_ratio, other_cells.get("mrjob", ""), other_cells.get("Hadoop", ""))


def compare_small_files(round_count: int) -> None:
    """Time word count on one text, as one file and split into SMALL_FILE_COUNT files."""
    text_path = "texts/0.txt"
    text_size = os.path.getsize(text_path)
    Path("small").mkdir()
    with open(text_path, "rb") as text:
        for index in range(SMALL_FILE_COUNT):
            end_offset = text_size * (index + 1) // SMALL_FILE_COUNT
            chunk = text.read(max(end_offset - text.tell() - 1, 0))
            Path(f"small/{index}.txt").write_bytes(chunk + text.readline())
    benchmarks = {
        "one.out": partial(measure_grms, "word-count", [text_path], "one.out"),
        "many.out": partial(measure_grms, "word-count", ["small"], "many.out"),
    }
    measurements = measure_interleaved(benchmarks, round_count)
    check_outputs_agree("word-count", list(benchmarks))
    print_header("Word count of", "In one file", f"In {SMALL_FILE_COUNT:,} files")
    print_row(f"{text_size / 1e6:.0f} MB", *measurements.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/bench classics", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--megabytes", type=float, default=200, help="the size of each input (default: 200)")
    parser.add_argument("--jobs", nargs="+", choices=JOB_ARGUMENTS, default=list(JOB_ARGUMENTS))
    parser.add_argument("--rounds", type=int, default=3, help="a command that takes over a minute runs once")
    parser.add_argument("--quick", action="store_true", help="skip mrjob and Hadoop, which take minutes")
    options = parser.parse_args()
    os.environ.pop("PYTHONUNBUFFERED", None)  # It would cost mrjob a system call for each record.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with tempfile.TemporaryDirectory(prefix="grms-classics-") as directory, chdir(directory):
        measure_command(sys.executable, BENCHMARKS_DIRECTORY / "classics_inputs.py", options.megabytes)
        print_header("Job", "GRMS", "DuckDB", "GRMS / DuckDB", "Per-record mrjob", "Hadoop")
        for job_name in options.jobs:
            compare_implementations(job_name, options)
        if "word-count" in options.jobs:
            compare_small_files(options.rounds)


if __name__ == "__main__":
    main()
