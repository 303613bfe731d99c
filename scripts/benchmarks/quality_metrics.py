"""Ground truth and ranking metrics for the quality suite. They share no code with `grms evaluate`.

A log has the columns `user`, `item` and `time`, and optionally `order` and `event`. Ranked lists have the columns
`query` (a user, or the item of a product page), `item` and `rank`, which starts at 1. Per-user metrics have the columns
`user` and `weight`, and one column for each metric.
"""

import numpy as np
import polars as pl

LIST_LENGTH = 20
PAGE_LENGTH = 10


def select_purchases(log: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `log` that are purchases."""
    if "event" not in log.columns:
        return log
    return log.filter(event="purchase")


def select_purchased_pairs(train: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct user-item pairs purchased in `test` by users who occur in `train`."""
    pairs = select_purchases(test).select("user", "item").unique()
    return pairs.join(train, on="user", how="semi")


def select_new_pairs(train: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    """Return the pairs of `select_purchased_pairs` that were not purchased in `train`."""
    return select_purchased_pairs(train, test).join(select_purchases(train), on=["user", "item"], how="anti")


def select_order_lines(train: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct lines of the orders in `test` that have several items and a user who occurs in `train`."""
    lines = select_purchases(test).select("user", "order", "item").unique()
    return lines.join(train, on="user", how="semi").filter(pl.len().over("order") > 1)


def compute_list_metrics(lists: pl.DataFrame, relevant_pairs: pl.DataFrame) -> pl.DataFrame:
    """Return `recall` and `ndcg` at LIST_LENGTH for each user of `relevant_pairs`. A user without a list scores 0."""
    top_rows = lists.filter(pl.col("rank") <= LIST_LENGTH).rename({"query": "user"})
    pairs = relevant_pairs.join(top_rows, on=["user", "item"], how="left", validate="1:1")
    discount = 1 / (pl.col("rank") + 1).log(2)
    users = pairs.group_by("user").agg(relevant_count=pl.len(), hit_count=pl.col("rank").count(), dcg=discount.sum())
    users = users.sort("user")
    ideal_dcg_by_length = np.cumsum(1 / np.log2(np.arange(LIST_LENGTH) + 2))
    ideal_lengths = users["relevant_count"].clip(upper_bound=LIST_LENGTH).to_numpy()
    return users.select(
        "user",
        weight=1,
        recall=pl.col("hit_count") / pl.col("relevant_count"),
        ndcg=pl.col("dcg") / ideal_dcg_by_length[ideal_lengths - 1],
    )


def compute_page_metrics(pages: pl.DataFrame, lines: pl.DataFrame, items: pl.Series | None = None) -> pl.DataFrame:
    """Return each user's mean `recall` over their order lines, with the number of lines as `weight`.

    A line's recall is the number of its order's other items in the top PAGE_LENGTH of its item's page, divided by the
    largest possible number. If `items` is given, only the lines of those items are scored.
    """
    queries = lines.rename({"item": "query"}).with_columns(other_count=pl.len().over("order") - 1)
    if items is not None:
        queries = queries.filter(pl.col("query").is_in(items.implode()))
    top_rows = pages.filter(pl.col("rank") <= PAGE_LENGTH, pl.col("item") != pl.col("query"))
    hits = queries.join(top_rows, on="query").join(lines, on=["order", "item"], how="semi")
    hit_counts = hits.group_by("order", "query").len("hit_count")
    scored_lines = queries.join(hit_counts, on=["order", "query"], how="left")
    recall = pl.col("hit_count").fill_null(0) / pl.col("other_count").clip(upper_bound=PAGE_LENGTH)
    return scored_lines.group_by("user").agg(weight=pl.len(), recall=recall.mean()).sort("user")


def compute_mean(metrics: pl.DataFrame, metric_name: str) -> float:
    """Return the weighted mean of a per-user metric."""
    return float(np.average(metrics[metric_name].to_numpy(), weights=metrics["weight"].to_numpy()))


def compute_paired_difference(metrics: pl.DataFrame, baseline: pl.DataFrame, metric_name: str) -> tuple[float, float]:
    """Return the mean of `metrics` less that of `baseline`, and its standard error with users as the sampling unit."""
    pairs = metrics.join(baseline, on="user", suffix="_baseline", validate="1:1")
    differences = (pairs[metric_name] - pairs[f"{metric_name}_baseline"]).to_numpy()
    weights = pairs["weight"].to_numpy() / pairs["weight"].mean()
    mean = np.mean(weights * differences)
    residuals = weights * (differences - mean)
    return float(mean), float(residuals.std(ddof=1) / np.sqrt(len(pairs)))
