"""Finds the users of a finished run who are most likely to buy a product."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from grms_luigi import ingestion, model
from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from grms_luigi.inspection.recommendations import RecommendationReader
from grms_luigi.model.audience import build_audience_vectors, score_audience
from grms_luigi.model.candidates.reference_tables import strip_id_formats
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList
from grms_luigi.tasks.table_sources import get_query_database, read_excluded_users


def _read_current_products(reader: RecommendationReader) -> model.ReferenceTables:
    if not reader.settings.products:
        return model.ReferenceTables()
    catalogue = reader.catalogue
    sold_ids = catalogue.variants["id"] if len(catalogue.variants) else catalogue.ids
    products = ingestion.read_products(reader.settings, ingestion.strip_float_suffix(sold_ids))
    return model.ReferenceTables(products.rows).normalize_ids(catalogue.ingestion_statistics)


def _read_excluded_ids(reader: RecommendationReader, settings: Settings, item_ids: pl.Series) -> pl.Series:
    """Return the users whom the lists of `settings` now exclude, altogether or from one of `item_ids`."""
    user_ids = pl.Series(read_excluded_users(settings), dtype=pl.String)
    if settings.exclude_pairs:
        pairs = ingestion.read_pairs(settings.exclude_pairs, get_query_database(settings), settings.encoding)
        paired_item_ids = ingestion.normalize_ids(pairs["item"], "item", reader.catalogue.ingestion_statistics)
        user_ids = pl.concat([user_ids, pairs["user"].filter(paired_item_ids.is_in(item_ids.implode()))])
    return user_ids


def _select_top_users(frames: Iterable[pl.DataFrame], user_count: int) -> pl.DataFrame:
    """Return the best rows, with ties in id order. It holds at most twice `user_count` rows besides one frame."""
    best = pl.DataFrame(schema={"user": pl.String, "score": pl.Float32})
    for frame in frames:
        best = best.vstack(frame)
        if len(best) > 2 * user_count:
            best = best.top_k(user_count, by=["score", "user"], reverse=[False, True])
    return best.sort("score", "user", descending=[True, False])[:user_count]


class AudienceFinder:
    """The exclusions of the run, and those of the `configured` settings, are read as they are now."""

    def __init__(self, reader: RecommendationReader, configured: Settings) -> None:
        if reason := GoodsCatalogue.read_stored_metadata(reader.summary)["no_users_reason"]:
            raise InputError(f"There is no audience for this log. {reason}")
        self.reader = reader
        self.all_settings = (reader.settings, configured)
        self.tables = _read_current_products(reader)

    def read_buckets(self) -> Iterator[model.UserVectors]:
        for baskets in UserBuyGoodsList.read_user_baskets(self.reader.summary):
            yield build_audience_vectors(baskets, self.reader.catalogue)

    def find_users(self, product_indices: Sequence[int], user_count: int) -> pl.DataFrame:
        """Return the `user` and `score` of the likeliest buyers of any of these products, the best first."""
        catalogue = self.reader.catalogue
        products = self.reader.context.variants.products.select("id", "item")
        variants = products.join(products[list(product_indices)], "item", "semi")
        variants = variants.join(self.tables.get_parents(), "id", "left")
        items = variants.group_by("item").agg(id=pl.coalesce("parent", "id").min()).sort("item")
        is_unsold = items["item"] >= len(catalogue)
        all_items = pl.concat([catalogue.items, items.filter(is_unsold).select("id")], how="diagonal")
        attributes = model.build_item_attributes(replace(catalogue, items=all_items), self.tables)
        targets = np.r_[items["item"].filter(~is_unsold).to_numpy(), np.arange(len(catalogue), len(all_items))]
        frames = score_audience(self.read_buckets, catalogue, attributes, targets)
        return _select_top_users(self._filter_users(frames, pl.concat([variants["id"], items["id"]])), user_count)

    def _filter_users(self, frames: Iterable[pl.DataFrame], item_ids: pl.Series) -> Iterator[pl.DataFrame]:
        id_lists = (_read_excluded_ids(self.reader, settings, item_ids) for settings in self.all_settings)
        # No run has checked the newest entries, so one that differs in case or leading zeros excludes its user too.
        excluded_ids = strip_id_formats(pl.concat(id_lists)).unique().implode()
        control_fraction = max(settings.control_fraction for settings in self.all_settings)
        for frame in frames:
            is_excluded = strip_id_formats(frame["user"]).is_in(excluded_ids)
            yield frame.filter(~is_excluded & ~model.is_in_control(frame["user"], control_fraction))
