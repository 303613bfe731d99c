"""Compare the lists of GRMS with those of time-aware peers, on three public logs that are split at a date.

GRMS runs with no settings but --products, and again with --rerank off. Each peer is tuned on the train side, and its
lists are cached. A difference is to the peer with the highest recall, with its standard error, paired by user.
"""

import argparse
import hashlib
import os
import shlex
import sqlite3
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl
from quality_metrics import (
    LIST_LENGTH,
    PAGE_LENGTH,
    compute_list_metrics,
    compute_mean,
    compute_page_metrics,
    compute_paired_difference,
    select_new_pairs,
    select_order_lines,
    select_purchased_pairs,
)
from quality_splits import PUBLIC_LOGS, TrainTestSplit, build_split
from timing import BENCHMARKS_DIRECTORY, build_peer_command, measure_command, print_header, print_row

DEFAULT_VARIANT = "GRMS"
FORMULA_VARIANT = "GRMS, `--rerank off`"
GRMS_VARIANTS = {DEFAULT_VARIANT: [], FORMULA_VARIANT: ["--rerank", "off"]}
METRIC_TITLES = {"recall": "Recall", "ndcg": "NDCG"}
TABLE_COLUMNS = {"results": "uid, gid", "results_again": "uid, gid", "results_similar": "gid, other"}
PEER_SOURCE_FILES = ("quality_peers.py", "quality_metrics.py")
TAIL_ORDER_COUNT = 10


@dataclass(frozen=True)
class Comparison:
    """One table of the output: a published table of GRMS, its peers, and how their lists are scored."""

    title: str
    table_name: str
    peer_names: tuple[str, ...]
    queries: pl.Series  # the ids whose lists are scored
    compute_metrics: Callable[[pl.DataFrame], pl.DataFrame]
    metric_names: tuple[str, ...] = ("recall", "ndcg")
    list_length: int = LIST_LENGTH


def build_comparisons(split: TrainTestSplit) -> list[Comparison]:
    """Return the comparison on new items and, if the log has orders, those on buying again and the product page."""

    def build_list_comparison(
        title: str, table_name: str, peer_names: tuple[str, ...], pairs: pl.DataFrame
    ) -> Comparison:
        compute_metrics = partial(compute_list_metrics, relevant_pairs=pairs)
        return Comparison(title, table_name, peer_names, pairs["user"].unique().sort(), compute_metrics)

    new_pairs = select_new_pairs(split.train, split.test)
    comparisons = [build_list_comparison("new items", "results", ("Trending", "ItemKNN", "EASE", "ALS"), new_pairs)]
    if "order" not in split.train.columns:
        return comparisons

    purchased_pairs = select_purchased_pairs(split.train, split.test)
    comparisons.append(build_list_comparison("buying again", "results_again", ("TIFU-KNN",), purchased_pairs))

    lines = select_order_lines(split.train, split.test)
    order_counts = split.train.group_by("item").agg(order_count=pl.col("order").n_unique())
    items = lines.select("item").unique().join(order_counts, on="item", how="left").sort("item")
    order_count = pl.col("order_count").fill_null(0)
    is_tail = order_count < TAIL_ORDER_COUNT
    item_filters = {
        "product page": pl.lit(True),
        f"product page, under {TAIL_ORDER_COUNT} train orders": is_tail,
        f"product page, 1 to {TAIL_ORDER_COUNT - 1} train orders": is_tail & (order_count > 0),
    }
    for title, item_filter in item_filters.items():
        queries = items.filter(item_filter)["item"]
        compute_metrics = partial(compute_page_metrics, lines=lines, items=queries)
        comparisons.append(
            Comparison(title, "results_similar", ("Best sellers",), queries, compute_metrics, ("recall",), PAGE_LENGTH)
        )
    return comparisons


def run_grms(split: TrainTestSplit, table_names: set[str], flags: list[str]) -> dict[str, pl.DataFrame]:
    """Run GRMS on the train side in an empty directory, and return the ranked lists in each of `table_names`."""
    environment = {name: value for name, value in os.environ.items() if name != "LUIGI_CONFIG_PATH"}
    command = ["grms", "run", "train.parquet", *flags]
    if len(table_names) > 1:
        command.append("--all")
    with tempfile.TemporaryDirectory(prefix="grms-quality-") as directory:
        split.train.write_parquet(Path(directory, "train.parquet"))
        if split.products is not None:
            split.products.write_parquet(Path(directory, "products.parquet"))
            command += ["--products", "products.parquet"]
        measure_command(*command, cwd=directory, env=environment)
        with closing(sqlite3.connect(Path(directory, "grms.db"))) as connection:
            return {name: read_lists(connection, name, split.train.schema["item"]) for name in table_names}


def read_lists(connection: sqlite3.Connection, table_name: str, id_type: pl.DataType) -> pl.DataFrame:
    """Return the ranked lists in a published table, with ids of `id_type`."""
    rows = connection.execute(f"SELECT {TABLE_COLUMNS[table_name]}, pos FROM {table_name}").fetchall()
    lists = pl.DataFrame(rows, schema={"query": pl.String, "item": pl.String, "rank": pl.Int64}, orient="row")
    return lists.cast({"query": id_type, "item": id_type})


