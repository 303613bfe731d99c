"""quality_peers.py PEER TRAIN QUERIES OUTPUT: tune a peer on the log TRAIN, and write its ranked lists for QUERIES.

All three files are Parquet, and QUERIES has the column `query`. Coordinate search sets every hyperparameter, by the sum
of the metrics on two temporal validation splits of TRAIN. The first value in each grid is the start of the search.
"""

import sys
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import polars as pl
import scipy.linalg
import scipy.sparse as sp
from implicit.als import AlternatingLeastSquares
from quality_metrics import (
    LIST_LENGTH,
    PAGE_LENGTH,
    compute_list_metrics,
    compute_mean,
    compute_page_metrics,
    select_new_pairs,
    select_order_lines,
    select_purchased_pairs,
    select_purchases,
)
from threadpoolctl import threadpool_limits

MAX_ITEM_COUNT = 9000
MAX_VALIDATION_USER_COUNT = 1000
VALIDATION_QUANTILES = (0.8, 0.9)  # of the user-item pairs, by first purchase
VIEW_WEIGHT = 0.3  # in a model's input, relative to a purchase
SECONDS_PER_DAY = 86_400

type Grid = dict[str, tuple[float, ...]]
type Parameters = dict[str, Any]


class Peer(ABC):
    """A recommender for the ids in `queries`, from a log `history` that has the extra columns `day` and `row`."""

    query_column: ClassVar[str] = "user"
    model_grid: ClassVar[Grid] = {}  # a change needs a new `fit_model`
    ranking_grid: Grid  # a change needs only a new `rank_items`
    select_ground_truth = staticmethod(select_new_pairs)
    compute_metrics = staticmethod(compute_list_metrics)

    def __init__(self, history: pl.DataFrame, queries: pl.Series) -> None:
        self.history = history.with_columns(age=pl.col("day").max() - pl.col("day"))
        self.queries = queries

    def fit_model(self, parameters: Parameters) -> Any:
        """Return the model's scores, which `rank_items` takes."""
        return None

    @abstractmethod
    def rank_items(self, model_scores: Any, parameters: Parameters) -> pl.DataFrame:
        """Return the ranked list of each query."""


class MatrixPeer(Peer):
    """A peer on a user-item matrix, whose columns are the MAX_ITEM_COUNT items with the most recent activity.

    Ages and half-lives are in periods. A period is the time span of the newest tenth of the user-item pairs.
    """

    def __init__(self, history: pl.DataFrame, queries: pl.Series) -> None:
        super().__init__(history, queries)
        first_ages = select_purchases(self.history).group_by("row", "item").agg(pl.col("age").max())["age"]
        period_days = first_ages.quantile(0.1) + 1 / 24
        events = self.history.with_columns(pl.col("age") / period_days)
        activity = events.group_by("item").agg(weight=build_decay("age", 4).sum())
        self.items = activity.sort("weight", "item", descending=True)["item"].head(MAX_ITEM_COUNT)
        self.events = events.join(self.items.to_frame().with_row_index("column"), on="item", maintain_order="left")
        self.shape = (history["row"].max() + 1, len(self.items))
        users = history.select("user", "row").unique().sort("user")
        self.query_rows = users["row"].gather(users["user"].search_sorted(queries)).to_numpy()

    def build_matrix(self, entries: pl.DataFrame, value: pl.Expr) -> sp.csr_matrix:
        """Return the user-item matrix of the sums of `value` over `entries`."""
        values = entries.with_columns(value=value)["value"].to_numpy().astype(np.float32)
        return sp.csr_matrix((values, (entries["row"], entries["column"])), self.shape)

    def build_lists(self, scores: np.ndarray) -> pl.DataFrame:
        """Return the ranked lists for `scores`, which has a row for each query."""
        top_columns = np.argpartition(-scores, LIST_LENGTH, axis=1)[:, :LIST_LENGTH]
        order = np.argsort(-np.take_along_axis(scores, top_columns, axis=1), kind="stable")
        columns = np.take_along_axis(top_columns, order, axis=1)
        query_indices, rank_indices = np.indices(columns.shape).reshape(2, -1)
        items = self.items.gather(columns.ravel())
        return pl.DataFrame({"query": self.queries.gather(query_indices), "item": items, "rank": rank_indices + 1})


