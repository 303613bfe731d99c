"""The output of a step that produces ranked lists: how it is finalized, and how publishing reads it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict

from grms_luigi import ingestion, model
from grms_luigi.config.fields import format_setting_name
from grms_luigi.config.settings import ControlSettings
from grms_luigi.model.setting_groups import OutputSettings, PinSettings
from grms_luigi.publishing.table_spec import ITEM_KEY, ColumnRole, ResultSet, TableSpec
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.scoring_plan import ScoringPlan
from grms_luigi.tasks.snapshots import snapshot_purchases
from grms_luigi.tasks.step import Step
from grms_luigi.tasks.table_sources import get_table_sources, read_excluded_users

if TYPE_CHECKING:
    import polars as pl

    from grms_luigi.model import ListStatistics

CONTEXT_PART_NAME = "part-context"
MAX_NAMED_FEES = 10
MAX_NAMED_UNLISTED_ITEMS = 3
MAX_NAMED_STEERED_ITEMS = 10
NOTEWORTHY_UNLISTED_SHARE = 0.1  # of the products
FRAME_COLUMN_BY_ROLE = {
    ColumnRole.LIST_KEY: "user_id",
    ColumnRole.ITEM: "item_id",
    ColumnRole.SCORE: "score",
    ColumnRole.RANK: "rank",
    ColumnRole.EXPLANATION: "because",
}


class ListMetadata(TypedDict):
    lists: ListStatistics
    measure: str  # as resolved for the log
    not_applicable_reason: str | None  # why the log can have no such table
    empty_reason: str | None  # why an applicable table has no rows
    notes: list[str]
    pin_count: int  # of the active pins that apply to these lists
    digests: dict[str, str | None]  # of the log and each reference table, by setting name


type ListStep = Step[ScoringPlan, ListMetadata]


def finalize_lists(step: ListStep, *, notes: Sequence[str] = (), empty_reason: str | None = None) -> ListMetadata:
    """Check the lists that `step` just wrote, store their scoring context with them, and return their metadata.

    `empty_reason` is reported only if the lists have no rows.
    """
    from grms_luigi.mapreduce.part_file import write_part

    plan = step.plan
    write_part(f"{step.temporary_output.path}/{CONTEXT_PART_NAME}", plan.context.to_blocks())
    pins = _select_pins(step)
    statistics = model.compute_list_statistics(
        model.RankedLists.read(step.temporary_output), plan.context, pins["product"]
    )
    all_notes = [*notes, *_describe_excluded_items(step), *_match_id_lists(step)]
    if statistics["rows"]:
        all_notes += [*_describe_unusable_pins(step, pins), *_describe_exposure(step, statistics, pins)]
    if step.settings.control_fraction and ControlSettings in step.fingerprint_groups and not plan.is_skipped:
        control_note, has_treatment_users = _describe_control_group(step)
        all_notes.append(control_note)
        if not has_treatment_users:
            empty_reason = "Every user is in the control group. Lower control-fraction."
    if statistics["rows"] or plan.is_skipped:
        empty_reason = None
    elif not empty_reason:
        empty_reason = describe_missing_candidates(plan.context)
    if empty_reason:
        all_notes.append(empty_reason)
    return ListMetadata(
        lists=statistics,
        measure=f"{plan.similarity.name} by {plan.similarity.basket_type}",
        not_applicable_reason=plan.not_applicable_reason,
        empty_reason=empty_reason,
        notes=all_notes,
        pin_count=len(pins),
        digests=_read_input_digests(step),
    )


def _describe_control_group(step: ListStep) -> tuple[str, bool]:
    """Return a note with the group's size, and whether any user is outside it."""
    fraction = step.settings.control_fraction
    masks = [model.is_in_control(lists.keys["id"], fraction) for lists in model.RankedLists.read(step.temporary_output)]
    control_count = sum(int(mask.sum()) for mask in masks)
    user_count = sum(map(len, masks))
    note = f"{control_count:,} of {user_count:,} users are in the control group, and get no personal rows."
    return note, control_count < user_count


def _read_input_digests(step: ListStep) -> dict[str, str | None]:
    names = [name for name in get_table_sources(step.settings) if name != "pinned_items"]  # no measurement uses it
    table_digests = {name: step.read_table_digest(name) for name in names}
    return {"purchases": snapshot_purchases(step).digest, **table_digests}


def _uses_pins(step: ListStep) -> bool:
    return any(issubclass(group, PinSettings) for group in step.fingerprint_groups)


def _select_pins(step: ListStep) -> pl.DataFrame:
    pins = step.plan.context.pins.select_rows(item_to_item=ITEM_KEY in step.table_spec.columns)
    return pins if _uses_pins(step) else pins.clear()


