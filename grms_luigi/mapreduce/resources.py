"""Where a job runs, and how much memory and how many cores it may use."""

import math
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from grms_luigi.config.fields import (
    SettingEffect,
    SettingGroup,
    build_choice_parser,
    build_number_parser,
    define_setting,
)

LIBRARY_BYTES = 350 << 20  # Python, polars, numba and their allocators' overhead
DEFAULT_HADOOP_TASK_BYTES = 1 << 30
MAX_HADOOP_BLOCK_BYTES = 96 << 20  # Hadoop's JVM holds several copies of a block
MAX_EMBEDDED_BLOCK_BYTES = 512 << 20
SMALL_PARTITION_BYTES = 32 << 20  # beside LIBRARY_BYTES, a smaller partition saves no memory
SMALL_PARTITION_FRACTION = 1 / 16  # of the job's data
UNIT_BYTES = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<unit>[KMGT])(?:i?B)?|B)", text, re.IGNORECASE)
    if not match or float(match["number"]) == 0:
        raise ValueError("a size with its unit, such as 4G or 512M")
    unit = match["unit"] or ""
    return math.ceil(float(match["number"]) * UNIT_BYTES[unit.upper()])


def get_min_memory_bytes() -> int:
    """Return the smallest `memory` that a process can meet. Tests lift the limit, to partition small logs."""
    return 0 if os.environ.get("GRMS_TEST_SMALL_MEMORY") else LIBRARY_BYTES


def _validate_size(text: str) -> str:
    if _parse_size(text) < get_min_memory_bytes():
        raise ValueError(f"at least {LIBRARY_BYTES >> 20}M, which Python and the libraries take")
    return text


@dataclass(frozen=True)
class RunnerSettings(SettingGroup):
    workdir: str = define_setting(
        "grms-work", str, "where steps keep their outputs, local or hdfs://", effect=SettingEffect.RESOURCE
    )
    runner: str = define_setting(
        "embedded", build_choice_parser("embedded", "hadoop"), "embedded or hadoop", effect=SettingEffect.RESOURCE
    )
    memory: str | None = define_setting(
        None, _validate_size, "such as 4G (default: half of what the process may use)", effect=SettingEffect.RESOURCE
    )
    threads: int | None = define_setting(
        None,
        build_number_parser(int, 1, 1024),
        "default: all the cores that the process may use",
        effect=SettingEffect.RESOURCE,
    )

    @property
    def memory_bytes(self) -> int | None:
        return _parse_size(self.memory) if self.memory else None


def _read_cgroup_limits(*file_names: str) -> list[int]:
    """Return the numbers in a container's cgroup files, or an empty list if they set no limit."""
    with suppress(OSError, ValueError):
        limits = [int(word) for name in file_names for word in Path("/sys/fs/cgroup", name).read_text().split()]
        if min(limits) > 0:
            return limits
    return []


def get_usable_memory() -> int:
    import psutil

    container_limits = _read_cgroup_limits("memory.max") + _read_cgroup_limits("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *container_limits])


def get_usable_cores() -> int:
    core_count = os.process_cpu_count() or 1
    limits = _read_cgroup_limits("cpu.max") or _read_cgroup_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if not limits:
        return core_count
    quota, period = limits
    return max(1, min(core_count, round(quota / period)))


@dataclass(frozen=True)
class ResourceBudget:
    memory_bytes: int  # for the whole process: the embedded runner's, or one Hadoop task's
    thread_count: int  # the map or reduce calls that share that memory
    min_partition_count: int  # keeps every core busy. A Hadoop task takes seconds to start, so there size decides
    max_block_bytes: int

    @classmethod
    def from_settings(cls, settings: RunnerSettings) -> Self:
        if settings.runner == "hadoop":
            memory_bytes = settings.memory_bytes or DEFAULT_HADOOP_TASK_BYTES
            return cls(memory_bytes, 1, settings.threads or 1, MAX_HADOOP_BLOCK_BYTES)
        memory_bytes = settings.memory_bytes or get_usable_memory() // 2
        thread_count = settings.threads or get_usable_cores()
        return cls(memory_bytes, thread_count, thread_count, MAX_EMBEDDED_BLOCK_BYTES)

    @property
    def data_bytes(self) -> int:
        return max(self.memory_bytes - LIBRARY_BYTES, self.memory_bytes // 4)

    @property
    def shuffle_bytes(self) -> int:
        return self.data_bytes // 4

    @property
    def call_bytes(self) -> int:
        """The memory that one map or reduce call may hold."""
        return max(1, (self.data_bytes - self.shuffle_bytes) // self.thread_count)

    def release_freed_memory(self) -> None:
        """Make glibc return what earlier jobs' threads freed. That takes time, so only above half the budget."""
        import ctypes

        import psutil

        if sys.platform == "linux" and psutil.Process().memory_info().rss > self.memory_bytes // 2:
            with suppress(AttributeError):  # musl neither has nor needs this function
                ctypes.CDLL(None).malloc_trim(0)

    def get_partition_bytes(self, total_bytes: float, max_bytes: float) -> int:
        """Return how much of a job's `total_bytes` one call processes, when more than `max_bytes` gains nothing."""
        min_bytes = min(total_bytes * SMALL_PARTITION_FRACTION, SMALL_PARTITION_BYTES)
        affordable_bytes = max(self.call_bytes, min_bytes)
        return max(1, int(min(max_bytes, affordable_bytes)))

    def get_partition_count(self, total_bytes: float, max_bytes: float) -> int:
        """Return a multiple of `min_partition_count`, so that no core is idle in the last round."""
        partition_bytes = self.get_partition_bytes(total_bytes, max_bytes)
        round_count = math.ceil(total_bytes / partition_bytes / self.min_partition_count)
        return max(1, round_count) * self.min_partition_count