class Trending(MatrixPeer):
    """Trending items, and the trend signal that the subclasses add to their models. The score of a new item is

        max(model, 0) x rise^rise_exponent x recent^recent_exponent, scaled to sum to 1,
        + trend_weight x recent + view_weight x the user's decayed views

    where `recent` is the item's decayed share of new buyers, and `rise` is `recent` over its all-time share. This class
    has no model term, so on a log with views it ranks recently viewed items, then trending ones.
    """

    def __init__(self, history: pl.DataFrame, queries: pl.Series) -> None:
        super().__init__(history, queries)
        purchases_by_pair = select_purchases(self.events).group_by("row", "column")
        self.pairs = purchases_by_pair.agg(max_age=pl.col("age").max(), min_age=pl.col("age").min())
        self.pairs = self.pairs.sort("row", "column")
        self.views = self.events.filter(pl.col("event") != "purchase")
        self.is_purchased = self.build_matrix(self.pairs, pl.lit(1))[self.query_rows].toarray() > 0
        self.ranking_grid = {
            "trend_half_life": (0.4, 0.05, 0.15, 1, 3),
            "rise_exponent": (0.5, 0, 1, 1.5),
            "recent_exponent": (0, 0.25, 0.5),
            "trend_weight": (0.3, 0.01, 0.1, 1, 3),
        }
        if not self.views.is_empty():
            self.ranking_grid |= {
                "view_weight": (0.1, 0, 0.01, 1, 100),
                "view_half_life": (2, 0.5, 1, 4, 16),
                "cart_weight": (3, 1, 10),
            }

    def fit_model(self, parameters: Parameters) -> np.ndarray:
        return np.zeros(self.is_purchased.shape, np.float32)

    def compute_buyer_shares(self, half_life: float) -> np.ndarray:
        """Return each item's share of the first purchases, decayed by `half_life`."""
        weights = 0.5 ** (self.pairs["max_age"].to_numpy() / half_life)
        sums = np.bincount(self.pairs["column"], weights, minlength=len(self.items))
        return (sums / sums.sum()).astype(np.float32)

    def rank_items(self, model_scores: np.ndarray, parameters: Parameters) -> pl.DataFrame:
        smoothing = 0.5 / len(self.items)
        recent = self.compute_buyer_shares(parameters["trend_half_life"])
        rise = (recent + smoothing) / (self.compute_buyer_shares(np.inf) + smoothing)
        trend_factors = rise ** parameters["rise_exponent"] * (recent + smoothing) ** parameters["recent_exponent"]
        scores = model_scores * trend_factors
        scores /= scores.sum(axis=1, keepdims=True) + 1e-20
        scores += parameters["trend_weight"] * recent
        if not self.views.is_empty():
            event_weight = pl.when(event="view").then(1).otherwise(parameters["cart_weight"])
            views = self.build_matrix(self.views, event_weight * build_decay("age", parameters["view_half_life"]))
            scores += parameters["view_weight"] * views[self.query_rows].toarray()
        scores[self.is_purchased] = -1
        return self.build_lists(scores)


class TimeAwareModel(Trending):
    """A collaborative filtering model on interactions that decay by `half_life`, with the trend signal."""

    model_grid: ClassVar[Grid] = {"half_life": (4, 1, 16)}

    def fit_model(self, parameters: Parameters) -> np.ndarray:
        decay = build_decay("min_age", parameters["half_life"])
        viewed_pairs = self.views.group_by("row", "column").agg(min_age=pl.col("age").min())
        weights = self.build_matrix(self.pairs, decay).maximum(self.build_matrix(viewed_pairs, VIEW_WEIGHT * decay))
        scores = self.compute_scores(weights, parameters)
        return np.where(self.is_purchased, 0, scores.clip(0)).astype(np.float32)

    @abstractmethod
    def compute_scores(self, weights: sp.csr_matrix, parameters: Parameters) -> np.ndarray:
        """Return the score of every item for each query, from the decayed user-item matrix `weights`."""


class ItemKnn(TimeAwareModel):
    model_grid = TimeAwareModel.model_grid | {
        "neighbour_count": (200, 50),
        "user_exponent": (0.5, 1),
        "item_exponent": (0.5, 0.25),
    }

    def compute_scores(self, weights: sp.csr_matrix, parameters: Parameters) -> np.ndarray:
        roots = weights.sqrt()  # so that the Gram matrix decays by half_life
        user_scales = np.diff(weights.indptr).clip(1).astype(np.float32) ** -parameters["user_exponent"]
        item_totals = np.asarray(weights.sum(axis=0)).ravel() + 1
        similarity = (roots.T @ sp.diags(user_scales) @ roots).tocsr()
        similarity = sp.diags(item_totals**-0.5) @ similarity @ sp.diags(item_totals ** -parameters["item_exponent"])
        similarity -= sp.diags(similarity.diagonal())
        neighbour_count = parameters["neighbour_count"]
        for row in np.split(similarity.data, similarity.indptr[1:-1]):
            if len(row) > neighbour_count:
                row[row < np.partition(row, -neighbour_count)[-neighbour_count]] = 0
        similarity.eliminate_zeros()
        return (weights[self.query_rows] @ similarity).toarray()


