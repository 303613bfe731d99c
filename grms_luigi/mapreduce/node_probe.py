"""The smallest job that shows whether a node can run GRMS."""

import platform
import socket
import sys
from dataclasses import dataclass
from importlib import import_module

from grms_luigi.mapreduce.block import Block
from grms_luigi.mapreduce.block_job import KeyedBlocks, MapInput
from grms_luigi.mapreduce.part_file import read_parts
from grms_luigi.mapreduce.task import MapReduceTask
from grms_luigi.storage import get_storage

LAZY_LIBRARIES = ("numba", "python_calamine")


@dataclass(frozen=True, eq=False)
class TextBlock(Block):
    text: str


class NodeProbe(MapReduceTask):
    format_version = 2

    def get_fingerprint_inputs(self) -> object:
        return None

    def get_map_inputs(self) -> list[MapInput]:
        return [TextBlock("")]

    def mapper(self, _: TextBlock) -> KeyedBlocks:
        for library in LAZY_LIBRARIES:
            import_module(library)
        get_storage(self.scratch_directory).list_entries(self.scratch_directory)  # step 1's mappers read HDFS directly
        yield 0, TextBlock(f"Python {platform.python_version()} at {sys.executable} on {socket.gethostname()}")

    def describe_node(self) -> str:
        """Run the job, and return the Python version, executable and host of the node that ran it."""
        self.run()
        return next(read_parts(self.output().list_parts())).text
