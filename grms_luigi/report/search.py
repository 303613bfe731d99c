"""The data of the report's search: every product and its page, in chunks, so that no catalogue is held as text."""

import json
from collections.abc import Iterator

import polars as pl

from grms_luigi import model
from grms_luigi.inspection.recommendations import RecommendationReader
from grms_luigi.inspection.similar_items import create_page_builder
from grms_luigi.kernels.csr import expand_row_indices
from grms_luigi.tasks.item_lists import SimilarGoodsList

CHUNK_PRODUCT_COUNT = 10_000


def serialize_products(reader: RecommendationReader) -> Iterator[str]:
    """Yield JSON arrays of `[id, name, popularity rank, parent id]`, in order of product index.

    No chunk contains `<`, so no name can end the `script` element that holds it.
    """
    for products in reader.context.variants.products.iter_slices(CHUNK_PRODUCT_COUNT):
        sold_items = pl.when(pl.col("item") < len(reader.catalogue)).then("item")
        parent_ids = reader.catalogue.ids.gather(products.select(sold_items).to_series())
        rows = products.select("id", "name", "item", parent=pl.when(pl.col("id") != parent_ids).then(parent_ids)).rows()
        yield json.dumps(rows, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def serialize_pages(reader: RecommendationReader) -> Iterator[str]:
    """Yield chunks of lines such as `7:3,12`: a product index, and those on its page. An empty page has no line."""
    sorted_products = reader.context.variants.products.select("id").with_row_index().sort("id")
    for pages in _read_pages(reader):
        key_indices = sorted_products["index"].gather(sorted_products["id"].search_sorted(pages.keys["id"]))
        entries = pl.DataFrame({"key": key_indices.gather(expand_row_indices(pages.offsets)), "other": pages.products})
        lines = entries.group_by("key", maintain_order=True).agg(pl.col("other").cast(pl.String).str.join(","))
        yield lines.write_csv(include_header=False, separator=":")


def _read_pages(reader: RecommendationReader) -> Iterator[model.RankedLists]:
    """Yield the stored pages, or compute them from the run's matrix if none are stored."""
    if reader.summary.has_step(SimilarGoodsList):
        yield from model.read_sorted_lists(reader.summary.get_output(SimilarGoodsList))
        return
    page_builder = create_page_builder(reader)
    for products in reader.context.variants.products.iter_slices(CHUNK_PRODUCT_COUNT):
        yield from page_builder.build_pages(model.build_item_queries(products))
