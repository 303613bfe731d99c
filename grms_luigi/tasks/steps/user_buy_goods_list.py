"""Step 1: group the log by user."""

import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict, TypeGuard, override

from grms_luigi import ingestion, model
from grms_luigi.errors import InputError, SettingError
from grms_luigi.ingestion.settings import IngestionSettings
from grms_luigi.mapreduce.block_job import JobPlan, KeyedBlocks
from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.model.setting_groups import InteractionFilter
from grms_luigi.model.similarity.measures import BasketType
from grms_luigi.storage import get_storage
from grms_luigi.tasks.snapshots import get_purchases_task, snapshot_purchases
from grms_luigi.tasks.step import LOG_INPUT, Records, Requirements, Step, StepOutputs
from grms_luigi.tasks.table_sources import read_excluded_users

if TYPE_CHECKING:
    import polars as pl

    from grms_luigi.ingestion import InputSplit

type BasketKey = str | model.OrderKey  # a user id, or an order
type MapperBlock = model.InteractionBlock | model.ItemStatistics | model.LatestCustomers | model.SignatureBlock
type OutputBlock = model.Baskets | model.Interactions | model.ItemStatistics
type Basket = dict[str, model.UserItemAggregate]  # by item id

MAPPER_BYTES_PER_INPUT_BYTE = 8  # while a split is parsed and partitioned
MIN_SPLIT_BYTES = 4096
REDUCER_BYTES_PER_ROW = 200  # while a bucket is encoded and aggregated, not counting its ids
REDUCER_TEXT_COPIES = 4  # for the ids, which may be most of a row's text
# A small bucket stays in the CPU cache, but every bucket repeats most of the item ids.
PREFERRED_BUCKET_ROWS = 1_500_000
PREFERRED_MAX_BUCKET_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class BasketPlan(JobPlan):
    splits: list[InputSplit]
    parents: pl.DataFrame
    excluded_users: pl.Series


class BasketMetadata(TypedDict):
    bucket_count: int
    inputs: list[dict[str, str | int]]  # each file's "path" and "bytes"
    input_digest: str


