"""Grouping and aggregation by integer key, in linear time."""

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix, compute_offsets, make_readonly
from grms_luigi.kernels.jit import compile_kernel

_MAX_INITIAL_CAPACITY = 1 << 17
_SLOTS_PER_HASH = 4


@compile_kernel
def _factorize_hashes(hashes: Array, slots: Array, codes: Array, distinct_hashes: Array, first_rows: Array) -> int:
    """Return the distinct count, or -1 if the open-addressing table is full. A slot holds a code plus one."""
    slot_mask = np.uint64(len(slots) - 1)
    distinct_count = 0
    for row in range(len(hashes)):
        slot = hashes[row] & slot_mask
        while slots[slot] and distinct_hashes[np.uint32(slots[slot] - 1)] != hashes[row]:
            slot = (slot + np.uint64(1)) & slot_mask
        if not slots[slot]:
            if distinct_count == len(distinct_hashes):
                return -1
            distinct_hashes[distinct_count] = hashes[row]
            first_rows[distinct_count] = row
            distinct_count += 1
            slots[slot] = distinct_count
        codes[row] = slots[slot] - 1
    return distinct_count


def factorize_hashes(hashes: Array) -> tuple[Array, Array]:
    """Return each hash's code, in order of first appearance, and the first row of each code."""
    codes = np.empty(len(hashes), np.uint32)
    capacity = min(_MAX_INITIAL_CAPACITY, 1 << len(hashes).bit_length())
    while True:
        distinct_hashes = np.empty(capacity, np.uint64)
        first_rows = np.empty(capacity, np.uint32)
        slots = np.zeros(_SLOTS_PER_HASH * capacity, np.uint32)
        distinct_count = _factorize_hashes(make_readonly(hashes), slots, codes, distinct_hashes, first_rows)
        if distinct_count >= 0:
            return codes, first_rows[:distinct_count]
        capacity *= 4


@compile_kernel
def _add_by_key(keys: Array, values: Array, sums: Array) -> None:
    for index in range(len(keys)):
        sums[keys[index]] += values[index]


def sum_by_key(keys: Array, key_count: int, values: Array) -> Array:
    """Sum `values` by key. `np.bincount` would first copy and scan the keys."""
    sums = np.zeros(key_count)
    _add_by_key(make_readonly(keys), make_readonly(values), sums)
    return sums


def count_by_key(keys: Array, key_count: int) -> Array:
    counts = np.zeros(key_count, np.int64)
    _add_by_key(make_readonly(keys), np.broadcast_to(1, len(keys)), counts)
    return counts


@compile_kernel
def _update_ranges(keys: Array, values: Array, mask: Array, minima: Array, maxima: Array) -> None:
    for index in range(len(keys)):
        if mask[index]:
            key, value = keys[index], values[index]
            minima[key], maxima[key] = min(minima[key], value), max(maxima[key], value)


def compute_range_by_key(keys: Array, key_count: int, values: Array, mask: Array) -> tuple[Array, Array]:
    """Return each key's minimum and maximum over the uint32 `values` in `mask`."""
    minima = np.full(key_count, np.iinfo(np.uint32).max, np.uint32)
    maxima = np.zeros(key_count, np.uint32)
    _update_ranges(make_readonly(keys), make_readonly(values), make_readonly(mask), minima, maxima)
    return minima, maxima


@compile_kernel
def add_table_rows(keys: Array, table_rows: Array, table: Array, sums: Array) -> None:
    """Add row `table_rows[i]` of `table` to row `keys[i]` of `sums`, for every i."""
    for index in range(len(keys)):
        for column in range(table.shape[1]):
            sums[keys[index], column] += table[table_rows[index], column]


@compile_kernel
def _scatter_values(keys: Array, values: Array, cursors: Array, output: Array) -> None:
    for index in range(len(keys)):
        output[np.uint64(cursors[keys[index]])] = values[index]
        cursors[keys[index]] += 1


def group_by_key(keys: Array, key_count: int, values: Array) -> tuple[Array, Array]:
    """Return each key's offset, and `values` after a stable counting sort by key. Keys and values are uint32."""
    offsets = compute_offsets(count_by_key(keys, key_count))
    sorted_values = np.empty_like(values)
    _scatter_values(make_readonly(keys), make_readonly(values), offsets.copy(), sorted_values)
    return offsets, sorted_values


@compile_kernel
def _merge_entries(offsets: Array, order: Array, columns: Array, entry_indices: Array, merged_columns: Array) -> int:
    """Return the number of merged entries, and rewrite `offsets` to count them."""
    merged_count = start = 0
    for row in range(len(offsets) - 1):
        previous_column = np.int64(-1)
        for index in range(start, offsets[row + 1]):
            column = np.int64(columns[order[index]])
            merged_count += column != previous_column
            entry_indices[order[index]] = merged_count - 1
            merged_columns[merged_count - 1] = column
            previous_column = column
        start = offsets[row + 1]
        offsets[row + 1] = merged_count
    return merged_count


def merge_duplicate_entries(rows: Array, columns: Array, shape: tuple[int, int]) -> tuple[Array, Array, Array]:
    """Merge entries with equal row and column. Return CSR offsets and columns, and each input entry's new index."""
    _, order = group_by_key(columns, shape[1], np.arange(len(rows), dtype=np.uint32))
    offsets, order = group_by_key(rows.take(order), shape[0], order)
    entry_indices = np.empty(len(rows), np.uint32)
    merged_columns = np.empty(len(rows), np.uint32)
    merged_count = _merge_entries(offsets, order, make_readonly(columns), entry_indices, merged_columns)
    return offsets, merged_columns[:merged_count], entry_indices


@compile_kernel
def _copy_rows(offsets: Array, columns: Array, rows: Array, output: Array) -> None:
    end = np.uint64(0)
    for row in rows:
        for column in columns[offsets[row] : offsets[row + 1]]:
            output[end] = column
            end += np.uint64(1)


def take_rows(offsets: Array, columns: Array, rows: Array) -> tuple[Array, Array]:
    """Return the offsets and columns of the submatrix made of `rows`."""
    new_offsets = compute_offsets(np.diff(offsets).take(rows))
    new_columns = np.empty(new_offsets[-1], columns.dtype)
    _copy_rows(make_readonly(offsets), make_readonly(columns), rows, new_columns)
    return new_offsets, new_columns


@compile_kernel
def _scatter_rows(offsets: Array, columns: Array, cursors: Array, increments: Array, output: Array) -> None:
    for row in range(len(offsets) - 1):
        for column in columns[offsets[row] : offsets[row + 1]]:
            output[cursors[column]] = row
            cursors[column] += increments[column]


def transpose_columns(matrix: CsrMatrix, selected_columns: Array, column_count: int) -> tuple[Array, Array]:
    """Return the offset of each selected column, and the rows that have an entry in it."""
    offsets = compute_offsets(count_by_key(matrix.columns, column_count)[selected_columns])
    # All other columns write to one extra element, which is faster than a branch.
    cursors = np.full(column_count, offsets[-1], np.uint64)
    cursors[selected_columns] = offsets[:-1]
    increments = np.zeros(column_count, np.uint8)
    increments[selected_columns] = 1
    rows = np.empty(offsets[-1] + 1, np.uint32)
    _scatter_rows(matrix.offsets, matrix.columns, cursors, increments, rows)
    return offsets, rows[:-1]
