"""Conversion between text ids and the indices that kernels work on."""

from itertools import count

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, make_readonly
from grms_luigi.kernels.grouping import factorize_hashes

UNKNOWN_INDEX = np.iinfo(np.uint32).max
_SAMPLING_SEED = 7  # differs from the buckets' seeds, so that a sample is spread over all of them


def factorize_ids(ids: pl.Series) -> tuple[pl.DataFrame, Array]:
    """Return the sorted distinct ids as a frame of `id`, and each row's index in that frame."""
    for seed in count():
        codes, first_rows = factorize_hashes(ids.hash(seed).to_numpy())
        distinct_ids = ids.gather(first_rows).rechunk()
        if distinct_ids.gather(codes).equals(ids):  # otherwise two ids collide under this seed
            break
    order = distinct_ids.arg_sort().to_numpy()
    index_by_code = np.empty_like(order)
    index_by_code[order] = np.arange(len(order))
    return distinct_ids.gather(order).to_frame("id"), index_by_code.take(codes)


def encode_ids(vocabulary: pl.DataFrame, ids: pl.DataFrame) -> Array:
    """Return the row of `vocabulary` that has each `id`, or UNKNOWN_INDEX."""
    # An inner join hashes the shorter side, where a left join would hash the whole catalogue for a few ids.
    matches = ids.select("id").with_row_index("row").join(vocabulary.select("id").with_row_index(), "id")
    indices = np.full(len(ids), UNKNOWN_INDEX, np.uint32)
    indices[matches["row"].to_numpy()] = matches["index"].to_numpy()
    return make_readonly(indices)


def hash_ids(ids: pl.DataFrame) -> Array:
    """Return a uint64 for each `id`, which only polars' version can change."""
    return ids["id"].hash(_SAMPLING_SEED).to_numpy()


def sample_ids(ids: pl.DataFrame, fraction: float) -> Array:
    """Return a mask of about `fraction` of `ids`, which does not depend on the other ids."""
    return hash_ids(ids) <= 2.0**64 * fraction
