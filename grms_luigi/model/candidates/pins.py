"""Pins: products at fixed positions of the personal lists and the best sellers, or of one product's page."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.steering import PinRanges, insert_pins
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.candidates.filters import CandidateFilter
from grms_luigi.model.candidates.reference_tables import check_ids_match

_NO_PINS = pl.DataFrame(schema={"item": pl.String, "position": pl.Int64, "source_item": pl.String})


@dataclass(frozen=True, eq=False)
class Pins(Block):
    """The active pins of known products, sorted by `page`, `position` and `id`. `page` is null for the other lists."""

    rows: pl.DataFrame  # also `product`, `item` and `allowed`
    unknown_ids: list[str]

    @classmethod
    def from_table(cls, table: pl.DataFrame | None, products: pl.DataFrame, representatives: Array) -> Self:
        """Resolve the ids. A parent's stands for its representative as an item, and for all its variants as a page."""
        table = _NO_PINS if table is None else table
        listed_ids = pl.concat([table["item"], table["source_item"]]).drop_nulls().unique().sort()
        known_ids = pl.concat([products["id"], products["parent"]])
        check_ids_match("pinned-items", listed_ids, known_ids)
        products = products.select("id", "parent", "item", "allowed").with_row_index("product")

        def find_products(rows: pl.DataFrame, column: str) -> pl.DataFrame:
            return rows.with_columns(listed_id=column).filter(pl.col("listed_id").is_in(listed_ids.implode()))

        items = [find_products(products[representatives], "parent"), find_products(products, "id")]
        pages = [find_products(products, column).select("listed_id", page="id") for column in ("id", "parent")]
        rows = table.select("position", "source_item", listed_id="item")
        rows = rows.join(pl.concat(items).unique("listed_id", keep="first"), "listed_id")
        rows = rows.join(pl.concat(pages).unique(), left_on="source_item", right_on="listed_id", how="left")
        rows = rows.filter(pl.col("source_item").is_null() | pl.col("page").is_not_null())
        rows = rows.select("page", "position", "id", "product", "item", "allowed").sort("page", "position", "id")
        return cls(rows, listed_ids.filter(~listed_ids.is_in(known_ids.implode())).to_list())

    def select_rows(self, *, item_to_item: bool) -> pl.DataFrame:
        """Return the pins of the product pages, or else those of the personal lists and the best sellers."""
        return self.rows.filter(pl.col("page").is_not_null() == item_to_item)

    @cached_property
    def allowed_rows(self) -> pl.DataFrame:
        return self.rows.filter("allowed")

    def find_ranges(self, ranked: CsrMatrix, page_ids: pl.Series | None) -> PinRanges:
        """Return the rows of `allowed_rows` that apply to each list. `page_ids` is None unless the lists are pages."""
        rows = self.allowed_rows
        shared_count = rows["page"].null_count()
        if page_ids is None:
            # An empty list stays empty, so that the website falls back to the best sellers and the guards see it.
            stops = shared_count * (np.diff(ranked.offsets) > 0).astype(np.int64)
            starts = np.zeros_like(stops)
        else:
            pages = rows["page"][shared_count:]
            starts = shared_count + pages.search_sorted(page_ids, "left").to_numpy().astype(np.int64)
            stops = shared_count + pages.search_sorted(page_ids, "right").to_numpy().astype(np.int64)
        return PinRanges(starts, stops, np.array(rows["item"]), np.array(rows["position"]))


def add_pins(
    ranked: CsrMatrix, excluded: CsrMatrix, pins: PinRanges, candidates: CandidateFilter, *, has_integer_scores: bool
) -> tuple[CsrMatrix, Array]:
    """Return the lists with their pins, and each entry's index in `ranked`, or -1 minus the index of its pin."""
    top_n = candidates.top_n or np.iinfo(np.int64).max
    capacity = (np.diff(ranked.offsets) + pins.stops - pins.starts).clip(max=top_n).sum()
    output = CsrMatrix(np.zeros_like(ranked.offsets), np.empty(capacity, np.uint32), np.empty(capacity))
    sources = np.empty(capacity, np.int64)
    buffers = (np.zeros(len(candidates.allowed), bool), np.empty_like(pins.positions), np.empty_like(pins.positions))
    inputs = (ranked.as_readonly(), excluded.as_readonly(), pins, top_n, candidates.create_quota())
    insert_pins(*inputs, has_integer_scores, buffers, output, sources)
    end = output.offsets[-1]
    return CsrMatrix(output.offsets, output.columns[:end], output.values[:end]), sources[:end]
