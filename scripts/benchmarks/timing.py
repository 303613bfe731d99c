"""Time whole processes, and print Markdown tables.

Keep the calling process small: the peak memory of a child starts at that of its parent.
"""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
MAX_REPEATED_SECONDS = 60
RSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float = 0.0  # 0 for a call in this process

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_megabytes:,.0f} MB"


def measure_command(*command: object, **popen_options: Any) -> Measurement:
    """Run `command`, and return its wall time and peak memory. Exit with its stderr if it fails."""
    arguments = [str(argument) for argument in command]
    with tempfile.TemporaryFile("w+") as stderr:
        popen_options = {"stdout": subprocess.DEVNULL, "stderr": stderr} | popen_options
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, **popen_options)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode:
            stderr.seek(0)
            sys.exit(f"{shlex.join(arguments)} failed with exit code {process.returncode}:\n{stderr.read()}")
    return Measurement(seconds, usage.ru_maxrss / RSS_UNITS_PER_MEGABYTE)


def measure_call(function: Callable[[], object]) -> Measurement:
    """Call `function` in this process, and return its wall time."""
    start_time = time.perf_counter()
    function()
    return Measurement(time.perf_counter() - start_time)


def measure_interleaved(
    benchmarks: Mapping[str, Callable[[], Measurement]], round_count: int
) -> dict[str, Measurement]:
    """Run `benchmarks` in turn for `round_count` rounds, and return each one's median time and highest peak memory.

    A benchmark that takes MAX_REPEATED_SECONDS or longer runs once.
    """
    samples: dict[str, list[Measurement]] = {name: [] for name in benchmarks}
    for round_index in range(round_count):
        for name, benchmark in benchmarks.items():
            if round_index == 0 or samples[name][0].seconds < MAX_REPEATED_SECONDS:
                samples[name].append(benchmark())
    return {name: _summarize_samples(measurements) for name, measurements in samples.items()}


def _summarize_samples(samples: list[Measurement]) -> Measurement:
    median_seconds = statistics.median(sample.seconds for sample in samples)
    return Measurement(median_seconds, max(sample.peak_megabytes for sample in samples))


def build_peer_command(script_name: str, *arguments: object) -> list[object]:
    """Return the command that runs a script of this directory in the peers' virtual environment."""
    interpreter = Path(os.environ["GRMS_PEERS_VENV"], "bin", "python")
    return [interpreter, BENCHMARKS_DIRECTORY / script_name, *arguments]


def format_ratio(numerator: Measurement, denominator: Measurement) -> str:
    """Return the ratio of two times, such as `1.25x`."""
    return f"{numerator.seconds / denominator.seconds:.2f}x"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
