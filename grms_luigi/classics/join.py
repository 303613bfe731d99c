"""Map-side join: each order with the name of its product.

Input:    order,product,amount                      1001,p1,3
          --products FILE of product,name           p1,green tea
Output:   order TAB name TAB product TAB amount     1001  green tea  p1  3

Pattern: a small table in the distributed cache. Every mapper gets a copy of the products and looks its orders up
there, so there is no shuffle and no reducer. An unknown product keeps its row, with an empty name, and is counted.
"""

import polars as pl

from grms_luigi.classics.frame_job import Frames
from grms_luigi.classics.row_job import RowJob
from grms_luigi.classics.tasks import UNKNOWN_PRODUCT_COUNTER
from grms_luigi.errors import InputError


class MapSideJoinJob(RowJob):
    STEP_DESCRIPTIONS = ("Every mapper has a copy of the products, and looks up each order's name there.",)
    COLUMNS = ("order", "product", "amount")

    def configure_args(self) -> None:
        super().configure_args()
        self.add_file_arg("--products", required=True, help="a file of product,name")

    def mapper_init(self) -> None:
        products = self.read_cached_file(self.options.products, ("product", "name"))
        self.products = products.unique(maintain_order=True)
        self.check_unique_names()

    def mapper(self, _: None, orders: pl.DataFrame) -> Frames:
        named_orders = orders.join(self.products, on="product", how="left", maintain_order="left")
        unknown_count = named_orders["name"].null_count()
        if unknown_count:
            self.increment_counter("join", UNKNOWN_PRODUCT_COUNTER, unknown_count)
        yield None, named_orders.select("order", "name", "product", "amount")

    def check_unique_names(self) -> None:
        conflicts = self.products.filter(pl.col("product").is_duplicated()).sort("product", maintain_order=True)
        if not conflicts.is_empty():
            (product, name), (_, other_name) = conflicts.head(2).rows()
            path = self.get_source_path(self.options.products)
            raise InputError(f"{path} lists the product {product} as both {name!r} and {other_name!r}. Keep one.")


if __name__ == "__main__":
    MapSideJoinJob.run()