class Ease(TimeAwareModel):
    model_grid = TimeAwareModel.model_grid | {"l2_penalty": (300, 60, 1500)}

    def compute_scores(self, weights: sp.csr_matrix, parameters: Parameters) -> np.ndarray:

        roots = weights.sqrt()  # so that the Gram matrix decays by half_life
        profiles = weights[self.query_rows]
        user_count, item_count = self.shape
        if user_count < item_count:  # The Woodbury identity needs only a user-by-user factorization.
            gram = build_regularized_gram(roots.T, parameters["l2_penalty"])
            factors = scipy.linalg.solve_triangular(
                scipy.linalg.cholesky(gram, lower=True), roots.toarray(), lower=True
            )
            return (profiles @ factors.T) @ factors / (1 - (factors**2).sum(axis=0))
        gram = build_regularized_gram(roots, parameters["l2_penalty"])
        inverse = scipy.linalg.inv(gram, overwrite_a=True, assume_a="pos")
        return -(profiles @ inverse) / np.diag(inverse)


class Als(TimeAwareModel):
    model_grid = TimeAwareModel.model_grid | {
        "l2_penalty": (30, 8, 100),
        "confidence": (10, 3, 40),
        "factor_count": (64, 16),
    }

    @threadpool_limits.wrap(limits=1, user_api="blas")  # implicit runs its own threads
    def compute_scores(self, weights: sp.csr_matrix, parameters: Parameters) -> np.ndarray:
        confidences = weights.copy()
        confidences.data = 1 + parameters["confidence"] * weights.data
        model = AlternatingLeastSquares(
            factors=parameters["factor_count"], regularization=parameters["l2_penalty"], iterations=8, random_state=0
        )
        model.fit(confidences, show_progress=False)
        return model.user_factors[self.query_rows] @ model.item_factors.T


class TifuKnn(MatrixPeer):
    """TIFU-KNN with one decay rate by order, and no groups of orders. It ranks purchased and new items together.

    A user's vector is the decayed mean of their orders. The score blends it with the mean vector of the nearest users.
    """

    model_grid: ClassVar[Grid] = {"order_decay": (0.9, 0.6, 0.75, 1), "neighbour_count": (300, 30, 100, 900)}
    select_ground_truth = staticmethod(select_purchased_pairs)

    def __init__(self, history: pl.DataFrame, queries: pl.Series) -> None:
        super().__init__(history, queries)
        self.ranking_grid = {"own_weight": (0.7, 0.1, 0.3, 0.5, 0.9)}
        lines = select_purchases(self.events).group_by("row", "order", "column").agg(pl.col("age").min())
        order_key = pl.struct(pl.col("age").min().over("order"), "order")
        self.lines = lines.with_columns(order_key=order_key).sort("row", "order", "column")
        self.lines = self.lines.with_columns(order_index=pl.col("order_key").rank("dense").over("row") - 1)

    def fit_model(self, parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
        order_weight = parameters["order_decay"] ** pl.col("order_index").cast(pl.Float64)
        vectors = self.build_matrix(self.lines, order_weight / pl.col("order").n_unique().over("row")).toarray()
        unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-20)
        cosines = unit_vectors[self.query_rows] @ unit_vectors.T
        cosines[np.arange(len(self.query_rows)), self.query_rows] = -1
        neighbour_count = parameters["neighbour_count"]
        neighbours = np.argpartition(-cosines, neighbour_count, axis=1)[:, :neighbour_count]
        neighbour_weights = np.zeros_like(cosines)
        np.put_along_axis(neighbour_weights, neighbours, 1 / neighbour_count, axis=1)
        return vectors[self.query_rows], neighbour_weights @ vectors

    def rank_items(self, model_scores: tuple[np.ndarray, np.ndarray], parameters: Parameters) -> pl.DataFrame:
        own_vectors, neighbour_vectors = model_scores
        own_weight = parameters["own_weight"]
        return self.build_lists(own_weight * own_vectors + (1 - own_weight) * neighbour_vectors)


class TrendingPage(Peer):
    """The items with the most orders, decayed by age, on every product page."""

    query_column = "item"
    select_ground_truth = staticmethod(select_order_lines)
    compute_metrics = staticmethod(compute_page_metrics)

    def __init__(self, history: pl.DataFrame, queries: pl.Series) -> None:
        super().__init__(history, queries)
        self.ranking_grid = {"half_life_days": (7, 1, 3, 14, 30, 90)}

    def rank_items(self, model_scores: None, parameters: Parameters) -> pl.DataFrame:
        lines = select_purchases(self.history).group_by("order", "item").agg(pl.col("age").min())
        scores = lines.group_by("item").agg(score=build_decay("age", parameters["half_life_days"]).sum())
        top_items = scores.sort("score", "item", descending=True).head(PAGE_LENGTH + 1).select("item")
        pages = self.queries.to_frame("query").join(top_items, how="cross", maintain_order="left_right")
        pages = pages.filter(pl.col("item") != pl.col("query"))
        return pages.with_columns(rank=pl.int_range(1, pl.len() + 1).over("query"))


