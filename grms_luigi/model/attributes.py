"""The attributes that describe each item, from the product table and the log."""

import polars as pl

from grms_luigi.model.candidates.reference_tables import ReferenceTables
from grms_luigi.model.catalogue import Catalogue

_TEXT_COLUMNS = ("name", "category", "brand")


def build_item_attributes(catalogue: Catalogue, tables: ReferenceTables) -> pl.DataFrame:
    """Return `name`, `category`, `brand` and `price` by item index. A price is positive, and any value may be null.

    The product table overrides the log. A parent has its own row's text or else a variant's, and their median price.
    """
    items = catalogue.items.select("id", "name", "brand", "price", category=pl.lit(None, pl.String))
    products = ReferenceTables(tables.products).normalize_ids(catalogue.ingestion_statistics).products
    if products is not None:
        is_variant = (pl.col("id") != pl.col("parent")).fill_null(False)
        groups = products.sort(is_variant, *_TEXT_COLUMNS).group_by(item=pl.coalesce("parent", "id"))
        listed = groups.agg(pl.col(_TEXT_COLUMNS).drop_nulls().first(), pl.median("price"))
        items = items.update(listed, left_on="id", right_on="item")
    return items.select(*_TEXT_COLUMNS, "price")
