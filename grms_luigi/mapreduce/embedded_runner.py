"""The runner that maps, shuffles and reduces blocks on this process's threads."""

import copy
import mmap
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from itertools import takewhile

from grms_luigi.compat.contrib import hadoop
from grms_luigi.mapreduce.block import Block, decode_block, release_mapped_pages
from grms_luigi.mapreduce.block_job import BlockJob, KeyedBlocks, MapInput
from grms_luigi.mapreduce.part_file import PartWriter, read_part, write_part
from grms_luigi.storage import get_storage


class Shuffle:
    """Groups blocks by key: in memory up to `capacity_bytes`, and beyond that in a file in `spill_directory`."""

    def __init__(self, capacity_bytes: int, spill_directory: str | None = None) -> None:
        self._free_bytes = capacity_bytes
        self._lock = threading.Lock()
        self._entries: dict[int, list[Block | slice]] = defaultdict(list)  # a slice is a range of the spill file
        self._spill_writer = PartWriter(tempfile.TemporaryFile(dir=spill_directory))  # noqa: SIM115 (see close)

    def add_block(self, key: int, block: Block) -> None:
        block_bytes = block.get_resident_bytes()
        with self._lock:
            if block_bytes <= self._free_bytes:
                self._free_bytes -= block_bytes
                self._entries[key].append(block)
            else:
                self._entries[key].append(self._spill_writer.write(block))

    def list_keys(self) -> list[int]:
        return sorted(self._entries)

    def pop_blocks(self, key: int) -> Iterator[Block]:
        """Remove and yield the blocks of `key`, decoding spilled ones one at a time."""
        spill_file = self._spill_writer.file
        with self._lock:
            spill_file.flush()
            # Each key has its own mapping, so that the pages are released when its reducer ends.
            spilled_data = memoryview(mmap.mmap(spill_file.fileno(), 0, access=mmap.ACCESS_READ))
            entries = self._entries.pop(key)
        release_mapped_pages(entry for entry in entries if isinstance(entry, Block))
        while entries:
            entry = entries.pop()
            yield decode_block(spilled_data[entry]) if isinstance(entry, slice) else entry

    def close(self) -> None:
        self._spill_writer.file.close()


class EmbeddedRunner(hadoop.JobRunner):
    def run_job(self, job: BlockJob) -> None:
        job.budget.release_freed_memory()
        map_inputs = job.get_map_inputs()
        self._job = copy.copy(job)  # as on a node, what `init_hadoop` loads is freed when the job ends
        self._job.init_hadoop()
        self._cancelled = threading.Event()
        if job.reducer is NotImplemented:
            self._run_phase("mapped", self._map_to_part, list(enumerate(map_inputs)), progress_range=(0, 1))
        else:
            self._map_and_reduce(map_inputs)
        job.budget.release_freed_memory()

    def _map_and_reduce(self, map_inputs: Sequence[MapInput]) -> None:
        def map_to_shuffle(map_input: MapInput) -> None:
            for key, block in self._map_input(map_input):
                shuffle.add_block(key, block)

        def reduce_to_part(key: int) -> None:
            self._write_part(key, self._job.reducer(key, shuffle.pop_blocks(key)))

        scratch_directory = self._job.scratch_directory
        spill_directory = scratch_directory if get_storage(scratch_directory).is_local else None
        with closing(Shuffle(self._job.budget.shuffle_bytes, spill_directory)) as shuffle:
            self._run_phase("mapped", map_to_shuffle, map_inputs, progress_range=(0, 0.5))
            self._run_phase("reduced", reduce_to_part, shuffle.list_keys(), progress_range=(0.5, 1))

    def _map_to_part(self, indexed_input: tuple[int, MapInput]) -> None:
        part_index, map_input = indexed_input
        self._write_part(part_index, (block for _, block in self._map_input(map_input)))

    def _iterate_until_cancelled[ValueT](self, values: Iterable[ValueT]) -> Iterator[ValueT]:
        return takewhile(lambda _: not self._cancelled.is_set(), values)

    def _map_input(self, map_input: MapInput) -> KeyedBlocks:
        blocks = read_part(map_input) if isinstance(map_input, str) else [map_input]
        for block in blocks:
            yield from self._iterate_until_cancelled(self._job.mapper(block))

    def _write_part(self, part_index: int, blocks: Iterable[Block]) -> None:
        write_part(f"{self._job.temporary_output.path}/part-{part_index:05}", self._iterate_until_cancelled(blocks))

    def _run_phase[InputT](
        self,
        label: str,
        function: Callable[[InputT], None],
        inputs: Sequence[InputT],
        progress_range: tuple[float, float],
    ) -> None:
        """Call `function` on each of `inputs` in a thread pool. The first error cancels the other calls."""
        start_fraction, end_fraction = progress_range
        with ThreadPoolExecutor(self._job.budget.thread_count) as pool:
            futures = [pool.submit(function, value) for value in inputs]
            try:
                for done_count, future in enumerate(as_completed(futures), 1):
                    future.result()
                    fraction = start_fraction + (end_fraction - start_fraction) * done_count / len(inputs)
                    self._job.report_progress(f"{label} {done_count} of {len(inputs)}", fraction)
            except BaseException:
                self._cancelled.set()
                pool.shutdown(cancel_futures=True)
                raise
