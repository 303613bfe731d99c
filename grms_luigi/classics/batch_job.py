"""An `MRJob` whose first mapper receives `(path, batch)` instead of `(None, line)`.

mrjob's overhead is microseconds per record, far more than these jobs' own work. A batch of many lines pays it once.
"""

import glob
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from mrjob.compat import jobconf_from_env
from mrjob.job import MRJob
from mrjob.parse import is_uri

from grms_luigi.classics.text_input import normalize_text
from grms_luigi.compat.mrjob_internals import add_to_distributed_cache, get_uploaded_path
from grms_luigi.errors import GrmsError
from grms_luigi.ingestion.discovery import discover_files
from grms_luigi.mapreduce.streaming.job_spec import MAX_BATCH_BYTES_JOBCONF
from grms_luigi.mapreduce.streaming.staging import SOURCE_MAP_NAME, strip_scheme, translate_missing_input
from grms_luigi.storage import get_storage

type InputStreams = Iterable[tuple[str, BinaryIO]]  # each file's path and content


def find_unique_suffixes(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to its shortest trailing components that no other path ends with."""
    suffixes_by_path = {}
    for path in paths:
        components = path.split("/")
        suffixes_by_path[path] = ["/".join(components[start:]) for start in reversed(range(len(components)))]
    suffix_counts = Counter(suffix for suffixes in suffixes_by_path.values() for suffix in suffixes)
    return {
        path: next((suffix for suffix in suffixes if suffix_counts[suffix] == 1), path)
        for path, suffixes in suffixes_by_path.items()
    }


class TextProtocol:
    """Records as `key TAB value`, without JSON's quotes and escapes."""

    def read(self, line: bytes) -> tuple[str, str]:
        key, _, value = line.decode().rstrip("\n").partition("\t")
        return key, value

    def write(self, key: str, value: object) -> bytes:
        return f"{key}\t{value}".encode()


class BatchJob(MRJob):
    """A batch is a string of whole lines."""

    OUTPUT_PROTOCOL: type = TextProtocol
    BATCH_BYTES = 1 << 16  # its words still fit in the processor's cache
    RECORD_DELIMITERS = b"\n\r"
    TAKES_MANY_FILES = True  # a batch carries its file's path, so a small file needs no mapper of its own

    @cached_property
    def batch_bytes(self) -> int:
        """`BATCH_BYTES`, or less if the runner limits memory."""
        return min(self.BATCH_BYTES, int(jobconf_from_env(MAX_BATCH_BYTES_JOBCONF, self.BATCH_BYTES)))

    def read_chunks(self, stream: BinaryIO) -> Iterator[bytes]:
        """Yield chunks of about `batch_bytes` that end at a record boundary."""
        partial_record: list[bytes | memoryview] = []
        while block := stream.read(self.batch_bytes):
            boundary = max(map(block.rfind, self.RECORD_DELIMITERS)) + 1
            if boundary:
                yield b"".join([*partial_record, memoryview(block)[:boundary]])
                partial_record.clear()
            partial_record.append(block[boundary:])
        yield b"".join(partial_record)

    def read_mapper_input(self, inputs: InputStreams) -> Iterator[tuple[Any, Any]]:
        """Yield the key and value of each call of the first mapper."""
        for path, stream in inputs:
            for chunk in self.read_chunks(stream):
                yield path, normalize_text(path, chunk).decode()

    def read_reducer_input(self, stream: BinaryIO, step_num: int) -> Iterator[tuple[Any, Any]]:
        decode, _ = self.pick_protocols(step_num, "reducer")
        return (decode(line.rstrip(b"\r\n")) for line in stream)

    def run_mapper(self, step_num: int = 0) -> None:
        if step_num:
            super().run_mapper(step_num)
        else:
            self.write_pairs(self.map_pairs(self.read_mapper_input(self._open_inputs())), step_num, "mapper")

    def run_reducer(self, step_num: int = 0) -> None:
        pairs = (pair for _, stream in self._open_inputs() for pair in self.read_reducer_input(stream, step_num))
        self.write_pairs(self.reduce_pairs(pairs, step_num), step_num, "reducer")

    def write_pairs(self, pairs: Iterator[tuple[Any, Any]], step_num: int, phase: str) -> None:
        """Write as mrjob does, with fewer calls per line."""
        _, encode = self.pick_protocols(step_num, phase)
        self.stdout.writelines(encode(key, value) + b"\n" for key, value in pairs)

    def _open_inputs(self) -> InputStreams:
        for path in self.options.args or ["-"]:  # a runner feeds stdin; a user may name files
            uri = jobconf_from_env("mapreduce.map.input.file", "stdin") if path == "-" else path
            with self.stdin if path == "-" else open(path, "rb") as stream:
                yield self.get_source_path(uri), stream

    @cached_property
    def _source_paths(self) -> dict[str, str]:
        source_map = Path(SOURCE_MAP_NAME)
        return json.loads(source_map.read_bytes()) if source_map.exists() else {}

    def get_source_path(self, uri: str) -> str:
        """Return the user's path of an input. The task may have received a copy under another name."""
        path = strip_scheme(uri)
        return self._source_paths.get(path, path)

    @cached_property
    def _short_names(self) -> dict[str, str]:
        return find_unique_suffixes(self._source_paths.values())

    def get_short_name(self, path: str) -> str:
        """Return the shortest suffix of `path` that distinguishes it from the other inputs."""
        return self._short_names.get(path) or Path(path).name

    def resolve_input_arguments(self) -> tuple[list[str], list[str]]:
        """Return the files that the job's arguments match, and the arguments that only mrjob can read."""
        paths = set[str]()
        other_arguments = []
        for argument in self._input_arguments:
            if argument == "-" or (is_uri(argument) and not get_storage(argument).is_on_cluster):
                other_arguments.append(argument)
            else:
                with translate_missing_input(argument):
                    paths.update(file.path for file in discover_files(argument))
        return sorted(paths), other_arguments

    def load_args(self, args: list[str]) -> None:
        super().load_args(args)
        self._input_arguments = self.options.args  # as typed: `make_runner` replaces them with escaped patterns

    def make_runner(self) -> Any:
        """Create mrjob's own runner, and list the input files for the mappers as `MRJobTask` would."""
        paths, other_arguments = self.resolve_input_arguments()
        self.options.args = [*map(glob.escape, paths), *other_arguments]
        runner = super().make_runner()
        source_paths = {strip_scheme(get_uploaded_path(runner, path)): path for path in paths}
        add_to_distributed_cache(runner, SOURCE_MAP_NAME, json.dumps(source_paths))
        return runner

    def run_job(self) -> None:
        try:
            super().run_job()
        except GrmsError as error:
            sys.exit(str(error))
