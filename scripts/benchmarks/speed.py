"""Time the recommender. Each run has an empty workdir and a warm compile cache, unless its row says otherwise.

peers       GRMS beside ALS for the jobs with times, and for the others beside peers whose results must agree
tables      the users' lists alone, with a product table, and with every other table, without publishing
interfaces  the same job through grms, luigi and Python
settings    every other measure and setting, beside cosine
startup     --help, a first run, a rerun, and the commands that read a finished run
memory      the same job with and without a memory setting

Other suites: quality, export, reading, classics, hadoop, mahout, experiment, audience.
"""

import argparse
import filecmp
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass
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

type Settings = dict[str, object]
type Benchmark = Callable[[], Measurement]


@dataclass(frozen=True)
class Job:
    settings: Settings
    has_timestamps: bool


JOBS = {
    "default": Job({}, has_timestamps=True),
    "rerank-on": Job({"rerank": "on"}, has_timestamps=True),
    "rerank-off": Job({"rerank": "off"}, has_timestamps=True),
    "exact": Job({"similarity": "count"}, has_timestamps=False),
    "knn": Job({"similarity": "cosine", "neighbours": 100}, has_timestamps=False),
}
OTHER_MEASURES = ("count", "jaccard", "confidence", "lift", "euclidean", "llr", "walk", "ridge", "blend")
OTHER_SETTINGS = {
    "weight": "log",
    "min_support": 2,
    "max_basket": 100,
    "basket": "order",
    "fill": "popular",
    "explain": True,
    "history": 180,
    "half_life": 30,
    "sold_within": 7,
}
ITEM_LIST_SETTINGS = ("only_items", "exclude_items", "repeat_items")


def prepare_input(name: str, options: argparse.Namespace) -> Path:
    """Return the path of the table that logs.py calls `name`, after writing it if it does not exist."""
    path = Path(f"{name}.tsv")
    if not path.exists():
        measure_command(sys.executable, BENCHMARKS_DIRECTORY / "logs.py", name, path, options.public)
    return path


def iterate_cases(options: argparse.Namespace) -> Iterator[tuple[str, str, Path]]:
    """Yield the log's name, the job's name and the input path for each requested log and job."""
    for log_name in options.logs:
        for job_name in options.jobs:
            suffix = "-timed" if JOBS[job_name].has_timestamps else ""
            yield log_name, job_name, prepare_input(log_name + suffix, options)


def format_flags(settings: Settings) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def build_grms_command(log_path: Path, settings: Settings, output_path: str = "grms.tsv") -> list[object]:
    return ["grms", "run", log_path, "--output", output_path, *format_flags(settings)]


def build_luigi_command(log_path: Path, settings: Settings, output_path: str) -> list[object]:
    task_arguments = ["SaveToFile", "--purchases", log_path, "--path", output_path, *format_flags(settings)]
    return ["luigi", "--module", "grms_luigi", *task_arguments]


def measure_clean_run(command: list[object], output_path: str) -> Measurement:
    """Delete the workdir and `output_path`, then measure `command`."""
    shutil.rmtree("grms-work", ignore_errors=True)
    Path(output_path).unlink(missing_ok=True)
    return measure_command(*command)


def measure_grms(log_path: Path, settings: Settings, output_path: str = "grms.tsv") -> Measurement:
    return measure_clean_run(build_grms_command(log_path, settings, output_path), output_path)


def measure_after_warmup(benchmarks: dict[str, Benchmark], round_count: int) -> dict[str, Measurement]:
    """Run each benchmark once to compile its kernels, then measure them all."""
    measure_interleaved(benchmarks, round_count=1)
    return measure_interleaved(benchmarks, round_count)


def check_agreement(check_name: str, log_path: Path, peer_output_path: str) -> None:
    """Exit unless grms.tsv agrees with `peer_output_path`, by a check of speed_agreement.py."""
    measure_command(*build_peer_command("speed_agreement.py", check_name, log_path, "grms.tsv", peer_output_path))


