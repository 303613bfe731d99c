"""Small block jobs. They are outside the test modules, since the nodes import them."""

import os
import signal
import socket
import sys
import time
from dataclasses import dataclass

import luigi
import numpy as np
import polars as pl

from grms_luigi.compat.contrib import hadoop
from grms_luigi.errors import InputError, StorageError
from grms_luigi.mapreduce.block import Block
from grms_luigi.mapreduce.block_job import JobPlan
from grms_luigi.mapreduce.part_file import read_parts
from grms_luigi.mapreduce.task import MapReduceTask
from grms_luigi.storage import get_storage

WORDS = ['"', "a,b", "商品", "\t\n\0"]


@dataclass(frozen=True, eq=False)
class NumberBlock(Block):
    values: np.ndarray
    words: pl.DataFrame | None = None
    payload: object = None


class ToyJob(MapReduceTask):
    """One mapper, which yields a block with the result of `compute_payload`."""

    def get_fingerprint_inputs(self):
        return None

    def get_map_inputs(self):
        return [NumberBlock(np.arange(3))]

    def mapper(self, block):
        yield 0, NumberBlock(block.values, payload=self.compute_payload())

    def read_blocks(self):
        return list(read_parts(self.output().list_parts()))


class SourceJob(ToyJob):
    """The numbers below 200,000, in two parts of ten blocks. It is map-only, so its keys are ignored."""

    def get_map_inputs(self):
        return [NumberBlock(np.arange(start, start + 100_000)) for start in (0, 100_000)]

    def mapper(self, block):
        for values in np.split(block.values, 10):
            yield -7, NumberBlock(values, pl.DataFrame({"word": WORDS}))


class RemainderSumJob(ToyJob):
    """Sums the numbers by their remainder modulo 4. Key 1 gets no block."""

    def requires(self):
        return self.clone_as(SourceJob)

    def init_local(self):
        return JobPlan(reducer_count=4, side_data={"source": self.input()})

    def get_map_inputs(self):
        return [*self.input().list_parts(), NumberBlock(np.array([1_000_000]))]

    def init_hadoop(self):
        side_blocks = read_parts(self.plan.side_data["source"].list_parts())
        self.side_block_count = len(list(side_blocks))

    def mapper(self, block):
        print("a stray line")
        for key in (0, 2, 3):
            yield key, NumberBlock(block.values[block.values % 4 == key], block.words)

    def reducer(self, key, blocks):
        blocks = list(blocks)
        words = pl.concat(block.words for block in blocks if block.words is not None).unique().sort("word")
        total = sum(block.values.sum() for block in blocks)
        yield NumberBlock(np.array([total]), words, [key, len(blocks), self.side_block_count, self.settings.threads])


class CheapReducerJob(RemainderSumJob):
    has_cheap_reducer = True

    def get_map_inputs(self):
        return self.input().list_parts()


class AuxiliaryJob(RemainderSumJob):
    is_auxiliary = True


class NoInputJob(ToyJob):
    def get_map_inputs(self):
        return []


class NoOutputJob(ToyJob):
    def mapper(self, block):
        yield from ()

    def reducer(self, key, blocks):
        raise AssertionError("no key has a block")


class SkippedJob(ToyJob):
    def init_local(self):
        return JobPlan(is_skipped=True)


class OverriddenReducerCountJob(NoOutputJob):
    """Simulates a cluster whose config overrides the job's."""

    def extra_streaming_arguments(self):
        return [("-numReduceTasks", "2")]


class LargeBlockJob(ToyJob):
    """Two blocks of 160 MB, which is more than a reducer keeps in memory."""

    def mapper(self, block):
        for factor in (1, 2):
            yield 0, NumberBlock(factor * np.arange(20_000_000))

    def reducer(self, key, blocks):
        yield NumberBlock(sum(block.values for block in blocks))


class InputErrorJob(ToyJob):
    def compute_payload(self):
        raise InputError("Line 7 of 商品.csv is malformed.")


class KeyErrorJob(ToyJob):
    def compute_payload(self):
        return {}["no such key"]


def get_attempt_index():
    return int(os.environ["mapreduce_task_attempt_id"].rpartition("_")[2])  # noqa: SIM112


class FailingTwiceJob(ToyJob):
    """In the first attempt the input's NameNode does not answer, and the second attempt is killed."""

    def compute_payload(self):
        attempt_index = get_attempt_index()
        if attempt_index == 0:
            with socket.socket() as unlistening_socket:
                unlistening_socket.bind(("127.0.0.1", 0))
                path = f"hdfs://127.0.0.1:{unlistening_socket.getsockname()[1]}/log.csv"
                try:
                    get_storage(path).open_reader(path)
                except OSError:
                    raise StorageError(f"Cannot read {path}.") from None
        if attempt_index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return attempt_index

    def mapper(self, block):
        yield 0, NumberBlock(np.arange(100_000))  # larger than any buffer, so that Hadoop receives it
        yield from super().mapper(block)


class StragglerJob(ToyJob):
    """The last of three mappers stalls in its first attempt, after it has sent its block."""

    def get_map_inputs(self):
        return [NumberBlock(np.arange(100_000), payload=mapper_index) for mapper_index in range(3)]

    def mapper(self, block):
        yield 0, NumberBlock(block.values, payload=[block.payload, get_attempt_index()])
        if block.payload == 2 and get_attempt_index() == 0:
            time.sleep(300)

    def reducer(self, key, blocks):
        yield from blocks


class SleepJob(ToyJob):
    """Stays silent for `seconds`, and returns the job's properties."""

    seconds = luigi.IntParameter(default=0)

    def compute_payload(self):
        time.sleep(self.seconds)
        return {name: value for name, value in os.environ.items() if name.startswith("mapreduce_")}


class KernelJob(ToyJob):
    """Reports where its Python is, and whether it had to compile a kernel."""

    def compute_payload(self):
        from support.toy_kernel import double_number

        assert double_number(21) == 42
        return {"prefix": sys.prefix, "polars": pl.__file__, "compiled": bool(double_number.stats.cache_misses)}


class PlainLuigiJob(hadoop.JobTask):
    """A user's job that counts lines on Luigi's own runner."""

    directory = luigi.Parameter()
    n_reduce_tasks = 1

    def input_hadoop(self):
        return luigi.contrib.hdfs.HdfsTarget(f"{self.directory}/lines")

    def output(self):
        return luigi.contrib.hdfs.HdfsTarget(f"{self.directory}/counts")

    def mapper(self, line):
        yield line, 1

    def reducer(self, line, counts):
        yield line, sum(counts)

    combiner = reducer
