"""Splitting the similarity matrix into tiles. A tile is a range of columns, with all the rows."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix, compute_offsets, make_readonly
from grms_luigi.kernels.jit import compile_kernel

MAX_NARROW_TILE_WIDTH = 1 << 16  # column indexes take 16 bits, and a user's sums stay in a core's private cache
_DENSE_BYTES_PER_ENTRY = 8  # a row is stored dense if that takes at most this many bytes per non-zero entry


class TileRows(NamedTuple):
    """The rows of a tile. A dense row has a value for every column and no `columns`, so its addition vectorizes."""

    value_offsets: Array
    values: Array
    column_offsets: Array
    columns: Array
    row_maxima: Array


def _get_column_type(width: int) -> type:
    return np.uint16 if width <= MAX_NARROW_TILE_WIDTH else np.uint32


@compile_kernel
def _count_tile_entries(offsets: Array, columns: Array, tile_by_column: Array, lengths: Array) -> None:
    for row in range(len(offsets) - 1):
        for column in columns[offsets[row] : offsets[row + 1]]:
            lengths[row, tile_by_column[column]] += 1


@compile_kernel
def _scatter_entries(matrix: CsrMatrix, tile_by_column: Array, cursors: Array, columns: Array, values: Array) -> None:
    for entry in range(matrix.offsets[-1]):
        column = matrix.columns[entry]
        index = cursors[tile_by_column[column]]
        cursors[tile_by_column[column]] = index + np.uint64(1)
        columns[index], values[index] = column, matrix.values[entry]  # the low bits identify a column within its tile


def split_into_tiles(matrix: CsrMatrix, tile_edges: Array) -> list[CsrMatrix]:
    """Return each tile's fragment of `matrix`, with columns relative to the tile. Values must be 32 bits wide."""
    widths = np.diff(tile_edges)
    tile_by_column = np.repeat(np.arange(len(widths), dtype=np.uint16), widths)
    lengths = np.zeros((len(matrix.offsets) - 1, len(widths)), np.uint32)
    _count_tile_entries(matrix.offsets, matrix.columns, tile_by_column, lengths)

    tile_offsets = compute_offsets(lengths.sum(axis=0))
    column_type = _get_column_type(widths.max())
    columns = np.empty(tile_offsets[-1], column_type)
    values = np.empty(tile_offsets[-1], matrix.values.dtype)
    raw_matrix = matrix._replace(values=matrix.values.view(np.uint32))  # one compilation serves every value type
    _scatter_entries(raw_matrix, tile_by_column, tile_offsets.astype(np.uint64), columns, values.view(np.uint32))

    fragments = []
    for tile, (start, stop) in enumerate(pairwise(tile_offsets)):
        tile_columns = columns[start:stop] - tile_edges[tile].astype(column_type)
        fragments.append(CsrMatrix(compute_offsets(lengths[:, tile]), tile_columns, values[start:stop]))
    return fragments


@compile_kernel
def _copy_fragment(source_items: Array, fragment: CsrMatrix, tile: TileRows) -> None:
    for row, item in enumerate(source_items):
        start, stop = fragment.offsets[row], fragment.offsets[row + 1]
        columns, values = fragment.columns[start:stop], fragment.values[start:stop]
        tile_columns, tile_values = tile.columns[tile.column_offsets[item] :], tile.values[tile.value_offsets[item] :]
        is_dense = tile.column_offsets[item] == tile.column_offsets[item + 1]
        if is_dense:
            for index in range(len(values)):
                tile_values[columns[index]] = values[index]
        else:
            for index in range(len(values)):
                tile_columns[index], tile_values[index] = columns[index], values[index]
        row_maximum = tile.row_maxima[item]
        for value in values:
            row_maximum = max(row_maximum, value)
        tile.row_maxima[item] = row_maximum


def assemble_tile(fragments: list[tuple[Array, CsrMatrix]], item_count: int, width: int) -> TileRows:
    """Build one tile from `fragments`, each of which is an array of source items and their rows."""
    value_type = np.result_type(*(fragment.values.dtype for _, fragment in fragments))
    lengths = np.zeros(item_count, np.int64)
    for source_items, fragment in fragments:
        lengths[source_items] = np.diff(fragment.offsets)
    is_dense = _DENSE_BYTES_PER_ENTRY * lengths >= width * value_type.itemsize
    value_offsets = compute_offsets(np.where(is_dense, width, lengths)).astype(np.uint32)
    column_offsets = compute_offsets(np.where(is_dense, 0, lengths)).astype(np.uint32)
    values = np.zeros(value_offsets[-1], value_type)
    columns = np.empty(column_offsets[-1], _get_column_type(width))
    tile = TileRows(value_offsets, values, column_offsets, columns, np.zeros(item_count, value_type))
    for source_items, fragment in fragments:
        converted = fragment._replace(values=fragment.values.astype(value_type, copy=False))
        _copy_fragment(make_readonly(source_items), converted.as_readonly(), tile)
    return tile
