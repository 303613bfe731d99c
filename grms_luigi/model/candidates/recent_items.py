"""The items that a destination has recently recommended to each user. They are read one bucket of users at a time."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import polars as pl

from grms_luigi import ingestion
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.mapreduce.block import Block
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.part_file import read_part
from grms_luigi.model.baskets import remove_users
from grms_luigi.model.candidates.variants import VariantMap
from grms_luigi.model.customers import hash_customers


@dataclass(frozen=True, eq=False)
class RecentLists(Block):
    bucket: int
    lists: pl.DataFrame  # a user's `id`, and a list of indices as `item`; a user may have several rows

    @classmethod
    def partition_pairs(
        cls,
        pairs: pl.DataFrame,
        products: pl.DataFrame,
        excluded_users: pl.Series,
        statistics: IngestionStatistics,
        bucket_count: int,
    ) -> Iterator[Self]:
        """Group published `pairs` of `user` and `item` by step 1's buckets. `products` maps an `id` to its `item`."""
        pairs = pairs.select("user", id=ingestion.normalize_ids(pairs["item"], "item", statistics))
        lists = remove_users(pairs.join(products, "id").group_by("user").agg("item"), excluded_users)
        lists = lists.with_columns(ingestion.normalize_ids(lists["user"], "user", statistics)).drop_nulls("user")
        lists = lists.select("item", id="user", bucket=hash_customers(lists, statistics) % bucket_count)
        for (bucket,), bucket_lists in lists.partition_by("bucket", include_key=False, as_dict=True).items():
            yield cls(bucket, bucket_lists)

    @classmethod
    def concatenate(cls, bucket: int, blocks: Iterable[Self]) -> Self:
        """Return one block, sorted by id."""
        return cls(bucket, pl.concat(block.lists for block in blocks).sort("id"))

    def to_pairs(self, variants: VariantMap) -> pl.DataFrame:
        """Return the ids of each `user` and `item`."""
        rows = self.lists.explode("item", empty_as_null=False)
        products = variants.representatives.take(rows["item"].to_numpy())
        return rows.select(user="id", item=variants.products["id"].gather(products))


class RecentItems:
    """Reads an output of `RecentLists`, whose manifest names the part of each bucket."""

    def __init__(self, output: JobOutput) -> None:
        part_names = output.read_metadata(dict)["part_names"]
        self._paths_by_bucket = {int(bucket): f"{output.path}/{name}" for bucket, name in part_names.items()}
        self._loaded = threading.local()  # a thread looks up many slices of one bucket in a row

    @staticmethod
    def locate_buckets(output: JobOutput) -> dict[str, str]:
        """Return the name of each bucket's part, for the manifest."""
        paths = output.list_parts()
        return {str(block.bucket): path.rpartition("/")[2] for path in paths for block in read_part(path)}

    def read_pairs(self, bucket: int, user_ids: pl.Series) -> Iterator[pl.DataFrame]:
        """Yield the `id` and `item` of the users of `bucket` from the lowest of `user_ids` to the highest."""
        if bucket not in self._paths_by_bucket or user_ids.is_empty():
            return
        if getattr(self._loaded, "bucket", None) != bucket:
            [self._loaded.block] = read_part(self._paths_by_bucket[bucket])
            self._loaded.bucket = bucket
        lists = self._loaded.block.lists
        start = lists["id"].search_sorted(user_ids.min(), "left")
        stop = lists["id"].search_sorted(user_ids.max(), "right")
        yield lists[start:stop].select("id", "item").explode("item", empty_as_null=False)
