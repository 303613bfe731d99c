"""For each table: the purchases that it should predict, and the baselines that it should beat."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl

from grms_luigi.evaluation.ground_truth import PAIR, GroundTruth
from grms_luigi.evaluation.metrics import MetricScores
from grms_luigi.ingestion.spill import PartitionedSpillStore
from grms_luigi.publishing.table_spec import ResultSet
from grms_luigi.tasks.item_lists import BuyAgainList, SimilarGoodsList
from grms_luigi.tasks.list_output import ListStep
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult

MAX_SIMILAR_ITEMS = 10
_EMPTY_LISTS = pl.DataFrame(schema={"user": pl.String, "item": pl.String, "rank": pl.Int32})


class Baseline(NamedTuple):
    name: str
    window_days: int | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.window_days} days)" if self.window_days else self.name


type BaselineScores = Iterator[tuple[Baseline, MetricScores]]


class Evaluator(ABC):
    title: ClassVar[str]
    save_task_name: ClassVar[str]  # the task whose settings the table has
    step_class: ClassVar[type[ListStep]]
    description_format: ClassVar[str]
    no_queries_reason: ClassVar[str]
    primary_metric = "recall"
    query_count_key = "users"  # in the JSON output
    relevant_count_key = "pairs"
    requires_users = True
    requires_timestamps = False

    def __init__(self, truth: GroundTruth, top_n: int) -> None:
        self.truth = truth
        self.top_n = top_n

    @property
    @abstractmethod
    def relevant_items(self) -> PartitionedSpillStore: ...

    @abstractmethod
    def score_baselines(self, candidate_ids: pl.Series) -> BaselineScores:
        """Score each baseline, which may recommend only `candidate_ids`."""

    @cached_property
    def relevant_counts(self) -> list[np.ndarray]:
        """For each partition, each query's number of held-out items."""
        return [np.bincount(rows["query"].to_numpy()) for rows in self.relevant_items]

    @property
    def query_count(self) -> int:
        return sum(map(len, self.relevant_counts))

    @property
    def cold_start_user_count(self) -> int:
        """The number of queries that have no training rows, and so no list."""
        return 0

    def score_result(self, result_set: ResultSet) -> MetricScores:
        lists = self.truth.create_store()
        lists.append_frame(_EMPTY_LISTS)
        listed_ids = _EMPTY_LISTS["item"]
        for frame in result_set.read_frames():
            rows = self.truth.rules.replace_variants(frame.select(user="uid", item="gid", rank="pos"), "item")
            lists.partition_by_hash(rows, "user")
            listed_ids = pl.concat([listed_ids, rows["item"]]).unique()
        partitions = [
            MetricScores.from_hits(rows.join(relevant_rows, PAIR), counts, self.top_n)
            for rows, relevant_rows, counts in zip(lists, self.relevant_items, self.relevant_counts, strict=True)
        ]
        shutil.rmtree(lists.directory)
        return self._merge_partitions(partitions, listed_ids)

    def _merge_partitions(self, partitions: list[MetricScores], listed_ids: pl.Series) -> MetricScores:
        catalogue_size = pl.concat([self.truth.buyer_counts["item"], listed_ids]).n_unique()
        return MetricScores.concatenate(partitions, coverage=len(listed_ids) / max(1, catalogue_size))

    def _rank_by_popularity(self, candidate_ids: pl.Series) -> Iterator[tuple[Baseline, pl.Series]]:
        """Rank the candidates by their number of buyers, over all time and in each trend window."""
        items = self.truth.buyer_counts.filter(pl.col("all_time") > 0, pl.col("item").is_in(candidate_ids.implode()))
        items = items.sort("all_time", "item", descending=[True, False])
        yield Baseline("best sellers"), items["item"]
        for days in self.truth.trend_windows_days:
            yield Baseline("trending items", days), items.sort(str(days), descending=True, maintain_order=True)["item"]


