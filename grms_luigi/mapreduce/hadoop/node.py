"""A block job's map or reduce task, on a node.

In Streaming's `rawbytes` format a record is a key and a value, each preceded by its length in four bytes.
"""

import os
import struct
import sys
import threading
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import BinaryIO, TextIO

from luigi.configuration import get_config

from grms_luigi.errors import JobError
from grms_luigi.mapreduce.block import Block, decode_block, encode_block
from grms_luigi.mapreduce.block_job import BlockJob
from grms_luigi.mapreduce.embedded_runner import Shuffle
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.storage.hdfs.cluster_config import get_luigi_setting

HEARTBEAT_INTERVAL_SECONDS = 2
HASH_BASE = 31
HDFS_KEYS = (("hdfs", "client"), ("hdfs", "namenode_host"), ("hdfs", "namenode_port"), ("hadoop", "command"))
_LENGTH = struct.Struct(">i")

type Records = Iterator[tuple[bytes, Block]]


def encode_key(key: int, reducer_count: int) -> bytes:
    """Return four bytes that Hadoop sends to reducer `key`. Its hash reads them as digits in base 31, after a 1."""
    if not 0 <= key < reducer_count:
        raise ValueError(f"key={key} is not in the range of reducer_count={reducer_count}")
    number = (key - HASH_BASE**4) % reducer_count
    return bytes(number // HASH_BASE**exponent % HASH_BASE for exponent in (3, 2, 1, 0))


def get_side_directory(name: str) -> str:
    return f"side-{name}"


def _read_field(stream: BinaryIO) -> bytes | None:
    prefix = stream.read(_LENGTH.size)
    if not prefix:
        return None
    (length,) = _LENGTH.unpack(prefix)
    data = stream.read(length)
    if len(data) != length:
        raise EOFError("Hadoop's stream ended inside a block")
    return data


def _build_routing_error(cause: str) -> JobError:
    return JobError(f"Hadoop {cause}, which would make the result wrong. Look for a property that overrides GRMS's.")


def read_records(stream: BinaryIO, expected_keys: Container[bytes] | None = None) -> Records:
    while (key := _read_field(stream)) is not None:
        if expected_keys is not None and key not in expected_keys:
            raise _build_routing_error("sent a reducer another reducer's key")
        yield key, decode_block(memoryview(_read_field(stream) or b""))


def _write_records(records: Iterable[tuple[bytes, Block]], stdout: TextIO) -> None:
    with os.fdopen(os.dup(stdout.fileno()), "wb") as stream:
        os.dup2(sys.stderr.fileno(), stdout.fileno())  # a stray print would otherwise corrupt the records
        for key, block in records:
            buffers = encode_block(block)
            stream.writelines([_LENGTH.pack(len(key)), key, _LENGTH.pack(sum(map(len, buffers))), *buffers])


def _send_heartbeats() -> None:
    """Report a status periodically. Hadoop kills a task that is silent for ten minutes, as a long kernel is."""
    while True:
        os.write(sys.stderr.fileno(), b"reporter:status:working\n")
        time.sleep(HEARTBEAT_INTERVAL_SECONDS)


class BlockProgram:
    """Created on the driver, and called on a node by `mrrunner.py`. `reducer_count` is the number of Hadoop tasks."""

    def __init__(self, job: BlockJob, reducer_count: int) -> None:
        self._job = job
        self._reducer_count = reducer_count
        self._hdfs_config = {key: get_luigi_setting(*key) for key in HDFS_KEYS}

    def _setup_remote(self) -> None:
        threading.Thread(target=_send_heartbeats, daemon=True).start()
        for (section, key), value in self._hdfs_config.items():
            get_config().set(section, key, value.replace("%", "%%"))
        actual_count = int(os.environ["mapreduce_job_reduces"])  # noqa: SIM112
        if actual_count != self._reducer_count:
            raise _build_routing_error(
                f"gave {self._job.task_family} {actual_count} reducers instead of {self._reducer_count}"
            )
        side_data = {name: JobOutput(get_side_directory(name)) for name in self._job.plan.side_data}
        self._job.plan = replace(self._job.plan, side_data=side_data)

    def run_mapper(self, stdin: TextIO, stdout: TextIO) -> None:
        _write_records(self._map_records(stdin), stdout)

    def run_reducer(self, stdin: TextIO, stdout: TextIO) -> None:
        _write_records(self._reduce_records(stdin), stdout)

    def _read_input(self, stdin: TextIO, expected_keys: Container[bytes] | None = None) -> Records:
        """Yield the task's records. The job is initialized at the first one, so a task with none loads nothing."""
        for index, record in enumerate(read_records(stdin.buffer, expected_keys)):
            if index == 0:
                self._job.init_hadoop()
            yield record

    def _map_records(self, stdin: TextIO) -> Records:
        is_map_only = self._job.reducer is NotImplemented
        for _, input_block in self._read_input(stdin):
            for key, block in self._job.mapper(input_block):
                yield b"" if is_map_only else encode_key(key, self._job.plan.reducer_count), block

    def _reduce_records(self, stdin: TextIO) -> Records:
        partition = int(os.environ["mapreduce_task_partition"])  # noqa: SIM112
        key_count = self._job.plan.reducer_count
        # A task reduces one key, or all of them if it is the only reducer.
        keys = {encode_key(key, key_count): key for key in range(partition, key_count, self._reducer_count)}
        with closing(Shuffle(self._job.budget.shuffle_bytes, os.getcwd())) as shuffle:
            for encoded_key, block in self._read_input(stdin, keys):
                shuffle.add_block(keys[encoded_key], block)
            for key in shuffle.list_keys():
                for output_block in self._job.reducer(key, shuffle.pop_blocks(key)):
                    yield b"", output_block
