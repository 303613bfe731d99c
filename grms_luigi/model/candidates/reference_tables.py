"""The shop's product table and id lists, and checks that their ids are the log's. Otherwise a rule silently lapses."""

from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from grms_luigi import ingestion
from grms_luigi.errors import InputError
from grms_luigi.ingestion.statistics import IngestionStatistics

MIN_SHARED_ID_RATIO = 0.2  # of the smaller of the log's items and the products
MAX_REFORMATTED_ID_RATIO = 0.1  # of the ids that match
EXAMPLE_COUNT = 3
_ID_ROLE_BY_COLUMN = {"id": "item", "parent": "item", "item": "item", "source_item": "item", "user": "user"}


@dataclass(frozen=True)
class ReferenceTables:
    """Each table is named after its setting, and is None if that is not set."""

    products: pl.DataFrame | None = None
    only_items: pl.DataFrame | None = None
    exclude_items: pl.DataFrame | None = None
    repeat_items: pl.DataFrame | None = None
    exclude_pairs: pl.DataFrame | None = None
    pinned_items: pl.DataFrame | None = None  # only those that are active

    def normalize_ids(self, statistics: IngestionStatistics) -> Self:
        """Return the tables with their ids formatted as the log's are."""
        tables = {}
        for name, table in vars(self).items():
            if table is not None:
                id_columns = [column for column in table if column.name in _ID_ROLE_BY_COLUMN]
                tables[name] = table.with_columns(
                    ingestion.normalize_ids(ids, _ID_ROLE_BY_COLUMN[ids.name], statistics) for ids in id_columns
                )
        return replace(self, **tables)

    def get_parents(self) -> pl.DataFrame:
        """Return each variant's `id` and `parent`."""
        if self.products is None:
            return pl.DataFrame(schema={"id": pl.String, "parent": pl.String})
        return self.products.select("id", "parent").filter(pl.col("id") != pl.col("parent")).unique("id").sort("id")

    def find_excluded_items(self, item_ids: list[str]) -> list[str]:
        """Return those of the published `item_ids` that the product table or an item list now excludes."""
        published_ids = pl.Series(item_ids, dtype=pl.String)
        tables = self.normalize_ids(IngestionStatistics())
        items = pl.DataFrame({"published_id": published_ids, "id": ingestion.strip_float_suffix(published_ids)})
        items = items.join(tables.get_parents(), "id", "left")

        def is_listed(id_list: pl.DataFrame) -> pl.Expr:
            return pl.any_horizontal(pl.col("id", "parent").is_in(id_list["item"].implode()).fill_null(False))

        is_allowed = pl.lit(True)
        if tables.products is not None:
            offered = tables.products.filter("available", pl.col("boost") > 0)
            is_allowed &= pl.col("id").is_in(pl.concat([offered["id"], offered["parent"].drop_nulls()]).implode())
        if tables.only_items is not None:
            is_allowed &= is_listed(tables.only_items)
        if tables.exclude_items is not None:
            is_allowed &= ~is_listed(tables.exclude_items)
        return sorted(items.filter(~is_allowed)["published_id"])


def normalize_parents(parents: pl.DataFrame, statistics: IngestionStatistics) -> pl.DataFrame:
    return ReferenceTables(parents).normalize_ids(statistics).get_parents() if len(parents) else parents


def _format_examples(ids: pl.Series) -> str:
    return ", ".join(map(repr, ids.sort().head(EXAMPLE_COUNT)))


def _extract_patterns(ids: pl.Series) -> pl.Series:
    """Reduce each run of letters to "a" and each run of digits to "0"."""
    return ids.str.replace_all(r"\p{L}+", "a").str.replace_all(r"\d+", "0").unique()


def _fold_ids(ids: pl.Series) -> pl.Series:
    """Remove the differences of case, punctuation and leading zeros."""
    return ids.str.to_lowercase().str.replace_all(r"[\W_]", "").str.strip_chars_start("0")


def _match_folded_ids(ids: pl.Series, other_ids: pl.Series) -> pl.Series:
    return _fold_ids(ids).is_in(_fold_ids(other_ids).implode())