def compare_with_peers(
    log_name: str, log_path: Path, job_names: list[str], peer_commands: dict[str, list[object]], round_count: int
) -> None:
    """Print a row for each job, with the times of the peers. Each peer's command gets its output path appended."""
    benchmarks: dict[str, Benchmark] = {}
    for job_name in job_names:
        benchmarks[job_name] = partial(measure_grms, log_path, JOBS[job_name].settings)
    measure_interleaved(benchmarks, round_count=1)
    for peer_name, command in peer_commands.items():
        benchmarks[peer_name] = partial(measure_clean_run, [*command, f"{peer_name}.tsv"], f"{peer_name}.tsv")
    measurements = measure_interleaved(benchmarks, round_count)
    peer_cell = "; ".join(f"{name}, {measurements[name]}" for name in peer_commands)
    fastest_peer = min((measurements[name] for name in peer_commands), key=lambda measurement: measurement.seconds)
    for job_name in job_names:
        ratio = format_ratio(fastest_peer, measurements[job_name])
        print_row(log_name, job_name, measurements[job_name], peer_cell, ratio)


def run_peers_suite(options: argparse.Namespace) -> None:
    print_header("Log", "Job", "GRMS", "Peers", "Fastest peer / GRMS")
    timed_jobs = [name for name in options.jobs if JOBS[name].has_timestamps]
    untimed_jobs = [name for name in options.jobs if not JOBS[name].has_timestamps]
    for log_name in options.logs:
        if timed_jobs:
            log_path = prepare_input(f"{log_name}-timed", options)
            commands = {"ALS": build_peer_command("speed_als.py", log_path)}
            compare_with_peers(log_name, log_path, timed_jobs, commands, options.rounds)
        for job_name in untimed_jobs:
            log_path = prepare_input(log_name, options)
            commands = {name: build_peer_command("speed_peers.py", name, job_name, log_path) for name in options.peers}
            compare_with_peers(log_name, log_path, [job_name], commands, options.rounds)
            for peer_name in options.peers:
                check_agreement(job_name, log_path, f"{peer_name}.tsv")


def run_tables_suite(options: argparse.Namespace) -> None:
    print_header("Log", "Job", "Users' lists", "With products", "Ratio", "Every table", "Ratio")
    for log_name, job_name, log_path in iterate_cases(options):
        lists_command = ["grms", "run", log_path, "--dry-run", *format_flags(JOBS[job_name].settings)]
        products_command = [*lists_command, "--products", prepare_input(f"{log_name}-products", options)]
        benchmarks = {
            "lists": partial(measure_clean_run, lists_command, "grms.db"),
            "products": partial(measure_clean_run, [*products_command, "--per-category=4"], "grms.db"),
            "all": partial(measure_clean_run, [*products_command, "--all"], "grms.db"),
        }
        baseline, with_products, all_tables = measure_after_warmup(benchmarks, options.rounds).values()
        products_cells = [with_products, format_ratio(with_products, baseline)]
        print_row(log_name, job_name, baseline, *products_cells, all_tables, format_ratio(all_tables, baseline))


def run_interfaces_suite(options: argparse.Namespace) -> None:
    print_header("Log", "Job", "grms", "luigi", "Python")
    for log_name, job_name, log_path in iterate_cases(options):
        settings = JOBS[job_name].settings
        python_script = BENCHMARKS_DIRECTORY / "speed_python_api.py"
        commands = {
            "grms.tsv": build_grms_command(log_path, settings),
            "luigi.tsv": build_luigi_command(log_path, settings, "luigi.tsv"),
            "python.tsv": [sys.executable, python_script, log_path, json.dumps(settings), "python.tsv"],
        }
        benchmarks = {path: partial(measure_clean_run, command, path) for path, command in commands.items()}
        measure_grms(log_path, settings)  # compiles the kernels
        print_row(log_name, job_name, *measure_interleaved(benchmarks, options.rounds).values())
        check_agreement("equal", log_path, "luigi.tsv")
        check_agreement("equal", log_path, "python.tsv")