def _join_first(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_NAMED_STEERED_ITEMS
    return ", ".join(names[:MAX_NAMED_STEERED_ITEMS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _describe_unusable_pins(step: ListStep, pins: pl.DataFrame) -> Iterator[str]:
    context = step.plan.context
    for reason, ids in (
        ("unknown ids", context.pins.unknown_ids if _uses_pins(step) else []),
        ("products that are unavailable or excluded", pins.filter(allowed=False)["id"]),
        (f"positions beyond top-n={context.top_n}", pins.filter(pins["position"] > (context.top_n or 2**31))["id"]),
    ):
        if len(ids):
            yield f"Pins with no effect, for {reason}: {_join_first(sorted(set(ids)))}."


def _describe_exposure(step: ListStep, statistics: ListStatistics, pins: pl.DataFrame) -> Iterator[str]:
    """Yield the list counts of the pinned products, and then of the boosted ones, the most exposed first."""
    if exposure := statistics.get("exposure"):
        pinned_ids = set(pins["id"])
        ids = sorted(exposure, key=lambda product_id: (product_id not in pinned_ids, -exposure[product_id], product_id))
        counts = _join_first([f"{product_id} on {exposure[product_id]:,}" for product_id in ids])
        yield f"Boosted or pinned, in {step.title} ({statistics['lists']:,} in all): {counts}."


def describe_missing_candidates(context: model.ScoringContext) -> str | None:
    if context.variants.products["allowed"].any():
        return None
    return "No item may be recommended: the product table, sold-within and the lists of items leave none."


def _describe_excluded_items(step: ListStep) -> Iterator[str]:
    products = step.plan.context.variants.products
    if step.settings.products:
        yield from step.get_reference_requirement()["reference_tables"].read_product_notes()
        unlisted_ids = products.filter(listed=False, is_fee=False)["id"]
        if len(unlisted_ids) > NOTEWORTHY_UNLISTED_SHARE * len(products):
            yield (
                f"Not recommended, as not in the product table: {len(unlisted_ids):,} of the log's items, "
                f"such as {', '.join(unlisted_ids[:MAX_NAMED_UNLISTED_ITEMS])}."
            )
    fees = products.filter("is_fee")
    if fee_names := fees["name"].fill_null(fees["id"]).to_list():
        fee_list = ", ".join(fee_names[:MAX_NAMED_FEES])
        if len(fee_names) > MAX_NAMED_FEES:
            fee_list += f" and {len(fee_names) - MAX_NAMED_FEES} more"
        yield f"Not recommended, as fees and not products: {fee_list}. keep-fees recommends them."


def _match_id_lists(step: ListStep) -> Iterator[str]:
    """Yield a note for each list with unknown ids. Users are checked this late because only the lists hold them."""
    import polars as pl

    if step.plan.is_skipped or not get_table_sources(step.settings):
        return
    tables = step.read_reference_tables().normalize_ids(read_ingestion_statistics(step))
    item_ids = pl.concat([step.plan.context.variants.products["id"], tables.get_parents()["parent"]])
    for name in ("only_items", "exclude_items", "repeat_items"):
        if (id_list := getattr(tables, name)) is not None:
            yield from model.describe_unmatched_ids(format_setting_name(name), id_list["item"], item_ids)
    pairs = tables.exclude_pairs
    if step.settings.exclude_pairs and pairs is not None:
        user_id_batches = [lists.keys["id"] for lists in model.RankedLists.read(step.temporary_output)]
        user_ids = pl.concat([pairs["user"].clear(), *user_id_batches])
        model.check_pairs_match(pairs, user_ids, item_ids)
        yield from model.describe_unmatched_ids("the user column of exclude-pairs", pairs["user"], user_ids)
        yield from model.describe_unmatched_ids("the item column of exclude-pairs", pairs["item"], item_ids)


def read_ingestion_statistics(step: ListStep) -> ingestion.IngestionStatistics:
    return ingestion.IngestionStatistics.from_json(step.get_step(GoodsCatalogue).read_metadata()["account"])


def get_table_spec(step: ListStep) -> TableSpec:
    if OutputSettings in step.fingerprint_groups and step.settings.explain:
        return step.table_spec.with_explanation()
    return step.table_spec


def read_not_applicable_reason(step: ListStep) -> str | None:
    return step.read_metadata()["not_applicable_reason"]


def read_result_set(step: ListStep) -> ResultSet:
    """Return the lists of a complete step, with the column names of its table."""
    import polars as pl

    output = step.output()  # resolved now, because the readers may run on another thread
    metadata = step.read_metadata()
    statistics = metadata["lists"]
    table_spec = get_table_spec(step)
    products = model.ScoringContext.read(output).variants.products

    def read_frames() -> Iterator[pl.DataFrame]:
        columns = {column.name: FRAME_COLUMN_BY_ROLE[column.role] for column in table_spec.columns}
        return (lists.to_frame(products["id"]).select(**columns) for lists in model.read_sorted_lists(output))

    def read_list_keys() -> pl.Series:
        key_batches = [products["id"].clear()]
        for lists in model.RankedLists.read(output):
            has_rows = lists.offsets[1:] > lists.offsets[:-1]
            key_batches.append(lists.keys["id"].filter(has_rows))
        return pl.concat(key_batches)

    max_id_lengths = dict.fromkeys(table_spec.get_column_names(ColumnRole.LIST_KEY), statistics["longest_owner"])
    for name in table_spec.get_column_names(ColumnRole.ITEM, ColumnRole.EXPLANATION):
        max_id_lengths[name] = statistics["longest_item"]
    excluded_users = pl.Series("user", read_excluded_users(step.settings), pl.String)
    excluded_users = ingestion.normalize_ids(excluded_users, "user", read_ingestion_statistics(step))
    return ResultSet(
        table_spec=table_spec,
        fingerprint=step.compute_fingerprint(),
        has_integer_scores=statistics["whole"],
        row_count=statistics["rows"],
        list_count=statistics["lists"],
        item_count=statistics["items_listed"],
        max_id_lengths=max_id_lengths,
        read_frames=read_frames,
        read_list_keys=read_list_keys,
        read_catalogue=products.select("id", "allowed").clone,
        not_applicable_reason=metadata["not_applicable_reason"],
        empty_reason=metadata["empty_reason"],
        excluded_users=tuple(excluded_users.drop_nulls()),
    )
