"""Which pins are active in a run. Fingerprints follow that set through stored checksums, without polars."""

import json
from collections import Counter
from typing import TYPE_CHECKING

from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.runs.recording import get_run_time

if TYPE_CHECKING:
    import polars as pl


def _is_active(start_time: int | None, end_time: int | None, run_time: float) -> bool:
    return (start_time or 0) <= run_time and (end_time is None or run_time < end_time)


def select_active_pins(pins: pl.DataFrame) -> pl.DataFrame:
    run_time = get_run_time().timestamp()
    windows = pins.select("start_time", "end_time").iter_rows()
    return pins[[index for index, (start, end) in enumerate(windows) if _is_active(start, end, run_time)]]


def encode_schedule(pins: pl.DataFrame) -> str:
    """Return each distinct window with the sum of its pins' digests, as JSON."""
    checksums: Counter[tuple[int | None, int | None]] = Counter()
    for *pin, start_time, end_time in pins.iter_rows():
        checksums[start_time, end_time] += int(compute_digest(pin), 16)
    return json.dumps([[*window, checksum] for window, checksum in checksums.items()])


def compute_active_digest(schedule: str) -> str:
    """Return a digest of the pins that are active in this run, whatever their windows are."""
    run_time = get_run_time().timestamp()
    return compute_digest(sum(total for start, end, total in json.loads(schedule) if _is_active(start, end, run_time)))
