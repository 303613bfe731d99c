"""The shop's changes to ranked lists: launched items and pins."""

from typing import NamedTuple

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.jit import compile_inline, compile_kernel
from grms_luigi.kernels.selection import CategoryQuota, reset_quota, try_consume_quota

HASH_MULTIPLIER = 0x9E3779B97F4A7C15
FLOAT_SCORE_STEP = 2.0**-16  # relative; float32 keeps it


class LaunchGroups(NamedTuple):
    """The launched items in CSR form: a group for each category, and a last one that applies to every category."""

    offsets: Array
    items: Array
    shares: Array  # of the anchor's score
    reaches: Array  # the fraction of the lists that may show the item
    hashes: Array  # 32 bits each


class PinRanges(NamedTuple):
    """List r has the pins from `starts[r]` to `stops[r]`, in order of position."""

    starts: Array
    stops: Array
    items: Array
    positions: Array


@compile_inline
def _draw_fraction(list_hash: int, item_hash: int) -> float:
    """Return a number in [0, 1) that depends only on the two hashes."""
    shift = np.uint64(32)
    mixed = ((np.uint64(list_hash) << shift) | np.uint64(item_hash)) * np.uint64(HASH_MULTIPLIER)
    mixed = (mixed ^ (mixed >> shift)) * np.uint64(HASH_MULTIPLIER)
    return np.float64(mixed >> shift) / 2.0**32


@compile_inline
def _find_next_launch(groups: LaunchGroups, group: int, list_hash: int, visit_counts: Array) -> int:
    """Return the group's next entry that reaches the list, or -1. Lists start at different entries, to share rows."""
    size = groups.offsets[group + 1] - groups.offsets[group]
    while visit_counts[group] < size:
        entry = groups.offsets[group] + (list_hash + visit_counts[group]) % size
        visit_counts[group] += 1
        if _draw_fraction(list_hash, groups.hashes[entry]) < groups.reaches[entry]:
            return entry
    return -1


@compile_kernel
def add_launched_items(
    ranked: CsrMatrix,
    list_hashes: Array,
    groups: LaunchGroups,
    anchor_groups: Array,
    has_integer_scores: bool,
    buffers: tuple[Array, Array],
    output: CsrMatrix,
    is_raised: Array,
) -> None:
    """Write each list's entries with a positive score, and for each of them at most one launched item.

    `anchor_groups` has each item's category, or -1 for a launched item. `is_raised` marks the entries of `output`
    whose score comes from an anchor. The buffers, per group and per item, are all zero between lists.
    """
    visit_counts, entry_by_item = buffers
    last_group = len(groups.offsets) - 2
    end = 0
    for row in range(len(list_hashes)):
        start = end
        for entry in range(ranked.offsets[row], ranked.offsets[row + 1]):
            if ranked.values[entry] > 0:
                output.columns[end], output.values[end] = ranked.columns[entry], ranked.values[entry]
                end += 1
                entry_by_item[ranked.columns[entry]] = end

        for anchor in range(ranked.offsets[row], ranked.offsets[row] + end - start):
            group = anchor_groups[ranked.columns[anchor]]
            if group < 0:
                continue
            launch = _find_next_launch(groups, group, list_hashes[row], visit_counts)
            if launch < 0:
                launch = _find_next_launch(groups, last_group, list_hashes[row], visit_counts)
            if launch < 0:
                continue
            item = groups.items[launch]
            if not entry_by_item[item]:
                output.columns[end], output.values[end] = item, 0
                end += 1
                entry_by_item[item] = end
            score = ranked.values[anchor] * groups.shares[launch]
            score = np.ceil(score) if has_integer_scores else np.float64(np.float32(score))
            if score > output.values[entry_by_item[item] - 1]:
                output.values[entry_by_item[item] - 1] = score
                is_raised[entry_by_item[item] - 1] = True

        for item in output.columns[start:end]:
            entry_by_item[item] = visit_counts[anchor_groups[item]] = visit_counts[last_group] = 0
        output.offsets[row + 1] = end


@compile_inline
def _separate_scores(scores: Array, sources: Array, has_integer_scores: bool) -> None:
    """Score each pin of one list just above the next row, and raise earlier rows as little as keeps the order."""
    next_score = next_original_score = 0.0
    for index in range(len(scores) - 1, -1, -1):
        score = original_score = scores[index]
        is_beside_pin = sources[index] < 0 or sources[min(index + 1, len(scores) - 1)] < 0
        if score <= next_score:
            score = next_score
            if is_beside_pin or original_score > next_original_score:
                step = 1.0 if has_integer_scores else FLOAT_SCORE_STEP * (score or 1.0)
                score = score + step if has_integer_scores else np.float64(np.float32(score + step))
        scores[index] = next_score = score
        next_original_score = original_score


@compile_kernel
def insert_pins(
    ranked: CsrMatrix,
    excluded: CsrMatrix,
    pins: PinRanges,
    top_n: int,
    quota: CategoryQuota,
    has_integer_scores: bool,
    buffers: tuple[Array, Array, Array],
    output: CsrMatrix,
    sources: Array,
) -> None:
    """Write each list with its pins. `sources` receives each entry's index in `ranked`, or -1 minus its pin's index.

    A pin whose position is taken moves to the next. The buffer `is_blocked` (per item) is all False between lists.
    """
    is_blocked, selected_pins, positions = buffers
    end = 0
    for row in range(len(pins.starts)):
        excluded_items = excluded.columns[excluded.offsets[row] : excluded.offsets[row + 1]]
        for item in excluded_items:
            is_blocked[item] = True
        pin_count = last_position = 0
        for pin in range(pins.starts[row], pins.stops[row]):
            position = max(last_position + 1, pins.positions[pin])
            if position > top_n:
                break
            if not is_blocked[pins.items[pin]] and try_consume_quota(quota, pins.items[pin]):
                is_blocked[pins.items[pin]] = True
                selected_pins[pin_count] = pin
                positions[pin_count] = last_position = position
                pin_count += 1

        start = end
        index = 0
        entry, stop = ranked.offsets[row], ranked.offsets[row + 1]
        while end - start < top_n and (index < pin_count or entry < stop):
            if index < pin_count and (entry == stop or positions[index] == end - start + 1):
                pin = selected_pins[index]
                output.columns[end], output.values[end], sources[end] = pins.items[pin], 0, -1 - pin
                end += 1
                index += 1
                continue
            item = ranked.columns[entry]
            if not is_blocked[item] and try_consume_quota(quota, item):
                output.columns[end], output.values[end], sources[end] = item, ranked.values[entry], entry
                end += 1
            entry += 1
        _separate_scores(output.values[start:end], sources[start:end], has_integer_scores)

        reset_quota(quota, output.columns[start:end])
        for item in output.columns[start:end]:
            is_blocked[item] = False
        for item in excluded_items:
            is_blocked[item] = False
        output.offsets[row + 1] = end
