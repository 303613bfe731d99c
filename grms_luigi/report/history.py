"""How fresh a run's data is, and what changed since the run whose lists it replaced."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import Self

import polars as pl

from grms_luigi import model
from grms_luigi.errors import GrmsError
from grms_luigi.inspection.recommendations import RecommendationReader, ScoredItem
from grms_luigi.kernels.csr import expand_row_indices
from grms_luigi.mapreduce.block import release_mapped_pages
from grms_luigi.publishing.table_destination import TableDestination
from grms_luigi.runs.recording import list_publishing_runs
from grms_luigi.runs.summary import RunStatus, RunSummary, read_run_summaries
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList

MAX_RECENT_RUNS = 7
MAX_FRESH_AGE = timedelta(days=7)


@dataclass(frozen=True)
class RunRecord:
    """One run. A failed one has no counts, and its error is omitted because it may quote a customer."""

    summary: RunSummary
    ended_at: datetime
    newest_purchase: datetime | None
    counts: dict[str, int]
    is_rolled_back: bool = False

    @classmethod
    def from_summary(cls, summary: RunSummary, rolled_back_fingerprints: Collection[str] = ()) -> Self:
        ended_at = datetime.fromisoformat(summary.ended_at)
        if summary.status != RunStatus.SUCCEEDED:
            return cls(summary, ended_at, None, {})
        newest_purchase = datetime.fromisoformat(summary.newest_purchase) if summary.newest_purchase else None
        counts = {
            "rows read": summary.ingestion_statistics["rows"],
            "customers with a list": summary.list_statistics["lists"],
            "products recommended": summary.list_statistics["items_listed"],
        }
        is_rolled_back = summary.publication is not None and summary.publication.fingerprint in rolled_back_fingerprints
        return cls(summary, ended_at, newest_purchase, counts, is_rolled_back)

    @property
    def is_stale(self) -> bool:
        return self.newest_purchase is not None and self.ended_at - self.newest_purchase > MAX_FRESH_AGE

    @property
    def result_name(self) -> str:
        """Equal for two successful runs only if they have the same lists."""
        return self.summary.steps[DuplicateDataForResult.__name__].output_name


@dataclass(frozen=True)
class RunHistory:
    recent: list[RunRecord]
    current: RunRecord
    previous: RunRecord | None  # the run whose lists were live before the current one
    later_failure_count: int

    @classmethod
    def from_summary(cls, summary: RunSummary) -> Self:
        records = list(_read_run_records(summary))
        current = RunRecord.from_summary(summary)
        earlier_successes = [record for record in records if record.counts and record.summary.run_id < summary.run_id]
        return cls(
            recent=records[:MAX_RECENT_RUNS],
            current=current,
            previous=_find_replaced_run(current, earlier_successes),
            later_failure_count=sum(not record.counts and record.summary.run_id > summary.run_id for record in records),
        )

    def compute_count_changes(self) -> dict[str, int]:
        previous_counts = self.previous.counts if self.previous else {}
        changes = {name: self.current.counts[name] - count for name, count in previous_counts.items()}
        return {name: change for name, change in changes.items() if change}

    @property
    def newest_purchase_shift(self) -> timedelta:
        """How much later the log ends than it did. Zero if either log has no times."""
        if self.previous and self.previous.newest_purchase and self.current.newest_purchase:
            return self.current.newest_purchase - self.previous.newest_purchase
        return timedelta()

    def find_changed_inputs(self) -> list[str]:
        """Return the settings whose log or reference table has another digest, among those that both runs set."""
        previous_digests = self.previous.summary.input_digests if self.previous else {}
        digests = self.current.summary.input_digests
        return [name for name, digest in digests.items() if previous_digests.get(name, digest) != digest]

    def has_other_purchases(self) -> bool:
        """Compare the content, since a stalled export may have another file name or row order."""
        if not self.previous or "purchases" not in self.find_changed_inputs():
            return False
        try:
            return _compute_basket_checksum(self.previous.summary) != _compute_basket_checksum(self.current.summary)
        except GrmsError:  # the previous run's outputs were pruned
            return True

    def find_changed_settings(self) -> dict[str, tuple[object, object]]:
        """Return the previous and the current value of each model setting that differs."""
        if not self.previous:
            return {}
        previous = self.previous.summary.settings.get_model_values()
        current = self.current.summary.settings.get_model_values()
        return {name: (previous[name], value) for name, value in current.items() if value != previous[name]}

    def find_new_best_sellers(self, reader: RecommendationReader) -> list[ScoredItem]:
        if not self.previous:
            return []
        try:
            previous_ids = {item.id for item in RecommendationReader(self.previous.summary).get_best_sellers()}
        except GrmsError:  # the previous run's outputs were pruned
            return []
        return [item for item in reader.get_best_sellers() if item.id not in previous_ids]


def _find_replaced_run(current: RunRecord, earlier_successes: list[RunRecord]) -> RunRecord | None:
    """Return the last run with the lists that `current` found live, or else the last one that was not rolled back."""
    comparison = current.summary.comparison
    live_run = None
    if comparison and comparison.live:
        live_run_id = comparison.live.provenance.run_id
        live_run = next((record for record in earlier_successes if record.summary.run_id == live_run_id), None)
    elif current.summary.publication and not comparison:  # it found its own lists live
        live_run = current
    matches = [record for record in earlier_successes if live_run and record.result_name == live_run.result_name]
    candidates = matches or [record for record in earlier_successes if not record.is_rolled_back]
    return candidates[0] if candidates else None


def _compute_basket_checksum(summary: RunSummary) -> int:
    """Hash what step 1 kept of the log, whatever the files, the row order and the buckets."""
    checksum = 0
    for block in UserBuyGoodsList.read_blocks(summary):
        if not isinstance(block, model.Baskets):
            continue
        entries = pl.DataFrame(
            {
                "basket": block.basket_ids["id"].hash().gather(expand_row_indices(block.offsets)),
                "item": block.item_ids["id"].hash().gather(block.items),
                "count": block.counts,
                "min_age": block.min_age_seconds,
                "max_age": block.max_age_seconds,
            }
        )
        checksum += int(entries.cast(pl.Float64).hash_rows().to_numpy().sum())
        release_mapped_pages([block])
    return checksum % 2**64


def _read_rolled_back_fingerprints(summary: RunSummary) -> list[str]:
    for destination in summary.destinations:
        if destination.database_url:
            with suppress(GrmsError):  # the page says that the database could not be read
                marker = TableDestination(destination.database_url, destination.name).read_marker()
                return marker.rolled_back_fingerprints
    return []


def _read_run_records(reference: RunSummary) -> Iterator[RunRecord]:
    """Yield the runs for the destination of `reference` that made personal lists or failed, newest first."""
    all_summaries = list(read_run_summaries(reference.workdir))
    rolled_back_fingerprints = _read_rolled_back_fingerprints(reference)
    # A failed step's summary names no destination, but its run's start marker does.
    run_destinations = {run.run_id: run.destinations for run in list_publishing_runs(reference.workdir, all_summaries)}

    def has_same_destination(summary: RunSummary) -> bool:
        """A run of a step alone has no destination, and matches only another such run."""
        destinations = summary.destinations or run_destinations.get(summary.run_id, [])
        return destinations == reference.destinations or not set(destinations).isdisjoint(reference.destinations)

    for _, run_summaries in groupby(all_summaries, lambda summary: summary.run_id):
        summaries = [
            summary
            for summary in run_summaries
            if summary.is_publishing is not False and has_same_destination(summary)  # False for a dry run
        ]
        failures = [summary for summary in summaries if summary.status == RunStatus.FAILED]
        successes = [
            summary
            for summary in summaries
            if summary.status == RunStatus.SUCCEEDED and summary.has_step(DuplicateDataForResult)
        ]
        if successes or failures:
            yield RunRecord.from_summary((successes or failures)[0], rolled_back_fingerprints)
