"""Time GRMS against Apache Mahout's RecommenderJob, on one cluster and one log.

    scripts/cluster exec scripts/bench mahout PURCHASES [SETTINGS...]

PURCHASES is tab-separated, and each line starts with a user and an item, both integers, as Mahout requires. GRMS gets
the whole file, and runs with its defaults unless SETTINGS are given. Mahout ignores times, so it gets only the users
and items. It counts co-occurrence, keeps 100 neighbours, and samples users and items down to 500 purchases each, as is
its default. Both recommend 20 items, read a file on HDFS and write text to HDFS.

GRMS runs twice, each time in an empty workdir. The second run counts, since in the first the node may have to compile.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from hadoop import create_hdfs_directory
from timing import Measurement, format_ratio, measure_command, print_header, print_row

from grms_luigi.storage import get_storage
from grms_luigi.storage.hdfs.cluster_config import get_hadoop_command

MAHOUT_ARTIFACT = "org.apache.mahout:mahout-mr:0.13.0:jar:job"  # the last release with the MapReduce recommender
MAVEN_COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy"
LIST_LENGTH = 20
NEIGHBOUR_COUNT = 100


class RunResult(NamedTuple):
    measurement: Measurement
    recommendation_count: int


def count_occurrences(byte: bytes, urls: list[str]) -> int:
    """Return how often `byte` occurs in the files at `urls`."""
    count = 0
    for url in urls:
        with get_storage(url).open_reader(url) as file:
            count += sum(line.count(byte) for line in file)
    return count


def upload_inputs(log_path: Path, log_url: str, pairs_url: str) -> None:
    """Copy the log to `log_url`, and its users and items, without a header, to `pairs_url`."""
    storage = get_storage(log_url)
    with log_path.open("rb") as source, storage.open_writer(log_url) as destination:
        shutil.copyfileobj(source, destination)
    with log_path.open("rb") as source, storage.open_writer(pairs_url) as destination:
        destination.writelines(b"\t".join(line.split()[:2]) + b"\n" for line in source if line[:1].isdigit())


def run_grms(log_url: str, directory_url: str, setting_flags: list[str]) -> RunResult:
    output_url = f"{directory_url}/lists.tsv"
    flags = ["--runner", "hadoop", "--top-n", LIST_LENGTH, *setting_flags]
    location_flags = ["--workdir", f"{directory_url}/work", "--output", output_url]
    measurement = measure_command("grms", "run", log_url, *flags, *location_flags)
    return RunResult(measurement, count_occurrences(b"\n", [output_url]))


def run_mahout(pairs_url: str, directory_url: str, reducer_count: int) -> RunResult:
    output_url = f"{directory_url}/lists"
    job_arguments = [
        "org.apache.mahout.cf.taste.hadoop.item.RecommenderJob",
        f"-Dmapreduce.job.reduces={reducer_count}",
        # The test cluster disables the optimizing JIT compiler, which Mahout's long tasks need.
        "-Dmapreduce.map.java.opts=-XX:TieredStopAtLevel=4",
        "-Dmapreduce.reduce.java.opts=-XX:TieredStopAtLevel=4",
        *("--input", pairs_url, "--output", output_url, "--tempDir", f"{directory_url}/work"),
        *("--booleanData", "true", "--similarityClassname", "SIMILARITY_COOCCURRENCE"),
        *("--maxSimilaritiesPerItem", NEIGHBOUR_COUNT, "--numRecommendations", LIST_LENGTH),
    ]
    with tempfile.TemporaryDirectory() as jar_directory:
        measure_command(
            "mvn", "-B", MAVEN_COPY_GOAL, f"-Dartifact={MAHOUT_ARTIFACT}", f"-DoutputDirectory={jar_directory}"
        )
        [jar_path] = Path(jar_directory).glob("*.jar")
        measurement = measure_command(*get_hadoop_command(), "jar", jar_path, *job_arguments)
    part_urls = get_storage(output_url).listdir(output_url)
    return RunResult(measurement, count_occurrences(b":", part_urls))  # A line is `user [item:score,...]`.


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/bench mahout", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("purchases", type=Path)
    parser.add_argument("--reducers", type=int, default=3, help="for each of Mahout's jobs (default: 3)")
    options, setting_flags = parser.parse_known_args()

    with create_hdfs_directory() as directory_url:
        log_url = f"{directory_url}/input.tsv"
        pairs_url = f"{directory_url}/pairs.tsv"
        upload_inputs(options.purchases, log_url, pairs_url)
        results = {
            "GRMS, first run": run_grms(log_url, f"{directory_url}/first", setting_flags),
            "GRMS": run_grms(log_url, f"{directory_url}/second", setting_flags),
            "Mahout": run_mahout(pairs_url, f"{directory_url}/mahout", options.reducers),
        }
    print_header("Run", "Time", "Recommendations", "Ratio to GRMS")
    for name, (measurement, recommendation_count) in results.items():
        ratio = format_ratio(measurement, results["GRMS"].measurement)
        print_row(name, f"{measurement.seconds:.1f} s", f"{recommendation_count:,}", ratio)


if __name__ == "__main__":
    main()
