"""Scores are for items, and lists show products. An item is a product, or the parent of several variants.

Items keep their catalogue indices, and the items that are not in the log come after them.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.candidates.reference_tables import check_products_match
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.fees import detect_listed_fees
from grms_luigi.model.user_vectors import UserVectors
from grms_luigi.model.vocabulary import UNKNOWN_INDEX, encode_ids


@dataclass(frozen=True, eq=False)
class VariantMap(Block):
    products: pl.DataFrame  # id, name, price, item, allowed, is_fee, and listed: false for a fee or an unlisted id
    representatives: Array  # for each item, the product that lists show
    has_product_table: bool

    def get_chosen_products(self, vectors: UserVectors) -> Array:
        """Return the product that the user chose, for each entry of `vectors`."""
        representatives = self.representatives.take(vectors.items)
        if vectors.variant_ids is None or vectors.variants is None:
            return representatives
        products = encode_ids(self.products, vectors.variant_ids).take(vectors.variants)
        return np.where(products == UNKNOWN_INDEX, representatives, products)

    def get_chosen_values(self, column: str, vectors: UserVectors) -> Array:
        """Return `column` of the product that the user chose, for each entry of `vectors`."""
        return self.products[column].to_numpy().take(self.get_chosen_products(vectors))


def _add_sold_parents(listed: pl.DataFrame, sold: pl.DataFrame) -> pl.DataFrame:
    """Derive a row from its variants' rows for each unlisted parent whose id the log sells under."""
    unlisted = sold.join(listed, "id", "anti")
    variants = listed.join(unlisted, left_on="parent", right_on="id", how="semi")
    parents = variants.group_by("parent").agg(pl.min("name", "category", "price"), pl.max("available", "boost"))
    return pl.concat([listed, parents.with_columns(id="parent").select(listed.columns)])


def merge_products(catalogue: Catalogue, listed: pl.DataFrame | None, *, keep_fees: bool) -> pl.DataFrame:
    """Return every id in the log or in `listed`, with `VariantMap`'s columns but `allowed`, and those of the rules."""
    products = _join_products(catalogue, listed)
    is_fee = pl.col("is_fee") & (not keep_fees)
    return products.with_columns(pl.col("listed", "available") & ~is_fee, is_fee)


def _join_products(catalogue: Catalogue, listed: pl.DataFrame | None) -> pl.DataFrame:
    """Return id, name, price, parent, category, listed, available, is_fee, boost, rows and item."""
    sold = catalogue.items.select("id", "name", "price", parent="id", rows=pl.lit(1))
    if listed is None:
        products = sold.with_columns(
            catalogue.items["is_fee"], category=pl.lit(None, pl.String), listed=True, available=True
        )
        return products.with_columns(boost=1.0, item=np.arange(len(catalogue), dtype=np.uint32))

    if len(catalogue.variants):
        sold = catalogue.variants
    listed = listed.select("id", "name", "parent", "category", "price", "available", "boost")
    listed = _add_sold_parents(listed.unique("id", keep="first"), sold)
    check_products_match(listed, sold)
    sold = sold.select("id", "rows", name_in_log="name", price_in_log="price")
    products = sold.join(listed, "id", "full", coalesce=True)
    products = products.with_columns(
        pl.coalesce("parent", "id"),
        pl.coalesce("price", "price_in_log"),
        pl.col("rows").fill_null(0),
        pl.col("available").fill_null(False),
        pl.col("boost").fill_null(1.0),
        listed=pl.col("available").is_not_null(),
    )
    products = products.with_columns(pl.coalesce("name", "name_in_log"), is_fee=detect_listed_fees(products))
    # A parent's own row only describes its variants, unless the log sells under that id.
    is_abstract = (pl.col("id") == pl.col("parent")) & (pl.len().over("parent") > 1) & (pl.col("rows") == 0)
    category = pl.col("category").fill_null(pl.col("category").min().over("parent"))
    products = products.with_columns(category, available=pl.col("available") & ~is_abstract).sort("id")

    parent_ids = products.select(id="parent")
    unsold_ids = parent_ids.unique().join(catalogue.items, "id", "anti").sort("id")
    item_ids = pl.concat([catalogue.items.select("id"), unsold_ids])
    return products.with_columns(item=encode_ids(item_ids, parent_ids))


def select_representatives(products: pl.DataFrame, *, has_product_table: bool) -> pl.DataFrame:
    """Return one row for each item, with its `index` in `products`: preferring allowed, then boost, then sales."""
    rows = products.select("item", "allowed", "boost", "rows", "category").with_row_index()
    if not has_product_table:
        return rows
    rows = rows.sort("item", "allowed", "boost", "rows", "index", descending=[False, True, True, True, False])
    return rows.filter(pl.col("item").is_first_distinct())