class UserBuyGoodsList(Step[BasketPlan, BasketMetadata]):
    """Step 1: each user's items, with returns subtracted.

    10003 20002 1
    10003 20007 1   ->   10003  20002,20007
    """

    @staticmethod
    def map_record(side: model.SideData, _location: str, row: model.InteractionRecord) -> Records:
        parent = side.parents.get(row.item, row.item)
        if parent != row.item:
            row = row._replace(item=parent, variant=row.item)
        if row.user is not None:
            yield row.user, row
        elif side.is_order_line(row):
            yield model.OrderKey(str(row.order)), row

    @staticmethod
    def reduce_record(side: model.SideData, key: BasketKey, rows: list[model.InteractionRecord]) -> Records:
        if basket := side.build_basket(rows):
            yield key, basket
        if not isinstance(key, model.OrderKey):
            yield from side.build_orders(rows).items()

    number = 1
    title = "each user's items"
    description = "Each user's items, with returns taken off."
    input_numbers = (LOG_INPUT,)
    line_format = "{key}\t{id},..."
    _local_directory: str | None = None  # for joined tables and patches
    _reconcile = False
    fingerprint_groups = (IngestionSettings, InteractionFilter)

    # Vectorized form. The key is a bucket of customers. Bucket 0 also collects the statistics of the log.

    @override
    def mapper(self, block: model.InputSplitBlock) -> KeyedBlocks:
        plan = self.plan
        for batch in ingestion.read_split(ingestion.InputSplit.from_json(block.split), self.settings):
            if batch.signatures is not None:
                yield from model.SignatureBlock.partition_signatures(batch.signatures, plan.reducer_count)
            rows = batch.rows
            if not plan.excluded_users.is_empty():
                rows = model.remove_users(rows, plan.excluded_users)
            for basket_type in BasketType:
                if basket_type in rows.columns or basket_type == BasketType.USER:
                    buckets = model.InteractionBlock.partition_rows(
                        rows, batch.statistics, basket_type, plan.reducer_count
                    )
                    yield from enumerate(buckets)
            if "time" in rows:
                latest_customers = model.LatestCustomers.from_batch(rows, batch.statistics)
                yield from ((bucket, latest_customers) for bucket in range(plan.reducer_count))
            if removed_count := len(batch.rows) - len(rows):
                yield (
                    0,
                    model.ItemStatistics.from_excluded_users(batch.rows["user"], plan.excluded_users, removed_count),
                )
            item_statistics = model.ItemStatistics.from_batch(
                rows,
                batch.statistics,
                count_sales=not plan.parents.is_empty(),
                track_last_sale=self.settings.required_columns.timestamps,
            )
            yield 0, item_statistics

    @override
    def reducer(self, bucket: int, blocks: Iterator[MapperBlock]) -> Iterator[OutputBlock]:
        statistics_blocks, latest_customers, blocks_by_basket_type = _group_blocks(blocks)
        if statistics_blocks:
            yield model.ItemStatistics.merge_blocks(statistics_blocks)
            statistics_blocks.clear()
        interaction_filter = self.settings.extract_group(InteractionFilter)
        while blocks_by_basket_type:  # popped, so that the blocks are freed once they are merged
            basket_type, rows, statistics = model.InteractionBlock.merge_blocks(blocks_by_basket_type.popitem()[1])
            statistics.validate(self.settings)
            parents = model.normalize_parents(self.plan.parents, statistics)
            end_time = model.compute_end_time(latest_customers, statistics)
            rows = model.select_interactions(rows, statistics, interaction_filter, end_time)
            interactions = model.Interactions.from_rows(basket_type, bucket, rows)
            yield model.build_baskets(interactions, parents, self.max_basket)
            if statistics.has_timestamps:
                yield interactions  # for the reranker's temporal splits
        if bucket == 0:
            yield model.ItemStatistics(end_time=end_time)

    # Planning

    @override
    def requires(self) -> Requirements:
        requirements: Requirements = {}
        if purchases_task := get_purchases_task(self):
            requirements["purchases"] = purchases_task
        if self.products or self.exclude_users:
            requirements |= self.get_reference_requirement()
        return requirements

    @override
    def get_fingerprint_inputs(self) -> dict[str, object]:
        settings = self.settings
        if ingestion.is_part_of_input(str(settings.purchases), settings.workdir):
            raise SettingError(
                f"workdir={settings.workdir} is among the purchases, which would then include its files."
            )
        input_digest = snapshot_purchases(self).digest
        return super().get_fingerprint_inputs() | {
            "purchases": input_digest,
            "query": None,  # the digest covers its rows
            "required_columns": settings.required_columns,
            "parents": self.read_table_digest("parents") if settings.products else None,
        }

    @override
    def _build_output(self) -> None:
        """Read the log once if its orders are consistent, as most are. Otherwise reconcile them, and read it again."""
        storage = get_storage(self.scratch_directory)
        local_parent = self.scratch_directory if storage.is_local else None
        with tempfile.TemporaryDirectory(prefix="grms-", dir=local_parent) as self._local_directory:
            self._reconcile = False
            self._has_signatures = False
            try:
                return super()._build_output()
            except InputError:  # a conflict, or a row that is malformed only until it inherits its order's time
                if not self._has_signatures:
                    raise
            self._reconcile = True
            self.temporary_output.remove()
            self.scratch_directory += "/reconciled"  # the runner's files from the first attempt must not be read
            storage.make_private(self.scratch_directory)
            return super()._build_output()

    @override
    def init_local(self) -> BasketPlan:
        import polars as pl

        splits = self._plan_splits()
        self._has_signatures = splits[0].patch_paths is None
        excluded_users = read_excluded_users(self.settings)
        if excluded_users and compute_digest(excluded_users) != self.read_table_digest("exclude_users"):
            raise InputError(f"exclude-users={self.exclude_users} changed while it was being read. Run again.")
        return BasketPlan(
            reducer_count=self._compute_bucket_count(splits),
            splits=splits,
            parents=self.read_parents(),
            excluded_users=pl.Series(excluded_users, dtype=pl.String),
        )

    def _plan_splits(self) -> list[InputSplit]:
        files = snapshot_purchases(self).files
        input_bytes = sum(file.size for file in files)
        mapper_bytes = self.budget.get_partition_bytes(
            MAPPER_BYTES_PER_INPUT_BYTE * input_bytes, MAPPER_BYTES_PER_INPUT_BYTE * ingestion.MAX_SPLIT_BYTES
        )
        even_share_bytes = math.ceil(input_bytes / self.budget.min_partition_count)
        split_bytes = min(mapper_bytes // MAPPER_BYTES_PER_INPUT_BYTE, even_share_bytes)
        source = ingestion.build_source(files, self.settings, self.settings.required_columns)
        source.scratch_directory = self._local_directory
        return source.plan_splits(max(split_bytes, MIN_SPLIT_BYTES), reconcile=self._reconcile)

    def _compute_bucket_count(self, splits: list[InputSplit]) -> int:
        row_count = sum(split.estimated_row_count for split in splits)
        decompressed_bytes = sum(split.estimated_bytes for split in splits)
        row_bytes = REDUCER_BYTES_PER_ROW + REDUCER_TEXT_COPIES * decompressed_bytes // max(1, row_count)
        max_bucket_rows = max(PREFERRED_BUCKET_ROWS, row_count / PREFERRED_MAX_BUCKET_COUNT)
        return self.budget.get_partition_count(row_bytes * row_count, row_bytes * max_bucket_rows)

    @override
    def get_map_inputs(self) -> list[model.InputSplitBlock]:
        uploaded_paths = self._upload_local_files() if self.runner == "hadoop" else {}
        return [model.InputSplitBlock(split.relocate(uploaded_paths).to_json()) for split in self.plan.splits]

    def _upload_local_files(self) -> dict[str, str]:
        """Copy the input files that the nodes cannot read to the cluster, and return each one's new path."""
        paths = sorted(
            {path for split in self.plan.splits for path in split.paths if not get_storage(path).is_on_cluster}
        )
        uploaded_paths = {path: f"{self.scratch_directory}/purchases/{index}" for index, path in enumerate(paths)}
        for path, uploaded_path in uploaded_paths.items():
            with (
                get_storage(path).open_reader(path) as original,
                get_storage(uploaded_path).open_writer(uploaded_path) as upload,
            ):
                shutil.copyfileobj(original, upload)
        return uploaded_paths

    # Output

    @override
    def validate_output(self) -> None:
        snapshot_purchases(self).check_unchanged()

    @override
    def get_index_version(self) -> str:
        return model.describe_bucket_hash(self.plan.reducer_count)

    @override
    def collect_metadata(self) -> BasketMetadata:
        snapshot = snapshot_purchases(self)
        return BasketMetadata(
            bucket_count=self.plan.reducer_count,
            inputs=[{"path": file.path, "bytes": file.size} for file in snapshot.files],
            input_digest=snapshot.digest,
        )

    @classmethod
    def read_user_baskets(cls, outputs: StepOutputs) -> Iterator[model.Baskets]:
        return filter(is_user_baskets, cls.read_blocks(outputs))

    @classmethod
    @override
    def read_entries(cls, outputs: StepOutputs, key: str | None) -> Iterator[pl.DataFrame]:
        return (baskets.to_entries() for baskets in cls.read_user_baskets(outputs))


def is_user_baskets(block: object) -> TypeGuard[model.Baskets]:
    return isinstance(block, model.Baskets) and block.basket_type == BasketType.USER


def _group_blocks(
    blocks: Iterator[MapperBlock],
) -> tuple[list[model.ItemStatistics], list[model.LatestCustomers], dict[str, list[model.InteractionBlock]]]:
    """Return the statistics, the latest customers and the rows by basket type. Raise InputError on a conflict."""
    statistics_blocks = []
    latest_customers = []
    signature_blocks = []
    blocks_by_basket_type = defaultdict(list)
    for block in blocks:
        if isinstance(block, model.ItemStatistics):
            statistics_blocks.append(block)
        elif isinstance(block, model.LatestCustomers):
            latest_customers.append(block)
        elif isinstance(block, model.SignatureBlock):
            signature_blocks.append(block)
        else:
            blocks_by_basket_type[block.basket_type].append(block)
    model.SignatureBlock.check_blocks(signature_blocks)
    return statistics_blocks, latest_customers, blocks_by_basket_type