def check_products_match(listed: pl.DataFrame, sold: pl.DataFrame) -> None:
    unlisted_ids = sold.join(listed, "id", "anti")["id"]
    unsold_ids = listed.join(sold, "id", "anti")["id"]
    shared_count = len(sold) - len(unlisted_ids)
    if shared_count < MIN_SHARED_ID_RATIO * min(len(listed), len(sold)):
        raise InputError(
            f"Only {shared_count:,} of the log's {len(sold):,} items are among the {len(listed):,} products. The log "
            f"has ids like {_format_examples(sold['id'])}, and the product table {_format_examples(listed['id'])}. "
            "Use the same ids in both."
        )
    # A spreadsheet strips the zeros from 00123, and leaves A123 unchanged.
    reformatted_ids = unlisted_ids.filter(_match_folded_ids(unlisted_ids, unsold_ids))
    if len(reformatted_ids) > max(1, MAX_REFORMATTED_ID_RATIO * shared_count):
        counterparts = unsold_ids.filter(_match_folded_ids(unsold_ids, reformatted_ids.sort().head(EXAMPLE_COUNT)))
        raise InputError(
            f"{len(reformatted_ids):,} of the log's {len(sold):,} item ids are formatted differently in the product "
            f"table. The log has {_format_examples(reformatted_ids)}, and the product table "
            f"{_format_examples(counterparts)}. Use the same format in both."
        )


def strip_id_formats(ids: pl.Series) -> pl.Series:
    """Remove the differences of case, leading zeros and a trailing `.0`."""
    return ids.str.to_lowercase().str.replace(r"[.,]0+$", "").str.strip_chars_start("0")


def _find_unmatched_ids(ids: pl.Series, other_ids: pl.Series) -> pl.Series:
    return ids.filter(~ids.is_in(other_ids.implode()))


def _check_id_formats(setting_name: str, unmatched_ids: pl.Series, known_ids: pl.Series) -> None:
    """Raise `InputError` if one of `unmatched_ids` is one of `known_ids` in another format."""
    if unmatched_ids.is_empty():
        return
    listed = pl.DataFrame({"listed": unmatched_ids, "key": strip_id_formats(unmatched_ids)})
    known = pl.DataFrame({"known": known_ids, "key": strip_id_formats(known_ids)})
    matches = listed.join(known, "key").sort("listed", "known").unique("listed", keep="first", maintain_order=True)
    if len(matches):
        examples = [f"{row['listed']!r} for {row['known']!r}" for row in matches.head(EXAMPLE_COUNT).to_dicts()]
        raise InputError(
            f"{setting_name} has ids that match the log's only if case, leading zeros or a trailing .0 are ignored: "
            f"{', '.join(examples)} ({len(matches):,} in all). Ids are compared exactly. Write them as the log does."
        )


def check_ids_match(setting_name: str, listed_ids: pl.Series, known_ids: pl.Series) -> None:
    """Raise `InputError` if an id is a known one in another format, or if the whole list looks misread.

    A list with no match is accepted only if its ids have the log's pattern.
    """
    unmatched_ids = _find_unmatched_ids(listed_ids, known_ids)
    if unmatched_ids.is_empty() or known_ids.is_empty():
        return
    if len(unmatched_ids) == len(listed_ids):
        has_known_pattern = _extract_patterns(listed_ids).is_in(_extract_patterns(known_ids).implode()).any()
        if not has_known_pattern or _match_folded_ids(listed_ids, known_ids).any():
            raise InputError(
                f"{setting_name} matches nothing, and may be misread. It has ids like {_format_examples(listed_ids)}, "
                f"and the log {_format_examples(known_ids)}. Use the same ids in both."
            )
    # A list that has an id in both formats loses nothing.
    _check_id_formats(setting_name, unmatched_ids, _find_unmatched_ids(known_ids, listed_ids))


def describe_unmatched_ids(setting_name: str, listed_ids: pl.Series, known_ids: pl.Series) -> list[str]:
    """Return a note with the count of `listed_ids` that are not known, if any. It names none: they may be users'."""
    listed_ids = listed_ids.unique()
    unmatched_count = len(_find_unmatched_ids(listed_ids, known_ids))
    if not unmatched_count:
        return []
    return [f"Not in the log: {unmatched_count:,} of the {len(listed_ids):,} ids in {setting_name}."]


def check_pairs_match(pairs: pl.DataFrame, user_ids: pl.Series, item_ids: pl.Series) -> None:
    def has_match(user_column: str, item_column: str) -> bool:
        return (pairs[user_column].is_in(user_ids.implode()) & pairs[item_column].is_in(item_ids.implode())).any()

    if not has_match("user", "item") and has_match("item", "user"):
        raise InputError("exclude-pairs matches nothing, but would with its columns swapped. Put the user first.")
    check_ids_match("exclude-pairs", pairs["user"].unique(), user_ids)
    # The right format in another pair does not make up for a wrong one.
    for column, known_ids in (("user", user_ids), ("item", item_ids)):
        _check_id_formats("exclude-pairs", _find_unmatched_ids(pairs[column], known_ids), known_ids)
