"""The nearest rows of a sparse matrix by dot product, found through an inverted index."""

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.jit import compile_kernel
from grms_luigi.kernels.selection import select_top_k


@compile_kernel
def _select_nearest_rows(
    vectors: CsrMatrix,
    postings: CsrMatrix,
    queries: Array,
    k: int,
    min_product: float,
    buffers: tuple[Array, Array, Array, Array],
    output: CsrMatrix,
) -> None:
    """`query_values` is all zero between queries. `last_visitors` holds the last query, from 1, to visit each row."""
    query_values, last_visitors, candidates, products = buffers
    end = 0
    for query, query_row in enumerate(queries):
        query_entries = range(vectors.offsets[query_row], vectors.offsets[query_row + 1])
        last_visitors[query_row] = query + 1
        count = 0
        for entry in query_entries:
            column = vectors.columns[entry]
            query_values[column] = vectors.values[entry]
            for row in postings.columns[postings.offsets[column] : postings.offsets[column + 1]]:
                if count == len(candidates):
                    break
                if last_visitors[row] != query + 1:
                    last_visitors[row] = query + 1
                    candidates[count] = row
                    count += 1

        for index, row in enumerate(candidates[:count]):
            product = 0.0
            for entry in range(vectors.offsets[row], vectors.offsets[row + 1]):
                product += query_values[vectors.columns[entry]] * vectors.values[entry]
            products[index] = product
        for entry in query_entries:
            query_values[vectors.columns[entry]] = 0

        count, _ = select_top_k(products, candidates, count, k, min_product)
        for index in range(count):
            output.columns[end], output.values[end] = candidates[index], products[index]
            end += 1
        output.offsets[query + 1] = end


def find_nearest_rows(
    vectors: CsrMatrix, postings: CsrMatrix, queries: Array, k: int, *, max_candidates: int, min_product: float
) -> CsrMatrix:
    """Return, for each row in `queries`, the `k` other rows with the highest dot products, unsorted.

    `postings` lists the rows that may be returned for each column. A query reads the lists of its columns in stored
    order, and stops at `max_candidates` rows, so its time does not depend on the size of the matrix.
    """
    capacity = k * len(queries)
    output = CsrMatrix(np.zeros(len(queries) + 1, np.int64), np.empty(capacity, np.uint32), np.empty(capacity))
    query_values = np.zeros(len(postings.offsets))
    last_visitors = np.zeros(len(vectors.offsets), np.uint32)
    buffers = (query_values, last_visitors, np.empty(max_candidates, np.uint32), np.empty(max_candidates))
    inputs = (vectors.as_readonly(), postings.as_readonly(), queries.astype(np.uint32))
    _select_nearest_rows(*inputs, k, min_product, buffers, output)
    entry_count = output.offsets[-1]
    return CsrMatrix(output.offsets, output.columns[:entry_count], output.values[:entry_count])