class TopNEvaluator(Evaluator):
    """The personal lists should hold what a user buys for the first time."""

    title = "Personal lists"
    save_task_name = "SaveToDB"
    step_class = DuplicateDataForResult
    description_format = "{relevant_count:,} first purchases to predict for {query_count:,} users."
    no_queries_reason = "no user with other purchases buys a new item"

    @property
    def relevant_items(self) -> PartitionedSpillStore:
        return self.truth.first_purchases

    @cached_property
    def cold_start_user_count(self) -> int:
        partitions = zip(self.relevant_items, self.truth.train_users, strict=True)
        return sum(rows.join(train_users, "user", "anti")["user"].n_unique() for rows, train_users in partitions)

    def score_baselines(self, candidate_ids: pl.Series) -> BaselineScores:
        for baseline, ranking in self._rank_by_popularity(candidate_ids):
            yield baseline, self._score_global_ranking(ranking)

    def _score_global_ranking(self, ranking: pl.Series) -> MetricScores:
        """Score one ranking for all users without building their lists.

        An item's rank for a user is its global rank, less the number of that user's excluded items above it.
        """
        global_ranks = ranking.to_frame().with_columns(global_rank=pl.int_range(1, pl.len() + 1))
        exposure_counts = np.zeros(len(ranking) + 1, np.int64)  # by global rank: the users who are shown the item
        is_excluded = pl.col("query").is_null()
        partitions = []
        for train_users, excluded_rows, relevant_rows, counts in zip(
            self.truth.train_users, self.truth.excluded_items, self.relevant_items, self.relevant_counts, strict=True
        ):
            max_excluded_count = int(_count_rows_by_user(excluded_rows).max(initial=0))
            reachable_ranks = global_ranks.head(self.top_n + max_excluded_count)
            relevant_rows = relevant_rows.join(train_users, "user", "semi")
            rows = pl.concat([excluded_rows, relevant_rows], how="diagonal").join(reachable_ranks, "item")
            rows = rows.sort("global_rank")
            rows = rows.with_columns(rank=pl.col("global_rank") - is_excluded.cum_sum().over("user"))
            hits = rows.filter(~is_excluded, pl.col("rank") <= self.top_n)
            partitions.append(MetricScores.from_hits(hits, counts, self.top_n))

            skipped_rows = rows.filter(is_excluded, pl.col("rank") < self.top_n)
            last_ranks = (_count_rows_by_user(skipped_rows) + self.top_n).clip(max=len(ranking))
            last_rank_counts = np.bincount(last_ranks, minlength=len(exposure_counts))
            last_rank_counts[min(self.top_n, len(ranking))] += len(train_users) - len(last_ranks)
            exposure_counts += last_rank_counts[::-1].cumsum()[::-1]
            exposure_counts -= np.bincount(skipped_rows["global_rank"].to_numpy(), minlength=len(exposure_counts))
        return self._merge_partitions(partitions, ranking.filter(exposure_counts[1:] > 0))


class RepurchaseEvaluator(Evaluator):
    """The lists for buying again should hold those of a user's items that they buy once more."""

    title = "Buying again"
    save_task_name = "SaveBuyAgain"
    step_class = BuyAgainList
    description_format = "{relevant_count:,} repurchases to predict for {query_count:,} users."
    no_queries_reason = "nobody buys an item again"
    primary_metric = "ndcg"  # most users' items all fit on a list, so only the order differs
    requires_timestamps = True

    @property
    def relevant_items(self) -> PartitionedSpillStore:
        return self.truth.repurchases

    def score_baselines(self, candidate_ids: pl.Series) -> BaselineScores:
        partitions = []
        listed_ids = _EMPTY_LISTS["item"]
        for owned_rows, relevant_rows, counts in zip(
            self.truth.owned_items, self.relevant_items, self.relevant_counts, strict=True
        ):
            lists = (
                owned_rows.filter(pl.col("item").is_in(candidate_ids.implode()))
                .sort("purchase_count", "last_time", "item", descending=[True, True, False], nulls_last=True)
                .select(*PAIR, rank=pl.int_range(1, pl.len() + 1).over("user"))
                .filter(pl.col("rank") <= self.top_n)
            )
            partitions.append(MetricScores.from_hits(lists.join(relevant_rows, PAIR), counts, self.top_n))
            listed_ids = pl.concat([listed_ids, lists["item"]]).unique()
        yield Baseline("each user's most bought"), self._merge_partitions(partitions, listed_ids)


