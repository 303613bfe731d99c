"""Data quality checks that compare a new result with the live table or file."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self

from grms_luigi.config.fields import SettingEffect, format_setting_name
from grms_luigi.config.settings import Settings
from grms_luigi.errors import GuardError
from grms_luigi.publishing.table_spec import ResultSet
from grms_luigi.publishing.table_statistics import Provenance, TableStatistics

MIN_LIVE_COUNT = 10  # with fewer live ids or rows, a decrease or a change is not significant
KEY_SAMPLE_SIZE = 1000
ITEM_SAMPLE_ROW_COUNT = 20_000
MAX_SAMPLED_GROWTH = 20  # with this many times more lists than are live, a sample misses the live ones by chance
MIN_OVERLAP = 0.1
MIN_STABLE_COUNT = 40  # a smaller count may fall by more than `max_drop`, because it varies by chance
MIN_LOST_EXCLUSIONS = 3  # fewer are an edit of the list, unless they were all of it
MAX_END_REGRESSION = timedelta(days=7)
MAX_TIME_ZONE_LEAD = timedelta(days=1)
EXCLUSION_SETTINGS = ("exclude_users", "exclude_items", "exclude_pairs")

LOG_HINT = "The log may be truncated, or some of its files may be missing."
USER_HINT = "The user column may be empty or wrong."
ITEM_HINT = "The product table or an item list may be truncated, or the log's timestamps may be wrong."
ROW_HINT = "The log or an item list may be truncated, or some of the log's files may be missing."
ID_HINT = "The ids may have changed their format, or come from another column or another shop."

# A ranking setting only selects among the candidates, so it explains no loss of users or candidates.
READING = frozenset({SettingEffect.READING})
FILTERING = READING | {SettingEffect.FILTER}
ANY_EFFECT = FILTERING | {SettingEffect.RANKING}


class VolumeCheck(NamedTuple):
    get_count: Callable[[TableStatistics], int | None]
    template: str
    hint: str
    exempt_effects: frozenset[SettingEffect]  # a changed setting with one of these effects explains a decrease


LIST_COUNT_CHECK = VolumeCheck(lambda table: table.list_count, "The result covers {:,} {noun}", LOG_HINT, ANY_EFFECT)
# Causes precede their effects, because the error reports the first check that fails.
VOLUME_CHECKS = (
    VolumeCheck(lambda table: table.provenance.log_row_count, "The log has {:,} rows", LOG_HINT, READING),
    VolumeCheck(lambda table: table.provenance.log_user_count, "The log has {:,} users", USER_HINT, FILTERING),
    VolumeCheck(lambda table: table.candidate_count, "Only {:,} items may be recommended", ITEM_HINT, FILTERING),
    LIST_COUNT_CHECK,
    VolumeCheck(lambda table: table.item_count, "The result recommends {:,} items", ITEM_HINT, ANY_EFFECT),
    VolumeCheck(lambda table: table.row_count, "The result has {:,} rows", ROW_HINT, ANY_EFFECT),
)


class LiveResult(NamedTuple):
    """What the checks read from the live table or file. Only `statistics` remain of a file that is gone."""

    statistics: TableStatistics
    find_existing_keys: Callable[[list[str]], set[str]] | None = None
    sample_items: Callable[[], list[str]] = list


class Overlap(NamedTuple):
    ratio: float  # of the smaller side, because a log that only grew or shrank has not changed its ids
    description: str


@dataclass(kw_only=True)
class Comparison:
    """What publishing would replace, with what, and which checks that would violate."""

    destination_name: str
    key_noun: str | None  # None for a single list
    new: TableStatistics
    live: TableStatistics | None = None
    is_live: bool = False  # whether the identical result is already published
    changed_settings: list[str] = field(default_factory=list)
    overlaps: dict[str, float] = field(default_factory=dict)  # under the stored keys "lists" and "items"
    violations: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, object]:
        return {
            "to": self.destination_name,
            "owners": self.key_noun,
            "is_live": self.is_live,
            "tonight": self.new.to_summary_json(),
            "live": self.live.to_summary_json() if self.live else None,
            "changed_settings": self.changed_settings,
            "overlap": self.overlaps,
            "objections": self.violations,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            destination_name=record["to"],
            key_noun=record["owners"],
            is_live=record["is_live"],
            new=TableStatistics.from_json(record["tonight"]),
            live=TableStatistics.from_json(record["live"]) if record["live"] else None,
            changed_settings=record["changed_settings"],
            overlaps=record["overlap"],
            violations=record["objections"],
        )


def compare_with_live(
    destination_name: str,
    result_set: ResultSet,
    provenance: Provenance,
    live: LiveResult | None,
    published_at: str,
    max_drop: float,
) -> Comparison:
    statistics = TableStatistics(
        row_count=result_set.row_count,
        list_count=result_set.list_count,
        item_count=result_set.item_count,
        candidate_count=int(result_set.read_catalogue()["allowed"].sum()),
        published_at=published_at,
        provenance=provenance,
    )
    comparison = Comparison(destination_name=destination_name, key_noun=result_set.table_spec.key_noun, new=statistics)
    if live is None:
        return comparison

    changed_names = provenance.list_changed_settings(live.statistics.provenance)
    changed_effects = {Settings.get_definitions()[name].effect for name in changed_names}
    if provenance.recent_publication_count or live.statistics.provenance.recent_publication_count:
        changed_effects.add(SettingEffect.RANKING)  # `exclude-recent-days` selects other candidates in every run
    comparison.live = live.statistics
    comparison.changed_settings = [format_setting_name(name) for name in changed_names]
    is_read_alike = READING.isdisjoint(changed_effects)
    if is_read_alike:
        comparison.violations += _check_schema(comparison, live.statistics)
    for check in VOLUME_CHECKS:
        if check.exempt_effects.isdisjoint(changed_effects):
            _apply_volume_check(check, comparison, live.statistics, max_drop)
    if is_read_alike:
        comparison.violations += _check_log_end(comparison, live.statistics)
    comparison.violations += check_exclusions(comparison, live.statistics, max_drop)
    if not result_set.row_count:
        return comparison

    for stored_key, measure_overlap in (("lists", _measure_key_overlap), ("items", _measure_item_overlap)):
        if overlap := measure_overlap(destination_name, result_set, live):
            comparison.overlaps[stored_key] = round(overlap.ratio, 3)
            if overlap.ratio < MIN_OVERLAP and is_read_alike:
                comparison.violations.append(f"{overlap.description} {ID_HINT}")
    return comparison


def _compute_min_ratio(max_drop: float, sample_size: int) -> float:
    """Return the lowest accepted ratio to a live count. Chance grows as 1 / sqrt(`sample_size`), up to a half."""
    chance_drop = min(0.5, max_drop * math.sqrt(MIN_STABLE_COUNT / max(1, sample_size)))
    return 1 - max(max_drop, chance_drop)


def _apply_volume_check(check: VolumeCheck, comparison: Comparison, live: TableStatistics, max_drop: float) -> None:
    new_count = check.get_count(comparison.new)
    live_count = check.get_count(live)
    if new_count is None or live_count is None:
        return
    if check is LIST_COUNT_CHECK:  # it depends little on the settings, so it applies even if the live ones are unknown
        is_applicable = comparison.key_noun is not None
    else:
        is_applicable = live.provenance.settings is not None and live_count >= MIN_LIVE_COUNT
    # Rows come and go with their user or item, so a count is no more stable than the number of those.
    sample_sizes: list[int | None] = [live_count]
    if check.exempt_effects != FILTERING:
        sample_sizes.append(live.provenance.log_user_count)
    if check.exempt_effects == ANY_EFFECT:
        sample_sizes += [live.candidate_count, live.list_count if comparison.key_noun else None]
    min_ratio = _compute_min_ratio(max_drop, min(filter(None, sample_sizes), default=0))
    if is_applicable and new_count < min_ratio * live_count:
        bound = "half" if 2 * new_count < live_count else f"{min_ratio:.0%}"
        comparison.violations.append(
            f"{check.template.format(new_count, noun=comparison.key_noun)}, under {bound} of the {live_count:,} "
            f"for the live {comparison.destination_name} (max-drop={max_drop:g}). {check.hint}"
        )


def _check_log_end(comparison: Comparison, live: TableStatistics) -> Iterator[str]:
    if not (comparison.new.provenance.newest_purchase and live.provenance.newest_purchase and live.published_at):
        return
    new_end = datetime.fromisoformat(comparison.new.provenance.newest_purchase)
    live_end = datetime.fromisoformat(live.provenance.newest_purchase)
    if live_end > datetime.fromisoformat(live.published_at) + MAX_TIME_ZONE_LEAD:
        return  # an earlier release took a future time for the log's end
    sales_end = datetime.fromisoformat(live.provenance.sales_end or live.provenance.newest_purchase)
    if new_end < sales_end - MAX_END_REGRESSION:
        yield (
            f"The log ends on {new_end:%Y-%m-%d}, {(live_end - new_end).days:,} days before the log of the live "
            f"{comparison.destination_name}, which ends on {live_end:%Y-%m-%d}. It may be an old export, or its "
            "newest files may be missing."
        )


def _fold_column_names(names: Iterable[str]) -> set[str]:
    return {re.sub(r"[\W_]", "", name).casefold() for name in names}


def _check_schema(comparison: Comparison, live: TableStatistics) -> Iterator[str]:
    """Check the inferred columns and the resolved measure, unless the live result is only a trial with a sample."""
    new_schema = comparison.new.provenance.schema
    live_schema = live.provenance.schema
    is_trial = max(live.provenance.log_user_count or 0, live.candidate_count or 0) < MIN_LIVE_COUNT
    if not new_schema or not live_schema or new_schema.settings_hash != live_schema.settings_hash or is_trial:
        return
    is_upgrade = new_schema.step_format != live_schema.step_format
    changed_settings = set(comparison.changed_settings)
    # These settings make inference look for a time or order column that it would otherwise skip.
    may_gain_columns = is_upgrade or bool(changed_settings & {"history", "half-life", "sold-within", "basket"})
    for role in {**live_schema.columns, **new_schema.columns}:
        if role in ("price", "brand"):  # optional features
            continue
        new_names = new_schema.columns.get(role, [])
        live_names = live_schema.columns.get(role, [])
        # A role with no setting, such as a refund, is inferred only from the first export that has a value for it.
        if not live_names and (may_gain_columns or f"{role}_column" not in Settings.get_definitions()):
            continue
        if not new_names or not _fold_column_names(new_names) <= _fold_column_names(live_names):
            cause = new_schema.no_timestamps_reason if role == "time" else None
            yield (
                f"The log's {role} column is {' or '.join(new_names) or 'none'}, but for the live "
                f"{comparison.destination_name} it was {' or '.join(live_names) or 'none'}, and no setting explains "
                f"that: {cause or 'the export may have changed'}."
            )
    if new_schema.measure != live_schema.measure and not (is_upgrade or changed_settings & {"similarity", "basket"}):
        yield (
            f"The resolved measure is {new_schema.measure}, but for the live {comparison.destination_name} it was "
            f"{live_schema.measure}, and no setting explains that: the log's times or order ids may have changed."
        )


def check_exclusions(comparison: Comparison, live: TableStatistics, max_drop: float) -> list[str]:
    """Return a violation for each exclusion list that is gone or has collapsed. No other setting explains that."""
    provenance = comparison.new.provenance
    if provenance.settings is None or provenance.exclusion_counts is None:
        return []
    violations = []
    for name in EXCLUSION_SETTINGS:
        new_count = provenance.exclusion_counts[name]
        live_count = (live.provenance.exclusion_counts or {}).get(name)
        is_set = bool(provenance.settings[name])
        if live_count is None:  # an earlier release stored only whether the list was set
            is_lost = not is_set and bool((live.provenance.settings or {}).get(name))
        else:
            has_collapsed = new_count < _compute_min_ratio(max_drop, live_count) * live_count
            is_significant = live_count - new_count >= MIN_LOST_EXCLUSIONS
            is_lost = (has_collapsed and is_significant) or new_count == 0 < live_count
        if is_lost:
            state = f"has {new_count:,} entries" if is_set else "is not set"
            live_state = "was set" if live_count is None else f"had {live_count:,}{'' if is_set else ' entries'}"
            violations.append(
                f"{format_setting_name(name)} {state}, but {live_state} for the live {comparison.destination_name}. "
                "What it excluded would be published again."
            )
    return violations


def _measure_key_overlap(destination_name: str, result_set: ResultSet, live: LiveResult) -> Overlap | None:
    key_noun = result_set.table_spec.key_noun
    new_count = result_set.list_count
    live_count = live.statistics.list_count
    if not key_noun or not live.find_existing_keys:
        return None
    if live_count < MIN_LIVE_COUNT or new_count > max(KEY_SAMPLE_SIZE, MAX_SAMPLED_GROWTH * live_count):
        return None
    keys = result_set.read_list_keys().sort()
    sample = keys.gather_every(max(1, len(keys) // KEY_SAMPLE_SIZE)).to_list()
    common_count = round(len(live.find_existing_keys(sample)) / len(sample) * new_count)
    return Overlap(
        min(1, common_count / min(new_count, live_count)),
        f"Of the {new_count:,} {key_noun} with a list in the result, {common_count:,} are among the {live_count:,} "
        f"in the live {destination_name}.",
    )


def _measure_item_overlap(destination_name: str, result_set: ResultSet, live: LiveResult) -> Overlap | None:
    """Compare with the whole catalogue, because other settings or another season rightly recommend other items."""
    sample = set(live.sample_items())
    catalogue_ids = result_set.read_catalogue()["id"]
    if len(sample) < MIN_LIVE_COUNT or catalogue_ids.is_empty():
        return None
    common_count = int(catalogue_ids.is_in(sample).sum())
    live_item_count = live.statistics.item_count or len(sample)
    ratio = common_count / len(sample) * max(1, live_item_count / len(catalogue_ids))
    description = f"Of {len(sample):,} items in the live {destination_name}, the log contains {common_count:,}."
    return Overlap(min(1, ratio), description)


def raise_first_violation(comparisons: Iterable[Comparison]) -> None:
    """Report one violation only: the others mostly follow from it, and a dry run lists them all."""
    for comparison in comparisons:
        if comparison.violations:
            advice = "Nothing was published. If this is intended, run again with --force."
            raise GuardError(f"{comparison.violations[0]} {advice}")