def run_settings_suite(options: argparse.Namespace) -> None:
    for log_name, job_name, _ in iterate_cases(options):
        if JOBS[job_name].has_timestamps:  # These jobs have no measure to vary.
            continue
        log_path = prepare_input(f"{log_name}-orders", options)
        item_lists = dict.fromkeys(ITEM_LIST_SETTINGS, prepare_input(f"{log_name}-items", options))
        overrides: list[Settings] = [{"similarity": measure} for measure in OTHER_MEASURES]
        overrides += [{name: value} for name, value in (OTHER_SETTINGS | item_lists).items()]
        cosine_settings = JOBS[job_name].settings | {"similarity": "cosine"}
        benchmarks = {"cosine": partial(measure_grms, log_path, cosine_settings)}
        for override in overrides:
            [flag] = format_flags(override)
            benchmarks[flag] = partial(measure_grms, log_path, cosine_settings | override)
        measurements = measure_after_warmup(benchmarks, options.rounds)
        print_header(f"{log_name}, neighbours {cosine_settings.get('neighbours', 0)}", "Cost", "Ratio to cosine")
        for label, measurement in measurements.items():
            print_row(label, measurement, format_ratio(measurement, measurements["cosine"]))


def measure_first_run(log_path: Path) -> Measurement:
    """Measure a run with an empty compile cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        return measure_clean_run(["env", f"NUMBA_CACHE_DIR={cache_directory}", "grms", "run", log_path], "grms.db")


def run_startup_suite(options: argparse.Namespace) -> None:
    print_header("Command", "Cost")
    benchmarks = {
        "grms --help": partial(measure_command, "grms", "--help"),
        "first run": partial(measure_first_run, prepare_input("example", options)),
    }
    for label, measurement in measure_interleaved(benchmarks, options.rounds).items():
        print_row(label, measurement)
    for log_name in options.logs:
        log_path = prepare_input(log_name, options)
        measure_grms(log_path, {})
        with open("grms.tsv") as output:
            user_id, item_id, _ = next(output).split("\t")
        commands = {
            "rerun by grms": build_grms_command(log_path, {}),
            "rerun by luigi": build_luigi_command(log_path, {}, "grms.tsv"),
            "recommend": ["grms", "recommend", user_id],
            "similar": ["grms", "similar", item_id],
            "show 3 --key": ["grms", "show", 3, "--key", item_id],
        }
        benchmarks = {label: partial(measure_command, *command) for label, command in commands.items()}
        for label, measurement in measure_interleaved(benchmarks, options.rounds).items():
            print_row(f"{label}, {log_name}", measurement)


def run_memory_suite(options: argparse.Namespace) -> None:
    print_header("Log", "Job", "Default", f"--memory {options.memory}", "Ratio")
    for log_name, job_name, log_path in iterate_cases(options):
        settings = JOBS[job_name].settings
        benchmarks = {
            "unlimited": partial(measure_grms, log_path, settings),
            "limited": partial(measure_grms, log_path, settings | {"memory": options.memory}, "limited.tsv"),
        }
        unlimited, limited = measure_interleaved(benchmarks, options.rounds).values()
        if not filecmp.cmp("grms.tsv", "limited.tsv", shallow=False):
            sys.exit(f"memory={options.memory} changed the rows of log={log_name}, job={job_name}.")
        print_row(log_name, job_name, unlimited, limited, format_ratio(limited, unlimited))


SUITES = {
    "peers": run_peers_suite,
    "tables": run_tables_suite,
    "interfaces": run_interfaces_suite,
    "settings": run_settings_suite,
    "startup": run_startup_suite,
    "memory": run_memory_suite,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", nargs="?", choices=SUITES, default="peers")
    parser.add_argument("--logs", nargs="+", default=["medium"], help="names from logs.py (default: medium)")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="+", default=["sparse_dot_topn"], help="names from speed_peers.py")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", default="1G", help="for the memory suite (default: 1G)")
    parser.add_argument("--public", type=os.path.abspath, default=".", help="has online-retail/ and gowalla-*.tsv")
    parser.add_argument("--keep-logs", metavar="DIRECTORY", help="work in this directory, and reuse its logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, chdir(options.keep_logs or directory):
        SUITES[options.suite](options)


if __name__ == "__main__":
    main()
