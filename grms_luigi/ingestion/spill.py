"""Frames on the local disk, for groupings and joins that need not fit in memory."""

import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

import polars as pl


class PartitionedSpillStore:
    """Frames on disk, in partitions that fit in memory one at a time."""

    def __init__(self, parent_directory: str, partition_count: int = 1) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=parent_directory))
        self.partition_count = partition_count
        self._empty_frame = pl.DataFrame()

    def append_frame(self, rows: pl.DataFrame, partition_index: int = 0) -> None:
        self._empty_frame = pl.DataFrame(schema=rows.schema)
        with open(self.directory / str(partition_index), "ab") as file:
            pickle.dump(rows, file, pickle.HIGHEST_PROTOCOL)

    def partition_by_hash(self, rows: pl.DataFrame, key_column: str) -> None:
        """Append `rows`. Equal keys go to the same partition of every store with this `partition_count`."""
        self._empty_frame = pl.DataFrame(schema=rows.schema)
        indexed_rows = rows.with_columns((pl.col(key_column).hash() % self.partition_count).alias("\tpartition"))
        self.partition_by_index(indexed_rows, "\tpartition")

    def partition_by_index(self, rows: pl.DataFrame, index_column: str) -> None:
        """Append each row, without `index_column`, to the partition that this column numbers."""
        for (index,), frame in rows.partition_by(index_column, include_key=False, as_dict=True).items():
            self.append_frame(frame, index)

    def read_frames(self, partition_index: int = 0) -> Iterator[pl.DataFrame]:
        """Yield a partition's frames as they were appended."""
        path = self.directory / str(partition_index)
        if path.exists():
            with open(path, "rb") as file:
                while file.peek(1):
                    yield pickle.load(file)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield every partition as one frame, empty ones too."""
        for index in range(self.partition_count):
            yield pl.concat([self._empty_frame, *self.read_frames(index)], rechunk=True)