PEERS: dict[str, type[Peer]] = {
    "Trending": Trending,
    "ItemKNN": ItemKnn,
    "EASE": Ease,
    "ALS": Als,
    "TIFU-KNN": TifuKnn,
    "Best sellers": TrendingPage,
}


def build_decay(age_column: str, half_life: float) -> pl.Expr:
    """Return the expression for exponential decay with `age_column`."""
    return 0.5 ** (pl.col(age_column) / half_life)


def build_regularized_gram(matrix: sp.spmatrix, l2_penalty: float) -> np.ndarray:
    """Return the dense Gram matrix of the columns of `matrix`, with `l2_penalty` added to its diagonal."""
    gram = (matrix.T @ matrix).toarray(order="C")
    gram[np.diag_indices_from(gram)] += l2_penalty
    return gram


def build_validation_splits(peer_class: type[Peer], train: pl.DataFrame) -> list[tuple[Peer, pl.DataFrame]]:
    """Return a peer and its ground truth for each of VALIDATION_QUANTILES, on a sample of the users."""
    first_days = select_purchases(train).group_by("user", "item").agg(pl.col("day").min())["day"]
    cutoffs = [first_days.quantile(quantile) for quantile in VALIDATION_QUANTILES]
    splits = []
    for start, end in pairwise([*cutoffs, np.inf]):
        history = train.filter(pl.col("day") < start)
        future = train.filter(pl.col("day").is_between(start, end, closed="left"))
        ground_truth = peer_class.select_ground_truth(history, future)
        users = ground_truth.select("user").unique().sort("user")
        sampled_users = users.sample(min(len(users), MAX_VALIDATION_USER_COUNT), seed=0)
        ground_truth = ground_truth.join(sampled_users, on="user", how="semi")
        queries = ground_truth[peer_class.query_column].unique().sort()
        splits.append((peer_class(history, queries), ground_truth))
    return splits


def tune_parameters(splits: list[tuple[Peer, pl.DataFrame]]) -> Parameters:
    """Search the ranking grid, then the model grid, then the ranking grid again, and return the best parameters."""

    def fit_models(parameters: Parameters) -> list[Any]:
        return [peer.fit_model(parameters) for peer, _ in splits]

    def compute_objective(parameters: Parameters, scores_by_split: list[Any]) -> float:
        objective = 0.0
        for (peer, ground_truth), scores in zip(splits, scores_by_split, strict=True):
            metrics = peer.compute_metrics(peer.rank_items(scores, parameters), ground_truth)
            objective += sum(compute_mean(metrics, name) for name in metrics.drop("user", "weight").columns)
        return round(objective, 12)  # The order of summation must not break a tie.

    first_peer, _ = splits[0]
    model_grid = first_peer.model_grid
    ranking_grid = first_peer.ranking_grid
    best_parameters = {name: values[0] for name, values in (model_grid | ranking_grid).items()}
    best_scores = fit_models(best_parameters)
    best_objective = compute_objective(best_parameters, best_scores)
    for name, values in [*ranking_grid.items(), *model_grid.items(), *ranking_grid.items()]:
        other_values = [value for value in values if value != best_parameters[name]]
        for value in other_values:
            parameters = best_parameters | {name: value}
            scores = fit_models(parameters) if name in model_grid else best_scores
            objective = compute_objective(parameters, scores)
            if objective > best_objective:
                best_parameters = parameters
                best_scores = scores
                best_objective = objective
    return best_parameters


def main(peer_name: str, train_path: str, queries_path: str, output_path: str) -> None:
    train = pl.read_parquet(train_path)
    train = train.with_columns(row=pl.col("user").rank("dense") - 1, day=pl.col("time").dt.epoch("s") / SECONDS_PER_DAY)
    if "event" not in train.columns:
        train = train.with_columns(event=pl.lit("purchase"))
    peer_class = PEERS[peer_name]
    parameters = tune_parameters(build_validation_splits(peer_class, train))
    peer = peer_class(train, pl.read_parquet(queries_path)["query"])
    lists = peer.rank_items(peer.fit_model(parameters), parameters)
    lists.write_parquet(output_path, metadata={"parameters": str(parameters)})


if __name__ == "__main__":
    main(*sys.argv[1:])
