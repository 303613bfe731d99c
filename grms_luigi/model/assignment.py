"""Assigns each user to the control or the treatment group, by a hash of the id alone.

A user is in control if the first 8 bytes of SHA-256(salt + id), big-endian, are below `control-fraction` × 2⁶⁴. So
raising the fraction only moves users into control. Running experiments depend on the salt and on this rule.
"""

import hashlib
from dataclasses import replace

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import compute_offsets
from grms_luigi.model.stored_lists import RankedLists

SALT = "grms-control:"
_INTEGER_ID_PATTERN = r"^\+?0*([0-9]+)(?:[.,]0+)?$"


def is_in_control(user_ids: pl.Series, control_fraction: float, salt: str = SALT) -> pl.Series:
    """Return a mask of the control users. `17850`, `017850` and `17850.0` are one id, and so are `AB1` and `ab1`."""
    if not control_fraction:
        return pl.repeat(False, len(user_ids), eager=True)
    canonical_ids = user_ids.cast(pl.String).str.strip_chars().str.to_lowercase().str.replace(_INTEGER_ID_PATTERN, "$1")
    hashes = (int.from_bytes(hashlib.sha256(f"{salt}{user_id}".encode()).digest()[:8]) for user_id in canonical_ids)
    return pl.Series(np.fromiter(hashes, np.uint64, len(user_ids)) < int(control_fraction * 2**64))


def clear_control_lists(lists: RankedLists, control_fraction: float) -> RankedLists:
    """Return `lists` with an empty list for each control user. The assignment table is built from their keys."""
    if not control_fraction:
        return lists
    is_control = is_in_control(lists.keys["id"], control_fraction).to_numpy()
    offsets = compute_offsets(np.where(is_control, 0, np.diff(lists.offsets)))
    return replace(lists.take_lists(np.flatnonzero(~is_control)), keys=lists.keys, offsets=offsets)