class SimilarItemsEvaluator(Evaluator):
    """An item's page should hold the other items of the orders that contain it."""

    title = "The product page"
    save_task_name = "SaveSimilarItems"
    step_class = SimilarGoodsList
    description_format = "{relevant_count:,} lines of {query_count:,} baskets, each to find the others on its page."
    no_queries_reason = "nobody buys two items together"
    primary_metric = "found_by_order"
    query_count_key = "baskets"
    relevant_count_key = "lines"
    requires_users = False

    def __init__(self, truth: GroundTruth, top_n: int) -> None:
        super().__init__(truth, min(top_n, MAX_SIMILAR_ITEMS))

    @property
    def relevant_items(self) -> PartitionedSpillStore:
        return self.truth.test_baskets

    def score_result(self, result_set: ResultSet) -> MetricScores:
        rules = self.truth.rules
        pages = PartitionedSpillStore(self.truth.directory)
        listed_ids = _EMPTY_LISTS["item"]
        for frame in result_set.read_frames():
            rows = rules.deduplicate_variant_pages(frame).select(item="gid", similar_item="other")
            rows = rules.replace_variants(rows, "item", "similar_item")
            pages.append_frame(rows)
            listed_ids = pl.concat([listed_ids, rows["similar_item"].alias("item")]).unique()
        partitions = []
        for lines, basket_sizes in zip(self.relevant_items, self.relevant_counts, strict=True):
            hit_counts = np.zeros(len(basket_sizes))
            for rows in pages.read_frames():
                suggestions = lines.lazy().join(rows.lazy(), "item").select("query", item="similar_item")
                hits = suggestions.join(lines.lazy(), ["query", "item"], "semi").select("query").collect()
                hit_counts += _count_rows_by_query(hits, len(basket_sizes))
            partitions.append(self._score_hit_counts(hit_counts, basket_sizes))
        return self._merge_partitions(partitions, listed_ids)

    def score_baselines(self, candidate_ids: pl.Series) -> BaselineScores:
        for baseline, ranking in self._rank_by_popularity(candidate_ids):
            is_top = pl.col("item").is_in(ranking.head(self.top_n).implode())
            is_runner_up = pl.col("item").is_in(ranking.slice(self.top_n, 1).implode())
            partitions = []
            for lines, basket_sizes in zip(self.relevant_items, self.relevant_counts, strict=True):
                top_counts = _count_rows_by_query(lines.filter(is_top), len(basket_sizes))
                runner_up_counts = _count_rows_by_query(lines.filter(is_runner_up), len(basket_sizes))
                # A top item is on every page but its own, where the runner-up replaces it.
                hit_counts = top_counts * (basket_sizes - 1 + runner_up_counts)
                partitions.append(self._score_hit_counts(hit_counts, basket_sizes))
            yield baseline, self._merge_partitions(partitions, ranking.head(self.top_n + 1))

    def _score_hit_counts(self, hit_counts: np.ndarray, basket_sizes: np.ndarray) -> MetricScores:
        line_score_sums = hit_counts / (basket_sizes - 1).clip(max=self.top_n)
        scores = {"found_by_order": line_score_sums / basket_sizes, "found": line_score_sums}
        return MetricScores(scores, weights={"found": basket_sizes.astype(float)})


EVALUATORS: dict[str, type[Evaluator]] = {  # the keys are those of the JSON output
    "lists": TopNEvaluator,
    "buy_again": RepurchaseEvaluator,
    "product_page": SimilarItemsEvaluator,
}


def _count_rows_by_user(rows: pl.DataFrame) -> np.ndarray:
    return rows.group_by("user").len()["len"].to_numpy()


def _count_rows_by_query(rows: pl.DataFrame, query_count: int) -> np.ndarray:
    return np.bincount(rows["query"].to_numpy(), minlength=query_count)