def load_peer_lists(peer_name: str, train: pl.DataFrame, queries: pl.Series, cache_directory: Path) -> pl.DataFrame:
    """Return a tuned peer's ranked lists. The cache key is a hash of the peer's source code, `train` and `queries`."""
    query_frame = queries.to_frame("query")
    digest = hashlib.sha256()
    for file_name in PEER_SOURCE_FILES:
        digest.update((BENCHMARKS_DIRECTORY / file_name).read_bytes())
    for frame in (train, query_frame):
        digest.update(frame.write_csv().encode())
    cache_path = cache_directory / f"{peer_name}-{digest.hexdigest()[:16]}.parquet"
    if not cache_path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_directory) as directory:
            train_path = Path(directory, "train.parquet")
            queries_path = Path(directory, "queries.parquet")
            output_path = Path(directory, "lists.parquet")
            train.write_parquet(train_path)
            query_frame.write_parquet(queries_path)
            measure_command(*build_peer_command("quality_peers.py", peer_name, train_path, queries_path, output_path))
            output_path.rename(cache_path)
        print(f"Tuned {peer_name}: {pl.read_parquet_metadata(cache_path)['parameters']}", file=sys.stderr)
    return pl.read_parquet(cache_path)


def format_differences(metrics: pl.DataFrame, baseline: pl.DataFrame, metric_names: tuple[str, ...]) -> list[str]:
    """Return each metric's paired difference to `baseline`, with its standard error."""
    differences = [compute_paired_difference(metrics, baseline, name) for name in metric_names]
    return [f"{mean:+.4f} ± {standard_error:.4f}" for mean, standard_error in differences]


def print_comparison(log_name: str, comparison: Comparison, lists_by_method: dict[str, pl.DataFrame]) -> None:
    """Print each method's metrics, its number of recommended items, and its differences to the strongest peer."""
    metrics_by_method = {method: comparison.compute_metrics(lists) for method, lists in lists_by_method.items()}
    peer_names = [name for name in comparison.peer_names if name in metrics_by_method]
    strongest_peer = max(peer_names, key=lambda name: compute_mean(metrics_by_method[name], "recall"), default=None)
    metric_names = comparison.metric_names
    titles = [f"{METRIC_TITLES[name]}@{comparison.list_length}" for name in metric_names]
    difference_titles = [f"{title} less {strongest_peer}" for title in titles if strongest_peer]
    is_scored = pl.col("query").is_in(comparison.queries.implode()) & (pl.col("rank") <= comparison.list_length)

    print_header(f"`{log_name}`, {comparison.title}", *titles, "Items", *difference_titles)
    for method, metrics in metrics_by_method.items():
        means = [f"{compute_mean(metrics, name):.4f}" for name in metric_names]
        item_count = lists_by_method[method].filter(is_scored)["item"].n_unique()
        differences = [""] * len(difference_titles)
        if strongest_peer not in (None, method):
            differences = format_differences(metrics, metrics_by_method[strongest_peer], metric_names)
        print_row(method, *means, f"{item_count:,}", *differences)
    if DEFAULT_VARIANT in metrics_by_method:
        gains = format_differences(metrics_by_method[DEFAULT_VARIANT], metrics_by_method[FORMULA_VARIANT], metric_names)
        print_row("Gain from reranking", *gains, "", *[""] * len(difference_titles))


def compare_log(log_name: str, options: argparse.Namespace) -> None:
    split = build_split(PUBLIC_LOGS[log_name], options.data_directory, is_inner=options.inside)
    comparisons = build_comparisons(split)
    table_names = {comparison.table_name for comparison in comparisons}
    variants = {} if options.no_grms else GRMS_VARIANTS
    grms_tables = {name: run_grms(split, table_names, [*options.flags, *flags]) for name, flags in variants.items()}
    for comparison in comparisons:
        lists_by_method = {name: tables[comparison.table_name] for name, tables in grms_tables.items()}
        if not options.no_peers:
            for name in comparison.peer_names:
                lists_by_method[name] = load_peer_lists(name, split.train, comparison.queries, options.cache)
        print_comparison(log_name, comparison, lists_by_method)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench quality", description=__doc__)
    parser.add_argument("data_directory", type=Path, help="has the public logs; see docs/choosing-settings.md")
    parser.add_argument("--logs", nargs="+", choices=PUBLIC_LOGS, default=list(PUBLIC_LOGS))
    parser.add_argument("--inside", action="store_true", help="split the train sides, and score no test side")
    methods = parser.add_mutually_exclusive_group()
    methods.add_argument("--no-peers", action="store_true", help="score only GRMS")
    methods.add_argument("--no-grms", action="store_true", help="score only the peers, which fills the cache")
    parser.add_argument("--flags", type=shlex.split, default=[], help="for grms run, as in --flags='--similarity llr'")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/grms/quality", help="for the peers' lists")
    options = parser.parse_args()
    for log_name in options.logs:
        path = options.data_directory / PUBLIC_LOGS[log_name].file_name
        if not path.is_file():
            parser.error(f"The file of log={log_name} does not exist: {path}")

    print("Inner splits of the train sides." if options.inside else "Test sides.")
    for log_name in options.logs:
        compare_log(log_name, options)


if __name__ == "__main__":
    main()
