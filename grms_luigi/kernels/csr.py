"""The compressed sparse row matrix that the kernels exchange, and operations on its offsets."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class CsrMatrix(NamedTuple):
    """Row r has the entries from `offsets[r]` to `offsets[r + 1]` of `columns` and `values`."""

    offsets: Array
    columns: Array
    values: Array

    def as_readonly(self) -> CsrMatrix:
        return CsrMatrix(*map(make_readonly, self))

    def filter_entries(self, mask: Array) -> CsrMatrix:
        if mask.all():
            return self
        return CsrMatrix(filter_offsets(self.offsets, mask), self.columns[mask], self.values[mask])


def compute_offsets(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand_row_indices(offsets: Array) -> Array:
    """Return the row index of each entry."""
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.uint32), np.diff(offsets))


def locate_row_entries(offsets: Array, rows: Array) -> tuple[Array, Array]:
    """Return the offsets of the submatrix made of `rows`, and the original index of each of its entries."""
    starts = offsets[rows].astype(np.int64)
    lengths = offsets[rows + 1] - starts
    new_offsets = compute_offsets(lengths)
    entry_indices = np.repeat(starts - new_offsets[:-1], lengths)
    entry_indices += np.arange(len(entry_indices))
    return new_offsets, entry_indices


def filter_offsets(offsets: Array, mask: Array) -> Array:
    """Return the offsets that remain when only the entries in `mask` are kept."""
    if 2 * np.count_nonzero(mask) < len(mask):
        return np.searchsorted(np.flatnonzero(mask), offsets)
    return offsets - np.searchsorted(np.flatnonzero(~mask), offsets)


def split_by_size(sizes: Array, max_size: int) -> list[tuple[int, int]]:
    """Split the indexes of `sizes` into (start, stop) ranges that sum to about `max_size`, or hold one larger size."""
    range_indices = compute_offsets(sizes)[:-1] // max(1, max_size)
    inner_edges = np.flatnonzero(np.diff(range_indices)) + 1
    return [(start, stop) for start, stop in pairwise([0, *inner_edges.tolist(), len(sizes)]) if stop > start]


def downcast_counts(counts: Array) -> Array:
    """Convert non-negative integers to the smallest type that holds them."""
    return counts.astype(np.min_scalar_type(int(counts.max(initial=0))))


def make_readonly(array: Array) -> Array:
    """Return a read-only view. numba compiles again for each combination of read-only and writable arguments."""
    view = array.view()
    view.flags.writeable = False
    return view
