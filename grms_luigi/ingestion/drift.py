"""Compare the files of one source, to find duplicates and a file whose schema or values have drifted."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from operator import attrgetter
from statistics import median

import polars as pl
import xxhash

from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import AMBIGUOUS_NULL_MARKERS, NULL_MARKERS
from grms_luigi.ingestion.formats.compression import open_raw
from grms_luigi.ingestion.formats.detection import read_tables
from grms_luigi.ingestion.formats.segments import FileLocation, FileSegment
from grms_luigi.ingestion.parsing.ids import parse_ids, strip_float_suffix
from grms_luigi.storage import FileEntry

SCAN_BYTES = 1 << 20
_HASH_BLOCK_BYTES = 1 << 16
_EMPTY_IDS = {*NULL_MARKERS, *AMBIGUOUS_NULL_MARKERS, "0"}
_SIGNIFICANCE_LEVEL = 1e-6
_MIN_DISTINCT_ITEMS = 10


def remove_duplicate_files(files: list[FileEntry]) -> tuple[list[FileEntry], list[str]]:
    """Return the distinct files, and a note for each duplicate. Only files that are equal so far are read further."""
    duplicates = _group_equal_files([[file for file in files if file.size]], attrgetter("size"))
    duplicates = _group_equal_files(duplicates, partial(_hash_file, first_block_only=True))
    duplicates = _group_equal_files(duplicates, _hash_file)
    originals: dict[FileEntry, FileEntry] = {}
    for group in duplicates:
        original, *copies = sorted(group, key=lambda file: (len(file.path), file.path))
        originals |= dict.fromkeys(copies, original)
    notes = [f"{copy.path} is a copy of {file.path}, and is not counted again." for copy, file in originals.items()]
    return [file for file in files if file not in originals], notes


def _group_equal_files(
    groups: list[list[FileEntry]], get_key: Callable[[FileEntry], Hashable]
) -> list[list[FileEntry]]:
    """Subdivide `groups` by key, and drop the groups of one file."""
    subgroups = defaultdict(list)
    for group_index, group in enumerate(groups):
        for file in group:
            subgroups[group_index, get_key(file)].append(file)
    return [group for group in subgroups.values() if len(group) > 1]


def _hash_file(file: FileEntry, *, first_block_only: bool = False) -> bytes:
    content_hash = xxhash.xxh3_128()
    with open_raw(FileLocation.from_path(file.path)) as stream:
        while block := stream.read(_HASH_BLOCK_BYTES):
            content_hash.update(block)
            if first_block_only:
                break
    return content_hash.digest()


def check_schema_drift(segments: list[FileSegment]) -> None:
    """Raise InputError for a file that is unlike the others. Samples find suspects, and a full scan confirms them."""
    segments = [segment for segment in segments if segment.schema.sample_rows]
    if len(segments) < 2:
        return
    anomaly = (
        _find_missing_column(segments)
        or _find_empty_id_column(segments, "user")
        or _find_empty_id_column(segments, "item")
        or _find_unknown_items(segments)
    )
    if anomaly:
        raise InputError(f"{anomaly}. Fix or remove it; or, if it is correct, set unlike-files=true.")


def _find_missing_column(segments: list[FileSegment]) -> str | None:
    for role in ("user", "count", "time", "order", "status", "event"):
        has_role = [role in segment.schema.columns for segment in segments]
        present_count = sum(has_role)
        missing_count = len(segments) - present_count
        was_added_later = has_role == sorted(has_role) and missing_count > 1
        is_expected = present_count > 0 if role == "user" else present_count > missing_count and not was_added_later
        if missing_count and is_expected:
            label = segments[has_role.index(False)].label
            return f"{label} has no {role} column, unlike {present_count:,} of the log's other files"
    return None


def _get_sample_ids(segment: FileSegment, role: str) -> list[str]:
    index = segment.schema.columns[role]
    return [row[index] for row in segment.schema.sample_rows]


def _scan_distinct_ids(segment: FileSegment, role: str) -> pl.Series:
    tables = read_tables(segment.with_columns({role: segment.schema.columns[role]}), SCAN_BYTES)
    ids = pl.concat(parse_ids(table.rows[role].unique(), role).values for table in tables)
    return strip_float_suffix(ids.drop_nulls()).unique()


def _find_empty_id_column(segments: list[FileSegment], role: str) -> str | None:
    if role not in segments[0].schema.columns:
        return None
    suspects = []
    other_ids = []
    for segment in segments:
        sample_ids = _get_sample_ids(segment, role)
        if _EMPTY_IDS.issuperset(sample_ids):
            suspects.append(segment)
        else:
            other_ids += sample_ids
    if not suspects or 2 * len(suspects) > len(segments):
        return None
    empty_probability = max(sum(cell in _EMPTY_IDS for cell in other_ids) / len(other_ids), 0.01)
    for segment in suspects:
        if not _EMPTY_IDS.issuperset(_scan_distinct_ids(segment, role).head(2)):
            continue
        # All the lines of an order have the same user, so the independent trials are orders and not rows.
        has_orders = "order" in segment.schema.columns
        trial_count = len(_scan_distinct_ids(segment, "order")) if has_orders else segment.row_count // 2
        if empty_probability**trial_count <= _SIGNIFICANCE_LEVEL:
            return f"{segment.label} has no {role} on any row, unlike the log's other files"
    return None


def _compute_overlaps(value_sets: list[set[str]]) -> list[float]:
    """Return the share of each file's values that other files also have.

    A file in the later half is compared with those before it, and one in the earlier half with those after it, so
    that two consecutive anomalous files do not confirm each other.
    """
    overlaps = [0.0] * len(value_sets)
    indices = range(len(value_sets))
    for ordered_indices in (indices, reversed(indices)):
        seen: set[str] = set()
        for visited_count, index in enumerate(ordered_indices):
            values = value_sets[index]
            if visited_count >= len(value_sets) // 2:
                overlaps[index] = len(values & seen) / len(values) if values else 1
            seen |= values
    return overlaps


def _sample_id_shapes(ids: set[str]) -> set[str]:
    """Return the patterns of letters and digits of about five of `ids`: `SKU-123` has the shape `a-9`."""
    sample = sorted(ids)[:: len(ids) // 5 + 1]
    return {re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "9", item_id))[:4] for item_id in sample}


def _find_unknown_items(segments: list[FileSegment]) -> str | None:
    if len(segments) < 3:
        return None
    item_sets = [set(_get_sample_ids(segment, "item")) for segment in segments]
    overlaps = _compute_overlaps(item_sets)
    # With a large catalogue the samples hardly overlap, but their ids still have the same shape.
    shape_overlaps = _compute_overlaps(list(map(_sample_id_shapes, item_sets)))
    has_low_overlap = min(overlaps) <= median(overlaps) / 10 > 0
    if not has_low_overlap and min(shape_overlaps) >= 0.5:
        return None
    item_sets = [set(map(sys.intern, _scan_distinct_ids(segment, "item"))) for segment in segments]
    overlaps = _compute_overlaps(item_sets)
    median_overlap = median(overlaps)
    for segment, items, overlap, shape_overlap in zip(segments, item_sets, overlaps, shape_overlaps, strict=True):
        has_unique_shape = median_overlap == 1 and len(items) > 1 and not shape_overlap
        if median_overlap >= 0.5 and overlap <= 0.05 and (len(items) >= _MIN_DISTINCT_ITEMS or has_unique_shape):
            return (
                f"{segment.label} has items that are new to the log ({1 - overlap:.0%} of its {len(items):,}, such as "
                f"{min(items)[:40]!r}), unlike its other files, so its columns may have been swapped"
            )
    return None
