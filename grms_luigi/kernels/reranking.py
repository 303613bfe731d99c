"""The inner loops of the reranker. Each sum has a fixed order, so it is the same in any batch of users."""

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix, make_readonly
from grms_luigi.kernels.jit import compile_kernel


@compile_kernel
def _quantize_rows(rows: Array, start: int, parameters: Array, output: Array) -> None:
    for index in range(len(rows)):
        minimum, maximum, mean, scale = parameters[index]
        values, results = rows[index][start:], output[index]
        for column in range(len(results)):
            results[column] = np.rint((min(max(values[column], minimum), maximum) - mean) * scale)


def quantize_rows(rows: Array, columns: range, parameters: Array, last_row_value: float) -> Array:
    """Clip, centre, scale and round `columns` of `rows`, and append a constant row.

    `parameters` has each row's minimum, maximum, mean and scale.
    """
    output = np.empty((len(rows) + 1, len(columns)), np.float32)
    _quantize_rows(rows, columns.start, parameters, output)
    output[-1] = last_row_value
    return output


@compile_kernel
def _add_rectified_rows(weights: Array, rows: Array, sums: Array) -> None:
    for index in range(len(rows)):
        weight, values = weights[index], rows[index]
        for column in range(len(sums)):
            sums[column] += weight * max(values[column], np.float32(0))


def sum_rectified_rows(weights: Array, rows: Array) -> Array:
    """Return `weights @ maximum(rows, 0)` in float32."""
    sums = np.zeros(rows.shape[1], np.float32)
    _add_rectified_rows(weights.astype(np.float32), rows, sums)
    return sums


@compile_kernel
def _add_weighted_rows(keys: Array, table: Array, table_rows: Array, weights: Array, sums: Array) -> None:
    for index in range(len(keys)):
        key_sums, values, weight = sums[keys[index]], table[table_rows[index]], weights[index]
        for column in range(len(values)):
            key_sums[column] += weight * values[column]


def sum_weighted_rows(keys: Array, key_count: int, table: Array, table_rows: Array, weights: Array) -> Array:
    """Return each key's float32 sum of `weights[i]` times row `table_rows[i]` of `table`."""
    sums = np.zeros((key_count, table.shape[1]), np.float32)
    inputs = (keys, np.ascontiguousarray(table), table_rows, weights.astype(np.float32, copy=False))
    _add_weighted_rows(*map(make_readonly, inputs), sums)
    return sums


@compile_kernel
def _multiply_rows(user_vectors: Array, offsets: Array, item_vectors: Array, items: Array, products: Array) -> None:
    for user in range(len(user_vectors)):
        left = user_vectors[user]
        for entry in range(offsets[user], offsets[user + 1]):
            right = item_vectors[items[entry]]
            total = np.int32(0)
            for index in range(len(left)):
                total = np.int32(total + left[index] * right[index])
            products[entry] = total


def multiply_rows(user_vectors: Array, offsets: Array, item_vectors: Array, items: Array) -> Array:
    """Return the dot product of each user's vector with those of their `items`. Integers allow vector instructions."""
    products = np.empty(len(items), np.float32)
    _multiply_rows(*map(make_readonly, (user_vectors, offsets, item_vectors, items)), products)
    return products


@compile_kernel
def _sum_token_lifts(
    users: CsrMatrix, candidates: CsrMatrix, item_tokens: CsrMatrix, prior_counts: Array, buffers: Array, sums: Array
) -> None:
    """`buffers` has a row of counts and a row of lifts by token, and is all zero between users."""
    offsets, tokens, token_weights = item_tokens
    counts, lifts = buffers[0], buffers[1]
    for user in range(len(users.offsets) - 1):
        start, stop = users.offsets[user], users.offsets[user + 1]
        for entry in range(start, stop):
            item = users.columns[entry]
            for index in range(offsets[item], offsets[item + 1]):
                counts[tokens[index]] += users.values[entry] * token_weights[index]
        for item in users.columns[start:stop]:
            for token in tokens[offsets[item] : offsets[item + 1]]:
                if counts[token]:
                    lifts[token] = np.log1p(counts[token] / prior_counts[token])
                    counts[token] = 0
        for entry in range(candidates.offsets[user], candidates.offsets[user + 1]):
            item = candidates.columns[entry]
            for index in range(offsets[item], offsets[item + 1]):
                sums[entry] += lifts[tokens[index]] * token_weights[index]
        for item in users.columns[start:stop]:
            for token in tokens[offsets[item] : offsets[item + 1]]:
                lifts[token] = 0


def sum_token_lifts(users: CsrMatrix, candidates: CsrMatrix, item_tokens: CsrMatrix, prior_counts: Array) -> Array:
    """Return each candidate's weighted sum, over its tokens, of log(1 + the user's count / the prior count)."""
    sums = np.zeros(len(candidates.columns), np.float32)
    matrices = (users.as_readonly(), candidates.as_readonly(), item_tokens.as_readonly())
    _sum_token_lifts(*matrices, make_readonly(prior_counts), np.zeros((2, len(prior_counts)), np.float32), sums)
    return sums


@compile_kernel
def _match_entries(users: CsrMatrix, candidates: CsrMatrix, entry_by_item: Array, matches: Array) -> None:
    for user in range(len(users.offsets) - 1):
        start, stop = users.offsets[user], users.offsets[user + 1]
        for entry in range(start, stop):
            entry_by_item[users.columns[entry]] = entry + 1
        for entry in range(candidates.offsets[user], candidates.offsets[user + 1]):
            match = entry_by_item[candidates.columns[entry]]
            matches[entry] = match if match > start else 0  # a lower one is left from an earlier user


def match_entries(users: CsrMatrix, candidates: CsrMatrix, item_count: int) -> Array:
    """Return, for each entry of `candidates`, 1 plus the index of the same row and column in `users`, or else 0."""
    matches = np.empty(len(candidates.columns), np.uint32)
    _match_entries(users.as_readonly(), candidates.as_readonly(), np.zeros(item_count, np.uint32), matches)
    return matches
