"""Run a log on Hadoop, check its rows against the embedded runner's, and print what each step shuffled and stored.

scripts/cluster exec scripts/bench hadoop PURCHASES [SETTINGS...]
"""

import argparse
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from timing import measure_command, print_header, print_row

from grms_luigi.storage import get_storage
from grms_luigi.storage.hdfs.cluster_config import qualify_url
from grms_luigi.tasks.graph import STEPS


@contextmanager
def create_hdfs_directory() -> Iterator[str]:
    """Yield the URL of a temporary directory on HDFS, and remove it afterwards."""
    url = qualify_url(f"hdfs:///tmp/grms-benchmark-{uuid.uuid4().hex}")
    try:
        yield url
    finally:
        get_storage(url).remove(url)


def run_grms(run_arguments: list[str], runner: str, workdir: str) -> list[bytes]:
    """Print the cost of a run, and return its lines, sorted by user and then by rank."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "lists.tsv")
        flags = ["--runner", runner, "--workdir", workdir, "--output", output_path]
        measurement = measure_command("grms", "run", *run_arguments, *flags)
        print(f"{runner}: {measurement}")
        return sorted(output_path.read_bytes().splitlines(), key=lambda line: line.partition(b"\t")[0])


def print_step_statistics(workdir: str) -> None:
    """Print a row for each step output in `workdir`, in the order of the graph."""
    storage = get_storage(workdir)
    output_entries = [entry for entry in storage.list_entries(workdir) if entry.is_directory]
    print_header("Step", "Seconds", "Mappers", "Reducers", "Shuffled MB", "Stored MB")
    for step_name in STEPS:
        for entry in output_entries:
            if entry.name.partition("-")[0] != step_name:
                continue
            manifest = storage.read_json(f"{entry.path}/_manifest.json")
            counters = manifest.get("counters", {})
            print_row(
                step_name,
                f"{manifest['seconds']:.0f}",
                counters.get("Launched map tasks", 0),
                counters.get("Launched reduce tasks", 0),
                f"{counters.get('Reduce shuffle bytes', 0) / 1e6:.1f}",
                f"{sum(manifest['parts'].values()) / 1e6:.1f}",
            )


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench hadoop", description=__doc__)
    parser.add_argument("purchases")
    parser.add_argument("settings", nargs=argparse.REMAINDER, help="flags for grms run")
    options = parser.parse_args()
    run_arguments = [options.purchases, *options.settings]
    with create_hdfs_directory() as hdfs_workdir, tempfile.TemporaryDirectory() as local_workdir:
        hadoop_lines = run_grms(run_arguments, "hadoop", hdfs_workdir)
        if hadoop_lines != run_grms(run_arguments, "embedded", local_workdir):
            sys.exit("runner=hadoop and runner=embedded gave different rows.")
        print(f"Both runners gave the same {len(hadoop_lines):,} rows.")
        print_step_statistics(hdfs_workdir)


if __name__ == "__main__":
    main()
